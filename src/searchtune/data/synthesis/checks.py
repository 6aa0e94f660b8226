"""Rule-based checks of a question draft from either writer. A failed check raises `DroppedError`."""

from collections.abc import Sequence
from itertools import combinations

import regex

from searchtune.data.synthesis import evidence
from searchtune.data.synthesis.drafts import ChainLink, Kind, QuestionDraft
from searchtune.data.synthesis.sections import split_sentences, strip_markup
from searchtune.rewards.graders.fuzzy_match import STOPWORDS
from searchtune.rewards.graders.tokenizer import get_terms, is_number
from searchtune.search.base import Search
from searchtune.search.excerpt import select_excerpts
from searchtune.settings.agent import AgentSettings
from searchtune.types import SearchResult
from searchtune.utils.funnel import DroppedError
from searchtune.utils.text import contains_phrase, normalize_text

REPEATED_ENTITY = "an entity is repeated"
UNSUPPORTED_STATEMENT = "a statement is not supported by its source"
LEAKED_ENTITY = "the question names an entity of its chain"
AMBIGUOUS_ANSWER = "more than one answer fits"
MISSING_QUOTE = "a quote is not in the passages"
UNSUPPORTED_ANSWER = "the answer has terms that its sources lack"
UNNEEDED_PASSAGE = "the question can be answered with a passage left out"
CONTEXT_DEPENDENT = "the question refers to text that the asker has not seen"
NOT_FOUND = "no search finds the sources"
MIN_TERM_OVERLAP = 0.6
MIN_ANSWER_OVERLAP = 0.4  # low, because a reference answer paraphrases, and a solver checks its meaning
MAX_QUESTION_CHARS = 1000
_NEGATION = regex.compile(r"\b(?:not|never|neither|cannot)\b|n['\u2019]t\b", regex.IGNORECASE)
_CLAUSE_BOUNDARY = regex.compile(
    r"[.;:!?]\s|[()\n\u2014]|,? \b(?:but|although|because|since|so|unless|if|when|while|which|who|and)\b|, "
)
_IDENTIFIER = regex.compile(r"\b\w+_\w+|(?<![\w-])--\w[\w-]+")
_LITERAL = regex.compile(rf"{_IDENTIFIER.pattern}|(?<![\w.,])\d+(?:[.,]\d+)*")
_TEXT_REFERENCE = regex.compile(
    r"\b(?:th(?:e|is|ese) (?:passages?|excerpts?)|this (?:section|example)|(?:mentioned|described|shown) above)\b",
    regex.IGNORECASE,
)


def mentions_entity(text: str, link: ChainLink) -> bool:
    return any(contains_phrase(text, name) for name in link.names)


def format_passage(passage: SearchResult) -> str:
    return f"{passage.title}\n{passage.text}"


def check_support(link: ChainLink) -> None:
    """Require that the source has the quote, and the quote has the statement's names, numbers and most other terms."""
    quoted_text = f"{link.source.title} {link.quote}"
    # Dashes are also read as separators, since "1879 - 29 April" is not a range of years.
    evidence_terms = {*get_terms(quoted_text), *get_terms(regex.sub(r"\p{Pd}", ";", quoted_text))}
    statement_terms = set(get_terms(link.statement)) - STOPWORDS
    capitalized = " ".join(regex.findall(r"(?<!^)\b\p{Lu}\w*", link.statement))
    required_terms = statement_terms & set(get_terms(capitalized)) | set(filter(is_number, statement_terms))
    if not (
        statement_terms
        and normalize_text(link.quote)
        and normalize_text(link.quote) in normalize_text(f"x {link.source.text}")
        and required_terms <= evidence_terms
        and len(statement_terms & evidence_terms) >= MIN_TERM_OVERLAP * len(statement_terms)
        and _has_same_polarity(link)
    ):
        raise DroppedError(UNSUPPORTED_STATEMENT, detail=f"{link.statement!r} from the quote {link.quote!r}")


def check_chain(chain: Sequence[ChainLink], *planned_links: ChainLink) -> None:
    """Also accepts a partial `chain` with the next entity in `planned_links`, so that a writer can stop early."""
    links = [*chain, *planned_links]
    if any(
        set(map(normalize_text, first.names)) & set(map(normalize_text, second.names))
        for first, second in combinations(links, 2)
    ):
        raise DroppedError(REPEATED_ENTITY)
    for index, link in enumerate(chain):
        check_support(link)
        quoted_text = f"{link.source.title}\n{link.quote}"
        for related_link in links[index : index + 2]:
            if not (mentions_entity(link.statement, related_link) and _has_reference(quoted_text, related_link)):
                raise DroppedError(UNSUPPORTED_STATEMENT)


