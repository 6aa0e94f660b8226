"""SFT and RL runs end to end: learning, resuming, checkpoints and input validation."""

import errno
import json
import shutil
from random import Random
from statistics import fmean

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

import searchtune
from searchtune import Grade, InputError, RunError
from searchtune.rewards.reward import RolloutOutcome, compute_length_penalty, compute_tool_penalty
from searchtune.settings.reward import RewardSettings
from searchtune.settings.training import TrainSettings
from searchtune.training.loop import compute_learning_rate
from searchtune.training.optimizer import Optimizer
from searchtune.training.rl.metrics import find_collapse_warnings
from searchtune.types import SupportResult
from searchtune.utils.run_directory import open_run_directory, read_config
from tests.support.agents import FakeSearch
from tests.support.commands import read_jsonl, run_cli, write_rows
from tests.support.markers import DEVICES
from tests.support.training import read_run_outputs, run_toy_rl, run_toy_sft


@pytest.mark.parametrize("device", DEVICES)
def test_rl_increases_the_reward(toy, tmp_path, device):
    run_toy_rl(toy, tmp_path, steps=16, prompts=3, group_size=8, eval_every=8, runtime={"device": device})
    metrics = read_jsonl(tmp_path / "metrics.jsonl")
    assert fmean(row["base"] for row in metrics[:2]) < 0.65
    assert fmean(row["base"] for row in metrics[-3:]) > 0.85
    assert [row["step"] for row in metrics if "eval_accuracy" in row] == [8, 16]
    assert metrics[-1]["eval_accuracy"] == 1
    assert metrics[0]["sampler_kl"] < 1e-2
    metric_names = "seconds loss grad_norm reward tied_groups searches valid_call_rate answer_rate length entropy"
    assert all(row[name] is not None for row in metrics[:2] for name in metric_names.split())


def test_every_reward_can_be_recomputed_from_the_log(toy, tmp_path):
    run_toy_rl(toy, tmp_path, steps=1, prompts=1, group_size=16, temperature=1.3, own_references=True)
    rows, settings = read_jsonl(tmp_path / "rollouts.jsonl"), RewardSettings()
    grades = [
        Grade.CORRECT if row["base"] else Grade.ABSTAINED if row["abstained"] else Grade.INCORRECT for row in rows
    ]
    group = [
        RolloutOutcome(grade, row["calls"], row["length"], row["reference_length"], support=support)
        for grade, row in zip(grades, rows, strict=True)
        for support in [SupportResult(row["support"], row["unsupported_sentences"], None, None)]
    ]
    assert {row["base"] for row in rows} == {0, 1}
    for row, rollout_outcome in zip(rows, group, strict=True):
        assert row["tool_penalty"] == compute_tool_penalty(rollout_outcome, row["tool_baseline"], settings)
        assert row["length_penalty"] == compute_length_penalty(rollout_outcome, group, settings)
        task_reward = row["base"] / (1 + len(row["unsupported_sentences"]))
        assert row["reward"] == pytest.approx(task_reward - 0.1 * row["tool_penalty"] - 0.05 * row["length_penalty"])
        assert row["advantage"] == pytest.approx(row["reward"] - fmean(other["reward"] for other in rows))


def test_references_are_generated_only_for_sampled_tasks_and_only_if_used(toy, tmp_path):
    run_toy_rl(toy, tmp_path / "with", steps=1)
    task_ids = {row["task_id"] for row in read_jsonl(tmp_path / "with" / "rollouts.jsonl")}
    assert {row["task_id"] for row in read_jsonl(tmp_path / "with" / "references.jsonl")} == task_ids
    run_toy_rl(toy, tmp_path / "without", steps=1, reward={"length_weight": 0})
    assert not (tmp_path / "without" / "references.jsonl").exists()


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("stop_step", [2, 3], ids=["mid-epoch", "at an epoch's end"])
@pytest.mark.parametrize("train", [run_toy_rl, run_toy_sft])
def test_a_resumed_run_equals_an_uninterrupted_one(toy, tmp_path, train, stop_step, precision):
    settings = {"warmup_steps": 2, "decay_steps": 5, "runtime": {"device": "cpu", "precision": precision}}
    train(toy, tmp_path / "uninterrupted", steps=6, **settings)
    train(toy, tmp_path / "resumed", steps=stop_step, **settings)
    train(toy, tmp_path / "resumed", steps=6, **settings)
    assert read_run_outputs(tmp_path / "resumed") == read_run_outputs(tmp_path / "uninterrupted")


def test_optimizer_state_in_multiple_files_resumes(toy, tmp_path, monkeypatch):
    run_toy_sft(toy, tmp_path / "uninterrupted", steps=3)
    monkeypatch.setattr("searchtune.training.optimizer.STATE_FILE_BYTES", 50_000)
    for steps in (2, 3):
        run_toy_sft(toy, tmp_path / "resumed", steps=steps)
    assert len(list(tmp_path.glob("resumed/checkpoints/step-000002/optimizer/*"))) > 3
    assert read_run_outputs(tmp_path / "resumed") == read_run_outputs(tmp_path / "uninterrupted")


