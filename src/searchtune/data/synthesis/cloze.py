"""Cloze and how-to questions extracted from one passage, for documents that are not about named entities."""

import re
from collections.abc import Iterator
from random import Random

import regex

from searchtune.data.synthesis.drafts import ChainLink, QuestionDraft
from searchtune.data.synthesis.fact_extraction import DATE, NAME, split_sentences
from searchtune.search.index.local_search import Index
from searchtune.search.index.tokenizer import extract_query_terms
from searchtune.types import Row, SearchResult
from searchtune.utils.text import contains_phrase

BLANK = "____"
MAX_STEPS = 6
_VALUE = regex.compile(rf"(?<=\b\p{{Ll}}+ )(?:{DATE}|\d+(?:[.,:]\d+)*+%?|{NAME})(?=[.,;]?(?: |$))")
_STEP = re.compile(r"(?:^|(?<=[.:] ))[ \t]*(?:Step )?(\d\d?)[.):] +(.+?)(?= (?:Step )?\d\d?[.):] |$)", re.MULTILINE)
_HOW_TO_TITLE = re.compile(r"how (?:to|do i|can i) (.+?)\??", re.IGNORECASE)


def generate_cloze_drafts(passage: SearchResult, index: Index, rng: Random) -> Iterator[QuestionDraft]:
    """Yield questions that mask one name, date or number in a sentence of `passage`."""
    sentences = [sentence for sentence in split_sentences(passage.text) if 6 <= len(sentence.split()) <= 35]
    title_terms = set(extract_query_terms(passage.title))
    for sentence in rng.sample(sentences, len(sentences)):
        values = [match for match in _VALUE.finditer(sentence) if not set(extract_query_terms(match[0])) <= title_terms]
        if not values:
            continue
        value = rng.choice(values)
        masked_sentence = f"{sentence[: value.start()]}{BLANK}{sentence[value.end() :]}"
        similar_passages = index.search_all_terms(f"{passage.title} {masked_sentence}", 5)
        conflicts = [result.id for result in similar_passages if not contains_phrase(result.text, value[0])]
        topic = f"{passage.title}: what" if passage.title else "What"
        link = ChainLink(value[0], sentence, passage, sentence)
        yield QuestionDraft(f'{topic} fills the blank in "{masked_sentence}"?', [link], conflicts=conflicts)


def build_how_to_draft(passage: SearchResult, index: Index) -> QuestionDraft | None:
    """Build a question from a titled passage with numbered steps. Its rubrics require each step's rarest word."""
    steps = list(_STEP.finditer(passage.text))
    if not passage.title or len(steps) < 2 or [int(step[1]) for step in steps] != list(range(1, len(steps) + 1)):
        return None
    goal = _HOW_TO_TITLE.fullmatch(passage.title)
    question = (
        f"How do I {goal[1]}? List the steps." if goal else f'What are the steps for "{passage.title}"? List them.'
    )
    keywords: dict[str, str] = {}
    for step in steps[:MAX_STEPS]:
        words = [word for word in re.findall(r"\b[^\W\d_]{4,}\b", step[2]) if not contains_phrase(question, word)]
        if words:
            keywords[min(words, key=lambda word: (index.get_document_frequency(word), -len(word)))] = step[2]
    if len(keywords) < 2:
        return None
    rubrics: list[Row] = [{"type": "contains", "text": word, "whole_word": False} for word in keywords]
    # These two rubrics reject a response that consists of the keywords only.
    rubrics += [{"type": "list", "min": len(keywords)}, {"type": "length", "min": 3 * len(keywords)}]
    chain = [ChainLink(passage.title, step, passage, step) for step in keywords.values()]
    conflicts = [
        result.id for result in index.search_all_terms(passage.title, 5, ["title"]) if _is_other_guide(result, passage)
    ]
    return QuestionDraft(question, chain, rubrics=rubrics, conflicts=conflicts)


def _is_other_guide(other: SearchResult, passage: SearchResult) -> bool:
    return other.title == passage.title and other.text != passage.text and _STEP.search(other.text) is not None
