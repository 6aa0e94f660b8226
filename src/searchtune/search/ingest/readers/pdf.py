"""Reads a PDF without its running headers and footers, by its bookmarks or, with an extra, by its layout."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import closing
from html import escape
from importlib.util import find_spec
from typing import Any, NamedTuple

import regex

from searchtune.search.index.tokenizer import UNSPACED_SCRIPTS
from searchtune.search.ingest.limits import check_text_size
from searchtune.search.ingest.markup.converter import PAGE_BREAK_TAG, convert_authored_html
from searchtune.search.ingest.readers.markdown import render_markdown
from searchtune.search.ingest.structure import Document, Section, SectionWriter
from searchtune.utils.errors import InputError
from searchtune.utils.plugins import import_optional_module

_HYPHENATION = re.compile(r"[\x02\ufffe](?:\r\n)?")
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0e-\x1f]")
_TABLE_OF_CONTENTS_LINE = re.compile(r"(?:\. ?){6}\*? ?[\divxlc]")
_PAGE_NUMBER = re.compile(r"\d+|^[ivxlc]+$")
_HEADING_NUMBER = re.compile(r"^(?:(?:chapter|appendix) \w+\.? |[a-z]?[\d.]+ )", re.I)
_HEADING_TAG = re.compile(r"<(/?)h[1-6]")
_PLACEHOLDER_TITLE = re.compile(r"untitled|microsoft \w+ - |.*\.\w{3,4}$", re.I)
# NUL marks the end of a line that may have been wrapped.
_HARD_LINE_BREAK = re.compile(r"(?<=[.:\u3002\uff1a])\0|\0(?=[\u2022\u25e6\u25aa\uf0b7])")
_WRAP_WITHOUT_SPACE = regex.compile(
    rf"(?<=[{UNSPACED_SCRIPTS}])\0(?=[{UNSPACED_SCRIPTS}])(?<!\p{{Hangul}}\0)|(?<=\w-)\0"
)


class _Bookmark(NamedTuple):
    title: str
    level: int


type _BookmarksByPage = dict[int, list[_Bookmark]]


def has_layout_reader() -> bool:
    """Whether the `pdf-layout` extra is installed."""
    return find_spec("liteparse") is not None


def read_pdf(data: bytes) -> Document:
    pdfium = import_optional_module("pypdfium2", "documents")
    try:
        with closing(pdfium.PdfDocument(data)) as pdf:
            title = pdf.get_metadata_value("Title")
            pages = _extract_page_lines(pdf)
            bookmarks = _extract_bookmarks(pdf)
    except (pdfium.PdfiumError, UnicodeError) as error:
        raise InputError(f"not a readable PDF ({error})") from None
    if not any(pages):
        raise InputError("contains no text; a scanned PDF needs OCR first")
    if has_layout_reader():
        sections = _split_by_layout(data, len(pages), bookmarks)
    else:
        sections = _split_at_bookmarks(_remove_headers_and_footers(pages), bookmarks)
    return Document("" if _PLACEHOLDER_TITLE.match(title) else title, sections)


def _split_by_layout(data: bytes, page_count: int, bookmarks: _BookmarksByPage) -> list[Section]:
    """LiteParse infers headings, lists and tables from fonts and positions. Bookmarks override its headings."""
    liteparse = import_optional_module("liteparse", "pdf-layout")
    parser = liteparse.LiteParse(
        output_format="markdown",
        max_pages=page_count,
        image_mode="off",
        extract_links=False,
        quiet=True,
        ocr_enabled=False,  # OCR would download a model
    )
    try:
        markdown_by_page = {page.page_num: page.markdown for page in parser.parse(data).pages}
    except liteparse.ParseError as error:
        raise InputError(f"not a readable PDF ({error})") from None
    parts = []
    for page_index in range(page_count):
        markdown = markdown_by_page.get(page_index + 1, "")
        lines = [line for line in markdown.splitlines() if not _TABLE_OF_CONTENTS_LINE.search(line)]
        for body_lines, bookmark in _split_page(lines, bookmarks.get(page_index, [])):
            html = render_markdown("\n".join(body_lines), Counter())
            parts.append(_HEADING_TAG.sub(r"<\1p", html) if bookmarks else html)
            if bookmark:
                parts.append("<h{0}>{1}</h{0}>".format(min(bookmark.level, 6), escape(bookmark.title)))
        parts.append(f"<{PAGE_BREAK_TAG}></{PAGE_BREAK_TAG}>")
    return convert_authored_html("".join(parts))


def _split_at_bookmarks(pages: list[list[str]], bookmarks: _BookmarksByPage) -> list[Section]:
    writer = SectionWriter()
    for page_index, lines in enumerate(pages):
        # 70% of the 80th percentile line length.
        min_wrapped_length = 0.7 * sorted(map(len, lines))[len(lines) * 4 // 5] if lines else 0
        for body_lines, bookmark in _split_page(lines, bookmarks.get(page_index, [])):
            writer.write_text(_unwrap_lines(body_lines, min_wrapped_length), separator="")
            if bookmark:
                writer.start_section(bookmark.title, bookmark.level)
        writer.write_text("\f", separator="")
    return writer.finish_sections()


def _split_page(lines: list[str], bookmarks: list[_Bookmark]) -> Iterator[tuple[list[str], _Bookmark | None]]:
    """Yield each bookmark with the lines before it, and then the remaining lines with None."""
    line_keys = [_normalize_heading(line.lstrip("#* ")) for line in lines] if bookmarks else []
    start = 0
    for bookmark in bookmarks:
        heading_key = _normalize_heading(bookmark.title)
        is_heading_on_page = heading_key in line_keys[start:]
        end = line_keys.index(heading_key, start) if is_heading_on_page else start
        yield lines[start:end], bookmark
        start = end + 1 if is_heading_on_page else end
    yield lines[start:], None


def _extract_page_lines(pdf: Any) -> list[list[str]]:
    pages = []
    character_count = 0
    for page in pdf:
        with closing(page):
            text = page.get_textpage().get_text_range()
        character_count += len(text)
        check_text_size(character_count)
        lines = _CONTROL_CHARACTER.sub("", _HYPHENATION.sub("", text)).splitlines()
        pages.append([line.strip() for line in lines if line.strip() and not _TABLE_OF_CONTENTS_LINE.search(line)])
    return pages


def _extract_bookmarks(pdf: Any) -> _BookmarksByPage:
    """Level 1 is reserved for the document title."""
    bookmarks_by_page = defaultdict(list)
    for bookmark in pdf.get_toc():
        if destination := bookmark.get_dest():
            bookmarks_by_page[destination.get_index()].append(_Bookmark(bookmark.get_title(), bookmark.level + 2))
    return bookmarks_by_page


def _remove_headers_and_footers(pages: list[list[str]]) -> list[list[str]]:
    """Remove a first or last line that occurs on at least three pages, ignoring numbers."""
    for line_index in (0, -1, -1):  # a footer often has two lines: the page number and the chapter
        templates = [_PAGE_NUMBER.sub("", lines[line_index]).strip() if len(lines) > 2 else None for lines in pages]
        counts = Counter(templates)
        for lines, template in zip(pages, templates, strict=True):
            if template is not None and counts[template] >= 3 and not template.endswith((".", "。")):
                del lines[line_index]
    return pages


def _normalize_heading(line: str) -> str:
    return re.sub(r"\W", "", _HEADING_NUMBER.sub("", line)).casefold()


def _unwrap_lines(lines: list[str], min_wrapped_length: float) -> str:
    """Join wrapped lines, so that chunking splits between sentences."""
    text = "".join(line + ("\0" if len(line) >= min_wrapped_length else "\n") for line in lines)
    return _WRAP_WITHOUT_SPACE.sub("", _HARD_LINE_BREAK.sub("\n", text)).replace("\0", " ")
