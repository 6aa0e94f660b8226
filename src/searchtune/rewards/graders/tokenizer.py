"""Tokenization for grading: spellings of the same number, date, unit or word get the same term."""

import re
from decimal import Decimal
from functools import lru_cache
from typing import NamedTuple

import regex

from searchtune.search.index.tokenizer import ENGLISH_ANALYZER
from searchtune.utils.text import normalize_text, normalize_unicode

_MONTH_WORDS = "january february march april may june july august september october november december"
_CARDINAL_WORDS = """zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen
    sixteen seventeen eighteen nineteen"""
_ORDINAL_WORDS = """zeroth first second third fourth fifth sixth seventh eighth ninth tenth eleventh twelfth thirteenth
    fourteenth fifteenth sixteenth seventeenth eighteenth nineteenth twentieth"""
_TENS_WORDS = "twenty thirty forty fifty sixty seventy eighty ninety"
MONTHS = _MONTH_WORDS.split()
_TENS = _TENS_WORDS.split()
_NUMBERS = {word: value for words in (_CARDINAL_WORDS, _ORDINAL_WORDS) for value, word in enumerate(words.split())}
_NUMBERS |= {word: 10 * value for value, word in enumerate(_TENS, 2)} | {"once": 1, "twice": 2}
SCALES = {"hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
_ALIASES = """sept=september st=saint mt=mount bce=bc ce=ad &=and %=percent °=degree $=dollar £=pound €=euro ¥=yen
    km=kilometer kilometre=kilometer kilometres=kilometer metre=meter metres=meter cm=centimeter mm=millimeter ft=foot
    feet=foot kg=kilogram mg=milligram lb=pound lbs=pound ms=millisecond"""
_SPELLINGS = {month[:3]: month for month in MONTHS} | dict(pair.split("=") for pair in _ALIASES.split())

UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff"  # Thai, Lao, Burmese, Khmer, kana, Han
# Punctuation that is part of the answer: a flag, a backslash command, a suffix (AB-, C++, C#) or an operator.
SYMBOL = regex.compile(
    r"(?<![^\s`'\"(*])(?:--?|\\)[A-Za-z][\w-]*|(?i:\b[a-z]{1,3})(?:\+\+?|[-#])(?![\w-])"
    r"|[-+!:@#%&|~^]{0,2}[<>=][-<>=@]{0,3}"
)
_LETTERS = rf"[[\p{{L}}\p{{M}}]--[{UNSPACED}]]+"
_TOKEN = regex.compile(
    rf"(?P<symbol>{SYMBOL.pattern})"
    r"|(?P<number>(?:(?<![\w-])-|(?<![\w.])\.)?\d{1,24}(?:,\d{3}(?!\d)|[.:/]\d{1,24}){0,8}(?:(?:st|nd|rd|th|s)\b)?)"
    rf"|\b[A-Za-z](?:\.[A-Za-z]\b)+|{_LETTERS}(?:_+[a-zA-Z\d]+|['.][a-z]+)*|[{UNSPACED}\p{{Sc}}%&°]|\b\+",
    regex.V1,
)
_NUMERAL = re.compile(r"-?\d*\.?\d+")
_MONTH = "|".join(f"{month[:3]}(?:{month[3:]})?" for month in MONTHS) + "|sept"
_REWRITES = [
    (regex.compile(pattern, regex.IGNORECASE), replacement)
    for pattern, replacement in (
        (r"\u2019", "'"),
        (r"(?<=\d )in(?=[.,)]|$)", "inch"),
        (r"\u2212|\bminus (?=\d)", "-"),
        (r"[\u00ad\u200b-\u200f\ufeff]|(?<=\d):00\b(?!:)", ""),
        (r"\b(\d{4})-(0[1-9]|1[0-2])-(\d\d)\b", lambda date: f"{date[3]} {MONTHS[int(date[2]) - 1].title()} {date[1]}"),
        (rf"\b({_MONTH})\.? (\d\d?)(?:st|nd|rd|th)?\b(?:\s?,(?=\s?\d{{4}}))?", r"\2 \1"),
        (r"\b(1\d|20)(\d\d) ?[-\u2013/] ?(\d\d)\b(?!-)", r"\1\2-\1\3"),
        (rf"(\p{{Sc}}) ?(\d(?:[,.]?\d){{0,24}}(?: (?:{'|'.join(SCALES)}))?)", r"\2 \1"),
        (rf"\ban?(?= (?:minute|hour|day|week|month|year|decade|century|{'|'.join(SCALES)})\b)", "1"),
    )
]


class Token(NamedTuple):
    term: str
    text: str
    separator: str
    """The whitespace and punctuation before the token."""


@lru_cache(maxsize=1024)
def tokenize(text: str) -> tuple[Token, ...]:
    """Tokenize `text`. Dates become day, month, year, and a currency sign follows its amount, so term order matches."""
    text = normalize_unicode("NFKC", text)
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    tokens: list[Token] = []
    previous_end = 0
    previous_word = ""
    for match in _TOKEN.finditer(text):
        word = match[0].lower()
        separator = text[previous_end : match.start()]
        last_term = tokens[-1].term if tokens and separator in (" ", "-") else ""
        is_addend = word in _NUMBERS and (previous_word in SCALES or (previous_word in _TENS and _NUMBERS[word] < 10))
        if (word in SCALES or is_addend) and _NUMERAL.fullmatch(last_term) and len(last_term) < 24:
            value = Decimal(last_term) + _NUMBERS[word] if is_addend else Decimal(last_term) * SCALES[word]
            tokens[-1] = Token(f"{value.normalize():f}", f"{tokens[-1].text} {word}", tokens[-1].separator)
        elif match["symbol"]:
            tokens.append(Token(normalize_symbol(match[0]), match[0], separator))
        elif match["number"]:  # other zeros are significant: version 3.10 is not 3.1, and postcode 01234 is not 1234
            tokens.append(Token(re.sub(r",|[a-z]{2}$|\.0+$|^0(?=\d$|\.)", "", word), match[0], separator))
        else:
            tokens.append(Token(normalize_word(word), match[0], separator))
        previous_end = match.end()
        previous_word = word
    return tuple(tokens)


@lru_cache(maxsize=1024)
def get_terms(text: str) -> tuple[str, ...]:
    return tuple(token.term for token in tokenize(text))


def is_number(term: str) -> bool:
    return term.lstrip("-.")[:1].isdigit()


def normalize_symbol(symbol: str) -> str:
    """Flags and backslash commands are case-sensitive."""
    return symbol.lower() if symbol[0].isalpha() else symbol


@lru_cache(maxsize=8192)
def normalize_word(word: str) -> str:
    word = normalize_unicode("NFKC", normalize_text(_SPELLINGS.get(word, word).removesuffix("'s")) or word)
    if word in _NUMBERS:
        return str(_NUMBERS[word])
    stems = (
        ENGLISH_ANALYZER.analyze(word)
        if len(word) > 3 and word.isascii() and word.isalpha() and word not in MONTHS
        else []
    )
    return stems[0] if stems else word
