"""The Chat Completions format, including servers that deviate from it."""

from contextlib import suppress
from typing import Any
from uuid import uuid4

from searchtune.models.chat.reasoning import split_reasoning
from searchtune.models.client.api_format import (
    REFUSAL_MESSAGE,
    ApiFormat,
    build_schema_format,
    normalize_arguments,
    parse_tool_call,
    sanitize_text,
)
from searchtune.models.client.protocol import ChatRequest
from searchtune.types import Message, Row, StopReason, Turn, Usage
from searchtune.utils.errors import ServiceError, TransientError

_CALL_ID_LENGTH = 9  # Mistral accepts no other length
_PLACEHOLDER_SIGNATURE = {"google": {"thought_signature": "skip_thought_signature_validator"}}


class ChatCompletionsFormat(ApiFormat):
    name = "chat"
    path = "/chat/completions"
    optional_fields = (
        *((name, rf"\b{name}\b") for name in ("temperature", "seed", "response_format")),
        # A context length error also names this field.
        (
            "max_completion_tokens",
            r"(?is)^(?=.*max_completion_tokens).*(unsupported|unrecognized|unknown|not permitted)",
        ),
    )

    def build_body(self, model: str, request: ChatRequest, reasoning_effort: str | None) -> Row:
        schema = request.schema and {"type": "json_schema", "json_schema": build_schema_format(request.schema)}
        return {
            "model": model,
            "messages": self._build_history(request.messages),
            "max_completion_tokens": request.max_tokens,
            "temperature": request.temperature,
            "seed": request.seed % 2**31 if request.temperature else None,
            "reasoning_effort": reasoning_effort,
            "response_format": schema,
            "tools": request.tools or None,
            "tool_choice": request.tool_choice if request.tools else None,
        }

    def parse_turn(self, body: Any) -> Turn:
        try:
            choice = body["choices"][0]
            message, finish_reason = choice["message"], choice.get("finish_reason")
            content = message.get("content") or ""
            if isinstance(content, list):
                content = "".join(part["text"] for part in content if part["type"] == "text")
            inline_reasoning, content = split_reasoning(content)
            thinking = message.get("reasoning_content") or message.get("reasoning") or inline_reasoning
            calls = [parse_tool_call(call["function"]) for call in message.get("tool_calls") or []]
            turn = Turn(
                sanitize_text(content),
                calls,
                sanitize_text(thinking),
                StopReason.TOKEN_LIMIT if finish_reason == "length" else None,
            )
        except (AttributeError, LookupError, TypeError):
            raise TransientError("the reply is not a chat completion") from None
        if message.get("refusal") or finish_reason == "content_filter":
            raise ServiceError(REFUSAL_MESSAGE)
        return turn

    def parse_usage(self, body: Any) -> Usage | None:
        with suppress(AttributeError, LookupError, TypeError, ValueError, OverflowError):
            usage = body["usage"]
            prompt_details, completion_details = (
                usage.get(f"{side}_tokens_details") or {} for side in ("prompt", "completion")
            )
            cache_counts = [int(prompt_details.get(name) or 0) for name in ("cached_tokens", "cache_write_tokens")]
            output_tokens, reasoning_tokens = _count_output_tokens(usage, completion_details)
            counts = [int(usage["prompt_tokens"]), output_tokens, *cache_counts, reasoning_tokens]
            # Some servers fill in zeros, or whatever an unset counter holds.
            if all(0 <= token_count < 2**31 for token_count in counts) and counts[0] >= max(1, counts[2] + counts[3]):
                return Usage(*counts)
        return None

    def _extract_items(self, body: Row) -> tuple[list[Row], list[str]]:
        # Servers return null and [] for unused fields, but reject them in a request.
        fields = body["choices"][0]["message"].items()
        message = {name: value for name, value in fields if name == "content" or value not in (None, [])}
        calls = [
            call
            | {
                "id": call.get("id") or uuid4().hex[:_CALL_ID_LENGTH],
                "type": "function",
                "function": normalize_arguments(call["function"]),
            }
            for call in message.pop("tool_calls", None) or []
        ]
        message |= {"role": "assistant"} | ({"tool_calls": calls} if calls else {})
        return [message], [call["id"] for call in calls]

    def _format_message(self, role: str, content: str, calls: dict[str, Row]) -> list[Row]:
        tool_calls = [{"id": call_id, "type": "function", "function": function} for call_id, function in calls.items()]
        return [{"role": role, "content": content} | ({"tool_calls": tool_calls} if calls else {})]

    def _format_tool_result(self, call_id: str, content: str) -> Row:
        return {"role": "tool", "content": content, "tool_call_id": call_id}


CHAT_COMPLETIONS = ChatCompletionsFormat()


def fill_reasoning_content(api_message: Row, message: Message) -> Row:
    """Add the field that DeepSeek requires to an assistant message that has no original."""
    return {"reasoning_content": message.get("reasoning_content", "")} | api_message


def fill_thought_signature(api_message: Row, message: Message) -> Row:
    """Add Google's documented placeholder to the first call, unless it has a signature."""
    if not (calls := api_message.get("tool_calls")):
        return api_message
    return api_message | {"tool_calls": [{"extra_content": _PLACEHOLDER_SIGNATURE} | calls[0], *calls[1:]]}


HISTORY_FIELD_FILLERS = {"reasoning_content": fill_reasoning_content, "thought_signature": fill_thought_signature}


def _count_output_tokens(usage: Row, details: Row) -> tuple[int, int]:
    """Return all output tokens, and the reasoning tokens among them.

    OpenAI includes reasoning in `completion_tokens`. Where a provider does not, `total_tokens` exceeds the sum of
    `prompt_tokens` and `completion_tokens`, or `reasoning_tokens` exceeds `completion_tokens`."""
    completion_tokens = int(usage["completion_tokens"])
    if completion_tokens < 0:
        raise ValueError("negative `completion_tokens`")
    reasoning_tokens = int(details.get("reasoning_tokens") or usage.get("reasoning_tokens") or 0)
    excess_tokens = int(usage.get("total_tokens") or 0) - int(usage["prompt_tokens"]) - completion_tokens
    separate_tokens = max(excess_tokens, reasoning_tokens if reasoning_tokens > completion_tokens else 0)
    return completion_tokens + separate_tokens, max(reasoning_tokens, separate_tokens)
