"""Deriving a transformers response template from a chat template, since few checkpoints have one.

A probe call is rendered, its name and arguments are located, and the text around them becomes the delimiters. Each
argument encoding proposes a template; the caller keeps the first that parses its probes back.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from searchtune.models.chat import probes
from searchtune.models.chat.turn_format import THINK_DELIMITERS, TurnFormat, find_common_prefix
from searchtune.types import ToolCall, Turn

Field = dict[str, Any]

_LEXEME = re.compile(r"<[^<>\n]*>|\[/?[A-Z_]+\]|\w+|\S")
_NAME_PATTERN = r"\s*(?P<name>[\w.-]*)"
_SECOND_KEY = "searchtune_probe_last_key"  # sorts after `probes.KEY`, for templates that sort arguments


def derive_response_templates(turn_format: TurnFormat) -> Iterator[dict[str, Any]]:
    text_fields = _derive_text_fields(turn_format)
    call_text = turn_format.render_body(Turn(calls=[probes.CALL]))
    for derive_field in (_derive_json_call, _derive_json_arguments, _derive_python_call, _derive_tagged_arguments):
        if (field := derive_field(turn_format, call_text)) and field["open_pattern"]:
            # Turns are parsed without their prompt, so the required anchor is never used.
            yield {"start_anchor_pattern": r"\A", "fields": text_fields | {"tool_calls": field}}


def _derive_text_fields(turn_format: TurnFormat) -> dict[str, Field]:
    opening, _, closing = turn_format.render_body(Turn(probes.CONTENT)).partition(probes.CONTENT)
    fields: dict[str, Field] = {"content": {}}
    closing_lexemes = _LEXEME.findall(closing)
    if turn_format.reasoning_delimiters != THINK_DELIMITERS:
        reasoning_opening, reasoning_closing = map(_LEXEME.findall, turn_format.reasoning_delimiters)
        fields["thinking"] = {
            "open_pattern": _join_lexemes(reasoning_opening),
            "close_pattern": _join_lexemes(reasoning_closing[:1]) + _join_optional(reasoning_closing[1:]),
        }
        if opening.strip():  # the answer is a channel, and ends like the reasoning channel
            closing_lexemes = closing_lexemes or reasoning_closing[:1]
    if opening.strip():
        fields["content"]["open_pattern"] = _join_lexemes(_LEXEME.findall(opening))
    if closing_lexemes:
        fields["content"]["close_pattern"] = _join_lexemes(closing_lexemes)
    return fields


def _derive_json_call(turn_format: TurnFormat, text: str) -> Field | None:
    """A JSON object with the name and the arguments, or a list of such objects."""
    for bracket in re.finditer(r"[\[{]", text):
        with suppress(ValueError):
            value, end = json.JSONDecoder().raw_decode(text, bracket.start())
            is_list = isinstance(value, list)
            call = value[0] if is_list and value else value
            if not isinstance(call, dict):
                continue
            keys, values = list(call), list(call.values())
            scope = "" if is_list else "content."
            name, arguments = (
                f"{{{scope}{keys[values.index(part)]}}}" for part in (probes.NAME, probes.CALL.arguments)
            )
            return _derive_delimiters(turn_format, text, bracket.start(), end) | {
                "content": "json",
                "transform": _build_call_transform(name, arguments),
                "transform_each": is_list,
            }
    return None


def _derive_json_arguments(turn_format: TurnFormat, text: str) -> Field | None:
    """The name, and then an object of arguments. Its keys may be unquoted, and its strings have any delimiter."""
    arguments_pattern = rf"\{{\s*\"?{probes.KEY}\"?:\s*(?P<quote>\S+){probes.VALUE}(?P=quote)\s*\}}"
    if not (match := re.search(rf"{probes.NAME}(?:(?!{probes.NAME})[^{{])*{arguments_pattern}", text)):
        return None
    field = _derive_delimiters(turn_format, text, *match.span())
    if not field["open_pattern"]:
        return None
    quote = match["quote"]
    # Any header may follow the name: gpt-oss writes its fields in another order than its template.
    return field | {
        "open_pattern": field["open_pattern"] + _NAME_PATTERN + r"(?:[^{]{0,80}(?=\{))?",
        "content": "json",
        "content_args": {} if quote == '"' else {"unquoted_keys": True, "string_delims": [[quote, quote]]},
        "transform": _build_call_transform("{name}", "{content}"),
    }


def _derive_python_call(turn_format: TurnFormat, text: str) -> Field | None:
    """`name(key="value")`, in a list or on separate lines."""
    if not (match := re.search(rf"\[?{probes.NAME}\({probes.KEY}=.{probes.VALUE}.\)\]?", text)):
        return None
    return _derive_delimiters(turn_format, text, *match.span()) | {
        "content": "python-call-list",
        "transform": _build_call_transform("{name}", "{arguments}"),
        "transform_each": True,
    }


def _derive_tagged_arguments(turn_format: TurnFormat, text: str) -> Field | None:
    """The name, and then each key and raw value between tags. The tags may depend on the value's type or characters."""
    value_openings, value_closings = set(), set()
    for value in (f"{probes.VALUE} <", 7654321, probes.VALUE):
        call = ToolCall(probes.NAME, {probes.KEY: value, _SECOND_KEY: probes.VALUE})
        pattern = f".*{probes.NAME}(.*){probes.KEY}(.*?){value}(.*){_SECOND_KEY}"
        if not (match := re.match(pattern, turn_format.render_body(Turn(calls=[call])), re.DOTALL)):
            return None
        before_key, value_opening, after_value = map(_LEXEME.findall, match.groups())
        key_opening = find_common_prefix(before_key[::-1], after_value[::-1])[::-1]
        value_closing = _join_lexemes(after_value[: len(after_value) - len(key_opening)])
        if not key_opening or not value_closing:
            return None
        # Only the template's own line breaks around a value are removed.
        value_openings.add(_join_lexemes(value_opening) + (r"\n?" if match[2].endswith("\n") else ""))
        value_closings.add((r"\n?" if match[3].startswith("\n") else "") + value_closing)

    if not (match := re.match(rf".*({probes.NAME}.*{probes.VALUE}\s*{value_closing})", text, re.DOTALL)):
        return None
    field = _derive_delimiters(turn_format, text, *match.span(1))
    if not field["open_pattern"]:
        return None
    opening, closing = ("|".join(sorted(tags, key=len, reverse=True)) for tags in (value_openings, value_closings))
    # (*SKIP) ends the scan at the first unclosed value, which avoids a quadratic search.
    tag_pattern = (
        rf"{_join_lexemes(key_opening)}\s*(?P<key>[\w.-]+)\s*(?>{opening})(?P<value>.*?)(?:{closing}|\Z(*SKIP)(*FAIL))"
    )
    return field | {
        "open_pattern": field["open_pattern"] + _NAME_PATTERN,
        "content": "xml-inline",
        "content_args": {"tag_pattern": tag_pattern},
        "transform": _build_call_transform("{name}", "{content}"),
    }


