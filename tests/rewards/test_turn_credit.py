"""Redundant calls, evidence credit, and the bound that keeps wrong rollouts below correct ones."""

from dataclasses import replace
from random import Random

import pytest

from searchtune.rewards.advantage import compute_advantages
from searchtune.rewards.reward import RolloutOutcome, score_group
from searchtune.rewards.turn_credit import add_turn_advantages
from searchtune.settings.reward import RewardSettings
from searchtune.settings.training import RlSettings
from searchtune.training.rl.loss_weights import LossWeighting
from searchtune.types import Grade, Group, SearchResult, Task, Trajectory
from tests.support.agents import FakeSearch, run_scripted_episode
from tests.support.models import format_search_call

TASK = Task(
    "t", [{"role": "user", "content": "Where was the author born?"}], ["Paris"], {"gold_ids": ["book", "author"]}
)


class PassageSearch(FakeSearch):
    """A query's last word is the id of its only result."""

    async def search(self, query, count):
        await super().search(query, count)
        passage_id = query.split()[-1].lower()
        text = "Born in Paris." if passage_id == "author" else "Nothing of note."
        return [] if passage_id == "nothing" else [SearchResult(passage_id, passage_id, text)]


def run_queries(chat, *queries, **agent_settings):
    turns = [*map(format_search_call, queries), "Answer: Lyon"]
    return run_scripted_episode(chat, turns, PassageSearch(), task=TASK, **agent_settings)[0]


def score_rollouts(rollouts, outcomes, **reward_settings):
    settings = RewardSettings(**reward_settings)
    group = compute_advantages(Group(rollouts, score_group(outcomes, settings, Random(0))), settings)
    return add_turn_advantages(group, settings)


def grade_all(rollouts, grade):
    return score_rollouts(rollouts, [RolloutOutcome(grade, rollout.calls, rollout.length) for rollout in rollouts])


@pytest.mark.parametrize("result_format", [{}, {"result_tokens": 64}])
@pytest.mark.parametrize(
    ("queries", "expected_turns"),
    [
        (["book", "author"], []),
        (["book", "Book"], [1]),
        (["book", "another name for the book"], [1]),
        (["nothing", "book"], []),
        (["book", "nothing"], [1]),
        (["fail", "book"], []),
        (["", "book"], [0]),
        (["book", "author", "x", "over the budget"], [3]),
    ],
)
def test_calls_that_add_nothing_are_redundant(chat, queries, expected_turns, result_format):
    assert run_queries(chat, *queries, budget=3, **result_format).redundant_turns == expected_turns


def test_a_repeated_query_costs_even_if_every_winner_makes_it(chat):
    group = grade_all([run_queries(chat, "book", "book", "author")] * 2, Grade.CORRECT)
    assert [score.turn_advantages for score in group.scores] == [[0, -0.2, 0, 0]] * 2


def test_evidence_credit_goes_to_the_tokens_of_the_retrieving_turn(chat):
    rollouts = [run_queries(chat, "book", "author"), run_queries(chat, "book", "other")]
    group = grade_all(rollouts, Grade.INCORRECT)
    assert [score.evidence for score in group.scores] == [1, 1 / 3]
    # The second turn retrieves two of the three items, or none.
    assert group.scores[0].turn_advantages == pytest.approx([0, 0.3 * (2 - 1) / 3, 0])
    assert group.scores[1].turn_advantages == pytest.approx([0, 0.3 * (0 - 1) / 3, 0])
    [sample, _], _ = LossWeighting(RlSettings()).compute_loss_weights([group])
    weighted_ids = [
        sample.tokens.ids[index]
        for index, weight in zip(sample.tokens.completion_indices, sample.weight, strict=True)
        if weight
    ]
    assert chat.tokenizer.decode(weighted_ids[:-1]) == format_search_call("author")


def test_a_correct_answer_is_not_charged_for_evidence_that_it_did_not_need(chat):
    group = grade_all([run_queries(chat, "author"), run_queries(chat, "author", "book")], Grade.CORRECT)
    assert [score.turn_advantages for score in group.scores] == [[], []]


def test_a_search_after_all_the_evidence_costs_even_if_its_result_is_new(chat):
    group = grade_all([run_queries(chat, "book", "author", "other")] * 2, Grade.CORRECT)
    assert [score.turn_advantages for score in group.scores] == [[0, 0, -0.2, 0]] * 2


def test_no_turn_of_a_wrong_rollout_outranks_a_turn_of_a_correct_one():
    rng = Random(0)
    clamped_count = 0
    for _ in range(300):
        rollouts, outcomes = [], []
        for _ in range(rng.randint(2, 6)):
            messages = list(TASK.messages)
            calls = rng.randint(0, 4)
            for passage_id in rng.choices(["book", "author", "other"], k=calls):
                result = {"role": "tool", "content": rng.choice(["Paris", "Rome"]), "result_ids": [passage_id]}
                messages += [{"role": "assistant", "content": ""}, result]
            messages.append({"role": "assistant", "content": "Answer: x"})
            redundant_turns = rng.sample(range(calls), rng.randint(0, calls))
            rollouts.append(Trajectory(TASK, 4, messages, calls=calls, redundant_turns=redundant_turns))
            preference = rng.choice([0, rng.random(), 1])
            outcomes.append(RolloutOutcome(rng.choice(list(Grade)), calls, rng.randint(1, 99), 30, preference))
        scores = score_rollouts(rollouts, outcomes).scores
        wrong, correct = (
            [value for score in scores if score.base == base for value in score.turn_advantages or [score.advantage]]
            for base in (0, 1)
        )
        if wrong and correct:
            assert max(wrong) <= min(correct) + 1e-12
            clamped_count += max(wrong) == min(correct)
        plain_scores = score_rollouts(rollouts, outcomes, evidence_weight=0, redundancy_weight=0).scores
        assert plain_scores == [replace(score, turn_advantages=[]) for score in scores]
    assert clamped_count > 10
