"""Decides which link addresses are text, and which lists are navigation."""

import re

from selectolax.lexbor import LexborNode

MAX_ADDRESS_CHARS = 300
MIN_LINK_LIST_LENGTH = 3
_EXTERNAL_ADDRESS = re.compile(r"(?:https?:|s?ftp:)?//|mailto:|tel:", re.I)
_UNREADABLE_ADDRESS = re.compile(r"#|data:|javascript:|attachment:", re.I)
# The text of these links identifies the target, and manuals contain thousands of them.
_NUMBERED_REFERENCE = re.compile(r"(?:PEP|RFC|CVE|bpo|gh|issue)[\s#-]*\d[\d-]*|\w+\(\d\)", re.I)
_NON_LETTERS = re.compile(r"[\W\d_]+")


def is_external_address(address: str) -> bool:
    return bool(_EXTERNAL_ADDRESS.match(address))


def is_informative_address(address: str, link_text: str) -> bool:
    """False if `address` is an in-page reference, is over `MAX_ADDRESS_CHARS`, or adds nothing to `link_text`."""
    return not (
        not link_text
        or len(address) > MAX_ADDRESS_CHARS
        or _UNREADABLE_ADDRESS.match(address)
        or _EXTERNAL_ADDRESS.sub("", address, 1).rstrip("/") in link_text
        or _NUMBERED_REFERENCE.fullmatch(link_text)
    )


def is_link_list(node: LexborNode) -> bool:
    """True if same-site links contain over 90% of the letters in `node`, unless all of them are names in code."""
    links = node.css("a[href]")
    if len(links) < MIN_LINK_LIST_LENGTH or len(node.css("a[href] > code:only-child")) == len(links):
        return False
    if node.css_first("a a"):  # counting nested links would take quadratic time
        return False
    same_site_links = [link for link in links if not is_external_address(link.attrs.sget("href"))]
    return sum(map(_count_letters, same_site_links)) > 0.9 * _count_letters(node)


def _count_letters(node: LexborNode) -> int:
    return len(_NON_LETTERS.sub("", node.text()))
