"""The route that adds a user's rating of a reply to the conversation log."""

from typing import Annotated

from fastapi import FastAPI, Request, Response
from pydantic import BaseModel, Field

from searchtune.serve.protocol import parse_json_body
from searchtune.serve.server import HttpError
from searchtune.utils.conversation_log import ConversationLog, Rating

MAX_COMMENT_CHARS = 2000


class _FeedbackRequest(BaseModel):
    id: str
    rating: Rating
    comment: Annotated[str, Field(max_length=MAX_COMMENT_CHARS)] | None = None


def add_feedback_route(app: FastAPI, log: ConversationLog | None) -> None:
    @app.post("/v1/feedback")
    async def save_feedback(request: Request) -> Response:
        if log is None:
            raise HttpError(404, "feedback_disabled", "feedback needs a server started with --conversation-log")
        feedback = parse_json_body(_FeedbackRequest, await request.body())
        if feedback.id not in log.conversation_ids:
            raise HttpError(404, "conversation_not_found", "`id`: no reply in the conversation log has this id")
        if not log.append_feedback(feedback.id, feedback.rating, feedback.comment or ""):
            raise HttpError(507, "log_write_failed", "the server cannot write its conversation log")
        return Response(status_code=204)
