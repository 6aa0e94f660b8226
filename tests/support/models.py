"""Builders and loaders of tiny random models and their tokenizer, and reference results from transformers."""

import asyncio
import json
from copy import deepcopy

import torch
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForImageTextToText, PreTrainedTokenizerFast

from searchtune.agent.tools.search import build_search_schema
from searchtune.inference.engine import InferenceEngine
from searchtune.models.causal_lm import CausalLM
from searchtune.models.device import DeviceContext
from searchtune.models.directory import ModelDirectory
from searchtune.models.weights import get_language_model_class
from searchtune.settings.agent import AgentSettings
from searchtune.settings.runtime import RuntimeSettings
from searchtune.settings.training import TrainSettings
from searchtune.types import SampleRequest
from tests.support.chat_templates import read_chat_template
from tests.support.family_configs import FAMILY_CONFIGS, VISION_CONFIGS

TOOLS = [build_search_schema(AgentSettings())]
CONTROL_TOKENS = ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>", "<think>", "</think>"]
FAMILIES = ["llama", "mistral", "olmo2", "qwen2", "qwen3", "qwen3_moe", "qwen3_5", "qwen3_5_moe"]


def format_search_call(query):
    return "<tool_call>\n" + json.dumps({"name": "search_web", "arguments": {"query": query}}) + "\n</tool_call>"


def make_tokenizer(template_name="smollm2", special=("<|endoftext|>", "<|im_start|>", "<|im_end|>"), **tokens):
    """Byte-level BPE with Qwen's control tokens. Its pad token is its end-of-turn token."""
    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer, bpe.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    text = [
        json.dumps(TOOLS),
        format_search_call("colour"),
        AgentSettings().format_system_prompt(2),
        "hello",
        "Answer: red Answer: blue assistant",
    ]
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    bpe.train_from_iterator(text, trainers.BpeTrainer(vocab_size=500, initial_alphabet=alphabet, show_progress=False))
    bpe.add_special_tokens(list(special))
    bpe.add_tokens([AddedToken(token, normalized=False) for token in CONTROL_TOKENS])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=bpe, eos_token=special[-1], pad_token=special[-1], **tokens)
    tokenizer.chat_template = template_name and read_chat_template(template_name)
    return tokenizer


def make_model(directory, family="llama", padding_id_count=0, tokenizer=None, perturb_vectors=False, **config):
    """The families of `VISION_CONFIGS` are vision-language models, as released."""
    tokenizer = tokenizer or make_tokenizer()
    sizes = {
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "head_dim": 8,
        "initializer_range": 0.1,
    }
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": len(tokenizer) + padding_id_count}
    sizes |= {"bos_token_id": None, "eos_token_id": None, "pad_token_id": None, "max_position_embeddings": 2048}
    torch.manual_seed(0)
    if family in VISION_CONFIGS:
        text_type = "ministral3" if family == "mistral3" else f"{family}_text"
        text_config = deepcopy(sizes | FAMILY_CONFIGS[text_type] | config | {"model_type": text_type})
        if family == "gemma4":  # replaces image tokens with the pad token
            text_config["pad_token_id"] = tokenizer.pad_token_id
        multimodal_config = AutoConfig.for_model(
            family,
            text_config=text_config,
            vision_config=VISION_CONFIGS[family] | {"out_hidden_size": text_config["hidden_size"]},
            tie_word_embeddings=config.get("tie_word_embeddings", False),
        )
        model = AutoModelForImageTextToText.from_config(multimodal_config)
    else:
        text_config = AutoConfig.for_model(family, **deepcopy(sizes | FAMILY_CONFIGS.get(family, {}) | config))
        model = get_language_model_class(text_config).from_config(text_config)
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):  # with the default initialization, the state decays within two tokens
            weight.data.uniform_(-5, -1)
        elif perturb_vectors and (weight.ndim == 1 or not weight.any()):
            weight.data += 0.2 * torch.randn_like(weight)
    model.save_pretrained(directory)
    tokenizer.save_pretrained(directory)
    return directory


def load_causal_lm(directory, agent=None, trainable=True, lora=None, **runtime):
    device_context = DeviceContext.from_settings(RuntimeSettings(**{"device": "cpu", "precision": "fp32"} | runtime))
    training = TrainSettings(lora={"rank": lora}) if trainable else None
    return CausalLM(ModelDirectory.find(directory), agent or AgentSettings(), device_context, training)


def make_adapter(base_directory, directory):
    """Save an adapter with random weights, since a newly initialized one has no effect."""
    causal_lm = load_causal_lm(base_directory, lora=2)
    torch.manual_seed(1)
    adapter_weights = {
        name: torch.randn_like(weight) / 30
        for name, weight in causal_lm.model.named_parameters()
        if weight.requires_grad
    }
    causal_lm.weights.save_pretrained(directory, adapter_weights)
    return directory


def load_reference_model(directory, dtype=torch.float32):
    """Load the model with transformers and peft only."""
    adapter_config_file = directory / "adapter_config.json"
    base = (
        json.loads(adapter_config_file.read_text())["base_model_name_or_path"]
        if adapter_config_file.exists()
        else directory
    )
    model_class = get_language_model_class(AutoConfig.from_pretrained(base))
    model = model_class.from_pretrained(base, attn_implementation="eager", dtype=dtype)
    if adapter_config_file.exists():
        from peft import PeftModel

        return (
            PeftModel.from_pretrained(model, directory, is_trainable=True, torch_device="cpu").get_base_model().eval()
        )
    return model


def compute_reference_logprobs(model, prompt, completion_ids, temperature=1.0):
    with torch.no_grad():
        logits = model(input_ids=torch.tensor([prompt + completion_ids])).logits[0, len(prompt) - 1 : -1]
    return (logits / temperature).log_softmax(-1)[range(len(completion_ids)), completion_ids].tolist()


def make_engine(causal_lm, triton=False, **options):
    """With `triton`, use the CUDA runner. Without a GPU, Triton's interpreter runs its kernels."""
    engine = InferenceEngine(causal_lm, **options)
    if triton:
        from searchtune.inference.cuda_graphs import GraphRunner

        engine.runner = GraphRunner(causal_lm, engine.max_sequences, options.get("record_routes", False))
    return engine


def sample_all(sampler, prompts, max_tokens=12, temperature=1.0, draft_token_ids=()):
    async def sample_concurrently():
        requests = (
            SampleRequest(ids, max_tokens, temperature, seed, draft_token_ids) for seed, ids in enumerate(prompts)
        )
        return await asyncio.gather(*map(sampler.sample, requests))

    return asyncio.run(sample_concurrently())
