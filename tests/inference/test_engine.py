"""The inference engine against transformers: log-probabilities, prefix caching, preemption and drafts."""

import asyncio
from collections import Counter
from random import Random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM, GenerationConfig

from searchtune import RunError, Task
from searchtune.agent.loop import Agent
from searchtune.agent.tools.search import SearchTool
from searchtune.inference.engine import InferenceEngine
from searchtune.inference.sampler import sample_tokens
from searchtune.models.directory import ModelDirectory
from searchtune.settings.agent import AgentSettings
from searchtune.training.protocol import Objective, TrainingSample
from searchtune.training.trainer import LocalTrainer
from searchtune.types import SampleRequest, TokenSequence
from tests.support.agents import TASK, FakeSearch
from tests.support.markers import DEVICES
from tests.support.models import (
    FAMILIES,
    compute_reference_logprobs,
    load_causal_lm,
    load_reference_model,
    make_adapter,
    make_model,
    sample_all,
)

SYSTEM_PROMPT_IDS = [Random(0).randrange(256) + index % 50 for index in range(150)]
PROMPTS = [SYSTEM_PROMPT_IDS + tail for tail in ([1], [1], [1, 2, 3], [4] * 200, [], [1])] + [[9]]


def record_pass_sizes(causal_lm):
    pass_sizes = []
    causal_lm.model.get_input_embeddings().register_forward_hook(lambda _, ids, __: pass_sizes.append(ids[0].numel()))
    return pass_sizes


def to_training_sample(prompt, completion, weight=1.0):
    tokens = TokenSequence(list(prompt), logprobs=completion.logprobs)
    tokens.append_completion(completion.ids)
    return TrainingSample(tokens, weight)


def assert_matches_reference(model, prompts, completions, temperature=1.0):
    for prompt, completion in zip(prompts, completions, strict=True):
        assert completion.logprobs == pytest.approx(
            compute_reference_logprobs(model, prompt, completion.ids, temperature), abs=1e-4
        )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", [*FAMILIES, "gpt_neox"])
@pytest.mark.parametrize("is_adapted", [False, True], ids=["full", "lora"])
def test_sampler_trainer_and_reference_logprobs_agree(tmp_path, family, device, is_adapted):
    model_directory = make_model(tmp_path / "base", family, perturb_vectors=True)
    if is_adapted:
        model_directory = make_adapter(model_directory, tmp_path / "adapter")
    causal_lm = load_causal_lm(model_directory, device=device, micro_batch_tokens=100)
    completions = sample_all(InferenceEngine(causal_lm), PROMPTS, temperature=0.7)
    assert_matches_reference(load_reference_model(model_directory), PROMPTS, completions, 0.7)
    metrics = LocalTrainer(causal_lm).accumulate_gradients(
        list(map(to_training_sample, PROMPTS, completions)), Objective(0.7)
    )
    assert metrics["sampler_kl"] < 1e-7
    assert metrics["loss"] == pytest.approx(-sum(len(completion.ids) for completion in completions), abs=1e-2)


@pytest.mark.parametrize(
    "options", [{"use_dora": True}, {"use_rslora": True, "rank_pattern": {"v_proj": 5}, "modules_to_save": ["lm_head"]}]
)
def test_third_party_adapter_matches_peft(tiny, tmp_path, options):
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=2, target_modules=["q_proj", "v_proj", "up_proj"], init_lora_weights=False, **options)
    get_peft_model(AutoModelForCausalLM.from_pretrained(tiny), config).save_pretrained(tmp_path)
    assert_matches_reference(
        load_reference_model(tmp_path),
        PROMPTS,
        sample_all(InferenceEngine(load_causal_lm(tmp_path, trainable=False)), PROMPTS),
    )


def test_greedy_decoding_equals_generate(tiny):
    [completion] = sample_all(InferenceEngine(load_causal_lm(tiny)), [SYSTEM_PROMPT_IDS], temperature=0)
    reference = AutoModelForCausalLM.from_pretrained(tiny).generate(
        torch.tensor([SYSTEM_PROMPT_IDS]), max_new_tokens=12, do_sample=False
    )
    assert completion.ids == reference[0, len(SYSTEM_PROMPT_IDS) :].tolist()


def test_a_prefix_is_computed_once_across_rollouts_and_turns(tiny):
    causal_lm = load_causal_lm(tiny)
    engine, pass_sizes = InferenceEngine(causal_lm), record_pass_sizes(causal_lm)

    async def sample_two_turns():
        first, *_ = await asyncio.gather(
            *(engine.sample(SampleRequest(SYSTEM_PROMPT_IDS, 3, 0, seed)) for seed in range(8))
        )
        await engine.sample(SampleRequest([*SYSTEM_PROMPT_IDS, *first.ids, 5, 6], 1, 0, 0))

    asyncio.run(sample_two_turns())
    assert pass_sizes == [150, 1, 1, 3]


