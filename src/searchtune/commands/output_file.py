"""The JSONL output of `grade`, `rescore` and the `data` commands, with locking and overwrite protection."""

import json
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from searchtune.types import Row
from searchtune.utils.errors import InputError, RunError
from searchtune.utils.files import (
    PathLike,
    check_format_version,
    compute_fingerprint,
    get_stamp_path,
    lock_path,
    write_rows,
    write_text,
)
from searchtune.utils.funnel import Funnel
from searchtune.utils.logging import logger
from searchtune.utils.readers.formats import DELIMITED_SUFFIXES, WORKBOOK_SUFFIXES

SUMMARY_FORMAT_VERSION = 1


def validate_jsonl_path(output_file: PathLike) -> Path:
    path = Path(output_file)
    if path.is_dir() or path.suffix.lower() in (*DELIMITED_SUFFIXES, *WORKBOOK_SUFFIXES, ".gz", ".parquet"):
        raise InputError(f"{output_file}: must be a file for plain JSONL")
    return path


def get_ledger_path(output_file: PathLike) -> Path:
    return Path(f"{Path(output_file)}.ledger")


class OutputFile:
    """A file stamped with a fingerprint of its `inputs`. Only a job with the same inputs, such as a retry of failed
    requests, may overwrite it."""

    def __init__(self, output_file: PathLike, inputs: Any) -> None:
        self._path = validate_jsonl_path(output_file)
        self._input_fingerprint = compute_fingerprint(inputs)
        self._stamp_path = get_stamp_path(self._path)
        self._summary_path = self._path.with_name(f".{self._path.name}.summary")
        self._check_overwrite()

    def acquire_lock(self) -> AbstractContextManager[None]:
        """Hold this lock for the entire job, so that a concurrent job is rejected before it makes paid requests."""
        return lock_path(self._path)

    def write_rows(self, rows: Iterable[Row]) -> None:
        def iterate_then_stamp() -> Iterator[Row]:
            yield from rows  # if this raises, no stamp may remain
            write_text(self._stamp_path, self._input_fingerprint)

        with self.acquire_lock():
            self._check_overwrite()  # another job may have written the file since `__init__`
            write_rows(self._path, iterate_then_stamp())

    def write_results(
        self, rows: list[Row], funnel: Funnel, retryable_reasons: Iterable[str], extra_fields: Row
    ) -> Row:
        """Write `rows` and return the job's summary, which is saved only if no drop reason is retryable."""
        retryable_count = sum(funnel.drop_counts.get(reason, 0) for reason in retryable_reasons)
        if not rows:
            hint = "; run the same command to retry the failed requests" if retryable_count else ""
            raise RunError(
                "\n".join([f"nothing was kept, so {self._path} is not written{hint}", *funnel.format_lines()])
            )
        self._summary_path.unlink(missing_ok=True)
        self.write_rows(rows)
        summary = {"format_version": SUMMARY_FORMAT_VERSION, "funnel": funnel.to_row()} | extra_fields
        if retryable_count:
            logger.warning(
                f"{retryable_count:,} rows were dropped after failed requests; run the same command to retry"
            )
        else:
            write_text(self._summary_path, json.dumps(summary))
        return summary

    def load_summary(self) -> Row | None:
        """Return the saved summary, or None if the job is incomplete or has requests to retry."""
        if not (self._path.exists() and self._summary_path.exists()):
            return None
        summary: Row = json.loads(self._summary_path.read_text(encoding="utf-8"))
        check_format_version(self._summary_path, summary, SUMMARY_FORMAT_VERSION)
        return summary

    def _check_overwrite(self) -> None:
        if not self._path.exists():
            return
        if not self._stamp_path.exists() or self._stamp_path.read_text() != self._input_fingerprint:
            raise InputError(
                f"{self._path}: already exists, from different inputs or settings; delete it, or choose another --out"
            )
