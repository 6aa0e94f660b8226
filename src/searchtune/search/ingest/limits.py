"""Size limits for documents, and text decoding within them."""

import codecs
import re
import zipfile
from io import BytesIO

from searchtune.utils.errors import InputError

MAX_FILE_BYTES = 500_000_000
MAX_TEXT_BYTES = 30_000_000
"""Applies to a text, Markdown, HTML or notebook file, the XML in an Office file, and the text in a PDF."""
MAX_PASSAGE_CHARS = 300_000_000
"""Applies to all passages of one document, which repeat its headings and column names."""

_OFFICE_BINARY_MEMBER = re.compile(r"(word|ppt)/(media|embeddings|fonts)/")


def check_text_size(size: int) -> None:
    if size > MAX_TEXT_BYTES:
        raise InputError(f"over the limit of {MAX_TEXT_BYTES:,} bytes of text; split it")


def check_office_archive_size(data: bytes) -> None:
    members = zipfile.ZipFile(BytesIO(data)).infolist()
    xml_bytes = sum(member.file_size for member in members if not _OFFICE_BINARY_MEMBER.match(member.filename))
    if xml_bytes > MAX_TEXT_BYTES or sum(member.file_size for member in members) > MAX_FILE_BYTES:
        raise InputError(f"decompresses to over {MAX_TEXT_BYTES:,} bytes of XML, or {MAX_FILE_BYTES:,} in total")


def decode_text(data: bytes) -> str:
    check_text_size(len(data))
    is_utf16 = data[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
    text = data.decode("utf-16" if is_utf16 else "utf-8-sig", "replace")
    if "\0" in text or text.count("\ufffd") > data.count("\ufffd".encode()):
        raise InputError("not valid UTF-8 text; save the file as UTF-8")
    return "\n".join(line.rstrip() for line in text.replace("\xa0", " ").splitlines()) + "\n"
