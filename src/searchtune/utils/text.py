"""Text normalization for comparing answers and questions."""

import re
import unicodedata
from typing import Literal

import regex

from searchtune.utils.files import compute_fingerprint

_LATIN_ACCENTS = re.compile(r"(?<=[a-z])[\u0300-\u036f]+")
_INVISIBLE_CHARACTERS = re.compile(r"[\x00\u00ad\u200b-\u200f\ufeff]")
_INTRAWORD_PUNCTUATION = re.compile(r",(?<=\d,)(?=\d{3}(?!\d))|['\u2019]|\.(?<=\b[a-z]\.)(?=[a-z]\b)")
# Examples: -5, 3.5, .5, C++, C#, A-
_SIGNIFICANT_PUNCTUATION = re.compile(
    r"((?=[-.#])(?:(?<![\w-])-(?=\.?\d)|(?<![^\W\d])\.(?=\d)|(?<=\w)#|(?<=^[a-z])-$))"
)
_PUNCTUATION = regex.compile(r"[\p{P}`]+")
_LEADING_ARTICLE = re.compile(r"^(?:the|an?) ")
_EXCESS_COMBINING_MARKS = regex.compile(r"([\p{M}\uff9e\uff9f]{30})[\p{M}\uff9e\uff9f]+")


def normalize_unicode(form: Literal["NFKC", "NFKD"], text: str) -> str:
    """Limits a letter to 30 combining marks, more than any language needs: Python sorts them in quadratic time."""
    return text if text.isascii() else unicodedata.normalize(form, _EXCESS_COMBINING_MARKS.sub(r"\1", text))


def normalize_text(text: str) -> str:
    """Case-fold, and remove Latin accents, a leading article and insignificant punctuation."""
    text = normalize_unicode("NFKD", _INVISIBLE_CHARACTERS.sub("", text)).casefold().replace("\u2212", "-").strip()
    if not text.isascii():
        text = _LATIN_ACCENTS.sub("", text)
    parts = _SIGNIFICANT_PUNCTUATION.split(_INTRAWORD_PUNCTUATION.sub("", text))
    # The odd indices are the significant punctuation.
    parts[::2] = [_PUNCTUATION.sub(" ", part) for part in parts[::2]]
    return _LEADING_ARTICLE.sub("", " ".join("".join(parts).split()))


def is_yes_or_no(answer: str) -> bool:
    return normalize_text(answer) in ("yes", "no")


def compute_question_key(question: str) -> str:
    """A fingerprint that is equal for questions with the same normalized text."""
    return compute_fingerprint(normalize_text(question))


def contains_phrase(text: str, phrase: str) -> bool:
    return f" {normalize_text(phrase)} " in f" {normalize_text(text)} "
