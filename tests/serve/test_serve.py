"""The chat server and the interactive `ask` command."""

import asyncio
import io
import json
import re
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from random import Random

import httpx2
import openai
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import searchtune
from searchtune.agent.streaming import Responder, SearchHistoryCache
from searchtune.commands.ask import open_responder
from searchtune.commands.loaders.search import open_search
from searchtune.inference.engine import InferenceEngine
from searchtune.models.chat.renderer import ChatRenderer
from searchtune.settings.agent import AgentSettings
from searchtune.settings.inference import AskSettings
from searchtune.types import SampleRequest
from tests.support.agents import TASK, ScriptedSampler
from tests.support.chat_server import (
    MARKUP,
    ROUTE,
    BlockingSearch,
    EchoSearchSampler,
    StreamingSampler,
    build_messages,
    build_responder,
    create_completion,
    get_text_deltas,
    is_listening,
    wait_until,
)
from tests.support.commands import read_jsonl, run_cli
from tests.support.fake_endpoint import FakeEndpoint, make_completion, make_error
from tests.support.models import format_search_call, load_causal_lm, make_tokenizer
from tests.support.paths import SHARED

PRIVATE = "my-private-words"
FP32 = {"precision": "fp32"}
FRONT_END_REQUEST = SHARED.parent / "faults" / "requests" / "front_end_tools.json"


