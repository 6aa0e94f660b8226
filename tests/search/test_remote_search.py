"""Remote search backends against loopback servers: provider contracts, caching, retries, spending and settings."""

import asyncio
import json
import logging
import re
import threading
import tomllib
from base64 import b64encode
from contextlib import ExitStack
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st

import searchtune
from searchtune import InputError, RunError, SearchResult
from searchtune.commands.loaders.search import (
    get_search_price,
    get_search_spending,
    open_search,
    resolve_search_settings,
)
from searchtune.commands.recipe.parsing import read_recipe
from searchtune.commands.recipe.plan import RecipePlan
from searchtune.search.base import SupportsPages
from searchtune.search.web import json_source
from searchtune.search.web.blocklist import BENCHMARK_SOURCES, BlockList
from searchtune.search.web.providers import PROVIDERS
from searchtune.search.web.remote_search import MAX_CONSECUTIVE_FAILURES
from searchtune.settings.agent import AgentSettings
from searchtune.settings.backend import BackendSettings
from searchtune.utils.errors import ServiceError
from searchtune.utils.http import enforce_timeout
from tests.support.commands import write_rows
from tests.support.fake_endpoint import DROP, HANG, FakeEndpoint, RawResponse, reply_in_sequence
from tests.support.fake_search import (
    CONTRACTS,
    KEY,
    TEXT,
    TITLE,
    URL,
    FakeSearchServer,
    build_serper_response,
    create_tls_context,
)
from tests.support.paths import ROOT

for_all_providers = pytest.mark.parametrize("name", CONTRACTS)


@pytest.fixture(autouse=True)
def cache_root(tmp_path, monkeypatch):
    monkeypatch.setattr("searchtune.search.web.remote_search.user_cache_path", lambda name: tmp_path / "home")
    monkeypatch.chdir(tmp_path)
    for contract in CONTRACTS.values():
        monkeypatch.setenv(contract.authentication[0] or "CUSTOM_KEY", KEY)
    return tmp_path / "home"


@pytest.fixture
def start_server():
    with ExitStack() as stack:
        yield lambda *replies: stack.enter_context(
            FakeSearchServer(replies[0] if callable(replies[0]) else reply_in_sequence(*replies))
        )


def open_backend(server, provider="serper", **settings):
    defaults = {"provider": provider, "url": server.url, "retry_seconds": 0, "attempts": 2, "requests_per_second": 1e4}
    return open_search(BackendSettings.parse(defaults | settings))


def run_search(remote_search, query="capital", count=3):
    return asyncio.run(remote_search.search(query, count))


def search_concurrently(remote_search, queries, timeout=30, all_submitted=None):
    """Return the results or the exception of every query. `all_submitted` is set once every search has started."""

    async def search_with_timeout(query):
        async with enforce_timeout(timeout):
            return await remote_search.search(query, 3)

    async def gather_searches():
        outcomes = asyncio.gather(*(search_with_timeout(str(query)) for query in queries), return_exceptions=True)
        if all_submitted:
            all_submitted.clear()
            asyncio.get_running_loop().call_soon(all_submitted.set)  # runs after the first step of every task
        return await outcomes

    return asyncio.run(gather_searches())


def respond_after(event, response):
    """Return a server script that blocks until `event` is set."""

    def wait_and_respond(request):
        assert event.wait(30)
        return response

    return wait_and_respond


def test_ask_uses_search_cache_only_if_configured(start_server, cache_root):
    server = start_server(build_serper_response())
    with FakeEndpoint(reply_in_sequence("Paris")) as endpoint:
        for cache_settings, expected_requests in (({}, 2), ({"cache_days": 1}, 3)):
            assert not (cache_root / "search" / "serper" / "cache.sqlite").exists()
            settings = BackendSettings.parse({"provider": "serper", "url": server.url} | cache_settings)
            for _ in range(2):
                searchtune.ask(
                    "Capital?",
                    "fake:m",
                    settings,
                    agent={"search_first": True},
                    grading=endpoint.get_service_settings(),
                )
            assert len(server.requests) == expected_requests


def test_every_builtin_provider_has_a_contract():
    assert {*CONTRACTS, "json"} == {*PROVIDERS}


