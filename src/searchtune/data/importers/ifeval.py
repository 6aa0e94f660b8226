"""Converts IFEval's instructions to rubrics."""

import json
from typing import Any

import regex

from searchtune.rewards.graders.language import get_language_name
from searchtune.types import Row

_UNDETECTABLE_LANGUAGES = {"kn": "Kannada", "ml": "Malayalam", "ne": "Nepali"}
_ENGLISH_RUBRIC = {"type": "language", "language": "English"}


def convert_instruction(instruction: str, raw_arguments: Row) -> list[Row]:
    """Return typed rubrics, or one judge rubric if no rubric type can check `instruction`."""
    # The Hub's copy pads the arguments with nulls.
    arguments = {name: value for name, value in raw_arguments.items() if value is not None}
    match instruction.partition(":")[2]:
        case "no_comma":
            return [_build_pattern_rubric(",", must_match=False)]
        case "existence":
            return [{"type": "contains", "text": word, "whole_word": False} for word in arguments["keywords"]]
        case "forbidden_words":
            return [{"type": "not_contains", "text": word} for word in arguments["forbidden_words"]]
        case "frequency":
            return [
                _build_count_rubric(
                    _escape_ignoring_case(arguments["keyword"]), arguments["frequency"], arguments["relation"]
                )
            ]
        case "letter_frequency":
            return [
                _build_count_rubric(
                    _escape_ignoring_case(arguments["letter"]), arguments["let_frequency"], arguments["let_relation"]
                )
            ]
        case "capital_word_frequency":
            word = r"(?<![\w-])\p{Lu}[\p{Lu}\d-]*(?![\w-])"
            return [_build_count_rubric(word, arguments["capital_frequency"], arguments["capital_relation"])]
        case "number_placeholders":
            return [_build_count_rubric(r"\[[^\]\n]*\]", arguments["num_placeholders"])]
        case "number_highlighted_sections":
            return [_build_count_rubric(r"\*++ *+[^\n*]++\*++", arguments["num_highlights"])]
        case "multiple_sections":
            return [
                _build_count_rubric(_escape_text(arguments["section_spliter"]) + r"\s?\d", arguments["num_sections"])
            ]
        case "number_words" | "number_sentences" as name:
            unit = name.removeprefix("number_")
            count = int(arguments[f"num_{unit}"])
            limit = {"min": count} if arguments["relation"] == "at least" else {"max": count - 1}
            return [{"type": "length", "unit": unit} | limit]
        case "number_bullet_lists":
            return [
                {"type": "list", "numbered": False, "min": arguments["num_bullets"], "max": arguments["num_bullets"]}
            ]
        case "number_paragraphs":
            return [_build_sections_rubric(r"\*\*\*", arguments["num_paragraphs"])]
        case "two_responses":
            return [
                _build_sections_rubric(r"\*" * 6, 2),
                _build_pattern_rubric(r"(?s)\A\s*+(.+?)\s*+\*{6}\s*+\1\s*\Z", must_match=False),
            ]
        case "nth_paragraph_first_word":
            count = arguments["num_paragraphs"]
            preceding_count = int(arguments["nth_paragraph"]) - 1
            first_word = _escape_ignoring_case(arguments["first_word"])
            pattern = rf"""(?s)\A\s*+(?>.+?\n[ \t]*\n\s*){{{preceding_count}}}["']*{first_word}(?!\w)"""
            return [
                {"type": "length", "unit": "paragraphs", "min": count, "max": count},
                _build_pattern_rubric(pattern),
            ]
        case "json_format":
            return [{"type": "json"}]
        case "title":
            return [_build_pattern_rubric(r"<<+ *[^\s<>][^\n]*>>")]
        case "postscript":
            marker = _escape_ignoring_case(arguments["postscript_marker"])
            return [_build_pattern_rubric(marker.replace(r"\.P", r"\. ?P").replace(r"\.S", r"\. ?S"))]
        case "constrained_response":
            return [_build_pattern_rubric(r"My answer is (?:yes|no|maybe)\.")]
        case "repeat_prompt":
            return [_build_pattern_rubric(r"\A\s*" + _escape_ignoring_case(arguments["prompt_to_repeat"]))]
        case "end_checker":
            return [_build_pattern_rubric(_escape_ignoring_case(arguments["end_phrase"]) + r'"*\s*\Z')]
        case "quotation":
            return [_build_pattern_rubric(r'(?s)\A\s*".*"\s*\Z')]
        case "english_lowercase":
            return [
                _build_pattern_rubric(r"\p{Lu}", must_match=False),
                _build_pattern_rubric(r"\p{Ll}"),
                _ENGLISH_RUBRIC,
            ]
        case "english_capital":
            return [
                _build_pattern_rubric(r"\p{Ll}", must_match=False),
                _build_pattern_rubric(r"\p{Lu}"),
                _ENGLISH_RUBRIC,
            ]
        case "response_language":
            code = arguments["language"]
            if get_language_name(code):
                return [{"type": "language", "language": code}]
            language = _UNDETECTABLE_LANGUAGES.get(code, f"the language with the code {code}")
            return [{"text": f"The whole reply is in {language}."}]
    detail = f"{instruction} {json.dumps(arguments, ensure_ascii=False)}"
    return [{"text": f"The reply follows the user's instruction of this kind: {detail}"}]


def _build_pattern_rubric(pattern: str, must_match: bool = True) -> Row:
    return {"type": "pattern" if must_match else "not_pattern", "pattern": pattern}


def _escape_text(text: str) -> str:
    return regex.escape(text.strip(), literal_spaces=True)


def _escape_ignoring_case(text: str) -> str:
    return f"(?i:{_escape_text(text)})"


def _build_count_rubric(pattern: str, count: Any, relation: str = "at least") -> Row:
    """Require "at least" or "less than" `count` matches of `pattern`, according to `relation`."""
    return _build_pattern_rubric(rf"(?s)\A(?>.*?{pattern}){{{int(count)}}}", must_match=relation == "at least")


def _build_sections_rubric(separator: str, count: Any) -> Row:
    """Require exactly `count` non-empty sections delimited by `separator`."""
    part = rf"\s*+(?:(?!{separator}).)++"
    return _build_pattern_rubric(
        rf"(?s)\A\s*+(?:{separator})?+{part}(?:{separator}{part}){{{int(count) - 1}}}(?:{separator})?\s*\Z"
    )
