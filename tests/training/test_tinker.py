"""The Tinker trainer, against a fake service."""

from copy import deepcopy

import pytest
import tinker

import searchtune
from searchtune import InputError, RunError
from searchtune.inference import tinker as tinker_sampler
from searchtune.models.client.pricing import BillingAccount
from searchtune.models.config import ModelConfig
from searchtune.models.directory import ModelDirectory
from searchtune.settings.services import SpendingSettings
from searchtune.settings.training import LossSettings, TrainSettings
from searchtune.training.protocol import Objective
from searchtune.training.tinker import TinkerTrainer
from searchtune.utils.spending import SpendingLedger
from tests.support.commands import read_jsonl
from tests.support.fake_tinker import FakeStorage, FakeTinker, compute_next_logprobs
from tests.support.gradients import (
    LOSS_VARIANTS,
    compute_formula_gradient,
    make_branching_samples,
    make_off_policy_samples,
)
from tests.support.models import load_reference_model

TINKER_SETTINGS = {"runtime": {"learner": "tinker"}}
PRICE = {"input": 100, "output": 300, "training": 500}


@pytest.fixture
def service(toy, monkeypatch):
    with FakeStorage() as storage:
        fake = FakeTinker(toy.model / "model", storage)
        monkeypatch.setattr(tinker_sampler, "_create_service_client", lambda address: fake)
        monkeypatch.setattr(tinker, "RestClient", lambda: fake)
        yield fake


@pytest.mark.parametrize("variant", LOSS_VARIANTS)
def test_normalization_and_loss_variants_are_folded_into_the_advantages(toy, tmp_path, service, variant):
    settings, loss_term = LOSS_VARIANTS[variant]
    model_config = ModelConfig(ModelDirectory.find(toy.model), TrainSettings().agent)
    trainer = TinkerTrainer(
        model_config, TrainSettings(), BillingAccount.from_settings(SpendingSettings(), tmp_path), False
    )
    [client] = service.training_clients
    samples = make_off_policy_samples(client.model, settings.get("kl_weight", 0))
    loss, expected = compute_formula_gradient(deepcopy(client.model), samples, loss_term)
    assert trainer.step(samples, 1e-3, Objective(1.0, LossSettings(**settings)))["loss"] == pytest.approx(
        loss, abs=1e-3
    )
    assert (client.gradient - expected).norm() < 1e-3 * expected.norm()


def test_the_default_loss_bounds_the_importance_ratio(toy, tmp_path, service):
    model_config = ModelConfig(ModelDirectory.find(toy.model), TrainSettings().agent)
    trainer = TinkerTrainer(
        model_config, TrainSettings(), BillingAccount.from_settings(SpendingSettings(), tmp_path), False
    )
    [client], gradients = service.training_clients, []
    for log_ratio in (5, 15):
        samples = make_off_policy_samples(client.model)
        for sample in samples:
            sample.tokens.logprobs = [logprob - log_ratio for logprob in sample.tokens.logprobs]
        trainer.step(samples, 0.0, Objective(1.0, LossSettings()))
        gradients.append(client.gradient)
    assert gradients[0].allclose(gradients[1])


def test_a_checkpoint_is_restored(toy, tmp_path, service):
    model_config = ModelConfig(ModelDirectory.find(toy.model), TrainSettings().agent)
    account = BillingAccount.from_settings(SpendingSettings(), tmp_path)
    trainer = TinkerTrainer(model_config, TrainSettings(), account, False)
    samples = make_branching_samples(sampled=False)[:1]
    trainer.save_checkpoint(tmp_path)
    losses = [trainer.step(samples, 0.01, Objective())["loss"] for _ in range(2)]
    trainer.restore_checkpoint(tmp_path)
    assert trainer.step(samples, 0.01, Objective())["loss"] == losses[0] != losses[1]


def test_sft_then_rl_resumes_and_deletes_old_checkpoints(toy, tmp_path, service):
    sft_model = searchtune.sft(toy.model, toy.data, tmp_path / "sft", steps=1, lora={"rank": 4}, **TINKER_SETTINGS)
    options = {"prompts": 1, "group_size": 4, "learning_rate": 2e-3, "loss": {"kl_weight": 0.1}, "checkpoint_every": 1}
    for name, steps in (("uninterrupted", 3), ("resumed", 1), ("resumed", 3)):
        rl_model = searchtune.rl(
            sft_model,
            toy.tasks,
            toy.index,
            tmp_path / name,
            steps=steps,
            keep_checkpoints=1,
            **options,
            **TINKER_SETTINGS,
        )
    uninterrupted, resumed = (read_jsonl(tmp_path / name / "metrics.jsonl") for name in ("uninterrupted", "resumed"))
    assert [row["loss"] for row in resumed] == [row["loss"] for row in uninterrupted]
    assert max(row["sampler_kl"] for row in resumed) < 1e-7 < resumed[-1]["loss"]
    remote_checkpoints = [ModelDirectory(path.parent).tinker_checkpoint for path in tmp_path.rglob("searchtune.json")]
    assert set(service.checkpoints) == {
        checkpoint[kind] for checkpoint in remote_checkpoints for kind in ("state", "sampler")
    }
    assert len(list((tmp_path / "uninterrupted" / "checkpoints").iterdir())) == 1

    assert searchtune.ask("Colour 1?", rl_model, toy.index).response.startswith("Answer:")
    with pytest.raises(InputError, match=r"`runtime\.learner` must be tinker"):
        searchtune.rl(sft_model, toy.tasks, toy.index, tmp_path / "local")


