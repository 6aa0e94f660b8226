"""A stage's output directory: locked by one job, and resumable only with its original settings."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

import tomli_w
from filelock import FileLock, Timeout

from searchtune.types import Row
from searchtune.utils.errors import InputError
from searchtune.utils.files import check_format_version, write_text
from searchtune.utils.readers.formats import read_text
from searchtune.utils.readers.nesting import load_toml

FORMAT_VERSION = 1
CONFIG_FILE = "config.toml"
MAX_TOML_BYTES = 1_000_000
_RESULT_PATTERNS = ("*.jsonl", "sft/*.jsonl", "checkpoints/step-*")


def read_toml(path: Path) -> Row:
    text = read_text(path, MAX_TOML_BYTES)
    try:
        return dict(load_toml(text))
    except ValueError as error:
        raise InputError(f"{path}: {error}") from None


def read_config(directory: Path) -> Row:
    config = read_toml(directory / CONFIG_FILE)
    check_format_version(directory / CONFIG_FILE, config, FORMAT_VERSION, "start the job again with a new --out")
    return config


def has_results(directory: Path) -> bool:
    """Whether there is a log or checkpoint. Without one, a failed job can be rerun with different settings."""
    paths = (path for pattern in _RESULT_PATTERNS for path in directory.glob(pattern))
    return any(path.is_dir() or path.stat().st_size for path in paths if path.name != "demos.jsonl")


def read_resumed_config(directory: Path) -> Row | None:
    """Return the saved config, or None if a job in `directory` would start afresh."""
    return read_config(directory) if (directory / CONFIG_FILE).exists() and has_results(directory) else None


@contextmanager
def open_run_directory(
    directory: Path,
    config: Row,
    mutable_keys: Collection[str] = (),
    non_default_values: Row | None = None,
    implied_values: Row | None = None,
) -> Iterator[None]:
    """Lock `directory` and save `config`. Once it has results, only keys and tables in `mutable_keys` may change.

    If `non_default_values` is passed, a key that the saved config predates is accepted unless it is among them.
    `implied_values` are for the keys that it predates, if their defaults differ from the behaviour at that time.
    """
    config = {"format_version": FORMAT_VERSION} | config
    config_file = directory / CONFIG_FILE
    if directory.is_file() or (not config_file.exists() and any(directory.glob("[!.]*"))):
        raise InputError(f"{directory}: contains files that searchtune did not write; choose another --out")
    directory.mkdir(parents=True, exist_ok=True)
    lock = FileLock(directory / ".lock", blocking=False)
    try:
        lock.acquire()
    except Timeout:
        raise InputError(f"{directory}: another job is using this directory") from None
    try:
        if config_file.exists():
            saved_config = read_config(directory)
            if saved_config["stage"] != config["stage"] or has_results(directory):
                saved_values = _flatten_table(implied_values or {}) | _flatten_table(saved_config)
                current_values = _flatten_table(config)
                if non_default_values is not None:
                    new_keys = current_values.keys() - saved_values.keys() - _flatten_table(non_default_values).keys()
                    mutable_keys = [*mutable_keys, *new_keys]
                _check_config_unchanged(directory, saved_values, current_values, mutable_keys)
        write_text(config_file, tomli_w.dumps(config))
        yield
    finally:
        lock.release()


def _check_config_unchanged(
    directory: Path, saved_values: Row, current_values: Row, mutable_keys: Collection[str]
) -> None:
    for key in saved_values | current_values:
        is_mutable = any(f"{key}.".startswith(f"{mutable_key}.") for mutable_key in mutable_keys)
        if is_mutable or saved_values.get(key) == current_values.get(key):
            continue
        if key.startswith("fingerprints."):
            change = f"the content of `{key.partition('.')[2]}` has changed"
        else:
            change = f"{key} was {saved_values.get(key)!r} and is now {current_values.get(key)!r}"
        raise InputError(f"{directory}: cannot resume, because {change}. Restore it, or choose another --out")


def _flatten_table(table: Row, prefix: str = "") -> Row:
    values: Row = {}
    for key, value in table.items():
        if isinstance(value, dict):
            values |= _flatten_table(value, f"{prefix}{key}.")
        else:
            values[prefix + key] = value
    return values
