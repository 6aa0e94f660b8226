"""Estimates each task's success rate, to predict whether its rollouts will disagree."""

from collections.abc import Mapping

type OutcomeCounts = tuple[int, int]
"""The numbers of correct and of graded rollouts."""

PRIOR_WEIGHT = 1.0  # in rollouts; most tasks are nearly always or nearly never solved
RECENT_ROLLOUTS = 256


class SuccessRates:
    """A beta posterior per task, whose prior mean is the recent success rate over all tasks."""

    def __init__(self) -> None:
        self._latest_counts: dict[str, OutcomeCounts] = {}
        self._correct_total = 1.0
        self._graded_total = 2.0

    def add_counts(self, counts_by_task: Mapping[str, OutcomeCounts]) -> None:
        """A task keeps only its latest group, because the policy changes between epochs."""
        self._latest_counts |= counts_by_task
        for correct_count, graded_count in counts_by_task.values():
            decay = (1 - 1 / RECENT_ROLLOUTS) ** graded_count
            self._correct_total = decay * self._correct_total + correct_count
            self._graded_total = decay * self._graded_total + graded_count

    def estimate_variance(self, task_key: str, reference_counts: OutcomeCounts) -> float:
        """Return the expected p · (1 - p): half the probability that two rollouts get different grades."""
        correct_count, graded_count = self._latest_counts.get(task_key, reference_counts)
        total = graded_count + PRIOR_WEIGHT
        mean = (correct_count + PRIOR_WEIGHT * self._correct_total / self._graded_total) / total
        return mean * (1 - mean) * total / (total + 1)
