"""Builds the report's verdict: the metrics that are significantly better or worse, and those within noise."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePath
from statistics import fmean

from searchtune.evals.metrics import compute_metrics
from searchtune.evals.runner import compute_paired_differences, find_paired_result
from searchtune.report.charts import CURVE_TITLES, extract_curve
from searchtune.report.stages import ReportStage
from searchtune.report.table import METRIC_TITLES, RESOURCE_METRICS, select_cost_metric
from searchtune.training.checkpoints import CheckpointManager
from searchtune.types import Row
from searchtune.utils.stats import compute_difference_margin

MIN_TREND_STEPS = 5
_HIGHER_IS_BETTER = {"qa_base", "rubric_base", "support", "reward", "preference", "answer_rate", "valid_call_rate"}
_TREND_METRICS = {
    "rl": (
        "qa_base",
        "rubric_base",
        "support",
        "reward",
        "preference",
        "answer_rate",
        "valid_call_rate",
        "calls",
        "length",
    ),
    "sft": ("loss",),
    "preference": ("loss",),
}
_LOW_PRECISION_METRICS = {"calls", "length"}
_UNSCALED_METRICS = _LOW_PRECISION_METRICS | {"tokens", "reward", "preference", "loss"}
# The first three duplicate accuracy. Concurrent episodes have correlated latencies, which a paired test ignores.
_EXCLUDED_METRICS = {"exact_match", "f1", "attempted_accuracy", "seconds"}
_HEADLINE_GROUPS = (
    ("accuracy", "qa_base", "rubric_pass_rate", "rubric_base", "loss"),
    ("support",),
    ("refusal_rate",),
    RESOURCE_METRICS,
)
"""From each group, the first metric that was measured heads a comparison."""
_SUPPORT_METRICS = ("support", "citation_precision", "citation_recall")
_NOT_COMPARABLE_NOTE = (
    "They were evaluated on different tasks or budgets, or by different graders, so they are not compared."
)


@dataclass(frozen=True)
class MetricChange:
    name: str
    title: str
    verdict: str
    """`better`, `worse` or `unclear`; `higher` or `lower` for a metric with no better direction."""
    delta: str
    interval: str
    levels: str


@dataclass(frozen=True)
class Comparison:
    title: str
    basis: str
    changes: list[MetricChange]
    priority: int
    """0 is rendered expanded, 1 collapsed, and 2 under "At other budgets"."""
    note: str = ""

    @property
    def headlines(self) -> list[MetricChange]:
        changes_by_name = {change.name: change for change in self.changes}
        groups = ([changes_by_name[name] for name in group if name in changes_by_name] for group in _HEADLINE_GROUPS)
        return [group[0] for group in groups if group]

    def get_changes(self, verdict: str) -> list[MetricChange]:
        return [change for change in self.changes if change.verdict == verdict]


def build_comparisons(stages: Sequence[ReportStage]) -> list[Comparison]:
    """Order held-out results before training metrics, and comparisons between runs before those within a run."""
    eval_stages = [stage for stage in stages if stage.kind == "eval" and stage.summary]
    rl_stages = [stage for stage in stages if stage.kind == "rl"]
    categories = [
        [comparison for stage in eval_stages[1:] for comparison in _compare_evaluations(eval_stages[0], stage)],
        [comparison for stage in eval_stages for comparison in _compare_models(stage)],
        [comparison for stage in rl_stages[1:] for comparison in _compare_training_runs(rl_stages[0], stage)],
        *(
            [comparison for stage in stages if stage.kind == kind for comparison in _compare_training_windows(stage)]
            for kind in _TREND_METRICS
        ),
    ]
    primary_category = next(
        (category for category in categories if any(comparison.changes for comparison in category)), []
    )
    return [
        comparison if category is primary_category else replace(comparison, priority=max(1, comparison.priority))
        for category in categories
        for comparison in category
    ]


def _compare_models(stage: ReportStage) -> Iterator[Comparison]:
    results = stage.summary["results"]
    names = list(dict.fromkeys(result["name"] for result in results))
    difference_rows = defaultdict(list)
    for difference in stage.summary["differences"]:
        difference_rows[difference["model"], difference["baseline"], difference["tasks"], difference["budget"]].append(
            difference
        )
    for key in sorted(
        difference_rows, key=lambda key: (key[0] != stage.candidate_model, *(-names.index(name) for name in key[:2]))
    ):
        model, baseline, tasks, budget = key
        after = find_paired_result(results, model, {"tasks": tasks, "budget": budget})
        before = find_paired_result(results, baseline, after)
        priority = int(model != stage.candidate_model) if after["main"] else 2
        yield _build_paired_comparison(
            stage.prefix_run_name(f"{model} against {baseline}"), difference_rows[key], before, after, priority
        )


def _compare_evaluations(first: ReportStage, other: ReportStage) -> Iterator[Comparison]:
    """Compare the candidate models of two evaluations on the tasks that both ran."""
    result_pairs = [
        (before, after)
        for before in first.summary["results"]
        for after in other.summary["results"]
        if (before["main"], before["name"], after["name"]) == (True, first.candidate_model, other.candidate_model)
        and all(before[name] == after[name] for name in ("tasks_key", "budget"))
        and first.summary["method"]["match_rule"] == other.summary["method"]["match_rule"]
    ]
    if not result_pairs:
        yield Comparison(f"{other.run_name} against {first.run_name}", _NOT_COMPARABLE_NOTE, [], 1)
    for before, after in result_pairs:
        first_episodes = _load_episodes(first, before)
        other_episodes = _load_episodes(other, after)
        keys = [key for key in first_episodes if key in other_episodes]
        rows = {"first": [first_episodes[key] for key in keys], "other": [other_episodes[key] for key in keys]}
        title = f"{other.run_name} ({after['name']}) against {first.run_name} ({before['name']})"
        first_result = before | {"measures": compute_metrics(rows["first"])}
        other_result = after | {"measures": compute_metrics(rows["other"])}
        differences = compute_paired_differences(rows)
        if first.summary["method"].get("support") != other.summary["method"].get("support"):
            differences = [difference for difference in differences if difference["measure"] not in _SUPPORT_METRICS]
        yield _build_paired_comparison(title, differences, first_result, other_result, 0)


def _load_episodes(stage: ReportStage, result: Row) -> dict[tuple[str, str], Row]:
    """Return the rows of `result` by (suite, task_id), without their messages."""
    expected_fields = {"model": result["name"]} | {name: result[name] for name in ("weights", "tasks_key", "budget")}
    rows = (line.header for line in stage.rollouts if expected_fields.items() <= line.header.items())
    return {(row["suite"], row["task_id"]): row | {"messages": []} for row in rows}


def _build_paired_comparison(
    title: str, difference_rows: Sequence[Row], before: Row, after: Row, priority: int
) -> Comparison:
    changes = []
    cost_metric = select_cost_metric(difference_rows)
    for difference in difference_rows:
        name = difference["measure"]
        levels = [result["measures"][name]["value"] for result in (before, after)]
        if name not in _EXCLUDED_METRICS and (name == cost_metric or name not in RESOURCE_METRICS):
            changes.append(_build_metric_change(name, METRIC_TITLES[name].capitalize(), difference, *levels))
    budgets = " against ".join(dict.fromkeys(str(result["budget"]) for result in (after, before)))
    return Comparison(
        title, f"{PurePath(after['tasks']).name} · budget {budgets} · paired by question", changes, priority
    )


def _compare_training_windows(stage: ReportStage) -> Iterator[Comparison]:
    window_size = len(stage.metrics) // 3
    early, late = stage.metrics[:window_size], stage.metrics[len(stage.metrics) - window_size :]
    if changes := list(_compute_trends(stage.kind, early, late)):
        basis = f"steps {_format_step_range(late)} against {_format_step_range(early)} · training batches, not held out"
        yield Comparison(
            f"{stage.title}, late against early", basis, changes, 0, " ".join(_describe_held_out_metrics(stage))
        )


def _describe_held_out_metrics(stage: ReportStage) -> Iterator[str]:
    """Only means are logged, so there is no confidence interval."""
    for name in ("eval_accuracy", "eval_rubric_pass_rate"):
        if len(points := extract_curve(stage.metrics, name)) > 1:
            ends = (f"{value:.1%} at step {step}" for step, value in (points[0], points[-1]))
            yield f"{CURVE_TITLES[name]} (no interval): {' → '.join(ends)}."
    for step, restored_step in extract_curve(stage.metrics, "rollback_step"):
        yield f"After a collapse, step {step} returned to the weights of step {restored_step}."
    for step in CheckpointManager(stage.directory).list_published_steps():
        if step != stage.metrics[-1]["step"]:
            yield f"model/ holds the weights of step {step}, which scored best on held-out tasks."


def _compare_training_runs(first: ReportStage, other: ReportStage) -> Iterator[Comparison]:
    """Compare the last third of the steps that both runs have completed."""
    first_fingerprints, other_fingerprints = (stage.config.get("fingerprints", {}) for stage in (first, other))
    if all(first_fingerprints.get(name) == other_fingerprints.get(name) for name in ("tasks", "grader")):
        step_count = min(len(first.metrics), len(other.metrics))
        before, after = (stage.metrics[step_count - step_count // 3 : step_count] for stage in (first, other))
        scorers = ("preference_model", "reward_functions")
        has_same_reward_scale = first.config.get("reward") == other.config.get("reward") and all(
            first_fingerprints.get(name) == other_fingerprints.get(name) for name in scorers
        )
        if changes := list(
            _compute_trends("rl", before, after, () if has_same_reward_scale else ("reward", "preference"))
        ):
            basis = f"RL steps {_format_step_range(after)} · training batches, not held out"
            yield Comparison(f"{other.run_name} against {first.run_name}", basis, changes, 0)


def _compute_trends(
    kind: str, early: Sequence[Row], late: Sequence[Row], excluded_metrics: Sequence[str] = ()
) -> Iterator[MetricChange]:
    for name in _TREND_METRICS[kind]:
        before, after = ([value for _, value in extract_curve(rows, name)] for rows in (early, late))
        if name not in excluded_metrics and min(len(before), len(after)) >= MIN_TREND_STEPS:
            delta = fmean(after) - fmean(before)
            margin = compute_difference_margin(before, after)
            if abs(delta) <= margin:
                verdict = "unclear"
            else:
                verdict = "better" if (delta > 0) == (name in _HIGHER_IS_BETTER) else "worse"
            difference = {"difference": delta, "ci": (delta - margin, delta + margin), "verdict": verdict}
            yield _build_metric_change(name, CURVE_TITLES[name], difference, fmean(before), fmean(after))


def _build_metric_change(name: str, title: str, difference: Row, before: float, after: float) -> MetricChange:
    if name in _UNSCALED_METRICS:
        factor, unit, level_unit = 1, "", ""
    elif "cost" in name:
        factor, unit, level_unit = 100, "¢", "¢"
    else:
        factor, unit, level_unit = 100, " pts", "%"

    def format_number(value: float, sign: str = "+") -> str:
        value *= factor
        if level_unit == "%":
            format_spec = ".1f"
        elif abs(value) >= 100 or name == "tokens":
            format_spec = ",.0f"
        else:
            format_spec = ".2f" if name in _LOW_PRECISION_METRICS else ".3f"
        return f"{value:{sign}{format_spec}}"

    levels = f"{format_number(before, '')}{level_unit} → {format_number(after, '')}{level_unit}"
    interval = "{} to {}".format(*map(format_number, difference["ci"]))
    delta = format_number(difference["difference"]) + unit
    return MetricChange(name, title, difference["verdict"], delta, interval, levels)


def _format_step_range(rows: Sequence[Row]) -> str:
    return f"{rows[0]['step']}-{rows[-1]['step']}"
