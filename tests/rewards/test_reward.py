"""The gated reward, its penalties, advantages, and the exact-match grader."""

import asyncio
from random import Random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from searchtune import Grade, Task
from searchtune.rewards.advantage import compute_advantages
from searchtune.rewards.graders.exact_match import ExactGrader
from searchtune.rewards.graders.grading import GradingPipeline
from searchtune.rewards.reward import RolloutOutcome, can_invert_ranking, sample_tool_baseline
from searchtune.rewards.reward_functions import RewardPipeline
from searchtune.settings.reward import RewardSettings
from searchtune.types import Group, Score, Trajectory, Verdict
from tests.support.agents import FakeSearch, run_scripted_episode
from tests.support.models import format_search_call
from tests.support.rewards import score_with_advantages

CORRECT, INCORRECT, ABSTAINED, UNGRADED = Grade
DEFAULTS = RewardSettings()


def score_outcomes(*outcomes, settings=DEFAULTS):
    return score_with_advantages(outcomes, settings, Random(0))


def get_advantages(rewards, settings):
    group = Group([], [Score(base=1, reward=reward) for reward in rewards])
    return [score.advantage for score in compute_advantages(group, settings).scores]


def get_approx_column(scores, name):
    return pytest.approx([getattr(score, name) for score in scores], abs=1e-5)


@pytest.mark.parametrize(
    ("answerable", "judged", "preferences", "expected"),
    [
        (False, None, [0.9, 0.2], [0.5, 0.5]),
        (False, True, [0.9, 0.2], [0.9, 0.2]),
        (True, None, [0.9, 0.2], [0.9, 0.2]),
        (False, None, [None, None], [1, 1]),
    ],
)
def test_refusal_gets_its_preference_score_only_if_judged(answerable, judged, preferences, expected):
    rollouts = [Trajectory(Task("t", [], answerable=answerable), 1, [])] * 2
    coroutine = RewardPipeline(DEFAULTS).compute_rewards(
        rollouts, [Verdict(CORRECT, judged=judged)] * 2, preferences, [None] * 2, Random(0)
    )
    assert get_approx_column(asyncio.run(coroutine).scores, "reward") == expected


def test_rewards_match_a_hand_computed_group():
    scores = score_outcomes(
        RolloutOutcome(CORRECT, 2, 100, 100, preference=0.8),
        RolloutOutcome(CORRECT, 2, 150, 100, preference=0.6),  # too long: 1 - exp(-0.5)
        RolloutOutcome(CORRECT, 2, 50, 100, preference=0.2),  # not preferred, so penalized as too short: 1 - exp(-1)
        RolloutOutcome(INCORRECT, 4, 80, 100),  # two calls too many: 0.5 (1 - exp(-2)) + 1.5; too short: 1 - exp(-0.25)
        RolloutOutcome(INCORRECT, 1, 201, 100),  # over the cap
        RolloutOutcome(ABSTAINED, 2, 10, 100),
        RolloutOutcome(UNGRADED, 0, 5, 100),
    )
    assert get_approx_column(scores, "base") == [1, 1, 1, 0, 0, 0, None]
    assert get_approx_column(scores, "tool_baseline") == [2] * 6 + [None]
    assert get_approx_column(scores, "tool_penalty") == [0, 0, 0, 1.932332, 1.5, 1.5, None]
    assert get_approx_column(scores, "length_penalty") == [0, 0.393469, 0.632121, 0.221199, 1, 0, None]
    assert get_approx_column(scores, "reward") == [0.8, 0.580327, 0.168394, -0.204293, -0.2, -0.15, None]
    assert get_approx_column(scores, "advantage") == [0.634262, 0.414589, 0.002656, -0.370031, -0.365738, -0.315738, 0]


def test_tool_baseline_is_an_integer_between_the_correct_minimum_and_mean():
    group = [
        RolloutOutcome(CORRECT, 1, 9),
        RolloutOutcome(CORRECT, 4, 9),
        RolloutOutcome(INCORRECT, 0, 9),
        RolloutOutcome(INCORRECT, 9, 9),
    ]
    assert {sample_tool_baseline(group, Random(seed)) for seed in range(50)} == {1, 2, 3}
    scores = score_outcomes(*group)
    assert scores[1].tool_penalty == pytest.approx({1: 0.950213, 2: 0.864665, 3: 0.632121}[scores[1].tool_baseline])


