"""Settings of `data label`."""

from typing import Annotated

from pydantic import Field, PositiveInt

from searchtune.settings.base import Settings
from searchtune.settings.grading import GradingSettings
from searchtune.settings.runtime import RuntimeSettings


class ResearchSettings(Settings):
    """Limits of the episode in which a model researches a question. They are independent of the trained agent's."""

    budget: Annotated[int, Field(ge=1, le=100)] = 10
    """Maximum searches per question."""
    call_tokens: Annotated[int, Field(ge=64)] = 2000
    """Estimated tokens that the results of one search share."""
    max_tokens: PositiveInt = 8192
    """Maximum generated tokens per research episode, including hidden reasoning."""


class LabelSettings(ResearchSettings):
    model: str | None = None
    """Researches and labels each question, and checks the labels unless `grading.judge` is set: `openai:NAME`,
    ENDPOINT:NAME, a hub id or a directory. Required."""
    limit: PositiveInt | None = None
    """Use only the first N questions."""
    max_points: Annotated[int, Field(ge=1, le=16)] = 4
    """Maximum key points per question."""
    grading: GradingSettings = GradingSettings()
    runtime: RuntimeSettings = RuntimeSettings()
