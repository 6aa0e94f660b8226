"""Settings of the commands that run a model without training it."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
    field_validator,
)

from searchtune.settings.agent import AgentSettings
from searchtune.settings.base import PathOrHubId
from searchtune.settings.grading import GradingSettings
from searchtune.settings.runtime import ModelCommandSettings
from searchtune.settings.services import ServiceSettings
from searchtune.settings.training import ExportSettings


class AskSettings(ModelCommandSettings):
    temperature: NonNegativeFloat = 0.0
    """Sampling temperature. 0 is greedy decoding."""
    grading: ServiceSettings = ServiceSettings()


class ServeSettings(AskSettings):
    host: str = "127.0.0.1"
    """The address to listen on. A non-loopback address needs a key in SEARCHTUNE_API_KEY."""
    port: Annotated[int, Field(ge=0, le=65535)] = 8080
    """The port to listen on. 0 selects a free port."""
    name: Annotated[str, Field(min_length=1)] = "searchtune"
    """The model name in responses and in /v1/models."""
    queue: NonNegativeInt = 256
    """Maximum queued requests, in addition to the `runtime.concurrency` in progress. Further requests get 429."""
    remember: NonNegativeInt = 1024
    """Number of responses whose searches are cached in memory, and restored when their conversation continues."""
    request_bytes: PositiveInt = 2**20
    """Maximum request size. A larger request gets 413."""
    reply_seconds: PositiveFloat = 600
    """Request timeout, including time in the queue. A request that exceeds it gets 504."""
    conversation_log: Path | None = None
    """Append conversations and feedback to this JSONL file, for `data label` and `data pairs`. Unset: store nothing."""


class AgentExportSettings(ExportSettings):
    agent: AgentSettings = AgentSettings()


class EvalSettings(ModelCommandSettings):
    temperature: NonNegativeFloat = 0.6
    """Sampling temperature. 0 is greedy decoding."""
    budgets: list[Annotated[int, Field(ge=0, le=1000)]] = []
    """Search budgets to evaluate, such as 0,1,2 or 0-10. Unset: `agent.budget`."""
    limit: PositiveInt | None = None
    """Use only the first N tasks per set."""
    suites: list[Literal["all", "side_by_side", "abstention", "language", "tool_calls", "safety"]] = []
    """Comma-separated behavior suites. Without a judge, `all` skips those that need one."""
    by: list[str] = []
    """Task fields to group results by, such as topic."""
    require: list[str] = []
    """Thresholds for the last model, such as "accuracy>=0.6". If one is missed, the exit status is 3."""
    preference_model: PathOrHubId | None = None
    """Also measure each model's preference score and win rate against the baseline's responses."""
    baseline: str | None = None
    """The model to compare against. Unset: the first."""
    rag_baseline: bool = False
    """Also run each model as plain RAG, with one search and then an answer, and compare the model with that."""
    search_price: NonNegativeFloat | None = None
    """Dollars per 1,000 searches. Unset: the provider's price, or 0 for a local index."""
    keep_trained: bool = False
    """Include questions that a model was trained on."""
    grading: GradingSettings = GradingSettings()

    @field_validator("budgets", "suites", "by", "require", mode="before")
    @classmethod
    def _split_at_commas(cls, value: Any, field: ValidationInfo) -> Any:
        items = value if isinstance(value, list | tuple) else [value]
        parts = [part.strip() for item in items for part in str(item).split(",")]
        if field.field_name == "budgets":
            return [budget for part in parts for budget in _expand_range(part)]
        return parts


def _expand_range(text: str) -> list[Any]:
    """Expand an ascending range such as `0-10`. Any other text is left for pydantic to validate."""
    match = re.fullmatch(r"(\d{1,4})-(\d{1,4})", text)
    if match and int(match[1]) <= int(match[2]):
        return list(range(int(match[1]), int(match[2]) + 1))
    return [text]
