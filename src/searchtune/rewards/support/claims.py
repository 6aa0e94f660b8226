"""Splitting a response into sentences, and combining a scorer's checks of them into a `SupportResult`."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Protocol

from searchtune.rewards.graders.citations import (
    CITATION_MARKER,
    RetrievedSources,
    escape_subscripts,
    parse_citation_markers,
)
from searchtune.rewards.graders.exact_match import extract_final_answer, extract_text_before_answer, has_answer_marker
from searchtune.types import SupportResult, Task

MAX_SENTENCES = 200  # later sentences are unsupported without a check, so that length cannot hide a claim
MAX_SHORT_ANSWER_WORDS = 8
SUPPORT_THRESHOLD = 0.5

_LIST_MARKER = r"(?:[-*+\u2022>]|\d{1,3}[.)])"
_BLOCK = re.compile(rf"(?s:```.*?(?:```|\Z))|(?:{_LIST_MARKER}[ \t]+)?(?P<line>\S[^\n]*)")
_TABLE_HEADER = re.compile(r"^\|[^\n]{0,200}\n(?=\|[ :]*-)", re.MULTILINE)
_ABBREVIATION = r"(?<!\b[A-Z]\.)(?<!\b[A-Z][a-z]\.)(?<!\.[a-z]\.)(?<!\bvs\.)(?<!\bMrs\.)"
# Closing quotes and citation markers after the full stop belong to the sentence.
_SENTENCE_END = re.compile(
    rf"(?:[.!?\u0964\u061f]{_ABBREVIATION}|(?P<unspaced>[\u3002\uff01\uff1f]))[\"'\u201d)*]{{0,3}}"
    rf"(?: ?{CITATION_MARKER.pattern}){{0,20}}+(?(unspaced)|(?=\s++[^a-z]))"
)


@dataclass(frozen=True)
class Sentence:
    text: str
    """An exact substring of the response."""
    cited_ranks: tuple[int, ...]
    """The 1-based rank of each cited result, or 0 for a citation that matches no result."""


@dataclass(frozen=True)
class ClaimCheck:
    score: float
    """From 0 to 1. Below `SUPPORT_THRESHOLD`, the sentence is unsupported."""
    supporting_ranks: frozenset[int] = frozenset()

    @property
    def is_supported(self) -> bool:
        return self.score >= SUPPORT_THRESHOLD


class SupportScorer(Protocol):
    @property
    def name(self) -> str:
        """The description of the scorer in reports."""

    async def score_sentences(
        self, task: Task, sentences: Sequence[Sentence], sources: RetrievedSources
    ) -> SupportResult | None:
        """Return None if no sentence makes a claim. Raises `ServiceError` if a request fails."""


def split_sentences(text: str) -> Iterator[str]:
    """Yield the sentences of `text` without list markers and table headers. A fenced code block is one sentence."""
    header_offsets = {match.start() for match in _TABLE_HEADER.finditer(text)}
    for block in _BLOCK.finditer(text):
        if block.start() in header_offsets:
            continue
        line = block["line"] or block[0]
        ends = [match.end() for match in _SENTENCE_END.finditer(line)] if block["line"] else []
        for start, end in zip([0, *ends], [*ends, len(line)], strict=True):
            if any(map(str.isalnum, sentence := line[start:end].strip())):
                yield sentence


def parse_sentences(response: str, sources: RetrievedSources) -> list[Sentence]:
    """Return the sentences that a scorer checks: all except a short marked answer, which the answer grader checks."""
    texts = [] if sources.passages is None else list(split_sentences(response))
    if answer := next(filter(_is_short_answer, reversed(texts)), None):
        texts.remove(answer)
    return [Sentence(text, _parse_cited_ranks(text, sources)) for text in texts]


def summarize_checks(
    sentences: Sequence[Sentence], checks: Sequence[ClaimCheck | None], combine_scores: Callable[[list[float]], float]
) -> SupportResult | None:
    """`checks` covers the first `MAX_SENTENCES` of `sentences`, with None for a sentence that makes no claim."""
    all_checks = [*checks, *[ClaimCheck(0.0)] * (len(sentences) - len(checks))]
    claims = [(sentence, check) for sentence, check in zip(sentences, all_checks, strict=True) if check]
    if not claims:
        return None
    citation_flags = [
        [check.is_supported and rank in check.supporting_ranks for rank in sentence.cited_ranks]
        for sentence, check in claims
    ]
    all_flags = [flag for flags in citation_flags for flag in flags]
    return SupportResult(
        score=combine_scores([check.score for _, check in claims]),
        unsupported_sentences=[sentence.text for sentence, check in claims if not check.is_supported],
        citation_precision=fmean(all_flags) if all_flags else None,
        citation_recall=fmean(map(any, citation_flags)),
    )


def remove_sentences(text: str, sentences: Sequence[str]) -> str:
    """Return `text` without `sentences`, and without the list markers and whitespace that they leave."""
    for sentence in sentences[:MAX_SENTENCES]:
        before, _, after = text.rpartition(sentence) if sentence in text else (text, "", "")
        head, newline, line_start = before.rpartition("\n")
        if not re.fullmatch(rf"\s*(?:{_LIST_MARKER}\s+)?", line_start):
            text = before.rstrip(" ") + after
        elif after.partition("\n")[0].strip():
            text = before + after.lstrip(" ")
        else:
            text = (head + newline).rstrip() + after
    return text.strip()


def _is_short_answer(text: str) -> bool:
    is_marked = (has_answer_marker(text) and not extract_text_before_answer(text)) or text.startswith("\\boxed{")
    return is_marked and len(extract_final_answer(text).split()) <= MAX_SHORT_ANSWER_WORDS


def _parse_cited_ranks(text: str, sources: RetrievedSources) -> tuple[int, ...]:
    markers = parse_citation_markers(escape_subscripts(text, sources))
    return tuple(dict.fromkeys(sources.get_rank(citation) for marker in markers for citation in marker))
