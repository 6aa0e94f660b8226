"""Settings of devices, memory and backends."""

from typing import Annotated, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from searchtune.settings.agent import AgentCommandSettings
from searchtune.settings.base import ONE_OR_MANY, Settings

DEFAULT_CONCURRENCY = 64


class RuntimeSettings(Settings):
    """Devices, memory limits, and the training and inference backends."""

    device: Annotated[str, Field(pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")] = "auto"
    """`cuda`, `cuda:N`, `mps` or `cpu`; `auto` selects the first that is available."""
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """Compute precision; `auto` is bf16 where it is faster. Master weights are updated and saved in fp32."""
    micro_batch_tokens: PositiveInt | None = None
    """Maximum distinct tokens per forward pass. Unset: derived from the device's memory and the model."""
    cache_gb: PositiveFloat | None = None
    """Memory for the KV cache, then for stored activations. Unset: derived from the device's memory."""
    compile: bool | None = None
    """Compile the decoder layers for training. Unset: for models of 100 million parameters or more."""
    flex_attention: bool = True
    """On CUDA in bf16, train with FlexAttention where Triton and a C compiler are installed."""
    concurrency: PositiveInt | None = None
    """Episodes in flight, in total. Unset: 64 or, in process, 64 to 256 per rank as GPU memory allows."""
    learner: Literal["local", "tinker"] = "local"
    """Training backend. `local` trains in this process or under torchrun; `tinker` trains and samples at Tinker."""
    vllm: Annotated[list[Annotated[str, Field(pattern=r"^https?://[^@?#\s]+$")]], ONE_OR_MANY] = []
    """URLs of vLLM servers to sample from, such as http://127.0.0.1:8000. Unset: sample in process, on every rank."""
    share_gpu: bool = False
    """Put the vLLM servers to sleep while the trainer uses the GPU."""
    max_sampler_gap: PositiveFloat = 0.2
    """Maximum mean logprob difference between a server and the trainer on a probe. A larger one stops the job."""
    request_seconds: PositiveFloat = 1800
    """vLLM request timeout."""
    trackers: Annotated[list[Literal["tensorboard", "wandb"]], ONE_OR_MANY] = []
    """Experiment trackers that receive the metrics, in addition to metrics.jsonl."""

    @model_validator(mode="after")
    def _validate_sampler(self) -> Self:
        if self.vllm and self.learner == "tinker":
            raise ValueError("Tinker has its own sampler, so leave `vllm` unset")
        if self.share_gpu and not self.vllm:
            raise ValueError("`share_gpu` needs a server in `vllm`")
        return self

    def get_concurrency(self, sampler: object = None) -> int:
        """`sampler` may be the in-process engine, which derives its limit from the device's memory."""
        return self.concurrency or getattr(sampler, "max_sequences", DEFAULT_CONCURRENCY)

    @property
    def needs_weights(self) -> bool:
        return self.learner == "local"


class ModelCommandSettings(AgentCommandSettings):
    runtime: RuntimeSettings = RuntimeSettings()
