"""Parsers for the three most common tool call formats, and extraction of a turn's user-visible text.

Unlike a response template, they tell the model what is wrong with a call. Each returns the remaining text and the
calls, and never raises.
"""

import re
from collections.abc import Callable, Iterable

from searchtune.types import ToolCall, ToolSchema, Turn
from searchtune.utils.readers.nesting import decode_call_json

ToolParser = Callable[[str, list[ToolSchema]], tuple[str, list[ToolCall]]]

_CALL_BLOCK = re.compile(r"<tool_call>(.*?)(</tool_call>|\Z)", re.DOTALL)
_FUNCTION = re.compile(r"\s*<function=([^>\n]+)>(.*)</function>\s*", re.DOTALL)
# An unclosed parameter matches to the end of the text, which avoids a quadratic scan.
_PARAMETER = re.compile(r"<parameter=([^<>\n]+)>\n?(.*?)(\n?</parameter>|\Z)", re.DOTALL)
_BARE_CALL = re.compile(r'\s*(?:<\|python_tag\|>)?(\{\s*(?:"type":\s*"function",\s*)?"name".*)', re.DOTALL)
CALL_TAG = "<tool_call>"
_BARE_CALL_PREFIX = re.compile(r'<\|python_tag\|>|\{\s*"(name|type)"')
_BARE_OPENING = re.compile(r'\{\s*("\w{0,4})?')
# Matched against reversed text: whitespace, an incomplete UTF-8 character or an incomplete tag.
_INCOMPLETE_SUFFIX = re.compile(r"(?:\s|\ufffd|[a-z_|]{0,12}<)*")


def parse_json_calls(text: str, tools: list[ToolSchema]) -> tuple[str, list[ToolCall]]:
    """`<tool_call>{"name": ..., "arguments": {...}}</tool_call>`, as in Qwen2.5 and Qwen3."""
    return _parse_call_blocks(text, lambda body: _parse_json_call(body, "arguments"))


def parse_xml_calls(text: str, tools: list[ToolSchema]) -> tuple[str, list[ToolCall]]:
    """`<tool_call><function=NAME><parameter=KEY>VALUE</parameter></function></tool_call>`, as in Qwen3.5."""
    return _parse_call_blocks(text, lambda body: _parse_xml_call(body, tools))


def parse_bare_json_call(text: str, tools: list[ToolSchema]) -> tuple[str, list[ToolCall]]:
    """A turn that consists of `{"name": ..., "parameters": {...}}`, as in Llama 3."""
    match = _BARE_CALL.fullmatch(text)
    if not match or '"parameters"' not in text:
        return text, []
    call = _parse_json_call(match[1], "parameters")
    return text if call.error else "", [call]


TOOL_PARSERS: dict[str, ToolParser] = {
    "json": parse_json_calls,
    "xml": parse_xml_calls,
    "bare_json": parse_bare_json_call,
}


def extract_visible_text(turn: Turn) -> str:
    """Return the user-visible text of `turn`, without reasoning or tool calls, even malformed ones."""
    if turn.cut_off:
        return extract_visible_prefix(turn)
    return "" if turn.calls and _BARE_CALL_PREFIX.match(turn.content) else turn.content.partition(CALL_TAG)[0].rstrip()


def extract_visible_prefix(partial_turn: Turn) -> str:
    """Return the prefix of the visible text that no continuation of `partial_turn` can change."""
    text = partial_turn.content.partition(CALL_TAG)[0]
    incomplete_suffix = _INCOMPLETE_SUFFIX.match(text[::-1])
    text = text[: len(text) - (incomplete_suffix.end() if incomplete_suffix else 0)]
    return "" if _BARE_CALL_PREFIX.match(text) or _BARE_OPENING.fullmatch(text) else text


def split_unparsed_call(text: str, tool_names: Iterable[str]) -> tuple[str, str]:
    """Split `text` at its first tool call, in any format. The second part is empty if there is no call."""
    name = f"(?:{'|'.join(map(re.escape, tool_names))})"
    bare_call = rf'\{{\s*(?:"type":\s*"function",\s*)?"name":\s*"{name}"'
    match = re.search(rf"{CALL_TAG}|<\|python_tag\|>|<function={name}>|{bare_call}", text)
    return (text[: match.start()].rstrip(), text[match.start() :]) if match else (text, "")


def validate_call(call: object, arguments_key: str) -> ToolCall:
    if not isinstance(call, dict) or not isinstance(call.get("name"), str):
        return ToolCall(error="the call has no name")
    if not isinstance(call.get(arguments_key), dict):
        return ToolCall(error=f"{arguments_key} must be an object")
    return ToolCall(call["name"], call[arguments_key])


def _parse_call_blocks(text: str, parse_call: Callable[[str], ToolCall]) -> tuple[str, list[ToolCall]]:
    calls = []

    def extract_call(block: re.Match[str]) -> str:
        call = parse_call(block[1]) if block[2] else ToolCall(error="the call is not closed")
        calls.append(call)
        return block[0] if call.error else ""  # a malformed call stays in the text, for the transcript

    return _CALL_BLOCK.sub(extract_call, text), calls


def _parse_json_call(body: str, arguments_key: str) -> ToolCall:
    try:
        call = decode_call_json(body)
    except ValueError:
        return ToolCall(error="the call is not valid JSON")
    return validate_call(call, arguments_key)


def _parse_xml_call(body: str, tools: list[ToolSchema]) -> ToolCall:
    function = _FUNCTION.fullmatch(body)
    if not function:
        return ToolCall(error="the call has no function block")
    schemas = {tool["function"]["name"]: tool["function"].get("parameters", {}) for tool in tools}
    properties = schemas.get(function[1], {}).get("properties", {})
    arguments = {}
    for key, value, closing_tag in _PARAMETER.findall(function[2]):
        if not closing_tag:
            return ToolCall(error=f"{key} is not closed")
        # XML values are untyped, so only the schema distinguishes "7" from 7.
        value_type = properties.get(key, {}).get("type", "string")
        try:
            arguments[key] = (
                value
                if value_type == "string"
                else decode_call_json(value.lower() if value_type == "boolean" else value)
            )
        except ValueError:
            return ToolCall(error=f"{key} must be of type {value_type}")
    return ToolCall(function[1], arguments)
