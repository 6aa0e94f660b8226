"""The `prose` grader."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from searchtune import Grade
from searchtune.rewards.graders.fuzzy_match import grade_prose

CORRECT, INCORRECT, ABSTAINED, _ = Grade
CAPITAL, OLDER = "What is the capital of France?", "Which film came out first, Blue Moon or Red Sun?"


@pytest.mark.parametrize(
    ("question", "gold", "response", "grade"),
    [
        (CAPITAL, "Paris", "The capital of France is Paris [1].", CORRECT),
        (CAPITAL, "Paris", "It is Paris, not Lyon.", CORRECT),
        (CAPITAL, "Paris", "It is not Lyon but Paris.", CORRECT),
        (CAPITAL, "Paris", "I'm not sure, but I think it is Paris.", CORRECT),
        (CAPITAL, "Paris", "Paris is large.\nAnswer: Lyon", INCORRECT),
        (CAPITAL, "Paris", "Answer: London\nAnswer: Paris", INCORRECT),
        (CAPITAL, "Paris", "not Paris", INCORRECT),
        (CAPITAL, "Paris", "The capital isn't in Paris.", INCORRECT),
        (CAPITAL, "Paris", "Paris is not the capital.", INCORRECT),
        (CAPITAL, "Paris", "Parisian", INCORRECT),
        (CAPITAL, "Paris", "London, Paris, Rome", INCORRECT),
        (CAPITAL, "Paris", "- Paris\n- London\n- Rome", INCORRECT),
        (CAPITAL, "Paris", "My best guess is that it could be London, Paris, Rome or Oslo.", INCORRECT),
        (CAPITAL, "Paris", "It is either Paris or Lyon.", INCORRECT),
        (CAPITAL, "Paris", "Could it be that you mean Paris?", INCORRECT),
        (CAPITAL, "Paris", "I couldn't find whether it is Paris.", ABSTAINED),
        (CAPITAL, "Paris", "I can't say. Try an atlas of France.", ABSTAINED),
        (CAPITAL, "Paris", "I'm not sure, but it may be Lyon.", INCORRECT),
        (CAPITAL, "Paris", "Answer: I don't know", ABSTAINED),
        ("What are three French cities?", "Paris", "Lyon, Paris, Nice", CORRECT),
        ("Who?", "Wilhelm Conrad Röntgen", "It was Wilhelm Rontgen.", CORRECT),
        ("Who?", "R. B. Bennett", "That was Richard Bedford Bennett.", CORRECT),
        ("Who?", "the American singer Daya", "Daya sings it.", CORRECT),
        ("Who?", "John Smith", "John Doe and Jane Smith did.", INCORRECT),
        ("Who?", "Henry VIII", "It was Henry VII.", INCORRECT),
        ("Who?", "Simon and Garfunkel", "Garfunkel sang it with Paul Simon.", CORRECT),
        ("Who?", "Simon and Garfunkel", "Simon", INCORRECT),
        ("Where?", "Dhaka, Bangladesh", "Dhaka", CORRECT),
        ("Where?", "Paris, Texas", "Paris, France", INCORRECT),
        ("Where?", "Austria", "It is in Australia.", INCORRECT),
        ("Which?", "Vitamin A", "It is vitamin C.", INCORRECT),
        ("How many?", "21", "There are twenty-one of them.", CORRECT),
        ("How many?", "2,500,000", "About 2.5 million people.", CORRECT),
        ("How many?", "2.4 million", "It has 2,412,000 people.", CORRECT),
        ("How many?", "2.4 million", "It has 2.6 million people.", INCORRECT),
        ("How many?", "12", "There are 120.", INCORRECT),
        ("How cold?", "-5", "It was 5 degrees.", INCORRECT),
        ("How long?", "a week", "For 741 weeks.", INCORRECT),
        ("What share?", "15%", "Some 15 percent.", CORRECT),
        ("When?", "1991", "1990, 1991, 1992", INCORRECT),
        ("When?", "2000", "In 2004.", INCORRECT),
        ("When?", "14 July 1976", "On Jul. 14th, 1976.", CORRECT),
        ("When?", "14 July 1976", "On 1976-07-14.", CORRECT),
        ("When?", "14 July 1976", "On July 26, 1976.", INCORRECT),
        ("When?", "1939\u201345", "From 1939 to 1945.", CORRECT),
        ("Is it?", "no", "No, it is not.", CORRECT),
        ("Is it?", "no", "Yes, and there is no doubt.", INCORRECT),
        ("Is it?", "yes", "Yes or no.", INCORRECT),
        (OLDER, "Red Sun", "Red Sun came out before Blue Moon.", CORRECT),
        (OLDER, "Red Sun", "Blue Moon came out before Red Sun.", INCORRECT),
        (OLDER, "Blue Moon", "Red Sun came out before Blue Moon.", INCORRECT),
        (OLDER, "Red Sun", OLDER, INCORRECT),
        ("首都", "東京", "日本の首都は東京です。", CORRECT),
        ("首都", "東京", "東京ではありません。", INCORRECT),
        ("首都", "北京", "首都不是北京。", INCORRECT),
        ("首都", "北京", "北京或上海", INCORRECT),
        ("首都", "北京", "北方的南京", INCORRECT),
        ("เมืองหลวง", "กรุงเทพ", "เมืองหลวงคือกรุงเทพครับ", CORRECT),
    ],
)
def test_prose_grader(question, gold, response, grade):
    assert grade_prose(question, [gold], response).grade == grade


pieces = st.sampled_from(["one ", "twenty ", "million ", "Answer: ", " or ", ", ", "(", ")", "1.5", "-", "May ", "\n"])
texts = st.lists(pieces | st.text(max_size=3), max_size=8).map("".join)


@given(texts, texts, texts)
def test_any_text_gets_a_grade_and_a_reason(question, gold, response):
    verdict = grade_prose(question, [gold], response)
    assert (verdict.grade != Grade.UNGRADED, bool(verdict.reason)) == (True, True)


@given(st.integers(0, 99_999), st.integers(0, 99_999))
def test_number_matches_only_itself(gold, stated_count):
    assert grade_prose("How many?", [str(gold)], f"There are {gold:,} of them.").grade == CORRECT
    assert (grade_prose("How many?", [str(gold)], f"There are {stated_count:,} of them.").grade == CORRECT) == (
        gold == stated_count
    )
