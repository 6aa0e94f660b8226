"""Converts scored groups to per-token loss weights, from the advantage, the distillation term and the KL term."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate

import numpy as np

from searchtune.settings.training import RlSettings
from searchtune.training.loss import MAX_LOG_RATIO
from searchtune.training.protocol import LogprobScorer, Objective, TrainingSample
from searchtune.training.rl.distillation import get_reward_weight, get_teacher_name
from searchtune.types import Group, Row, Score, Trajectory
from searchtune.utils.stats import compute_mean


@dataclass(frozen=True)
class LossWeighting:
    settings: RlSettings
    reference_policy: LogprobScorer | None = None
    """The frozen model of the KL term."""
    teachers: Mapping[str, LogprobScorer] = field(default_factory=dict)

    @property
    def objective(self) -> Objective:
        exact_teachers = self.teachers if self.settings.distill.exact else {}
        return Objective(self.settings.temperature, self.settings.loss, exact_teachers)

    def compute_loss_weights(self, groups: Sequence[Group]) -> tuple[list[TrainingSample], Row]:
        """Return one sample per segment of each graded rollout, and the distillation metrics.

        The objective is a mean over groups, then over graded rollouts, then over tokens. The distillation term weights
        all tokens equally: a per-rollout mean would weight an early stop many times more than a continuation.
        """
        settings = self.settings
        graded_groups = [members for members in map(_select_graded_rollouts, groups) if len(members) >= 2]
        rollouts = [member for members in graded_groups for member in members]
        distilled_lengths = [rollout.length for rollout, score in rollouts if self._get_teacher_name(rollout, score)]
        distill_length = settings.length_divisor or compute_mean(distilled_lengths) or 1
        teacher_weight = settings.distill.weight / (max(1, len(rollouts)) * distill_length)

        samples: list[TrainingSample] = []
        for members in graded_groups:
            for rollout, score in members:
                divisor = len(graded_groups) * len(members) * (settings.length_divisor or rollout.length)
                teacher_name = self._get_teacher_name(rollout, score)
                reward_weight = get_reward_weight(rollout.task, settings.distill)
                for sample in _split_segments(rollout, score, reward_weight, divisor):
                    samples.append(
                        replace(sample, kl_weight=settings.loss.kl_weight / divisor, teacher_name=teacher_name)
                    )
        if self.reference_policy:
            logprobs = self.reference_policy.compute_logprobs(
                [sample.tokens for sample in samples], settings.temperature
            )
            samples = [replace(sample, reference_logprobs=row) for sample, row in zip(samples, logprobs, strict=True)]
        if not self.teachers:
            return samples, {}
        if settings.distill.exact:  # the trainer computes the KL and its metric
            return [
                replace(sample, teacher_weight=teacher_weight * bool(sample.teacher_name)) for sample in samples
            ], {}

        log_ratios = self._compute_teacher_log_ratios(samples)
        for index, values in log_ratios.items():
            samples[index] = replace(samples[index], weight=(teacher_weight * values + samples[index].weight).tolist())
        return samples, {"teacher_kl": -float(np.concatenate(list(log_ratios.values())).mean()) if log_ratios else None}

    def _get_teacher_name(self, rollout: Trajectory, score: Score) -> str | None:
        settings = self.settings.distill
        is_excluded = (settings.wrong_only and score.base) or not rollout.tokens.completion_count
        return None if is_excluded else get_teacher_name(rollout.task, settings)

    def _compute_teacher_log_ratios(self, samples: Sequence[TrainingSample]) -> dict[int, np.ndarray]:
        """Return teacher minus sampler logprobs, of shape [completion tokens], by the index of the sample."""
        log_ratios = {}
        for name, teacher in self.teachers.items():
            sequences = {index: sample.tokens for index, sample in enumerate(samples) if sample.teacher_name == name}
            teacher_logprobs = teacher.compute_logprobs(list(sequences.values()), self.settings.temperature)
            for index, logprobs in zip(sequences, teacher_logprobs, strict=True):
                log_ratios[index] = np.subtract(logprobs, sequences[index].logprobs).clip(-MAX_LOG_RATIO, MAX_LOG_RATIO)
        return log_ratios


def _select_graded_rollouts(group: Group) -> list[tuple[Trajectory, Score]]:
    members = zip(group.rollouts, group.scores, strict=True)
    return [(rollout, score) for rollout, score in members if score.base is not None]


def _split_segments(rollout: Trajectory, score: Score, reward_weight: float, divisor: int) -> Iterator[TrainingSample]:
    """Yield a sample per segment, weighted by the advantage of each token's turn."""
    segments = [segment for segment in rollout.tokens.segments if segment.completion_indices]
    if not score.turn_advantages:
        yield from (TrainingSample(segment, score.advantage * reward_weight / divisor) for segment in segments)
        return
    turn_lengths = [usage.output_tokens for usage in rollout.usage if usage]  # a last turn without tokens has no usage
    weights = np.repeat(score.turn_advantages[: len(turn_lengths)], turn_lengths) * reward_weight / divisor
    end_indices = list(accumulate(len(segment.completion_indices) for segment in segments))
    for segment, segment_weights in zip(segments, np.split(weights, end_indices), strict=False):
        yield TrainingSample(segment, segment_weights.tolist())