def test_a_failed_save_keeps_earlier_checkpoints_and_old_ones_are_pruned(toy, tmp_path, monkeypatch):
    def raise_disk_full(self, path):
        path.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    output_directory = tmp_path / "resumed"
    run_toy_rl(toy, tmp_path / "uninterrupted", steps=5)
    for steps in (1, 2, 3):
        run_toy_rl(toy, output_directory, steps=steps, checkpoint_every=1)
    with monkeypatch.context() as patch:
        patch.setattr(Optimizer, "save_state", raise_disk_full)
        with pytest.raises(OSError, match="No space"):
            run_toy_rl(toy, output_directory, steps=5, checkpoint_every=1)
    assert sorted(path.name for path in (output_directory / "checkpoints").iterdir()) == ["step-000002", "step-000003"]

    (output_directory / "checkpoints" / ".step-000009.partial").mkdir()  # left by a killed process
    with (output_directory / "metrics.jsonl").open("a") as log_file:
        log_file.write('{"step": 5, "lo')
    assert run_cli("report", output_directory) == 0
    run_toy_rl(toy, output_directory, steps=5, checkpoint_every=1)
    assert sorted(path.name for path in (output_directory / "checkpoints").iterdir()) == ["step-000004", "step-000005"]
    assert read_run_outputs(output_directory) == read_run_outputs(tmp_path / "uninterrupted")


def test_resuming_with_incompatible_settings_is_rejected(toy, tmp_path):
    run_toy_rl(toy, tmp_path)
    before = read_run_outputs(tmp_path), (tmp_path / "config.toml").read_text()
    changes = {"learning_rate was 0.002": {"learning_rate": 1e-3}, "agent.budget": {"agent": {"budget": 1}}}
    changes |= {"already run 2": {"steps": 1}, "`search` has changed": {"search": FakeSearch()}}
    for message, change in changes.items():
        with pytest.raises(InputError, match=message):
            run_toy_rl(toy, tmp_path, **change)
    with pytest.raises(InputError, match="stage was 'rl'"):
        run_toy_sft(toy, tmp_path)
    assert (read_run_outputs(tmp_path), (tmp_path / "config.toml").read_text()) == before


def test_a_finished_stage_stays_finished_without_its_checkpoints(toy, tmp_path):
    run_toy_sft(toy, tmp_path)
    before = read_run_outputs(tmp_path)
    shutil.rmtree(tmp_path / "checkpoints")
    run_toy_sft(toy, tmp_path)
    with pytest.raises(InputError, match="no checkpoint"):
        run_toy_sft(toy, tmp_path, steps=3)
    assert read_run_outputs(tmp_path) == before


def test_a_locked_or_unrelated_output_directory_is_rejected(toy, tmp_path):
    with open_run_directory(tmp_path / "locked", {"stage": "sft"}), pytest.raises(InputError, match="another job"):
        run_toy_sft(toy, tmp_path / "locked")
    with pytest.raises(InputError, match="did not write"):
        run_toy_sft(toy, tmp_path)


def test_the_model_loads_in_plain_transformers_and_keeps_its_agent(toy, tmp_path):
    directory = run_toy_sft(toy, tmp_path, agent={"tool_name": "lookup"}, runtime={"precision": "bf16"})
    model, loading_info = AutoModelForCausalLM.from_pretrained(directory, output_loading_info=True)
    assert not any(loading_info.values())
    assert model.dtype == torch.float32
    assert model.lm_head.weight is model.model.embed_tokens.weight
    tokenizer = AutoTokenizer.from_pretrained(directory)
    assert tokenizer.convert_tokens_to_ids("<|im_end|>") in GenerationConfig.from_pretrained(directory).eos_token_id
    assert "<tool_call>" in tokenizer.chat_template
    assert json.loads((directory / "searchtune.json").read_text())["agent"]["tool_name"] == "lookup"
    episode = searchtune.ask("Colour 1?", toy.model / "checkpoints" / "step-000100", toy.index)
    assert (episode.messages[0]["content"], episode.calls) == ("Go. Searches allowed: 2.", 1)


def test_rows_over_the_context_length_are_dropped_and_counted(toy, tmp_path):
    rng = Random(0)
    long_message = {"role": "user", "content": " ".join(str(rng.random()) for _ in range(40))}
    rows = [*read_jsonl(toy.data), {"messages": [long_message, {"role": "assistant", "content": "Yes"}]}]
    data = write_rows(tmp_path / "data.jsonl", rows)
    with pytest.raises(InputError, match="25 of 25 conversations are longer than 64"):
        searchtune.sft(toy.base, data, tmp_path / "sft", steps=1, agent={"context_tokens": 64})
    searchtune.sft(toy.base, data, tmp_path / "sft", steps=1, agent={"context_tokens": 512})
    assert read_jsonl(tmp_path / "sft" / "metrics.jsonl")[0]["dropped_rows"] == 1
    assert read_config(tmp_path / "sft")["agent"]["context_tokens"] == 512


