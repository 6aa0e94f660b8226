"""The content terms of a text, for comparing sentences. Unlike `tokenize`, this is fast enough for whole passages."""

from collections import Counter
from functools import cache, lru_cache
from itertools import islice
from unicodedata import name as get_character_name

import regex
from tantivy import Filter, TextAnalyzer, TextAnalyzerBuilder, Tokenizer

from searchtune.rewards.graders.tokenizer import UNSPACED, normalize_word
from searchtune.utils.text import normalize_unicode

STEM_CHARS = 6  # a prefix of the stem also matches derived words, and the inflections of other languages
LANGUAGE_SAMPLE_CHARS = 600
MAX_NEGATIONS = 8  # per sentence; without a limit, a repetitive one takes quadratic time

_FUNCTION_WORDS = """a about above across after again against all almost along already also although always am among an
    and another any anything are around as at be because been before being below besides between both but by can
    cannot could did do does doing done down during each either else etc even ever every few for from further get
    got had has have having he hence her here him his how however i if in instead into is it its itself just least
    less let like likely many may maybe me might more moreover most much must my neither never no none nor not now of
    off often on once one only onto or other otherwise our out over own per perhaps probably quite rather really same
    several shall she should simply since so some something sometimes still such than that the their them themselves
    then there therefore these they this those though through thus to too under unless until up upon us usually very
    via was we well were what when where whereas whether which while who whom whose why will with within without would
    yes yet you your yourself e.g i.e"""
# Words that attribute or structure a claim, and that a paraphrase adds without adding a fact.
_DISCOURSE_WORDS = """according additionally answer appear ask based certainly closest conclusion context describe doc
    docs document documentation example explain finally first follow given help hope important include indicate
    information make manual mean mention nearest need next note overall passage please provide question refer related
    relevant result say said search seem short sorry source specifically state step suggest summary sure take thank
    typically generally unfortunately use using various way unable able due allow ensure involve consider depend
    main clear possible available certain particular worth summarize detail alternatively discuss found find
    recommend determine require approximately think believe know"""
_STOPWORD_LANGUAGES = (
    "english danish dutch finnish french german hungarian italian norwegian portuguese russian spanish swedish"
)
_WORD = regex.compile(
    rf"\b[A-Za-z][A-Za-z\d]*+(?:_[A-Za-z\d]++)++|\d+(?:\.\d+|,\d{{3}}(?!\d))*|[{UNSPACED}]+"
    rf"|[[\p{{L}}\p{{M}}]--[{UNSPACED}]]+(?:['\u2019]\p{{Ll}}{{1,2}}\b|(?:\.\p{{Ll}}\b)+)?",
    regex.V1,
)
_UNSPACED_RUN = regex.compile(f"[{UNSPACED}]{{2,}}")
_FIRST_WORD = regex.compile(r"(?:^|[.:!?\n|]\s)\W{0,9}\p{Lu}\p{Ll}*\b", regex.MULTILINE)
_CONTRACTION = regex.compile(r"(?:(?<!ca)n(?=.t$))?['\u2019].*")
_NEGATOR = regex.compile(r"(?i:\b(?:not|cannot|never|no)|n['\u2019]t)")
_NEGATION = regex.compile(_NEGATOR.pattern + r" (?!only|just|all)([^,.;:()]{1,60})")
_CLAUSE_BREAK = regex.compile(r"; |,? but |, (?:and|so) ")
# Words with which a paraphrase can keep a negation.
_NEGATIVE_WORD = regex.compile(
    r"(?i)\b(?:not?|non\w*|nor|neither|never|cannot|without|un(?!der|til|i[tqfov])\w+|only|instead|rather|avoid\w*|lack\w*"
    r"|prevent\w*|disa\w+|impossible|forbid\w*|prohibit\w*|except|exclud\w+|fail\w*)\b|n['\u2019]t\b"
)
_SKIPPED_WORDS = frozenset(_FUNCTION_WORDS.split())
_DISCOURSE_TERMS = frozenset(map(normalize_word, _DISCOURSE_WORDS.split()))


