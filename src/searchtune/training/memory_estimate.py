"""Estimates the memory use of a training stage from the model's shapes, and checks that it fits the GPUs."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from searchtune.inference.data_parallel import VLLM_ADVICE
from searchtune.inference.vllm import VllmServer, VllmServerPool
from searchtune.models.config import ModelConfig
from searchtune.models.device import DeviceContext
from searchtune.models.directory import ModelDirectory
from searchtune.models.weights import ModelWeights
from searchtune.rewards.preference import is_http_url
from searchtune.settings.runtime import RuntimeSettings
from searchtune.settings.training import RlSettings, TrainSettings
from searchtune.training.forward_backward import DEFAULT_HEAD_CHUNK_LOGITS, HEAD_CHUNK_LOGITS
from searchtune.training.optimizer import BYTES_PER_TRAINED_PARAMETER
from searchtune.training.trainer import MICRO_BATCH_TOKEN_RANGES
from searchtune.utils.distributed import get_world_size
from searchtune.utils.errors import InputError

BYTES_PER_LOGIT = 16  # the fp32 logit and logprob, and their gradients
HIDDEN_STATES_PER_LAYER = 40  # activations that one layer saves for its backward pass, in multiples of the hidden size
BYTES_PER_GRADIENT = 4

_HOST_LOCATION = "rank 0's host"
_SERVER_LOCATION = "each vLLM server"
_REFERENCE_SUFFIX = ", before training"
_SAMPLER_COPY_COMPONENT = "the sampler's copy of the weights"


class _Allocation(NamedTuple):
    component: str
    location: str
    byte_count: float
    transient_byte_count: float = 0.0


@dataclass(frozen=True)
class MemoryRequirement:
    """The field names are keys of `dry_run`'s result. Requirements with the same `where` are allocated together."""

    what: str
    where: str
    gigabytes: float
    resident_gigabytes: float
    """The part that stays allocated between training steps. It is computed from shapes alone."""


def estimate_memory(
    initial_model: ModelDirectory, settings: TrainSettings, world_size: int, frozen_models: dict[str, ModelDirectory]
) -> list[MemoryRequirement]:
    """`frozen_models` maps a role, such as "judge", to a model that the stage also loads."""
    runtime = settings.runtime
    model_config = ModelConfig(initial_model, settings.agent)
    device_context = DeviceContext.from_settings(runtime)
    allocations = []
    if runtime.learner == "local":
        allocations = _estimate_policy_memory(model_config, settings, device_context, world_size)
        if isinstance(settings, RlSettings):
            frozen_models = frozen_models | _find_frozen_models(settings)
    for role, model_directory in frozen_models.items():
        frozen_config = ModelConfig(model_directory, settings.agent)
        parameters = ModelWeights(frozen_config, device_context.dtype, on_meta_device=True).model.parameters()
        weight_bytes = sum(parameter.nbytes for parameter in parameters)
        location = _get_sharded_location(world_size)
        if role.startswith(("preference model", "teacher")):
            allocations.append(_Allocation(f"the {role}", location, weight_bytes / world_size))
            continue
        if role == "reference model":
            location += _REFERENCE_SUFFIX
        elif world_size > 1:
            location = "rank 0"
        cache_bytes = _estimate_kv_cache_bytes(frozen_config, device_context.dtype.itemsize)
        allocations.append(_Allocation(f"the {role} and its cache", location, weight_bytes + cache_bytes))
    return [
        MemoryRequirement(component, location, byte_count / 1e9, (byte_count - transient_byte_count) / 1e9)
        for component, location, byte_count, transient_byte_count in allocations
        if byte_count
    ]


def get_gpu_gigabytes(runtime: RuntimeSettings, world_size: int) -> float | None:
    """Return the memory of the smallest visible GPU that the ranks use, or None if they use none."""
    device = DeviceContext.from_settings(runtime).device
    if device.type != "cuda":
        return None
    indices = range(min(world_size, torch.cuda.device_count())) if world_size > 1 else [device.index or 0]
    return float(min(torch.cuda.get_device_properties(index).total_memory for index in indices) / 1e9)


def check_gpu_memory(
    requirements: Sequence[MemoryRequirement],
    runtime: RuntimeSettings,
    world_size: int,
    stage: str,
    resident_only: bool = False,
) -> None:
    """Raise `InputError` if `requirements` exceed a GPU. `resident_only` skips the rough estimate of a step's peak."""
    if (gpu_gigabytes := get_gpu_gigabytes(runtime, world_size)) is None:
        return
    on_gpu = [item for item in requirements if item.where not in (_HOST_LOCATION, _SERVER_LOCATION)]
    in_training = [item for item in on_gpu if not item.where.endswith(_REFERENCE_SUFFIX)]
    resident_gigabytes = sum(item.resident_gigabytes for item in in_training)
    peak_gigabytes = resident_gigabytes if resident_only else sum(item.gigabytes for item in in_training)

    def check_limit(subject: str, gigabytes: float, advice: str) -> None:
        if gigabytes > gpu_gigabytes:
            raise InputError(
                f"{stage}: {subject} needs {gigabytes:,.0f} GB on a GPU that has {gpu_gigabytes:,.0f} GB; {advice}"
            )

    reference_gigabytes = sum(item.gigabytes for item in on_gpu if item not in in_training)
    check_limit("`reference_model`", reference_gigabytes, "choose a smaller model")
    advice = "set `lora.rank`, lower `agent.context_tokens` or `runtime.micro_batch_tokens`, or use more ranks"
    if any(item.what == _SAMPLER_COPY_COMPONENT for item in in_training) and world_size > 1:
        advice = f"each rank samples from an unsharded copy of the model. If that does not fit, {VLLM_ADVICE}"
    check_limit("a training step", peak_gigabytes, advice)
    if runtime.share_gpu and any(item.where == _SERVER_LOCATION for item in requirements):
        server_gigabytes = gpu_gigabytes * max(VllmServerPool(runtime).run_on_servers(VllmServer.fetch_memory_fraction))
        check_limit(
            f"sampling, with {resident_gigabytes:,.0f} GB for the trainer and {server_gigabytes:,.0f} GB for vLLM,",
            resident_gigabytes + server_gigabytes,
            "lower the server's --gpu-memory-utilization, or unset `runtime.vllm` and `runtime.share_gpu`",
        )


