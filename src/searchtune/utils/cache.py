"""An on-disk response cache, and the SQLite wrapper that makes it safe across threads and processes."""

import asyncio
import hashlib
import json
import sqlite3
import threading
import weakref
from collections.abc import Awaitable, Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from filelock import FileLock

from searchtune.types import Row
from searchtune.utils.errors import RunError
from searchtune.utils.files import check_format_version

FORMAT_VERSION = 1
CACHE_FILE = "cache.sqlite"
_TABLE_SCHEMA = "replies (key TEXT PRIMARY KEY, reply TEXT NOT NULL)"


class Database:
    """A one-table SQLite file. It is created on first use, so a command with invalid input writes nothing."""

    def __init__(self, path: Path, table_schema: str, format_version: int, remedy: str) -> None:
        """`remedy` is passed to `check_format_version`."""
        self.path = path
        self._table_schema = table_schema
        self._format_version = format_version
        self._remedy = remedy
        self._lock = threading.Lock()

    @contextmanager
    def begin_transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            with self._lock, self._connection as connection:
                connection.execute("BEGIN IMMEDIATE")
                yield connection
        except sqlite3.Error as error:
            raise RunError(f"{self.path}: {error}") from None

    @cached_property
    def _connection(self) -> sqlite3.Connection:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(self.path.with_name(f".{self.path.name}.lock")):
            connection = sqlite3.connect(self.path, timeout=60, check_same_thread=False)
            weakref.finalize(self, connection.close)
            if stored_version := connection.execute("PRAGMA user_version").fetchone()[0]:
                check_format_version(self.path, {"format_version": stored_version}, self._format_version, self._remedy)
            # With these pragmas a commit survives SIGKILL without an fsync.
            connection.executescript(
                "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL;"
                f"CREATE TABLE IF NOT EXISTS {self._table_schema}; PRAGMA user_version = {self._format_version};"
            )
        return connection


class Cache:
    def __init__(self, directory: Path | None) -> None:
        """If `directory` is None, nothing is stored, but identical in-flight requests are still deduplicated."""
        remedy = "delete the file, after which its requests are sent again"
        self._database = Database(directory / CACHE_FILE, _TABLE_SCHEMA, FORMAT_VERSION, remedy) if directory else None
        self._in_flight: dict[str, Future[str | None]] = {}  # an asyncio future would be bound to one event loop

    async def get_or_compute(
        self,
        request: Any,
        compute_response: Callable[[], Awaitable[Row]],
        is_fresh: Callable[[Row], bool] = lambda response: True,
    ) -> Row:
        """Return the cached or in-flight response to `request`, or else compute it. Exceptions are not cached."""
        key = hashlib.sha256(json.dumps(request, sort_keys=True).encode()).hexdigest()
        future: Future[str | None] = Future()
        future.set_running_or_notify_cancel()  # a canceled waiter must not cancel the shared future
        while (pending_future := self._in_flight.setdefault(key, future)) is not future:
            if response_json := await asyncio.wrap_future(pending_future):
                return dict(json.loads(response_json))
        response_json = None
        failure = None
        try:
            if cached_json := self._read_entry(key):
                cached_response = dict(json.loads(cached_json))
                if is_fresh(cached_response):
                    return cached_response
            response_json = json.dumps(await compute_response())
            self._write_entry(key, response_json)
            return dict(json.loads(response_json))
        except Exception as error:
            failure = error
            raise
        finally:
            del self._in_flight[key]
            if failure:
                future.set_exception(failure)
            else:  # None after cancellation, so that a waiter computes the response instead
                future.set_result(response_json)

    def _read_entry(self, key: str) -> str | None:
        if not self._database:
            return None
        with self._database.begin_transaction() as connection:
            row = connection.execute("SELECT reply FROM replies WHERE key = ?", [key]).fetchone()
        return row[0] if row else None

    def _write_entry(self, key: str, response_json: str) -> None:
        if self._database:
            with self._database.begin_transaction() as connection:
                connection.execute("INSERT OR REPLACE INTO replies VALUES (?, ?)", [key, response_json])
