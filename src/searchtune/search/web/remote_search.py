"""The logic shared by all remote backends: caching, URL blocking, rate limiting, retries and the spending cap."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any, Protocol

from platformdirs import user_cache_path

from searchtune.search.web.blocklist import BENCHMARK_SOURCES, BlockList
from searchtune.search.web.page_reader import PageReader
from searchtune.search.web.providers import PROVIDERS
from searchtune.settings.agent import AgentSettings
from searchtune.settings.backend import DEFAULT_CACHE_DAYS, DEFAULT_SPENDING_CAP, BackendSettings
from searchtune.types import Row, SearchResult
from searchtune.utils.cache import Cache
from searchtune.utils.errors import (
    InvalidQueryError,
    RateLimitError,
    RequestTimeoutError,
    RunError,
    ServiceError,
    TransientError,
)
from searchtune.utils.files import compute_fingerprint
from searchtune.utils.http import RateLimiter, call_with_retries, run_in_background, suspend_timeout
from searchtune.utils.logging import logger
from searchtune.utils.spending import RequestCharge, SpendingLedger

MAX_CONSECUTIVE_FAILURES = 10
"""The job stops once this many consecutive searches have exhausted their retries."""
_DEFAULT_CALL_SECONDS = AgentSettings().call_seconds
_SECONDS_PER_DAY = 86400


class SearchSource(Protocol):
    """Sends single requests for `RemoteSearch`."""

    @property
    def title(self) -> str: ...

    @property
    def identity(self) -> Any:
        """The configuration that determines the results, apart from the query."""

    def build_request(self, query: str, count: int) -> Row:
        """The request is also the cache key, so it must contain no secret."""

    async def send_request(self, request: Row, bill: RequestCharge) -> list[SearchResult]:
        """Make one attempt. Set `bill.dollars` to 0 if a failure was certainly not billed."""


def get_search_cache_directory(settings: BackendSettings) -> Path:
    name = settings.provider if settings.provider in PROVIDERS else f"code-{compute_fingerprint(settings.provider)}"
    return Path(settings.cache or user_cache_path("searchtune") / "search" / name).expanduser()


class RemoteSearch:
    def __init__(self, source: SearchSource, settings: BackendSettings, use_cache: bool) -> None:
        """Sends no request and writes no file."""
        self.name = (
            f"{source.title} ({compute_fingerprint([source.identity, settings.block, settings.block_benchmarks])[:8]})"
        )
        self.price = settings.price
        """Dollars per 1,000 searches, if known."""
        self._source = source
        self._settings = settings
        self._block_list = BlockList([*settings.block, *(BENCHMARK_SOURCES if settings.block_benchmarks else ())])
        self._cache_directory = get_search_cache_directory(settings)
        self._cache = Cache(self._cache_directory if use_cache else None)
        self._spending_cap = DEFAULT_SPENDING_CAP if settings.spending_cap is None else settings.spending_cap
        cap_hint = f'give `provider = "{settings.provider}"` and a higher `spending_cap` in a --search file or [search]'
        self._ledger = SpendingLedger(self._cache_directory, self._spending_cap, cap_hint)
        self._semaphore = asyncio.Semaphore(settings.concurrency)
        self._rate_limiter = RateLimiter(settings.requests_per_second)
        self._consecutive_failures = 0
        self._has_succeeded = False
        self._logged_error_types: set[type] = set()
        self._logged_spending_decile = -1

    async def search(self, query: str, count: int) -> list[SearchResult]:
        request = self._source.build_request(" ".join(query.encode(errors="replace").decode().split()), count)

        async def fetch_results(remaining_seconds: float) -> Row:
            if self._settings.offline:
                raise RunError(f"`offline` is set, and the query {query[:80]!r} is not in {self._cache_directory}")
            return {"results": [asdict(result) for result in await self._send_with_retries(request, remaining_seconds)]}

        response = await self._fetch_cached(["search", request], fetch_results)
        results_by_id: dict[str, SearchResult] = {}
        for row in response["results"]:
            # Filtered after the cache, so that a changed block list applies to cached responses too.
            if not (row["url"] and row["url"] in self._block_list):
                results_by_id.setdefault(row["id"], SearchResult(**row))
        return list(results_by_id.values())[:count]

    def get_spending(self) -> list[Row]:
        """Return the ledger's totals, over all jobs that share the cache directory."""
        return self._ledger.get_totals() if self.price else []

    async def _fetch_cached(self, key: Any, fetch_response: Callable[[float], Awaitable[Row]]) -> Row:
        """On a cache miss, call `fetch_response` with the remaining seconds of the tool call's timeout."""
        cache_days = DEFAULT_CACHE_DAYS if self._settings.cache_days is None else self._settings.cache_days
        min_timestamp = 0 if self._settings.offline else time.time() - cache_days * _SECONDS_PER_DAY
        with suspend_timeout(_DEFAULT_CALL_SECONDS) as remaining_seconds:

            async def fetch_with_timestamp() -> Row:
                return await fetch_response(remaining_seconds) | {"time": time.time()}

            return await run_in_background(
                self._cache.get_or_compute(
                    key, fetch_with_timestamp, lambda response: response["time"] >= min_timestamp
                )
            )

    async def _send_with_retries(self, request: Row, remaining_seconds: float) -> list[SearchResult]:
        """Only time in flight counts against `remaining_seconds`, not queueing or backoff."""
        settings = self._settings

        async def send_once() -> list[SearchResult]:
            nonlocal remaining_seconds
            acquired_time = await self._rate_limiter.acquire()
            async with self._charge_request() as bill:
                start_time = time.monotonic()
                timeout = min(remaining_seconds, settings.timeout_seconds)
                try:
                    results = await asyncio.wait_for(self._source.send_request(request, bill), timeout)
                except RateLimitError:
                    self._rate_limiter.record_rejection(acquired_time)
                    raise
                except ServiceError as error:
                    self._log_error_once(error)
                    raise
                except TimeoutError:
                    error_class = RequestTimeoutError if timeout == remaining_seconds else TransientError
                    raise error_class("the request timed out") from None
                finally:
                    remaining_seconds -= time.monotonic() - start_time
                bill.dollars = (self.price or 0) / 1000
            self._rate_limiter.record_success()
            return results

        # The semaphore stays acquired between attempts, so that queued searches survive a server restart.
        async with self._semaphore:
            try:
                results = await call_with_retries(send_once, settings.attempts, settings.retry_seconds)
            except ServiceError as error:
                raise self._record_failure(error) from error.__cause__
        self._consecutive_failures = 0
        self._has_succeeded = True
        return results

    def _log_error_once(self, error: ServiceError) -> None:
        """Log once per error type, because the agent loop does not log error messages."""
        if type(error) not in self._logged_error_types:
            self._logged_error_types.add(type(error))
            will_retry = isinstance(error, TransientError) and self._settings.attempts > 1
            retry_note = ", and will be retried" if will_retry else ""
            logger.warning(f"A search failed at {self._source.title}{retry_note}: {error}")

    def _record_failure(self, error: ServiceError) -> Exception:
        """Count a search that has failed all attempts, and return the exception to raise."""
        title = self._source.title
        if isinstance(error, TransientError | RequestTimeoutError):  # a rejected query is no evidence of an outage
            self._consecutive_failures += 1
            if self._consecutive_failures >= MAX_CONSECUTIVE_FAILURES:
                return RunError(
                    f"{title}: {self._consecutive_failures} searches in a row have failed ({error}); "
                    "once it works, run the same command to resume"
                )
        # Until a search succeeds, a rejection may be caused by the settings, and must not penalize the policy.
        if isinstance(error, InvalidQueryError) and self._has_succeeded:
            return InvalidQueryError(f"{title}: {error}")
        error_class = RequestTimeoutError if isinstance(error, RequestTimeoutError) else ServiceError
        return error_class(f"{title}: {error}")

    @asynccontextmanager
    async def _charge_request(self) -> AsyncIterator[RequestCharge]:
        if not self.price:
            yield RequestCharge()
            return
        async with self._ledger.track_request(f"search at {self._source.title}", self.price / 1000) as bill:
            spent_dollars = sum(row["at_most"] or 0 for row in self.get_spending())
            decile = int(10 * spent_dollars / max(self._spending_cap, spent_dollars, 1e-9))
            if decile > self._logged_spending_decile:
                self._logged_spending_decile = decile
                logger.info(
                    f"Search at {self._source.title}, at ${self.price:g} per 1,000, has cost ${spent_dollars:,.3f} of "
                    f"its cap of ${self._spending_cap:,g}, over all jobs that use {self._cache_directory}"
                )
            yield bill


