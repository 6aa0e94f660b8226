"""Parsing a turn with a transformers response template, without raising on malformed or incomplete calls."""

import re
from itertools import islice
from typing import Any

from transformers.utils.chat_parsing import ResponseParser, parse_response
from transformers.utils.chat_parsing.response_templates import load_response_template

from searchtune.models.chat.tool_parsers import CALL_TAG, validate_call
from searchtune.types import ToolCall, ToolSchema, Turn
from searchtune.utils.readers.nesting import decode_call_json

MAX_REGIONS = 256  # per field; later text is ignored, because transformers rescans the text for each region
_CALL_LINE_BREAK = re.compile(r"\)[ \t]*\n(?=[\w.-]+\()")


class ResponseTemplateParser:
    """Splits a turn into regions, and then parses each call region alone, so that one error does not lose the turn."""

    def __init__(self, response_template: dict[str, Any]) -> None:
        """Raises `ValueError` if `response_template` is invalid, or has no delimited `tool_calls` field."""
        fields = load_response_template(response_template).fields
        if "tool_calls" not in fields or not fields["tool_calls"].open_re:
            raise ValueError("the response template has no `tool_calls` field with an opening delimiter")
        region_fields: dict[str, Any] = {}
        for name, field in fields.items():
            region_fields[name] = {"content_args": {"strip": False}, "transform": "{content}"}
            if field.open_re:
                region_fields[name]["open_pattern"] = f"(?P<opening>{field.open_re.pattern})"
            if field.close_re:
                region_fields[name]["close_pattern"] = field.close_re.pattern
        region_fields["tool_calls"]["transform"] = ["{opening}", "{content}"]
        call_fields = {"tool_calls": response_template["fields"]["tool_calls"] | {"repeats": False}}
        self._region_template = load_response_template(response_template | {"fields": region_fields})
        self._call_template = load_response_template(response_template | {"fields": call_fields})
        self._open_patterns = [field.open_re for field in fields.values() if field.open_re]
        self._has_python_calls = fields["tool_calls"].content == "python-call-list"

    def parse_turn(self, text: str, tools: list[ToolSchema], is_complete: bool) -> Turn:
        """Unless `is_complete`, text that may belong to a delimiter is omitted: a suffix, and text after a call."""
        for pattern in self._open_patterns:
            if excess_opening := next(islice(pattern.finditer(text), MAX_REGIONS, None), None):
                text = text[: excess_opening.start()]
        parser = ResponseParser(self._region_template, prefix="")
        events = parser.feed(text) + (parser.finalize()[1] if is_complete else [])
        content_chunks: list[str] = []
        reasoning_chunks: list[str] = []
        malformed_texts, calls = [], []
        for event in events:
            if event["field"] == "tool_calls":
                if event["type"] == "region_close":
                    opening, body = event["value"]
                    region_calls = self._parse_calls(opening, body, tools)
                    calls += region_calls
                    if any(call.error for call in region_calls):
                        # Kept for the transcript. `extract_visible_text` hides what follows the tag.
                        malformed_texts.append(CALL_TAG + (opening + body).removeprefix(CALL_TAG))
            elif event["type"] == "region_chunk" and (is_complete or not calls):
                (content_chunks if event["field"] == "content" else reasoning_chunks).append(event["text"])
        if events and events[-1]["field"] == "tool_calls" and events[-1]["type"] != "region_close":
            calls.append(ToolCall(error="the call is not closed"))
        return Turn("".join(content_chunks + malformed_texts), calls, "".join(reasoning_chunks))

    def _parse_calls(self, opening: str, body: str, tools: list[ToolSchema]) -> list[ToolCall]:
        if self._has_python_calls and not body.lstrip().startswith("["):  # OLMo writes one call per line
            body = f"[{_CALL_LINE_BREAK.sub('),', body)}]"
        try:
            calls = parse_response(opening + body, self._call_template, prefix="", tools=list(tools))["tool_calls"]
            return [
                validate_call(decode_call_json(call["function"]), "arguments")
                for call in (calls if isinstance(calls, list) else [calls])
            ]
        except (ValueError, KeyError, TypeError, RecursionError, OverflowError):
            return [ToolCall(error="the call is malformed")]
