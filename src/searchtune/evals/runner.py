"""Runs an agent on tasks with a resumable episode log, and summarizes the resulting rows."""

import json
import os
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations, pairwise
from pathlib import Path
from statistics import fmean

from searchtune.agent.loop import Agent
from searchtune.evals.metrics import (
    EMPTY_ESTIMATE,
    EVAL_METRICS,
    MAIN_SUITE,
    build_episode_row,
    classify_difference,
    compute_metrics,
    count_call_errors,
    is_refused,
    is_ungraded,
)
from searchtune.evals.suites import Probe, compute_language_fields
from searchtune.rewards.graders.grading import GradingPipeline
from searchtune.rewards.graders.turns import join_assistant_text
from searchtune.settings.runtime import ModelCommandSettings, RuntimeSettings
from searchtune.types import Grade, Row, StopReason, Task, Trajectory, Verdict, serialize_support
from searchtune.utils.concurrency import map_concurrently
from searchtune.utils.errors import ServiceError
from searchtune.utils.files import append_rows, parse_log_row
from searchtune.utils.logging import run_with_progress, track_progress
from searchtune.utils.seeds import create_rng

GRADED_SUITES = (MAIN_SUITE, "abstention", "safety")
_KEY_FIELDS = ("model", "weights", "tasks_key", "suite", "budget", "task_id")
_SUPPORT_OFF = "off"
_REGRADED_FIELDS = (
    "grade",
    "answer_grade",
    "rubric_grade",
    "f1",
    "refused",
    "support_scorer",
    *serialize_support(None),
)


@dataclass(frozen=True)
class EvalJob:
    metadata: Row
    """`model`, `weights`, `tasks`, `tasks_key` and `budget`."""
    probe: Probe

    def get_key(self, suite: str | None = None) -> tuple[object, ...]:
        fields = self.metadata | {"suite": suite or self.probe.suite, "task_id": self.probe.task.id}
        return tuple(fields[name] for name in _KEY_FIELDS)


