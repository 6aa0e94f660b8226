"""Time every command through the command line, its Python function and HTTP, on an input and one ten times larger.

    python benchmarks/run.py                      # everything; needs Linux and the dev extra
    python benchmarks/run.py grade "data mix" --seed 7 --via python

Models are tiny and endpoints are scripted, so the results are searchtune's overhead. A command is timed as a process.
A function is timed after a warm-up call on other input has done the imports. A server is timed from its first request.
"""

import argparse
import compileall
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from itertools import count
from pathlib import Path
from statistics import median

import httpx2
import psutil
from inputs import AGENT_SETTINGS, RL_SETTINGS, BenchmarkInputs, BenchmarkModels, create_endpoint

import searchtune

OUTPUT_PATH = "out"  # relative to a new working directory per run
PORT = "PORT"  # a placeholder for a free port
FAKE_MODEL = "openai:fake"
STARTUP_TARGET_SECONDS = 0.5
CLIENT_COUNT = 8


@dataclass
class Case:
    name: str
    """The command, optionally followed by a comma and a variant name."""
    function: str
    size: int
    unit: str
    arguments: Callable[[BenchmarkInputs], dict]
    """Builds the function's keyword arguments. `_` is the positional argument."""
    needs_model: bool = False
    """If false, startup time is measured too."""
    request: Callable[[dict], tuple[str, dict]] | None = None
    """For a server: builds the route and request body for one task."""


def add_search_arguments(inputs, **arguments):
    return {"search": inputs.index, "out": OUTPUT_PATH} | arguments


def build_messages(task):
    return [{"role": "user", "content": task["question"]}]


