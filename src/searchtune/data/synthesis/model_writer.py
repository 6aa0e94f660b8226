"""The LLM writer of entity questions. It runs the searches, and checks each link before it requests the next."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from random import Random
from typing import Annotated, Any

from pydantic import BaseModel, Field

from searchtune.data.synthesis.checks import UNSUPPORTED_STATEMENT, check_chain, format_passage
from searchtune.data.synthesis.drafts import ChainLink, Kind, QuestionDraft, QuestionSeed, create_draft_rng
from searchtune.data.synthesis.reference_writer import DATA_NOTICE, MAX_EXAMPLES, PASSAGE_TOKENS, TEMPERATURE
from searchtune.models.client import Client, about_data
from searchtune.search.base import Search
from searchtune.search.excerpt import extract_excerpt
from searchtune.types import Row, SearchResult
from searchtune.utils.funnel import DroppedError
from searchtune.utils.text import contains_phrase

MAX_PASSAGES = 6

_EVIDENCE = """Give the `passage`'s number, and a `quote` from its text, copied exactly, that proves the `statement` \
by itself. The statement is one fact, in the quote's own words as far as it can be, with names in place of pronouns."""
_STYLE = """Write in the language of the passages, as a user who has not seen them would. If there are `examples`, \
take their tone, length and language, but not their subjects."""
SEED_PROMPT = f"""Choose an `entity` to be the answer to a hard question: one particular person, place, work, product \
or organisation that at least two of the `passages` name and agree about. Give its name as they spell it, and as \
`aliases` any other names that they use for this same entity. {DATA_NOTICE}"""
LINK_PROMPT = f"""Find a fact in the `passages` that ties `entity` to one new named entity, `next_entity`. Someone who \
knows the new entity and the fact must be led to `entity` and to nothing else. The statement names both, and nothing \
in `used`. Prefer a passage that is about the new entity. `aliases` are the new entity's other names. {_EVIDENCE} \
{DATA_NOTICE}"""
END_PROMPT = f"""Find a fact in the `passages` that singles out `entity` from everything else of its kind, such as an \
exact date or a first. The statement names `entity`, and nothing in `used`. Choose a passage that does not name the \
first item of `used`. {_EVIDENCE} {DATA_NOTICE}"""
QUESTION_PROMPT = f"""Turn a `chain` of statements into one question, whose answer is the first entity. Begin at the \
last entity, and replace its name with a description made from its statement. Put that description in its place in \
the statement before, and so on up to the first. Use every statement, add no facts, say what kind of thing is asked \
for, and use none of the `forbidden` names, nor any part or abbreviation of one. Write in the statements' language. \
For example: "Which book's author had his first start-up in the summer 2007 batch of the accelerator that was \
launched in March 2005?" {DATA_NOTICE}"""
SINGLE_HOP_PROMPT = f"""Write a `question` that one of the `passages` settles. It names its `subject`, makes sense \
alone, and has exactly one short `answer`: a name, number, date or term, spelt as in the quote, that the question \
does not hold. The statement gives the answer. {_EVIDENCE} {_STYLE} {DATA_NOTICE}"""

Name = Annotated[str, Field(min_length=1, max_length=200)]
Aliases = Annotated[list[Name], Field(max_length=8)]


class SeedForm(BaseModel):
    entity: Name
    aliases: Aliases


class EvidenceForm(BaseModel):
    passage: int
    quote: str
    statement: str


class LinkForm(EvidenceForm):
    next_entity: Name
    aliases: Aliases


class QuestionForm(BaseModel):
    question: str


class SingleHopForm(EvidenceForm):
    subject: Name
    question: str
    answer: Name


