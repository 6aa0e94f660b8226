"""Checks and times the full CUDA path on one GPU, with no download, and writes one JSON file.

Each part runs in its own process with a timeout. The checks run together, and fill the compilers' caches; the timings
then run one at a time. With `--device cpu` every part runs at toy sizes.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatch
from importlib.metadata import version
from pathlib import Path

import replay

ROOT = Path(__file__).resolve().parents[1]
MODELS = {"qwen3-0.6b": "", "qwen3-4b": "--lora 32", "qwen3.5-4b": "--lora 32"}
MOE_MODEL = "qwen3-30b-a3b --layers 2 --lora 8"
CONTINUOUS_BATCHING = (
    "--trl use_transformers_continuous_batching=true "
    "--trl transformers_continuous_batching_config={use_cuda_graph=true,max_memory_percent=0.5}"
)
# Named, since other test modules import packages that a GPU image lacks.
GPU_TEST_MODULES = (
    "kernels/test_kernels",
    "inference/test_cuda_graphs",
    "inference/test_engine",
    "training/test_compile",
    "training/test_trainer",
    "training/test_forward_backward",
    "training/test_architectures",
    "training/test_training",
)
LOG_TAIL_CHARACTERS = 2000


@dataclass(frozen=True)
class Part:
    name: str
    command: str
    timeout_seconds: float


def list_gpu_parts():
    """Return the checks and the timings."""
    tests = "-m pytest -q -m gpu --tb=short --numprocesses 8 -p no:cacheprovider"
    tests += "".join(f" tests/{name}.py" for name in GPU_TEST_MODULES)
    tests += " --deselect tests/training/test_forward_backward.py::test_16_long_rollouts"  # it needs the entire GPU
    checks = [Part("tests", tests, 170), Part("learning", "benchmarks/learning.py", 170)]
    for model in (*(f"{shape} {flags}" for shape, flags in MODELS.items()), MOE_MODEL):
        command = f"benchmarks/throughput.py agreement --shape {model} --runtime cache_gb=3"
        checks.append(Part(f"agreement/{model.split()[0]}", command, 170))
    step = "benchmarks/rl_step.py --prompts 8 --runs 2 --shape qwen3-0.6b --searches 3 --results 5"
    timings = [Part("rl_step/reasoning", f"{step} --diverse", 180)]
    timings.append(Part("trl_continuous_batching", f"{step} --diverse --side trl {CONTINUOUS_BATCHING}", 120))
    timings.append(Part("rl_step/sharing", f"{step} --side searchtune", 60))
    for shape, flags in MODELS.items():
        timings.append(Part(f"decode/{shape}", f"benchmarks/throughput.py decode --shape {shape} {flags}", 60))
    for shape, flags in list(MODELS.items())[:2]:
        timings.append(Part(f"training/{shape}", f"benchmarks/throughput.py training --shape {shape} {flags}", 90))
    timings.append(Part("tree_attention", "benchmarks/tree_attention.py", 60))
    return checks, timings


def list_cpu_parts():
    throughput = "--shape toy --lora 2 --context 64 --sequences 8"
    checks = [
        Part("tests", "-m pytest -q -p no:cacheprovider tests/kernels/test_kernels.py -k silu", 300),
        Part("learning", "benchmarks/learning.py", 300),
        Part("agreement/toy", f"benchmarks/throughput.py agreement {throughput}", 300),
    ]
    timings = [
        Part("rl_step/toy", "benchmarks/rl_step.py --prompts 1 --runs 1 --shape toy --searches 1 --results 1", 300)
    ]
    timings += [
        Part(f"{name}/toy", f"benchmarks/throughput.py {name} {throughput}", 300) for name in ("decode", "training")
    ]
    return checks, timings


def run_part(part, options, thread_count=None):
    name = part.name.replace("/", "-")
    result_path, log_path = options.out / f"{name}.json", options.out / f"{name}.log"
    result_path.unlink(missing_ok=True)
    command = [sys.executable, *part.command.split()]
    if part.command.startswith("benchmarks/"):
        command += ["--device", options.device, "--out", options.out, "--json", result_path]
    environment = os.environ | ({"OMP_NUM_THREADS": str(thread_count)} if thread_count else {})
    started = time.perf_counter()
    with log_path.open("w") as log:
        process = subprocess.Popen(command, cwd=ROOT, env=environment, stdout=log, stderr=log, start_new_session=True)
        try:
            status = "failed" if process.wait(part.timeout_seconds) else "passed"
        except subprocess.TimeoutExpired:
            status = "timed out"
        finally:
            with suppress(ProcessLookupError):  # its children would keep the GPU's memory
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
    record = {"status": status, "seconds": round(time.perf_counter() - started, 1)}
    if result_path.exists():
        record["result"] = json.loads(result_path.read_text())
    if status != "passed" or not result_path.exists():
        record["log"] = log_path.read_text(errors="replace")[-LOG_TAIL_CHARACTERS:]
    print(f"{part.name}: {status} in {record['seconds']} s", flush=True)
    return part.name, record


def compare_with_targets(parts):
    """An RL step is timed at its last run, after compilation and graph capture."""
    results = {name: record["result"] for name, record in parts.items() if "result" in record}
    targets = []
    for name, result in results.items():
        if name.startswith("rl_step/"):
            step = result["searchtune"][-1]
            targets.append((f"{name}: times the floor", step["seconds"] / step["floor_seconds"], "at most", 2))
            if "trl" in result:
                trl_seconds = min(runs["trl"][-1]["seconds"] for runs in results.values() if "trl" in runs)
                targets.append((f"{name}: times as fast as TRL", trl_seconds / step["seconds"], "at least", 4))
        elif name.startswith("decode/"):
            targets.append((f"{name}: share of bandwidth", result["distinct"]["bandwidth_share"], "at least", 0.7))
        elif name.startswith("training/"):
            target = 12_000 if name.endswith("4b") else 24_000
            targets.append((f"{name}: tokens a second", result["tokens_per_second"], "at least", target))
    return {
        name: {
            "value": round(value, 2),
            "target": f"{bound} {target}",
            "met": value <= target if bound == "at most" else value >= target,
        }
        for name, value, bound, target in targets
    }


def find_gpu_name():
    """In another process, so that this one takes none of the GPU's memory."""
    code = "import torch; print(torch.cuda.get_device_name() if torch.cuda.is_available() else '')"
    return subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.strip()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--parts", nargs="+", default=["*"], metavar="PATTERN", help="such as tests or 'decode/*'")
    parser.add_argument("--out", type=Path, default=ROOT / "runs" / "gpu_check", help="needs 25 GB for the models")
    options, started = parser.parse_args(), time.perf_counter()
    options.out = options.out.resolve()
    device_name = find_gpu_name() if options.device == "cuda" else "CPU"
    if not device_name:
        parser.error("there is no CUDA device; `--device cpu` runs at toy sizes")
    checks, timings = (
        [part for part in parts if any(fnmatch(part.name, pattern) for pattern in options.parts)]
        for parts in (list_gpu_parts() if options.device == "cuda" else list_cpu_parts())
    )
    if not checks + timings:
        parser.error(f"--parts {' '.join(options.parts)} matches no part")
    replay.prepare_corpus(options.out / "replay")
    with ThreadPoolExecutor() as pool:
        parts = dict(pool.map(lambda part: run_part(part, options, thread_count=1), checks))
    parts |= dict(run_part(part, options) for part in timings)
    report = {"device": device_name, "versions": {name: version(name) for name in ("torch", "transformers", "trl")}}
    report |= {"seconds": round(time.perf_counter() - started), "targets": compare_with_targets(parts), "parts": parts}
    (options.out / "gpu_check.json").write_text(json.dumps(report, indent=1))
    for name, target in report["targets"].items():
        print(f"{name}: {target['value']:,} ({target['target']}: {'met' if target['met'] else 'missed'})")
    print(f"Wrote {options.out / 'gpu_check.json'} after {report['seconds']} s")
    return int(any(record["status"] != "passed" for record in parts.values()))


if __name__ == "__main__":
    sys.exit(main())
