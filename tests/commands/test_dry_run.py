"""Dry runs, the shipped recipes, trackers and missing extras."""

import tomllib

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from transformers import PreTrainedModel

import searchtune
from searchtune import InputError
from searchtune.commands.recipe.parsing import read_recipe
from searchtune.settings.recipe import Recipe
from searchtune.training.trainer import LocalTrainer
from searchtune.utils import plugins
from tests.support.commands import read_jsonl, run_cli
from tests.support.models import load_causal_lm
from tests.support.recipes import RECIPES, build_set_flags, get_toy_overrides
from tests.support.training import run_toy_sft


@pytest.mark.parametrize("name", ["qwen3.5-4b-lora", "qwen3-30b-a3b", "qwen3.5-397b-tinker"])
def test_shipped_recipes_use_the_published_agent_limits(name):
    agent = read_recipe(RECIPES / f"{name}.toml").agent
    assert (agent.budget, agent.results, agent.query_chars, agent.max_tokens) == (5, 10, 250, 8192)


def test_dry_run_prints_a_valid_recipe_without_loading_weights(toy, vllm, capsys, monkeypatch):
    server = vllm(toy.base)
    monkeypatch.delattr(PreTrainedModel, "from_pretrained")
    arguments = [
        "run",
        RECIPES / "qwen3.5-4b-lora.toml",
        "--dry-run",
        "--show-settings",
        *build_set_flags(get_toy_overrides(toy) | {"runtime.vllm": server.address, "runtime.share_gpu": "true"}),
    ]
    assert run_cli(*arguments) == 0
    stdout = capsys.readouterr().out
    assert Recipe.parse(tomllib.loads(stdout)).rl.lora.rank == 32
    assert "# Rows: 6 train, 6 test, 1 passages" in stdout
    assert "on each vLLM server" in stdout
    assert not server.is_sleeping

    server.close()
    assert run_cli(*arguments) == 2
    output = capsys.readouterr()
    assert "# Memory of rl" in output.out
    assert f"{server.address}: cannot be reached" in output.err


@pytest.mark.parametrize("rank", [None, 4])
def test_memory_estimate_matches_trainer_tensors_and_lists_every_model(toy, rank):
    overrides = get_toy_overrides(toy) | {"lora.rank": rank, "runtime.precision": "bf16", "runtime.device": "cpu"}
    overrides |= {"rl.loss.kl_weight": 0.1, "rl.reference_model": str(toy.model)}
    allocations = searchtune.dry_run(RECIPES / "multihop-cpu.toml", overrides)["memory"]["rl"]
    trainer = LocalTrainer(load_causal_lm(toy.base, lora=rank, precision="bf16"))
    expected_bytes = sum(parameter.nbytes for parameter in trainer.causal_lm.model.parameters())
    expected_bytes += 4 * sum(weight.nbytes for weight in trainer.optimizer.weights.values())
    assert sum(
        allocation["gigabytes"] for allocation in allocations if "parameters" in allocation["what"]
    ) == pytest.approx(expected_bytes / 1e9)
    assert all(
        any(model in allocation["what"] for allocation in allocations)
        for model in ("KL term", "reference model", "sampler")
    )


def test_metrics_are_logged_to_tensorboard_and_wandb_across_a_restart(toy, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for steps in (1, 3):
        run_toy_sft(toy, tmp_path, steps=steps, runtime={"device": "cpu", "trackers": ["tensorboard", "wandb"]})
    scalars = EventAccumulator(str(tmp_path / "tensorboard")).Reload().Scalars("loss")
    metric_rows = read_jsonl(tmp_path / "metrics.jsonl")
    assert [(scalar.step, scalar.value) for scalar in scalars] == [
        (row["step"], pytest.approx(row["loss"])) for row in metric_rows
    ]
    wandb_files = list((tmp_path / "wandb").glob("offline-run-*/*.wandb"))
    assert len({path.name for path in wandb_files}) == 1
    wandb_bytes = b"".join(path.read_bytes() for path in wandb_files)
    assert all(repr(row["loss"])[:12].encode() in wandb_bytes for row in metric_rows)


def test_missing_extra_is_named_in_the_error(toy, tmp_path, monkeypatch):
    monkeypatch.setattr(plugins, "find_spec", lambda name: None)
    with pytest.raises(InputError, match=r"pip install '\.\[tensorboard\]'"):
        run_toy_sft(toy, tmp_path, runtime={"trackers": "tensorboard"})