@for_all_providers
def test_provider_request_and_response_match_contract(start_server, name):
    contract = CONTRACTS[name]
    variable, header, value = contract.authentication
    method, path, fields = contract.expected_request
    server = start_server(contract.rate_limit_error, contract.success_response, *contract.empty_responses)
    remote_search = open_backend(server, name, **({} if variable else {"key_variable": "CUSTOM_KEY"}))
    [result] = run_search(remote_search)
    assert (result.title, result.text, result.url) == (TITLE, TEXT, None if name == "search-r1" else URL)
    assert result.id == (URL if isinstance(remote_search, SupportsPages) else "7")
    _, request = server.requests
    assert (request.method, request.path, request.headers[header]) == (method, path, value)
    assert fields.items() <= request.body.items()
    assert [run_search(remote_search, f"nothing {number}") for number, _ in enumerate(contract.empty_responses)] == [
        []
    ] * len(contract.empty_responses)


@for_all_providers
def test_auth_and_credit_errors_are_fatal_without_retry(start_server, name):
    contract = CONTRACTS[name]
    server = start_server(contract.auth_error, *contract.credit_errors)
    remote_search = open_backend(server, name)
    for message in ["refused access", *["out of credit"] * len(contract.credit_errors)]:
        with pytest.raises(RunError, match=message):
            run_search(remote_search)
    assert len(server.requests) == 1 + len(contract.credit_errors)
    assert all(row["cost"] == 0 for row in get_search_spending(remote_search))


@for_all_providers
def test_failure_is_not_cached_or_returned_as_empty_results(start_server, name, tmp_path):
    contract = CONTRACTS[name]
    error_responses = [
        RawResponse("<html>Sign in</html>"),
        RawResponse('"ok"'),
        RawResponse({"error": "busy"}),
        RawResponse("Bad gateway", 502),
        DROP,
    ]
    error_responses += [
        RawResponse("{", headers={"Content-Length": 99}),
        RawResponse("{}", headers={"Content-Encoding": "gzip"}),
    ]
    error_responses += [RawResponse("[" * 100_000), contract.rate_limit_error]
    remote_search = open_backend(
        start_server(*error_responses, contract.success_response), name, attempts=1, cache=str(tmp_path)
    )
    for _ in error_responses:
        with pytest.raises(ServiceError):
            run_search(remote_search)
    assert run_search(remote_search)[0].text == TEXT


@pytest.mark.parametrize(
    ("name", "reply"),
    [
        ("searxng", {"results": [], "unresponsive_engines": [["duckduckgo", "timeout"]]}),
        ("opensearch", CONTRACTS["opensearch"].success_response | {"timed_out": True}),
        ("opensearch", CONTRACTS["opensearch"].success_response | {"_shards": {"failed": 1}}),
        ("opensearch", {"hits": {"hits": [{"_id": "1", "_source": {"prose": TEXT}}]}}),
        ("search-r1", {}),
        ("search-r1", {"result": [[{"document": {}}]]}),
    ],
)
def test_error_in_200_response_is_a_failure(start_server, name, reply):
    with pytest.raises(ServiceError):
        run_search(open_backend(start_server(reply), name))


def test_arbitrary_json_yields_results_or_service_error():
    keys = st.sampled_from(["results", "web", "hits", "result", "_source", "document", "contents", "title", "score"])
    leaves = st.none() | st.booleans() | st.floats() | st.integers() | st.sampled_from(["", "a\nb", "\ud800"])
    values = st.recursive(leaves, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(keys, inner, max_size=3))
    all_settings = [resolve_search_settings(f"{name}:http://127.0.0.1:1") for name in CONTRACTS]
    sources = [json_source.JsonSource(PROVIDERS[settings.provider], settings) for settings in all_settings]

    @given(values)
    def check_parsing(value):
        for source in sources:
            for reply in (value, {"results": [value], "result": [[value]], "hits": {"hits": [value]}}):
                try:
                    results = source._parse_results(reply)
                except ServiceError:
                    continue
                assert json.dumps([vars(result) for result in results], allow_nan=False, ensure_ascii=False).encode()

    check_parsing()


def test_queries_are_preprocessed_per_provider(start_server):
    server = start_server({})
    run_search(open_backend(server, "brave"), "word " * 60)
    run_search(open_backend(server, "searxng"), "!!g :fr C++ <3 a!b")
    assert [request.body["q"] for request in server.requests] == [" ".join(["word"] * 50), "g fr C++ 3 a!b"]


