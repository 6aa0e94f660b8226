"""The local trainer: prefix-tree gradients, micro-batches, loss weights and the optimizer."""

import math
from random import Random

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from searchtune import RunError
from searchtune.models.attention.sdpa import TiledAttentionBackend, Tiler
from searchtune.models.families import FUSED_MODEL_TYPES
from searchtune.models.prefix_tree import pack_prefix_trees
from searchtune.settings.training import RlSettings, TrainSettings
from searchtune.training import forward_backward
from searchtune.training.loop import open_training_loop
from searchtune.training.optimizer import Optimizer
from searchtune.training.protocol import Objective, TrainingSample
from searchtune.training.rl.loss_weights import LossWeighting
from searchtune.training.trainer import LocalTrainer
from searchtune.types import Group, Score, TokenSequence, Trajectory
from tests.support.agents import TASK
from tests.support.commands import read_jsonl
from tests.support.gradients import (
    assert_same_gradient,
    compute_padded_gradient,
    compute_tree_gradient,
    make_branching_samples,
)
from tests.support.markers import DEVICES
from tests.support.models import (
    compute_reference_logprobs,
    load_causal_lm,
    load_reference_model,
    make_adapter,
    make_model,
)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", sorted(FUSED_MODEL_TYPES))
@pytest.mark.parametrize("use_lora", [False, True], ids=["full", "lora"])
def test_tree_gradient_equals_a_padded_pass(tmp_path, family, device, use_lora):
    samples, directory = make_branching_samples(), make_model(tmp_path / "base", family)
    if use_lora:
        directory = make_adapter(directory, tmp_path / "adapter")
    metrics = assert_same_gradient(directory, samples, 0.7, device=device)
    logprobs = LocalTrainer(load_causal_lm(directory, device=device)).compute_logprobs(
        [sample.tokens for sample in samples], 0.7
    )
    reference_model = load_reference_model(directory)
    for sample, actual in zip(samples, logprobs, strict=True):
        expected = compute_reference_logprobs(reference_model, sample.tokens.ids[:1], sample.tokens.ids[1:], 0.7)
        assert actual == pytest.approx([expected[index - 1] for index in sample.tokens.completion_indices], abs=1e-4)
    prefixes = {tuple(sample.tokens.ids[:end]) for sample in samples for end in range(1, len(sample.tokens.ids))}
    assert metrics["computed_tokens"] == len(prefixes)


@pytest.mark.parametrize("sampled", [True, False])
@pytest.mark.parametrize("micro_batch_tokens", [1, 260, 10_000])
def test_micro_batches_and_head_chunks_do_not_change_the_gradient(tiny, monkeypatch, micro_batch_tokens, sampled):
    monkeypatch.setitem(forward_backward.HEAD_CHUNK_LOGITS, "cpu", 5000)
    assert_same_gradient(tiny, make_branching_samples(sampled), micro_batch_tokens=micro_batch_tokens)


@pytest.mark.parametrize("device", DEVICES[:2])
@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
def test_bf16_gradient_is_close_to_fp32(tmp_path, family, device):
    tiny = make_model(tmp_path, family)
    _, expected = compute_padded_gradient(tiny, make_branching_samples())
    _, gradient = compute_tree_gradient(
        load_causal_lm(tiny, precision="bf16", micro_batch_tokens=260, device=device), make_branching_samples()
    )
    assert gradient.dtype == torch.float32
    assert (gradient - expected).norm() < 0.1 * expected.norm()


def test_tool_results_are_attended_to_but_have_no_logits(tiny):
    def compute_gradient_and_head_rows(result):
        causal_lm, rows = load_causal_lm(tiny), []
        causal_lm.model.lm_head.register_forward_hook(lambda _, inputs, output: rows.append(len(output)))
        return compute_tree_gradient(causal_lm, [TrainingSample(TokenSequence([1, 2, *result, 3, 4], [1, 5, 6]), 1.0)])[
            1
        ], rows

    first, rows = compute_gradient_and_head_rows([7, 8, 9])
    assert rows == [3]
    assert not torch.allclose(first, compute_gradient_and_head_rows([9, 8, 7])[0])


