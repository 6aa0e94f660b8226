"""Choosing the API and the fields of a model's requests, and adapting them to what its server has rejected."""

import re

from searchtune.models.client.api_format import ApiFormat
from searchtune.models.client.chat_completions import CHAT_COMPLETIONS, HISTORY_FIELD_FILLERS
from searchtune.models.client.endpoint import OPENAI_URL, Endpoint
from searchtune.models.client.protocol import ChatRequest
from searchtune.models.client.responses import RESPONSES
from searchtune.types import Row
from searchtune.utils.logging import logger

INVALID_REQUEST_STATUSES = (400, 422)
_MISSING_HISTORY_FIELD = re.compile(r"(?i)missing|must be passed back")


class RequestBuilder:
    def __init__(self, endpoint: Endpoint, model: str) -> None:
        self._settings = endpoint.settings
        self._model = model
        self._name = f"{endpoint.name}:{model}"
        self._is_openai = endpoint.url == OPENAI_URL
        # On chat completions, OpenAI's reasoning models refuse tools or lose their reasoning between calls.
        self._tools_need_responses = self._is_openai
        self._text_needs_responses = False
        self._responses_unavailable = False
        self._tools_disable_reasoning = False
        self._rejected_fields: set[str] = set()
        self._required_history_fields: set[str] = set()

    def select_api(self, has_tools: bool) -> ApiFormat:
        if self._settings.api != "auto":
            return RESPONSES if self._settings.api == RESPONSES.name else CHAT_COMPLETIONS
        needs_responses = self._tools_need_responses if has_tools else self._text_needs_responses
        return RESPONSES if needs_responses and not self._responses_unavailable else CHAT_COMPLETIONS

    def build_request(self, request: ChatRequest) -> tuple[ApiFormat, Row]:
        api = self.select_api(bool(request.tools))
        body = api.build_body(self._model, request, self._settings.reasoning_effort)
        if api is CHAT_COMPLETIONS:
            if request.tools and self._tools_disable_reasoning:
                body["reasoning_effort"] = "none"
            if "max_completion_tokens" in self._rejected_fields:
                body["max_tokens"] = request.max_tokens
            for name in self._required_history_fields:
                body["messages"] = [
                    HISTORY_FIELD_FILLERS[name](api_message, message) if message["role"] == "assistant" else api_message
                    for api_message, message in zip(body["messages"], request.messages, strict=True)
                ]
        return api, {name: body[name] for name in body if body[name] is not None and name not in self._rejected_fields}

    def record_rejection(self, api: ApiFormat, body: Row, status: int, error: str) -> None:
        """Adapt further requests to the `error` that the server returned for `body`, if it names a known cause."""
        may_switch_api = self._settings.api == "auto" and not self._responses_unavailable
        if may_switch_api and api is RESPONSES and status in (404, 405) and not self._is_openai:
            self._responses_unavailable = True  # a gateway can relay OpenAI's error without offering that API
        elif may_switch_api and api is CHAT_COMPLETIONS and status in (400, 404) and "v1/responses" in error:
            self._tools_need_responses = True
            self._text_needs_responses |= "tools" not in body
        elif status in INVALID_REQUEST_STATUSES:
            self._record_rejected_field(api, body, error)

    def _record_rejected_field(self, api: ApiFormat, body: Row, error: str) -> None:
        field_names = (name for name, pattern in api.optional_fields if name in body and re.search(pattern, error))
        if name := next(field_names, None):
            if name not in self._rejected_fields:
                logger.warning(f"{self._name} rejects `{name}`, so further requests omit it")
            self._rejected_fields.add(name)
        elif "tools" in body and "reasoning_effort" not in body and "reasoning_effort" in error:
            if not self._tools_disable_reasoning:
                logger.warning(f"{self._name} rejects tools with reasoning on chat completions, so reasoning is off")
            self._tools_disable_reasoning = True
        elif _MISSING_HISTORY_FIELD.search(error):
            self._required_history_fields.update(name for name in HISTORY_FIELD_FILLERS if name in error)
