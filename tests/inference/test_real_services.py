"""Tests against real servers. Each runs only if its environment variable has the command that starts the server:

SEARCHTUNE_TEST_VLLM="vllm serve"     followed by the model directory and vLLM's flags
SEARCHTUNE_TEST_SKYRL=./serve.sh      followed by the model directory and a port
"""

import os
import shlex
import socket
import subprocess
import time
from contextlib import contextmanager, suppress

import httpx2
import pytest

import searchtune
from searchtune import InputError
from searchtune.inference.policy import open_policy
from searchtune.models.client.pricing import BillingAccount
from searchtune.models.directory import ModelDirectory
from searchtune.settings.agent import AgentSettings
from searchtune.settings.runtime import RuntimeSettings
from searchtune.settings.services import SpendingSettings
from tests.support.commands import read_jsonl
from tests.support.models import compute_reference_logprobs, load_reference_model, sample_all
from tests.support.training import HashGrader, make_release_model

VLLM, SKYRL = (shlex.split(os.environ.get(f"SEARCHTUNE_TEST_{name}", "")) for name in ("VLLM", "SKYRL"))
needs_vllm = pytest.mark.skipif(not VLLM, reason="SEARCHTUNE_TEST_VLLM is unset")
# The smallest sizes that the servers' kernels accept.
SIZES = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
}
ROPE = {
    "rope_type": "default",
    "rope_theta": 1e4,
    "partial_rotary_factor": 0.25,
    "mrope_section": [2, 1, 1],
    "mrope_interleaved": True,
}
DELTA_NET = {"linear_key_head_dim": 64, "linear_value_head_dim": 64, "rope_parameters": ROPE}
RL_OPTIONS = {
    "steps": 2,
    "prompts": 2,
    "group_size": 6,
    "holdout": 0,
    "grader": HashGrader(),
    "reward": {"length_weight": 0},
}
RL_OPTIONS |= {"agent": {"max_tokens": 12, "system_prompt": "Go."}, "learning_rate": 1e-2, "warmup_steps": 0}


@contextmanager
def run_server(command, health_path):
    """Start `command` with a port as its last argument, and yield its URL once `health_path` responds."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        port = listener.getsockname()[1]
    variables = {"VLLM_SERVER_DEV_MODE": "1", "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1"}
    server = subprocess.Popen([*map(str, command), str(port)], env=os.environ | variables)
    try:
        while server.poll() is None:
            with suppress(httpx2.TransportError):
                if httpx2.get(f"http://127.0.0.1:{port}{health_path}").is_success:
                    break
            time.sleep(1)
        assert server.poll() is None
        yield f"http://127.0.0.1:{port}"
    finally:
        server.terminate()
        server.wait(60)


def run_vllm(model_directory, *flags):
    return run_server(
        [*VLLM, model_directory, "--host", "127.0.0.1", "--max-model-len", 2048, *flags, "--port"], "/health"
    )


def assert_on_policy(output_directory, max_sampler_kl):
    assert all(
        row["sampler_kl"] < max_sampler_kl and row["grad_norm"]
        for row in read_jsonl(output_directory / "metrics.jsonl")
    )


@needs_vllm
def test_vllm_syncs_qwen3_5_weights_and_serves_the_export(toy, tmp_path):
    base = make_release_model(tmp_path / "base", "qwen3_5", **SIZES, **DELTA_NET, initializer_range=0.05)
    flags = ("--dtype", "bfloat16", "--language-model-only")
    with run_vllm(base, *flags, "--enable-lora") as address:
        for name, rank in (("lora", 8), ("full", None)):
            searchtune.rl(
                base,
                toy.tasks,
                toy.index,
                tmp_path / name,
                lora={"rank": rank},
                runtime={"vllm": address},
                **RL_OPTIONS,
            )
            assert_on_policy(tmp_path / name, 1e-3)
        with pytest.raises(InputError, match="processed_logprobs"):
            searchtune.rl(
                base, toy.tasks, toy.index, tmp_path / "hot", temperature=1.2, runtime={"vllm": address}, **RL_OPTIONS
            )
    exported = searchtune.export(tmp_path / "lora", tmp_path / "export")
    with run_vllm(exported, *flags) as address:
        account = BillingAccount.from_settings(SpendingSettings(), tmp_path)
        runtime = RuntimeSettings(vllm=address)
        sampler = open_policy(ModelDirectory.find(exported), AgentSettings(), runtime, 1.0, account).sampler
        [sampled] = sample_all(sampler, [[1, 2, 3]])
    trained, untrained = (
        compute_reference_logprobs(load_reference_model(directory), [1, 2, 3], sampled.ids)
        for directory in (tmp_path / "lora" / "model", base)
    )
    assert sampled.logprobs == pytest.approx(trained, abs=0.05)
    assert sampled.logprobs != pytest.approx(untrained, abs=0.05)


@needs_vllm
def test_vllm_reports_routes_and_tempered_log_probabilities(toy, tmp_path):
    base = make_release_model(tmp_path / "base", "qwen3_moe", **SIZES, moe_intermediate_size=32)
    flags = ("--dtype", "float32", "--enable-return-routed-experts", "--logprobs-mode", "processed_logprobs")
    with run_vllm(base, *flags) as address:
        options = {
            "temperature": 0.8,
            "loss": {"replay_routing": True},
            "runtime": {"vllm": address, "precision": "fp32"},
        }
        searchtune.rl(base, toy.tasks, toy.index, tmp_path / "rl", **RL_OPTIONS | options)
    assert_on_policy(tmp_path / "rl", 1e-6)


@pytest.mark.skipif(not SKYRL, reason="SEARCHTUNE_TEST_SKYRL is unset")
def test_the_tinker_sdk_trains_at_skyrl(toy, tmp_path, monkeypatch):
    """Each stage starts from the base model, since SkyRL 0.5 cannot load a state for SDK 0.43."""
    base = make_release_model(tmp_path / "base", "qwen3", **SIZES)
    runtime = {"learner": "tinker"}
    with run_server([*SKYRL, base], "/api/v1/healthz") as address:
        for name, value in {"BASE_URL": address, "API_KEY": "tml-dummy", "TELEMETRY": "0"}.items():
            monkeypatch.setenv(f"TINKER_{name}", value)
        options = {
            "steps": 3,
            "batch_size": 2,
            "learning_rate": 1e-2,
            "agent": RL_OPTIONS["agent"],
            "checkpoint_every": 1,
        }
        sft_model = searchtune.sft(base, toy.data, tmp_path / "sft", runtime=runtime, **options)
        losses = [row["loss"] for row in read_jsonl(tmp_path / "sft" / "metrics.jsonl")]
        assert losses[-1] < losses[0]
        assert searchtune.ask("Colour 1?", sft_model, toy.index).tokens.logprobs
        for name, loss in (("plain", {}), ("capped", {"ratio_cap": 2, "kl_weight": 0.1})):
            searchtune.rl(base, toy.tasks, toy.index, tmp_path / name, runtime=runtime, loss=loss, **RL_OPTIONS)
            assert_on_policy(tmp_path / name, 1e-3)
