"""Merging the weights of several models, with one model in memory at a time."""

import gc
import json
import warnings
from collections.abc import Sequence
from pathlib import Path

import torch
from peft.utils.merge_utils import task_arithmetic, ties
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from searchtune.models.config import ModelConfig
from searchtune.models.directory import ModelDirectory
from searchtune.models.export import export_model, read_weight_map
from searchtune.models.weights import ModelWeights, get_quantization
from searchtune.settings.agent import AgentSettings
from searchtune.settings.merging import MergeSettings
from searchtune.types import Row
from searchtune.utils.errors import InputError
from searchtune.utils.files import remove_path

# Config keys that describe how a model is stored or run, and not its architecture.
_IGNORED_CONFIG_KEYS = (
    "_name_or_path",
    "architectures",
    "dtype",
    "quantization_config",
    "transformers_version",
    "transformers.js_config",
    "use_cache",
)


def merge_models(
    model_directories: Sequence[ModelDirectory],
    base: ModelDirectory | None,
    agent: AgentSettings,
    output_directory: Path,
    settings: MergeSettings,
) -> None:
    """Load the first model and replace its tensors one at a time. `base` is required for TIES."""
    directories = [*model_directories, base] if base else model_directories
    first, *other_configs = (ModelConfig(model_directory, agent) for model_directory in directories)
    for other in other_configs:
        _check_compatible(first, other, check_template=other.directory is not base)
    temporary_directory = output_directory / "sources"
    temporary_directory.mkdir(parents=True)
    readers = [
        _WeightReader(other, temporary_directory / f"{index}.safetensors") for index, other in enumerate(other_configs)
    ]
    coefficients = torch.tensor(settings.weights or [1.0] * len(model_directories), dtype=torch.float64)
    coefficients = (coefficients / coefficients.sum()).float()

    def merge_weight(name: str, first_weight: Tensor) -> Tensor:
        tensors = [first_weight, *(reader.read_weight(name, first_weight.shape) for reader in readers)]
        if not base:
            return task_arithmetic(tensors, coefficients)
        base_weight = tensors.pop()
        with warnings.catch_warnings(action="ignore"):  # peft warns that a density of 1 prunes nothing
            # peft divides by the number of models that agree, so the weights must have a mean of 1.
            return base_weight + ties(
                [tensor - base_weight for tensor in tensors], coefficients * len(model_directories), settings.density
            )

    export_model(first.directory, agent, output_directory, "fp32", merge_weight)
    remove_path(temporary_directory)


class _WeightReader:
    """Reads a model's weights from disk, by their parameter names in the loaded model."""

    def __init__(self, model_config: ModelConfig, temporary_file: Path) -> None:
        """An adapter is first merged into its base, since the mean of LoRA factors is not the mean of their products.

        Merged adapters, quantized models and checkpoints with other parameter names are rewritten to `temporary_file`.
        """
        self._model_directory = model_directory = model_config.directory
        try:
            self._files = {
                name: model_directory.path / file for name, file in read_weight_map(model_directory.path).items()
            }
        except SafetensorError as error:
            raise InputError(f"{model_directory.path}: cannot load the model: {error}") from None
        is_plain = not (model_directory.adapter_config or get_quantization(model_config.hf_config))
        if not (is_plain and self._files.keys() >= _get_parameter_names(model_config)):
            self._files = dict.fromkeys(_write_full_weights(model_config, temporary_file), temporary_file)
            gc.collect()  # a model has reference cycles, and the next one is about to load

    def read_weight(self, name: str, shape: torch.Size) -> Tensor:
        with safe_open(self._files[name], "pt") as tensors:
            tensor: Tensor = tensors.get_tensor(name)
        if tensor.shape != shape:
            raise InputError(
                f"{self._model_directory.path}: {name} has the shape {list(tensor.shape)}, not {list(shape)}"
            )
        return tensor.float()


def _get_parameter_names(model_config: ModelConfig) -> set[str]:
    return {name for name, _ in ModelWeights(model_config, torch.float32, on_meta_device=True).model.named_parameters()}


def _write_full_weights(model_config: ModelConfig, file: Path) -> list[str]:
    model = ModelWeights(model_config, torch.float32, merge_adapter=True).model
    tensors = {name: weight.data.contiguous() for name, weight in model.named_parameters()}
    save_file(tensors, file)
    return list(tensors)


def _check_compatible(first: ModelConfig, other: ModelConfig, check_template: bool) -> None:
    message_prefix = f"{first.directory.name} and {other.directory.name} cannot be merged"
    first_architecture, other_architecture = _get_architecture(first), _get_architecture(other)
    for key in ("model_type", *first_architecture, *other_architecture):
        if first_architecture.get(key) != other_architecture.get(key):
            values = f"{first_architecture.get(key)!r:.80} and {other_architecture.get(key)!r:.80}"
            raise InputError(f"{message_prefix}: their architectures differ, with `{key}` {values}")
    if first.chat.tokenizer.get_vocab() != other.chat.tokenizer.get_vocab():
        raise InputError(f"{message_prefix}: their tokenizers differ, so their token ids are incompatible")
    if check_template and first.chat.tokenizer.chat_template != other.chat.tokenizer.chat_template:
        raise InputError(f"{message_prefix}: their chat templates differ")


def _get_architecture(model_config: ModelConfig) -> Row:
    config = json.loads(model_config.hf_text_config.to_json_string(use_diff=False))
    return {
        key: value for key, value in config.items() if key not in _IGNORED_CONFIG_KEYS and not key.endswith("_token_id")
    }
