"""Everything about a model except its weights: architecture, tokenizer, chat renderer and agent settings."""

from functools import cached_property
from math import prod
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from searchtune.models.attention import AttentionLayout
from searchtune.models.chat.renderer import ChatRenderer
from searchtune.models.directory import ModelDirectory
from searchtune.models.families import DELTA_NET_MODEL_TYPES, QWEN4_MODEL_TYPES, UNIFORM_WINDOW_MODEL_TYPES
from searchtune.settings.agent import AgentSettings
from searchtune.utils.errors import InputError

STATE_ROWS_PER_SEQUENCE = 2  # a pass reads one recurrent state and writes another


class ModelConfig:
    def __init__(self, model_directory: ModelDirectory, agent: AgentSettings) -> None:
        self.directory = model_directory
        self.base_directory = model_directory.get_base()
        self.agent = agent
        try:
            self.hf_config: Any = AutoConfig.from_pretrained(self.base_directory.path, trust_remote_code=False)
            generation_directory = self._find_directory_with("generation_config.json")
            self._generation_config = (
                GenerationConfig.from_pretrained(generation_directory)
                if generation_directory
                # vLLM also takes the stop ids from config.json in this case.
                else GenerationConfig(eos_token_id=GenerationConfig.from_model_config(self.hf_config).eos_token_id)
            )
            tokenizer = AutoTokenizer.from_pretrained(
                self._find_directory_with("tokenizer_config.json") or self.base_directory.path, trust_remote_code=False
            )
            eos_ids = self._generation_config.eos_token_id
            self.chat = ChatRenderer(
                tokenizer, agent.thinking, [eos_ids] if isinstance(eos_ids, int) else eos_ids or []
            )
        except (OSError, ValueError) as error:
            raise InputError(f"{model_directory.path}: {error}") from None
        self.hf_text_config: Any = self.hf_config.get_text_config()
        max_positions = getattr(self.hf_text_config, "max_position_embeddings", None)
        self.context_tokens: int = min(agent.context_tokens, max_positions or agent.context_tokens)

    @property
    def vision_source(self) -> str | None:
        """The name of the vision-language model whose text decoder this is, if any."""
        return (
            self.base_directory.name
            if hasattr(self.hf_config, "vision_config")
            else self.base_directory.metadata.get("vision_source")
        )

    @property
    def recurrent_layers(self) -> list[int]:
        """The indices of the Gated DeltaNet layers."""
        if self.hf_text_config.model_type not in DELTA_NET_MODEL_TYPES:
            return []
        return [index for index, name in enumerate(self.hf_text_config.layer_types) if name == "linear_attention"]

    @cached_property
    def attention_layouts(self) -> dict[int, AttentionLayout]:
        """By layer index."""
        text_config = self.hf_text_config
        layer_types = getattr(text_config, "layer_types", None) or ["full_attention"] * text_config.num_hidden_layers
        layouts = {}
        for index, layer_type in enumerate(layer_types):
            if layer_type == "linear_attention":
                continue
            config = text_config.per_layer_config[index]
            head_count = config.num_attention_heads
            has_window = layer_type == "sliding_attention" or config.model_type in UNIFORM_WINDOW_MODEL_TYPES
            layouts[index] = AttentionLayout(
                head_count,
                getattr(config, "num_key_value_heads", None) or head_count,
                getattr(config, "head_dim", None) or config.hidden_size // head_count,
                getattr(config, "sliding_window", None) if has_window else None,
            )
        return layouts

    @cached_property
    def kv_source_layers(self) -> dict[int, int]:
        """Maps each layer that reuses keys and values, as in Gemma 4, to the layer that computes them."""
        config = self.hf_text_config
        modes = list(enumerate(getattr(config, "kv_sharing_modes", None) or ()))
        sources = {config.layer_types[index]: index for index, mode in modes if mode == "store"}
        return {index: sources[config.layer_types[index]] for index, mode in modes if mode == "reuse"}

    @property
    def state_shapes(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The shapes of one sequence's convolution state and delta-rule state in one recurrent layer."""
        config = self.hf_text_config
        head_count = config.linear_num_value_heads
        key_dim, value_dim = config.linear_key_head_dim, config.linear_value_head_dim
        channel_count = 2 * config.linear_num_key_heads * key_dim + head_count * value_dim
        return (config.linear_conv_kernel_dim - 1, channel_count), (head_count, key_dim, value_dim)

    def count_slot_bytes(self, itemsize: int) -> int:
        """Return the size of one token's keys and values over all attention layers."""
        layouts, config = self.attention_layouts, self.hf_text_config
        size = sum(prod(layout.slot_shape) for index, layout in layouts.items() if index not in self.kv_source_layers)
        if config.model_type in QWEN4_MODEL_TYPES:  # an upper bound on the history that `models.qwen4` caches
            size += len(layouts) * 4 * config.indexer_head_dim
            size += len(getattr(config, "ple_layer_ids", ())) * (config.hc_count * config.hidden_size + 4)
        return size * itemsize

    def count_state_bytes(self, itemsize: int) -> int:
        """Return the size of one sequence's states over all recurrent layers. The delta-rule state is fp32."""
        if not self.recurrent_layers:
            return 0
        convolution_shape, state_shape = self.state_shapes
        return len(self.recurrent_layers) * (prod(convolution_shape) * itemsize + prod(state_shape) * 4)

    def transform_logits(self, logits: Tensor) -> Tensor:
        """Scale or cap the outputs of the LM head, as Granite and Gemma do."""
        config = self.hf_text_config
        if (divisor := getattr(config, "logits_scaling", None) or 1) != 1:
            logits = logits / divisor
        if cap := getattr(config, "final_logit_softcapping", None) or getattr(config, "logits_soft_cap", None):
            logits = (logits / cap).tanh() * cap
        return logits

    def save_pretrained(self, path: Path, **metadata: object) -> None:
        """Write the tokenizer, chat template and stop token ids for other programs, and the agent settings."""
        GenerationConfig(
            bos_token_id=self._generation_config.bos_token_id,
            pad_token_id=self._generation_config.pad_token_id,
            eos_token_id=sorted(self.chat.stop_ids),
        ).save_pretrained(path)
        self.chat.tokenizer.save_pretrained(path)
        ModelDirectory(path).save_agent_settings(self.agent, **metadata)

    def _find_directory_with(self, name: str) -> Path | None:
        """Return the directory that contains the file `name`. A third-party adapter may rely on its base's copy."""
        return next((path for path in (self.directory.path, self.base_directory.path) if (path / name).exists()), None)
