"""Builds the chart data that charts.js renders, and the static SVG plot of a comparison."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from math import ceil
from pathlib import PurePath
from statistics import fmean

from searchtune.report.stages import ReportStage
from searchtune.report.templates import TEMPLATES
from searchtune.report.text import (
    describe_interval_coverage,
    format_delta,
    format_value,
    get_metric_title,
    group_by_metric,
)
from searchtune.types import Row

CURVE_TITLES = {
    "qa_base": "Accuracy",
    "rubric_base": "Share of rubric tasks passed",
    "eval_accuracy": "Held-out accuracy",
    "eval_rubric_pass_rate": "Held-out rubric pass rate",
    "reward": "Reward",
    "support": "Support",
    "unsupported_rate": "Share with an unsupported sentence",
    "citation_precision": "Citation precision",
    "citation_recall": "Citation recall",
    "preference": "Preference score",
    "calls": "Calls an episode",
    "length": "Tokens written",
    "tool_penalty": "Tool penalty + wrong-answer offset",
    "length_penalty": "Length penalty",
    "grad_norm": "Gradient norm",
    "sampler_kl": "Sampler KL",
    "clipped_tokens": "Tokens with a capped or clipped ratio",
    "loss": "Loss",
    "entropy": "Entropy",
    "tied_groups": "Share of tied groups",
    "answer_rate": "Share of episodes with a reply",
    "valid_call_rate": "Share of valid calls",
    "abstained": "Share of abstentions",
    "evidence": "Share of evidence retrieved",
    "redundant_turns": "Turns with a redundant call",
    "no_search_base": "Passed with search forbidden",
    "unanswerable_base": "Passed with evidence hidden",
    "ungraded": "Ungraded rollouts",
    "seconds": "Seconds a step",
}
_RATE_METRICS = {
    "qa_base",
    "rubric_base",
    "eval_accuracy",
    "eval_rubric_pass_rate",
    "support",
    "unsupported_rate",
    "citation_precision",
    "citation_recall",
    "tied_groups",
    "answer_rate",
    "valid_call_rate",
    "abstained",
    "evidence",
    "no_search_base",
    "unanswerable_base",
}
_RL_MAIN_CHARTS = [
    ("reward",),
    ("qa_base", "eval_accuracy"),
    ("rubric_base", "eval_rubric_pass_rate"),
    ("support",),
    ("unsupported_rate",),
    *(
        (name,)
        for name in ("preference", "calls", "length", "tool_penalty", "length_penalty", "grad_norm", "sampler_kl")
    ),
]
_RL_DIAGNOSTICS = (
    "citation_precision",
    "citation_recall",
    "entropy",
    "tied_groups",
    "answer_rate",
    "valid_call_rate",
    "abstained",
    "evidence",
    "redundant_turns",
    "no_search_base",
    "unanswerable_base",
    "ungraded",
    "clipped_tokens",
    "loss",
    "seconds",
)
_SCORE_TITLES = {"accuracy": "Accuracy", "rubric_pass_rate": "Rubric pass rate", "support": "Support"}
_X_AXES = {
    "budget": ("budget", "integer"),
    "cost": ("token cost a query", "cents"),
    "tokens": ("tokens a query, in and out", "number"),
    "calls": ("calls a query", "number"),
}
MAX_POINTS = 200
MIN_POINTS_TO_SMOOTH = 20

# Layout of the comparison plot. Lengths are in pixels.
PANEL_COLUMNS = 3
PANEL_WIDTH = 230
AXIS_WIDTH = 150
LINE_HEIGHT = 20
TOP_MARGIN = 50
CHARACTER_WIDTH = 6.5
MAX_LABEL_LENGTH = 48
_REDUNDANT_METRICS = (
    "exact_match",
    "f1",
    "attempted_accuracy",
    "recall",
    "win_rate",
    "input_tokens",
    "seconds",
    "rl_minutes",
)

Point = tuple[int, float]


def extract_curve(metrics: Sequence[Row], name: str) -> list[Point]:
    points = [(row["step"], row[name]) for row in metrics if isinstance(row.get(name), int | float)]
    initial_name = name.replace("eval_", "start_")  # evaluated before the first update, and logged with step 1
    if initial_name != name and metrics and metrics[0].get(initial_name) is not None:
        points.insert(0, (0, metrics[0][initial_name]))
    return points


def build_training_charts(stages: Sequence[ReportStage]) -> tuple[list[Row], list[Row]]:
    """Return the main and the diagnostic charts for `stages` of one kind, with a series per stage."""
    logged_names = dict.fromkeys(name for stage in stages for row in stage.metrics for name in row)
    terms = [(name,) for name in logged_names if name.startswith("term_")]
    main_charts = _RL_MAIN_CHARTS + terms if stages[0].kind == "rl" else [("loss",), ("grad_norm",), ("seconds",)]
    diagnostic_charts = [(name,) for name in _RL_DIAGNOSTICS] if stages[0].kind == "rl" else []
    return list(_iter_step_charts(stages, main_charts)), list(_iter_step_charts(stages, diagnostic_charts))


def build_evaluation_charts(stages: Sequence[ReportStage]) -> tuple[list[Row], list[str]]:
    """Return charts of score against budget and cost per task set, and the models with no known price."""
    results_by_task_set: dict[str, dict[str, list[Row]]] = defaultdict(lambda: defaultdict(list))
    colors: dict[str, int] = {}
    for stage in stages:
        for result in stage.summary.get("results", []):
            results_by_task_set[result["tasks_key"]][stage.prefix_run_name(result["name"])].append(result)
            colors.setdefault(stage.prefix_run_name(result["name"]), len(colors))
    charts = []
    for models in results_by_task_set.values():
        first_result = next(iter(models.values()))[0]
        subtitle = PurePath(first_result["tasks"]).name if len(results_by_task_set) > 1 else ""
        charts += [chart | {"subtitle": subtitle} for chart in _iter_score_charts(models, colors)]
    unpriced_models = (
        name
        for models in results_by_task_set.values()
        for name, model_results in models.items()
        if any(result["cost"] is None for result in model_results)
    )
    return charts, list(dict.fromkeys(unpriced_models))


def render_comparison_svg(summary: Row) -> str:
    """Render one panel per metric, with every arm's difference from the baseline arm."""
    names = [arm["name"] for arm in summary["arms"][1:]]
    labels = [name if len(name) <= MAX_LABEL_LENGTH else f"…{name[1 - MAX_LABEL_LENGTH :]}" for name in names]
    groups = {
        key: rows
        for key, rows in group_by_metric(summary).items()
        if key[1] not in _REDUNDANT_METRICS and any(row["difference"] is not None for row in rows)
    }
    has_multiple_tables = len({table for (table, _), rows in groups.items() if any(row["tasks"] for row in rows)}) > 1
    caption_height = LINE_HEIGHT if has_multiple_tables else 0
    left = 24 + round(CHARACTER_WIDTH * max(map(len, labels)))
    height = LINE_HEIGHT * (len(names) + 2) + caption_height
    panels = [
        _build_panel(metric_name, rows, names)
        | {"table": table if has_multiple_tables else "", "is_first_column": index % PANEL_COLUMNS == 0}
        | {
            "x": left + index % PANEL_COLUMNS * PANEL_WIDTH,
            "y": TOP_MARGIN + caption_height + index // PANEL_COLUMNS * height,
        }
        for index, ((table, metric_name), rows) in enumerate(groups.items())
    ]
    return (
        TEMPLATES.overlay(finalize=_replace_control_characters)
        .get_template("arms.svg.jinja")
        .render(
            width=left + PANEL_COLUMNS * PANEL_WIDTH,
            height=TOP_MARGIN + ceil(len(panels) / PANEL_COLUMNS) * height,
            line_height=LINE_HEIGHT,
            axis_width=AXIS_WIDTH,
            baseline=summary["baseline"],
            coverage=describe_interval_coverage(summary),
            labels=labels,
            panels=panels,
        )
    )


