"""Every model family of the fast path, with and without LoRA, against transformers and peft. Weights are random.

    pytest -p tests.conftest benchmarks/families.py

The test suite runs a subset.
"""

from functools import partial

import pytest
import torch

import searchtune
from searchtune.models.families import PREFIX_SHARING_MODEL_TYPES
from tests.support.chat_templates import get_stop_ids, make_template_tokenizer
from tests.support.commands import write_rows
from tests.support.families import (
    assert_fast_path_equals_transformers,
    assert_pass_is_capturable,
    assert_stages_work,
    assert_triton_equals_transformers,
    make_family_model,
    shrink_triton_buckets,
)
from tests.support.family_configs import VISION_CONFIGS
from tests.support.gradients import (
    assert_same_gradient,
    compute_padded_gradient,
    compute_tree_gradient,
    make_branching_samples,
)
from tests.support.models import load_causal_lm, make_engine, sample_all
from tests.support.paths import TESTS
from tests.support.torchrun import start_torchrun, wait_for_job
from tests.support.training import CHAT_TEMPLATES

FAMILIES = sorted(
    {
        *(name for name in PREFIX_SHARING_MODEL_TYPES if name.removesuffix("_text") not in VISION_CONFIGS),
        *VISION_CONFIGS,
    }
)
FAMILIES += ["gemma3_text", "gemma4_text"]
# By name prefix, the first match. trl has no Granite template; Granite 4 uses Qwen2.5's format for tool calls.
TEMPLATES = {
    "gemma3": "gemma3",
    "gemma4": "gemma4",
    "gemma": "gemma",
    "vaultgemma": "gemma",
    "glm": "glm4moe",
    "gpt_oss": "gptoss",
    "granite": "qwen2_5",
    "ministral3": "mistral_medium_3_5",
    "mistral3": "mistral_medium_3_5",
    "mistral4": "mistral_medium_3_5",
    "mi": "mistral_7b_v0_3",
    "olmo": "olmo3_instruct",
    "phi3": "phi4_mini",
    "phi": "phi3_5",
    "qwen4": "qwen3_8",
    "smollm3": "smollm3",
}
with_and_without_lora = pytest.mark.parametrize("is_adapted", [False, True], ids=["full", "lora"])


@with_and_without_lora
@pytest.mark.parametrize("family", FAMILIES)
def test_logprobs_and_gradients(tmp_path, family, is_adapted):
    assert_fast_path_equals_transformers(make_family_model(tmp_path, family, is_adapted))


@pytest.mark.parametrize("family", [name for name in FAMILIES if not name.startswith(("qwen4", "phimoe"))])
def test_cuda_graph_capture(tmp_path, monkeypatch, family):
    assert_pass_is_capturable(make_family_model(tmp_path, family, True), monkeypatch)


@pytest.mark.parametrize("family", ["gemma3n_text", "gemma4", "gpt_oss", "qwen4_moe"])
def test_bf16_with_recomputation(tmp_path, family):
    """Rounding changes the selected experts and keys, so the bound is the error of transformers in bf16."""
    directory, samples = make_family_model(tmp_path, family, True), make_branching_samples(sampled=False)[2:]
    assert_same_gradient(directory, samples, cache_gb=1e-12)
    causal_lm, (_, expected) = load_causal_lm(directory, precision="bf16"), compute_padded_gradient(directory, samples)
    reference_error = (compute_padded_gradient(directory, samples, dtype=torch.bfloat16)[1] - expected).norm()
    assert (compute_tree_gradient(causal_lm, samples)[1] - expected).norm() < 2 * reference_error
    assert all(completion.ids for completion in sample_all(make_engine(causal_lm), [list(range(20))], 3))


@pytest.mark.parametrize("family", ["gemma4", "gpt_oss", "qwen4_moe"])
def test_compiled_gradients(tmp_path, monkeypatch, family):
    """Without Inductor, which takes a minute to generate code for a CPU."""
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))
    directory, samples = make_family_model(tmp_path, family, True), make_branching_samples()
    causal_lm, (_, expected) = load_causal_lm(directory, compile=True), compute_padded_gradient(directory, samples)
    assert (compute_tree_gradient(causal_lm, samples)[1] - expected).norm() < 1e-4 * expected.norm()
    assert causal_lm.checkpointing.compiled_forward


def test_two_rank_gradients(tmp_path):
    cases, samples = (("gemma4", False), ("gpt_oss", True), ("qwen4_moe", False)), make_branching_samples()
    directories = [make_family_model(tmp_path / family, family, is_adapted) for family, is_adapted in cases]
    runtime = {"device": "cpu", "precision": "fp32"}
    torch.save([(directory, runtime, [samples]) for directory in directories], tmp_path / "cases.pt")
    wait_for_job(start_torchrun(TESTS / "support" / "rank_gradients.py", tmp_path / "cases.pt"))
    for directory, (_, _, gradient) in zip(directories, torch.load(tmp_path / "results.pt"), strict=True):
        _, expected = compute_padded_gradient(directory, samples)
        assert (gradient - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # padding rows may hold NaN
@pytest.mark.parametrize("family", ["gemma2", "gemma4", "granitemoe_swa", "mistral4", "phi3"])
def test_triton_logprobs(tmp_path, monkeypatch, family):
    shrink_triton_buckets(monkeypatch)
    assert_triton_equals_transformers(make_family_model(tmp_path, family, True))


def train_to_answer(base, directory):
    turns = ((("user", f"Colour {number % 6}?"), ("assistant", chr(97 + number))) for number in range(24))
    rows = [{"messages": [{"role": role, "content": text} for role, text in pair]} for pair in turns]
    data = write_rows(directory / "answers.jsonl", rows)
    options = {"agent": {"system_prompt": "Go."}, "runtime": {"precision": "fp32"}}
    return searchtune.sft(base, data, directory / "answers", steps=40, batch_size=4, learning_rate=1e-2, **options)


@with_and_without_lora
@pytest.mark.parametrize("family", [name for name in FAMILIES if name not in CHAT_TEMPLATES])
def test_sft_rl_resume_and_export(toy, tmp_path, family, is_adapted):
    template = next(name for prefix, name in TEMPLATES.items() if family.startswith(prefix))
    tokenizer = make_template_tokenizer(template)
    stop_ids = get_stop_ids(template, tokenizer)
    if family == "gpt_oss":  # a random model never opens the final channel, so all its rewards would be equal
        base = make_family_model(tmp_path, family, False, tokenizer=tokenizer, eos_token_id=stop_ids)
        base = train_to_answer(base, tmp_path)
    else:  # more stop ids, so that a random model ends its turns
        base = make_family_model(
            tmp_path, family, False, tokenizer=tokenizer, eos_token_id=[*stop_ids, *range(0, 400, 8)]
        )
    assert_stages_work(toy, tmp_path, base, 2 if is_adapted else None)
