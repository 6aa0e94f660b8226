"""A solver model's checks of a draft. It reads retrieved passages instead of searching, so a check is one request."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import zip_longest

from pydantic import BaseModel

from searchtune.data.synthesis.checks import AMBIGUOUS_ANSWER, UNNEEDED_PASSAGE
from searchtune.data.synthesis.drafts import QuestionDraft
from searchtune.data.synthesis.reference_writer import DATA_NOTICE, number_passages
from searchtune.models.client import Client, about_data
from searchtune.search.base import Search
from searchtune.types import SearchResult
from searchtune.utils.funnel import DroppedError

REVIEW_PASSAGES = 6
COVERAGE_PASSAGES = 10
UNCLEAR_QUESTION = "a solver finds the question unclear by itself"
WRONG_ANSWER = "a solver finds the answer wrong or unsupported"
COVERED_QUESTION = "a search finds the answer"

REVIEW_PROMPT = f"""Check a `question` and its `answer` against the `passages`, which are search results. First work \
out the answer yourself, in a sentence or two of `reason`. Then give three verdicts.
- clear: someone who has not seen the passages knows what is asked. The question does not lean on "this", an example \
or a section, and does not contain its own answer.
- correct: the answer addresses the question, and the passages state everything in it. Your own knowledge does not \
count.
- unique: no passage gives a conflicting answer to the question as it is worded.
{DATA_NOTICE}"""
COVERAGE_PROMPT = f"""Could a careful reader answer the whole `question` from the `passages` alone? Your own knowledge \
does not count, and nor does a passage that is only on the same topic or answers only a part. Give your `reason` in a \
sentence, then the verdict as `answered`. {DATA_NOTICE}"""


class ReviewForm(BaseModel):
    reason: str
    clear: bool
    correct: bool
    unique: bool


class CoverageForm(BaseModel):
    reason: str
    answered: bool


@dataclass(frozen=True)
class DraftReviewer:
    """Each method raises `DroppedError` as soon as one of `solvers` objects."""

    solvers: Sequence[Client]
    search: Search

    async def check_answer(self, draft: QuestionDraft, answer: str) -> None:
        """The solvers also read other results, which may contradict the sources."""
        results = await self._retrieve_passages([draft.question, *draft.queries], REVIEW_PASSAGES)
        passages = list({passage.id: passage for passage in (*draft.sources, *results)}.values())[:REVIEW_PASSAGES]
        rows = number_passages(passages, " ".join([draft.question, *(link.quote for link in draft.chain)]))
        for solver in self.solvers:
            messages = about_data(REVIEW_PROMPT, question=draft.question, answer=answer, passages=rows)
            form = await solver.ask(messages, ReviewForm)
            verdicts = {UNCLEAR_QUESTION: form.clear, WRONG_ANSWER: form.correct, AMBIGUOUS_ANSWER: form.unique}
            if rule := next((rule for rule, has_passed in verdicts.items() if not has_passed), None):
                raise DroppedError(rule, detail=form.reason)

    async def check_needs_each_source(self, draft: QuestionDraft) -> None:
        """Leave each source out in turn. The others must not answer the question."""
        for omitted_source in draft.sources:
            passages = [source for source in draft.sources if source.id != omitted_source.id]
            await self._check_unanswered(draft.question, passages, UNNEEDED_PASSAGE)

    async def check_uncovered(self, question: str, queries: Sequence[str], hidden_ids: Collection[str] = ()) -> None:
        """Require that the results for `question` and `queries`, without `hidden_ids`, do not answer it."""
        passages = await self._retrieve_passages([question, *queries], COVERAGE_PASSAGES, hidden_ids)
        await self._check_unanswered(question, passages, COVERED_QUESTION)

    async def _check_unanswered(self, question: str, passages: Sequence[SearchResult], rule: str) -> None:
        messages = about_data(COVERAGE_PROMPT, question=question, passages=number_passages(passages, question))
        for solver in self.solvers if passages else []:
            form = await solver.ask(messages, CoverageForm)
            if form.answered:
                raise DroppedError(rule, detail=form.reason)

    async def _retrieve_passages(
        self, queries: Sequence[str], count: int, hidden_ids: Collection[str] = ()
    ) -> list[SearchResult]:
        """Return `count` passages with distinct text, taken from each query's results in turn."""
        rankings = [
            [
                result
                for result in await self.search.search(query, count + len(hidden_ids))
                if result.id not in hidden_ids
            ]
            for query in queries
        ]
        passages: dict[str, SearchResult] = {}
        for results in zip_longest(*rankings):
            for result in filter(None, results):
                passages.setdefault(result.text, result)
        return list(passages.values())[:count]
