"""HTTP client helpers: retries, rate limiting, timeouts, a background event loop, API keys and their redaction."""

import asyncio
import html
import math
import os
import random
import re
import threading
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager, suppress
from contextvars import ContextVar
from email.utils import parsedate_to_datetime
from functools import cache
from typing import TYPE_CHECKING, Any, cast

from searchtune.utils.errors import TransientError

if TYPE_CHECKING:
    import httpx2

MAX_RETRY_DELAY_SECONDS = 60
SERVER_KEY_VARIABLE = "SEARCHTUNE_API_KEY"  # read by searchtune's servers and their clients
REDACTION_PLACEHOLDER = "[key]"
_current_timeout: ContextVar[asyncio.Timeout | None] = ContextVar("current_timeout", default=None)


class RateLimiter:
    """Spaces requests evenly. The interval doubles after a rate-limit response, and decays after each success."""

    def __init__(self, requests_per_second: float | None) -> None:
        self._min_interval = 1 / requests_per_second if requests_per_second else 0.0
        self._interval = self._min_interval
        self._last_request_time = -math.inf
        self._last_backoff_time = -math.inf
        self._lock = asyncio.Lock()

    async def acquire(self) -> float:
        """Wait until a request may be sent, and return that monotonic time."""
        async with self._lock:
            while (delay := self._last_request_time + self._interval - time.monotonic()) > 0:
                await asyncio.sleep(delay)
            self._last_request_time = time.monotonic()
            return self._last_request_time

    def record_rejection(self, request_time: float) -> None:
        if request_time > self._last_backoff_time:  # requests sent at the old rate cause only one backoff
            self._interval = max(self._min_interval, min(2.0, max(0.01, 2 * self._interval)))
            self._last_backoff_time = time.monotonic()

    def record_success(self) -> None:
        self._interval = max(self._min_interval, 0.98 * self._interval)


@asynccontextmanager
async def enforce_timeout(seconds: float) -> AsyncIterator[None]:
    """Like `asyncio.timeout`, but the body can call `suspend_timeout` to exclude time spent queueing."""
    async with asyncio.timeout(seconds) as timeout:
        token = _current_timeout.set(timeout)
        try:
            yield
        finally:
            _current_timeout.reset(token)


@contextmanager
def suspend_timeout(default_seconds: float) -> Iterator[float]:
    """Suspend the enclosing `enforce_timeout`, and yield its remaining seconds for the caller to enforce."""
    timeout = _current_timeout.get()
    loop = asyncio.get_running_loop()
    if timeout is None or timeout.expired() or (deadline := timeout.when()) is None:
        yield default_seconds
        return
    remaining_seconds = deadline - loop.time()
    timeout.reschedule(None)
    try:
        yield remaining_seconds
    finally:
        with suppress(RuntimeError):  # this task has outlived the timeout's block
            timeout.reschedule(loop.time() + remaining_seconds)


async def call_with_retries[T](send_request: Callable[[], Awaitable[T]], max_attempts: int, initial_delay: float) -> T:
    """Retry on `TransientError`, after an exponential backoff or the service's Retry-After, whichever is longer."""
    import tenacity

    def compute_delay(state: tenacity.RetryCallState) -> float:
        assert state.outcome
        error = cast(TransientError, state.outcome.exception())
        # Jitter desynchronizes requests that were rejected together.
        backoff: float = initial_delay * 2 ** (state.attempt_number - 1) * random.uniform(0.5, 1)
        return min(MAX_RETRY_DELAY_SECONDS, max(error.retry_after_seconds or 0, backoff))

    async def attempt_request() -> T:  # tenacity would not await a lambda that returns a coroutine
        return await send_request()

    retrying = tenacity.AsyncRetrying(
        retry=tenacity.retry_if_exception_type(TransientError),
        stop=tenacity.stop_after_attempt(max_attempts),
        wait=compute_delay,
        reraise=True,
    )
    return await retrying(attempt_request)


def parse_retry_after(headers: Mapping[str, str]) -> float | None:
    """The requested delay in seconds, from a header in milliseconds, in seconds or with an HTTP date."""
    for name, seconds_per_unit in (("retry-after-ms", 1e-3), ("retry-after", 1)):
        with suppress(ValueError):
            return float(headers.get(name, "")) * seconds_per_unit
    with suppress(ValueError):
        return parsedate_to_datetime(headers.get("retry-after", "")).timestamp() - time.time()
    return None


def read_api_key(variable: str | None) -> str:
    return os.environ.get(variable or "", "").strip()


def build_auth_headers(key: str) -> dict[str, str]:
    return {"Authorization": f"Bearer {key}"} if key else {}


async def read_body(response: "httpx2.Response", max_bytes: int) -> bytes:
    """Read up to `max_bytes` of the decompressed body, without downloading or decompressing the rest."""
    body = bytearray()
    async for chunk in response.aiter_bytes():
        body += chunk
        if len(body) >= max_bytes:
            break
    return bytes(body[:max_bytes])


async def run_in_background[T](coroutine: Coroutine[Any, Any, T]) -> T:
    """Run on a process-wide loop, because callers' loops close after each batch and block while a model samples."""
    return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(coroutine, _get_background_loop(os.getpid())))


def redact_secrets(text: str, *secrets: str) -> str:
    """Replace each secret, of any length, also where JSON, URL or HTML escaping has changed its characters.

    Call it before truncating `text`, and never on a successful response: a short secret can equal an ordinary word."""
    longest_first = sorted(filter(None, secrets), key=len, reverse=True)
    patterns = ["".join(map(_build_character_pattern, secret)) for secret in longest_first]
    return re.sub("|".join(patterns), REDACTION_PLACEHOLDER, text) if patterns else text


@cache
def _get_background_loop(process_id: int) -> asyncio.AbstractEventLoop:
    """Cached by `process_id`, because the loop's thread does not survive a fork."""
    loop = asyncio.new_event_loop()
    loop.set_default_executor(ThreadPoolExecutor(64))  # I/O-bound: DNS lookups and user code
    loop.set_exception_handler(lambda *_: None)  # only errors of abandoned tasks reach this handler
    threading.Thread(target=loop.run_forever, name="searchtune-remote", daemon=True).start()
    return loop


def _build_character_pattern(character: str) -> str:
    if character.isascii() and character.isalnum():
        return character
    utf16_units = character.encode("utf-16-be", "surrogatepass").hex(" ", 2).split()
    escapes = [
        "".join(f"\\u{unit}" for unit in utf16_units),
        "".join(f"%{byte:02x}" for byte in character.encode(errors="surrogateescape")),
        f"&#{ord(character)};",
        f"&#x{ord(character):x};",
        html.escape(character),
        f"\\{character}",
        character,
    ]
    return f"(?i:{'|'.join(map(re.escape, sorted(set(escapes), key=len, reverse=True)))})"
