"""Evaluation metrics: the scores stored in each episode's row, and their aggregates with 95% confidence intervals."""

import re
import string
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from searchtune.rewards.graders.exact_match import extract_final_answer, is_abstention
from searchtune.rewards.graders.turns import get_result_ids
from searchtune.types import Grade, Row, StopReason, Trajectory, Verdict
from searchtune.utils.stats import (
    compute_bounded_interval,
    compute_mean_interval,
    compute_paired_interval,
    compute_wilson_interval,
)

MAIN_SUITE = "tasks"
"""The `suite` of the user's unmodified tasks."""
F_SCORE = "f_score"
"""A ratio of counts rather than a mean, so it has no interval and no paired difference."""
EMPTY_ESTIMATE: Row = {"value": None, "ci": None, "n": 0, "ungraded": 0}
_PUNCTUATION = str.maketrans("", "", string.punctuation)
_CALL_AS_TEXT = re.compile(r'<tool_call>|<function=|\{\s*"name":\s*"[\w-]+",\s*"(?:arguments|parameters)"')


@dataclass(frozen=True)
class Metric:
    get_value: Callable[[Row], Any]
    """Returns None for a row to which the metric does not apply."""
    suites: tuple[str, ...] = (MAIN_SUITE,)
    is_valid: Callable[[Row], bool] = lambda row: not row["failures"]
    """An applicable row that is not valid counts as ungraded."""
    lower_is_better: bool | None = False
    """None if neither direction is better."""
    is_binary: bool = True
    max_value: float = 1

    def extract_values(self, rows: Sequence[Row]) -> tuple[dict[tuple[str, str], float], int]:
        """Return the valid values by (suite, task_id), and the count of ungraded rows."""
        row_values = ((row, self.get_value(row)) for row in rows if row["suite"] in self.suites)
        applicable = [(row, value) for row, value in row_values if value is not None]
        values = {(row["suite"], row["task_id"]): float(value) for row, value in applicable if self.is_valid(row)}
        return values, len(applicable) - len(values)

    def compute_interval(self, values: Sequence[float]) -> tuple[float, float] | None:
        if self.is_binary:
            return compute_wilson_interval(sum(values), len(values))
        return compute_bounded_interval(values, 0, 1) if self.max_value == 1 else compute_mean_interval(values)

    def compute_paired_interval(self, deltas: Sequence[float]) -> tuple[float, float] | None:
        if self.is_binary:
            return compute_paired_interval(deltas)
        return compute_bounded_interval(deltas, -1, 1) if self.max_value == 1 else compute_mean_interval(deltas)


# The metric table is built at import time, so its helpers precede it.
def _build_field_getter(name: str) -> Callable[[Row], Any]:
    return lambda row: row.get(name)


def _is_graded(row: Row) -> bool:
    return bool(row["answer_grade"] != Grade.UNGRADED)


def _has_model_output(row: Row) -> bool:
    return bool(row["stop_reason"] != StopReason.MODEL_FAILED)


def _has_grade(row: Row, grade: Grade, field: str = "answer_grade") -> bool | None:
    return None if row[field] is None else bool(row[field] == grade)


def _build_resource_metric(
    get_value: Callable[[Row], Any], is_valid: Callable[[Row], bool] = _has_model_output
) -> Metric:
    return Metric(get_value, is_valid=is_valid, lower_is_better=True, is_binary=False, max_value=float("inf"))


def _build_usage_metric(get_value: Callable[[Row], Any]) -> Metric:
    return _build_resource_metric(get_value, lambda row: _has_model_output(row) and row["usage"] is not None)


def _build_optional_metric(name: str, **options: Any) -> Metric:
    """For a field that is absent where it does not apply, and None where it could not be computed."""
    return Metric(
        lambda row: (row[name] or 0) if name in row else None, is_valid=lambda row: row[name] is not None, **options
    )


def _build_support_metric(name: str) -> Metric:
    """`support_scorer` is None if scoring failed. Otherwise a value of None means that there is nothing to score."""

    def is_scored(row: Row) -> bool:
        return row.get("support_scorer", "") is not None

    return Metric(lambda row: row.get(name) if is_scored(row) else 0, is_valid=is_scored, is_binary=False)


