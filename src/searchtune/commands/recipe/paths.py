"""The input and output paths of a recipe's stages: user-provided files, or files that an earlier stage writes."""

from collections import defaultdict
from pathlib import Path

from searchtune.commands.loaders.search import open_search
from searchtune.commands.recipe.plan import RecipePlan
from searchtune.search.base import Search
from searchtune.types import Row
from searchtune.utils.files import PathLike


class RecipePaths:
    def __init__(self, plan: RecipePlan) -> None:
        self._plan = plan
        self._data = plan.recipe.data
        self.stage_roots = defaultdict[str, Path](lambda: plan.output_directory)
        """The directory under which each stage writes. `run` uses one for all stages, and `compare` one per stage."""
        # Opened eagerly, so that a missing API key fails before the first stage.
        search = plan.search_settings or self._data.search
        self._configured_search = open_search(search) if search else None

    def get_stage_directory(self, stage: str) -> Path:
        return self.stage_roots[stage] / stage

    def get_task_file(self, stage: str, name: str) -> Path:
        return self.stage_roots[stage] / "tasks" / f"{name}.jsonl"

    def get_search(self) -> Search:
        if self._configured_search is not None:
            return self._configured_search
        return open_search(self.get_stage_directory("index"))

    @property
    def passage_files(self) -> list[str]:
        return self._data.passages or [str(self._get_world_file("passages"))]

    @property
    def train_file(self) -> Path:
        default = self._get_world_file("train") if self._plan.world else self.get_task_file("synth", "questions")
        return Path(self._data.train or default)

    @property
    def validation_file(self) -> Path | None:
        """None if the validation tasks are held out from `train_file`."""
        if self._data.validation:
            return Path(self._data.validation)
        return self._get_world_file("validation") if self._plan.world and self._plan.rl.holdout else None

    @property
    def test_sets(self) -> list[str]:
        default = self._get_world_file("test") if self._plan.world else self.get_task_file("synth", "test")
        return self._data.test or [str(default)]

    @property
    def demos_file(self) -> Path:
        return self.stage_roots["demos"] / "demos.jsonl"

    @property
    def conversations_file(self) -> Path:
        if self._data.conversations:
            return Path(self._data.conversations)
        if self._plan.world and self._plan.world.rewrites_demos:
            return self.stage_roots["demos"] / "world" / "conversations.jsonl"
        return self.demos_file

    @property
    def rubric_tasks_file(self) -> Path:
        return self.get_task_file("rubrics", "rubrics")

    @property
    def pairs_file(self) -> Path:
        return Path(self._data.pairs or self._get_world_file("pairs"))

    @property
    def preference_override(self) -> Row:
        """The `preference_model` setting for RL and evaluation. Empty if the recipe has no preference model."""
        is_trained = "preference" in self._plan.stages
        model = self.get_stage_directory("preference") if is_trained else self._plan.rl.preference_model
        return {"preference_model": str(model)} if model else {}

    @property
    def policy_models(self) -> dict[str, PathLike]:
        """The base, SFT and RL models, in training order."""
        models: dict[str, PathLike] = {"base": self._plan.recipe.model}
        for stage in ("sft", "rl"):
            if stage in self._plan.stages:
                models[stage] = self.get_stage_directory(stage) / "model"
        return models

    @property
    def rl_initial_model(self) -> PathLike:
        return self.policy_models.get("sft", self._plan.recipe.model)

    def _get_world_file(self, name: str) -> Path:
        return self.get_stage_directory("world") / f"{name}.jsonl"
