"""The package logger, progress reporting and deduplicated warnings."""

import logging
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Protocol

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from searchtune.utils.concurrency import map_concurrently

LOG_INTERVAL_SECONDS = 20
MAX_WARNINGS = 3

logger = logging.getLogger("searchtune")
console = Console(stderr=True)


class ProgressCallback(Protocol):
    def __call__(self, note: str = "") -> None: ...


@dataclass(frozen=True)
class WarningLimiter:
    """Logs the first `MAX_WARNINGS` distinct warnings once, for errors that can recur thousands of times."""

    logged_messages: list[str] = field(default_factory=list)

    def __call__(self, message: str) -> None:
        if message not in self.logged_messages and len(self.logged_messages) < MAX_WARNINGS:
            self.logged_messages.append(message)
            logger.warning(message)


@contextmanager
def track_progress(label: str, total: int | None, initial_count: int = 0) -> Iterator[ProgressCallback]:
    """Yield a callback to call after each item. It updates a bar on a terminal, and otherwise logs periodically."""
    bar = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeRemainingColumn(elapsed_when_finished=True),
        TextColumn("{task.fields[note]}", markup=False),
        console=console,
        disable=not console.is_terminal,
        refresh_per_second=2,
        speed_estimate_period=600,
    )
    task_id = bar.add_task(label, total=total, completed=initial_count, note="")
    start_time = last_log_time = time.monotonic()
    count = initial_count

    def advance_progress(note: str = "") -> None:
        nonlocal count, last_log_time
        count += 1
        now = time.monotonic()
        if not bar.disable:
            bar.update(task_id, advance=1, note=note)
        elif count == total or now - last_log_time > LOG_INTERVAL_SECONDS:
            last_log_time = now
            if total:
                seconds_per_item = (now - start_time) / (count - initial_count)
                remaining_time = timedelta(seconds=round(seconds_per_item * (total - count)))
                logger.info(f"{label} {count}/{total}, {remaining_time} left  {note}".strip())
            else:
                logger.info(f"{label} {count}")

    with bar:
        yield advance_progress


def run_with_progress[T, R](
    label: str, function: Callable[[T], Awaitable[R]], items: Sequence[T], max_concurrency: int
) -> list[R]:
    """`map_concurrently` with progress reporting."""

    async def process_item(item: T) -> R:
        result = await function(item)
        advance_progress()
        return result

    with track_progress(label, len(items)) as advance_progress:
        return map_concurrently(process_item, items, max_concurrency)
