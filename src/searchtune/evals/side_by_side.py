"""Scores replies against a baseline's replies to the same tasks: by support, then by a preference model or a judge."""

from collections.abc import Sequence
from typing import NamedTuple

from searchtune.evals.runner import read_full_row
from searchtune.rewards.graders.citations import extract_shown_passages
from searchtune.rewards.graders.judge import Judge
from searchtune.rewards.preference import NEUTRAL_PREFERENCE, PreferenceScorer, compute_reference_preferences
from searchtune.types import Message, Row, StopReason, Task
from searchtune.utils.errors import ServiceError
from searchtune.utils.logging import run_with_progress

_TIE_TOLERANCE = 1e-6  # identical replies score 0.5 only up to rounding error
_WINS_BY_VOTE = {"a": 1.0, "b": 0.0, "tie": NEUTRAL_PREFERENCE}


class _ReplyPair(NamedTuple):
    messages: list[Message]
    row: Row
    reference: Row


def score_against_references(
    rows: Sequence[Row],
    references: Sequence[Row],
    tasks: Sequence[Task],
    scorer: PreferenceScorer | Judge,
    concurrency: int,
) -> None:
    """Set `win`, `decided_by` and, with a preference model, `preference` on every row that has a finished reference.

    Gold answers are ignored. A tie scores 0.5, and a pair that could not be scored None.
    """

    def record_score(row: Row, score: float | None, decided_by: str) -> None:
        row |= {"win": None if score is None else _convert_to_win(score), "decided_by": decided_by}
        if not isinstance(scorer, Judge):
            row["preference"] = score

    conversations = {task.id: task.messages for task in tasks}
    references_by_task = {row["task_id"]: row for row in references if _is_answered(row) and not row["failures"]}
    pairs = []
    for row in rows:
        reference = references_by_task.get(row["task_id"])
        if not reference or row["failures"]:
            continue
        if not _is_answered(row):
            record_score(row, 0.0, "missing_reply")
        elif None in (row["support_scorer"], reference["support_scorer"]):
            record_score(row, None, "support")
        elif _wins_on_support(row, reference) or _wins_on_support(reference, row):
            record_score(row, float(_wins_on_support(row, reference)), "support")
        else:
            pairs.append(_ReplyPair(conversations[row["task_id"]], row, reference))

    if isinstance(scorer, Judge):
        wins = run_with_progress("side by side", lambda pair: _judge_pair(scorer, pair), pairs, concurrency)
        for pair, win in zip(pairs, wins, strict=True):
            record_score(pair.row, win, "judge")
    else:
        cases = [(pair.messages, pair.row["reply"], [pair.reference["reply"]]) for pair in pairs]
        for pair, preference in zip(pairs, compute_reference_preferences(scorer, cases), strict=True):
            record_score(pair.row, preference, "preference_model")


def _wins_on_support(row: Row, other: Row) -> bool:
    """Whether `row` has fewer unsupported sentences, other than by refusing or by having no sources to check."""
    only_row_refused = row["refused"] and not other["refused"]
    only_other_searched = other["searches"] and not row["searches"]
    has_fewer_unsupported = len(row["unsupported_sentences"]) < len(other["unsupported_sentences"])
    return has_fewer_unsupported and not (only_row_refused or only_other_searched)


async def _judge_pair(judge: Judge, pair: _ReplyPair) -> float | None:
    messages, row, reference = pair
    if row["reply"] == reference["reply"]:
        return NEUTRAL_PREFERENCE
    sources = (_read_passages(row), _read_passages(reference))
    try:
        return _WINS_BY_VOTE[await judge.compare_responses(messages, row["reply"], reference["reply"], sources)]
    except ServiceError:
        return None


def _read_passages(row: Row) -> list[str]:
    return extract_shown_passages(read_full_row(row)["messages"])


def _convert_to_win(score: float) -> float:
    return NEUTRAL_PREFERENCE if abs(score - NEUTRAL_PREFERENCE) < _TIE_TOLERANCE else float(score > NEUTRAL_PREFERENCE)


def _is_answered(row: Row) -> bool:
    return bool(row["stop_reason"] == StopReason.ANSWERED)
