"""Selects the rollout groups that fit in a report, in memory that is constant in the size of the log."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import Any
from zlib import crc32

from searchtune.evals.metrics import MAIN_SUITE, count_call_errors
from searchtune.report.logs import LogLine
from searchtune.report.stages import ReportStage
from searchtune.settings.report import ReportSettings
from searchtune.types import Grade, Row

MAX_GROUPS = 2000
FEATURED_STEP_COUNT = 8
UNLABELLED = "unlabelled"
"""The outcome of an attempt at a task that has no gold answer and no rubric."""

GroupKey = tuple[Any, ...]


@dataclass
class RolloutSample:
    groups: list[list[Row]] = field(default_factory=list)
    total_count: int = 0
    matching_count: int = 0
    byte_count: int = 0
    grade_counts: dict[GroupKey, Counter[str]] = field(default_factory=lambda: defaultdict(Counter))
    """Answer grades of the entire evaluation log, by (task set, model, budget)."""

    @property
    def sampled_count(self) -> int:
        return sum(map(len, self.groups))


@dataclass
class _CandidateGroup:
    sort_key: tuple[float, ...]
    """The lowest is selected first."""
    line_sizes: dict[int, int]
    """Bytes per line, by file offset."""


def get_outcome(row: Row) -> str:
    """The `language` and `tool_calls` suites have no grader, so their outcome is the result of the suite's check."""
    if row.get("suite") == "language":
        return _to_grade(not row["wrong_language"]) if "wrong_language" in row else Grade.UNGRADED
    if row.get("suite") == "tool_calls":
        return Grade.UNGRADED if row["failures"] else _to_grade(not any(count_call_errors(row).values()))
    if row.get("labelled") is False and not row["failures"]:
        return Grade.ABSTAINED if row["refused"] else UNLABELLED
    if "grade" in row:
        return str(row["grade"])
    if row["base"] is None:
        return Grade.UNGRADED
    if row["base"]:
        return Grade.CORRECT
    return Grade.ABSTAINED if row.get("abstained") else Grade.INCORRECT


def sample_rollouts(stage: ReportStage, settings: ReportSettings, max_bytes: float) -> RolloutSample:
    """Select complete groups of at most `max_bytes` in total, but at least one group."""
    sample = RolloutSample()
    candidates: dict[GroupKey, _CandidateGroup] = {}
    for key, candidate in _iter_candidates(stage, settings, sample):
        candidates[key] = candidate
        if len(candidates) >= 2 * MAX_GROUPS:
            candidates = _select_top_candidates(candidates)
    candidates = _select_top_candidates(candidates)
    if stage.kind == "eval" and candidates:
        # An evaluation logs one model after another, so the lines of a group are not contiguous.
        for line in stage.rollouts:
            if group := candidates.get(_get_group_key(stage, line.header)):
                group.line_sizes[line.offset] = len(line.text)
    group_offsets: list[list[int]] = []
    for candidate in candidates.values():
        if group_offsets and sample.byte_count + sum(candidate.line_sizes.values()) > max_bytes:
            break
        sample.byte_count += sum(candidate.line_sizes.values())
        group_offsets.append(sorted(candidate.line_sizes))
    sample.groups = [rows for offsets in sorted(group_offsets) if (rows := stage.rollouts.read_rows(offsets))]
    return sample


def _to_grade(passed: bool) -> Grade:
    return Grade.CORRECT if passed else Grade.INCORRECT


def _iter_candidates(
    stage: ReportStage, settings: ReportSettings, sample: RolloutSample
) -> Iterator[tuple[GroupKey, _CandidateGroup]]:
    """Yield every contiguous group of lines that matches the filters, and update the counts in `sample`."""
    featured_steps = {
        round(1 + (stage.last_step - 1) * n / (FEATURED_STEP_COUNT - 1)) for n in range(FEATURED_STEP_COUNT)
    }
    step_ranges = settings.step_ranges
    for key, lines in groupby(stage.rollouts, lambda line: _get_group_key(stage, line.header)):
        line_sizes = {}
        matching_rows = []
        for line in lines:
            row = line.header
            line_sizes[line.offset] = len(line.text)
            if row.get("suite") == MAIN_SUITE:
                sample.grade_counts[row["tasks"], row["model"], row["budget"]][row["answer_grade"]] += 1
            if _matches_filters(line, settings, step_ranges):
                matching_rows.append(row)
        sample.total_count += len(line_sizes)
        sample.matching_count += len(matching_rows)
        if not matching_rows:
            continue
        sort_key: tuple[float, ...] = (_hash_key(key),)
        if stage.kind == "rl" and settings.pick == "spread":
            # Round-robin over the evenly spaced featured steps, then over the other steps.
            sort_key = (not step_ranges and key[0] not in featured_steps, _hash_key(key[1]), *sort_key)
        elif stage.kind == "rl":
            sign = 1 if settings.pick == "lowest" else -1
            rewards = [sign * row["reward"] for row in matching_rows if row["reward"] is not None]
            sort_key = (min(rewards, default=float("inf")), *sort_key)
        yield key, _CandidateGroup(sort_key, line_sizes)


def _matches_filters(line: LogLine, settings: ReportSettings, step_ranges: list[range]) -> bool:
    row = line.header
    return (
        (not step_ranges or ("step" in row and any(row["step"] in step_range for step_range in step_ranges)))
        and settings.outcome in (None, get_outcome(row))
        and settings.stop_reason in (None, row["stop_reason"])
        and (not settings.text or _escape_query(settings.text) in line.text.decode(errors="replace").lower())
    )


def _escape_query(text: str) -> str:
    """Escape `text` as it appears in a raw JSON line."""
    return json.dumps(text, ensure_ascii=False)[1:-1].lower()


def _get_group_key(stage: ReportStage, row: Row) -> GroupKey:
    if stage.kind == "rl":
        return row["step"], row["group"]
    # Without a budget sweep, models run at their default budgets, which may differ.
    budget = stage.rag_comparison_budgets.get(row["model"], row["budget"]) if stage.config.get("budgets") else None
    return row["tasks_key"], row["suite"], row["task_id"], budget


def _hash_key(key: object) -> int:
    return crc32(ascii(key).encode())


def _select_top_candidates(candidates: dict[GroupKey, _CandidateGroup]) -> dict[GroupKey, _CandidateGroup]:
    return dict(sorted(candidates.items(), key=lambda item: item[1].sort_key)[:MAX_GROUPS])
