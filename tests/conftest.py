"""Global test configuration, and the model and server fixtures that many test modules share."""

import os
from types import SimpleNamespace

import pytest
import torch

if not torch.cuda.is_available():  # Triton reads this variable at import time
    os.environ.setdefault("TRITON_INTERPRET", "1")

from hypothesis import settings

import searchtune
from searchtune.agent.loop import LAST_TURN_NOTICE
from searchtune.inference import vllm as vllm_server
from searchtune.models.chat.renderer import ChatRenderer
from tests.support.commands import write_rows
from tests.support.fake_vllm import FakeVllm
from tests.support.models import format_search_call, make_model, make_tokenizer

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)  # the test models are too small to benefit from more threads
os.environ["OMP_NUM_THREADS"] = "1"  # idle OpenMP threads in subprocesses would busy-wait and slow other tests


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def chat():
    return ChatRenderer(make_tokenizer("qwen2_5"))


@pytest.fixture(scope="session")
def toy(tmp_path_factory):
    """A tiny model fine-tuned to search once, then answer red or blue at random. The gold answer is red."""
    directory = tmp_path_factory.mktemp("toy")
    passages = write_rows(directory / "passages.jsonl", [{"id": "p", "title": "colour", "text": "red"}])
    searchtune.index(passages, directory / "index")
    questions = [f"Colour {number}?" for number in range(6)]
    tasks = write_rows(
        directory / "tasks.jsonl", [{"question": question, "answers": ["red"]} for question in questions]
    )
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
        for question in questions
        for budget, result in ((1, f"colour: red\n{LAST_TURN_NOTICE}"), (2, "colour: red"))
        for color in ("red", "blue")
    ]
    data = write_rows(directory / "data.jsonl", conversations)
    base_model = make_model(directory / "base", tie_word_embeddings=True)
    agent = {"budget": 2, "max_tokens": 60, "system_prompt": "Go."}
    training_settings = {
        "steps": 100,
        "batch_size": 8,
        "learning_rate": 1e-2,
        "decay_steps": 100,
        "checkpoint_every": 100,
    }
    searchtune.sft(base_model, data, directory / "sft", agent=agent, runtime={"precision": "fp32"}, **training_settings)
    return SimpleNamespace(base=base_model, model=directory / "sft", index=directory / "index", tasks=tasks, data=data)


@pytest.fixture
def vllm(monkeypatch):
    """A factory of fake vLLM servers, which are closed after the test."""
    monkeypatch.setattr(vllm_server, "INITIAL_DELAY_SECONDS", 0.001)
    servers = []

    def start_server(model_directory, **options):
        servers.append(FakeVllm(model_directory, **options))
        return servers[-1]

    yield start_server
    for server in servers:
        server.close()
