"""Runs episodes on a separate thread, because a forward pass blocks its event loop and would stall HTTP."""

import asyncio
import traceback
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import replace
from random import Random

from searchtune.agent.streaming import AgentResponse, Responder, SearchHistoryCache, StreamEvent, StreamListener
from searchtune.serve.protocol import TRUNCATED_STOP_REASONS, ChatCompletionRequest
from searchtune.serve.server import HttpError
from searchtune.settings.inference import ServeSettings
from searchtune.types import StopReason
from searchtune.utils.concurrency import EventLoopThread
from searchtune.utils.conversation_log import ConversationLog
from searchtune.utils.errors import InputError, RunError
from searchtune.utils.logging import logger
from searchtune.utils.seeds import create_rng

Update = StreamEvent | AgentResponse | HttpError
UpdateQueue = asyncio.Queue[Update]
"""A request's events (if it streams), followed by its response or its error."""


class EpisodeWorker:
    def __init__(self, responder: Responder, settings: ServeSettings, log: ConversationLog | None) -> None:
        self._log = log
        self._responder = replace(responder, search_history=SearchHistoryCache(settings.remember))
        self._settings = settings
        self._loop_thread = EventLoopThread()
        self._concurrency = settings.runtime.get_concurrency(getattr(responder.policy, "sampler", None))
        self._semaphore = asyncio.Semaphore(self._concurrency)
        self.request_count = 0
        """Running and queued requests."""

    @property
    def is_alive(self) -> bool:
        return self._loop_thread.is_alive

    @contextmanager
    def run_loop(self) -> Iterator[None]:
        with self._loop_thread:
            yield

    @contextmanager
    def submit_request(self, request: ChatCompletionRequest, completion_id: str) -> Iterator[UpdateQueue]:
        """Exiting the context cancels the episode, which frees its slot in the batch."""
        if self.request_count >= self._concurrency + self._settings.queue:
            raise HttpError(429, "queue_full", "the request queue is full; retry later")
        updates = UpdateQueue()
        http_loop = asyncio.get_running_loop()

        def put_update(update: Update) -> None:
            http_loop.call_soon_threadsafe(updates.put_nowait, update)

        def put_response(response: AgentResponse) -> None:
            self._log_conversation(completion_id, request, response)
            # Clients recognize truncation by `finish_reason`, which has no value for other failures.
            has_failed = response.failure_message and response.episode.stop_reason not in TRUNCATED_STOP_REASONS
            updates.put_nowait(HttpError(502, "no_answer", response.failure_message) if has_failed else response)

        def put_result(future: Future[AgentResponse]) -> None:
            if future.cancelled():
                return
            if error := future.exception():
                put_update(_to_http_error(error))
            else:
                http_loop.call_soon_threadsafe(put_response, future.result())  # only that thread writes the log

        timeout = self._settings.reply_seconds
        timer = http_loop.call_later(timeout, put_update, HttpError(504, "timeout", f"no reply in {timeout:g} seconds"))
        future = self._loop_thread.submit(self._run_episode(request, put_update if request.stream else None))
        future.add_done_callback(put_result)
        self.request_count += 1
        try:
            yield updates
        finally:
            self.request_count -= 1
            timer.cancel()
            future.cancel()

    def _log_conversation(self, completion_id: str, request: ChatCompletionRequest, response: AgentResponse) -> None:
        if self._log:
            sources = [
                {"rank": source.rank, **{name: getattr(source.hit.result, name) for name in ("id", "title", "url")}}
                | {"text": source.hit.excerpt_text}
                for source in response.earlier_sources + response.sources
            ]
            answer = response.text if response.episode.response else ""
            self._log.append_conversation(completion_id, request.to_task().messages, answer, sources)

    async def _run_episode(self, request: ChatCompletionRequest, listener: StreamListener | None) -> AgentResponse:
        policy = self._responder.policy
        policy = replace(
            policy,
            temperature=policy.temperature if request.temperature is None else round(request.temperature, 3),
            max_tokens=min(policy.max_tokens, request.max_completion_tokens or request.max_tokens or policy.max_tokens),
        )
        rng = Random() if request.seed is None else create_rng(request.seed, "ask")
        async with self._semaphore:
            responder = replace(self._responder, policy=policy)
            response = await responder.generate_response(request.to_task(), rng, request.budget, listener, request.stop)
        if response.episode.stop_reason is StopReason.CONTEXT_LIMIT and not response.episode.usage:
            raise HttpError(400, "context_length_exceeded", "`messages` exceeds the model's context length")
        return response


def _to_http_error(error: BaseException) -> HttpError:
    """The error's message may quote the request, so it is sent to the client but not logged."""
    if isinstance(error, HttpError):
        return error
    if isinstance(error, InputError):
        return HttpError(400, "invalid_request", str(error))
    frame = traceback.extract_tb(error.__traceback__)[-1]
    logger.warning(f"A request failed with {type(error).__name__} in {frame.filename}, line {frame.lineno}")
    if isinstance(error, RunError):
        return HttpError(502, "backend_failed", str(error))
    return HttpError(500, "internal_error", f"the server failed with {type(error).__name__}")
