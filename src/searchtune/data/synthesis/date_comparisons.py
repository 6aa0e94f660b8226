"""Comparison and yes/no questions about the dates of two entities of one type, for encyclopedia passages."""

from collections.abc import Iterator
from random import Random

from searchtune.data.synthesis.drafts import ChainLink, Kind, QuestionDraft
from searchtune.data.synthesis.fact_extraction import Fact, ParsedPassage, parse_passage_facts
from searchtune.search.index.local_search import Index
from searchtune.types import SearchResult

CANDIDATE_COUNT = 10
_COMPARED_VERBS = ("born", "founded", "formed", "established", "released", "published", "built")


def generate_date_comparisons(kind: Kind, passage: SearchResult, index: Index, rng: Random) -> Iterator[QuestionDraft]:
    """Yield "Which was founded first, A or B?" or, for `Kind.YES_NO`, "Was A founded before B?"."""
    page = parse_passage_facts(passage)
    for verb, fact in _get_dates(page).items():
        for other in map(parse_passage_facts, index.search_bm25(f"{page.description} {verb}", CANDIDATE_COUNT)):
            other_fact = _get_dates(other).get(verb)
            if not other_fact or other.entity_type != page.entity_type or other.name == page.name:
                continue
            if _get_year(fact) == _get_year(other_fact):
                continue
            earlier_name = page.name if _get_year(fact) < _get_year(other_fact) else other.name
            chain = rng.sample([_build_link(page, fact), _build_link(other, other_fact)], 2)
            first_name, second_name = (link.entity for link in chain)
            if kind is Kind.YES_NO:
                question = f"Was {first_name} {verb} before {second_name}?"
                answer = "yes" if earlier_name == first_name else "no"
            else:
                pronoun = "Who" if page.entity_type == "person" else f"Which {page.entity_type}"
                question, answer = f"{pronoun} was {verb} first, {first_name} or {second_name}?", earlier_name
            yield QuestionDraft(question, chain, answer=answer, queries=[first_name, second_name])


def _get_dates(page: ParsedPassage) -> dict[str, Fact]:
    """Return the date of each compared verb, unless the passage has several."""
    facts = [fact for fact in page.facts if fact.is_date and fact.verb in _COMPARED_VERBS]
    return {fact.verb: fact for fact in facts if sum(other.verb == fact.verb for other in facts) == 1}


def _get_year(fact: Fact) -> int:
    return int(fact.value.split()[-1])


def _build_link(page: ParsedPassage, fact: Fact) -> ChainLink:
    return ChainLink(page.name, f"{page.name} was {fact.verb_phrase} {fact.value}.", page.passage, fact.sentence)
