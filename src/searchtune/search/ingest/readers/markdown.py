"""Reads Markdown. Anything that is not clearly an HTML element, such as `<hostname>`, remains text."""

import re
from collections import Counter
from collections.abc import Container, Sequence
from functools import cache
from html import escape
from typing import TYPE_CHECKING, Any

import regex

from searchtune.search.ingest.limits import decode_text
from searchtune.search.ingest.markup.converter import convert_authored_html
from searchtune.search.ingest.structure import Document
from searchtune.utils.errors import InputError

if TYPE_CHECKING:
    from markdown_it import MarkdownIt
    from markdown_it.rules_block import StateBlock
    from markdown_it.token import Token

MAX_NESTING = 60
_FRONT_MATTER = re.compile(r"\A(---|\+\+\+)\n(?=[\w-]+ ?[:=])(.*?\n)\1\n", re.S)
_TITLE_FIELD = re.compile(r"^title ?[:=] *[\"']?(.*?)[\"']?$", re.M)
_EXPLICIT_ID = re.compile(r" \{ ?#([\w.:-]+) ?\}$")
_NON_SLUG_CHARACTER = regex.compile(r"[^\p{L}\p{M}\p{N}_ -]")
_VOID_TAGS = re.compile(r"br|hr|wbr|img|input|col|source")
# Excludes `s`, because `<s>` and `</s>` more often name a tokenizer's special tokens.
_PAIRED_TAGS = re.compile(
    r"a|abbr|b|big|blockquote|caption|center|cite|code|colgroup|d[dlt]|del|details|div|em|figcaption|figure|font|h[1-6]"
    r"|i|ins|kbd|li|mark|[ou]l|p|picture|pre|q|samp|section|small|span|strike|strong|su[bp]|summary|table"
    r"|t(?:body|d|foot|h|head|r|t)|u|var"
)
_OPTIONAL_END_TAGS = re.compile(r"p|li|d[dt]|t[dhr]")
_TAG = re.compile(
    r"""<(?:(?P<slash>/?)(?P<name>[A-Za-z][\w-]*+)"""
    r"""(?P<attributes>(?:\s+[\w:.-]++(?:\s*=\s*(?:"[^"<]*+"|'[^'<]*+'|[^\s"'<>]++))?)*+)\s*/?>)?"""
)
_END_TAG = re.compile(r"</([A-Za-z][\w-]*+)\s*>|-->")
_INVISIBLE_BLOCK_START = re.compile(r"<!--|<(script|style)\b[^<>]*+>(?:$|.*</\1>$)")
_COMMENT = re.compile(r"<!--(?:(?!<!--).)*?-->", re.S)
_INVISIBLE_ELEMENT = re.compile(r"\A\s*<(script|style)\b.*?</\1>", re.S)


def read_markdown(data: bytes) -> Document:
    text = decode_text(data)
    front_matter = _FRONT_MATTER.match(text)
    title_field = front_matter and _TITLE_FIELD.search(front_matter[2])
    html = render_markdown(text[front_matter.end() :] if front_matter else text, Counter())
    return Document(title_field[1] if title_field else "", convert_authored_html(html))


def render_markdown(text: str, slug_counts: Counter[str]) -> str:
    """Return HTML with GitHub's heading ids. `slug_counts` counts the ids used so far, and is updated."""
    parser = _create_parser()
    environment: dict[str, Any] = {}
    tokens = parser.parse(text, environment)
    end_tags = _find_end_tags(text)
    for index, token in enumerate(tokens):
        if token.level >= MAX_NESTING - 1:  # the parser drops deeper content
            raise InputError(f"lists or quotations nest over {MAX_NESTING // 2} levels deep")
        if token.type == "html_block":
            visible_html = _COMMENT.sub("", _INVISIBLE_ELEMENT.sub("", token.content))
            token.content = _escape_non_elements(visible_html, end_tags, is_block=True)
        elif token.children:
            _escape_inline_html(token.children)
            if tokens[index - 1].type == "heading_open":
                tokens[index - 1].attrSet("id", _create_heading_id(token.children, slug_counts))
    return str(parser.renderer.render(tokens, parser.options, environment))


@cache
def _create_parser() -> "MarkdownIt":
    from markdown_it import MarkdownIt
    from markdown_it.rules_block import html_block

    def parse_html_block(state: "StateBlock", start_line: int, end_line: int, silent: bool) -> bool:
        return _is_html_block_start(state, start_line) and html_block(state, start_line, end_line, silent)

    parser = MarkdownIt("commonmark", {"maxNesting": MAX_NESTING}).enable(["table", "strikethrough"])
    parser.block.ruler.at("html_block", parse_html_block, {"alt": ["paragraph", "reference", "blockquote"]})
    return parser


def _is_html_block_start(state: "StateBlock", line_index: int) -> bool:
    """CommonMark extends an unclosed `<script>`, `<pre>` or comment to the end of the file."""
    start = state.bMarks[line_index] + state.tShift[line_index]
    if not (tag := _TAG.match(state.src, start)):
        return False
    if "end_tags" not in state.env:
        state.env["end_tags"] = _find_end_tags(state.src)
    if invisible := _INVISIBLE_BLOCK_START.match(state.src[start : state.eMarks[line_index]]):
        return bool(state.env["end_tags"].get(invisible[1] or "", -1) > start)
    name = (tag["name"] or "").lower()
    return _is_element(tag, [name] if state.env["end_tags"].get(name, -1) >= start else [], is_block=True)


def _find_end_tags(text: str) -> dict[str, int]:
    """Map a tag name to the offset of its last end tag. The empty name is a comment's."""
    return {(match[1] or "").lower(): match.start() for match in _END_TAG.finditer(text)}


def _is_element(tag: re.Match[str], end_tags: Container[str], is_block: bool) -> bool:
    """True for a formatting element that is closed, as opposed to a placeholder or the mention of a tag."""
    name = (tag["name"] or "").lower()
    if _VOID_TAGS.fullmatch(name):
        return name.endswith("r") or bool(tag["attributes"])
    is_closed = name in end_tags or (is_block and bool(_OPTIONAL_END_TAGS.fullmatch(name)))
    return bool(_PAIRED_TAGS.fullmatch(name)) and (is_closed or (name == "a" and "=" in tag["attributes"]))


def _escape_non_elements(html: str, end_tags: Container[str], is_block: bool) -> str:
    return _TAG.sub(lambda tag: tag[0] if _is_element(tag, end_tags, is_block) else escape(tag[0]), html)


def _escape_inline_html(children: Sequence["Token"]) -> None:
    html_tokens = [token for token in children if token.type == "html_inline"]
    end_tags = _find_end_tags("".join(token.content for token in html_tokens))
    for token in html_tokens:
        token.content = _escape_non_elements(_COMMENT.sub("", token.content), end_tags, is_block=False)


def _create_heading_id(children: Sequence["Token"], slug_counts: Counter[str]) -> str:
    """Also removes an explicit `{#id}` from the heading's text."""
    if children[-1].type == "text" and (explicit_id := _EXPLICIT_ID.search(children[-1].content)):
        children[-1].content = children[-1].content[: explicit_id.start()]
        return explicit_id[1]
    text = "".join(token.content for token in children if token.type in ("text", "code_inline"))
    slug = _NON_SLUG_CHARACTER.sub("", text.lower()).replace(" ", "-")
    slug_counts[slug] += 1
    return slug if slug_counts[slug] == 1 else f"{slug}-{slug_counts[slug] - 1}"
