"""The interface of a hosted API's wire format, and the conversions that all formats share."""

import json
import re
from abc import ABC, abstractmethod
from collections import deque
from contextlib import suppress
from itertools import count
from typing import Any

from searchtune.models.client.protocol import ORIGINAL_KEY, ChatRequest, OriginalMessage
from searchtune.types import Message, Row, ToolCall, Turn, Usage
from searchtune.utils.readers.nesting import decode_call_json

REFUSAL_MESSAGE = "the model or its content filter refused"
# Some servers reject these JSON schema keywords. The reply is still validated against them.
_UNSUPPORTED_KEYWORDS = re.compile(r"(min|max)(imum|Length|Items)|exclusiveM(in|ax)imum|multipleOf|default")


class ApiFormat(ABC):
    name: str
    path: str
    optional_fields: tuple[tuple[str, str], ...]
    """The request fields that a server may reject, each with a pattern that matches its error."""
    min_output_tokens = 1

    @abstractmethod
    def build_body(self, model: str, request: ChatRequest, reasoning_effort: str | None) -> Row:
        """Unset fields have the value None."""

    @abstractmethod
    def parse_turn(self, body: Any) -> Turn:
        """Raise `ServiceError` for a refusal, and `TransientError` if `body` is not in this format."""

    @abstractmethod
    def parse_usage(self, body: Any) -> Usage | None: ...

    def extract_original(self, body: Row) -> OriginalMessage | None:
        """Return None if the message cannot be sent back. `parse_turn` must have accepted `body`."""
        with suppress(ValueError, LookupError):
            items, call_ids = self._extract_items(body)
            original: OriginalMessage = decode_call_json({"api": self.name, "items": items, "call_ids": call_ids})
            return original
        return None

    @abstractmethod
    def _extract_items(self, body: Row) -> tuple[list[Row], list[str]]:
        """Return the history items of the reply, and the ids of its calls."""

    @abstractmethod
    def _format_message(self, role: str, content: str, calls: dict[str, Row]) -> list[Row]:
        """`calls` maps each call id to its `name` and JSON-encoded `arguments`."""

    @abstractmethod
    def _format_tool_result(self, call_id: str, content: str) -> Row: ...

    def _build_history(self, messages: list[Message]) -> list[Row]:
        """Send an original as it came, and rebuild other messages. Tool results are in the order of their calls."""
        generated_ids = (f"call{number:05}" for number in count())
        items: list[Row] = []
        pending_ids: deque[str] = deque()
        for message in messages:
            original = message.get(ORIGINAL_KEY)
            if original and original["api"] == self.name:
                items += original["items"]
                pending_ids = deque(original["call_ids"])
            elif message["role"] != "tool":
                calls = {next(generated_ids): _encode_call(call["function"]) for call in message.get("tool_calls", [])}
                items += self._format_message(message["role"], message["content"], calls)
                pending_ids = deque(calls)
            elif pending_ids:
                items.append(self._format_tool_result(pending_ids.popleft(), message["content"]))
            else:  # a rebuilt message lacks its malformed calls, and servers reject a tool result without its call
                items += self._format_message("user", message["content"], {})
        return items


def build_schema_format(schema: Row) -> Row:
    return {"name": "reply", "schema": _to_strict_schema(schema), "strict": True}


def parse_tool_call(function: Row) -> ToolCall:
    name, raw_arguments = sanitize_text(function["name"]), function["arguments"]
    with suppress(ValueError):
        if isinstance(arguments := decode_call_json(raw_arguments), dict):
            return ToolCall(name, arguments)
    return ToolCall(name, error="the arguments must be a JSON object")


def normalize_arguments(function: Row) -> Row:
    """Return `function` with `arguments` as the text of a JSON object, since servers parse the calls in a history."""
    call = parse_tool_call(function)
    if isinstance(function["arguments"], str) and not call.error:
        return function
    return _encode_call(function | {"arguments": call.arguments})


def sanitize_text(value: str) -> str:
    """Replace lone surrogates, which JSON allows and UTF-8 cannot encode."""
    return value.encode(errors="replace").decode().strip()


def _encode_call(function: Row) -> Row:
    return function | {"arguments": json.dumps(function["arguments"], ensure_ascii=False)}


def _to_strict_schema(schema: Any) -> Any:
    """Require every property and forbid additional ones, as strict mode specifies."""
    if not isinstance(schema, dict):
        return [_to_strict_schema(item) for item in schema] if isinstance(schema, list) else schema
    strict = {
        key: {name: _to_strict_schema(subschema) for name, subschema in value.items()}
        if key in ("properties", "$defs")
        else _to_strict_schema(value)
        for key, value in schema.items()
        if not _UNSUPPORTED_KEYWORDS.fullmatch(key)
    }
    object_constraints = (
        {"required": list(schema["properties"]), "additionalProperties": False} if "properties" in schema else {}
    )
    return strict | object_constraints
