"""The keyless support scorer, which counts the terms of a sentence that the passages lack.

benchmarks/support_agreement.py measures its agreement with human labels. Tune the constants on its `tune` half only.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from math import prod

from searchtune.rewards.graders.citations import CITATION_MARKER, RetrievedSources
from searchtune.rewards.graders.content_terms import (
    extract_content_terms,
    extract_names,
    guess_language,
    is_literal,
    is_negation_flipped,
)
from searchtune.rewards.graders.refusals import split_non_claims
from searchtune.rewards.support.claims import (
    MAX_SENTENCES,
    SUPPORT_THRESHOLD,
    ClaimCheck,
    Sentence,
    parse_sentences,
    split_sentences,
    summarize_checks,
)
from searchtune.types import Message, SupportResult, Task

# The cost of a term, by where it occurs. A term in the best matching sentence of the best passage costs 0.
OTHER_SENTENCE_COST = 0.15
SECOND_PASSAGE_COST = 0.5
OTHER_PASSAGE_COST = 0.8
MISSING_COST = 1.0
MISSING_NAME_COST = 2.0
# A sentence is unsupported once its cost reaches COST_SCALE * (term count + 1) ** COST_EXPONENT.
COST_SCALE = 0.65
COST_EXPONENT = 0.8
CONFLICT_RELATIVE_COST = 1.1  # the minimum for a missing number or identifier, or a flipped negation
SCORE_EXPONENT = 3
MIN_CITATION_COVERAGE = 1 / 3
MIN_CONTRADICTION_COVERAGE = 0.8

# Numbers that refer to a source, or that count or order the response's own items.
_STRUCTURAL_NUMBER = re.compile(
    r"\b(?:passage|result|source|document|step)s? #?\d{1,2}\b(?:(?:,|,? and| &) \d{1,2}\b){0,9}|(?:^|: )\d{1,2}\.$"
    r"|^\| ?\d{1,2} ?\|"
    r"|(?:^|\bthe )(?:second|third|fourth|fifth)\b"
    r"|\b(?:there are|here are|the|these|following) (?:two|three|four|five)\b",
    re.IGNORECASE,
)
_ACRONYM = re.compile(r"\b[A-Z]{2,3}\b")
# A heading of up to three words, or a JSON key.
_LABEL = re.compile(r"\A(?:#{1,6} (?:[^\W\d]+ ?){1,3}+|\**(?:[^\W\d]++ ?){1,3}(?::\**|\*\*:?))\Z|\"\w{1,40}\":")


class LexicalSupportScorer:
    name = "term overlap with the passages"

    async def score_sentences(
        self, task: Task, sentences: Sequence[Sentence], sources: RetrievedSources
    ) -> SupportResult | None:
        return _score_sentences(task.messages, sentences, sources)


def score_support(response: str, passages: Sequence[str], question: str = "") -> SupportResult | None:
    """Score `response` without a grading pipeline. `[1]` cites `passages[0]`."""
    sources = RetrievedSources.from_passages(passages)
    return _score_sentences([{"role": "user", "content": question}], parse_sentences(response, sources), sources)


def _score_sentences(
    messages: Sequence[Message], sentences: Sequence[Sentence], sources: RetrievedSources
) -> SupportResult | None:
    """The score is the product of the claims' scores, so supported sentences cannot offset an unsupported one."""
    checker = _ClaimChecker(messages, sentences, sources)
    return summarize_checks(sentences, list(map(checker.check_sentence, sentences[:MAX_SENTENCES])), prod)


@dataclass(frozen=True)
class _Passage:
    text: str
    terms: frozenset[str]


@dataclass(frozen=True)
class _Claim:
    text: str
    terms: frozenset[str]
    names: frozenset[str]


