"""Selecting the best checkpoint, detecting a collapse, and rolling back."""

import json
from random import Random

import pytest
import torch

from searchtune import RunError
from searchtune.settings.training import RlSettings
from searchtune.training.history import RunHistory
from searchtune.training.protocol import Objective
from searchtune.training.rl.grpo import Grpo
from searchtune.training.trainer import LocalTrainer
from tests.support.commands import read_jsonl
from tests.support.gradients import make_branching_samples
from tests.support.models import load_causal_lm, load_reference_model, make_adapter, make_model
from tests.support.training import read_run_outputs, run_toy_rl

SETTINGS = {
    "prompts": 12,
    "group_size": 2,
    "checkpoint_every": 2,
    "reward": {"length_weight": 0},
    "learning_rate": 1e-4,
}


class ProcessKilled(BaseException):
    """Like SIGKILL, it lets no checkpoint be saved."""


def inject_faults(monkeypatch, collapse_steps, kill_step=None):
    """Randomize the weights after the updates of `collapse_steps`."""
    collect_rewards, update_policy = Grpo.compute_rewards, Grpo.update_policy
    steps = []

    def record_step(grpo, step, groups):
        if step == kill_step:
            raise ProcessKilled
        steps.append(step)
        return collect_rewards(grpo, step, groups)

    def update_and_corrupt(grpo, groups, learning_rate):
        metrics = update_policy(grpo, groups, learning_rate)
        if steps[-1] in collapse_steps:
            weights = grpo.trainer.gather_weights()
            grpo.trainer.optimizer.load_weights({name: weight.flip(0) for name, weight in weights.items()})
            grpo.trainer.update_count += 1
        return metrics

    monkeypatch.setattr(Grpo, "compute_rewards", record_step)
    monkeypatch.setattr(Grpo, "update_policy", update_and_corrupt)


def find_first_collapse(tmp_path, rows, **settings):
    history = RunHistory(tmp_path, RlSettings(**settings))
    for step, values in enumerate(rows, 1):
        row = {"step": step, "base": 0.5, "grad_norm": 1.0} | values
        if collapse := history.find_collapse(row):
            return step, history.select_restore_step(collapse, history.list_required_steps(is_training=True))
        history.add_row(row)
    return None


