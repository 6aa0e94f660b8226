"""Hosted models as agents and judges, against servers that reject requests as the providers do."""

import asyncio
import json
import sqlite3
import traceback
from contextlib import closing
from dataclasses import asdict
from random import Random

import pytest
from openai.types.responses.response_create_params import ResponseCreateParamsNonStreaming
from pydantic import BaseModel

from searchtune import RunError
from searchtune.agent.loop import Agent
from searchtune.agent.streaming import Responder
from searchtune.agent.tools.toolbox import Toolbox
from searchtune.inference.endpoint_policy import EndpointPolicy
from searchtune.models.client import Services, request_builder
from searchtune.models.client.protocol import ChatRequest
from searchtune.settings.agent import AgentSettings
from searchtune.settings.services import ServiceSettings
from searchtune.types import StopReason, Task, Usage
from searchtune.utils.errors import ServiceError
from searchtune.utils.spending import SpendingLedger
from tests.support.agents import TASK, FakeSearch
from tests.support.fake_endpoint import FakeEndpoint, RawResponse, make_completion, make_error, reply_in_sequence
from tests.support.fake_providers import (
    ANSWER,
    API_KEY,
    ARGUMENTS,
    QUERY,
    SECRET_PREFIX,
    FakeAnthropic,
    FakeDeepSeek,
    FakeGemini,
    FakeOpenAI,
    make_output_message,
    make_response,
    matches_type,
)

AGENT_SETTINGS = AgentSettings(budget=2)
TOOLS = Toolbox(AGENT_SETTINGS).build_tools(FakeSearch())
PROVIDERS = {FakeOpenAI: {"api": "responses"}, FakeGemini: {}, FakeDeepSeek: {}, FakeAnthropic: {}}
REASONING_PROVIDERS = [FakeOpenAI, FakeGemini, FakeDeepSeek]
REASONING_ITEM = {"type": "reasoning", "id": "rs_1", "summary": []}


class Verdict(BaseModel):
    correct: bool


@pytest.fixture
def make_client(tmp_path, monkeypatch):
    monkeypatch.setenv("PROVIDER_KEY", API_KEY)

    def make_client(server, model="fake:m", settings=(), **endpoint):
        endpoint = PROVIDERS.get(type(server), {}) | endpoint
        service_settings = ServiceSettings.parse(server.get_service_settings(**endpoint) | dict(settings))
        return Services(service_settings, tmp_path).client(model)

    return make_client


def run_episode(client, task=TASK):
    agent = Agent(EndpointPolicy(client, 1.0, 1000), TOOLS, AGENT_SETTINGS, force_answer=True)
    return asyncio.run(agent.run(task, Random(0)))


def send_request(client, max_tokens=20, **options):
    return asyncio.run(client.reply(ChatRequest(TASK.messages, max_tokens, 1.0, **options)))


def execute_sql(directory, statement):
    with closing(sqlite3.connect(directory / "cache.sqlite")) as database, database:
        database.execute(statement)


def list_arguments(body):
    calls = [call["function"] for message in body.get("messages", []) for call in message.get("tool_calls", [])]
    return [call["arguments"] for call in calls + body.get("input", []) if "arguments" in call]


@pytest.mark.parametrize("provider", PROVIDERS)
def test_messages_are_sent_back_unchanged_also_after_a_cache_hit(make_client, tmp_path, provider):
    with provider(search_count=2) as server:
        episode = run_episode(make_client(server))
        execute_sql(tmp_path, "DELETE FROM replies WHERE rowid = 3")
        assert run_episode(make_client(server)).messages[:-1] == episode.messages[:-1]
    assert (episode.response, episode.calls, server.errors) == (ANSWER, 2, [])
    _, _, last_request, repeated_request = server.requests
    assert (repeated_request, last_request["tool_choice"]) == (last_request, "none")
    assert list_arguments(last_request) == [ARGUMENTS] * 2
    assert json.dumps(last_request).count(SECRET_PREFIX) == (2 if provider in (FakeOpenAI, FakeGemini) else 0)
    assert SECRET_PREFIX not in json.dumps(asdict(episode))


@pytest.mark.parametrize("provider", REASONING_PROVIDERS)
def test_cached_reply_without_an_original_is_continued(make_client, tmp_path, provider):
    with provider() as server:
        run_episode(make_client(server))
        execute_sql(tmp_path, "DELETE FROM replies WHERE rowid = 2")
        execute_sql(tmp_path, "UPDATE replies SET reply = json_remove(reply, '$.original')")
        assert run_episode(make_client(server)).response == ANSWER
    assert [len(list_arguments(body)) for body in server.requests].count(0) == 1
    assert list_arguments(server.requests[-1]) == [f'{{"query": "{QUERY}"}}']


