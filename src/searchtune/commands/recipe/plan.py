"""Resolves a recipe into stages and settings, and validates its inputs so that errors surface before training."""

from collections.abc import Callable
from pathlib import Path

from searchtune.commands.launch import check_runtime_support
from searchtune.commands.loaders.grading import build_grading_pipeline, check_gold_answer_lengths
from searchtune.commands.loaders.search import resolve_search_settings
from searchtune.commands.loaders.tasks import read_task_sets
from searchtune.commands.recipe.world import GeneratedCorpus
from searchtune.data.conversations import read_conversations
from searchtune.data.decontamination import find_overlapping_rows
from searchtune.data.pairs import read_pairs
from searchtune.data.rubrics.constraints import read_constraints
from searchtune.data.tasks import read_prompts, read_tasks
from searchtune.evals.thresholds import Threshold
from searchtune.models.client import Client, Services, match_endpoint_model
from searchtune.models.directory import ModelDirectory
from searchtune.rewards.preference import is_http_url
from searchtune.rewards.reward_functions import RewardPipeline
from searchtune.search.base import Search
from searchtune.settings.agent import AgentCommandSettings, AgentSettings
from searchtune.settings.demos import DemoSettings
from searchtune.settings.grading import GradingSettings
from searchtune.settings.inference import EvalSettings
from searchtune.settings.preference import PreferenceSettings
from searchtune.settings.recipe import Recipe
from searchtune.settings.rubrics import RubricSettings
from searchtune.settings.training import RlSettings, SftSettings, TrainSettings
from searchtune.types import Row
from searchtune.utils.errors import InputError
from searchtune.utils.logging import logger
from searchtune.utils.plugins import load_plugin


