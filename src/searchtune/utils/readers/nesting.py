"""Depth limits for untrusted JSON and TOML, so that copying, templating and logging cannot overflow the stack."""

import json
import re
import tomllib
from contextlib import suppress
from typing import Any

from searchtune.utils.errors import InputError

MAX_DEPTH = 100
MAX_CALL_DEPTH = 32  # lower, because a tool call is logged inside a row that must satisfy MAX_DEPTH
_DEEP_KEY = re.compile(rf"""(?:\.[ \t]*(?:[\w-]+|"(?:[^"\\\n]|\\.)*"|'[^'\n]*')[ \t]*){{{MAX_DEPTH}}}""")


def check_depth(value: Any, max_depth: int = MAX_DEPTH) -> Any:
    """Return `value`, or raise if its lists and objects are nested more than `max_depth` deep."""
    containers: list[Any] = [[value]]
    for _ in range(max_depth + 1):
        children = (
            child for parent in containers for child in (parent.values() if isinstance(parent, dict) else parent)
        )
        containers = [child for child in children if isinstance(child, (dict, list, tuple))]
        if not containers:
            return value
    raise InputError(f"nested more than {max_depth} deep")


def load_toml(text: str) -> Any:
    """Raises `ValueError` if `text` is invalid or nested too deeply."""
    with suppress(RecursionError):
        if not _DEEP_KEY.search(text):  # tomllib parses a dotted key in quadratic time and memory
            return check_depth(tomllib.loads(text))
    raise InputError(f"nested more than {MAX_DEPTH} deep")


def decode_call_json(value: Any) -> Any:
    """Decode a tool call or its arguments, if still text. Raises `ValueError` unless it can be logged as JSON."""
    try:
        value = check_depth(json.loads(value) if isinstance(value, str) else value, MAX_CALL_DEPTH)
    except RecursionError:
        raise InputError(f"nested more than {MAX_CALL_DEPTH} deep") from None
    json.dumps(value, ensure_ascii=False, allow_nan=False).encode()  # json.loads accepts lone surrogates and NaN
    return value
