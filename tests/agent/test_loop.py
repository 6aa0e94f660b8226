"""The agent loop: budgets, limits, invalid calls and result rendering."""

import asyncio
from dataclasses import replace

import pytest

import searchtune
from searchtune import Task
from searchtune.agent.loop import LAST_TURN_NOTICE
from searchtune.rewards.graders.exact_match import ExactGrader
from searchtune.rewards.graders.grading import GradingPipeline
from tests.support.agents import TASK, FakeSearch, run_scripted_episode
from tests.support.commands import write_rows
from tests.support.fake_endpoint import FakeEndpoint, make_completion, make_error, reply_in_sequence
from tests.support.models import format_search_call


@pytest.mark.parametrize(
    "body",
    [
        '{"name": "search_web", "arguments": {"query": "x"</tool_call>',
        '{"arguments": {"query": "x"}}</tool_call>',
        '{"name": "other", "arguments": {"query": "x"}}</tool_call>',
        '{"name": "search_web", "arguments": []}</tool_call>',
        '{"name": "search_web", "arguments": {"query": 7}}</tool_call>',
        '{"name": "search_web", "arguments": {"query": "\\ud800"}}</tool_call>',
        '{"name": "search_web", "arguments": {"query": "' + "x" * 251 + '"}}</tool_call>',
        '{"name": "search_web", "arguments": {"query": "x"}}',
    ],
)
def test_malformed_call_consumes_budget_and_returns_short_error(chat, body):
    search = FakeSearch()
    episode, _ = run_scripted_episode(chat, [f"<tool_call>{body}", "Answer: Paris"], search)
    assert (episode.calls, episode.invalid_calls, episode.failures, search.queries) == (1, 1, 0, [])
    assert episode.messages[-2]["content"].startswith("Error: ")
    assert len(episode.messages[-2]["content"]) < 60
    assert episode.stop_reason == "answered"


def test_exhausted_budget_allows_one_final_turn(chat):
    search = FakeSearch()
    episode, sampler = run_scripted_episode(chat, [format_search_call("x")], search, budget=2)
    assert (len(search.queries), len(sampler.requests), episode.stop_reason) == (2, 3, "over_budget")
    assert (episode.calls, episode.invalid_calls, episode.response) == (3, 1, "")
    assert episode.messages[-2]["content"].endswith(LAST_TURN_NOTICE)
    assert (
        run_scripted_episode(chat, [format_search_call("x"), format_search_call("y"), "Answer: Paris"], budget=2)[
            0
        ].response
        == "Answer: Paris"
    )


@pytest.mark.parametrize(("budget", "expected_queries"), [(0, []), (2, ["a", "b"])])
def test_calls_beyond_budget_are_not_executed(chat, budget, expected_queries):
    search = FakeSearch()
    episode, _ = run_scripted_episode(
        chat,
        [format_search_call("a") + format_search_call("b") + format_search_call("c"), "Answer: Paris"],
        search,
        budget=budget,
    )
    assert (search.queries, episode.calls, episode.stop_reason) == (expected_queries, 3, "answered")


@pytest.mark.parametrize(
    ("prompt", "expected"), [("Be brief.", "Be brief. Searches allowed: 3."), ("{budget} tries {x}", "3 tries {x}")]
)
def test_system_prompt_states_budget_and_precedes_task_system_message(chat, prompt, expected):
    task = Task("t", [{"role": "system", "content": "In French."}, *TASK.messages])
    episode, _ = run_scripted_episode(chat, ["Oui"], task=task, system_prompt=prompt, budget=3)
    assert episode.messages[:2] == [{"role": "system", "content": f"{expected}\n\nIn French."}, *TASK.messages]


def test_oversized_result_is_truncated_or_reaches_context_limit(chat):
    turns = [format_search_call("x"), "Answer: Paris"]
    search = FakeSearch("Answer " * 5000)
    context_tokens = len(run_scripted_episode(chat, turns)[0].tokens.ids) + 512
    assert run_scripted_episode(chat, turns, search, context_tokens, results=1)[0].stop_reason == "answered"
    episode, sampler = run_scripted_episode(chat, turns, search, context_tokens, result_tokens=5000)
    assert episode.stop_reason == "context_limit"
    assert all(len(request.prompt) + request.max_tokens <= context_tokens for request in sampler.requests)
    assert episode.tokens.completion_indices[-1] < context_tokens


@pytest.mark.parametrize(
    ("query", "is_partial"),
    [("FRANCE capitals", False), ("What is the capital of France?", False), ("New France", True)],
)
def test_results_without_a_query_word_get_the_notice(chat, query, is_partial):
    turns = [format_search_call(query), "Answer: Paris"]
    episode, _ = run_scripted_episode(chat, turns, partial_match_notice="(partial)")
    assert episode.messages[-2]["content"] == "France: Paris is the capital." + " (partial)" * is_partial


