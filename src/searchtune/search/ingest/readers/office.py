"""Reads Word and PowerPoint files, by way of HTML."""

from collections.abc import Callable, Iterator
from html import escape
from io import BytesIO, StringIO
from typing import Any

from searchtune.search.ingest.limits import check_office_archive_size, check_text_size
from searchtune.search.ingest.markup.converter import convert_authored_html
from searchtune.search.ingest.structure import Document
from searchtune.utils.errors import InputError
from searchtune.utils.plugins import import_optional_module

# Converts the title to a heading, and drops the table of contents and the index.
_WORD_STYLE_MAP = "p[style-name='Title'] => h1:fresh\n" + "".join(
    f"p[style-name='{name} {level}'] => !\n" for name in ("toc", "index") for level in range(1, 10)
)
_FOOTER_PLACEHOLDERS = ("DATE", "FOOTER", "SLIDE_NUMBER")


def read_word(data: bytes) -> Document:
    mammoth = import_optional_module("mammoth", "documents")

    def convert_image(image: Any) -> list[Any]:
        return [mammoth.html.element("img", {"alt": image.alt_text})] if image.alt_text else []

    def convert_file(file: BytesIO) -> str:
        options = {"style_map": _WORD_STYLE_MAP, "include_embedded_style_map": False, "convert_image": convert_image}
        return str(mammoth.convert_to_html(file, **options).value)

    return _read_archive(data, "Word", convert_file)


def read_powerpoint(data: bytes) -> Document:
    """Each slide is a section, with its speaker notes."""
    pptx = import_optional_module("pptx", "documents")

    def convert_file(file: BytesIO) -> str:
        # A slide list may refer to one slide many times.
        slides = {slide.part: slide for slide in pptx.Presentation(file).slides}.values()
        html = StringIO()
        for number, slide in enumerate(slides, 1):
            html.writelines(_render_slide(slide, number))
            check_text_size(html.tell())  # slides may share one notes page
        return html.getvalue()

    return _read_archive(data, "PowerPoint", convert_file)


def _read_archive(data: bytes, application: str, convert_file: Callable[[BytesIO], str]) -> Document:
    try:
        check_office_archive_size(data)
        html = convert_file(BytesIO(data))
    except InputError:
        raise
    except Exception as error:  # the converters' exceptions have no common base class
        raise InputError(f"not a {application} file, or password-protected ({error})") from None
    return Document("", convert_authored_html(html))


def _render_slide(slide: Any, number: int) -> Iterator[str]:
    title_shape = slide.shapes.title
    title = title_shape.text.strip() if title_shape is not None else ""
    is_title_slide = number == 1 and title and title_shape.placeholder_format.type.name == "CENTER_TITLE"
    tag = "h1" if is_title_slide else "h2"
    yield f'<{tag} id="slide={number}">{escape(title or f"Slide {number}")}</{tag}>'
    yield from _render_shapes([shape for shape in slide.shapes if shape != title_shape])
    notes = slide.notes_slide.notes_text_frame if slide.has_notes_slide else None
    if notes is not None and notes.text.strip():
        yield f"<p>Speaker notes: {escape(notes.text)}</p>"


def _render_shapes(shapes: list[Any]) -> Iterator[str]:
    """Shapes are stored in z-order, so they are sorted by position."""
    for shape in sorted(shapes, key=lambda shape: (shape.top or 0, shape.left or 0)):
        if shape.is_placeholder and shape.placeholder_format.type.name in _FOOTER_PLACEHOLDERS:
            continue
        for alt_text in shape.element.xpath("./*/p:cNvPr/@descr"):
            yield f'<p><img alt="{escape(alt_text)}"></p>'
        if hasattr(shape, "shapes"):
            yield from _render_shapes(list(shape.shapes))
        elif getattr(shape, "has_table", False):
            yield from _render_table(shape.table)
        elif shape.has_text_frame:
            yield _render_text_frame(shape.text_frame)


def _render_table(table: Any) -> Iterator[str]:
    yield "<table>"
    for row_index, row in enumerate(table.rows):
        tag = "th" if row_index == 0 and table.first_row else "td"
        yield "<tr>"
        for cell in row.cells:
            if not cell.is_spanned:
                text = _render_text_frame(cell.text_frame)
                yield f"<{tag} rowspan={cell.span_height} colspan={cell.span_width}>{text}</{tag}>"
    yield "</table>"


def _render_text_frame(frame: Any) -> str:
    """python-pptx has no API for numbering, line breaks between runs, or baselines, so this reads the XML."""
    parts = []
    numbers: dict[int, int] = {}  # by indentation level
    paragraphs = frame.paragraphs
    for paragraph in paragraphs:
        runs = {run._r: run for run in paragraph.runs}
        html = "".join(
            _render_run(runs[child]) if child in runs else escape(child.text) for child in paragraph._p.content_children
        )
        if not html.strip():
            continue
        numbering = paragraph._p.xpath("./a:pPr/a:buAutoNum")
        previous_number = numbers.get(paragraph.level)
        numbers = {level: number for level, number in numbers.items() if level < paragraph.level}
        if numbering:
            number = int(numbering[0].get("startAt", 1)) if previous_number is None else previous_number + 1
            numbers[paragraph.level] = number
            html = f"{number}. {html}"
        elif len(paragraphs) > 1:
            html = f"- {html}"
        parts.append(f"<div>{html}</div>")
    return "".join(parts)


def _render_run(run: Any) -> str:
    html = escape(run.text)
    properties = run._r.get_or_add_rPr()
    if properties.get("strike", "noStrike") != "noStrike":
        return ""
    if (baseline := properties.get("baseline", "0")) != "0":
        html = f"<sub>{html}</sub>" if baseline.startswith("-") else f"<sup>{html}</sup>"
    has_link = properties.hlinkClick is not None and properties.hlinkClick.rId and not properties.hlinkClick.action
    return f'<a href="{escape(run.hyperlink.address)}">{html}</a>' if has_link else html
