"""Reasoning is separated from the answer, and its tokens are counted."""

import asyncio
import json
import sqlite3
from contextlib import closing

import pytest
from pydantic import BaseModel

import searchtune
from searchtune import RunError
from searchtune.models.client import Services
from searchtune.models.client.chat_completions import CHAT_COMPLETIONS
from searchtune.models.client.protocol import ChatRequest
from searchtune.settings.services import ServiceSettings
from tests.support.agents import FakeSearch
from tests.support.commands import write_rows
from tests.support.fake_endpoint import FakeEndpoint, make_completion, reply_in_sequence
from tests.support.paths import FIXTURES

CASE = json.loads((FIXTURES / "closing_think_tag.json").read_text())
MESSAGES = [{"role": "user", "content": "Hi"}]


class Verdict(BaseModel):
    reason: str


def make_services(server, directory, **settings):
    return Services(ServiceSettings.parse(server.get_service_settings() | settings), directory)


def test_a_lone_closing_tag_ends_the_reasoning_in_eval_and_ask(tmp_path):
    tasks = write_rows(tmp_path / "tasks.jsonl", [CASE["task"]])
    events = []
    with FakeEndpoint(reply_in_sequence(CASE["content"])) as server:
        searchtune.ask("Which river?", "fake:m", FakeSearch(), events.append, grading=server.get_service_settings())
        grading = server.get_service_settings() | {"grader": "exact"}
        summary = searchtune.evaluate("fake:m", tasks, FakeSearch(), tmp_path / "eval", grading=grading)
    assert (events, summary["results"][0]["accuracy"]) == (["Answer: Po"], 1)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("Draft.</think>Po", "Po"),
        ("</think>\n\nPo", "Po"),
        ("I must end with `</think>`.\n</think>\nPo", "Po"),
        ('{"draft": 1}\n</think>\n{"final": 2}', '{"final": 2}'),
        ("<think>Unfinished", ""),
        ("It ends with `</think>`.", None),
        ('It ends with "</think>".', None),
        ("It is between <think> and </think> tags.", None),
        ("Example:\n```\nDraft\n</think>\n```", None),
        ('```json\n{"reason": "It has </think> in it."}\n```', None),
    ],
)
def test_only_an_unquoted_closing_tag_is_a_delimiter(content, expected):
    assert CHAT_COMPLETIONS.parse_turn(make_completion(content).body).content == (
        content if expected is None else expected
    )


def test_a_judges_verdict_follows_its_reasoning_and_may_quote_the_tag(tmp_path):
    with FakeEndpoint(reply_in_sequence('Hm.\n</think>\n{"reason": "a </think> b"}')) as server:
        client = make_services(server, tmp_path).client("fake:m")
        assert asyncio.run(client.ask(MESSAGES, Verdict)).reason == "a </think> b"


def test_a_cached_reply_with_inline_reasoning_is_split(tmp_path):
    with FakeEndpoint(reply_in_sequence("INLINE")) as server:
        client = make_services(server, tmp_path).client("fake:m")
        request = ChatRequest(MESSAGES, 20)
        asyncio.run(client.reply(request))
        with closing(sqlite3.connect(tmp_path / "cache.sqlite")) as database, database:
            database.execute("UPDATE replies SET reply = replace(reply, 'INLINE', 'Tiber</think> Po')")
        assert asyncio.run(client.reply(request)).turn.content == "Po"


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"total_tokens": 1030}, (930, 900)),
        ({"total_tokens": 1030, "completion_tokens_details": {"reasoning_tokens": 900}}, (930, 900)),
        ({"completion_tokens_details": {"reasoning_tokens": 900}}, (930, 900)),
        ({"total_tokens": 130, "reasoning_tokens": 900}, (930, 900)),
        ({"total_tokens": 150, "completion_tokens_details": {"reasoning_tokens": 20}}, (50, 20)),
        ({"total_tokens": 130, "completion_tokens_details": {"reasoning_tokens": 20}}, (30, 20)),
    ],
)
def test_reasoning_tokens_are_counted_once(fields, expected):
    usage = CHAT_COMPLETIONS.parse_usage({"usage": {"prompt_tokens": 100, "completion_tokens": 30} | fields})
    assert (usage.output_tokens, usage.reasoning_tokens) == expected


def test_the_spending_cap_covers_reasoning_outside_completion_tokens(tmp_path):
    usage = {"prompt_tokens": 100, "completion_tokens": 30, "total_tokens": 1030}
    with FakeEndpoint(reply_in_sequence(make_completion("Po", usage=usage))) as server:
        services = make_services(server, tmp_path, spending_cap=1.5, prices={"fake:m": {"input": 0, "output": 1000}})
        client = services.client("fake:m")
        asyncio.run(client.reply(ChatRequest(MESSAGES, 50)))
        with pytest.raises(RunError, match="spending cap"):
            asyncio.run(client.reply(ChatRequest(MESSAGES, 51)))
    assert services.ledger.get_totals()[0]["cost"] == pytest.approx(0.93)
