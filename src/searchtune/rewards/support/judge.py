"""The support scorer that asks a judge. Passages and sentences are sent as JSON strings."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import batched
from statistics import fmean
from typing import Annotated, Literal, Self

from pydantic import BaseModel, Field, model_validator

from searchtune.models.client import Client, about_data
from searchtune.rewards.graders.citations import RetrievedSources
from searchtune.rewards.graders.judge import CASE_INSENSITIVE, DATA_NOTICE, get_visible_messages
from searchtune.rewards.support.claims import MAX_SENTENCES, ClaimCheck, Sentence, summarize_checks
from searchtune.types import SupportResult, Task

SENTENCES_PER_REQUEST = 20  # so that the reply fits `reply_tokens`
SUPPORT_PROMPT = f"""You check the `sentences` of a response to the last message of a `conversation` against the \
evidence that its writer was shown: `passages`, `tool_outputs` and the conversation. Go by the evidence, not by what \
you remember. {DATA_NOTICE}

Read each sentence in the context of the others, and choose one verdict:
- supported: the evidence states every fact in it, in any wording or language, or the fact follows from it by \
comparison, counting or arithmetic. An example that only applies a documented syntax is supported.
- unsupported: the evidence lacks or contradicts at least one fact in it, even if that fact is true, hedged or cited. \
What a question asks or presumes is not evidence.
- no_claim: it states no fact about the subject. It only declines to answer, says what the evidence does not cover, \
restates the question, announces a search or a list, suggests asking someone, or is a heading, a courtesy or a bare \
yes or no.

Return one entry in `checks` for every sentence, in order: its `number`, a `reason` of a few words, the `verdict`, and \
in `ranks` those of its `cited_ranks` whose passage supports at least one of its facts. A tool output that continues a \
passage counts as that passage."""


class SentenceForm(BaseModel):
    number: int
    reason: str
    verdict: Annotated[Literal["supported", "unsupported", "no_claim"], CASE_INSENSITIVE]
    ranks: list[int]


@dataclass(frozen=True)
class JudgeSupportScorer:
    client: Client

    @property
    def name(self) -> str:
        return f"judged by {self.client.name}"

    async def score_sentences(
        self, task: Task, sentences: Sequence[Sentence], sources: RetrievedSources
    ) -> SupportResult | None:
        """The score is the fraction of claims that are supported."""
        batches = batched(sentences[:MAX_SENTENCES], SENTENCES_PER_REQUEST)
        results = await asyncio.gather(*(self._check_batch(task, batch, sources) for batch in batches))
        return summarize_checks(sentences, [check for checks in results for check in checks], fmean)

    async def _check_batch(
        self, task: Task, sentences: Sequence[Sentence], sources: RetrievedSources
    ) -> list[ClaimCheck | None]:
        ranks_by_text: dict[str, list[int]] = {}
        for rank, text in enumerate(sources.passages or [], 1):
            ranks_by_text.setdefault(text, []).append(rank)
        prompt = about_data(
            SUPPORT_PROMPT,
            conversation=get_visible_messages(task.messages),
            passages=[{"ranks": ranks, "text": text} for text, ranks in ranks_by_text.items()],
            tool_outputs=sources.tool_outputs,
            sentences=[
                {"number": number, "text": sentence.text, "cited_ranks": sentence.cited_ranks}
                for number, sentence in enumerate(sentences, 1)
            ],
        )

        class SupportForm(BaseModel):
            # In the schema, so that constrained decoding cannot add or omit an entry.
            checks: Annotated[list[SentenceForm], Field(min_length=len(sentences), max_length=len(sentences))]

            @model_validator(mode="after")  # in the form, so that an incomplete reply is not cached
            def validate_numbers(self) -> Self:
                if [check.number for check in self.checks] != list(range(1, len(sentences) + 1)):
                    raise ValueError(f"`checks` must be numbered from 1 to {len(sentences)}")
                return self

        form = await self.client.ask(prompt, SupportForm)
        return [
            ClaimCheck(float(check.verdict == "supported"), frozenset(check.ranks) - {0})
            if check.verdict != "no_claim"
            else None
            for check in form.checks
        ]
