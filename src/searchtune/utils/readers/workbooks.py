"""Rows from XLSX, XLS and ODS workbooks, with each cell as the spreadsheet displays it."""

import io
import zipfile
from collections.abc import Collection, Iterator
from datetime import date, time, timedelta
from functools import cache
from itertools import chain, dropwhile, islice, repeat
from types import ModuleType
from typing import IO, Any
from xml.etree import ElementTree

from searchtune.types import Row
from searchtune.utils.errors import InputError
from searchtune.utils.logging import logger
from searchtune.utils.plugins import import_optional_module
from searchtune.utils.readers.rows import SourceLocation
from searchtune.utils.readers.tables import (
    HEADER_SEARCH_ROWS,
    build_row,
    find_header_index,
    get_known_columns,
    is_header_candidate,
    parse_header,
)

MAX_CELLS = 20_000_000  # per sheet
RawSheet = tuple[str, Iterator[list[str]]]
NumberedSheet = tuple[str, list[tuple[int, list[str]]]]
"""A sheet's name, and its non-empty rows with their row numbers."""

# Locale-dependent built-in formats, and the defaults of pandas and openpyxl.
_DEFAULT_DATE_FORMATS = {"mm-dd-yy", "m/d/yy", "m/d/yy h:mm", "yyyy-mm-dd h:mm:ss", "yyyy-mm-dd hh:mm:ss"}
_FORMATTED_TYPES = (int, float, date, time, timedelta)
_TABLE, _TEXT, _STYLE, _OFFICE = (
    f"{{urn:oasis:names:tc:opendocument:xmlns:{name}:1.0}}" for name in ("table", "text", "style", "office")
)


def read_workbook_rows(
    file: io.BufferedIOBase, location: SourceLocation, column_names: Collection[str]
) -> Iterator[Row]:
    """The rows of the first visible sheet with known columns, or else of the first with a table."""
    tables = [table for sheet in _load_visible_sheets(file) if (table := _find_table(sheet, column_names))]
    if not tables:
        return
    known_columns = [get_known_columns(rows[0][1], column_names) for _, rows in tables]
    index = next((index for index, columns in enumerate(known_columns) if columns), 0)
    name, rows = tables[index]
    duplicates = [
        table[0] for table, columns in zip(tables, known_columns, strict=True) if columns == known_columns[index]
    ]
    if known_columns[index] and len(duplicates) > 1:
        raise InputError(
            f"the sheets {', '.join(map(repr, duplicates))} have the same columns; "
            "merge them, hide all but one, or save each as its own file"
        )
    if len(tables) > 1:
        logger.warning(f"Of the workbook's {len(tables)} tables, only the sheet {name!r} is read")
    location.label = f"row {rows[0][0]}"
    header = parse_header(rows[0][1])
    for row_number, cells in rows[1:]:
        location.label = f"row {row_number}"
        yield build_row(header, cells)


def _find_table(sheet: NumberedSheet, column_names: Collection[str]) -> NumberedSheet | None:
    """The sheet from its header row on. None if it has no header or no data."""
    name, rows = sheet
    rows = list(dropwhile(lambda row: not is_header_candidate(row[1]), rows))
    index = find_header_index([cells for _, cells in islice(rows, HEADER_SEARCH_ROWS)], column_names)
    return None if index is None or index == len(rows) - 1 else (name, rows[index:])


def _load_visible_sheets(file: io.BufferedIOBase) -> list[NumberedSheet]:
    data = io.BytesIO(file.read())
    if not data.getbuffer().nbytes:
        raise InputError("not a valid workbook (the file is empty)")
    try:
        if not zipfile.is_zipfile(data):
            sheets = _read_xls_sheets(data)
        elif "content.xml" in (archive := zipfile.ZipFile(data)).namelist():
            sheets = _read_ods_sheets(archive)
        else:
            sheets = _read_xlsx_sheets(data)
        return [(name, list(_enumerate_nonempty_rows(name, rows))) for name, rows in sheets]
    except InputError:
        raise
    except Exception as error:  # the parsers' errors have no common base class
        raise InputError(f"not a valid workbook ({error})") from None


def _enumerate_nonempty_rows(sheet_name: str, rows: Iterator[list[str]]) -> Iterator[tuple[int, list[str]]]:
    cell_count = 0
    for row_number, cells in enumerate(rows, 1):
        cell_count += max(1, len(cells))
        _check_cell_count(sheet_name, cell_count)
        if any(map(str.strip, cells)):
            yield row_number, cells


def _check_cell_count(sheet_name: str, cell_count: int) -> None:
    if cell_count > MAX_CELLS:
        raise InputError(f"the sheet {sheet_name!r} is over the limit of {MAX_CELLS:,} cells; save it as CSV")


