"""The request, reply and protocol shared by local and remote chat models."""

import json
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, Self, TypedDict

from searchtune.models.chat.reasoning import split_reasoning
from searchtune.types import Message, Row, StopReason, ToolCall, ToolSchema, Turn, Usage

ORIGINAL_KEY = "original"


class OriginalMessage(TypedDict):
    """An assistant message as its provider sent it, with any signatures and encrypted reasoning."""

    api: str
    items: list[Row]
    call_ids: list[str]


@dataclass(frozen=True)
class ChatRequest:
    messages: list[Message]
    max_tokens: int
    temperature: float = 0.0
    seed: int = 0
    """Identical requests share one cached reply, so each further sample needs a different seed."""
    schema: Row | None = None
    """The JSON schema of the reply."""
    tools: list[ToolSchema] = field(default_factory=list)
    tool_choice: str | Row | None = None

    def remove_originals(self) -> Self:
        return replace(self, messages=remove_originals(self.messages))


@dataclass(frozen=True)
class Reply:
    turn: Turn
    usage: Usage | None = None
    cost: float | None = None
    """The cost of the original request in dollars, or None if it is unknown."""
    original: OriginalMessage | None = None

    def to_message(self) -> Message:
        """Return the message for the next request's history. To store or train on it, use `turn.to_message`."""
        return self.turn.to_message() | ({ORIGINAL_KEY: self.original} if self.original else {})

    @classmethod
    def from_dict(cls, row: Row) -> "Reply":
        turn = row["turn"]
        calls = [ToolCall(**call) for call in turn["calls"]]
        cut_off = turn["cut_off"] and StopReason(turn["cut_off"])
        usage = row["usage"] and Usage(**row["usage"])
        # A cache can hold a reply whose reasoning is still inline.
        thinking, content = (
            (turn["thinking"], turn["content"]) if turn["thinking"] else split_reasoning(turn["content"])
        )
        return cls(Turn(content.strip(), calls, thinking.strip(), cut_off), usage, row["cost"], row.get("original"))


class ChatModel(Protocol):
    identity: Any
    """Everything besides the request that determines a reply. It is part of the cache key."""

    async def complete(self, request: ChatRequest) -> Reply:
        """Raise `ServiceError` if this request failed, and `RunError` if all further ones would."""


def remove_originals(messages: list[Message]) -> list[Message]:
    return [{key: value for key, value in message.items() if key != ORIGINAL_KEY} for message in messages]


def add_schema_instruction(messages: list[Message], schema: Row) -> list[Message]:
    """Describe `schema` in the system prompt too: some servers enforce it without showing it, and some ignore it."""
    instruction = (
        f"Reply with one JSON object and nothing else. Its form: {_describe_schema(schema, schema.get('$defs', {}))}"
    )
    if messages[0]["role"] != "system":
        return [{"role": "system", "content": instruction}, *messages]
    return [messages[0] | {"content": f"{messages[0]['content']}\n\n{instruction}"}, *messages[1:]]


def _describe_schema(schema: Row, definitions: Row) -> str:
    """Return an outline of the expected JSON. Small models that are shown the schema itself copy it."""
    if name := schema.get("$ref", "").rpartition("/")[2]:  # expanded once per path, so recursion ends
        other_definitions = {key: definition for key, definition in definitions.items() if key != name}
        return _describe_schema(definitions[name], other_definitions) if name in definitions else "..."
    if "properties" in schema:
        fields = (
            f"{json.dumps(name)}: {_describe_schema(subschema, definitions)}"
            for name, subschema in schema["properties"].items()
        )
        return f"{{{', '.join(fields)}}}"
    if "items" in schema:
        return f"[{_describe_schema(schema['items'], definitions)}, ...]"
    if "anyOf" in schema:
        return " or ".join(_describe_schema(subschema, definitions) for subschema in schema["anyOf"])
    if "enum" in schema:
        return " or ".join(map(json.dumps, schema["enum"]))
    type_name = str(schema.get("type"))
    return {"boolean": "true or false", "null": "null"}.get(type_name, f"<{schema.get('description', type_name)}>")
