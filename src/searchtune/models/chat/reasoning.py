"""Separating a model's inline reasoning from its answer."""

import json
import re
from contextlib import suppress

_OPENING_TAG, _CLOSING_TAG = "<think>", "</think>"
# All alternatives but the last match text in which the closing tag is quoted, and so delimits nothing.
_QUOTATION_OR_DELIMITER = re.compile(
    r"^```.*?^```|`[^`\n]+`|<think>.*?(?:</think>|\Z)|\"</think>\"|'</think>'|(?P<delimiter></think>)",
    re.DOTALL | re.MULTILINE,
)
_JSON_OBJECT_START = re.compile(r"\s*(?:```(?:json)?\s*)?(?=\{)")


def split_reasoning(text: str) -> tuple[str, str]:
    """Return the reasoning and the answer. `text` lacks the opening tag if the chat template put it in the prompt."""
    if text.lstrip().startswith(_OPENING_TAG):
        reasoning, _, answer = text.lstrip().removeprefix(_OPENING_TAG).partition(_CLOSING_TAG)
        return reasoning, answer
    if _CLOSING_TAG in text:
        for match in _QUOTATION_OR_DELIMITER.finditer(text, _find_json_end(text)):
            if match["delimiter"]:
                return text[: match.start()], text[match.end() :]
    return "", text


def _find_json_end(text: str) -> int:
    """The end offset of a leading JSON object, or 0. A judge's verdict can quote the tag from the graded response."""
    if start := _JSON_OBJECT_START.match(text):
        with suppress(ValueError, RecursionError):
            return json.JSONDecoder().raw_decode(text, start.end())[1]
    return 0