def check_question(draft: QuestionDraft) -> None:
    if not 0 < len(draft.question.strip()) <= MAX_QUESTION_CHARS:
        raise DroppedError("the question is empty or too long")
    if draft.conflicts:
        raise DroppedError(AMBIGUOUS_ANSWER, detail=", ".join(draft.conflicts))


def check_entities_unnamed(draft: QuestionDraft) -> None:
    if any(_has_reference(draft.question, link, len(draft.chain) > 1) for link in draft.chain):
        raise DroppedError(LEAKED_ENTITY)


def check_reference_answer(kind: Kind, draft: QuestionDraft) -> None:
    """Require real quotes, and an answer whose numbers, identifiers and many other terms come from their passages."""
    if not (draft.answer and draft.chain):
        raise DroppedError("the answer or its quotes are missing")
    if reference := _TEXT_REFERENCE.search(draft.question):
        raise DroppedError(CONTEXT_DEPENDENT, detail=reference[0])
    for link in draft.chain:
        if not evidence.contains_quote(link.source.text, link.quote):
            raise DroppedError(MISSING_QUOTE, detail=link.quote)
    known_text = "\n".join([draft.question, *map(format_passage, draft.sources)])
    for literal in _LITERAL.findall(draft.answer):
        if literal.casefold() not in known_text.casefold() and not set(get_terms(literal)) <= set(
            get_terms(known_text)
        ):
            raise DroppedError(UNSUPPORTED_ANSWER, detail=literal)
    answer_terms, known_terms = evidence.get_content_terms(draft.answer), evidence.extract_terms(known_text)
    if len(answer_terms & known_terms) < MIN_ANSWER_OVERLAP * len(answer_terms):
        raise DroppedError(UNSUPPORTED_ANSWER, detail=" ".join(sorted(answer_terms - known_terms)))
    if kind is Kind.YES_NO and not regex.match(r"(?i)(?:yes|no)\b", draft.answer):
        raise DroppedError("the answer does not open with yes or no")
    if kind is not Kind.COMPARISON and len(draft.answer) > 3 and contains_phrase(draft.question, draft.answer):
        raise DroppedError("the question contains its answer")
    if kind is Kind.MULTI_PASSAGE:
        _check_each_source_adds_a_quote(draft)


async def check_needs_hops(draft: QuestionDraft, search: Search, agent_settings: AgentSettings) -> None:
    answer, *other_links = draft.chain
    if mentions_entity(format_passage(other_links[-1].source), answer) or any(
        mentions_entity(link.statement, answer) for link in other_links
    ):
        raise DroppedError("one passage or statement gives the answer away")
    for query in dict.fromkeys([draft.question, draft.question[: agent_settings.query_chars]]):
        results = await search.search(query, agent_settings.results)
        excerpts = select_excerpts(results, query, agent_settings)
        if any(mentions_entity(format_passage(excerpt), answer) for excerpt in excerpts):
            raise DroppedError("one search gives the answer away")


async def check_findable(draft: QuestionDraft, search: Search, agent_settings: AgentSettings) -> None:
    """Require that a search for the question returns the chain's entry passage. Used when no solver runs."""
    results = await search.search(draft.question[: agent_settings.query_chars], agent_settings.results)
    if draft.chain[-1].source.id not in {result.id for result in results}:
        raise DroppedError("a search for the question finds no way in")


async def check_quotes_shown(draft: QuestionDraft, search: Search, agent_settings: AgentSettings) -> None:
    """Require that the agent sees every quote if it searches for the question and `queries`. Used without solvers."""
    excerpts = []
    for query in (text[: agent_settings.query_chars] for text in (draft.question, *draft.queries)):
        excerpts += select_excerpts(await search.search(query, agent_settings.results), query, agent_settings)
    for link in draft.chain:
        if not any(evidence.contains_quote(excerpt.text, link.quote) for excerpt in excerpts):
            raise DroppedError(NOT_FOUND, detail=link.source.id)


