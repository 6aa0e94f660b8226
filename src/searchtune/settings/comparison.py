"""Settings of `compare`."""

from typing import Annotated, Any

from pydantic import Field

from searchtune.settings.base import Settings


class CompareSettings(Settings):
    """A recipe's `[compare]` table."""

    seeds: Annotated[int, Field(ge=1, le=1000)] = 3
    """Runs per arm, with consecutive seeds from the recipe's `seed`."""
    arms: dict[str, dict[str, Any]] = {}
    """Setting overrides by arm name. The first arm is the baseline."""
