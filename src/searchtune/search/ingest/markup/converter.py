"""Walks an HTML tree, and writes its text as sections."""

import re
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field
from itertools import groupby

from selectolax.lexbor import LexborNode

from searchtune.search.ingest.markup.links import is_informative_address, is_link_list
from searchtune.search.ingest.markup.parsing import parse_html
from searchtune.search.ingest.markup.tables import MAX_COLUMNS, Cell, TableFormatter
from searchtune.search.ingest.structure import Section, SectionWriter, truncate_heading

MAX_STRUCTURE_DEPTH = 24
"""Lists, tables and links that nest deeper are plain text, because their handlers inspect whole subtrees."""
MAX_INLINE_DEFINITION_CHARS = 500
MAX_TERM_CHARS = 60
PAGE_BREAK_TAG = "searchtune-page-break"
_FENCE = "```"
_HEADING_LEVELS = {f"h{level}": level for level in range(1, 7)}
_TERM_LEVEL = 7
_OMITTED_TAGS = ("del", "s", "strike")
_LINE_TAGS = ("dt", "dd", "tr", "td", "th", "br", "caption", "figcaption", "summary", "button", "legend", "address")
_PARAGRAPH_TAGS = ("p", "hr", "figure", "details", "header", "footer", "main", "center", "fieldset", "form")
_CONTAINER_TAGS = ("div", "section", "article", "aside", "blockquote")
_ADMONITION_NAMES = {"note", "tip", "hint", "warning", "caution", "important", "attention", "danger"}
_ADMONITION_CLASSES = _ADMONITION_NAMES | {"admonition", "alert", "callout", "sidebar"}
_NAVIGATION_CLASSES = {"toc", "toctree-wrapper", "indexdiv", "indextable", "genindex-jumpbox", "modindex-jumpbox"}
_NAVIGATION_ROLES = {"doc-toc", "doc-index"}
_LIST_INTRODUCTION = re.compile(r"(?:\S+ ){3}\S+:$")
_NON_EXPONENT = re.compile(r"\[.*\]|st|nd|rd|th|TM|[®™©*†‡]*")
_SIMPLE_EXPONENT = re.compile(r"[-+\u2212]?\w+")
_ARGUMENT_LIST = re.compile(r"(?<=\w) ?\(.*")

type _Nodes = Iterator[LexborNode]


@dataclass
class _Output:
    """The destination of text: the document, or a buffer for one heading, term or table cell."""

    is_buffer: bool
    writer: SectionWriter = field(default_factory=SectionWriter)
    inline_parts: list[str] = field(default_factory=list)
    label: str = ""
    """A list marker, term or admonition title that precedes the next text."""
    line_breaks: int = 0
    list_depth: int = 0
    last_line: str = ""


def convert_to_sections(root: LexborNode, is_address_kept: Callable[[str], bool]) -> list[Section]:
    """`is_address_kept` selects the link addresses that may be written after their link text."""
    return _Converter(is_address_kept).convert_tree(root)


def convert_authored_html(html: str) -> list[Section]:
    """Convert HTML that was generated from another format. It has no boilerplate, and its links are the author's."""
    body = parse_html(html).body
    return convert_to_sections(body, lambda address: True) if body else []


