"""The built-in writer of entity questions. It follows mentions of passage titles, and reuses the passages' wording."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import islice, zip_longest
from random import Random

import regex

from searchtune.data.synthesis.cloze import build_how_to_draft, generate_cloze_drafts
from searchtune.data.synthesis.drafts import (
    NOTHING_TO_ASK,
    ChainLink,
    Kind,
    QuestionDraft,
    QuestionSeed,
    strip_title_qualifier,
)
from searchtune.data.synthesis.fact_extraction import (
    FULL_DATE,
    LOCATION_TYPES,
    NAME,
    Fact,
    ParsedPassage,
    parse_passage_facts,
)
from searchtune.data.synthesis.relations import Relation, infer_target_type, match_relation, render_relation
from searchtune.rewards.graders.tokenizer import MONTHS
from searchtune.search.index.local_search import Index
from searchtune.types import SearchResult
from searchtune.utils.funnel import DroppedError
from searchtune.utils.seeds import create_rng
from searchtune.utils.text import contains_phrase

MAX_MENTIONS = 200  # passages to parse per entity
MAX_CHAINS = 40  # candidate chains per seed
MIN_DESCRIPTION_WORDS = 4  # to distinguish a creator's works, as in "1950 Italian comedy film"
MIN_SPECIFICITY = 4  # to identify a subject; a full date scores 3, a full name 2, and any other detail 1
SMALL_CORPUS_SIZE = 5000  # in fewer passages, a vague description ("the book printed in 1911") suffices
_NO_PASSAGE = SearchResult("", "", "")
_EVENT_VERBS = ("born", "died", "founded", "formed", "established", "released")
_DATE_QUESTIONS = {
    "born": ["What is the {unit} of birth of {subject}?", "{when} was {subject} born?"],
    "died": ["What is the {unit} of death of {subject}?", "{when} did {subject} die?"],
}
_COMMON_WORDS = frozenset(
    re.findall(r"\w+", "the and for from with was she his her born who also has had that which known")
)


@dataclass(frozen=True)
class FactEdge:
    """A fact in the passage of `subject` that names `target`. `relation` is None for a date."""

    subject: ParsedPassage
    fact: Fact
    relation: Relation | None
    target: ParsedPassage

    @property
    def predicate(self) -> str:
        return f"{self.fact.auxiliary} {self.fact.verb_phrase}".strip()

    def to_link(self) -> ChainLink:
        fact = self.fact
        aliases = [fact.value]
        if self.target.entity_type in LOCATION_TYPES | {"place"} and (
            region := regex.match(rf", {NAME}", fact.trailing_text)
        ):
            aliases.append(fact.value + region[0])
        statement = f"{self.subject.name} {self.predicate} {fact.article}{fact.value}."
        title = self.target.passage.title or self.target.name
        return ChainLink(title, statement, self.subject.passage, fact.sentence, aliases)

    def describe_target(self, subject: str) -> str:
        if not self.relation:
            return ""
        return render_relation(self.subject, self.fact, self.relation, self.target, subject)

    def build_question(self, subject: str) -> str:
        if self.fact.is_date:
            unit = "year" if self.fact.value.isdigit() else "date"
            templates = _DATE_QUESTIONS.get(self.fact.verb, ["{when} was {subject} {verb}?"])
            template = templates[0] if " born " in subject else create_rng(subject).choice(templates)
            when = "In which year" if unit == "year" else "On what date"
            return template.format(subject=subject, unit=unit, when=when, verb=self.fact.verb)
        if self.target.entity_type in ("person", "place") and (description := self.describe_target(subject)):
            return f"{'Who' if self.target.entity_type == 'person' else 'What'} is {description}?"
        return f"{subject[0].upper()}{subject[1:]} {self.predicate} which {self.target.entity_type}?"


class RuleWriter:
    name = "built-in"

    def __init__(self, index: Index, chain_lengths: range, examples: Sequence[str], seed: int) -> None:
        self._index = index
        self._chain_lengths = chain_lengths
        self._examples = examples
        self._seed = seed
        self._get_incoming_edges = lru_cache(maxsize=10_000)(self._find_incoming_edges)
        self._get_pages_by_title = lru_cache(maxsize=10_000)(self._find_pages_by_title)

    async def write_draft(self, kind: Kind, seed: QuestionSeed) -> QuestionDraft:
        rng = create_rng(self._seed, kind, seed.query, seed.passage.id if seed.passage else "")
        passages = [seed.passage] if seed.passage else self._index.search_bm25(seed.query, 10)
        pages = [parse_passage_facts(passage) for passage in passages]
        if kind is Kind.MULTI_HOP:
            drafts = self._generate_multi_hop(pages, rng)
        elif kind is Kind.SINGLE_HOP:
            drafts = (draft for page in pages for draft in self._generate_single_hop(page, rng))
        else:
            drafts = filter(None, (build_how_to_draft(page.passage, self._index) for page in pages))
        if not (draft := next(islice(drafts, seed.visit_index, None), None)):
            raise DroppedError("no chain leads to the seed" if kind is Kind.MULTI_HOP else NOTHING_TO_ASK)
        if kind is Kind.MULTI_HOP or not self._examples:
            return draft
        return replace(draft, question=match_style(rng.choice(self._examples), draft.question))

    def _generate_multi_hop(self, pages: list[ParsedPassage], rng: Random) -> Iterator[QuestionDraft]:
        edges = [edge for page in pages for edge in self._sample_outgoing_edges(page, rng)]
        answer_edges = [edge for edge in edges if self._is_confirmed(edge)]
        if not answer_edges:
            raise DroppedError("no second passage confirms the seed")
        streams = [self._generate_sibling_drafts(edge, rng) for edge in answer_edges if edge.target.passage.id]
        for edge in answer_edges:
            # Long chains are rare, so they come first.
            chains = sorted(islice(self._extend_chain([edge], edge.subject, rng), MAX_CHAINS), key=len, reverse=True)
            build_draft = partial(
                self._build_nested_draft, answer_link=edge.to_link(), build_question=edge.build_question
            )
            streams.append(map(build_draft, chains))
        # Round-robin over the answers, so that the questions of one seed differ.
        for drafts in zip_longest(*(filter(None, stream) for stream in streams)):
            yield from filter(None, drafts)

    def _generate_sibling_drafts(self, edge: FactEdge, rng: Random) -> Iterator[QuestionDraft | None]:
        """Reverse `edge` for the last hop: "Which 1950 film was directed by the director of ...?"."""
        page, bridge = edge.subject, edge.target
        year = re.search(r"\b\d{4}\b", page.description)
        if not year or len(page.description.split()) < MIN_DESCRIPTION_WORDS:
            return
        if re.search(r"&\w+;", page.name) or not _is_plausible_target(edge):
            return

        def build_question(description: str) -> str:
            return f"Which {page.description} {edge.predicate} {description}?"

        statement = f"{page.name} is the {page.description} that {edge.predicate} {edge.fact.value}."
        link = ChainLink(page.passage.title or page.name, statement, page.passage, _extract_quote(page, [edge.fact]))
        similar_passages = self._index.search_all_terms(f"{edge.fact.value} {year[0]}", 10)
        reversed_edge = replace(edge, subject=bridge, target=page)
        for chain in islice(self._extend_chain([reversed_edge], bridge, rng), MAX_CHAINS):
            if draft := self._build_nested_draft(chain, link, build_question):
                conflicts = [other.id for other in similar_passages if page.name not in other.title + other.text]
                yield replace(draft, conflicts=draft.conflicts + conflicts, intermediate_passages=[bridge.passage])

    def _is_confirmed(self, edge: FactEdge) -> bool:
        """Return whether a second passage names the answer or, if the answer is a date, the subject."""
        name = edge.subject.name if edge.fact.is_date else edge.fact.value
        return any(
            name in passage.text and passage.text != edge.subject.passage.text
            for passage in self._index.search_all_terms(name, 10)
        )

    def _extend_chain(self, chain: list[FactEdge], page: ParsedPassage, rng: Random) -> Iterator[list[FactEdge]]:
        """Yield chains of two or more edges. With one, the passage that the question describes names the answer."""
        if len(chain) >= 2 and len(chain) + 1 in self._chain_lengths:
            yield chain
        edges = self._get_incoming_edges(page) if len(chain) + 2 < self._chain_lengths.stop else []
        for edge in rng.sample(edges, len(edges)):
            is_new_entity = all(edge.subject.name != earlier.target.name for earlier in chain)
            if is_new_entity and edge.describe_target("it") and _is_plausible_target(edge):
                yield from islice(self._extend_chain([*chain, edge], edge.subject, rng), MAX_CHAINS // 4)

    def _build_nested_draft(
        self, chain: list[FactEdge], answer_link: ChainLink, build_question: Callable[[str], str]
    ) -> QuestionDraft | None:
        page = chain[-1].subject
        names = [name for edge in chain for name in (edge.fact.value, edge.target.name)]
        if not page.entity_type or not (details := self._select_details(page, chain[-1].fact, names)):
            return None
        description = f"the {page.description} {' and '.join(_render_modifier(fact, page) for fact in details)}"
        nested_description = description
        for edge in reversed(chain[1:]):
            nested_description = edge.describe_target(nested_description)
        title = page.passage.title or page.name
        links = [answer_link, *(edge.to_link() for edge in chain[1:])]
        links.append(ChainLink(title, f"{page.name} is {description}.", page.passage, _extract_quote(page, details)))

        # Search only for names, numbers and the head noun, since a conflicting passage may paraphrase the rest.
        keywords = " ".join([page.description.split()[-1], *regex.findall(r"\b[\p{Lu}\d]\w*", description)])
        conflicts = [
            other.id
            for other in self._index.search_all_terms(keywords, 5)
            if not _is_same_subject(parse_passage_facts(other), page)
        ]
        conflicts += [value for edge in chain for value in self._find_conflicting_values(edge)]
        return QuestionDraft(build_question(nested_description), links, conflicts=conflicts)

    def _select_details(self, page: ParsedPassage, chain_fact: Fact, excluded_names: list[str]) -> list[Fact]:
        """Return the one or two facts that best identify the subject of `page`, or none if they are too vague."""
        facts_by_stem = {
            fact.verb[:4]: fact
            for fact in sorted(page.facts, key=_get_specificity)
            if fact.verb_phrase != chain_fact.verb_phrase
            and _render_modifier(fact, page)
            and not any(contains_phrase(fact.value, name) for name in excluded_names)
        }
        details: list[Fact] = []
        specificity = len(regex.findall(r"^\p{Lu}|\b\d{4}\b", page.description))
        for fact in sorted(facts_by_stem.values(), key=_get_specificity, reverse=True)[:2]:
            if specificity < MIN_SPECIFICITY:
                details.append(fact)
                specificity += _get_specificity(fact)
        if len(details) == 2 and details[1].verb == "died":  # "born in 1900 and who died" is ungrammatical
            specificity -= _get_specificity(details.pop())
        details.sort(key=lambda fact: bool(fact.verb))  # "from 1959" must directly follow the noun
        return details if specificity >= MIN_SPECIFICITY or len(self._index) < SMALL_CORPUS_SIZE else []

    def _generate_single_hop(self, page: ParsedPassage, rng: Random) -> Iterator[QuestionDraft]:
        subject = page.passage.title or page.name
        for edge in self._sample_outgoing_edges(page, rng):
            question = edge.build_question(subject)
            yield QuestionDraft(question, [edge.to_link()], page.name, conflicts=self._find_conflicting_values(edge))
        yield from generate_cloze_drafts(page.passage, self._index, rng)

    def _sample_outgoing_edges(self, page: ParsedPassage, rng: Random) -> list[FactEdge]:
        """Return the edges of `page` in random order, with edges to dates last."""
        edges = filter(None, (self._build_edge(page, fact) for fact in rng.sample(page.facts, len(page.facts))))
        return sorted(edges, key=lambda edge: edge.fact.is_date)

    def _find_incoming_edges(self, page: ParsedPassage) -> list[FactEdge]:
        name = page.name.partition(",")[0]
        passages = self._index.search_all_terms(name, MAX_MENTIONS, ["text"])
        others = (
            parse_passage_facts(passage)
            for passage in passages
            if name in passage.text and passage.id != page.passage.id
        )
        edges = (self._build_edge(other, fact) for other in others for fact in other.facts if name in fact.value)
        return [edge for edge in edges if edge and edge.target == page]

    def _build_edge(self, subject: ParsedPassage, fact: Fact) -> FactEdge | None:
        if fact.is_date:
            is_exact = fact.verb in _EVENT_VERBS and (fact.preposition == "on" or fact.value.isdigit())
            return FactEdge(subject, fact, None, ParsedPassage(_NO_PASSAGE, fact.value, "date")) if is_exact else None
        if not (relation := match_relation(fact, subject)):
            return None
        target = self._resolve_target(fact)
        if not target or target.entity_type not in relation.target_types:
            # Without a title to match, "Alice in Chains" could be truncated to "Alice".
            is_complete_name = relation.target_types is LOCATION_TYPES or (
                " " in fact.value and not regex.match(r" \w+ (?:the )?\p{Lu}", fact.trailing_text)
            )
            if not is_complete_name:
                return None
            target = ParsedPassage(_NO_PASSAGE, fact.value, infer_target_type(fact.value, relation))
        if not target.entity_type or target.name == subject.name or fact.value.lower() in MONTHS:
            return None
        edge = FactEdge(subject, fact, relation, target)
        return edge if target.entity_type != "person" or edge.describe_target("it") else None

    def _resolve_target(self, fact: Fact) -> ParsedPassage | None:
        """Return the page about `fact.value`, if it is unambiguous."""
        region = regex.match(rf", ((?:\d+\w\w )?{NAME})", fact.trailing_text)
        pages = self._get_pages_by_title(f"{fact.value}, {region[1]}") if region else []
        if not pages:
            pages = self._get_pages_by_title(fact.value)
            if region:  # "Paris, Texas" is not the Paris whose page never mentions Texas
                pages = [
                    page for page in pages if page.entity_type in LOCATION_TYPES and region[1] in page.passage.text
                ]
        typed_pages = [page for page in pages if page.entity_type]
        return typed_pages[0] if typed_pages and len({page.passage.title for page in pages}) == 1 else None

    def _find_pages_by_title(self, name: str) -> list[ParsedPassage]:
        titled = [
            passage
            for passage in self._index.search_all_terms(name, 20, ["title"])
            if strip_title_qualifier(passage.title) == name
        ]
        untitled = (passage for passage in self._index.search_all_terms(name, 5, ["text"]) if not passage.title)
        return [page for page in map(parse_passage_facts, titled or untitled) if page.name == name]

    def _find_conflicting_values(self, edge: FactEdge) -> list[str]:
        """Return other values for the same verb phrase, from any passage about the subject of `edge`."""
        pages = [edge.subject]
        pages += [page for page in self._get_pages_by_title(edge.subject.name) if _is_same_subject(page, edge.subject)]
        facts = (fact for page in pages for fact in page.facts if fact.verb_phrase == edge.fact.verb_phrase)
        return [fact.value for fact in facts if fact.is_date == edge.fact.is_date and fact.value != edge.fact.value]


def _extract_quote(page: ParsedPassage, facts: list[Fact]) -> str:
    """Return the passage from its first sentence, which defines the subject, to the last of `facts`."""
    text = page.passage.text
    return text[: max(text.index(fact.sentence) + len(fact.sentence) for fact in facts)]


def _is_same_subject(page: ParsedPassage, other: ParsedPassage) -> bool:
    return (page.passage.title, page.name) == (other.passage.title, other.name)


def _is_plausible_target(edge: FactEdge) -> bool:
    """Reject namesakes: if a person's page states an occupation, it must share a word with the subject's page."""
    target = edge.target
    if target.entity_type != "person" or target.description == "person":
        return True
    # Prefixes let "directed" match "director". Capitalized words, such as nationalities, are ignored.
    subject_stems, target_stems = (
        {word[:4] for word in regex.findall(r"\b\p{Ll}{3,}", page.passage.text) if word not in _COMMON_WORDS}
        for page in (edge.subject, target)
    )
    return bool(subject_stems & target_stems)


def _get_specificity(fact: Fact) -> int:
    if fact.is_date:
        return 3 if re.fullmatch(FULL_DATE, fact.value) else 1
    if fact.verb.startswith("star") and regex.match(rf"(?:,| and) {NAME}(?=,| and |$)", fact.trailing_text):
        return 3  # two names
    return 2 if fact.preposition in ("by", "") and " " in fact.value else 1


def _render_modifier(fact: Fact, page: ParsedPassage) -> str:
    """Return `fact` as a modifier that follows a noun, or an empty string if it has no such form."""
    value = fact.article + fact.value
    if fact.verb in ("starring", "stars", "featuring") and not fact.preposition:
        second_name = regex.match(rf"(?:,| and) ({NAME})(?=,| and |$)", fact.trailing_text)
        return f"{fact.verb.replace('stars', 'starring')} {value}" + (f" and {second_name[1]}" if second_name else "")
    if not fact.preposition or " " in fact.auxiliary or fact.preposition in ("as", "to", "with", "between", "of"):
        return ""
    if fact.auxiliary in ("", "has"):
        return " ".join(
            filter(None, ["who" if page.entity_type == "person" else "that", fact.auxiliary, fact.verb_phrase, value])
        )
    return f"{fact.verb_phrase} {value}"


def match_style(example: str, question: str) -> str:
    """Copy the capitalization and final question mark of `example`, the only style that rules can imitate."""
    question = question.lower() if example.islower() else question
    return question if example.endswith("?") else question.removesuffix("?")