def test_identical_queries_are_coalesced_and_cached_across_restarts(start_server, cache_root):
    all_submitted = threading.Event()
    server = start_server(respond_after(all_submitted, build_serper_response()))
    outcomes = search_concurrently(open_backend(server), ["a  b", " a b"] * 4, all_submitted=all_submitted)
    assert outcomes == [[SearchResult(URL, TITLE, TEXT, URL)]] * 8
    restarted = open_backend(server)
    assert run_search(restarted, "a b", count=10)
    assert len(server.requests) == 1
    assert [(row["requests"], row["cost"]) for row in get_search_spending(restarted)] == [(1, 0.001)]
    assert not any(KEY.encode() in file.read_bytes() for file in cache_root.rglob("*") if file.is_file())
    search_concurrently(open_backend(server, cache_days=0), ["a b"] * 8, all_submitted=all_submitted)
    assert len(server.requests) == 2


def test_self_hosted_responses_are_coalesced_but_not_cached(start_server, cache_root):
    all_submitted = threading.Event()
    server = start_server(respond_after(all_submitted, CONTRACTS["opensearch"].success_response))
    remote_search = open_backend(server, "opensearch")
    for _ in range(2):
        search_concurrently(remote_search, ["a"] * 8, all_submitted=all_submitted)
    assert len(server.requests) == 2
    assert not cache_root.exists()


def test_offline_mode_needs_no_key_and_fails_on_cache_miss(start_server, monkeypatch):
    server = start_server(build_serper_response())
    online_search = open_backend(server)
    recorded_results = run_search(online_search)
    monkeypatch.delenv("SERPER_API_KEY")
    offline_search = open_backend(server, offline=True, cache_days=0)
    assert (run_search(offline_search), offline_search.name) == (recorded_results, online_search.name)
    with pytest.raises(RunError, match="the query 'new' is not in"):
        run_search(offline_search, "new")
    assert len(server.requests) == 1


def test_concurrent_searches_respect_spending_cap_and_log_spending(start_server, caplog):
    server = start_server(build_serper_response())
    with caplog.at_level(logging.INFO, "searchtune"):
        outcomes = search_concurrently(open_backend(server, price=1000), range(30))
    assert len(server.requests) == sum(isinstance(outcome, list) for outcome in outcomes) == 10
    assert "cap of $10; give" in str(outcomes[-1])
    assert isinstance(outcomes[-1], RunError)
    assert "has cost $9.000 of its cap of $10" in caplog.text
    search_concurrently(open_backend(server, price=1000, spending_cap=100), range(30))
    assert len(server.requests) == 30


def test_rate_limiter_wait_is_excluded_from_call_timeout(start_server):
    server = start_server(build_serper_response())
    remote_search = open_backend(server, requests_per_second=60, concurrency=4)
    assert all(isinstance(outcome, list) for outcome in search_concurrently(remote_search, range(120), timeout=1))
    assert server.requests[-1].time - server.requests[0].time > 1.5


def test_rate_limiter_adapts_to_429_responses(start_server):
    served_times = [0.0]

    def respond_with_rate_limit(request):
        if request.time - served_times[-1] < 0.02:
            return RawResponse("Slow down", 429)
        served_times.append(request.time)
        return build_serper_response()

    remote_search = open_backend(start_server(respond_with_rate_limit), attempts=12, retry_seconds=0.001)
    assert all(isinstance(outcome, list) for outcome in search_concurrently(remote_search, range(30)))


def test_backoff_is_exponential_and_honors_retry_after(start_server):
    server = start_server(
        RawResponse("", 429, {"Retry-After": 0.2}), RawResponse("", 429), RawResponse("", 503), build_serper_response()
    )
    assert run_search(open_backend(server, attempts=4, retry_seconds=0.05))
    delays = [later.time - earlier.time for earlier, later in pairwise(server.requests)]
    assert all(delay >= min_delay for delay, min_delay in zip(delays, (0.2, 0.05, 0.1), strict=True))


def test_timed_out_attempt_is_retried_within_call_timeout(start_server):
    assert run_search(open_backend(start_server(HANG, build_serper_response()), timeout_seconds=0.3, attempts=5))
    server = start_server(HANG)
    stalled_search = open_backend(server, timeout_seconds=0.2, attempts=50, cache="other")
    [outcome] = search_concurrently(stalled_search, ["a"], timeout=0.3)
    assert isinstance(outcome, TimeoutError)
    assert len(server.requests) <= 2
    assert get_search_spending(stalled_search)[0]["cost"] is None  # it may have been billed


