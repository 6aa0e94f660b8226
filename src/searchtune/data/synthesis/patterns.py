"""Rules that turn English documentation into questions, each answered by sentences of the same section."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import takewhile

from searchtune.data.synthesis.drafts import Kind
from searchtune.data.synthesis.evidence import compute_coverage, get_content_terms
from searchtune.data.synthesis.sections import Paragraph, Section, parse_sections, split_title

MAX_QUESTION_WORDS = 24
MAX_ANSWER_WORDS = 70
MAX_SENTENCE_WORDS = 45
MAX_STEPS = 5
MAX_COMMAND_WORDS = 12
MIN_QUESTION_TERMS = 3

_AUXILIARY = r"(?:is|are|can|must|should|will|does|do)"
_IDENTIFIER = r"(?:[A-Za-z][A-Za-z\d]*(?:_[A-Za-z\d]+)+|--[a-z][\w-]+)"
_TERM_HEADING = re.compile(rf"({_IDENTIFIER})|([\w.-]{{2,60}}) \((?P<type>[a-z ]{{3,20}})\)")
# Words that refer to text which the asker has not seen, and characters of code or tables.
_CONTEXT_DEPENDENT = re.compile(
    r"\b(?:this|these|those|such|above|below|following|previous|preceding|here|then|also|either|both|same|other|"
    r"another|again|instead|however|still|latter|former|examples?|tutorial|section|table \d|steps?|its?|they|them|"
    r"their|we|our|us|so|too|now|just|simply|even|therefore|thus|otherwise|as well|more|many|various|several|some|"
    r"certain|very|named|called|syntax|new[a-z]+|my\w+|second|first)\b|[|{}<>=;:\[\]()\u2026]",
    re.IGNORECASE,
)
_NON_SUBJECT = re.compile(
    r"(?:If|When|While|Where|For|To|In|On|At|By|With|Without|As|After|Before|Although|Because|Since|But|And|Or|Note|"
    r"There|That|Whether|What|Which|How|Only|No|Not|None|One|Each|Some|Any|All|Most|Many|Once|Unless|Make|Ensure|Use|See|"
    r"Default|\w+ly)\b"
)
_SUBJECT = r"(?P<subject>(?:[\w./-]+ ){0,4}?[\w./-]+)"
_CLAUSE_END = re.compile(r",| (?:but|because|since|so|unless|although|except|which|as long as|such as) | \(| \u2014 ")
_VERB_OPENING = re.compile(
    r"(?:Specifie|Set|Control|Determine|Enable|Disable|Cause|Allow|Define|Return|Report|Limit|Log|Force|Show|Select)s "
)
_POINTER = re.compile(
    r"\b(?:see|refer to|for more|learn more|check out|go through|wonder|as follows|following)\b", re.IGNORECASE
)
_FAQ_OPENING = re.compile(rf"(?:What|Why|How|When|Where|Which|Who|I|My|(?i:{_AUXILIARY}))\b")
_PROBLEM = re.compile(
    r"\b(?:fail\w*|errors?|cannot|can't|unable|stuck|lost|lose|forg[eo]t|slow|crash\w*|corrupt\w*|runs? out|times? out|"
    r"(?:does|do|is|are|wo)(?: not|n't))\b"
)
_COMPARISON_CUE = re.compile(r"\bdiffer(?:ences?|s)?\b|\bdifferent from|\bcompare|\bversus\b")
_CAUSE_HEADING = re.compile(r"Why it.s happening|(?:Root |Possible )?[Cc]auses?")
_REMEDY_HEADING = re.compile(r"How to fix it|Solution|Resolution|Workaround")
_ADVICE = (
    r"(?:you (?:can|must|should|need to) )?(?:use|run|set|click|select|specify|add|call|pass|create|edit|open|go|"
    r"contact|check|try|verify|make sure|ensure|restart|increase|reduce|delete|remove|update|enable|disable|write|"
    r"submit|send|enter|choose|install|include|ask|fill)\b"
)
_CAPABILITY_CUE = re.compile(r" (?:can|possible|must|need|have to|support|allow|requir|enabled|available)")
_FIRST_PERSON = {"you are": "I am", "you're": "I am", "yourself": "myself", "your": "my", "you": "I"}


@dataclass(frozen=True)
class Candidate:
    kind: Kind
    question: str
    quotes: Sequence[str]
    answer: str
    subject: str = ""
    """The term that the question defines, if any."""


@lru_cache(maxsize=50_000)
def extract_candidates(title: str, text: str) -> list[Candidate]:
    """Return every question that the rules find in a passage."""
    sections = parse_sections(title, text)
    candidates: list[Candidate] = []
    for index, section in enumerate(sections):
        candidates += _match_faq(section, sections[index + 1 : index + 4])
        candidates += _match_defined_term(section)
        rule_candidates = list(_match_procedures(section))
        for sentence in filter(_is_complete_sentence, section.sentences):
            rule_candidates += _match_definition(sentence, f"{title} {section.heading}")
            for match_rule in _SENTENCE_RULES:
                rule_candidates += filter(_is_specific, match_rule(sentence))
        candidates += (_add_topic(item, title) for item in rule_candidates if _is_self_contained(item))
    return [
        candidate
        for candidate in candidates
        if len(candidate.question.split()) <= MAX_QUESTION_WORDS and len(candidate.answer.split()) <= MAX_ANSWER_WORDS
    ]


def _match_faq(section: Section, next_sections: Sequence[Section]) -> Iterator[Candidate]:
    """A heading that is a question. A troubleshooting entry answers it under headings for the cause and remedy."""
    question = section.heading
    if not (question.endswith("?") and _FAQ_OPENING.match(question) and len(get_content_terms(question)) >= 2):
        return
    if re.search(r"\b(?:this|these|next|we|you|your)\b|happening", question):
        return
    diagnoses = [
        other
        for other in takewhile(lambda other: not other.heading.endswith("?"), next_sections)
        if _CAUSE_HEADING.fullmatch(other.heading) or _REMEDY_HEADING.fullmatch(other.heading)
    ]
    is_problem = bool(_PROBLEM.search(question))
    if diagnoses:
        quotes = [sentence for other in diagnoses for sentence in _get_opening_sentences(other, 1)]
    elif _COMPARISON_CUE.search(question):
        # The opening sentences often describe only one side, so the answer is the whole section or nothing.
        quotes = [sentence for sentence in section.sentences if not _POINTER.search(sentence)]
        quotes = quotes if len(quotes) > 1 and all(map(_is_complete_sentence, quotes)) else []
    else:
        # Without a cause, the text under a troubleshooting heading only repeats the symptom.
        quotes = [] if is_problem and question.startswith("Why") else _get_opening_sentences(section, 2)
    answer = " ".join(quotes)
    if len(answer.split()) < 6:
        return
    if diagnoses or is_problem:
        kind = Kind.TROUBLESHOOTING
    elif re.match(r"(?:Yes|No)[.,]", answer):
        kind = Kind.YES_NO
    elif _COMPARISON_CUE.search(question):
        kind = Kind.COMPARISON
    elif re.match(r"How (?:do|can) I", question):
        kind = Kind.HOW_TO
    else:
        kind = Kind.WHY if question.startswith("Why") else Kind.FACT
    yield Candidate(kind, question, quotes, answer)


def _match_defined_term(section: Section) -> Iterator[Candidate]:
    """A heading that names a setting or an option, followed by its description and its default."""
    if not ((heading := _TERM_HEADING.fullmatch(section.heading)) and section.sentences):
        return
    term = heading[1] or heading[2]
    description = section.sentences[0]
    if _VERB_OPENING.match(description) and _is_complete_sentence(description):
        predicate = _lowercase_first(description)
        answer = f"{term} {predicate}"
        yield Candidate(Kind.FACT, f"What does {term} do?", [description], answer, term)
        purpose = re.sub(r"^(?:sets|enables or disables) ", "controls ", _get_first_clause(predicate))
        reverse = Candidate(Kind.FACT, f"Which setting {purpose}?", [description], answer)
        if heading["type"] and _is_self_contained(reverse) and len(get_content_terms(purpose)) > MIN_QUESTION_TERMS:
            yield reverse
    for sentence in filter(_is_complete_sentence, section.sentences):
        if default := re.match(r"The default (?:value |setting )?(is .+)", sentence):
            answer = f"The default for {term} {default[1]}"
            yield Candidate(Kind.FACT, f"What is the default for {term}?", [sentence], answer)
        elif restriction := re.fullmatch(r"This \w+ (can only be set at (\w+) start\.)", sentence):
            question = f"Can I change {term} without restarting the {restriction[2]}?"
            yield Candidate(Kind.YES_NO, question, [sentence], f"No. {term} {restriction[1]}")


def _match_procedures(section: Section) -> Iterator[Candidate]:
    """A goal ("To export a table:") or a gerund heading, followed by numbered steps or a command."""
    for index, paragraph in enumerate(section.paragraphs):
        lead = "".join(paragraph.sentences[-1:])
        goal = re.fullmatch(rf"To ([a-z][^,:]+)(?:, (?:{_ADVICE}|complete|follow|do)[^,:]*)?:", lead)
        following = section.paragraphs[index + 1 :]
        if not (goal and following) or paragraph.is_code or paragraph.step_number:
            continue
        question = f"How do I {_to_first_person(goal[1])}?"
        if following[0].is_code and _is_general_command(following[0].text, goal[1]):
            answer = f"{lead} {following[0].text}"
            yield from filter(_is_specific, [Candidate(Kind.HOW_TO, question, [lead, following[0].text], answer)])
        elif steps := _get_steps(following):
            yield Candidate(Kind.HOW_TO, question, steps, " ".join(steps))
    if re.match(r"[A-Z][a-z]+ing \w+ \w", section.heading) and (steps := _get_steps(section.paragraphs)):
        question = f"What are the steps for {_to_first_person(_lowercase_first(section.heading))}?"
        yield Candidate(Kind.HOW_TO, question, steps, " ".join(steps))


def _match_definition(sentence: str, headings: str) -> Iterator[Candidate]:
    """A sentence that defines a term of its headings: "X is a ...", or "The X command is used to ..."."""
    match = re.match(rf"{_SUBJECT} (?P<verb>is|are) (?:an? |the process |(?P<use>used (?:to|for) ))", sentence)
    if not match or _NON_SUBJECT.match(sentence) or len(sentence.split()) < 9:
        return
    subject = match["subject"]
    name = re.sub(r"^(?:The|An?) | (?:command|function|module|type|view|catalog|utility|service)$", "", subject)
    if compute_coverage(get_content_terms(name), headings) == 1:
        subject = _lowercase_subject(subject)
        question = f"What {match['verb']} {subject}{' used for' if match['use'] else ''}?"
        yield Candidate(Kind.FACT, question, [sentence], sentence, subject)


def _match_limit(sentence: str) -> Iterator[Candidate]:
    pattern = r"The ((?:default|maximum|minimum|recommended) [\w ./-]+? (?:of|for|per|in) [\w ./-]+?) is (?=\S*\d)"
    if match := re.match(pattern, sentence):
        yield Candidate(Kind.FACT, f"What is the {_to_first_person(match[1])}?", [sentence], sentence)


def _match_instruction(sentence: str) -> Iterator[Candidate]:
    match = re.match(rf"(?:To|If you (?:want|need|wish) to) ([a-z][^,]+), {_ADVICE}", sentence) or re.match(
        r"You can ([a-z][^,]+?) by \w+ing ", sentence
    )
    if match and not _POINTER.search(sentence) and not re.match(r"(?:be|learn|find out|avoid|ensure)\b", match[1]):
        yield Candidate(Kind.HOW_TO, f"How do I {_to_first_person(match[1])}?", [sentence], sentence)


def _match_remedy(sentence: str) -> Iterator[Candidate]:
    match = re.match(rf"If ([^,]+), (?:then )?{_ADVICE}", sentence)
    if match and _PROBLEM.search(match[1]) and not re.search(r"\b(?:want|need|wish|already)\b", match[1]):
        yield Candidate(
            Kind.TROUBLESHOOTING, f"What should I do if {_to_first_person(match[1])}?", [sentence], sentence
        )


def _match_reason(sentence: str) -> Iterator[Candidate]:
    claim = re.match(r"([^,]+?),? (?:because|since|so that) (?:\S+ ){3}", sentence)
    if claim and (inversion := _invert_clause(claim[1])):
        auxiliary, subject, is_negated, predicate = inversion
        if is_negated:
            auxiliary = {"can": "can't", "will": "won't"}.get(auxiliary, f"{auxiliary}n't")
        yield Candidate(Kind.WHY, f"Why {auxiliary} {subject} {predicate}?", [sentence], sentence)


def _match_capability(sentence: str) -> Iterator[Candidate]:
    """A statement of what is possible, required or supported. Its negation makes the answer no."""
    if not _CAPABILITY_CUE.search(sentence):  # most sentences fail this fast test
        return
    clause = _get_first_clause(sentence)
    if match := re.fullmatch(r"It is (not )?possible to (.+)", clause):
        question, is_negated = f"Is it possible to {_to_first_person(match[2])}?", bool(match[1])
    elif match := re.fullmatch(r"You (?:must|(do not |don't )?(?:need|have) to) (?!not )(.+)", clause):
        question, is_negated = f"Do I have to {_to_first_person(match[2])}?", bool(match[1])
    elif inversion := _invert_clause(clause):
        auxiliary, subject, is_negated, predicate = inversion
        is_capability = auxiliary == "can" or re.match(r"(?:support|allow|requir|enabled|available)", predicate)
        if not is_capability:
            return
        question = f"{auxiliary.capitalize()} {subject} {predicate}?"
    else:
        return
    if not re.search(r"\b(?:not|no|only|never|\w+n't)\b", question) and not _POINTER.search(sentence):
        yield Candidate(Kind.YES_NO, question, [sentence], f"{'No' if is_negated else 'Yes'}. {sentence}")


_SENTENCE_RULES: tuple[Callable[[str], Iterator[Candidate]], ...] = (
    _match_limit,
    _match_instruction,
    _match_remedy,
    _match_reason,
    _match_capability,
)


def _invert_clause(clause: str) -> tuple[str, str, bool, str] | None:
    """Parse "SUBJECT AUXILIARY [not] PREDICATE" as (auxiliary, subject, is_negated, predicate), in first person."""
    clause = re.sub(r"\bcan(?:not|['\u2019]t)\b", "can not", clause)
    clause = re.sub(r"\b(is|are|does|do)n['\u2019]t\b", r"\1 not", clause)
    match = re.fullmatch(rf"{_SUBJECT} (?P<auxiliary>{_AUXILIARY}) (?P<negation>not )?(?P<predicate>.+)", clause)
    if not match or _NON_SUBJECT.match(clause) or re.search(r" (?:that|which|you|if|when|to)\b", match["subject"]):
        return None
    subject = _to_first_person(_lowercase_subject(match["subject"]))
    if subject == "I" and match["auxiliary"] == "are":
        return None
    return match["auxiliary"], subject, bool(match["negation"]), _to_first_person(match["predicate"])


def _is_general_command(code: str, goal: str) -> bool:
    """Whether `code` is one short command. If `goal` shares a word with it, that word is a name from an example."""
    is_one_command = 0 < len(code.split()) <= MAX_COMMAND_WORDS and len(re.findall(r"\$ |; ", code)) < 2
    return is_one_command and set(re.findall(r"\w{3,}", code)).isdisjoint(re.findall(r"\b[a-z]\w+", goal))


def _get_steps(paragraphs: Sequence[Paragraph]) -> list[str]:
    """Return each step's first sentence, or [] unless there is one short, complete list."""
    steps = [paragraph for paragraph in paragraphs if paragraph.step_number]
    sentences = [sentence for step in steps for sentence in step.sentences[:1]]
    is_one_list = [step.step_number for step in steps] == list(range(1, len(steps) + 1))
    has_only_sentences = all(sentence.endswith(".") and not _POINTER.search(sentence) for sentence in sentences)
    return sentences if is_one_list and has_only_sentences and 2 <= len(steps) <= MAX_STEPS else []


