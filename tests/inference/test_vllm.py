"""Sampling and weight synchronization against a fake vLLM server."""

import pytest

import searchtune
from searchtune import InputError, RunError
from searchtune.inference.policy import open_policy
from searchtune.inference.vllm import MAX_ATTEMPTS
from searchtune.models.client.pricing import BillingAccount
from searchtune.models.directory import ModelDirectory
from searchtune.settings.agent import AgentSettings
from searchtune.settings.runtime import RuntimeSettings
from searchtune.settings.services import SpendingSettings
from searchtune.training.trainer import LocalTrainer
from tests.support.commands import read_jsonl
from tests.support.models import load_causal_lm, make_model, sample_all
from tests.support.training import HashGrader, make_release_model, run_toy_rl


def make_runtime_options(*servers, **runtime):
    return {"runtime": {"device": "cpu", "precision": "fp32", "vllm": [server.address for server in servers]} | runtime}


def get_request_paths(server):
    return [path for path, _ in server.requests]


def open_sampler(model_directory, server):
    runtime = RuntimeSettings(vllm=server.address)
    account = BillingAccount.from_settings(SpendingSettings(), model_directory)
    return open_policy(ModelDirectory.find(model_directory), AgentSettings(), runtime, 1.0, account).sampler


@pytest.mark.parametrize("rank", [None, 4], ids=["full", "lora"])
def test_servers_receive_weight_updates_and_share_the_gpu(toy, tmp_path, vllm, rank):
    servers = [vllm(toy.base if rank is None else toy.model / "model") for _ in range(2)]
    for steps in (2, 3):
        model = run_toy_rl(
            toy,
            tmp_path / "rl",
            steps=steps,
            lora={"rank": rank},
            warmup_steps=0,
            **make_runtime_options(*servers, share_gpu=True),
        )
    metrics = read_jsonl(tmp_path / "rl" / "metrics.jsonl")
    assert all(row["sampler_kl"] < 1e-7 < row["grad_norm"] for row in metrics)
    assert all(
        server.is_sleeping and not server.adapters and get_request_paths(server).count("/v1/completions") > 60
        for server in servers
    )
    assert not (tmp_path / "rl" / "sampler").exists()

    models = {"base": toy.base, "rl": model, "sft": toy.model}
    options = {"temperature": 0, "limit": 2, "agent": {"max_tokens": 60}, "keep_trained": True}
    results = [
        searchtune.evaluate(models, toy.tasks, toy.index, tmp_path / name, **options, **runtime_options)["results"]
        for name, runtime_options in (
            ("served", make_runtime_options(*servers, share_gpu=True)),
            ("local", make_runtime_options()),
        )
    ]
    for result in results[0] + results[1]:
        del result["measures"]["seconds"]
    assert results[0] == results[1]


def test_a_server_without_dev_mode_serves_adapters_and_nothing_else(toy, tmp_path, vllm):
    server = vllm(toy.model / "model", dev=False)
    run_toy_rl(toy, tmp_path / "lora", steps=1, lora={"rank": 2}, **make_runtime_options(server))
    with pytest.raises(InputError, match="VLLM_SERVER_DEV_MODE=1"):
        run_toy_rl(toy, tmp_path / "full", **make_runtime_options(server))
    with pytest.raises(InputError, match="can load other weights only"):
        searchtune.ask("Colour 1?", toy.base, toy.index, **make_runtime_options(server))
    with pytest.raises(InputError, match="--enable-lora"):
        run_toy_rl(
            toy, tmp_path / "none", lora={"rank": 2}, **make_runtime_options(vllm(toy.model / "model", lora=False))
        )
    with pytest.raises(InputError, match=r"0\.36 or later"):
        run_toy_rl(toy, tmp_path / "old", **make_runtime_options(vllm(toy.base, version="0.11.2+cu128")))


@pytest.mark.parametrize(
    ("options", "flag"), [({"sleep_mode": False}, "--enable-sleep-mode"), ({"dev": False}, "VLLM_SERVER_DEV_MODE=1")]
)
def test_sharing_a_gpu_requires_sleep_mode(toy, tmp_path, vllm, options, flag):
    server = vllm(toy.model / "model", **options)
    with pytest.raises(InputError, match=flag):
        run_toy_rl(toy, tmp_path, lora={"rank": 2}, **make_runtime_options(server, share_gpu=True))


def test_text_only_weights_require_language_model_only_and_a_failed_reload_resumes(tmp_path, vllm):
    base = make_release_model(tmp_path / "base", "qwen3_5")
    LocalTrainer(load_causal_lm(base)).save_model(tmp_path / "trained")
    server = vllm(base, language_model_only=False)
    with pytest.raises(RunError, match="start the server with --language-model-only"):
        open_sampler(tmp_path / "trained", server)
    assert get_request_paths(server)[-3:] == ["/pause", "/collective_rpc", "/resume"]
    assert (server.is_paused, server.weight_version) == (False, "changing")
    assert sample_all(open_sampler(tmp_path / "trained", vllm(base)), [[1, 2]], max_tokens=1)[0].ids


