"""The built-in search providers: default settings, error patterns, and query and result transformations."""

import html
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from searchtune.search.ingest.passages import parse_passage
from searchtune.types import SearchResult


@dataclass(frozen=True)
class ProviderSpec:
    title: str
    defaults: dict[str, Any]
    """Default values of `BackendSettings`."""
    path: str = ""
    """Appended to a `url` that does not end with it."""
    max_results: int | None = None
    """The result limit at the list price. It is always requested in full, so that blocked results can be replaced."""
    priced_by: tuple[str, ...] = ()
    """Request fields that can raise the price."""
    auth_error_pattern: str = r"^40[13] "
    """Both error patterns match `STATUS BODY`, because providers' status codes alone are ambiguous."""
    credit_error_pattern: str = r"^402 "
    auth_error_hint: str = ""
    preprocess_query: Callable[[str], str] = str
    postprocess_result: Callable[[SearchResult], SearchResult] = lambda result: result


def _build_hosted_defaults(url: str, key_variable: str, price: float, requests_per_second: float) -> dict[str, Any]:
    return {
        "url": url,
        "key_variable": key_variable,
        "price": price,
        "requests_per_second": requests_per_second,
        "web": True,
    }


def _split_title_from_text(result: SearchResult) -> SearchResult:
    passage = parse_passage({"contents": result.text})
    return replace(result, title=passage.title, text=passage.text)


_ELASTICSEARCH = ProviderSpec(
    "Elasticsearch",
    {
        "price": 0,
        "key_prefix": "ApiKey",
        "request": {"size": "{count}", "query": {"multi_match": {"query": "{query}", "lenient": True}}},
        "fields": {
            "results": "hits.hits",
            "error": "error || timed_out || _shards.failed > `0`",  # partial results count as a failure
            "id": "_id",
            "title": "_source.title",
            "text": "_source.text || _source.content || _source.contents || _source.body",
            "url": "_source.url",
            "score": "_score",
        },
    },
    path="/_search",
)

PROVIDERS = {
    "perplexity": ProviderSpec(
        "Perplexity",
        _build_hosted_defaults(
            "https://api.perplexity.ai/search", "PERPLEXITY_API_KEY", price=5, requests_per_second=40
        )
        | {
            "request": {"query": "{query}", "max_results": "{count}", "max_tokens": 10240, "max_tokens_per_page": 512},
            "fields": {"text": "snippet"},
        },
        max_results=20,
        credit_error_pattern=r"^402 |insufficient_quota",
    ),
    "brave": ProviderSpec(
        "Brave",
        _build_hosted_defaults(
            "https://api.search.brave.com/res/v1/web/search", "BRAVE_API_KEY", price=5, requests_per_second=20
        )
        | {
            "key_header": "X-Subscription-Token",
            "method": "GET",
            "request": {"q": "{query}", "count": "{count}", "result_filter": "web"}
            | {"extra_snippets": True, "text_decorations": False},
            "fields": {"results": "web.results", "text": "[description, extra_snippets][]"},
        },
        max_results=20,
        auth_error_pattern=r"^40[13] |SUBSCRIPTION_TOKEN_INVALID",
        credit_error_pattern=r"^402 |QUOTA_LIMITED",
        preprocess_query=lambda query: " ".join(query.split()[:50])[:400],
        postprocess_result=lambda result: replace(
            result, title=html.unescape(result.title), text=html.unescape(result.text)
        ),
    ),
    "tavily": ProviderSpec(
        "Tavily",
        _build_hosted_defaults("https://api.tavily.com/search", "TAVILY_API_KEY", price=8, requests_per_second=1.6)
        | {
            "request": {"query": "{query}", "max_results": "{count}", "search_depth": "basic"},
            "fields": {"text": "content"},
        },
        max_results=20,
        priced_by=("search_depth", "auto_parameters"),
        credit_error_pattern=r"^(402|43[23]) ",
        preprocess_query=lambda query: query[:400],
    ),
    "serper": ProviderSpec(
        "Serper",
        _build_hosted_defaults("https://google.serper.dev/search", "SERPER_API_KEY", price=1, requests_per_second=40)
        | {
            "key_header": "X-API-KEY",
            "request": {"q": "{query}", "num": "{count}"},
            "fields": {"results": "organic", "text": "snippet", "url": "link"},
        },
        max_results=10,
        priced_by=("num",),
        credit_error_pattern=r'^402 |"Not enough credits',
    ),
    "exa": ProviderSpec(
        "Exa",
        _build_hosted_defaults("https://api.exa.ai/search", "EXA_API_KEY", price=7, requests_per_second=9)
        | {
            "key_header": "x-api-key",
            "request": {"query": "{query}", "numResults": "{count}", "contents": {"highlights": True}},
            "fields": {"id": "url", "text": "highlights || text"},
        },
        max_results=10,
        priced_by=("type", "numResults", "contents"),
    ),
    "searxng": ProviderSpec(
        "SearXNG",
        {
            "price": 0,
            "requests_per_second": 2,  # its upstream engines ban clients with high request rates
            "web": True,
            "method": "GET",
            "request": {"q": "{query}", "format": "json"},
            "fields": {"text": "content", "id": "url", "error": "error || (!results && unresponsive_engines)"},
        },
        path="/search",
        max_results=20,
        auth_error_hint="add `json` to `search.formats` in its settings.yml",
        # A word that starts with one of these is a command, which selects an engine or redirects.
        preprocess_query=lambda query: re.sub(r"(?<!\S)[!:<?]+", "", query),
    ),
    "search-r1": ProviderSpec(
        "a Search-R1 retrieval server",
        {
            "price": 0,
            # Without `return_scores`, the server unpacks its results incorrectly.
            "request": {"queries": ["{query}"], "topk": "{count}", "return_scores": True},
            "fields": {"results": "result[0]", "id": "document.id", "text": "document.contents"},
        },
        path="/retrieve",
        postprocess_result=_split_title_from_text,
    ),
    "elasticsearch": _ELASTICSEARCH,
    "opensearch": replace(
        _ELASTICSEARCH, title="OpenSearch", defaults=_ELASTICSEARCH.defaults | {"key_prefix": "Bearer"}
    ),
    "json": ProviderSpec("a JSON endpoint", {}),
}