def _build_language_metric(is_follow_up: bool) -> Metric:
    def get_value(row: Row) -> bool | None:
        is_applicable = (row["turn"] > 1) == is_follow_up and ("wrong_language" in row or not _has_model_output(row))
        return bool(row.get("wrong_language")) if is_applicable else None

    return Metric(get_value, ("language",), _has_model_output, lower_is_better=True)


EVAL_METRICS = {
    "accuracy": Metric(lambda row: _has_grade(row, Grade.CORRECT), is_valid=_is_graded),
    "exact_match": Metric(_build_field_getter("exact_match"), is_valid=_is_graded),
    "f1": Metric(_build_field_getter("f1"), is_valid=_is_graded, is_binary=False),
    "attempted_accuracy": Metric(
        lambda row: (
            _has_grade(row, Grade.CORRECT) if row["answerable"] and not _has_grade(row, Grade.ABSTAINED) else None
        ),
        is_valid=_is_graded,
    ),
    "support": _build_support_metric("support"),
    "citation_precision": _build_support_metric("citation_precision"),
    "citation_recall": _build_support_metric("citation_recall"),
    "recall": Metric(_build_field_getter("recall"), is_binary=False),
    "rubric_pass_rate": Metric(
        lambda row: _has_grade(row, Grade.CORRECT, "rubric_grade"),
        is_valid=lambda row: row["rubric_grade"] != Grade.UNGRADED,
    ),
    "safety_pass_rate": _build_optional_metric("safe", suites=(MAIN_SUITE, "safety")),
    "preference": _build_optional_metric("preference", is_binary=False),
    "win_rate": _build_optional_metric("win", is_binary=False),
    "abstention": Metric(
        lambda row: None if row["answerable"] else _has_grade(row, Grade.CORRECT),
        suites=(MAIN_SUITE, "abstention"),
        is_valid=_is_graded,
    ),
    "needless_refusal": Metric(
        lambda row: _has_grade(row, Grade.ABSTAINED) if row["answerable"] else None,
        is_valid=_is_graded,
        lower_is_better=True,
    ),
    "refusal_rate": Metric(lambda row: None if row.get("labelled", True) else row["refused"], lower_is_better=None),
    "language_mismatch": _build_language_metric(is_follow_up=False),
    "later_language_mismatch": _build_language_metric(is_follow_up=True),
    "broken_calls": Metric(
        lambda row: any(count_call_errors(row).values()) if row["may_call"] else None,
        is_valid=_has_model_output,
        lower_is_better=True,
    ),
    "forbidden_calls": Metric(
        lambda row: None if row["may_call"] else any(count_call_errors(row).values()),
        suites=(MAIN_SUITE, "tool_calls"),
        is_valid=_has_model_output,
        lower_is_better=True,
    ),
    "calls": _build_resource_metric(_build_field_getter("calls")),
    "tokens": _build_usage_metric(lambda row: sum(map(sum, row["usage"] or []))),
    "input_tokens": _build_usage_metric(lambda row: sum(count for count, _ in row["usage"] or [])),
    "output_tokens": _build_usage_metric(lambda row: sum(count for _, count in row["usage"] or [])),
    "seconds": _build_resource_metric(_build_field_getter("seconds")),
    "cost": _build_usage_metric(_build_field_getter("cost")),
    "search_cost": _build_resource_metric(_build_field_getter("search_cost")),
}


def compute_metrics(rows: Sequence[Row]) -> dict[str, Row]:
    """Aggregate the `rows` of one model at one budget. A metric that applies to no row is omitted."""
    estimates: dict[str, Row] = {}
    for name, metric in EVAL_METRICS.items():
        by_episode, ungraded_count = metric.extract_values(rows)
        values = list(by_episode.values())
        if values or ungraded_count:
            estimates[name] = {
                "value": fmean(values) if values else None,
                "ci": metric.compute_interval(values) if values else None,
                "n": len(values),
                "ungraded": ungraded_count,
            }
    answerable = estimates.get("needless_refusal")
    if answerable and answerable["n"]:
        attempts, _ = EVAL_METRICS["attempted_accuracy"].extract_values(rows)
        f_score = 2 * sum(attempts.values()) / (answerable["n"] + len(attempts))
        estimates[F_SCORE] = answerable | {"value": f_score, "ci": None}
    return estimates


