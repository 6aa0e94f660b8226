"""Every model family, with its real chat template, through SFT, RL, a resume and an export."""

import shutil

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import searchtune
from searchtune import InputError
from tests.support.families import assert_stages_work, compute_logits
from tests.support.markers import CUDA
from tests.support.models import load_causal_lm, load_reference_model, make_adapter, make_model
from tests.support.training import CHAT_TEMPLATES, make_release_model


@pytest.mark.parametrize("device", ["cpu", CUDA])
@pytest.mark.parametrize("rank", [None, 2], ids=["full", "lora"])
@pytest.mark.parametrize("family", CHAT_TEMPLATES)
def test_sft_rl_resume_and_export(toy, tmp_path, family, rank, device):
    base = make_release_model(tmp_path / "base", family)
    assert_stages_work(toy, tmp_path, base, rank, device, replay_routing="moe" in family)
    assert len({(path / "chat_template.jinja").read_text() for path in (base, tmp_path / "export")}) == 1


def test_lora_targets_delta_net_and_the_routed_experts(tmp_path):
    causal_lm = load_causal_lm(make_model(tmp_path, "qwen3_5_moe"), lora=2)
    adapted_modules = {
        name.split(".", 3)[3].partition(".lora_")[0]
        for name, parameter in causal_lm.model.named_parameters()
        if parameter.requires_grad
    }
    assert adapted_modules == {
        *(f"linear_attn.{name}" for name in ("in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj")),
        *(f"self_attn.{name}_proj" for name in "qkvo"),
        *(f"mlp.shared_expert.{name}_proj" for name in ("gate", "up", "down")),
        "mlp.experts",
        "mlp.experts.base_layer",
    }


def test_an_adapter_in_bf16_resumes_exactly_and_loads_in_plain_transformers(toy, tmp_path):
    options = {"lora": {"rank": 4}, "learning_rate": 1e-3, "runtime": {"device": "cpu", "precision": "bf16"}}
    for name, steps in (("uninterrupted", 3), ("resumed", 1), ("resumed", 3)):
        directory = searchtune.sft(toy.base, toy.data, tmp_path / name, steps=steps, **options)
    uninterrupted, resumed = (
        load_file(tmp_path / name / "model" / "adapter_model.safetensors") for name in ("uninterrupted", "resumed")
    )
    assert all(
        weight.dtype == torch.float32 and torch.equal(weight, resumed[name]) for name, weight in uninterrupted.items()
    )
    assert torch.allclose(
        compute_logits(AutoModelForCausalLM.from_pretrained(directory)),
        compute_logits(load_reference_model(directory)),
        atol=1e-4,
    )
    exported = AutoModelForCausalLM.from_pretrained(searchtune.export(directory, tmp_path / "export"))
    assert exported.dtype == torch.bfloat16


def test_an_adapter_with_a_different_rank_or_base_model_is_rejected(toy, tmp_path):
    adapter = make_adapter(make_model(tmp_path / "base"), tmp_path / "adapter")
    with pytest.raises(InputError, match="adapter of rank 2"):
        searchtune.sft(adapter, toy.data, tmp_path / "sft", lora={"rank": 4})
    with pytest.raises(InputError, match="is not empty"):
        searchtune.export(adapter, tmp_path / "base")
    make_model(tmp_path / "base", initializer_range=0.2)
    with pytest.raises(InputError, match="has changed since the adapter was trained"):
        searchtune.export(adapter, tmp_path / "export")
    shutil.rmtree(tmp_path / "base")
    with pytest.raises(InputError, match=r"adapter_config.json: `base_model_name_or_path` is"):
        searchtune.export(adapter, tmp_path / "export")
    assert not (tmp_path / "export").exists()
