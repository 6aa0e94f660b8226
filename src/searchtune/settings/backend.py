"""Settings of a search backend other than a local index."""

import re
from typing import Annotated

import jmespath
from pydantic import AfterValidator, Field, JsonValue, NonNegativeFloat, PositiveFloat, PositiveInt, field_validator

from searchtune.settings.base import ONE_OR_MANY, Settings
from searchtune.settings.services import Address, KeyVariable

DEFAULT_SPENDING_CAP = 10.0
DEFAULT_CACHE_DAYS = 30.0
PATH_KEYS = ("cache", "ca_file")
"""The keys whose paths are relative to the settings file."""


def _validate_jmespath(text: str) -> str:
    try:
        jmespath.compile(text)
    except ValueError:
        raise ValueError(f'{text!r} is not a JMESPath expression, such as data.hits or meta."page-title"') from None
    return text


JmesPathExpression = Annotated[str, AfterValidator(_validate_jmespath)]
HeaderName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]+$")]
HeaderValue = Annotated[str, Field(pattern=r"^[ -~]*$")]


class FieldMap(Settings):
    """JMESPath expressions into the response. Unset: the provider's default, or else a field of the same name."""

    results: JmesPathExpression | None = None
    """The list of results. `@` is the entire response."""
    error: JmesPathExpression | None = None
    """If this is non-empty, the response is a failure regardless of its HTTP status."""
    id: JmesPathExpression | None = None
    """Relative to one result, like the fields below. Without an id, the URL or a hash of the text is used."""
    title: JmesPathExpression | None = None
    text: JmesPathExpression | None = None
    """A list of strings is joined."""
    url: JmesPathExpression | None = None
    score: JmesPathExpression | None = None


class BackendSettings(Settings):
    """Unset fields take the provider's defaults."""

    provider: str
    """A provider name, `module:object` or `file.py:object`."""
    url: Address | None = None
    """The server URL. For Elasticsearch and OpenSearch, include the index name."""
    key_variable: KeyVariable | None = None
    """The environment variable with the API key."""
    key_header: HeaderName | None = None
    """The header for the API key. Unset: Authorization."""
    key_prefix: HeaderValue | None = None
    """The prefix of the API key. Unset: Bearer in Authorization, and none in other headers."""
    user: str | None = None
    """The user name for basic authentication, with the key as the password."""
    ca_file: str | None = None
    """The certificate of a private CA that signed the server's certificate."""
    headers: dict[HeaderName, HeaderValue] = {}
    """Additional headers, which must not contain secrets."""
    method: Annotated[str, Field(pattern="^(GET|POST)$")] | None = None
    """POST sends `request` as a JSON body, and GET as query parameters."""
    request: dict[str, JsonValue] = {}
    """Request fields, which override the provider's. `{query}` and `{count}` are substituted."""
    fields: FieldMap = FieldMap()
    price: NonNegativeFloat | None = None
    """Dollars per 1,000 searches."""
    spending_cap: NonNegativeFloat | None = None
    """Dollar limit for search, across jobs that share `cache`. Unset: 10."""
    cache: str | None = None
    """Directory for cached responses and spending records. Unset: in the user's cache directory, and only paid or web
    backends are cached."""
    cache_days: NonNegativeFloat | None = None
    """Maximum age of a cached response. Unset: 30."""
    offline: bool = False
    """Use only the cache, regardless of age. Needs no API key; a cache miss stops the job."""
    block: Annotated[list[str], ONE_OR_MANY] = []
    """Sources to exclude: a domain with its subdomains, or a path on it. `*` is a wildcard."""
    block_benchmarks: bool = True
    """Also exclude pages that host benchmark answers."""
    web: bool | None = None
    """Whether results are public web pages, which `open_page` may fetch."""
    requests_per_second: PositiveFloat | None = None
    """Rate limit. The rate also decreases automatically while the server returns 429."""
    concurrency: PositiveInt = 16
    """Maximum requests in flight."""
    timeout_seconds: PositiveFloat = 15
    """Timeout per attempt. `agent.call_seconds` limits the total over all attempts, excluding delays."""
    attempts: Annotated[int, Field(ge=1, le=100)] = 6
    """Maximum attempts on rate limits, server errors, malformed responses and timeouts."""
    retry_seconds: NonNegativeFloat = 1
    """Initial retry backoff. It doubles, up to a minute."""

    @field_validator("headers")
    @classmethod
    def _reject_secret_headers(cls, headers: dict[str, str]) -> dict[str, str]:
        if any(re.search(r"(?i)auth|key|token|secret|cookie", name) for name in headers):
            raise ValueError("settings are saved, so name a secret's header in `key_header` and use `key_variable`")
        return headers

    @field_validator("block")
    @classmethod
    def _validate_blocked_sources(cls, sources: list[str]) -> list[str]:
        for source in sources:
            if not re.search(r"\w", source) or re.search(r"[\s,]", source.strip()):
                raise ValueError(f"{source!r} is not one site or path, such as example.com/answers")
        return sources

    @property
    def caches_responses(self) -> bool:
        """False by default for a self-hosted backend, whose responses are free, private and change with its index."""
        return bool(self.cache or self.cache_days or self.web or self.price)

    def apply_defaults(self, defaults: "BackendSettings") -> "BackendSettings":
        """Fill the fields that are None from `defaults`. Tables are merged key by key."""
        values = defaults.dump_all()
        for name, value in self.dump_all().items():
            values[name] = values.get(name, {}) | value if isinstance(value, dict) else value
        return BackendSettings.parse(values)