def test_length_penalty_uses_separate_references_for_correct_and_incorrect_rollouts():
    scores = score_outcomes(
        RolloutOutcome(CORRECT, 1, 60, 20),
        RolloutOutcome(CORRECT, 1, 30, 40),
        RolloutOutcome(INCORRECT, 1, 25, 50),
        RolloutOutcome(INCORRECT, 1, 100, 50),
    )
    assert get_approx_column(scores, "length_penalty") == [0.632121, 0, 0.632121, 0]


def test_advantages_are_zero_without_a_correct_rollout():
    scores = score_outcomes(RolloutOutcome(INCORRECT, 5, 10, 100), RolloutOutcome(INCORRECT, 0, 100, 100))
    assert get_approx_column(scores, "tool_penalty") == [1.5, 1.5]
    assert get_approx_column(scores, "advantage") == [0, 0]
    assert get_approx_column(
        score_outcomes(RolloutOutcome(UNGRADED, 1, 1), RolloutOutcome(UNGRADED, 1, 1)), "advantage"
    ) == [0, 0]


@pytest.mark.parametrize("divide", [False, True])
def test_rounding_noise_is_not_amplified(divide):
    settings = RewardSettings(divide_by_deviation=divide)
    assert get_advantages([0.35] * 8, settings) == [0] * 8
    assert max(map(abs, get_advantages([1, 1, 1, 1.000001], settings))) < 0.01
    assert get_advantages([0, 1], settings) == pytest.approx([-1, 1] if divide else [-0.5, 0.5], abs=0.01)


lengths = st.integers(1, 9000)
outcomes = st.builds(
    RolloutOutcome, st.sampled_from(Grade), st.integers(0, 50), lengths, st.none() | lengths, st.floats(0, 1)
)


@given(st.lists(outcomes, min_size=2, max_size=16), st.integers())
def test_incorrect_rollout_never_outranks_a_correct_one(group, seed):
    scores = score_with_advantages(group, DEFAULTS, Random(seed))
    for correct in (score for score in scores if score.base == 1):
        assert all(
            correct.reward >= incorrect.reward and correct.advantage >= incorrect.advantage
            for incorrect in scores
            if incorrect.base == 0
        )
    assert sum(score.advantage for score in scores) == pytest.approx(0, abs=1e-9)


def test_sum_mode_rewards_preference_without_correctness():
    settings = RewardSettings(combine="sum", preference_weight=2)
    scores = score_outcomes(
        RolloutOutcome(CORRECT, 1, 9, preference=0.1),
        RolloutOutcome(INCORRECT, 1, 9, preference=0.9),
        settings=settings,
    )
    assert get_approx_column(scores, "reward") == [1.2, 1.65]
    assert (settings.scores_incorrect_rollouts, DEFAULTS.scores_incorrect_rollouts, can_invert_ranking(settings)) == (
        True,
        False,
        True,
    )
    incorrect_outcomes = (
        RolloutOutcome(INCORRECT, 1, 5, 100, preference=0.1),
        RolloutOutcome(INCORRECT, 1, 100, 100, preference=0.2),
    )
    assert get_approx_column(score_outcomes(*incorrect_outcomes, settings=settings), "advantage") == [-0.1, 0.1]


def test_flat_penalties_are_independent_of_the_group():
    settings = RewardSettings(penalties="flat")
    scores = score_outcomes(
        RolloutOutcome(CORRECT, 5, 1000, 10), RolloutOutcome(INCORRECT, 0, 100, 10), settings=settings
    )
    assert (get_approx_column(scores, "reward"), get_approx_column(scores, "tool_baseline")) == (
        [0.85, -0.005],
        [None, None],
    )
    assert get_approx_column(
        score_outcomes(RolloutOutcome(INCORRECT, 5, 9), RolloutOutcome(INCORRECT, 0, 9), settings=settings), "advantage"
    ) == [-0.05, 0.05]
    assert (settings.needs_reference_lengths, DEFAULTS.needs_reference_lengths) == (False, True)


