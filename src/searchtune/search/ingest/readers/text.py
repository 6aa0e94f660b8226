"""Reads plain text and reStructuredText, in which an underlined line is a heading."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable

from searchtune.search.ingest.limits import decode_text
from searchtune.search.ingest.structure import Document, SectionWriter

_UNDERLINED_HEADING = re.compile(
    r"(?:\A\n*|(?<=\n\n))(?:(?P<over>[-=~^*#\"+]){3,200}\n *)?"
    r"(?P<name>(?=.{0,200}\w)\S.{0,200})\n(?P<under>[-=~^*#\"+])\3{2,200}$",
    re.M,
)
_RST_ROLE = re.compile(r"(?<!\w):[a-z:]{2,20}:`[~!.]?([^`<]{1,200}?)(?:\s<[^`]{1,200}>)?`")
_RST_NAVIGATION = re.compile(r"^\.\. (?:toctree|contents|index)::.*\n(?:\n*+[ \t].*\n)*+", re.M)
_TRANSLITERATIONS = str.maketrans({"ß": "sz", "æ": "ae", "œ": "oe", "ø": "o", "đ": "d", "ł": "l", "\u0131": "i"})


def read_text(data: bytes) -> Document:
    return _split_at_headings(decode_text(data), create_anchor=lambda heading: "")


def read_restructured_text(data: bytes) -> Document:
    """Directives remain text: docutils rejects those that Sphinx and its extensions define."""
    slug_counts = Counter[str]()

    def create_anchor(heading: str) -> str:
        """Return the section id that docutils generates."""
        ascii_text = unicodedata.normalize("NFKD", heading.lower().translate(_TRANSLITERATIONS))
        slug = (
            re.sub("[^a-z0-9]+", "-", ascii_text.encode("ascii", "ignore").decode()).lstrip("-0123456789").rstrip("-")
        )
        slug_counts[slug] += 1
        if not slug:
            return f"section-{slug_counts[slug]}"
        return slug if slug_counts[slug] == 1 else f"{slug}-{slug_counts[slug] - 1}"

    return _split_at_headings(decode_text(data), create_anchor)


def _split_at_headings(text: str, create_anchor: Callable[[str], str]) -> Document:
    """As in reStructuredText, every new underline style is one level deeper."""
    text = _RST_ROLE.sub(r"\1", text)
    writer = SectionWriter()

    def write_body(body: str) -> None:
        body, navigation_count = _RST_NAVIGATION.subn("", body)
        writer.write_text(body)
        writer.has_navigation = navigation_count > 0

    levels: dict[tuple[str, str], int] = {}
    start = 0
    for heading in _UNDERLINED_HEADING.finditer(text):
        write_body(text[start : heading.start()])
        level = levels.setdefault((heading["over"], heading["under"]), len(levels) + 1)
        writer.start_section(heading["name"], level, create_anchor(heading["name"]))
        start = heading.end()
    write_body(text[start:])
    return Document("", writer.finish_sections())