@pytest.mark.parametrize("rank", [None, 4], ids=["full", "lora"])
@pytest.mark.parametrize(
    ("limit", "message"), [(0.01, "disagrees with the trainer"), (1e9, "weight update not applied")]
)
def test_a_server_that_ignores_an_update_stops_the_run(toy, tmp_path, vllm, rank, limit, message):
    runtime_options = make_runtime_options(vllm(toy.model / "model", ignores_weights=True), max_sampler_gap=limit)
    with pytest.raises(RunError, match=message):
        run_toy_rl(toy, tmp_path, steps=3, learning_rate=2e-2, warmup_steps=0, lora={"rank": rank}, **runtime_options)
    assert len(read_jsonl(tmp_path / "metrics.jsonl")) == 1


def test_nondefault_temperature_requires_processed_logprobs(toy, tmp_path, vllm):
    with pytest.raises(InputError, match="--logprobs-mode processed_logprobs"):
        run_toy_rl(toy, tmp_path / "raw", temperature=0.9, **make_runtime_options(vllm(toy.base)))
    run_toy_rl(
        toy, tmp_path / "processed", steps=1, temperature=0.9, **make_runtime_options(vllm(toy.base, processed=True))
    )
    assert read_jsonl(tmp_path / "processed" / "metrics.jsonl")[0]["sampler_kl"] < 1e-7


def test_routes_come_from_the_server(toy, tmp_path, vllm):
    base = make_release_model(tmp_path / "base", "qwen3_moe")
    server = vllm(base)
    options = {
        "steps": 1,
        "prompts": 1,
        "grader": HashGrader(),
        "agent": {"max_tokens": 20},
        "loss": {"replay_routing": True},
    }
    searchtune.rl(base, toy.tasks, toy.index, tmp_path / "rl", **options, **make_runtime_options(server))
    assert read_jsonl(tmp_path / "rl" / "metrics.jsonl")[0]["sampler_kl"] < 1e-7
    assert any("routed_experts_prompt_start" in (body or {}) for _, body in server.requests)


def test_transient_errors_are_retried_and_permanent_errors_stop_the_run(tiny, vllm):
    server = vllm(tiny)
    sampler = open_sampler(tiny, server)
    expected = sample_all(sampler, [[1, 2]])
    server.queued_responses = [(503, "busy"), (None, None)]
    assert sample_all(sampler, [[1, 2]]) == expected
    server.queued_responses = [(200, {"choices": [{"finish_reason": "abort", "token_ids": []}]})]
    assert sample_all(sampler, [[1, 2]])[0].ids
    invalid_responses = {
        "lacks the token ids": [(200, {"choices": [{"finish_reason": "stop", "text": "x"}]})],
        "with 500": [(500, "")] * MAX_ATTEMPTS,
    }
    for message, responses in invalid_responses.items():
        server.queued_responses = responses
        with pytest.raises(RunError, match=message):
            sample_all(sampler, [[1, 2]])


def test_a_restarted_server_is_not_sampled_from(toy, vllm):
    server = vllm(toy.base)
    sampler = open_sampler(toy.model, server)
    server.restart()
    with pytest.raises(RunError, match="it was restarted"):
        sample_all(sampler, [[1, 2]])


def test_ids_beyond_the_tokenizer_are_resampled(tmp_path, vllm):
    server = vllm(make_model(tmp_path, padding_id_count=20))
    sampler = open_sampler(tmp_path, server)
    completions = sample_all(sampler, [[1, 2]] * 40, max_tokens=3)
    assert get_request_paths(server).count("/v1/completions") > 40
    assert (
        max(token for completion in completions for token in completion.ids) < server.base_model.config.vocab_size - 20
    )


def test_the_key_is_sent_and_never_written(toy, tmp_path, vllm, monkeypatch):
    runtime_options = make_runtime_options(vllm(toy.base, key="sk-very-secret"))
    with pytest.raises(InputError, match="VLLM_API_KEY"):
        run_toy_rl(toy, tmp_path, **runtime_options)
    monkeypatch.setenv("VLLM_API_KEY", "sk-very-secret")
    run_toy_rl(toy, tmp_path, steps=1, **runtime_options)
    assert not any(b"very-secret" in file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())
    with pytest.raises(InputError, match=r"runtime\.vllm"):
        run_toy_rl(toy, tmp_path, runtime={"vllm": "http://me:secret@127.0.0.1:1"})
