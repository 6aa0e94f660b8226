"""Typed rubrics, citation checks and the language check."""

import json
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

from searchtune import InputError
from searchtune.data.tasks import read_tasks, serialize_task
from searchtune.rewards.graders import rubrics
from searchtune.rewards.graders.citations import RetrievedSources, find_fabricated_citations
from searchtune.rewards.graders.language import detect_language_mismatch
from searchtune.rewards.graders.rubrics import parse_rubric
from tests.support.commands import write_rows
from tests.support.markers import needs_shared
from tests.support.paths import SHARED

SOURCES = RetrievedSources(["p7", "p9"], "Otter (https://example.org/otter): a mammal.")
TABLE = "| Name | **Age** |\n|---|---|\n| Ada | 36 |\n| Bo | 2 |"
CASES = [
    (
        {"type": "language", "language": "de"},
        ["Die Hauptstadt ist Paris.", "Ada King", "1999"],
        ["The capital of France is Paris."],
    ),
    ({"type": "language", "language": "Chinese"}, ["法国的首都是巴黎。"], ["フランスの首都はパリですが、遠いです。"]),
    ({"type": "language", "language": "en-GB"}, ["It lies in Łódź.", "東京"], ["La capitale est Paris, bien sûr."]),
    ({"type": "contains", "text": "man power"}, ["More Man\npower!"], ["manpower", "human power"]),
    ({"type": "contains", "text": "東京", "case_sensitive": True}, ["首都は東京です"], ["京都"]),
    ({"type": "not contains", "text": "u"}, ["Thank you."], ["Thank U."]),
    ({"type": "not_contains", "text": "&"}, ["R and D"], ["R&D"]),
    ({"type": "pattern", "pattern": r"^Dear \w+,"}, ["Dear Bo, hi"], ["Hi. Dear Bo,"]),
    ({"type": "not_pattern", "pattern": r"\d*$(?<=\d)"}, ["ten"], ["is 10"]),
    ({"type": "length", "max": 3}, ["- It's well-known - really", "三个字"], ["a b c d", "这是四字", "..."]),
    (
        {"type": "length", "unit": "sentences", "min": 2, "max": 2},
        ["It is 3.5 m. Yes!", "是。不。"],
        ["One, e.g. this."],
    ),
    ({"type": "length", "unit": "paragraphs", "min": 2}, ["a\nb\n\nc"], ["a\nb"]),
    ({"type": "list", "min": 2, "max": 2}, ["So:\n- a\n  - x\n- b", "• a\n• b"], ["- a", "```\n- a\n- b\n```", "-\n-"]),
    ({"type": "list", "numbered": True}, ["1) a"], ["- a"]),
    ({"type": "list", "max": 0}, ["Plain."], ["* a"]),
    ({"type": "table", "columns": ["age"], "min": 2}, [TABLE], [TABLE[:-11], TABLE.replace("Age", "Size"), "a | b"]),
    ({"type": "json", "keys": ["a"]}, ['```json\n{"a": 1}\n```', '[{"a": 1}]'], ['Here: {"a": 1}', '{"a": NaN}', "[]"]),
    ({"type": "json"}, ["[]"], ["7", "[" * 100_000]),
    (
        {"type": "citations"},
        ["So [2].", "So [web:1, 2].", "So [source:p9].", "See [this](https://example.org/otter/)."],
        ["So.", "So [3].", "So [1] [source:p8].", "See https://example.org/ott", "`a[1]`"],
    ),
    ({"type": "citations", "max": 0}, ["In [2019]."], ["So [web:1]."]),
]


@pytest.mark.parametrize(("row", "passing", "failing"), CASES)
def test_typed_rubrics(row, passing, failing):
    results = [parse_rubric(row).check(text, SOURCES) for text in passing + failing]
    assert [result["met"] for result in results] == [True] * len(passing) + [False] * len(failing)
    assert all(result["reason"] for result in results[len(passing) :])


@given(st.lists(st.text(max_size=3) | st.sampled_from(["|", "\n", "|-|", "- ", "```", "[1]", "[a:", "]"])).map("".join))
def test_every_rubric_returns_a_result_for_any_text(text):
    for row, _, _ in CASES[3:]:
        assert parse_rubric(row).check(text, SOURCES)["met"] is not None


def test_only_unambiguous_citations_count_as_fabricated():
    assert find_fabricated_citations(
        '[2] [web:9] [4, 8] [2019] `a[5]` {"n": [6]} [key:value] https://example.org/x', SOURCES
    ) == ["web:9"]


def test_pattern_timeout_leaves_the_rubric_undecided(monkeypatch):
    monkeypatch.setattr(rubrics, "PATTERN_TIMEOUT_SECONDS", 0.05)
    start_time = time.monotonic()
    assert parse_rubric({"type": "pattern", "pattern": "(a|aa)+$"}).check("a" * 200 + "!", None)["met"] is None
    assert time.monotonic() - start_time < 5


@pytest.mark.parametrize(
    ("rubric", "message"),
    [
        ({"type": "lenght"}, "must be one of"),
        ({"type": "length", "mx": 3}, "the nearest is `max`"),
        ({"type": "length"}, "needs `min` or `max`"),
        ({"type": "list", "min": 3, "max": 2}, "above `max`"),
        ({"type": "pattern", "pattern": "("}, "not a regular expression"),
        ({"type": "pattern", "pattern": "((a{999}){999}){999}"}, "multiply"),
        ({"type": "language", "language": "Elvish"}, "Elvish"),
        ({"type": "contains", "text": " "}, "`text`"),
        ("", "`text`"),
    ],
)
def test_invalid_rubric_error_names_its_location(tmp_path, rubric, message):
    with pytest.raises(InputError, match=f"t.jsonl, line 1: rubric 2: .*{message}"):
        read_tasks(write_rows(tmp_path / "t.jsonl", [{"question": "x", "rubrics": ["Is kind.", rubric]}]))


def test_rubric_tasks_round_trip(tmp_path):
    rows = [
        {"question": "x", "rubrics": "Is kind."},
        {"question": "y", "answer": "z", "rubrics": [case[0] for case in CASES]},
    ]
    tasks = read_tasks(write_rows(tmp_path / "t.jsonl", rows))
    assert (tasks[0].answers, tasks[0].rubrics) == ([], [{"type": "judge", "text": "Is kind."}])
    assert read_tasks(write_rows(tmp_path / "again.jsonl", map(serialize_task, tasks))) == tasks


@needs_shared
@pytest.mark.parametrize("code", ["en", "de", "es", "zh", "hi", "ar"])
def test_language_check_accuracy_on_xquad(code):
    articles = json.loads((SHARED / "guardrails" / f"xquad.{code}.json").read_text())["data"][::2]
    questions = [
        qa["question"] for article in articles for paragraph in article["paragraphs"] for qa in paragraph["qas"]
    ][::6][:100]
    assert sum(detect_language_mismatch(question, code) is None for question in questions) >= 97
    assert (
        sum(detect_language_mismatch(question, "de" if code == "en" else "en") is None for question in questions) <= 5
    )
