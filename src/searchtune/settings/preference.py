"""Settings of the preference model."""

from typing import Annotated

from pydantic import Field, PositiveFloat, PositiveInt

from searchtune.settings.base import Settings
from searchtune.settings.runtime import RuntimeSettings
from searchtune.settings.training import TrainSettings


class PreferenceSettings(TrainSettings):
    learning_rate: PositiveFloat = 1e-5
    """Peak AdamW learning rate."""
    batch_size: PositiveInt = 16
    """Pairs per step, each in both orders."""
    holdout: Annotated[float, Field(ge=0, lt=1)] = 0.1
    """Fraction of prompts held out (at most 256) if there is no validation file."""


class PreferenceStageSettings(PreferenceSettings):
    model: str | None = None
    """The preference model's base model. Unset: the recipe's `model`."""


class ScoreSettings(Settings):
    runtime: RuntimeSettings = RuntimeSettings()


class ServeScoresSettings(ScoreSettings):
    host: str = "127.0.0.1"
    """The address to listen on. A non-loopback address needs a key in SEARCHTUNE_API_KEY."""
    port: Annotated[int, Field(ge=1, le=65535)] = 8100
    """The port to listen on."""
