"""GPU memory checks, with the shapes of Qwen2.5-3B and faked device properties."""

from shutil import copytree
from types import SimpleNamespace

import pytest
import torch
from transformers import Qwen2Config

import searchtune
from searchtune import InputError
from searchtune.commands.launch import check_runtime_support
from searchtune.models.directory import ModelDirectory
from searchtune.settings.training import RlSettings
from tests.support.recipes import RECIPES


@pytest.fixture(scope="module")
def model_3b(toy, tmp_path_factory):
    """The checks read no weights, so the toy model's files only need another config."""
    directory = copytree(toy.base, tmp_path_factory.mktemp("memory") / "3b")
    Qwen2Config(
        vocab_size=151936,
        hidden_size=2048,
        intermediate_size=11008,
        num_hidden_layers=36,
        num_attention_heads=16,
        num_key_value_heads=2,
        tie_word_embeddings=True,
    ).save_pretrained(directory)
    return directory


@pytest.fixture
def set_gpus(monkeypatch):
    def fake_devices(*gigabytes):
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(gigabytes))
        monkeypatch.setattr(torch.cuda, "set_device", lambda index: None)
        monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: True)
        monkeypatch.setattr(
            torch.cuda, "get_device_properties", lambda index: SimpleNamespace(total_memory=gigabytes[index] * 1e9)
        )

    return fake_devices


@pytest.fixture
def find_problems(toy, model_3b):
    def run_search_r1_dry_run(ranks=1, **runtime):
        overrides = {"model": model_3b, "data.search": toy.index, "data.train": toy.tasks, "data.test": toy.tasks}
        overrides |= {f"runtime.{name}": value for name, value in runtime.items()}
        return searchtune.dry_run(RECIPES / "search-r1.toml", overrides, ranks)["problems"]

    return run_search_r1_dry_run


@pytest.mark.parametrize(("gigabytes", "ranks"), [((), 1), ((80,), 1), ((40,) * 8, 8)])
def test_the_search_r1_recipe_fits_its_documented_gpus(set_gpus, find_problems, gigabytes, ranks):
    set_gpus(*gigabytes)
    assert find_problems(ranks) == []


@pytest.mark.parametrize(("gigabytes", "ranks", "advice"), [((48,), 1, "lora.rank"), ((80, 24), 2, "runtime.vllm")])
def test_a_dry_run_refuses_a_recipe_that_exceeds_the_smallest_gpu(set_gpus, find_problems, gigabytes, ranks, advice):
    set_gpus(*gigabytes)
    [problem] = find_problems(ranks)
    assert f"on a GPU that has {min(gigabytes)} GB" in problem
    assert advice in problem


def test_a_dry_run_adds_the_memory_of_a_server_that_shares_the_gpu(toy, vllm, set_gpus, find_problems):
    large_server, small_server = (vllm(toy.base, gpu_memory_utilization=fraction) for fraction in (0.6, 0.3))
    set_gpus(80)
    [problem] = find_problems(vllm=large_server.address, share_gpu=True)
    assert "with 49 GB for the trainer and 48 GB for vLLM, needs 97 GB" in problem
    assert find_problems(vllm=small_server.address, share_gpu=True) == []


def test_rl_under_torchrun_refuses_a_model_whose_copy_exceeds_a_gpu(model_3b, set_gpus, monkeypatch):
    for name, value in {"WORLD_SIZE": "8", "LOCAL_RANK": "0"}.items():
        monkeypatch.setenv(name, value)
    model_directory, settings = ModelDirectory.find(model_3b), RlSettings()
    set_gpus(*[12] * 8)
    check_runtime_support(model_directory, settings)
    set_gpus(*[8] * 8)
    with pytest.raises(InputError, match=r"needs 11 GB .* unsharded copy .* `runtime\.vllm`"):
        check_runtime_support(model_directory, settings)