def test_export_fetches_the_adapter_and_a_second_export_merges_it(toy, tmp_path, service):
    options = {"steps": 1, "learning_rate": 1e-2, "lora": {"rank": 4}}
    model = searchtune.sft(toy.model, toy.data, tmp_path / "sft", **options, **TINKER_SETTINGS)
    checkpoint_paths = set(service.checkpoints)
    service.storage.truncated_bytes = 1
    with pytest.raises(RunError, match=r"could not download adapter_config\.json") as exception_info:
        searchtune.export(model, tmp_path / "adapter")
    assert ("secret" in str(exception_info.value), (tmp_path / "adapter").exists()) == (False, False)

    service.storage.truncated_bytes = 0
    adapter = searchtune.export(model, tmp_path / "adapter")
    merged = searchtune.export(adapter, tmp_path / "merged", precision="fp32")
    token_ids = list(range(20))
    expected = compute_next_logprobs(service.checkpoints[ModelDirectory(model).tinker_checkpoint["sampler"]], token_ids)
    errors = [
        (compute_next_logprobs(load_reference_model(directory), token_ids) - expected).abs().max()
        for directory in (adapter, merged, toy.model / "model")
    ]
    assert max(errors[:2]) < 1e-4 < 1e-2 < errors[2]
    assert (set(service.checkpoints), list(tmp_path.rglob("escaped"))) == (checkpoint_paths, [])
    assert ModelDirectory(merged).load_trained_questions() == ModelDirectory(model).load_trained_questions()
    assert (adapter / "agent.json").read_text() == (merged / "agent.json").read_text()


def test_unsupported_settings_are_rejected_before_training(toy, tmp_path, service):
    with pytest.raises(InputError, match="must be 1"):
        searchtune.rl(toy.model, toy.tasks, toy.index, tmp_path, temperature=0.7, **TINKER_SETTINGS)
    with pytest.raises(InputError, match="Tinker does not offer"):
        searchtune.rl(toy.base, toy.tasks, toy.index, tmp_path, **TINKER_SETTINGS)
    assert not service.training_clients


def test_a_spending_cap_without_tinker_prices_is_rejected_before_training(toy, tmp_path, service):
    for prices in ({}, {f"tinker:{service.model_directory}": {"input": 1, "output": 1}}):
        grading = {"spending_cap": 5, "prices": prices}
        with pytest.raises(InputError, match=r'`training` in `grading\.prices\."tinker:'):
            searchtune.rl(
                toy.model, toy.tasks, toy.index, tmp_path, steps=1, prompts=1, grading=grading, **TINKER_SETTINGS
            )
    with pytest.raises(InputError, match="`input` and `output`"):
        searchtune.ask("Colour 1?", toy.model, toy.index, grading={"spending_cap": 5}, **TINKER_SETTINGS)
    assert not service.training_clients


def test_a_recipes_spending_cap_stops_sft_and_counts_training_tokens(toy, tmp_path, service):
    recipe = tmp_path / "recipe.toml"
    recipe.write_text(f'model = "{toy.model}"\nstages = ["sft"]')
    overrides = {"data.search": str(toy.index), "data.train": str(toy.tasks), "data.conversations": str(toy.data)}
    overrides |= {"data.test": str(toy.tasks), "runtime.learner": "tinker", "sft.steps": 1, "sft.batch_size": 1}
    overrides |= {"grading.prices": {f"tinker:{service.model_directory}": PRICE}, "grading.grader": "exact"}
    with pytest.raises(RunError, match="spending cap"):
        searchtune.run(recipe, tmp_path / "run", overrides | {"grading.spending_cap": 0.001})
    assert not hasattr(service.training_clients[0], "gradient")
    searchtune.run(recipe, tmp_path / "run", overrides | {"grading.spending_cap": 100})
    [metrics], [total] = (
        read_jsonl(tmp_path / "run" / "sft" / "metrics.jsonl"),
        SpendingLedger(tmp_path / "run").get_totals(),
    )
    assert total["cost"] == pytest.approx(metrics["computed_tokens"] * PRICE["training"] / 1e6)


def test_the_spending_cap_counts_sampled_tokens(toy, tmp_path, service):
    grading = {"prices": {f"tinker:{service.model_directory}": PRICE}, "ledger": str(tmp_path)}
    episode = searchtune.ask(
        "Colour 1?", toy.model, toy.index, grading=grading | {"spending_cap": 100}, **TINKER_SETTINGS
    )
    expected = sum(turn.input_tokens * PRICE["input"] + turn.output_tokens * PRICE["output"] for turn in episode.usage)
    assert SpendingLedger(tmp_path).get_totals()[0]["cost"] == pytest.approx(expected / 1e6)
    with pytest.raises(RunError, match="spending cap"):
        searchtune.ask(
            "Colour 1?", toy.model, toy.index, grading=grading | {"spending_cap": expected / 1e6}, **TINKER_SETTINGS
        )