@pytest.mark.parametrize("provider", [FakeOpenAI, FakeGemini])
def test_signature_of_another_account_is_dropped(make_client, tmp_path, provider):
    with provider() as server:
        run_episode(make_client(server))
        execute_sql(tmp_path, "DELETE FROM replies WHERE rowid = 2")
        server.issued_secrets.clear()
        assert run_episode(make_client(server)).response == ANSWER
    assert server.errors


def test_server_that_rejects_its_own_reasoning_field_gets_rebuilt_messages(make_client):
    with FakeDeepSeek() as server:
        server.extra_fields, server._check_chat_request = (), lambda body: None
        assert (run_episode(make_client(server)).response, len(server.errors)) == (ANSWER, 1)


@pytest.mark.parametrize("provider", REASONING_PROVIDERS)
def test_forced_answer_follows_a_call_that_ignores_tool_choice(make_client, provider):
    with provider(search_count=9, obeys_tool_choice=False) as server:
        episode = run_episode(make_client(server))
    assert (episode.response, episode.invalid_calls, server.errors) == (ANSWER, 1, [])
    assert "tools" not in server.requests[-1]


@pytest.mark.parametrize("provider", REASONING_PROVIDERS)
def test_served_follow_up_restores_the_originals(make_client, provider):
    with provider() as server:
        responder = Responder(EndpointPolicy(make_client(server), 1.0, 1000), TOOLS, AGENT_SETTINGS)
        asyncio.run(responder.generate_response(TASK, Random(0)))
        messages = [*TASK.messages, {"role": "assistant", "content": ANSWER}, {"role": "user", "content": "Why?"}]
        response = asyncio.run(responder.generate_response(Task("t", messages), Random(0)))
    assert (response.text, server.errors, list_arguments(server.requests[-1])) == (ANSWER, [], [ARGUMENTS] * 2)
    assert json.dumps(server.requests[-1]).count("Thought" if provider is FakeDeepSeek else SECRET_PREFIX) == 3
    assert SECRET_PREFIX not in json.dumps(asdict(response.episode))


@pytest.mark.parametrize("provider", REASONING_PROVIDERS)
def test_task_may_contain_earlier_answers(make_client, provider):
    messages = [*TASK.messages, {"role": "assistant", "content": "Lyon"}, {"role": "user", "content": "Sure?"}]
    with provider() as server:
        assert run_episode(make_client(server), Task("t", messages)).response == ANSWER


def test_malformed_call_keeps_its_id_and_its_result(make_client):
    functions = [{"name": "search_web", "arguments": arguments} for arguments in ('{"query":', {"query": QUERY})]
    calls = [{"id": "first", "function": functions[0]}, {"id": "", "function": functions[1]}]
    with FakeEndpoint(reply_in_sequence(make_completion(None, tool_calls=calls), ANSWER)) as server:
        run_episode(make_client(server))
    *_, message, first_result, second_result = server.requests[-1]["messages"]
    assert list_arguments(server.requests[-1]) == ["{}", f'{{"query": "{QUERY}"}}']
    assert (first_result["tool_call_id"], first_result["content"][:6]) == ("first", "Error:")
    assert second_result["tool_call_id"] == message["tool_calls"][1]["id"] != ""


@pytest.mark.parametrize(
    ("case", "expected_paths", "expected_effort"),
    [
        ("openai", ["/responses"] * 2, None),
        ("gateway", ["/chat/completions", "/responses", "/responses"], None),
        ("gateway_without_responses", ["/chat/completions", "/responses", *["/chat/completions"] * 3], "none"),
        ("forced_chat", ["/chat/completions"] * 3, "none"),
    ],
)
def test_tools_select_the_responses_api(make_client, monkeypatch, case, expected_paths, expected_effort):
    with FakeOpenAI() as server:
        if case in ("openai", "forced_chat"):
            monkeypatch.setattr(request_builder, "OPENAI_URL", server.url)
        server.has_responses_api = case != "gateway_without_responses"
        client = make_client(server, api="chat" if case == "forced_chat" else "auto")
        assert run_episode(client).response == ANSWER
        assert (server.paths, server.requests[-1].get("reasoning_effort")) == (expected_paths, expected_effort)
        send_request(client)
    assert server.paths[-1] == "/chat/completions"


