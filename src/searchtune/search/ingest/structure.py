"""The structured text that every reader produces and the chunker consumes."""

from dataclasses import dataclass, field

MAX_HEADING_CHARS = 120


@dataclass(frozen=True, eq=False)
class Heading:
    text: str
    level: int
    anchor: str
    """A URL fragment, not percent-encoded. A heading that has none inherits its parent's."""


@dataclass(frozen=True)
class Span:
    """A table, table row or code block at `Section.text[start:end]`."""

    start: int
    end: int
    prefix: str
    """Prepended to a passage that starts inside the span: a table header, a row's first line or a code fence."""
    suffix: str = ""
    """Appended to a passage that ends inside the span."""


@dataclass(frozen=True)
class Section:
    path: tuple[Heading, ...]
    text: str
    """In a PDF, a form feed ends each page."""
    spans: list[Span] = field(default_factory=list)
    has_navigation: bool = False
    """A table of contents, an index or a link list was omitted from `text`."""


@dataclass(frozen=True)
class Document:
    title: str
    """From the file's metadata; may be empty."""
    sections: list[Section]


class SectionWriter:
    """Collects text into sections, and tracks the heading path."""

    def __init__(self) -> None:
        self.path: tuple[Heading, ...] = ()
        self.has_navigation = False
        self._sections: list[Section] = []
        self._parts: list[str] = []
        self._spans: list[Span] = []
        self._length = 0

    @property
    def is_section_empty(self) -> bool:
        return not self._length

    def write_text(self, text: str, separator: str = "\n\n") -> int:
        """Return the offset of `text` in its section. `separator` is omitted at the start of a section."""
        separator = separator if self._length else ""
        self._parts += (separator, text)
        self._length += len(separator) + len(text)
        return self._length - len(text)

    def add_span(self, start: int, prefix: str, suffix: str = "") -> None:
        """The span ends with the last text written."""
        self._spans.append(Span(start, self._length, prefix, suffix))

    def start_section(self, heading: str, level: int, anchor: str = "") -> None:
        """A `heading` over `MAX_HEADING_CHARS` is truncated in the path, and written in full as text."""
        heading = " ".join(heading.split())
        parents = [parent for parent in self.path if parent.level < level]
        anchor = anchor or (parents[-1].anchor if parents else "")
        self.set_path((*parents, Heading(truncate_heading(heading), level, anchor)))
        if len(heading) > MAX_HEADING_CHARS:
            self.write_text(heading + "\n")

    def set_path(self, path: tuple[Heading, ...]) -> None:
        if path != self.path:
            self._end_section()
            self.path = path

    def finish_sections(self) -> list[Section]:
        self._end_section()
        return self._sections

    def _end_section(self) -> None:
        self._sections.append(Section(self.path, "".join(self._parts), self._spans, self.has_navigation))
        self._parts = []
        self._spans = []
        self._length = 0
        self.has_navigation = False


def truncate_heading(heading: str) -> str:
    heading = " ".join(heading.split())
    return heading if len(heading) <= MAX_HEADING_CHARS else heading[:MAX_HEADING_CHARS].rsplit(" ", 1)[0] + " …"
