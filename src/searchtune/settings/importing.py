"""Settings of `data import` and `data mix`."""

from typing import Annotated, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, field_validator, model_validator

from searchtune.settings.base import PathOrHubId, Settings
from searchtune.settings.runtime import RuntimeSettings
from searchtune.settings.services import ServiceSettings

DatasetKind = Literal["tasks", "conversations", "passages", "pairs"]
NonEmptyString = Annotated[str, Field(min_length=1)]


class Columns(Settings):
    """The source column of each field. A dot selects a nested field, as in `label.text`."""

    question: NonEmptyString | None = None
    """The column with the question or prompt."""
    answers: NonEmptyString | None = None
    """The column with the correct answer, or a list of them."""
    messages: NonEmptyString | None = None
    """The column with a conversation."""
    rubrics: NonEmptyString | None = None
    """The column with a list of rubrics."""
    reference: NonEmptyString | None = None
    """The column with a reference response to an open-ended prompt."""
    id: NonEmptyString | None = None
    """The column with each row's id."""
    text: NonEmptyString | None = None
    """The column with a passage's text: alone, or as the evidence for a question."""
    title: NonEmptyString | None = None
    """The column with a passage's title."""


class ReadSettings(Settings):
    """Options for reading one source."""

    columns: Columns = Columns()
    answer_separator: NonEmptyString | None = None
    """Splits one cell into several correct answers, such as `|`."""
    open_ended: bool = False
    """Accept prompts that have no answers or rubrics, as chat tasks."""
    language: NonEmptyString | None = None
    """The default `language` field of tasks, such as `de`."""
    encoding: NonEmptyString | None = None
    """The encoding of a text file that is not UTF-8, such as `cp1252`."""
    skip_bad: bool = False
    """Drop and count rows with invalid fields, instead of failing at the first."""

    @field_validator("encoding")
    @classmethod
    def _validate_encoding(cls, value: str | None) -> str | None:
        try:
            "a".encode(value or "utf-8")
        except LookupError:
            raise ValueError(f"{value!r} is not a text encoding") from None
        return value


class ImportSettings(ReadSettings):
    kind: DatasetKind | None = None
    """Output type. Unset: conversations for trajectories, passages for a corpus, pairs for votes, else tasks."""
    thinking: bool = True
    """Keep the reasoning in trajectories. `sft` then trains the model to reason before each turn."""
    limit: PositiveInt | None = None
    """Maximum number of output rows."""


class MixSet(ReadSettings):
    source: PathOrHubId
    """A file, or hf:ORG/NAME[:CONFIG[:SPLIT]]."""
    weight: PositiveFloat | None = None
    """Relative weight: the set's fraction of the rows is its weight divided by the sum of all weights."""
    only_if_named: bool = False
    """Exclude the set unless `include` names it."""


class QualitySettings(Settings):
    enabled: bool = True
    """Drop rows that are garbled, too short or too long, or that leak their answer."""
    max_question_chars: PositiveInt = 20_000
    """Maximum total length of a row's user turns."""
    max_answer_chars: PositiveInt = 400
    """Maximum length of a task's shortest answer."""
    yes_no: bool = True
    """Keep yes/no questions, on which guessing scores 50%."""


class MixSettings(ServiceSettings):
    sets: dict[str, MixSet] = {}
    """The datasets by name, as listed in a recipe."""
    kind: Literal["tasks", "conversations"] | None = None
    """Output type. Unset: the type of the sets."""
    size: PositiveInt | None = None
    """Number of output rows. Unset: as many as the weights allow without repeating a row."""
    size_of: PathOrHubId | None = None
    """Write as many rows as this file contains."""
    exclude: list[PathOrHubId] = []
    """Evaluation sets. Rows that contain one of their questions are dropped. May be repeated."""
    include: list[str] = []
    """Opt-in sets to include: those with a canary string, and a recipe's optional ones."""
    quality: QualitySettings = QualitySettings()
    judge: str | None = None
    """A model that also drops questions that are ambiguous or have no unique, stable answer."""
    seed: int = 0
    """Seeds row sampling and order."""
    runtime: RuntimeSettings = RuntimeSettings()

    @model_validator(mode="after")
    def _validate_size(self) -> Self:
        if self.size and self.size_of:
            raise ValueError("set `size` or `size_of`, not both")
        return self
