"""The route that opens a citation whose document has no web address. It reads only the index, never a file."""

from collections.abc import Sequence

from fastapi import FastAPI, Request, Response
from fastapi.responses import PlainTextResponse

from searchtune.agent.tools.base import Tool
from searchtune.agent.tools.search import SearchTool
from searchtune.search.index.local_search import Index
from searchtune.serve.server import HttpError

PASSAGE_ROUTE = "/v1/passages"
_PASSAGE_HEADERS = {"x-content-type-options": "nosniff", "cache-control": "no-store"}


def find_local_index(tools: Sequence[Tool]) -> Index | None:
    backends = (tool.backend for tool in tools if isinstance(tool, SearchTool))
    return next((backend for backend in backends if isinstance(backend, Index)), None)


def add_passage_route(app: FastAPI, index: Index | None) -> None:
    @app.get(PASSAGE_ROUTE)
    async def get_passage(request: Request) -> Response:
        """Return the passage's title and location, its text, and the passages that follow it in its document."""
        if not index or not (passage := index.get(request.query_params.get("id", ""))):
            raise HttpError(404, "passage_not_found", "`id`: no passage in a local index has this id")
        heading = "\n".join(filter(None, [passage.title, passage.url]))
        return PlainTextResponse(f"{heading}\n\n{await index.page(passage)}\n".lstrip(), headers=_PASSAGE_HEADERS)
