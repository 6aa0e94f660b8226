"""Converting a Tinker adapter to peft's layout for the model as transformers defines it.

Tinker adapts projections separately that transformers fuses, and shares one LoRA factor between a layer's experts.
peft would skip those weights with only a warning. The names follow `tinker_cookbook.weights`.
"""

import json
import re
from collections import defaultdict
from copy import deepcopy
from pathlib import Path
from typing import Any, NamedTuple

import peft
import torch
from peft.tuners.lora import LoraLayer
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor
from torch.nn.functional import pad

from searchtune.models.config import ModelConfig
from searchtune.models.directory import ADAPTER_FILE, ADAPTER_WEIGHTS_FILE
from searchtune.models.families import get_text_model
from searchtune.models.weights import get_language_model_class
from searchtune.utils.errors import RunError

# Each weight in transformers, with the Tinker projections that form its output rows, in order.
_FUSED_PROJECTIONS = {
    "in_proj_qkv": ("in_proj_q", "in_proj_k", "in_proj_v"),
    "gate_up_proj": ("w1", "w3"),
    "down_proj": ("w2",),
}


class _LoraFactors(NamedTuple):
    a: Tensor
    """[rank, in_features], after an expert dimension for routed experts."""
    b: Tensor
    """[out_features, rank], likewise."""


def convert_adapter(source_directory: Path, model_config: ModelConfig, output_directory: Path) -> None:
    """Write an equivalent peft adapter, with the tokenizer and agent settings. The base weights are not needed."""
    checkpoint = model_config.directory.tinker_checkpoint
    config = deepcopy(model_config.hf_config)
    config._attn_implementation = config._experts_implementation = None  # these can name a kernel on the hub
    with torch.device("meta"):
        model = get_language_model_class(config).from_config(config, trust_remote_code=False)
    try:
        source_config = json.loads((source_directory / ADAPTER_FILE).read_bytes())
        factors = _map_factors(load_file(source_directory / ADAPTER_WEIGHTS_FILE), model)
        lora_config = _build_lora_config(factors, source_config["r"], source_config["lora_alpha"])
        with torch.device("meta"):
            adapter = peft.get_peft_model(model, lora_config)
        state_dict = _build_state_dict(adapter, factors)
    except (ValueError, KeyError, SafetensorError) as error:
        raise RunError(
            f"Tinker: cannot convert the adapter ({error}); "
            f"to get its files, run: tinker checkpoint download {checkpoint['sampler']}"
        ) from None
    adapter.active_peft_config.base_model_name_or_path = checkpoint["base_model"]
    adapter.save_pretrained(str(output_directory), state_dict=state_dict, save_embedding_layers=False)
    (output_directory / "README.md").unlink()  # peft's blank model card
    model_config.save_pretrained(output_directory)


def _map_factors(tensors: dict[str, Tensor], model: Any) -> dict[str, _LoraFactors]:
    """Return the factors by the name of the module or expert parameter of `model` that they adapt."""
    text_model = get_text_model(model)
    prefix = next(name for name, module in model.named_modules() if module is text_model)
    projections_by_parent: dict[str, dict[str, _LoraFactors]] = defaultdict(dict)
    for key, lora_b in tensors.items():
        if key.endswith(".lora_A.weight") or not lora_b.numel():  # an untrained projection can be an empty tensor
            continue
        if not (match := re.search(r"\b(layers\..+)\.(\w+)\.lora_B\.weight$", key)):
            raise ValueError(f"{key} is not a LoRA factor of a decoder layer")
        parent = re.sub(r"\.attn$", ".self_attn", f"{prefix}.{match[1]}")
        projections_by_parent[parent][match[2]] = _LoraFactors(tensors[key.replace("lora_B", "lora_A")], lora_b)

    factors: dict[str, _LoraFactors] = {}
    for parent, projections in projections_by_parent.items():
        for fused_name, names in _FUSED_PROJECTIONS.items():
            if projections.keys() >= set(names):
                is_interleaved = model.config.model_type == "gpt_oss"
                projections[fused_name] = _fuse_factors([projections.pop(name) for name in names], is_interleaved)
        factors |= {f"{parent}.{name}": projection for name, projection in projections.items()}
    if unknown_names := factors.keys() - {name.removesuffix(".weight") for name, _ in model.named_parameters()}:
        raise ValueError(f"the model has no {min(unknown_names)}")
    return factors


def _fuse_factors(parts: list[_LoraFactors], is_interleaved: bool) -> _LoraFactors:
    """Stack the A factors and place the B factors on a block diagonal, which is exact at the sum of their ranks."""
    expert_shape = torch.broadcast_shapes(*(factor.shape[:-2] for part in parts for factor in part))
    rank = parts[0].a.shape[-2]
    a_blocks = [part.a.expand(*expert_shape, -1, -1) for part in parts]
    b_blocks = [
        pad(part.b, (index * rank, (len(parts) - 1 - index) * rank)).expand(*expert_shape, -1, -1)
        for index, part in enumerate(parts)
    ]
    lora_b = torch.stack(b_blocks, -2).flatten(-3, -2) if is_interleaved else torch.cat(b_blocks, -2)
    return _LoraFactors(torch.cat(a_blocks, -2), lora_b)


def _build_lora_config(factors: dict[str, _LoraFactors], rank: int, alpha: int) -> Any:
    """Every projection keeps the scaling `alpha / rank`, whatever its fused rank."""
    # Include the parent's name, since in an MoE model peft resolves a bare `down_proj` to the routed experts.
    targets = {".".join(name.split(".")[-2:]): factor.a for name, factor in factors.items()}
    fused_ranks = {name: lora_a.shape[-2] for name, lora_a in targets.items() if lora_a.shape[-2] != rank}
    return peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=rank,
        lora_alpha=alpha,
        target_modules=[name for name, lora_a in targets.items() if lora_a.ndim == 2],
        target_parameters=[name for name, lora_a in targets.items() if lora_a.ndim == 3] or None,
        rank_pattern=fused_ranks,
        alpha_pattern={name: alpha * (fused_rank // rank) for name, fused_rank in fused_ranks.items()},
    )


def _build_state_dict(adapter: Any, factors: dict[str, _LoraFactors]) -> dict[str, Tensor]:
    state_dict = {}
    for name, layer in adapter.named_modules():
        if not isinstance(layer, LoraLayer):
            continue
        target_name = name.removeprefix("base_model.model.").replace(".base_layer", "")
        if parameter_name := getattr(layer, "parameter_name", None):
            lora_a, lora_b = factors.pop(f"{target_name}.{parameter_name}")
            lora_a, lora_b = lora_a.flatten(0, 1), lora_b.permute(1, 2, 0).flatten(1)  # peft's order of experts
        else:
            lora_a, lora_b = factors.pop(target_name)
        for factor_name, factor in (("lora_A", lora_a), ("lora_B", lora_b)):
            key = f"{name}.{factor_name}.default.weight"
            if factor.shape != (expected_shape := adapter.get_parameter(key).shape):
                raise ValueError(f"{key} has the shape {list(factor.shape)}, not {list(expected_shape)}")
            state_dict[key] = factor.contiguous()
    if factors:
        raise ValueError(f"peft does not adapt {min(factors)}")
    return state_dict
