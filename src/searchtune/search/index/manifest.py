"""The index manifest, which lists settings and files. Replacing it atomically commits an update."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from searchtune.settings.base import Settings
from searchtune.settings.index import IndexSettings
from searchtune.utils.errors import InputError
from searchtune.utils.files import check_format_version, compute_fingerprint, write_text

FORMAT_VERSION = 3
OLDEST_FORMAT_VERSION = 2
MANIFEST_FILE = "searchtune-index.json"
REBUILD_ADVICE = "rebuild the index with `searchtune index PATHS --out NEW_DIRECTORY`"


@dataclass(frozen=True)
class IndexedFile:
    """A source file, whose passages have the `count` serial numbers that start at `first`."""

    root: str
    name: str
    is_table: bool
    digest: str
    first: int
    count: int


class IndexManifest(Settings):
    format_version: int = FORMAT_VERSION
    """An update retains it, because a different ranking would prevent stopped runs from resuming."""
    settings: IndexSettings = IndexSettings()
    roots: dict[str, str] = {}  # noqa: RUF012 (pydantic copies defaults)
    """Maps the name that results cite to the absolute path of a source file or directory."""
    files: list[IndexedFile] = []  # noqa: RUF012
    generation: int = 0
    serials: int = 0
    """The number of serial numbers assigned, including those of removed passages."""

    @classmethod
    def load(cls, directory: Path) -> Self:
        path = directory / MANIFEST_FILE
        if not path.is_file():
            raise InputError(f"{directory}: not an index; build one with `searchtune index`")
        try:
            values = dict(json.loads(path.read_bytes()))
        except (ValueError, TypeError, RecursionError):
            raise InputError(f"{path}: corrupt; rebuild the index in a new directory") from None
        if values.get("format_version") != OLDEST_FORMAT_VERSION:
            check_format_version(path, values, FORMAT_VERSION, REBUILD_ADVICE)
        return cls.parse(values, str(path))

    def save(self, directory: Path) -> None:
        write_text(directory / MANIFEST_FILE, json.dumps(self.model_dump()))

    @property
    def is_version_2(self) -> bool:
        """Version 2 has no identifier terms, no windows and no approximate vector index."""
        return self.format_version == OLDEST_FORMAT_VERSION

    @property
    def passage_count(self) -> int:
        return sum(file.count for file in self.files)

    @property
    def content_fingerprint(self) -> str:
        """Depends only on the passages and their order, not on absolute paths or the update history."""
        return compute_fingerprint([file.digest if file.is_table else [file.name, file.digest] for file in self.files])

    @property
    def embedding_fingerprint(self) -> str:
        inputs = [self.settings.embedder, self.settings.passage_prefix]
        return compute_fingerprint(inputs if self.is_version_2 else [*inputs, self.format_version])

    @property
    def terms_directory_name(self) -> str:
        return f"terms-{self.generation:016x}"

    @property
    def vectors_file_name(self) -> str:
        return f"vectors-{compute_fingerprint([self.content_fingerprint, self.embedding_fingerprint])}"
