"""Chunks a document into passages at section, paragraph and sentence boundaries."""

import re
from collections.abc import Iterator
from urllib.parse import quote

import regex

from searchtune.search.excerpt import TOKEN_PATTERN
from searchtune.search.ingest.limits import MAX_PASSAGE_CHARS
from searchtune.search.ingest.structure import Document, Section, Span, truncate_heading
from searchtune.types import SearchResult
from searchtune.utils.errors import InputError
from searchtune.utils.files import compute_fingerprint

_SENTENCE_END = r"(?<=\w\w[.!?\u0964\u061f][)\"\u201d]?)\s+(?!\p{Ll})|(?<=[\u3002\uff01\uff1f])"
_LIST_ITEM_START = r"\n(?=(?:-|\d{1,9}\.) )"
# In order of preference. Each pattern searches backwards, to find the last boundary that fits.
_BOUNDARY_PATTERNS = [
    regex.compile(pattern, regex.REVERSE)
    for pattern in (r"(?<!:)\n\n", _LIST_ITEM_START, r"(?<=[.!?\u3002])\n", _SENTENCE_END, r"\n", r"\s")
]


def chunk_document(document: Document, source_name: str, default_title: str, passage_tokens: int) -> list[SearchResult]:
    """Split every section into passages of about `passage_tokens`, titled `Document > Section > Subsection`.

    An id depends only on `source_name` and the passage, so it survives edits elsewhere in the document."""
    title = _select_title(document) or default_title
    has_pages = any("\f" in section.text for section in document.sections)
    passages: dict[str, SearchResult] = {}
    page_number = 1
    character_count = 0
    for section in _fill_empty_sections(document.sections):
        names = list(dict.fromkeys(filter(None, [title, *(heading.text for heading in section.path)])))
        passage_title = " > ".join(names)
        anchor = quote(section.path[-1].anchor, safe="=:/") if section.path and len(names) > 1 else ""
        previous_start = 0
        for start, text in _split_section(section, passage_tokens):
            page_number += section.text.count("\f", previous_start, start)
            previous_start = start
            character_count += len(passage_title) + len(text)
            if character_count > MAX_PASSAGE_CHARS:
                raise InputError(f"its passages exceed {MAX_PASSAGE_CHARS:,} characters; split it")
            passage_id = f"{source_name}#{compute_fingerprint([passage_title, text])[:10]}"
            fragment = f"page={page_number}" if has_pages else anchor
            url = f"{source_name}#{fragment}" if fragment else source_name
            passages.setdefault(passage_id, SearchResult(passage_id, passage_title, text, url))
        page_number += section.text.count("\f", previous_start)
    return list(passages.values())


def _select_title(document: Document) -> str:
    """Prefer a leading, unique level-1 heading to `document.title`, which often includes the site's name."""
    headings = list(dict.fromkeys(section.path[-1] for section in document.sections if section.path))
    has_title_heading = sum(heading.level == 1 for heading in headings) == 1 and headings[0].level == 1
    return headings[0].text if has_title_heading else truncate_heading(document.title)


def _fill_empty_sections(sections: list[Section]) -> Iterator[Section]:
    """A heading with no content and no subsections becomes its own text, or no passage would contain it."""
    covered_headings = {
        heading
        for section in sections
        for heading in (section.path if section.text.strip() or section.has_navigation else section.path[:-1])
    }
    for section in sections:
        is_uncovered = section.path and section.path[-1] not in covered_headings
        yield Section(section.path, section.path[-1].text + section.text) if is_uncovered else section


def _split_section(section: Section, passage_tokens: int) -> Iterator[tuple[int, str]]:
    """Yield each chunk's start offset and text. A chunk inside a table or a code block repeats its header or fence."""
    text = section.text
    text_end = len(text.rstrip())
    unopened_spans = sorted(section.spans, key=lambda span: (-span.start, span.end))
    open_spans: list[Span] = []  # outermost first
    start = 0
    while first_token := TOKEN_PATTERN.search(text, start):
        start = first_token.start()
        prefixes = [_truncate_prefix(span.prefix, passage_tokens) for span in open_spans]
        # The last chunk may be a quarter longer, which avoids a short remainder.
        if text_end - start <= passage_tokens or _skip_tokens(text, start, passage_tokens * 5 // 4) == text_end:
            end = text_end
        else:
            min_end = _skip_tokens(text, start, passage_tokens // 3)
            end = _find_boundary(text, min_end, _skip_tokens(text, start, passage_tokens))
        while unopened_spans and unopened_spans[-1].start < end:
            open_spans.append(unopened_spans.pop())
        open_spans = [span for span in open_spans if span.end > end]
        if open_spans:
            end = _avoid_splitting_span(text, start, end, open_spans[-1], passage_tokens)
            unopened_spans += reversed([span for span in open_spans if span.start >= end])
            open_spans = [span for span in open_spans if span.start < end < span.end]
        lines = [*prefixes, text[start:end].replace("\f", "").strip(), *(span.suffix for span in open_spans)]
        yield start, "\n".join(filter(None, lines))
        start = end


def _avoid_splitting_span(text: str, start: int, end: int, span: Span, passage_tokens: int) -> int:
    """Move `end` out of `span`: forwards if the chunk grows by at most a half, or backwards if a third remains."""
    if _skip_tokens(text, start, passage_tokens * 3 // 2) >= span.end:
        return span.end
    return span.start if span.start >= _skip_tokens(text, start, passage_tokens // 3) else end


def _truncate_prefix(prefix: str, passage_tokens: int) -> str:
    return prefix[: _skip_tokens(prefix[: passage_tokens * 4], 0, passage_tokens // 2)]


def _find_boundary(text: str, min_end: int, max_end: int) -> int:
    for pattern in _BOUNDARY_PATTERNS:
        if match := pattern.search(text, min_end, max_end + 2):
            return match.start()
    return max_end


def _skip_tokens(text: str, start: int, token_count: int) -> int:
    """Return the offset after at most `token_count` tokens from `start`."""
    match = re.compile(rf"(?>\s*+(?:{TOKEN_PATTERN.pattern})){{1,{token_count}}}").match(text, start)
    return match.end() if match else start
