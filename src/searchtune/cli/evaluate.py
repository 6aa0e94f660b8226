"""The `eval`, `grade`, `rescore` and `report` commands."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

import searchtune
from searchtune.cli.app import FLATTEN, OutputDirectoryOption, OutputFileOption, SearchOption, TasksOption, app
from searchtune.cli.output import print_counts, report_results, sanitize_text
from searchtune.settings.grading import GradeSettings, RescoreSettings
from searchtune.settings.inference import EvalSettings
from searchtune.settings.report import ReportSettings


@app.command(name="eval", sort_key=6)
def evaluate_models(
    *,
    model: Annotated[list[str], Parameter(help="A hub id, a directory or openai:NAME. Repeat it to compare models.")],
    tasks: Annotated[
        list[str],
        Parameter(
            help="A file of tasks or unlabelled questions, hf:ORG/NAME, or a benchmark such as simpleqa, frames or "
            "search-r1. May be repeated."
        ),
    ],
    search: SearchOption,
    out: OutputDirectoryOption,
    settings: Annotated[EvalSettings, FLATTEN] = EvalSettings(),
) -> None:
    """Measure accuracy, support, behavior and cost, and compare models with each other or with RAG."""
    report_results(searchtune.evaluate(model, tasks, search, out, **settings.dump_explicit()), out)


@app.command(name="grade", sort_key=6.5)
def grade_responses(
    file: Path, /, *, out: OutputFileOption, settings: Annotated[GradeSettings, FLATTEN] = GradeSettings()
) -> None:
    """Grade rows of {question, answers or rubrics, response}, adding `grade` and `reason`."""
    print_counts(searchtune.grade(file, out, **settings.dump_explicit()))


@app.command(name="rescore", sort_key=6.6)
def rescore_rollouts(
    rollouts: Path,
    /,
    *,
    tasks: TasksOption,
    out: Annotated[Path | None, Parameter(help="Also write the rescored rollouts to this file.")] = None,
    settings: Annotated[RescoreSettings, FLATTEN] = RescoreSettings(),
) -> None:
    """Apply a reward function, or other reward settings, to the rollouts that `rl` saved."""
    summary = searchtune.rescore(rollouts, tasks, out, **settings.dump_explicit())
    print(f"{summary['rollouts']:,} rollouts, {summary['failed']:,} unscored because a reward function failed")
    means = {"reward before": summary["reward_before"], "reward now": summary["reward"]}
    means |= {f"term `{name}`": value for name, value in summary["terms"].items()}
    for name, value in means.items():
        formatted = "-" if value is None else f"{value:.4f}"
        print(sanitize_text(f"Mean {name}: {formatted}"))
    print(f"Advantages that changed sign: {summary['reversed']:,}")
    print(f"Groups in which a wrong rollout outranks a right one: {summary['wrong_above_right']:,}")


@app.command(name="report", sort_key=9)
def write_report(
    folders: Annotated[
        list[Path], Parameter(help="The --out directories of runs or stages. The first is the baseline.")
    ],
    /,
    *,
    out: Annotated[
        Path | None, Parameter(help="Unset: report.html in the directory, or comparison.html for several.")
    ] = None,
    settings: Annotated[ReportSettings, FLATTEN] = ReportSettings(),
) -> None:
    """Write one HTML page for a run or a stage, finished or not, or for several side by side."""
    print(searchtune.write_report(*folders, out=out, **settings.dump_explicit()))
