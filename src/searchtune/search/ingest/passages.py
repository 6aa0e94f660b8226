"""Converts between passages and table rows."""

from searchtune.types import Row, SearchResult
from searchtune.utils.errors import InputError
from searchtune.utils.files import compute_fingerprint
from searchtune.utils.readers.rows import coerce_text, pop_field


def serialize_passage(passage: SearchResult) -> Row:
    row = {"id": passage.id, "title": passage.title, "text": passage.text}
    if passage.url:
        row["url"] = passage.url
    return row


def parse_passage(row: Row) -> SearchResult:
    """Also accepts FlashRAG's format, in which the first line of `contents` is the title."""
    if not {"text", "contents"} & {key.strip().lower() for key in row}:
        raise InputError(f"a passage needs `text` or `contents`; this row's fields are: {', '.join(row):.200}")

    def get_field(*names: str) -> str:
        value = pop_field(row, *names)
        return "" if value is None else coerce_text(value, names[0])

    title = get_field("title")
    text = get_field("text")
    if not text:
        text = get_field("contents")
        first_line, _, body = text.partition("\n")
        if body and not title:
            title = first_line.strip().removeprefix('"').removesuffix('"')
            text = body.strip()
    return SearchResult(
        get_field("id", "_id") or compute_fingerprint([title, text]), title, text, get_field("url") or None
    )
