"""The CUDA runner, with its padding and static buffers. Without a GPU its kernels are interpreted, and not captured."""

import asyncio
from random import Random

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from searchtune.settings.agent import AgentSettings
from searchtune.training.protocol import Objective, TrainingSample
from searchtune.training.trainer import LocalTrainer
from searchtune.types import SampleRequest, TokenSequence
from tests.support.families import (
    assert_pass_is_capturable,
    assert_triton_equals_transformers,
    make_family_model,
    shrink_triton_buckets,
)
from tests.support.markers import TRITON_DEVICE, needs_triton
from tests.support.models import (
    FAMILIES,
    compute_reference_logprobs,
    load_causal_lm,
    load_reference_model,
    make_adapter,
    make_engine,
    make_model,
    sample_all,
)

pytestmark = [needs_triton, pytest.mark.filterwarnings("ignore::RuntimeWarning")]  # padding rows may hold NaN
pytestmark += [pytest.mark.gpu] if TRITON_DEVICE == "cuda" else []
PROMPTS = [[5, 6, 7, 8, 1], [5, 6, 7, 8, 1], [5, 6, 7, 2, 3, 4], [9]]
SMALL = {"num_attention_heads": 2, "num_key_value_heads": 1}
SMALL_HYBRID = SMALL | {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
SMALL_HYBRID |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2}


@pytest.fixture(autouse=True)
def small_buckets(monkeypatch):
    shrink_triton_buckets(monkeypatch)


def make_small_model(directory, family, is_adapted):
    """Norm weights and biases are random too, so that a runner which ignored them would fail."""
    base = make_model(directory / "base", family, **(SMALL_HYBRID if "3_5" in family else SMALL), perturb_vectors=True)
    return make_adapter(base, directory / "adapter") if is_adapted else base


@pytest.mark.parametrize(
    ("family", "is_adapted"), [*((family, False) for family in FAMILIES), ("qwen2", True), ("qwen3_5_moe", True)]
)
def test_samples_equal_transformers_under_preemption_and_across_an_update(tmp_path, monkeypatch, family, is_adapted):
    directory = make_small_model(tmp_path, family, is_adapted)
    is_hybrid = "3_5" in family
    preemptions = []
    causal_lm = load_causal_lm(directory, AgentSettings(context_tokens=11), device=TRITON_DEVICE, cache_gb=1e-9)
    monkeypatch.setattr("searchtune.inference.kv_cache.STATE_ROWS_PER_SEQUENCE", 8 if is_hybrid else 2)
    trainer, engine = LocalTrainer(causal_lm), make_engine(causal_lm, triton=True)
    for _ in range(2):
        expected = sample_all(make_engine(load_causal_lm(directory)), PROMPTS, 4, 0.7)
        scheduler, model = engine.scheduler, load_reference_model(directory)
        preempt = scheduler._preempt_youngest

        def record_preemption(scheduler=scheduler, preempt=preempt):
            preemptions.append(len(scheduler._running))
            preempt()

        scheduler._preempt_youngest = record_preemption
        completions = sample_all(engine, PROMPTS, 4, 0.7, [[*expected[0].ids[:2], 7]])
        for prompt, completion, reference in zip(PROMPTS, completions, expected, strict=True):
            assert completion.ids == reference.ids
            assert completion.logprobs == pytest.approx(
                compute_reference_logprobs(model, prompt, completion.ids, 0.7), abs=1e-4
            )
        trainer.step([TrainingSample(TokenSequence([5, 6, 7, 8, 1, 2], [4, 5]), 1.0)], 0.02, Objective())
        directory = tmp_path / f"step{trainer.update_count}"
        trainer.save_model(directory)
    assert preemptions


def test_transformers_layers_sample_as_transformers_does(tmp_path):
    assert_triton_equals_transformers(make_family_model(tmp_path, "gpt_oss", True, **SMALL))


def test_transformers_layers_can_be_captured(tmp_path, monkeypatch):
    assert_pass_is_capturable(make_family_model(tmp_path, "gpt_oss", True), monkeypatch)


def test_recorded_routes_equal_the_torch_backends(tmp_path):
    directory = make_small_model(tmp_path, "qwen3_moe", False)
    request = SampleRequest([5, 6, 7, 8, 1, 2], 3, 1.0, 0, routes_start_index=2)
    expected, actual = (
        asyncio.run(
            make_engine(load_causal_lm(directory, device=device), triton, record_routes=True).sample(request)
        ).routes
        for device, triton in (("cpu", False), (TRITON_DEVICE, True))
    )
    assert expected.shape == (6, 2, 2)
    assert np.array_equal(actual, expected)


class OperationTrace(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.calls.append((function, [value.shape if torch.is_tensor(value) else None for value in (*args, result)]))
        return result


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5_moe"])
def test_the_captured_region_depends_on_its_bucket_alone(tmp_path, monkeypatch, family):
    """It reads no value back, and runs the same operations and launches for any input values."""
    from triton.runtime.jit import KernelInterface

    engine = make_engine(load_causal_lm(make_small_model(tmp_path, family, True), device=TRITON_DEVICE), triton=True)
    run_pass, get_launcher = engine.runner.run_pass, KernelInterface.__getitem__
    traces, active = {}, []

    def trace_launcher(kernel, grid):
        def launch_kernel(*arguments, **options):
            active[-1].calls.append((kernel, grid, [value for value in arguments if not torch.is_tensor(value)]))
            with _disable_current_modes():
                get_launcher(kernel, grid)(*arguments, **options)

        return launch_kernel

    def trace_pass(inputs):
        active.append(OperationTrace())
        traces.setdefault(inputs.bucket, []).append(active[-1].calls)
        with active[-1]:
            return run_pass(inputs)

    monkeypatch.setattr(KernelInterface, "__getitem__", trace_launcher)
    engine.runner.run_pass, engine.runner._capture = trace_pass, lambda run: run
    for seed, lengths in enumerate([(5, 2), (3, 3)]):
        sample_all(engine, [Random(seed).sample(range(256), length + 3)[length : 2 * length] for length in lengths], 2)
        sample_all(engine, [Random(seed).sample(range(256), 5 - seed)], 2)
    assert {bool(bucket.prefill_count) for bucket, runs in traces.items() if len(runs) > 1} == {False, True}
    forbidden = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
    for first, *others in traces.values():
        assert all(calls == first for calls in others)
        operations = {call[0] for call in first if hasattr(call[0], "tags")}
        assert {operation for operation in operations if forbidden & set(operation.tags)} == set()
        assert torch.ops.aten.lift_fresh.default not in operations  # a tensor made from host values