class PagedSearch(RemoteSearch):
    """A remote backend that supports `open_page`, through `read_page` or else by fetching the result's URL."""

    def __init__(
        self,
        source: SearchSource,
        settings: BackendSettings,
        use_cache: bool,
        read_page: Callable[[SearchResult], Awaitable[str]] | None = None,
    ) -> None:
        super().__init__(source, settings, use_cache)
        self._read_page = read_page
        self._page_reader = PageReader(self._block_list)
        self._page_semaphore = asyncio.Semaphore(settings.concurrency)

    async def page(self, result: SearchResult) -> str:
        """Return "" for a missing, forbidden or non-text page. Those are normal on the web, so they are no failure."""

        async def fetch_with_timeout(remaining_seconds: float) -> Row:
            if self._settings.offline:  # only failures are uncached, so this replays the recorded failure
                raise ServiceError(f"`offline` is set, and this page is not in {self._cache_directory}")
            async with self._page_semaphore:
                timeout = min(remaining_seconds, self._settings.timeout_seconds)
                try:
                    return await asyncio.wait_for(self._fetch_page(result), timeout)
                except TimeoutError:
                    raise RequestTimeoutError("the page request timed out") from None

        if result.url and result.url in self._block_list:
            return ""
        page_key = [self._source.identity, result.id] if self._read_page else result.url
        page = await self._fetch_cached(["page", page_key], fetch_with_timeout)
        return "" if any(url in self._block_list for url in page["route"]) else str(page["text"])

    async def _fetch_page(self, result: SearchResult) -> Row:
        if self._read_page:
            return {"text": await self._read_page(result), "route": []}
        return asdict(await self._page_reader.fetch_page(result.url or ""))
