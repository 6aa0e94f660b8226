"""Launching a command: rank 0 dispatch under torchrun, and validation of the runtime before any weights load."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import partial, wraps

from searchtune.inference.tinker_billing import get_tinker_price
from searchtune.models.directory import ModelDirectory
from searchtune.settings.preference import PreferenceSettings
from searchtune.settings.training import RlSettings, SftSettings, TrainSettings
from searchtune.training.rl.distillation import find_teacher
from searchtune.utils.distributed import get_world_size
from searchtune.utils.errors import InputError
from searchtune.utils.plugins import check_installed

_is_dispatched = ContextVar("is_dispatched", default=False)
"""True inside a distributed command, so that nested commands run directly."""


def distributed_command[**P, T](command: Callable[P, T]) -> Callable[P, T]:
    """Under torchrun, run `command` on rank 0 while the other ranks serve its RPCs. All ranks return its result."""

    @wraps(command)
    def dispatch_command(*args: P.args, **kwargs: P.kwargs) -> T:
        if get_world_size() == 1 or _is_dispatched.get():
            return command(*args, **kwargs)
        from searchtune.utils.rpc import run_on_rank_zero

        token = _is_dispatched.set(True)
        try:
            return run_on_rank_zero(partial(command, *args, **kwargs))
        finally:
            _is_dispatched.reset(token)

    return dispatch_command


def check_runtime_support(model_directory: ModelDirectory, settings: TrainSettings, check_memory: bool = True) -> None:
    """Raise unless the configured trainer, inference servers, GPUs and trackers support this initial model."""
    runtime = settings.runtime
    for tracker in runtime.trackers:
        check_installed(tracker, tracker)
    lora_rank = model_directory.adapter_config.get("r") or model_directory.tinker_checkpoint.get("rank")
    if lora_rank and settings.lora.rank not in (None, lora_rank):
        raise InputError(
            f"{model_directory.path}: is an adapter of rank {lora_rank}; to change `lora.rank`, `export` it first"
        )
    if isinstance(settings, RlSettings):
        if settings.loss.replay_routing:
            _check_routing_replay(model_directory, settings)
        for teacher_name in settings.distill.teacher_names:
            find_teacher(teacher_name, model_directory, settings)
    if isinstance(settings, PreferenceSettings):
        if runtime.learner == "tinker":
            raise InputError('Tinker has no value head; set `runtime.learner = "local"` for the preference model')
        if model_directory.adapter_config and not model_directory.is_preference_model:
            raise InputError(f"{model_directory.path}: is a policy's adapter; `export` it before adding a value head")
    if runtime.learner == "tinker":
        _check_tinker(model_directory, settings)
    elif model_directory.tinker_checkpoint:
        raise InputError(
            f"{model_directory.path}: the weights are hosted on Tinker, so `runtime.learner` must be tinker"
        )
    elif runtime.vllm and isinstance(settings, RlSettings):
        from searchtune.inference.vllm import VllmServerPool

        base_directory = model_directory.get_base()
        uses_lora = bool(lora_rank or settings.lora.rank)
        VllmServerPool(runtime).run_on_servers(
            lambda server: server.check_capabilities(base_directory, uses_lora, not uses_lora, runtime.share_gpu)
        )
    if check_memory and isinstance(settings, RlSettings) and (get_world_size() > 1 or runtime.share_gpu):
        from searchtune.training.memory_estimate import check_resident_memory

        check_resident_memory(model_directory, settings)


def _check_routing_replay(model_directory: ModelDirectory, settings: RlSettings) -> None:
    from searchtune.models.config import ModelConfig
    from searchtune.models.moe import MOE_MODEL_TYPES

    if (
        settings.runtime.learner == "tinker"
        or ModelConfig(model_directory, settings.agent).hf_text_config.model_type not in MOE_MODEL_TYPES
    ):
        raise InputError("`loss.replay_routing` requires the local trainer and a Qwen3 or Qwen3.5 mixture of experts")


def _check_tinker(model_directory: ModelDirectory, settings: TrainSettings) -> None:
    check_installed("tinker", "tinker")
    if get_world_size() > 1:
        raise InputError("Tinker trains remotely, so run this command without torchrun")
    if isinstance(settings, RlSettings) and settings.temperature != 1:
        raise InputError("Tinker's trainer does not scale logits, so `temperature` must be 1")
    from searchtune.inference.tinker import get_base_model

    assert isinstance(settings, SftSettings | RlSettings)
    get_tinker_price(get_base_model(model_directory), settings.grading, training=True)