def test_queued_searches_survive_server_restart(monkeypatch):
    with FakeSearchServer(reply_in_sequence(build_serper_response())) as first_server:
        remote_search = open_backend(first_server, attempts=8, retry_seconds=0.05)
        assert run_search(remote_search)

    failed_attempts = threading.Semaphore(0)
    send_request = json_source.JsonSource.send_request

    async def send_and_count_failures(*arguments):
        try:
            return await send_request(*arguments)
        except ServiceError:
            failed_attempts.release()
            raise

    monkeypatch.setattr(json_source.JsonSource, "send_request", send_and_count_failures)

    async def search_during_restart():
        pending_searches = asyncio.gather(*(remote_search.search(str(number), 3) for number in range(40)))
        for _ in range(40):
            assert await asyncio.to_thread(failed_attempts.acquire, timeout=30)
        with FakeSearchServer(reply_in_sequence(build_serper_response()), first_server.server_port):
            return await pending_searches

    assert all(asyncio.run(search_during_restart()))
    assert get_search_spending(remote_search)[0]["cost"] == 0.041


def test_outage_is_fatal_but_rejected_queries_are_not(start_server):
    remote_search = open_backend(
        start_server(
            *[RawResponse("Bad query", 400)] * 20,
            *[RawResponse("", 503)] * MAX_CONSECUTIVE_FAILURES,
            build_serper_response(),
        ),
        attempts=1,
        concurrency=1,
    )
    outcomes = search_concurrently(remote_search, range(20 + MAX_CONSECUTIVE_FAILURES + 1))
    assert [type(outcome) for outcome in outcomes] == [ServiceError] * (19 + MAX_CONSECUTIVE_FAILURES) + [
        RunError,
        list,
    ]
    assert "10 searches in a row have failed (HTTP 503" in str(outcomes[-2])


def test_redirect_and_oversized_response_are_rejected(start_server, monkeypatch):
    redirect_target = start_server(build_serper_response())
    with pytest.raises(RunError, match="check `url`"):
        run_search(open_backend(start_server(RawResponse("", 307, {"Location": redirect_target.url}))))
    assert not redirect_target.requests
    monkeypatch.setattr(json_source, "MAX_RESPONSE_BYTES", 50)
    with pytest.raises(ServiceError, match="is over"):
        run_search(open_backend(redirect_target))


def test_private_ca_is_trusted_only_with_ca_file(tmp_path):
    tls, certificate = create_tls_context(tmp_path)
    with FakeSearchServer(reply_in_sequence(build_serper_response()), tls=tls) as server:
        with pytest.raises(RunError, match="set `ca_file` to its CA certificate"):
            run_search(open_backend(server))
        assert not server.requests
        assert run_search(open_backend(server, ca_file=str(certificate)))


def test_api_key_in_error_response_is_redacted(start_server, caplog):
    remote_search = open_backend(start_server(RawResponse(f"Bad request from {KEY}", 400), build_serper_response()))
    with pytest.raises(ServiceError, match=r"from \[key\]"):
        run_search(remote_search)
    assert "Bad request" in caplog.text
    assert KEY not in caplog.text
    assert run_search(remote_search)


def test_block_list_filters_fresh_and_cached_results(start_server):
    benchmark_url = "https://huggingface.co/datasets/a/b"
    spam_url = "https://www.spam.test/x"
    server = start_server(build_serper_response(benchmark_url, spam_url, URL, URL))
    assert [result.url for result in run_search(open_backend(server, block_benchmarks=False))] == [
        benchmark_url,
        spam_url,
        URL,
    ]
    assert [result.url for result in run_search(open_backend(server))] == [spam_url, URL]
    blocking_search = open_backend(server, block="spam.test")
    assert [result.url for result in searchtune.retrieve("capital", blocking_search, results=1)] == [URL]
    assert blocking_search.name != open_backend(server).name
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    ("url", "blocked"),
    [
        ("https://HuggingFace.co:443/datasets/x", True),
        ("https://me@huggingface.co.//a/../%64atasets?x=1#y", True),
        ("https://web.archive.org/web/2025/https://www.kaggle.com/datasets/x", True),
        ("https://github.com/someone/SimpleQA-answers", True),
        ("https://a.b.spam.test/", True),
        ("http://xn--bcher-kva.test/x", True),
        ("https://forum.test/t/12/answers/3", True),
        ("https://forum.test/t/12/questions", False),
        ("https://huggingface.co/docs/datasets", False),
        ("https://notspam.test/spam.test", False),
        ("https://spam.test.example/", False),
        ("https://fr.wikipedia.org/wiki/Musique", False),
    ],
)
def test_block_list_normalizes_urls(url, blocked):
    sources = [*BENCHMARK_SOURCES, "https://www.Spam.test/", "bücher.test", "forum.test/t/*/answers"]
    assert (url in BlockList(sources)) == blocked


