"""Sends one search request to a JSON HTTP endpoint, and parses the response or classifies the error."""

import json
import math
import re
import ssl
from base64 import b64encode
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import jmespath

from searchtune.search.web.providers import ProviderSpec
from searchtune.settings.backend import BackendSettings, FieldMap
from searchtune.types import Row, SearchResult
from searchtune.utils.errors import (
    InputError,
    InvalidQueryError,
    RateLimitError,
    RunError,
    ServiceError,
    TransientError,
)
from searchtune.utils.files import compute_fingerprint
from searchtune.utils.http import parse_retry_after, read_api_key, read_body, redact_secrets
from searchtune.utils.outages import INVALID_REQUEST_STATUSES
from searchtune.utils.spending import RequestCharge

if TYPE_CHECKING:
    import httpx2

MAX_RESPONSE_BYTES = 32 * 2**20


class JsonSource:
    def __init__(self, provider: ProviderSpec, settings: BackendSettings) -> None:
        """Validates the settings and the API key. Sends no request."""
        assert settings.url
        self._provider = provider
        self._settings = settings
        self._url = settings.url
        if provider.path:
            self._url = settings.url.rstrip("/").removesuffix(provider.path) + provider.path
        self._field_paths = {name: name for name in FieldMap.model_fields} | settings.fields.dump_all()
        # Excludes the host, which may change while a run is paused.
        self.identity = [self._url.split("/")[3:], settings.request, self._field_paths, settings.headers]
        self.title = provider.title
        self._key = "" if settings.offline else _read_api_key(settings)
        self._headers = {"Accept": "application/json"} | settings.headers | _build_auth_headers(settings, self._key)
        try:
            self._ssl_context = ssl.create_default_context(cafile=settings.ca_file) if settings.ca_file else None
        except OSError as error:
            raise InputError(f"{settings.ca_file}: not a CA certificate file ({error.strerror})") from None

    def build_request(self, query: str, count: int) -> Row:
        """Return every input that the results depend on."""
        body = _fill_template(
            self._settings.request, self._provider.preprocess_query(query), self._provider.max_results or count
        )
        return {"url": self._url, "body": body, "fields": self._field_paths, "headers": self._settings.headers}

    async def send_request(self, request: Row, bill: RequestCharge) -> list[SearchResult]:
        import httpx2

        method = self._settings.method or "POST"
        payload: Row = {"params" if method == "GET" else "json": request["body"]}
        try:
            async with self._client.stream(method, self._url, headers=self._headers, **payload) as response:
                body = await read_body(response, MAX_RESPONSE_BYTES + 1)
        except httpx2.InvalidURL:
            raise RunError(f"{self._url} is not a valid URL") from None
        except httpx2.RequestError as error:
            if isinstance(error, httpx2.ConnectError):
                bill.dollars = 0  # nothing was sent
            if "CERTIFICATE_VERIFY_FAILED" in str(error):
                raise RunError(
                    f"{self._url}: its certificate is not trusted; set `ca_file` to its CA certificate"
                ) from None
            raise TransientError(f"no connection to {self._url} ({type(error).__name__})") from None
        text = body.decode("utf-8-sig", errors="replace")
        if not response.is_success:
            bill.dollars = 0
            raise self._classify_http_error(response, text)
        if len(body) > MAX_RESPONSE_BYTES:
            raise ServiceError(f"the response is over {MAX_RESPONSE_BYTES // 2**20} MB")
        try:
            return self._parse_results(json.loads(text))
        except (ValueError, RecursionError):
            raise TransientError(f"the response is not the expected JSON: {self._quote_response(text)}") from None

    def _classify_http_error(self, response: "httpx2.Response", text: str) -> Exception:
        status = response.status_code
        provider = self._provider
        if re.search(provider.credit_error_pattern, f"{status} {text}"):
            return RunError(f"{self.title}: the account is out of credit; add some, and run the same command to resume")
        if re.search(provider.auth_error_pattern, f"{status} {text}"):
            # The response body is omitted, because it may contain part of the key.
            variable = self._settings.key_variable
            hint = f"check the key in {variable}" if variable else provider.auth_error_hint or "set `key_variable`"
            return RunError(f"{self.title}: the server refused access (HTTP {status}); {hint}")
        detail = f"HTTP {status}: {self._quote_response(text)}"
        if status in (404, 405) or 300 <= status < 400:  # following a redirect would leak the key
            return RunError(f"{self.title}: no search endpoint at {self._url} ({detail}); check `url`")
        if status == 429:
            return RateLimitError(detail, parse_retry_after(response.headers))
        if status == 408 or status >= 500:
            return TransientError(detail, parse_retry_after(response.headers))
        return InvalidQueryError(detail) if status in INVALID_REQUEST_STATUSES else ServiceError(detail)

    def _parse_results(self, response_json: Any) -> list[SearchResult]:
        if error := self._extract_field("error", response_json):
            details = json.dumps(response_json if error is True else error)
            raise TransientError(f"the response reports a failure: {self._quote_response(details)}")
        hits = self._extract_field("results", response_json)
        if hits is None and self._provider.max_results and isinstance(response_json, dict):
            return []  # web providers omit an empty list
        if not isinstance(hits, list):
            raise TransientError(
                f"the response has no list at `fields.results`: {self._quote_response(json.dumps(response_json))}"
            )
        results = [self._parse_result(hit) for hit in hits]
        # A web page may have a title and no text.
        usable_results = [result for result in results if result.text or (self._provider.max_results and result.title)]
        if hits and not usable_results:
            raise TransientError(
                f"no hit has text at `fields.text`; the first is {self._quote_response(json.dumps(hits[0]))}"
            )
        return [self._provider.postprocess_result(result) for result in usable_results]

    def _parse_result(self, hit: Any) -> SearchResult:
        result_id, title, text, url = (
            _extract_text(self._extract_field(name, hit)) for name in ("id", "title", "text", "url")
        )
        result = SearchResult(result_id or url or compute_fingerprint([title, text]), title, text, url or None)
        with suppress(TypeError, ValueError, OverflowError):
            if math.isfinite(score := float(self._extract_field("score", hit))):
                return replace(result, score=score)
        return result

    def _quote_response(self, text: str) -> str:
        """Truncate `text` for an error message, with the credentials redacted."""
        user = self._settings.user
        redacted = redact_secrets(text, self._key, _encode_basic_auth(user, self._key) if user else "")
        return " ".join(redacted[:2000].split())[:300] or "(empty)"

    def _extract_field(self, name: str, value: Any) -> Any:
        return jmespath.search(self._field_paths[name], value)

    @cached_property
    def _client(self) -> "httpx2.AsyncClient":
        import httpx2

        limits = httpx2.Limits(max_connections=None, max_keepalive_connections=self._settings.concurrency)
        return httpx2.AsyncClient(timeout=None, verify=self._ssl_context or True, limits=limits)


