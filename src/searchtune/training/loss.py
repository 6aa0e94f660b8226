"""The SFT and policy gradient losses. Every variant reduces to a coefficient on the gradient of each logprob."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from searchtune.settings.training import LossSettings
from searchtune.training.protocol import TrainingSample

MAX_LOG_RATIO = 20.0


@dataclass(frozen=True)
class LossTargets:
    """The completion tokens of a batch of samples, concatenated. Every field has shape [tokens]."""

    token_ids: Tensor
    sample_indices: Tensor
    weights: Tensor
    sampler_logprobs: Tensor
    """NaN for a supervised token, which was not sampled."""
    kl_weights: Tensor
    reference_logprobs: Tensor

    @classmethod
    def from_samples(cls, samples: Sequence[TrainingSample], device: torch.device) -> "LossTargets":
        rows = []
        for sample_index, sample in enumerate(samples):
            tokens = sample.tokens
            fields: tuple[Any, ...] = (
                np.array(tokens.ids)[tokens.completion_indices],
                sample_index,
                np.array(sample.weight, np.float32),
                np.array(tokens.logprobs or np.nan, np.float32),
                np.array(sample.kl_weight, np.float32),
                np.array(sample.reference_logprobs or 0, np.float32),
            )
            rows.append(np.broadcast_arrays(*fields))
        return cls(*(torch.from_numpy(np.concatenate(column)).to(device) for column in zip(*rows, strict=True)))

    def __getitem__(self, index: Tensor | slice) -> "LossTargets":
        return LossTargets(*(column[index] for column in vars(self).values()))

    def compute_log_ratios(self, logprobs: Tensor) -> Tensor:
        return torch.where(self.sampler_logprobs.isnan(), 0, logprobs - self.sampler_logprobs.nan_to_num())

    def compute_sequence_log_ratios(self, logprobs: Tensor, sample_count: int) -> Tensor:
        """Return the sum of log ratios per sample, of shape [sample_count]. The targets must not be a slice."""
        return logprobs.new_zeros(sample_count).index_add_(0, self.sample_indices, self.compute_log_ratios(logprobs))


def compute_loss_gradient(
    logprobs: Tensor, targets: LossTargets, settings: LossSettings, sequence_log_ratios: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Return d loss / d `logprobs`, of shape [tokens], and totals of shape [3].

    The totals are the loss, the estimate of KL(sampler, trainer), and the count of clipped or capped ratios.
    """
    weights = targets.weights
    token_log_ratios = targets.compute_log_ratios(logprobs)
    log_ratios = token_log_ratios if sequence_log_ratios is None else sequence_log_ratios[targets.sample_indices]
    ratios = torch.ones_like(token_log_ratios) if settings.ratio == "none" else _clamp_log_ratios(log_ratios).exp()
    capped_ratios = ratios.clamp(max=settings.ratio_cap or torch.inf)

    # PPO takes the minimum of the clipped and unclipped terms, so it clips only in the direction of the advantage.
    min_ratio = 1 - (settings.clip_low or torch.inf)
    max_ratio = 1 + (settings.clip_high or torch.inf)
    is_clipped = torch.where(weights > 0, ratios > max_ratio, ratios < min_ratio)
    clipped_ratios = torch.where(is_clipped, capped_ratios.clamp(min_ratio, max_ratio), capped_ratios)
    gradient = torch.where(is_clipped, 0, -weights * capped_ratios)
    objective_terms = torch.where(targets.sampler_logprobs.isnan(), logprobs, clipped_ratios)
    loss = -torch.where(weights != 0, weights * objective_terms, 0)

    reference_log_ratios = _clamp_log_ratios(targets.reference_logprobs - logprobs)
    loss += targets.kl_weights * _estimate_kl(reference_log_ratios)
    gradient -= targets.kl_weights * reference_log_ratios.expm1()

    sampler_kl = _estimate_kl(_clamp_log_ratios(token_log_ratios)).sum()
    clipped_count = (is_clipped | (capped_ratios < ratios)).sum()
    return gradient, torch.stack((loss.sum(), sampler_kl, clipped_count))


def compute_loss_metrics(totals: Sequence[float], samples: Sequence[TrainingSample]) -> dict[str, float | None]:
    """`totals` are those of `compute_loss_gradient`, summed over `samples`."""
    loss, sampler_kl, clipped_count = totals
    sampled_count = sum(len(sample.tokens.logprobs) for sample in samples)
    return {
        "loss": loss,
        "sampler_kl": sampler_kl / sampled_count if sampled_count else None,
        "clipped_tokens": clipped_count / sampled_count if sampled_count else None,
    }


def _clamp_log_ratios(log_ratios: Tensor) -> Tensor:
    return log_ratios.clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)


def _estimate_kl(log_ratios: Tensor) -> Tensor:
    """The k3 estimator, which is never negative."""
    return log_ratios.expm1() - log_ratios