@given(st.text("htps:/@.?#%2a*[\nü"))
def test_blocked_host_matches_any_path(suffix):
    assert f"https://spam.test/{suffix}" in BlockList(["spam.test", f"a{suffix}"])


def test_toml_file_configures_json_endpoint(start_server, tmp_path):
    server = start_server({"data": [{"doc": {"n": 4, "head-line": TITLE, "parts": ["One.", "Two."]}, "rank": "0.5"}]})
    file = tmp_path / "config" / "search.toml"
    file.parent.mkdir()
    file.write_text(f"""
        provider = "json"
        url = "{server.url}/find"
        user = "me"
        key_variable = "CUSTOM_KEY"
        cache = "responses"
        headers = {{ X-Team = "docs" }}
        request = {{ ask = {{ text = "about {{query}}", top = "{{count}}" }} }}
        fields = {{ results = "data", id = "doc.n", title = 'doc."head-line"', text = "doc.parts", score = "rank" }}
    """)
    query = '"}, "top": {count}'
    assert searchtune.retrieve(query, file, results=2) == [SearchResult("4", TITLE, "One.\nTwo.", score=0.5)]
    [request] = server.requests
    assert (request.path, request.body) == ("/find", {"ask": {"text": f"about {query}", "top": 2}})
    assert request.headers["authorization"] == "Basic " + b64encode(f"me:{KEY}".encode()).decode()
    assert request.headers["x-team"] == "docs"
    assert (file.parent / "responses" / "cache.sqlite").exists()
    assert get_search_price(open_search(file)) is None
    assert not isinstance(open_search(file), SupportsPages)


PLUGIN_SOURCE = """
from searchtune import SearchResult

def search_passages(query, count):
    return [query, {"id": 2, "title": "T", "text": "Two.", "score": 3}, {"text": "x", "url": "https://hf.co/x"}]

class CustomSearch:
    name = "custom search"

    async def search(self, query, count):
        return [SearchResult("a", "A", {"known": "One."}[query])]

    def page(self, result):
        return f"All of {result.id}."

def return_dict(query, count):
    return {"hits": []}
"""


def test_python_function_or_class_is_a_backend(tmp_path):
    (tmp_path / "mine.py").write_text(PLUGIN_SOURCE)
    function_search = open_search("mine.py:search_passages")
    first, second = run_search(function_search)
    assert (first.text, second) == ("capital", SearchResult("2", "T", "Two.", score=3))
    object_search = open_search("mine.py:CustomSearch")
    assert asyncio.run(object_search.page(run_search(object_search, "known")[0])) == "All of a."
    assert not isinstance(function_search, SupportsPages)
    with pytest.raises(ServiceError, match=r"custom search: KeyError at mine\.py, line 11"):
        run_search(object_search)
    with pytest.raises(RunError, match="must return a list"):
        run_search(open_search("mine.py:return_dict"))
    (tmp_path / "mine.py").write_text(PLUGIN_SOURCE + "# edited")
    assert open_search("mine.py:search_passages").name != function_search.name


@pytest.mark.parametrize(
    ("description", "message"),
    [
        ("brave", "environment variable BRAVE_API_KEY"),
        ("bravo", "the nearest is `brave`"),
        ("opensearch", "needs its server's address"),
        ("search-r1:host:8000", "http://HOST:PORT"),
        ("search-r1:http://me:hunter2@host", "no password"),
        ("http://127.0.0.1:1", "kind of server"),
        ("absent.toml", "No such file"),
        ("no_such_module:thing", "cannot be loaded"),
        ('provider = "bing"', "must be module:object or one of: perplexity"),
        ('provider = "exa"\nspending_limit = 1', "the nearest is `spending_cap`"),
        ('provider = "exa"\nkey_variable = "hunter2-abc"', "not the key itself"),
        ('provider = "exa"\nheaders.X-Api-Key = "hunter2"', "settings are saved"),
        ('provider = "exa"\nfields.text = "a b"', "not a JMESPath"),
        ('provider = "exa"\nblock = "a.test, b.test"', "not one site"),
        ('provider = "exa"\nca_file = "absent.pem"', "not a CA certificate file"),
        ('provider = "tavily"\nrequest.search_depth = "advanced"', "set `price` too"),
        ('provider = "json"\nurl = "http://127.0.0.1:1"', "with `{query}` in it"),
        ('provider = "opensearch"\nurl = "http://127.0.0.1:1"\nuser = "me"', "needs `key_variable`"),
        ('provider = "opensearch"\nurl = "http://127.0.0.1:1"\noffline = true', "needs the `cache`"),
        ('provider = "json:loads"\nspending_cap = 1', "without a `price`"),
        ('provider = "json:loads"\nuser = "me"', "no effect"),
        ('offline = true\n[search]\nprovider = "exa"', "move `offline`"),
    ],
)
def test_invalid_backend_settings_are_rejected(description, message, tmp_path, monkeypatch, cache_root):
    monkeypatch.delenv("BRAVE_API_KEY")
    if "=" in description:
        (tmp_path / "s.toml").write_text(description)
    with pytest.raises(InputError, match=message) as error:
        open_search("s.toml" if "=" in description else description)
    assert "hunter2" not in str(error.value)
    assert not cache_root.exists()


