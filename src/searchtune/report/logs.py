"""Streams a large JSONL log that a running job may still be appending to."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from searchtune.types import Row

_MESSAGES_MARKER = b', "messages": [{'  # cannot occur inside a JSON string, where quotes are escaped
_decode_json = json.JSONDecoder(parse_constant=lambda name: None).decode  # JavaScript's JSON.parse rejects NaN


@dataclass(frozen=True)
class LogLine:
    offset: int
    text: bytes
    header: Row
    """The fields before `messages`, which is most of a line's bytes and is left unparsed."""


class LogReader:
    def __init__(self, path: Path, required_fields: set[str]) -> None:
        """A line that lacks any of `required_fields` counts as corrupt."""
        self.path = path
        self._required_fields = required_fields
        self.corrupt_count = 0

    @property
    def size(self) -> int:
        return self.path.stat().st_size if self.path.exists() else 0

    def __iter__(self) -> Iterator[LogLine]:
        """Yield complete lines only: the last one may be partially written."""
        if not self.size:
            return
        self.corrupt_count = 0
        offset = 0
        with self.path.open("rb", buffering=1 << 20) as file:
            for text in file:
                marker_index = text.find(_MESSAGES_MARKER)
                header = (marker_index > 0 and self._parse_row(text[:marker_index] + b"}")) or self._parse_row(text)
                is_terminated = text.endswith(b"\n")
                if header and (is_terminated or self._parse_row(text)):
                    yield LogLine(offset, text, header)
                elif is_terminated and not text.isspace():
                    self.corrupt_count += 1
                offset += len(text)

    def _parse_row(self, text: bytes) -> Row:
        try:
            row = _decode_json(text.decode("utf-8-sig"))
        except (ValueError, RecursionError):
            return {}
        return row if isinstance(row, dict) and self._required_fields <= row.keys() else {}

    def read_rows(self, offsets: list[int]) -> list[Row]:
        with self.path.open("rb") as file:
            rows = []
            for offset in offsets:
                file.seek(offset)
                rows.append(self._parse_row(file.readline()))
        valid_rows = [row for row in rows if row.get("messages")]
        self.corrupt_count += len(rows) - len(valid_rows)
        return valid_rows
