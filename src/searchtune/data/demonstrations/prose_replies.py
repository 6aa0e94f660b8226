"""The scripted teacher's prose: sentences from the results that were shown, each followed by its citation."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from searchtune.data.synthesis.evidence import compute_coverage, extract_terms, get_content_terms
from searchtune.data.synthesis.sections import parse_sections, split_sentences, strip_markup
from searchtune.rewards.graders.citations import CITATION_MARKER
from searchtune.types import Row, SearchResult
from searchtune.utils.text import contains_phrase, is_yes_or_no

NO_SEARCH_REFUSAL = "I cannot search the documentation now, so I don't know."
MIN_PARAPHRASE_COVERAGE = 0.5
MIN_CLOSEST_COVERAGE = 0.3
CLOSEST_WORD_COUNTS = range(6, 36)
_POLARITY = re.compile(r"(Yes|No)[.,] +")
_INDIRECT_QUESTIONS = (
    (r"How (?:do|can) I ([^,]+)\?", r"how to \1"),
    (r"Can I ([^,]+)\?", r"whether you can \1"),
    (r"Is it possible ([^,]+)\?", r"whether it is possible \1"),
    (r"What does (\S+) do\?", r"what \1 does"),
    (r"What is (the (?:default|difference) [^,]+)\?", r"what \1 is"),
)


@dataclass(frozen=True)
class ShownSentence:
    text: str
    passage_id: str
    rank: int | None
    """None if results are not numbered, or if the user supplied the passage."""
    heading: str = ""
    """The title and heading that are shown with the sentence."""

    def append_citation(self, text: str) -> str:
        """Return `text` as a sentence that ends with this sentence's citation."""
        return f"{text.removesuffix('.')} [{self.rank}]." if self.rank else f"{text.removesuffix('.')}."


def list_shown_sentences(passage: SearchResult, shown_text: str, rank: int | None) -> list[ShownSentence]:
    """Return the sentences of `passage` that `shown_text` contains whole. A lead-in is joined to its command."""
    shown_text = strip_markup(shown_text)
    sentences: list[ShownSentence] = []
    for section in parse_sections(passage.title, passage.text):
        heading = " ".join([passage.title, section.heading if section.heading in shown_text else ""])
        previous_text = ""
        for paragraph in section.paragraphs:
            for text in paragraph.sentences:
                is_usable = bool(text) and text in shown_text and not CITATION_MARKER.search(text)
                if is_usable and not paragraph.is_code:
                    sentences.append(ShownSentence(text, passage.id, rank, heading))
                elif is_usable and previous_text.endswith(":"):
                    sentences.append(ShownSentence(f"{previous_text} {text}", passage.id, rank, heading))
                previous_text = text if is_usable else ""
    return sentences


def write_answer(
    answer: str, sentences: Sequence[ShownSentence], gold_ids: Collection[str], rubrics: list[Row], allow_gaps: bool
) -> str:
    """Return cited prose that states `answer`, or "" if `sentences` do not.

    With `allow_gaps`, parts of a long `answer` that no sentence supports are omitted."""
    polarity = _POLARITY.match(answer)
    opening = f"{polarity[1]}. " if polarity else ""
    statements = split_sentences(strip_markup(answer[polarity.end() if polarity else 0 :]))
    cited_statements = [_cite_statement(statement, sentences, gold_ids) for statement in statements]
    if not any(cited_statements) or not (allow_gaps or all(cited_statements)):
        return ""
    return _join_sentences(opening, list(dict.fromkeys(filter(None, cited_statements))), rubrics)


def write_short_answer(answer: str, question: str, sentences: Sequence[ShownSentence], rubrics: list[Row]) -> str:
    """Return the best of the gold `sentences` from each passage, or "" if they lack `answer`, a phrase or yes or no."""
    question_terms = get_content_terms(question)
    ranked_sentences = sorted(
        sentences,
        key=lambda sentence: (contains_phrase(sentence.text, answer), compute_coverage(question_terms, sentence.text)),
    )
    best_sentences = list({sentence.passage_id: sentence for sentence in ranked_sentences}.values())
    has_answer = is_yes_or_no(answer) or any(contains_phrase(sentence.text, answer) for sentence in best_sentences)
    if not (best_sentences and has_answer):
        return ""
    opening = f"{answer.strip('. ').capitalize()}. " if is_yes_or_no(answer) else ""
    return _join_sentences(opening, [sentence.append_citation(sentence.text) for sentence in best_sentences], rubrics)


def write_refusal(question: str, sentences: Sequence[ShownSentence]) -> str:
    """Decline to answer, and quote the sentence that is closest to `question`, unless none is related."""
    refusal = "The documentation does not answer this."
    for pattern, template in _INDIRECT_QUESTIONS:
        if (match := re.fullmatch(pattern, question)) and not re.search(r"\b(?:I|me|myself)\b", match[1]):
            topic = re.sub(r"\bmy\b", "your", match.expand(template))
            refusal = f"The documentation does not say {topic}."
    question_terms = get_content_terms(question)
    coverages = {
        sentence: compute_coverage(question_terms, sentence.text)
        for sentence in sentences
        if sentence.text.endswith(".") and len(sentence.text.split()) in CLOSEST_WORD_COUNTS
    }
    closest = max(coverages, key=coverages.__getitem__, default=None)
    if not closest or coverages[closest] < MIN_CLOSEST_COVERAGE:
        return refusal
    return f"{refusal} The closest passage says: {closest.append_citation(closest.text)}"


def _cite_statement(statement: str, sentences: Sequence[ShownSentence], gold_ids: Collection[str]) -> str:
    """Cite `statement` itself if a result has all of its terms, or else the gold sentence that it paraphrases."""
    terms = get_content_terms(statement)
    gold_sentences = [sentence for sentence in sentences if sentence.passage_id in gold_ids]
    for sentence in gold_sentences:
        if extract_terms(statement) <= extract_terms(f"{sentence.heading} {sentence.text} for"):  # "the default for"
            return sentence.append_citation(statement)
    for sentence in sentences:  # a copy of the gold passage
        if sentence.text == statement and len(terms) > 3:
            return sentence.append_citation(statement)
    closest = max(gold_sentences, key=lambda sentence: compute_coverage(terms, sentence.text), default=None)
    if closest and compute_coverage(terms, closest.text) >= MIN_PARAPHRASE_COVERAGE:
        return closest.append_citation(closest.text)
    return ""


def _join_sentences(opening: str, sentences: list[str], rubrics: list[Row]) -> str:
    list_rubric = next((rubric for rubric in rubrics if rubric["type"] == "list" and rubric.get("max") != 0), None)
    if not list_rubric:
        return opening + " ".join(sentences)
    markers = (f"{number}." if list_rubric.get("numbered") else "-" for number in range(1, len(sentences) + 1))
    return "\n".join([opening.strip(), *map("{} {}".format, markers, sentences)]).strip()
