"""Errors and logs never contain a key, and a successful response is never modified."""

import asyncio
import json
import logging
from base64 import b64encode
from urllib.parse import quote

import pytest
from pydantic import BaseModel

from searchtune import RunError
from searchtune.commands.loaders.search import open_search
from searchtune.inference.vllm import VllmServer
from searchtune.models.client import Services
from searchtune.models.client.protocol import ChatRequest
from searchtune.rewards.preference import RemotePreferenceScorer
from searchtune.settings.backend import BackendSettings
from searchtune.settings.services import ServiceSettings
from searchtune.utils.errors import ServiceError
from tests.support.fake_endpoint import FakeEndpoint, RawResponse, make_error, reply_in_sequence
from tests.support.fake_search import FakeSearchServer

MESSAGES = [{"role": "user", "content": "Hi"}]
SHORT_KEY = "zq7"


class Rating(BaseModel):
    score: float


def create_client(server, directory):
    return Services(ServiceSettings.parse(server.get_service_settings(key_variable="TEST_KEY")), directory).client(
        "fake:m"
    )


def run_search(server, **settings):
    base_settings = {"provider": "json", "url": server.url, "key_variable": "TEST_KEY", "request": {"q": "{query}"}}
    return asyncio.run(open_search(BackendSettings.parse(base_settings | {"attempts": 1} | settings)).search("q", 3))


@pytest.mark.parametrize("key", ["anything", "content", "kg"])
def test_successful_chat_response_is_not_redacted(tmp_path, monkeypatch, key):
    monkeypatch.setenv("TEST_KEY", key)
    with FakeEndpoint(reply_in_sequence("anything under 5 kg")) as server:
        reply = asyncio.run(create_client(server, tmp_path).reply(ChatRequest(MESSAGES, 20)))
    assert reply.turn.content == "anything under 5 kg"


def test_successful_search_results_are_not_redacted(monkeypatch):
    monkeypatch.setenv("TEST_KEY", "password")
    with FakeSearchServer(reply_in_sequence({"results": [{"text": "Reset your password"}]})) as server:
        assert run_search(server, user="me")[0].text == "Reset your password"


@pytest.mark.parametrize(
    "response",
    [
        make_error(400, message=f"bad key {SHORT_KEY}"),
        make_error(200, message=f"bad key {SHORT_KEY}"),
        RawResponse(f"bad key {SHORT_KEY}", 502),
        f"bad key {SHORT_KEY}",  # a completion that is not the requested JSON
    ],
)
def test_chat_error_redacts_short_key(tmp_path, monkeypatch, response):
    monkeypatch.setenv("TEST_KEY", SHORT_KEY)
    with FakeEndpoint(reply_in_sequence(response)) as server, pytest.raises(ServiceError, match=r"bad key \[key\]"):
        asyncio.run(create_client(server, tmp_path).ask(MESSAGES, Rating))


@pytest.mark.parametrize(
    ("key", "response"),
    [
        (SHORT_KEY, RawResponse(f"bad key {SHORT_KEY}", 400)),
        (SHORT_KEY, RawResponse(f"bad key {SHORT_KEY}")),
        (SHORT_KEY, {"error": f"bad key {SHORT_KEY}"}),
        (SHORT_KEY, {"note": f"bad key {SHORT_KEY}"}),
        (SHORT_KEY, RawResponse("bad key " + b64encode(f"me:{SHORT_KEY}".encode()).decode(), 400)),
        ('zq7"é/long-password', RawResponse(json.dumps('bad key zq7"é/long-password'), 400)),
        ("zq7 &/long-password", RawResponse("bad key " + quote("zq7 &/long-password"), 400)),
    ],
)
def test_search_error_and_log_redact_password(monkeypatch, caplog, key, response):
    monkeypatch.setenv("TEST_KEY", key)
    with FakeSearchServer(reply_in_sequence(response)) as server, pytest.raises(ServiceError, match=r"bad key \[key\]"):
        run_search(server, user="me")
    assert "bad key [key]" in caplog.text and SHORT_KEY not in caplog.text


def test_vllm_and_preference_errors_redact_short_key(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", SHORT_KEY)
    monkeypatch.setenv("SEARCHTUNE_API_KEY", SHORT_KEY)
    with FakeSearchServer(reply_in_sequence(RawResponse(f"bad key {SHORT_KEY}", 400))) as server:
        with pytest.raises(RunError, match=r"bad key \[key\]$"):
            asyncio.run(VllmServer(server.url, 5).connect())
        with pytest.raises(RunError, match=r"answered with 400$"):
            RemotePreferenceScorer(server.url, 5)


def test_tinker_errors_and_sdk_logs_redact_key(monkeypatch, caplog):
    from searchtune.inference.tinker import translate_tinker_errors

    monkeypatch.setenv("TINKER_API_KEY", "tml-secret")
    with pytest.raises(RunError, match=r"^Tinker: bad key \[key\]$"), translate_tinker_errors():
        raise ValueError("bad key tml-secret")
    logging.getLogger("tinker.lib.retry_handler").error("Request failed: %s", "bad key tml-secret")
    assert "Tinker: Request failed: bad key [key]" in caplog.text
