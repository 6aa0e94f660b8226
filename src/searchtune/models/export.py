"""Exporting a trained model as a standard Hugging Face directory, in bf16 if rounding preserves its predictions."""

import gc
import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor

from searchtune.models.config import ModelConfig
from searchtune.models.directory import ModelDirectory
from searchtune.models.weights import ModelWeights
from searchtune.settings.agent import AgentSettings
from searchtune.utils.errors import InputError
from searchtune.utils.logging import logger

_INDEX_FILE = "model.safetensors.index.json"
_UNTRAINED_FILE = "model-untrained.safetensors"
MAX_KL = 0.03  # nats per token; rounding a fine-tuned 135M model gives about 0.008
MAX_ADAPTER_KL_FRACTION = 0.05
_PROBE_TURNS = (
    ("user", "Which river flows through the city where the author of The Trial was born?"),
    ("assistant", "Franz Kafka wrote The Trial. He was born in Prague, which lies on the Vltava.\nAnswer: Vltava"),
    ("user", "Our handbook says: expenses above 250 euros need approval within 30 days. Who approves a 90 euro taxi?"),
    (
        "assistant",
        "Nobody has to, because it is below the limit. The handbook names no approver.\nAnswer: I don't know",
    ),
    ("user", "Search for the default of max_connections in version 15, and give it in a table."),
)


def export_model(
    model_directory: ModelDirectory,
    agent: AgentSettings,
    output_directory: Path,
    precision: Literal["auto", "bf16", "fp32"],
    transform_weight: Callable[[str, torch.Tensor], torch.Tensor] = lambda name, weight: weight,
) -> None:
    """`transform_weight` maps each weight's name and value to the value that is written."""
    model_config = ModelConfig(model_directory, agent)
    vision_source = _find_vision_source(model_config)
    weights = _load_rounded_if_safe(model_config) if precision == "auto" else None
    metadata = {"needs_fp32": True} if precision == "auto" and not weights else {}
    dtype = torch.bfloat16 if weights or precision == "bf16" else torch.float32
    weights = weights or ModelWeights(model_config, dtype, merge_adapter=True)
    for name, weight in weights.model.named_parameters():
        weight.data = transform_weight(name, weight.data).to(dtype)
    weights.save_pretrained(output_directory, dict(weights.model.named_parameters()), **metadata)
    if vision_source and not hasattr(weights.model.config, "vision_config"):
        _restore_vision_weights(vision_source.path, output_directory, dtype)
    for processor in vision_source.path.glob("*processor_config.json") if vision_source else ():
        shutil.copyfile(processor, output_directory / processor.name)


def read_weight_map(directory: Path) -> dict[str, str]:
    """Return the name of the safetensors file that contains each weight."""
    files: dict[str, str] = {}
    for file in directory.glob("*.safetensors"):
        with safe_open(file, "pt") as tensors:
            files |= dict.fromkeys(tensors.keys(), file.name)
    return files


@dataclass(frozen=True)
class RoundingError:
    kl: float
    """Mean KL divergence on the probe, from the exact model to the rounded one."""
    adapter_kl: float | None
    """From the exact model to its base; None without an adapter."""

    @property
    def is_negligible(self) -> bool:
        """An update smaller than the spacing of bf16 values is rounded away, however small the resulting KL."""
        return self.kl <= MAX_KL and (self.adapter_kl is None or self.kl <= MAX_ADAPTER_KL_FRACTION * self.adapter_kl)


@torch.no_grad()
def round_to_bf16(weights: ModelWeights, model_config: ModelConfig) -> RoundingError:
    """Merge any adapter into fp32 `weights` and round them, in place. The probe's arithmetic is fp32 throughout."""
    agent = model_config.agent
    turns = (("system", agent.format_system_prompt(agent.budget)), *_PROBE_TURNS)
    token_ids = model_config.chat.render_prompt([{"role": role, "content": text} for role, text in turns], [])
    probe = torch.tensor([token_ids[-model_config.context_tokens :]])

    base_logprobs = None
    if weights.adapter:
        with weights.adapter.disable_adapter():
            base_logprobs = _compute_logprobs(weights, model_config, probe)
        weights.merge_adapter()
    exact_logprobs = _compute_logprobs(weights, model_config, probe)
    for parameter in weights.model.parameters():
        parameter.copy_(parameter.bfloat16())
    kl = _compute_kl(exact_logprobs, _compute_logprobs(weights, model_config, probe))
    return RoundingError(kl, None if base_logprobs is None else _compute_kl(exact_logprobs, base_logprobs))


