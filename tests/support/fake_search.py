"""A scripted search server on loopback, and every provider's documented responses."""

import json
import shutil
import ssl
import subprocess
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

import pytest

from tests.support.fake_endpoint import DROP, HANG, RawResponse

TITLE, TEXT, URL = "Paris", "The capital of France.", "https://site.test/paris"
KEY = "secret-key-0123456789"


@dataclass
class RecordedRequest:
    method: str
    path: str
    headers: dict
    body: dict
    """The JSON body, or the URL's query parameters."""
    time: float


class FakeSearchServer(ThreadingHTTPServer):
    """`script` maps a `RecordedRequest` to a `Raw` response, or to the JSON body of a 200 response."""

    request_queue_size = 256

    def __init__(self, script, port=0, tls=None):
        super().__init__(("127.0.0.1", port), _Handler)
        self.script = script
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.server_port}"
        self.requests = []
        self.closing = threading.Event()
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.005], daemon=True).start()
        return self

    def __exit__(self, *error):
        self.closing.set()
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        raw_body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        url = urlsplit(self.path)
        body = json.loads(raw_body) if raw_body else dict(parse_qsl(url.query))
        headers = {name.lower(): value for name, value in self.headers.items()}
        request = RecordedRequest(self.command, url.path, headers, body, time.monotonic())
        self.server.requests.append(request)
        reply = self.server.script(request)
        if reply is HANG:
            self.server.closing.wait()
        if reply is HANG or reply is DROP:
            return
        reply = reply if isinstance(reply, RawResponse) else RawResponse(reply)
        data = reply.body
        if not isinstance(data, bytes):
            data = (data if isinstance(data, str) else json.dumps(data)).encode()
        with suppress(ConnectionError):  # the client may have disconnected
            self.send_response(reply.status)
            for name, value in ({"Content-Length": len(data)} | reply.headers).items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(data)

    do_GET = do_POST

    def log_message(self, *arguments):
        pass


