"""GRPO's advantage: each rollout's reward relative to the mean of its group."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean, pstdev

from searchtune.rewards.reward import REPLACEMENT_TERM, compute_task_reward
from searchtune.settings.reward import RewardSettings
from searchtune.types import Group, Score

_STD_EPSILON = 1e-3  # prevents normalization from amplifying rounding noise


def compute_advantages(group: Group, settings: RewardSettings) -> Group:
    """Set each score's `advantage`. An ungraded rollout gets 0, and is excluded from the mean."""
    rewards = _select_rewards(group.scores, settings)
    advantages = dict(zip(rewards, _normalize_rewards(list(rewards.values()), settings), strict=True))
    scores = [replace(score, advantage=advantages.get(index, 0.0)) for index, score in enumerate(group.scores)]
    return replace(group, scores=scores)


def _select_rewards(scores: Sequence[Score], settings: RewardSettings) -> dict[int, float]:
    """Return the rewards of the graded rollouts, keyed by index in `scores`."""
    rewards = {index: score.reward for index, score in enumerate(scores) if score.reward is not None}
    if settings.penalties == "anchored" and not any(score.base or REPLACEMENT_TERM in score.terms for score in scores):
        # Without a correct rollout the penalties have no baseline, and alone they would reward padding.
        return {
            index: compute_task_reward(scores[index], settings) + sum(scores[index].terms.values()) for index in rewards
        }
    return rewards


def _normalize_rewards(rewards: Sequence[float], settings: RewardSettings) -> list[float]:
    if len(set(rewards)) < 2:
        return [0.0] * len(rewards)
    mean = fmean(rewards)
    scale = pstdev(rewards) + _STD_EPSILON if settings.divide_by_deviation else 1.0
    return [(reward - mean) / scale for reward in rewards]
