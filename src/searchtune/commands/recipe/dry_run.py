"""`run --dry-run`: validates a recipe and estimates its cost and memory, without loading weights or writing output."""

from collections.abc import Callable, Mapping
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from searchtune.commands.index import measure_passages, retrieve
from searchtune.commands.launch import check_runtime_support
from searchtune.commands.loaders.preference import PreferenceModelLoader
from searchtune.commands.loaders.search import open_search
from searchtune.commands.recipe.estimate import estimate_usage
from searchtune.commands.recipe.parsing import read_recipe
from searchtune.commands.recipe.plan import RecipePlan
from searchtune.models.client import match_endpoint_model
from searchtune.models.directory import ModelDirectory
from searchtune.rewards.preference import is_http_url
from searchtune.settings.backend import BackendSettings
from searchtune.types import Row
from searchtune.utils.errors import InputError, RunError, ServiceError
from searchtune.utils.files import PathLike

if TYPE_CHECKING:
    from searchtune.training.memory_estimate import MemoryRequirement

type _RequirementsByStage = dict[str, list[MemoryRequirement]]


def dry_run(recipe: PathLike, overrides: Mapping[str, Any] | None = None, ranks: int = 1) -> Row:
    """Validate a recipe, its files and its endpoints.

    Returns the estimated `usage` of each stage and service, the resolved `settings`, the number of `rows` per file,
    the `memory` of each training stage for a world size of `ranks`, the external `recipients` of the user's text, and
    the `problems` that the endpoint and GPU memory checks reported.
    """
    plan = RecipePlan(read_recipe(recipe, overrides), Path())
    passage_paths = plan.recipe.data.passages
    passage_count, passage_tokens = measure_passages(passage_paths, plan.recipe.index)
    memory = _estimate_memory(plan, ranks)
    problems = _run_checks(plan, memory, ranks)
    return {
        "usage": estimate_usage(plan, passage_tokens or None),
        "settings": _dump_settings(plan),
        "rows": plan.row_counts | ({"passages": passage_count} if passage_paths else {}),
        "memory": {stage: [asdict(item) for item in requirements] for stage, requirements in memory.items()},
        "recipients": plan.list_recipients(),
        "problems": problems,
    }


def _estimate_memory(plan: RecipePlan, process_count: int) -> _RequirementsByStage:
    from searchtune.training.memory_estimate import estimate_memory

    auxiliary_models = _find_auxiliary_models(plan)
    return {
        stage: estimate_memory(model_directory, settings, process_count, auxiliary_models if stage == "rl" else {})
        for stage, (model_directory, settings) in plan.training_stages.items()
    }


def _find_auxiliary_models(plan: RecipePlan) -> dict[str, ModelDirectory]:
    """Return the preference model and the judge, by role, if RL loads them in the training process."""
    names = {
        "preference model": plan.preference_base_model if plan.recipe.has_pairs else plan.rl.preference_model,
        "judge": plan.rl.grading.judge,
    }
    return {
        role: ModelDirectory.find(name, with_weights=False, allow_preference=True)
        for role, name in names.items()
        if name and not (is_http_url(name) or match_endpoint_model(name))
    }


def _run_checks(plan: RecipePlan, memory: _RequirementsByStage, process_count: int) -> list[str]:
    """Return error messages instead of raising, so that the estimate is available before the servers are up."""
    from searchtune.training.memory_estimate import check_gpu_memory

    checks: list[Callable[[], object]] = [
        partial(check_runtime_support, *stage, check_memory=False) for stage in plan.training_stages.values()
    ]
    checks += [
        partial(check_gpu_memory, memory[stage], settings.runtime, process_count, stage)
        for stage, (_, settings) in plan.training_stages.items()
    ]
    clients_by_address = {client.address: client for _, client in plan.remote_clients}
    checks += [client.check_connection for client in clients_by_address.values()]
    if search := plan.search_settings or plan.recipe.data.search:
        checks.append(partial(_check_search, search))
    if plan.rl.preference_model:
        checks.append(partial(PreferenceModelLoader, plan.rl.preference_model, plan.rl.runtime))
    messages = []
    for check in checks:
        try:
            check()
        except (InputError, RunError, ServiceError) as error:
            messages.append(str(error))
    return list(dict.fromkeys(messages))


def _check_search(search: str | BackendSettings) -> None:
    """Send one query that bypasses the cache, because a cached response would hide an invalid API key."""
    if isinstance(search, BackendSettings):
        search = search.model_copy(update={"attempts": 1, "cache_days": 0})
    backend = open_search(search)
    if isinstance(search, str) or not search.offline:
        retrieve("test", backend, results=1)


def _dump_settings(plan: RecipePlan) -> Row:
    """Return the resolved settings as the tables of a valid recipe."""
    recipe = plan.recipe
    tables: Row = {
        "model": recipe.model,
        "stages": recipe.stages,
        "data": recipe.data.dump_all(),
        "agent": plan.agent.dump_all(),
    }
    if recipe.world:
        tables |= {"seed": recipe.seed, "world": recipe.world.dump_all()}
    if "index" in plan.stages:
        tables["index"] = recipe.index.dump_all()
    if recipe.search:
        tables["search"] = recipe.search.dump_all()
    if "synth" in plan.stages:
        tables["seed"] = recipe.seed
        tables |= {name: getattr(recipe, name).dump_all() for name in ("runtime", "grading", "synth")}
    for stage in plan.stages:
        if stage in ("world", "index", "synth"):
            continue
        values = getattr(plan, stage).dump_all()
        if stage == "preference":
            values["model"] = plan.preference_base_model
        else:
            del values["agent"]
        if "grading" in values and not (getattr(recipe, stage).grading.ledger or recipe.grading.ledger):
            del values["grading"]["ledger"]
        tables[stage] = values
    return tables
