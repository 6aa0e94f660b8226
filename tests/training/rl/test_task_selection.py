"""Guardrail tasks, and spending rollouts on the tasks whose rollouts disagree."""

from collections import Counter
from itertools import groupby

import pytest

import searchtune
from searchtune import Grade
from searchtune.commands.loaders.guardrails import build_guardrail_pools
from searchtune.commands.loaders.search import open_search
from searchtune.settings.training import RlSettings
from searchtune.training.rl.task_sampler import TaskSampler, get_task_key
from searchtune.types import Group, Score, Task, Trajectory
from tests.support.agents import FakeSearch
from tests.support.commands import read_jsonl, write_rows
from tests.support.training import read_run_outputs, run_toy_rl


def make_question(name, answer="Paris", **extra):
    return Task(name, [{"role": "user", "content": f"Which city is the {name} capital?"}], [answer], extra)


@pytest.fixture(scope="module")
def city_index(tmp_path_factory):
    directory = tmp_path_factory.mktemp("cities")
    texts = {"gold": "The French capital is Paris.", "restated": "Paris, capital city.", "other": "A capital idea."}
    searchtune.index(
        write_rows(directory / "p.jsonl", [{"id": key, "text": text} for key, text in texts.items()]),
        directory / "index",
    )
    return open_search(directory / "index")


def sample_guardrail_tasks(tasks, search, **settings):
    settings = RlSettings(prompts=100, **settings)
    task_sampler = TaskSampler(tasks, settings, build_guardrail_pools(tasks, search, settings))
    return [task for task, _ in task_sampler.get_prompts(1)]


def test_the_default_mix_has_guardrail_tasks(city_index):
    tasks = sample_guardrail_tasks([make_question("French", gold_ids=["gold"])], city_index)
    assert Counter((task.may_call, task.answerable, *task.hidden_ids) for task in tasks) == {
        (True, True): 90,
        (False, False): 5,
        (True, False, "gold", "restated"): 5,
    }
    assert len(set(map(get_task_key, tasks))) == 3


def test_evidence_that_cannot_be_hidden_leaves_the_task_answerable(city_index):
    for search, extra in ((FakeSearch(), {"gold_ids": ["gold"]}), (city_index, {"gold_ids": ["unknown"]})):
        tasks = sample_guardrail_tasks([make_question("French", **extra)], search, no_search_share=0)
        assert all(task.answerable for task in tasks)
    tasks = sample_guardrail_tasks([make_question("French")], city_index)
    assert Counter((task.may_call, task.answerable) for task in tasks) == {(True, True): 95, (False, True): 5}


def test_a_forbidden_call_is_penalized_even_if_every_rollout_makes_it(toy, tmp_path):
    run_toy_rl(toy, tmp_path, steps=1, no_search_share=0.5, temperature=0.1)
    rows = [row for row in read_jsonl(tmp_path / "rollouts.jsonl") if row["budget"] == 0]
    assert [(row["advantage"], row["turn_advantages"]) for row in rows] == [(0, [-0.2])] * 4
    assert read_jsonl(tmp_path / "metrics.jsonl")[0]["no_search_base"] == 0
    searchtune.rescore(tmp_path, toy.tasks, tmp_path / "rescored.jsonl")
    assert read_jsonl(tmp_path / "rescored.jsonl") == read_jsonl(tmp_path / "rollouts.jsonl")


def test_candidates_are_ordered_by_their_chance_of_disagreeing(tmp_path):
    tasks = [*map(make_question, ["mixed", "solved", "failed"]), make_question("guessable", "yes")]
    reference_counts = {"mixed": (1, 2), "solved": (2, 2), "failed": (0, 2), "guessable": (1, 2)}
    settings = RlSettings(prompts=1, candidates=4)
    task_sampler = TaskSampler(tasks, settings, get_reference_counts=lambda prompt: reference_counts[prompt[0].id])
    task_sampler.load_outcomes(tmp_path, 0)
    first_order = [task.id for task, _ in task_sampler.get_prompts(1)]
    assert (first_order[0], first_order[-1]) == ("mixed", "guessable")
    base_rewards = {"mixed": [0] * 8, "solved": [0, 1] * 4}
    groups = [Group([Trajectory(task, 1, [])], list(map(Score, base_rewards[task.id]))) for task in tasks[:2]]
    task_sampler.record_outcomes(1, groups)
    assert [task.id for task, _ in task_sampler.get_prompts(2)] == ["solved", "failed", "guessable", "mixed"]


class HalfSolvableGrader:
    """Odd questions are never answered correctly."""

    name = "half"

    async def grade(self, task, response):
        return Grade.CORRECT if "red" in response and int(task.question[-2]) % 2 == 0 else Grade.INCORRECT


def test_only_groups_that_disagree_are_completed_and_the_run_resumes(toy, tmp_path):
    settings = {"group_size": 6, "probe_size": 3, "candidates": 3, "grader": HalfSolvableGrader(), "temperature": 0.7}
    settings |= {"keep_best": False, "reward": {"redundancy_weight": 0, "evidence_weight": 0}}
    run_toy_rl(toy, tmp_path / "uninterrupted", steps=3, **settings)
    metrics, rows, _ = outputs = read_run_outputs(tmp_path / "uninterrupted")
    groups = [list(group) for _, group in groupby(rows, lambda row: (row["step"], row["group"]))]
    for group in groups:
        is_disagreeing = len({(row["base"], row["base"] and row["calls"]) for row in group[:3]}) > 1
        assert len(group) == (6 if is_disagreeing else 3)
        assert any(row["advantage"] for row in group) == is_disagreeing
        assert group[0]["group"] < 2 or not is_disagreeing
    assert {len(group) for group in groups} == {3, 6}
    assert sum(row["probed_groups"] for row in metrics) == len(groups) > 6
    assert all(row["grades"] for row in read_jsonl(tmp_path / "uninterrupted" / "references.jsonl"))
    for steps in (1, 3):
        run_toy_rl(toy, tmp_path / "resumed", steps=steps, **settings)
    assert read_run_outputs(tmp_path / "resumed") == outputs
