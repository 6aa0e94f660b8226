"""A transformers causal language model on its device, with the decoder and the output head callable separately."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakMethod

import torch
from torch import Tensor, nn

from searchtune.models import attention
from searchtune.models.activation_checkpointing import apply_activation_checkpointing
from searchtune.models.attention import Indices
from searchtune.models.attention.tree import TreeBackend
from searchtune.models.compile import configure_compiler
from searchtune.models.config import STATE_ROWS_PER_SEQUENCE, ModelConfig
from searchtune.models.device import DeviceContext
from searchtune.models.directory import ModelDirectory
from searchtune.models.experts import replace_expert_forwards
from searchtune.models.families import (
    PREFIX_SHARING_MODEL_TYPES,
    QWEN4_MODEL_TYPES,
    find_prefix_sharing_obstacle,
    get_text_model,
)
from searchtune.models.gated_delta_net import SegmentPlan, run_gated_delta_net
from searchtune.models.prefix_tree import PrefixTree
from searchtune.models.qwen4 import replace_qwen4_forwards
from searchtune.models.weights import ModelWeights
from searchtune.settings.agent import AgentSettings
from searchtune.settings.runtime import DEFAULT_CONCURRENCY
from searchtune.settings.training import TrainSettings
from searchtune.utils.errors import InputError
from searchtune.utils.logging import logger

MAX_CONCURRENCY = 256
TYPICAL_EPISODE_TOKENS = 2048


class _HeadlessModel(nn.Module):
    """Returns the hidden states, but contains the output head too, so that FSDP all-gathers it."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, **inputs: Any) -> Tensor:
        hidden_states: Tensor = self.model.base_model(**inputs).last_hidden_state
        return hidden_states