def test_judge_that_exists_only_on_the_responses_api(make_client, tmp_path):
    commentary = make_output_message("Checking.", phase="commentary")
    verdict = make_output_message('{"correct": true}', phase="final_answer")
    prices = {"prices": {"fake:m-pro": {"input": 2, "cached_input": 1, "output": 10}}}
    with FakeOpenAI() as server:
        server.script = reply_in_sequence(make_response(commentary, verdict))
        client = make_client(server, "fake:m-pro", prices, api="auto", reasoning_effort="high")
        assert [asyncio.run(client.ask(TASK.messages, Verdict, seed=seed)).correct for seed in (0, 0, 1)] == [True] * 3
    assert server.paths == ["/chat/completions", "/responses", "/responses", "/responses"]
    request = server.requests[-1]
    assert (request["reasoning"], request["text"]["format"]["schema"]["required"]) == ({"effort": "high"}, ["correct"])
    [total] = SpendingLedger(tmp_path).get_totals()
    assert total["cost"] == pytest.approx(2 * (60 * 2 + 40 * 1 + 30 * 10) / 1e6)


def test_truncated_response_is_billed_and_counts_against_the_cap(make_client):
    truncated = make_response(REASONING_ITEM, status="incomplete", incomplete_details={"reason": "max_output_tokens"})
    settings = {"prices": {"fake:m": {"input": 0, "output": 1000}}, "spending_cap": 0.05}
    with FakeOpenAI() as server:
        server.script = reply_in_sequence(truncated)
        client = make_client(server, settings=settings)
        tool_choice = {"type": "function", "function": {"name": "search_web"}}
        reply = send_request(client, max_tokens=1, tools=[TOOLS[0].schema], tool_choice=tool_choice)
        with pytest.raises(RunError, match="spending cap"):
            send_request(client)
    assert (reply.turn.cut_off, reply.usage, reply.original) == (
        StopReason.TOKEN_LIMIT,
        Usage(100, 30, 40, 5, 20),
        None,
    )


@pytest.mark.parametrize(
    ("response", "error_class", "message", "request_count"),
    [
        (
            make_response(make_output_message("", content=[{"type": "refusal", "refusal": "No."}])),
            ServiceError,
            "refused",
            1,
        ),
        (
            make_response(status="incomplete", incomplete_details={"reason": "content_filter"}),
            ServiceError,
            "refused",
            1,
        ),
        (make_response(status="failed", error={"code": "invalid_prompt", "message": API_KEY}), ServiceError, "200", 1),
        (make_response(status="failed", error={"code": "server_error", "message": "Retry"}), ServiceError, "Retry", 2),
        (make_response(REASONING_ITEM), ServiceError, "empty", 1),
        (make_response(status="cancelled"), ServiceError, "status", 2),
        (RawResponse("<html>"), ServiceError, "not a Responses", 2),
        (make_error(429, "insufficient_quota"), RunError, "out of credit", 1),
        (make_error(404), RunError, "no such model", 1),
    ],
)
def test_failed_response_is_classified(make_client, response, error_class, message, request_count):
    with FakeOpenAI() as server, pytest.raises(error_class, match=message) as exception_info:
        server.script = reply_in_sequence(response)
        send_request(make_client(server, attempts=2))
    assert len(server.requests) == request_count
    assert API_KEY not in "".join(traceback.format_exception(exception_info.value))


@pytest.mark.parametrize("provider", PROVIDERS)
def test_only_an_invalid_key_is_reported_as_refused(make_client, monkeypatch, provider):
    with provider() as server:
        make_client(server).check_connection()
        assert server.requests == ([{}] if provider is FakeAnthropic else [])
        monkeypatch.setenv("PROVIDER_KEY", "sk-revoked")
        for call_endpoint in (lambda client: client.check_connection(), send_request):
            with pytest.raises(RunError, match=r"refused the key.*PROVIDER_KEY"):
                call_endpoint(make_client(server))


@pytest.mark.parametrize(
    "fields",
    [
        {"seed": 1},
        {"reasoning": {"effort": "extreme"}},
        {"input": [{"type": "function_call", "name": "f", "arguments": "{}"}]},
        {"tools": [TOOLS[0].schema]},
    ],
)
def test_the_type_check_rejects_invalid_requests(fields):
    assert not matches_type({"model": "m"} | fields, ResponseCreateParamsNonStreaming)
