"""Formats evaluation, comparison, dry run and pilot results as text, for both the terminal and the HTML report."""

from collections import defaultdict

from searchtune.evals.metrics import EMPTY_ESTIMATE
from searchtune.report.table import (
    AMOUNT_FORMATS,
    COST_METRICS,
    METRIC_TITLES,
    RESOURCE_METRICS,
    TextTable,
    format_metric_value,
    format_task_set_suffix,
    select_cost_metric,
)
from searchtune.types import Row

_HEADLINE_METRICS = ("accuracy", "rubric_pass_rate", "support", "refusal_rate", "preference", "win_rate")
# These are correlated with accuracy or calls, so reporting their differences would be redundant.
_REDUNDANT_METRICS = (
    "exact_match",
    "f1",
    "attempted_accuracy",
    "recall",
    "tokens",
    "input_tokens",
    "output_tokens",
    "seconds",
    "search_cost",
)
_TRAINING_METRICS = {
    "steps_an_hour": ("steps an hour", ",.0f"),
    "rl_minutes": ("minutes in steps", ".1f"),
    "sampler_kl": ("mean sampler KL", ".1e"),
}


def format_difference_lines(summary: Row) -> list[str]:
    """For each pair, report headline metrics, cost and significant changes; at other budgets, significant accuracy."""
    differences_by_pair = defaultdict(list)
    for difference in summary["differences"]:
        differences_by_pair[tuple(difference[key] for key in ("model", "baseline", "tasks", "budget"))].append(
            difference
        )
    lines = []
    for (model, baseline, tasks, budget), differences in differences_by_pair.items():
        cost_metric = select_cost_metric(differences)
        if reported := [difference for difference in differences if _should_report(difference, cost_metric)]:
            task_set_suffix = format_task_set_suffix(tasks, summary)
            lines.append(f"{model} minus {baseline}{task_set_suffix} at budget {budget}, with paired 95% intervals:")
            lines += [f"  {_format_difference(difference)}" for difference in reported]
    return lines


def format_threshold_lines(summary: Row) -> list[str]:
    return [
        f"{'Passed' if check['passed'] else 'FAILED'}: {check['rule']} for {check['name']}"
        + (f" against {check['baseline']}" if "baseline" in check else "")
        + f"{format_task_set_suffix(check['tasks'], summary)} at budget {check['budget']}: "
        + (check["note"] or f"it is {check['value']:.4g}")
        for check in summary["thresholds"]
    ]


def format_note_lines(summary: Row) -> list[str]:
    """List excluded tasks, errors and other caveats that affect the metrics."""
    lines = [
        f"Left out of {row['tasks']}, because a model was trained on them: {row['trained']:,} questions"
        for row in summary["left_out"]
        if row["trained"]
    ]
    results = summary["results"]
    unlabelled_counts = {result["tasks"]: result["unlabelled"] for result in results if result.get("unlabelled")}
    lines += [
        f"Questions of {tasks} with no `answers` or `rubrics`, and so no accuracy: {count:,}. "
        "`searchtune data label` adds labels."
        for tasks, count in unlabelled_counts.items()
    ]
    task_sets_with_recall = {result["tasks"] for result in results if _get_recall(result)}
    for result in (result for result in results if result["main"]):
        subject = result["name"] + format_task_set_suffix(result["tasks"], summary)
        metrics = result["measures"]
        counts_by_label = {
            "faulty calls": {name.replace("_", " "): count for name, count in result["call_faults"].items()},
            "replies that were not in the user's language": result["wrong_languages"],
            "episodes with no final reply": {
                name.replace("_", " "): count for name, count in result["stop_reasons"].items() if name != "answered"
            },
            "episodes that could not be measured": {
                METRIC_TITLES[name]: estimate["ungraded"]
                for name, estimate in metrics.items()
                if name not in (*_REDUNDANT_METRICS, "f_score", "citation_precision", "citation_recall")
            },
        }
        for label, counts in counts_by_label.items():
            if count_text := ", ".join(f"{name} {count:,}" for name, count in counts.items() if count):
                lines.append(f"{subject}, {label}: {count_text}")
        if _get_recall(result) == 0 and result["calls"] and result["tasks"] not in task_sets_with_recall:
            lines.append(
                f"{subject} retrieved no gold passage; recall and abstention need `gold_ids` to be this search's ids"
            )
    return lines


def format_agreement_lines(metrics: Row) -> list[str]:
    """Format a preference model's metrics on labeled pairs."""
    if not metrics["n"]:
        return []
    accuracy_text, length_baseline_text = (
        "{:.1%} ({:.1%} to {:.1%})".format(metrics[rate], *metrics[ci])
        for rate, ci in (("accuracy", "ci"), ("longer_wins", "longer_wins_ci"))
    )
    return [
        f"Accuracy on {metrics['n']:,} pairs: {accuracy_text}. The longer reply wins {length_baseline_text}.",
        f"Log loss {metrics['log_loss']:.3f} (a coin's is 0.693).",
        f"Calibration error {metrics['calibration_error']:.3f}:",
        *(
            f"  {row['n']:,} pairs at {row['confidence']:.0%} confidence: {row['accuracy']:.0%} right"
            for row in metrics["calibration"]
        ),
    ]


