"""Finds identifiers, which the index stores both whole and in parts. Any change to it changes the index format."""

import hashlib
import re
from collections.abc import Iterator
from functools import lru_cache

import regex

MAX_WORD_CHARS = 200
_QUALIFIER = re.compile(r"\.|::")
_SHORT_FLAG = re.compile(r"-[A-Za-z]")
_IDENTIFIER = re.compile(
    r"""
      \B --?[A-Za-z]\w* (?:-\w+)*                                 # -T, --dry-run
    | \B (?<!\.) \.[A-Za-z]{2,} \b                                # .NET, .gitignore
    | \b \w++ (?:(?:\.|::|-)\w+)+                                 # os.path, std::vector, 15.2, ORA-00942
    | \b [A-Za-z]++ (?:\+\+|\#\B)                                 # C++, C#
    | \b (?=\w*?(?:_|[a-z\d][A-Z]|[A-Z]{2}[a-z]{2}|[A-Za-z]\d)) \w+  # max_wal_size, maxRetryCount, HTTPServer, sha256
    """,
    re.VERBOSE,
)
# Matches within every identifier, up to the end of its word. `re` scans quickly for a leading character class.
_IDENTIFIER_HINT = re.compile(
    r"[-_.:+#0-9A-Z](?:(?<=[-.:])(?=\w)|(?<=[_+#])|(?<=[A-Za-z]\d)|(?<=[a-z\d][A-Z])|(?<=[A-Z]{2})(?=[a-z]))\S*"
)
_ALPHANUMERIC_RUN = re.compile(r"[^\W_]+")
_WORD_PART = regex.compile(r"\p{Lu}{2,}s?(?!\p{Ll})|\p{Lu}?\p{Ll}+|\p{N}+")


def find_identifiers(text: str) -> list[str]:
    """Return the identifiers in `text`, in order and with repeats. Hyphenated words and decimals count too."""
    return [identifier for identifier in _IDENTIFIER.findall(text) if identifier.strip("_")]


def parse_identifier(query: str) -> str | None:
    """Return the identifier that `query` consists of, apart from punctuation such as quotes or `()`."""
    identifiers = find_identifiers(query) if len(query) <= MAX_WORD_CHARS else []
    is_whole_query = len(identifiers) == 1 and not _ALPHANUMERIC_RUN.search(query.replace(identifiers[0], ""))
    return identifiers[0] if is_whole_query else None


def append_identifier_terms(text: str) -> str:
    """Append the exact terms and the camelCase parts of the identifiers in `text`, which has been pretokenized.

    The analyzer itself splits at punctuation, which gives the parts of the other identifiers."""
    return " ".join([text, *map(_expand_word, _find_candidate_words(text))])


def encode_exact_term(identifier: str) -> str:
    """Return a term of digits, which the analyzer neither splits nor stems. Only short flags are case-sensitive."""
    key = identifier if _SHORT_FLAG.fullmatch(identifier) else identifier.lower()
    return str(int.from_bytes(hashlib.blake2b(key.encode(), digest_size=6).digest()))


def _find_candidate_words(text: str) -> Iterator[str]:
    """Yield the whitespace-delimited words that may contain an identifier: `_IDENTIFIER` is too slow for all text."""
    previous_end = 0
    for hint in _IDENTIFIER_HINT.finditer(text):
        start, end = hint.span()
        word_start = max(previous_end, text.rfind(" ", previous_end, start))
        word = text[word_start:end].rsplit(maxsplit=1)[-1]
        previous_end = end
        if len(word) <= MAX_WORD_CHARS:
            yield word


@lru_cache(maxsize=2**15)
def _expand_word(word: str) -> str:
    return " ".join(term for identifier in find_identifiers(word) for term in _expand_identifier(identifier))


def _expand_identifier(identifier: str) -> list[str]:
    """`pg_catalog.pg_class` is also indexed as `pg_catalog` and `pg_class`, and `os.path.join` as `path.join`."""
    suffixes = [identifier[match.end() :] for match in _QUALIFIER.finditer(identifier)]
    nested_identifiers = find_identifiers(" ".join([*suffixes, *_QUALIFIER.split(identifier)])) if suffixes else []
    terms = list(dict.fromkeys(map(encode_exact_term, [identifier, *nested_identifiers])))
    for run in _ALPHANUMERIC_RUN.findall(identifier):
        terms += [part for part in _WORD_PART.findall(run) if 1 < len(part) < len(run)]
    return terms
