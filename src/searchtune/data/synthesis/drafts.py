"""The inputs and outputs of a question writer."""

import re
from dataclasses import dataclass, field
from enum import StrEnum
from random import Random
from typing import Protocol

from searchtune.types import Row, SearchResult
from searchtune.utils.seeds import create_rng

NOTHING_TO_ASK = "nothing to ask about"
_QUALIFIER = re.compile(r"\([^()]*\)$")


class Kind(StrEnum):
    """The `repr` of a member seeds the writers' RNGs, so renaming this class changes the generated questions."""

    MULTI_HOP = "multi_hop"
    SINGLE_HOP = "single_hop"
    HOW_TO = "how_to"
    FACT = "fact"
    WHY = "why"
    TROUBLESHOOTING = "troubleshooting"
    COMPARISON = "comparison"
    YES_NO = "yes_no"
    MULTI_PASSAGE = "multi_passage"
    UNCOVERED = "uncovered"

    @property
    def label(self) -> str:
        return self.value.replace("_", "-")


@dataclass(frozen=True)
class QuestionSeed:
    query: str
    passage: SearchResult | None
    """Set if the seed was sampled from the index."""
    visit_index: int
    """The number of earlier attempts with this seed."""
    passage_index: int | None = None


@dataclass(frozen=True)
class ChainLink:
    """A statement that relates `entity` to the next link's entity. The last link identifies its entity instead."""

    entity: str
    statement: str
    source: SearchResult
    quote: str
    aliases: list[str] = field(default_factory=list)
    is_extracted: bool = True
    """Whether rules built `statement`. They cannot tell a negation's scope, so any negation in `quote` counts."""

    @property
    def names(self) -> list[str]:
        return [
            name
            for name in dict.fromkeys([strip_title_qualifier(self.entity), self.entity, *self.aliases])
            if name.strip()
        ]

    def to_row(self) -> Row:
        return {"entity": self.entity, "statement": self.statement, "source": self.source.id, "quote": self.quote}


@dataclass(frozen=True)
class QuestionDraft:
    question: str
    chain: list[ChainLink]
    """The first link is the answer's. With `answer` or `rubrics`, there is one link per quote instead."""
    subject: str = ""
    """The entity that a single-hop question names."""
    rubrics: list[Row] = field(default_factory=list)
    intermediate_passages: list[SearchResult] = field(default_factory=list)
    """Passages that are needed to reach the answer, but that no link quotes."""
    conflicts: list[str] = field(default_factory=list)
    """Other values, or ids of other passages, that also fit the question and so make it ambiguous."""
    answer: str | None = None
    """The reference answer. If None, the answer is the first link's entity."""
    queries: list[str] = field(default_factory=list)
    """Searches that someone who knows only the question would try."""

    @property
    def sources(self) -> list[SearchResult]:
        return list({link.source.id: link.source for link in self.chain}.values())

    def to_row(self) -> Row:
        """Return the fields for the log of dropped drafts."""
        answer = self.chain[0].entity if self.answer is None and self.chain else self.answer
        return {"question": self.question, "answer": answer, "chain": [link.to_row() for link in self.chain]}


class QuestionWriter(Protocol):
    @property
    def name(self) -> str: ...

    async def write_draft(self, kind: Kind, seed: QuestionSeed) -> QuestionDraft:
        """Raise `DroppedError` if `seed` yields no question, and `ServiceError` if a request failed."""


def strip_title_qualifier(title: str) -> str:
    """Remove a trailing qualifier: "Heat (film)" becomes "Heat"."""
    return _QUALIFIER.sub("", title).strip() or title


def create_draft_rng(job_seed: int, kind: Kind, seed: QuestionSeed) -> Random:
    return create_rng(job_seed, kind, seed.query, seed.passage.id if seed.passage else "", seed.visit_index)