class _Converter:
    """A handler is a generator that yields the nodes to visit, so deep trees need no recursion."""

    def __init__(self, is_address_kept: Callable[[str], bool]) -> None:
        self._is_address_kept = is_address_kept
        self._output = _Output(is_buffer=False)
        self._table_formatter = TableFormatter()
        self._anchor = ""  # the id of an element that was opened after the last text
        self._is_admonition_start = False
        self._level_offset = 0
        self._structure_depth = 0

    def convert_tree(self, root: LexborNode) -> list[Section]:
        stack = [root.iter(include_text=True)]
        while stack:
            for node in stack[-1]:
                tag = node.tag
                if tag == "-text":
                    self._output.inline_parts.append(node.text_content or "")
                    continue
                handler = _HANDLERS.get(tag)
                stack.append(handler(self, node) if handler else node.iter(include_text=True))
                break
            else:
                stack.pop()
        self._flush_label()
        return self._output.writer.finish_sections()

    def _break_line(self, line_breaks: int) -> None:
        output = self._output
        if output.inline_parts:
            if text := " ".join("".join(output.inline_parts).split()):
                self._write_block(text)
            output.inline_parts = []
        if not output.label:
            output.line_breaks = max(output.line_breaks, 1 if output.list_depth or output.is_buffer else line_breaks)

    def _write_block(self, text: str) -> int:
        """Return the offset of `text` in its section."""
        output = self._output
        start = output.writer.write_text(output.label + text, "\n" * (output.line_breaks or 1)) + len(output.label)
        output.last_line = text
        output.label = self._anchor = ""
        output.line_breaks = 0
        self._is_admonition_start = False
        return start

    def _add_label(self, text: str) -> None:
        self._output.label += f"{text} " if text.endswith((":", "?", ".", "!")) else f"{text}: "
        if len(self._output.label) > MAX_INLINE_DEFINITION_CHARS:  # a pending label is copied, so it must stay short
            self._flush_label()

    def _flush_label(self) -> None:
        self._break_line(1)
        if label := self._output.label.rstrip():
            self._output.label = ""
            self._write_block(label)

    def _capture_text(self, node: LexborNode) -> Generator[LexborNode, None, str]:
        output, self._output = self._output, _Output(is_buffer=True)
        yield from node.iter(include_text=True)
        self._flush_label()
        buffer, self._output = self._output, output
        return buffer.writer.finish_sections()[0].text

    def _omit_element(self, node: LexborNode) -> _Nodes:
        return iter(())

    def _visit_line(self, node: LexborNode, line_breaks: int = 1) -> _Nodes:
        self._break_line(line_breaks)
        yield from node.iter(include_text=True)
        self._break_line(line_breaks)

    def _visit_paragraph(self, node: LexborNode) -> _Nodes:
        if self._is_admonition_start and "title" in node.attrs.sget("class"):
            return self._visit_label(node)
        return self._visit_line(node, 2)

    def _visit_label(self, node: LexborNode) -> _Nodes:
        self._break_line(2)
        self._is_admonition_start = False
        if text := (yield from self._capture_text(node)):
            self._add_label(text)

    def _visit_container(self, node: LexborNode) -> _Nodes:
        attributes = node.attributes
        names = set(f"{attributes.get('class') or ''} {attributes.get('role') or ''}".split())
        line_breaks = 1 if node.tag == "div" else 2
        self._break_line(line_breaks)
        writer = self._output.writer
        if names & _NAVIGATION_CLASSES or names & _NAVIGATION_ROLES or attributes.get("id") == "toc":
            writer.has_navigation = True
            return
        self._anchor = attributes.get("id") or self._anchor
        is_admonition = bool(names & _ADMONITION_CLASSES) or node.tag in ("aside", "blockquote")
        self._is_admonition_start |= is_admonition
        path = writer.path
        yield from node.iter(include_text=True)
        self._break_line(line_breaks)
        if is_admonition:
            self._is_admonition_start = False
        # Subheadings end with their element, unless it contains nothing after the heading.
        has_subsection = len(writer.path) > len(path) > 0 and writer.path[: len(path)] == path
        if (is_admonition or node.tag != "div") and has_subsection and not writer.is_section_empty:
            self._flush_label()
            writer.set_path(path)

    def _visit_heading(self, node: LexborNode) -> _Nodes:
        self._break_line(2)
        level = _HEADING_LEVELS[node.tag or ""]
        is_label = self._output.is_buffer or (self._is_admonition_start and level > 1)
        anchor = node.id or self._anchor or _find_anchor(node)
        if not (text := (yield from self._capture_text(node))):
            return
        if is_label or (level > 1 and text.lower().rstrip(":!") in _ADMONITION_NAMES):
            self._add_label(text)
        else:
            self._flush_label()
            self._output.writer.start_section(text, level + self._level_offset, anchor)
            self._output.last_line = ""

    def _visit_page_break(self, node: LexborNode) -> _Nodes:
        self._flush_label()
        self._output.writer.write_text("\f", separator="")
        self._break_line(2)
        return iter(())

    def _visit_code_block(self, node: LexborNode) -> _Nodes:
        self._break_line(2)
        for line_break in node.css("br"):
            line_break.replace_with("\n")
        if code := node.text().strip("\n").rstrip():
            start = self._write_block(f"{_FENCE}\n{code}\n{_FENCE}")
            self._output.writer.add_span(start, _FENCE, _FENCE)
            self._break_line(2)
        return iter(())

    def _visit_link(self, node: LexborNode) -> _Nodes:
        attributes = node.attributes
        address = (attributes.get("href") or "").strip()
        if not address and not self._anchor and not node.first_child:
            self._anchor = attributes.get("id") or attributes.get("name") or ""
        yield from node.iter(include_text=True)
        if address and self._is_address_kept(address) and is_informative_address(address, node.text().strip()):
            self._output.inline_parts.append(f" ({address})")

    def _visit_image(self, node: LexborNode) -> _Nodes:
        if alt_text := node.attrs.sget("alt").strip():
            self._output.inline_parts.append(f" [image: {alt_text}] ")
        return iter(())

    def _visit_input(self, node: LexborNode) -> _Nodes:
        if node.attrs.sget("type").lower() == "checkbox":
            self._output.inline_parts.append(" [x] " if "checked" in node.attrs else " [ ] ")
        return iter(())

    def _visit_superscript(self, node: LexborNode) -> _Nodes:
        is_footnote_reference = node.css_first("a[href]") is not None
        text = yield from self._capture_text(node)
        if not _NON_EXPONENT.fullmatch(text):
            exponent = f"^{text}" if _SIMPLE_EXPONENT.fullmatch(text) else f"^({text})"
            text = f"[{text}]" if is_footnote_reference else exponent
        self._output.inline_parts.append(text)

    def _visit_subscript(self, node: LexborNode) -> _Nodes:
        parts = self._output.inline_parts
        if parts and parts[-1][-1:].isdigit():  # `101_2`, but `H2O`
            parts.append("_")
        return node.iter(include_text=True)

    def _visit_math(self, node: LexborNode) -> _Nodes:
        annotation = node.css_first("annotation")
        source = annotation.text() if annotation else node.attrs.sget("alttext")
        self._output.inline_parts.append(source or node.text(separator=" "))
        return iter(())

    def _omit_navigation(self, node: LexborNode) -> bool:
        """Return whether `node` was omitted. A link list that a sentence introduces is content."""
        self._break_line(2)
        output = self._output
        is_navigation = bool(_NAVIGATION_CLASSES.intersection(node.attrs.sget("class").split())) or (
            not (output.is_buffer or output.list_depth or node.tag == "table")
            and not _LIST_INTRODUCTION.search(output.last_line[-100:])
            and is_link_list(node)
        )
        output.writer.has_navigation |= is_navigation
        return is_navigation

    def _visit_list(self, node: LexborNode) -> _Nodes:
        if self._omit_navigation(node):
            return
        output = self._output
        indent = "  " * output.list_depth
        step = -1 if "reversed" in node.attrs else 1
        number = _parse_integer(node, "start", 1 if step > 0 else sum(child.tag == "li" for child in node.iter()))
        output.list_depth += 1
        for child in node.iter(include_text=True):
            if child.tag != "li":
                yield child
                continue
            self._break_line(1)
            number = _parse_integer(child, "value", number)
            outer_label = output.label
            item_label = output.label = f"{outer_label or indent}{_format_list_marker(node, number)} "
            yield from child.iter(include_text=True)
            self._break_line(1)
            if output.label == item_label:  # the item is empty
                output.label = outer_label
            number += step
        output.list_depth -= 1
        self._break_line(2)

    def _visit_definition_list(self, node: LexborNode) -> _Nodes:
        """Entries are sections if one has an id or a long description, and otherwise `term: description` lines."""
        if self._omit_navigation(node):
            return
        children = list(_iterate_definition_nodes(node))
        has_sections = not self._output.is_buffer and any(
            child.id if child.tag == "dt" else len(" ".join(child.text().split())) > MAX_INLINE_DEFINITION_CHARS
            for child in children
        )
        writer = self._output.writer
        path = writer.path
        level = self._level_offset + _TERM_LEVEL
        self._level_offset += _TERM_LEVEL
        for is_term, group in groupby(children, lambda child: child.tag == "dt"):
            if not is_term:
                yield from group
                continue
            self._break_line(2)
            anchor = ""
            terms = []
            for term_node in group:
                anchor = anchor or _find_anchor(term_node)
                terms += (yield from self._capture_text(term_node)).splitlines()
            if terms and has_sections:
                self._start_definition(terms, level, anchor)
            elif terms:
                self._add_label(", ".join(terms))
        self._level_offset -= _TERM_LEVEL
        self._flush_label()
        self._break_line(2)
        writer.set_path(path)

    def _start_definition(self, terms: list[str], level: int, anchor: str) -> None:
        """Long signatures are written once as text, and only their names are repeated in titles."""
        self._flush_label()
        heading = full_text = ", ".join(terms)
        if len(heading) > MAX_TERM_CHARS:
            heading = ", ".join(dict.fromkeys(_ARGUMENT_LIST.sub("", term) for term in terms))
        self._output.writer.start_section(heading, level, anchor)
        if heading != full_text:
            self._write_block("\n".join(terms))

    def _visit_table(self, node: LexborNode) -> _Nodes:
        if self._omit_navigation(node):
            return
        row_groups = [
            [[cell for cell in row.iter() if cell.tag in ("td", "th")] for row in group.iter() if row.tag == "tr"]
            for group in node.iter()
            if group.tag in ("thead", "tbody", "tfoot")
        ]
        if _is_layout_table(node, [row for group in row_groups for row in group]):
            yield from self._visit_line(node, 2)
            return
        yield from (child for child in node.iter() if child.tag == "caption")
        rows: list[list[Cell]] = []
        for group in row_groups:
            for row_index, cell_nodes in enumerate(group):
                cells = []
                for cell_node in cell_nodes:
                    text = yield from self._capture_text(cell_node)
                    cells.append(_create_cell(cell_node, text, not rows, len(group) - row_index))
                rows.append(cells)
        self._write_table(*self._table_formatter.format_table(rows))

    def _write_table(self, lines: list[str], header: str) -> None:
        writer = self._output.writer
        row_starts = []
        for line in lines:
            row_starts.append(self._write_block(line))
            writer.add_span(row_starts[-1], truncate_heading(line.partition("\n")[0]).removesuffix(" …") + " …")
            self._break_line(2)
        if row_starts:
            writer.add_span(row_starts[0], header)


