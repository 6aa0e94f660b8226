"""Terminal output: log records, evaluation summaries, comparisons, funnels, dry runs and pilots."""

import logging
import re
import sys
from pathlib import Path

import tomli_w
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from searchtune.report.estimates import (
    format_memory_lines,
    format_projection_lines,
    format_recipient_lines,
    format_usage_lines,
)
from searchtune.report.table import build_eval_tables
from searchtune.report.text import (
    build_arm_tables,
    format_arm_notes,
    format_difference_lines,
    format_note_lines,
    format_spending_lines,
    format_threshold_lines,
    pad_cells,
)
from searchtune.types import Row
from searchtune.utils.errors import InputError
from searchtune.utils.funnel import format_titled_funnel
from searchtune.utils.logging import console

EXIT_THRESHOLD_MISSED = 3
_REDIRECTED_WIDTH = 1000
_LABEL_COLUMN_COUNT = 2  # a comparison's remaining columns are numeric
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class ConsoleHandler(logging.Handler):
    """Logs through the shared console, so that records do not corrupt a progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        is_warning = record.levelno >= logging.WARNING
        text = sanitize_text(("Warning: " if is_warning else "") + record.getMessage())
        console.print(Text(text, style="yellow" if is_warning else ""), soft_wrap=True)


def sanitize_text(text: str) -> str:
    """Replace control and unencodable characters, so that untrusted text cannot inject terminal escape sequences."""
    encoding = sys.stdout.encoding or "utf-8"
    return _CONTROL_CHARACTERS.sub("\ufffd", text).encode(encoding, "replace").decode(encoding)


def report_results(summary: Row, output_directory: Path) -> None:
    """Print the evaluation `summary`, which may be empty, and exit if it missed a required threshold."""
    if summary:
        _print_summary(summary)
    print(f"Report: {output_directory / 'report.html'}")
    if summary and not summary["passed"]:
        sys.exit(EXIT_THRESHOLD_MISSED)


def print_spending(summary: Row) -> None:
    for line in format_spending_lines(summary["spending"]):
        print(sanitize_text(line))


def print_counts(summary: Row) -> None:
    print(", ".join(f"{count:,} {name}" for name, count in summary["counts"].items()))
    print_spending(summary)


def print_comparison(summary: Row, output_directory: Path) -> None:
    """Print Markdown tables, which can be pasted next to the plot."""
    lines = []
    for title, (header, *rows) in build_arm_tables(summary).items():
        widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
        separator = [
            "-" * (width - 1) + ("-" if index < _LABEL_COLUMN_COUNT else ":") for index, width in enumerate(widths)
        ]
        lines += [title, "", *(_format_markdown_row(cells, widths) for cells in (header, separator, *rows)), ""]
    lines += format_arm_notes(summary)
    lines += [f"Summary: {output_directory / 'summary.json'}", f"Plot: {output_directory / 'plot.svg'}"]
    print(sanitize_text("\n".join(lines)))


def print_funnels(summary: Row, **titles: str) -> None:
    """`titles` maps each funnel's key in `summary` to its heading."""
    for key, title in titles.items():
        print(sanitize_text(format_titled_funnel(title, summary[key])))
    for key in ("conversations", "lessons"):
        if counts := summary.get(key):
            print(f"{key.capitalize()}: " + ", ".join(f"{name} {count:,}" for name, count in counts.items()))
    print_spending(summary)


def print_dry_run(summary: Row, show_settings: bool) -> None:
    """With `show_settings`, print valid TOML, with the estimates as comments. Raises if any check failed."""
    row_counts = ", ".join(f"{count:,} {name}" for name, count in summary["rows"].items())
    lines = [
        *format_usage_lines(summary["usage"]),
        "",
        *([f"Rows: {row_counts}"] if row_counts else []),
        *format_memory_lines(summary["memory"], itemize=show_settings),
        *format_recipient_lines(summary["recipients"]),
    ]
    if show_settings:
        lines = [tomli_w.dumps(summary["settings"]), *(f"# {line}".rstrip() for line in lines)]
    else:
        lines.append("--pilot N measures time and cost. --show-settings lists every setting.")
    print(sanitize_text("\n".join(lines)))
    if summary["problems"]:
        raise InputError("\n".join(summary["problems"]))


def print_pilot(summary: Row) -> None:
    lines = [*format_projection_lines(summary["stages"]), *format_recipient_lines(summary["recipients"])]
    print(sanitize_text("\n".join([*lines, f"Pilot directory: {summary['folder']}"])))


def _print_summary(summary: Row) -> None:
    stdout_console = Console()
    if not stdout_console.is_terminal:  # do not wrap tables in a log file
        stdout_console.width = _REDIRECTED_WIDTH
    for table_index, (title, (header, *rows)) in enumerate(build_eval_tables(summary).items()):
        table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
        for column_index, name in enumerate(header):
            table.add_column(Text(sanitize_text(name)), justify="right" if column_index else "left", overflow="fold")
        for row in rows:
            table.add_row(*(Text(sanitize_text(cell)) for cell in row))
        if table_index:
            print(sanitize_text(title))
        stdout_console.print(table)
    for line in [*format_difference_lines(summary), *format_note_lines(summary), *format_threshold_lines(summary)]:
        print(sanitize_text(line))
    print_spending(summary)


def _format_markdown_row(cells: list[str], widths: list[int]) -> str:
    return f"| {' | '.join(pad_cells(cells, widths, _LABEL_COLUMN_COUNT))} |"
