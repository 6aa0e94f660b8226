"""Running coroutines from synchronous code, with bounded concurrency."""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Self

_persistent_loop: ContextVar["EventLoopThread | None"] = ContextVar("persistent_loop", default=None)


class EventLoopThread:
    """An event loop on a dedicated thread. Leaving the context cancels its pending tasks."""

    def __init__(self) -> None:
        self._loop = asyncio.new_event_loop()
        self._stop_event = asyncio.Event()
        self._thread = threading.Thread(target=self._run_loop, name="searchtune-agent", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._loop.call_soon_threadsafe(self._stop_event.set)
        self._thread.join()

    @property
    def is_alive(self) -> bool:
        return self._thread.is_alive()

    def submit[R](self, coroutine: Coroutine[Any, Any, R]) -> Future[R]:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    def _run_loop(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._stop_event.wait())


@contextmanager
def open_persistent_loop() -> Iterator[EventLoopThread]:
    """A loop for tasks that outlive a call. `run_coroutine` uses it too: the inference engine serves only one loop."""
    with EventLoopThread() as loop:
        token = _persistent_loop.set(loop)
        try:
            yield loop
        finally:
            _persistent_loop.reset(token)


def run_coroutine[R](coroutine: Coroutine[Any, Any, R]) -> R:
    if _is_event_loop_running():  # as in a notebook
        with EventLoopThread() as loop:
            return loop.submit(coroutine).result()
    if persistent_loop := _persistent_loop.get():
        return persistent_loop.submit(coroutine).result()
    return asyncio.run(coroutine)


def map_concurrently[T, R](function: Callable[[T], Awaitable[R]], items: Sequence[T], max_concurrency: int) -> list[R]:
    """Await `function` on every item with bounded concurrency, and return the results in input order."""
    results: dict[int, R] = {}
    queue = enumerate(items)

    async def drain_queue() -> None:
        for index, item in queue:
            results[index] = await function(item)

    async def run_workers() -> None:
        await asyncio.gather(*(drain_queue() for _ in range(min(max_concurrency, len(items)))))

    run_coroutine(run_workers())
    return [results[index] for index in range(len(items))]


def _is_event_loop_running() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True
