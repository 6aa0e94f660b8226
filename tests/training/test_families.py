"""One family for each mechanism of the fast path, and the models that cannot use it. benchmarks/ checks them all."""

import json

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from searchtune import InputError
from searchtune.models import causal_lm as causal_lm_module
from searchtune.models.experts import list_expert_stacks
from searchtune.settings.agent import AgentSettings
from tests.support.families import assert_fast_path_equals_transformers, make_family_model
from tests.support.family_configs import LONG_ROPE
from tests.support.gradients import assert_same_gradient, compute_tree_gradient, make_branching_samples
from tests.support.models import load_causal_lm, make_model


@pytest.mark.parametrize(
    ("family", "is_adapted"),
    [("gemma2", False), ("gemma4", True), ("gpt_oss", True), ("granite_swa", False), ("qwen4_moe", True)],
)
def test_logprobs_and_gradients_equal_those_of_transformers(tmp_path, family, is_adapted):
    assert_fast_path_equals_transformers(make_family_model(tmp_path, family, is_adapted))


@pytest.mark.parametrize(
    ("family", "config", "reason"),
    [
        ("gpt_neox", {}, "model type `gpt_neox`"),
        ("gemma2", {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}}, "dynamic RoPE"),
        ("phi3", {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 1024}, "to at most 1024"),
        (
            "granitemoehybrid",
            {"layer_types": ["linear_attention", "full_attention"], "mamba_d_state": 4, "mamba_chunk_size": 16},
            "`linear_attention` layers",
        ),
    ],
)
def test_an_unsupported_feature_takes_the_plain_path_and_is_reported(tmp_path, monkeypatch, family, config, reason):
    directory, warnings = make_model(tmp_path, family, **config), []
    monkeypatch.setattr(causal_lm_module.logger, "warning", warnings.append)
    assert not load_causal_lm(directory).shares_prefixes
    assert [reason in warning for warning in warnings] == [True]
    assert_same_gradient(directory, make_branching_samples()[:3])


def test_long_rope_shares_prefixes_within_its_original_context(tmp_path):
    directory = make_model(tmp_path, "phi3", original_max_position_embeddings=1024)
    assert load_causal_lm(directory, AgentSettings(context_tokens=1024)).shares_prefixes


def test_an_unknown_transform_of_the_logits_is_rejected(tmp_path):
    with pytest.raises(InputError, match="transforms its logits"):
        load_causal_lm(make_model(tmp_path, "cohere", logit_scale=0.1))


def test_expert_adapters_allocate_no_tensor_of_the_size_of_a_stack(tmp_path):
    directory = make_family_model(tmp_path, "qwen3_moe", True, moe_intermediate_size=24)
    causal_lm, shapes = load_causal_lm(directory), set()

    class AllocationTrace(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            if torch.is_tensor(result) and not function.is_view:
                shapes.add(result.shape)
            return result

    with AllocationTrace():
        compute_tree_gradient(causal_lm, make_branching_samples()[:1])
    weight = list_expert_stacks(causal_lm.model)[0].get_weight("gate_up_proj")
    assert shapes
    assert shapes.isdisjoint({weight.shape, weight.mT.shape})


def test_stop_ids_come_from_the_model_config_only_without_a_generation_config(tmp_path):
    """As in vLLM. Qwen3.5-4B has its EOS id only in `text_config`."""
    directory = make_model(tmp_path, "qwen3_5", eos_token_id=7)
    (directory / "generation_config.json").write_text(json.dumps({"eos_token_id": 8}))
    assert load_causal_lm(directory).chat.stop_ids & {7, 8} == {8}
    (directory / "generation_config.json").unlink()
    assert load_causal_lm(directory).chat.stop_ids & {7, 8} == {7}