def create_tls_context(directory):
    """Return a server TLS context for site.test and 127.0.0.1, and the path of its self-signed certificate."""
    certificate = directory / "certificate.pem"
    key_file = directory / "key.pem"
    command = [shutil.which("openssl") or pytest.skip("needs openssl"), "req", "-x509", "-nodes", "-subj", "/CN=test"]
    command += ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1", "-out", certificate, "-keyout", key_file]
    subprocess.run([*command, "-addext", "subjectAltName=DNS:site.test,IP:127.0.0.1"], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(certificate, key_file)
    return context, certificate


def build_serper_response(*urls):
    return {"organic": [{"title": TITLE, "link": url, "snippet": TEXT} for url in urls or [URL]]}


@dataclass
class ProviderContract:
    expected_request: tuple
    """The method, the path and a subset of the request fields for the query "capital"."""
    authentication: tuple
    """The environment variable, the header name and the header value."""
    success_response: dict
    empty_responses: list
    auth_error: RawResponse
    credit_errors: list
    rate_limit_error: RawResponse


def _build_brave_error(status, code):
    return RawResponse(
        {"type": "ErrorResponse", "error": {"id": "e", "status": status, "code": code, "detail": "No."}}, status
    )


def _build_perplexity_error(status, error_type):
    return RawResponse({"error": {"message": "No.", "type": error_type, "code": status}}, status)


def _build_elasticsearch_contract(key_prefix):
    shards = {"timed_out": False, "_shards": {"total": 1, "successful": 1, "failed": 0}}
    hit = {"_id": "7", "_score": 1.5, "_source": {"title": TITLE, "text": TEXT, "url": URL}}
    return ProviderContract(
        ("POST", "/_search", {"size": 3, "query": {"multi_match": {"query": "capital", "lenient": True}}}),
        (None, "authorization", f"{key_prefix} {KEY}"),
        shards | {"hits": {"hits": [hit]}},
        [shards | {"hits": {"hits": []}}],
        RawResponse({"error": {"type": "security_exception"}, "status": 401}, 401),
        [],
        RawResponse({"error": {"type": "es_rejected_execution_exception"}, "status": 429}, 429),
    )


CONTRACTS = {
    "perplexity": ProviderContract(
        ("POST", "/", {"query": "capital", "max_results": 20}),
        ("PERPLEXITY_API_KEY", "authorization", f"Bearer {KEY}"),
        {"id": "r", "results": [{"title": TITLE, "url": URL, "snippet": TEXT, "date": None}]},
        [{"id": "r", "results": []}, {"id": "r", "results": None}],
        _build_perplexity_error(401, "invalid_api_key"),
        [_build_perplexity_error(401, "insufficient_quota")],
        _build_perplexity_error(429, "request_rate_limit_exceeded"),
    ),
    "brave": ProviderContract(
        ("GET", "/", {"q": "capital", "count": "20", "text_decorations": "false"}),
        ("BRAVE_API_KEY", "x-subscription-token", KEY),
        {"web": {"results": [{"title": TITLE, "url": URL, "description": TEXT, "extra_snippets": [TEXT]}]}},
        [{"type": "search", "query": {"original": "capital"}}, {"web": {"results": []}}],
        _build_brave_error(422, "SUBSCRIPTION_TOKEN_INVALID"),
        [_build_brave_error(429, "QUOTA_LIMITED"), _build_brave_error(402, "QUOTA_LIMITED")],
        _build_brave_error(429, "RATE_LIMITED"),
    ),
    "tavily": ProviderContract(
        ("POST", "/", {"query": "capital", "max_results": 20, "search_depth": "basic"}),
        ("TAVILY_API_KEY", "authorization", f"Bearer {KEY}"),
        {"query": "capital", "results": [{"title": TITLE, "url": URL, "content": TEXT, "score": 0.9}]},
        [{"query": "capital", "results": []}],
        RawResponse({"detail": {"error": "Unauthorized: missing or invalid API key."}}, 401),
        [
            RawResponse({"detail": {"error": "Over your plan's limit."}}, 432),
            RawResponse({"detail": "Over the cap."}, 433),
        ],
        RawResponse({"detail": {"error": "Too many requests."}}, 429),
    ),
    "serper": ProviderContract(
        ("POST", "/", {"q": "capital", "num": 10}),
        ("SERPER_API_KEY", "x-api-key", KEY),
        build_serper_response(),
        [{"searchParameters": {"q": "capital"}}, {"organic": []}],
        RawResponse({"message": "Unauthorized.", "statusCode": 403}, 403),
        [RawResponse({"message": "Not enough credits", "statusCode": 400}, 400)],
        RawResponse({"message": "Too many requests", "statusCode": 429}, 429),
    ),
    "exa": ProviderContract(
        ("POST", "/", {"query": "capital", "numResults": 10, "contents": {"highlights": True}}),
        ("EXA_API_KEY", "x-api-key", KEY),
        {
            "requestId": "r",
            "results": [{"url": URL, "title": TITLE, "highlights": [TEXT]}, {"url": "x", "title": None}],
        },
        [{"requestId": "r", "results": []}],
        RawResponse({"error": "Invalid API key", "tag": "INVALID_API_KEY"}, 401),
        [RawResponse({"error": "No.", "tag": "NO_MORE_CREDITS"}, 402)],
        RawResponse({"error": "Too many requests"}, 429),
    ),
    "searxng": ProviderContract(
        ("GET", "/search", {"q": "capital", "format": "json"}),
        (None, "authorization", f"Bearer {KEY}"),
        {"results": [{"url": URL, "title": TITLE, "content": TEXT, "score": 1}], "unresponsive_engines": [["a", "b"]]},
        [{"results": [], "unresponsive_engines": []}],
        RawResponse("<h1>Forbidden</h1>", 403),
        [],
        RawResponse("Too Many Requests", 429),
    ),
    "search-r1": ProviderContract(
        ("POST", "/retrieve", {"queries": ["capital"], "topk": 3, "return_scores": True}),
        (None, "authorization", f"Bearer {KEY}"),
        {"result": [[{"document": {"id": "7", "contents": f'"{TITLE}"\n{TEXT}'}, "score": 0.8}]]},
        [{"result": [[]]}],
        RawResponse("Unauthorized", 401),
        [],
        RawResponse("Too Many Requests", 429),
    ),
    "elasticsearch": _build_elasticsearch_contract("ApiKey"),
    "opensearch": _build_elasticsearch_contract("Bearer"),
}
