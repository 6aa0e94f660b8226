"""The agent as an MCP tool, over streamable HTTP."""

from collections.abc import Callable
from typing import Annotated

from mcp.server.mcpserver import Context, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.server.transport_security import TransportSecuritySettings
from mcp.types import ToolAnnotations
from pydantic import BaseModel, Field
from starlette.applications import Starlette
from starlette.requests import Request

from searchtune.agent.streaming import AgentResponse
from searchtune.serve.protocol import ChatCompletionBuilder, ChatCompletionRequest
from searchtune.serve.server import HttpError
from searchtune.serve.worker import EpisodeWorker
from searchtune.settings.inference import ServeSettings

MCP_ROUTE = "/mcp"


class Source(BaseModel):
    number: Annotated[int, Field(description="The number by which the answer cites this source, as in [1].")]
    id: str
    title: str
    url: str | None
    link: Annotated[str | None, Field(description="An HTTP URL that opens the source.")]
    text: str
    cited: bool


class Answer(BaseModel):
    id: str
    answer: str
    sources: list[Source]


def create_mcp_app(
    worker: EpisodeWorker, settings: ServeSettings, create_builder: Callable[[Request], ChatCompletionBuilder]
) -> Starlette:
    """The caller must run the app's lifespan, and authorize its requests."""
    server = MCPServer(settings.name, log_level=None, subscriptions=False)

    @server.tool(
        name="ask",
        description=f"Ask the search agent `{settings.name}` a question. It searches its documents, and returns an "
        "answer with the sources that it read.",
        annotations=ToolAnnotations(read_only_hint=True),
    )
    async def answer_question(
        question: Annotated[str, Field(pattern=r"\S", description="A self-contained question in natural language.")],
        context: Context,
    ) -> Answer:
        assert isinstance(context.request_context.request, Request)
        builder = create_builder(context.request_context.request)
        request = ChatCompletionRequest.model_validate({"messages": [{"role": "user", "content": question}]})
        try:
            with worker.submit_request(request, builder.id) as updates:
                response = await updates.get()
            if isinstance(response, HttpError):
                raise response
        except HttpError as error:
            raise ToolError(str(error)) from None
        assert isinstance(response, AgentResponse)
        if response.failure_message:
            raise ToolError(response.failure_message)
        sources = [Source(**source) for source in builder.serialize_sources(response)]
        return Answer(id=builder.id, answer=response.text, sources=sources)

    return server.streamable_http_app(
        streamable_http_path=MCP_ROUTE,
        stateless_http=True,
        max_request_body_size=settings.request_bytes,
        # `AccessControlMiddleware` checks Host and Origin; the SDK's check would refuse a keyed server's public name.
        transport_security=TransportSecuritySettings(enable_dns_rebinding_protection=False),
    )
