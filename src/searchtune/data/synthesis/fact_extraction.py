"""Rule-based extraction of facts about an English passage's subject. Ambiguous sentences are skipped."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

import regex

from searchtune.data.synthesis.drafts import strip_title_qualifier
from searchtune.rewards.graders.tokenizer import MONTHS
from searchtune.types import SearchResult

MAX_CHARS = 4000  # per passage
MAX_SENTENCE_CHARS = 600

LOCATION_TYPES = frozenset(
    regex.findall(
        r"\w+",
        """city town village municipality commune borough county district province state region country island suburb
        neighborhood neighbourhood township parish department canton prefecture territory settlement hamlet community
        river lake""",
    )
)
SCHOOL_TYPES = frozenset(("university", "college", "school", "academy", "conservatory"))
ORGANIZATION_TYPES = SCHOOL_TYPES | frozenset(
    regex.findall(
        r"\w+",
        """band duo trio group company corporation conglomerate manufacturer publisher developer label studio network
        channel airline bank firm agency organization organisation club team party""",
    )
)

_MONTH = "|".join(month.title() for month in MONTHS)
FULL_DATE = rf"(?:\d\d? (?:{_MONTH}),? \d{{3,4}}|(?:{_MONTH}) \d\d?, \d{{3,4}})"
DATE = rf"(?:{FULL_DATE}|(?:(?:{_MONTH}) )?(?:1\d|20)\d\d)(?![\w\u2013-])"
_WORD = r"(?:(?:\p{Lu}\.)+|(?:St|Jr|Sr|Dr|Mt)\.|\p{Lu}[\w'\u2019-]*+)"
NAME = rf"{_WORD}(?: (?:(?:of|the|de[lnr]?|della|d[aiu]|l[ae]|v[ao]n|upon|&) ){{0,2}}{_WORD})*+"
_PREPOSITION = r"(?:by|in|at|on|of|for|from|to|near|since|after|with|about|under|between|within|into|as|during|along)"
_PARTICIPLE = r"(?:[a-z]{2,}ed|born|written|built|made|known|held|shot|sung|drawn|led|run|set|sold)"
_ACTIVE = r"(?:lies|stands|comes|flows|stars|starring|featuring|attended|married)"
_AUXILIARY = r"(?:is|was|are|were|has been|has)"
_ADVERB = r"(?:(?:[a-z]+ly|also|first|later|now|then) )?(?:co-)?"

_SENTENCE_END = regex.compile(
    r"(?<=[.!?][\"\u201d)]?)(?<!\b(?:\p{L}|St|Jr|Sr|Dr|Mr|Mrs|Mt|No|Co|Inc|Ltd|Bros|Gen|Lt|Col|Rev|vs|ca|\d\d?)\.)"
    r"\s+(?=[^\p{Ll}])|\n\s*|(?<=[\u3002\uff01\uff1f])"
)
_PARENTHETICAL = regex.compile(r"\((?:[^()]++|\([^()]*+\))*+\)|\[[^\[\]]*\]|[\"\u201c\u201d]|``|''")
_LIFE_DATES = regex.compile(
    rf"\((?:[^()]*?\bborn:? (?:on )?(?P<born>{DATE})"
    rf"|(?:[^()]*[;,])? ?(?P<born>{FULL_DATE})[^()\d]*[\u2013\u2014-] ?(?:(?P<died>{FULL_DATE})|[^()]*\d{{3}}))"
)
_OCCUPATION = regex.compile(
    r"director|producer|\w*writer|act(?:or|ress)|filmmaker|singer|\w+(?:ian|ist)|author|poet|rapper"
)
_PRONOUNS = ("It", "This", "He", "She")
_DEFINITION = regex.compile(r"(.{1,120}?),? ((?:is|was|are|were) (?:an?|the) .*)")
_LEAD = regex.compile(rf"(?:In \d+,? |Born( in {NAME}(?:, {NAME})*), )?(.*)")
_HEAD = regex.compile(
    rf"(?:is|was|are|were) (an?|the) (.+?)(?=,| {_PREPOSITION} | {_ADVERB}{_PARTICIPLE} (?:and |{_PREPOSITION} )"
    rf"| {_PARTICIPLE},| {_ACTIVE} | [a-z]+ing (?:an?|the|{_PREPOSITION}|\p{{Lu}}\w*) | and {_AUXILIARY} | and the |$)"
)
# Text after these words may have a different subject.
_SCOPE_BOUNDARY = regex.compile(
    r"[;:]|,? \b(?:who|whom|whose|which|that|where|when|while|(?<!named )after|before|although|but|because|not|never"
    r"|based (?:up)?on|adapt\w+|remake|version|about|including|either|or|he|she|they|it)\b"
)
_CLAUSE_START = regex.compile(
    rf"(?:,? and|,|(?<=\p{{Lu}}\w*)(?= starring)) (?={_AUXILIARY} |{_ADVERB}(?:{_PARTICIPLE}|{_ACTIVE})\b)"
)
_VERB = regex.compile(rf"(?:({_AUXILIARY}) )?{_ADVERB}({_PARTICIPLE}|{_ACTIVE})(?= )")
_DESCRIPTOR = (
    rf"(?:(?:(?!{_PREPOSITION} |and )[\w-]+ ){{0,4}}?(?!{_PREPOSITION} |and |the |an? )[a-z-]{{4,}}(?<!ing|ed) )"
)
_OBJECT = regex.compile(
    rf" (?:({_PREPOSITION}) )?(?:({DATE})|(the )?{_DESCRIPTOR}??({NAME})(?<!['\u2019]s?))"
    rf"(?=$|,| (?:and|{_PREPOSITION})\b(?<!of|with))"
)
_ALWAYS_PASSIVE = regex.compile(r"born|located|situated|based|headquartered|released|published|founded|formed|educated")


@dataclass(frozen=True)
class Fact:
    """The subject `verb` `preposition` `value`, such as "was" "born" "in" "Oslo"."""

    auxiliary: str
    verb: str
    """A noun in "is a member of", and empty in "is a village in"."""
    preposition: str
    value: str
    sentence: str
    trailing_text: str = ""
    """The rest of the clause after `value`."""
    article: str = ""

    @property
    def verb_phrase(self) -> str:
        return f"{self.verb} {self.preposition}".strip()

    @property
    def is_date(self) -> bool:
        return regex.fullmatch(DATE, self.value) is not None


@dataclass(frozen=True)
class ParsedPassage:
    passage: SearchResult
    name: str
    entity_type: str = ""
    """One noun, such as "film" or "person"; empty if the first sentence does not define the subject."""
    description: str = ""
    """Such as "1948 Italian drama film"."""
    facts: tuple[Fact, ...] = ()


def split_sentences(text: str) -> list[str]:
    sentences = (sentence.strip() for sentence in _SENTENCE_END.split(text[:MAX_CHARS]))
    return [sentence for sentence in sentences if 0 < len(sentence) <= MAX_SENTENCE_CHARS]


def parse_passage_facts(passage: SearchResult) -> ParsedPassage:
    # The search score is dropped, so that it is not part of the cache key.
    return _parse_passage_cached(SearchResult(passage.id, passage.title, passage.text, passage.url))


@lru_cache(maxsize=50_000)
def _parse_passage_cached(passage: SearchResult) -> ParsedPassage:
    name = strip_title_qualifier(passage.title)
    sentences = split_sentences(passage.text)
    first_sentence = _simplify_sentence(sentences[0]) if sentences else ""
    definition = _DEFINITION.fullmatch(first_sentence)
    if definition and not name and regex.fullmatch(NAME, definition[1]) and definition[1] not in _PRONOUNS:
        name = definition[1]

    facts: list[Fact] = []
    if name and (demonstrative := regex.match(r"This ([a-z]+) ", first_sentence)):
        entity_type = description = demonstrative[1]
    elif (
        definition
        and _matches_name(definition[1], name)
        and (head := _HEAD.match(_SCOPE_BOUNDARY.split(definition[2])[0]))
    ):
        life_dates = _LIFE_DATES.search(sentences[0])
        entity_type = _infer_entity_type(head[2], passage.text, bool(life_dates))
        # A superlative such as "the largest city" is incomplete without the rest of its sentence.
        description = head[2] if head[1] != "the" and regex.search(r"\b[a-z]+$", head[2]) else entity_type
        if entity_type == "person" and definition[2][head.end() :].startswith(" of "):  # "a member of", "the son of"
            description = entity_type
        facts += _extract_facts(definition[2], sentences[0])
        if life_dates and entity_type == "person":
            facts += _extract_life_dates(life_dates, sentences[0])
        sentences = sentences[1:]
    else:
        return ParsedPassage(passage, name)

    anaphors = ["He", "She", name.split()[-1]] if entity_type == "person" else ["It", f"The {entity_type}"]
    aliases = {alias.lower() for alias in (name, f"This {entity_type}", *anaphors)}
    for sentence in sentences:
        birth_phrase, clause = _LEAD.match(_simplify_sentence(sentence)).groups()  # type: ignore[union-attr]
        if subject := max((alias for alias in aliases if clause.lower().startswith(f"{alias} ")), key=len, default=""):
            if birth_phrase:
                facts += _extract_facts(f"was born{birth_phrase}", sentence)
            facts += _extract_facts(clause[len(subject) + 1 :], sentence)
    return ParsedPassage(passage, name, entity_type, description, tuple(facts))


def _extract_life_dates(life_dates: regex.Match[str], sentence: str) -> Iterator[Fact]:
    for verb, date in life_dates.groupdict().items():
        if date:
            preposition = "on" if regex.match(FULL_DATE, date) else "in"
            yield Fact("was" if verb == "born" else "", verb, preposition, date, sentence)


def _simplify_sentence(sentence: str) -> str:
    text = " ".join(_PARENTHETICAL.sub(" ", sentence).split())
    return regex.sub(r" (?=,)|(?<=\w-) (?!and )|(?<=\w) (?=-\w)", "", text).rstrip(". ")


def _matches_name(subject: str, name: str) -> bool:
    words = regex.findall(r"\w+", name.partition(",")[0].lower())
    shared_words = set(words) & set(regex.findall(r"\w+", subject.lower()))
    return bool(words) and 2 * len(shared_words) >= len(words) and not regex.search(r"['\u2019]s [a-z]+$", subject)


def _infer_entity_type(head: str, text: str, has_life_dates: bool) -> str:
    words = head.split()
    nouns = [
        word
        for word, following in zip(words, [*words[1:], "and"], strict=True)
        if following == "and" and word.islower()
    ]
    if known_type := next((noun for noun in nouns if noun in LOCATION_TYPES | ORGANIZATION_TYPES), None):
        return known_type
    if has_life_dates or (any(map(_OCCUPATION.fullmatch, nouns)) and "fictional" not in words):
        return "person"
    if regex.search(r"^[^.]*\. (?:He|She) ", text[:MAX_CHARS]) and not regex.search(r"\d|character", head):
        return "person"
    return nouns[-1] if nouns and nouns[-1] not in ("is", "was") else ""


def _extract_facts(predicate: str, sentence: str) -> Iterator[Fact]:
    clauses = _CLAUSE_START.split(_SCOPE_BOUNDARY.split(predicate)[0])
    for index, clause in enumerate(clauses):
        if head := _HEAD.match(clause):
            copula = clause.split()[0]
            clause = clause[head.end() :]
            if regex.match(r" (?:of|to) ", clause):
                yield from _extract_objects(f"{copula} {head[1]}", head[2].split()[-1], clause, sentence)
            elif regex.match(r" (?:by|in|from) ", clause):
                yield from _extract_objects(copula, "", clause, sentence)
            clause = clause.lstrip()
        if not (verb_match := _VERB.match(clause)):
            if not head and index < len(clauses) - 1 and regex.search(r"\p{Lu}", clause):
                return  # a later clause may refer to an entity that this one introduces
            continue
        auxiliary, verb = verb_match.groups()
        remainder = clause[verb_match.end() :]
        is_main_clause = index == 0 and not head
        is_passive = not is_main_clause and (remainder.startswith(" by ") or _ALWAYS_PASSIVE.fullmatch(verb))
        if is_passive and not auxiliary:
            auxiliary = "is" if verb in ("located", "situated", "based", "headquartered", "owned") else "was"
        if auxiliary or is_main_clause or regex.fullmatch(rf"{_ACTIVE}|died|opened|retired", verb):
            yield from _extract_objects(auxiliary or "", verb, remainder, sentence)


def _extract_objects(auxiliary: str, verb: str, remainder: str, sentence: str) -> Iterator[Fact]:
    """Yield one fact per object of `verb`: "born on 5 May 1900 in Oslo" has two. Only a date can precede another."""
    while match := _OBJECT.match(remainder):
        preposition, date, article, name = match.groups()
        remainder = remainder[match.end() :]
        yield Fact(auxiliary, verb, preposition or "", date or name, sentence, remainder, article or "")
        if not date:
            return
        remainder = remainder.removeprefix(",")
