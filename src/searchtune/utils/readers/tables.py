"""Header detection for tables, and the CSV and TSV reader."""

import csv
import re
from collections.abc import Collection, Iterator, Sequence
from itertools import chain, islice, tee, zip_longest

from searchtune.types import Row
from searchtune.utils.errors import InputError
from searchtune.utils.readers.rows import SourceLocation, TableCell

MAX_COLUMNS = 1000
HEADER_SEARCH_ROWS = 50
_SINGLE_COLUMN_NAMES = {"question", "query", "prompt", "messages", "conversations", "text", "contents"}
_KNOWN_COLUMN_NAMES = _SINGLE_COLUMN_NAMES | {"problem", "instruction", "conversation", "turns", "chosen"}
_KNOWN_COLUMN_NAMES |= {"conversation_a", "answer", "answers", "golden_answers", "response"}
_COMMENT = re.compile(r"#\s*\S")  # a lone # names a column of row numbers


def get_known_columns(cells: Sequence[str], column_names: Collection[str] = ()) -> set[str]:
    """The cells that name a standard field or one of the user's `column_names`, in lower case."""
    user_columns = {name.lower() for column in column_names for name in (column, column.partition(".")[0])}
    return {cell.strip().lower() for cell in cells} & (_KNOWN_COLUMN_NAMES | user_columns)


def find_header_index(rows: Sequence[Sequence[str]], column_names: Collection[str] = ()) -> int | None:
    """The first row that names a known column, or else the first with two names. Earlier rows are titles."""
    known_headers = (index for index, cells in enumerate(rows) if _is_known_header(cells, column_names))
    candidates = (index for index, cells in enumerate(rows) if is_header_candidate(cells))
    return next(chain(known_headers, candidates), None)


def is_header_candidate(cells: Sequence[str]) -> bool:
    names = [cell.strip().lower() for cell in cells if cell.strip()]
    return (len(names) > 1 or not _SINGLE_COLUMN_NAMES.isdisjoint(names)) and not _COMMENT.match(cells[0])


def parse_header(cells: Sequence[str]) -> list[str]:
    header = [cell.strip() for cell in cells]
    names = [name for name in header if name]
    if len(set(names)) < len(names):
        raise InputError("two columns have the same name")
    if any(header[MAX_COLUMNS:]):
        raise InputError(f"over the limit of {MAX_COLUMNS:,} columns")
    return header[:MAX_COLUMNS]


def build_row(header: list[str], cells: Sequence[str]) -> Row:
    """Empty for a repeated header, as in concatenated files."""
    values = [cell.strip() for cell in cells[: len(header)]]
    if values == header:
        return {}
    return {name: TableCell(value) for name, value in zip_longest(header, values, fillvalue="") if name}


def read_delimited_rows(lines: Iterator[str], location: SourceLocation, column_names: Collection[str]) -> Iterator[Row]:
    try:
        header, delimiter, line_count, lines = _read_header(lines, location, column_names)
        location.label = f"line {line_count + 1}"
        for cells, record_line_count in _read_records(lines, delimiter, len(header)):
            if any(cell.strip() for cell in cells[len(header) :]):
                raise InputError(f"more cells than the header has; put quotes around text that contains {delimiter!r}")
            yield build_row(header, cells)
            line_count += record_line_count
            location.label = f"line {line_count + 1}"
    except csv.Error as error:
        raise InputError(f"not a valid table ({error}); check its quotes") from None


def _is_known_header(cells: Sequence[str], column_names: Collection[str]) -> bool:
    return is_header_candidate(cells) and bool(get_known_columns(cells, column_names))


def _read_header(
    lines: Iterator[str], location: SourceLocation, column_names: Collection[str]
) -> tuple[list[str], str, int, Iterator[str]]:
    """The header, its delimiter, its line number and the lines after it."""
    buffer: list[str] = []
    rows: list[list[str]] = []
    line_number = 0
    for line in lines:
        line_number += 1
        cells = next(csv.reader([line], delimiter=_detect_delimiter(line), skipinitialspace=True))
        if buffer or is_header_candidate(cells):
            buffer.append(line)
            rows.append(cells)
        if len(buffer) == HEADER_SEARCH_ROWS or _is_known_header(cells, column_names):
            break
        location.label = f"line {line_number + 1}"
    if (index := find_header_index(rows, column_names)) is None:
        location.label = "line 1"
        raise InputError("no header; expected column names with commas, semicolons or tabs between them")
    line_number -= len(buffer) - index - 1
    location.label = f"line {line_number}"
    return parse_header(rows[index]), _detect_delimiter(buffer[index]), line_number, chain(buffer[index + 1 :], lines)


def _detect_delimiter(line: str) -> str:
    return max(",;\t", key=line.count)


def _read_records(lines: Iterator[str], delimiter: str, column_count: int) -> Iterator[tuple[list[str], int]]:
    """Each record's cells and line count. A TSV file either quotes as CSV does, or has no quoting at all."""
    lines, source_lines = tee(lines)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    while True:
        start_line = reader.line_num
        cells = error = None
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as caught:
            error = caught
        record_lines = list(islice(source_lines, reader.line_num - start_line))
        if delimiter == "\t" and _is_unquoted_tsv(record_lines, cells, column_count):
            del reader, lines  # `tee` would otherwise buffer the rest of the file
            yield from ((_split_tsv_line(line, column_count), 1) for line in chain(record_lines, source_lines))
            return
        if error:
            raise error
        yield cells or [], len(record_lines)


def _is_unquoted_tsv(record_lines: list[str], cells: list[str] | None, column_count: int) -> bool:
    """Whether quote handling failed (`cells` is None) or merged lines, although each line is a complete row."""
    lines = [line for line in record_lines if line.strip()]
    if cells is not None:
        # An escaped quote or a second quoted cell shows that the writer does quote.
        text = "\t" + "\t".join(lines)
        if len(lines) < 2 or '""' in text or text.count('\t"') > 1:
            return False
    return all(line.count("\t") == column_count - 1 for line in lines)


def _split_tsv_line(line: str, column_count: int) -> list[str]:
    cells = line.split("\t")
    if '"' in line and len(cells) < column_count:
        raise csv.Error("an earlier row has an unescaped quote, so a quoted cell cannot span lines")
    return cells
