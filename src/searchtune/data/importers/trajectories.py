"""Extracts the conversation and tool schemas from a row of a chat log or of another trainer's trajectories."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from searchtune.data.importers.answers import flatten_answers, pop_answers
from searchtune.data.importers.messages import (
    decode_messages,
    drop_nulls,
    normalize_message,
    parse_messages,
    pop_history,
)
from searchtune.data.importers.text_tool_calls import ImportedConversation, convert_text_calls, get_tool_name
from searchtune.types import Message, Row, ToolSchema
from searchtune.utils.errors import InputError
from searchtune.utils.readers.cells import decode_cell, decode_field
from searchtune.utils.readers.rows import coerce_text, pop_field

MESSAGE_FIELDS = ("messages", "conversations", "conversation")
FAILED_TRAJECTORY_REASON = "that their own trainer marked wrong"
_TOOLS_BLOCK = re.compile(r"<tools>((?:(?!</?tools>).)*+)</tools>", re.DOTALL)


def pop_conversation(row: Row, answers: Sequence[str] = ()) -> ImportedConversation | None:
    """Remove and convert the fields of the OpenAI, ShareGPT, Alpaca, Self-Instruct or prompt-and-completion layout."""
    raw_messages = pop_field(row, *MESSAGE_FIELDS) or _pop_prompt_and_completion(row)
    if raw_messages is None:
        return None
    messages = decode_messages(raw_messages)
    if system_prompt := pop_field(row, "system"):
        messages = [{"role": "system", "content": system_prompt}, *messages]
    messages = list(map(normalize_message, messages))
    tools = _parse_tool_schemas(decode_field(pop_field(row, "tools", "functions") or []))
    if not tools:
        tool_prompts = filter(_is_tool_prompt, messages)
        tools = [tool for prompt in tool_prompts for tool in _parse_prompt_tools(prompt["content"])]
    if conversation := convert_text_calls(messages, tools, answers):
        return conversation
    if tools and not any("tool_calls" in message for message in messages):
        # The chat template renders the tool schemas, so the prompt would duplicate them.
        messages = [message for message in messages if not _is_tool_prompt(message)]
    return ImportedConversation(parse_messages(messages), tools or None)


def get_gold_answers(row: Row) -> list[str]:
    """Return the gold answers of a trajectory without modifying `row`."""
    return flatten_answers(pop_answers(dict(row)))


def _is_tool_prompt(message: Message) -> bool:
    return message["role"] == "system" and "</tools>" in message["content"] and "<tool_call>" in message["content"]


def _parse_prompt_tools(text: str) -> list[ToolSchema]:
    """Parse the schemas in a Hermes system prompt: a list, or one per line."""
    for block in _TOOLS_BLOCK.findall(text):
        if content := block.strip():
            with suppress(InputError):
                return _parse_tool_schemas(decode_field(block) if content.startswith("[") else content.splitlines())
    return []


def _has_null_keyword(value: Any) -> bool:
    """In a JSON schema only `default` and `const` may be null, so any other null is Arrow's padding."""
    if isinstance(value, dict):
        return any(
            _has_null_keyword(item) or item is None for key, item in value.items() if key not in ("default", "const")
        )
    return isinstance(value, list) and any(map(_has_null_keyword, value))


def _parse_tool_schemas(value: Any) -> list[ToolSchema]:
    """Convert a list of OpenAI tools or bare function schemas to OpenAI tools."""
    value = list(map(decode_field, value)) if isinstance(value, list) else value
    if isinstance(value, list) and all(isinstance(tool, dict) for tool in value):
        value = drop_nulls(value) if _has_null_keyword(value) else value
        tools = [tool if "function" in tool else {"type": "function", "function": tool} for tool in value]
        if all(isinstance(tool["function"], dict) and isinstance(get_tool_name(tool), str) for tool in tools):
            return tools
    raise InputError("`tools` must be a list of function schemas, each with a `name`")


def _pop_prompt_and_completion(row: Row) -> list[Message] | None:
    """Return None, and leave `row` unchanged, if it lacks a prompt or a completion."""
    fields = dict(row)
    instances = decode_cell(pop_field(fields, "instances"))
    if instances and isinstance(instances, list) and isinstance(instances[0], dict):
        fields |= instances[0]
    prompt = pop_field(fields, "instruction") or pop_field(fields, "prompt")
    completion = pop_field(fields, "output", "response", "completion")
    if prompt is None or completion is None:
        return None
    messages = decode_field(prompt)
    if not (isinstance(messages, list) and all(isinstance(message, dict) and message for message in messages)):
        parts = [prompt, pop_field(fields, "input", "context")]
        text = "\n\n".join(coerce_text(part, "instruction") for part in parts if part is not None)
        messages = [{"role": "user", "content": text}]
    elif isinstance(decode_cell(completion), list):  # TRL's conversational completion, in a table cell
        completion = decode_cell(completion)
    history = pop_history(fields)
    row.clear()
    row |= fields
    replies = completion if isinstance(completion, list) else [{"role": "assistant", "content": completion}]
    return [*history, *messages, *replies]
