"""Splits a logged RL reward into labelled terms, and explains the advantage. Mirrors `rewards.reward`."""

from collections.abc import Iterator
from typing import NamedTuple

from searchtune.rewards.reward import PREFERENCE_THRESHOLD, REPLACEMENT_TERM, discount_unsupported
from searchtune.settings.reward import RewardSettings
from searchtune.types import Row


class RewardTerm(NamedTuple):
    label: str
    value: float
    explanation: str = ""


def iter_reward_terms(
    row: Row, group: list[Row], settings: RewardSettings, has_preference_model: bool
) -> Iterator[RewardTerm]:
    """Yield terms that sum to the reward of `row`, which is a member of `group`."""
    if row["reward"] is None:
        return
    if REPLACEMENT_TERM not in row["terms"]:
        yield from _iter_task_terms(row, settings, has_preference_model)
        if row.get("support_penalty") is not None and (row["base"] or row["support_penalty"]):
            yield RewardTerm("Support penalty", -row["support_penalty"], _explain_support_penalty(row, settings))
        yield from _iter_tool_terms(row, settings)
        yield _build_penalty_term(
            "Length penalty",
            row["length_penalty"],
            settings.length_weight,
            _explain_length_penalty(row, group, settings),
        )
    yield from (RewardTerm(f"Term: {name}", value) for name, value in row["terms"].items())


def explain_group_advantages(group: list[Row], settings: RewardSettings) -> str:
    """Return why the advantages are not the rewards minus their mean, or "". Mirrors `rewards.advantage`."""
    graded_rows = [row for row in group if row["base"] is not None]
    has_baseline = any(row["base"] or REPLACEMENT_TERM in row["terms"] for row in graded_rows)
    if len(graded_rows) < 2 or has_baseline or settings.penalties != "anchored":
        return ""
    effect = "only the other terms count" if any(row["advantage"] for row in group) else "every advantage is 0"
    return (
        f"No rollout is correct, so the tool and length penalties are left out of the advantages, and {effect}. "
        "Without a correct rollout to compare with, these penalties would only teach longer wrong answers."
    )


def _iter_task_terms(row: Row, settings: RewardSettings, has_preference_model: bool) -> Iterator[RewardTerm]:
    base, preference = row["base"], row["preference"]
    label = "Correct" if base else "Abstained" if row.get("abstained") else "Incorrect"
    if settings.combine == "sum":
        weight = settings.preference_weight
        yield RewardTerm(label, base)
        yield RewardTerm(f"Preference {preference or 0:.3g} * {weight:g}", (preference or 0) * weight)
    elif base and (has_preference_model or preference != 1):
        yield RewardTerm(f"{label} * preference {preference:.3g}", preference)
    else:
        yield RewardTerm(label, base)


def _iter_tool_terms(row: Row, settings: RewardSettings) -> Iterator[RewardTerm]:
    """The logged `tool_penalty` of an incorrect rollout includes `loser_offset`."""
    offset = settings.loser_offset if settings.penalties == "anchored" and not row["base"] else 0
    if offset:
        explanation = "Charged unless correct, so that saving calls or tokens cannot beat a correct answer."
        yield _build_penalty_term("Wrong-answer offset", offset, settings.tool_weight, explanation)
    explanation = ""
    if row["tool_baseline"] is not None:
        explanation = f"More calls than the baseline of {row['tool_baseline']}, drawn from the correct rollouts' calls."
    yield _build_penalty_term("Tool penalty", row["tool_penalty"] - offset, settings.tool_weight, explanation)


def _explain_support_penalty(row: Row, settings: RewardSettings) -> str:
    if not row["support_penalty"]:
        return ""
    causes = []
    if sentence_count := _count_penalized_sentences(row, settings):
        kept_fraction = discount_unsupported(1, sentence_count, settings.support_weight)
        causes.append(f"Unsupported sentences: {sentence_count}, which costs {1 - kept_fraction:.0%} of the credit.")
    if settings.citation_weight and (row["citation_precision"], row["citation_recall"]) != (1, 1):
        causes.append(f"Missing or wrong citations cost up to {settings.citation_weight:.0%} of the credit.")
    return " ".join(causes)


def _count_penalized_sentences(row: Row, settings: RewardSettings) -> int:
    return len(row.get("unsupported_sentences", [])) if settings.support_weight else 0


def _explain_length_penalty(row: Row, group: list[Row], settings: RewardSettings) -> str:
    if settings.penalties != "anchored" or row["reference_length"] is None:
        return ""
    if _count_penalized_sentences(row, settings):
        return "The maximum, so that padding with an unsupported sentence does not pay."
    if row["length"] > settings.length_cap * max(member["reference_length"] or 0 for member in group):
        return f"Over {settings.length_cap:g} times as long as the longest reference rollout."
    if not row["base"]:
        return "Wrong and shorter than the reference rollout: penalised so that giving up early does not pay."
    if row["preference"] < PREFERENCE_THRESHOLD:
        return "Shorter than the reference rollout, which the preference model prefers."
    return "Longer than the reference rollout."


def _build_penalty_term(name: str, penalty: float, weight: float, explanation: str) -> RewardTerm:
    value = -weight * penalty
    return RewardTerm(f"{name} {penalty:.3g} * {weight:g}", value, explanation) if value else RewardTerm(name, 0.0)
