"""Every loss variant, against its formula differentiated by autograd on a plain transformers model."""

import asyncio
import math
from dataclasses import replace
from random import Random

import numpy as np
import pytest
import torch

from searchtune import InputError
from searchtune.inference.engine import InferenceEngine
from searchtune.settings.agent import AgentSettings
from searchtune.settings.training import LossSettings
from searchtune.training import forward_backward
from searchtune.training.loss import LossTargets, compute_loss_gradient
from searchtune.training.protocol import Objective, TrainingSample
from searchtune.training.trainer import LocalTrainer
from searchtune.types import TokenSequence
from tests.support.agents import TASK
from tests.support.commands import read_jsonl
from tests.support.gradients import LOSS_VARIANTS, compute_formula_gradient, make_off_policy_samples
from tests.support.models import load_causal_lm, load_reference_model, make_adapter, make_model
from tests.support.training import run_toy_rl


@pytest.mark.parametrize("variant", LOSS_VARIANTS)
def test_loss_variant_gradient_matches_its_formula(tiny, variant, monkeypatch):
    monkeypatch.setitem(forward_backward.HEAD_CHUNK_LOGITS, "cpu", 5000)
    settings, loss_term = LOSS_VARIANTS[variant]
    samples = make_off_policy_samples(load_reference_model(tiny), settings.get("kl_weight", 0))
    loss, expected = compute_formula_gradient(load_reference_model(tiny), samples, loss_term)
    trainer = LocalTrainer(load_causal_lm(tiny, micro_batch_tokens=260))
    metrics = trainer.accumulate_gradients(samples, Objective(1.0, LossSettings(**settings)))
    gradient = torch.cat([weight.grad.flatten() for weight in trainer.optimizer.weights.values()])
    assert metrics["loss"] == pytest.approx(loss, abs=1e-3)
    assert (gradient - expected).norm() < 1e-3 * expected.norm()
    assert (metrics["clipped_tokens"] > 0) == ("cap" in variant or variant == "ppo")


def test_extreme_importance_ratios_are_capped_and_counted_by_default():
    sample = TrainingSample(
        TokenSequence([0] * 6, [1, 2, 3, 4, 5], [math.nan, -math.inf, -101.0, -20.9, -1.0]), [0, 0, 1, -1, 1]
    )
    logprobs = torch.tensor([-math.inf, -math.inf, -1.0, -1.0, -1.0])
    gradient, totals = compute_loss_gradient(logprobs, LossTargets.from_samples([sample], "cpu"), LossSettings())
    assert gradient.tolist() == [0, 0, -2, 2, -1]
    assert (totals[0].item(), totals[2].item()) == (-1, 2)


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5_moe"])
def test_routing_replay_trains_the_experts_that_the_sampler_selected(tmp_path, family):
    directory = make_adapter(make_model(tmp_path / "base", family), tmp_path / "adapter")
    causal_lm = load_causal_lm(directory, AgentSettings(max_tokens=40))
    causal_lm.chat.stop_ids = frozenset(range(0, 500, 5))  # so that turns are short
    conversation = InferenceEngine(causal_lm, record_routes=True).create_policy(1.0).start_conversation([], Random(0))
    asyncio.run(conversation.generate_turn(TASK.messages))
    asyncio.run(conversation.generate_turn([{"role": "tool", "content": "x"}]))
    tokens = conversation.tokens
    assert np.concatenate(tokens.routes).shape == (len(tokens.ids) - 1, causal_lm.config.num_hidden_layers, 2)

    def compute_gradient(sequence):
        trainer = LocalTrainer(load_causal_lm(directory))
        metrics = trainer.accumulate_gradients([TrainingSample(sequence, 1.0)], Objective())
        return metrics["sampler_kl"], torch.cat(
            [weight.grad.flatten() for weight in trainer.optimizer.weights.values()]
        )

    (replayed_kl, replayed), (_, unconstrained) = compute_gradient(tokens), compute_gradient(replace(tokens, routes=[]))
    assert replayed_kl < 1e-7
    assert (replayed - unconstrained).norm() < 1e-4 * unconstrained.norm()
    assert compute_gradient(replace(tokens, routes=[(routes + 1) % 4 for routes in tokens.routes]))[0] > 1e-5


def test_minibatches_after_the_first_are_off_policy(toy, tmp_path):
    fp32 = {"device": "cpu", "precision": "fp32"}
    for minibatch_count in (1, 3):
        run_toy_rl(
            toy,
            tmp_path / str(minibatch_count),
            steps=1,
            prompts=6,
            runtime=fp32,
            loss={"minibatches": minibatch_count},
        )
    [on_policy], [off_policy] = (read_jsonl(tmp_path / name / "metrics.jsonl") for name in "13")
    assert on_policy["sampler_kl"] < 1e-8 < off_policy["sampler_kl"]
    with pytest.raises(InputError, match="cannot be more than `prompts`"):
        run_toy_rl(toy, tmp_path / "many", loss={"minibatches": 3})


def test_routing_replay_is_rejected_for_a_dense_model(toy, tmp_path):
    with pytest.raises(InputError, match="mixture of experts"):
        run_toy_rl(toy, tmp_path, loss={"replay_routing": True})
