"""The `compare` command: runs every arm at every seed, reusing the stages that arms have in common."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from searchtune.commands.compare.arms import ARM_REFERENCE_PREFIX, Arm, read_arms, resolve_arm_reference
from searchtune.commands.compare.scoring import check_evaluation, score_arm
from searchtune.commands.compare.stage_keys import is_local_model
from searchtune.commands.compare.stage_store import StageStore
from searchtune.commands.launch import distributed_command
from searchtune.commands.recipe.plan import RecipePlan
from searchtune.commands.recipe.stages import StageRunner
from searchtune.evals.comparison import ArmScores, compare_arms
from searchtune.models.directory import ModelDirectory
from searchtune.report.charts import render_comparison_svg
from searchtune.types import Row
from searchtune.utils.errors import InputError
from searchtune.utils.files import PathLike, write_json, write_text
from searchtune.utils.logging import logger
from searchtune.utils.run_directory import open_run_directory

FORMAT_VERSION = 1
_ModelsByArm = dict[str, dict[str, str]]
"""Arm name -> stage -> model."""


@distributed_command
def compare(
    recipe: PathLike,
    out: PathLike,
    vary: Mapping[str, Sequence[Any]] | None = None,
    seeds: int | None = None,
    overrides: Mapping[str, Any] | None = None,
    store: PathLike | None = None,
) -> Row:
    """Run the arms of the recipe's `[compare]` table and of `vary`, and return the contents of `summary.json`.

    `vary` and `overrides` have dotted keys. `store` is the stage cache directory, which comparisons may share.
    """
    output_directory = Path(out)
    arms, seed_count = read_arms(Path(recipe), vary or {}, seeds, overrides or {})
    stage_store = StageStore(Path(store or output_directory / "stages"))
    preflight_runners = [StageRunner(plan) for plan in plan_arms(arms, output_directory)]
    for runner in preflight_runners:
        runner.plan.run_preflight_checks()
    with open_run_directory(output_directory, {"stage": "compare"}):
        for runner in preflight_runners:
            for stage in ("world", "index"):
                if stage in runner.plan.stages:
                    stage_store.ensure_stage(stage, runner)
            check_evaluation(runner, preflight_runners[0])
        scores: dict[str, list[ArmScores]] = {arm.name: [] for arm in arms}
        for seed_offset in range(seed_count):
            for arm, arm_scores in zip(arms, _run_arms(arms, seed_offset, output_directory, stage_store), strict=True):
                scores[arm.name].append(arm_scores)
            summary = _build_summary(arms, scores)  # after every seed, so that partial results can be inspected
            write_json(output_directory / "summary.json", summary)
            write_text(output_directory / "plot.svg", render_comparison_svg(summary))
    return summary


def plan_arms(arms: Sequence[Arm], output_directory: Path) -> list[RecipePlan]:
    """Validate every arm without writing files. References to untrained models resolve to their initial models."""
    plans: list[RecipePlan] = []
    models: _ModelsByArm = {}
    for arm in arms:
        plan = _plan_arm(arm, 0, output_directory, models)
        plans.append(plan)
        if "eval" not in plan.stages:
            raise InputError(f"{arm.source}: `stages` needs eval, which produces the metrics to compare")
        if _get_test_identity(plan) != _get_test_identity(plans[0]):
            raise InputError(f"{arm.source}: has different test tasks from the first arm; set the same `data.test`")
        models[arm.name] = {
            stage: plan.preference_base_model if stage == "preference" else plan.recipe.model
            for stage in _list_model_stages(plan)
        }
    return plans


def _plan_arm(arm: Arm, seed_offset: int, output_directory: Path, earlier_models: _ModelsByArm) -> RecipePlan:
    resolved_models = []

    def resolve_model(model: str) -> str:
        if model.startswith(ARM_REFERENCE_PREFIX):
            model = resolve_arm_reference(model, earlier_models, arm.source)
        resolved_models.append(model)
        return model

    recipe = arm.build_recipe(seed_offset, resolve_model)
    try:
        for model in resolved_models:
            if model and is_local_model(model):
                ModelDirectory.find(model, with_weights=False, allow_preference=True)
        return RecipePlan(recipe, output_directory)
    except InputError as error:
        raise InputError(f"{arm.source}: {error}") from None


def _list_model_stages(plan: RecipePlan) -> list[str]:
    """Return the stages whose models a later arm may reference. The evaluated model is last."""
    return [stage for stage in ("preference", "base", "sft", "rl") if stage == "base" or stage in plan.stages]


def _get_test_identity(plan: RecipePlan) -> object:
    """Return a value that is equal for plans with the same test tasks."""
    if plan.test_sets:
        return [test_set.key for test_set in plan.test_sets]
    if plan.world:
        return plan.world.cache_key
    recipe = plan.recipe
    return [recipe.data.passages, recipe.data.search, recipe.search, recipe.index.dump_all(), recipe.synth.dump_all()]


def _run_arms(arms: Sequence[Arm], seed_offset: int, output_directory: Path, store: StageStore) -> list[ArmScores]:
    models: _ModelsByArm = {}
    scores = []
    baseline_runner = None
    for arm in arms:
        plan = _plan_arm(arm, seed_offset, output_directory, models)
        runner = StageRunner(plan)
        logger.info(f"Seed {plan.recipe.seed}, arm {arm.name}")
        for stage in plan.stages:
            if stage != "eval":
                store.ensure_stage(stage, runner)
        baseline_runner = baseline_runner or runner
        scores.append(score_arm(runner, baseline_runner, store))
        models[arm.name] = {
            stage: str(runner.paths.policy_models.get(stage, runner.paths.get_stage_directory(stage)))
            for stage in _list_model_stages(plan)
        }
    return scores


def _build_summary(arms: Sequence[Arm], scores: Mapping[str, Sequence[ArmScores]]) -> Row:
    runs_by_arm = {name: [run_scores.metadata for run_scores in arm_scores] for name, arm_scores in scores.items()}
    return {
        "format_version": FORMAT_VERSION,
        "baseline": arms[0].name,
        "seeds": [run["seed"] for run in runs_by_arm[arms[0].name]],
        "arms": [{"name": arm.name, "changes": arm.overrides, "runs": runs_by_arm[arm.name]} for arm in arms],
        "results": compare_arms(scores),
    }