type _Handler = Callable[[_Converter, LexborNode], _Nodes]


def _limit_depth(handler: _Handler) -> _Handler:
    def visit_element(converter: _Converter, node: LexborNode) -> _Nodes:
        converter._structure_depth += 1
        is_too_deep = converter._structure_depth > MAX_STRUCTURE_DEPTH
        yield from converter._visit_line(node) if is_too_deep else handler(converter, node)
        converter._structure_depth -= 1

    return visit_element


_HANDLERS: dict[str | None, _Handler] = {
    **dict.fromkeys(_OMITTED_TAGS, _Converter._omit_element),
    **dict.fromkeys((*_LINE_TAGS, "li"), _Converter._visit_line),
    **dict.fromkeys(_PARAGRAPH_TAGS, _Converter._visit_paragraph),
    **dict.fromkeys(_CONTAINER_TAGS, _Converter._visit_container),
    **dict.fromkeys(_HEADING_LEVELS, _limit_depth(_Converter._visit_heading)),
    **dict.fromkeys(("ul", "ol"), _limit_depth(_Converter._visit_list)),
    "dl": _limit_depth(_Converter._visit_definition_list),
    "table": _limit_depth(_Converter._visit_table),
    "a": _limit_depth(_Converter._visit_link),
    "sup": _limit_depth(_Converter._visit_superscript),
    "sub": _Converter._visit_subscript,
    PAGE_BREAK_TAG: _Converter._visit_page_break,
    "pre": _Converter._visit_code_block,
    "img": _Converter._visit_image,
    "input": _Converter._visit_input,
    "math": _Converter._visit_math,
}


