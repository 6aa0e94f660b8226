"""The trainer's optimized code paths, against the reference implementation."""

from random import Random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch._subclasses import FakeTensorMode
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.utils.flop_counter import FlopCounterMode

from searchtune.models import activation_checkpointing
from searchtune.models.attention import ScoreOptions, flex, sdpa
from searchtune.models.attention.flex import FlexAttentionBackend
from searchtune.models.attention.sdpa import TiledAttentionBackend, Tiler
from searchtune.models.prefix_tree import pack_prefix_trees
from searchtune.settings.training import LossSettings
from searchtune.training.forward_backward import MicroBatch
from searchtune.training.protocol import Objective, TrainingSample
from searchtune.types import TokenSequence
from tests.support.gradients import (
    assert_same_gradient,
    compute_padded_gradient,
    compute_tree_gradient,
    make_branching_samples,
)
from tests.support.markers import CUDA, needs_cuda
from tests.support.models import load_causal_lm, make_adapter, make_model

CPU = torch.device("cpu")


def test_a_larger_activation_budget_reduces_flops_and_preserves_the_gradient(tmp_path):
    directory, samples, flop_counts = make_model(tmp_path, "qwen2", num_hidden_layers=3), make_branching_samples(), []
    for cache_gb in (1e-12, 8e-4, 1):  # saves the activations of no layer, one layer, and all layers
        assert_same_gradient(directory, samples, cache_gb=cache_gb)
        with FlopCounterMode(display=False) as counter:
            compute_tree_gradient(load_causal_lm(directory, cache_gb=cache_gb), samples)
        flop_counts.append(counter.get_flop_counts()["Global"][torch.ops.aten.mm])
    assert flop_counts[0] > flop_counts[1] > flop_counts[2]


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5_moe", "gpt_oss"])
def test_saving_only_matmul_outputs_preserves_the_gradient(tmp_path, monkeypatch, family):
    monkeypatch.setattr(activation_checkpointing, "LAYER_TO_MATMUL_BYTES_RATIO", 10**6)
    base = make_model(tmp_path / "base", family)
    for directory in (base, make_adapter(base, tmp_path / "adapter")):
        assert_same_gradient(directory, make_branching_samples())


def test_full_layers_are_saved_only_after_all_linear_outputs_fit(tmp_path):
    directory, samples = make_model(tmp_path, "qwen2", num_hidden_layers=4), make_branching_samples()
    expected, costs = compute_padded_gradient(directory, samples)[1], []
    for cache_gb in np.geomspace(1e-5, 1e-2, 16):
        causal_lm, forward_calls = load_causal_lm(directory, cache_gb=cache_gb), []
        for layer in causal_lm.model.base_model.layers:
            layer.mlp.act_fn.register_forward_hook(lambda *_, forward_calls=forward_calls: forward_calls.append(1))
        with FlopCounterMode(display=False) as counter:
            assert (compute_tree_gradient(causal_lm, samples)[1] - expected).norm() < 1e-4 * expected.norm()
        costs.append((len(forward_calls) - 4, counter.get_flop_counts()["Global"][torch.ops.aten.mm]))
    assert costs == sorted(costs, reverse=True)
    assert {4, 2, 0} < {recomputed_layers for recomputed_layers, _ in costs}
    assert {matmul_flops for recomputed_layers, matmul_flops in costs if recomputed_layers < 4} == {costs[-1][1]}


@pytest.mark.parametrize("max_saved_keys", [0, 10_000])
def test_bf16_attention_matches_the_reference_gradient(tiny, monkeypatch, max_saved_keys):
    monkeypatch.setattr(sdpa, "MAX_SAVED_SCORE_KEYS", max_saved_keys)
    samples = make_branching_samples(sampled=False)
    (_, expected), (_, gradient) = (
        compute_padded_gradient(tiny, samples),
        compute_tree_gradient(load_causal_lm(tiny, precision="bf16"), samples),
    )
    assert (gradient - expected).norm() < 0.03 * expected.norm()


@pytest.mark.parametrize("ratio", ["token", "sequence"])
def test_backward_does_not_synchronize_with_the_device(tiny, ratio):
    """Fake tensors have no values, so any operation that would synchronize with the GPU fails on them."""
    causal_lm = load_causal_lm(tiny)
    micro_batch = MicroBatch(causal_lm, make_branching_samples(), 0.7)
    with FakeTensorMode(allow_non_fake_inputs=True):
        causal_lm.compute_tree_hidden_states = lambda tree: torch.zeros(
            len(tree.ids), causal_lm.config.hidden_size, requires_grad=True
        )
        totals = micro_batch.backward(Objective(0.7, LossSettings(ratio=ratio)), 0)
        with pytest.raises(RuntimeError):
            totals[0].item()


