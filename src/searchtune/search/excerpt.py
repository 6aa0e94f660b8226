"""Shortens search results to the parts that best match a query."""

import re
from bisect import bisect_left
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import groupby, pairwise
from math import fsum, log

import regex

from searchtune.search.index.identifiers import append_identifier_terms
from searchtune.search.index.tokenizer import (
    ENGLISH_ANALYZER,
    UNSPACED_SCRIPTS,
    extract_function_terms,
    extract_query_terms,
    pretokenize_text,
)
from searchtune.settings.agent import ResultSettings
from searchtune.types import SearchResult

# Approximates tokens without a tokenizer, so that every model is shown the same text.
TOKEN_PATTERN = re.compile(r"[A-Za-z]{1,7}|\S")
_WORD = regex.compile(
    rf"(?=([{UNSPACED_SCRIPTS}]{{1,2}}))\X|([[\p{{L}}\p{{M}}\p{{N}}]--[{UNSPACED_SCRIPTS}]]+)", regex.V1
)
_UNSPACED_CHARACTER = regex.compile(f"[{UNSPACED_SCRIPTS}]")
_SENTENCE_START = re.compile(r"(?<=\w\w[.!?])\s+|(?<=[\u3002\uff01\uff1f\u0964])\s*|\n\s*")
_SENTENCE_BOUNDARY = re.compile(rf"{_SENTENCE_START.pattern}|(?<=[)\]\"\u201d`][.!?])\s+|(?<=[.!?][)\]\"\u201d])\s+")
_CLAUSE_BOUNDARY = re.compile(r"(?<=[,;:|])\s+|(?<=[\uff0c\uff1b])")
_SPACE = re.compile(r"\s+")

ELLIPSIS = "…"
POINTER_TOKENS = 10
"""The most tokens of the text that replaces a passage that was already shown."""
RANK_WEIGHT_EXPONENT = 2.0
RESERVED_BUDGET_SHARE = 0.25
"""Divided equally among the results, so that each one shows what it is about."""
MAX_SUBJECT_SHARE = 0.25
# A sentence inherits this share of its neighbor's relevance. Answers follow a match more often than they precede it.
FORWARD_DECAY = 0.7
BACKWARD_DECAY = 0.4


def estimate_token_count(text: str) -> int:
    return len(TOKEN_PATTERN.findall(text))


def select_excerpts(
    results: Sequence[SearchResult], query: str, settings: ResultSettings, shown_indices: Collection[int] = ()
) -> list[SearchResult]:
    """Return `results` as the agent sees them. Those at `shown_indices` stay whole, and use none of the budget."""
    if settings.call_tokens is None:
        return [extract_excerpt(result, query, settings.result_tokens) for result in results]
    excerpts = list(results)
    indices = [index for index in range(len(results)) if index not in shown_indices]
    token_counts = [estimate_token_count(results[index].text) for index in indices]
    allocations = allocate_tokens(token_counts, settings.call_tokens - POINTER_TOKENS * len(shown_indices))
    unused_tokens = 0
    # Worst first, so that the tokens left at sentence boundaries go to better results.
    for index, token_count, allocation in reversed(list(zip(indices, token_counts, allocations, strict=True))):
        unused_tokens += allocation
        if token_count > unused_tokens:
            excerpts[index] = replace(results[index], text=select_sentences(results[index], query, unused_tokens))
            token_count = estimate_token_count(excerpts[index].text)
        unused_tokens -= token_count
    return excerpts


def has_all_terms(result: SearchResult, query: str) -> bool:
    """Function words, as in a query that is a question, are not required."""
    return set(extract_query_terms(query)) - extract_function_terms(query) <= _extract_terms(
        f"{result.title}\n{result.text}"
    )


def allocate_tokens(token_counts: Sequence[int], budget: int) -> list[int]:
    """Divide `budget` among ranked passages of `token_counts`. None gets more than its length."""
    rank_weights = [rank**-RANK_WEIGHT_EXPONENT for rank in range(1, len(token_counts) + 1)]
    rank_scale = (1 - RESERVED_BUDGET_SHARE) / (sum(rank_weights) or 1)
    weights = [RESERVED_BUDGET_SHARE / len(token_counts) + weight * rank_scale for weight in rank_weights]
    allocations = [0] * len(weights)
    remaining_weight = sum(weights)
    # Passages that need less than their share come first, and return the difference.
    for index in sorted(range(len(weights)), key=lambda index: token_counts[index] / weights[index]):
        share = int(budget * weights[index] / remaining_weight + 1e-6)
        allocations[index] = max(0, min(token_counts[index], share))
        budget -= allocations[index]
        remaining_weight -= weights[index]
    return allocations


