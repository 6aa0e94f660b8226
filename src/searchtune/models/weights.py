"""Loading and saving a transformers model, with its LoRA adapter or value head if it has one.

Training and sampling need unquantized weights, so a quantized checkpoint is dequantized on load or rejected.
"""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from copy import deepcopy
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor, nn
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSequenceClassification,
    GenerationConfig,
    PreTrainedModel,
)
from transformers.modeling_layers import GenericForSequenceClassification
from transformers.utils import logging

from searchtune.models.config import ModelConfig
from searchtune.models.experts import PROJECTION_NAMES
from searchtune.models.families import get_text_model
from searchtune.settings.preference import PreferenceSettings
from searchtune.settings.training import LoraSettings, TrainSettings
from searchtune.utils.errors import InputError

DEQUANTIZED_METHODS = ("fp8", "mxfp4")  # transformers dequantizes these without a further package
# These prompt to run remote code.
_AUTO_CLASSES = (AutoModelForCausalLM, AutoModelForImageTextToText, AutoModelForSequenceClassification)
_IMAGE_TEXT_MODEL_TYPES = ("mistral3", "mistral4", "mistral_large4")  # AutoModelForCausalLM does not list them
# Servers load no adapter for routers, and Qwen4's indexer has no gradient.
_UNADAPTED_MODULES = frozenset({"gate", "router", "shared_expert_gate", "indexer"})


class ModelWeights:
    def __init__(
        self,
        model_config: ModelConfig,
        dtype: torch.dtype,
        training: TrainSettings | None = None,
        on_meta_device: bool = False,
        merge_adapter: bool = False,
    ) -> None:
        """Trainable weights are loaded in fp32, and the rest in `dtype`. `on_meta_device` loads only their shapes."""
        logging.disable_progress_bar()
        self._model_config = model_config
        model_directory = model_config.directory
        if checkpoint := model_directory.tinker_checkpoint:
            raise InputError(f"{model_directory.path}: the weights are hosted by Tinker, at {checkpoint['sampler']}")
        self.has_value_head = model_directory.is_preference_model or isinstance(training, PreferenceSettings)
        has_adapter = bool(model_directory.adapter_config or (training and training.lora.rank))
        load_dtype = torch.float32 if training and not has_adapter else dtype
        self.adapter: Any = None
        try:
            with torch.device("meta") if on_meta_device else nullcontext():
                self.model: Any = self._load_model(load_dtype, on_meta_device)
                if has_adapter:
                    self.adapter = self._attach_adapter(training, on_meta_device)
        except (ImportError, OSError, ValueError, SafetensorError, UnpicklingError) as error:
            raise InputError(
                f"{model_directory.path}: cannot load the model: {str(error).strip().splitlines()[0]}"
            ) from None
        if merge_adapter:  # while the adapter is still in fp32
            self.merge_adapter()
        self.model.eval()  # dropout would make the trainer disagree with the sampler
        if not training:
            for weight in self.model.requires_grad_(False).parameters():
                weight.data = weight.data.to(dtype)

    def merge_adapter(self) -> None:
        if self.adapter:
            self.model, self.adapter = self.adapter.merge_and_unload(), None

    def save_pretrained(self, path: Path, weights: dict[str, Tensor], **metadata: object) -> None:
        """Write `weights` as the values of the trained parameters, in the format of transformers or peft."""
        model_config = self._model_config
        if self.has_value_head:
            metadata["head"] = "preference"
        if self.adapter:
            self.adapter.active_peft_config.base_model_name_or_path = model_config.base_directory.name
            adapter_weights = {f"base_model.model.{name}": weight for name, weight in weights.items()}
            self.adapter.save_pretrained(path, state_dict=adapter_weights, save_embedding_layers=False)
            (path / "README.md").unlink()  # peft's blank model card
            model_config.save_pretrained(
                path, base_weights=model_config.base_directory.compute_fingerprint(), **metadata
            )
            return
        buffers = dict(self.model.named_buffers())
        persistent_buffers = {name: buffers[name] for name in self.model.state_dict() if name in buffers}
        self.model.generation_config = GenerationConfig()  # some released generation configs fail validation on save
        self.model.save_pretrained(path, state_dict=persistent_buffers | weights)
        config = deepcopy(self.model.config)
        config.dtype = next(iter(weights.values())).dtype
        config.save_pretrained(path)
        if vision_source := model_config.vision_source:
            metadata["vision_source"] = vision_source
        model_config.save_pretrained(path, **metadata)

    def _load_model(self, dtype: torch.dtype, on_meta_device: bool) -> Any:
        model_config = self._model_config
        config = deepcopy(model_config.hf_config)
        model_class = get_language_model_class(config)
        # config.json can name a kernel on the hub for these, which transformers would download and run.
        config._attn_implementation = config._experts_implementation = None
        request_dequantization(config)
        if self.has_value_head:
            config = config.get_text_config()
            config.num_labels = 2  # one output for each reply of a pair
            model_class = get_value_model_class(config)
        remote_code_options = {"trust_remote_code": False} if issubclass(model_class, _AUTO_CLASSES) else {}
        if on_meta_device:
            return model_class.from_config(config, dtype=dtype, **remote_code_options)
        has_new_head = self.has_value_head and not model_config.base_directory.is_preference_model
        with _suppress_warnings() if has_new_head else nullcontext():
            model, loading_info = model_class.from_pretrained(
                model_config.base_directory.path,
                config=config,
                dtype=dtype,
                output_loading_info=True,
                use_safetensors=True,
                **remote_code_options,
            )
        check_no_unused_scales(loading_info["unexpected_keys"])
        clear_quantization(model.config)
        if missing := sorted(set(loading_info["missing_keys"]) - ({"score.weight"} if has_new_head else set())):
            raise ValueError(f"its files lack {len(missing)} weights, such as {missing[0]}")
        if has_new_head:
            nn.init.zeros_(model.score.weight)  # every pair starts as a tie
        return model

    def _attach_adapter(self, training: TrainSettings | None, on_meta_device: bool) -> Any:
        import peft  # takes seconds

        model_directory = self._model_config.directory
        if model_directory.adapter_config and not on_meta_device:
            return peft.PeftModel.from_pretrained(
                self.model, model_directory.path, is_trainable=True, torch_device="cpu"
            )
        if model_directory.adapter_config or not training:
            config = peft.PeftConfig.from_pretrained(str(model_directory.path))
        else:
            config = peft.LoraConfig(
                task_type="SEQ_CLS" if self.has_value_head else "CAUSAL_LM",
                **_build_lora_options(self.model, training.lora),
            )
        config.base_model_name_or_path, config.inference_mode = None, False
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(training.seed % 2**63 if training else 0)
            return peft.get_peft_model(self.model, config)