def _derive_delimiters(turn_format: TurnFormat, text: str, start: int, end: int) -> Field:
    """Return the patterns around `text[start:end]`. What a turn with two calls does not repeat is optional."""
    prefix, suffix = _LEXEME.findall(text[:start].rpartition(probes.NAME)[2]), _LEXEME.findall(text[end:])
    opening, closing, separator = prefix, suffix, []
    is_repeated = False
    if turn_format.has_parallel_calls:
        parallel_text = turn_format.render_body(Turn(calls=[probes.CALL] * 2))
        if parallel_text.startswith(text[:end]) and parallel_text.endswith(text[start:]):
            between = _LEXEME.findall(parallel_text[end : len(parallel_text) - len(text[start:])])
            if repeated_opening := find_common_prefix(prefix[::-1], between[::-1])[::-1]:
                is_repeated, opening = True, repeated_opening
                closing = find_common_prefix(suffix, between[: -len(opening)])
                separator = between[len(closing) : -len(opening)]

    open_pattern = _join_lexemes(opening)
    list_opening = _join_lexemes(prefix[: len(prefix) - len(opening)])
    # With an optional group instead of the alternation, a partial search by the regex module takes quadratic time.
    field = {"open_pattern": rf"(?:{list_opening}\s*{open_pattern}|{open_pattern})" if list_opening else open_pattern}
    if closing:
        field["close_pattern"] = (
            _join_lexemes(closing) + _join_optional(suffix[len(closing) :]) + _join_optional(separator)
        )
    elif is_repeated:
        field["close_pattern"] = "|".join(filter(None, [f"(?={open_pattern})", _join_lexemes(suffix)]))
    return field


def _build_call_transform(name: str, arguments: str) -> dict[str, Any]:
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def _join_lexemes(lexemes: list[str]) -> str:
    """Return a pattern that allows any whitespace between `lexemes`, since models do not reproduce it exactly."""
    return r"\s*".join(map(re.escape, lexemes))


def _join_optional(lexemes: list[str]) -> str:
    return rf"(?:\s*{_join_lexemes(lexemes)})?" if lexemes else ""
