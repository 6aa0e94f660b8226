"""Reads a text file with one question per line. Spreadsheets also export tables as `.txt`, so it detects those."""

import re
from pathlib import Path

from searchtune.utils.errors import InputError
from searchtune.utils.readers.formats import MAX_TEXT_BYTES, read_text
from searchtune.utils.readers.tables import HEADER_SEARCH_ROWS, get_known_columns

_QUESTION_HEADERS = ("question", "questions", "query", "queries", "prompt", "prompts")
# These words are common in prose, and a table of tasks also has another known column.
_AMBIGUOUS_COLUMNS = {"text", "contents", "answer", "answers", "response"}


def read_question_lines(path: Path) -> list[str] | None:
    """Return the non-blank lines, without a header line. None if `path` is not a `.txt` file, or is a table."""
    if path.suffix.lower() != ".txt" or not path.is_file() or path.stat().st_size > MAX_TEXT_BYTES:
        return None
    text = read_text(path)
    if "\0" in text:
        raise InputError(f"{path}: not valid UTF-8 text; save the file as UTF-8")
    lines = [line.strip() for line in text.split("\n") if line.strip()]
    if lines and lines[0].lower().rstrip(":") in _QUESTION_HEADERS:
        return lines[1:]
    return None if any(map(_is_table_header, lines[:HEADER_SEARCH_ROWS])) else lines


def _is_table_header(line: str) -> bool:
    cells = re.split(r"[,;\t]", line.replace('"', ""))
    is_question = line.endswith("?") and "\t" not in line
    return not is_question and bool(get_known_columns(cells) - _AMBIGUOUS_COLUMNS)
