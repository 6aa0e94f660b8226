"""Compiling the decoder layers for training, and detecting whether Triton is usable."""

import os
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from platformdirs import user_cache_path
from torch import nn

from searchtune.models.activation_checkpointing import CheckpointPolicy
from searchtune.models.device import DeviceContext
from searchtune.utils.logging import logger

MIN_COMPILED_PARAMETERS = 10**8  # for a smaller model, compiling takes longer than it saves
RECOMPILE_LIMIT = 64  # all models of a process share the limit of each function
_has_failed = False


@cache
def can_use_triton(device: torch.device) -> bool:
    if device.type != "cuda":
        return False
    try:
        if torch.cuda.get_device_capability(device) < (8, 0):
            raise RuntimeError("the GPU's compute capability is below 8.0")
        from triton.runtime import driver

        driver.active.get_current_target()  # builds an extension, with a C compiler and Python.h
    except Exception as error:
        logger.warning(f"Running uncompiled and without CUDA graphs, as Triton is unusable: {_summarize_error(error)}")
        return False
    return True


@cache
def configure_compiler() -> None:
    """torch caches compiled code in the temporary directory by default, which a restart empties."""
    from torch._inductor.runtime.cache_dir_utils import cache_dir, default_cache_dir

    directory = user_cache_path("searchtune") / "inductor"
    if cache_dir() == default_cache_dir() and _create_directory(directory):
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(directory)
    torch._dynamo.config.recompile_limit = max(RECOMPILE_LIMIT, torch._dynamo.config.recompile_limit)


def should_compile(model: nn.Module, device_context: DeviceContext) -> bool:
    is_large = sum(weight.numel() for weight in model.parameters()) >= MIN_COMPILED_PARAMETERS
    is_enabled = is_large if device_context.settings.compile is None else device_context.settings.compile
    return (
        is_enabled
        and not has_compilation_failed()
        and (device_context.device.type == "cpu" or can_use_triton(device_context.device))
    )


def compile_layers(policy: CheckpointPolicy, warm_up: Callable[[], None]) -> None:
    """All layers of one type share their graphs, for any number of tokens. `warm_up` runs a training pass."""
    global _has_failed
    configure_compiler()
    logger.info("Compiling the decoder layers, which takes about a minute unless they are cached")
    for layer in policy.layers:
        for name, module in layer.named_children():  # routing replay hooks the router at every pass
            if name == "experts" or hasattr(module, "experts"):
                module.forward = torch.compiler.disable(module.forward)
    policy.compiled_forward = torch.compile(_run_layer, dynamic=True)
    try:
        warm_up()
    except torch._dynamo.exc.TorchDynamoException as error:
        policy.compiled_forward = None
        _has_failed = True
        logger.warning(f"Training uncompiled, as torch.compile failed: {_summarize_error(error)}")


def has_compilation_failed() -> bool:
    return _has_failed


def _run_layer(layer: nn.Module, *arguments: Any, **options: Any) -> Any:
    return type(layer).forward(layer, *arguments, **options)


def _create_directory(directory: os.PathLike[str]) -> bool:
    try:
        os.makedirs(directory, exist_ok=True)  # noqa: PTH103
    except OSError:  # a read-only home directory
        return False
    return True


def _summarize_error(error: Exception) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