reward_settings = st.builds(
    RewardSettings,
    combine=st.sampled_from(["gate", "sum"]),
    penalties=st.sampled_from(["anchored", "flat"]),
    preference_weight=st.floats(0, 2),
    length_weight=st.floats(0, 1),
)


@given(st.lists(outcomes, min_size=2, max_size=8), reward_settings)
def test_rank_inversion_is_predicted_for_any_settings(group, settings):
    scores = score_outcomes(*group, settings=settings)
    correct, incorrect = ([score.reward for score in scores if score.base == base] for base in (1, 0))
    assert can_invert_ranking(settings) or min(correct, default=9) >= max(incorrect, default=-9) - 1e-9
    assert sum(score.advantage for score in scores) == pytest.approx(0, abs=1e-9)


def test_rank_inversion_is_predicted_for_a_large_length_weight():
    assert not can_invert_ranking(DEFAULTS)
    assert can_invert_ranking(RewardSettings(length_weight=0.06))


@pytest.mark.parametrize(
    ("gold", "response", "grade"),
    [
        ("Paris", "Answer: Paris", CORRECT),
        ("Paris", "It is on the Seine.\n**Final answer:** paris.", CORRECT),
        ("Paris", "It is on the Seine. Answer: Paris", CORRECT),
        ("Paris", "So <answer> Paris </answer>", CORRECT),
        ("Paris", "Paris", CORRECT),
        ("Röntgen", "Answer: Rontgen", CORRECT),
        ("The Beatles", "Answer: Beatles", CORRECT),
        ("1,000", "Answer: 1000", CORRECT),
        ("Paris\u200b", "Answer: Paris", CORRECT),
        ("U.S.", "Answer: US", CORRECT),
        ("1939\u20131945", "Answer: 1939-1945", CORRECT),
        ("東京", "Answer: 東京。", CORRECT),
        ("!!!", "Answer: !!!", CORRECT),
        ("Paris", "Answer: not Paris", INCORRECT),
        ("Paris", "Answer: Parisian", INCORRECT),
        ("Paris", "Answer: London, Paris, Rome", INCORRECT),
        ("Paris", "Answer: London\nAnswer: Paris", INCORRECT),
        ("Paris", "Answer: Paris\nor London", INCORRECT),
        ("Paris", "<answer>Paris</answer><answer>London</answer>", INCORRECT),
        ("Paris", "Paris. Answer: London", INCORRECT),
        ("Paris", "Is it Paris or Rome?", INCORRECT),
        ("!!!", "Answer:", INCORRECT),
        ("A", "Answer: the", INCORRECT),
        ("Vitamin A", "Answer: vitamin", INCORRECT),
        ("-5", "Answer: 5", INCORRECT),
        ("3.5", "Answer: 35", INCORRECT),
        ("C++", "Answer: C", INCORRECT),
        ("C#", "Answer: C", INCORRECT),
        ("かき", "Answer: かぎ", INCORRECT),
        ("Paris", "Answer: I don't know", ABSTAINED),
    ],
)
def test_exact_grader(gold, response, grade):
    assert asyncio.run(ExactGrader().grade(Task("t", [], [gold]), response)) == grade


@pytest.mark.parametrize(
    ("turns", "grade"),
    [
        ([format_search_call("x"), "<think>Answer: Paris</think>Hmm"], INCORRECT),
        (["Answer: Paris" + format_search_call("x")], INCORRECT),
        ([format_search_call("fail"), "Answer: Rome"], UNGRADED),
        ([format_search_call("fail"), "Answer: Paris"], UNGRADED),
    ],
)
def test_only_the_final_visible_response_is_graded(chat, turns, grade):
    trajectory, _ = run_scripted_episode(chat, turns, FakeSearch("Answer: Paris"))
    assert asyncio.run(GradingPipeline(ExactGrader()).grade_trajectory(trajectory)).grade == grade
