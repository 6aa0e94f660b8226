"""FSDP training and data-parallel sampling, with real processes under torchrun."""

import signal
import time
from types import SimpleNamespace

import psutil
import pytest
import torch

import searchtune
from searchtune.training.trainer import LocalTrainer
from tests.support.commands import read_jsonl
from tests.support.gradients import compute_padded_gradient, make_branching_samples
from tests.support.models import load_causal_lm, load_reference_model, make_adapter, make_model
from tests.support.paths import TESTS
from tests.support.rank_gradients import compute_exact_kl
from tests.support.rank_sampling import RL_SETTINGS, record_gradients
from tests.support.torchrun import FP32, start_torchrun, wait_for_job
from tests.support.training import run_toy_sft

needs_two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="fewer than two CUDA devices")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=[needs_two_gpus, pytest.mark.gpu])])
def test_two_ranks_match_the_single_rank_gradient(tmp_path, device):
    samples = make_branching_samples()
    batches = [samples, samples[:5], samples[:1]]  # micro-batches per rank, at one per sample: 3+3, 3+2, 1+0
    dense, moe = (
        make_model(tmp_path / "dense", tie_word_embeddings=True),
        make_model(tmp_path / "moe", "qwen3_5_moe"),
    )
    cases = [
        (dense, "fp32", 1, 1e-4),
        (dense, "bf16", 4096, 0.1),
        (moe, "fp32", 4096, 1e-4),
        (make_adapter(moe, tmp_path / "moe-adapter"), "fp32", 1, 1e-4),
        (make_adapter(dense, tmp_path / "adapter"), "bf16", 1, 0.1),
    ]
    runs = [
        (directory, {"device": device, "precision": precision, "micro_batch_tokens": micro_batch_tokens}, batches)
        for directory, precision, micro_batch_tokens, _ in cases
    ]
    torch.save(runs, tmp_path / "cases.pt")
    wait_for_job(start_torchrun(TESTS / "support" / "rank_gradients.py", tmp_path / "cases.pt", moe))
    for before, updated, restored in torch.load(tmp_path / "restored.pt"):
        assert restored == before != updated
    student, teacher = LocalTrainer(load_causal_lm(dense)), LocalTrainer(load_causal_lm(moe, trainable=False))
    torch.testing.assert_close(
        torch.load(tmp_path / "exact_kl.pt"), compute_exact_kl(student, teacher, batches[1]), rtol=1e-3, atol=1e-4
    )
    results = iter(torch.load(tmp_path / "results.pt"))
    for directory, _, _, tolerance in cases:
        for batch in batches:
            (metrics, logprobs, gradient), (loss, expected) = next(results), compute_padded_gradient(directory, batch)
            assert metrics["loss"] == pytest.approx(loss, abs=tolerance)
            assert (gradient - expected).norm() < tolerance * expected.norm()
            single_rank = LocalTrainer(load_causal_lm(directory)).compute_logprobs(
                [sample.tokens for sample in batch], 1.0
            )
            assert all(
                actual == pytest.approx(row, abs=tolerance) for actual, row in zip(logprobs, single_rank, strict=True)
            )


@pytest.fixture(scope="module")
def sampling_job(toy, tmp_path_factory):
    """One launch for several tests, since starting the ranks takes longer than the runs."""
    directory = tmp_path_factory.mktemp("ranks")
    job = start_torchrun(TESTS / "support" / "rank_sampling.py", directory, toy.model, toy.tasks, toy.index)
    try:
        _, stderr = job.communicate(timeout=150)
    finally:
        job.terminate()
    assert (directory / "failure").exists(), stderr
    records = [torch.load(directory / f"rank-{rank}.pt") for rank in range(2)]
    return SimpleNamespace(directory=directory, records=records, stderr=stderr, returncode=job.returncode)


def test_two_sampling_ranks_resume_and_match_the_single_rank_gradient(toy, tmp_path, sampling_job):
    with record_gradients() as expected_gradients:
        searchtune.rl(toy.model, toy.tasks, toy.index, tmp_path, toy.tasks, steps=4, **RL_SETTINGS)
    for name in ("rollouts.jsonl", "references.jsonl"):
        assert read_jsonl(sampling_job.directory / "resumed" / name) == read_jsonl(tmp_path / name)
    assert len(expected_gradients) == 4
    for gradient, expected in zip(sampling_job.records[0]["gradients"], expected_gradients, strict=True):
        assert (gradient - expected).norm() < 1e-3 * expected.norm()
    assert all(row["sampler_kl"] < 1e-7 for row in read_jsonl(sampling_job.directory / "resumed" / "metrics.jsonl"))


