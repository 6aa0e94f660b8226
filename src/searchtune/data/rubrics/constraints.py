"""Reads the constraints file of `data rubrics`: rubrics that apply to every prompt, one per line."""

import json
import re
from dataclasses import dataclass
from pathlib import Path

from searchtune.rewards.graders.rubrics import parse_rubric
from searchtune.types import Row
from searchtune.utils.errors import InputError
from searchtune.utils.readers.formats import read_text

MAX_CONSTRAINTS = 24
_CONSTRAINT_LINE = re.compile(r"(?:[-*\u2022]\s+|\d+[.)]\s+)?(always:)?\s*(.*)", re.IGNORECASE)


@dataclass(frozen=True)
class Constraint:
    rubric: Row
    always: bool = False
    """Whether the constraint applies even when the user's request contradicts it."""


def read_constraints(path: Path) -> list[Constraint]:
    """Each line is a sentence for the judge, a typed rubric in JSON, or a `#` comment."""
    lines = read_text(path).splitlines()
    numbered_lines = [(number, line.strip()) for number, line in enumerate(lines, 1) if line.strip()]
    constraints = [
        _parse_constraint(line, f"{path}, line {number}") for number, line in numbered_lines if not line.startswith("#")
    ]
    if not 0 < len(constraints) <= MAX_CONSTRAINTS:
        raise InputError(f"{path}: has {len(constraints)} constraints; it needs 1 to {MAX_CONSTRAINTS}, one per line")
    return constraints


def _parse_constraint(line: str, location: str) -> Constraint:
    always, text = _CONSTRAINT_LINE.findall(line)[0]
    if "\x00" in text or not re.search(r"\w", text):
        raise InputError(f"{location}: not a constraint; save the file as UTF-8 text, with one per line")
    try:
        value = json.loads(text) if text.startswith("{") else text
    except (ValueError, RecursionError):
        raise InputError(f"{location}: not valid JSON; a typed rubric is one object on one line") from None
    try:
        return Constraint(parse_rubric(value).model_dump(exclude_defaults=True), bool(always))
    except InputError as error:
        raise InputError(f"{location}: {error}") from None
