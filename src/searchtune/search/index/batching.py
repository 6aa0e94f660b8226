"""Collects concurrent requests into batches."""

import asyncio
import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from searchtune.utils.http import suspend_timeout

# One thread for the process: indexes share their encoders, whose tokenizers are not thread-safe.
_EXECUTOR = ThreadPoolExecutor(1, "searchtune-index")


class RequestBatcher[Request, Response]:
    """Passes the requests that are waiting on an event loop to one call of `process_batch`.

    Without `use_thread`, the call blocks the loop, so batches depend only on the order of its callbacks and are
    reproducible. With it, the loop keeps running, and requests that arrive during a call form the next batch."""

    def __init__(self, process_batch: Callable[[list[Request]], Sequence[Response]], use_thread: bool) -> None:
        self._process_batch = process_batch
        self._use_thread = use_thread
        self._queues: dict[asyncio.AbstractEventLoop, dict[asyncio.Future[Response], Request]] = {}
        self._tasks = set[asyncio.Task[None]]()  # an event loop references its tasks only weakly

    async def submit(self, request: Request) -> Response:
        loop = asyncio.get_running_loop()
        if loop not in self._queues:
            self._queues[loop] = {}
            task = loop.create_task(self._drain_queue(loop))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
        future: asyncio.Future[Response] = loop.create_future()
        self._queues[loop][future] = request
        with suspend_timeout(math.inf):  # the time of other requests must not fail this one
            return await future

    async def _drain_queue(self, loop: asyncio.AbstractEventLoop) -> None:
        try:
            while batch := {future: request for future, request in self._queues[loop].items() if not future.done()}:
                self._queues[loop] = {}
                await self._resolve_batch(batch)
        finally:
            del self._queues[loop]

    async def _resolve_batch(self, batch: dict[asyncio.Future[Response], Request]) -> None:
        requests = list(batch.values())
        try:
            if self._use_thread:
                responses = await asyncio.wrap_future(_EXECUTOR.submit(self._process_batch, requests))
            else:
                responses = self._process_batch(requests)
        except Exception as error:
            for future in batch:
                if not future.done():
                    future.set_exception(error)
        else:
            for future, response in zip(batch, responses, strict=True):
                if not future.done():
                    future.set_result(response)
