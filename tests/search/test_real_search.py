"""Integration tests against real search servers, skipped unless environment variables specify them.

SEARCHTUNE_TEST_OPENSEARCH is the URL of an OpenSearch or Elasticsearch server without authentication, on which an index
is created and deleted. SEARCHTUNE_TEST_SEARXNG is the URL of a SearXNG with JSON output, whose engines find "Paris".
"""

import asyncio
import os
import uuid

import httpx2
import pytest

import searchtune
from searchtune.commands.loaders.search import open_search
from searchtune.settings.backend import BackendSettings
from searchtune.utils.errors import ServiceError

DOCUMENTS = {
    "p": {"title": "Paris", "text": "The capital of France.", "year": 508},
    "r": {"title": "Rome", "text": "The capital of Italy.", "notes": {"long": "Seven hills."}},
    "t": {"title": "東京", "content": "日本の首都", "url": "https://site.test/tokyo"},
}


def get_server_url(variable):
    return os.environ.get(variable) or pytest.skip(f"{variable} is not set")


def open_backend(provider, url, **settings):
    return open_search(BackendSettings.parse({"provider": provider, "url": url} | settings))


@pytest.fixture(scope="module")
def index_url():
    url = f"{get_server_url('SEARCHTUNE_TEST_OPENSEARCH')}/searchtune-test-{uuid.uuid4().hex}"
    for name, document in DOCUMENTS.items():
        httpx2.put(f"{url}/_doc/{name}?refresh=true", json=document, timeout=60).raise_for_status()
    yield url
    httpx2.delete(url, timeout=60)


@pytest.mark.parametrize("provider", ["opensearch", "elasticsearch"])
def test_default_request_searches_every_field(index_url, provider):
    def retrieve_fields(query):
        return [
            (result.id, result.title, result.text) for result in searchtune.retrieve(query, f"{provider}:{index_url}")
        ]

    assert retrieve_fields('capital of "France (') == [
        ("p", "Paris", "The capital of France."),
        ("r", "Rome", "The capital of Italy."),
    ]
    assert retrieve_fields("首都") == [("t", "東京", "日本の首都")]
    assert retrieve_fields("zebra") == []


def test_custom_request_and_field_map_and_their_errors(index_url):
    settings = {"request": {"query": {"match": {"notes.long": "{query}"}}}, "fields": {"text": "_source.notes.long"}}
    assert [
        result.text for result in asyncio.run(open_backend("opensearch", index_url, **settings).search("hills", 3))
    ] == ["Seven hills."]
    with pytest.raises(ServiceError, match="parsing_exception"):
        asyncio.run(open_backend("opensearch", index_url, request={"query": {"mach": "{query}"}}).search("hills", 3))
    with pytest.raises(searchtune.RunError, match="index_not_found"):
        searchtune.retrieve("hills", f"opensearch:{index_url}-absent")


@pytest.mark.parametrize("query", ["Paris", "!!g Paris"])
def test_searxng_returns_results(query, tmp_path):
    results = searchtune.retrieve(
        query, open_backend("searxng", get_server_url("SEARCHTUNE_TEST_SEARXNG"), cache=str(tmp_path))
    )
    assert any("Paris" in result.title and result.text and result.url for result in results)