def split_words(text: str) -> list[str]:
    """A script without spaces is split into overlapping pairs of characters."""
    words: list[str] = _WORD.findall(normalize_unicode("NFKC", text))
    if text.isascii():
        return words
    return [
        part for word in words for part in (map(str.__add__, word, word[1:]) if _UNSPACED_RUN.match(word) else [word])
    ]


@lru_cache(maxsize=1 << 16)
def get_content_term(word: str, language: str = "english") -> str:
    """Return the normalized form of `word`, or an empty string if it is a function or discourse word."""
    if word[0].isdigit():
        return word.replace(",", "").removesuffix(".0")
    if "_" in word:
        return word.lower()
    word = _CONTRACTION.sub("", word.lower())
    if word in _SKIPPED_WORDS or (language in _build_stopword_filters() and _is_stopword(word, language)):
        return ""
    term = normalize_word(word)
    return "" if term in _DISCOURSE_TERMS else term[:STEM_CHARS]


def extract_content_terms(text: str, language: str = "english") -> list[str]:
    return [term for word in split_words(text) if (term := get_content_term(word, language))]


def is_literal(term: str) -> bool:
    """Return whether `term` is a number or an identifier, which a paraphrase cannot change."""
    return term[0].isdigit() or "_" in term


def extract_names(text: str, language: str = "english") -> set[str]:
    """Return the terms of the capitalized words that start no sentence. German and headings capitalize others too."""
    words = [word for word in split_words(_FIRST_WORD.sub(" ", text)) if word.isalpha()]
    names = [word for word in words if word[0].isupper()]
    if language == "german" or len(names) == len(words):
        return set()
    return {get_content_term(word, language) for word in names} - {""}


def is_negation_flipped(first: str, second: str) -> bool:
    """Return whether the terms on both sides of a negation in one English text occur without one in the other."""
    for negative, positive in ((first, second), (second, first)):
        for match in islice(_NEGATION.finditer(negative), MAX_NEGATIONS):
            subject = extract_content_terms(negative[max(0, match.start() - 60) : match.start()])[-1:]
            if not (predicate := extract_content_terms(match[1])[:1]):
                continue
            clauses = [
                clause
                for clause in _CLAUSE_BREAK.split(positive)
                if {*subject, *predicate} <= set(extract_content_terms(clause))
            ]
            # A word that both texts have, such as "unused", does not stand in for the negation.
            shared_words = {word.lower() for word in _NEGATIVE_WORD.findall(negative) if not _NEGATOR.fullmatch(word)}
            if clauses and shared_words.issuperset(map(str.lower, _NEGATIVE_WORD.findall(" ".join(clauses)))):
                return True
    return False


def guess_language(text: str) -> str:
    """Return the language with the most stopwords in `text`, or else the name of its script. Ties go to English."""
    votes = Counter({"english": 0})
    for word in split_words(text[:LANGUAGE_SAMPLE_CHARS]):
        votes.update(_get_word_languages(word.lower()))
    return votes.most_common(1)[0][0]


@lru_cache(maxsize=1 << 16)
def _get_word_languages(word: str) -> tuple[str, ...]:
    script = get_character_name(word[0], "").partition(" ")[0]
    if script not in ("LATIN", "DIGIT"):
        return ({"CYRILLIC": "russian", "HIRAGANA": "CJK", "KATAKANA": "CJK"}.get(script, script),)
    languages = tuple(language for language in _build_stopword_filters() if _is_stopword(word, language))
    return languages or (() if word.isascii() else (script,))


def _is_stopword(word: str, language: str) -> bool:
    return word in _SKIPPED_WORDS if language == "english" else not _build_stopword_filters()[language].analyze(word)


@cache
def _build_stopword_filters() -> dict[str, TextAnalyzer]:
    return {
        language: TextAnalyzerBuilder(Tokenizer.raw()).filter(Filter.stopword(language)).build()
        for language in _STOPWORD_LANGUAGES.split()
    }
