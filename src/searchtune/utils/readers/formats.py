"""Reads rows from JSON, JSONL, CSV, TSV, workbook and Parquet files, and from Hugging Face Hub datasets."""

import codecs
import csv
import gzip
import io
import json
import re
import tarfile
import zlib
from collections.abc import Callable, Collection, Iterable, Iterator
from datetime import datetime
from itertools import chain, count
from pathlib import Path
from typing import IO, Any

from searchtune.types import Row
from searchtune.utils.errors import InputError
from searchtune.utils.plugins import import_optional_module
from searchtune.utils.readers.nesting import MAX_DEPTH, check_depth
from searchtune.utils.readers.rows import SourceLocation
from searchtune.utils.readers.tables import read_delimited_rows
from searchtune.utils.readers.workbooks import read_workbook_rows

MAX_ROW_CHARS = 256_000_000
MAX_ROW_VALUES = 10_000_000  # a decoded value takes up to 100 bytes, however short its text
MAX_TEXT_BYTES = 16_000_000
CHUNK_CHARS = 1 << 20
HUB_PREFIX = "hf:"
DELIMITED_SUFFIXES = (".csv", ".tsv", ".txt")
WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
_HUB_SOURCE = re.compile(r"hf:(\w[\w.-]*/\w[\w.-]*)(?:@([^:]+))?(?::([^:]*))?(?::([^:]+))?")
_ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_BINARY_CHARACTER = re.compile(r"[\x00\udc80-\udcff]")
_ITEM_TERMINATOR = re.compile(r"\s*([,\]])\s*")
_DECODER = json.JSONDecoder(parse_constant=lambda name: None)  # pandas writes NaN for a missing value
_MAX_TOKEN_CHARS = 5000  # of a number or escape sequence that a chunk boundary can split
_JSON_LAYOUT_HINT = "expected one object per line, or one list of objects"
_ROW_SIZE_HINT = "put each row on a separate line"
_INVALID_UTF8_MESSAGE = "not valid UTF-8 text; save the file as UTF-8, or convert it with `data import --encoding`"


def read_rows[T](
    path: Path, parse: Callable[[Row], T], encoding: str | None = None, column_names: Collection[str] = ()
) -> Iterator[T]:
    """Parse the non-empty rows of a source, and add the row's location to any error.

    `column_names` are user-defined columns, which help to locate a table's header.
    """
    location = SourceLocation()
    try:
        for row in _read_raw_rows(path, location, encoding, column_names):
            if any(value not in (None, "", []) for value in row.values()):
                yield parse(row)
    except InputError as error:
        source = f"{path}, {location.label}" if location.label else path
        raise InputError(f"{source}: {error}") from None
    except (OSError, EOFError, zlib.error, tarfile.TarError) as error:
        raise InputError(f"{path}: {getattr(error, 'strerror', None) or error}") from None


def read_text(path: Path, max_bytes: int = MAX_TEXT_BYTES) -> str:
    """Read an entire UTF-8 or UTF-16 file, such as a recipe."""
    try:
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)
        if len(data) > max_bytes:
            raise InputError(f"{path}: over the limit of {max_bytes:,} bytes")
        return io.TextIOWrapper(io.BytesIO(data), _detect_encoding(data)).read()
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except UnicodeError:
        raise InputError(f"{path}: not valid UTF-8 text; save the file as UTF-8") from None


def decode_row(text: str) -> Any:
    """Decode JSON, enforcing the size and depth limits of one row."""
    _check_row_size(text)
    try:
        value = _DECODER.decode(text)
        if not text.isascii():
            text.encode()  # fails on the lone surrogates that stand for invalid UTF-8 bytes
        if _ESCAPED_SURROGATE.search(text):
            json.dumps(value, ensure_ascii=False).encode()
    except UnicodeError:
        raise InputError(_INVALID_UTF8_MESSAGE) from None
    except (ValueError, RecursionError) as error:
        if _BINARY_CHARACTER.search(text):
            raise InputError(_INVALID_UTF8_MESSAGE) from None
        needs_position = "\n" in text.strip() and isinstance(error, ValueError)
        raise _build_json_error(str(error) if needs_position else _describe_json_error(error)) from None
    return check_depth(value) if text.count("[") + text.count("{") > MAX_DEPTH else value


