"""Evaluates an arm's final model. Arms with the same evaluation settings share one store entry."""

from collections.abc import Sequence
from pathlib import Path

from searchtune.commands.compare.stage_keys import is_local_model
from searchtune.commands.compare.stage_store import StageStore
from searchtune.commands.evaluate import MUTABLE_EVAL_SETTINGS, run_evaluation
from searchtune.commands.evaluation.episodes import EvalCell
from searchtune.commands.evaluation.plan import EvalPlan
from searchtune.commands.loaders.tasks import read_task_sets
from searchtune.commands.recipe.stages import StageRunner
from searchtune.evals.comparison import ArmScores, MetricValues
from searchtune.evals.metrics import EVAL_METRICS
from searchtune.models.directory import ModelDirectory
from searchtune.settings.agent import AgentSettings
from searchtune.settings.inference import EvalSettings
from searchtune.training.checkpoints import METRICS_FILE
from searchtune.types import Row
from searchtune.utils.files import PathLike, read_log
from searchtune.utils.stats import compute_mean


def check_evaluation(runner: StageRunner, baseline_runner: StageRunner) -> None:
    """Validate the evaluation before training, using the initial model, and the test tasks if they already exist."""
    plan = runner.plan
    values = _get_eval_overrides(runner, baseline_runner)
    if values.pop("preference_model", None):
        values["suites"] = [suite for suite in plan.eval.suites if suite != "side_by_side"]
    test_sets = runner.paths.test_sets if plan.test_sizes else []
    if not test_sets:
        values["by"] = []
    settings = EvalSettings.parse(values)
    EvalPlan({"base": plan.recipe.model}, test_sets, runner.paths.get_search(), plan.output_directory, None, settings)


def score_arm(runner: StageRunner, baseline_runner: StageRunner, store: StageStore) -> ArmScores:
    """`baseline_runner` belongs to the first arm, at the same seed."""
    plan, paths = runner.plan, runner.paths
    needs_weights = plan.eval.runtime.needs_weights
    final_model = list(paths.policy_models.values())[-1]
    saved_agent = (
        ModelDirectory.find(final_model, needs_weights).load_agent_settings()
        if is_local_model(str(final_model))
        else AgentSettings()
    )
    agent_settings = plan.eval.agent.apply_defaults(saved_agent)
    settings = EvalSettings.parse(_get_eval_overrides(runner, baseline_runner) | {"agent": agent_settings.dump_all()})
    is_side_by_side = settings.preference_model or {"all", "side_by_side"} & set(settings.suites)
    model_paths: list[PathLike] = [final_model]
    if is_side_by_side:
        model_paths.insert(0, baseline_runner.paths.rl_initial_model)
    model_names = [f"model-{store.hasher.hash_model(path, needs_weights)}" for path in model_paths]

    mutable_keys = (*MUTABLE_EVAL_SETTINGS, "preference_model")
    fixed_values = {key: value for key, value in settings.dump_all().items() if key not in mutable_keys}
    search = paths.get_search()
    test_keys = [test_set.key for test_set in plan.test_sets or read_task_sets(paths.test_sets)]
    inputs = store.hasher.normalize_settings({"agent": fixed_values.pop("agent"), "eval": fixed_values})
    with store.open_entry("eval", inputs | {"tests": test_keys, "search": search.name}) as entry_directory:
        paths.stage_roots["eval"] = entry_directory
        models = dict(zip(model_names, model_paths, strict=True))
        eval_directory = paths.get_stage_directory("eval")
        _, cells = run_evaluation(EvalPlan(models, paths.test_sets, search, eval_directory, None, settings))

    metric_tables = _collect_metrics(cells, model_names[-1], show_budget=bool(settings.budgets))
    metadata = {
        "seed": plan.recipe.seed,
        "model": str(final_model),
        "evaluated_as": model_names[-1],
        "stages": {stage: str(paths.stage_roots[stage]) for stage in plan.stages},
    }
    training_metrics = _read_training_metrics(paths.get_stage_directory("rl")) if "rl" in plan.stages else {}
    return ArmScores(metadata, metric_tables, training_metrics)


def _collect_metrics(
    cells: Sequence[EvalCell], model_name: str, show_budget: bool
) -> dict[str, dict[str, MetricValues]]:
    """Return the per-episode values of `model_name`, by table title and metric name."""
    file_names = [Path(name).name for name in {cell.task_set.name for cell in cells}]
    tables: dict[str, dict[str, MetricValues]] = {}
    for cell in cells:
        if cell.model.name != model_name:
            continue
        path = Path(cell.task_set.name)
        title = path.name if file_names.count(path.name) == 1 else str(path)
        if show_budget:
            title += f" at budget {cell.budget}"
        tables[title] = {}
        for name, metric in EVAL_METRICS.items():
            episode_values, ungraded = metric.extract_values(cell.rows)
            if episode_values:
                tables[title][name] = MetricValues(
                    {(cell.task_set.key, *episode): value for episode, value in episode_values.items()}, ungraded
                )
    return tables


def _get_eval_overrides(runner: StageRunner, baseline_runner: StageRunner) -> Row:
    """All arms use the baseline arm's preference model, so that their scores are comparable."""
    default_model = baseline_runner.paths.preference_override.get("preference_model")
    preference_model = baseline_runner.plan.eval.preference_model or default_model
    ignored_values: Row = {"baseline": None, "rag_baseline": False, "require": []}  # arms are compared with each other
    return runner.plan.eval.dump_explicit() | {"preference_model": preference_model} | ignored_values


def _read_training_metrics(rl_directory: Path) -> dict[str, float]:
    steps = read_log(rl_directory / METRICS_FILE)
    total_seconds = sum(step["seconds"] for step in steps)
    metrics = {"steps_an_hour": 3600 * len(steps) / total_seconds, "rl_minutes": total_seconds / 60}
    sampler_kl = compute_mean(step.get("sampler_kl") for step in steps)
    if sampler_kl is not None:
        metrics["sampler_kl"] = sampler_kl
    return metrics
