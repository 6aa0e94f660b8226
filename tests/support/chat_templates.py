"""Small tokenizers for the chat templates that trl ships, with each family's control tokens.

The vocabularies are not the released ones. Control tokens are the strings of the template that match `_CONTROL_TOKEN`;
`_FAMILIES` gives what a template does not show: the BOS and EOS tokens, and the stop tokens of generation_config.json.
"""

# ruff: noqa: RUF001 (DeepSeek's tokens contain fullwidth bars)

import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

TEMPLATE_DIRECTORY = Path(find_spec("trl").origin).parent / "chat_templates"
TEMPLATE_NAMES = sorted(path.stem for path in TEMPLATE_DIRECTORY.glob("*.jinja") if not path.stem.endswith("_training"))

_CONTROL_TOKEN = re.compile(
    r'<\|"\|>|<\|[\w/]+\|?>|<\w+\|>|<｜[\w▁]+｜>|｜DSML｜|\[/?(?:[A-Z_]{4,}|gMASK)\]|<(?:sop|(?:start|end)_of_\w+)>'
    r"|</?(?:think|tool_call|tool_response|arg_key|arg_value|function_calls|functions|assistant)>"
)
# Released tokenizers add these without the `special` flag, so that they remain in decoded text.
_NON_SPECIAL_TOKEN = re.compile(
    r"</?[a-z]+(?:_(?:calls?|response|key|value))?>|<｜(?!begin|end)[\w▁]+｜>|｜DSML｜|<\|\w+_RESPONSE\|>"
)
# By name prefix, the first match: BOS, EOS, other stop tokens, and strings that the released tokenizer splits.
_FAMILIES = {
    "cohere": ("<BOS_TOKEN>", "<|END_OF_TURN_TOKEN|>", [], []),
    "deepseek": ("<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>", [], []),
    "diffusion_gemma": ("<bos>", "<eos>", ["<turn|>", "<|tool_response>"], []),
    "gemma4": ("<bos>", "<eos>", ["<turn|>", "<|tool_response>"], []),
    "gemma": ("<bos>", "<eos>", ["<end_of_turn>"], []),
    "glm": (None, "<|endoftext|>", ["<|user|>", "<|observation|>"], []),
    "gptoss": ("<|startoftext|>", "<|return|>", ["<|endoftext|>", "<|call|>"], ["<|final|>"]),
    "idefics2": ("<s>", "</s>", ["<end_of_utterance>"], []),
    "idefics3": ("<|begin_of_text|>", "<|end_of_text|>", ["<end_of_utterance>"], []),
    "inkling": (None, "<|content_model_end_sampling|>", [], []),
    "laguna": ("〈|EOS|〉", "〈|EOS|〉", ["</assistant>"], ["<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"]),
    "lfm": ("<|startoftext|>", "<|im_end|>", [], []),
    "llama": ("<|begin_of_text|>", "<|eot_id|>", ["<|end_of_text|>", "<|eom_id|>"], []),
    "llava": ("<s>", "</s>", [], ["[INST]", "[/INST]"]),
    "minicpm5": ("<s>", "</s>", ["<|im_end|>"], []),
    "mistral": ("<s>", "</s>", [], []),
    "muse": ("<|begin_of_text|>", "<|end_of_text|>", ["<|eot|>"], []),
    "olmo": ("<|endoftext|>", "<|endoftext|>", ["<|im_end|>"], ["<think>", "</think>"]),
    "phi3": ("<s>", "<|endoftext|>", ["<|end|>", "<|assistant|>"], []),
    "phi4_mini": ("<|endoftext|>", "<|endoftext|>", ["<|end|>"], []),
    "smolvlm": ("<|im_start|>", "<end_of_utterance>", [], []),
    "tinyllama": ("<s>", "</s>", [], ["<|assistant|>", "<|system|>", "<|user|>"]),
    "": (None, "<|im_end|>", [], []),
}


def read_chat_template(name):
    """Return a released model's chat template from the trl package."""
    return (TEMPLATE_DIRECTORY / f"{name}.jinja").read_text()


def make_template_tokenizer(name):
    """Return a byte-level BPE tokenizer with the template `name` and its control tokens."""
    template = read_chat_template(name)
    bos_token, eos_token, stop_tokens, split_strings = _get_family(name)
    tokens = {*_CONTROL_TOKEN.findall(template), bos_token, eos_token, *stop_tokens} - {None, *split_strings}
    bpe = Tokenizer.from_str(_train_bpe())
    bpe.add_tokens(
        [
            AddedToken(
                token,
                normalized=False,
                special=token in (bos_token, "<eos>", "</s>", "<sop>", *stop_tokens)
                or not _NON_SPECIAL_TOKEN.fullmatch(token),
            )
            for token in sorted(tokens)
        ]
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=bpe, bos_token=bos_token, eos_token=eos_token, pad_token=eos_token, chat_template=template
    )


def get_stop_ids(name, tokenizer):
    """Return the `eos_token_id` list of the family's generation_config.json."""
    return tokenizer.convert_tokens_to_ids([tokenizer.eos_token, *_get_family(name)[2]])


def _get_family(name):
    return next(family for prefix, family in _FAMILIES.items() if name.startswith(prefix))


@cache
def _train_bpe():
    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer, bpe.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    text = [read_chat_template("qwen3_5_think"), "search_web query Answer: Paris is the capital of France"]
    bpe.train_from_iterator(text, trainers.BpeTrainer(vocab_size=600, initial_alphabet=alphabet, show_progress=False))
    return bpe.to_str()
