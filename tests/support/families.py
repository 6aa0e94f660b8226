"""Comparisons of a model family's fast path with transformers and peft."""

from random import Random

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig, AutoTokenizer

import searchtune
from searchtune.models.config import ModelConfig
from searchtune.models.directory import ModelDirectory
from searchtune.models.experts import list_expert_stacks
from searchtune.settings.agent import AgentSettings
from tests.support.commands import read_jsonl, run_cli
from tests.support.gradients import assert_same_gradient, make_branching_samples
from tests.support.markers import TRITON_DEVICE
from tests.support.models import (
    compute_reference_logprobs,
    load_causal_lm,
    load_reference_model,
    make_adapter,
    make_engine,
    make_model,
    sample_all,
)
from tests.support.training import HashGrader

PREFIX = Random(0).choices(range(256), k=150)
PROMPTS = [[*PREFIX, 1], [*PREFIX, 1], [*PREFIX[:70], 4, 2, 3], [9]]
SHORT_PROMPTS = [[*PREFIX[:9], 1], [*PREFIX[:9], 2, 3], [9]]
TRITON_MINIMUMS = ("MIN_SAMPLES", "MIN_SAMPLES_WITH_PREFILL", "MIN_PREFILL_TOKENS", "MIN_SPARE_TILES")


def make_family_model(directory, family, is_adapted, **options):
    base = make_model(directory / "base", family, perturb_vectors=True, **options)
    return make_adapter(base, directory / "adapter") if is_adapted else base


def assert_same_samples(directory, engine, prompts, max_tokens):
    """The second call drafts the first call's samples, followed by a wrong token."""
    model, completions = load_reference_model(directory), sample_all(engine, prompts, max_tokens, 0.7)
    drafted = sample_all(engine, prompts, max_tokens, 0.7, [[*completions[0].ids[: max_tokens // 2], 7]])
    for prompt, first, second in zip(prompts, completions, drafted, strict=True):
        expected = pytest.approx(compute_reference_logprobs(model, prompt, first.ids, 0.7), abs=2e-4)
        assert (first.logprobs, second.logprobs, second.ids) == (expected, expected, first.ids)


def assert_fast_path_equals_transformers(directory):
    causal_lm = load_causal_lm(directory, micro_batch_tokens=140)
    assert causal_lm.shares_prefixes
    assert all(
        len(stack.wrappers) == 2 * bool(causal_lm.weights.adapter) for stack in list_expert_stacks(causal_lm.model)
    )
    assert_same_samples(directory, make_engine(causal_lm), PROMPTS, 6)
    assert_same_gradient(directory, make_branching_samples(), 0.7)


def shrink_triton_buckets(monkeypatch):
    """The interpreter runs each padded row in Python."""
    from searchtune.inference import triton_backend
    from searchtune.kernels import paged_attention

    for name in TRITON_MINIMUMS:
        monkeypatch.setattr(triton_backend, name, 2)
    monkeypatch.setattr(paged_attention, "MIN_CHUNK_TOKENS", 4)
    monkeypatch.setattr(paged_attention, "MAX_CHUNKS", 2)


def assert_triton_equals_transformers(directory):
    causal_lm = load_causal_lm(directory, AgentSettings(context_tokens=16), device=TRITON_DEVICE)
    assert_same_samples(directory, make_engine(causal_lm, triton=True), SHORT_PROMPTS, 3)


def assert_pass_is_capturable(directory, monkeypatch):
    """The decoder reads no tensor value on the host and copies none from it. Triton kernels are not launched."""
    from triton.runtime.jit import KernelInterface

    engine, operations = make_engine(load_causal_lm(directory, device=TRITON_DEVICE), triton=True), set()

    class OperationTrace(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            is_gather = function is torch.ops.aten.index.Tensor and args[1][-1].dtype != torch.bool
            if not is_gather:
                operations.add(function)
            return function(*args, **(kwargs or {}))

    def trace_pass(inputs, run_pass=engine.runner.run_pass):
        run_pass(inputs)  # as before a capture; LongRoPE computes its frequencies once
        with OperationTrace():
            return torch.zeros_like(run_pass(inputs)[0]), None

    monkeypatch.setattr(KernelInterface, "__getitem__", lambda *_: lambda *_, **__: None)
    engine.runner.run_pass, engine.runner._capture = trace_pass, lambda run: run
    sample_all(engine, SHORT_PROMPTS, 1)
    forbidden = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    assert operations
    assert {operation for operation in operations if forbidden & set(operation.tags)} == set()
    assert torch.ops.aten.lift_fresh.default not in operations


def compute_logits(model):
    with torch.no_grad():
        return model(input_ids=torch.arange(40)[None]).logits


def assert_stages_work(toy, directory, base, rank, device="cpu", replay_routing=False):
    """Run SFT, RL with and without an interruption, and an export."""
    runtime = {"device": device, "precision": "fp32"}
    agent = {"system_prompt": "Go.", "max_tokens": 30}
    options = {"learning_rate": 5e-3, "runtime": runtime}
    sft_model = searchtune.sft(
        base, toy.data, directory / "sft", steps=2, batch_size=2, agent=agent, lora={"rank": rank}, **options
    )
    options |= {"prompts": 1, "group_size": 8, "holdout": 0, "grader": HashGrader()}
    options["reward"] = {"length_weight": 0, "evidence_weight": 0, "redundancy_weight": 0}
    options["loss"] = {"kl_weight": 0.1, "replay_routing": replay_routing}
    for name, steps in (("uninterrupted", 2), ("resumed", 1), ("resumed", 2)):
        rl_model = searchtune.rl(sft_model, toy.tasks, toy.index, directory / name, steps=steps, **options)
    first, second = read_jsonl(directory / "resumed" / "metrics.jsonl")
    assert max(first["sampler_kl"], second["sampler_kl"]) < 1e-6
    # Advantages sum to 0, so the loss is the KL term: at first the policy is the SFT model, adapter included.
    assert abs(first["loss"]) < 1e-5
    assert second["loss"] > max(1e-7, 10 * abs(first["loss"]))
    assert (rl_model / "adapter_config.json").exists() == bool(rank)
    expected = compute_logits(load_reference_model(rl_model))
    assert torch.allclose(
        expected,
        compute_logits(load_reference_model(directory / "uninterrupted" / "model")),
        atol=0 if device == "cpu" else 1e-3,
    )
    assert not any(
        torch.allclose(expected, compute_logits(load_reference_model(checkpoint)), atol=1e-3)
        for checkpoint in (base, sft_model)
    )

    export_directory = directory / "export"
    assert run_cli("export", "--model", directory / "resumed", "--out", export_directory, "--precision", "fp32") == 0
    model_class = getattr(transformers, AutoConfig.from_pretrained(base).architectures[0])
    model, loading_info = model_class.from_pretrained(export_directory, output_loading_info=True)
    assert not any(loading_info.values())
    assert torch.allclose(compute_logits(model), expected, atol=1e-4)
    base_names, exported_names = (
        {name for file in path.glob("*.safetensors") for name in load_file(file)} for path in (base, export_directory)
    )
    assert base_names == exported_names
    assert AutoConfig.from_pretrained(export_directory).architectures == [model_class.__name__]
    # The template of a model without tool calls is extended.
    expected_template = ModelConfig(ModelDirectory.find(base), AgentSettings()).chat.tokenizer.chat_template
    assert AutoTokenizer.from_pretrained(export_directory).chat_template == expected_template
    assert searchtune.ask("Colour 1?", export_directory, toy.index).messages[0]["content"].startswith("Go.")
