"""Model merging, compared with direct arithmetic on the weights that transformers and peft load."""

import json
import shutil

import pytest
import torch
from transformers import AutoTokenizer

import searchtune
from searchtune.models.directory import ModelDirectory
from searchtune.settings.agent import AgentSettings
from tests.support.commands import run_cli
from tests.support.models import load_causal_lm, load_reference_model, make_model, make_tokenizer


def make_finetuned_model(base, directory, seed, lora=None, **agent):
    causal_lm = load_causal_lm(base, AgentSettings(**agent), lora=lora)
    torch.manual_seed(seed)
    trainable = ((name, weight) for name, weight in causal_lm.model.named_parameters() if weight.requires_grad)
    causal_lm.weights.save_pretrained(
        directory, {name: weight.data + torch.randn_like(weight) / 30 for name, weight in trainable}
    )
    ModelDirectory(directory).save_trained_questions({f"question {seed}"})
    return directory


def load_weights(directory):
    return {name: weight.data for name, weight in load_reference_model(directory).named_parameters()}


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "qwen3_5"])
def test_weighted_average_preserves_agent_settings(family, tmp_path):
    base = make_model(tmp_path / "base", family, tie_word_embeddings=family == "llama")
    first_model, second_model = (make_finetuned_model(base, tmp_path / str(seed), seed, budget=2) for seed in (1, 2))
    output_directory = tmp_path / "out"
    assert run_cli("merge", first_model, second_model, base, "--out", output_directory, "--weights", "5,2,1") == 0
    first, second, third = map(load_weights, (first_model, second_model, base))
    expected = {name: (5 * first[name] + 2 * second[name] + third[name]) / 8 for name in first}
    torch.testing.assert_close(load_weights(output_directory), expected)
    merged = ModelDirectory.find(output_directory)
    assert (merged.load_agent_settings().budget, merged.load_trained_questions()) == (2, {"question 1", "question 2"})
    assert (
        AutoTokenizer.from_pretrained(output_directory).chat_template
        == AutoTokenizer.from_pretrained(first_model).chat_template
    )
    assert all(path.is_file() for path in output_directory.iterdir())


def test_adapters_of_any_rank_are_averaged_as_products(tiny, toy, tmp_path):
    adapters = [make_finetuned_model(tiny, tmp_path / str(rank), rank, lora=rank) for rank in (2, 4)]
    expected = load_weights(tiny)
    for adapter, rank in zip(adapters, (2, 4), strict=True):
        factors = load_weights(adapter)
        for name in (name for name in factors if "lora_A" in name):
            product = factors[name.replace("lora_A", "lora_B")] @ factors[name]
            expected[name.replace("lora_A.default.", "")] += 32 / rank * product / 2
    output_directory = searchtune.merge(adapters, tmp_path / "out")
    torch.testing.assert_close(load_weights(output_directory), expected)
    assert searchtune.ask("Colour?", output_directory, toy.index, agent={"max_tokens": 3}).length


@pytest.mark.parametrize("density", [0.5, 1])
def test_ties_trims_elects_a_sign_and_averages_those_that_agree(tiny, tmp_path, density):
    models = [make_finetuned_model(tiny, tmp_path / str(seed), seed) for seed in range(3)]
    merged_weights = load_weights(searchtune.merge(models, tmp_path / "out", method="ties", base=tiny, density=density))
    loaded = list(map(load_weights, models))
    for name in ("model.norm.weight", "model.layers.0.mlp.up_proj.weight"):
        base_weight = load_weights(tiny)[name].flatten()
        deltas = [(state[name].flatten() - base_weight).tolist() for state in loaded]
        thresholds = [sorted(map(abs, model_deltas))[-int(density * len(model_deltas))] for model_deltas in deltas]
        expected = []
        for column in zip(*deltas, strict=True):
            trimmed = [delta for delta, threshold in zip(column, thresholds, strict=True) if abs(delta) >= threshold]
            agreeing = [delta for delta in trimmed if delta * sum(trimmed) > 0]
            expected.append(sum(agreeing) / max(1, len(agreeing)))
        torch.testing.assert_close(merged_weights[name].flatten(), base_weight + torch.tensor(expected))


def test_invalid_merges_are_rejected_without_output(tiny, tmp_path, capsys):
    first_model, second_model = (
        make_finetuned_model(tiny, tmp_path / str(budget), budget, budget=budget) for budget in (1, 2)
    )
    other_epsilon = shutil.copytree(tiny, tmp_path / "stretched")
    config = json.loads((tiny / "config.json").read_text())
    (other_epsilon / "config.json").write_text(json.dumps(config | {"rms_norm_eps": 0.1}))
    renamed = make_tokenizer(special=("<|other|>", "<|im_start|>", "<|im_end|>"))
    cases = {
        "at least two": [first_model],
        "one number for each": [first_model, tiny, "--weights", "1"],
        "greater than 0": [first_model, tiny, "--weights", "1,0"],
        "needs `base`": [first_model, tiny, "--method", "ties"],
        "no effect": [first_model, tiny, "--density", "0.5"],
        "with --agent.budget": [first_model, second_model],
        "`num_hidden_layers` 2 and 1": [first_model, make_model(tmp_path / "short", num_hidden_layers=1)],
        "`rms_norm_eps`": [first_model, other_epsilon],
        "tokenizers differ": [first_model, make_model(tmp_path / "renamed", tokenizer=renamed)],
        "templates differ": [first_model, make_model(tmp_path / "qwen", tokenizer=make_tokenizer("qwen2_5"))],
    }
    for message, arguments in cases.items():
        capsys.readouterr()
        assert run_cli("merge", *arguments, "--out", tmp_path / "out") == 2
        assert message in capsys.readouterr().err
        assert not list(tmp_path.glob("*out*"))
    assert run_cli("merge", first_model, second_model, "--out", tmp_path / "out", "--agent.budget", 3) == 0
    assert ModelDirectory.find(tmp_path / "out").load_agent_settings().budget == 3
    assert run_cli("merge", first_model, tiny, "--out", tmp_path / "out") == 2