@settings(max_examples=30)
@given(st.integers(0, 1000))
def test_eviction_preemption_and_drafts_change_no_sample(tiny, seed):
    rng = Random(seed)
    prompts = [[rng.randrange(2) for _ in range(rng.randint(1, 30))] for _ in range(6)]
    expected = sample_all(InferenceEngine(load_causal_lm(tiny)), prompts, 10, 0.3)
    draft_token_ids = [
        [*candidate.ids[rng.randrange(3) : rng.randint(3, 10)], 7, 7] for candidate in rng.sample(expected, 3)
    ]
    constrained = load_causal_lm(
        tiny, AgentSettings(context_tokens=40), cache_gb=1e-9, micro_batch_tokens=rng.randint(1, 50)
    )
    engine = InferenceEngine(constrained)
    scheduler = engine.scheduler
    for completion, reference in zip(sample_all(engine, prompts, 10, 0.3, draft_token_ids), expected, strict=True):
        assert completion.ids == reference.ids
        assert completion.logprobs == pytest.approx(reference.logprobs, abs=1e-4)
    assert scheduler.cache.available == scheduler.cache.capacity == 40


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("hybrid"), "qwen3_5")


def test_recurrent_state_is_carried_across_rollouts_and_turns(hybrid):
    causal_lm = load_causal_lm(hybrid)
    engine, pass_sizes = InferenceEngine(causal_lm), record_pass_sizes(causal_lm)

    async def sample_two_turns():
        first, *_ = await asyncio.gather(
            *(engine.sample(SampleRequest(SYSTEM_PROMPT_IDS, 3, 0, seed)) for seed in range(8))
        )
        prompts = [[*SYSTEM_PROMPT_IDS, *first.ids, 5, 6], SYSTEM_PROMPT_IDS]
        return prompts, [await engine.sample(SampleRequest(prompt, 1, 1.0, 0)) for prompt in prompts]

    assert_matches_reference(load_reference_model(hybrid), *asyncio.run(sample_two_turns()))
    assert pass_sizes == [150, 1, 1, 3, 1]


@settings(max_examples=30)
@given(st.integers(0, 1000))
def test_evicted_states_and_rejected_drafts_change_no_sample(hybrid, seed):
    rng = Random(seed)
    prompts = [[rng.randrange(2) for _ in range(rng.randint(1, 30))] for _ in range(6)]
    expected = sample_all(InferenceEngine(load_causal_lm(hybrid)), prompts, 10, 0.3)
    assert_matches_reference(load_reference_model(hybrid), prompts, expected, 0.3)
    draft_token_ids = [
        [*candidate.ids[rng.randrange(3) : rng.randint(3, 10)], 7, 7] for candidate in rng.sample(expected, 3)
    ]
    memory = {"cache_gb": rng.choice([1e-9, 2.5e-5, 5e-5, 1]), "micro_batch_tokens": rng.randint(1, 50)}
    constrained = InferenceEngine(load_causal_lm(hybrid, AgentSettings(context_tokens=40), **memory))
    for completion, reference in zip(sample_all(constrained, prompts, 10, 0.3, draft_token_ids), expected, strict=True):
        assert completion.ids == reference.ids
        assert completion.logprobs == pytest.approx(reference.logprobs, abs=1e-4)


@pytest.mark.parametrize("model", ["tiny", "hybrid"])
def test_accepted_draft_saves_passes(request, model):
    causal_lm = load_causal_lm(request.getfixturevalue(model))
    [reference] = sample_all(InferenceEngine(causal_lm), [SYSTEM_PROMPT_IDS])
    pass_sizes = record_pass_sizes(causal_lm)
    [drafted] = sample_all(InferenceEngine(causal_lm), [SYSTEM_PROMPT_IDS], draft_token_ids=[reference.ids])
    assert (drafted.ids, len(pass_sizes)) == (reference.ids, 2)


def test_a_request_joins_a_running_batch_and_a_cancelled_one_leaves_it(tiny):
    engine = InferenceEngine(load_causal_lm(tiny))

    async def run_scenario():
        long_request = asyncio.create_task(engine.sample(SampleRequest([1], 1000, 0, 0)))
        for _ in range(2):
            await engine.sample(SampleRequest([2], 3, 0, 0))
        assert not long_request.done()
        long_request.cancel()
        await engine.sample(SampleRequest([2], 3, 0, 0))

    asyncio.run(run_scenario())
    assert not engine._futures