def _find_anchor(node: LexborNode) -> str:
    if anchor := node.id:
        return anchor
    target = node.css_first("a[id], a[name], span[id]")
    return (target.id or target.attrs.sget("name")) if target else ""


def _parse_integer(node: LexborNode, attribute: str, default: int) -> int:
    value = node.attrs.sget(attribute).strip()
    return int(value) if value.isdecimal() and len(value) < 10 else default


def _format_list_marker(list_node: LexborNode, number: int) -> str:
    if list_node.tag == "ul":
        return "-"
    numbering = list_node.attrs.sget("type")
    return f"{chr(ord(numbering) + number - 1) if numbering in ('a', 'A') and 1 <= number <= 26 else number}."


def _iterate_definition_nodes(definition_list: LexborNode) -> _Nodes:
    """HTML allows a `div` around each entry."""
    for child in definition_list.iter(include_text=True, skip_empty=True):
        yield from child.iter(include_text=True, skip_empty=True) if child.tag == "div" else [child]


def _is_layout_table(table: LexborNode, rows: list[list[LexborNode]]) -> bool:
    if any(cell.tag == "th" for row in rows for cell in row):
        return False
    return (
        table.attrs.sget("role") == "presentation"
        or all(len(row) <= 1 for row in rows)
        or table.css_first("h1, h2, h3") is not None
        or any(cell.css_first("table") for row in rows for cell in row)
    )


def _create_cell(node: LexborNode, text: str, is_first_row: bool, remaining_rows: int) -> Cell:
    """Word authors mark a header by bold type. A row span ends with its row group, as does `rowspan=0`."""
    bold_nodes = node.css("b, strong")[:MAX_STRUCTURE_DEPTH] if is_first_row else []
    is_bold = bool(bold_nodes) and "".join(bold.text() for bold in bold_nodes).split() == text.split()
    row_group = node.parent and node.parent.parent
    return Cell(
        text,
        is_header=node.tag == "th" or is_bold or (row_group is not None and row_group.tag == "thead"),
        row_span=min(_parse_integer(node, "rowspan", 1) or remaining_rows, remaining_rows),
        column_span=min(_parse_integer(node, "colspan", 1) or 1, MAX_COLUMNS),
    )