class RecipePlan:
    """Construction writes no files, sends no requests, and downloads no weights except those of a local judge."""

    def __init__(self, recipe: Recipe, output_directory: Path) -> None:
        self.recipe = recipe
        self.output_directory = output_directory
        self._saved_agent = AgentSettings()
        if not match_endpoint_model(recipe.model):
            self._saved_agent = ModelDirectory.find(recipe.model, with_weights=False).load_agent_settings()
        self.agent = recipe.agent.apply_defaults(self._saved_agent)
        self.grading = GradingSettings.parse(self._add_default_ledger(recipe.grading.dump_explicit()))

        # These attributes are looked up by stage name.
        self.demos = self._resolve_settings(DemoSettings, "demos")
        self.rubrics = self._resolve_settings(RubricSettings, "rubrics")
        self.sft = self._resolve_settings(SftSettings, "sft")
        self.preference = self._resolve_settings(PreferenceSettings, "preference")
        self.rl = self._resolve_settings(RlSettings, "rl")
        self.eval = self._resolve_settings(EvalSettings, "eval")

        search = recipe.search or recipe.data.search
        self.search_settings = resolve_search_settings(search) if search else None
        """None for a local index."""
        self.preference_base_model = recipe.preference.model or recipe.model
        self.world = GeneratedCorpus(recipe.seed, recipe.world) if recipe.world else None
        self.rl_search_wrapper = _load_search_wrapper(recipe.data.rl_search) if recipe.data.rl_search else None

        self.stages = self._select_stages()
        self.training_stages: dict[str, tuple[ModelDirectory, TrainSettings]] = {
            stage: (self._find_initial_model(stage), getattr(self, stage))
            for stage in self.stages
            if stage in ("sft", "preference", "rl")
        }
        """The initial model and the settings of each stage that trains."""

        self._load_tasks()
        self._validate_grading()
        self.row_counts = self._count_rows()
        self.remote_clients = self._create_remote_clients()

    def run_preflight_checks(self) -> None:
        """Run the slower checks, which are only needed before training starts."""
        if train_file := self.recipe.data.train:
            for test_set in self.test_sets:
                if leaked_tasks := find_overlapping_rows(test_set.tasks, self._tasks_by_split["train"]):
                    logger.warning(
                        f"{len(leaked_tasks):,} questions of {test_set.name} are also in {train_file}, such as "
                        f"{leaked_tasks[0].question[:80]!r}; `data mix --exclude` removes them"
                    )
        for model_directory, settings in self.training_stages.values():
            check_runtime_support(model_directory, settings)

    def get_grading_settings(self, stage: str) -> GradingSettings:
        """Return the endpoints and prices of `stage`."""
        settings: GradingSettings = self.grading if stage in ("synth", "sft") else getattr(self, stage).grading
        return settings

    def list_recipients(self) -> dict[str, list[str]]:
        """Map each external service that receives the user's text to its roles in the recipe."""
        uses = [(client.address, role) for role, client in self.remote_clients]
        search = self.search_settings
        if search and not search.offline:
            uses.append((search.url or f"any service that {search.provider} calls", "search"))
        for stage in ("sft", "rl", "eval"):
            if stage not in self.stages:
                continue
            settings = getattr(self, stage)
            runtime = settings.runtime
            if stage != "sft":
                uses += [(address, f"the sampler in {stage}") for address in runtime.vllm]
            if runtime.learner == "tinker":
                uses.append(("Tinker", f"the model in {stage}"))
            if "wandb" in runtime.trackers:
                uses.append(("Weights & Biases", "a tracker of settings and metrics"))
            preference_model = getattr(settings, "preference_model", None)
            if preference_model and is_http_url(preference_model):
                uses.append((preference_model, f"the preference model in {stage}"))
            if stage == "rl":
                uses += [
                    (teacher, "a teacher in rl") for teacher in self.rl.distill.teacher_names if is_http_url(teacher)
                ]
        roles_by_address: dict[str, list[str]] = {}
        for address, role in dict.fromkeys(uses):
            roles_by_address.setdefault(address, []).append(role)
        return roles_by_address

    def _find_initial_model(self, stage: str) -> ModelDirectory:
        name = self.preference_base_model if stage == "preference" else self.recipe.model
        if match_endpoint_model(name):
            raise InputError(f'{name}: the {stage} stage cannot train a hosted model; set `stages = ["eval"]`')
        return ModelDirectory.find(name, with_weights=False, allow_preference=stage == "preference")

    def _resolve_settings[S: AgentCommandSettings](self, settings_class: type[S], stage: str) -> S:
        values = self.recipe.merge_stage_settings(getattr(self.recipe, stage), self._saved_agent)
        if stage == "preference":
            values.pop("model", None)
        if "grading" in settings_class.model_fields:
            grading = values["grading"] = self._add_default_ledger(values.get("grading", {}))
            if stage == "rl" and self.recipe.demos.style == "prose" and not grading.get("judge"):
                grading.setdefault("grader", "prose")  # `exact`, RL's default, needs an "Answer:" line
        return settings_class.parse(values, stage)

    def _add_default_ledger(self, grading: Row) -> Row:
        """All stages share one ledger by default, so that the spending cap applies to the entire run."""
        return {"ledger": str(self.output_directory.resolve())} | grading

    def _select_stages(self) -> list[str]:
        """Return the requested stages and those that produce their inputs, in execution order."""
        requested, data = self.recipe.stages, self.recipe.data
        conditions = {
            "world": self.world,
            "index": data.passages or self.world,
            "synth": not (data.train or self.world),
            "demos": "sft" in requested and not data.conversations,
            "sft": "sft" in requested,
            "rubrics": "rl" in requested and data.prompts,
            "preference": self.recipe.has_pairs,
            "rl": "rl" in requested,
            "eval": "eval" in requested,
        }
        return [stage for stage, condition in conditions.items() if condition]

    def _load_tasks(self) -> None:
        """A split in `[data]` replaces the generated split of the same name."""
        data = self.recipe.data
        tasks = {split: read_tasks(Path(path)) for split in ("train", "validation") if (path := getattr(data, split))}
        self.test_sets = read_task_sets(data.test)
        if self.test_sets:
            tasks["test"] = [task for test_set in self.test_sets for task in test_set.tasks]
        self._tasks_by_split = self.world.build_tasks() | tasks if self.world else tasks
        self.test_sizes = [len(test_set.tasks) for test_set in self.test_sets]
        if self.world and not self.test_sets:
            self.test_sizes = [len(self._tasks_by_split["test"])]

    def _validate_grading(self) -> None:
        for split, tasks in self._tasks_by_split.items():
            is_training = split != "test"
            settings = self.rl if is_training else self.eval
            grading = build_grading_pipeline(settings.grading, self.output_directory, is_training, settings.runtime)
            grading.check_tasks(tasks, f"data.{split}")
            if split == "train" and "rl" in self.stages:
                check_gold_answer_lengths(tasks, grading, self.rl, "data.train")
        RewardPipeline(self.rl.reward)  # imports the reward functions
        for rule in self.eval.require:
            Threshold.parse(rule)
        if "rubrics" in self.stages:
            if not (self.rubrics.model and self.rl.grading.judge):
                raise InputError("`data.prompts` needs `rubrics.model` to write rubrics, and `grading.judge` for RL")
            if self.rubrics.constraints:
                read_constraints(Path(self.rubrics.constraints))

    def _count_rows(self) -> dict[str, int]:
        data = self.recipe.data
        row_counts = {split: len(tasks) for split, tasks in self._tasks_by_split.items()}
        if data.conversations:
            row_counts["conversations"] = len(read_conversations(Path(data.conversations)))
        if data.prompts:
            row_counts["prompts"] = len(read_prompts(data.prompts))
        if data.pairs:
            row_counts["pairs"] = len(read_pairs(Path(data.pairs), require_labels=True))
        return row_counts

    def _create_remote_clients(self) -> list[tuple[str, Client]]:
        """Return a role description and a client for each use of a remote model."""
        synth = self.recipe.synth
        roles_by_stage = {
            "synth": [("writer", synth.writer), *(("solver", name) for name in synth.solvers)],
            "demos": [("teacher", self.demos.model), ("judge", self.demos.model and self.demos.grading.judge)],
            "rubrics": [
                ("writer", self.rubrics.model),
                ("policy", self.rubrics.policy),
                ("judge", self.rubrics.grading.judge),
            ],
            "rl": [("judge", self.rl.grading.judge)],
            "eval": [("model", self.recipe.model), ("judge", self.eval.grading.judge)],
        }
        clients = []
        for stage in self.stages:
            for role, model in roles_by_stage.get(stage, []):
                if model and match_endpoint_model(model):
                    services = Services(self.get_grading_settings(stage), self.output_directory)
                    clients.append((f"the {role} in {stage}", services.client(model)))
        return clients


def _load_search_wrapper(path: str) -> Callable[[Search], Search]:
    wrapper: Callable[[Search], Search] = load_plugin(path).value
    if not callable(wrapper):
        raise InputError(f"`data.rl_search`: {path} must be a function that takes a search backend and returns one")
    return wrapper