def test_one_rollout_decodes_while_another_waits_for_search(toy):
    agent = ModelDirectory.find(toy.model).load_agent_settings()
    finished = asyncio.Event()

    class BlockingSearch(FakeSearch):
        async def search(self, query, count):
            self.queries.append(query)
            if len(self.queries) == 1:
                await finished.wait()
            return []

    loop = Agent(
        InferenceEngine(load_causal_lm(toy.model, agent)).create_policy(0), [SearchTool(BlockingSearch(), agent)], agent
    )

    async def run_episode():
        result = await loop.run(Task("t", [{"role": "user", "content": "Colour 1?"}]), Random(0))
        finished.set()
        return result

    async def run_two_episodes():
        return await asyncio.gather(run_episode(), run_episode())

    assert [(rollout.calls > 0, rollout.timeouts) for rollout in asyncio.run(run_two_episodes())] == [(True, 0)] * 2


def test_weight_update_invalidates_the_cache(tiny, tmp_path):
    causal_lm = load_causal_lm(tiny)
    engine, trainer = InferenceEngine(causal_lm), LocalTrainer(causal_lm)

    async def sample_prompts():
        return await asyncio.gather(*(engine.sample(SampleRequest(prompt, 12, 1.0, 0)) for prompt in PROMPTS))

    with asyncio.Runner() as runner:  # the KV cache outlives requests on the same event loop
        before = runner.run(sample_prompts())
        trainer.step(list(map(to_training_sample, PROMPTS, before)), 0.05, Objective())
        after = runner.run(sample_prompts())
    trainer.save_model(tmp_path)
    assert after != before
    assert_matches_reference(AutoModelForCausalLM.from_pretrained(tmp_path), PROMPTS, after)


def test_generation_config_sampling_defaults_are_ignored(tmp_path):
    GenerationConfig(do_sample=True, top_k=1).save_pretrained(make_model(tmp_path))
    first, second = (sample_all(InferenceEngine(load_causal_lm(tmp_path)), [SYSTEM_PROMPT_IDS] * 8) for _ in range(2))
    assert len({tuple(completion.ids) for completion in first}) == 8
    assert first == second


def test_ids_beyond_the_tokenizer_are_never_sampled(tmp_path):
    agent = AgentSettings(max_tokens=20)
    causal_lm = load_causal_lm(make_model(tmp_path, padding_id_count=16), agent)
    vocabulary_size = len(causal_lm.chat.tokenizer)
    causal_lm.model.lm_head.bias = torch.nn.Parameter(50.0 * (torch.arange(vocabulary_size + 16) >= vocabulary_size))
    policy = InferenceEngine(causal_lm).create_policy(1.0)
    causal_lm.chat.stop_ids = frozenset(range(0, vocabulary_size, 3))  # so that turns are short
    conversation = policy.start_conversation([], Random(0))
    asyncio.run(conversation.generate_turn(TASK.messages))
    asyncio.run(conversation.generate_turn([{"role": "tool", "content": "x"}]))
    assert max(conversation.tokens.ids) < vocabulary_size
    metrics = LocalTrainer(causal_lm).step([TrainingSample(conversation.tokens, 1.0)], 1e-3, Objective())
    assert metrics["sampler_kl"] < 1e-7 < metrics["grad_norm"]


def test_nan_logits_raise_run_error(tiny):
    causal_lm = load_causal_lm(tiny)
    causal_lm.model.model.norm.weight.data[0] = torch.nan
    with pytest.raises(RunError, match="not finite"):
        sample_all(InferenceEngine(causal_lm), PROMPTS)


def test_sampled_ids_follow_the_distribution():
    logits = torch.tensor([[0.0, 0.5, 0.3, 0.2, 0.0], [0.1, 0.0, 0.0, 0.0, 0.9]]).log()
    grid = [(step + 0.5) / 100 for step in range(100)]

    def sample_ids(rows, uniforms):
        arrays = {"logit_indices": np.array(rows), "uniforms": np.float32(uniforms), "temperatures": np.ones(len(rows))}
        return sample_tokens(logits, SimpleNamespace(**arrays))[:, 0].tolist()

    ids = sample_ids([0] * 100 + [1] * 100, grid * 2)
    assert (Counter(ids[:100]), Counter(ids[100:])) == ({1: 50, 2: 30, 3: 20}, {0: 10, 4: 90})
    assert sample_ids([0, 0], [0.0, 1 - 2**-23]) == [1, 3]