def _read_raw_rows(
    path: Path, location: SourceLocation, encoding: str | None, column_names: Collection[str]
) -> Iterator[Row]:
    if path.as_posix().startswith(HUB_PREFIX):
        yield from _convert_arrow_rows(_read_hub_rows(path.as_posix()), location)
        return
    name = path.name.lower()
    with gzip.open(path) if name.endswith(".gz") else path.open("rb") as file:
        name = name.removesuffix(".gz")
        if name.endswith(".parquet"):
            yield from _convert_arrow_rows(_read_parquet_rows(file), location)
        elif name.endswith(WORKBOOK_SUFFIXES):
            yield from read_workbook_rows(file, location, column_names)
        else:
            prefix = file.peek(512)
            binary_file = _open_first_tar_member(file) if _is_tar_header(prefix) else file
            text_file = io.TextIOWrapper(binary_file, encoding or _detect_encoding(prefix), "surrogateescape")
            location.label = "line 1"
            try:
                if name.endswith(DELIMITED_SUFFIXES):
                    csv.field_size_limit(MAX_ROW_CHARS)
                    yield from read_delimited_rows(map(_validate_line, _read_lines(text_file)), location, column_names)
                else:
                    yield from _read_json_rows(text_file, location)
            except UnicodeError:
                raise InputError(f"not valid {text_file.encoding} text") from None