def _format_cell(value: Any, number_format: str | None) -> str:
    if not isinstance(value, _FORMATTED_TYPES) or isinstance(value, bool):
        return "" if value is None else str(value)
    format_code = (number_format or "general").lower().replace("\\", "")
    if isinstance(value, date) and format_code in _DEFAULT_DATE_FORMATS:
        return str(value).removesuffix(" 00:00:00")
    if format_code in ("general", "@") and isinstance(value, (int, float)):
        return f"{value:.15g}"  # Excel's precision, whatever the column width
    if isinstance(value, time) and format_code == "h:mm:ss" and not value.second:
        number_format = "h:mm"  # openpyxl applies h:mm:ss to every time of day
    return str(_import_xlfmt().format_value(value, number_format))


@cache
def _import_xlfmt() -> ModuleType:
    return import_optional_module("xlfmt", "data")


def _read_xlsx_sheets(data: IO[bytes]) -> Iterator[RawSheet]:
    openpyxl = import_optional_module("openpyxl", "data")

    def read_cell(cell: Any) -> str:
        value = cell.value
        if value is None or cell.data_type == "e":
            return ""
        if isinstance(value, str):  # a carriage return is stored as _x000D_
            return str(openpyxl.utils.escape.unescape(value)) if "_x" in value else value
        return _format_cell(value, cell.number_format)

    for sheet in openpyxl.load_workbook(data, read_only=True, data_only=True).worksheets:
        if sheet.sheet_state == "visible":
            sheet.reset_dimensions()  # some writers store dimensions that cut off rows
            yield sheet.title, (list(map(read_cell, cells)) for cells in sheet.iter_rows())


def _read_xls_sheets(data: io.BytesIO) -> Iterator[RawSheet]:
    xlrd = import_optional_module("xlrd", "data")
    workbook = xlrd.open_workbook(
        file_contents=data.getvalue(), formatting_info=True, ragged_rows=True, logfile=io.StringIO()
    )

    def read_cell(cell: Any) -> str:
        value = None if cell.ctype == xlrd.XL_CELL_ERROR else cell.value
        if cell.ctype == xlrd.XL_CELL_BOOLEAN:
            value = bool(value)
        elif cell.ctype == xlrd.XL_CELL_DATE and cell.value > 60:  # a smaller value is a time or a duration
            value = xlrd.xldate_as_datetime(value, workbook.datemode)
        return _format_cell(value, workbook.format_map[workbook.xf_list[cell.xf_index].format_key].format_str)

    for sheet in workbook.sheets():
        if not sheet.visibility:
            yield sheet.name, (list(map(read_cell, cells)) for cells in sheet.get_rows())


def _read_ods_sheets(archive: zipfile.ZipFile) -> Iterator[RawSheet]:
    """ODS stores each cell's displayed text beside its value."""
    root = ElementTree.fromstring(archive.read("content.xml"))
    hidden_styles = {
        style.get(f"{_STYLE}name")
        for style in root.iterfind(f".//{_STYLE}table-properties[@{_TABLE}display='false']/..")
    }
    for table in root.iter(f"{_TABLE}table"):
        if table.get(f"{_TABLE}style-name") not in hidden_styles:
            name = table.get(f"{_TABLE}name", "")
            rows = (
                repeat(_read_ods_row(name, row), int(row.get(f"{_TABLE}number-rows-repeated", 1)))
                for row in table.iter(f"{_TABLE}table-row")
            )
            yield name, chain.from_iterable(rows)


def _read_ods_row(sheet_name: str, row: ElementTree.Element) -> list[str]:
    cells: list[str] = []
    column_count = 0
    for cell in row:
        repeat_count = int(cell.get(f"{_TABLE}number-columns-repeated", 1))
        _check_cell_count(sheet_name, column_count + repeat_count)
        text = "\n".join(map(_get_ods_text, cell.findall(f"{_TEXT}p")))
        text = text or cell.get(f"{_OFFICE}value", "")
        if text:
            cells += [""] * (column_count - len(cells)) + [text] * repeat_count
        column_count += repeat_count
    return cells


def _get_ods_text(element: ElementTree.Element) -> str:
    if element.tag == f"{_TEXT}s":
        return " " * min(int(element.get(f"{_TEXT}c", 1)), 1000)
    whitespace = {f"{_TEXT}tab": "\t", f"{_TEXT}line-break": "\n"}.get(element.tag, "")
    return whitespace + (element.text or "") + "".join(_get_ods_text(child) + (child.tail or "") for child in element)
