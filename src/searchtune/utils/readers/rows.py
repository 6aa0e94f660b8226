"""Types shared by the row readers, and access to a row's fields."""

import json
import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from searchtune.types import Row
from searchtune.utils.errors import InputError

_EMPTY_VALUES: tuple[object, ...] = (None, "", [])
_WORD_SEPARATORS = re.compile(r"[\s-]+")


class TableCell(str):
    """Text from a table, which may be a serialized list or object. See `cells.decode_cell`."""


@dataclass
class SourceLocation:
    """The location of the current row, such as "line 3", for error messages."""

    label: str = ""


@lru_cache(maxsize=4096)
def normalize_field_name(key: str) -> str:
    return _WORD_SEPARATORS.sub("_", key.strip().lower())


def pop_field(row: Row, *names: str) -> Any:
    """Pop the fields in `names` until one is non-empty, and return it. Keys match regardless of case and spacing."""
    for name in names:
        key = name if name in row else next((key for key in row if normalize_field_name(key) == name), None)
        if key is not None and (value := row.pop(key)) not in _EMPTY_VALUES:
            return value
    return None


def coerce_text(value: Any, name: str) -> str:
    """Convert field `name` to a string. Numbers are accepted, because exports often leave years and ids unquoted."""
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise InputError(f"`{name}` must be text, not {json.dumps(value)[:40]}")
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return str(value).strip()
