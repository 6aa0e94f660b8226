"""Language identification for rubrics and evaluation. Requires the `language` extra."""

import re
from collections.abc import Sequence
from functools import cache
from typing import Any

import regex

from searchtune.rewards.graders.citations import CITATION_MARKER, URL, strip_code
from searchtune.rewards.graders.tokenizer import UNSPACED
from searchtune.utils.errors import InputError
from searchtune.utils.plugins import import_optional_module

MAX_CHARS = 4000
# A related language often ranks first on short text, so the expected one needs only this fraction of the top score.
_MIN_CONFIDENCE_RATIO = 0.5
_NAME_PARTICLE = re.compile(r"of|the|and|de[lnr]?|della|d[aiu]|l[ae]|v[ao]n|bin|ibn|[ae]l|y")
_LATIN_NAME = regex.compile(r"(?<!^|\p{Latin})(?=\p{Lu})\p{Latin}+")
_WORD = re.compile(r"[^\W\d_][^\s\d-]*")


def get_language_name(value: str) -> str | None:
    """Return the English name for a name or a tag such as `de` or `pt-BR`, or None if the detector lacks it."""
    language = _load_languages().get(re.split("[-_]", value.strip().lower())[0])
    return language and str(language.name).title()


def parse_language_names(values: Sequence[str]) -> list[str]:
    """Validate the `languages` setting, and return the English names."""
    if unknown := [value for value in values if not get_language_name(value)]:
        raise InputError(
            f"`languages`: {unknown[0]!r} is not the English name or code of a language that can be detected"
        )
    return [str(get_language_name(value)) for value in values]


def detect_language_mismatch(text: str, expected: str) -> str | None:
    """Return the language of `text` if it is not `expected`. A name or a number alone matches every language."""
    prose = _extract_prose(text)
    if _is_name_or_number(prose):
        return None
    expected_language = _load_languages()[expected.lower()]
    # Foreign names can make up most of a short sentence, so it is also tested without them.
    for variant in dict.fromkeys([_LATIN_NAME.sub(" ", prose), prose]):
        scores = _load_detector().compute_language_confidence_values(variant)
        expected_confidence = next(score.value for score in scores if score.language == expected_language)
        if expected_confidence > _MIN_CONFIDENCE_RATIO * scores[0].value:
            return None
    return str(scores[0].language.name).title() if scores[0].value else "an unknown language"


def has_natural_language(text: str) -> bool:
    """Return whether `text` is more than a name or a number."""
    return not _is_name_or_number(_extract_prose(text))


def detect_language(text: str) -> str | None:
    """Return the language of `text`, or None if the runner-up has a similar confidence."""
    if not has_natural_language(text):
        return None
    best, second, *_ = _load_detector().compute_language_confidence_values(_LATIN_NAME.sub(" ", _extract_prose(text)))
    return str(best.language.name).title() if second.value < _MIN_CONFIDENCE_RATIO * best.value else None


def _extract_prose(text: str) -> str:
    return URL.sub(" ", CITATION_MARKER.sub(" ", strip_code(text)))[:MAX_CHARS]


def _is_name_or_number(text: str) -> bool:
    words = _WORD.findall(re.sub(f"[{UNSPACED}]", " ", text))
    lowercase_words = [word for word in words if word[0].islower() and not _NAME_PARTICLE.fullmatch(word)]
    uncased_words = [word for word in words if not word[0].islower() and not word[0].isupper()]
    # Japanese spells foreign names in katakana, at any length.
    unspaced_characters = re.findall(f"[{UNSPACED}]", re.sub("[\u30a0-\u30ff]+", "\u30a2", text))
    return (
        len(words) <= 8
        and (len(words) == 1 or not lowercase_words)
        and len(uncased_words) <= 3
        and len(unspaced_characters) <= 6
    )


@cache
def _load_languages() -> dict[str, Any]:
    languages = import_optional_module("lingua", "language").Language.all()
    by_name = {
        name.lower(): language for language in languages for name in (language.name, language.iso_code_639_1.name)
    }
    return by_name | {"no": by_name["nb"], "norwegian": by_name["nb"]}


@cache
def _load_detector() -> Any:
    return import_optional_module("lingua", "language").LanguageDetectorBuilder.from_all_languages().build()
