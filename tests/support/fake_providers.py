"""Loopback servers that reject requests as hosted providers do, with the error texts that their users report.

Every request is checked against the types of OpenAI's SDK, which the other providers document for these endpoints too.
A model searches `search_count` times for each question, and then answers.
"""

import json
from collections.abc import Iterable
from functools import cache
from itertools import count, takewhile
from types import UnionType
from typing import Literal, Required, Union, get_args, get_origin

from openai.types.chat import ChatCompletion
from openai.types.chat.completion_create_params import CompletionCreateParamsNonStreaming
from openai.types.responses import Response
from openai.types.responses.response_create_params import ResponseCreateParamsNonStreaming
from typing_extensions import get_type_hints, is_typeddict

from tests.support.fake_endpoint import FakeEndpoint, RawResponse, make_completion, make_error

API_KEY = "sk-dummy-0123456789"
QUERY = "Größe 東京"
ARGUMENTS = f'{{ "query":"{QUERY}" }}'  # json.dumps would format it differently
ANSWER = "Answer: Paris"
SECRET_PREFIX = "opaque-"
RESPONSE_USAGE = {
    "input_tokens": 100,
    "input_tokens_details": {"cached_tokens": 40, "cache_write_tokens": 5},
    "output_tokens": 30,
    "output_tokens_details": {"reasoning_tokens": 20},
    "total_tokens": 130,
}


@cache
def _get_field_types(typed_dict):
    return get_type_hints(typed_dict, include_extras=True)