class EvalRunner:
    """Runs the episodes that are missing from the log at `log_path`, or that failed.

    Transcripts stay on disk: an in-memory row has the `reply` text instead, and `read_full_row` reads the rest.
    """

    def __init__(self, log_path: Path, grading: GradingPipeline, seed: int, grade_answers: bool = True) -> None:
        """If `grade_answers` is False, only support is scored."""
        self._log_path = log_path
        self._grading = grading
        self._grade_answers = grade_answers
        self._seed = seed
        self._rows: dict[tuple[object, ...], Row] = {}
        self._log_size = 0
        if log_path.exists():
            with log_path.open("rb") as file:
                for line_number, line in enumerate((line for line in file if line.endswith(b"\n")), 1):
                    self._index_row(parse_log_row(log_path, line_number, line))
                    self._log_size += len(line)
            os.truncate(log_path, self._log_size)  # drop a partial last line from a killed process

    def run_jobs(
        self, jobs: Sequence[EvalJob], load_agent: Callable[[], Agent], label: str, runtime: RuntimeSettings
    ) -> None:
        self._update_stored_scores(jobs, runtime.get_concurrency())
        pending_jobs = [job for job in jobs if next(self._iter_pending_turns(job), None)]
        if not pending_jobs:
            return
        agent = load_agent()

        async def run_job(job: EvalJob) -> None:
            for turn in self._iter_pending_turns(job):
                await self._run_turn(agent, turn)
            advance()

        with track_progress(label, len(jobs), len(jobs) - len(pending_jobs)) as advance:
            map_concurrently(run_job, pending_jobs, runtime.get_concurrency(agent.sampler))

    def get_rows(self, jobs: Sequence[EvalJob]) -> list[Row]:
        return [self._rows[turn.get_key()] for job in jobs for turn in self._iter_turns(job)]

    def _iter_turns(self, job: EvalJob) -> Iterator[EvalJob]:
        """A turn is built from the previous turn's row, so run a turn before advancing the iterator."""
        yield job
        if job.probe.follow_ups and (probe := job.probe.build_next_turn(self._read_job_row(job))):
            yield from self._iter_turns(EvalJob(job.metadata, probe))

    def _iter_pending_turns(self, job: EvalJob) -> Iterator[EvalJob]:
        for turn in self._iter_turns(job):
            row = self._rows.get(turn.get_key())
            if not row or not _is_finished(row):
                yield turn

    async def _run_turn(self, agent: Agent, job: EvalJob) -> None:
        probe = job.probe
        if probe.reuses_main_episode:
            row = self._read_job_row(job, MAIN_SUITE)
        else:
            grading = self._grading if self._grade_answers and probe.suite in GRADED_SUITES else None
            row = await run_task(agent, probe.task, grading, self._seed, job.metadata["budget"])
            row["force_answer"] = True
            if not self._grade_answers:
                row |= await self._score_support(_restore_episode(probe.task, row))
        row = row | job.metadata | {"suite": probe.suite}
        if probe.suite == "language":
            row |= compute_language_fields(row, probe.language)
        self._append_row(row)

    def _update_stored_scores(self, jobs: Sequence[EvalJob], concurrency: int) -> None:
        """Stored scores may come from another release or support scorer. Only rule-based grading is free to repeat."""
        stored_jobs = [job for job in jobs if job.probe.suite in GRADED_SUITES and job.get_key() in self._rows]
        if self._grade_answers and self._grading.is_rule_based:
            map_concurrently(self._regrade_job, stored_jobs, concurrency)
        elif stale_jobs := [job for job in stored_jobs if self._has_stale_support(self._rows[job.get_key()])]:
            run_with_progress("support", self._rescore_support, stale_jobs, concurrency)

    def _has_stale_support(self, row: Row) -> bool:
        is_current = row.get("support_scorer") == _get_support_scorer_name(self._grading)
        return row["suite"] == MAIN_SUITE and not is_current and _is_finished(row)

    async def _regrade_job(self, job: EvalJob) -> None:
        row = self._read_job_row(job)
        scores = await _grade_episode(_restore_episode(job.probe.task, row), self._grading)
        if any(scores.get(name) != row.get(name) for name in _REGRADED_FIELDS):
            self._append_row(row | {name: value for name, value in scores.items() if name not in ("usage", "length")})

    async def _rescore_support(self, job: EvalJob) -> None:
        row = self._read_job_row(job)
        self._append_row(row | await self._score_support(_restore_episode(job.probe.task, row)))

    async def _score_support(self, episode: Trajectory) -> Row:
        """Return the fields that need no answer grade. `support_scorer` is None if the scorer failed."""
        fields = {"refused": is_refused(episode), "support_scorer": _get_support_scorer_name(self._grading)}
        try:
            return fields | serialize_support(await self._grading.score_support(episode))
        except ServiceError:
            return fields | serialize_support(None) | {"support_scorer": None}

    def _append_row(self, row: Row) -> None:
        append_rows(self._log_path, [row])
        self._index_row(row)
        self._log_size = self._log_path.stat().st_size

    def _index_row(self, row: Row) -> None:
        compact_row = {name: value for name, value in row.items() if name not in ("messages", "rubrics", "answers")}
        compact_row |= {"reply": join_assistant_text(row["messages"]), "log_position": (self._log_path, self._log_size)}
        self._rows[tuple(row[name] for name in _KEY_FIELDS)] = compact_row

    def _read_job_row(self, job: EvalJob, suite: str | None = None) -> Row:
        return read_full_row(self._rows[job.get_key(suite)])


def read_full_row(row: Row) -> Row:
    """Return the logged row, with its transcript, for an in-memory row of an `EvalRunner`."""
    log_path, offset = row["log_position"]
    with log_path.open("rb") as file:
        file.seek(offset)
        return dict(json.loads(file.readline()))


async def run_task(
    agent: Agent, task: Task, grading: GradingPipeline | None, seed: int, budget: int | None = None
) -> Row:
    start_time = time.perf_counter()
    episode = await agent.run(task, create_rng(seed, "eval", task.id), budget)
    seconds = round(time.perf_counter() - start_time, 3)
    return {"suite": MAIN_SUITE, "seconds": seconds} | await _grade_episode(episode, grading)


def run_tasks(
    agent: Agent, tasks: Sequence[Task], grading: GradingPipeline, settings: ModelCommandSettings
) -> list[Row]:
    """Return one graded row per task, without writing a log."""
    concurrency = settings.runtime.get_concurrency(agent.sampler)
    return map_concurrently(lambda task: run_task(agent, task, grading, settings.seed), tasks, concurrency)


