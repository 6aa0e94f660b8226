"""Graceful shutdown on SIGINT, and on the SIGTERM that a cluster scheduler sends before preemption."""

import os
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType

from searchtune.utils.distributed import get_world_size

SignalHandler = Callable[[int, FrameType | None], object]
_STOP_NOTICE = b"\nStopping after this step, with a checkpoint. Interrupt again to stop now.\n"


class SigtermInterrupt(KeyboardInterrupt):
    """Raised on SIGTERM. As a `KeyboardInterrupt`, it propagates through asyncio and `except Exception`."""


@contextmanager
def handle_sigterm() -> Iterator[None]:
    """Raise an exception on SIGTERM, so that the stack unwinds and temporary files are removed."""

    def raise_interrupt(signal_number: int, frame: FrameType | None) -> None:
        raise SigtermInterrupt

    with _install_handlers({signal.SIGTERM: raise_interrupt}):
        yield


@contextmanager
def defer_interrupt() -> Iterator[list[int]]:
    """Defer the first signal until the block exits, and yield the list that records it. A second is not deferred."""
    original_handlers = {
        signal_number: handler
        for signal_number in (signal.SIGINT, signal.SIGTERM)
        if callable(handler := signal.getsignal(signal_number))
    }
    received_signals: list[int] = []

    def defer_signal(signal_number: int, frame: FrameType | None) -> None:
        if received_signals:
            original_handlers[signal.Signals(signal_number)](signal_number, frame)
        received_signals.append(signal_number)
        os.write(2, _STOP_NOTICE)  # unbuffered, because the signal may have interrupted a buffered write

    with _install_handlers(dict.fromkeys(original_handlers, defer_signal)):
        yield received_signals
    if received_signals:
        original_handlers[signal.Signals(received_signals[0])](received_signals[0], None)


@contextmanager
def _install_handlers(handlers: dict[signal.Signals, SignalHandler]) -> Iterator[None]:
    previous_handlers = {}
    # Under torchrun the signal also kills the other ranks, and a rank blocked in a collective runs no handler.
    if threading.current_thread() is threading.main_thread() and get_world_size() == 1:
        previous_handlers = {number: signal.signal(number, handler) for number, handler in handlers.items()}
    try:
        yield
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, handler)
