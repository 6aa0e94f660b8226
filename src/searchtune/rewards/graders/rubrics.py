"""Rubric types and their parsing, with the rule-based checks of those that need no judge."""

import json
import re
from functools import cache
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

import regex
from pydantic import ConfigDict, Field, NonNegativeInt, field_validator, model_validator

from searchtune.rewards.graders.citations import RetrievedSources, escape_subscripts, extract_citations
from searchtune.rewards.graders.language import detect_language_mismatch, get_language_name
from searchtune.rewards.graders.tokenizer import UNSPACED
from searchtune.settings.base import Settings
from searchtune.types import Row, RubricResult
from searchtune.utils.errors import InputError
from searchtune.utils.readers.rows import coerce_text
from searchtune.utils.text import normalize_text, normalize_unicode

if TYPE_CHECKING:
    from markdown_it import MarkdownIt
    from markdown_it.tree import SyntaxTreeNode


MAX_MARKDOWN_CHARS = 50_000


MAX_RUBRICS = 64
PATTERN_TIMEOUT_SECONDS = 1.0

RubricText = Annotated[str, Field(min_length=1, max_length=10_000)]
_RECURSIVE = re.compile(r"(?<!\\)\(\?(?:R|[+-]?\d|&|P[>&])")
_LETTER = rf"[^\W_{UNSPACED}]"
_UNIT_PATTERNS = {  # compiled on first use, since wide Unicode ranges compile slowly
    "words": rf"[{UNSPACED}]|{_LETTER}[^\s{UNSPACED}]*",
    "characters": r"(?s).",
    "sentences": r"(?m)[^\W\d_].*?(?:(?<![.!?])[.!?]++[\"')*]*+(?=\s++[^a-z])|[\u3002\uff01\uff1f\u0964\u061f]|$)",
    "lines": r"\S.*",
    "paragraphs": r"\S.*(?:\n[ \t]*\S.*)*",
}


class Rubric(Settings):
    model_config = ConfigDict(defer_build=True)

    type: str
    safety: bool = False
    """Whether the rubric also counts toward an evaluation's safety pass rate."""

    def find_violation(self, text: str, sources: RetrievedSources | None) -> str | None:
        """Return the reason why `text` violates the rubric, or None if it is met."""
        raise NotImplementedError

    def check(self, text: str, sources: RetrievedSources | None) -> RubricResult:
        try:
            violation = self.find_violation(text, sources)
        except (TimeoutError, MemoryError) as error:
            exceeded_limit = (
                f"over {PATTERN_TIMEOUT_SECONDS:g} s" if isinstance(error, TimeoutError) else "too much memory"
            )
            return RubricResult(rubric=str(self), met=None, reason=f"the pattern took {exceeded_limit}")
        return RubricResult(rubric=str(self), met=not violation, reason=violation or "")

    def __str__(self) -> str:
        parameters = self.model_dump(exclude_defaults=True, exclude={"type", "safety"})
        return " ".join([self.type, *(f"{name}={value!r}" for name, value in parameters.items())])


class JudgeRubric(Rubric):
    text: RubricText
    keywords: Annotated[list[RubricText], Field(max_length=MAX_RUBRICS)] | None = None
    """If there is no judge, the rubric is met when the response contains all of these."""

    def find_violation(self, text: str, sources: RetrievedSources | None) -> str | None:
        for keyword in self.keywords or []:
            if ContainsRubric(type="contains", text=keyword).find_violation(text, sources):
                return f"lacks the keyword {keyword!r}"
        return None

    def __str__(self) -> str:
        return self.text


class LanguageRubric(Rubric):
    language: str

    @field_validator("language")
    @classmethod
    def _validate_language(cls, value: str) -> str:
        if not (name := get_language_name(value)):
            raise ValueError(f"{value!r} is not the English name or two-letter code of a language that can be detected")
        return name

    def find_violation(self, text: str, sources: RetrievedSources | None) -> str | None:
        actual_language = detect_language_mismatch(text, self.language)
        return actual_language and f"is in {actual_language}"


