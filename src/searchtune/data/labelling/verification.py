"""Checks a label's key points against their quotes, and its reference answer against the passages."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import regex

from searchtune.data.labelling.research import Passage
from searchtune.data.labelling.writer import KeyPoint, Label
from searchtune.rewards.graders.citations import RetrievedSources
from searchtune.rewards.graders.rubrics import ContainsRubric
from searchtune.rewards.graders.tokenizer import UNSPACED
from searchtune.rewards.support.claims import Sentence, SupportScorer, split_sentences
from searchtune.types import Row, Task
from searchtune.utils.text import normalize_text

MAX_STATEMENT_CHARS = 1000
MAX_KEYWORDS = 3
INVALID_STATEMENT = "the statement is empty or too long"
DUPLICATE_STATEMENT = "duplicate"
OVER_MAX_POINTS = "over `max_points`"
QUOTE_NOT_FOUND = "the quote is in none of the passages"
UNSUPPORTED_POINT = "the quote does not support the statement"
UNSUPPORTED_ANSWER = "the passages do not support the answer"
_TOKEN = rf"[^\W{UNSPACED}]+|\S"


class VerifiedPoint(NamedTuple):
    point: KeyPoint
    passage: Passage

    @property
    def evidence(self) -> str:
        return f"{self.passage.title}: {self.point.quote}"

    def to_rubric(self, question: str, answer: str) -> Row:
        """Keep a keyword only if the evidence and `answer` contain it, and an echo of `question` would not."""
        keywords = [
            keyword
            for keyword in dict.fromkeys(map(str.strip, self.point.keywords))
            if 0 < len(keyword) <= MAX_STATEMENT_CHARS
            and _has_keyword(self.evidence, keyword)
            and _has_keyword(answer, keyword)
            and not _has_keyword(question, keyword)
        ]
        text = f"The response conveys this: {self.point.statement.strip()}"
        return {"type": "judge", "text": text, "keywords": keywords[:MAX_KEYWORDS]}


@dataclass(frozen=True)
class Verification:
    points: list[VerifiedPoint]
    rejected_points: list[Row]
    """The `statement`, `quote` and `reason` of each."""
    rejected_sentences: list[Row]
    """The `sentence` and `reason` of each unsupported sentence of the reference answer."""

    @property
    def rejections(self) -> list[Row]:
        return [*self.rejected_points, *self.rejected_sentences]


def find_quoted_passage(quote: str, passages: Sequence[Passage]) -> Passage | None:
    """Return the first passage with the words of `quote`, in order. Case, spacing and punctuation may differ."""
    if not (quote_tokens := _join_tokens(quote)).strip():
        return None
    return next(
        (passage for passage in passages if quote_tokens in _join_tokens(f"{passage.title}: {passage.text}")), None
    )


@dataclass(frozen=True)
class LabelVerifier:
    scorer: SupportScorer
    max_points: int

    async def verify_label(self, task: Task, label: Label, passages: Sequence[Passage]) -> Verification:
        """Raises `ServiceError` if the scorer fails."""
        # The scorer accepts the conversation as evidence, and a logged assistant's replies may be wrong.
        task = Task(task.id, [message for message in task.messages if message["role"] == "user"])
        candidates, rejected_points = self._locate_quotes(label.points, passages)
        # One request per point, so that another point's quote cannot support it.
        checks = (
            self._find_unsupported_sentences(task, candidate.point.statement, [candidate.evidence])
            for candidate in candidates
        )
        points = []
        for candidate, unsupported_sentences in zip(candidates, await asyncio.gather(*checks), strict=True):
            if unsupported_sentences:
                rejected_points.append(_build_rejection(candidate.point, UNSUPPORTED_POINT))
            else:
                points.append(candidate)
        evidence = [f"{passage.title}: {passage.text}" for passage in passages]
        sentences = await self._find_unsupported_sentences(task, label.answer, evidence) if points else []
        rejected_sentences = [{"sentence": sentence, "reason": UNSUPPORTED_ANSWER} for sentence in sentences]
        return Verification(points, rejected_points, rejected_sentences)

    def _locate_quotes(
        self, points: Sequence[KeyPoint], passages: Sequence[Passage]
    ) -> tuple[list[VerifiedPoint], list[Row]]:
        """Run the checks that need no scorer. Return the points that pass, and the rejections."""
        candidates: dict[str, VerifiedPoint] = {}
        rejections = []
        for point in points:
            statement_key = normalize_text(point.statement)
            if not statement_key or len(point.statement) > MAX_STATEMENT_CHARS:
                rejections.append(_build_rejection(point, INVALID_STATEMENT))
            elif statement_key in candidates:
                rejections.append(_build_rejection(point, DUPLICATE_STATEMENT))
            elif len(candidates) == self.max_points:
                rejections.append(_build_rejection(point, OVER_MAX_POINTS))
            elif passage := find_quoted_passage(point.quote, passages):
                candidates[statement_key] = VerifiedPoint(point, passage)
            else:
                rejections.append(_build_rejection(point, QUOTE_NOT_FOUND))
        return list(candidates.values()), rejections

    async def _find_unsupported_sentences(self, task: Task, text: str, evidence: Sequence[str]) -> list[str]:
        """Return all of `text` if it makes no claim."""
        sentences = [Sentence(sentence, ()) for sentence in split_sentences(text)]
        result = await self.scorer.score_sentences(task, sentences, RetrievedSources.from_passages(evidence))
        return result.unsupported_sentences if result else [text]


def _build_rejection(point: KeyPoint, reason: str) -> Row:
    return {"statement": point.statement, "quote": point.quote, "reason": reason}


def _has_keyword(text: str, keyword: str) -> bool:
    return ContainsRubric(type="contains", text=keyword).find_violation(text, None) is None


def _join_tokens(text: str) -> str:
    """Delimit every token with spaces, so that a substring match cannot end inside a word: "can" in "cannot"."""
    return f" {' '.join(regex.findall(_TOKEN, normalize_text(text)))} "
