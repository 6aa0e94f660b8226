"""Which errors are outages, and that an outage never depends on the policy's answer or arguments."""

import json
import socket
from random import Random
from urllib.request import urlopen

import httpx2
import openai
import pytest

import searchtune
from searchtune.commands.loaders.search import open_search
from searchtune.utils.outages import is_outage
from tests.support.agents import FakeSearch, run_scripted_episode
from tests.support.commands import read_jsonl, write_rows
from tests.support.fake_endpoint import FakeEndpoint, RawResponse, make_error
from tests.support.models import format_search_call

TOOLS = '''
def divide(a: int, b: int) -> float:
    """Divide."""
    if b < 0:
        raise ConnectionResetError
    return a / b
'''
GRADER = """
def grade(task, response):
    if response == "offline":
        raise TimeoutError
    return int(response) == int(task.answers[0])
"""


class FlakySearch(FakeSearch):
    def __init__(self, failure_rate):
        super().__init__("red")
        self.failure_rate = failure_rate
        self.rng = Random(0)

    async def search(self, query, count):
        if self.rng.random() < self.failure_rate:
            raise ConnectionError
        return await super().search(query, count)


def capture_error(function):
    with pytest.raises(Exception) as error_info:
        function()
    return error_info.value


def test_search_failures_do_not_inflate_the_accuracy_of_a_guessing_model(toy, tmp_path):
    rows = [{"id": number, "question": f"Colour {number % 6}?", "answers": ["red"]} for number in range(120)]
    search = FlakySearch(0.6)
    arguments = toy.model, write_rows(tmp_path / "tasks.jsonl", rows), search, tmp_path / "eval"
    [result] = searchtune.evaluate(*arguments, temperature=1, keep_trained=True)["results"]
    episodes = read_jsonl(tmp_path / "eval" / "rollouts.jsonl")
    failed_episodes = [episode for episode in episodes if episode["failures"]]
    assert {episode["messages"][-1]["content"] for episode in failed_episodes} >= {"Answer: red", "Answer: blue"}
    assert (result["ungraded"], result["n"]) == (len(failed_episodes), 120 - len(failed_episodes))

    search.failure_rate = 0
    assert searchtune.evaluate(*arguments, temperature=1, keep_trained=True)["results"][0]["n"] == 120


@pytest.mark.parametrize(("divisor", "expected"), [(1, "incorrect"), (0, "incorrect"), (-1, "ungraded")])
def test_tool_exception_leaves_episode_ungraded_only_for_outage(toy, tmp_path, divisor, expected):
    (tmp_path / "tools.py").write_text(TOOLS)
    function = {"name": "divide", "arguments": json.dumps({"a": 1, "b": divisor})}
    turns = [{"tool_calls": [{"id": "1", "type": "function", "function": function}]}, {"content": "Answer: blue"}]

    def build_response(body):
        has_tool_result = body["messages"][-1]["role"] == "tool"
        message = {"role": "assistant"} | turns[1 if has_tool_result else 0]
        return RawResponse({"choices": [{"index": 0, "message": message, "finish_reason": "stop"}]})

    with FakeEndpoint(build_response) as server:
        settings = {"agent": {"tools": f"{tmp_path}/tools.py:divide"}, "limit": 1}
        settings["grading"] = server.get_grading_settings() | {"judge": None}
        try:
            searchtune.evaluate("fake:policy", toy.tasks, toy.index, tmp_path / "eval", **settings)
        except searchtune.RunError as run_error:
            assert "no episode could be graded" in str(run_error)
    assert [row["grade"] for row in read_jsonl(tmp_path / "eval" / "rollouts.jsonl")] == [expected]


@pytest.mark.parametrize(
    ("search_error", "expected"),
    [(ValueError("bad syntax"), (1, 0)), (RuntimeError("down"), (0, 1)), (json.JSONDecodeError("", "", 0), (0, 1))],
)
def test_only_rejected_query_counts_as_invalid_search_call(chat, search_error, expected):
    class RaisingSearch(FakeSearch):
        async def search(self, query, count):
            raise search_error

    episode, _ = run_scripted_episode(chat, [format_search_call("a("), "Answer: Rome"], RaisingSearch())
    assert (episode.invalid_calls, episode.failures) == expected


def test_rejections_before_first_success_count_as_failures(chat, tmp_path):
    (tmp_path / "backend.py").write_text("def search(query, count):\n    return [str(int(query))]\n")
    search = open_search(f"{tmp_path}/backend.py:search")
    episodes = [
        run_scripted_episode(chat, [format_search_call(query), "Answer: Rome"], search)[0] for query in ("a", "1", "b")
    ]
    assert [(episode.invalid_calls, episode.failures) for episode in episodes] == [(0, 1), (0, 0), (1, 0)]


def test_grader_exception_leaves_response_ungraded_only_for_outage(tmp_path):
    (tmp_path / "grader.py").write_text(GRADER)
    rows = [{"question": "Sum?", "answers": ["4"], "response": response} for response in ("4", "many", "offline")]
    input_file = write_rows(tmp_path / "replies.jsonl", rows)
    output_file = tmp_path / "graded.jsonl"
    searchtune.grade(input_file, output_file, f"{tmp_path}/grader.py:grade")
    assert [row["grade"] for row in read_jsonl(output_file)] == ["correct", "incorrect", "ungraded"]


def test_connection_errors_of_client_libraries_are_outages():
    with socket.socket() as closed_port:
        closed_port.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed_port.getsockname()[1]}"
        client = openai.OpenAI(base_url=url, api_key="unused", max_retries=0)
        for request in (lambda: httpx2.get(url), lambda: urlopen(url), client.models.list):
            assert is_outage(capture_error(request))
    assert not any(is_outage(capture_error(function)) for function in (lambda: 1 / 0, lambda: {}["key"]))


@pytest.mark.parametrize(("status", "expected"), [(400, False), (404, False), (401, True), (429, True), (503, True)])
def test_http_status_determines_outage(status, expected):
    with FakeEndpoint(lambda body: make_error(status)) as server:
        url = f"{server.url}/chat/completions"
        client = openai.OpenAI(base_url=server.url, api_key="a", max_retries=0)
        requests = (
            lambda: httpx2.post(url, json={}).raise_for_status(),
            lambda: urlopen(url, b"{}"),
            lambda: client.chat.completions.create(model="m", messages=[]),
        )
        assert [is_outage(capture_error(request)) for request in requests] == [expected] * 3