def _read_api_key(settings: BackendSettings) -> str:
    key = read_api_key(settings.key_variable)
    if settings.key_variable and not key:
        raise InputError(f"{settings.provider} needs its key in the environment variable {settings.key_variable}")
    if not settings.user and not re.fullmatch(r"[!-~]*", key):
        raise InputError(
            f"{settings.key_variable} contains whitespace or other characters that are invalid in an API key"
        )
    return key


def _build_auth_headers(settings: BackendSettings, key: str) -> dict[str, str]:
    if settings.user:
        return {"Authorization": f"Basic {_encode_basic_auth(settings.user, key)}"}
    header = settings.key_header or "Authorization"
    default_prefix = "Bearer" if header.lower() == "authorization" else ""
    prefix = default_prefix if settings.key_prefix is None else settings.key_prefix
    return {header: f"{prefix.strip()} {key}".strip()} if key else {}


def _encode_basic_auth(user: str | None, password: str) -> str:
    return b64encode(f"{user}:{password}".encode()).decode()


def _fill_template(template: Any, query: str, count: int) -> Any:
    """Substitutes into the parsed template, so that no query can change the request's structure."""
    if isinstance(template, dict):
        return {name: _fill_template(value, query, count) for name, value in template.items()}
    if isinstance(template, list):
        return [_fill_template(value, query, count) for value in template]
    if not isinstance(template, str):
        return template
    return count if template == "{count}" else template.replace("{count}", str(count)).replace("{query}", query)


def _extract_text(value: Any) -> str:
    if isinstance(value, list):
        return "\n".join(dict.fromkeys(filter(None, map(_extract_text, value))))
    is_scalar = isinstance(value, str | int | float) and not isinstance(value, bool)
    # JSON can encode lone surrogates, which UTF-8 cannot.
    return str(value).encode(errors="replace").decode().strip() if is_scalar else ""
