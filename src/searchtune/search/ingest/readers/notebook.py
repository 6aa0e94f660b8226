"""Reads the Markdown, code and text outputs of a Jupyter notebook (nbformat 4)."""

import re
from collections import Counter
from html import escape
from typing import Annotated

from pydantic import AfterValidator, BaseModel, Field, ValidationError

from searchtune.search.ingest.limits import decode_text
from searchtune.search.ingest.markup.converter import convert_authored_html
from searchtune.search.ingest.readers.markdown import render_markdown
from searchtune.search.ingest.structure import Document
from searchtune.utils.errors import InputError

MAX_OUTPUT_CHARS = 2000
"""Per cell. Longer outputs are usually logs or data dumps."""
_ANSI_ESCAPE = re.compile(r"\x1b\[[\d;]*[A-Za-z]")
_OBJECT_REPR = re.compile(r"<[^<>\n]*>")  # the text form of a figure or a widget

type _MultilineText = Annotated[str | list[str], AfterValidator("".join)]


class _MimeBundle(BaseModel, defer_build=True):
    plain_text: _MultilineText = Field("", alias="text/plain")


class _Output(BaseModel, defer_build=True):
    text: _MultilineText = ""
    data: _MimeBundle | None = None
    ename: str = ""
    evalue: str = ""

    def format_text(self) -> str:
        if self.data:
            return "" if _OBJECT_REPR.fullmatch(str(self.data.plain_text)) else f"{self.data.plain_text}\n"
        return f"{self.ename}: {self.evalue}\n" if self.ename else str(self.text)


class _Cell(BaseModel, defer_build=True):
    cell_type: str
    source: _MultilineText = ""
    outputs: list[_Output] = Field(default_factory=list, fail_fast=True)


class _Notebook(BaseModel, defer_build=True):
    cells: list[_Cell] = Field(fail_fast=True)


def read_notebook(data: bytes) -> Document:
    try:
        notebook = _Notebook.model_validate_json(decode_text(data))
    except ValidationError as error:
        detail = error.errors()[0]
        location = ".".join(map(str, detail["loc"])) or "JSON"
        raise InputError(f"not a notebook in nbformat 4 ({location}: {detail['msg']})") from None
    slug_counts = Counter[str]()
    return Document("", convert_authored_html("".join(_render_cell(cell, slug_counts) for cell in notebook.cells)))


def _render_cell(cell: _Cell, slug_counts: Counter[str]) -> str:
    if cell.cell_type == "markdown":
        return render_markdown(str(cell.source), slug_counts)
    html = f"<pre>{escape(str(cell.source))}</pre>"
    output = _ANSI_ESCAPE.sub("", "".join(output.format_text() for output in cell.outputs)).rstrip()
    if len(output) > MAX_OUTPUT_CHARS:
        output = f"{output[: MAX_OUTPUT_CHARS // 2]}\n…\n{output[-MAX_OUTPUT_CHARS // 2 :]}"
    return f"{html}<p>Output:</p><pre>{escape(output)}</pre>" if output else html
