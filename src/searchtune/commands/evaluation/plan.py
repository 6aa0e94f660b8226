"""Resolves an evaluation's models, task sets, suites and thresholds, and validates them before any episode runs."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from searchtune.commands.loaders.agent import AgentLoader
from searchtune.commands.loaders.grading import build_grading_pipeline
from searchtune.commands.loaders.preference import PreferenceModelLoader
from searchtune.commands.loaders.result_format import load_result_format
from searchtune.commands.loaders.tasks import read_task_sets
from searchtune.evals.thresholds import Threshold
from searchtune.models.client import Services, match_endpoint_model
from searchtune.models.client.endpoint import DEFAULT_ENDPOINT
from searchtune.rewards.graders.exact_match import Grader
from searchtune.search.base import Search
from searchtune.settings.agent import AgentSettings
from searchtune.settings.inference import EvalSettings
from searchtune.settings.runtime import RuntimeSettings
from searchtune.settings.services import EndpointSettings, ServiceSettings
from searchtune.utils.errors import InputError
from searchtune.utils.files import PathLike
from searchtune.utils.logging import logger
from searchtune.utils.plugins import check_installed

RAG_BUDGET = 1


@dataclass(frozen=True)
class EvalModel:
    """A model with the agent settings that it runs under. A model and its RAG baseline share one `loader`."""

    name: str
    source: str
    loader: AgentLoader
    agent: AgentSettings
    rag_of: str | None = None
    """The name of the model for which `rag_baseline` added this one."""

    def build_rag_baseline(self) -> "EvalModel":
        agent = self.agent.model_copy(update={"search_first": True, "budget": RAG_BUDGET})
        return replace(self, name=f"{self.name} (RAG)", agent=agent, rag_of=self.name)


class EvalPlan:
    """Construction loads no model and writes no file."""

    def __init__(
        self,
        models: Mapping[str, PathLike],
        task_sources: list[str],
        search: Search,
        output_directory: Path,
        grader: Grader | None,
        settings: EvalSettings,
    ) -> None:
        self.search = search
        self.output_directory = output_directory
        self.settings = settings
        self.thresholds = [Threshold.parse(rule) for rule in settings.require]
        if settings.baseline not in (None, "", *models):
            raise InputError(f"`baseline` must be one of the models: {', '.join(models)}")
        self.grading = build_grading_pipeline(
            settings.grading, output_directory, training=False, runtime=settings.runtime, grader=grader
        )
        self.suites = self._resolve_suites()
        task_sets = read_task_sets(task_sources, settings.limit, settings.by)
        for task_set in task_sets:
            self.grading.check_tasks(task_set.tasks, task_set.name)

        self._service_settings = _apply_default_concurrency(settings)
        self.result_format = load_result_format(output_directory)
        self.models = self._resolve_models(models)
        """The user's models by name, without the RAG baselines that `rag_baseline` adds."""
        self.rag_baselines = self._build_rag_baselines()
        """By the name of the model that each is added for."""
        self.model_order = self._order_models()
        self.baseline = settings.baseline or self.model_order[0]
        self.candidate = self.model_order[-1]
        """The model that thresholds apply to."""

        # Any model's training questions are excluded for all models, so that all are scored on the same tasks.
        trained_keys = set() if settings.keep_trained else self._load_trained_keys()
        self.task_sets = [task_set.exclude_trained(trained_keys) for task_set in task_sets]
        self.preference = (
            PreferenceModelLoader(settings.preference_model, settings.runtime) if settings.preference_model else None
        )
        for threshold in self.thresholds:
            self._validate_threshold(threshold)

    def get_budgets(self, model: EvalModel) -> list[int]:
        is_trained_control = self.rag_baselines and model.agent.search_first and not self.settings.budgets
        if model.rag_of or is_trained_control:
            return [RAG_BUDGET]
        return list(dict.fromkeys(self.settings.budgets or [model.agent.budget]))

    def get_main_budget(self, model: EvalModel) -> int:
        default_budget = self.models[self.candidate].agent.budget
        budgets = self.get_budgets(model)
        return default_budget if default_budget in budgets else max(budgets)

    def get_runtime(self, model: EvalModel) -> RuntimeSettings:
        """Cap concurrency at the endpoint's limit; otherwise waiting for a connection would count as latency."""
        runtime = self.settings.runtime
        remote = match_endpoint_model(model.source)
        if not remote:
            return runtime
        concurrency = min(runtime.get_concurrency(), self._service_settings.endpoints[remote[1]].concurrency)
        return runtime.model_copy(update={"concurrency": concurrency})

    def list_rag_baselines(self, model_name: str) -> list[str]:
        """Return the name of the model's own RAG baseline and, for the candidate, of every model that runs as RAG."""
        names = [self.rag_baselines[model_name].name] if model_name in self.rag_baselines else []
        if model_name == self.candidate and not self.models[model_name].agent.search_first:
            names += [name for name, model in self.models.items() if model.agent.search_first]
        return names

    def _resolve_suites(self) -> set[str]:
        settings = self.settings
        suites = set[str](settings.suites)
        missing_settings = {}
        if not self.grading.judge:
            missing_settings["safety"] = "`grading.judge`"
            if not settings.preference_model:
                missing_settings["side_by_side"] = "`preference_model` or `grading.judge`"
        for suite, requirement in missing_settings.items():
            if suite in suites:
                raise InputError(f"the suite `{suite}` needs {requirement}")
            if "all" in suites:
                logger.info(f"The suite `{suite}` is skipped, because it needs {requirement}")
        if "all" in suites:
            suites = {"side_by_side", "abstention", "language", "tool_calls", "safety"} - set(missing_settings)
        if "language" in suites:
            check_installed("lingua", "language")
        if settings.preference_model:
            suites.add("side_by_side")
        return suites

    def _resolve_models(self, sources: Mapping[str, PathLike]) -> dict[str, EvalModel]:
        settings = self.settings
        services = Services(self._service_settings, self.output_directory, settings.runtime)
        # With one ledger, the models and the judge wait for each other's spending reservations.
        services.ledger = self.grading.ledger or services.ledger
        models = {}
        for name, source in sources.items():
            loader = AgentLoader(source, settings.agent, settings.runtime, services, [self.result_format])
            models[name] = EvalModel(name, str(source), loader, loader.settings)
        return models

    def _build_rag_baselines(self) -> dict[str, EvalModel]:
        if not self.settings.rag_baseline:
            return {}
        baselines = {
            name: model.build_rag_baseline() for name, model in self.models.items() if not model.agent.search_first
        }
        if not baselines:
            raise InputError("`rag_baseline` needs a model that calls tools, but all have `agent.search_first` set")
        for baseline in baselines.values():
            if baseline.name in self.models:
                raise InputError(f"`rag_baseline` adds a model named {baseline.name!r}, so rename yours")
        return baselines

    def _order_models(self) -> list[str]:
        """Thresholds apply to the last model, so a baseline that was listed last moves before it."""
        names = list(self.models)
        if self.rag_baselines or any(threshold.reference == "rag" for threshold in self.thresholds):
            agent_names = [name for name in names if not self.models[name].agent.search_first]
            names.sort(key=lambda name: name in agent_names[-1:])
        if names[-1] == self.settings.baseline:
            names.insert(0, names.pop())
        return names

    def _load_trained_keys(self) -> set[str]:
        directories = filter(None, (model.loader.model_directory for model in self.models.values()))
        return {key for directory in directories for key in directory.load_trained_questions()}

    def _validate_threshold(self, threshold: Threshold) -> None:
        if threshold.budget not in (None, *self.get_budgets(self.models[self.candidate])):
            raise InputError(f"`require`: {threshold.rule!r} names a budget that is not in `budgets`")
        if threshold.reference == "change" and len(self.models) < 2:
            hint = "; to compare with the RAG baseline, write `.rag` for `.change`" if self.rag_baselines else ""
            raise InputError(f"`require`: {threshold.rule!r} needs a second model, as the baseline{hint}")
        if threshold.reference == "rag" and not self.list_rag_baselines(self.candidate):
            raise InputError(
                f"`require`: {threshold.rule!r} needs a RAG baseline for {self.candidate}; set `rag_baseline`"
            )


def _apply_default_concurrency(settings: EvalSettings) -> ServiceSettings:
    """Use `runtime.concurrency` for every endpoint that sets no `concurrency`."""
    endpoints = {DEFAULT_ENDPOINT: EndpointSettings()} | settings.grading.endpoints
    defaults = {"concurrency": settings.runtime.get_concurrency()}
    endpoints = {
        name: EndpointSettings.parse(defaults | endpoint.dump_explicit()) for name, endpoint in endpoints.items()
    }
    return settings.grading.model_copy(update={"endpoints": endpoints})