def test_directory_takes_precedence_over_provider_name(tmp_path):
    assert get_search_price(open_search("Brave")) == 5
    searchtune.index(write_rows(tmp_path / "p.jsonl", [{"text": "A capital."}]), "brave")
    assert get_search_price(open_search("brave")) == 0


def write_recipe(directory, model, table):
    write_rows(directory / "tasks.jsonl", [{"question": "Colour 7?", "answers": ["red"]}])
    data = '[data]\ntrain = "tasks.jsonl"\ntest = "tasks.jsonl"'
    file = directory / "recipe.toml"
    file.write_text(f'model = "{model}"\nstages = ["eval"]\neval.temperature = 0\n{data}\n{table}')
    return file


def test_recipe_search_table_works_in_dry_run_pilot_and_run(toy, start_server, tmp_path, monkeypatch):
    server = start_server({"organic": [{"title": "colour", "link": URL, "snippet": "red"}]})
    file = write_recipe(
        tmp_path, toy.model, f'[search]\nprovider = "serper"\nurl = "{server.url}"\ncache = "responses"'
    )
    plan = searchtune.dry_run(file)
    assert (plan["recipients"], plan["problems"]) == ({server.url: ["search"]}, [])
    assert plan["settings"]["search"]["cache"] == str(tmp_path / "responses")
    assert searchtune.pilot(file, tmp_path / "run")["stages"]["eval"]["dollars"] == pytest.approx(0.001)
    assert [request.body["q"] for request in server.requests] == ["test", "colour"]

    monkeypatch.delenv("SERPER_API_KEY")
    assert "SERPER_API_KEY" in searchtune.dry_run(file)["problems"][0]
    with pytest.raises(InputError, match="SERPER_API_KEY"):
        searchtune.run(file, tmp_path / "run", {"stages": ["sft", "eval"]})
    assert not (tmp_path / "run" / "sft").exists()
    summary = searchtune.run(file, tmp_path / "replay", {"search.offline": True})
    assert "Serper" in summary["method"]["search"]
    assert len(server.requests) == 2
    assert not RecipePlan(read_recipe(file, {"search.offline": True}), tmp_path).list_recipients()


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ("", "needs `data.passages`, `data.search` or"),
        ('search = "exa"\n[search]\nprovider = "exa"', "only one of them"),
        ('search = "searxng:http://me:pw@host"', "cannot contain a password"),
        ('[search]\nprovider = "exa"\nblocks = []', "the nearest is `block`"),
    ],
)
def test_recipe_requires_exactly_one_valid_search(tmp_path, table, message):
    with pytest.raises(InputError, match=message):
        read_recipe(write_recipe(tmp_path, "m", table))


def test_docs_cover_every_setting_and_toml_examples_are_valid(tmp_path):
    page = (ROOT / "docs" / "search.md").read_text()
    assert not [key for key in BackendSettings.get_dotted_keys() if not re.search(rf"[`.]{key.split('.')[-1]}`", page)]
    providers = []
    for example in re.findall(r"(?s)```toml\n(.*?)```", page):
        if example.startswith("[agent]"):
            AgentSettings.parse(tomllib.loads(example)["agent"])
            continue
        file = tmp_path / "s.toml"
        file.write_text(example if "provider" in example else f'provider = "exa"\n{example}')
        providers.append(resolve_search_settings(file).provider)
    assert providers == ["brave", "exa", "elasticsearch", "json"]
    assert resolve_search_settings(ROOT / "recipes" / "web-search.toml").provider == "perplexity"
    assert read_recipe(ROOT / "recipes" / "web-search.toml").search.spending_cap == 50
