"""Writes one small example of each stored format, which test_stored.py opens.

    python tests/stored/make.py NAME

Never regenerate a released version's directory: add a new one when a format changes.
"""

import asyncio
import json
import os
import shutil
import sys
from pathlib import Path
from unittest import mock

sys.path.insert(0, str(Path(__file__).parents[2]))

import searchtune
from searchtune.agent.loop import LAST_TURN_NOTICE
from searchtune.commands.loaders.search import open_search
from searchtune.models.client import Client
from searchtune.models.client.protocol import ChatRequest, Reply
from searchtune.models.directory import ModelDirectory
from searchtune.search.web.page_reader import PageReader, WebPage
from searchtune.types import Turn, Usage
from searchtune.utils.cache import Cache
from searchtune.utils.spending import SpendingLedger
from tests.support.commands import write_rows
from tests.support.fake_search import CONTRACTS, FakeSearchServer
from tests.support.models import format_search_call, make_adapter, make_model

CPU = {"device": "cpu", "precision": "fp32"}
RL = {"prompts": 2, "group_size": 4, "learning_rate": 2e-3, "holdout": 0, "runtime": CPU}
REQUEST = ChatRequest([{"role": "user", "content": "Colour?"}], 8, 0, 0)
QUESTIONS = [f"Colour {number}?" for number in range(6)]


class FixedResultSearch:
    """A search backend with one fixed result, independent of the index format."""

    name = "colours"

    async def search(self, query, count):
        return [searchtune.SearchResult("p", "colour", "red")]


class FakePaidModel:
    """A paid model that always returns `text`."""

    identity = "paid"

    def __init__(self, text):
        self._text = text

    async def complete(self, request):
        return Reply(Turn(self._text), Usage(10, 1), 0.25)


def request_cached_reply(text):
    return asyncio.run(Client("paid", FakePaidModel(text), Cache(Path("ledger")), 8).reply(REQUEST))


def write_datasets():
    scratch_directory = Path("scratch")
    scratch_directory.mkdir()
    tasks = [{"question": question, "answers": ["red"], "gold_ids": ["p"]} for question in QUESTIONS]
    conversations = [
        {
            "messages": [
                {"role": "user", "content": question},
                {"role": "assistant", "content": format_search_call("colour")},
                {"role": "tool", "content": result},
                {"role": "assistant", "content": f"Answer: {color}"},
            ],
            "budget": budget,
        }
        for question in QUESTIONS
        for budget, result in ((1, f"colour: red\n{LAST_TURN_NOTICE}"), (2, "colour: red"))
        for color in ("red", "blue")
    ]
    pairs = [{"prompt": question, "chosen": "Answer: red", "rejected": "Answer: blue"} for question in QUESTIONS]
    for name, rows in {"tasks": tasks, "conversations": conversations, "pairs": pairs}.items():
        searchtune.import_data(write_rows(scratch_directory / f"{name}.jsonl", rows), f"{name}.jsonl", kind=name)
    write_rows(Path("passages.jsonl"), [{"id": "p", "title": "colour", "text": "red"}])


def write_models():
    """The policy searches once, then answers red or blue at random. Red is correct."""
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
    base_model = make_model(Path("scratch/base"), tie_word_embeddings=True, **sizes)
    agent = {"budget": 2, "max_tokens": 60, "system_prompt": "Go."}
    schedule = {"steps": 300, "batch_size": 8, "learning_rate": 2e-2, "decay_steps": 300, "checkpoint_every": 300}
    shutil.move(
        searchtune.sft(base_model, "conversations.jsonl", "scratch/sft", agent=agent, runtime=CPU, **schedule), "model"
    )

    adapter_config_file = make_adapter(Path("model"), Path("adapter")) / "adapter_config.json"
    adapter_config_file.write_text(
        json.dumps(json.loads(adapter_config_file.read_text()) | {"base_model_name_or_path": "model"})
    )
    base_directory = ModelDirectory(Path("model"))
    ModelDirectory(Path("adapter")).save_agent_settings(
        base_directory.load_agent_settings(), base_weights=base_directory.compute_fingerprint()
    )
    for name in ("tokenizer.json", "tokenizer_config.json"):  # the base model has them
        Path("adapter", name).unlink()

    searchtune.rl("model", "tasks.jsonl", FixedResultSearch(), "rl", steps=2, **RL)
    searchtune.train_preference("model", "pairs.jsonl", "preference", steps=8, learning_rate=1e-2, runtime=CPU)
    searchtune.evaluate("model", "tasks.jsonl", FixedResultSearch(), "eval", keep_trained=True, runtime=CPU)
    for redundant_directory in ("rl/model", "preference/checkpoints"):
        shutil.rmtree(redundant_directory)


def write_ledger_and_cache():
    async def record_charge():
        async with SpendingLedger(Path("ledger")).track_request("paid", 1.0) as charge:
            charge.dollars = 0.25
            charge.input_tokens = 10
            charge.output_tokens = 1

    asyncio.run(record_charge())
    request_cached_reply("red")


def write_search_cache():
    """The server URL is part of the cache key, so it is saved in `search.toml`."""
    with FakeSearchServer(lambda request: CONTRACTS["searxng"].found) as server:
        config_file = Path("search.toml")
        config_file.write_text(f'provider = "searxng"\nurl = "{server.url}"\ncache = "web"\n')
        search = open_search(config_file)
        [result] = asyncio.run(search.search("capital", 3))
    with mock.patch.object(PageReader, "fetch_page", return_value=WebPage("All of it.", [result.url])):
        asyncio.run(search.page(result))
    config_file.write_text(f"{config_file.read_text()}offline = true\n")


def write_agent_manifest():
    shutil.move(searchtune.export("model", "scratch/exported") / "agent.json", "agent.json")


# These write into the working directory.
WRITERS = [write_datasets, write_models, write_ledger_and_cache, write_search_cache, write_agent_manifest]

if __name__ == "__main__":
    output_directory = Path(__file__).resolve().parent / sys.argv[1]
    output_directory.mkdir()
    os.chdir(output_directory)  # so that all saved paths are relative
    for write_files in WRITERS:
        write_files()
    shutil.rmtree("scratch")
    for pattern in ("report.html", ".*lock"):
        for file in Path().rglob(pattern):
            file.unlink()