def check_resident_memory(initial_model: ModelDirectory, settings: RlSettings) -> None:
    """Raise `InputError` if the sampler's weights cannot fit on a GPU beside the trainer's."""
    runtime, world_size = settings.runtime, get_world_size()
    if get_gpu_gigabytes(runtime, world_size):
        requirements = estimate_memory(initial_model, settings, world_size, {})
        check_gpu_memory(requirements, runtime, world_size, "rl", resident_only=True)


def _find_frozen_models(settings: RlSettings) -> dict[str, ModelDirectory]:
    models = {}
    if settings.reference_model:
        models["reference model"] = ModelDirectory.find(settings.reference_model, with_weights=False)
    for name in settings.distill.teacher_names:
        if not is_http_url(name):
            models[f"teacher {name}"] = ModelDirectory.find(name, with_weights=False)
    return models


def _estimate_policy_memory(
    model_config: ModelConfig, settings: TrainSettings, device_context: DeviceContext, world_size: int
) -> list[_Allocation]:
    runtime = settings.runtime
    config = model_config.hf_text_config
    itemsize = device_context.dtype.itemsize
    device_type = device_context.device.type
    location = _get_sharded_location(world_size)

    parameters = list(
        ModelWeights(model_config, device_context.dtype, settings, on_meta_device=True).model.parameters()
    )
    total_count = sum(parameter.numel() for parameter in parameters)
    trained_count = sum(parameter.numel() for parameter in parameters if parameter.requires_grad)
    frozen_count = total_count - trained_count
    embedding_count = config.vocab_size * config.hidden_size
    low_precision_bytes = trained_count * itemsize if world_size == 1 and itemsize < 4 else 0
    trained_bytes = trained_count * BYTES_PER_TRAINED_PARAMETER / world_size + low_precision_bytes

    micro_batch_tokens = runtime.micro_batch_tokens or MICRO_BATCH_TOKEN_RANGES[device_type][0]
    token_count = max(micro_batch_tokens, model_config.context_tokens)  # a sequence is never split
    activation_bytes = (
        token_count * config.hidden_size * itemsize * (config.num_hidden_layers + HIDDEN_STATES_PER_LAYER)
    )
    activation_bytes += HEAD_CHUNK_LOGITS.get(device_type, DEFAULT_HEAD_CHUNK_LOGITS) * BYTES_PER_LOGIT

    gradient_bytes = trained_count * BYTES_PER_GRADIENT / world_size
    allocations = [
        _Allocation(
            f"{trained_count:,} trained parameters, with optimizer state", location, trained_bytes, gradient_bytes
        ),
        _Allocation(f"{frozen_count:,} frozen parameters", location, frozen_count * itemsize / world_size),
    ]
    transient_bytes: dict[str, float] = {
        f"activations of {token_count:,} tokens": activation_bytes,
        "a block of logits, and the LM head's gradient": 2 * embedding_count * itemsize,
    }
    if world_size > 1:
        gathered_count = 2 * total_count / config.num_hidden_layers + 2 * embedding_count
        transient_bytes["two layers and the embeddings, all-gathered"] = gathered_count * (itemsize + 4)
        host_bytes = trained_count * 4 + frozen_count * itemsize
        allocations.append(_Allocation("the model, while it is loaded or saved", _HOST_LOCATION, host_bytes))
    allocations += [_Allocation(component, location, size, size) for component, size in transient_bytes.items()]
    if isinstance(settings, RlSettings):
        weight_bytes = total_count * itemsize
        episode_bytes = _estimate_kv_cache_bytes(model_config, itemsize)
        if settings.loss.kl_weight:
            allocations.append(_Allocation("the KL term's reference policy", location, weight_bytes / world_size))
        if runtime.vllm:
            component = "weights, and the KV cache of one full-length episode"
            allocations.append(_Allocation(component, _SERVER_LOCATION, weight_bytes + episode_bytes))
        else:
            cache_bytes = max(episode_bytes, (runtime.cache_gb or 1) * 2**30)
            allocations.append(_Allocation("the sampler's KV cache", location, cache_bytes, cache_bytes))
            if world_size > 1 or settings.sampler_bits or device_type == "cpu":
                allocations.append(_Allocation(_SAMPLER_COPY_COMPONENT, location, weight_bytes))
    return allocations


def _get_sharded_location(world_size: int) -> str:
    return "each rank" if world_size > 1 else "the trainer's device"


def _estimate_kv_cache_bytes(model_config: ModelConfig, itemsize: int) -> int:
    return model_config.count_slot_bytes(itemsize) * model_config.context_tokens