@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=5), min_size=1, max_size=4), st.sampled_from([64, 97]))
def test_block_lists_equal_those_of_the_dense_mask(patterns, repeat_count):
    [tree] = pack_prefix_trees([np.repeat(sequence, repeat_count).tolist() for sequence in patterns], 10**6)
    mask = FlexAttentionBackend(tree, CPU).mask
    expected = create_block_mask(mask.mask_mod, None, None, *mask.shape[-2:], device="cpu")
    for kind in ("kv", "full_kv", "q", "full_q"):
        assert list_blocks(mask, kind) == list_blocks(expected, kind)


@pytest.mark.parametrize("window", [1, 100, 300])
def test_a_window_skips_only_blocks_without_a_visible_key(window):
    [tree] = pack_prefix_trees([[0] * 700, [0] * 400 + [1] * 300, [0] * 30 + [2] * 200], 10**6)
    mask = FlexAttentionBackend(tree, CPU, window).mask
    expected = create_block_mask(mask.mask_mod, None, None, *mask.shape[-2:], device="cpu")
    assert (mask.to_dense() >= expected.to_dense()).all()
    assert mask.to_dense().sum() < FlexAttentionBackend(tree, CPU).mask.to_dense().sum()
    for actual_row, expected_row in zip(list_blocks(mask, "full_kv"), list_blocks(expected, "full_kv"), strict=True):
        assert set(actual_row) <= set(expected_row)


def list_blocks(mask, kind):
    counts, indices = (getattr(mask, f"{kind}_{part}")[0, 0].tolist() for part in ("num_blocks", "indices"))
    return [row[:count] for count, row in zip(counts, indices, strict=True)]


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize(("window", "softcap", "has_sinks"), [(None, None, False), (140, 0.5, True)])
def test_flex_attention_equals_tiled_attention(monkeypatch, window, softcap, has_sinks):
    monkeypatch.setattr(flex, "_compile_kernel", lambda: flex_attention)  # compiling takes half a minute
    [tree] = pack_prefix_trees([sample.tokens.ids for sample in make_branching_samples()], 10**6)
    inputs = [torch.randn(1, heads, len(tree.ids), 16) for heads in (6, 2, 2)]
    options = ScoreOptions(0.3, softcap, 3 * torch.randn(6) if has_sinks else None)
    expected = TiledAttentionBackend(tree, Tiler(CPU, torch.float32, 2, 3), window).attend(*inputs, options)
    assert torch.allclose(FlexAttentionBackend(tree, CPU, window).attend(*inputs, options), expected, atol=1e-5)


@pytest.mark.parametrize("device", [CUDA])
@pytest.mark.parametrize("family", ["qwen3", "gemma2", "granite_swa"])
def test_flex_attention_matches_the_reference_gradient(tmp_path, device, family):
    directory, samples = make_model(tmp_path, family, head_dim=128), make_branching_samples(sampled=False)
    causal_lm = load_causal_lm(directory, device=device, precision="bf16", micro_batch_tokens=300)
    assert flex.can_use_flex(causal_lm.device_context, 128)
    (_, expected), (_, gradient) = (
        compute_padded_gradient(directory, samples),
        compute_tree_gradient(causal_lm, samples),
    )
    assert (gradient - expected).norm() < 0.03 * expected.norm()


@needs_cuda
@pytest.mark.gpu
def test_16_long_rollouts_train_a_4b_model_on_an_80_gb_gpu(tmp_path):
    from searchtune.training.trainer import LocalTrainer

    if torch.cuda.mem_get_info()[1] < 78 * 2**30:
        pytest.skip("the GPU has less than 80 GB")
    sizes = {"hidden_size": 2560, "intermediate_size": 9728, "num_hidden_layers": 36, "num_attention_heads": 32}
    sizes |= {"num_key_value_heads": 8, "head_dim": 128, "vocab_size": 151_936, "max_position_embeddings": 8192}
    directory = make_model(tmp_path, "qwen3", tie_word_embeddings=True, initializer_range=0.02, **sizes)
    trainer, rng = LocalTrainer(load_causal_lm(directory, device="cuda", precision="bf16")), Random(0)
    samples = [
        TrainingSample(TokenSequence(rng.choices(range(256), k=8000), list(range(6000, 8000))), 1e-4) for _ in range(16)
    ]
    for _ in range(2):  # the second step also has AdamW's moments allocated
        assert trainer.step(samples, 1e-6, Objective())["grad_norm"] > 0
    assert torch.cuda.max_memory_reserved() < 80 * 2**30
