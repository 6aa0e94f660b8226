"""The gated reward and its anchored penalties, as pure functions. docs/method.md has the formulas."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from math import ceil, exp
from random import Random
from statistics import fmean

from searchtune.settings.reward import RewardSettings
from searchtune.types import Grade, Score, SupportResult, serialize_support

PREFERENCE_THRESHOLD = 0.5
REPLACEMENT_TERM = "reward"  # a custom term with this name replaces the built-in reward


@dataclass(frozen=True)
class RolloutOutcome:
    """The reward's inputs for one rollout."""

    grade: Grade
    calls: int
    length: int
    reference_length: float | None = None
    preference: float = 1.0
    support: SupportResult | None = None

    @property
    def is_correct(self) -> bool:
        return self.grade is Grade.CORRECT

    @property
    def is_preferred(self) -> bool:
        return self.is_correct and self.preference >= PREFERENCE_THRESHOLD


def score_group(outcomes: Sequence[RolloutOutcome], settings: RewardSettings, rng: Random) -> list[Score]:
    baseline = sample_tool_baseline(outcomes, rng) if settings.penalties == "anchored" else None
    return score_with_baseline(outcomes, baseline, settings)


def score_with_baseline(
    outcomes: Sequence[RolloutOutcome], baseline: int | None, settings: RewardSettings
) -> list[Score]:
    """Score a group against a tool-call `baseline` that is already sampled."""
    graded_outcomes = [outcome for outcome in outcomes if outcome.grade is not Grade.UNGRADED]
    return [_score_outcome(outcome, graded_outcomes, baseline, settings) for outcome in outcomes]


def compute_task_reward(score: Score, settings: RewardSettings) -> float:
    """Combine correctness, the preference score and support, before the tool and length penalties."""
    base = score.base or 0
    preference = (score.preference or 0.0) * _get_preference_weight(base, settings)
    return (0 if settings.combine == "gate" else base) + preference - (score.support_penalty or 0.0)


def discount_unsupported(preference: float, sentence_count: int, weight: float = 1.0) -> float:
    """This uses a count, because padding with supported sentences would dilute a fraction."""
    return preference / (1 + weight * sentence_count)


def get_penalized_sentences(support: SupportResult | None, settings: RewardSettings) -> list[str]:
    return support.unsupported_sentences if support and settings.support_weight else []


def compute_support_penalty(outcome: RolloutOutcome, settings: RewardSettings) -> float | None:
    """Return the reward lost by discounting s. It is at most the preference term, so the gate still holds."""
    if not (support := outcome.support):
        return None
    preference = outcome.preference * _get_preference_weight(int(outcome.is_correct), settings)
    citation_score = ((support.citation_precision or 0.0) + (support.citation_recall or 0.0)) / 2
    discounted = discount_unsupported(preference, len(support.unsupported_sentences), settings.support_weight)
    return preference - discounted * (1 - settings.citation_weight * (1 - citation_score))


def sample_tool_baseline(group: Sequence[RolloutOutcome], rng: Random) -> int | None:
    """Sample an integer between the minimum and the mean call count of the correct rollouts, if there are any."""
    call_counts = [outcome.calls for outcome in group if outcome.is_correct]
    return rng.randint(min(call_counts), ceil(fmean(call_counts))) if call_counts else None


def compute_tool_penalty(outcome: RolloutOutcome, baseline: int | None, settings: RewardSettings) -> float:
    excess = 0.0 if baseline is None else _saturate_excess(outcome.calls - baseline)
    if outcome.is_correct:
        return settings.winner_scale * excess
    return settings.loser_scale * excess + settings.loser_offset


def compute_length_penalty(outcome: RolloutOutcome, group: Sequence[RolloutOutcome], settings: RewardSettings) -> float:
    """Penalize a preferred rollout for being longer than its references, and any other for being shorter."""
    if outcome.reference_length is None:
        return 0.0
    if get_penalized_sentences(outcome.support, settings):
        return 1.0  # otherwise, padding a short response with an unsupported sentence would lower its penalty
    references = [(peer.is_preferred, peer.reference_length) for peer in group if peer.reference_length is not None]
    if outcome.length > settings.length_cap * max(length for _, length in references):
        return 1.0
    baseline_length = fmean(length for is_preferred, length in references if is_preferred == outcome.is_preferred)
    if outcome.is_preferred:
        return _saturate_excess(outcome.length / baseline_length - 1)
    return 0.0 if outcome.grade is Grade.ABSTAINED else _saturate_excess(baseline_length / outcome.length - 1)


def can_invert_ranking(settings: RewardSettings) -> bool:
    """Return whether the best incorrect rollout can outrank the worst correct one, ignoring custom terms."""
    if settings.penalties == "flat":  # flat penalties are unbounded
        return bool(settings.tool_weight * settings.flat_call or settings.length_weight * settings.flat_token)
    min_margin = 0.0 if settings.combine == "gate" else 1 - settings.preference_weight
    max_correct_penalty = settings.tool_weight * settings.winner_scale + settings.length_weight
    return min_margin + settings.tool_weight * settings.loser_offset < max_correct_penalty - 1e-12


def _score_outcome(
    outcome: RolloutOutcome, group: Sequence[RolloutOutcome], baseline: int | None, settings: RewardSettings
) -> Score:
    if outcome.grade is Grade.UNGRADED:
        return Score(None, reference_length=outcome.reference_length)
    if settings.penalties == "flat":
        tool_cost = settings.flat_call * outcome.calls
        length_cost = settings.flat_token * outcome.length
    else:
        tool_cost = compute_tool_penalty(outcome, baseline, settings)
        length_cost = compute_length_penalty(outcome, group, settings)
    score = Score(
        base=int(outcome.is_correct),
        abstained=outcome.grade is Grade.ABSTAINED,
        reference_length=outcome.reference_length,
        preference=outcome.preference if outcome.is_correct or settings.scores_incorrect_rollouts else None,
        tool_baseline=baseline,
        tool_penalty=tool_cost,
        length_penalty=length_cost,
        support_penalty=compute_support_penalty(outcome, settings),
        **serialize_support(outcome.support),
    )
    total_penalty = settings.tool_weight * tool_cost + settings.length_weight * length_cost
    return replace(score, reward=compute_task_reward(score, settings) - total_penalty)


def _get_preference_weight(base: int, settings: RewardSettings) -> float:
    return base if settings.combine == "gate" else settings.preference_weight


def _saturate_excess(excess: float) -> float:
    return 1 - exp(-max(0.0, excess))