def get_language_model_class(config: Any) -> Any:
    return AutoModelForImageTextToText if config.model_type in _IMAGE_TEXT_MODEL_TYPES else AutoModelForCausalLM


def get_value_model_class(config: Any) -> Any:
    if config.model_type != "qwen3_5_moe_text":  # the only supported type without a classifier in transformers
        return AutoModelForSequenceClassification
    from transformers.models.qwen3_5_moe.modeling_qwen3_5_moe import Qwen3_5MoePreTrainedModel

    bases = GenericForSequenceClassification, Qwen3_5MoePreTrainedModel
    members: dict[str, Any] = {"config_class": type(config), "from_config": vars(PreTrainedModel)["_from_config"]}
    members["__module__"] = Qwen3_5MoePreTrainedModel.__module__  # required to convert the checkpoint's names
    return type("Qwen3_5MoeTextForSequenceClassification", bases, members)


def get_quantization(config: Any) -> dict[str, Any]:
    """Return the checkpoint's `quantization_config`; empty if it has none."""
    sections = (config, config.get_text_config())
    return dict(next(filter(None, (getattr(section, "quantization_config", None) for section in sections)), {}))


def request_dequantization(config: Any) -> None:
    """Without this, transformers keeps quantized modules on GPUs that support them, and a cast drops their scales."""
    if not (quantization := get_quantization(config)):
        return
    if (method := quantization.get("quant_method", "an unknown method")) not in DEQUANTIZED_METHODS:
        raise ValueError(f"it is quantized with {method}; use the unquantized checkpoint, or an FP8 one")
    config.quantization_config = config.get_text_config().quantization_config = quantization | {"dequantize": True}


def clear_quantization(config: Any) -> None:
    """Call after loading, so that a saved config matches the dequantized weights."""
    for section in (config, config.get_text_config()):
        vars(section).pop("quantization_config", None)


def check_no_unused_scales(unused_names: Iterable[str]) -> None:
    """Some quantizers describe their format outside config.json, and transformers would ignore their scales."""
    if scale_names := sorted(name for name in unused_names if "scale" in name.rpartition(".")[2]):
        raise ValueError(f"it is quantized in an unknown format ({scale_names[0]}); use the unquantized checkpoint")


@contextmanager
def _suppress_warnings() -> Iterator[None]:
    """transformers would warn about the replaced output head."""
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)


def _build_lora_options(model: Any, lora: LoraSettings) -> dict[str, Any]:
    """Target every projection of the decoder. Routed experts are 3-D parameters, so they need `target_parameters`."""
    text_model = get_text_model(model)
    paths = (name.split(".")[-2:] for name, module in text_model.named_modules() if isinstance(module, nn.Linear))
    # Include the parent's name, since in an MoE model peft resolves a bare `down_proj` to the routed experts.
    modules = sorted({".".join(path) for path in paths if _UNADAPTED_MODULES.isdisjoint(path)})
    expert_pattern = rf"(mlp\.)?\bexperts\.({'|'.join(PROJECTION_NAMES)})$"
    matches = (re.search(expert_pattern, name) for name, _ in text_model.named_parameters())
    experts = list(dict.fromkeys(match[0] for match in matches if match and lora.experts))
    # The encoders of a multimodal model have modules of the same names.
    text_pattern = rf".*language_model\.(.*\.)?({'|'.join(map(re.escape, modules))})"
    return {
        "r": lora.rank,
        "lora_alpha": lora.alpha,
        "target_modules": modules if text_model is model.base_model else text_pattern,
        "target_parameters": experts or None,
    }
