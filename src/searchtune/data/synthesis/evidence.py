"""Finds the passages that state an answer: its sources, their duplicates, overlapping chunks and restatements."""

from collections.abc import Iterable, Sequence
from functools import lru_cache

from searchtune.data.synthesis.sections import split_sentences, strip_markup
from searchtune.search.base import Search
from searchtune.search.index.tokenizer import ENGLISH_ANALYZER, pretokenize_text
from searchtune.types import SearchResult
from searchtune.utils.text import normalize_text

MAX_HIDDEN_PASSAGES = 20
MIN_SENTENCE_WORDS = 6  # a shorter answer is a phrase, and is matched verbatim
MIN_RESTATED_SHARE = 0.7
MIN_TOPIC_SHARE = 0.5
SHINGLE_WORDS = 8
MIN_SHARED_SHINGLE_SHARE = 0.5
MIN_SHARED_SHINGLES = 20  # short passages from one template share fewer
_FUNCTION_TERMS = frozenset(
    ENGLISH_ANALYZER.analyze(
        "the a an of in on at to by for from with and or is are was were be been it its as that this their your our "
        "about into what which who why how when where do does did can could should would will may must i you we my me "
        "if then so these those there they them have has had also yes no not but than any each such following s t"
    )
)


@lru_cache(maxsize=4096)
def extract_terms(text: str) -> frozenset[str]:
    """Use the index's analyzer, which is far faster on whole passages than the graders' tokenizer."""
    return frozenset(ENGLISH_ANALYZER.analyze(pretokenize_text(text.encode(errors="replace").decode())))


def get_content_terms(text: str) -> frozenset[str]:
    return extract_terms(text) - _FUNCTION_TERMS


def compute_coverage(terms: frozenset[str], text: str) -> float:
    """Return the fraction of `terms` that occur in `text`, or 0 if there are none."""
    return len(terms & extract_terms(text)) / len(terms) if terms else 0


def is_sentence_answer(answer: str) -> bool:
    word_count = len(answer.split())
    return word_count >= MIN_SENTENCE_WORDS or (word_count >= 4 and answer.endswith("."))


def contains_quote(text: str, quote: str) -> bool:
    """Ignores case, punctuation and markup. An ellipsis in `quote` matches any omitted text."""
    fragments = [normalize_text(part) for part in strip_markup(quote).replace("...", "\u2026").split("\u2026")]
    normalized_text = normalize_text(f"x {strip_markup(text)}")  # the prefix preserves a leading article
    return any(fragments) and all(fragment in normalized_text for fragment in fragments)


def restates_answer(passage_text: str, question: str, statements: Iterable[str]) -> bool:
    """Whether `passage_text` is on the topic of `question`, and two consecutive sentences restate a statement."""
    text = strip_markup(passage_text)
    question_terms = get_content_terms(question)
    if compute_coverage(question_terms, text) < MIN_TOPIC_SHARE:
        return False
    statement_terms = [get_content_terms(statement) for statement in statements]
    # What a statement adds to the question is the answer. A yes/no question contains nearly all of its statement.
    term_sets = [terms - question_terms if len(terms - question_terms) > 2 else terms for terms in statement_terms]
    if not (term_sets := [terms for terms in term_sets if compute_coverage(terms, text) >= MIN_RESTATED_SHARE]):
        return False
    sentences = split_sentences(text)
    windows = [" ".join(sentences[index : index + 2]) for index in range(len(sentences))]
    return any(compute_coverage(terms, window) >= MIN_RESTATED_SHARE for terms in term_sets for window in windows)


async def find_copy_ids(sources: Sequence[SearchResult], search: Search) -> list[str]:
    """Return the passages that duplicate, or largely overlap, one of `sources`."""
    copy_ids = []
    for source in sources:
        shingles = _compute_shingles(source.text)
        for result in await search.search(strip_markup(source.text)[:250], 2 * MAX_HIDDEN_PASSAGES):
            result_shingles = _compute_shingles(result.text)
            shared_count = len(shingles & result_shingles)
            min_count = max(MIN_SHARED_SHINGLES, MIN_SHARED_SHINGLE_SHARE * min(len(shingles), len(result_shingles)))
            if shared_count >= min_count or shingles == result_shingles:
                copy_ids.append(result.id)
    return copy_ids


async def find_restating_ids(question: str, statements: Sequence[str], search: Search) -> list[str]:
    """Return the passages that quote or restate one of `statements`, among the results for them and `question`."""
    results = {
        result.id: result
        for query in (question, *statements)
        for result in await search.search(query[:250], 2 * MAX_HIDDEN_PASSAGES)
    }
    # A short statement, such as "The default is on.", recurs in passages on other subjects.
    quotes = [statement for statement in statements if len(statement.split()) >= SHINGLE_WORDS]
    return [
        result.id
        for result in results.values()
        if restates_answer(f"{result.title}. {result.text}", question, statements)
        or any(
            extract_terms(quote) <= extract_terms(result.text) and contains_quote(result.text, quote)
            for quote in quotes
        )
    ]


def _compute_shingles(text: str) -> set[tuple[str, ...]]:
    words = text.casefold().split()
    return {tuple(words[index : index + SHINGLE_WORDS]) for index in range(max(1, len(words) - SHINGLE_WORDS + 1))}