@dataclass(frozen=True)
class ModelWriter:
    client: Client
    search: Search
    chain_lengths: range
    examples: Sequence[str]
    seed: int

    @property
    def name(self) -> str:
        return self.client.name

    async def write_draft(self, kind: Kind, seed: QuestionSeed) -> QuestionDraft:
        rng = create_draft_rng(self.seed, kind, seed)
        results = await self.search.search(seed.query, MAX_PASSAGES)
        if seed.passage:
            results = [seed.passage, *(result for result in results if result.id != seed.passage.id)][:MAX_PASSAGES]
        if not results:
            raise DroppedError("the seed finds no passage")
        passages = _number_passages(results, seed.query)
        if kind is Kind.MULTI_HOP:
            answer = await self._request_form(SEED_PROMPT, SeedForm, rng, passages=passages)
            return await self._write_multi_hop(answer, results, rng)

        examples = rng.sample(self.examples, min(MAX_EXAMPLES, len(self.examples)))
        form = await self._request_form(SINGLE_HOP_PROMPT, SingleHopForm, rng, passages=passages, examples=examples)
        return QuestionDraft(form.question, [_build_link(form.answer, [], form, results)], form.subject)

    async def _write_multi_hop(self, answer: SeedForm, seed_results: list[SearchResult], rng: Random) -> QuestionDraft:
        chain: list[ChainLink] = []
        try:
            await self._extend_chain(chain, answer, seed_results, rng)
        except DroppedError as error:
            error.details["chain"] = [link.to_row() for link in chain]
            raise
        statements = [{"entity": link.entity, "statement": link.statement} for link in chain]
        forbidden = [name for link in chain for name in link.names]
        response = await self._request_form(QUESTION_PROMPT, QuestionForm, rng, chain=statements, forbidden=forbidden)
        return QuestionDraft(response.question, chain)

    async def _extend_chain(
        self, chain: list[ChainLink], answer: SeedForm, seed_results: list[SearchResult], rng: Random
    ) -> None:
        entity, aliases = answer.entity, answer.aliases
        for remaining_links in reversed(range(rng.choice(self.chain_lengths))):
            results = await self.search.search(entity, MAX_PASSAGES)
            if not chain and _count_mentioning_passages(seed_results + results, entity) < 2:
                raise DroppedError("no second passage confirms the seed")
            prompt, form = (LINK_PROMPT, LinkForm) if remaining_links else (END_PROMPT, EvidenceForm)
            used_entities = [link.entity for link in chain]
            evidence = await self._request_form(
                prompt, form, rng, entity=entity, used=used_entities, passages=_number_passages(results, entity)
            )
            chain.append(_build_link(entity, aliases, evidence, results))
            if isinstance(evidence, LinkForm):
                entity, aliases = evidence.next_entity, evidence.aliases
                check_chain(chain, replace(chain[-1], entity=entity, aliases=aliases))
        check_chain(chain)

    async def _request_form[Form: BaseModel](self, prompt: str, form: type[Form], rng: Random, **data: Any) -> Form:
        return await self.client.ask(about_data(prompt, **data), form, TEMPERATURE, rng.getrandbits(31))


def _count_mentioning_passages(passages: list[SearchResult], entity: str) -> int:
    """Passages with identical text count once."""
    return len({passage.text for passage in passages if contains_phrase(format_passage(passage), entity)})


def _number_passages(passages: list[SearchResult], query: str) -> list[Row]:
    excerpts = (extract_excerpt(passage, query, PASSAGE_TOKENS) for passage in passages)
    return [
        {"number": number, "title": passage.title, "text": passage.text} for number, passage in enumerate(excerpts, 1)
    ]


def _build_link(entity: str, aliases: list[str], evidence: EvidenceForm, passages: list[SearchResult]) -> ChainLink:
    if not 1 <= evidence.passage <= len(passages):
        raise DroppedError(UNSUPPORTED_STATEMENT, detail=f"there is no passage {evidence.passage}")
    source = passages[evidence.passage - 1]
    return ChainLink(entity.strip(), evidence.statement.strip(), source, evidence.quote, aliases, is_extracted=False)
