"""The built-in writer of questions that users of documentation ask. The rules are in `patterns`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, islice
from random import Random

import regex

from searchtune.data.synthesis.date_comparisons import generate_date_comparisons
from searchtune.data.synthesis.drafts import NOTHING_TO_ASK, ChainLink, Kind, QuestionDraft, QuestionSeed
from searchtune.data.synthesis.evidence import restates_answer
from searchtune.data.synthesis.linking import find_linked_passages
from searchtune.data.synthesis.patterns import Candidate, extract_candidates
from searchtune.data.synthesis.rule_writer import match_style
from searchtune.search.index.local_search import Index
from searchtune.types import SearchResult
from searchtune.utils.funnel import DroppedError
from searchtune.utils.seeds import create_rng

LINKED_PASSAGES = 8
CONFLICT_PASSAGES = 5
YES_SAMPLING_RATE = 0.2  # documentation affirms about five times as often as it denies


@dataclass(frozen=True)
class PatternWriter:
    index: Index
    examples: Sequence[str]
    seed: int
    name: str = "built-in"

    async def write_draft(self, kind: Kind, seed: QuestionSeed) -> QuestionDraft:
        rng = create_rng(self.seed, kind, seed.query, seed.passage.id if seed.passage else "")
        passages = [seed.passage] if seed.passage else self.index.search_bm25(seed.query, 10)
        streams = [self._generate_drafts(kind, passage, rng) for passage in passages]
        if kind is Kind.COMPARISON and passages and _get_definitions(passages[0]):
            linked_passages = await find_linked_passages(seed, self.index, LINKED_PASSAGES)
            streams.append(_generate_term_comparisons(passages[0], linked_passages))
        if kind in (Kind.COMPARISON, Kind.YES_NO):
            streams += (generate_date_comparisons(kind, passage, self.index, rng) for passage in passages)
        if not (draft := next(islice(chain(*streams), seed.visit_index, None), None)):
            raise DroppedError(NOTHING_TO_ASK)
        return (
            replace(draft, question=match_style(rng.choice(self.examples), draft.question)) if self.examples else draft
        )

    def _generate_drafts(self, kind: Kind, passage: SearchResult, rng: Random) -> Iterator[QuestionDraft]:
        candidates = [
            candidate for candidate in extract_candidates(passage.title, passage.text) if candidate.kind is kind
        ]
        for candidate in rng.sample(candidates, len(candidates)):
            if not candidate.answer.startswith("Yes") or rng.random() < YES_SAMPLING_RATE:
                links = _build_links(candidate, passage)
                conflicts = self._find_conflicts(candidate, passage)
                yield QuestionDraft(candidate.question, links, answer=candidate.answer, conflicts=conflicts)

    def _find_conflicts(self, candidate: Candidate, passage: SearchResult) -> list[str]:
        """Return the passages that yield the same question with a different answer, as for two products."""
        return [
            other_passage.id
            for other_passage in self.index.search_bm25(candidate.question, CONFLICT_PASSAGES)
            for other in extract_candidates(other_passage.title, other_passage.text)
            if other_passage.id != passage.id
            and other.question == candidate.question
            and not restates_answer(f"{other.question} {other.answer}", candidate.question, [candidate.answer])
        ]


def _generate_term_comparisons(passage: SearchResult, linked_passages: list[SearchResult]) -> Iterator[QuestionDraft]:
    """Pair a term that `passage` defines with a similarly named one that a linked passage defines."""
    for first in _get_definitions(passage):
        for other_passage in linked_passages:
            for second in _get_definitions(other_passage):
                if _are_confusable(first.subject, second.subject) and first.quotes != second.quotes:
                    # In a fixed order, so that the pair is a duplicate when it is reached from its other passage.
                    names = sorted([first.subject, second.subject])
                    yield QuestionDraft(
                        f"What is the difference between {names[0]} and {names[1]}?",
                        [*_build_links(first, passage), *_build_links(second, other_passage)],
                        answer=f"{first.answer} {second.answer}",
                        queries=names,
                    )


def _get_definitions(passage: SearchResult) -> list[Candidate]:
    return [candidate for candidate in extract_candidates(passage.title, passage.text) if candidate.subject]


def _are_confusable(first_name: str, second_name: str) -> bool:
    """Whether the names differ, but share at least half of the longer one's words."""
    first_words, second_words = (
        set(regex.findall(r"[^\W_]+", name.lower())) - {"a", "an", "the"} for name in (first_name, second_name)
    )
    if first_name.startswith("-") != second_name.startswith("-"):  # an option and a concept
        return False
    shared_count = len(first_words & second_words)
    return first_words != second_words and 2 * shared_count >= max(len(first_words), len(second_words))


def _build_links(candidate: Candidate, passage: SearchResult) -> list[ChainLink]:
    return [ChainLink(candidate.subject, quote, passage, quote) for quote in candidate.quotes]