class _ClaimChecker:
    def __init__(self, messages: Sequence[Message], sentences: Sequence[Sentence], sources: RetrievedSources) -> None:
        passages = sources.passages or []
        question = str(messages[-1]["content"])
        self._language = guess_language(" ".join(sentence.text for sentence in sentences[:MAX_SENTENCES]))
        # The question must be in another language too, or a response could avoid the check by changing its own.
        languages = {self._language, guess_language(question)}
        self._is_translation = bool(passages) and languages.isdisjoint(map(guess_language, passages))
        self._question_terms = frozenset(extract_content_terms(question, self._language))
        # What the user states is evidence, but what the user asks is not.
        statements = [text for text in list(split_sentences(question))[:-1] if not text.endswith("?")]
        context = "\n".join([*(str(message["content"] or "") for message in messages[:-1]), *statements])
        self._ranked_passages = [_parse_passage(text, self._language) for text in passages]
        self._tool_outputs = [_parse_passage(text, self._language) for text in sources.tool_outputs]
        self._context = _parse_passage(context, self._language)
        self._passages = list(dict.fromkeys([*self._ranked_passages, *self._tool_outputs, self._context]))
        self._known_terms = frozenset[str]().union(*(passage.terms for passage in self._passages))

    def check_sentence(self, sentence: Sentence) -> ClaimCheck | None:
        claim = self._parse_claim(sentence.text)
        if not claim.terms:
            return None
        return ClaimCheck(self._score_claim(claim, self._passages), self._find_supporting_ranks(claim, sentence))

    def _parse_claim(self, sentence: str) -> _Claim:
        text = _STRUCTURAL_NUMBER.sub("", CITATION_MARKER.sub("", _LABEL.sub("", sentence)).strip())
        claim_text, other_text = split_non_claims(text)
        names = extract_names(text, self._language) - self._question_terms
        terms = set(extract_content_terms(claim_text, self._language))
        # A referral or a rhetorical question could contain an invented name or number. "Ask HR" is not one.
        other_terms = set(extract_content_terms(_ACRONYM.sub("", other_text), self._language)) - self._question_terms
        terms |= {term for term in other_terms if term in names or is_literal(term)}
        if self._is_translation:  # only numbers and identifiers are comparable across languages
            terms = set(filter(is_literal, terms))
        # An answer or a heading may repeat the question's terms, but alone they assert what was asked.
        if (terms - self._question_terms) & self._known_terms or text.rstrip("*").endswith(":"):
            terms -= self._question_terms - self._known_terms
        return _Claim(claim_text, frozenset(terms), frozenset(names))

    def _score_claim(self, claim: _Claim, passages: Sequence[_Passage]) -> float:
        best_passage = _find_best_passage(claim.terms, passages)
        best_overlap = max((len(claim.terms & terms) for _, terms in _split_passage(best_passage.text)), default=0)
        remaining_terms = claim.terms - best_passage.terms
        other_terms = remaining_terms - _find_best_passage(remaining_terms, passages).terms
        missing_terms = other_terms.difference(*(other_terms & passage.terms for passage in passages))
        cost = (
            OTHER_SENTENCE_COST * max(0, len(claim.terms & best_passage.terms) - best_overlap)
            + SECOND_PASSAGE_COST * len(remaining_terms - other_terms)
            + OTHER_PASSAGE_COST * len(other_terms - missing_terms)
            + MISSING_COST * len(missing_terms - claim.names)
            + MISSING_NAME_COST * len(missing_terms & claim.names)
        )
        relative_cost = cost / (COST_SCALE * (len(claim.terms) + 1) ** COST_EXPONENT)
        has_missing_literal = any(map(is_literal, missing_terms - self._question_terms))
        if has_missing_literal or self._is_contradicted(claim, best_passage):
            relative_cost = max(relative_cost, CONFLICT_RELATIVE_COST)
        return float(1 / (1 + relative_cost**SCORE_EXPONENT))

    def _is_contradicted(self, claim: _Claim, passage: _Passage) -> bool:
        """Return whether `claim` repeats a sentence of `passage`, with a negation added or removed."""
        min_overlap = max(2, MIN_CONTRADICTION_COVERAGE * len(claim.terms))
        if self._language != "english" or len(claim.terms & passage.terms) < min_overlap:
            return False
        matches = [text for text, terms in _split_passage(passage.text) if len(claim.terms & terms) >= min_overlap]
        return bool(matches) and all(is_negation_flipped(claim.text, text) for text in matches)

    def _find_supporting_ranks(self, claim: _Claim, sentence: Sentence) -> frozenset[int]:
        """The cited passages must support `claim` together, and each must contribute.

        A tool output has no rank, and may be the rest of a cited page, so it counts towards every citation.
        """
        cited = {rank: self._ranked_passages[rank - 1] for rank in sentence.cited_ranks if rank}
        if not cited or self._score_claim(claim, [*cited.values(), *self._tool_outputs]) < SUPPORT_THRESHOLD:
            return frozenset()
        tool_terms = {term for output in self._tool_outputs for term in claim.terms & output.terms}
        min_overlap = MIN_CITATION_COVERAGE * len(claim.terms & self._known_terms)
        return frozenset(
            rank for rank, passage in cited.items() if len(claim.terms & passage.terms | tool_terms) >= min_overlap
        )


@lru_cache(maxsize=1024)
def _parse_passage(text: str, language: str) -> _Passage:
    terms = frozenset(extract_content_terms(CITATION_MARKER.sub("", text), language))
    identifier_parts = " ".join(term.replace("_", " ") for term in terms if "_" in term)
    return _Passage(text, terms.union(extract_content_terms(identifier_parts, language)))


@lru_cache(maxsize=256)
def _split_passage(text: str) -> list[tuple[str, frozenset[str]]]:
    sentences = islice(split_sentences(text), MAX_SENTENCES)
    return [(sentence, frozenset(extract_content_terms(sentence))) for sentence in sentences]


def _find_best_passage(terms: frozenset[str], passages: Iterable[_Passage]) -> _Passage:
    return max(passages, key=lambda passage: len(terms & passage.terms))
