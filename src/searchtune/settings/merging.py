"""Settings of `merge`."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, PositiveFloat, field_validator, model_validator

from searchtune.settings.agent import AgentSettings
from searchtune.settings.base import PathOrHubId, Settings


class MergeSettings(Settings):
    method: Literal["average", "ties"] = "average"
    """`ties` keeps each model's largest changes from `base`, and averages those that agree in sign."""
    weights: list[PositiveFloat] = []
    """Relative weights, one per model, such as 3,1. Unset: equal."""
    base: PathOrHubId | None = None
    """For `ties`: the common starting model."""
    density: Annotated[float, Field(gt=0, le=1)] = 0.2
    """For `ties`: the fraction of each tensor's changes to keep."""
    agent: AgentSettings = AgentSettings()

    @field_validator("weights", mode="before")
    @classmethod
    def _split_at_commas(cls, value: Any) -> Any:
        items = value if isinstance(value, list | tuple) else [value]
        return [part for item in items for part in str(item).split(",")]

    @model_validator(mode="after")
    def _validate_method_options(self) -> Self:
        if self.method == "ties" and not self.base:
            raise ValueError("`ties` needs `base`, the model that all were trained from")
        if self.method == "average" and (self.base or "density" in self.model_fields_set):
            raise ValueError("`base` and `density` have no effect unless `method` is ties")
        return self