@pytest.mark.parametrize("phase", ["references", "rollouts", "validation", "eval"])
def test_each_prompt_is_sampled_on_exactly_one_of_two_ranks(sampling_job, phase):
    first_keys, second_keys = (record["episode_keys"][phase] for record in sampling_job.records)
    assert first_keys
    assert second_keys
    assert first_keys.isdisjoint(second_keys)


def test_a_worker_rank_frees_the_reference_model_before_training(sampling_job):
    assert sampling_job.records[1]["max_replica_count"] == 1


def test_a_sampling_error_on_one_rank_stops_the_job_with_a_checkpoint(sampling_job):
    assert sampling_job.returncode != 0
    assert "sampling failed on rank 1: OutOfMemoryError: injected" in sampling_job.stderr
    metrics = read_jsonl(sampling_job.directory / "failure" / "metrics.jsonl")
    assert len(metrics) >= 2
    assert (sampling_job.directory / "failure" / "checkpoints" / f"step-{len(metrics):06d}").exists()


def test_a_checkpoint_resumes_with_a_different_world_size(toy, tmp_path):
    runtime = {"device": "cpu", "precision": "fp32"}
    run_toy_sft(toy, tmp_path / "single", steps=6, runtime=runtime)
    run_toy_sft(toy, tmp_path / "mixed", steps=2, runtime=runtime)
    flags = ("--model", toy.base, "--data", toy.data, "--out", tmp_path / "mixed", "--learning-rate", 1e-3, *FP32)
    assert wait_for_job(start_torchrun("-m", "searchtune", "sft", *flags, "--steps", 4)).splitlines() == [
        str(tmp_path / "mixed" / "model")
    ]
    run_toy_sft(toy, tmp_path / "mixed", steps=6, runtime=runtime)
    single_rank, mixed = (read_jsonl(tmp_path / name / "metrics.jsonl") for name in ("single", "mixed"))
    for name in ("loss", "grad_norm"):
        assert [row[name] for row in mixed] == pytest.approx([row[name] for row in single_rank], rel=1e-4)
    models = (load_reference_model(tmp_path / name / "model").parameters() for name in ("single", "mixed"))
    assert all(torch.allclose(first, second, atol=1e-4) for first, second in zip(*models, strict=True))


def test_a_killed_rank_ends_the_job_and_it_resumes(toy, tmp_path, vllm):
    flags = [
        "-m",
        "searchtune",
        "rl",
        "--model",
        toy.model,
        "--tasks",
        toy.tasks,
        "--search",
        toy.index,
        "--out",
        tmp_path,
    ]
    flags += ["--prompts", 2, "--group-size", 4, "--learning-rate", 2e-3, "--checkpoint-every", 1, *FP32]
    flags += ["--reward.length-weight", 0]
    job = start_torchrun(*flags, "--steps", 1000)
    while not (tmp_path / "checkpoints" / "step-000001").exists():
        assert job.poll() is None, job.stderr.read()
        time.sleep(0.02)
    processes = {process.environ().get("RANK"): process for process in psutil.Process(job.pid).children()}
    processes["1"].send_signal(signal.SIGKILL)
    job.communicate(timeout=30)
    assert job.returncode != 0
    assert not processes["0"].is_running()

    steps = len(read_jsonl(tmp_path / "metrics.jsonl")) + 2
    wait_for_job(start_torchrun(*flags, "--steps", steps, "--runtime.vllm", vllm(toy.base).address))
    metrics = read_jsonl(tmp_path / "metrics.jsonl")
    assert [row["step"] for row in metrics] == list(range(1, steps + 1))
    assert len(read_jsonl(tmp_path / "rollouts.jsonl")) == 8 * steps
    assert max(row["sampler_kl"] for row in metrics if row["grad_norm"]) < 1e-7


def test_a_recipe_runs_on_two_ranks(toy, tmp_path):
    recipe = tmp_path / "recipe.toml"
    recipe.write_text(
        f"""model = "{toy.model}"
        data.passages = "{toy.index.parent / "passages.jsonl"}"
        data.train = "{toy.tasks}"
        data.test = "{toy.tasks}"
        data.conversations = "{toy.data}"
        runtime = {{ device = "cpu", precision = "fp32" }}
        lora = {{ rank = 2 }}
        sft = {{ steps = 1 }}
        eval = {{ keep_trained = true }}
        rl = {{ steps = 3, prompts = 2, learning_rate = 2e-3, loss = {{ kl_weight = 0.01 }} }}"""
    )
    assert (
        wait_for_job(start_torchrun("-m", "searchtune", "run", recipe, "--out", tmp_path / "run")).count("Report:") == 1
    )
    assert all(
        row["sampler_kl"] < 1e-7 < row["grad_norm"] for row in read_jsonl(tmp_path / "run" / "rl" / "metrics.jsonl")
    )
