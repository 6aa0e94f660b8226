"""Time and memory to write the report of a long RL run, and the time that Chromium takes to open it.

python benchmarks/large_report.py --out runs/report-benchmark    # needs 3 GB of disk, playwright and chromium
"""

import argparse
import json
import resource
import shutil
import statistics
import subprocess
import sys
import time
from pathlib import Path
from random import Random

from playwright.sync_api import sync_playwright

from searchtune.data.toy_corpus import generate_toy_corpus
from searchtune.rewards.advantage import compute_advantages
from searchtune.rewards.reward import RolloutOutcome, score_group
from searchtune.settings.training import RlSettings
from searchtune.types import Grade, Group, StopReason, Task, Trajectory
from searchtune.utils.files import format_jsonl
from searchtune.utils.run_directory import open_run_directory

PROMPTS, GROUP_SIZE, SEARCHES, RESULTS = 25, 8, 4, 10


def write_run(directory, rollout_count, kilobytes):
    """Write an RL log from toy corpus text. One step is serialized once and repeated, to save time."""
    rng = Random(0)
    pages = generate_toy_corpus(0, {"train": 1})[0]
    steps = rollout_count // (PROMPTS * GROUP_SIZE)
    settings = RlSettings(steps=steps, prompts=PROMPTS, group_size=GROUP_SIZE)

    def generate_passage():
        return " ".join(page["text"] for page in rng.choices(pages, k=kilobytes))[: kilobytes * 23]

    def generate_group():
        task = Task("task", [{"role": "user", "content": f"What is {rng.choice(pages)['title']}?"}])
        outcomes = [
            RolloutOutcome(rng.choice([Grade.CORRECT, Grade.INCORRECT]), SEARCHES, 1) for _ in range(GROUP_SIZE)
        ]
        for score in compute_advantages(Group([], score_group(outcomes, settings.reward, rng)), settings.reward).scores:
            messages = list(task.messages)
            for _ in range(SEARCHES):
                function = {"name": "search_web", "arguments": {"query": rng.choice(pages)["title"]}}
                messages.append({"role": "assistant", "content": "", "tool_calls": [{"function": function}]})
                messages.append({"role": "tool", "content": "\n".join(generate_passage() for _ in range(RESULTS))})
            messages.append({"role": "assistant", "content": generate_passage()})
            episode = Trajectory(task, SEARCHES, messages, stop_reason=StopReason.ANSWERED, calls=SEARCHES)
            yield json.dumps(vars(score) | episode.summary())[1:]

    groups = [list(generate_group()) for _ in range(PROMPTS)]
    curves = ("reward", "qa_base", "calls", "length", "grad_norm")
    with (
        open_run_directory(directory, {"stage": "rl"} | settings.dump_all()),
        (directory / "rollouts.jsonl").open("w") as log,
    ):
        for step in range(1, steps + 1):
            log.writelines(
                f'{{"step": {step}, "group": {number}, {line_suffix}\n'
                for number, group_lines in enumerate(groups)
                for line_suffix in group_lines
            )
        metrics = ({"step": step} | {name: rng.random() for name in curves} for step in range(1, steps + 1))
        (directory / "metrics.jsonl").write_text(format_jsonl(metrics))


def measure_load_times(page_file):
    """Yield the seconds from navigation until the charts and the first group's rollouts are rendered."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        for _ in range(5):
            page = browser.new_page()
            start_time = time.perf_counter()
            page.goto(page_file.resolve().as_uri())
            page.wait_for_selector("figure svg")
            page.wait_for_selector(".rollout")
            yield time.perf_counter() - start_time
            note = page.inner_text("#trajectories .note")
            page.close()
        print(note)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--rollouts", type=int, default=100_000)
    parser.add_argument("--kilobytes", type=int, default=30, help="size of one rollout")
    options = parser.parse_args()
    write_run(options.out, options.rollouts, options.kilobytes)
    log, page = options.out / "rollouts.jsonl", options.out / "report.html"
    start_time = time.perf_counter()
    subprocess.run([sys.executable, "-m", "searchtune", "report", options.out], check=True)
    seconds = time.perf_counter() - start_time
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    print(f"Log of {log.stat().st_size / 1e9:.2f} GB: written in {seconds:.1f} s, peak memory {peak / 1e3:.0f} MB")
    log.unlink()
    load_times = list(measure_load_times(page))
    spread = f"median of {len(load_times)}; slowest {max(load_times):.2f} s"
    print(f"Page of {page.stat().st_size / 1e6:.1f} MB: opens in {statistics.median(load_times):.2f} s ({spread})")


if __name__ == "__main__":
    main()