def format_spending_lines(spending: list[Row]) -> list[str]:
    lines = []
    for row in spending:
        tokens = f"{row['input_tokens']:,} tokens in, {row['output_tokens']:,} out, " if row["input_tokens"] else ""
        lines.append(f"{row['service']} so far: {row['requests']:,} requests, {tokens}{_format_service_cost(row)}")
    return lines


def get_metric_title(metric_name: str) -> str:
    return _TRAINING_METRICS[metric_name][0] if metric_name in _TRAINING_METRICS else METRIC_TITLES[metric_name]


def format_value(metric_name: str, value: float | None) -> str:
    if value is None:
        return "-"
    return (
        format(value, _TRAINING_METRICS[metric_name][1])
        if metric_name in _TRAINING_METRICS
        else format_metric_value(metric_name, value)
    )


def format_delta(metric_name: str, delta: float | None) -> str:
    """The difference of a rate is in percentage points."""
    if delta is None:
        return "-"
    return ("-" if delta < 0 else "+") + format_value(metric_name, abs(delta)).removesuffix("%")


def group_by_metric(summary: Row) -> dict[tuple[str, str], list[Row]]:
    """Group a comparison's results by (table, metric), omitting costs that are zero for every arm."""
    groups: dict[tuple[str, str], list[Row]] = {}
    for row in summary["results"]:
        groups.setdefault((row["table"], row["measure"]), []).append(row)
    return {
        key: rows for key, rows in groups.items() if key[1] not in COST_METRICS or any(row["value"] for row in rows)
    }


def build_arm_tables(summary: Row) -> dict[str, TextTable]:
    header = ["Measure", "Arm", "Mean", "Each seed", "Difference", "95% interval", "Each seed", "Verdict"]
    tables: dict[str, TextTable] = {}
    for (table, metric_name), rows in group_by_metric(summary).items():
        for row in rows:
            label = get_metric_title(metric_name) if row is rows[0] else ""
            seed_values = " ".join(format_value(metric_name, value) for value in row["values"])
            cells = [label, row["arm"], format_value(metric_name, row["value"]), seed_values]
            paired = ["", "", "", ""]
            if row["difference"] is not None:
                interval = " to ".join(format_delta(metric_name, end) for end in row["ci"] or [None])
                seed_deltas = " ".join(format_delta(metric_name, delta) for delta in row["differences"])
                paired = [format_delta(metric_name, row["difference"]), interval, seed_deltas, row["verdict"] or ""]
            tables.setdefault(table, [header]).append(cells + paired)
    if len(summary["seeds"]) == 1:  # drop the per-seed columns
        return {name: [[*line[:3], *line[4:6], line[7]] for line in lines] for name, lines in tables.items()}
    return tables


def describe_interval_coverage(summary: Row) -> str:
    if (seeds := len(summary["seeds"])) == 1:
        return "One seed: the 95% intervals cover the choice of tasks only, not the noise of training."
    return f"{seeds} seeds: the 95% intervals cover both the seeds and the choice of tasks."


def format_arm_notes(summary: Row) -> list[str]:
    notes = [f"Differences are from {summary['baseline']}, paired by seed and task; those of shares are in points."]
    arms = dict.fromkeys(row["arm"] for row in summary["results"] if row["ungraded"])
    notes += [f"Some episodes of {arm} are ungraded and left out; the same command tries them again." for arm in arms]
    return [*notes, describe_interval_coverage(summary)]


def _get_recall(result: Row) -> float | None:
    recall: float | None = result["measures"].get("recall", EMPTY_ESTIMATE)["value"]
    return recall


def _should_report(difference: Row, cost_metric: str | None) -> bool:
    name = difference["measure"]
    is_significant = difference["verdict"] != "unclear"
    if not difference["main"]:
        return bool(is_significant and name == "accuracy")
    if name in (*_HEADLINE_METRICS, cost_metric):
        return True
    return is_significant and name not in (*_REDUNDANT_METRICS, *RESOURCE_METRICS)


def _format_difference(difference: Row) -> str:
    name = difference["measure"]
    if name in AMOUNT_FORMATS:
        scale, format_spec, unit = 1, AMOUNT_FORMATS[name], METRIC_TITLES[name]
    else:
        scale, format_spec, unit = (100, ".3f", "cents") if name in COST_METRICS else (100, ".1f", "points")
        unit += f" of {METRIC_TITLES[name]}"
    delta, low, high = (
        format(scale * value, f"+{format_spec}") for value in (difference["difference"], *difference["ci"])
    )
    verdict = "could be noise" if difference["verdict"] == "unclear" else difference["verdict"]
    return f"{delta} {unit} ({low} to {high}; n = {difference['n']:,}), {verdict}"


def _format_service_cost(row: Row) -> str:
    if row["at_most"] is None:
        return "cost unknown"
    return f"{'at most ' if row['cost'] is None else ''}${row['at_most']:,.4f}"


def pad_cells(cells: list[str], widths: list[int], label_count: int) -> list[str]:
    """Align the first `label_count` cells to the left, and the remaining, numeric ones to the right."""
    return [
        cell.ljust(width) if index < label_count else cell.rjust(width)
        for index, (cell, width) in enumerate(zip(cells, widths, strict=True))
    ]


def format_dollars(amount: float | None) -> str:
    return "unknown" if amount is None else f"${amount:,.2f}"
