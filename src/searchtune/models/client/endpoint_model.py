"""A chat model at an endpoint: sends, retries and bills its requests."""

import json
from typing import TYPE_CHECKING, Any

from searchtune.models.client.api_format import ApiFormat
from searchtune.models.client.endpoint import Endpoint, parse_json_body
from searchtune.models.client.pricing import find_cost_function
from searchtune.models.client.protocol import ChatRequest, Reply
from searchtune.models.client.request_builder import INVALID_REQUEST_STATUSES, RequestBuilder
from searchtune.settings.services import Price
from searchtune.types import Row, Usage
from searchtune.utils.http import call_with_retries, run_in_background
from searchtune.utils.logging import WarningLimiter
from searchtune.utils.spending import SpendingLedger

if TYPE_CHECKING:
    import httpx2

_TEMPLATE_TOKENS = 512  # allowance for the tokens that a server's chat template adds
_TIMEOUT_STATUSES = (408, 504, 524)


class EndpointModel:
    def __init__(self, endpoint: Endpoint, model: str, price: Price | None, ledger: SpendingLedger) -> None:
        self._endpoint = endpoint
        self._ledger = ledger
        self._name = f"{endpoint.name}:{model}"
        self.address = endpoint.url
        effort, api = endpoint.settings.reasoning_effort, endpoint.settings.api
        self.identity: Any = [endpoint.url, model, effort if api == "auto" else [effort, api]]
        self._cost_function = find_cost_function(model, endpoint.url, price)
        ledger.check_cap_enforceable(self._name, has_price=self._cost_function is not None)
        self._request_builder = RequestBuilder(endpoint, model)
        self._warn = WarningLimiter()
        self._max_output_tokens = 0
        """Of the longest reply that exceeded its `max_tokens`, which some providers do not apply to reasoning."""

    async def complete(self, request: ChatRequest) -> Reply:
        settings = self._endpoint.settings
        return await run_in_background(
            call_with_retries(lambda: self._send_until_accepted(request), settings.attempts, settings.retry_seconds)
        )

    async def check_connection(self) -> None:
        await run_in_background(self._endpoint.check_connection(self._request_builder.select_api(False).path))

    def redact_key(self, text: str) -> str:
        return self._endpoint.redact_key(text)

    async def _send_until_accepted(self, request: ChatRequest) -> Reply:
        """Resend a rejected request for as long as the server's error leads to a different one."""
        builder, current_request = self._request_builder, request
        async with self._endpoint.semaphore:
            while True:
                api, body = builder.build_request(current_request)
                response, reply = await self._send_request(api, body, current_request)
                if reply:
                    if current_request is not request:
                        self._warn(f"{self._name} rejects its own messages, so they are resent without their reasoning")
                    return reply
                builder.record_rejection(api, body, response.status_code, response.text)
                is_unchanged = builder.build_request(current_request) == (api, body)
                if is_unchanged and response.status_code in INVALID_REQUEST_STATUSES:
                    # A cached signature can belong to another account, and some servers reject their own fields.
                    current_request = request.remove_originals()
                if builder.build_request(current_request) == (api, body):
                    raise self._endpoint.build_error(self._name, response)

    async def _send_request(
        self, api: ApiFormat, body: Row, request: ChatRequest
    ) -> tuple["httpx2.Response", Reply | None]:
        """Send `body` once and record its cost. The reply is None if the response is an error."""
        max_tokens = max(request.max_tokens, api.min_output_tokens)
        async with self._ledger.track_request(self._name, self._estimate_max_cost(body, max_tokens)) as bill:
            response = await self._endpoint.post_request(api.path, body, bill)
            reply_body = parse_json_body(response)
            if usage := api.parse_usage(reply_body):
                bill.input_tokens, bill.output_tokens = usage.input_tokens, usage.output_tokens
                bill.dollars = self._cost_function(usage) if self._cost_function else None
                if usage.output_tokens > max_tokens:
                    self._max_output_tokens = max(self._max_output_tokens, usage.output_tokens)
            if response.is_success and not (isinstance(reply_body, dict) and reply_body.get("error")):
                turn = api.parse_turn(reply_body)
                # No conversation continues after a structured reply, so its reasoning would only enlarge the cache.
                original = None if request.schema else api.extract_original(reply_body)
                return response, Reply(turn, usage, bill.dollars, original)
            if not usage and response.status_code not in _TIMEOUT_STATUSES:  # after a timeout, the model may still bill
                bill.dollars = 0
            return response, None

    def _estimate_max_cost(self, body: Row, max_tokens: int) -> float | None:
        """Return an upper bound on the request's cost. Every token is at least one byte."""
        if not self._cost_function:
            return None
        max_input_tokens = len(json.dumps(body, ensure_ascii=False).encode()) + _TEMPLATE_TOKENS
        return self._cost_function(Usage(max_input_tokens, max(max_tokens, self._max_output_tokens)))
