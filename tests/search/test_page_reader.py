"""Fetching web pages. Host names resolve through a table, and every connection goes to a loopback server."""

import asyncio
import gzip
import json
import ssl
import tracemalloc
from types import SimpleNamespace

import httpx2
import pytest

import searchtune
from searchtune import SearchResult
from searchtune.commands.loaders.search import open_search
from searchtune.search.web import page_reader
from searchtune.settings.backend import BackendSettings
from searchtune.utils.errors import ServiceError
from tests.support.fake_endpoint import DROP, HANG, FakeEndpoint, RawResponse, make_completion, reply_in_sequence
from tests.support.fake_search import KEY, FakeSearchServer, build_serper_response, create_tls_context

PUBLIC_IPV4 = "11.0.0.1"
PUBLIC_IPV6 = "2a00::1"
PRIVATE_IPV4 = "10.0.0.1"
HTML_HEADERS = {"Content-Type": "text/html"}
PAGE_RESPONSE = RawResponse(
    "<title>T</title><nav>Menu</nav><p>All of it.</p><script>x()</script>", headers=HTML_HEADERS
)


def build_redirect(location):
    return RawResponse("", 302, {"Location": location, "Set-Cookie": "seen=1"})


def read_page(search, url="http://site.test/a"):
    return asyncio.run(search.page(SearchResult(url, "T", "Some of it.", url)))


@pytest.fixture
def open_backend(tmp_path, monkeypatch):
    monkeypatch.setenv("EXA_API_KEY", KEY)
    defaults = {"provider": "exa", "url": "http://127.0.0.1:1", "cache": str(tmp_path)}
    return lambda **settings: open_search(BackendSettings.parse(defaults | settings))


@pytest.fixture
def fake_web(monkeypatch):
    """`connections` records (IP address, Host header, SNI name) before each request is rerouted to loopback."""
    dns_table = {
        "site.test": [PUBLIC_IPV4],
        "other.test": [PUBLIC_IPV6],
        "inner.test": [PRIVATE_IPV4],
        "both.test": [PUBLIC_IPV4, PRIVATE_IPV4],
    }
    with FakeSearchServer(reply_in_sequence(PAGE_RESPONSE)) as server:
        state = SimpleNamespace(server=server, dns_table=dns_table, connections=[], refused_addresses=[])

        async def resolve_host(host):
            return dns_table.get(host, [host])

        class LoopbackTransport(httpx2.AsyncHTTPTransport):
            async def handle_async_request(self, request):
                state.connections.append(
                    (request.url.host, request.headers["host"], request.extensions["sni_hostname"])
                )
                if request.url.host in state.refused_addresses:
                    raise httpx2.ConnectError("refused")
                request.url = request.url.copy_with(scheme="http", host="127.0.0.1", port=server.server_port)
                return await super().handle_async_request(request)

        monkeypatch.setattr(page_reader, "resolve_host", resolve_host)
        monkeypatch.setattr(page_reader.PageReader, "_transport", LoopbackTransport(verify=False))
        yield state


def test_page_fetch_follows_redirects_without_key_or_cookie_and_is_cached(fake_web, open_backend):
    fake_web.server.script = reply_in_sequence(
        build_redirect("/b"), build_redirect("https://other.test:8443/c"), PAGE_RESPONSE
    )
    assert read_page(open_backend()) == "All of it."
    assert fake_web.connections == [(PUBLIC_IPV4, "site.test", "site.test")] * 2 + [
        (PUBLIC_IPV6, "other.test:8443", "other.test")
    ]
    assert [request.path for request in fake_web.server.requests] == ["/a", "/b", "/c"]
    assert {*fake_web.server.requests[1].headers} == {"host", "user-agent", "accept", "accept-encoding"}
    assert read_page(open_backend()) == read_page(open_backend(offline=True)) == "All of it."
    assert read_page(open_backend(block="other.test")) == ""
    with pytest.raises(ServiceError, match="offline"):
        read_page(open_backend(offline=True), "http://site.test/new")
    assert len(fake_web.connections) == 3


def test_agent_opens_only_the_public_search_result(fake_web, open_backend, monkeypatch):
    def build_tool_call_completion(name, **arguments):
        return make_completion(None, tool_calls=[{"function": {"name": name, "arguments": json.dumps(arguments)}}])

    turns = [
        build_tool_call_completion("search_web", query="capital"),
        build_tool_call_completion("open_page", result=1),
        build_tool_call_completion("open_page", result=2),
    ]
    search_response = build_serper_response("http://site.test/a", "http://inner.test/b")
    monkeypatch.setenv("SERPER_API_KEY", KEY)
    with (
        FakeSearchServer(reply_in_sequence(search_response)) as provider,
        FakeEndpoint(reply_in_sequence(*turns, make_completion("Answer: Paris"))) as model,
    ):
        search = open_backend(provider="serper", url=provider.url)
        agent = {"open_page": True, "result_template": "[{rank}] {text}"}
        grading = {"endpoints": {"fake": {"url": model.url}}}
        episode = searchtune.ask("Which city?", "fake:m", search, agent=agent, grading=grading)
    assert [message["content"] for message in model.requests[-1]["messages"] if message["role"] == "tool"] == [
        "[1] The capital of France.\n[2] The capital of France.",
        "Paris (part 1 of 1): All of it.",
        "Paris (part 1 of 1): The capital of France.",
    ]
    assert (episode.response, episode.calls, episode.invalid_calls, episode.failures) == ("Answer: Paris", 3, 0, 0)
    [search_request] = provider.requests
    [page_request] = fake_web.server.requests
    assert (search_request.body["q"], page_request.path) == ("capital", "/a")
    assert KEY not in page_request.headers.values()


