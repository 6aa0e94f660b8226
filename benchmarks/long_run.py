"""Checks that RL step time and memory stay constant, and that a large batch respects `cache_gb`. Linux only.

python benchmarks/long_run.py steps [--steps 500]
python benchmarks/long_run.py wide [--cache-gb 0.1]
"""

import argparse
import re
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from statistics import median
from unittest.mock import patch

sys.path.insert(0, str(Path(__file__).parents[1]))

import torch

import searchtune
from searchtune.inference.kv_cache import KVCache
from searchtune.training.rl.rollouts import RolloutCollector
from tests.support.commands import write_rows
from tests.support.models import make_model
from tests.support.paths import STORED

CPU = {"device": "cpu", "precision": "fp32"}
WINDOW_COUNT = 5


def read_memory_megabytes(field: str) -> float:
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024 / 1e6


def check_many_steps(directory: Path, options: argparse.Namespace) -> bool:
    """A step is timed between calls of `collect_rollouts`, so it includes logging, checkpoints and evaluation."""
    measurements = []
    collect_rollouts = RolloutCollector.collect_rollouts
    output_directory = directory / "rl"

    def collect_and_record(self, step, prompts_by_step):
        size = (
            sum(file.stat().st_size for file in output_directory.rglob("*") if file.is_file())
            if step % 10 == 1
            else None
        )
        measurements.append((time.process_time(), read_memory_megabytes("VmRSS"), size))
        return collect_rollouts(self, step, prompts_by_step)

    # At this learning rate the policy does not converge, so every step has a nonzero gradient.
    settings = {"steps": options.steps, "prompts": 2, "group_size": 8, "learning_rate": 1e-6, "runtime": CPU}
    tasks = STORED / "tasks.jsonl"
    with patch.object(RolloutCollector, "collect_rollouts", collect_and_record):
        searchtune.rl(
            STORED / "model",
            tasks,
            directory / "index",
            output_directory,
            tasks,
            rollouts_mb=options.rollouts_mb,
            **settings,
        )
    rows = []
    window_size = options.steps // WINDOW_COUNT
    for start in range(0, window_size * WINDOW_COUNT, window_size):
        window = measurements[start : start + window_size]
        seconds = median(later[0] - earlier[0] for earlier, later in pairwise(window))
        rows.append((seconds, window[-1][1]))
        size = [measurement[2] for measurement in window if measurement[2]][-1]
        print(
            f"steps {start + 1}-{start + window_size}: {seconds * 1e3:.0f} ms of CPU, "
            f"{window[-1][1]:.1f} MB resident, directory {size / 1e6:.2f} MB"
        )
    for name in ("rollouts.jsonl", "metrics.jsonl", "references.jsonl", "report.html"):
        print(f"{name}: {(output_directory / name).stat().st_size / 1e6:.3f} MB")
    return rows[-1][0] < 1.25 * rows[0][0] and rows[-1][1] < 1.02 * rows[0][1]


def check_wide_step(directory: Path, options: argparse.Namespace) -> bool:
    """512 concurrent rollouts sample 32 distinct tokens each, at 32 KB of KV cache per token: 540 MB in total."""
    sizes = {"num_hidden_layers": 4, "num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 128}
    model = make_model(directory / "model", **sizes)
    collect_rollouts = RolloutCollector.collect_rollouts
    growth = []
    tasks = write_rows(directory / "tasks.jsonl", [{"question": f"Colour {n}?", "answers": ["red"]} for n in range(32)])

    def collect_and_measure(self, step, prompts_by_step):
        Path("/proc/self/clear_refs").write_text("5")  # resets VmHWM, the peak resident size
        before = read_memory_megabytes("VmRSS")
        rollouts = collect_rollouts(self, step, prompts_by_step)
        growth.append(read_memory_megabytes("VmHWM") - before)
        return rollouts

    def wake_up_and_measure(cache):
        wake_up(cache)
        cache_sizes.append(sum(pool[1:].nbytes for pools in cache.pools for pool in pools))  # slot 0 is padding

    cache_sizes = []
    wake_up = KVCache.wake_up
    settings = {"steps": 1, "prompts": 32, "group_size": 16, "holdout": 0, "reward": {"length_weight": 0}}
    runtime = CPU | {"concurrency": options.concurrency, "cache_gb": options.cache_gb}
    agent = {"max_tokens": 32, "context_tokens": 1024}
    with (
        patch.object(RolloutCollector, "collect_rollouts", collect_and_measure),
        patch.object(KVCache, "wake_up", wake_up_and_measure),
    ):
        searchtune.rl(model, tasks, directory / "index", directory / "rl", agent=agent, runtime=runtime, **settings)
    cache_budget_bytes = options.cache_gb * 2**30
    print(
        f"KV cache: {max(cache_sizes) / 1e6:.0f} of {cache_budget_bytes / 1e6:.0f} MB; "
        f"process growth: {growth[0]:.0f} MB"
    )
    return max(cache_sizes) <= cache_budget_bytes


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("test", choices=["steps", "wide"])
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--rollouts-mb", type=float)
    parser.add_argument("--cache-gb", type=float, default=0.1)
    parser.add_argument("--concurrency", type=int, default=512)
    options = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as name:
        searchtune.index(STORED / "passages.jsonl", Path(name, "index"))
        return not {"steps": check_many_steps, "wide": check_wide_step}[options.test](Path(name), options)


if __name__ == "__main__":
    sys.exit(main())
