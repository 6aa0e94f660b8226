"""Parses chat messages in the OpenAI and ShareGPT layouts and their variants."""

import re
from itertools import pairwise
from typing import Any

from searchtune.types import Message, Row
from searchtune.utils.errors import InputError
from searchtune.utils.readers.cells import decode_field, parse_boolean
from searchtune.utils.readers.nesting import decode_call_json
from searchtune.utils.readers.rows import coerce_text, pop_field

_ROLE_ALIASES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "function_call"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function"), "tool"),
}
_INLINE_THINKING = re.compile(r"\s*<think>(.*?)</think>(.*)", re.DOTALL)


def parse_messages(value: Any) -> list[Message]:
    messages = [_parse_message(message) for message in decode_messages(value)]
    roles = [message["role"] for message in messages if message["role"] != "system"]
    if not roles or roles[0] != "user":
        raise InputError("`messages` must open with a user message, after any system message")
    if any(first == second == "assistant" for first, second in pairwise(roles)):
        raise InputError("`messages` has two assistant messages in a row")
    return messages


def decode_messages(value: Any) -> list[Message]:
    """Decode a field to raw messages. Arrow's JSON type stores the list, or each message, as a string."""
    value = decode_field(value)
    messages: list[Any] = list(map(decode_field, value)) if isinstance(value, list) else [None]
    if not all(isinstance(message, dict) for message in messages):
        raise InputError("`messages` must be a list of objects with `role` and `content`")
    return drop_nulls(messages) if has_null_padding(messages) else messages


def has_null_padding(messages: list[Message]) -> bool:
    """Arrow gives every struct the keys of all rows, so that even a user message has null `tool_calls`."""
    return any(
        message.get("role") == "user" and message.get(name, []) is None
        for message in messages
        for name in ("tool_calls", "function_call")
    )


def drop_nulls(value: Any) -> Any:
    """Remove the keys with a null value from all objects in `value`."""
    if isinstance(value, dict):
        return {key: drop_nulls(item) for key, item in value.items() if item is not None}
    return list(map(drop_nulls, value)) if isinstance(value, list) else value


def pop_history(row: Row) -> list[Message]:
    """Remove and return the previous turns in `history`: Alpaca's [prompt, reply] pairs, or messages."""
    history = decode_field(pop_field(dict(row), "history"))
    if not isinstance(history, list):
        return []
    if all(isinstance(turn, list) and len(turn) == 2 for turn in history):
        history = [
            {"role": role, "content": text}
            for turn in history
            for role, text in zip(("user", "assistant"), turn, strict=True)
        ]
    elif not all(isinstance(message, dict) and pop_field(dict(message), "role", "from") for message in history):
        return []  # an unrelated column of that name
    pop_field(row, "history")
    return list(history)


def is_trained(message: Message) -> bool:
    """Whether the tokens of `message` contribute to the SFT loss."""
    return bool(message["role"] == "assistant" and message.get("weight", 1))


def normalize_message(raw_message: Message) -> Message:
    """Convert an OpenAI or ShareGPT message to the OpenAI layout. Inline tags remain in its text."""
    fields = dict(raw_message)
    raw_role = pop_field(fields, "role", "from")
    if (role := _ROLE_ALIASES.get(str(raw_role).strip().lower())) is None:
        raise InputError(f"a message's `role` must be system, user, assistant or tool, not {raw_role!r}")
    message: Message = {"role": role, "content": _parse_content(pop_field(fields, "content", "value"))}
    if raw_role == "function_call":
        fields["tool_calls"] = decode_field(message["content"])
        message["content"] = ""
    if role == "assistant":
        if thinking := pop_field(fields, "reasoning_content", "reasoning"):
            message["reasoning_content"] = coerce_text(thinking, "reasoning_content")
        if calls := decode_field(pop_field(fields, "tool_calls", "function_call")):
            message["tool_calls"] = [parse_tool_call(call) for call in (calls if isinstance(calls, list) else [calls])]
        weight = pop_field(fields, "weight", "loss", "train", "training")  # the keys of OpenAI, ms-swift and Axolotl
        if weight is not None and not parse_boolean(weight):
            if parse_boolean(weight) is None:
                raise InputError(f"a message's `weight` must be 0 or 1, not {weight!r}")
            message["weight"] = 0
    return message


def strip_tag_instructions(text: str) -> str:
    """Remove the tag-format instructions that WebDancer and Search-R1 prepend to a question."""
    for tag, label in (("</tools>", "\nUser:"), ("</search>", "Question:")):
        if question := text.partition(tag)[2].partition(label)[2].strip():
            return question
    return text


def parse_tool_call(call: Any) -> dict[str, Any]:
    try:
        call = decode_field(call)
        function = call.get("function", call)
        name, arguments = function["name"], function["arguments"]
        # Chat templates need a dict; the OpenAI layout has a JSON string.
        arguments = dict(decode_call_json(arguments))
    except (AttributeError, KeyError, TypeError, ValueError):
        raise InputError("a tool call needs a `name`, and `arguments` that are a JSON object") from None
    return {"type": "function", "function": {"name": coerce_text(name, "name"), "arguments": arguments}}


def _parse_message(raw_message: Message) -> Message:
    message = normalize_message(raw_message)
    if message["role"] == "assistant" and (match := _INLINE_THINKING.fullmatch(message["content"])):
        message["content"] = match[2].strip()
        if match[1].strip():
            message["reasoning_content"] = match[1].strip()
    if message["role"] in ("user", "assistant") and not message["content"] and "tool_calls" not in message:
        raise InputError(f"a message from the {message['role']} has no `content`")
    return message


def _parse_content(value: Any) -> str:
    if isinstance(value, list) and all(isinstance(part, dict) and "text" in part for part in value):
        return "\n".join(coerce_text(part["text"], "text") for part in value)
    return "" if value is None else coerce_text(value, "content")
