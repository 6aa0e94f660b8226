"""Models with published sizes and random weights, so that a benchmark needs no download."""

import json
from importlib.util import find_spec
from pathlib import Path

_SMOLLM2 = {"model_type": "llama", "vocab_size": 49_152, "max_position_embeddings": 8192}
_QWEN3 = {"model_type": "qwen3", "vocab_size": 151_936, "head_dim": 128, "num_key_value_heads": 8}
_QWEN3_5 = {"model_type": "qwen3_5_text", "vocab_size": 248_320, "head_dim": 256, "linear_num_key_heads": 16}
_QWEN3_MOE = {"model_type": "qwen3_moe", "num_experts": 128, "moe_intermediate_size": 768, "norm_topk_prob": True}
_SIZE_FIELDS = ("num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads")
SHAPES = {
    name: family | dict(zip(_SIZE_FIELDS, sizes, strict=True)) | overrides
    for name, family, sizes, overrides in (
        ("smollm2-135m", _SMOLLM2, (30, 576, 1536, 9), {"num_key_value_heads": 3}),
        ("smollm2-360m", _SMOLLM2, (32, 960, 2560, 15), {"num_key_value_heads": 5}),
        ("qwen3-0.6b", _QWEN3, (28, 1024, 3072, 16), {}),
        ("qwen3-1.7b", _QWEN3, (28, 2048, 6144, 16), {}),
        ("qwen3-4b", _QWEN3, (36, 2560, 9728, 32), {}),
        ("qwen3.5-0.8b", _QWEN3_5, (24, 1024, 3584, 8), {"num_key_value_heads": 2, "linear_num_value_heads": 16}),
        ("qwen3-30b-a3b", _QWEN3 | _QWEN3_MOE, (48, 2048, 6144, 32), {"num_key_value_heads": 4}),
        ("qwen3.5-4b", _QWEN3_5, (32, 2560, 9216, 16), {"num_key_value_heads": 4, "linear_num_value_heads": 32}),
        ("toy", _QWEN3, (2, 32, 64, 2), {"num_key_value_heads": 1, "head_dim": 16, "vocab_size": 4096}),
        ("qwen3.5-2b", _QWEN3_5, (24, 2048, 6144, 8), {"num_key_value_heads": 2, "linear_num_value_heads": 16}),
    )
}


def add_shape_options(parser, default):
    parser.add_argument("--shape", choices=SHAPES, default=default, help="a model of these sizes, with random weights")
    parser.add_argument(
        "--layers", type=int, help="keep only this many layers, and the same fraction of the vocabulary"
    )


def make_model(options, texts):
    """Return the model's directory. The tokenizer is trained on `texts`, then padded to `vocab_size`."""
    import torch
    from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers
    from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

    shape = dict(SHAPES[options.shape])
    if options.layers:
        shape["vocab_size"] = shape["vocab_size"] * options.layers // shape["num_hidden_layers"]
        shape["num_hidden_layers"] = options.layers
    model_directory = options.out / f"{options.shape}-{shape['num_hidden_layers']}"
    if any(model_directory.glob("*.safetensors")):
        return model_directory

    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer, bpe.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    bpe.train_from_iterator(texts, trainers.BpeTrainer(vocab_size=4000, initial_alphabet=alphabet, show_progress=False))
    special, tags = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"], ["tool_call", "tool_response", "think"]
    controls = [AddedToken(f"<{slash}{tag}>", normalized=False) for tag in tags for slash in ("", "/")]
    tokenizer_state = json.loads(bpe.to_str())
    fillers = range(bpe.get_vocab_size(), shape["vocab_size"] - len(special) - len(controls))
    tokenizer_state["model"]["vocab"] |= {f"filler{number}": number for number in fillers}
    bpe = Tokenizer.from_str(json.dumps(tokenizer_state))
    bpe.add_special_tokens(special)
    bpe.add_tokens(controls)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=bpe, eos_token="<|im_end|>", pad_token="<|endoftext|>")
    templates = Path(find_spec("trl").origin).parent / "chat_templates"
    tokenizer.chat_template = (templates / "qwen3_instruct_2507.jinja").read_text()
    tokenizer.save_pretrained(model_directory)

    torch.manual_seed(0)
    config = AutoConfig.for_model(**shape, tie_word_embeddings=True, eos_token_id=tokenizer.eos_token_id)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):  # a CPU takes minutes for a 4B model
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(model_directory)
    torch.cuda.empty_cache()
    return model_directory
