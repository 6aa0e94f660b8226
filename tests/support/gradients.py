"""Test samples, and reference gradients computed by autograd on plain transformers models."""

import math
from dataclasses import replace
from random import Random

import pytest
import torch

from searchtune.training.protocol import Objective, TrainingSample
from searchtune.training.trainer import LocalTrainer
from searchtune.types import TokenSequence
from tests.support.models import compute_reference_logprobs, load_causal_lm, load_reference_model


def make_branching_samples(sampled=True):
    """Sequences of 3, 10, 50 and 200 completion tokens, with shared prefixes, results, a duplicate and two roots."""
    rng = Random(0)

    def make_ids(count):
        return [rng.randrange(256) for _ in range(count)]

    system, query, results = make_ids(40), make_ids(2), make_ids(150)
    sequences = [TokenSequence(make_ids(9))]
    sequences[0].append_completion(make_ids(4))
    for completion_length in (3, 10, 50, 200):
        sequence = TokenSequence(list(system))
        sequence.append_completion(query)
        sequence.ids += results[: 20 if completion_length == 10 else None]
        sequence.append_completion(make_ids(completion_length - 2))
        sequences.append(sequence)
    sequences.append(TokenSequence(list(sequences[2].ids), list(sequences[2].completion_indices)))
    for sequence in sequences:
        sequence.logprobs = [rng.uniform(-7, -5) for _ in sequence.completion_indices] if sampled else []
    return [TrainingSample(sequence, rng.uniform(-1, 1) / len(sequence.completion_indices)) for sequence in sequences]


def compute_flat_gradient(loss, model):
    """An unused parameter, such as one of a vision encoder, has a gradient of zero."""
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return torch.cat([part.flatten() for part in torch.autograd.grad(loss, parameters, materialize_grads=True)])


def compute_padded_gradient(directory, samples, temperature=1.0, dtype=torch.float32):
    """The reference implementation: one padded batch, full logits and an attention mask."""
    model = load_reference_model(directory, dtype)
    max_length = max(len(sample.tokens.ids) for sample in samples)
    ids = torch.tensor([sample.tokens.ids + [0] * (max_length - len(sample.tokens.ids)) for sample in samples])
    mask = torch.tensor([[index < len(sample.tokens.ids) for index in range(max_length)] for sample in samples])
    logits = model(input_ids=ids, attention_mask=mask, use_cache=False).logits[:, :-1].float() / temperature
    logprobs = logits.log_softmax(-1).gather(-1, ids[:, 1:, None])[..., 0]
    loss = 0
    for row, sample in zip(logprobs, samples, strict=True):
        completion_logprobs = row[torch.tensor(sample.tokens.completion_indices) - 1]
        terms = completion_logprobs
        if sample.tokens.logprobs:  # the value is the capped ratio, and the gradient is ratio * ∇logprob
            ratio = (
                (completion_logprobs.detach() - torch.tensor(sample.tokens.logprobs))
                .exp()
                .clamp(max=Objective().loss.ratio_cap)
            )
            terms = ratio * (completion_logprobs - completion_logprobs.detach()).exp()
        loss = loss - sample.weight * terms.sum()
    return loss.item(), compute_flat_gradient(loss, model)


def compute_tree_gradient(causal_lm, samples, temperature=1.0):
    trainer = LocalTrainer(causal_lm)
    metrics = trainer.accumulate_gradients(samples, Objective(temperature))
    return metrics, torch.cat([weight.grad.flatten() for weight in trainer.optimizer.weights.values()]).cpu()


def assert_same_gradient(directory, samples, temperature=1.0, **runtime):
    loss, expected = compute_padded_gradient(directory, samples, temperature)
    metrics, gradient = compute_tree_gradient(load_causal_lm(directory, **runtime), samples, temperature)
    assert metrics["loss"] == pytest.approx(loss, abs=1e-4)
    assert (gradient - expected).norm() < 1e-4 * expected.norm()
    return metrics


def compute_truncated_term(ratio, logprobs, cap=math.inf):
    """Return a term whose value is the capped ratio, and whose gradient is the capped ratio * ∇logprob."""
    return ratio.clamp(max=cap).detach() * (logprobs - logprobs.detach()).exp()


LOSS_VARIANTS = {
    "token": ({}, lambda logprobs, old_logprobs, weight: weight * (logprobs - old_logprobs).exp()),
    "none": (
        {"ratio": "none"},
        lambda logprobs, old_logprobs, weight: weight * compute_truncated_term(torch.ones(()), logprobs),
    ),
    "sequence": (
        {"ratio": "sequence", "ratio_cap": 1e9},
        lambda logprobs, old_logprobs, weight: (
            weight * compute_truncated_term((logprobs - old_logprobs).sum().exp(), logprobs)
        ),
    ),
    "capped": (
        {"ratio_cap": 1.05},
        lambda logprobs, old_logprobs, weight: (
            weight * compute_truncated_term((logprobs - old_logprobs).exp(), logprobs, 1.05)
        ),
    ),
    "capped sequence": (
        {"ratio": "sequence", "ratio_cap": 1.01},
        lambda logprobs, old_logprobs, weight: (
            weight * compute_truncated_term((logprobs - old_logprobs).sum().exp(), logprobs, 1.01)
        ),
    ),
    "ppo": (
        {"clip_low": 0.05, "clip_high": 0.1},
        lambda logprobs, old_logprobs, weight: torch.minimum(
            weight * (logprobs - old_logprobs).exp(), weight * (logprobs - old_logprobs).exp().clamp(0.95, 1.1)
        ),
    ),
    "kl": ({"kl_weight": 0.3}, lambda logprobs, old_logprobs, weight: weight * (logprobs - old_logprobs).exp()),
}


def make_off_policy_samples(model, kl_weight=0.0):
    rng, samples = Random(1), make_branching_samples()
    for index, sample in enumerate(samples):
        logprobs = compute_reference_logprobs(model, sample.tokens.ids[:1], sample.tokens.ids[1:])
        sample.tokens.logprobs = [
            logprobs[position - 1] + rng.gauss(0, 0.1) for position in sample.tokens.completion_indices
        ]
        reference_logprobs = [logprob + rng.gauss(0, 0.5) for logprob in sample.tokens.logprobs]
        samples[index] = replace(
            sample, kl_weight=kl_weight / len(reference_logprobs), reference_logprobs=reference_logprobs
        )
    return samples


def compute_formula_gradient(model, samples, loss_term):
    loss = 0
    for sample in samples:
        ids, positions = torch.tensor(sample.tokens.ids), torch.tensor(sample.tokens.completion_indices)
        logprobs = model(input_ids=ids[None]).logits[0].log_softmax(-1)[positions - 1, ids[positions]]
        log_ratios = torch.tensor(sample.reference_logprobs) - logprobs
        loss = loss - loss_term(logprobs, torch.tensor(sample.tokens.logprobs), sample.weight).sum()
        loss = loss + sample.kl_weight * (log_ratios.exp() - log_ratios - 1).sum()
    return loss.item(), compute_flat_gradient(loss, model)