def _iter_score_charts(models: dict[str, list[Row]], colors: dict[str, int]) -> Iterator[Row]:
    """Chart one task set's first measured score against every axis, and its other scores against the first axis."""
    results = [result for model_results in models.values() for result in model_results]
    has_costs = all(result["cost"] is not None for result in results)
    axes = [axis for axis in _X_AXES if axis != "tokens" or not has_costs]  # tokens are a proxy for an unknown cost
    if len({result["budget"] for result in results if not result.get("rag_of")}) < 2:
        axes.remove("budget")
    measured_names = [
        name for name in _SCORE_TITLES if any(result["measures"].get(name, {}).get("n") for result in results)
    ]
    for name in measured_names:
        charts = []
        for axis in axes:
            series = [
                {"name": model, "color": colors[model], "dashed": False, "points": points, "raw": []}
                for model, model_results in models.items()
                if (points := list(_iter_score_points(model_results, name, axis)))
            ]
            if series:
                charts.append(_build_chart(f"{_SCORE_TITLES[name]} against {axis}", series, *_X_AXES[axis], "percent"))
        yield from charts if name == measured_names[0] else charts[:1]


def _iter_step_charts(stages: Sequence[ReportStage], metric_groups: Sequence[tuple[str, ...]]) -> Iterator[Row]:
    for names in metric_groups:
        series = []
        for stage in stages:
            for index, name in enumerate(names):
                if points := extract_curve(stage.metrics, name):
                    label = ("training", "held out")[index] if len(names) > 1 else ""
                    style = {"color": stage.run_index if stage.run_name else index, "dashed": bool(index)}
                    series.append(
                        {"name": ", ".join(filter(None, (stage.run_name, label)))} | style | _smooth_curve(points)
                    )
        title = CURVE_TITLES.get(names[0], f"Term: {names[0].removeprefix('term_')}")
        if series:
            yield _build_chart(title, series, "step", "integer", "percent" if names[0] in _RATE_METRICS else "number")


