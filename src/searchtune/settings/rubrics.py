"""Settings of `data rubrics`."""

from typing import Annotated

from pydantic import Field, PositiveFloat, PositiveInt, field_validator

from searchtune.settings.grading import GradingSettings
from searchtune.settings.runtime import ModelCommandSettings


class RubricSettings(ModelCommandSettings):
    model: str | None = None
    """Writes references and rubrics, and judges unless `grading.judge` is set: `openai:NAME`, ENDPOINT:NAME, a hub id
    or a directory. Required."""
    policy: str | None = None
    """The model that the pass@4 filter samples from, ideally RL's starting model. Unset: `model`."""
    constraints: str | None = None
    """A text file of constraints on every response, one per line."""
    limit: PositiveInt | None = None
    """Use only the first N prompts."""
    max_rubrics: Annotated[int, Field(ge=1, le=32)] = 8
    """Maximum rubrics per prompt, excluding `constraints`."""
    samples: Annotated[int, Field(ge=0, le=64)] = 4
    """Responses sampled per prompt, of which some must pass and some fail. 0 disables the filter."""
    temperature: PositiveFloat = 1.0
    """The filter's sampling temperature."""
    grading: GradingSettings = GradingSettings()

    @field_validator("samples")
    @classmethod
    def _validate_samples(cls, value: int) -> int:
        if value == 1:
            raise ValueError("one reply cannot both pass and fail; use 0, or 2 or more")
        return value
