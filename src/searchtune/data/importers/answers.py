"""Selects a row's gold answer column and parses its value."""

import json
import re
from typing import Any

from searchtune.types import Row
from searchtune.utils.errors import InputError
from searchtune.utils.readers.cells import decode_cell, decode_field
from searchtune.utils.readers.rows import normalize_field_name, pop_field

_GOLD_FIELDS = ("answers", "golden_answers", "gold_answer", "ground_truth", "ground_truths")
"""These take precedence over `answer`, which evaluation exports use for the evaluated system's output."""
ANSWER_FIELDS = (*_GOLD_FIELDS, "answer", "final_answer")
_POSSIBLE_GOLD_FIELDS = ("golden_answer", "reference_answer", "correct_answer", "expected_answer", "expected_output")
"""Never read as gold, but `answer` is ambiguous if one of them differs from it."""
_LIST_FIELDS = ("answers", "golden_answers", "ground_truth", "ground_truths")
_STRING_LIST = re.compile(r"""\s*\[\s*["']""")
_ALIAS_SEPARATOR = "<|answer_split|>"


def pop_answers(row: Row) -> Any:
    """Remove and return the gold answer or list of answers. Raises `InputError` if two columns conflict."""
    field_names = set(map(normalize_field_name, row))
    # A row with an empty `ground_truth` has no gold answer: its `answer` is still the system's output.
    has_gold_column = not field_names.isdisjoint(("gold_answer", "ground_truth", "ground_truths"))
    candidates = _get_candidates(row, field_names, _GOLD_FIELDS)
    if not candidates:
        candidates = _get_candidates(
            row, field_names, ("final_answer",) if has_gold_column else ("answer", "final_answer")
        )
        if "answer" in candidates:
            candidates |= _get_candidates(row, field_names, _POSSIBLE_GOLD_FIELDS)
            if not field_names.isdisjoint(("contexts", "retrieved_contexts")):  # Ragas stores gold in `reference`
                candidates |= _get_candidates(row, field_names, ("reference",))
    if not candidates:
        return None
    answer_sets = {
        name: {text.strip().casefold() for text in flatten_answers(value)} for name, value in candidates.items()
    }
    selected = max(candidates, key=lambda name: len(answer_sets[name]))
    for name, answers in answer_sets.items():
        if not answers <= answer_sets[selected]:
            raise InputError(
                f"`{selected}` and `{name}` hold different answers; remove one, "
                "or select the gold column with `data import --columns.answers`"
            )
    pop_field(row, selected)
    return candidates[selected]


def flatten_answers(value: Any) -> list[str]:
    """Return the scalars in `value` as text. WebDancer nests its lists twice."""
    if isinstance(value, list):
        return [text for item in value for text in flatten_answers(item)]
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return [str(value)] if isinstance(value, str | int | float) else []


def _get_candidates(row: Row, field_names: set[str], names: tuple[str, ...]) -> Row:
    values = {name: _parse_answers(name, pop_field(dict(row), name)) for name in names if name in field_names}
    return {name: value for name, value in values.items() if value not in (None, [])}


def _parse_answers(name: str, value: Any) -> Any:
    # A list that passed through CSV remains a string when pandas writes it as JSON or Parquet.
    is_serialized = name in _LIST_FIELDS and isinstance(value, str) and _STRING_LIST.match(value)
    value = decode_field(value) if is_serialized else decode_cell(value)
    if not isinstance(value, list):
        aliases = _split_aliases(value)
        return aliases if len(aliases) > 1 else aliases[0]
    return [alias for item in value if item is not None for alias in _split_aliases(item)]


def _split_aliases(value: Any) -> list[Any]:
    if isinstance(value, str) and _ALIAS_SEPARATOR in value:
        return value.split(_ALIAS_SEPARATOR)
    return [json.dumps(value) if isinstance(value, bool) else value]
