"""Parses HTML within limits on nesting."""

import re
from collections import Counter

from selectolax.lexbor import LexborHTMLParser

from searchtune.utils.errors import InputError

MAX_DEPTH = 10_000
MAX_FORMATTING_COPIES = 3_000_000
_FORMATTING_TAGS = {"b", "big", "code", "em", "font", "i", "s", "small", "strike", "strong", "tt", "u"}
_NESTING_TAG = re.compile(
    r"<(/?)(?!(?:p|li|d[dt]|t[dhr]|option|[bh]r|img|input|link|meta|wbr|col|area|source|path|use)\b)([a-z][\w-]*)"
)


def parse_html(html: str | bytes) -> LexborHTMLParser:
    """Bytes are decoded with the declared encoding, or else as UTF-8. Excessive nesting raises `InputError`."""
    _check_nesting_depth(html if isinstance(html, str) else html.replace(b"\0", b"").decode("latin-1"))
    return LexborHTMLParser(html, encoding=True)


def _check_nesting_depth(html: str) -> None:
    """Parse time is quadratic in depth, and the parser copies unclosed formatting elements into every block."""
    tag_count = html.count("<")
    if tag_count**2 <= MAX_FORMATTING_COPIES:
        return
    open_counts: Counter[str] = Counter()
    depth = formatting_depth = 0
    for closing_slash, name in _NESTING_TAG.findall(html.lower()):
        if closing_slash and not open_counts[name]:
            continue
        depth_change = -1 if closing_slash else 1
        open_counts[name] += depth_change
        depth += depth_change
        if name in _FORMATTING_TAGS:
            formatting_depth += depth_change
        if depth > MAX_DEPTH or (formatting_depth - 8) * tag_count > MAX_FORMATTING_COPIES:
            raise InputError(f"elements nest too deeply ({depth:,} are open at once)")
