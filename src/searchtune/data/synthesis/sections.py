"""Parses a passage of documentation into sections, paragraphs and sentences, whether its headings are in its title or
in its text."""

from dataclasses import dataclass, field
from functools import cached_property, lru_cache

import regex

MAX_CHARS = 8000  # per passage
MAX_HEADING_CHARS = 160
TITLE_SEPARATOR = " > "
LINK = regex.compile(r"\[([^\[\]\n]{0,200})\]\([^()\s]{0,500}\)")
_IMAGE = regex.compile(r"!\[[^\[\]\n]{0,200}\]\([^()\s]{0,500}\)")
_DECORATION = regex.compile(r"\*\*|[\u00ae\u2122]|<br>")
_LIST_MARKER = regex.compile(r"(?:[-*\u2022:]|(?:Step )?(\d\d?)[.):]) +")
_SECTION_NUMBER = regex.compile(r"^(?:#+ +)?(?:(?:Chapter |Appendix |Step )?(?:\d+|[A-Z])(?:\.\d+)*[.:] +)?")
_SENTENCE_END = regex.compile(
    r"[.!?](?<!\b(?:e\.g|i\.e|vs|etc|cf|Inc|Dr|Mr|Mrs|St|\p{Lu})\.)[\"\u201d)]?(?= +(?:[^\p{Ll}]|\w*_))"
    r"|[\u3002\uff01\uff1f]"
)
_TERM = regex.compile(r"[\w.-]{2,60} \([a-z ]{3,20}\)|[A-Za-z][A-Za-z\d]*(?:_[A-Za-z\d]+)+")


@dataclass(frozen=True)
class Paragraph:
    text: str
    """Without markup or a list marker. Code keeps its text."""
    step_number: int | None = None
    is_code: bool = False

    @cached_property
    def sentences(self) -> list[str]:
        return [self.text] if self.is_code else split_sentences(self.text)


@dataclass(frozen=True)
class Section:
    heading: str
    paragraphs: list[Paragraph] = field(default_factory=list)

    @property
    def sentences(self) -> list[str]:
        """The sentences outside code and numbered steps."""
        paragraphs = (paragraph for paragraph in self.paragraphs if not (paragraph.is_code or paragraph.step_number))
        return [sentence for paragraph in paragraphs for sentence in paragraph.sentences]


def strip_markup(text: str) -> str:
    """Return `text` on one line, without Markdown images, link targets, bold markers and trademark signs."""
    return " ".join(_DECORATION.sub("", LINK.sub(r"\1", _IMAGE.sub("", text))).split())


def split_sentences(text: str) -> list[str]:
    lines = _SENTENCE_END.sub(lambda match: f"{match[0]}\n", text).splitlines()
    return list(filter(None, map(str.strip, lines)))


def split_title(title: str) -> list[str]:
    """Return the headings of a `Document > Section` title, without section numbers."""
    return [_SECTION_NUMBER.sub("", heading) for heading in title.split(TITLE_SEPARATOR) if heading]


@lru_cache(maxsize=1024)
def parse_sections(title: str, text: str) -> list[Section]:
    """The first section has the last heading of `title`, which may be empty."""
    sections = [Section("".join(split_title(title)[-1:]))]
    for block_index, block in enumerate(text[:MAX_CHARS].split("```")):
        if block_index % 2:
            code = " ".join(block.partition("\n")[2].split())
            sections[-1].paragraphs.append(Paragraph(code, is_code=True))
            continue
        lines = block.splitlines()
        for line_index, raw_line in enumerate(lines):
            if not (line := strip_markup(raw_line)):
                continue
            if _is_heading(lines, line_index):
                sections.append(Section(_SECTION_NUMBER.sub("", line)))
            elif marker := _LIST_MARKER.match(line):
                sections[-1].paragraphs.append(Paragraph(line[marker.end() :], int(marker[1]) if marker[1] else None))
            else:
                sections[-1].paragraphs.append(Paragraph(line))
    return sections


def _is_heading(lines: list[str], index: int) -> bool:
    """Match a Markdown heading, a defined term, a question on its own line, or a padded line of extracted HTML."""
    raw_line = lines[index]
    line = strip_markup(raw_line)
    if len(line) > MAX_HEADING_CHARS or index == len(lines) - 1:
        return False
    if regex.match(r"#{1,6} ", line) or _TERM.fullmatch(line):
        return True
    starts_paragraph = index == 0 or not lines[index - 1].strip()
    if not (starts_paragraph and line[0].isupper()) or raw_line.lstrip().startswith("["):
        return False
    return line.endswith("?") or (raw_line.endswith(" ") and not lines[index + 1].strip() and line[-1] not in ".:,")
