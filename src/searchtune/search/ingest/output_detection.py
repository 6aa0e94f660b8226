"""Detects searchtune's output under a source directory, so that it is never indexed as a document."""

import re
from pathlib import Path

from searchtune.search.index.manifest import MANIFEST_FILE
from searchtune.utils import cache, spending
from searchtune.utils.files import get_stamp_path
from searchtune.utils.run_directory import CONFIG_FILE

REPORT_MARKER = '<meta name="generator" content="searchtune">'
_HEADER_BYTES = 4096
_MARKER_FILES = (MANIFEST_FILE, "searchtune.json")  # of an index, and of a model
# These names are common, so the file must also start with the keys that searchtune writes.
_MARKER_HEADERS = {
    CONFIG_FILE: re.compile(r'format_version = \d+\s+stage = "'),  # a stage, a run or a comparison
    "inputs.json": re.compile(r'\{\s*"format_version": \d+,\s*"stage": "'),  # an entry of a comparison's store
    "agent.json": re.compile(r'\{\s*"format_version": \d+,.*"system_prompt"', re.DOTALL),  # an exported model
}


def is_output_directory(directory: Path) -> bool:
    ledger_files = (cache.CACHE_FILE, spending.SPENDING_FILE) if directory.suffix == ".ledger" else ()
    return any(_read_header(directory / name) for name in (*_MARKER_FILES, *ledger_files)) or any(
        pattern.match(_read_header(directory / name)) for name, pattern in _MARKER_HEADERS.items()
    )


def is_output_file(path: Path) -> bool:
    """False for the passages that `data import` writes, which are meant to be indexed."""
    if path.suffix.lower() in (".html", ".htm", ".xhtml"):
        return REPORT_MARKER in _read_header(path)
    return bool(_read_header(get_stamp_path(path)))


def _read_header(path: Path) -> str:
    """Empty unless `path` is a readable regular file."""
    try:
        if not path.is_file():
            return ""
        with path.open("rb") as file:
            return file.read(_HEADER_BYTES).decode(errors="replace")
    except OSError:
        return ""
