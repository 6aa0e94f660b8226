"""Asynchronous rollout collection, and task sampling."""

import asyncio
import threading
from collections import Counter
from statistics import fmean

import numpy as np
import pytest

import searchtune
from searchtune import RunError
from searchtune.inference.engine import InferenceEngine
from searchtune.settings.training import RlSettings
from searchtune.training.rl import rollouts
from searchtune.training.rl.rollouts import PausableSampler
from searchtune.training.rl.task_sampler import TaskSampler
from searchtune.training.trainer import LocalTrainer
from searchtune.types import Group, SampleRequest, Score, Task, Trajectory
from tests.support.agents import FakeSearch
from tests.support.commands import read_jsonl
from tests.support.models import compute_reference_logprobs, load_causal_lm, load_reference_model, make_model
from tests.support.training import read_run_outputs, run_toy_rl

FP32 = {"device": "cpu", "precision": "fp32"}


def test_partial_rollout_tokens_keep_the_logprobs_of_their_policy_version(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(rollouts, "CHUNK_TOKENS", 4)
    causal_lm, models = (
        load_causal_lm(tiny),
        [load_reference_model(tiny), load_reference_model(make_model(tmp_path, initializer_range=0.2))],
    )
    sampler = PausableSampler(InferenceEngine(causal_lm), frozenset(causal_lm.chat.stop_ids))

    async def sample_across_update():
        await sampler.resume(0)
        sampling_task = asyncio.create_task(sampler.sample(SampleRequest([1, 2, 3], 22, 1.0, 0)))
        await sampler.pause()
        causal_lm.run_training_hooks()
        causal_lm.model.load_state_dict(models[1].state_dict())
        await sampler.resume(1)
        return await sampling_task

    completion = asyncio.run(sample_across_update())
    assert (len(completion.ids), set(completion.versions)) == (22, {0, 1})
    logprobs_by_version = [compute_reference_logprobs(model, [1, 2, 3], completion.ids) for model in models]
    assert completion.logprobs == pytest.approx(
        [logprobs_by_version[version][index] for index, version in enumerate(completion.versions)], abs=1e-4
    )


def test_a_separate_sampler_copy_frees_its_kv_cache_before_the_update(toy, tmp_path, monkeypatch):
    engines, awake_states = [], []
    original_init = InferenceEngine.__init__
    original_step = LocalTrainer.step

    def record_engine(engine, *arguments):
        engines.append(engine)
        original_init(engine, *arguments)

    def record_awake_state(*arguments):
        awake_states.append(engines[-1]._is_awake)
        return original_step(*arguments)

    monkeypatch.setattr(InferenceEngine, "__init__", record_engine)
    monkeypatch.setattr(LocalTrainer, "step", record_awake_state)
    run_toy_rl(toy, tmp_path, max_staleness=1, sampler_bits=16, runtime=FP32)
    assert awake_states == [False, False]


def test_chunked_sampling_reports_the_routes_of_the_full_turn(tmp_path, monkeypatch):
    monkeypatch.setattr(rollouts, "CHUNK_TOKENS", 4)
    causal_lm = load_causal_lm(make_model(tmp_path, "qwen3_moe"))
    engine, request = (
        InferenceEngine(causal_lm, record_routes=True),
        SampleRequest([1, 2, 3], 10, 0.0, 0, routes_start_index=1),
    )

    async def sample_both_ways():
        sampler = PausableSampler(engine, causal_lm.chat.stop_ids)
        await sampler.resume(0)
        return await sampler.sample(request), await engine.sample(request)

    chunked, unchunked = asyncio.run(sample_both_ways())
    assert chunked.ids == unchunked.ids
    assert np.array_equal(chunked.routes, unchunked.routes)


@pytest.mark.parametrize("backend", ["in process", "vllm", "shared gpu"])
def test_staleness_is_bounded_and_does_not_change_the_tasks_of_a_step(toy, vllm, tmp_path, backend):
    runtime = FP32 | ({} if backend == "in process" else {"vllm": vllm(toy.model / "model").address})
    runtime |= {"share_gpu": backend == "shared gpu"}
    settings = {"reward": {"length_weight": 0}, "prompts": 1, "eval_every": 3}
    run_toy_rl(toy, tmp_path / "on-policy", steps=5, **settings)
    for steps in (1, 5):
        run_toy_rl(toy, tmp_path / "stale", steps=steps, max_staleness=2, runtime=runtime, **settings)
    assert max(row["max_staleness"] for row in read_jsonl(tmp_path / "stale" / "metrics.jsonl")) in (1, 2)
    on_policy, stale = (read_jsonl(tmp_path / name / "rollouts.jsonl") for name in ("on-policy", "stale"))
    assert [(row["step"], row["task_id"]) for row in stale] == [(row["step"], row["task_id"]) for row in on_policy]


def test_reward_increases_with_stale_rollouts(toy, tmp_path):
    run_toy_rl(toy, tmp_path, steps=20, prompts=3, group_size=8, max_staleness=1, learning_rate=1e-3)
    assert fmean(row["base"] for row in read_jsonl(tmp_path / "metrics.jsonl")[-3:]) > 0.8


class BlockingSearch(FakeSearch):
    """Blocks every search after the first step's four, until that step is logged in `metrics_file`."""

    def __init__(self, metrics_file, error=None):
        super().__init__("red")
        self.metrics_file = metrics_file
        self.error = error
        self.blocked_count = 0

    async def search(self, query, count):
        self.queries.append(query)
        if len(self.queries) > 4:
            self.blocked_count += not self.metrics_file.stat().st_size
            while not self.metrics_file.stat().st_size:
                await asyncio.sleep(0.01)
            if self.error:
                raise self.error
        return await FakeSearch("red").search(query, count)


def run_async_rl(toy, output_directory, search):
    settings = {"prompts": 1, "group_size": 4, "max_staleness": 1, "temperature": 0.2, "agent": {"budget": 1}}
    searchtune.rl(
        toy.model, toy.tasks, search, output_directory, steps=2, holdout=0, reward={"length_weight": 0}, **settings
    )


def test_a_step_trains_while_later_rollouts_wait_for_their_searches(toy, tmp_path):
    search = BlockingSearch(tmp_path / "metrics.jsonl")
    run_async_rl(toy, tmp_path, search)
    assert search.blocked_count == 4
    assert [row["partial_rollouts"] for row in read_jsonl(tmp_path / "metrics.jsonl")] == [0, 1]


def test_later_rollouts_whose_searches_return_soon_finish_under_the_same_weights(toy, tmp_path, monkeypatch):
    is_waiting_for_idle = asyncio.Event()
    wait_until_idle = PausableSampler.wait_until_idle

    async def signal_and_wait(sampler, busy_threshold):
        is_waiting_for_idle.set()
        await wait_until_idle(sampler, busy_threshold)

    class DelayedSearch(FakeSearch):
        async def search(self, query, count):
            results = await super().search(query, count)
            if len(self.queries) > 4:  # the second step's searches
                await is_waiting_for_idle.wait()
            return results

    monkeypatch.setattr(rollouts, "IDLE_SECONDS", 2)
    monkeypatch.setattr(PausableSampler, "wait_until_idle", signal_and_wait)
    search = DelayedSearch("red")
    run_async_rl(toy, tmp_path, search)
    assert len(search.queries) == 8
    assert [row["partial_rollouts"] for row in read_jsonl(tmp_path / "metrics.jsonl")] == [0, 0]


def test_an_error_in_a_later_step_checkpoints_the_earlier_ones_and_stops_the_thread(toy, tmp_path):
    thread_count = threading.active_count()
    with pytest.raises(RunError, match="no credit"):
        run_async_rl(toy, tmp_path, BlockingSearch(tmp_path / "metrics.jsonl", RunError("no credit")))
    assert [path.name for path in (tmp_path / "checkpoints").glob("step-*")] == ["step-000001"]
    assert threading.active_count() <= thread_count


def test_a_quantized_sampler_diverges_without_quantizing_the_trainer(toy, tmp_path):
    sampler_kls = {}
    for bits in (None, 8, 4):
        output_directory = tmp_path / str(bits)
        run_toy_rl(toy, output_directory, sampler_bits=bits, runtime=FP32)
        sampler_kls[bits] = read_jsonl(output_directory / "metrics.jsonl")[-1]["sampler_kl"]
    assert 100 * sampler_kls[None] < sampler_kls[8] < sampler_kls[4] / 10
    assert len(load_reference_model(output_directory / "model").model.layers[0].mlp.down_proj.weight[0].unique()) > 16


def test_settled_tasks_are_sampled_less_often(tmp_path):
    base_rewards = {"always": (1, 1), "never": (0, 0), "mixed": (0, 1), "ungraded": (None, 0)}
    task_sampler = TaskSampler(
        [Task(name, [], ["x"]) for name in base_rewards], RlSettings(prompts=2, skip_settled=0.75)
    )
    task_sampler.load_outcomes(tmp_path, 0)
    sample_counts = Counter()
    for step in range(1, 501):
        tasks = [task for task, _ in task_sampler.get_prompts(step)]
        sample_counts.update(task.id for task in tasks)
        task_sampler.record_outcomes(
            step, [Group([Trajectory(task, 1, [])], list(map(Score, base_rewards[task.id]))) for task in tasks]
        )
    assert sample_counts == pytest.approx({"always": 100, "never": 100, "mixed": 400, "ungraded": 400}, abs=25)


def test_a_resumed_run_skips_the_same_tasks(toy, tmp_path):
    settings = {"skip_settled": 0.9, "group_size": 2}
    run_toy_rl(toy, tmp_path / "uninterrupted", steps=9, **settings)
    run_toy_rl(toy, tmp_path / "plain", steps=9, group_size=2)
    run_toy_rl(toy, tmp_path / "resumed", steps=5, **settings)
    with (tmp_path / "resumed" / "outcomes.jsonl").open("a") as log_file:
        log_file.write('{"step": 6, "settled": {"1": true}}\n{"st')  # left by a killed process
    run_toy_rl(toy, tmp_path / "resumed", steps=9, **settings)
    assert (
        read_run_outputs(tmp_path / "resumed")
        == read_run_outputs(tmp_path / "uninterrupted")
        != read_run_outputs(tmp_path / "plain")
    )
    assert read_jsonl(tmp_path / "resumed" / "outcomes.jsonl") == read_jsonl(
        tmp_path / "uninterrupted" / "outcomes.jsonl"
    )