@pytest.mark.parametrize("sampler", ["local", "vllm"])
def test_concurrent_greedy_replies_match_eval_with_and_without_streaming(toy, start_server, vllm, tmp_path, sampler):
    searchtune.evaluate(toy.model, toy.tasks, toy.index, tmp_path, temperature=0, keep_trained=True, runtime=FP32)
    expected = {row["messages"][1]["content"]: row for row in read_jsonl(tmp_path / "rollouts.jsonl")}
    runtime = FP32 | ({"vllm": vllm(toy.model / "model").address} if sampler == "vllm" else {})

    def check_reply(index):
        question = list(expected)[index // 2 % 6]
        row = expected[question]
        if index % 2:
            *chunks, last = create_completion(client, question, stream=True, stream_options={"include_usage": True})
            deltas, usage = get_text_deltas(chunks), last.usage
            assert len(deltas) > 1
        else:
            reply = create_completion(client, question)
            deltas, usage = [reply.choices[0].message.content], reply.usage
        assert ("".join(deltas), usage.completion_tokens) == (row["messages"][-1]["content"], row["length"])

    with open_responder(toy.model, toy.index, AskSettings(runtime=runtime)) as responder:
        client = start_server(responder).client
        with ThreadPoolExecutor(32) as clients:
            list(clients.map(check_reply, range(32 if sampler == "local" else 4)))


TEXT_FRAGMENTS = [
    "a",
    "é",
    "語",
    " ",
    "\n",
    "<",
    "<tool_",
    "call>",
    "<tool_call>",
    "</tool_call>",
    "<think>",
    "</think>",
]
TEXT_FRAGMENTS += ["{", '"name"', ': "search_web", "parameters": {"query": "q"}}', format_search_call("q")]
RENDERERS = [ChatRenderer(make_tokenizer("qwen3"), thinking=True), ChatRenderer(make_tokenizer("qwen2_5"))]
RENDERERS[1].tool_call_format = "bare_json"


@settings(max_examples=60)
@given(
    st.lists(st.lists(st.sampled_from(TEXT_FRAGMENTS), max_size=7), min_size=1, max_size=3), st.sampled_from(RENDERERS)
)
@example(
    [["<think>", "x", "</think>", "a", format_search_call("q")], ["<tool_", format_search_call("q"), "call>"], ["a"]],
    RENDERERS[0],
)
def test_streamed_text_concatenates_to_the_reply_without_tool_calls(turns, chat):
    def respond(listener):
        responder = build_responder(StreamingSampler(chat, ["".join(turn) for turn in turns]), BlockingSearch())
        return asyncio.run(responder.generate_response(TASK, Random(0), 2, listener)).text

    events = []
    streamed = respond(events.append)
    assert streamed == "".join(event for event in events if isinstance(event, str))
    # With thinking off, the text before a lone closing tag is streamed before the tag arrives.
    assert streamed == respond(None) or any("</think>" in turn and turn[0] != "<think>" for turn in turns)
    assert not re.search("<tool_call>|x", respond(None))  # x occurs only in reasoning


@pytest.mark.parametrize("thinking", [False, True])
def test_unmatched_closing_think_tag_ends_reasoning(thinking):
    sampler = StreamingSampler(RENDERERS[0], [f"Answer: Tiber {format_search_call('draft')}\n</think>\n\nAnswer: Po"])
    responder = build_responder(sampler, BlockingSearch())
    events = []
    responder = Responder(responder.policy, responder.tools, AgentSettings(thinking=thinking))
    response = asyncio.run(responder.generate_response(TASK, Random(0), 2, events.append))
    assert (response.episode.response, response.episode.calls) == ("Answer: Po", 0)
    assert "".join(events) == ("Answer: Po" if thinking else "Answer: Tiber\n\nAnswer: Po")


def test_responses_include_sources_citations_and_streamed_search_events(start_server):
    server = start_server()
    assert [model.id for model in server.client.models.list()] == [server.client.models.retrieve("searchtune").id]
    reply = create_completion(server.client, "capital")
    message = reply.choices[0].message
    [link] = (annotation.url_citation for annotation in message.annotations)
    assert message.content == f"Looking.\n\nParis [1] {MARKUP}"
    assert (message.content[link.start_index : link.end_index], link.url) == ("[1]", "https://example.org/france")
    assert [(source["id"], source["cited"]) for source in reply.searchtune["sources"]] == [("a", True), ("b", False)]
    assert reply.usage.prompt_tokens == sum(len(request.prompt) for request in server.sampler.requests)

    with server.client.chat.completions.stream(model="any", messages=build_messages("wait")) as stream:
        chunks = (event.chunk for event in stream if event.type == "chunk")
        search_call = next(chunk.searchtune for chunk in chunks if hasattr(chunk, "searchtune"))
        assert search_call == {"call": {"name": "search_web", "arguments": {"query": "wait"}}}
        server.search.release.set()
        assert len(next(chunks).searchtune["found"]) == 2
        final_message = stream.get_final_completion().choices[0].message
    assert (final_message.content, final_message.annotations) == (message.content, message.annotations)


def test_stream_is_data_only_events_ending_in_done(start_server):
    reply = start_server().http.post(ROUTE, json={"messages": build_messages("capital"), "stream": True})
    assert (reply.headers["content-type"], reply.headers["cache-control"]) == ("text/event-stream", "no-store")
    assert re.fullmatch(r"(data: \{.*\}\n\n)+data: \[DONE\]\n\n", reply.text)


def test_follow_up_restores_earlier_searches_only_for_a_matching_history(start_server):
    server = start_server()
    first = create_completion(server.client, "capital").choices[0].message.content
    for first_question, search_count, numbers in (("capital", 2, [1, 3, 4]), ("another", 1, [1, 2])):
        reply = create_completion(server.client, first_question, first, "more")
        prompt = server.sampler.chat.tokenizer.decode(server.sampler.requests[-1].prompt)
        assert prompt.count("Paris is the capital.") == search_count
        assert [source["number"] for source in reply.searchtune["sources"]] == numbers


def test_memory_is_bounded_in_replies_and_in_tokens():
    memory = SearchHistoryCache(2)
    turns = build_messages("long " * 50)
    for question in "abc":
        memory.store_reply(build_messages(question), "ok", turns, [])
    cases = [("a", 99), ("b", 99), ("b", 50)]
    assert [
        turns[0] in memory.restore_searches(build_messages(first, "ok", "?"), max_tokens)[0]
        for first, max_tokens in cases
    ] == [False, True, False]


def test_request_fields_override_budget_max_tokens_and_temperature(start_server):
    server = start_server()
    for fields, expected_budget in (({"tool_choice": "none"}, 0), ({"extra_body": {"budget": 1}}, 1)):
        reply = create_completion(server.client, "capital", **fields)
        assert len(reply.searchtune["sources"]) == 2 * expected_budget
        assert f"allowed: {expected_budget}." in server.sampler.chat.tokenizer.decode(
            server.sampler.requests[-1].prompt
        )
    truncated = create_completion(
        server.client, [{"type": "text", "text": "capital"}], max_completion_tokens=12, temperature=0.5
    )
    assert (truncated.choices[0].finish_reason, truncated.choices[0].message.content) == ("length", "Looking.")
    assert server.sampler.requests[-1].temperature == 0.5


@pytest.mark.skipif(not FRONT_END_REQUEST.exists(), reason="the shared request is absent")
def test_front_end_request_with_optional_tools_is_answered(start_server):
    server = start_server()
    chunks = server.client.chat.completions.create(**json.loads(FRONT_END_REQUEST.read_text()))
    assert "".join(get_text_deltas(chunks)) == f"Looking.\n\nParis [1] {MARKUP}"
    assert "get_time" not in server.sampler.chat.tokenizer.decode(server.sampler.requests[-1].prompt)


def test_client_tools_and_their_turns_are_ignored(start_server):
    server = start_server()
    tool_turns = [{"role": "assistant", "content": None, "tool_calls": [{}]}, {"role": "tool", "content": "12:00"}]
    messages = build_messages("time?", "Noon.", "capital")
    body = {"messages": [messages[0], *tool_turns, *messages[1:]], "tools": [{}], "tool_choice": "auto"}
    assert server.http.post(ROUTE, json=body).status_code == 200
    assert server.http.post(ROUTE, json={"messages": messages}).status_code == 200
    assert server.sampler.requests[0].prompt == server.sampler.requests[2].prompt


@settings(max_examples=40)
@given(
    st.text("abé", min_size=1, max_size=12), st.lists(st.text("abé", min_size=1, max_size=3), min_size=1, max_size=3)
)
def test_reply_ends_before_the_first_stop_sequence(text, stop_sequences):
    prefixes = (text[:end] for end in range(len(text) + 1))
    prefix = next((prefix for prefix in prefixes if prefix.endswith(tuple(stop_sequences))), None)
    expected = text if prefix is None else min(map(prefix.removesuffix, stop_sequences), key=len)
    for sampler_class in (StreamingSampler, ScriptedSampler):
        responder = build_responder(sampler_class(RENDERERS[1], [text]), BlockingSearch())
        events = []
        response = asyncio.run(responder.generate_response(TASK, Random(0), 2, events.append, stop_sequences))
        assert (response.text, "".join(events), response.failure_message) == (expected, expected, "")


def test_stop_sequence_cancels_sampling_and_does_not_match_calls(toy, start_server):
    with open_responder(toy.model, toy.index, AskSettings(runtime=FP32)) as responder:
        client = start_server(responder).client
        full_reply = create_completion(client, "Colour 1?")
        stopped_reply = create_completion(client, "Colour 1?", stop=["search_web", "sw"])
        assert "".join(get_text_deltas(create_completion(client, "Colour 1?", stop=":", stream=True))) == "Answer"
    choice = stopped_reply.choices[0]
    assert (choice.message.content, choice.finish_reason, stopped_reply.searchtune["calls"]) == ("An", "stop", 1)
    assert stopped_reply.usage.completion_tokens < full_reply.usage.completion_tokens


def test_episode_without_an_answer_is_an_error(start_server, chat):
    client = start_server(build_responder(StreamingSampler(chat, [format_search_call("q")]), BlockingSearch())).client
    with pytest.raises(openai.InternalServerError, match="no complete answer"):
        create_completion(client, "capital")
    with pytest.raises(openai.APIError, match="no complete answer"):
        list(create_completion(client, "capital", stream=True))


def test_local_source_links_to_its_passage_and_never_to_a_file(toy, start_server, chat):
    responder = build_responder(EchoSearchSampler(chat, []), open_search(toy.index))
    server = start_server(responder, key="secret")
    [source] = create_completion(server.client, "colour").searchtune["sources"]
    assert server.http.get(source["link"]).status_code == 401
    server.http.headers["authorization"] = "Bearer secret"
    passage = server.http.get(source["link"])
    assert (passage.text, passage.headers["content-type"]) == ("colour\n\nred\n", "text/plain; charset=utf-8")
    for passage_id in ("", str(toy.tasks), "../tasks.jsonl"):
        assert server.http.get("/v1/passages", params={"id": passage_id}).status_code == 404


def test_invalid_requests_get_a_descriptive_error(start_server):
    http = start_server(request_bytes=20_000).http
    for body, status, cause in [
        ("{", 400, "JSON"),
        ({"messages": build_messages("\ud800")}, 400, "JSON"),
        ({"messages": []}, 400, "`messages`"),
        ({"messages": build_messages("a", "b")}, 400, "the role `user`"),
        ({"messages": build_messages([{"type": "image_url"}])}, 400, "only text"),
        ({"messages": build_messages("a"), "budget": 6}, 400, "at most 5"),
        ({"messages": build_messages("a"), "n": 2}, 400, "`n`"),
        ({"messages": build_messages("a"), "tools": [{}], "tool_choice": "required"}, 400, "client tools"),
        ({"messages": build_messages("a"), "tool_choice": {"type": "function"}}, 400, "client tools"),
        ({"messages": build_messages("a"), "function_call": {"name": "f"}}, 400, "client tools"),
        ({"messages": build_messages("a"), "stop": ["a"] * 17}, 400, "at most 16"),
        ({"messages": build_messages("a"), "stop": 7}, 400, "`stop"),
        ({"messages": build_messages("z" * 9000), "stream": True}, 400, "context"),
        ({"messages": build_messages("z" * 30_000)}, 413, "20,000 bytes"),
    ]:
        reply = http.post(ROUTE, content=iter([(body if isinstance(body, str) else json.dumps(body)).encode()]))
        assert (reply.status_code, cause in reply.json()["error"]["message"]) == (status, True)
    assert "POST to" in http.get("/v1/responses").json()["error"]["message"]


def test_access_requires_a_loopback_origin_or_the_api_key(start_server, monkeypatch):
    server = start_server()
    body = {"messages": build_messages("a")}
    for headers, status in [
        ({"origin": server.url}, 200),
        ({"host": "localhost:1"}, 200),
        ({"origin": "https://other.example"}, 403),
        ({"origin": "http://127.0.0.1:1"}, 403),
        ({"origin": "null"}, 403),
        ({"host": "other.example", "origin": "http://other.example"}, 403),
    ]:
        assert server.http.post(ROUTE, json=body, headers=headers).status_code == status
    authenticated_server = start_server(key="secret")
    assert [authenticated_server.http.get(path).status_code for path in ("/", "/health", "/v1/models")] == [
        200,
        200,
        401,
    ]
    assert (
        authenticated_server.http.post(ROUTE, json=body, headers={"authorization": "Bearer secre"}).status_code == 401
    )
    assert create_completion(authenticated_server.client, "a", extra_headers={"host": "other.example"}).choices
    monkeypatch.delenv("SEARCHTUNE_API_KEY", raising=False)
    for flags in (["--host", "0.0.0.0"], ["--port", server.url.rpartition(":")[2]]):
        with pytest.raises(searchtune.InputError, match="listen on"):
            searchtune.serve_agent("m", "s", **{flags[0][2:]: flags[1]})


def test_backend_failure_returns_an_error_without_logging_the_request(start_server, caplog, capfd):
    client = start_server().client
    with pytest.raises(openai.InternalServerError, match="credit is spent"):
        create_completion(client, f"broke {PRIVATE}")
    with pytest.raises(openai.APIError, match="credit is spent"):
        list(create_completion(client, f"broke {PRIVATE}", stream=True))
    assert create_completion(client, "capital").choices
    with (
        FakeEndpoint(lambda body: make_error(400, message=PRIVATE)) as endpoint,
        open_responder("fake:m", BlockingSearch(), AskSettings(grading=endpoint.get_service_settings())) as responder,
        pytest.raises(openai.InternalServerError, match=PRIVATE),
    ):
        create_completion(start_server(responder).client, PRIVATE)
    assert "RunError" in caplog.text
    assert PRIVATE not in caplog.text + "".join(capfd.readouterr())


def test_queue_is_bounded_and_a_disconnect_frees_its_slot(start_server):
    server = start_server(runtime={"concurrency": 1}, queue=0)
    with create_completion(server.client, "wait", stream=True):
        wait_until(lambda: server.search.blocked_count)
        with pytest.raises(openai.RateLimitError):
            create_completion(server.client, "capital")
    wait_until(lambda: not server.search.blocked_count)
    with pytest.raises(openai.APITimeoutError):
        create_completion(server.client, "wait", timeout=0.2)
    wait_until(lambda: not server.search.blocked_count and not server.http.get("/health").json()["requests"])
    assert create_completion(server.client, "capital").choices


def test_http_stays_responsive_while_the_worker_is_blocked(start_server):
    server = start_server(reply_seconds=0.3)
    assert server.http.post(ROUTE, json={"messages": build_messages("block")}).status_code == 504
    wait_until(lambda: server.search.blocked_count)
    assert server.http.get("/health").json() == {"status": "ok", "requests": 0}


def test_engine_aborts_a_cancelled_request(tiny):
    causal_lm = load_causal_lm(tiny, trainable=False, micro_batch_tokens=16)
    forward_passes = []
    causal_lm.model.get_input_embeddings().register_forward_hook(lambda *_: forward_passes.append(1))

    async def cancel_request():
        request = asyncio.create_task(InferenceEngine(causal_lm).sample(SampleRequest(list(range(400)), 9, 0, 0)))
        while not forward_passes:
            await asyncio.sleep(0)
        request.cancel()
        for _ in range(500):
            await asyncio.sleep(0)

    asyncio.run(cancel_request())
    assert len(forward_passes) == 1


def test_sigterm_drains_in_flight_requests(toy):
    request_received, release_reply = threading.Event(), threading.Event()
    with FakeEndpoint(lambda body: request_received.set() or (release_reply.wait(20) and "Done")) as endpoint:
        flags = [
            "--model",
            "fake:m",
            "--grading.endpoints.fake.url",
            endpoint.url,
            "--search",
            toy.index,
            "--port",
            "0",
        ]
        server = subprocess.Popen(
            [sys.executable, "-m", "searchtune", "serve", *flags], stderr=subprocess.PIPE, text=True
        )
        try:
            url = next(line for line in server.stderr if "Serving at" in line).split()[-1]
            with ThreadPoolExecutor(1) as thread:
                reply = thread.submit(httpx2.post, url + ROUTE, json={"messages": build_messages(PRIVATE)}, timeout=60)
                assert request_received.wait(60)
                server.send_signal(signal.SIGTERM)
                wait_until(lambda: not is_listening(url))
                release_reply.set()
            assert reply.result().json()["choices"][0]["message"]["content"] == "Done"
            assert (server.communicate(timeout=30)[1], server.returncode) == ("", 0)
        finally:
            server.kill()


def test_interactive_ask_keeps_history_and_prints_only_replies_to_stdout(toy, monkeypatch, capsys):
    def respond(body):
        search_call = {"id": "1", "function": {"name": "search_web", "arguments": '{"query": "colour"}'}}
        return (
            "Red [1]\x1b" if body["messages"][-1]["role"] == "tool" else make_completion(None, tool_calls=[search_call])
        )

    monkeypatch.setattr(sys, "stdin", io.StringIO("One?\n\nTwo?\n/new\nThree?\n"))
    with FakeEndpoint(respond) as server:
        assert (
            run_cli("ask", "--model", "fake:m", "--grading.endpoints.fake.url", server.url, "--search", toy.index) == 0
        )
    printed = capsys.readouterr()
    assert printed.out == "Red [1]\ufffd\n" * 3
    assert printed.err.count("Sources cited:\n  [1] colour - p\n") == 3
    assert [len(body["messages"]) for body in server.requests] == [2, 4, 6, 8, 2, 4]