def _detect_encoding(prefix: bytes) -> str:
    return "utf-16" if prefix[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig"


def _is_tar_header(prefix: bytes) -> bool:
    return prefix[257:263] in (b"ustar\0", b"ustar ") and b"\0" in prefix[:100]


def _open_first_tar_member(file: Any) -> Any:
    """The wiki-18 corpus is a tar archive, although it is named .jsonl.gz."""
    archive = tarfile.TarFile(fileobj=file)
    return next((archive.extractfile(member) for member in archive if member.isfile()), io.BytesIO())


def _convert_arrow_rows(rows: Iterable[Row], location: SourceLocation) -> Iterator[Row]:
    for row_number, row in enumerate(rows, 1):
        location.label = f"row {row_number}"
        yield decode_row(json.dumps(row, default=_format_arrow_value, ensure_ascii=False))


def _format_arrow_value(value: Any) -> str:
    """Dates and decimals become text. pandas stores a date as a timestamp at midnight."""
    if isinstance(value, bytes):
        return value.decode(errors="backslashreplace")
    return str(value).removesuffix(" 00:00:00") if isinstance(value, datetime) else str(value)


def _read_hub_rows(source: str) -> Iterator[Row]:
    if not (match := _HUB_SOURCE.fullmatch(source)):
        raise InputError("a hub dataset is written hf:ORG/NAME[@REVISION][:CONFIG[:SPLIT]]")
    name, revision, config, split = match.groups()
    datasets = import_optional_module("datasets", "data")
    try:
        dataset = datasets.load_dataset(name, config or None, split=split, revision=revision)
    except Exception as error:  # the library's errors have no common base class
        raise InputError(f"cannot be loaded ({' '.join(str(error).split())})") from None
    if not split:
        if len(dataset) > 1:
            splits = ", ".join(dataset)
            raise InputError(
                f"has the splits {splits}; name one, as in {HUB_PREFIX}{name}:{config or ''}:{min(dataset)}"
            )
        [dataset] = dataset.values()
    for batch in dataset.with_format("arrow").iter(1024):  # the Arrow format does not decode images or audio
        yield from batch.to_pylist()


def _read_parquet_rows(file: Any) -> Iterator[Row]:
    pyarrow = import_optional_module("pyarrow", "data")
    try:
        for batch in import_optional_module("pyarrow.parquet", "data").ParquetFile(file).iter_batches(1024):
            yield from batch.to_pylist()
    except (pyarrow.ArrowException, UnicodeError) as error:
        raise InputError(f"not a valid Parquet file ({error})") from None


def _read_lines(file: IO[str]) -> Iterator[str]:
    return iter(lambda: file.readline(MAX_ROW_CHARS + 1), "")


def _validate_line(line: str) -> str:
    _check_row_size(line)
    if _BINARY_CHARACTER.search(line):
        raise InputError(_INVALID_UTF8_MESSAGE)
    return line


def _check_row_size(text: str) -> None:
    if len(text) > MAX_ROW_CHARS:
        raise InputError(f"over the limit of {MAX_ROW_CHARS:,} characters for one row; {_ROW_SIZE_HINT}")
    if len(text) > MAX_ROW_VALUES and sum(map(text.count, ",;\t[{")) > MAX_ROW_VALUES:
        raise InputError(f"over the limit of {MAX_ROW_VALUES:,} values for one row; {_ROW_SIZE_HINT}")


def _read_json_rows(file: IO[str], location: SourceLocation) -> Iterator[Row]:
    line_number = 1
    while (first_character := file.read(1)).isspace():
        if first_character == "\n":
            line_number += 1
    location.label = f"line {line_number}"
    is_list = first_character == "["
    texts = _split_json_list(file, location) if is_list else _split_jsonl(first_character, file, location, line_number)
    for text in texts:
        row = decode_row(text)
        if not isinstance(row, dict):
            raise InputError("not a JSON object")
        if is_list or (dataframe_rows := _expand_dataframe(row)) is None:
            yield row
        else:
            for row_number, dataframe_row in enumerate(dataframe_rows, 1):
                location.label = f"row {row_number}"
                yield dataframe_row


def _expand_dataframe(value: Row) -> list[Row] | None:
    """The rows of `DataFrame.to_json` with the orient `table`, `split`, `index` or `columns`, its default."""
    if isinstance(data := value.get("data"), list):
        if value.keys() == {"schema", "data"} and all(isinstance(row, dict) for row in data):
            return data
        columns = value.get("columns")
        if isinstance(columns, list) and all(isinstance(row, list) and len(row) == len(columns) for row in data):
            return [dict(zip(map(str, columns), row, strict=True)) for row in data]
    if not value or not all(isinstance(series, dict) and series for series in value.values()):
        return None
    if all(map(str.isdigit, value)):
        return list(value.values())
    index = next(iter(value.values())).keys()
    if all(map(str.isdigit, index)) and all(column.keys() == index for column in value.values()):
        return [{name: column[key] for name, column in value.items()} for key in index]
    return None


def _split_jsonl(
    first_character: str, file: IO[str], location: SourceLocation, first_line_number: int
) -> Iterator[str]:
    """Yield the non-blank lines, or the entire file if its first object spans several lines."""
    first_line = first_character + file.readline(MAX_ROW_CHARS)
    is_multiline = first_line.rstrip().endswith(("{", "[", ","))
    lines = [first_line + file.read(MAX_ROW_CHARS)] if is_multiline else chain([first_line], _read_lines(file))
    for line_number, line in enumerate(lines, first_line_number):
        if line.strip():
            location.label = f"line {line_number}"
            yield line


def _split_json_list(file: IO[str], location: SourceLocation) -> Iterator[str]:
    """Stream the text of each item after a list's opening bracket. Public datasets are lists of hundreds of MB.

    ijson rejects NaN and cannot limit an item's size. With the depth check it reads 50 MB in 0.64 s, against 0.38 s."""
    buffer = file.read(CHUNK_CHARS).lstrip()
    if buffer.strip() == "]":
        return
    start = 0
    for item_number in count(1):
        location.label = f"item {item_number}"
        while True:
            try:
                end = _DECODER.raw_decode(buffer, start)[1]
                if terminator := _ITEM_TERMINATOR.match(buffer, end):
                    break
                cause = "no comma or closing bracket after it"
            except (ValueError, RecursionError) as error:
                cause = _describe_json_error(error)
                is_near_end = len(buffer) - getattr(error, "pos", 0) <= _MAX_TOKEN_CHARS
                if not is_near_end and not cause.startswith("Unterminated"):  # not caused by the chunk boundary
                    raise _build_json_error(cause) from None
            chunk = file.read(max(CHUNK_CHARS, (len(buffer) - start) // 2))
            if not chunk:
                raise _build_json_error(cause)
            buffer = buffer[start:]
            _check_row_size(buffer)
            buffer = (buffer + chunk).lstrip()
            start = 0
        yield buffer[start:end]
        start = terminator.end()
        if terminator[1] == "]":
            if (buffer[start:] + file.read(CHUNK_CHARS)).strip():
                raise _build_json_error("extra data after the list")
            return


def _describe_json_error(error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        return error.msg
    return f"nested more than {MAX_DEPTH} deep" if isinstance(error, RecursionError) else "a number is too long"


def _build_json_error(cause: str) -> InputError:
    return InputError(f"not valid JSON ({cause}); {_JSON_LAYOUT_HINT}")