def _find_vision_source(model_config: ModelConfig) -> ModelDirectory | None:
    model_directory = model_config.directory
    try:
        name = model_config.vision_source
        return ModelDirectory.find(name) if name and not model_directory.is_preference_model else None
    except InputError as error:
        raise InputError(f"{model_directory.path}: cannot load its vision encoder from {error}") from None


def _load_rounded_if_safe(model_config: ModelConfig) -> ModelWeights | None:
    """The merged weights, rounded to bf16 values; None if that changes the model's predictions."""
    weights = ModelWeights(model_config, torch.float32)
    error = round_to_bf16(weights, model_config)
    measurement = f"rounding to bf16 changes the model by a KL of {error.kl:.1e}"
    if error.adapter_kl is not None:
        measurement += f", and its adapter changes it by {error.adapter_kl:.1e}"
    if error.is_negligible:
        logger.info(f"Exporting in bf16: on a probe, {measurement}")
        return weights
    logger.warning(f"Exporting in fp32: on a probe, {measurement}. Load it in fp32 too (vLLM: --dtype float32)")
    del weights
    gc.collect()  # a model has reference cycles, and the caller is about to load it again
    return None


def _restore_vision_weights(source_directory: Path, output_directory: Path, dtype: torch.dtype) -> None:
    """Add the untrained vision weights to the exported text model, since servers support the released layout best."""
    if (output_directory / "model.safetensors").exists():  # transformers would read this file and ignore the index
        (output_directory / "model.safetensors").rename(output_directory / "model-text.safetensors")
    weight_map = read_weight_map(output_directory)
    config = json.loads((source_directory / "config.json").read_bytes())
    # Releases quantize the draft head (`mtp`), which only speculative decoding needs, but not the vision tower.
    quantizations = [section.pop("quantization_config", None) for section in (config, config["text_config"])]
    untrained = {}
    for name, file in read_weight_map(source_directory).items():
        if name.startswith("model.visual." if any(quantizations) else ("model.visual.", "mtp.")):
            with safe_open(source_directory / file, "pt") as tensors:
                untrained[name] = tensors.get_tensor(name)
    save_file(untrained, output_directory / _UNTRAINED_FILE, {"format": "pt"})
    index = {
        "metadata": {"total_size": sum(file.stat().st_size for file in output_directory.glob("*.safetensors"))},
        "weight_map": weight_map | dict.fromkeys(untrained, _UNTRAINED_FILE),
    }
    (output_directory / _INDEX_FILE).write_text(json.dumps(index, indent=2))

    config.pop("torch_dtype", None)
    config["dtype"] = config["text_config"]["dtype"] = str(dtype).removeprefix("torch.")
    (output_directory / "config.json").write_text(json.dumps(config, indent=2))


def _compute_logprobs(weights: ModelWeights, model_config: ModelConfig, token_ids: Tensor) -> Tensor:
    """[1, tokens] to [tokens, vocabulary], in fp64 because the divergences can be below fp32's resolution."""
    model: Any = weights.model
    head = model.score if weights.has_value_head else model.get_output_embeddings()
    logits: Tensor = head(model.base_model(input_ids=token_ids, use_cache=False).last_hidden_state[0])
    logits = logits if weights.has_value_head else model_config.transform_logits(logits)
    return logits.double().log_softmax(-1)


def _compute_kl(logprobs: Tensor, other_logprobs: Tensor) -> float:
    return float(torch.kl_div(other_logprobs, logprobs, log_target=True).sum(-1).mean())