class CausalLM:
    def __init__(
        self,
        model_directory: ModelDirectory,
        agent: AgentSettings,
        device_context: DeviceContext,
        training: TrainSettings | None = None,
    ) -> None:
        """With `training`, trainable weights load in fp32. The optimizer takes these and casts the model's down."""
        has_fp32_copy = training and not (model_directory.adapter_config or training.lora.rank)  # in the optimizer
        needs_fp32 = model_directory.get_base().metadata.get("needs_fp32")
        if needs_fp32 and device_context.settings.precision == "auto" and not has_fp32_copy:
            logger.info(
                f"Running {model_directory.path} in fp32, since rounding to bf16 would remove its weight updates"
            )
            device_context = replace(device_context, dtype=torch.float32)
        self.agent = agent
        self.device_context = device_context
        self.model_config = model_config = ModelConfig(model_directory, agent)
        self.chat = model_config.chat
        self.config = model_config.hf_text_config
        self.context_tokens = model_config.context_tokens
        self.weights = ModelWeights(
            model_config, device_context.dtype, training, on_meta_device=device_context.rank > 0
        )
        self.model = self.weights.model
        self.body: Any = _HeadlessModel(self.model)
        self.vocabulary_size = len(self.chat.tokenizer)
        self._training_hooks: list[WeakMethod[Callable[[], None]]] = []
        if (
            self.config.model_type not in PREFIX_SHARING_MODEL_TYPES
            and device_context.rank == 0
            and not self.weights.has_value_head
        ):
            self._check_output_head(model_directory)

        obstacle = find_prefix_sharing_obstacle(self.config, self.context_tokens)
        self.shares_prefixes = obstacle is None
        self.recurrent_layers = model_config.recurrent_layers
        if device_context.device.type == "cuda":
            configure_compiler()
        text_model = get_text_model(self.model)
        replace_expert_forwards(text_model)
        if self.shares_prefixes:
            text_model.set_attn_implementation(attention.IMPLEMENTATION_NAME)
            for index in self.recurrent_layers:
                module = text_model.layers[index].linear_attn
                module.forward = partial(run_gated_delta_net, module)
            if self.config.model_type in QWEN4_MODEL_TYPES:
                replace_qwen4_forwards(text_model)
        else:
            if getattr(self.config, "attn_logit_softcapping", None):  # transformers' SDPA ignores the cap
                text_model.set_attn_implementation("eager")
            if device_context.rank == 0:
                logger.warning(f"{model_directory.path} runs slowly, one sequence at a time: {obstacle}")
        self.checkpointing = apply_activation_checkpointing(text_model, device_context.dtype, self.shares_prefixes)
        if device_context.world_size > 1:
            from searchtune.models.fsdp import shard_model

            shard_model(self.body, device_context)
        else:
            self.model.to(device_context.device)

    @property
    def max_sequences(self) -> int:
        """The number of episodes to sample concurrently. A CPU gains no throughput above the default."""
        device_context, model_config = self.device_context, self.model_config
        if device_context.settings.concurrency or device_context.device.type != "cuda" or not self.shares_prefixes:
            return device_context.settings.get_concurrency()
        episode_bytes = TYPICAL_EPISODE_TOKENS * model_config.count_slot_bytes(device_context.dtype.itemsize)
        episode_bytes += STATE_ROWS_PER_SEQUENCE * model_config.count_state_bytes(device_context.dtype.itemsize)
        return max(DEFAULT_CONCURRENCY, min(MAX_CONCURRENCY, device_context.get_cache_budget() // episode_bytes))

    def to_tensor(self, values: Any) -> Tensor:
        return torch.as_tensor(values, device=self.device_context.device)

    def compute_tree_hidden_states(self, tree: PrefixTree) -> Tensor:
        """Return the last hidden states [nodes, hidden_size]. Without `shares_prefixes`, `tree` is one sequence."""
        if not self.shares_prefixes:
            return self.compute_hidden_states(tree.ids)
        device = self.device_context.device
        inputs: dict[str, Any] = {
            "input_ids": self.to_tensor(tree.ids)[None],
            "position_ids": self.to_tensor(tree.positions)[None],
        }
        if self.recurrent_layers:
            inputs["segment_plan"] = SegmentPlan(tree.get_parents(), self.config.linear_conv_kernel_dim, device)
        is_sparse = self.config.model_type in QWEN4_MODEL_TYPES
        backend = TreeBackend(tree, self.model_config.attention_layouts, self.device_context, is_sparse)
        hidden_states: Tensor = self.body(**inputs, use_cache=False, backend=backend)[0]
        return hidden_states

    def compute_hidden_states(self, ids: Indices | list[int], cache: Any = None) -> Tensor:
        """Return the final hidden states [tokens, hidden_size] of one sequence, without prefix sharing."""
        cache_options = {"use_cache": False} if cache is None else {"use_cache": True, "cache": cache}
        hidden_states: Tensor = self.body(input_ids=self.to_tensor(ids)[None], **cache_options)[0]
        return hidden_states

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        """Return fp32 logits [tokens, vocabulary_size]. Many heads are padded beyond the tokenizer's vocabulary."""
        outputs = self.apply_head(hidden_states)
        if outputs.shape[1] > self.vocabulary_size:
            outputs = outputs[:, : self.vocabulary_size]
        return outputs.float()

    def apply_head(self, hidden_states: Tensor) -> Tensor:
        if self.weights.has_value_head:
            scores: Tensor = self.model.score(hidden_states)
            return scores
        return self.model_config.transform_logits(self.model.get_output_embeddings()(hidden_states))

    def register_training_hook(self, hook: Callable[[], None]) -> None:
        """Register a bound method that frees state computed from the current weights. It is referenced weakly."""
        self._training_hooks.append(WeakMethod(hook))

    def run_training_hooks(self) -> None:
        for hook_reference in self._training_hooks:
            if hook := hook_reference():
                hook()

    @torch.no_grad()
    def _check_output_head(self, model_directory: ModelDirectory) -> None:
        inputs = {"input_ids": torch.tensor([[self.chat.end_id]]), "use_cache": False}
        expected_logits = self.model(**inputs).logits[0, :, : self.vocabulary_size]
        if not torch.allclose(
            self.compute_logits(self.body(**inputs)[0]), expected_logits.float(), rtol=1e-2, atol=1e-3
        ):
            raise InputError(
                f"{model_directory.path}: this architecture transforms its logits in a way that is not supported"
            )
