"""The final answer that `ask`, `serve` and `eval` force once the budget is spent."""

import asyncio
import io
import json
import sys
from dataclasses import replace
from itertools import pairwise
from random import Random

import pytest

import searchtune
from searchtune.agent.loop import LAST_TURN_NOTICE
from searchtune.agent.streaming import Responder
from searchtune.agent.tools.search import SearchTool
from searchtune.inference.policy import TokenPolicy
from searchtune.settings.agent import AgentSettings
from tests.models.test_renderer import encode_turn, make_renderer, make_search_turn
from tests.support.agents import TASK, FakeSearch, ScriptedSampler
from tests.support.commands import run_cli
from tests.support.fake_endpoint import FakeEndpoint, make_completion
from tests.support.models import format_search_call

SEARCH_REPLY = make_completion(
    None, tool_calls=[{"id": "1", "function": {"name": "search_web", "arguments": '{"query": "a"}'}}]
)


class AlwaysSearchSampler(ScriptedSampler):
    """Calls the search tool in every turn. After a prefill, it writes `answer` first."""

    def __init__(self, chat, answer=" Paris"):
        super().__init__(chat, [])
        self.answer_ids = chat.tokenizer.encode(answer, add_special_tokens=False)
        self.call_ids = encode_turn(chat, make_search_turn("x", thinking="More."))

    async def sample(self, request):
        if self.chat.tokenizer.decode(request.prompt).endswith("Answer:"):
            call_ids = self.chat.get_draft_token_ids([SearchTool(None, AgentSettings()).schema])[0]
            self.turns = [self.answer_ids + call_ids]
        else:
            self.turns = [self.call_ids]
        return await super().sample(request)


def generate_response(sampler, task=TASK, **agent_settings):
    settings = AgentSettings(**agent_settings)
    policy = TokenPolicy(sampler.chat, sampler, 0, settings.max_tokens)
    responder = Responder(policy, [SearchTool(FakeSearch(), settings)], settings)
    return asyncio.run(responder.generate_response(task, Random(0)))


@pytest.mark.parametrize(
    ("template", "thinking"),
    [("qwen3", True), ("qwen3", False), ("qwen3_5_think", True), ("llama3_2", False), ("smollm2", True)],
)
def test_token_policy_answers_after_an_over_budget_call(template, thinking):
    sampler = AlwaysSearchSampler(make_renderer(template, thinking))
    response = generate_response(sampler, budget=2, thinking=thinking)
    episode = response.episode
    assert (response.text, episode.response, len(response.sources)) == ("Answer: Paris", "Answer: Paris", 2)
    assert (episode.calls, episode.invalid_calls) == (4, 2)
    for earlier, later in pairwise(request.prompt for request in sampler.requests):
        expected_prefix = [*earlier, *sampler.call_ids, sampler.chat.end_id]
        assert later[: len(expected_prefix)] == expected_prefix
    last_prompt = sampler.chat.tokenizer.decode(sampler.requests[-1].prompt)
    assert last_prompt.count("<think>") == last_prompt.count("</think>")


@pytest.mark.parametrize(
    ("task", "settings", "expected_source_count"),
    [
        (TASK, {"budget": 0}, 0),
        (replace(TASK, extra={"tool_choice": "none"}), {}, 0),
        (TASK, {"search_first": True}, 1),
    ],
)
def test_answer_is_forced_without_a_budget_and_omits_an_unrequested_prefill(
    chat, task, settings, expected_source_count
):
    sampler = AlwaysSearchSampler(chat)
    response = generate_response(sampler, task, system_prompt="Write prose.", **settings)
    assert (response.text, len(response.sources), len(sampler.requests)) == ("Paris", expected_source_count, 2)


def test_prefill_alone_is_not_an_answer(chat):
    response = generate_response(AlwaysSearchSampler(chat, answer=""), budget=1)
    assert (response.text, response.episode.stop_reason, response.episode.invalid_calls) == ("", "over_budget", 2)


@pytest.mark.parametrize(
    ("reply_to_none", "expected_invalid_calls"),
    [
        ("Paris", 0),
        (SEARCH_REPLY, 1),
        (format_search_call("a"), 1),
        (json.dumps({"name": "search_web", "parameters": {"query": "a"}}), 1),
    ],
)
def test_endpoint_answers_even_if_it_ignores_tool_choice(reply_to_none, expected_invalid_calls):
    def build_reply(body):
        if "tools" not in body:
            return "Paris"
        return reply_to_none if body.get("tool_choice") == "none" else SEARCH_REPLY

    with FakeEndpoint(build_reply) as server:
        grading = server.get_service_settings()
        episode = searchtune.ask("Capital?", "fake:m", FakeSearch(), agent={"budget": 1}, grading=grading)
    assert (episode.response, episode.invalid_calls) == ("Paris", expected_invalid_calls)
    assert [body.get("tool_choice") for body in server.requests[:2]] == [None, "none"]
    if expected_invalid_calls:
        _, user_message = server.requests[2]["messages"]
        assert user_message["content"].startswith("Capital?\n\nFrance: Paris is the capital.")
        assert user_message["content"].endswith(f"{LAST_TURN_NOTICE}\nQuestion: Capital?")


@pytest.mark.parametrize(
    ("reply", "expected_cause"),
    [
        (SEARCH_REPLY, "agent.budget"),
        (make_completion("Par", "length"), "agent.max_tokens"),
        ("", "is empty"),
        (format_search_call("a"), "is empty"),
    ],
)
def test_ask_fails_without_a_complete_answer(reply, expected_cause, tmp_path, monkeypatch, capsys):
    plugin = "tests.support.agents:FakeSearch"
    with FakeEndpoint(lambda body: reply) as server:
        flags = ["--model", "fake:m", "--grading.endpoints.fake.url", server.url, "--search", plugin]
        monkeypatch.setattr(sys, "stdin", io.StringIO("One?\nTwo?\n"))
        assert (run_cli("ask", "One?", *flags), run_cli("ask", *flags)) == (1, 1)
    assert " ".join(capsys.readouterr().err.split()).count(expected_cause) == 3