class ContainsRubric(Rubric):
    """Implements the types `contains` and `not_contains`."""

    text: RubricText
    case_sensitive: bool = False
    whole_word: bool = True

    def find_violation(self, text: str, sources: RetrievedSources | None) -> str | None:
        phrase = _normalize_text(self.text)
        left_boundary = f"(?<!{_LETTER})" if self.whole_word and re.match(_LETTER, phrase) else ""
        right_boundary = f"(?!{_LETTER})" if self.whole_word and re.match(_LETTER, phrase[-1:]) else ""
        flags = 0 if self.case_sensitive else re.IGNORECASE
        match = re.search(left_boundary + re.escape(phrase) + right_boundary, _normalize_text(text), flags)
        return _check_presence(match, self.type == "contains")


class PatternRubric(Rubric):
    """Implements the types `pattern` and `not_pattern`."""

    pattern: RubricText

    @field_validator("pattern")
    @classmethod
    def _validate_pattern(cls, value: str) -> str:
        # Compilation unrolls counted repeats, and the timeout does not cover compilation.
        repeat_product = 1
        for count in re.findall(r"\)\s*\{(\d+)", value):
            repeat_product *= max(1, int(count))
        if repeat_product * max(map(int, re.findall(r"(?<!\))\{(\d+)", value)), default=1) > 100_000:
            raise ValueError("its repeat counts multiply to more than 100,000")
        if _RECURSIVE.search(value):
            raise ValueError("it calls itself or one of its groups, which may not terminate")
        try:
            regex.compile(value)
        except (regex.error, RecursionError) as error:
            raise ValueError(f"not a regular expression ({error})") from None
        return value

    def find_violation(self, text: str, sources: RetrievedSources | None) -> str | None:
        match = regex.search(self.pattern, text, timeout=PATTERN_TIMEOUT_SECONDS)
        return _check_presence(match, self.type == "pattern")


class CountRubric(Rubric):
    min: NonNegativeInt | None = None
    max: NonNegativeInt | None = None

    @model_validator(mode="after")
    def _validate_range(self) -> Self:
        if self.min is not None and self.max is not None and self.min > self.max:
            raise ValueError("`min` is above `max`")
        return self

    def check_count(self, count: int, unit: str) -> str | None:
        """Return a violation if `count` is out of range. `min` defaults to 1, or to 0 if `max` is 0."""
        minimum = self.min
        if minimum is None:
            minimum = 0 if self.max == 0 else 1
        return f"has {count} {unit}" if count < minimum or (self.max is not None and count > self.max) else None


class LengthRubric(CountRubric):
    unit: Literal["words", "characters", "sentences", "lines", "paragraphs"] = "words"

    @model_validator(mode="after")
    def _validate_bounds(self) -> Self:
        if self.min is None and self.max is None:
            raise ValueError("needs `min` or `max`")
        return self

    def find_violation(self, text: str, sources: RetrievedSources | None) -> str | None:
        return self.check_count(len(re.findall(_UNIT_PATTERNS[self.unit], text.strip())), self.unit)


class ListRubric(CountRubric):
    numbered: bool | None = None

    def find_violation(self, text: str, sources: RetrievedSources | None) -> str | None:
        block_types = {None: ("ordered_list", "bullet_list"), True: ("ordered_list",), False: ("bullet_list",)}[
            self.numbered
        ]
        lists = (
            block
            for block in _parse_markdown_blocks(re.sub(r"(?m)^([ \t]*)\u2022", r"\1-", text))
            if block.type in block_types
        )
        return self.check_count(sum(bool(item.children) for block in lists for item in block.children), "list items")


class TableRubric(CountRubric):
    columns: list[str] = Field(default_factory=list)

    def find_violation(self, text: str, sources: RetrievedSources | None) -> str | None:
        """One valid table is sufficient."""
        violations = []
        for head, *bodies in (block.children for block in _parse_markdown_blocks(text) if block.type == "table"):
            column_names = {normalize_text(cell.children[0].content) for cell in head.children[0].children}
            if missing_columns := [name for name in self.columns if normalize_text(name) not in column_names]:
                violations.append(f"has no column {missing_columns[0]!r}")
            elif violation := self.check_count(sum(len(body.children) for body in bodies), "table rows"):
                violations.append(violation)
            else:
                return None
        return violations[0] if violations else self.check_count(0, "table rows")