def matches_type(value, annotation, extra_fields=()):
    """Unlike pydantic's validation of a TypedDict, this rejects unknown fields and checks `Iterable` fields eagerly."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin in (Union, UnionType, Required):
        return any(matches_type(value, argument, extra_fields) for argument in arguments)
    if origin is Literal:
        return value in arguments
    if origin in (list, Iterable):
        return isinstance(value, list) and all(matches_type(item, arguments[0], extra_fields) for item in value)
    if not is_typeddict(annotation):
        return isinstance(value, (int, float) if annotation is float else origin or annotation)
    field_types = _get_field_types(annotation)
    return (
        isinstance(value, dict)
        and all(name in value for name, field_type in field_types.items() if get_origin(field_type) is Required)
        and all(
            matches_type(item, field_types[name], extra_fields) if name in field_types else name in extra_fields
            for name, item in value.items()
        )
    )


def make_output_message(text, **fields):
    content = [{"type": "output_text", "text": text, "annotations": []}]
    return {"type": "message", "id": "msg_1", "role": "assistant", "status": "completed", "content": content} | fields


def make_response(*output, **fields):
    body = {"id": "resp_1", "object": "response", "created_at": 0, "model": "m", "status": "completed", "error": None}
    body |= {"parallel_tool_calls": True, "tool_choice": "auto", "tools": []}
    body |= {"output": list(output), "usage": RESPONSE_USAGE} | fields
    Response.model_validate(body)
    return RawResponse(body)


def _select_current_turn(history):
    return list(takewhile(lambda item: item.get("role") != "user", reversed(history)))


def _build_rejection(message, param=None, status=400):
    return make_error(status, "invalid_request_error", message, param)


class FakeProvider(FakeEndpoint):
    extra_fields = ()
    """The provider's additions to the SDK's types."""

    def __init__(self, search_count=1, obeys_tool_choice=True):
        super().__init__(None)
        self.search_count, self.obeys_tool_choice = search_count, obeys_tool_choice
        self.paths, self.errors = [], []
        self.issued_secrets = set()
        self._counter = count()

    def get_service_settings(self, **endpoint):
        return super().get_service_settings(key_variable="PROVIDER_KEY", **endpoint)

    def handle_post(self, path, headers, body):
        self.paths.append(path.removeprefix("/v1"))
        reply = self._check_key(headers) or self._route_request(path, body)
        if isinstance(reply, RawResponse) and reply.status != 200:
            self.errors.append(json.dumps(reply.body))
        return reply

    def list_models(self, headers):
        return self._check_key(headers) or RawResponse({"data": []})

    def _check_key(self, headers):
        return None if headers["Authorization"] == f"Bearer {API_KEY}" else make_error(401, "invalid_api_key")

    def _route_request(self, path, body):
        if path != "/v1/chat/completions":
            return make_error(404)
        if not matches_type(body, CompletionCreateParamsNonStreaming, self.extra_fields):
            return _build_rejection("The request does not match the SDK's types.")
        messages = body["messages"]
        call_ids = [call["id"] for message in messages for call in message.get("tool_calls", [])]
        if call_ids != [message["tool_call_id"] for message in messages if message["role"] == "tool"]:
            return _build_rejection("An assistant message with 'tool_calls' must be followed by tool messages.")
        return self._check_chat_request(body) or self._create_completion(body)

    def _check_chat_request(self, body):
        return None

    def _add_provider_fields(self, message):
        pass

    def _issue_secret(self):
        secret = f"{SECRET_PREFIX}{next(self._counter)}"
        self.issued_secrets.add(secret)
        return secret

    def _should_search(self, body, result_count):
        may_call = "tools" in body and not (self.obeys_tool_choice and body.get("tool_choice") == "none")
        return may_call and result_count < self.search_count

    def _create_completion(self, body):
        message = {"content": ANSWER, "refusal": None, "annotations": []}
        if self._should_search(body, sum(item["role"] == "tool" for item in _select_current_turn(body["messages"]))):
            function = {"name": "search_web", "arguments": ARGUMENTS}
            call = {"id": f"call_{next(self._counter)}", "type": "function", "function": function}
            message |= {"content": None, "tool_calls": [call]}
        self._add_provider_fields(message)
        reply = make_completion(**message)
        metadata = {"id": "c", "object": "chat.completion", "created": 0, "model": "m", "usage": None}
        ChatCompletion.model_validate(reply.body | metadata)
        return reply


class FakeOpenAI(FakeProvider):
    """A reasoning model. A name that ends in `-pro` is offered only on /responses. `script` replaces its Responses."""

    has_responses_api = True

    def _route_request(self, path, body):
        if path != "/v1/responses" or not self.has_responses_api:
            return super()._route_request(path, body)
        if not (matches_type(body, ResponseCreateParamsNonStreaming) and "model" in body):
            return _build_rejection("The request does not match the SDK's types.")
        return self._check_responses_request(body) or (self.script or self._create_response)(body)

    def _check_chat_request(self, body):
        if body["model"].endswith("-pro"):
            return _build_rejection(
                "This model is only supported in v1/responses and not in v1/chat/completions.", "model", 404
            )
        if "tools" in body and body.get("reasoning_effort") != "none":
            return _build_rejection(
                f"Function tools with reasoning_effort are not supported for {body['model']} in /v1/chat/completions. "
                "To use function tools, use /v1/responses or set reasoning_effort to 'none'.",
                "reasoning_effort",
            )
        return None

    def _check_responses_request(self, body):
        assert body["store"] is False
        items = body["input"]
        if body.get("temperature", 1) != 1:
            return _build_rejection(
                "Unsupported parameter: 'temperature' is not supported with this model.", "temperature"
            )
        if body["max_output_tokens"] < 16:
            return _build_rejection("Invalid 'max_output_tokens': integer below minimum value. Expected a value >= 16.")
        for previous_item, item in zip([{}, *items], items, strict=False):
            if item.get("type") == "reasoning" and not item.get("encrypted_content"):
                return _build_rejection(
                    "Item not found. Items are not persisted when `store` is set to false.", "input", 404
                )
            if item.get("type") == "reasoning" and item["encrypted_content"] not in self.issued_secrets:
                return make_error(400, "invalid_encrypted_content", "The encrypted content could not be verified.")
            if item.get("id", "").startswith(("fc_", "msg_")) and previous_item.get("type") != "reasoning":
                return _build_rejection(
                    f"Item '{item['id']}' was provided without its required 'reasoning' item.", "input"
                )
        call_ids, result_ids = (
            [item["call_id"] for item in items if item.get("type") == item_type]
            for item_type in ("function_call", "function_call_output")
        )
        return None if call_ids == result_ids else _build_rejection("No tool output found for function call.", "input")

    def _create_response(self, body):
        number = next(self._counter)
        reasoning = {"type": "reasoning", "id": f"rs_{number}", "summary": [], "status": None}
        reasoning["encrypted_content"] = self._issue_secret()
        if self._should_search(body, sum("output" in item for item in _select_current_turn(body["input"]))):
            call = {"type": "function_call", "id": f"fc_{number}", "call_id": f"call_{number}", "status": "completed"}
            return make_response(reasoning, call | {"name": "search_web", "arguments": ARGUMENTS})
        return make_response(reasoning, make_output_message(ANSWER, id=f"msg_{number}", phase="final_answer"))


class FakeGemini(FakeProvider):
    """Requires a thought signature on the first call of each step since the last user message."""

    extra_fields = ("extra_content",)

    def _check_key(self, headers):
        return super()._check_key(headers) and self._reject_request("Please pass a valid API key")

    def _check_chat_request(self, body):
        for message in _select_current_turn(body["messages"]):
            for call in message.get("tool_calls", [])[:1]:
                if "extra_content" not in call:
                    return self._reject_request("Function call is missing a thought_signature in functionCall parts.")
                signature = call["extra_content"]["google"]["thought_signature"]
                if signature not in {*self.issued_secrets, "skip_thought_signature_validator"}:
                    return self._reject_request("Corrupted thought signature.")
        return None

    def _add_provider_fields(self, message):
        message.get("tool_calls", [message])[0]["extra_content"] = {
            "google": {"thought_signature": self._issue_secret()}
        }

    def _reject_request(self, message):
        return RawResponse([{"error": {"code": 400, "message": message, "status": "INVALID_ARGUMENT"}}], 400)


class FakeDeepSeek(FakeProvider):
    """Requires `reasoning_content` on every assistant message of a request with tools."""

    extra_fields = ("reasoning_content",)

    def _check_chat_request(self, body):
        assistant_messages = [message for message in body["messages"] if message["role"] == "assistant"]
        if "tools" in body and not all("reasoning_content" in message for message in assistant_messages):
            return _build_rejection("The `reasoning_content` in the thinking mode must be passed back to the API.")
        return None

    def _add_provider_fields(self, message):
        message["reasoning_content"] = f" Thought {next(self._counter)}.\n"


class FakeAnthropic(FakeProvider):
    def list_models(self, headers):
        return RawResponse({"error": {"type": "authentication_error", "message": "Invalid bearer token"}}, 401)

    def _check_chat_request(self, body):
        if body.get("temperature", 1) < 1:
            return _build_rejection("`temperature` is deprecated for this model.")
        return None
