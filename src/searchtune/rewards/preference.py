"""Preference scores of responses against references, and the HTTP client for `searchtune preference serve`."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any, Protocol

from searchtune.types import Message, Pair
from searchtune.utils.concurrency import map_concurrently
from searchtune.utils.errors import InputError, RunError, ServiceError, TransientError
from searchtune.utils.http import SERVER_KEY_VARIABLE, build_auth_headers, call_with_retries, read_api_key

NEUTRAL_PREFERENCE = 0.5
PREFERENCE_ROUTE = "/v1/preference"
MAX_PAIRS_PER_REQUEST = 256
MAX_CONCURRENT_REQUESTS = 2
MAX_ATTEMPTS = 5
INITIAL_RETRY_DELAY_SECONDS = 1.0


class PreferenceScorer(Protocol):
    def compute_probabilities(self, pairs: Sequence[Pair]) -> list[float | None]:
        """Return P(`a` is preferred to `b`) per pair, or None for a pair that exceeds the model's context length."""


class RemotePreferenceScorer:
    """Scores pairs with a preference model that is served over HTTP."""

    def __init__(self, url: str, timeout: float) -> None:
        self._url = url.rstrip("/")
        self._timeout = timeout
        [model_info] = map_concurrently(lambda _: self._send_request(None, max_attempts=1), [None], 1)
        self.weights = str(model_info.get("weights"))

    def compute_probabilities(self, pairs: Sequence[Pair]) -> list[float | None]:
        batches = [
            pairs[start : start + MAX_PAIRS_PER_REQUEST] for start in range(0, len(pairs), MAX_PAIRS_PER_REQUEST)
        ]
        return [
            score
            for scores in map_concurrently(self._score_batch, batches, MAX_CONCURRENT_REQUESTS)
            for score in scores
        ]

    async def _score_batch(self, pairs: Sequence[Pair]) -> list[float | None]:
        rows = [{"messages": pair.messages, "a": pair.a, "b": pair.b} for pair in pairs]
        response = await self._send_request({"pairs": rows}, MAX_ATTEMPTS)
        if response.get("weights") != self.weights:
            raise RunError(f"{self._url}: now serves another preference model")
        scores = response.get("p")
        if not isinstance(scores, list) or len(scores) != len(pairs) or not all(map(_is_probability, scores)):
            raise RunError(f"{self._url}: did not return a probability for each of {len(pairs)} pairs")
        return scores

    async def _send_request(self, body: Any, max_attempts: int) -> dict[str, Any]:
        import httpx2

        headers = build_auth_headers(read_api_key(SERVER_KEY_VARIABLE))

        async def send_once() -> dict[str, Any]:
            try:
                async with httpx2.AsyncClient(timeout=self._timeout, headers=headers) as client:
                    response = await client.request("POST" if body else "GET", self._url + PREFERENCE_ROUTE, json=body)
                if response.status_code == 401:
                    raise InputError(f"{self._url}: requires an API key in {SERVER_KEY_VARIABLE}")
                if not response.is_success:
                    error_type = TransientError if response.status_code >= 500 else ServiceError
                    raise error_type(f"answered with {response.status_code}")
                return dict(response.json())
            except httpx2.TransportError as error:
                raise TransientError(f"cannot be reached ({type(error).__name__})") from None
            except InputError:
                raise
            except (ValueError, TypeError):
                raise TransientError("returned a body that is not a JSON object") from None

        try:
            return await call_with_retries(send_once, max_attempts, INITIAL_RETRY_DELAY_SECONDS)
        except ServiceError as error:
            raise RunError(f"the preference model at {self._url} {error}") from None


def compute_reference_preferences(
    scorer: PreferenceScorer, cases: Sequence[tuple[list[Message], str, list[str]]]
) -> list[float]:
    """Return the mean preference score of each (messages, response, references) case over its references.

    A case without references scores 0.5. A pair that exceeds the context length scores 0, so that the policy cannot
    avoid a low score with a long response.
    """
    pairs = [
        Pair(messages, response, reference) for messages, response, references in cases for reference in references
    ]
    scores = iter(scorer.compute_probabilities(pairs) if pairs else ())
    return [
        fmean([next(scores) or 0.0 for _ in references]) if references else NEUTRAL_PREFERENCE
        for _, _, references in cases
    ]


def is_http_url(model: str) -> bool:
    return model.startswith(("http://", "https://"))


def _is_probability(value: object) -> bool:
    return value is None or (isinstance(value, int | float) and 0 <= value <= 1)
