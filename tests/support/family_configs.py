"""Tiny configs that enable each family's distinctive features. Windows and budgets are shorter than test prompts."""

WINDOW = {"sliding_window": 5}
ALTERNATING_WINDOW = WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
MOE_CONFIG = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
LOCAL_MOE = {"num_local_experts": 4, "num_experts_per_tok": 2}
HYBRID_CONFIG = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 4,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
GEMMA2 = ALTERNATING_WINDOW | {
    "attn_logit_softcapping": 0.7,
    "final_logit_softcapping": 2.0,
    "query_pre_attn_scalar": 2,
}
SHARED_KV = WINDOW | {
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_kv_shared_layers": 2,
    "final_logit_softcapping": 2.0,
}
PER_LAYER_INPUT = {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 1024}
GEMMA4 = SHARED_KV | {"global_head_dim": 16, "num_global_key_value_heads": 1, "attention_k_eq_v": True}
GRANITE = {"logits_scaling": 2.0, "attention_multiplier": 0.5, "embedding_multiplier": 3.0, "residual_multiplier": 0.7}
GRANITE_SHARED = GRANITE | LOCAL_MOE | {"shared_intermediate_size": 16}
# With few indexer heads, the ReLU makes scores tie at 0, and the selection among ties is unspecified.
QWEN4 = HYBRID_CONFIG | {"hc_count": 2, "hc_lowrank": 8, "output_gate_type": "sigmoid", "indexer_n_heads": 32}
QWEN4 |= {"indexer_kv_heads": 1, "indexer_head_dim": 8, "indexer_budget": 8, "indexer_compress_ratio": 4}
QWEN4_MOE = QWEN4 | MOE_CONFIG | {"shared_expert_intermediate_size": 16, "eos_token_id": 4, "split_ngram_parts": 2}
QWEN4_MOE |= {"ple_layer_ids": [1], "ple_embed_dim": 16, "heads_per_ngram": 2, "ngram_vocab_size_base": 50}
YARN = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 32.0, "original_max_position_embeddings": 64}
POSITION_SCALING = {"rope_parameters": YARN | {"llama_4_scaling_beta": 0.5}}
LONG_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.5] * 4, "long_factor": [4.0] * 4}

FAMILY_CONFIGS = {
    "gemma2": GEMMA2,
    "gemma3_text": ALTERNATING_WINDOW,
    "gemma3n_text": SHARED_KV
    | PER_LAYER_INPUT
    | {"laurel_rank": 4, "activation_sparsity_pattern": [0.5, 0.0, 0.0, 0.0]},
    "gemma4_text": GEMMA4
    | PER_LAYER_INPUT
    | {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16},
    "gemma4_unified_text": GEMMA4,
    "glm4_moe": {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "gpt_oss": ALTERNATING_WINDOW | LOCAL_MOE | {"swiglu_limit": 0.8},
    "granite": GRANITE,
    "granite_swa": GRANITE | ALTERNATING_WINDOW,
    "granitemoe": GRANITE | LOCAL_MOE,
    "granitemoe_swa": GRANITE | LOCAL_MOE | ALTERNATING_WINDOW,
    "granitemoehybrid": GRANITE_SHARED | {"layer_types": ["full_attention"] * 2, "mamba_n_heads": 4},
    "granitemoeshared": GRANITE_SHARED,
    "ministral": ALTERNATING_WINDOW,
    "ministral3": WINDOW | POSITION_SCALING,
    "mistral": WINDOW,
    "mistral4": {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "num_key_value_heads": 4}
    | {"q_lora_rank": 8, "kv_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 8},
    "mixtral": WINDOW | LOCAL_MOE,
    "olmo3": ALTERNATING_WINDOW,
    "phi3": WINDOW | {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 2048},
    "phimoe": WINDOW | LOCAL_MOE,
    "qwen3_moe": MOE_CONFIG,
    "qwen3_5_text": HYBRID_CONFIG,
    "qwen3_5_moe_text": HYBRID_CONFIG | MOE_CONFIG | {"shared_expert_intermediate_size": 16},
    "qwen4_text": QWEN4,
    "qwen4_moe_text": QWEN4_MOE,
    "qwen4_exp_text": QWEN4_MOE,
    "smollm3": {"no_rope_layers": [1, 0]},
    "vaultgemma": GEMMA2,
}

_ENCODER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN_ENCODER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
VISION_CONFIGS = {
    "gemma3": _ENCODER | {"image_size": 32, "patch_size": 2},
    "gemma4": _ENCODER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 16},
    "mistral3": _ENCODER | {"model_type": "pixtral", "head_dim": 8, "image_size": 32},
} | dict.fromkeys(("qwen3_5", "qwen3_5_moe", "qwen4", "qwen4_moe", "qwen4_exp"), _QWEN_ENCODER)
"""These families are released as vision-language models."""
