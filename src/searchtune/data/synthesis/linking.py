"""Links a passage to related ones by cross-reference, heading path, document and search."""

from itertools import zip_longest

import regex

from searchtune.data.synthesis.drafts import QuestionSeed
from searchtune.data.synthesis.sections import LINK, TITLE_SEPARATOR, split_title, strip_markup
from searchtune.search.base import Search
from searchtune.search.index.local_search import Index
from searchtune.types import SearchResult

MAX_REFERENCES = 3
CANDIDATE_COUNT = 8  # per search
QUERY_CHARS = 250
_NUMBERED_REFERENCE = regex.compile(r"\b(?:Section|Chapter|Appendix|\u00a7) ?((?:\d+|[A-Z])(?:\.\d+)*)\b")
_NAMED_REFERENCE = regex.compile(
    r"\b[Ss]ee (?:also )?(?:the )?((?!Section|Chapter|Table)\p{Lu}[\w-]*(?: \p{Lu}[\w-]*){0,4}|\w+_\w+)"
)


async def find_linked_passages(seed: QuestionSeed, search: Search, count: int) -> list[SearchResult]:
    """Return the seed's passage, then up to `count - 1` others, taken from each type of link in turn.

    For a seed query, the passage is its best result. Passages with identical text count once."""
    query_results = [] if seed.passage else await search.search(seed.query, CANDIDATE_COUNT)
    if not (passage := seed.passage or next(iter(query_results), None)):
        return []
    similar_passages = query_results or await search.search(_build_query(passage), CANDIDATE_COUNT)
    link_groups = [
        await _resolve_references(passage, search),
        await _find_sibling_sections(passage, search),
        similar_passages,
        get_adjacent_passages(seed, search),
    ]
    linked = {passage.text: passage}
    other_groups = ([other for other in group if other.text != passage.text] for group in link_groups)
    for candidates in zip_longest(*other_groups):
        for candidate in filter(None, candidates):
            linked.setdefault(candidate.text, candidate)
    return list(linked.values())[:count]


def get_adjacent_passages(seed: QuestionSeed, search: Search) -> list[SearchResult]:
    """Return the next and the previous passage of the seed's document."""
    if not (seed.passage and seed.passage_index is not None and isinstance(search, Index)):
        return []
    indices = (index for index in (seed.passage_index + 1, seed.passage_index - 1) if 0 <= index < len(search))
    document_key = _get_document_key(seed.passage)
    return [passage for passage in map(search.get_by_index, indices) if _get_document_key(passage) == document_key]


async def _resolve_references(passage: SearchResult, search: Search) -> list[SearchResult]:
    """Return the passages that `passage` refers to: by section number, by the text of a link, or after "see"."""
    targets = []
    for number in _NUMBERED_REFERENCE.findall(passage.text)[:MAX_REFERENCES]:
        # A term query ignores the order of the number's parts, so the title is matched exactly.
        results = search.search_all_terms(number, 100, ["title"]) if isinstance(search, Index) else []
        pattern = regex.compile(rf"(?:^|> |Chapter |Appendix ){regex.escape(number)}\.? ")
        targets += [result for result in results if pattern.search(result.title)][:1]
    names = [*LINK.findall(passage.text), *_NAMED_REFERENCE.findall(passage.text)]
    for name in list(filter(None, names))[:MAX_REFERENCES]:
        results = await search.search(name, CANDIDATE_COUNT)
        targets += [result for result in results if _starts_section(result, name)][:1]
    return targets


async def _find_sibling_sections(passage: SearchResult, search: Search) -> list[SearchResult]:
    """Return similar passages under the same parent heading, but in another section."""
    if not (parent_path := passage.title.rpartition(TITLE_SEPARATOR)[0]):
        return []
    results = await search.search(passage.title[-QUERY_CHARS:], 2 * CANDIDATE_COUNT)
    return [result for result in results if result.title.startswith(parent_path) and result.title != passage.title]


def _starts_section(passage: SearchResult, heading: str) -> bool:
    """Whether `heading` opens a heading of the title, or a line of the text."""
    lines = [*split_title(passage.title), *passage.text.splitlines()]
    return any(line.lstrip("# ").casefold().startswith(heading.casefold()) for line in lines)


def _build_query(passage: SearchResult) -> str:
    return " ".join([*split_title(passage.title)[-1:], strip_markup(passage.text)])[:QUERY_CHARS]


def _get_document_key(passage: SearchResult) -> str:
    """Rows with neither a URL nor a title share the empty key, since chunked corpora are usually in document order."""
    return (passage.url or "").partition("#")[0] or passage.title.partition(TITLE_SEPARATOR)[0]
