"""Splits a long passage into windows, which are ranked in its place. Any change to it changes the index format."""

import math
import re

WINDOW_CHARS = 1000
"""About 200 tokens of English, which fits the input of small embedders."""
MAX_UNSPLIT_CHARS = 1500
MAX_WORD_CHARS = 40
_WHITESPACE = re.compile(r"\s")


def split_windows(text: str, overlap_chars: int = 0) -> list[str]:
    """Return windows of about equal length that cover `text`, each extended by `overlap_chars` into the next."""
    if len(text) <= MAX_UNSPLIT_CHARS:
        return [text]
    window_count = math.ceil(len(text) / WINDOW_CHARS)
    offsets = [len(text) * number // window_count for number in range(1, window_count)]
    starts = [0, *(_find_word_end(text, offset) for offset in offsets)]
    ends = [*(_find_word_end(text, offset + overlap_chars) for offset in offsets), len(text)]
    return [text[start:end] for start, end in zip(starts, ends, strict=True)]


def _find_word_end(text: str, offset: int) -> int:
    """Return `offset` itself in text without whitespace, such as Chinese."""
    whitespace = _WHITESPACE.search(text, offset, offset + MAX_WORD_CHARS)
    return whitespace.start() if whitespace else offset
