"""Reference rollouts are generated under the same conditions as the rollouts that they are compared with."""

import json
import shutil

import pytest
from transformers import AutoTokenizer

import searchtune
from searchtune import InputError, Task
from searchtune.inference.policy import TokenConversation
from searchtune.settings.training import RlSettings
from searchtune.training.rl.task_sampler import TaskSampler
from tests.support.agents import FakeSearch
from tests.support.commands import read_jsonl, write_rows
from tests.support.models import format_search_call

SETTINGS = {"steps": 1, "prompts": 2, "group_size": 2, "runtime": {"precision": "fp32"}}


@pytest.fixture(scope="module")
def source_run(toy, tmp_path_factory):
    directory = tmp_path_factory.mktemp("source") / "rl"
    searchtune.rl(toy.model, toy.tasks, toy.index, directory, **SETTINGS)
    path = directory / "references.jsonl"
    write_rows(path, [row | {"lengths": [12345]} for row in read_jsonl(path)])
    return directory


def test_references_of_an_equal_run_are_copied(toy, source_run, tmp_path):
    settings = SETTINGS | {"learning_rate": 1e-3, "references_from": [source_run.parent]}
    searchtune.rl(toy.model, toy.tasks, toy.index, tmp_path, **settings)
    assert {row["reference_length"] for row in read_jsonl(tmp_path / "rollouts.jsonl")} == {12345}


def test_references_of_a_different_run_are_rejected(toy, source_run, tmp_path):
    arguments = {"model": toy.model, "tasks": toy.tasks, "search": toy.index, "references_from": [source_run]}
    changes = {
        "differs from this run in model": {"model": toy.base},
        "in search": {"search": FakeSearch()},
        "in agent.results": {"agent": {"results": 1}},
        "in reference_model": {"reference_model": toy.base},
        "absent is not the output directory of an RL run": {"references_from": [tmp_path / "absent"]},
        "is not the output directory of an RL run": {"references_from": [toy.model]},
    }
    for message, change in changes.items():
        with pytest.raises(InputError, match=message):
            searchtune.rl(out=tmp_path / "rl", **arguments | SETTINGS | change)
    assert not (tmp_path / "rl").exists()


def test_references_have_their_groups_budget(toy, tmp_path, monkeypatch):
    system_prompts, reply = set(), TokenConversation.generate_turn

    def record_prompt(self, messages):
        system_prompts.update(message["content"] for message in messages if message["role"] == "system")
        return reply(self, messages)

    monkeypatch.setattr(TokenConversation, "generate_turn", record_prompt)
    searchtune.rl(toy.model, toy.tasks, toy.index, tmp_path, small_budget_share=1, **SETTINGS)
    assert system_prompts == {"Go. Searches allowed: 1."}
    assert all(row["reference_length"] for row in read_jsonl(tmp_path / "rollouts.jsonl"))


def test_a_task_moved_by_skip_settled_has_references():
    tasks, settings = (
        [Task(str(index), [], ["x"]) for index in range(5)],
        RlSettings(skip_settled=0.9, small_budget_share=0.5),
    )
    planned, actual = TaskSampler(tasks, settings), TaskSampler(tasks, settings)
    actual._is_settled = {"0": True, "1": True}
    available = {(task.id, budget) for step in (1, 2) for task, budget in planned.list_possible_prompts(step)}
    sampled = {(task.id, budget) for step in (1, 2) for task, budget in actual.get_prompts(step)}
    assert sampled <= available and len({budget for _, budget in sampled}) > 1


def test_lengths_are_in_the_policys_tokens(toy, tmp_path):
    """The policy's tokenizer has no merges, so it needs a token for each character of the reference's turns."""
    policy = shutil.copytree(toy.model / "model", tmp_path / "policy")
    tokenizer_file = json.loads((policy / "tokenizer.json").read_text())
    tokenizer_file["model"]["merges"] = []
    (policy / "tokenizer.json").write_text(json.dumps(tokenizer_file))
    settings = SETTINGS | {"reference_model": toy.model, "temperature": 0.1}
    searchtune.rl(policy, toy.tasks, toy.index, tmp_path / "rl", **settings)
    tokenizer = AutoTokenizer.from_pretrained(policy)
    for row in read_jsonl(tmp_path / "rl" / "references.jsonl"):
        expected = sum(len(tokenizer.encode(turn)) + 1 for turn in (format_search_call("colour"), row["responses"][0]))
        assert row["lengths"] == [expected]