def select_sentences(result: SearchResult, query: str, max_tokens: int) -> str:
    """Return the sentences that match `query` and their neighbors, with an ellipsis for each gap."""
    sentences = _split_sentences(result.text, max(1, max_tokens - 2))
    token_counts = list(map(estimate_token_count, sentences))
    relevance = _compute_relevance(sentences, query, result.title)
    candidates = sorted(range(len(sentences)), key=lambda index: -relevance[index])
    if sentences and token_counts[0] <= MAX_SUBJECT_SHARE * max_tokens:
        candidates.insert(1, 0)  # the first sentence names the subject, or a table's columns
    selected: set[int] = set()
    remaining_tokens = max_tokens - 1
    is_nearly_full = False
    for index in dict.fromkeys(candidates):
        closed_sides = (index == 0 or index - 1 in selected) + (index == len(sentences) - 1 or index + 1 in selected)
        cost = token_counts[index] + 1 - closed_sides  # a sentence splits, shortens or closes a gap
        if cost > remaining_tokens:
            is_nearly_full = True
        elif closed_sides or not is_nearly_full:  # what still fits elsewhere is short, not relevant
            selected.add(index)
            remaining_tokens -= cost
    runs = groupby(range(len(sentences)), key=selected.__contains__)
    return " ".join("".join(sentences[i] for i in run).strip() if is_kept else ELLIPSIS for is_kept, run in runs)


def _split_sentences(text: str, max_tokens: int, level: int = 0) -> list[str]:
    """Return pieces that concatenate to `text`. One over `max_tokens` is split into clauses, then into words."""
    pattern = (_SENTENCE_BOUNDARY, _CLAUSE_BOUNDARY, _SPACE, TOKEN_PATTERN)[level]
    offsets = sorted({0, len(text), *(match.end() for match in pattern.finditer(text))})
    pieces = []
    for start, end in pairwise(offsets):
        piece = text[start:end]
        is_too_long = len(piece) > max_tokens and estimate_token_count(piece) > max_tokens
        pieces += _split_sentences(piece, max_tokens, level + 1) if is_too_long else [piece]
    return pieces


def _compute_relevance(sentences: Sequence[str], query: str, title: str) -> list[float]:
    """Sum the inverse sentence frequencies of each sentence's query terms, and spread them to its neighbors."""
    query_terms = set(extract_query_terms(query, with_identifiers=True)) - _extract_terms(title)
    matches = [query_terms & _extract_terms(sentence) for sentence in sentences]
    frequencies = Counter(term for terms in matches for term in terms)
    scores = [fsum(log(1 + len(sentences) / frequencies[term]) for term in terms) ** 2 for terms in matches]
    for index in range(1, len(scores)):
        scores[index] = max(scores[index], FORWARD_DECAY * scores[index - 1])
    for index in reversed(range(len(scores) - 1)):
        scores[index] = max(scores[index], BACKWARD_DECAY * scores[index + 1])
    return scores


def _extract_terms(text: str) -> set[str]:
    return set(ENGLISH_ANALYZER.analyze(append_identifier_terms(pretokenize_text(text))))


def extract_excerpt(result: SearchResult, query: str, max_tokens: int) -> SearchResult:
    """Truncate `result.text` to the `max_tokens` window that best covers `query`."""
    text = result.text
    token_offsets = [match.start() for match in TOKEN_PATTERN.finditer(text)]
    if len(token_offsets) <= max_tokens:
        return result
    window_tokens = max_tokens - 2  # two tokens are reserved for the ellipses
    start_token = _select_window_start(result, query, token_offsets, window_tokens)
    end_token = start_token + window_tokens

    start = token_offsets[start_token]
    end = token_offsets[end_token] if end_token < len(token_offsets) else len(text)
    window = text[start:end]
    if start and _is_word_character(text[start - 1]):
        window = window.split(" ", 1)[-1]
    if _is_word_character(text[end : end + 1]):
        window = window.rsplit(" ", 1)[0]
    return replace(result, text=("… " if start_token else "") + window.strip() + (" …" if end < len(text) else ""))


def _select_window_start(result: SearchResult, query: str, token_offsets: list[int], window_tokens: int) -> int:
    """Return the first token index of the best window. Ties go to a sentence start, then to the earliest window."""
    term_positions = _find_term_positions(result, query, token_offsets)

    def compute_coverage(start: int) -> float:
        """Sum over the terms in the window, weighted by their inverse frequency in the passage."""
        return sum(
            1 / len(positions)
            for positions in term_positions
            if bisect_left(positions, start + window_tokens - 1) > bisect_left(positions, start)
        )

    boundaries = _SENTENCE_START.finditer(result.text, 0, token_offsets[-1])
    sentence_starts = [0, *(bisect_left(token_offsets, match.end()) for match in boundaries)]
    centered_starts = (max(0, position - window_tokens // 2) for positions in term_positions for position in positions)
    best_sentence_start = max(sentence_starts, key=compute_coverage)
    best_centered_start = max(centered_starts, key=compute_coverage, default=0)
    return max(best_sentence_start, best_centered_start, key=compute_coverage)


def _find_term_positions(result: SearchResult, query: str, token_offsets: list[int]) -> list[list[int]]:
    """Return the token indices of every query term that occurs in `result.text`."""
    # The title is always shown, so its terms should not influence the window.
    terms = set(extract_query_terms(query)) - set(ENGLISH_ANALYZER.analyze(pretokenize_text(result.title)))
    if not terms:
        return []
    positions: dict[str, list[int]] = {}
    for word in _WORD.finditer(result.text):
        for term in terms.intersection(ENGLISH_ANALYZER.analyze(pretokenize_text(word[1] or word[2]))):
            positions.setdefault(term, []).append(bisect_left(token_offsets, word.start()))
    return list(positions.values())


def _is_word_character(character: str) -> bool:
    return character.isalnum() and not _UNSPACED_CHARACTER.match(character)
