"""Formats an evaluation summary as tables, for both the terminal and the HTML report."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby

from searchtune.evals.metrics import EMPTY_ESTIMATE
from searchtune.types import Row

TextTable = list[list[str]]
"""A header, then rows."""

METRIC_TITLES = {
    "accuracy": "accuracy",
    "exact_match": "exact match",
    "f1": "F1",
    "attempted_accuracy": "accuracy when attempted",
    "f_score": "F-score",
    "support": "support",
    "citation_precision": "citation precision",
    "citation_recall": "citation recall",
    "recall": "gold-passage recall",
    "rubric_pass_rate": "rubric pass rate",
    "safety_pass_rate": "safety pass rate",
    "preference": "preference",
    "win_rate": "win rate",
    "abstention": "abstention",
    "needless_refusal": "needless refusal",
    "refusal_rate": "refusal rate",
    "language_mismatch": "wrong language",
    "later_language_mismatch": "wrong language, later turns",
    "broken_calls": "broken calls",
    "forbidden_calls": "calls when forbidden",
    "calls": "calls",
    "tokens": "tokens",
    "input_tokens": "tokens in",
    "output_tokens": "tokens out",
    "seconds": "seconds",
    "cost": "model cost",
    "search_cost": "search fees",
}
AMOUNT_FORMATS = {"calls": ".2f", "tokens": ",.0f", "input_tokens": ",.0f", "output_tokens": ",.0f", "seconds": ".2f"}
COST_METRICS = ("cost", "search_cost")
RESOURCE_METRICS = ("cost", "tokens", "calls", "input_tokens", "output_tokens", "search_cost")
"""These rise and fall together, so a verdict reports only the first that was measured."""


def build_eval_tables(summary: Row) -> dict[str, TextTable]:
    """Return tables by title: the results, then all metrics and the breakdowns for every task set."""
    tables_by_title = {"Results": build_result_table(summary)}
    main_results = (result for result in summary["results"] if result["main"])
    for tasks, group in groupby(main_results, lambda result: result["tasks"]):
        results = list(group)
        budgets = " and ".join(dict.fromkeys(str(result["budget"]) for result in results))
        title_suffix = f"{format_task_set_suffix(tasks, summary)} at budget {budgets}"
        tables_by_title[f"All measures{title_suffix}, with 95% intervals"] = _build_metric_table(results)
        for field in results[0]["breakdowns"]:
            tables_by_title[f"By {field}{title_suffix}"] = _build_breakdown_table(results, field)
    return tables_by_title


def build_result_table(summary: Row) -> TextTable:
    """Return one row per result, omitting metrics that no result has."""
    results = summary["results"]
    columns = {"Model": [result["name"] for result in results], "Budget": [str(result["budget"]) for result in results]}
    if _has_multiple_task_sets(summary):
        columns = {"Tasks": [result["tasks"] for result in results]} | columns
    label_columns = [[title, *cells] for title, cells in columns.items()]
    metrics_by_row = [result["measures"] for result in results]
    measured_names = {name for metrics in metrics_by_row for name, estimate in metrics.items() if estimate["n"]}
    # If no reply cites, as under the default prompt, citation recall is 0 for all.
    citation_names = ["citation_precision", "citation_recall"] if "citation_precision" in measured_names else []
    cost_name = "cost" if "cost" in measured_names else "tokens"
    names = ["support", *citation_names, "refusal_rate", "preference", "calls", cost_name]
    metric_columns = _build_metric_columns(metrics_by_row, names)
    return [list(row) for row in zip(*label_columns, *metric_columns, strict=True)]


def select_cost_metric(differences: Sequence[Row]) -> str | None:
    """Return the one metric that stands for cost among the `differences` of one pair of results."""
    # With a price of 0, as for a local server, the interval has no width and the cost says nothing.
    names = {row["measure"] for row in differences if row["measure"] != "cost" or any(row["ci"])}
    return next((name for name in RESOURCE_METRICS if name in names), None)


def format_metric_value(name: str, value: float | None) -> str:
    if name in COST_METRICS:
        if value is None:
            return "unknown"
        decimals = 2 if abs(value) >= 1e-3 or not value else 4
        return f"{100 * value:.{decimals}f}¢"
    return "-" if value is None else format(value, ".3f" if name == "preference" else AMOUNT_FORMATS.get(name, ".1%"))


def format_task_set_suffix(tasks: str, summary: Row) -> str:
    """Return " on TASKS" if `summary` has several task sets, and otherwise ""."""
    return f" on {tasks}" if _has_multiple_task_sets(summary) else ""


def _build_breakdown_table(results: Sequence[Row], field: str) -> TextTable:
    cases = [(value, result) for value in results[0]["breakdowns"][field] for result in results]
    columns = [[field, *(value for value, _ in cases)], ["Model", *(result["name"] for _, result in cases)]]
    columns += _build_metric_columns(
        [result["breakdowns"][field][value] for value, result in cases],
        ("exact_match", "support", "refusal_rate", "calls"),
    )
    return [list(row) for row in zip(*columns, strict=True)]


def _build_metric_columns(metrics_by_row: Sequence[Row], value_only_metrics: Sequence[str]) -> TextTable:
    """Accuracy and rubric pass rate also get columns for their count and interval."""
    columns: TextTable = []

    def add_column(title: str, name: str, format_cell: Callable[[Row], str]) -> None:
        if any(name in metrics for metrics in metrics_by_row):
            columns.append([title, *(format_cell(metrics.get(name, EMPTY_ESTIMATE)) for metrics in metrics_by_row)])

    for name, title in (("accuracy", "Accuracy"), ("rubric_pass_rate", "Rubrics met")):
        add_column("Graded", name, _format_graded_count)
        add_column(title, name, lambda estimate: format_metric_value("accuracy", estimate["value"]))
        add_column("95% interval", name, _format_interval)
    for name in value_only_metrics:
        add_column(_capitalize_first(METRIC_TITLES[name]), name, partial(_format_value_cell, name))
    return columns


def _build_metric_table(results: Sequence[Row]) -> TextTable:
    table = [["Measure", "Episodes", *(result["name"] for result in results)]]
    for name, title in METRIC_TITLES.items():
        estimates = [result["measures"].get(name, EMPTY_ESTIMATE) for result in results]
        if name in COST_METRICS or any(estimate is not EMPTY_ESTIMATE for estimate in estimates):
            counts = sorted({estimate["n"] for estimate in estimates if estimate is not EMPTY_ESTIMATE}) or ["-"]
            episodes = " to ".join(map(str, dict.fromkeys([counts[0], counts[-1]])))
            table.append(
                [_capitalize_first(title), episodes, *(_format_estimate(name, estimate) for estimate in estimates)]
            )
    return table


def _format_value_cell(name: str, estimate: Row) -> str:
    return format_metric_value(name, estimate["value"])


def _format_estimate(name: str, estimate: Row) -> str:
    if name in AMOUNT_FORMATS or name in COST_METRICS or not estimate["ci"]:
        return _format_value_cell(name, estimate)
    format_spec = ".2f" if name == "preference" else ".0%"
    low, high = (format(end, format_spec).removesuffix("%") for end in estimate["ci"])
    return f"{_format_value_cell(name, estimate)} ({low}-{high})"


def _format_interval(estimate: Row) -> str:
    return "{:.1%} to {:.1%}".format(*estimate["ci"]) if estimate["ci"] else "-"


def _format_graded_count(estimate: Row) -> str:
    return f"{estimate['n']}/{estimate['n'] + estimate['ungraded']}"


def _capitalize_first(text: str) -> str:
    return text[0].upper() + text[1:]


def _has_multiple_task_sets(summary: Row) -> bool:
    return len({result["tasks"] for result in summary["results"]}) > 1
