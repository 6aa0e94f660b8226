"""Custom reward functions, and the `rescore` command."""

import asyncio
import tracemalloc
from random import Random
from unittest.mock import ANY

import pytest

import searchtune
from searchtune import Grade, InputError, Task, Trajectory
from searchtune.commands.rescore import rescore
from searchtune.rewards.advantage import compute_advantages
from searchtune.rewards.reward_functions import RewardPipeline
from searchtune.settings.reward import RewardSettings
from searchtune.types import Verdict, serialize_support
from searchtune.utils.plugins import resolve_plugin_path
from tests.support.commands import read_jsonl, run_cli, write_rows
from tests.support.paths import STORED

CORRECT, INCORRECT, _, UNGRADED = Grade
CODE = """
def calls(group):
    return [rollout.task.extra.get("fee", 1) * rollout.calls for rollout in group.rollouts]

async def named(group):
    return {"bonus": [0.5, 0, None], "tiny": (0, 0.25, None)}

def inverse(group):
    return {"reward": [None if score.base is None else 1 - score.base for score in group.scores]}

short = lambda group: [1, 1]
infinite = lambda group: [float("inf"), 1, 1]
non_numeric = lambda group: ["1", 1, 1]
nothing = lambda group: None
broken = lambda group: {}["sk-secret"]
"""


@pytest.fixture
def compute_scores(tmp_path):
    (tmp_path / "custom.py").write_text(CODE)

    def run_reward(*names, grades=(CORRECT, INCORRECT, UNGRADED)):
        settings = RewardSettings(functions=[resolve_plugin_path(f"custom.py:{name}", tmp_path) for name in names])
        rollouts = [Trajectory(Task("t", [], extra={"fee": -0.1}), 5, [], calls=calls) for calls in (2, 1, 1)]
        verdicts = [Verdict(grade, "why") for grade in grades]
        group = asyncio.run(
            RewardPipeline(settings).compute_rewards(rollouts, verdicts, [0.8, None, None], [None] * 3, Random(0))
        )
        return compute_advantages(group, settings).scores

    return run_reward


def test_terms_are_added_by_name(compute_scores):
    assert [(score.reward, score.reason) for score in compute_scores()] == [
        (0.8, "why"),
        (pytest.approx(-0.15), "why"),
        (None, "why"),
    ]
    correct, incorrect, ungraded = compute_scores("calls", "named")
    assert (correct.terms, ungraded.terms) == ({"calls": -0.2, "bonus": 0.5, "tiny": 0}, {})
    assert [correct.reward, incorrect.reward, correct.advantage, ungraded.advantage] == pytest.approx([1.1, 0, 0.55, 0])


def test_function_can_replace_the_reward(compute_scores):
    assert [(score.reward, score.advantage) for score in compute_scores("calls", "inverse")] == [
        (0, -0.5),
        (1, 0.5),
        (None, 0),
    ]


def test_terms_apply_without_a_correct_rollout(compute_scores):
    assert [
        score.advantage for score in compute_scores("calls", grades=(INCORRECT, INCORRECT, UNGRADED))
    ] == pytest.approx([-0.05, 0.05, 0])


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["short"], "2 scores for 3 rollouts"),
        (["infinite"], "not a finite number"),
        (["non_numeric"], "not a finite number"),
        (["nothing"], "0 scores"),
        (["broken"], "failed: KeyError at custom.py, line 15"),
        (["calls", "calls"], "already given"),
    ],
)
def test_failing_function_leaves_the_group_ungraded(compute_scores, names, message):
    scores = compute_scores(*names)
    assert {(score.base, score.reward, score.advantage) for score in scores} == {(None, None, 0)}
    assert message in scores[0].reason


def test_rescore_recomputes_saved_rollouts(toy, tmp_path, capsys):
    run_directory, plugin_file = tmp_path / "rl", tmp_path / "custom.py"
    plugin_file.write_text(CODE)
    searchtune.rl(
        toy.model, toy.tasks, toy.index, run_directory, steps=1, prompts=3, holdout=0, reward={"tool_weight": 0.2}
    )
    summary = rescore(run_directory, toy.tasks, tmp_path / "same.jsonl")
    assert read_jsonl(tmp_path / "same.jsonl") == read_jsonl(run_directory / "rollouts.jsonl")
    assert (summary["rollouts"], summary["reversed"], summary["wrong_above_right"]) == (24, 0, 0)

    command = ["rescore", run_directory / "rollouts.jsonl", "--tasks", toy.tasks, "--reward.functions"]
    assert run_cli(*command, f"{plugin_file}:inverse") == 0
    assert "outranks a right one: 3" in capsys.readouterr().out
    assert run_cli(*command, f"{plugin_file}:short") == 1
    assert "2 scores for 8 rollouts" in capsys.readouterr().err
    with pytest.raises(InputError, match="line 1: not a rollout"):
        rescore(toy.tasks, toy.tasks)


def build_rollout_rows(count, **fields):
    rows = [row for row in read_jsonl(STORED / "rl" / "rollouts.jsonl") if row["step"] == 1]
    return [row | {"step": step} | fields for step in range(1, count + 1) for row in rows]


def test_rescore_streams_groups_in_bounded_memory(tmp_path):
    rows = build_rollout_rows(320, answers=["x" * 10_000])
    rollouts_file = write_rows(tmp_path / "rollouts.jsonl", rows)
    tracemalloc.start()
    summary = rescore(rollouts_file, STORED / "tasks.jsonl", tmp_path / "out.jsonl")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    # The stored rows predate these fields.
    new_fields = serialize_support(None) | {"support_penalty": None, "evidence": ANY, "turn_advantages": []}
    assert read_jsonl(tmp_path / "out.jsonl") == [row | new_fields for row in rows]
    assert peak < rollouts_file.stat().st_size / 2
    assert summary["rollouts"] == len(rows) and summary["reward"] == pytest.approx(summary["reward_before"])


@pytest.mark.parametrize(
    ("last_row_fields", "settings", "message"),
    [
        ({}, {}, "line 321: step 1, group 0 is repeated"),
        ({"step": 99, "base": 1, "preference": 0.7}, {"combine": "sum"}, "which a gated run does not compute"),
    ],
)
def test_error_in_the_last_row_leaves_no_output(tmp_path, last_row_fields, settings, message):
    rows = build_rollout_rows(40)
    rollouts_file = write_rows(tmp_path / "rollouts.jsonl", [*rows, rows[0] | last_row_fields])
    with pytest.raises(InputError, match=message):
        rescore(rollouts_file, STORED / "tasks.jsonl", tmp_path / "out.jsonl", reward=settings)
    assert list(tmp_path.iterdir()) == [rollouts_file]


def test_rescore_rejects_a_spreadsheet_output_path(tmp_path):
    with pytest.raises(InputError, match="must be a file for plain JSONL"):
        rescore(STORED / "rl", STORED / "tasks.jsonl", tmp_path / "out.xlsx")
