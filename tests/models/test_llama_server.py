"""The client against a real llama.cpp server, with SmolLM2-135M-Instruct."""

import asyncio

import pytest

from searchtune import RunError
from searchtune.commands.grade import grade
from searchtune.models.client import Services
from searchtune.models.client.protocol import ChatRequest
from searchtune.settings.services import ServiceSettings
from searchtune.utils.errors import ServiceError
from tests.support.commands import read_jsonl, write_rows
from tests.support.llama_server import pytestmark, settings, url  # noqa: F401


def send_request(service_settings, directory, text, max_tokens):
    client = Services(ServiceSettings.parse(service_settings), directory).client("llama:smol")
    return asyncio.run(client.reply(ChatRequest([{"role": "user", "content": text}], max_tokens)))


def test_reply_reports_usage_and_respects_limits(settings, tmp_path, monkeypatch):  # noqa: F811
    reply = send_request(settings, tmp_path, "What is the capital of France?", 12)
    assert "Paris" in reply.turn.content
    assert reply.cost == pytest.approx((reply.usage.input_tokens + 2 * reply.usage.output_tokens) / 1e6)
    truncated_reply = send_request(settings, tmp_path, "Tell a long story.", 3)
    assert (truncated_reply.usage.output_tokens, truncated_reply.turn.cut_off) == (3, "token_limit")
    with pytest.raises(ServiceError, match=r"HTTP 400.*context"):
        send_request(settings, tmp_path, "word " * 2000, 3)
    monkeypatch.setenv("LLAMA_KEY", "sk-another-key")
    with pytest.raises(RunError, match="refused the key"):
        send_request(settings, tmp_path, "Hi", 3)


def test_responses_api_accepts_its_own_message(settings, tmp_path):  # noqa: F811
    settings["endpoints"]["llama"]["api"] = "responses"
    client = Services(ServiceSettings.parse(settings), tmp_path).client("llama:smol")
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    reply = asyncio.run(client.reply(ChatRequest(messages, 16)))
    assert "Paris" in reply.turn.content and reply.original["api"] == "responses"
    messages += [reply.to_message(), {"role": "user", "content": "And of Italy?"}]
    second_reply = asyncio.run(client.reply(ChatRequest(messages, 16)))
    assert second_reply.usage.input_tokens > reply.usage.input_tokens + reply.usage.output_tokens


def test_server_enforces_the_judge_schema(settings, tmp_path):  # noqa: F811
    row = {"question": "Capital of France?", "answers": ["Paris"], "response": "Paris."}
    summary = grade(
        write_rows(tmp_path / "in.jsonl", [row] * 2),
        tmp_path / "out.jsonl",
        judge="llama:smol",
        reply_tokens=200,
        **settings,
    )
    assert (summary["counts"]["ungraded"], summary["spending"][0]["requests"]) == (0, 1)
    assert read_jsonl(tmp_path / "out.jsonl")[0]["reason"]
