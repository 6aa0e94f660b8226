"""Detects test questions that also occur in training data."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import accumulate
from typing import Any, Protocol

import regex

from searchtune.data.synthesis.format_requests import strip_format_request
from searchtune.types import Message
from searchtune.utils.text import compute_question_key, normalize_unicode

MIN_SUBSTRING_BYTES = 20  # shorter questions occur inside other text by chance, so they must match exactly
MAX_SUBSTRING_BYTES = 10_000  # longer questions are documents, and must also match exactly
MAX_QUESTION_PARAGRAPHS = 4  # for a question with other text before or after it
_CLAUSE_SEPARATOR = regex.compile(r"[\p{P}\n]+")
_IGNORED_CHARACTERS = regex.compile(r"(?<=[a-z])[\u0300-\u036f]+|[^\p{L}\p{M}\p{N}\p{P}\n]+")


class PromptRow(Protocol):
    """A task, conversation or preference pair."""

    @property
    def messages(self) -> list[Message]: ...

    @property
    def extra(self) -> dict[str, Any]: ...


def find_overlapping_rows[RowT: PromptRow](rows: Sequence[RowT], other_rows: Iterable[PromptRow]) -> list[RowT]:
    """Return the `rows` whose question contains, or is contained in, the question of one of `other_rows`.

    Matching ignores case, accents, spacing and punctuation. It also ignores text around the question, such as a format
    request or other turns, if punctuation or a line break delimits it.
    """
    prompts = [_NormalizedPrompt(row) for row in rows]
    other_prompts = [_NormalizedPrompt(row) for row in other_rows]
    index = _QuestionIndex(prompts)
    other_index = _QuestionIndex(other_prompts)
    matched_texts = {text for prompt in other_prompts for text in index.find_matches(prompt)}
    return [
        row
        for row, prompt in zip(rows, prompts, strict=True)
        if prompt.text in matched_texts or any(other_index.find_matches(prompt))
    ]


def list_trained_keys(messages: Iterable[Message]) -> set[str]:
    """Return the `question_key` of every question in a training conversation.

    An unmarked format request or evidence may surround a question, so leading and trailing paragraphs get keys too."""
    keys: set[str] = set()
    for text in _list_user_texts(messages):
        paragraphs = text.split("\n\n")
        spans = [paragraphs, paragraphs[:-1]]
        for count in range(1, MAX_QUESTION_PARAGRAPHS + 1):
            spans += [paragraphs[:count], paragraphs[-count:]]
        keys.update(map(compute_question_key, {" ".join(span) for span in spans if span}))
    return keys


def is_trained_on(row: PromptRow, trained_keys: Collection[str]) -> bool:
    """Whether all questions of `row` are in `trained_keys`. One is not enough: follow-ups such as "Why?" are common."""
    variants = (_list_user_texts(row.messages), _list_questions(row))
    return bool(trained_keys) and any(
        all(compute_question_key(text) in trained_keys for text in texts) for texts in variants
    )


class _NormalizedPrompt:
    """A row's user turns as case-folded UTF-8 letters and digits, with the byte offsets of the clause boundaries."""

    def __init__(self, row: PromptRow) -> None:
        turns = [_split_clauses(text) for text in _list_questions(row)]
        clauses = [clause.encode() for turn in turns for clause in turn if clause]
        self.text = b"".join(clauses)
        self.first_turn = "".join(turns[0]).encode()
        self.boundaries = {0, *accumulate(map(len, clauses))}


class _QuestionIndex:
    """Normalized questions, indexed by prefix for substring search."""

    def __init__(self, prompts: Iterable[_NormalizedPrompt]) -> None:
        self._texts = {prompt.text for prompt in prompts if prompt.text}
        self._lengths_by_prefix: defaultdict[bytes, set[int]] = defaultdict(set)
        for text in self._texts:
            if MIN_SUBSTRING_BYTES <= len(text) <= MAX_SUBSTRING_BYTES:
                self._lengths_by_prefix[text[:MIN_SUBSTRING_BYTES]].add(len(text))

    def find_matches(self, prompt: _NormalizedPrompt) -> Iterator[bytes]:
        """Yield the indexed questions that equal `prompt`, its first turn, or a span of its clauses."""
        yield from self._texts & {prompt.text, prompt.first_turn}
        text, boundaries = prompt.text, prompt.boundaries
        for start in boundaries:
            for length in self._lengths_by_prefix.get(text[start : start + MIN_SUBSTRING_BYTES], ()):
                if start + length in boundaries and (question := text[start : start + length]) in self._texts:
                    yield question


def _split_clauses(text: str) -> list[str]:
    return _CLAUSE_SEPARATOR.split(_IGNORED_CHARACTERS.sub("", normalize_unicode("NFKD", text).casefold()))


def _list_user_texts(messages: Iterable[Message]) -> list[str]:
    return [message["content"] for message in messages if message["role"] == "user"]


def _list_questions(row: PromptRow) -> list[str]:
    """Return the user turns without the format request, which may differ between copies of a question."""
    texts = _list_user_texts(row.messages)
    if "format" in row.extra:
        texts[-1] = strip_format_request(texts[-1])
    return texts