def _get_opening_sentences(section: Section, count: int) -> list[str]:
    """Return up to `count` leading sentences of the first paragraph, up to one that only points elsewhere."""
    sentences = section.paragraphs[0].sentences[:count] if section.paragraphs else []
    return list(takewhile(lambda text: _is_complete_sentence(text) and not _POINTER.search(text), sentences))


def _is_complete_sentence(sentence: str) -> bool:
    is_balanced = sentence.count("(") == sentence.count(")")
    has_markup = bool(re.search(r"[|{}\[\]<]", sentence))
    return sentence.endswith(".") and len(sentence.split()) <= MAX_SENTENCE_WORDS and is_balanced and not has_markup


def _is_self_contained(candidate: Candidate) -> bool:
    return not _CONTEXT_DEPENDENT.search(re.sub(r"^Is it |^What are the steps ", "", candidate.question))


def _is_specific(candidate: Candidate) -> bool:
    return len(get_content_terms(candidate.question)) >= MIN_QUESTION_TERMS


def _add_topic(candidate: Candidate, title: str) -> Candidate:
    """Prefix a question that names nothing with its document's name, if that is a command or another identifier."""
    matches = (
        re.fullmatch(rf"({_IDENTIFIER}|[A-Z]{{3,}}(?: [A-Z]+)*)(?: \(.*\))?", text) for text in split_title(title)
    )
    topic = next((match[1] for match in matches if match), "")
    if not topic or candidate.subject or re.search(r"_|[A-Z]{3}", candidate.question):
        return candidate
    question = f"With {topic}, {_lowercase_first(candidate.question)}"
    return Candidate(candidate.kind, question, candidate.quotes, candidate.answer)


def _get_first_clause(sentence: str) -> str:
    """Return "" if the clause may continue after a comma or parentheses, since it would then be truncated."""
    clause = _CLAUSE_END.split(sentence.removesuffix("."))[0]
    continues_list = re.match(
        r", (?!but|because|since|so|unless|although|which|such)| \(.*\) ", sentence[len(clause) :]
    )
    return "" if continues_list else clause


def _lowercase_subject(subject: str) -> str:
    """Lowercase the first word, unless it may be a name: its case is irregular, or the next word is capitalized."""
    is_common_word = re.match(r"(?:The|An?|You|Your)\b|[A-Z][a-z]+(?:s$| [a-z])", subject)
    return _lowercase_first(subject) if is_common_word else subject


def _lowercase_first(text: str) -> str:
    return text[:1].lower() + text[1:]


def _to_first_person(text: str) -> str:
    text = re.sub(r"\b(to|for|with|by|lets?|allows?|gives?) you\b", r"\1 me", text)
    return re.sub(rf"\b(?:{'|'.join(_FIRST_PERSON)})\b", lambda match: _FIRST_PERSON[match[0]], text)
