"""Settings of the reward."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat

from searchtune.settings.base import Proportion, Settings


class RewardSettings(Settings):
    """The reward's coefficients."""

    tool_weight: NonNegativeFloat = 0.1
    """λ_tool, the weight of the tool penalty."""
    length_weight: NonNegativeFloat = 0.05
    """λ_len, the weight of the length penalty. At 0 it needs no reference rollouts."""
    support_weight: NonNegativeFloat = 1.0
    """s is divided by 1 + support_weight · the number of unsupported sentences. At 0, support is only logged."""
    citation_weight: Proportion = 0.0
    """The fraction of s that depends on citation precision and recall."""
    evidence_weight: NonNegativeFloat = 0.3
    """The advantage that a turn gains by retrieving all of the gold passages and the answer's text."""
    redundancy_weight: NonNegativeFloat = 0.2
    """The advantage that a turn loses by a call that is invalid, is a repeat, or shows nothing new."""
    winner_scale: NonNegativeFloat = 1.0
    """Scale of the excess-search penalty for correct rollouts."""
    loser_scale: NonNegativeFloat = 0.5
    """Scale of the excess-search penalty for incorrect rollouts."""
    loser_offset: NonNegativeFloat = 1.5
    """Added to the tool penalty of every incorrect rollout."""
    length_cap: Annotated[float, Field(ge=1)] = 2.0
    """Multiple of the longest reference length above which the length penalty is 1."""
    divide_by_deviation: bool = False
    """Divide advantages by the group's standard deviation."""
    combine: Literal["gate", "sum"] = "gate"
    """`gate` is base · s. `sum`, an ablation, is base + preference_weight · s, which also rewards incorrect answers."""
    preference_weight: NonNegativeFloat = 1.0
    """The weight of s under `sum`."""
    penalties: Literal["anchored", "flat"] = "anchored"
    """`anchored` penalties are relative to the group. `flat`, an ablation, penalizes every call and token equally."""
    flat_call: NonNegativeFloat = 0.2
    """The tool penalty per call under `flat`."""
    flat_token: NonNegativeFloat = 0.001
    """The length penalty per token under `flat`."""
    functions: list[str] = []
    """Custom reward functions, as `module:object` or `file.py:object`."""

    @property
    def scores_incorrect_rollouts(self) -> bool:
        """Whether incorrect rollouts need a preference score too."""
        return self.combine == "sum"

    @property
    def needs_reference_lengths(self) -> bool:
        return self.penalties == "anchored" and self.length_weight > 0