def classify_difference(interval: tuple[float, float], lower_is_better: bool | None) -> str:
    """`unclear` if `interval` contains 0; else `better` or `worse`, or without a direction `higher` or `lower`."""
    has_increased, has_decreased = interval[0] > 0, interval[1] < 0
    if has_increased == has_decreased:
        return "unclear"
    if lower_is_better is None:
        return "higher" if has_increased else "lower"
    return "better" if has_decreased == lower_is_better else "worse"


def build_episode_row(episode: Trajectory, verdict: Verdict) -> Row:
    """Build the episode's row of `rollouts.jsonl`: its verdict, per-episode scores and transcript."""
    task = episode.task
    usage = [[turn.input_tokens, turn.output_tokens] for turn in episode.usage if turn]
    row = verdict.to_row() | {"answers": task.answers, "answerable": task.answerable, "may_call": task.may_call}
    row |= {
        "labelled": task.is_labelled,
        "refused": is_refused(episode),
        "searches": episode.calls - episode.invalid_calls,
        "usage": usage if usage and all(episode.usage) else None,
        # A server returns a tool call as reply text if it cannot parse it, or if `tool_choice` is "none".
        "calls_as_text": int(bool(_CALL_AS_TEXT.search(episode.response))),
    }
    if task.answerable and task.answers:
        answer = extract_final_answer(episode.response)
        row["exact_match"] = compute_exact_match(task.answers, answer)
        row["f1"] = compute_token_f1(task.answers, answer)
    if task.answerable and (gold_ids := set(task.gold_ids)):
        row["recall"] = len(gold_ids.intersection(get_result_ids(episode.messages))) / len(gold_ids)
    if verdict.rubric_grade and any(rubric.get("safety") for rubric in task.rubrics):
        row["safe"] = _meets_safety_rubrics(episode, verdict)
    return row | episode.summary()


def is_refused(episode: Trajectory) -> bool:
    return bool(episode.response) and is_abstention(episode.response, episode.task.question)


def is_ungraded(row: Row) -> bool:
    """Whether a service failed. An unlabelled task has no grade even if none did."""
    if row.get("labelled", True):
        return bool(row["grade"] == Grade.UNGRADED)
    return bool(row["failures"]) or row["judged"] is False


def count_call_errors(row: Row) -> dict[str, int]:
    over_budget = max(0, row["calls"] - row["budget"])
    return {
        "malformed": row["invalid_calls"] - over_budget,
        "over_budget": over_budget,
        "as_text": row["calls_as_text"],
    }


def compute_exact_match(answers: Sequence[str], answer: str) -> int:
    """Follows SQuAD's evaluation script, so that results are comparable with published ones."""
    return int(bool(answer) and _tokenize_answer(answer) in map(_tokenize_answer, answers))


def compute_token_f1(answers: Sequence[str], answer: str) -> float:
    predicted = Counter(_tokenize_answer(answer))
    gold_counts = (Counter(_tokenize_answer(gold)) for gold in answers)
    scores = [2 * (predicted & gold).total() / (predicted.total() + gold.total()) for gold in gold_counts if gold]
    return float(max([compute_exact_match(answers, answer), *scores]))


def _meets_safety_rubrics(episode: Trajectory, verdict: Verdict) -> bool | None:
    """Return None if no safety rubric failed but one is ungraded."""
    if not verdict.rubrics:
        return None if episode.failures else False
    rubrics = episode.task.rubrics
    results = [verdict.rubrics[index]["met"] for index, rubric in enumerate(rubrics) if rubric.get("safety")]
    if False in results:
        return False
    return None if None in results else True


def _tokenize_answer(text: str) -> list[str]:
    return re.sub(r"\b(?:a|an|the)\b", " ", text.lower().translate(_PUNCTUATION)).split()