def test_a_batch_of_tied_groups_warns_and_continues(toy, tmp_path, caplog):
    tasks = write_rows(tmp_path / "tasks.jsonl", [{"question": "Colour 1?", "answers": ["green"]}])
    searchtune.rl(toy.model, tasks, toy.index, tmp_path / "rl", steps=2, prompts=1, group_size=2)
    assert "Step 1: every group was all correct or all incorrect" in caplog.text
    metrics = read_jsonl(tmp_path / "rl" / "metrics.jsonl")
    assert [(row["tied_groups"], row["grad_norm"]) for row in metrics] == [(1, 0)] * 2


class HangingSearch(FakeSearch):
    async def search(self, query, count):
        return await super().search("hang", count)


def test_a_hanging_search_times_out_and_leaves_the_rollout_ungraded(toy, tmp_path):
    run_toy_rl(toy, tmp_path, HangingSearch(), steps=1, agent={"call_seconds": 0.01})
    assert read_jsonl(tmp_path / "metrics.jsonl")[0]["timeouts"] > 0
    assert {row["base"] for row in read_jsonl(tmp_path / "rollouts.jsonl") if row["failures"]} == {None}


def test_a_run_that_cannot_be_graded_stops(toy, tmp_path):
    class UnavailableGrader:
        name = "down"

        async def grade(self, task, response):
            return Grade.UNGRADED

    with pytest.raises(RunError, match="none of 16 replies could be judged"):
        run_toy_rl(toy, tmp_path / "grader", grader=UnavailableGrader(), steps=5, temperature=0.1)
    tasks = write_rows(tmp_path / "tasks.jsonl", [{"question": "Colour 1?", "answers": ["green"]}])
    with pytest.raises(RunError, match=r"step 3: most rollouts were ungraded for 3 steps \(a search, a tool"):
        searchtune.rl(toy.model, tasks, HangingSearch(), tmp_path / "search", prompts=1, agent={"call_seconds": 0.01})


@pytest.mark.parametrize(
    "answer", ["Open the console and choose Delete key.", "打开控制台然后在密钥列表中选择删除密钥即可"]
)
def test_sentence_long_answers_need_a_judge(toy, tmp_path, answer):
    tasks = write_rows(tmp_path / "tasks.jsonl", [{"question": "How is a key deleted?", "answers": [answer]}])
    recipe = tmp_path / "recipe.toml"
    recipe.write_text(
        f'model = "{toy.model}"\ndata = {{search = "{toy.index}", train = "{tasks}", test = "{toy.tasks}"}}'
    )
    commands = (
        lambda: searchtune.rl(toy.model, tasks, toy.index, tmp_path / "rl"),
        lambda: searchtune.run(recipe, tmp_path / "run"),
        lambda: searchtune.dry_run(recipe),
    )
    for command in commands:
        with pytest.raises(InputError, match=r"1 of 1 tasks have gold answers of 6 words.*Set `grading.judge`"):
            command()
    assert not list(tmp_path.glob("r*/**/*.jsonl"))
    for grader in ("exact", "prose"):
        assert searchtune.dry_run(recipe, {"grading.grader": grader})["rows"]["train"] == 1


def test_validation_tasks_that_sft_trained_on_are_not_evaluated(toy, tmp_path):
    searchtune.rl(toy.model, toy.tasks, toy.index, tmp_path, steps=1, prompts=1, group_size=2, holdout=0.5)
    assert "eval_accuracy" not in read_jsonl(tmp_path / "metrics.jsonl")[0]


def test_a_collapse_is_reported_once_with_its_step():
    healthy = {"searches": 2, "answer_rate": 1, "tied_groups": 0.5}
    assert not list(find_collapse_warnings(6, healthy, {}))
    for name, action in (("searches", "ran a search"), ("answer_rate", "gave an answer")):
        [warning] = find_collapse_warnings(7, healthy | {name: 0}, healthy)
        assert warning.startswith(f"Step 7: no rollout {action}")
        assert not list(find_collapse_warnings(8, healthy | {name: 0}, healthy | {name: 0}))


def test_the_learning_rate_warms_up_then_decays():
    settings = TrainSettings(learning_rate=1.0, warmup_steps=3, decay_steps=9)
    assert [compute_learning_rate(step, settings) for step in (1, 2, 5, 9, 20)] == pytest.approx(
        [0.25, 0.5, 0.5, 0.1, 0.1]
    )
