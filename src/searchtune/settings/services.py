"""Settings of model endpoints, their prices and the spending cap."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal

from cyclopts import Parameter
from pydantic import (
    AfterValidator,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
    field_validator,
)

from searchtune.settings.base import Settings


def _build_pattern_validator(pattern: str, expected_format: str) -> AfterValidator:
    def validate_text(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(f"write it as {expected_format}")
        return text

    return AfterValidator(validate_text)


# Settings are saved, so these types must not accept an API key.
Address = Annotated[
    str, _build_pattern_validator(r"https?://[^\s@?#/][^\s@?#]*", "http://HOST:PORT/PATH, with no password or query")
]
KeyVariable = Annotated[
    str, _build_pattern_validator(r"[A-Z_][A-Z0-9_]*", "the name of an environment variable, not the key itself")
]


class EndpointSettings(Settings):
    """An OpenAI-compatible server."""

    url: Address | None = None
    """Base URL, including `/v1`. Unset, for `openai` only: OPENAI_BASE_URL, or else OpenAI's."""
    key_variable: KeyVariable | None = None
    """The environment variable with the API key. Unset: OPENAI_API_KEY for `openai`, otherwise no key."""
    concurrency: PositiveInt = 16
    """Maximum requests in flight."""
    timeout_seconds: PositiveFloat = 120
    """Timeout per attempt."""
    attempts: Annotated[int, Field(ge=1, le=100)] = 5
    """Maximum attempts on rate limits, server errors and timeouts."""
    retry_seconds: NonNegativeFloat = 1
    """Initial retry backoff. It doubles, up to a minute."""
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    """Sent with each request. Unset: the model's default."""
    api: Literal["auto", "chat", "responses"] = "auto"
    """Chat Completions or the Responses API. `auto`: Responses for tools at OpenAI, or when the server asks for it."""


class Price(Settings):
    """Dollars per million tokens."""

    input: NonNegativeFloat
    """Price of prompt tokens."""
    output: NonNegativeFloat
    """Price of output tokens, including hidden reasoning."""
    cached_input: NonNegativeFloat | None = None
    """Price of cached prompt tokens. Unset: `input`."""
    training: NonNegativeFloat | None = None
    """Price of tokens in a forward or forward-backward pass. Only for Tinker."""


# These fields are nested under `grading` in most commands and top-level in others. A flag name that starts with `--`
# gets no prefix from its parent, so each flag has the same spelling in every command.
class SpendingSettings(Settings):
    """Prices and the spending cap of paid services."""

    prices: Annotated[dict[str, Price], Parameter(name="--grading.prices")] = {}
    """Prices by model, such as `openai:my-judge` or `tinker:Qwen/Qwen3.5-9B`. They override list prices."""
    spending_cap: Annotated[NonNegativeFloat | None, Parameter(name="--grading.spending-cap")] = None
    """Dollar limit for endpoints and Tinker, across jobs that share the ledger."""
    ledger: Annotated[str | None, Parameter(name="--grading.ledger")] = None
    """Directory for spending records and cached responses. Unset: with the command's output."""

    @field_validator("endpoints", "prices", mode="before", check_fields=False)
    @classmethod
    def _parse_tables(cls, value: Any, field: ValidationInfo) -> Any:
        """Parse each table separately, so that suggestions for a misspelled key come from that table."""
        if not isinstance(value, dict):
            return value
        settings_class = Price if field.field_name == "prices" else EndpointSettings
        return {name: settings_class.parse(table, name) for name, table in value.items()}

    def get_ledger_directory(self, default: Path) -> Path:
        return Path(self.ledger or default).expanduser()


class ServiceSettings(SpendingSettings):
    endpoints: Annotated[dict[str, EndpointSettings], Parameter(name="--grading.endpoints")] = {}
    """Named servers, whose models are written NAME:MODEL. `openai` needs no entry."""
    reply_tokens: Annotated[PositiveInt, Parameter(name="--grading.reply-tokens")] = 4096
    """Maximum output tokens per judge response, including hidden reasoning."""
