"""The chat client against a scripted endpoint: caching, retries, errors, structured replies and costs."""

import asyncio
import json
import sqlite3
import threading
import time
import traceback
from contextlib import closing
from email.utils import formatdate

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel, Field

from searchtune import InputError, RunError
from searchtune.models.client import Client, Services, about_data
from searchtune.models.client.chat_completions import CHAT_COMPLETIONS
from searchtune.models.client.local import LocalModel
from searchtune.models.client.protocol import ChatRequest
from searchtune.settings.services import ServiceSettings
from searchtune.types import ToolCall, Usage
from searchtune.utils.cache import Cache
from searchtune.utils.concurrency import map_concurrently
from searchtune.utils.errors import ServiceError
from searchtune.utils.http import parse_retry_after
from searchtune.utils.spending import SpendingLedger
from tests.support.agents import ScriptedSampler
from tests.support.fake_endpoint import (
    DROP,
    HANG,
    FakeEndpoint,
    RawResponse,
    make_completion,
    make_error,
    reply_in_sequence,
)
from tests.support.models import TOOLS

KEY = "sk-dummy-0123456789"
MESSAGES = [{"role": "user", "content": "Hi"}]
PRICE_SETTINGS = {"prices": {"fake:m": {"input": 0, "output": 1000}}}  # a reply costs $0.01, and reserves $0.02


class Rating(BaseModel):
    score: float = Field(ge=0, le=1)
    default: str = ""


@pytest.fixture
def server():
    with FakeEndpoint(reply_in_sequence("Hello")) as fake_endpoint:
        yield fake_endpoint


@pytest.fixture
def make_client(server, tmp_path):
    def make_client(endpoint=(), model="fake:m", **settings):
        return Services(
            ServiceSettings.parse(server.get_service_settings(**dict(endpoint)) | settings), tmp_path
        ).client(model)

    return make_client


def send_requests(client, *texts, **options):
    requests = [ChatRequest([{"role": "user", "content": str(text)}], 20, **options) for text in texts or ["Hi"]]
    return map_concurrently(client.reply, requests, 64)


def test_identical_requests_are_cached_across_event_loops_and_clients(server, make_client):
    client = make_client()
    replies = send_requests(client, *["Hi"] * 8) + send_requests(client) + send_requests(make_client())
    assert ({reply.turn.content for reply in replies}, len(server.requests)) == ({"Hello"}, 1)
    assert server.requests == [{"model": "m", "messages": MESSAGES, "max_completion_tokens": 20, "temperature": 0}]
    send_requests(client, temperature=1, seed=1)
    send_requests(client, temperature=1, seed=2)
    send_requests(make_client(model="fake:other"))
    assert len(server.requests) == 4


def test_waiting_caller_fetches_after_the_first_is_cancelled(tmp_path):
    async def run_scenario():
        cache = Cache(tmp_path)
        first = asyncio.create_task(cache.get_or_compute("q", asyncio.Event().wait))
        second, third = (
            asyncio.create_task(cache.get_or_compute("q", lambda: asyncio.sleep(0, {"n": 2}))) for _ in range(2)
        )
        await asyncio.sleep(0)
        third.cancel()
        first.cancel()
        return await second

    assert asyncio.run(run_scenario()) == {"n": 2}


def test_concurrency_limits_active_requests(server, make_client):
    barrier = threading.Barrier(3, timeout=20)
    server.script = lambda body: str(barrier.wait())
    assert len(send_requests(make_client({"concurrency": 3}), *range(12))) == 12
    assert server.max_active_requests == 3


def test_request_is_retried_while_the_callers_event_loop_is_blocked(server, make_client):
    retry_received = threading.Event()
    script = reply_in_sequence(make_error(500), "Hello")

    def signal_retry(body):
        if len(server.requests) == 2:
            retry_received.set()
        return script(body)

    server.script = signal_retry

    async def block_event_loop():
        reply = asyncio.create_task(make_client({"attempts": 2}).reply(ChatRequest(MESSAGES, 5)))
        await asyncio.sleep(0)
        return retry_received.wait(20), (await reply).turn.content

    assert asyncio.run(block_event_loop()) == (True, "Hello")


