"""Short SFT and RL runs on the toy fixtures, and tiny models with the chat templates of released ones."""

from zlib import crc32

import searchtune
from searchtune import Grade
from tests.support.commands import read_jsonl
from tests.support.models import make_model, make_tokenizer

PERFORMANCE_METRICS = ("seconds", "sample_seconds", "tokens_per_second", "mfu", "peak_memory_gb")
LLAMA_TOKENS = ("<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>")
CHAT_TEMPLATES = {
    "llama": "llama3_1",
    "qwen2": "qwen2_5",
    "qwen3": "qwen3",
    "qwen3_moe": "qwen3_instruct_2507",
    "qwen3_5": "qwen3_5_think",
    "qwen3_5_moe": "qwen3_5_think",
}


def run_toy_rl(toy, output_directory, search=None, **settings):
    defaults = {"steps": 2, "prompts": 2, "group_size": 4, "learning_rate": 2e-3, "runtime": {"device": "cpu"}}
    return searchtune.rl(toy.model, toy.tasks, search or toy.index, output_directory, toy.tasks, **defaults | settings)


def run_toy_sft(toy, output_directory, **settings):
    defaults = {"steps": 2, "batch_size": 8, "learning_rate": 1e-3, "runtime": {"device": "cpu"}}
    return searchtune.sft(toy.base, toy.data, output_directory, **defaults | settings)


def read_run_outputs(output_directory):
    """Return a run's metrics (without timings and evaluations), rollouts and weights."""
    metrics = [
        {key: value for key, value in row.items() if not key.startswith(("eval", *PERFORMANCE_METRICS))}
        for row in read_jsonl(output_directory / "metrics.jsonl")
    ]
    return (
        metrics,
        read_jsonl(output_directory / "rollouts.jsonl"),
        (output_directory / "model" / "model.safetensors").read_bytes(),
    )


class HashGrader:
    """Grades by a hash of the response, since a random model would otherwise never get a reward."""

    name = "coin"

    async def grade(self, task, response):
        return Grade.CORRECT if crc32(response.encode()) % 2 else Grade.INCORRECT


def make_release_model(directory, family, **config):
    token_options = {"special": LLAMA_TOKENS, "bos_token": LLAMA_TOKENS[0]} if family == "llama" else {}
    tokenizer = make_tokenizer(CHAT_TEMPLATES[family], **token_options)
    make_model(
        directory,
        family,
        tokenizer=tokenizer,
        tie_word_embeddings="moe" not in family,
        eos_token_id=list(range(0, 400, 8)),
        **config,
    )
    return directory