class JsonRubric(Rubric):
    keys: list[str] = Field(default_factory=list)

    def find_violation(self, text: str, sources: RetrievedSources | None) -> str | None:
        fenced = re.fullmatch(r"```(?i:json)?(.*)```", text.strip(), re.DOTALL)
        try:
            value = json.loads(fenced[1] if fenced else text, parse_constant=int)  # `int` rejects NaN
        except (ValueError, RecursionError):
            return "is not JSON"
        if not isinstance(value, dict | list):
            return "is not a JSON object or list"
        objects = value if isinstance(value, list) and value else [value]
        missing_keys = (key for key in self.keys for item in objects if not isinstance(item, dict) or key not in item)
        return next((f"has no key {key!r}" for key in missing_keys), None)


class CitationsRubric(CountRubric):
    def find_violation(self, text: str, sources: RetrievedSources | None) -> str | None:
        cited_sources = extract_citations(escape_subscripts(text, sources) if sources else text)
        violations = (
            f"cites {citation}, which was not retrieved"
            for citation in cited_sources
            if sources and not sources.has_citation(citation)
        )
        return next(violations, None) or self.check_count(len(cited_sources), "citations")


_RUBRIC_TYPES: dict[str, type[Rubric]] = {
    "judge": JudgeRubric,
    "language": LanguageRubric,
    "contains": ContainsRubric,
    "not_contains": ContainsRubric,
    "pattern": PatternRubric,
    "not_pattern": PatternRubric,
    "length": LengthRubric,
    "list": ListRubric,
    "table": TableRubric,
    "json": JsonRubric,
    "citations": CitationsRubric,
}


def parse_rubric(value: Any, name: str = "a rubric") -> Rubric:
    """Parse a dict as a typed rubric, and any other value as a judge rubric. `name` prefixes error messages."""
    fields = value if isinstance(value, dict) else {"text": value}
    row = {"type": "judge"} | {
        key.strip().lower(): field_value for key, field_value in fields.items() if field_value not in (None, "")
    }
    row["type"] = re.sub(r"[\s-]", "_", coerce_text(row["type"], "type").lower())
    if "text" in row:
        row["text"] = coerce_text(row["text"], "text")
    if row["type"] not in _RUBRIC_TYPES:
        raise InputError(f"{name}: `type` must be one of {', '.join(_RUBRIC_TYPES)}, not {row['type']!r}")
    return _RUBRIC_TYPES[row["type"]].parse(row, name)


def validate_rubrics(values: list[Any]) -> list[Row]:
    """Validate `values`, and return them in the format of `Task.rubrics`."""
    if len(values) > MAX_RUBRICS:
        raise InputError(f"over the limit of {MAX_RUBRICS} rubrics for one task")
    return [
        parse_rubric(value, f"rubric {number}").model_dump(exclude_defaults=True)
        for number, value in enumerate(values, 1)
    ]


def _check_presence(match: re.Match[str] | regex.Match[str] | None, is_required: bool) -> str | None:
    if (match is not None) == is_required:
        return None
    return "lacks it" if match is None else f"has {match[0][:60]!r}"


def _normalize_text(text: str) -> str:
    return " ".join(normalize_unicode("NFKC", text).replace("\u2019", "'").split())


def _parse_markdown_blocks(text: str) -> list["SyntaxTreeNode"]:
    from markdown_it.tree import SyntaxTreeNode

    return SyntaxTreeNode(_load_markdown_parser().parse(text[:MAX_MARKDOWN_CHARS])).children


@cache
def _load_markdown_parser() -> "MarkdownIt":
    """Import lazily, since every command that reads tasks imports this module."""
    from markdown_it import MarkdownIt

    return MarkdownIt().enable("table").disable("inline")
