"""Finds the source files of an index, and reads their passages."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path, PurePath

from searchtune.search.ingest.chunking import chunk_document
from searchtune.search.ingest.limits import MAX_FILE_BYTES
from searchtune.search.ingest.output_detection import is_output_directory, is_output_file
from searchtune.search.ingest.passages import parse_passage
from searchtune.search.ingest.readers.html import read_html
from searchtune.search.ingest.readers.markdown import read_markdown
from searchtune.search.ingest.readers.notebook import read_notebook
from searchtune.search.ingest.readers.office import read_powerpoint, read_word
from searchtune.search.ingest.readers.pdf import has_layout_reader, read_pdf
from searchtune.search.ingest.readers.text import read_restructured_text, read_text
from searchtune.search.ingest.structure import Document
from searchtune.types import SearchResult
from searchtune.utils.errors import InputError
from searchtune.utils.files import compute_file_fingerprint
from searchtune.utils.logging import logger
from searchtune.utils.plugins import check_installed
from searchtune.utils.readers.formats import WORKBOOK_SUFFIXES, read_rows

CHUNKER_VERSION = 2
"""Increment whenever the passages of an unchanged document change. Digests of version 1 do not include it."""

DOCUMENT_READERS: dict[str, Callable[[bytes], Document]] = {
    **dict.fromkeys((".md", ".markdown", ".mdx"), read_markdown),
    **dict.fromkeys((".txt", ".text"), read_text),
    **dict.fromkeys((".html", ".htm", ".xhtml"), read_html),
    ".rst": read_restructured_text,
    ".ipynb": read_notebook,
    ".pdf": read_pdf,
    ".docx": read_word,
    ".pptx": read_powerpoint,
}
TABLE_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet", *WORKBOOK_SUFFIXES)
_REQUIRED_PACKAGES = {".pdf": "pypdfium2", ".docx": "mammoth", ".pptx": "pptx"}


@dataclass(frozen=True)
class SourceFile:
    name: str
    """The path that results cite. It starts at the root's name, so it reveals no absolute path."""
    path: Path
    is_explicit: bool
    """Passed as a path argument, rather than discovered in a directory."""

    @property
    def is_table(self) -> bool:
        return _is_table(self.path)

    def compute_digest(self, passage_tokens: int) -> str:
        """The digest changes whenever the passages would."""
        content_digest = compute_file_fingerprint(self.path)
        if self.is_table:
            return content_digest
        reader_suffix = "/layout" if self.path.suffix.lower() == ".pdf" and has_layout_reader() else ""
        return f"{content_digest}/{passage_tokens}/{CHUNKER_VERSION}{reader_suffix}"

    def read_passages(self, passage_tokens: int) -> Iterator[SearchResult]:
        """An unreadable file is skipped with a warning, but an invalid row in a passage table raises `InputError`."""
        if package := _REQUIRED_PACKAGES.get(self.path.suffix.lower()):
            check_installed(package, "documents")
        try:
            rows = (
                read_rows(self.path, parse_passage) if self.is_table else self._read_document_passages(passage_tokens)
            )
            passages = (passage for passage in rows if passage.text or passage.title)
            # Read the first row eagerly, so that a table that contains no passages is detected here.
            return chain(list(islice(passages, 1)), passages)
        except InputError as error:
            if self.is_explicit and self.is_table:
                raise
            logger.warning(f"Skipped {error}")
            return iter(())

    def _read_document_passages(self, passage_tokens: int) -> list[SearchResult]:
        try:
            if self.path.stat().st_size > MAX_FILE_BYTES:
                raise InputError(f"over the limit of {MAX_FILE_BYTES:,} bytes")
            document = DOCUMENT_READERS.get(self.path.suffix.lower(), read_text)(self.path.read_bytes())
            default_title = PurePath(self.name).stem.replace("_", " ")
            passages = chunk_document(document, self.name, default_title, passage_tokens)
            if not passages and not any(section.has_navigation for section in document.sections):
                raise InputError("contains no text")
        except (InputError, OSError) as error:
            raise InputError(f"{self.path}: {getattr(error, 'strerror', None) or error}") from None
        return passages


def select_root_name(path: Path, existing_names: Iterable[str]) -> str:
    """Return the shortest suffix of `path` under which no file name can collide with one under `existing_names`."""
    existing_paths = [PurePath(name) for name in existing_names]
    for length in range(1, len(path.parts)):
        suffix = PurePath(*path.parts[-length:])
        if not any(suffix.is_relative_to(other) or other.is_relative_to(suffix) for other in existing_paths):
            return _escape_path(suffix)
    return _escape_path(path)


def find_sources(root_name: str, root: Path, exclude: Sequence[str]) -> list[SourceFile]:
    """Return `root` if it is a file, or else the supported files under it, sorted by path."""
    if root.is_dir():
        paths = _scan_directory(root, exclude)
        return [
            SourceFile(f"{root_name}/{_escape_path(path.relative_to(root))}", path, is_explicit=False) for path in paths
        ]
    if not root.is_file():
        return []
    if root.suffix and not _is_supported(root):
        raise InputError(
            f"{root}: unsupported file type; expected one of {' '.join([*DOCUMENT_READERS, *TABLE_SUFFIXES])}"
        )
    return [SourceFile(root_name, root, is_explicit=True)]


def _scan_directory(root: Path, exclude: Sequence[str]) -> list[Path]:
    file_paths = []
    skipped_counts = Counter[str]()
    for directory, directory_names, file_names in os.walk(root, onerror=_log_scan_error):
        subdirectory_names = set(directory_names)
        names = [*directory_names, *file_names]
        directory_names.clear()  # `os.walk` descends only into the names that are appended below
        for name in names:
            if name.startswith((".", "~$")):  # "~$" marks Word's lock files
                continue
            path = Path(directory, name)
            if any(path.relative_to(root).match(pattern) for pattern in exclude if pattern):
                continue
            is_directory = name in subdirectory_names
            if path.is_symlink():  # its target is either indexed directly or outside `root`
                skipped_counts["links"] += 1
            elif is_output_directory(path) if is_directory else _is_supported(path) and is_output_file(path):
                skipped_counts["written by searchtune"] += 1
            elif is_directory:
                directory_names.append(name)
            elif path.is_file() and _is_supported(path):
                file_paths.append(path)
            elif path.is_file():
                skipped_counts[path.suffix.lower() or "without an extension"] += 1
    if skipped_counts:
        summary = ", ".join(f"{count:,} {category}" for category, count in skipped_counts.most_common(12))
        logger.info(f"Not read in {root}: {summary}")
    return sorted(file_paths)


def _log_scan_error(error: OSError) -> None:
    logger.warning(f"Skipped {error.filename}: {error.strerror}")


def _is_table(path: Path) -> bool:
    return path.name.lower().removesuffix(".gz").endswith(TABLE_SUFFIXES)


def _is_supported(path: Path) -> bool:
    return path.suffix.lower() in DOCUMENT_READERS or _is_table(path)


def _escape_path(path: PurePath) -> str:
    return os.fsencode(path.as_posix()).decode(errors="backslashreplace")
