"""Settings of a recipe, which configures every stage of a run."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field, ValidationInfo, field_validator, model_validator

from searchtune.settings.agent import AgentCommandSettings, AgentSettings
from searchtune.settings.backend import BackendSettings
from searchtune.settings.base import ONE_OR_MANY, PathOrHubId, Proportion, Settings
from searchtune.settings.demos import DemoSettings
from searchtune.settings.grading import GradingSettings
from searchtune.settings.index import IndexSettings
from searchtune.settings.inference import EvalSettings
from searchtune.settings.preference import PreferenceStageSettings
from searchtune.settings.rubrics import RubricSettings
from searchtune.settings.runtime import ModelCommandSettings
from searchtune.settings.synthesis import SynthSettings
from searchtune.settings.training import LoraSettings, RlSettings, SftSettings

_SHARED_KEYS = ("seed", "runtime", "lora", "grading")


class DataSettings(Settings):
    """A recipe's data files. Paths are relative to the recipe's directory."""

    passages: Annotated[list[str], ONE_OR_MANY] = []
    """Files or directories to index."""
    search: PathOrHubId | None = None
    """Any `--search` value, instead of `passages`."""
    train: str | None = None
    """Tasks for demonstrations and RL. Unset: `[synth]` generates them from the passages."""
    test: Annotated[list[str], ONE_OR_MANY] = []
    """Task files or benchmark names for the final evaluation. Unset: the test split from `[synth]`."""
    validation: str | None = None
    """Tasks evaluated during RL. Unset: `rl.holdout` of `train`, which is then excluded from demonstrations."""
    conversations: str | None = None
    """`messages` JSONL for SFT. Unset: demonstrations are generated from `train`."""
    pairs: str | None = None
    """Labeled pairs for training a preference model, which RL and the evaluation use."""
    prompts: str | None = None
    """Open-ended prompts, which `[rubrics]` turns into rubric tasks for RL."""
    rl_search: str | None = None
    """`module:function` or `file.py:function`: wraps the run's search backend for RL."""

    @model_validator(mode="after")
    def _validate_sources(self) -> Self:
        if re.search(r"://.*[@?]", self.search or ""):
            raise ValueError("`search` is saved with the settings, so it cannot contain a password or a query")
        if self.train and not self.test:
            raise ValueError("`train` requires `test`")
        return self


class WorldSettings(Settings):
    """A fictional corpus with tasks, generated from the seed."""

    full: bool = False
    """Add rubric tasks, three response styles, and preference pairs that rank them."""
    hard: bool = False
    """Add a fourth hop, twice as many look-alike names, unanswerable questions, and wrong answers in the pairs."""
    over_search: Proportion = 0
    """Fraction of demonstrations that repeat their last search."""
    test_questions: Annotated[int, Field(ge=4, le=600)] = 192
    """Number of test questions. `full` adds half as many rubric tasks."""


class Recipe(ModelCommandSettings):
    model: str
    """The starting model: a hub id or a directory."""
    stages: Annotated[list[Literal["sft", "rl", "eval"]], Field(min_length=1)] = ["sft", "rl", "eval"]
    """The stages to run. Data that only an omitted stage needs is not generated."""
    data: DataSettings = DataSettings()
    search: BackendSettings | None = None
    """A search provider and its settings, instead of `data.passages` or `data.search`."""
    world: WorldSettings | None = None
    """A generated corpus, instead of a search backend and `data.train`."""
    index: IndexSettings = IndexSettings()
    synth: SynthSettings = SynthSettings()
    rubrics: RubricSettings = RubricSettings()
    lora: LoraSettings = LoraSettings()
    grading: GradingSettings = GradingSettings()
    demos: DemoSettings = DemoSettings()
    sft: SftSettings = SftSettings()
    preference: PreferenceStageSettings = PreferenceStageSettings()
    rl: RlSettings = RlSettings()
    eval: EvalSettings = EvalSettings()

    @field_validator("search", "world", mode="before")
    @classmethod
    def _parse_table(cls, value: Any, field: ValidationInfo) -> Any:
        """Parse the table separately, so that suggestions for a misspelled key come from that table."""
        settings_class = WorldSettings if field.field_name == "world" else BackendSettings
        if isinstance(value, str) and settings_class is BackendSettings:
            raise ValueError("is a table, with `provider`; a name or a directory goes in `data.search`")
        return settings_class.parse(value, "in this table") if isinstance(value, dict) else value

    @model_validator(mode="after")
    def _reject_conflicting_sources(self) -> Self:
        if sum(map(bool, (self.data.passages, self.data.search, self.search, self.world))) != 1:
            raise ValueError(
                "needs `data.passages`, `data.search` or a `[search]` or `[world]` table, and only one of them"
            )
        if self.world and self.data.train:
            raise ValueError("`[world]` generates the tasks, so leave `data.train` unset")
        if self.has_pairs and self.rl.preference_model:
            source = "data.pairs" if self.data.pairs else "world.full"
            raise ValueError(f"`{source}` trains a preference model, so leave `rl.preference_model` unset")
        return self

    @property
    def has_pairs(self) -> bool:
        return bool(self.data.pairs or (self.world and self.world.full))

    def merge_stage_settings(self, stage_settings: AgentCommandSettings, saved_agent: AgentSettings) -> dict[str, Any]:
        """Merge `stage_settings` over the shared settings, key by key. `saved_agent` is the starting model's."""
        stage_fields = type(stage_settings).model_fields
        values = {
            name: value for name, value in self.dump_explicit().items() if name in _SHARED_KEYS and name in stage_fields
        }
        if isinstance(stage_settings, SftSettings) and "grading" in values:  # SFT has a spending cap, but no judge
            grading_fields = type(stage_settings.grading).model_fields
            values["grading"] = {key: value for key, value in values["grading"].items() if key in grading_fields}
        for name, value in stage_settings.dump_explicit().items():
            values[name] = values.get(name, {}) | value if isinstance(value, dict) else value
        agent = AgentSettings.parse(self.agent.dump_explicit() | stage_settings.agent.dump_explicit())
        return values | {"agent": agent.apply_defaults(saved_agent).dump_explicit()}
