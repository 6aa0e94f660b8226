"""An OpenAI-compatible chat server for an agent, with a chat page and an MCP tool."""

import asyncio
import json
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from importlib.resources import files

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from fastapi.sse import EventSourceResponse, format_sse_event
from starlette.exceptions import HTTPException
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from searchtune.agent import streaming
from searchtune.serve.feedback import add_feedback_route
from searchtune.serve.mcp_tool import MCP_ROUTE, create_mcp_app
from searchtune.serve.passages import PASSAGE_ROUTE, add_passage_route, find_local_index
from searchtune.serve.protocol import ChatCompletionBuilder, ChatCompletionRequest
from searchtune.serve.server import GRACE_SECONDS, AccessControlMiddleware, HttpError
from searchtune.serve.worker import EpisodeWorker, Update, UpdateQueue
from searchtune.settings.inference import ServeSettings
from searchtune.types import Row
from searchtune.utils.conversation_log import ConversationLog

_ASSETS = {
    "/": ("chat.html", "html"),
    "/chat.css": ("chat.css", "css"),
    "/chat.js": ("chat.js", "javascript"),
    "/client.js": ("client.js", "javascript"),
}
_ASSET_HEADERS = {
    "content-security-policy": "default-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
}
_STREAM_HEADERS = {"content-type": "text/event-stream", "cache-control": "no-store", "x-accel-buffering": "no"}


def create_chat_app(
    responder: streaming.Responder, settings: ServeSettings, key: str, log: ConversationLog | None = None
) -> FastAPI:
    worker = EpisodeWorker(responder, settings, log)
    index = find_local_index(responder.tools)

    def create_builder(request: Request) -> ChatCompletionBuilder:
        passage_endpoint = str(request.url.replace(path=PASSAGE_ROUTE, query="")) if index else ""
        return ChatCompletionBuilder(settings.name, passage_endpoint, accepts_feedback=log is not None)

    mcp_app = create_mcp_app(worker, settings, create_builder)

    @asynccontextmanager
    async def run_lifespan(app: FastAPI) -> AsyncIterator[None]:
        with worker.run_loop():
            async with mcp_app.router.lifespan_context(mcp_app):
                yield

    app = FastAPI(openapi_url=None, lifespan=run_lifespan)
    app.add_middleware(
        AccessControlMiddleware, key=key, max_bytes=settings.request_bytes, public_paths=("/health", *_ASSETS)
    )
    endpoint = _ChatCompletionsEndpoint(worker, settings, responder.settings.budget, create_builder)
    app.routes.append(Route("/v1/chat/completions", endpoint, methods=["POST"]))
    app.routes.append(Route(MCP_ROUTE, mcp_app))
    add_feedback_route(app, log)
    add_passage_route(app, index)
    model_card = {"id": settings.name, "object": "model", "created": int(time.time()), "owned_by": "searchtune"}

    @app.exception_handler(HttpError)
    async def handle_http_error(request: Request, error: HttpError) -> Response:
        return error.to_response()

    @app.exception_handler(HTTPException)
    async def handle_unknown_route(request: Request, error: HTTPException) -> Response:
        message = "POST to /v1/chat/completions, or GET /v1/models"
        return HttpError(error.status_code, "unknown_route", message).to_response()

    @app.get("/health")
    async def get_health() -> Response:
        state = {"status": "ok" if worker.is_alive else "stopped", "requests": worker.request_count}
        return JSONResponse(state, 200 if worker.is_alive else 503)

    @app.get("/v1/models")
    async def list_models() -> Row:
        return {"object": "list", "data": [model_card]}

    @app.get("/v1/models/{name:path}")
    async def get_model(name: str) -> Row:
        if name != settings.name:
            raise HttpError(404, "model_not_found", f"this server has only the model `{settings.name}`")
        return model_card

    async def get_asset(request: Request) -> Response:
        name, subtype = _ASSETS[request.scope["path"]]
        return Response((files("searchtune.serve") / name).read_bytes(), 200, _ASSET_HEADERS, f"text/{subtype}")

    for path in _ASSETS:
        app.router.add_route(path, get_asset)
    return app


@dataclass(frozen=True)
class _ChatCompletionsEndpoint:
    """A raw ASGI endpoint, so that a disconnect cancels the episode even before the response has started."""

    worker: EpisodeWorker
    settings: ServeSettings
    max_budget: int
    create_builder: Callable[[Request], ChatCompletionBuilder]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        http_request = Request(scope, receive)
        request = ChatCompletionRequest.parse_body(await http_request.body(), self.max_budget)
        builder = self.create_builder(http_request)
        with self.worker.submit_request(request, builder.id) as updates:

            async def watch_disconnect() -> None:
                await receive()
                updates.put_nowait(HttpError(499, "client_left", "the client disconnected"))

            disconnect_task = asyncio.create_task(watch_disconnect())
            try:
                with suppress(TimeoutError):  # the client has stopped reading
                    async with asyncio.timeout(self.settings.reply_seconds + GRACE_SECONDS):
                        response = await self._build_response(builder, request, updates)
                        await response(scope, receive, send)
            finally:
                disconnect_task.cancel()

    async def _build_response(
        self, builder: ChatCompletionBuilder, request: ChatCompletionRequest, updates: UpdateQueue
    ) -> Response:
        """Wait for the first update before sending headers, so that an early error keeps its HTTP status."""
        update = await updates.get()
        if isinstance(update, HttpError):
            raise update
        if isinstance(update, streaming.AgentResponse) and not request.stream:
            return Response(json.dumps(builder.build_completion(update)), media_type="application/json")
        return EventSourceResponse(_stream_events(builder, request, update, updates), headers=_STREAM_HEADERS)


async def _stream_events(
    builder: ChatCompletionBuilder, request: ChatCompletionRequest, update: Update, updates: UpdateQueue
) -> AsyncIterator[bytes]:
    """Yield server-sent events for `update` and the rest of `updates`, up to the final response or an error."""
    yield format_sse_event(data_str=json.dumps(builder.build_first_chunk()))
    while not isinstance(update, streaming.AgentResponse | HttpError):
        yield format_sse_event(data_str=json.dumps(builder.build_event_chunk(update)))
        update = await updates.get()
    for chunk in [update.body] if isinstance(update, HttpError) else builder.build_final_chunks(update, request):
        yield format_sse_event(data_str=json.dumps(chunk))
    yield format_sse_event(data_str="[DONE]")