def test_no_tensor_grows_with_tokens_times_vocabulary_or_the_square_of_the_tree(tiny, monkeypatch):
    monkeypatch.setitem(forward_backward.HEAD_CHUNK_LOGITS, "cpu", 2**14)
    rng = Random(0)
    rows = [
        TrainingSample(TokenSequence([rng.randrange(256) for _ in range(100)], list(range(1, 100))), 1.0)
        for _ in range(30)
    ]
    trainer, sizes, events = LocalTrainer(load_causal_lm(tiny, micro_batch_tokens=10_000)), [], []

    class RecordSizes(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if isinstance(result, torch.Tensor):
                sizes.append(result.numel())
            return result

    head = trainer.causal_lm.model.lm_head
    head.register_forward_hook(lambda *_: events.append("built"))
    head.weight.register_hook(lambda _: events.append("freed"))
    with RecordSizes():
        trainer.accumulate_gradients(rows, Objective())
    assert max(sizes) <= 3000 * 64  # the MLP's width; the vocabulary is over 400
    assert len(events) > 100
    assert events == ["built", "freed"] * (len(events) // 2)


def test_a_tree_is_split_where_the_fewest_tokens_are_duplicated():
    sequences = [[0] * 10 + [task] * 40 + [rollout] * 10 for task in (1, 2) for rollout in (3, 4)]
    assert [list(tree.paths) for tree in pack_prefix_trees(sequences, 125)] == [[0, 1], [2, 3]]
    assert [len(tree.ids) for tree in pack_prefix_trees(sequences, 130)] == [130]


def test_zero_advantages_skip_computation_and_the_update(tiny):
    trainer = LocalTrainer(load_causal_lm(tiny))
    before = [weight.clone() for weight in trainer.optimizer.weights.values()]
    metrics = trainer.step(
        [TrainingSample(sample.tokens, 0.0) for sample in make_branching_samples()], 1e-2, Objective()
    )
    assert (metrics["computed_tokens"], metrics["loss"], metrics["grad_norm"]) == (0, 0, 0)
    assert all(map(torch.equal, before, trainer.optimizer.weights.values()))


def test_weights_average_over_groups_then_rollouts_then_tokens():
    def make_group(*members):
        rollouts = [
            Trajectory(TASK, 5, [], TokenSequence(completion_indices=list(range(length)))) for length, _, _ in members
        ]
        return Group(rollouts, [Score(base, advantage=advantage) for _, base, advantage in members])

    def compute_samples(groups, **settings):
        return LossWeighting(RlSettings(**settings)).compute_loss_weights(groups)[0]

    mixed = make_group((4, 1, 0.5), (10, 0, -0.5), (7, None, 0.0))
    tied, single_graded = make_group((3, 0, 0.0), (3, 0, 0.0)), make_group((3, 1, 0.0), (3, None, 0.0))
    assert [sample.weight for sample in compute_samples([mixed, tied, single_graded])] == [0.5 / 16, -0.5 / 40, 0, 0]
    assert [sample.weight for sample in compute_samples([mixed], length_divisor=50)] == [0.005, -0.005]


def test_a_nan_gradient_is_skipped_and_repeated_ones_stop_the_run(tiny, tmp_path):
    trainer, samples = LocalTrainer(load_causal_lm(tiny)), make_branching_samples()
    trainer.step(samples, 1e-3, Objective())

    def copy_state():
        moments = [value for state_dict in trainer.optimizer._adamw.state.values() for value in state_dict.values()]
        return [tensor.clone() for tensor in (*trainer.optimizer.weights.values(), *moments)]

    before = copy_state()
    trainer.optimizer.weights["model.norm.weight"].register_hook(lambda gradient: gradient * math.nan)
    with (
        pytest.raises(RunError, match="not finite"),
        open_training_loop("rl", trainer, tmp_path, TrainSettings()) as loop,
    ):
        for _ in loop.iterate_steps():
            loop.finish_step(trainer.step(samples, 1e-3, Objective()))
    metrics = read_jsonl(tmp_path / "metrics.jsonl")
    assert [(row["skipped_updates"], row["grad_norm"]) for row in metrics] == [(1, None)] * 2
    assert all(map(torch.equal, before, copy_state()))


def test_master_weights_preserve_small_updates_in_bf16():
    layer = torch.nn.Linear(1, 1, bias=False)
    torch.nn.init.ones_(layer.weight)
    optimizer = Optimizer(layer, torch.bfloat16, max_grad_norm=1.0)
    for _ in range(100):
        layer.weight.sum().backward()
        optimizer.step(1e-6)
    assert 1 - optimizer.weights["weight"].item() == pytest.approx(1e-4, rel=0.05)


@given(
    st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=8), min_size=1, max_size=8),
    st.integers(1, 4000),
    st.sampled_from([None, 1, 50]),
)
def test_every_node_attends_to_exactly_its_prefix(patterns, max_nodes, window):
    sequences = [np.repeat(sequence, 37).tolist() for sequence in patterns]  # long enough for several tiles
    trees = list(pack_prefix_trees(sequences, max_nodes))
    assert sorted(index for tree in trees for index in tree.paths) == list(range(len(sequences)))
    for tree in trees:
        assert len(tree.ids) <= max_nodes or len(tree.paths) == 1
        tiles = TiledAttentionBackend(tree, Tiler(torch.device("cpu"), torch.float32, 1, 1), window).tiles
        attended_nodes = [(tile.keys[: len(row)][row == 0] // 2).tolist() for tile in tiles for row in tile.bias[0, 0]]
        for index, path in tree.paths.items():
            assert tree.ids[path].tolist() == sequences[index]
            assert tree.get_parents()[path].tolist() == [-1, *path[:-1]]
            assert tree.positions[path].tolist() == list(range(len(path)))
            assert all(
                attended_nodes[node] == path[: depth + 1][-(window or depth + 1) :].tolist()
                for depth, node in enumerate(path)
            )