async def find_evidence_ids(draft: QuestionDraft, search: Search) -> list[str]:
    """Return the passages to hide to make `draft` unanswerable, or none if there are over `MAX_HIDDEN_PASSAGES`."""
    if draft.answer is None:
        ids = await _find_entity_evidence_ids(draft, search) + await evidence.find_copy_ids(draft.sources[:1], search)
    else:
        statements = [*(link.quote for link in draft.chain), *split_sentences(strip_markup(draft.answer))]
        statements = list(dict.fromkeys(filter(evidence.is_sentence_answer, statements)))
        ids = [source.id for source in draft.sources] + await evidence.find_copy_ids(draft.sources, search)
        ids += await evidence.find_restating_ids(draft.question, statements, search)
        # Any use of a term hints at its definition, and any use of an identifier at the question that it answers.
        names = [name for name in _IDENTIFIER.findall(draft.answer) if name not in draft.question]
        for name in dict.fromkeys([*filter(None, (link.entity for link in draft.chain)), *names]):
            results = await search.search(name, 2 * evidence.MAX_HIDDEN_PASSAGES)
            ids += [result.id for result in results if name.casefold() in format_passage(result).casefold()]
    ids = list(dict.fromkeys(ids))
    return ids if len(ids) <= evidence.MAX_HIDDEN_PASSAGES else []


async def _find_entity_evidence_ids(draft: QuestionDraft, search: Search) -> list[str]:
    """Return the answer's source, and the passages that name both the answer and what it is an answer about."""
    answer = draft.chain[0]
    subjects = [draft.subject] if draft.subject else []
    if len(draft.chain) > 1:
        subjects = draft.chain[1].names

    def reveals_answer(passage: SearchResult) -> bool:
        text = format_passage(passage)
        return mentions_entity(text, answer) and (not subjects or any(contains_phrase(text, name) for name in subjects))

    queries = [draft.question, answer.statement, *subjects[:1]]
    results = [result for query in queries for result in await search.search(query, 2 * evidence.MAX_HIDDEN_PASSAGES)]
    return [answer.source.id, *(result.id for result in results if reveals_answer(result))]


def _check_each_source_adds_a_quote(draft: QuestionDraft) -> None:
    """Leave each source out in turn. The others must then lack a quote, which overlapping chunks may not."""
    for omitted_source in draft.sources:
        others = [source for source in draft.sources if source.id != omitted_source.id]
        if not others or all(_has_quote(others, link) for link in draft.chain):
            raise DroppedError(UNNEEDED_PASSAGE, detail=omitted_source.id)


def _has_quote(passages: Sequence[SearchResult], link: ChainLink) -> bool:
    return any(
        passage.id == link.source.id or evidence.contains_quote(passage.text, link.quote) for passage in passages
    )


def _has_same_polarity(link: ChainLink) -> bool:
    """Compare negation between each clause of the statement and its closest clauses in the quote."""
    if link.is_extracted:
        return bool(_NEGATION.search(link.statement)) == bool(_NEGATION.search(link.quote))
    statement, quote = (
        regex.sub(r"(?<=\w )N(?:ot|ever)\b", "", text) for text in (link.statement, link.quote)
    )  # names
    quote_clauses = _CLAUSE_BOUNDARY.split(quote)
    for clause in _CLAUSE_BOUNDARY.split(statement):
        terms = evidence.get_content_terms(clause)
        coverages = [evidence.compute_coverage(terms, quote_clause) for quote_clause in quote_clauses]
        closest_clauses = [
            text for text, value in zip(quote_clauses, coverages, strict=True) if value == max(coverages)
        ]
        if bool(_NEGATION.search(clause)) not in {bool(_NEGATION.search(text)) for text in closest_clauses}:
            return False
    return True


def _has_reference(text: str, link: ChainLink, allow_abbreviations: bool = True) -> bool:
    """Match a name of `link`, or an abbreviation of it: "Fitzpatrick", "YC", or "Bowie" for "Bowie, Maryland"."""
    name = link.names[0].partition(",")[0]
    words = regex.findall(r"\b\p{Lu}\w*", name)
    abbreviations = [name, words[-1], "".join(word[0] for word in words)] if len(words) > 1 else [name]
    return mentions_entity(text, link) or (
        allow_abbreviations
        and any(regex.search(rf"\b{regex.escape(form)}\b", text) for form in abbreviations if len(form) > 1)
    )
