"""Lists and objects that a table cell serializes as JSON, or as the `repr` of a Python or NumPy value."""

import ast
import json
import re
import warnings
from contextlib import suppress
from typing import Any

from searchtune.utils.readers.formats import decode_row
from searchtune.utils.readers.rows import TableCell

MAX_LITERAL_CHARS = 1_000_000  # of a `repr`, which is parsed in Python

_WHITESPACE = re.compile(r"\s*")
_STRING = re.compile(r"""u?(?:'(?:[^'\\\n]|\\.)*+'|"(?:[^"\\\n]|\\.)*+")""")
_NUMBER = re.compile(r"[-+]?(?:(?:0|[1-9]\d*)(\.\d*)?|(\.\d+))([eE][-+]?\d+)?")
_CONSTANTS = {"True": True, "False": False, "np.True_": True, "np.False_": False}
_CONSTANTS_AND_NULLS = _CONSTANTS | dict.fromkeys(("None", "nan", "<NA>", "NaT"))
_CONSTANT = re.compile("|".join(map(re.escape, _CONSTANTS_AND_NULLS)))
_CALL_START = re.compile(r"(?:array|list|np\.\w+)\(")
_CALL_END = re.compile(r"(?:,\s*shape=\([\d, ]*\))?(?:,\s*dtype=[\w'<>|]+)?\)")
_CLOSING_BRACKETS = {"[": "]", "(": ")", "{": "}"}
_BOOLEANS = dict.fromkeys(("true", "yes", "1", "1.0"), True) | dict.fromkeys(("false", "no", "0", "0.0"), False)


def decode_cell(value: Any) -> Any:
    """The list or object that a `TableCell` serializes. Any other value is returned unchanged."""
    if isinstance(value, TableCell) and value.startswith(("[", "{")):
        for parse in (json.loads, _parse_repr):
            with suppress(ValueError, SyntaxError, RecursionError):
                return decode_row(json.dumps(parse(value), ensure_ascii=False))
    return value


def decode_field(value: Any) -> Any:
    """Like `decode_cell`, for a field that is never plain text, and that some datasets store as a string."""
    return decode_cell(TableCell(value.strip())) if isinstance(value, str) else value


def parse_boolean(value: Any) -> bool | None:
    """None if `value` is not a boolean. pandas writes 1.0 and 0.0 in an integer column that has nulls."""
    return _BOOLEANS.get(str(value).strip().lower())


def _parse_repr(text: str) -> Any:
    """`ast.literal_eval` would concatenate the strings in NumPy's `['a' 'b']`."""
    if len(text) > MAX_LITERAL_CHARS:
        raise ValueError("longer than MAX_LITERAL_CHARS")
    with warnings.catch_warnings(action="ignore"):  # an invalid escape sequence is preserved
        value, end = _parse_value(text, 0)
    if end < len(text):
        raise ValueError("text follows the value")
    return value


def _parse_value(text: str, start: int) -> tuple[Any, int]:
    """The value at offset `start`, and the offset after it."""
    if match := _STRING.match(text, start):
        return ast.literal_eval(match[0]), match.end()
    if match := _NUMBER.match(text, start):
        return float(match[0]) if match.lastindex else int(match[0]), match.end()
    if match := _CONSTANT.match(text, start):
        return _CONSTANTS_AND_NULLS[match[0]], match.end()
    if match := _CALL_START.match(text, start):
        value, end = _parse_value(text, match.end())
        if match := _CALL_END.match(text, end):
            return value, match.end()
    elif text[start : start + 1] in _CLOSING_BRACKETS:
        return _parse_container(text, start)
    raise ValueError(f"no value at offset {start}")


def _parse_container(text: str, start: int) -> tuple[Any, int]:
    closing_bracket, is_object = _CLOSING_BRACKETS[text[start]], text[start] == "{"
    items: list[Any] = []
    separators = set()
    offset = _skip_whitespace(text, start + 1)
    while not text.startswith(closing_bracket, offset):
        item, end = _parse_value(text, offset)
        offset = _skip_whitespace(text, end)
        if is_object:
            if not text.startswith(":", offset) or isinstance(item, list | dict):
                raise ValueError(f"no object key before offset {offset}")
            value, end = _parse_value(text, _skip_whitespace(text, offset + 1))
            item, offset = (item, value), _skip_whitespace(text, end)
        items.append(item)
        if text.startswith(",", offset):
            separators.add(",")
            offset = _skip_whitespace(text, offset + 1)
        elif not text.startswith(closing_bracket, offset):
            separators.add(" " if offset > end and text[start] == "[" else "")
        # NumPy separates all items with whitespace, so a mix of separators is a missing comma.
        if "" in separators or len(separators) > 1:
            raise ValueError(f"no separator at offset {offset}")
    return dict(items) if is_object else items, offset + 1


def _skip_whitespace(text: str, offset: int) -> int:
    match = _WHITESPACE.match(text, offset)
    return match.end() if match else offset
