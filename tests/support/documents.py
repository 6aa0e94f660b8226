"""Builds small PDF and Word files, and reads the passages of a document without an index."""

import io
import zipfile
from pathlib import PurePath

from searchtune.search.ingest.chunking import chunk_document
from searchtune.search.ingest.sources import DOCUMENT_READERS


def read_passages(name, content, passage_tokens=200):
    document = DOCUMENT_READERS[PurePath(name).suffix](content if isinstance(content, bytes) else content.encode())
    return chunk_document(document, name, "Default", passage_tokens)


def build_pdf(pages, bookmarks=()):
    """`pages` are lists of lines, and `bookmarks` are (title, page index) pairs."""
    page_ids = [5 + 2 * number for number in range(len(pages))]
    bookmark_ids = range(5 + 2 * len(pages), 5 + 2 * len(pages) + len(bookmarks))
    objects = [
        "<</Type/Catalog/Pages 2 0 R/Outlines 4 0 R>>",
        f"<</Type/Pages/Count {len(pages)}/Kids[{' '.join(f'{page_id} 0 R' for page_id in page_ids)}]>>",
        "<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>",
        f"<</First {bookmark_ids[0]} 0 R>>" if bookmark_ids else "<<>>",
    ]
    for page_id, lines in zip(page_ids, pages, strict=True):
        content_stream = "BT /F 10 Tf 14 TL 50 750 Td " + " ".join(f"({line})'" for line in lines) + " ET"
        objects += [
            "<</Type/Page/Parent 2 0 R/MediaBox[0 0 600 800]/Resources<</Font<</F 3 0 R>>>>"
            f"/Contents {page_id + 1} 0 R>>",
            f"<</Length {len(content_stream)}>>\nstream\n{content_stream}\nendstream",
        ]
    for bookmark_id, (title, page) in zip(bookmark_ids, bookmarks, strict=True):
        objects.append(f"<</Title({title})/Dest[{page_ids[page]} 0 R/Fit]/Next {bookmark_id + 1} 0 R>>")
    body = "".join(f"{number} 0 obj\n{pdf_object}\nendobj\n" for number, pdf_object in enumerate(objects, 1))
    return f"%PDF-1.4\n{body}trailer\n<</Root 1 0 R>>\n%%EOF".encode()


def build_docx(body, other_members=None):
    namespace = "http://schemas.openxmlformats.org/wordprocessingml/2006/main"
    data = io.BytesIO()
    with zipfile.ZipFile(data, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("word/document.xml", f'<w:document xmlns:w="{namespace}"><w:body>{body}</w:body></w:document>')
        for name, content in (other_members or {}).items():
            archive.writestr(name, content)
    return data.getvalue()


def build_docx_paragraph(text, style="Normal"):
    return f'<w:p><w:pPr><w:pStyle w:val="{style}"/></w:pPr><w:r><w:t>{text}</w:t></w:r></w:p>'
