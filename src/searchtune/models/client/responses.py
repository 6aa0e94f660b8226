"""The format of OpenAI's Responses API. Requests are stateless, so the encrypted reasoning is part of the history."""

from contextlib import suppress
from typing import Any

from searchtune.models.client.api_format import (
    REFUSAL_MESSAGE,
    ApiFormat,
    build_schema_format,
    normalize_arguments,
    parse_tool_call,
    sanitize_text,
)
from searchtune.models.client.chat_completions import CHAT_COMPLETIONS
from searchtune.models.client.protocol import ChatRequest
from searchtune.types import Row, StopReason, Turn, Usage
from searchtune.utils.errors import ServiceError, TransientError


class ResponsesFormat(ApiFormat):
    name = "responses"
    path = "/responses"
    optional_fields = (
        ("temperature", r"\btemperature\b"),
        ("include", r"""['"`]include\b"""),  # a model without reasoning may reject it
        ("text", r"\btext\.format\b"),
    )
    min_output_tokens = 16

    def build_body(self, model: str, request: ChatRequest, reasoning_effort: str | None) -> Row:
        tool_choice = request.tool_choice
        if isinstance(tool_choice, dict):
            tool_choice = {"type": "function"} | tool_choice["function"]
        return {
            "model": model,
            "input": self._build_history(request.messages),
            "store": False,
            "include": ["reasoning.encrypted_content"],
            "max_output_tokens": max(request.max_tokens, self.min_output_tokens),
            "temperature": request.temperature,
            "reasoning": reasoning_effort and {"effort": reasoning_effort},
            "text": request.schema and {"format": {"type": "json_schema"} | build_schema_format(request.schema)},
            # Strict mode is this API's default, and would make a tool's optional parameters required.
            "tools": [{"type": "function", "strict": False} | tool["function"] for tool in request.tools] or None,
            "tool_choice": tool_choice if request.tools else None,
        }

    def parse_turn(self, body: Any) -> Turn:
        try:
            output, status = body["output"], body["status"]
            messages = _select_items(output, "message")
            final_messages = [message for message in messages if message.get("phase") == "final_answer"] or messages
            parts = [part for message in final_messages for part in message["content"]]
            reasoning_parts = [
                part for item in _select_items(output, "reasoning") for part in item.get("content") or item["summary"]
            ]
            turn = Turn(
                _join_text(_select_items(parts, "output_text")),
                [parse_tool_call(call) for call in _select_items(output, "function_call")],
                _join_text(reasoning_parts),
                StopReason.TOKEN_LIMIT if status == "incomplete" else None,
            )
            incomplete_reason = (body.get("incomplete_details") or {}).get("reason")
        except (AttributeError, LookupError, TypeError):
            raise TransientError("the reply is not a Responses API object") from None
        if _select_items(parts, "refusal") or incomplete_reason == "content_filter":
            raise ServiceError(REFUSAL_MESSAGE)
        if status not in ("completed", "incomplete"):
            raise TransientError("the reply's `status` is neither completed nor incomplete")
        return turn

    def parse_usage(self, body: Any) -> Usage | None:
        with suppress(AttributeError, LookupError, TypeError):
            usage = {
                name.replace("input", "prompt").replace("output", "completion"): value
                for name, value in body["usage"].items()
            }
            return CHAT_COMPLETIONS.parse_usage({"usage": usage})
        return None

    def _extract_items(self, body: Row) -> tuple[list[Row], list[str]]:
        output = body["output"]
        if not all(item.get("encrypted_content") or item.get("content") for item in _select_items(output, "reasoning")):
            raise ValueError("a reasoning item has only an id, which a stateless request cannot refer to")
        items = [normalize_arguments(item) if item["type"] == "function_call" else item for item in output]
        call_ids = [call["call_id"] for call in _select_items(output, "function_call")]
        return [{name: value for name, value in item.items() if value is not None} for item in items], call_ids

    def _format_message(self, role: str, content: str, calls: dict[str, Row]) -> list[Row]:
        call_items = [{"type": "function_call", "call_id": call_id} | function for call_id, function in calls.items()]
        return ([{"role": role, "content": content}] if content or not calls else []) + call_items

    def _format_tool_result(self, call_id: str, content: str) -> Row:
        return {"type": "function_call_output", "call_id": call_id, "output": content}


RESPONSES = ResponsesFormat()


def _select_items(items: list[Row], item_type: str) -> list[Row]:
    return [item for item in items if item["type"] == item_type]


def _join_text(parts: list[Row]) -> str:
    return sanitize_text("\n\n".join(part["text"] for part in parts))
