"""The `prose` grader's rule for a gold answer that is a sentence or longer: recall of the answer's key terms."""

import re
from collections.abc import Sequence
from math import sqrt

from searchtune.rewards.graders.content_terms import (
    extract_content_terms,
    extract_names,
    guess_language,
    is_literal,
    is_negation_flipped,
)
from searchtune.rewards.graders.refusals import remove_refusals
from searchtune.types import Grade, Verdict

MIN_SENTENCE_WORDS = 4
MIN_UNPUNCTUATED_WORDS = 16
OPENING_WEIGHT = 2  # of a matching yes or no
LITERAL_WEIGHT = 3  # of a number, an identifier or a name; other terms have synonyms
# A longer gold answer has more optional detail, so the required recall falls towards BASE_RECALL.
BASE_RECALL = 0.22
SHORT_ANSWER_RECALL = 0.55
# A response may have this many distinct terms. One that copies several passages has more.
MAX_TERMS_PER_GOLD_TERM = 1.5
MAX_EXTRA_TERMS = 50
MAX_CLAUSES = 100

YES_OR_NO = re.compile(
    r"\W*(yes|no)(?:\W*$|[*_]*(?:[,.;:!\n\u2013\u2014]| [-(\u2013\u2014]| (?:it|they|you)\b))", re.IGNORECASE
)
_INSTRUCTION = re.compile(r"(?:Yes|No|Use|Run|Set|Call)\b[,.;]? \S")
_FULL_STOP = re.compile(r"(?<!\b[A-Z])(?<!\b[A-Z][a-z])(?<!\b(?:Inc|Ltd|etc))\.\Z")
_LOWERCASE_WORD = re.compile(r"(?<![\w'])(?!the\b|and\b|for\b|v[ao]n\b)[^\W\dA-Z]{3,}\b|\b(?:is|be)\b")
_CLAUSE_END = re.compile(r"[.;!?]\s|\n|, (?:and|but|while|whereas|so)\b")
_LIST_NUMBER = re.compile(r"(?:^|(?<=[.:] ))\d{1,2}[.)] ", re.MULTILINE)
_NUMBER_GUESSES = re.compile(r"\b(\d[\d,.]*) (?:\w+ )?or (?:maybe |perhaps )?(\d[\d,.]*)")


def is_sentence(gold: str) -> bool:
    """Return whether `gold` is a sentence, rather than a name, a title or a list that must be matched whole."""
    word_count = len(gold.split())
    if gold.endswith("\u3002") or word_count >= MIN_UNPUNCTUATED_WORDS:
        return True
    is_clause = word_count >= MIN_SENTENCE_WORDS and _LOWERCASE_WORD.search(gold)
    return bool(_FULL_STOP.search(gold) and (is_clause or _INSTRUCTION.match(gold)))


def grade_key_terms(question: str, gold: str, response: str, keywords: Sequence[str] = ()) -> Verdict | None:
    """Return None if `response` has too few of the terms that `gold` adds to `question`, and lacks a keyword."""
    gold = _LIST_NUMBER.sub("", remove_refusals(gold).strip() or gold)
    language = guess_language(gold)
    gold_terms, question_terms, response_terms = (
        set(extract_content_terms(text, language)) for text in (gold, question, _LIST_NUMBER.sub("", response))
    )
    gold_opening, opening = YES_OR_NO.match(gold), YES_OR_NO.match(response)
    if gold_opening and opening and gold_opening[1].lower() != opening[1].lower():
        return Verdict(Grade.INCORRECT, f"opens with {opening[1]!r}, unlike the gold answer")
    key_terms = gold_terms - question_terms
    if not key_terms and not (gold_opening and opening):  # the gold answer only confirms or denies the question
        key_terms = gold_terms
    names = extract_names(gold, language)
    weights = {term: LITERAL_WEIGHT if is_literal(term) or term in names else 1 for term in key_terms}
    opening_weight = OPENING_WEIGHT if gold_opening and opening else 0
    matched_weight = opening_weight + sum(weights[term] for term in key_terms & response_terms)
    recall = matched_weight / (opening_weight + sum(weights.values()) or 1)
    min_recall = BASE_RECALL + SHORT_ANSWER_RECALL / sqrt(len(key_terms) + opening_weight or 1)
    keyword_text = " ".join(keywords)
    keyword_terms = set(extract_content_terms(keyword_text, language))
    has_keywords = keyword_terms and keyword_terms <= response_terms and not is_negation_flipped(keyword_text, response)
    if recall < min_recall and not has_keywords:
        return None
    if len(response_terms) > MAX_TERMS_PER_GOLD_TERM * len(gold_terms) + MAX_EXTRA_TERMS:
        return Verdict(Grade.INCORRECT, "is much longer than the gold answer")
    if conflict := _find_conflict(gold, response, question_terms | gold_terms):
        return Verdict(Grade.INCORRECT, conflict)
    return Verdict(Grade.CORRECT, f"has {recall:.0%} of the gold answer's key terms")


def _find_conflict(gold: str, response: str, known_terms: set[str]) -> str | None:
    """Compare each clause of `response` with the clause of `gold` that shares the most terms with it."""
    response_terms = set(extract_content_terms(response))
    gold_clauses = {clause: set(extract_content_terms(clause)) for clause in _CLAUSE_END.split(gold)[:MAX_CLAUSES]}
    for clause in _CLAUSE_END.split(response):
        terms = set(extract_content_terms(clause))
        # On a tie, prefer the clause that has the same polarity.
        _, is_consistent, gold_clause = max(
            (overlap, not (2 * overlap > len(gold_terms) and is_negation_flipped(text, clause)), text)
            for text, gold_terms in gold_clauses.items()
            for overlap in [len(terms & gold_terms)]
        )
        if not is_consistent:
            return f"contradicts {gold_clause.strip()[:60]!r}"
        gold_terms = gold_clauses[gold_clause]
        if 2 * len(terms & gold_terms) <= len(gold_terms):
            continue
        numbers = {term for term in gold_terms if term[0].isdigit()}
        has_other_number = any(term[0].isdigit() for term in terms - known_terms)
        guesses = set(extract_content_terms(" ".join(map(" ".join, _NUMBER_GUESSES.findall(clause)))))
        if (has_other_number and numbers - response_terms) or (guesses & numbers and guesses - known_terms):
            return f"gives another number than {gold_clause.strip()[:60]!r}"
    return None
