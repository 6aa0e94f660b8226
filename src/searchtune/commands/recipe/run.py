"""The `run` command: executes the stages of a recipe in order."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from searchtune.commands import evaluate, training_stage
from searchtune.commands.launch import distributed_command
from searchtune.commands.recipe.parsing import STAGE_TABLES, read_recipe
from searchtune.commands.recipe.plan import RecipePlan
from searchtune.commands.recipe.stages import StageRunner
from searchtune.report.page import write_report
from searchtune.settings.recipe import Recipe
from searchtune.types import Row
from searchtune.utils.files import PathLike
from searchtune.utils.run_directory import has_results, open_run_directory


@distributed_command
def run(recipe: PathLike, out: PathLike, overrides: Mapping[str, Any] | None = None) -> Row:
    """Run a recipe file, and return the evaluation summary. `overrides` has dotted keys, such as `rl.steps`."""
    return run_recipe(read_recipe(recipe, overrides), Path(out))


def run_recipe(
    recipe: Recipe,
    output_directory: Path,
    stage_context: Callable[[str], AbstractContextManager[object]] = nullcontext,
) -> Row:
    """Each stage runs inside `stage_context(stage)`."""
    mutable_keys = _get_mutable_keys(output_directory)
    with open_run_directory(
        output_directory, {"stage": "run"} | recipe.dump_all(), mutable_keys, recipe.dump_explicit()
    ):
        plan = RecipePlan(recipe, output_directory)
        runner = StageRunner(plan)
        if not any(has_results(output_directory / stage) for stage in plan.training_stages):
            plan.run_preflight_checks()  # otherwise a late stage could be rejected after hours of training
        for stage in plan.stages:
            with stage_context(stage):
                runner.run_stage(stage)
        write_report(output_directory)
    return runner.eval_summary


def _get_mutable_keys(output_directory: Path) -> set[str]:
    """Return the settings that may change when the run in `output_directory` resumes."""
    keys = {f"{stage}.{key}" for stage in STAGE_TABLES for key in training_stage.MUTABLE_CONFIG_KEYS}
    keys |= {f"eval.{key}" for key in evaluate.MUTABLE_EVAL_SETTINGS}
    keys |= {"runtime", "grading", "agent.call_seconds", "data"}
    keys.add("search")  # each stage verifies that its backend is unchanged
    keys |= {stage for stage in ("preference", "rl", "eval") if not has_results(output_directory / stage)}
    if has_results(output_directory / "rl"):
        keys -= {"sft.steps", "preference.steps"}  # more steps would change the models that RL started from
    else:
        keys |= {"rubrics", "stages"}
    return keys
