"""The connection to an OpenAI-compatible server: its URL, API key and concurrency limit, and its error responses."""

import asyncio
import json
import os
import re
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any

from searchtune.settings.services import EndpointSettings
from searchtune.types import Row
from searchtune.utils.errors import InputError, RunError, ServiceError, TransientError
from searchtune.utils.http import build_auth_headers, parse_retry_after, read_api_key, redact_secrets
from searchtune.utils.spending import RequestCharge

if TYPE_CHECKING:
    import httpx2
    from openai import AsyncOpenAI


DEFAULT_ENDPOINT = "openai"
OPENAI_URL = "https://api.openai.com/v1"
_NO_CREDIT = re.compile(
    r"insufficient_quota|credit_balance_exhausted|billing_not_active|(spend|usage)_limit_exceeded"
    r"|credit balance is too low"
)
_INVALID_KEY = re.compile(r"API_KEY_INVALID|API key not valid|pass a valid API key")  # Gemini sends these with HTTP 400
_TRANSIENT_RESPONSE_CODES = ("server_error", "rate_limit_exceeded")


class Endpoint:
    """One server. Its models share a connection pool and a concurrency limit."""

    def __init__(self, name: str, settings: EndpointSettings) -> None:
        self.name = name
        self.settings = settings
        url = settings.url
        if not url and name == DEFAULT_ENDPOINT:
            url = os.environ.get("OPENAI_BASE_URL", "").strip() or OPENAI_URL
        if not url:
            raise InputError(f"`grading.endpoints.{name}` needs a `url`")
        EndpointSettings.parse({"url": url}, "OPENAI_BASE_URL")
        self.url = url.rstrip("/")
        self.key_variable = settings.key_variable or ("OPENAI_API_KEY" if name == DEFAULT_ENDPOINT else None)
        self._key = read_api_key(self.key_variable)
        if not self._key and (settings.key_variable or (name == DEFAULT_ENDPOINT and self.url == OPENAI_URL)):
            raise InputError(f"the endpoint `{name}` needs its key in the environment variable {self.key_variable}")
        if not re.fullmatch(r"[!-~]*", self._key):
            raise InputError(f"{self.key_variable} contains spaces or other characters that are invalid in a key")
        self.semaphore = asyncio.Semaphore(settings.concurrency)

    async def post_request(self, path: str, body: Row, bill: RequestCharge) -> "httpx2.Response":
        """Return the response for any HTTP status. SDK exceptions never propagate, since they can quote the API key."""
        import httpx2
        import openai

        try:
            pending_response = self._client.post(path, body=body, cast_to=httpx2.Response)
            return await asyncio.wait_for(pending_response, self.settings.timeout_seconds)
        except openai.APIStatusError as error:
            return error.response
        except (TimeoutError, openai.APITimeoutError):
            cause = f"no reply in {self.settings.timeout_seconds:g} seconds"
        except openai.APIConnectionError as error:
            if isinstance(error.__cause__, httpx2.ConnectError):
                bill.dollars = 0  # nothing was sent
            cause = f"no connection to {self.url} ({type(error.__cause__).__name__})"
        raise TransientError(cause)

    async def check_connection(self, inference_path: str) -> None:
        """Raise `RunError` if the server is unreachable or refuses the API key at `inference_path`."""
        import openai

        client = self._client.with_options(timeout=self.settings.timeout_seconds)
        try:
            try:
                await client.get("/models", cast_to=object)
            except openai.APIStatusError as error:
                # /models can need another header or scope than inference does. An empty request is never billed.
                if _is_key_refused(error.response):
                    await client.post(inference_path, body={}, cast_to=object)
        except openai.APIStatusError as error:
            if _is_key_refused(error.response):
                raise RunError(f"the endpoint `{self.name}` refused the key in {self.key_variable}") from None
        except openai.APIConnectionError:
            raise RunError(f"the endpoint `{self.name}` cannot be reached at {self.url}") from None

    def build_error(self, model_name: str, response: "httpx2.Response") -> Exception:
        """Return a `RunError` if all further requests would fail, and a `TransientError` if a retry may succeed."""
        status, body = response.status_code, parse_json_body(response)
        if isinstance(body, list) and body:  # Gemini wraps its errors in a list
            body = body[0]
        error = body.get("error", body) if isinstance(body, dict) else response.text
        details = error if isinstance(error, dict) else {}
        server_message = " ".join(self.redact_key(str(details.get("message", error))).split())[:300]
        if status == 402 or _NO_CREDIT.search(response.text):
            return RunError(f"{model_name}: the account is out of credit; add some, and run the same command to resume")
        if status == 403 or _is_key_refused(response):  # omit the server's message, which can contain part of the key
            variable = self.key_variable or f"`grading.endpoints.{self.name}.key_variable`"
            return RunError(f"{model_name}: the server refused the key (HTTP {status}); check {variable}")
        if status in (404, 405):
            return RunError(f"{model_name}: no such model or path at {self.url} (HTTP {status}: {server_message})")
        is_transient = status in (200, 408, 409, 429) or status >= 500
        if isinstance(body, dict) and body.get("object") == "response":  # a failed Response has HTTP status 200
            is_transient = details.get("code") in _TRANSIENT_RESPONSE_CODES
        if {"true": True, "false": False}.get(response.headers.get("x-should-retry", ""), is_transient):
            return TransientError(f"HTTP {status}: {server_message}", parse_retry_after(response.headers))
        return ServiceError(f"HTTP {status}: {server_message}")

    def redact_key(self, text: str) -> str:
        return redact_secrets(text, self._key)

    @cached_property
    def _client(self) -> "AsyncOpenAI":
        from openai import AsyncOpenAI, omit

        # By default, the SDK sends OpenAI's key and headers from the environment to any server.
        key = self._key or "none"
        headers: dict[str, Any] = {}
        if self.name != DEFAULT_ENDPOINT:
            custom_names = re.findall(r"(?m)^\s*(.+?)\s*:", os.environ.get("OPENAI_CUSTOM_HEADERS", ""))
            names = [
                name
                for name in ("OpenAI-Organization", "OpenAI-Project", *custom_names)
                if name.lower() != "authorization"
            ]
            headers = dict.fromkeys(names, omit) | build_auth_headers(key)
        return AsyncOpenAI(base_url=self.url, api_key=key, default_headers=headers, max_retries=0, timeout=None)


def parse_json_body(response: "httpx2.Response") -> Any:
    """Return None if the body is not JSON."""
    with suppress(ValueError, RecursionError):
        return json.loads(response.text)
    return None


def _is_key_refused(response: "httpx2.Response") -> bool:
    return response.status_code == 401 or (response.status_code == 400 and bool(_INVALID_KEY.search(response.text)))
