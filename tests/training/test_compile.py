"""Compiled training, and the fallbacks for out-of-memory errors and a missing compiler."""

import logging

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

from searchtune import RunError
from searchtune.models import compile as compilation
from searchtune.models import device, gated_delta_net
from searchtune.settings.runtime import RuntimeSettings
from searchtune.training.protocol import Objective, TrainingSample
from searchtune.training.trainer import LocalTrainer
from searchtune.types import TokenSequence
from tests.support.gradients import compute_padded_gradient, compute_tree_gradient, make_branching_samples
from tests.support.markers import CUDA
from tests.support.models import load_causal_lm, make_adapter, make_model


@pytest.fixture
def use_backend(monkeypatch):
    """Replaces Inductor, which takes a minute to generate code for a CPU."""
    compile_function = torch.compile

    def set_backend(backend):
        torch.compiler.reset()
        monkeypatch.setattr(
            torch, "compile", lambda function, **options: compile_function(function, backend=backend, **options)
        )
        return backend

    monkeypatch.setattr(compilation, "_has_failed", False)
    yield set_backend
    torch.compiler.reset()


def assert_gradient(trainer, expected):
    gradient = torch.cat([weight.grad.flatten() for weight in trainer.optimizer.weights.values()])
    assert (gradient - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize("family", ["qwen3", "qwen3_5_moe"])
def test_compilation_count_is_independent_of_layers_and_lengths(tmp_path, use_backend, family):
    counter, counts = use_backend(CompileCounterWithBackend("aot_eager")), []
    for layer_count in (2, 6):
        config = {"layer_types": ["linear_attention", "full_attention"] * (layer_count // 2)} if "3_5" in family else {}
        base = make_model(tmp_path / f"base{layer_count}", family, num_hidden_layers=layer_count, **config)
        directory, samples = make_adapter(base, tmp_path / f"adapter{layer_count}"), make_branching_samples()
        # The smaller budget recomputes every layer.
        trainer = LocalTrainer(
            load_causal_lm(directory, compile=True, micro_batch_tokens=260, cache_gb=1e-9 if counts else 1)
        )
        counts.append(counter.frame_count)
        trainer.accumulate_gradients(samples, Objective())
        assert_gradient(trainer, compute_padded_gradient(directory, samples)[1])
        counts.append(counter.frame_count)
    assert counts[0] > 0
    assert len(set(counts)) == 1


@pytest.mark.parametrize("device", [CUDA])
@pytest.mark.parametrize("family", ["qwen3", "qwen3_5"])
def test_compiled_bf16_gradient_is_close_to_fp32(tmp_path, family, device):
    directory, samples = (
        make_model(tmp_path, family, max_position_embeddings=8192),
        make_branching_samples(sampled=False),
    )
    causal_lm = load_causal_lm(directory, device=device, precision="bf16", compile=True)
    (_, expected), (_, gradient) = (
        compute_padded_gradient(directory, samples),
        compute_tree_gradient(causal_lm, samples),
    )
    assert causal_lm.checkpointing.compiled_forward
    assert (gradient - expected).norm() < 0.1 * expected.norm()


def test_missing_compiler_falls_back_to_eager_and_warns_once(tiny, monkeypatch, caplog):
    monkeypatch.setattr(compilation, "_has_failed", False)
    monkeypatch.setattr(logging.getLogger("searchtune"), "handlers", [caplog.handler])
    monkeypatch.setattr(logging.getLogger("searchtune"), "propagate", False)
    torch.compiler.reset()
    with torch._inductor.config.patch({"cpp.cxx": ("no-such-compiler",), "force_disable_caches": True}):
        trainers = [LocalTrainer(load_causal_lm(tiny, compile=True)) for _ in range(2)]
    assert caplog.text.count("Training uncompiled") == 1
    trainers[0].accumulate_gradients(make_branching_samples(), Objective())
    assert_gradient(trainers[0], compute_padded_gradient(tiny, make_branching_samples())[1])


def test_unsupported_gpu_disables_triton_and_warns_once(monkeypatch):
    warnings, gpu = [], torch.device("cuda", 99)
    monkeypatch.setattr(compilation.logger, "warning", warnings.append)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (7, 5))
    assert [compilation.can_use_triton(gpu) for _ in range(2)] == [False, False]
    assert ["compute capability" in warning for warning in warnings] == [True]


def limit_memory(causal_lm, max_tokens):
    """Fails in the first layer's backward pass, when the later layers have accumulated their gradients."""

    def check_size(gradient):
        if gradient.shape[1] > max_tokens:
            raise torch.OutOfMemoryError

    def add_check(module, inputs, outputs):
        outputs.register_hook(check_size)

    causal_lm.model.base_model.layers[0].register_forward_hook(add_check)


def test_out_of_memory_splits_the_micro_batch_and_keeps_the_gradient(tiny):
    trainer, samples = LocalTrainer(load_causal_lm(tiny)), make_branching_samples()
    limit_memory(trainer.causal_lm, 400)
    metrics = trainer.accumulate_gradients(samples, Objective())
    loss, expected = compute_padded_gradient(tiny, samples)
    assert trainer.micro_batch_tokens < 400
    assert metrics["loss"] == pytest.approx(loss, abs=1e-4)
    assert_gradient(trainer, expected)


def test_out_of_memory_on_one_sequence_names_the_setting(tiny):
    trainer = LocalTrainer(load_causal_lm(tiny))
    limit_memory(trainer.causal_lm, 100)
    with pytest.raises(RunError, match=r"one sequence of 389 tokens.*agent.context_tokens"):
        trainer.accumulate_gradients(make_branching_samples(), Objective())


def test_delta_net_makes_one_kernel_call_per_tree_depth(tmp_path, monkeypatch):
    """The kernel is a fake with flash-linear-attention's interface."""
    from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

    def run_varlen(*inputs, initial_state, cu_seqlens, cu_seqlens_cpu, **options):
        calls.append(cu_seqlens.diff().tolist())
        parts = zip(initial_state.split(1), *(values.split(calls[-1], dim=1) for values in inputs), strict=True)
        results = [torch_chunk_gated_delta_rule(*values, initial_state=state, **options) for state, *values in parts]
        return torch.cat([outputs for outputs, _ in results], dim=1), torch.cat([state for _, state in results])

    monkeypatch.setattr(gated_delta_net, "find_varlen_kernel", lambda *_: run_varlen)
    directory, calls = make_model(tmp_path, "qwen3_5"), []
    tails = ([2, 4, 4, 0], [2, 5, 0], [3, 3, 3, 6, 0], [3, 3, 3, 7, 7, 7, 0])
    samples = [TrainingSample(TokenSequence([1, 1, *tail], [len(tail) + 1]), 1.0) for tail in tails]
    (_, expected), (_, gradient) = (
        compute_padded_gradient(directory, samples),
        compute_tree_gradient(load_causal_lm(directory), samples),
    )
    assert calls == [[2], [1, 3], [2, 1, 1, 3]] * 2
    assert (gradient - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize(
    ("cpu_name", "has_amx", "dtype"),
    [("AMD EPYC", False, torch.bfloat16), ("Intel Xeon", True, torch.bfloat16), ("Intel Xeon", False, torch.float32)],
)
def test_a_cpu_uses_bf16_only_where_it_is_faster(monkeypatch, cpu_name, has_amx, dtype):
    monkeypatch.setattr(device, "has_x86_kernels", lambda: True)
    monkeypatch.setattr(
        torch.cpu, "get_capabilities", lambda: {"cpu_name": cpu_name, "amx_bf16": has_amx, "avx512_bf16": True}
    )
    assert device.DeviceContext.from_settings(RuntimeSettings(device="cpu")).dtype == dtype


def test_a_step_reports_its_throughput(tiny):
    from torch.utils.flop_counter import FlopCounterMode

    trainer = LocalTrainer(load_causal_lm(tiny))
    metrics = trainer.step(make_branching_samples(), 1e-3, Objective())
    assert min(metrics["tokens_per_second"], metrics["mfu"], metrics["peak_memory_gb"]) > 0
    with FlopCounterMode(display=False) as counter:
        trainer.accumulate_gradients([TrainingSample(TokenSequence(list(range(11)), [8, 9, 10]), 1.0)], Objective())
    assert (
        trainer._meter._model_flops.count_flops(10, 0, 3, True)
        == counter.get_flop_counts()["Global"][torch.ops.aten.mm]
    )