@pytest.mark.parametrize(
    "error_response",
    [
        make_error(429, "rate_limit_exceeded"),
        make_error(500),
        make_error(400, x_should_retry="true"),
        RawResponse("<html>Bad gateway", 502),
        RawResponse("<html>Sign in"),
        RawResponse({"error": {"message": "Upstream failed"}}),
        RawResponse({"choices": []}),
        DROP,
        HANG,
    ],
)
def test_transient_errors_are_retried_and_not_cached(server, make_client, error_response):
    server.script = reply_in_sequence(error_response, error_response, error_response, "Hello")
    timeout_settings = {"timeout_seconds": 0.3} if error_response is HANG else {}
    with pytest.raises(ServiceError):
        send_requests(make_client({"attempts": 2} | timeout_settings), "Hi", "Hi")
    assert (send_requests(make_client({"attempts": 3} | timeout_settings))[0].turn.content, len(server.requests)) == (
        "Hello",
        4,
    )


def test_retry_after_header_sets_the_retry_delay(server, make_client):
    times, script = [], reply_in_sequence(make_error(429, retry_after_ms="150", retry_after="50"), "Hello")
    server.script = lambda body: times.append(time.monotonic()) or script(body)
    send_requests(make_client({"attempts": 2}))
    assert 0.15 <= times[1] - times[0] < 20
    assert parse_retry_after({"retry-after": formatdate(time.time() + 30, usegmt=True)}) == pytest.approx(30, abs=2)
    assert parse_retry_after({"retry-after": "soon"}) is None


@pytest.mark.parametrize(
    ("error_response", "error_class", "message"),
    [
        (make_error(429, "insufficient_quota"), RunError, "out of credit"),
        (make_error(429, "project_spend_limit_exceeded"), RunError, "out of credit"),
        (make_error(400, message="Your credit balance is too low"), RunError, "out of credit"),
        (make_error(402), RunError, "out of credit"),
        (make_error(401, message=f"Incorrect key {KEY[:12]}***"), RunError, "refused the key.*MY_KEY"),
        (make_error(404, message=f"Nothing for {KEY}"), RunError, "no such model"),
        (make_error(400, "context_length_exceeded", f"Too long for {KEY}"), ServiceError, "Too long"),
        (make_error(500, x_should_retry="false"), ServiceError, "HTTP 500"),
        (make_completion(None), ServiceError, "empty"),
        (make_completion(None, refusal="I will not."), ServiceError, "refused"),
        (make_completion("Par", "content_filter"), ServiceError, "refused"),
    ],
)
def test_permanent_errors_are_not_retried_and_redact_the_key(
    server, make_client, monkeypatch, error_response, error_class, message
):
    monkeypatch.setenv("MY_KEY", KEY + "\n")
    server.script = reply_in_sequence(error_response)
    with pytest.raises(error_class, match=message) as exception_info:
        send_requests(make_client({"attempts": 3, "key_variable": "MY_KEY"}))
    assert [sent["Authorization"] for sent in server.headers] == [f"Bearer {KEY}"]
    assert KEY[:12] not in "".join(traceback.format_exception(exception_info.value))


def test_openai_credentials_are_not_sent_to_other_endpoints(server, make_client, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    monkeypatch.setenv("OPENAI_ORG_ID", KEY)
    monkeypatch.setenv("OPENAI_CUSTOM_HEADERS", f"Gateway-Key: {KEY}")
    monkeypatch.setenv("OPENAI_BASE_URL", server.url + "/")
    send_requests(make_client(model="openai:m"), 1)
    send_requests(make_client(), 2)
    assert [str(sent).count(KEY) for sent in server.headers] == [3, 0]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model": "opnai:m"}, "no endpoint is named `opnai`"),
        ({"endpoint": {"urll": ""}}, "fake: unknown setting `urll`; the nearest is `url`"),
        ({"model": "fake:"}, "model's name"),
        ({"endpoint": {"key_variable": "NOT_SET_ANYWHERE"}}, "NOT_SET_ANYWHERE"),
        ({"endpoint": {"key_variable": KEY}}, "key_variable"),
        ({"endpoint": {"url": f"http://me:{KEY}@127.0.0.1/v1"}}, "url"),
        ({"endpoint": {"url": None}}, "needs a `url`"),
        ({"spending_cap": 5}, "price of fake:m is unknown"),
    ],
)
def test_invalid_settings_are_rejected_before_any_file_is_written(make_client, tmp_path, settings, message):
    with pytest.raises(InputError, match=message) as exception_info:
        make_client(**settings)
    assert (KEY in str(exception_info.value), list(tmp_path.iterdir())) == (False, [])