def test_a_collapse_is_rolled_back_and_resumes_to_the_same_result(toy, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        inject_faults(patch, [3])
        run_toy_rl(toy, tmp_path / "uninterrupted", steps=8, keep_best=False, **SETTINGS)
    metrics = read_jsonl(tmp_path / "uninterrupted" / "metrics.jsonl")
    [rollback] = (row for row in metrics if "rollback_step" in row)
    assert (rollback["base"], rollback["rollback_step"]) == (0, 2)
    assert all(row["base"] > 0.2 and row["learning_rate"] == 5e-5 for row in metrics[rollback["step"] :])
    assert rollback["step"] < 8

    for kill_step in (5, 8):  # during the collapse, and after the rollback
        with monkeypatch.context() as patch, pytest.raises(ProcessKilled):
            inject_faults(patch, [3], kill_step)
            run_toy_rl(toy, tmp_path / "killed", steps=8, keep_best=False, **SETTINGS)
    run_toy_rl(toy, tmp_path / "killed", steps=8, keep_best=False, **SETTINGS)
    assert read_run_outputs(tmp_path / "killed") == read_run_outputs(tmp_path / "uninterrupted")


def test_a_run_stops_with_good_weights_after_too_many_rollbacks(toy, tmp_path, monkeypatch):
    monkeypatch.setattr("searchtune.training.history.MIN_COLLAPSE_STATISTIC", 2)
    inject_faults(monkeypatch, [1, 3])
    with pytest.raises(RunError, match="collapsed again after 1 rollbacks"):
        run_toy_rl(toy, tmp_path, steps=9, max_rollbacks=1, **SETTINGS)
    assert [row.get("rollback_step") for row in read_jsonl(tmp_path / "metrics.jsonl")] == [None, 0, None, 2]
    restored, initial = (
        load_reference_model(tmp_path / "checkpoints" / "step-000004"),
        load_reference_model(toy.model / "model"),
    )
    assert all(map(torch.equal, restored.parameters(), initial.parameters()))


def test_a_run_that_ends_worse_publishes_the_earlier_model(toy, tmp_path, monkeypatch, capsys):
    inject_faults(monkeypatch, [3])
    settings = SETTINGS | {"steps": 3, "eval_every": 1, "keep_checkpoints": 1, "prompts": 2}
    model = run_toy_rl(toy, tmp_path, **settings)
    metrics = read_jsonl(tmp_path / "metrics.jsonl")
    scores = [metrics[0]["start_accuracy"], *(row["eval_accuracy"] for row in metrics)]
    step = json.loads((model / "step.json").read_text())["step"]
    assert step < 3 and scores[step] == max(scores) > max(scores[step + 1 :])
    names = {"step-000003", f"step-{step:06d}" if step else "start"}
    assert {path.name for path in (tmp_path / "checkpoints").iterdir()} == names
    run_toy_rl(toy, tmp_path, keep_best=False, **settings)
    assert json.loads((model / "step.json").read_text()) == {"step": 3}


@pytest.mark.parametrize(
    ("settings", "expected_step"), [({}, 0), ({"preference_model": "m"}, 1), ({"keep_best": False}, 2)]
)
def test_a_preference_model_tolerates_one_standard_error_of_accuracy(tmp_path, settings, expected_step):
    history = RunHistory(tmp_path, RlSettings(**settings))
    history.add_row({"step": 1, "start_accuracy": 0.9, "eval_accuracy": 0.88, "eval_count": 100})
    history.add_row({"step": 2, "eval_accuracy": 0.8, "eval_count": 100})
    assert history.select_model_step([0, 1, 2]) == expected_step


@pytest.mark.parametrize("success_rate", [0.05, 0.3, 0.6])
def test_noise_is_not_a_collapse(tmp_path, success_rate):
    rng = Random(0)
    # Each group is all correct or all wrong, which is the largest variance.
    rows = [
        {"base": rng.binomialvariate(8, success_rate) / 8, "grad_norm": rng.lognormvariate(0, 1)} for _ in range(300)
    ]
    assert find_first_collapse(tmp_path, rows) is None


@pytest.mark.parametrize(
    ("faulty_rows", "expected"),
    [
        ([{"base": 0}] * 5, (33, 25)),
        ([{"grad_norm": 50}, {}, {"grad_norm": 50}], None),
        ([{"grad_norm": 50}] * 2, (32, 25)),
        ([{"grad_norm": None, "skipped_updates": 1}, {"grad_norm": float("nan")}], (32, 25)),
    ],
)
def test_a_fault_selects_a_checkpoint_before_its_first_step(tmp_path, faulty_rows, expected):
    actual = find_first_collapse(tmp_path, [{}] * 30 + faulty_rows, checkpoint_every=5)
    assert actual is None if expected is None else actual[0] == expected[0] and 15 <= actual[1] <= expected[1]


@pytest.mark.parametrize(
    ("family", "has_adapter", "precision"), [("qwen3_moe", False, "bf16"), ("qwen3", True, "fp32")]
)
def test_a_restored_trainer_repeats_its_update(tmp_path, family, has_adapter, precision):
    directory = make_model(tmp_path / "model", family, tie_word_embeddings=has_adapter)
    directory = make_adapter(directory, tmp_path / "adapter") if has_adapter else directory
    trainer, samples = LocalTrainer(load_causal_lm(directory, precision=precision)), make_branching_samples()[:2]
    expected_metrics = []
    for name in ("start", "later"):
        (tmp_path / name).mkdir()
        trainer.save_checkpoint(tmp_path / name, include_optimizer=name != "start")
        expected_metrics.append(trainer.step(samples, 1e-2, Objective())["grad_norm"])
    expected_weights = {name: weight.clone() for name, weight in trainer.gather_weights().items()}
    for name, step_count in (("start", 2), ("later", 1)):
        trainer.restore_checkpoint(tmp_path / name)
        assert [trainer.step(samples, 1e-2, Objective())["grad_norm"] for _ in range(step_count)] == expected_metrics[
            -step_count:
        ]
        torch.testing.assert_close(trainer.gather_weights(), expected_weights, rtol=0, atol=0)