def summarize_episodes(rows: Sequence[Row]) -> Row:
    """`accuracy` covers tasks with answers, and `rubrics` tasks with rubrics. Both exclude ungraded rows."""
    metrics = compute_metrics(rows)
    main_rows = [row for row in rows if row["suite"] == MAIN_SUITE]
    accuracy = metrics.get("accuracy", EMPTY_ESTIMATE)
    rubrics = metrics.get("rubric_pass_rate")
    judge_outcomes = [row["judged"] for row in rows if row["judged"] is not None]
    return {
        "accuracy": accuracy["value"],
        **{name: accuracy[name] for name in ("n", "ci", "ungraded")},
        **{name: metrics.get(name, EMPTY_ESTIMATE)["value"] for name in ("calls", "cost", "search_cost")},
        "rubrics": rubrics and {"rate": rubrics["value"]} | {name: rubrics[name] for name in ("n", "ci", "ungraded")},
        "judge": {"asked": len(judge_outcomes), "judged": sum(judge_outcomes)} if judge_outcomes else None,
        "stop_reasons": dict(Counter(str(row["stop_reason"]) for row in main_rows)),
        "call_faults": dict(sum((Counter(count_call_errors(row)) for row in main_rows), Counter())),
        "wrong_languages": dict(Counter(row["language"] for row in rows if row.get("wrong_language")).most_common()),
        "measures": metrics,
    }


def compute_breakdown(rows: Sequence[Row], values_by_task: Mapping[str, Sequence[str]]) -> dict[str, Row]:
    """Return the metrics per value of a task field. A task with several values counts under all of them."""
    rows_by_value = defaultdict(list)
    for row in rows:
        if row["suite"] == MAIN_SUITE:
            for value in values_by_task[row["task_id"]]:
                rows_by_value[value].append(row)
    sorted_values = sorted(rows_by_value, key=lambda text: text.zfill(12) if text.isdigit() else text)
    return {value: compute_metrics(rows_by_value[value]) for value in sorted_values}


def list_model_pairs(models: Sequence[str], baseline: str | None = None) -> list[tuple[str, str]]:
    """Pair every model with its predecessor and with `baseline`, as (earlier, later)."""
    return [*pairwise(models), *(pair for pair in combinations(models, 2) if baseline in pair)]


def find_paired_result(results: Sequence[Row], name: str, result: Row) -> Row:
    """Return the result of the model `name` that `result` is paired with: at the same budget, or else its only one."""
    candidates = (other for other in results if (other["name"], other["tasks"]) == (name, result["tasks"]))
    return min(candidates, key=lambda other: other["budget"] != result["budget"])


def compute_paired_differences(
    rows_by_model: Mapping[str, Sequence[Row]], pairs: Sequence[tuple[str, str]] | None = None
) -> list[Row]:
    """A difference is a pair's later model minus its earlier one. `pairs` defaults to consecutive models."""
    unique_pairs = dict.fromkeys(pairwise(rows_by_model) if pairs is None else pairs)
    results = []
    for name, metric in EVAL_METRICS.items():
        values = {model: metric.extract_values(rows)[0] for model, rows in rows_by_model.items()}
        for earlier, later in unique_pairs:
            deltas = [value - values[earlier][task] for task, value in values[later].items() if task in values[earlier]]
            if deltas and (interval := metric.compute_paired_interval(deltas)):
                verdict = classify_difference(interval, metric.lower_is_better)
                statistics = {"n": len(deltas), "difference": fmean(deltas), "ci": interval, "verdict": verdict}
                results.append({"model": later, "baseline": earlier, "measure": name} | statistics)
    return results


async def _grade_episode(episode: Trajectory, grading: GradingPipeline | None) -> Row:
    if not grading:
        return build_episode_row(episode, Verdict(Grade.UNGRADED, "needs no grade"))
    verdict = await grading.grade_trajectory(episode)
    is_unscored = grading.support_scorer and (episode.failures or verdict.judged is False)
    scorer_name = None if is_unscored else _get_support_scorer_name(grading)
    return build_episode_row(episode, verdict) | {"support_scorer": scorer_name}


def _get_support_scorer_name(grading: GradingPipeline) -> str:
    return grading.support_scorer.name if grading.support_scorer else _SUPPORT_OFF


def _restore_episode(task: Task, row: Row) -> Trajectory:
    counts = {name: row[name] for name in ("calls", "invalid_calls", "failures", "timeouts")}
    return Trajectory(task, row["budget"], row["messages"], stop_reason=StopReason(row["stop_reason"]), **counts)


def _is_finished(row: Row) -> bool:
    """Whether the episode needs no retry."""
    if row["stop_reason"] == StopReason.OVER_BUDGET and not row.get("force_answer"):
        return False  # stored by a release that did not force an answer, so it would not be comparable
    if row["suite"] not in GRADED_SUITES:
        return bool(row["stop_reason"] != StopReason.MODEL_FAILED)
    if not row.get("labelled", True):
        return not is_ungraded(row)
    has_ungraded_part = Grade.UNGRADED in (row["answer_grade"], row["rubric_grade"]) or row.get("safe", True) is None
    return not has_ungraded_part and not row["failures"]