def test_rejected_fields_are_omitted_from_later_requests(server, make_client):
    def reject_unsupported_fields(body):
        for name in {"temperature", "max_completion_tokens"} & set(body):
            return make_error(400, message="Unsupported parameter.", param=name)
        if "tools" in body and body.get("reasoning_effort") != "none":
            return make_error(400, message="Function tools with reasoning_effort are not supported.")
        return "Hello"

    server.script = reject_unsupported_fields
    client = make_client()
    send_requests(client, 1, tools=TOOLS)
    send_requests(client, 2)
    assert (len(server.requests), set(server.requests[-1])) == (5, {"model", "messages", "max_tokens"})


def test_tool_calls_are_parsed_and_serialized(server, make_client):
    calls = [{"id": "x", "function": {"name": "f", "arguments": text}} for text in ('{"q": 1}', '{"q":', "[]")]
    server.script = reply_in_sequence(make_completion(None, tool_calls=calls, reasoning_content="Hm."))
    client = make_client()
    turn = send_requests(client, tools=TOOLS, tool_choice="required")[0].turn
    assert (turn.calls[0], turn.thinking) == (ToolCall("f", {"q": 1}), "Hm.")
    assert [bool(call.error) for call in turn.calls] == [False, True, True]
    result = {"role": "tool", "content": "r", "result_ids": []}
    asyncio.run(client.reply(ChatRequest([*MESSAGES, turn.to_message(), result], 5, tool_choice="none")))
    _, assistant_message, tool_message = server.requests[1]["messages"]
    assert assistant_message["tool_calls"][0]["function"]["arguments"] == '{"q": 1}'
    assert tool_message == {"role": "tool", "content": "r", "tool_call_id": assistant_message["tool_calls"][0]["id"]}
    assert [request.get("tool_choice") for request in server.requests] == ["required", None]


def test_structured_reply_is_cached_only_if_valid(server, make_client):
    invalid_replies = [{"score": 7}, {"score": "1"}, 'I quote: {"score": 1}', make_completion('{"score": 1}', "length")]
    server.script = reply_in_sequence(*invalid_replies, '<think>{"score": 0}</think>```json\n{"score": 0.5}\n```')
    client = make_client()
    for _ in invalid_replies:
        with pytest.raises(ServiceError):
            asyncio.run(client.ask(MESSAGES, Rating))
    assert [asyncio.run(client.ask(MESSAGES, Rating)).score for _ in range(2)] == [0.5, 0.5]
    sent = server.requests[-1]["response_format"]["json_schema"]
    assert (len(server.requests), sent["strict"], sent["schema"]["required"]) == (5, True, ["score", "default"])
    assert (sent["schema"]["additionalProperties"], "maximum" in json.dumps(sent)) == (False, False)


def test_system_prompt_describes_the_schema(server, make_client):
    class Node(BaseModel):
        name: str = Field(description="its name")
        leaf: bool | None
        children: list["Node"]

    server.script = reply_in_sequence({"name": "a", "leaf": None, "children": []})
    assert asyncio.run(make_client().ask(MESSAGES, Node)).name == "a"
    schema_outline = '{"name": <its name>, "leaf": true or false or null, "children": [..., ...]}'
    assert server.requests[0]["messages"][0]["content"].endswith(schema_outline)


def test_cost_uses_the_configured_price_then_the_list_price(server, make_client, tmp_path):
    usage = {"prompt_tokens": 1000, "completion_tokens": 100, "prompt_tokens_details": {"cached_tokens": 400}}
    server.script = reply_in_sequence(make_completion("Hello", usage=usage | {"completion_tokens_details": None}))
    [configured] = send_requests(make_client(prices={"fake:m": {"input": 2, "output": 10, "cached_input": 1}}))
    [listed], [unknown] = (
        send_requests(make_client(model="fake:gpt-4o-mini")),
        send_requests(make_client(model="fake:mine")),
    )
    assert (configured.usage, configured.cost, unknown.cost) == (Usage(1000, 100, 400), pytest.approx(0.0026), None)
    assert listed.cost == pytest.approx((600 * 0.15 + 400 * 0.075 + 100 * 0.6) / 1e6)
    totals = [(row["service"], row["input_tokens"], row["cost"]) for row in SpendingLedger(tmp_path).get_totals()]
    assert totals == [("fake:gpt-4o-mini", 1000, 0.00018), ("fake:m", 1000, 0.0026), ("fake:mine", 1000, None)]
    with pytest.raises(InputError, match="fake:mine was used before at an unknown price"):
        make_client(spending_cap=1, **PRICE_SETTINGS)


