"""Adapters in Tinker's layout, converted for peft, against their updates added directly to the base weights."""

import pytest
import torch

from searchtune import RunError
from searchtune.models.config import ModelConfig
from searchtune.models.directory import ModelDirectory
from searchtune.models.tinker_adapter import convert_adapter
from searchtune.settings.agent import AgentSettings
from tests.support.fake_tinker import compute_next_logprobs, serialize_adapter
from tests.support.models import load_reference_model, make_model

RANK, ALPHA = 2, 6
TOKEN_IDS = list(range(20))


def split_projections(model):
    """Yield Tinker's name of each projection, and a view [..., out_features, in_features] of its weight."""
    is_gpt_oss = model.config.model_type == "gpt_oss"
    for name, weight in model.state_dict().items():
        parent, _, leaf = name.removesuffix(".weight").rpartition(".")
        if parent.endswith(".experts") and weight.ndim == 3:
            weight = weight.mT if is_gpt_oss else weight
            if leaf == "down_proj":
                yield f"{parent}.w2", weight
            else:
                halves = (weight[:, ::2], weight[:, 1::2]) if is_gpt_oss else weight.chunk(2, 1)
                yield from zip((f"{parent}.w1", f"{parent}.w3"), halves, strict=True)
        elif leaf == "in_proj_qkv":
            module = model.get_submodule(parent)
            parts = weight.split([module.key_dim, module.key_dim, module.value_dim])
            yield from zip((f"{parent}.in_proj_{part}" for part in "qkv"), parts, strict=True)
        elif leaf.endswith(("_proj", "_proj_z")) and name.endswith(".weight"):
            yield f"{parent.replace('self_attn', 'attn') if is_gpt_oss else parent}.{leaf}", weight


def apply_random_adapter(model):
    """Update `model` in place, and return the adapter's tensors. Experts share the factor on the hidden side."""
    torch.manual_seed(0)
    tensors = {}
    for name, weight in split_projections(model):
        *expert_shape, out_features, in_features = weight.shape
        lora_a = torch.randn(*expert_shape, RANK, in_features) / 10
        lora_b = torch.randn(*expert_shape, out_features, RANK) / 10
        if expert_shape:
            lora_a, lora_b = (lora_a, lora_b[:1]) if name.endswith("w2") else (lora_a[:1], lora_b)
        weight += ALPHA / RANK * lora_b @ lora_a
        tensors |= {f"base_model.model.{name}.lora_A.weight": lora_a, f"base_model.model.{name}.lora_B.weight": lora_b}
    return tensors


def convert_tensors(tensors, base_directory, directory):
    model_config = ModelConfig(ModelDirectory(base_directory), AgentSettings())
    model_config.hf_config.save_pretrained(directory / "run")
    model_config.save_pretrained(directory / "run", tinker={"base_model": str(base_directory), "sampler": "tinker://s"})
    for name, data in serialize_adapter(tensors, RANK, ALPHA).items():
        (directory / name).write_bytes(data)
    convert_adapter(directory, ModelConfig(ModelDirectory(directory / "run"), AgentSettings()), directory / "adapter")
    return directory / "adapter"


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen3_5_moe", "gpt_oss"])
def test_fused_projections_and_shared_expert_factors_are_converted_exactly(tmp_path, family):
    base_directory = make_model(tmp_path / "base", family)
    model = load_reference_model(base_directory)
    adapter_directory = convert_tensors(apply_random_adapter(model), base_directory, tmp_path)
    logprobs = compute_next_logprobs(load_reference_model(adapter_directory), TOKEN_IDS)
    assert torch.allclose(logprobs, compute_next_logprobs(model, TOKEN_IDS), atol=1e-4)


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("unembed_tokens", "not a LoRA factor of a decoder layer"),
        ("layers.0.mixer.x_proj", "has no model.layers.0.mixer.x_proj"),
        ("layers.0.mlp.up_proj", r"has the shape \[2, 1\]"),
    ],
)
def test_a_weight_that_does_not_fit_is_an_error(tiny, tmp_path, name, message):
    tensors = apply_random_adapter(load_reference_model(tiny))
    prefix = f"base_model.model.model.{name}"
    tensors |= {f"{prefix}.lora_A.weight": torch.ones(RANK, 1), f"{prefix}.lora_B.weight": torch.ones(1, RANK)}
    with pytest.raises(RunError, match=f"{message}.*tinker checkpoint download tinker://s"):
        convert_tensors(tensors, tiny, tmp_path)