def _smooth_curve(points: list[Point]) -> Row:
    """Return a moving average and the raw curve. Downsampling keeps the minimum and maximum of every stride."""
    if len(points) < MIN_POINTS_TO_SMOOTH:
        return {"points": points, "raw": []}
    stride = ceil(len(points) / MAX_POINTS)
    radius = max(2, len(points) // 30)
    values = [value for _, value in points]
    starts = range(0, len(points), stride)
    means = [
        (points[index][0], fmean(values[max(0, index - radius) : index + radius + 1]))
        for index in sorted({*starts, len(points) - 1})
    ]
    extremes = {
        select(points[index : index + stride], key=lambda point: point[1]) for index in starts for select in (min, max)
    }
    return {"points": means, "raw": sorted(extremes | {points[0], points[-1]})}


def _iter_score_points(
    results: Sequence[Row], metric_name: str, axis: str
) -> Iterator[tuple[float, float, float, float, int]]:
    """Yield (x, score, interval low, interval high, budget)."""
    for result in sorted(results, key=lambda result: result["budget"]):
        metrics = result["measures"]
        score = metrics.get(metric_name, {})
        if axis == "tokens":
            token_counts = [metrics.get(name, {}).get("value") for name in ("input_tokens", "output_tokens")]
            x = None if None in token_counts else sum(token_counts)
        else:
            x = result[axis]
        if x is not None and score.get("n"):
            yield x, score["value"], score["ci"][0], score["ci"][1], result["budget"]


def _build_chart(title: str, series: list[Row], x_title: str, x_format: str, y_format: str) -> Row:
    return {
        "title": title,
        "subtitle": "",
        "series": series,
        "x_title": x_title,
        "x_format": x_format,
        "y_format": y_format,
    }


def _build_panel(metric_name: str, rows: list[Row], names: list[str]) -> Row:
    paired = [row for row in rows if row["difference"] is not None]
    seed_deltas = {row["arm"]: [delta for delta in row["differences"] if delta is not None] for row in paired}
    values = [0, *(delta for row in paired for delta in (*seed_deltas[row["arm"]], *(row["ci"] or ())))]
    low = min(values)
    span = max(values) - low

    def to_x(value: float) -> float:
        return float(round(AXIS_WIDTH * ((value - low) / span if span else 0.5), 1))

    marks = [
        {
            "row_index": names.index(row["arm"]),
            "mean": to_x(row["difference"]),
            "interval": [to_x(end) for end in row["ci"] or ()],
            "seeds": [to_x(delta) for delta in seed_deltas[row["arm"]]],
            "text": format_delta(metric_name, row["difference"]),
            "verdict": row["verdict"] or "unclear",
        }
        for row in paired
    ]
    return {
        "title": get_metric_title(metric_name),
        "baseline_value": format_value(metric_name, rows[0]["value"]),
        "zero": to_x(0),
        "marks": marks,
    }


def _replace_control_characters(value: object) -> object:
    """XML has no escape for a control character."""
    return (
        "".join(character if character.isprintable() else " " for character in value)
        if isinstance(value, str)
        else value
    )