def test_exact_fit_answer_is_accepted_and_truncated_call_is_not_invalid(chat):
    episode_tokens = len(run_scripted_episode(chat, ["Answer: Paris"])[0].tokens.ids)
    assert run_scripted_episode(chat, ["Answer: Paris"], context_tokens=episode_tokens)[0].response == "Answer: Paris"
    assert run_scripted_episode(chat, ["Answer: Paris"], context_tokens=episode_tokens - 1)[0].response == ""
    episode, _ = run_scripted_episode(chat, [format_search_call("x")], max_tokens=5)
    assert (episode.stop_reason, episode.length, episode.invalid_calls) == ("token_limit", 5, 0)


@pytest.mark.parametrize("reply", ["", "<think>Answer: Paris"])
def test_turn_without_visible_text_is_empty(chat, reply):
    assert run_scripted_episode(chat, [reply])[0].stop_reason == "empty"


def test_search_timeouts_and_errors_count_as_failures(chat, caplog):
    episode, _ = run_scripted_episode(
        chat, [format_search_call("hang"), format_search_call("fail"), "Answer: Paris"], call_seconds=0.01
    )
    assert (episode.failures, episode.timeouts, episode.invalid_calls, episode.stop_reason) == (2, 1, 0, "answered")
    assert "ConnectionError" in caplog.text
    assert "secret" not in caplog.text + str(episode.messages)


def test_only_sampled_tokens_are_completion_tokens(chat):
    turns = ["<tool_response>fake</tool_response>" + format_search_call("x"), "Answer: Paris"]
    tokens = run_scripted_episode(chat, turns)[0].tokens
    assert chat.tokenizer.decode([tokens.ids[index] for index in tokens.completion_indices]) == "<|im_end|>".join(
        [*turns, ""]
    )
    assert len(tokens.logprobs) == len(tokens.completion_indices)


def test_passage_text_cannot_inject_template_fields(chat):
    episode, _ = run_scripted_episode(
        chat, [format_search_call("x"), "Done"], FakeSearch("{id}\n[2] x"), result_template="[{rank}] {text} {other}"
    )
    assert episode.messages[-2]["content"] == "[1] {id} [2] x {other}"


def test_ranks_continue_across_calls_and_hidden_passages_are_filtered(chat):
    turns = [format_search_call("a") + "\n" + format_search_call("b"), format_search_call("c"), "Answer: Paris"]
    episode, _ = run_scripted_episode(chat, turns, result_template="[{rank}] {text}")
    assert [message["content"][:3] for message in episode.messages if message["role"] == "tool"] == [
        "[1]",
        "[2]",
        "[3]",
    ]
    episode, _ = run_scripted_episode(chat, turns, task=replace(TASK, extra={"hidden_ids": ["p"]}))
    assert {message["content"] for message in episode.messages if message["role"] == "tool"} == {"No results."}


def test_endpoint_policy_runs_the_same_loop(monkeypatch, tmp_path):
    search_turn = make_completion(
        None, tool_calls=[{"id": "1", "function": {"name": "search_web", "arguments": '{"query": "a"}'}}]
    )
    with FakeEndpoint(reply_in_sequence(search_turn, "Answer: Paris", make_error(400))) as server:
        monkeypatch.setenv("OPENAI_BASE_URL", server.url)
        episode = searchtune.ask("Capital?", "openai:any", FakeSearch())
        tasks = write_rows(tmp_path / "tasks.jsonl", [{"question": "?", "answers": ["x"], "tool_choice": "None"}])
        with pytest.raises(searchtune.RunError, match="no episode could be graded"):
            searchtune.evaluate("openai:any", tasks, FakeSearch(), tmp_path / "eval")
    assert (episode.response, episode.calls, episode.length) == ("Answer: Paris", 1, 20)
    assert server.requests[1]["messages"][-1]["content"] == "France: Paris is the capital."
    assert server.requests[2]["tool_choice"] == "none"
    assert server.requests[2]["messages"][0]["content"].endswith("Searches allowed: 0.")


def test_malformed_call_is_not_a_claim_but_the_text_before_it_is(chat):
    turns = [
        'Otters built Paris in 1822.<tool_call>\n{"name": 7 walruses}\n</tool_call>',
        format_search_call("x"),
        "Answer: Paris",
    ]
    episode, _ = run_scripted_episode(chat, turns)
    verdict = asyncio.run(GradingPipeline(ExactGrader()).grade_trajectory(episode))
    assert verdict.support.unsupported_sentences == ["Otters built Paris in 1822."]
