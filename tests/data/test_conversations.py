"""Parsing conversations in other trainers' layouts, and the loss mask that `sft` derives from them."""

import json
from types import SimpleNamespace

import pytest

from searchtune import InputError
from searchtune.commands.import_data import import_data
from searchtune.data.conversations import parse_conversation, read_conversations
from searchtune.data.pairs import read_pairs
from searchtune.data.tasks import read_tasks
from searchtune.settings.agent import AgentSettings
from searchtune.settings.training import SftSettings
from searchtune.training import sft
from tests.support.commands import read_jsonl, write_rows
from tests.support.models import TOOLS
from tests.support.paths import FIXTURES

READER_FIXTURES = FIXTURES / "readers"
USER = {"role": "user", "content": "Who?"}
REPLY = {"role": "assistant", "content": "Ann"}


def decode_targets(chat, transcript):
    episodes = chat.encode_episodes(*transcript.apply_agent_settings(AgentSettings()))
    return [chat.tokenizer.decode([episode.ids[index] for index in episode.completion_indices]) for episode in episodes]


def get_contents(messages):
    return [message["content"] for message in messages]


def test_zero_weight_message_is_excluded_from_loss(tmp_path, chat):
    import_data(READER_FIXTURES / "weight_zero.jsonl", tmp_path / "imported.jsonl", kind="conversations")
    for path in (READER_FIXTURES / "weight_zero.jsonl", tmp_path / "imported.jsonl"):
        [transcript] = read_conversations(path)
        assert decode_targets(chat, transcript) == ["Answer: basement<|im_end|>"]
    import_data(READER_FIXTURES / "weight_zero.jsonl", tmp_path / "tasks.jsonl")
    assert read_jsonl(tmp_path / "tasks.jsonl")[0]["messages"][1]["weight"] == 0


@pytest.mark.parametrize("mask", [{"weight": 0.0}, {"loss": False}, {"train": False}])
def test_masked_call_remains_in_context(chat, mask):
    def parse_with_mask(fields):
        call = {"role": "assistant", "content": "Action: search[x]"} | fields
        return parse_conversation({"messages": [USER, call, {"role": "user", "content": "Observation: y"}, REPLY]})

    [masked], [unmasked] = (
        chat.encode_episodes(*parse_with_mask(fields).apply_agent_settings(AgentSettings())) for fields in (mask, {})
    )
    assert masked.ids == unmasked.ids
    assert decode_targets(chat, parse_with_mask(mask)) == ["Ann<|im_end|>"]


@pytest.mark.parametrize(("weight", "expected_error"), [(0.5, "must be 0 or 1"), (0, "each has `weight` 0")])
def test_invalid_weights_raise_input_error(weight, expected_error):
    with pytest.raises(InputError, match=expected_error):
        parse_conversation({"messages": [USER, REPLY | {"weight": weight}]})


def test_zero_weight_reply_is_not_used_as_reference(tmp_path):
    [task] = read_tasks(write_rows(tmp_path / "chats.jsonl", [{"messages": [USER, REPLY | {"weight": 0}]}]))
    assert "reference" not in task.extra


def test_arrow_null_padding_is_removed():
    transcript = read_conversations(READER_FIXTURES / "null_padded_calls.parquet")[0]
    assert transcript.messages[1]["tool_calls"][0]["function"]["arguments"] == {"ticket_id": "41"}
    assert transcript.tools[0]["function"]["parameters"]["properties"] == {"ticket_id": {"type": "string"}}


def test_explicit_nulls_are_preserved():
    calls = [{"type": "function", "function": {"name": "find", "arguments": {"owner": None}}}]
    function = {"name": "find", "parameters": {"properties": {"owner": {"default": None}}}}
    transcript = parse_conversation({"messages": [USER, REPLY | {"tool_calls": calls}], "tools": [function]})
    assert (transcript.messages[1]["tool_calls"], transcript.tools[0]["function"]) == (calls, function)