CASES = [
    Case("index", "index", 5000, "passages", lambda inputs: {"_": inputs.passages, "out": OUTPUT_PATH}),
    Case("index, documents", "index", 100, "files", lambda inputs: {"_": inputs.documents, "out": OUTPUT_PATH}),
    Case(
        "search, evaluating", "recall", 200, "tasks", lambda inputs: {"evaluate": inputs.tasks, "search": inputs.index}
    ),
    Case(
        "search",
        "retrieve",
        5000,
        "passages",
        lambda inputs: {"_": inputs.questions[0]["question"], "search": inputs.index},
    ),
    Case(
        "data import, JSON",
        "import_data",
        1000,
        "questions",
        lambda inputs: {"_": inputs.hotpot, "out": OUTPUT_PATH, "corpus": "c"},
    ),
    Case("data import, CSV", "import_data", 2000, "questions", lambda inputs: {"_": inputs.table, "out": OUTPUT_PATH}),
    Case(
        "data import, chats",
        "import_data",
        1000,
        "conversations",
        lambda inputs: {"_": inputs.conversations, "out": OUTPUT_PATH},
    ),
    Case(
        "data mix",
        "mix",
        2000,
        "tasks",
        lambda inputs: {"_": [inputs.tasks], "exclude": [inputs.few_tasks], "out": OUTPUT_PATH},
    ),
    Case("data synth", "synth", 400, "passages", lambda inputs: add_search_arguments(inputs, count=inputs.size // 10)),
    Case("data formats", "formats", 2000, "tasks", lambda inputs: {"tasks": inputs.tasks, "out": OUTPUT_PATH}),
    Case("data demos", "demos", 200, "tasks", lambda inputs: add_search_arguments(inputs, tasks=inputs.tasks)),
    Case("data pairs", "pairs", 2000, "pairs", lambda inputs: {"_": inputs.pairs, "out": OUTPUT_PATH}),
    Case("grade", "grade", 500, "replies", lambda inputs: {"_": inputs.replies, "out": OUTPUT_PATH}),
    Case(
        "rescore",
        "rescore",
        1000,
        "rollouts",
        lambda inputs: {"_": inputs.run, "tasks": inputs.models.inputs.color_tasks, "out": OUTPUT_PATH},
    ),
    Case("report", "write_report", 2000, "rollouts", lambda inputs: {"_": inputs.run, "out": OUTPUT_PATH}),
    Case("run, dry", "dry_run", 1000, "tasks", lambda inputs: {"_": inputs.recipe}, True),
    Case(
        "grade, judged",
        "grade",
        50,
        "replies",
        lambda inputs: {"_": inputs.replies, "out": OUTPUT_PATH, "judge": FAKE_MODEL},
        True,
    ),
    Case(
        "data pairs, judged",
        "pairs",
        25,
        "pairs",
        lambda inputs: {"_": inputs.pairs, "out": OUTPUT_PATH, "judges": [FAKE_MODEL]},
        True,
    ),
    Case(
        "data rubrics",
        "rubrics",
        5,
        "prompts",
        lambda inputs: {"_": inputs.prompts, "out": OUTPUT_PATH, "model": FAKE_MODEL},
        True,
    ),
    Case(
        "sft",
        "sft",
        40,
        "conversations",
        lambda inputs: {
            "model": inputs.models.base,
            "data": inputs.conversations,
            "out": OUTPUT_PATH,
            "steps": inputs.size // 8,
            "agent": AGENT_SETTINGS,
        },
        True,
    ),
    Case(
        "rl",
        "rl",
        4,
        "prompts",
        lambda inputs: add_search_arguments(
            inputs, model=inputs.models.agent, tasks=inputs.color_tasks, steps=inputs.size // 2, **RL_SETTINGS
        ),
        True,
    ),
    Case(
        "eval",
        "evaluate",
        20,
        "tasks",
        lambda inputs: add_search_arguments(
            inputs, model=inputs.models.agent, tasks=inputs.color_tasks, keep_trained=True
        ),
        True,
    ),
    Case(
        "ask",
        "ask",
        5000,
        "passages",
        lambda inputs: {"_": "Which?", "model": inputs.models.agent, "search": inputs.index},
        True,
    ),
    Case("export", "export", 2, "layers", lambda inputs: {"model": inputs.deep_model, "out": OUTPUT_PATH}, True),
    Case("merge", "merge", 2, "layers", lambda inputs: {"_": [inputs.deep_model] * 2, "out": OUTPUT_PATH}, True),
    Case(
        "preference train",
        "train_preference",
        32,
        "pairs",
        lambda inputs: {
            "model": inputs.models.base,
            "pairs": inputs.pairs,
            "out": OUTPUT_PATH,
            "steps": inputs.size // 16,
        },
        True,
    ),
    Case(
        "preference score",
        "score_pairs",
        100,
        "pairs",
        lambda inputs: {"model": inputs.models.preference, "pairs": inputs.pairs, "out": OUTPUT_PATH},
        True,
    ),
    Case(
        "preference serve",
        "",
        30,
        "requests",
        lambda inputs: {"model": inputs.models.preference, "port": PORT},
        True,
        lambda task: (
            "/v1/preference",
            {"pairs": [{"messages": build_messages(task), "a": "Answer: red", "b": "meh"}]},
        ),
    ),
    Case(
        "serve",
        "",
        16,
        "requests",
        lambda inputs: {"model": inputs.models.agent, "search": inputs.index, "port": PORT},
        True,
        lambda task: ("/v1/chat/completions", {"model": "agent", "messages": build_messages(task)}),
    ),
    Case(
        "run",
        "run",
        20,
        "tasks",
        lambda inputs: {
            "_": inputs.recipe,
            "out": OUTPUT_PATH,
            "overrides": inputs.get_training_overrides(inputs.size // 20),
        },
        True,
    ),
    Case(
        "run, pilot",
        "pilot",
        40,
        "tasks",
        lambda inputs: {
            "_": inputs.recipe,
            "out": OUTPUT_PATH,
            "items": 10,
            "overrides": inputs.get_training_overrides(inputs.size // 20),
        },
        True,
    ),
    Case(
        "compare",
        "compare",
        20,
        "tasks",
        lambda inputs: {
            "_": inputs.recipe,
            "out": OUTPUT_PATH,
            "vary": {"rl.learning_rate": [1e-4, 1e-3]},
            "seeds": 2,
            "overrides": inputs.get_training_overrides(inputs.size // 20),
        },
        True,
    ),
    Case(
        "quickstart",
        "quickstart",
        1,
        "steps",
        lambda inputs: {"out": OUTPUT_PATH, "overrides": inputs.get_training_overrides(inputs.size)},
        True,
    ),
]

# A child's rusage inherits its parent's peak memory, so the child saves /proc/self/status instead.
COMMAND_SCRIPT = """import atexit, runpy
atexit.register(lambda: open("status", "w").write(open("/proc/self/status").read()))
runpy.run_module("searchtune", run_name="__main__")"""
FUNCTION_SCRIPT = """import json, os, sys, time, searchtune
for directory, arguments in json.loads(sys.argv[2]):
    os.chdir(directory)
    first = [arguments.pop(name) for name in ("_", "evaluate") if name in arguments]
    wall, cpu = time.perf_counter(), time.process_time()
    getattr(searchtune, sys.argv[1])(*first, **arguments)
    print(time.perf_counter() - wall, time.process_time() - cpu, file=open("times", "w"), flush=True)
    open("status", "w").write(open("/proc/self/status").read())"""


def build_flags(name, value):
    if name == "overrides":
        return [part for key, item in value.items() for part in ("--set", f"{key}={json.dumps(item)}")]
    if name == "vary":
        return [part for key, item in value.items() for part in ("--vary", f"{key}={json.dumps(item)[1:-1]}")]
    if isinstance(value, dict):
        return [part for key, item in value.items() for part in build_flags(f"{name}.{key}", item)]
    flag = [] if name == "_" else ["--" + {"items": "pilot"}.get(name, name).replace("_", "-")]
    values = value if isinstance(value, list) else [value]
    return flag if value is True else [part for item in values for part in (*flag, str(item))]


def build_command_line(case, inputs):
    argv = case.name.partition(",")[0].split()
    if case.function == "dry_run":
        argv.append("--dry-run")
    return argv + [part for name, value in case.arguments(inputs).items() for part in build_flags(name, value)]


def read_peak_megabytes(status):
    return int(re.search(r"VmHWM:\s*(\d+)", Path(status).read_text())[1]) / 1024


def time_subprocess(code, arguments, directory):
    """Return wall and CPU seconds."""
    before, start_time = sum(os.times()[2:4]), time.perf_counter()
    process = subprocess.run([sys.executable, "-c", code, *arguments], cwd=directory, capture_output=True, text=True)
    if process.returncode:
        raise RuntimeError(f"{' '.join(arguments)[:500]} failed:\n{process.stderr[-2000:]}")
    return time.perf_counter() - start_time, sum(os.times()[2:4]) - before


class BenchmarkRunner:
    """The `time_*` method of a route yields (wall seconds, CPU seconds, peak megabytes) per size."""

    def __init__(self, root, seed):
        self.directories = (root / str(number) for number in count())
        models = BenchmarkModels(root / "models", seed)
        self.inputs = cache(
            lambda size, seed_offset=0: BenchmarkInputs(next(self.directories), size, seed + seed_offset, models)
        )

    def create_directory(self):
        directory = next(self.directories)
        directory.mkdir()
        return directory

    def time_command(self, case, sizes):
        for size in sizes:
            argv = build_command_line(case, self.inputs(size))
            directory = self.create_directory()
            times = time_subprocess(COMMAND_SCRIPT, argv, directory)
            yield *times, read_peak_megabytes(directory / "status")

    def time_python(self, case, sizes):
        inputs = [self.inputs(sizes[0], 1), self.inputs(sizes[0]), self.inputs(sizes[1], 2)]
        calls = [(self.create_directory(), case.arguments(case_inputs)) for case_inputs in inputs]
        time_subprocess(FUNCTION_SCRIPT, [case.function, json.dumps(calls, default=str)], calls[0][0])
        for directory, _ in calls[1:]:
            yield *map(float, (directory / "times").read_text().split()), read_peak_megabytes(directory / "status")

    def time_http(self, case, sizes):
        with socket.create_server(("127.0.0.1", 0)) as listener:
            port = str(listener.getsockname()[1])
        argv = [port if argument == PORT else argument for argument in build_command_line(case, self.inputs(sizes[1]))]
        log = self.create_directory() / "log"
        with log.open("w") as output:
            process = subprocess.Popen([sys.executable, "-m", "searchtune", *argv], stdout=output, stderr=output)
        try:
            server = psutil.Process(process.pid)
            while not any(connection.status == psutil.CONN_LISTEN for connection in server.net_connections()):
                if process.poll() is not None:
                    raise RuntimeError(log.read_text())
                time.sleep(0.1)
            with httpx2.Client(base_url=f"http://127.0.0.1:{port}", timeout=300, trust_env=False) as client:

                def send_request(task):
                    route, body = case.request(task)
                    client.post(route, json=body).raise_for_status()

                send_request({"question": "Ready?"})
                for seed_offset, size in enumerate(sizes):
                    tasks = self.inputs(size, seed_offset).questions
                    before, start_time = sum(server.cpu_times()[:2]), time.perf_counter()
                    with ThreadPoolExecutor(CLIENT_COUNT) as clients:
                        list(clients.map(send_request, tasks))
                    times = time.perf_counter() - start_time, sum(server.cpu_times()[:2]) - before
                    yield *times, read_peak_megabytes(f"/proc/{server.pid}/status")
        finally:
            process.kill()
            process.wait()

    def time_startup(self, argv):
        """The median of three runs."""
        return map(
            median,
            zip(*(time_subprocess(COMMAND_SCRIPT, argv, self.create_directory()) for _ in range(3)), strict=True),
        )


def print_row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_scaling_table(runner, cases, routes):
    print_row("Command", "Through", "Input", "Wall, s", "CPU, s", "Peak memory, MB", "CPU grew by")
    print_row(*["---"] * 3, *["---:"] * 4)
    for case in cases:
        for route in routes:
            if route == "start" or (route == "http") != bool(case.request):
                continue
            sizes = (case.size, 10 * case.size)
            walls, cpus, peaks = zip(*getattr(runner, f"time_{route}")(case, sizes), strict=True)
            columns = zip((sizes, walls, cpus, peaks), (",", ".2f", ".2f", ",.0f"), strict=True)
            size, *cells = (" → ".join(format(value, format_spec) for value in pair) for pair, format_spec in columns)
            print_row(case.name, route, f"{size} {case.unit}", *cells, f"{cpus[1] / cpus[0]:.1f}x")


def print_startup_table(runner, cases):
    print()
    print_row("Start: a whole run on 10 items", "Wall, s", "CPU, s", f"Under {STARTUP_TARGET_SECONDS} s")
    print_row("---", "---:", "---:", "---")
    lines = {name: name.split() for name in ("--help", "rl --help")}
    lines |= {case.name: build_command_line(case, runner.inputs(10)) for case in cases if not case.needs_model}
    for name, argv in lines.items():
        wall, cpu = runner.time_startup(argv)
        print_row(name, f"{wall:.2f}", f"{cpu:.2f}", "yes" if wall < STARTUP_TARGET_SECONDS else "no")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", help=f"names or prefixes: {'; '.join(case.name for case in CASES)}")
    parser.add_argument("--seed", type=int, default=0, help="another seed gives other inputs")
    routes = ["command", "python", "http", "start"]
    parser.add_argument("--via", action="append", choices=routes, help="may be repeated; unset: all")
    options = parser.parse_args()
    routes = options.via or routes
    if not (cases := [case for case in CASES if case.name.startswith(tuple(options.cases or [""]))]):
        parser.error("no case matches these names")
    start_time = time.perf_counter()
    with tempfile.TemporaryDirectory() as root, create_endpoint() as server:
        os.environ |= {"OPENAI_BASE_URL": server.url, "OPENAI_API_KEY": "none", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
        os.environ.pop("SEARCHTUNE_API_KEY", None)
        compileall.compile_dir(Path(searchtune.__file__).parent, quiet=1)  # as pip does at install time
        runner = BenchmarkRunner(Path(root), options.seed)
        if routes != ["start"]:
            print_scaling_table(runner, cases, routes)
        if "start" in routes:
            print_startup_table(runner, cases)
    print(f"\nSeed {options.seed}, {os.cpu_count()} cores, {time.perf_counter() - start_time:.0f} s in all.")


if __name__ == "__main__":
    main()
