"""Formats a table as rows that remain readable in a one-line excerpt."""

from collections.abc import Iterator
from dataclasses import dataclass

from searchtune.utils.errors import InputError

MAX_COLUMNS = 1000  # the HTML standard's limit on `colspan`
MAX_LABEL_CHARS = 50
MAX_MERGED_CELL_CHARS = 5_000_000
"""Limits the text that expanding merged cells adds to one document."""


@dataclass(frozen=True, eq=False)
class Cell:
    text: str
    is_header: bool = False
    row_span: int = 1
    column_span: int = 1


_EMPTY_CELL = Cell("")


class TableFormatter:
    """Formats the tables of one document, which share `MAX_MERGED_CELL_CHARS`."""

    def __init__(self) -> None:
        self._merged_cell_chars = 0

    def format_table(self, rows: list[list[Cell]]) -> tuple[list[str], str]:
        """Return the table's lines, and the header to repeat in every passage.

        With short, declared column names, each cell is written as `name: value` and no header needs repeating.
        Otherwise cells are positional, and the first row is assumed to be the header."""
        grid = [row for row in self._expand_merged_cells(rows) if any(cell.text for cell in row)]
        lines = []
        if len(grid) > 1 and _is_full_width(grid[0]):  # a caption
            lines.append(_format_positional_row(grid.pop(0)))
        header_count = next((index for index, row in enumerate(grid) if not _is_header_row(row)), 0)
        labels = _compute_labels(grid[:header_count])
        if len(labels) > 1 and max(map(len, labels)) <= MAX_LABEL_CHARS:
            body = grid[header_count:]
            used_columns = {column for row in body if not _is_full_width(row) for column in _get_value_columns(row)}
            if any(label and column not in used_columns for column, label in enumerate(labels)):
                lines.append(_join_cells(labels))
            return [*lines, *(_format_labelled_row(row, labels) for row in body)], ""
        row_lines = [_format_positional_row(row) for row in grid]
        return [*lines, *row_lines], "\n".join(row_lines[: header_count or 1])

    def _expand_merged_cells(self, rows: list[list[Cell]]) -> Iterator[list[Cell]]:
        """Yield rows in which a merged cell occupies every position that it covers."""
        spanning: dict[int, tuple[Cell, int]] = {}  # column -> (cell, index of its last row)
        for row_index, cells in enumerate(rows):
            positions = {column: cell for column, (cell, _) in spanning.items()}
            self._merged_cell_chars += sum(len(cell.text) + 1 for cell in positions.values())
            column = 0
            for cell in cells:
                while column in positions:
                    column += 1
                self._merged_cell_chars += (cell.column_span - 1) * (len(cell.text) + 1)
                self._check_expansion()
                for covered_column in range(column, column + cell.column_span):
                    positions[covered_column] = cell
                    if cell.row_span > 1:
                        spanning[covered_column] = (cell, row_index + cell.row_span - 1)
                column += cell.column_span
            width = max(positions, default=-1) + 1
            self._merged_cell_chars += width - len(positions)
            self._check_expansion()
            spanning = {column: entry for column, entry in spanning.items() if entry[1] > row_index}
            yield [positions.get(column, _EMPTY_CELL) for column in range(width)]

    def _check_expansion(self) -> None:
        if self._merged_cell_chars > MAX_MERGED_CELL_CHARS:
            raise InputError(f"merged table cells expand to over {MAX_MERGED_CELL_CHARS:,} characters")


def _is_full_width(row: list[Cell]) -> bool:
    return len(row) > 1 and row[0] is row[-1]


def _is_header_row(row: list[Cell]) -> bool:
    return not _is_full_width(row) and all(cell.is_header or not cell.text for cell in row)


def _get_value_columns(row: list[Cell]) -> list[int]:
    return [column for column, cell in enumerate(row) if cell.text]


def _compute_labels(header_rows: list[list[Cell]]) -> list[str]:
    """Join the header cells above each column, such as `2024 Revenue`."""
    columns: dict[int, list[str]] = {}
    for row in header_rows:
        for column, cell in enumerate(row):
            columns.setdefault(column, []).append(cell.text)
    return [" ".join(" ".join(dict.fromkeys(texts)).split()) for texts in columns.values()]


def _format_labelled_row(row: list[Cell], labels: list[str]) -> str:
    if _is_full_width(row):
        return _join_cells([row[0].text])
    cell_labels: dict[Cell, list[str]] = {}
    for column in _get_value_columns(row):
        cell_labels.setdefault(row[column], []).extend(filter(None, labels[column : column + 1]))
    return _join_cells(
        [
            f"{', '.join(dict.fromkeys(names)).removesuffix(':')}: {cell.text}" if names else cell.text
            for cell, names in cell_labels.items()
        ]
    )


def _format_positional_row(row: list[Cell]) -> str:
    return _join_cells([cell.text for cell in (row[:1] if _is_full_width(row) else row)])


def _join_cells(texts: list[str]) -> str:
    """The semicolon marks the end of the row when line breaks are collapsed."""
    last_index = max(index for index, text in enumerate(texts) if text)
    line = " | ".join(texts[: last_index + 1]).strip()
    return line if line.endswith((".", ";", "```")) else f"{line};"
