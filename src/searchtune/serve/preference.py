"""An HTTP server for a preference model, so that it can run on a different GPU from the trainer."""

from threading import Lock
from typing import Annotated

from fastapi import FastAPI, Request, Response
from fastapi.responses import JSONResponse
from pydantic import BaseModel, Field

from searchtune.rewards.preference import MAX_PAIRS_PER_REQUEST, PREFERENCE_ROUTE, PreferenceScorer
from searchtune.serve.server import AccessControlMiddleware
from searchtune.types import Pair, Row
from searchtune.utils.errors import InputError

MAX_REQUEST_BYTES = 2**27


class _PairMessage(BaseModel):
    role: str
    content: str | None


class _PairBody(BaseModel):
    messages: Annotated[list[_PairMessage], Field(min_length=1)]
    a: str
    b: str


class _ScoreRequest(BaseModel):
    pairs: Annotated[list[_PairBody], Field(max_length=MAX_PAIRS_PER_REQUEST)]


def create_preference_app(preference: PreferenceScorer, weights: str, key: str) -> FastAPI:
    app = FastAPI(openapi_url=None)
    model_lock = Lock()
    app.add_middleware(AccessControlMiddleware, key=key, max_bytes=MAX_REQUEST_BYTES)

    @app.exception_handler(InputError)
    def handle_input_error(request: Request, error: InputError) -> Response:
        return JSONResponse({"detail": str(error)}, 400)

    @app.get(PREFERENCE_ROUTE)
    def get_model_info() -> Row:
        return {"weights": weights}

    @app.post(PREFERENCE_ROUTE)
    def score_pairs(body: _ScoreRequest) -> Row:
        with model_lock:
            return {
                "weights": weights,
                "p": preference.compute_probabilities([Pair(**pair.model_dump()) for pair in body.pairs]),
            }

    return app
