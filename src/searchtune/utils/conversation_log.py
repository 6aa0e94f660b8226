"""The conversation log that `serve` writes, and that `data label` and `data pairs` read.

It is JSONL. Every row has `format_version`, `type`, `id` and `created`. A conversation row adds `messages`, `response`
and `sources`; a feedback row adds `rating` and `comment`, and replaces earlier feedback with the same `id`.
"""

import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

from searchtune.types import Message, Row
from searchtune.utils.errors import InputError
from searchtune.utils.files import append_rows, lock_path
from searchtune.utils.http import redact_secrets
from searchtune.utils.logging import logger

FORMAT_VERSION = 1
CONVERSATION_TYPE = "conversation"
FEEDBACK_TYPE = "feedback"
MAX_LOG_BYTES = 2**30
Rating = Literal["up", "down"]

_FILE_MODE = 0o600
_ROW_PREFIX = re.compile(rf'\{{"format_version": {FORMAT_VERSION}, "type": "\w+", "id": "([\w-]+)"'.encode())


class ConversationLog:
    """A failed write is reported by the return value, so that a full disk does not fail a reply."""

    def __init__(self, path: Path, key: str, conversation_ids: set[str]) -> None:
        self._path = path
        self._key = key
        self.conversation_ids = conversation_ids
        self._is_failing = False

    def append_conversation(
        self, conversation_id: str, messages: list[Message], response: str, sources: list[Row]
    ) -> bool:
        fields = {"messages": messages, "response": response, "sources": sources}
        if is_written := self._append_row(CONVERSATION_TYPE, conversation_id, self._redact_key(fields)):
            self.conversation_ids.add(conversation_id)
        return is_written

    def append_feedback(self, conversation_id: str, rating: Rating, comment: str) -> bool:
        fields = {"rating": rating, "comment": self._redact_key(comment)}
        return self._append_row(FEEDBACK_TYPE, conversation_id, fields)

    def _append_row(self, row_type: str, conversation_id: str, fields: Row) -> bool:
        row = {"format_version": FORMAT_VERSION, "type": row_type, "id": conversation_id, "created": int(time.time())}
        try:
            self._path.touch(_FILE_MODE)  # log rotation may have moved the file
            if self._path.stat().st_size >= MAX_LOG_BYTES:
                raise OSError(f"it has reached the limit of {MAX_LOG_BYTES:,} bytes; move it to start a new file")
            append_rows(self._path, [row | fields])
        except OSError as error:
            if not self._is_failing:
                logger.warning(f"Conversations are not being written to {self._path}: {error.strerror or error}")
            self._is_failing = True
        else:
            self._is_failing = False
        return not self._is_failing

    def _redact_key(self, value: Any) -> Any:
        """Also replaces lone surrogates, which a search backend's JSON can contain."""
        if isinstance(value, dict):
            return {name: item if name == "role" else self._redact_key(item) for name, item in value.items()}
        if isinstance(value, list):
            return [self._redact_key(item) for item in value]
        return redact_secrets(value.encode(errors="replace").decode(), self._key) if isinstance(value, str) else value


@contextmanager
def open_conversation_log(path: Path, key: str) -> Iterator[ConversationLog]:
    """Create or continue the log at `path`, and lock it. `key` is redacted from every row."""
    if path.exists() and not path.is_file():
        raise InputError(f"{path}: `conversation_log` must be a regular file")
    with lock_path(path):
        path.touch(_FILE_MODE)
        conversation_ids = _recover_conversation_ids(path)
        path.chmod(_FILE_MODE)
        yield ConversationLog(path, key, conversation_ids)


def _recover_conversation_ids(path: Path) -> set[str]:
    """Return the ids in the log, and truncate a partial last line from a killed server."""
    conversation_ids = set()
    complete_size = 0
    with path.open("rb") as file:
        for line in file:
            match = _ROW_PREFIX.match(line)
            if not (match or complete_size):
                raise InputError(
                    f"{path}: not a conversation log of format version {FORMAT_VERSION}; "
                    "set `conversation_log` to a new file"
                )
            if line.endswith(b"\n"):
                complete_size += len(line)
                if match:
                    conversation_ids.add(match[1].decode())
    os.truncate(path, complete_size)
    return conversation_ids
