"""Atomic writes, file locks, append-only JSONL logs, fingerprints and format versions."""

import filecmp
import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from searchtune.types import Row
from searchtune.utils.errors import InputError

PathLike = str | os.PathLike[str]
Paths = PathLike | Sequence[PathLike]
# safetensors and tokenizers raise exceptions without an `errno`; only the text of Rust's std::io::Error has it.
_RUST_OS_ERROR = re.compile(r"\(os error (\d+)\)")


def to_path_sequence(paths: Paths) -> Sequence[PathLike]:
    return [paths] if isinstance(paths, str | os.PathLike) else paths


def format_jsonl(rows: Iterable[Row]) -> str:
    return "".join(json.dumps(row, ensure_ascii=False, allow_nan=False) + "\n" for row in rows)


def append_rows(path: Path, rows: Iterable[Row]) -> None:
    """Append all rows or none: a partial line from a full disk would corrupt the next row. SIGKILL can leave one."""
    text = format_jsonl(rows)
    original_size = path.stat().st_size if path.exists() else 0
    try:
        with annotate_write_errors(path), path.open("a", encoding="utf-8", newline="") as file:
            file.write(text)
    except BaseException:
        with suppress(OSError):
            os.truncate(path, original_size)
        raise


def read_log(path: Path) -> list[Row]:
    """Read a JSONL log, ignoring a partial last line from a running or killed job."""
    if not path.exists():
        return []
    with path.open("rb") as file:
        return [
            parse_log_row(path, line_number, line) for line_number, line in enumerate(file, 1) if line.endswith(b"\n")
        ]


def parse_log_row(path: Path, line_number: int, line: bytes) -> Row:
    try:
        return dict(json.loads(line))
    except (ValueError, TypeError):
        raise InputError(
            f"{path}, line {line_number}: is corrupt; delete that line, and run the command again"
        ) from None


def recover_rows(path: Path) -> list[Row]:
    """Truncate a log's partial last line, so that it is safe to append to, and return its rows."""
    if path.exists():
        os.truncate(path, path.read_bytes().rfind(b"\n") + 1)
    return read_log(path)


def remove_path(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def remove_atomically(path: Path) -> None:
    """Rename, then delete, so that a crash never leaves a partial directory at `path`."""
    hidden_path = path.with_name(f".{path.name}.discarded")
    remove_path(hidden_path)
    if path.exists():
        remove_path(path.rename(hidden_path))


@contextmanager
def annotate_write_errors(path: Path) -> Iterator[None]:
    """Re-raise a failed write as an `OSError` whose filename is `path`."""
    try:
        yield
    except Exception as error:
        if isinstance(error, OSError) and error.errno and not error.filename:
            raise OSError(error.errno, error.strerror, str(path)) from None
        if not isinstance(error, InputError) and (match := _RUST_OS_ERROR.search(str(error))):
            errno = int(match[1])
            raise OSError(errno, os.strerror(errno), str(path)) from None
        raise


@contextmanager
def lock_path(target: Path, blocking: bool = False) -> Iterator[None]:
    """Lock `target` against other processes and threads. The OS releases the lock if the process is killed."""
    target.parent.mkdir(parents=True, exist_ok=True)
    lock_file = target.absolute().with_name(f".{target.name}.lock")
    lock = FileLock(lock_file, is_singleton=True)
    try:
        lock.acquire(blocking=blocking)
    except Timeout:
        raise InputError(f"{target}: another job is writing this") from None
    try:
        yield
    finally:
        if lock.lock_counter == 1:
            with suppress(OSError):  # Windows cannot delete an open file; filelock deletes it on release there
                lock_file.unlink()
        lock.release()


@contextmanager
def write_atomically(target: Path, blocking: bool = False) -> Iterator[Path]:
    """Yield a temporary path for a file or directory. On success it is fsynced and renamed to `target`."""
    temporary_path = target.with_name(f".{target.name}.partial")
    with lock_path(target, blocking), annotate_write_errors(target):
        remove_path(temporary_path)
        try:
            yield temporary_path
            for path in (temporary_path, *temporary_path.rglob("*")):
                if path.is_file():
                    with path.open("r+b") as file:
                        os.fsync(file.fileno())
            if temporary_path.is_dir():
                remove_atomically(target)
            temporary_path.replace(target)
        finally:
            remove_path(temporary_path)


def write_text(path: Path, text: str) -> None:
    """Waits for the lock, because `report` and a running job can write the same file."""
    with write_atomically(path, blocking=True) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")


def write_json(path: Path, value: Row) -> None:
    write_text(path, json.dumps(value, indent=2, ensure_ascii=False) + "\n")


def write_rows(path: Path, rows: Iterable[Row]) -> None:
    """Write JSONL. NaN, which pandas uses for missing values in user-defined fields, becomes null."""
    with write_atomically(path) as temporary_path:
        _write_jsonl(temporary_path, rows)


def write_new_rows(rows_by_path: dict[Path, Iterable[Row]]) -> None:
    """Like `write_rows`, but writes nothing if any of the files exists with different content."""
    with ExitStack() as stack:
        for path, rows in rows_by_path.items():
            temporary_path = stack.enter_context(write_atomically(path))
            _write_jsonl(temporary_path, rows)
            if path.exists() and not filecmp.cmp(temporary_path, path, shallow=False):
                raise InputError(f"{path}: already exists with other content; delete it, or choose another name")


def get_stamp_path(output_file: Path) -> Path:
    """The hidden file that records the inputs and settings from which a command wrote `output_file`."""
    return output_file.with_name(f".{output_file.name}.source")


def compute_fingerprint(value: Any) -> str:
    """A 64-bit hex digest of `value` as JSON. Other objects are serialized with `vars`."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=vars).encode()).hexdigest()[:16]


def compute_file_fingerprint(path: Path) -> str:
    """Empty if the file cannot be opened; the row reader reports that error."""
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:16]
    except OSError:
        return ""


def check_format_version(
    path: PathLike,
    metadata: Row,
    supported_version: int,
    remedy: str = "run the command that wrote it with a new --out",
) -> None:
    """`remedy` tells the user how to replace a file whose version is invalid or older than `supported_version`."""
    version = metadata.get("format_version")
    if version == supported_version:
        return
    if not isinstance(version, int):
        raise InputError(f"{path}: has no valid `format_version`; restore the file from a backup, or {remedy}")
    mismatch = f"{path}: has format version {version}, and this searchtune reads version {supported_version}"
    if version > supported_version:
        raise InputError(f"{mismatch}; a newer release wrote it, so upgrade searchtune")
    raise InputError(f"{mismatch}; use the older release that wrote it, or {remedy}")


def _write_jsonl(path: Path, rows: Iterable[Row]) -> None:
    with path.open("w", encoding="utf-8") as file:
        for row in rows:
            try:
                file.write(format_jsonl([row]))
            except ValueError:  # NaN or infinity
                file.write(format_jsonl([json.loads(json.dumps(row), parse_constant=lambda name: None)]))
