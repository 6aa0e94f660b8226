"""Settings of `data synth` and `data formats`."""

from typing import Annotated, Literal, Self, get_args

from pydantic import Field, PositiveInt, model_validator

from searchtune.settings.agent import AgentCommandSettings
from searchtune.settings.base import PathOrHubId, Proportion, Settings
from searchtune.settings.runtime import RuntimeSettings
from searchtune.settings.services import ServiceSettings

LinkCount = Annotated[int, Field(ge=2, le=4)]
# In the order of collection: the scarce kinds first, so that the plentiful ones can fill their shortfall.
KindName = Literal[
    "multi_hop",
    "uncovered",
    "multi_passage",
    "troubleshooting",
    "why",
    "comparison",
    "how_to",
    "yes_no",
    "fact",
    "single_hop",
]
BUILT_IN_WEIGHTS: dict[KindName, float] = {
    "troubleshooting": 10,
    "why": 5,
    "comparison": 10,
    "how_to": 25,
    "yes_no": 15,
    "fact": 35,
}
MODEL_WEIGHTS: dict[KindName, float] = {
    "uncovered": 5,
    "multi_passage": 10,
    "troubleshooting": 15,
    "why": 10,
    "comparison": 10,
    "how_to": 20,
    "yes_no": 10,
    "fact": 20,
}


class FormatSettings(Settings):
    share: Proportion = 0.1
    """Fraction of questions with a format request."""
    kinds: list[Literal["list", "table", "json", "length"]] = ["list", "table", "json", "length"]
    """Formats to request. May be repeated."""
    languages: list[str] = []
    """Languages to request, such as German or de. May be repeated. Needs the `language` extra."""

    @model_validator(mode="after")
    def _validate_requests(self) -> Self:
        if self.share and not (self.kinds or self.languages):
            raise ValueError("a `share` above 0 needs `kinds` or `languages`")
        return self


class FormatCommandSettings(FormatSettings):
    seed: int = 0
    """Seeds the assignment of requests to tasks."""


class SynthSettings(Settings):
    """The questions to generate, and the models that write and solve them."""

    count: PositiveInt = 1000
    """Number of questions, for training and test together."""
    style: Literal["trivia", "documentation"] = "trivia"
    """`trivia`: entity chains, with short answers. `documentation`: what users ask, answered in sentences."""
    kinds: dict[str, Annotated[float, Field(ge=0, allow_inf_nan=False)]] = {}
    """Relative weights of question kinds, such as `--kinds.why 2`. They replace the mixture of `style`."""
    writer: str | None = None
    """The question writer: `openai:NAME`, ENDPOINT:NAME, a hub id or a directory. Unset: the built-in writer."""
    solvers: list[str] = []
    """Models that must all confirm each question. May be repeated. Unset: a model writer."""
    seeds: PathOrHubId | None = None
    """A file of seed queries. Unset: passages are sampled from the index."""
    examples: PathOrHubId | None = None
    """A file of style examples for all questions except entity chains."""
    min_links: LinkCount = 2
    """Minimum statements per multi-hop chain."""
    max_links: LinkCount = 4
    """Maximum statements per multi-hop chain."""
    single_hop: Proportion = 0
    """With `trivia`: fraction of questions that one passage answers."""
    how_to: Proportion = 0
    """With `trivia`: fraction of how-to questions, which are graded by rubrics."""
    unanswerable: Proportion = 0
    """Fraction of questions whose evidence is hidden, so that abstaining is correct."""
    fill: bool = True
    """Fill any shortfall with other kinds and, with `documentation`, with the built-in writer."""
    per_seed: PositiveInt = 5
    """Maximum questions per type and seed."""
    patience: PositiveInt | None = None
    """Consecutive rejections before a question type is abandoned. Unset: 200 with a model, otherwise 50,000."""
    test_share: Annotated[float, Field(ge=0, lt=1)] = 0.1
    """Fraction of questions in the test split, which shares no entity or gold passage with training."""
    formats: FormatSettings = FormatSettings()

    @model_validator(mode="after")
    def _validate_ranges(self) -> Self:
        if self.min_links > self.max_links:
            raise ValueError("`min_links` is above `max_links`")
        if self.single_hop + self.how_to + self.unanswerable > 1 + 1e-9:
            raise ValueError("`single_hop`, `how_to` and `unanswerable` add up to more than 1")
        if unknown_names := self.kinds.keys() - get_args(KindName):
            raise ValueError(f"`kinds` has {min(unknown_names)!r}; the kinds are {', '.join(get_args(KindName))}")
        if self.kinds and not any(self.kinds.values()):
            raise ValueError("`kinds` needs a weight above 0")
        if self.kind_weights and (self.single_hop or self.how_to):
            raise ValueError("`single_hop` and `how_to` apply only to the `trivia` mixture; set weights in `kinds`")
        if not self.writer and (self.kinds.get("uncovered") or self.kinds.get("multi_passage")):
            raise ValueError("the `uncovered` and `multi_passage` kinds need a `writer`")
        return self

    @property
    def kind_weights(self) -> dict[KindName, float]:
        """The positive weights, in collection order. Empty if `single_hop` and `how_to` define the mixture."""
        if not self.kinds and self.style == "documentation":
            return MODEL_WEIGHTS if self.writer else BUILT_IN_WEIGHTS
        return {name: self.kinds[name] for name in get_args(KindName) if self.kinds.get(name)}


class SynthCommandSettings(ServiceSettings, AgentCommandSettings, SynthSettings):
    runtime: RuntimeSettings = RuntimeSettings()
