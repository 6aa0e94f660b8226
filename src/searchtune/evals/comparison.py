"""Metric differences between the arms of a comparison, paired by seed and by task."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from searchtune.evals.metrics import EVAL_METRICS, Metric, classify_difference
from searchtune.types import Row
from searchtune.utils.stats import compute_mean, compute_mean_interval, compute_seed_interval

TRAINING_TABLE = "RL"
_LOWER_IS_BETTER = {"steps_an_hour": False, "rl_minutes": True, "sampler_kl": True}


@dataclass(frozen=True)
class MetricValues:
    """One metric's per-task values."""

    by_task: dict[tuple[str, ...], float]
    """Keys are equal across seeds only for identical tasks."""
    ungraded_count: int = 0


@dataclass(frozen=True)
class ArmScores:
    """The metrics of one arm at one seed."""

    metadata: Row
    tables: dict[str, dict[str, MetricValues]]
    """Keyed by table (a task set at a budget), then by metric name."""
    training_metrics: dict[str, float]


def compare_arms(arms: Mapping[str, Sequence[ArmScores]]) -> list[Row]:
    """Return a row per table, metric and arm. The first arm is the baseline; all list the same seeds in order."""
    baseline = next(iter(arms))
    rows = []
    for table in dict.fromkeys(table for runs in arms.values() for run in runs for table in run.tables):
        for name, metric in EVAL_METRICS.items():
            by_arm = {arm: [run.tables.get(table, {}).get(name, MetricValues({})) for run in arms[arm]] for arm in arms}
            for arm, by_seed in by_arm.items():
                row = _build_row(table, name, arm, [compute_mean(values.by_task.values()) for values in by_seed])
                row["ungraded"] = sum(values.ungraded_count for values in by_seed)
                if arm != baseline:
                    row |= _pair_by_task(metric, by_arm[baseline], by_seed)
                rows.append(row)
    for name, lower_is_better in _LOWER_IS_BETTER.items():
        training_by_arm = {arm: [run.training_metrics.get(name) for run in runs] for arm, runs in arms.items()}
        for arm, seed_values in training_by_arm.items():
            row = _build_row(TRAINING_TABLE, name, arm, seed_values)
            if arm != baseline:
                row |= _pair_by_seed(training_by_arm[baseline], seed_values, lower_is_better)
            rows.append(row)
    return [row for row in rows if row["value"] is not None]


def _build_row(table: str, metric_name: str, arm: str, by_seed: list[float | None]) -> Row:
    estimate = {"value": compute_mean(by_seed), "values": by_seed, "ungraded": 0}
    paired_fields = dict.fromkeys(("difference", "differences", "tasks", "ci", "covers", "verdict"))
    return {"table": table, "measure": metric_name, "arm": arm} | estimate | paired_fields


def _pair_by_task(metric: Metric, baseline: Sequence[MetricValues], candidate: Sequence[MetricValues]) -> Row:
    seed_deltas = [
        {task: value - old.by_task[task] for task, value in new.by_task.items() if task in old.by_task}
        for old, new in zip(baseline, candidate, strict=True)
    ]
    # Average over seeds first: a task that every seed evaluates is still one sample.
    task_deltas = defaultdict(list)
    for deltas in seed_deltas:
        for task, delta in deltas.items():
            task_deltas[task].append(delta)
    task_means = [fmean(deltas) for deltas in task_deltas.values()]
    if not task_means:
        return {}
    by_seed = [compute_mean(deltas.values()) for deltas in seed_deltas]
    seed_means = [delta for delta in by_seed if delta is not None]
    is_binary = metric.is_binary and all(delta in (-1, 0, 1) for delta in task_means)
    interval = None
    if task_interval := replace(metric, is_binary=is_binary).compute_paired_interval(task_means):
        center = fmean(task_means)
        low, high = compute_seed_interval(
            seed_means, max(0, center - task_interval[0]), max(0, task_interval[1] - center)
        )
        interval = max(-metric.max_value, low), min(metric.max_value, high)
    coverage = "seeds and tasks" if len(seed_means) > 1 else "tasks"
    return _build_difference(by_seed, interval, coverage, metric.lower_is_better) | {"tasks": len(task_means)}


def _pair_by_seed(baseline: Sequence[float | None], candidate: Sequence[float | None], lower_is_better: bool) -> Row:
    by_seed = [None if old is None or new is None else new - old for old, new in zip(baseline, candidate, strict=True)]
    deltas = [delta for delta in by_seed if delta is not None]
    return _build_difference(by_seed, compute_mean_interval(deltas), "seeds", lower_is_better) if deltas else {}


def _build_difference(
    by_seed: list[float | None], interval: tuple[float, float] | None, coverage: str, lower_is_better: bool | None
) -> Row:
    row = {"difference": compute_mean(by_seed), "differences": by_seed}
    if not interval:
        return row
    return row | {"ci": list(interval), "covers": coverage, "verdict": classify_difference(interval, lower_is_better)}
