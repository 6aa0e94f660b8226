"""Dynamic imports: user plugins (`module:object` or `file.py:object`) and optional dependencies."""

import inspect
import sys
from collections.abc import Awaitable
from dataclasses import dataclass
from functools import reduce
from importlib import import_module
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from searchtune.utils.errors import InputError
from searchtune.utils.files import compute_fingerprint


@dataclass(frozen=True)
class Plugin:
    name: str
    value: Any
    """The imported object, or an instance if it is a class."""
    version: str
    """A fingerprint of its source file, so that a run cannot resume with edited code."""


def load_plugin(path: str) -> Plugin:
    source, _, name = path.rpartition(":")
    if not source or not name:
        raise InputError(f"{path}: expected module:object or file.py:object")
    try:
        module = _import_file(Path(source).expanduser()) if source.endswith(".py") else import_module(source)
        value = reduce(getattr, name.split("."), module)
        source_file = getattr(module, "__file__", None)
        code = Path(source_file).read_bytes() if source_file else b""
        return Plugin(name, value() if inspect.isclass(value) else value, compute_fingerprint(code.hex()))
    except Exception as error:
        raise InputError(f"{path}: cannot be loaded: {type(error).__name__}: {error}") from None


def resolve_plugin_path(path: str, base_directory: Path) -> str:
    """Resolve the file in `file.py:object` against `base_directory`. Other values are returned unchanged."""
    source, _, name = path.rpartition(":")
    return f"{(base_directory / Path(source).expanduser()).resolve()}:{name}" if source.endswith(".py") else path


async def await_if_needed[T](result: T | Awaitable[T]) -> T:
    """User functions may be synchronous or asynchronous."""
    return await result if isinstance(result, Awaitable) else result


def check_installed(module: str, extra: str) -> None:
    if not find_spec(module):
        raise InputError(f"{module} is not installed; in searchtune's source directory, run: pip install '.[{extra}]'")


def import_optional_module(module: str, extra: str) -> ModuleType:
    check_installed(module, extra)
    return import_module(module)


def _import_file(file: Path) -> ModuleType:
    spec = spec_from_file_location(f"searchtune_plugin_{compute_fingerprint(str(file.resolve()))}", file)
    assert spec
    module = module_from_spec(spec)
    sys.modules[spec.name] = module  # `dataclass` looks up the module of its class
    exec(compile(file.read_bytes(), file, "exec"), vars(module))  # cached bytecode can be stale within one mtime tick
    return module
