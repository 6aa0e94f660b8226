"""The `eval` command: runs every model on every task set and budget, then writes `summary.json` and the report."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from searchtune.commands.evaluation.episodes import EvalCell, GridRunner
from searchtune.commands.evaluation.plan import EvalPlan
from searchtune.commands.evaluation.summary import build_summary
from searchtune.commands.launch import distributed_command
from searchtune.commands.loaders.search import open_search
from searchtune.evals.metrics import is_ungraded
from searchtune.report.page import write_report
from searchtune.rewards.graders.exact_match import Grader
from searchtune.rewards.graders.grading import check_judge_responded
from searchtune.search.base import Search
from searchtune.settings.inference import EvalSettings
from searchtune.types import Row
from searchtune.utils.errors import InputError, RunError
from searchtune.utils.files import PathLike, Paths, to_path_sequence, write_json
from searchtune.utils.run_directory import open_run_directory

MUTABLE_EVAL_SETTINGS = (
    "limit",
    "budgets",
    "suites",
    "by",
    "require",
    "baseline",
    "rag_baseline",
    "search_price",
    "keep_trained",
)
"""The evaluation settings that invalidate no finished episode, and so may change on resume."""
_OTHER_MUTABLE_KEYS = ("models", "inputs", "runtime", "agent.call_seconds", "grading", "preference_model")


@distributed_command
def evaluate(
    model: Paths | Mapping[str, PathLike],
    tasks: Paths,
    search: PathLike | Search,
    out: PathLike,
    grader: Grader | None = None,
    **settings: Any,
) -> Row:
    """Evaluate one or more models, and return the content of `summary.json`. `settings` are those of `EvalSettings`.

    `tasks` are files, with or without labels, or benchmark names.
    A failed threshold does not raise; check the summary's `passed`.
    """
    models = model if isinstance(model, Mapping) else {str(path): path for path in to_path_sequence(model)}
    task_sources = [str(source) for source in to_path_sequence(tasks)]
    if not models or not task_sources:
        raise InputError("an evaluation needs at least one model and one set of tasks")
    plan = EvalPlan(models, task_sources, open_search(search), Path(out), grader, EvalSettings.parse(settings))
    summary, _ = run_evaluation(plan)
    return summary


def run_evaluation(plan: EvalPlan) -> tuple[Row, list[EvalCell]]:
    """Run or resume `plan`. Return its summary, and the cells with the per-episode rows that it aggregates."""
    settings = plan.settings
    config: Row = {
        "stage": "eval",
        "models": list(plan.models),
        "inputs": {"tasks": [task_set.name for task_set in plan.task_sets]},
        "fingerprints": {
            "tasks": " ".join(sorted(task_set.key for task_set in plan.task_sets)),
            "search": plan.search.name,
            "grader": plan.grading.name,
        },
    }
    config |= settings.dump_all() | {"agent": settings.agent.dump_explicit()}
    if call_tokens := settings.agent.apply_defaults(plan.result_format).call_tokens:
        config["agent"]["call_tokens"] = call_tokens
    mutable_keys = MUTABLE_EVAL_SETTINGS + _OTHER_MUTABLE_KEYS
    with open_run_directory(plan.output_directory, config, mutable_keys, settings.dump_explicit()):
        cells = GridRunner(plan).run_cells()
        summary = build_summary(plan, cells)
        write_json(plan.output_directory / "summary.json", summary)
        write_report(plan.output_directory)
    _check_graded(cells, plan.output_directory)
    return summary, cells


def _check_graded(cells: Sequence[EvalCell], output_directory: Path) -> None:
    """Raise `RunError` if too few episodes were graded for the summary to be meaningful."""
    check_judge_responded(row for cell in cells for row in cell.rows)
    main_rows = [row for cell in cells for row in cell.main_rows]
    for name in dict.fromkeys(cell.model.name for cell in cells):
        if all(is_ungraded(row) for row in main_rows if row["model"] == name):
            raise RunError(
                f"no episode could be graded for {name}; check that the model and the search backend are "
                f"reachable, and see {output_directory / 'rollouts.jsonl'}"
            )
    wins = [row["win"] for row in main_rows if "win" in row]
    if wins.count(None) > len(wins) / 2:
        raise RunError("the judge failed on most pairs of replies; run the same command to resume")
