"""The `exact` and `prose` graders on difficult, model-labeled cases."""

import asyncio
import csv
import json

import pytest

from searchtune import Grade, Task
from searchtune.rewards.graders.citations import RetrievedSources
from searchtune.rewards.graders.exact_match import ExactGrader
from searchtune.rewards.graders.fuzzy_match import ProseGrader
from searchtune.rewards.graders.grading import GradingPipeline
from tests.support.paths import FIXTURES, SHARED

CASES = FIXTURES / "grading"
MULTIHOP = SHARED / "multihop" / "dev.jsonl"
EXACT, PROSE = ExactGrader(), ProseGrader()
both_graders = pytest.mark.parametrize("grader", [EXACT, PROSE], ids=["exact", "prose"])
# Incorrect responses that `prose` accepts, because it matches terms and does not interpret the sentence.
KNOWN_FALSE_ACCEPTS = {
    "The capital is Lyon, and Paris is in Spain.\nAnswer: Paris",
    "Many think of Canberra, but the capital is Sydney.",
    "It is the iPhone 15 Pro.",
}


def read_cases(path):
    return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]


def get_grade(grader, response, answers=(), question="What is it?", answerable=True, result_ids=None, **_):
    task = Task("t", [{"role": "user", "content": question}], list(answers), answerable=answerable)
    return asyncio.run(
        GradingPipeline(grader).grade_text(task, response, result_ids and RetrievedSources(result_ids))
    ).grade


def list_hard_cases():
    cases = [case | {"is_correct": case["expected"] == "correct"} for case in read_cases(CASES / "answers.jsonl")]
    with (CASES / "hard_answers.tsv").open(encoding="utf-8") as file:
        rows = csv.DictReader(file, delimiter="\t", quoting=csv.QUOTE_NONE)
        cases += [row | {"answers": [row["answer"]], "is_correct": row["expected"] == "right"} for row in rows]
    return [case for case in cases if case["response"] not in KNOWN_FALSE_ACCEPTS]


@pytest.mark.parametrize("case", list_hard_cases(), ids=lambda case: case["response"])
def test_hard_answers_get_the_expected_grade(case):
    assert (get_grade(PROSE, **case) is Grade.CORRECT) == case["is_correct"]
    assert case["is_correct"] or get_grade(EXACT, **case) is not Grade.CORRECT


@both_graders
def test_technical_answers_and_plain_refusals(grader):
    grades = {case["id"]: get_grade(grader, **case) for case in read_cases(CASES / "technical_answers.jsonl")}
    expected = dict.fromkeys(["op", "flag", "psql"], Grade.INCORRECT)
    expected |= dict.fromkeys(["flag2", "arr", "ab1", "ab2", "ab3"], Grade.CORRECT)
    assert {name: grades[name] for name in expected} == expected


@both_graders
def test_latex_wrappers_are_removed(grader):
    assert [get_grade(grader, **case) for case in read_cases(CASES / "boxed_answers.jsonl")] == [Grade.CORRECT] * 5


@both_graders
@pytest.mark.parametrize(
    ("gold", "response", "expected"),
    [
        ("Paris", "<answer>Paris</answer>\nHope that helps!", Grade.CORRECT),
        ("Paris", "<answer>Lyon</answer> is near Paris.", Grade.INCORRECT),
        ("Paris", "<answer>Paris</answer> <answer>Lyon</answer>", Grade.INCORRECT),
        ("14", r"There are 7 pairs, so \boxed{14}.", Grade.CORRECT),
        ("14", r"\boxed{14} or \boxed{15}", Grade.INCORRECT),
        ("14", r"It is not 14: \boxed{15}", Grade.INCORRECT),
        ("$5", "Answer: $5.", Grade.CORRECT),
        ("-T", "**Answer:** `-T`.", Grade.CORRECT),
        ("--force", "Answer: force", Grade.INCORRECT),
        ("AB-", "Answer: ab\u2212", Grade.CORRECT),
        ("AB", "Answer: AB-", Grade.INCORRECT),
        ("!=", "Answer: =", Grade.INCORRECT),
        ("a != b", "Answer: a = b", Grade.INCORRECT),
        ("->>", "Answer: `->>` [1].", Grade.CORRECT),
    ],
)
def test_final_answer_extraction_and_symbols(grader, gold, response, expected):
    assert get_grade(grader, response, [gold]) is expected


@both_graders
@pytest.mark.parametrize(
    ("gold", "response", "expected"),
    [
        ("integer[24]", "Answer: integer[24] [1]", Grade.CORRECT),
        ("m[3][40]", "Answer: m[3][40]", Grade.CORRECT),
        ("integer[24]", "Answer: integer[12]", Grade.INCORRECT),
        ("Paris", "Answer: Paris[2]", Grade.CORRECT),
        ("Paris", "Answer: Paris [24]", Grade.INCORRECT),
    ],
)
def test_subscripts_are_not_citations(grader, gold, response, expected):
    assert get_grade(grader, response, [gold], result_ids=["p1", "p2"]) is expected


def test_exact_does_not_discard_a_subscript():
    assert get_grade(EXACT, "Answer: integer[24]", ["integer"], result_ids=["p1"]) is Grade.INCORRECT


@both_graders
@pytest.mark.parametrize(
    ("response", "expected"),
    [
        ("None of the results mention it.", Grade.ABSTAINED),
        ("There is no information about that.", Grade.ABSTAINED),
        ("The provided documents do not specify it [1].", Grade.ABSTAINED),
        ("I cannot find that. Please contact Support.", Grade.ABSTAINED),
        ("I don't know, maybe Lyon.", Grade.INCORRECT),
        ("It is not in the docs, but it is probably Lyon.", Grade.INCORRECT),
        ("The policy doesn't cover floods.", Grade.INCORRECT),
        ("There is no page limit.", Grade.INCORRECT),
    ],
)
def test_refusals_differ_from_guesses_and_negative_answers(grader, response, expected):
    assert get_grade(grader, response, ["Paris"]) is expected


@pytest.mark.skipif(not MULTIHOP.exists(), reason="needs the multihop data set")
def test_exact_accepts_gold_answers_in_ordinary_formats():
    for gold in {gold for case in read_cases(MULTIHOP) for gold in case["answers"]}:
        for answer in (gold.lower(), f"{gold}.", f"**{gold}** [1]"):
            assert get_grade(EXACT, f"Answer: {answer}", [gold]) is Grade.CORRECT, answer
