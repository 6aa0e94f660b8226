"""The model types that share prefixes, and the reasons why a model cannot. Anything unlisted runs without sharing."""

from typing import Any

FUSED_MODEL_TYPES = frozenset(
    {"llama", "mistral", "olmo2", "qwen2", "qwen3", "qwen3_moe", "qwen3_5_text", "qwen3_5_moe_text"}
)
"""The engine runs these with its own fused layers, and the others with transformers' layers."""
QWEN4_MODEL_TYPES = frozenset({"qwen4_text", "qwen4_moe_text", "qwen4_exp_text"})
DELTA_NET_MODEL_TYPES = QWEN4_MODEL_TYPES | {"qwen3_5_text", "qwen3_5_moe_text"}
PREFIX_SHARING_MODEL_TYPES = (
    FUSED_MODEL_TYPES
    | QWEN4_MODEL_TYPES
    | {"gemma", "gemma2", "gemma3_text", "gemma3n_text", "gemma4_text", "gemma4_unified_text", "vaultgemma"}
    | {"granite", "granite_swa", "granitemoe", "granitemoe_swa", "granitemoehybrid", "granitemoeshared"}
    | {"ministral", "ministral3", "mistral4", "mixtral", "phi", "phi3", "phimoe"}
    | {"glm4", "glm4_moe", "gpt_oss", "olmo3", "smollm3"}
)
"""Their tokens interact only in the layers that a backend computes. benchmarks/families.py checks each of them."""
UNIFORM_WINDOW_MODEL_TYPES = frozenset({"ministral3", "mistral", "mixtral", "phi3", "phimoe", "qwen3_moe"})
"""These apply `sliding_window` to every layer. The others apply it where `layer_types` says so."""


def find_prefix_sharing_obstacle(config: Any, context_tokens: int) -> str | None:
    """Return why the model with this text config cannot share prefixes, or None if it can."""
    model_type = config.model_type
    if model_type not in PREFIX_SHARING_MODEL_TYPES:
        return f"the model type `{model_type}` has no batched implementation"
    supported_layer_types = {"full_attention", "sliding_attention"}
    if model_type in DELTA_NET_MODEL_TYPES and config.hidden_act == "silu":
        supported_layer_types.add("linear_attention")
    if model_type in QWEN4_MODEL_TYPES:
        supported_layer_types.add("indexed_attention")
    if layer_types := set(getattr(config, "layer_types", None) or ()) - supported_layer_types:
        return f"its `{min(layer_types)}` layers have no batched implementation"
    if getattr(config, "use_bidirectional_attention", None) in (True, "all") or not getattr(config, "is_causal", True):
        return "its attention is bidirectional"
    if model_type == "mistral4" and config.v_head_dim != config.qk_head_dim:
        return "its keys and values differ in size"
    rope = getattr(config, "rope_parameters", None) or {}
    for parameters in (rope, *(value for value in rope.values() if isinstance(value, dict))):  # by layer type
        rope_type = parameters.get("rope_type", "default")
        if "dynamic" in rope_type:
            return "its dynamic RoPE depends on the length of the whole sequence"
        is_switched = rope_type == "longrope" or (model_type == "phimoe" and rope_type != "default")
        if is_switched and context_tokens > (limit := parameters["original_max_position_embeddings"]):
            return f"its RoPE changes for sequences above {limit} tokens; set `agent.context_tokens` to at most {limit}"
    return None


def find_cuda_graph_obstacle(config: Any) -> str | None:
    """Return why a model that shares prefixes cannot use the Triton backend, or None if it can."""
    if config.model_type in QWEN4_MODEL_TYPES:
        return "its sparse attention has no Triton kernel"
    if config.model_type == "phimoe":
        return "its rotary embedding is computed on the host"
    return None


def get_text_model(model: Any) -> Any:
    """Return the module that contains the decoder layers. A multimodal model has encoders beside it."""
    return getattr(model.base_model, "language_model", model.base_model)