def test_alpaca_history_precedes_the_instruction(tmp_path):
    expected = ["When does the Elm Street library open?", "At 09:00.", "And when does it close?", "At 18:00."]
    path = READER_FIXTURES / "alpaca_history.json"
    assert get_contents(read_conversations(path)[0].messages) == expected
    assert get_contents(read_tasks(path)[0].messages) == expected[:3]
    row = {"history": [expected[:2]], "question": expected[2], "answer": "18:00"}
    assert get_contents(read_tasks(write_rows(tmp_path / "tasks.jsonl", [row]))[0].messages) == expected[:3]
    row = {"history": [expected[:2]], "instruction": "Fix:", "input": "teh", "chosen": "the", "rejected": "teh"}
    [pair] = read_pairs(write_rows(tmp_path / "pairs.jsonl", [row]), require_labels=True)
    assert get_contents(pair.messages) == [*expected[:2], "Fix:\n\nteh"]


@pytest.mark.parametrize("has_tools_column", [True, False])
def test_hermes_rows_without_tool_result_are_parsed(has_tools_column):
    row = read_jsonl(READER_FIXTURES / "hermes.jsonl")[1]
    tools = json.loads(row["tools"] if has_tools_column else row.pop("tools"))
    transcript = parse_conversation(dict(row))
    call = {"type": "function", "function": {"name": "get_ticket", "arguments": {"ticket_id": "41"}}}
    assert transcript.messages[1:] == [{"role": "assistant", "content": "", "tool_calls": [call]}]
    assert tools[0] in transcript.tools

    row["conversations"][-1]["value"] = "Which ticket?"
    transcript = parse_conversation(row)
    assert (get_contents(transcript.messages), transcript.tools) == (["Who owns ticket 41?", "Which ticket?"], tools)


@pytest.mark.parametrize(
    "text",
    ["<think>So.</think><search>x</search>", "<tool_call>{'name': 'search', 'arguments': {'query': 'x'}}</tool_call>"],
)
def test_trailing_text_search_becomes_tool_call(text):
    transcript = parse_conversation({"messages": [USER, {"role": "assistant", "content": text}]})
    assert transcript.messages[1]["tool_calls"][0]["function"] == {"name": "search_web", "arguments": {"query": "x"}}


def test_overlong_conversation_is_rejected_in_linear_time(chat, monkeypatch):
    messages = [USER, REPLY] * 100
    encoded_lengths = []
    original_encode = chat._encode_text

    def encode_and_record(text):
        encoded_lengths.append(len(text))
        return original_encode(text)

    conversation_length = len(chat.template.render_text(messages, TOOLS))
    monkeypatch.setattr(chat, "_encode_text", encode_and_record)
    monkeypatch.setattr(sft, "ModelConfig", lambda *_: SimpleNamespace(chat=chat, context_tokens=1000))
    with pytest.raises(InputError, match="longer than 1000 tokens"):
        sft.train_sft(None, [(messages, TOOLS)], None, SftSettings())
    assert sum(encoded_lengths) < 2 * conversation_length


def test_rag_example_keeps_every_result_and_citation_number():
    def build_search(output):
        call = {"type": "function", "function": {"name": "search_web", "arguments": {"query": "x"}}}
        return [{"role": "assistant", "content": "Next.", "tool_calls": [call]}, {"role": "tool", "content": output}]

    outputs = ["[1] a", "Error: the search failed.", "No results.", "[2] b\nNo searches left. Answer now."]
    messages = [
        {"role": "system", "content": f"{AgentSettings().format_system_prompt(4)}\n\nBe brief."},
        USER,
        *(message for output in outputs for message in build_search(output)),
        {"role": "assistant", "content": "Ann [2]."},
        USER,
        *build_search("No results."),
        REPLY,
        USER,
        REPLY,
    ]
    agent = AgentSettings(search_first=True)
    rag_messages, tools = parse_conversation({"messages": messages, "budget": 4}).apply_agent_settings(agent)
    assert not tools
    assert get_contents(rag_messages) == [
        f"{agent.prompt_template}\n\nBe brief.",
        "Search results:\n[1] a\n[2] b\n\nQuestion: Who?",
        "Ann [2].",
        "Search results:\nNo results.\n\nQuestion: Who?",
        "Ann",
        "Who?",
        "Ann",
    ]
