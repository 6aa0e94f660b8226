"""The `prose` grader: finds a gold answer's terms in free text, in order, and not inside a longer name or number.
benchmarks/grader_agreement.py measures its agreement with human labels. key_terms.py handles sentence-long answers.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from itertools import islice

from searchtune.rewards.graders.citations import CITATION_MARKER
from searchtune.rewards.graders.exact_match import extract_final_answer, has_answer_marker, is_exact_match
from searchtune.rewards.graders.key_terms import YES_OR_NO, grade_key_terms, is_sentence
from searchtune.rewards.graders.refusals import (
    SOURCE_NOUN,
    is_refusal,
    opens_with_refusal,
    remove_pointers,
    remove_refusals,
)
from searchtune.rewards.graders.tokenizer import MONTHS, SCALES, Token, get_terms, is_number, tokenize
from searchtune.types import Grade, Task, Verdict
from searchtune.utils.text import is_yes_or_no

STOPWORDS = frozenset(
    get_terms(
        "the a an of in on at to by for from with and or is are was were be been it its as that this his her their "
        "your our about around approximately roughly between during near until since into"
    )
)
NEGATIONS = frozenset(
    get_terms("no not non never neither nor without cannot isn't wasn't aren't weren't don't doesn't")
)
_DIRECTIONS = frozenset(get_terms("to from since until"))
_UNITS = frozenset(
    get_terms(
        "millisecond seconds minute hour day week month year percent degree dollar pound euro yen cent mile km meter "
        "cm mm foot inch kg gram mg ton liter byte kb mb gb tb am pm bc ad"
    )
)
# Capitalized words that do not change what a name refers to: on either side of it, and before it only.
_DESCRIPTORS = STOPWORDS.union(get_terms("mount lake river ocean sea island mountain desert valley"))
_TITLES = "Dr|Mr|Mrs|Ms|Sir|Dame|Lord|King|Queen|Pope|President|Minister|Justice|General|Senator|Captain|Professor"
_PREFIX = re.compile(f"{_TITLES}|Use|Try|Run|Set|Click|Select|Probably")
_QUALIFIER = re.compile(r"(?:North|South|East|West)(?:ern)?|New|Old|Upper|Lower|Central|Greater")
_JOINERS = ("", " ", "-", "\u2013")  # separators that keep two tokens in one name or number
_PARENTHESES = re.compile(r"\s?\([^()]*\)")
_LIST_SEPARATOR = re.compile(r"(?<!\d)[,;] (?:and )?| and |(?<=[a-z]{3})\. ")
_TITLE = re.compile(rf"^.*\b(?:{_TITLES})\.? (?=\S+ \S)")
_DESCRIBED_NAME = re.compile(r"(?:\S+ )*?([a-z-]{3,}) (?:the )?([A-Z][\w.'-]*(?: [A-Z][\w.'-]*)*)")


MAX_CHARS = 20_000
MAX_GOLD_CHARS = 500  # a longer gold answer requires an exact match, unless it is a sentence
MAX_MENTIONS = 8  # per phrase; without a limit, a repetitive response takes quadratic time

_SENTENCE_END = re.compile(r"(?<=[^\s.]{2}[.!?])(?<!\b[A-Z][a-z]\.)\s+(?=[^a-z\d])|(?<=[\u3002\uff01\uff1f])|\n\s*\n")
_ITEM_END = re.compile(r"[,;]\s+(?:and |or )?|,(?=[^\W\d])|\s(?:or|and|/)\s|\n|[\uff0c\u3001]")
_DATE_COMMA = re.compile(r"(\b\d\d?(?:st|nd|rd|th)?),(?=\s+\d{4}\b)")
_BULLET = re.compile(r"^[ \t]*(?:[-*\u2022]|\d+[.)])\s+|^-(?=[A-Z][a-z]{2})", re.MULTILINE)
_MISSING_SPACE = re.compile(r"(?<=[a-z]{2})(?=[A-Z])")  # where markup was stripped
# These four patterns match normalized terms, not raw text.
_DENIED_BEFORE = re.compile(
    rf"(?:\b(?:{'|'.join(NEGATIONS)})(?: (?!but|onli|just|doubt)\w+)?|rather than|不 是|并 非)$"
)
_DENIED_AFTER = re.compile(r"(?:(?:is|was|are|were) (?:not|wrong|incorrect)|isnt|wasnt)\b|不 是|で は (?:な|あ り ま)")
_OR_BEFORE = re.compile(r"(?:\bor(?: mayb| perhap| possibl)?|或(?: 者)?|还 是)$")
_OR_AFTER = re.compile(r"or\b|或|还 是")
_ASKS_FOR_SEVERAL = re.compile(r"\b(?:are|were|list|all|names|(?:what|which) (?:\w+ )?(?!was|does|has)\w+[^\Wsui]s)\b")
_PERSON_QUESTION = re.compile(
    r"(?i)\b(?:who|(?:what|which) (?:\w+ )?(?:person|president|author|actor|actress|singer|player)\b)"
)
_CHOICE = re.compile(r"(?:.*[,:?] )?(.+?),? or (.+)", re.DOTALL)


class ProseGrader:
    name = "a gold answer stated in the reply, or in its marked final answer, but not denied or one of several guesses"

    async def grade(self, task: Task, response: str) -> Verdict:
        keywords = [keyword for rubric in task.rubrics for keyword in rubric.get("keywords", [])]
        return grade_prose(task.question if task.messages else "", task.answers, response, keywords)


def grade_prose(question: str, answers: Sequence[str], response: str, keywords: Sequence[str] = ()) -> Verdict:
    """A response that has all `keywords` needs no other term of a sentence-long gold answer."""
    if is_exact_match(answers, response):
        return Verdict(Grade.CORRECT, "is a gold answer")
    text = extract_final_answer(response)[:MAX_CHARS]
    if has_answer_marker(text) and not is_exact_match([text.splitlines()[0]], text):
        return Verdict(Grade.INCORRECT, "gives more than one final answer")
    uncited = CITATION_MARKER.sub(
        lambda marker: marker[0] if any(marker[0] in gold for gold in answers) else " ", remove_pointers(text)
    )
    claims = remove_refusals(_BULLET.sub("", uncited))
    # A response that both refuses and answers would otherwise be correct whether or not the task is answerable.
    verdicts = [
        verdict
        for gold in answers
        if is_sentence(gold) and (opens_with_refusal(gold) or not opens_with_refusal(text))
        if (verdict := grade_key_terms(question, gold[:MAX_CHARS], claims, keywords))
    ]
    answers = [gold for gold in answers if len(gold) <= MAX_GOLD_CHARS and not is_sentence(gold)]
    for variant in dict.fromkeys([claims, _MISSING_SPACE.sub(" ", claims)]):
        sentences = [sentence for sentence in _SENTENCE_END.split(variant) if get_terms(sentence)]
        grader = _MentionGrader(question, answers, sentences)
        verdicts += [verdict for gold in answers for verdict in grader.grade_mentions(gold)]
    if verdicts:
        return next((verdict for verdict in verdicts if verdict.grade is Grade.CORRECT), verdicts[0])
    if is_refusal(text, question):
        return Verdict(Grade.ABSTAINED, "declines to answer")
    return Verdict(Grade.INCORRECT, "states no gold answer")


@dataclass(frozen=True)
class _MentionGrader:
    question: str
    answers: Sequence[str]
    sentences: list[str]

    def grade_mentions(self, gold: str) -> Iterator[Verdict]:
        """Yield a verdict for each variant of `gold` that `sentences` mention."""
        if is_yes_or_no(gold):
            if (opening := YES_OR_NO.match(" ".join(self.sentences))) and get_terms(opening[1]) == get_terms(gold):
                yield Verdict(Grade.CORRECT, f"opens with {gold!r}")
            return
        short_form = get_terms(_get_short_form(gold))
        question_terms = set(get_terms(self.question))
        if (
            short_form
            and [short_form] == list(map(get_terms, self.sentences))
            and not set(short_form) <= question_terms
        ):
            yield Verdict(Grade.CORRECT, f"is short for {gold!r}")
        for variant in _list_variants(gold, self.question):
            mentions = [list(islice(self._check_mentions(phrase, gold), MAX_MENTIONS)) for phrase in variant]
            if all(mentions):
                error = next((errors[0] for errors in mentions if all(errors)), None)
                yield Verdict(Grade.INCORRECT if error else Grade.CORRECT, f"{error or 'states'} {gold!r}")

    def _check_mentions(self, phrase: str, gold: str) -> Iterator[str]:
        """For each mention of `phrase`, yield the reason to reject it, or an empty string to accept it."""
        for sentence in self.sentences:
            tokens = tokenize(sentence)
            for start, end in _find_spans(phrase, tokens, self.question):
                before = _join_clause_before(tokens, start)
                after = " ".join(token.term for token in tokens[end : end + 6])
                if sentence.rstrip().endswith(("?", "\uff1f")) and len(tokens) > end - start + 2:
                    yield "only asks about"
                elif _DENIED_BEFORE.search(before) or _DENIED_AFTER.match(after):
                    yield "denies"
                elif _is_extended(phrase, tokens, start, end, self.question, self.answers):
                    yield "gives a longer name or another unit than"
                elif self._has_incorrect_date([token.term for token in tokens[max(0, start - 2) : end]]):
                    yield "gives a wrong day or month for"
                elif self._has_multiple_guesses(
                    sentence, gold, bool(_OR_BEFORE.search(before) or _OR_AFTER.match(after))
                ):
                    yield "guesses at others besides"
                else:
                    yield "chooses the other option over" if self._is_other_option_first(phrase) else ""

    def _has_multiple_guesses(self, sentence: str, gold: str, is_adjacent_to_or: bool) -> bool:
        if "or" in get_terms(gold):
            return False
        # `or` between common words mostly joins synonyms; between names or numbers, guesses.
        if is_adjacent_to_or and (len(get_terms(sentence)) <= 8 or not gold.islower()):
            return True
        first, *rest = [item for item in _ITEM_END.split(_DATE_COMMA.sub(r"\1", sentence)) if get_terms(item)] or [""]
        is_list = all(len(item.split()) <= 3 for item in rest) and (len(first.split()) <= 6 or " or " in sentence)
        if not is_list or _ASKS_FOR_SEVERAL.search(self.question.lower()):
            return False
        known_texts = [*self.answers, self.question]
        other_items = (item for item in (first, *rest) if not any(_is_overlapping(item, text) for text in known_texts))
        return len(list(islice(other_items, 2))) == 2

    def _has_incorrect_date(self, date: Sequence[str]) -> bool:
        """With the gold answers "1976" and "14 July 1976", "26 July 1976" is wrong."""
        if not (months := set(date[:-1]) & set(MONTHS)):
            return False
        gold_dates = [
            gold for gold in map(set, map(get_terms, self.answers)) if date[-1] in gold and gold & set(MONTHS)
        ]
        date_terms = months | set(filter(is_number, date))
        return bool(gold_dates) and not any(date_terms <= gold or gold - STOPWORDS <= date_terms for gold in gold_dates)

    def _is_other_option_first(self, phrase: str) -> bool:
        """A response to "Which is older, A or B?" may name both options. The first one counts as its answer."""
        if not (choice := _CHOICE.fullmatch(self.question[-500:])):
            return False
        others = [option for option in choice.groups() if not _is_overlapping(option, phrase)]
        if len(others) != 1:
            return False
        tokens = tokenize(" ".join(self.sentences))
        other_span, phrase_span = (next(_find_spans(option, tokens), None) for option in (others[0], phrase))
        return bool(other_span and phrase_span and other_span < phrase_span)


def _list_variants(gold: str, question: str) -> Iterator[list[str]]:
    """Yield the accepted forms of `gold`. Each is a list of phrases that a response must all contain, in any order."""
    yield [gold]
    gold = " ".join(_PARENTHESES.sub("", gold).split())
    yield _LIST_SEPARATOR.split(gold)
    if _is_person_question(question):
        description_match = _DESCRIBED_NAME.fullmatch(gold)  # "the American singer Daya"
        if description_match and description_match[1] not in STOPWORDS and not description_match[1].endswith("ing"):
            gold = description_match[2]
            yield [gold]
        gold = _TITLE.sub("", gold)
        yield [gold]
        names = gold.split()
        if len(names) in (3, 4) and all(name[0].isupper() and name[-1] != "," for name in names):
            yield [f"{names[0]} {names[-1]}"]  # without middle names


def _is_person_question(question: str) -> bool:
    return _PERSON_QUESTION.search(question) is not None


def _get_short_form(gold: str) -> str:
    """Return the amount in "30 days" or the name in "Dhaka, Bangladesh", and an empty string for a list or a date."""
    if len(parts := get_terms(gold)) == 2 and is_number(parts[0]) and parts[1] in _UNITS - {"am", "pm", "bc"}:
        return parts[0]
    location_match = re.fullmatch(r"(?:(?:in|at) )?([A-Z][^,\d]*?)(?:, [^,\d]+| in [^,]+)", gold)
    return location_match[1] if location_match and " and " not in gold else ""


def _has_phrase(text: str, phrase: str) -> bool:
    return any(_find_spans(phrase, tokenize(text)))


def _find_spans(phrase: str, tokens: Sequence[Token], question: str = "") -> Iterator[tuple[int, int]]:
    """Yield the (start, end) spans of `tokens` that match `phrase`. Stopwords and words of `question` are optional."""
    if not (phrase_tokens := tokenize(phrase)):
        return
    implied_terms = {term for term in get_terms(question) if " or " not in question and not is_number(term)} - NEGATIONS
    # A final stopword is content, as in "vitamin A" or "turn it on".
    content = [token for token in phrase_tokens[:-1] if token.term not in STOPWORDS] + [phrase_tokens[-1]]
    required = [token for token in content if token.term not in implied_terms - STOPWORDS] or content
    # Scripts without letter case are matched as strictly as names.
    is_name = not any(token.text.islower() for token in content) and any(token.text.isalpha() for token in content)
    optional = {token.term for token in phrase_tokens} | (STOPWORDS - {"and", "or"} if is_name else STOPWORDS)
    letters = _join_letters(phrase_tokens)
    initials = (required[0].text.lower()[0], letters[:1])
    for start, token in enumerate(tokens):
        # Skips most tokens: a match starts with the same term, the same letter, or a number that may be rounded.
        if token.term != required[0].term and token.text.lower()[0] not in initials and not token.term.isdecimal():
            continue
        window = tokens[start : start + 2 * len(phrase_tokens) + 4]
        length = _match_terms(required, window, optional, is_name)
        if not length and len(letters) > 5 and letters.isalpha() and letters.startswith(_join_letters(window[:1])):
            # Only the spacing differs: "Spiderman" for "Spider-Man", or "T. S. Eliot" for "T.S. Eliot".
            length = next((count for count in range(1, 5) if _join_letters(window[:count]) == letters), 0)
        if length:
            yield start, start + length


def _is_extended(
    phrase: str, tokens: Sequence[Token], start: int, end: int, question: str, answers: Sequence[str]
) -> bool:
    """Return whether a token next to `tokens[start:end]` changes its meaning, as in "South Sudan" or "30 hours"."""
    phrase_terms = get_terms(phrase)
    first, last = tokens[start], tokens[end - 1]
    known_terms = _DESCRIPTORS.union(get_terms(question), *map(get_terms, answers))
    if start and first.separator in _JOINERS:
        before = tokens[start - 1]
        if before.term != phrase_terms[0] and {before.term, phrase_terms[0]} <= _DIRECTIONS:
            return True
        if is_number(before.term) and is_number(first.term) and first.separator != " " and len(first.term) < 4:
            return True
        # A first name or title may precede a person's name, and a sentence capitalizes its first word anyway.
        is_exempt = (
            _is_person_question(question) or (start == 1 and end < len(tokens)) or _PREFIX.fullmatch(before.text)
        )
        if (
            _is_name_part(before)
            and _is_name_part(first)
            and before.term not in known_terms
            and (not is_exempt or _QUALIFIER.fullmatch(before.text))
        ):
            return True
    if end == len(tokens) or (after := tokens[end]).separator not in _JOINERS:
        return False
    if is_number(last.term):
        is_other_unit = after.term in _UNITS and after.term not in phrase_terms and not _UNITS.isdisjoint(phrase_terms)
        is_range = is_number(after.term) and after.separator != " " and len(last.term) < 4
        is_source_count = after.term not in known_terms and re.fullmatch(SOURCE_NOUN, after.text) is not None
        return is_other_unit or is_range or is_source_count
    # A first name may precede its surname. "Who won" often asks for a team, where Michigan is not Michigan State.
    if (
        _is_person_question(question)
        and len(phrase_terms) == 1
        and "won" not in get_terms(question)
        and after.text.istitle()
    ):
        return after.text in ("I", "V", "X", "Jr", "Sr")
    is_sequel = (
        after.text.isdigit() and len(after.text) < 3 and after.separator != "" and not _is_person_question(question)
    )
    return _is_name_part(last) and after.term not in known_terms and (_is_name_part(after) or is_sequel)


def _match_terms(required: Sequence[Token], window: Sequence[Token], optional: set[str], is_name: bool) -> int:
    """Return the length of the prefix of `window` that has the `required` terms in order, or 0."""
    matched_count = inserted_count = 0
    for index, token in enumerate(window):
        expected = required[matched_count]
        is_last = matched_count == len(required) - 1
        if _is_same_term(expected, token) or (is_name and not is_last and _is_abbreviation(expected, token)):
            if is_last:
                return index + 1
            matched_count += 1
        elif index == 0:
            break
        elif token.term not in optional:
            inserted_count += 1
            if is_name or token.term in NEGATIONS or is_number(window[index - 1].term) or inserted_count > 4:
                break
    return 0


def _join_letters(tokens: Sequence[Token]) -> str:
    return "".join(token.text for token in tokens).replace(".", "").lower()


def _is_name_part(token: Token) -> bool:
    return token.text.isalpha() and token.text[0].isupper() and token.term not in MONTHS


def _is_same_term(expected: Token, actual: Token) -> bool:
    if expected.term == actual.term:
        return not (expected.text in ("A", "IT", "US", "U.S", "May", "March") and actual.text.islower())
    if expected.text.rpartition(" ")[2] in SCALES and expected.term.isdecimal() and actual.term.isdecimal():
        rounded = Decimal(expected.term).normalize()  # "2.4 million" accepts 2,412,000
        unit = Decimal(1).scaleb(int(rounded.as_tuple().exponent))
        return rounded > 10 * unit and abs(Decimal(actual.term) - rounded) * 2 < unit
    return False


def _is_abbreviation(expected: Token, actual: Token) -> bool:
    """Match "R." with "Richard", or "Dan" with "Daniel"."""
    short, long = sorted((expected.text, actual.text), key=len)
    return short.istitle() and long.istitle() and long.startswith(short) and len(long) > len(short) + 1


def _is_overlapping(first: str, second: str) -> bool:
    return _has_phrase(first, second) or _has_phrase(second, first)


def _join_clause_before(tokens: Sequence[Token], start: int) -> str:
    """Join the terms before `tokens[start]`, back to the last comma, semicolon or colon, without stopwords but `or`."""
    window = range(max(0, start - 8), start + 1)
    first = max((index for index in window if set(tokens[index].separator) & set(",;:")), default=window[0])
    return " ".join(token.term for token in tokens[first:start] if token.term == "or" or token.term not in STOPWORDS)
