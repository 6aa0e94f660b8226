"""Selecting the device, the precision and the memory budgets."""

import ctypes
import gc
import os
import platform
import sys
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from searchtune.settings.runtime import RuntimeSettings
from searchtune.utils.distributed import get_world_size
from searchtune.utils.errors import InputError
from searchtune.utils.logging import logger

MAX_PREFILL_TOKENS = {"cpu": 1024, "mps": 4096, "cuda": 8192}
CGROUP_MEMORY_LIMIT = Path("/sys/fs/cgroup/memory.max")


@dataclass(frozen=True)
class DeviceContext:
    device: torch.device
    dtype: torch.dtype
    settings: RuntimeSettings
    rank: int = 0
    world_size: int = 1
    """The number of processes over which the model is sharded."""

    @classmethod
    def from_settings(cls, settings: RuntimeSettings) -> "DeviceContext":
        device_counts = {"cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available()), "cpu": 1}
        name = (
            next(name for name in device_counts if device_counts[name])
            if settings.device == "auto"
            else settings.device
        )
        device = torch.device(name)
        if device.type == "cuda" and get_world_size() > 1:
            name = f"cuda:{os.environ['LOCAL_RANK']}"
            device = torch.device(name)
        if (device.index or 0) >= device_counts[device.type]:
            raise InputError(f"`runtime.device` is {name}, which this machine or this build of torch does not have")
        uses_bf16 = is_bf16_faster(device) if settings.precision == "auto" else settings.precision == "bf16"
        if device.type == "cpu":
            configure_host_allocator()
        elif device.type == "cuda":
            torch.cuda.set_device(device.index or 0)  # Triton and NCCL use the current device
        return cls(device, torch.bfloat16 if uses_bf16 else torch.float32, settings)

    @property
    def prefill_tokens(self) -> int:
        """The prefill token budget of one pass. A CPU is fastest while the activations fit in its cache."""
        limit = MAX_PREFILL_TOKENS[self.device.type]
        return min(self.settings.micro_batch_tokens or limit, limit)

    def get_total_memory(self) -> int:
        if self.device.type == "cuda":
            return int(torch.cuda.get_device_properties(self.device).total_memory)
        limit = CGROUP_MEMORY_LIMIT.read_text().strip() if CGROUP_MEMORY_LIMIT.exists() else "max"
        return min(psutil.virtual_memory().total, sys.maxsize if limit == "max" else int(limit))

    def get_cache_budget(self) -> int:
        """Bytes for the KV cache."""
        return self._get_budget(cuda_fraction=0.5, host_fraction=1 / 16)

    def get_activation_budget(self) -> int:
        """Bytes for the activations that a micro-batch saves for its backward pass."""
        return self._get_budget(cuda_fraction=0.8, host_fraction=1 / 4)

    def _get_budget(self, cuda_fraction: float, host_fraction: float) -> int:
        """Return a fraction of free GPU memory, or of total host memory, which other programs also use."""
        if self.settings.cache_gb:
            return int(self.settings.cache_gb * 2**30)
        if self.device.type != "cuda":
            return int(host_fraction * self.get_total_memory())
        cached_bytes = torch.cuda.memory_reserved(self.device) - torch.cuda.memory_allocated(self.device)
        return int(cuda_fraction * (torch.cuda.mem_get_info(self.device)[0] + cached_bytes))

    def __str__(self) -> str:
        name = {"cpu": f"the CPU ({torch.get_num_threads()} threads)", "mps": "Apple MPS"}.get(self.device.type)
        precision = "bf16" if self.dtype == torch.bfloat16 else "fp32"
        return f"{name or f'CUDA ({torch.cuda.get_device_name(self.device)})'} in {precision}"


def init_device_context(settings: RuntimeSettings) -> DeviceContext:
    """Select and log the device. Call this before loading a model."""
    gc.collect()  # frees the previous stage's model
    device_context = DeviceContext.from_settings(settings)
    logger.info(f"Running on {device_context}")
    return device_context


def has_native_bf16(device: torch.device) -> bool:
    """Emulated bf16 is several times slower than fp32."""
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return device.type == "cpu" and has_x86_kernels() and bool(torch.cpu.get_capabilities().get("avx512_bf16"))


def is_bf16_faster(device: torch.device) -> bool:
    """Without AMX, Intel's bf16 dot product has at best the throughput of its fp32 one. AMD's has twice as much."""
    if device.type != "cpu" or not has_native_bf16(device):
        return has_native_bf16(device)
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("amx_bf16")) or "Intel" not in str(capabilities.get("cpu_name"))


def configure_host_allocator() -> None:
    """Stop glibc from returning freed blocks to the kernel: the page faults cost up to a third of a step."""
    # oneDNN caches a kernel per shape. Shapes seldom recur, and a thousand kernels fragment the heap by gigabytes.
    for variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(variable, "160")
    if platform.libc_ver()[0] == "glibc":
        fast_bins, trim_threshold, mmap_threshold = 1, -1, -3  # from malloc.h
        libc = ctypes.CDLL(None)
        libc.malloc_trim(0)  # releases the memory of earlier stages
        libc.mallopt(fast_bins, 0)  # fast bins prevent freed blocks from coalescing
        libc.mallopt(trim_threshold, -1)
        libc.mallopt(mmap_threshold, 2**25)  # larger blocks are rare, and would fragment the heap


def has_x86_kernels() -> bool:
    return torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