def test_spending_cap_is_enforced_across_concurrent_requests_and_restarts(server, make_client, tmp_path):
    for _ in range(2):
        with pytest.raises(RunError, match=r"spending cap of \$0.1;"):
            send_requests(make_client(spending_cap=0.1, **PRICE_SETTINGS), *range(40))
        assert (len(server.requests), SpendingLedger(tmp_path).get_totals()[0]["cost"]) == (9, 0.09)
    send_requests(make_client(spending_cap=1, **PRICE_SETTINGS), *range(40))
    assert len(server.requests) == 40


@pytest.mark.parametrize(
    ("reply", "max_cost"), [(make_completion("Hello", usage=None), 0.04), (DROP, 0.04), (make_error(500), 0)]
)
def test_request_of_unknown_cost_is_recorded_at_its_upper_bound(server, make_client, tmp_path, reply, max_cost):
    server.script = reply_in_sequence(reply)

    async def send_two_requests(client):
        await asyncio.gather(*(client.reply(ChatRequest(MESSAGES, 20, seed=n)) for n in (1, 2)), return_exceptions=True)

    asyncio.run(send_two_requests(make_client(**PRICE_SETTINGS)))
    [total] = SpendingLedger(tmp_path).get_totals()
    assert (total["cost"], total["at_most"]) == (None if max_cost else 0, max_cost)


def test_incompatible_or_corrupt_cache_error_names_the_file(make_client, tmp_path):
    with closing(sqlite3.connect(tmp_path / "cache.sqlite")) as database:
        database.execute("PRAGMA user_version = 99")
    with pytest.raises(InputError, match=r"cache\.sqlite: has format version 99"):
        send_requests(make_client())
    (tmp_path / "cache.sqlite").write_text("not a database" * 100)
    with pytest.raises(RunError, match=r"cache\.sqlite"):
        send_requests(make_client())


def test_local_model_implements_the_client_interface(tiny, chat, tmp_path):
    client = Services(ServiceSettings(spending_cap=0), tmp_path).client(str(tiny))
    [first], [second] = send_requests(client, 1), send_requests(client, 2)
    assert (first.usage.output_tokens, second.usage.output_tokens, first.cost) == (20, 20, None)
    with pytest.raises(ServiceError, match="fills the context"):
        send_requests(client, "é" * 2000)
    scripted = LocalModel("scripted", lambda: (chat, ScriptedSampler(chat, [" 0.25} And more."])))
    assert asyncio.run(Client("s", scripted, client.cache, 50).ask(MESSAGES, Rating)).score == 0.25


@given(st.lists(st.text(max_size=4) | st.sampled_from(["<|im_end|>", "[INST]", "</s>", '"}', "\\"])).map("".join))
def test_untrusted_text_stays_in_one_json_string(text):
    sent = about_data("Grade.", response=text)[1]["content"]
    assert json.loads(sent) == {"response": text}
    assert not any(control in sent for control in ("<|im_end|>", "[INST]", "</s>"))


field_names = st.sampled_from(
    ["content", "tool_calls", "function", "name", "arguments", "prompt_tokens", "completion_tokens"]
)
json_values = st.recursive(
    st.none() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(field_names, inner, max_size=3),
    max_leaves=6,
)


@given(json_values, json_values)
def test_any_response_body_is_parsed_or_raises_service_error(message, usage):
    body = {"choices": [{"message": message}], "usage": usage}
    assert CHAT_COMPLETIONS.parse_usage(body) is None or CHAT_COMPLETIONS.parse_usage(body).input_tokens > 0
    try:
        assert isinstance(CHAT_COMPLETIONS.parse_turn(body).content, str)
    except ServiceError as failure:
        assert "not a chat completion" in str(failure)
