"""Writes `report.html`, a self-contained page with the verdict, the charts and the trajectory browser."""

from base64 import b64encode
from collections.abc import Iterator, Sequence
from hashlib import sha256
from importlib.resources import files
from pathlib import Path
from typing import Any

from searchtune.report.charts import build_evaluation_charts, build_training_charts
from searchtune.report.episodes import serialize_groups
from searchtune.report.sample import RolloutSample, sample_rollouts
from searchtune.report.stages import STAGE_TITLES, ReportStage, read_stages
from searchtune.report.table import build_eval_tables
from searchtune.report.templates import TEMPLATES
from searchtune.report.text import (
    format_agreement_lines,
    format_note_lines,
    format_spending_lines,
    format_threshold_lines,
)
from searchtune.report.verdict import build_comparisons
from searchtune.settings.report import ReportSettings
from searchtune.types import Grade
from searchtune.utils.errors import InputError
from searchtune.utils.files import PathLike, write_text
from searchtune.utils.stats import compute_wilson_interval

_SCRIPTS = ("elements.js", "charts.js", "browser.js")
_REPORT_MARKER = b'<meta name="generator" content="searchtune">'


def write_report(folder: PathLike, *others: PathLike, out: PathLike | None = None, **settings: Any) -> Path:
    """Write the report of a run or stage directory, finished or not, and return its path.

    `others` are more directories to compare it with. `settings` are those of `ReportSettings`.
    """
    report_settings = ReportSettings.parse(settings)
    names, stages = read_stages([folder, *others])
    output_file = _check_output_file(Path(out or "comparison.html")) if out or others else Path(folder) / "report.html"
    stages_by_kind = {
        kind: [stage for stage in stages if stage.kind == kind and stage.config] for kind in reversed(STAGE_TITLES)
    }
    stage_samples = _sample_stages(stages_by_kind["rl"] + stages_by_kind["eval"], report_settings)
    page = TEMPLATES.get_template("report.html.jinja").render(
        names=names,
        stages=stages,
        titles=STAGE_TITLES,
        stages_by_kind=stages_by_kind,
        comparisons=build_comparisons(stages),
        build_evaluation_charts=build_evaluation_charts,
        build_training_charts=build_training_charts,
        build_tables=build_eval_tables,
        format_agreement_lines=format_agreement_lines,
        format_note_lines=format_note_lines,
        format_spending_lines=format_spending_lines,
        format_threshold_lines=format_threshold_lines,
        progress={
            stage.title: list(_iter_partial_results(sample)) for stage, sample in stage_samples if stage.kind == "eval"
        },
        coverage=[
            f"{stage.title}: {_describe_sample(stage, sample, report_settings)}" for stage, sample in stage_samples
        ],
        order="" if report_settings.pick == "spread" else report_settings.pick,
        is_partial=any(sample.sampled_count < sample.total_count for _, sample in stage_samples),
        sources=[
            {"title": stage.title, "groups": serialize_groups(stage, sample.groups)}
            for stage, sample in stage_samples
            if sample.groups
        ],
        style=_read_asset("report.css"),
        script="".join(map(_read_asset, _SCRIPTS)),
        compute_digest=lambda text: b64encode(sha256(text.encode()).digest()).decode(),
    )
    write_text(output_file, page.encode(errors="replace").decode())  # a directory name may be invalid Unicode
    return output_file


def _check_output_file(path: Path) -> Path:
    """Return `path` if it does not exist or is a previous report."""
    if path.is_file():
        with path.open("rb") as file:
            if _REPORT_MARKER in file.read(1000):
                return path
    if path.exists():
        raise InputError(f"{path}: exists and is not a report; choose another file with --out")
    return path


def _read_asset(name: str) -> str:
    return (files("searchtune.report") / name).read_text(encoding="utf-8")


def _sample_stages(stages: Sequence[ReportStage], settings: ReportSettings) -> list[tuple[ReportStage, RolloutSample]]:
    """Split `settings.megabytes` equally among the logs; bytes that a small log leaves unused go to larger ones."""
    remaining_bytes = settings.megabytes * 1e6
    samples = {}
    for index, stage in enumerate(sorted(stages, key=lambda stage: stage.rollouts.size)):
        samples[id(stage)] = sample_rollouts(stage, settings, remaining_bytes / (len(stages) - index))
        remaining_bytes -= samples[id(stage)].byte_count
    return [(stage, samples[id(stage)]) for stage in stages]


def _describe_sample(stage: ReportStage, sample: RolloutSample, settings: ReportSettings) -> str:
    sampled_count = sample.sampled_count
    corruption_note = (
        f" Damaged lines that were skipped: {stage.rollouts.corrupt_count:,}." if stage.rollouts.corrupt_count else ""
    )
    if sampled_count == sample.total_count:
        return (f"all {sampled_count:,} rollouts are here." if sampled_count else "no rollouts yet.") + corruption_note
    parts = [
        f"{sampled_count:,} of {sample.total_count:,} rollouts are here, in whole groups; "
        f"{sample.total_count - sampled_count:,} are left out."
    ]
    filters = settings.model_dump(mode="json", include={"steps", "outcome", "stop_reason", "text"}, exclude_none=True)
    if filters:
        flags = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in filters.items())
        parts.append(f"Passing {flags}: {sample.matching_count:,}.")
    if stage.kind == "rl" and sampled_count:
        steps = list(dict.fromkeys(rows[0]["step"] for rows in sample.groups))
        step_text = ", ".join(map(str, steps)) if len(steps) <= 12 else f"{len(steps):,} of {stage.last_step:,}"
        parts.append(f"Steps: {step_text}.")
        if settings.pick != "spread":
            parts.append(f"These groups hold the {settings.pick} rewards.")
    return " ".join(parts) + corruption_note


def _iter_partial_results(sample: RolloutSample) -> Iterator[tuple[str, ...]]:
    """Yield table rows for an unfinished evaluation, which has no summary yet."""
    for (tasks, model, budget), grades in sample.grade_counts.items():
        if graded_count := sum(grades[grade] for grade in Grade if grade is not Grade.UNGRADED):
            interval = "{:.1%} to {:.1%}".format(*compute_wilson_interval(grades[Grade.CORRECT], graded_count))
            yield (
                model,
                Path(tasks).name,
                str(budget),
                f"{graded_count:,}",
                f"{grades[Grade.CORRECT] / graded_count:.1%}",
                interval,
            )
