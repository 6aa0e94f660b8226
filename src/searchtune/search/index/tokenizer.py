"""Converts text to index terms. Any change to it changes the index format."""

import unicodedata
from functools import cache

import regex
from tantivy import Filter, TextAnalyzer, TextAnalyzerBuilder, Tokenizer

from searchtune.search.index.identifiers import append_identifier_terms

MAX_QUERY_TERMS = 256
# Scripts without spaces between words, and Korean, which attaches particles to words.
UNSPACED_SCRIPTS = r"\p{Han}\p{Hiragana}\p{Katakana}\u30fc\p{Hangul}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_UNSPACED_RUN = regex.compile(rf"[[{UNSPACED_SCRIPTS}]&&[\p{{L}}\p{{M}}\p{{Nl}}]]+", regex.V1)
_GRAPHEME = regex.compile(r"\X")
# Radicals, ligatures, and full-width and half-width forms.
_COMPATIBILITY_FORMS = regex.compile(r"[\u2e80-\u2fdf\ufb00-\ufdff\ufe70-\uffef]+")
# Marks at which the tokenizer would split a word, and the optional vowel points of Arabic and Hebrew.
_IGNORED_MARKS = regex.compile(
    r"[[\p{M}--\p{Alphabetic}]\u05b0-\u05bd\u05c1\u05c2\u064b-\u065f\u0640\u0670\u00ad\u200d]", regex.V1
)
_NEEDS_PRETOKENIZING = regex.compile(r"[^\x00-\xac\xae-\u02ff\u2010-\u2027]")
# Questions are full of words that documents rarely use, so BM25 would treat them as the most informative ones.
_ENGLISH_FUNCTION_WORDS = regex.compile(
    r"\b(?:a|about|an|and|are|as|at|be|been|by|can|could|did|do|does|for|from|had|has|have|how|i|if|in|is|it|its|me|my|of"
    r"|on|or|our|please|should|tell|that|the|there|these|this|those|to|was|we|were|what|when|where|which|who|why|will"
    r"|with|would|you|your)\b",
    regex.IGNORECASE,
)


@cache
def get_analyzer(language: str) -> TextAnalyzer:
    builder = TextAnalyzerBuilder(Tokenizer.simple()).filter(Filter.remove_long(80)).filter(Filter.lowercase())
    if language == "english":
        return builder.filter(Filter.ascii_fold()).filter(Filter.stemmer(language)).build()
    # Stem before folding, because the suffixes of other languages contain accents.
    return builder.filter(Filter.stemmer(language)).filter(Filter.ascii_fold()).build()


ENGLISH_ANALYZER = get_analyzer("english")


def pretokenize_text(text: str) -> str:
    """Normalize `text` for an analyzer, and expand unspaced scripts to character bigrams and unigrams."""
    if text.isascii() or not _NEEDS_PRETOKENIZING.search(text):
        return text
    text = _COMPATIBILITY_FORMS.sub(lambda match: unicodedata.normalize("NFKC", match[0]), text)
    return _UNSPACED_RUN.sub(_expand_to_ngrams, _IGNORED_MARKS.sub("", unicodedata.normalize("NFC", text)))


def extract_query_terms(query: str, language: str = "english", *, with_identifiers: bool = False) -> list[str]:
    """Return the distinct terms of `query`, which may be any string: there are no operators.

    `with_identifiers` adds the exact terms and the camelCase parts of its identifiers."""
    text = pretokenize_text(query.encode(errors="replace").decode())
    terms = get_analyzer(language).analyze(append_identifier_terms(text) if with_identifiers else text)
    return list(dict.fromkeys(terms))[:MAX_QUERY_TERMS]


def extract_function_terms(query: str) -> set[str]:
    """Return the terms of the English function words in `query`, except all-capital ones such as SQL's `WHERE`."""
    words = (word for word in _ENGLISH_FUNCTION_WORDS.findall(query) if len(word) == 1 or not word.isupper())
    return set(extract_query_terms(" ".join(words)))


def _expand_to_ngrams(run: regex.Match[str]) -> str:
    graphemes = _GRAPHEME.findall(run[0])
    bigrams = map(str.__add__, graphemes, graphemes[1:])
    return f" {' '.join([*bigrams, *graphemes])} "
