"""The `prose` grader on sentence-long gold answers, and refusals that point to the nearest passage."""

import asyncio
import json

import pytest

from searchtune import Grade, Task
from searchtune.rewards.graders.exact_match import ExactGrader
from searchtune.rewards.graders.fuzzy_match import ProseGrader, grade_prose
from searchtune.rewards.graders.grading import GradingPipeline
from searchtune.rewards.graders.key_terms import is_sentence
from tests.support.paths import TESTS

CORRECT, INCORRECT, ABSTAINED, _ = Grade
QUESTION, GOLD = "How long are backups kept?", "Daily backups are kept for 30 days."
MESSAGES = [{"role": "user", "content": QUESTION}]


def test_agreement_with_model_labelled_responses():
    rows = json.loads((TESTS / "fixtures/grading/sentence_answers.json").read_bytes())
    accepted = {
        label: [
            grade_prose(row["question"], [row["gold"]], text).grade is CORRECT for row in rows for text in row[label]
        ]
        for label in ("correct", "incorrect")
    }
    assert {label: (sum(flags), len(flags)) for label, flags in accepted.items()} == {
        "correct": (25, 26),
        "incorrect": (1, 25),
    }


@pytest.mark.parametrize(
    ("response", "grade"),
    [
        ("They are retained for thirty days [1].", CORRECT),
        (f"{GOLD} The docs do not say why.", CORRECT),
        ("Daily backups are not kept for 30 days.", INCORRECT),
        (QUESTION, INCORRECT),
        (GOLD + "".join(f" {first}{second}x." for first in "bcdfghjk" for second in "lmnpqrst"), INCORRECT),
        (f"The docs do not say. {GOLD}", INCORRECT),
        (f"The docs do not say. The closest is this: {GOLD} [1]", ABSTAINED),
    ],
)
def test_sentence_long_gold_answer(response, grade):
    assert grade_prose(QUESTION, [GOLD], response).grade is grade


@pytest.mark.parametrize("gold", ["Martin Luther King Jr.", "Indian Institute of Technology Madras.", "Paris.", "No."])
def test_name_is_not_a_sentence(gold):
    assert not is_sentence(gold)


@pytest.mark.parametrize("grader", [ExactGrader(), ProseGrader()])
@pytest.mark.parametrize(
    ("response", "grade"),
    [
        ("The docs do not say how long. The closest is that Acme keeps logs for 7 days [2].", CORRECT),
        ("The documentation does not answer this. The closest passage says: Open Logs. Pick 7 days [2].", CORRECT),
        ("Sorry, but the manual doesn't cover backups; it only describes the 7 days of Audit Logs [2].", CORRECT),
        ("I'm sorry, I don't have the answer.", CORRECT),
        ("The docs do not say. The closest is logs [2]. Backups are kept for 7 days.", INCORRECT),
        ("The docs do not say. My closest guess is 7 days [2].", INCORRECT),
        ("The closest is 7 days [2]. The docs do not say more.", INCORRECT),
    ],
)
def test_refusal_may_point_to_the_nearest_passage(grader, response, grade):
    task = Task("t", MESSAGES, ["I'm sorry, I don't have the answer."], answerable=False)
    assert asyncio.run(GradingPipeline(grader).grade_text(task, response)).grade is grade


def test_keywords_replace_the_judge_of_a_text_rubric():
    task = Task("t", MESSAGES, [GOLD], rubrics=[{"type": "judge", "text": "Says daily.", "keywords": ["daily"]}])
    grading = GradingPipeline(ProseGrader())
    grading.check_tasks([task], "tasks")
    assert [asyncio.run(grading.grade_text(task, text)).grade for text in (GOLD, "30 days.")] == [CORRECT, INCORRECT]


def test_keywords_suffice_for_a_long_gold_answer():
    gold = "Use ILIKE, which matches a pattern according to the active locale, whatever the case of its letters."
    grades = [grade_prose("How?", [gold], text, ["ILIKE"]).grade for text in ("Use ILIKE.", "Do not use ILIKE.")]
    assert grades == [CORRECT, INCORRECT] and grade_prose("How?", [gold], "Use ILIKE.").grade is INCORRECT
