"""Settings that select the rollouts in a report."""

import re
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from searchtune.settings.base import Settings
from searchtune.types import Grade, StopReason


def _parse_step_ranges(text: str) -> list[range]:
    matches = [re.fullmatch(r"\s*(\d{1,9})\s*(?:-\s*(\d{1,9})\s*)?", part) for part in text.split(",")]
    ranges = [range(int(match[1]), int(match[2] or match[1]) + 1) for match in matches if match]
    if len(ranges) < len(matches) or not all(ranges):
        raise ValueError("expected steps and ascending ranges, such as 1,50-60")
    return ranges


def _validate_step_ranges(text: str) -> str:
    _parse_step_ranges(text)
    return text


class ReportSettings(Settings):
    """An entire group is shown if any of its rollouts passes every filter."""

    steps: Annotated[str, AfterValidator(_validate_step_ranges)] | None = None
    """Only these RL steps, such as 1,50-60."""
    outcome: Grade | None = None
    """Only groups that have a rollout with this grade."""
    stop_reason: StopReason | None = None
    """Only groups that have a rollout with this stop reason."""
    text: str | None = None
    """Only groups that contain this text or task id, ignoring case."""
    pick: Literal["spread", "lowest", "highest"] = "spread"
    """If the groups exceed `megabytes`: an even sample, or the RL groups with the lowest or highest reward."""
    megabytes: Annotated[float, Field(gt=0, le=200)] = 12
    """Maximum size of the rollout text in the report."""

    @property
    def step_ranges(self) -> list[range]:
        return _parse_step_ranges(self.steps) if self.steps else []
