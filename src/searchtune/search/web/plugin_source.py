"""Adapts a user's Python function or object to `SearchSource`."""

import asyncio
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

from searchtune.search.ingest.passages import parse_passage
from searchtune.types import Row, SearchResult
from searchtune.utils.errors import InputError, InvalidQueryError, RunError, ServiceError, TransientError
from searchtune.utils.outages import describe_error, is_invalid_query, is_outage
from searchtune.utils.plugins import await_if_needed, load_plugin
from searchtune.utils.spending import RequestCharge


class PluginSource:
    """Wraps a function `(query, count)`, or an object with such a `search` method and optional `name` and `page`."""

    def __init__(self, path: str) -> None:
        plugin = load_plugin(path)
        self._search_function = getattr(plugin.value, "search", plugin.value)
        if not callable(self._search_function):
            raise InputError(
                f"{path}: is neither a function of (query, count) nor an object with such a `search` method"
            )
        self.title = str(getattr(plugin.value, "name", plugin.name))
        self.identity = [self.title, plugin.name, plugin.version]
        self.has_pages = hasattr(plugin.value, "page")
        self._plugin_object = plugin.value

    def build_request(self, query: str, count: int) -> Row:
        return {"code": self.identity, "query": query, "count": count}

    async def send_request(self, request: Row, bill: RequestCharge) -> list[SearchResult]:
        hits = await _call_plugin(self._search_function, request["query"], request["count"])
        try:
            if isinstance(hits, str | Mapping) or not isinstance(hits, Iterable):
                raise InputError(f"it returned a {type(hits).__name__}")
            return [_parse_result(hit) for hit in hits]
        except (ValueError, TypeError) as error:
            raise RunError(f"{self.title} must return a list of results, dicts or strings: {error}") from None

    async def page(self, result: SearchResult) -> str:
        return str(await _call_plugin(self._plugin_object.page, result) or "")


async def _call_plugin(function: Callable[..., Any], *arguments: Any) -> Any:
    """Runs in a thread, because a synchronous function may block."""
    try:
        return await await_if_needed(await asyncio.to_thread(function, *arguments))
    except (RunError, ServiceError):
        raise
    except Exception as error:
        plugin_file = getattr(getattr(function, "__code__", None), "co_filename", None)
        message = describe_error(error, plugin_file)
        if is_outage(error):
            raise TransientError(message) from error
        if is_invalid_query(error):
            raise InvalidQueryError(message) from error
        raise ServiceError(message) from error


def _parse_result(hit: Any) -> SearchResult:
    if isinstance(hit, SearchResult):
        return replace(hit, id=str(hit.id), score=float(hit.score))  # these may be numpy scalars
    row = {"text": hit} if isinstance(hit, str) else dict(hit)
    score = float(row.get("score") or 0)
    return replace(parse_passage(row), score=score)