@pytest.mark.parametrize(
    "url",
    [
        "http://inner.test/",
        "http://both.test/",
        "http://127.0.0.1/",
        "http://[::1]/",
        "http://me:pw@site.test/",
        "http://site.test:99999/",
        "http://spam.test/",
        "http://[",
        "ftp://site.test/",
        "file:///notes.txt",
    ],
)
def test_forbidden_url_is_never_requested_directly_or_by_redirect(fake_web, open_backend, url):
    fake_web.dns_table["spam.test"] = [PUBLIC_IPV4]
    fake_web.server.script = reply_in_sequence(build_redirect(url), PAGE_RESPONSE)
    assert read_page(open_backend(block="spam.test"), url) == ""
    assert not fake_web.connections
    assert read_page(open_backend(block="spam.test")) == ""
    assert len(fake_web.connections) == 1


def test_dns_rebinding_is_detected_on_redirect(fake_web, open_backend):
    def rebind_and_redirect(request):
        fake_web.dns_table["site.test"] = [PRIVATE_IPV4]
        return build_redirect("/b")

    fake_web.server.script = rebind_and_redirect
    assert read_page(open_backend()) == ""
    assert [address for address, *_ in fake_web.connections] == [PUBLIC_IPV4]


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "2130706433"])
def test_real_resolver_rejects_loopback_hosts(open_backend, host):
    with FakeSearchServer(reply_in_sequence(PAGE_RESPONSE)) as server:
        assert read_page(open_backend(), f"http://{host}:{server.server_port}/") == ""
        assert not server.requests


def test_certificate_is_verified_against_host_name(open_backend, monkeypatch, tmp_path):
    async def resolve_to_loopback(host):
        return ["127.0.0.1"]

    tls_context, certificate = create_tls_context(tmp_path)
    transport = httpx2.AsyncHTTPTransport(verify=ssl.create_default_context(cafile=certificate))
    monkeypatch.setattr(page_reader.PageReader, "_transport", transport)
    monkeypatch.setattr(page_reader, "resolve_host", resolve_to_loopback)
    monkeypatch.setattr(page_reader, "is_public_address", lambda address: True)
    with FakeSearchServer(reply_in_sequence(PAGE_RESPONSE), tls=tls_context) as server:
        assert read_page(open_backend(), f"https://site.test:{server.server_port}/") == "All of it."
        with pytest.raises(ServiceError, match="ConnectError"):
            read_page(open_backend(), f"https://other.test:{server.server_port}/")


def test_is_public_address_rejects_private_and_special_ranges():
    private_addresses = (
        "0.0.0.0 10.0.0.1 100.64.0.1 127.0.0.2 169.254.0.1 172.16.0.1 192.168.0.1 224.0.0.1 240.0.0.1 :: ::1 fd00::1"
    )
    special_ipv6_addresses = "fe80::1%lo fec0::1 ff0e::1 ::ffff:10.0.0.1 ::10.0.0.1 64:ff9b::a00:1 2002:a00:1:: 2001::1"
    assert [
        *filter(
            page_reader.is_public_address,
            [*private_addresses.split(), *special_ipv6_addresses.split(), PUBLIC_IPV4, PUBLIC_IPV6],
        )
    ] == [PUBLIC_IPV4, PUBLIC_IPV6]


def test_connection_error_falls_back_to_next_address(fake_web, open_backend):
    fake_web.dns_table["site.test"] = [PUBLIC_IPV6, PUBLIC_IPV4]
    fake_web.refused_addresses = [PUBLIC_IPV6]
    assert read_page(open_backend()) == "All of it."


@pytest.mark.parametrize(
    ("reply", "text"),
    [
        (RawResponse("café".encode("latin-1"), headers={"Content-Type": "text/plain; charset=ISO-8859-1"}), "café"),
        (RawResponse('<meta charset="shift_jis"><p>東京'.encode("shift_jis"), headers=HTML_HEADERS), "東京"),
        (RawResponse("<p>café", headers={"Content-Type": "text/html; charset=nonsense"}), "café"),
        (RawResponse("<p>café", headers={"Content-Type": "text/html; charset=zlib"}), "café"),
        (RawResponse("<div>" * 20_000, headers=HTML_HEADERS), ""),
        (RawResponse(b"\x89PNG", headers={"Content-Type": "image/png"}), ""),
        (RawResponse("<p>Not found", 404, HTML_HEADERS), ""),
        (build_redirect("/again"), ""),
    ],
)
def test_content_types_encodings_and_statuses(fake_web, open_backend, reply, text):
    fake_web.server.script = reply_in_sequence(reply)
    assert read_page(open_backend()) == read_page(open_backend(offline=True)) == text


def test_decompression_bomb_is_truncated(fake_web, open_backend):
    compressed_body = gzip.compress(b"word " * 20_000_000, 1)
    fake_web.server.script = reply_in_sequence(
        RawResponse(compressed_body, headers={"Content-Type": "text/plain", "Content-Encoding": "gzip"})
    )
    tracemalloc.start()
    text = read_page(open_backend())
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(text) == page_reader.MAX_PAGE_CHARS - 1
    assert peak_bytes < 30e6


@pytest.mark.parametrize(
    "error_response",
    [HANG, DROP, RawResponse("", 503), RawResponse("", 429), RawResponse("<p>Al", headers={"Content-Length": 99})],
)
def test_transient_error_raises_and_is_not_cached(fake_web, open_backend, error_response):
    fake_web.server.script = reply_in_sequence(error_response, PAGE_RESPONSE)
    with pytest.raises(ServiceError):
        read_page(open_backend(timeout_seconds=0.3))
    assert read_page(open_backend()) == "All of it."
