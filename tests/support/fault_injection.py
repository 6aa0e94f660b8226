"""Injects signals and disk-full errors into commands, and checks that a rerun reproduces the uninterrupted output.

Jobs are forked from this process, so that failures hit the command's work instead of its imports.
"""

import gc
import json
import multiprocessing
import os
import resource
import shutil
import signal
import sys
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from zlib import crc32

import torch
from safetensors.numpy import load_file

import searchtune
from searchtune.data.toy_corpus import generate_toy_corpus
from tests.support.commands import read_jsonl, run_cli, write_rows
from tests.support.fake_endpoint import FakeEndpoint, get_judge_input, judge_by_substring
from tests.support.paths import STORED
from tests.support.rubric_models import CORRECTED_REPLY, CORRECTION_PROMPT, FakeRubricModels

EXPECTED_EXIT_STATUS = {"SIGKILL": -signal.SIGKILL, "SIGINT": 130, "SIGTERM": 143, "full disk": 1}
"""The expected exit status for each failure."""
MAX_FAILURES_PER_RUN = 4
JOB_TIMEOUT_SECONDS = 120
_WRITE_AUDIT_EVENTS = ("os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.truncate", "sqlite3.connect")
_VOLATILE_KEY_PARTS = ("second", "latency", "mfu", "peak_memory", "spending", "metrics.jsonl")


@contextmanager
def prepare_commands(input_directory):
    """Write the inputs, and yield the arguments by command name. The last argument is the relative `--out` path."""
    passages, tasks_by_split = generate_toy_corpus(0, {"train": 60})
    world_index, color_index = input_directory / "world", input_directory / "colors"
    searchtune.index(write_rows(input_directory / "passages.jsonl", passages), world_index)
    searchtune.index(STORED / "passages.jsonl", color_index)
    questions = write_rows(input_directory / "questions.jsonl", tasks_by_split["train"])
    reply_rows = [
        task | {"response": task["answers"][0] if index % 3 else "No."}
        for index, task in enumerate(tasks_by_split["train"][:24])
    ]
    replies = write_rows(input_directory / "replies.jsonl", reply_rows)
    vote_rows = [
        {"prompt": f"Colour {index}?", "chosen": "red" * (1 + index % 3), "rejected": "blue"} for index in range(24)
    ]
    votes = write_rows(input_directory / "votes.jsonl", vote_rows)
    prompts = write_rows(
        input_directory / "prompts.jsonl", [{"prompt": f"{CORRECTION_PROMPT} {index}"} for index in range(3)]
    )
    model, tasks, conversations = (STORED / name for name in ("model", "tasks.jsonl", "conversations.jsonl"))
    preference_model = STORED / "preference"
    recipe = input_directory / "recipe.toml"
    recipe.write_text(
        f"""model = "{model}"
        runtime = {{ device = "cpu", precision = "fp32" }}
        agent.budget = 2
        sft = {{ steps = 2, checkpoint_every = 1, learning_rate = 1e-4 }}
        preference = {{ steps = 2, checkpoint_every = 1 }}
        rl = {{ steps = 2, checkpoint_every = 1, prompts = 2, group_size = 4, learning_rate = 1e-3 }}
        eval.keep_trained = true
        [data]
        search = "{color_index}"
        train = "{tasks}"
        test = "{tasks}"
        conversations = "{conversations}"
        pairs = "{votes}"
        """
    )
    cpu_flags = "--runtime.device cpu --runtime.precision fp32"
    training_flags = f"--model {model} --steps 5 --checkpoint-every 2 --learning-rate 1e-3 {cpu_flags}"
    with FakeEndpoint(_respond_deterministically) as server:
        server.handle_error = lambda *_: None  # killed jobs drop their connections mid-request
        endpoint = f"grading.endpoints.fake.url {server.url}"
        command_lines = {
            "run": f"run {recipe} --out run",
            "sft": f"sft --data {conversations} {training_flags} --out sft",
            "rl": f"rl --tasks {tasks} --search {color_index} --prompts 2 --group-size 4 {training_flags} --out rl",
            "eval": f"eval --model {model} --tasks {tasks} --search {color_index} --keep-trained --budgets 1 "
            f"--budgets 2 --temperature 1 --preference-model {preference_model} --grading.judge fake:m "
            f"--{endpoint} {cpu_flags} --out eval",
            "grade": f"grade {replies} --judge fake:m --{endpoint} --out graded.jsonl",
            "preference train": f"preference train --pairs {votes} {training_flags} --out preference",
            "preference score": f"preference score --model {preference_model} --pairs {votes} {cpu_flags} "
            "--out p.jsonl",
            "data import": f"data import {questions} --out tasks.jsonl",
            "data demos": f"data demos --tasks {questions} --search {world_index} --out demos.jsonl",
            "data synth": f"data synth --search {world_index} --count 20 --out tasks.jsonl",
            "data rubrics": f"data rubrics {prompts} --model fake:m --{endpoint} --out tasks.jsonl",
            "data pairs": f"data pairs {votes} --judges fake:m --{endpoint} --out pairs.jsonl",
            "data mix": f"data mix {replies} {tasks} --judge fake:m --{endpoint} --out mix.jsonl",
            "export": f"export --model {model} --out model",
            "merge": f"merge {model} {model} --weights 3,1 --out model",
        }
        yield {name: line.split() for name, line in command_lines.items()}


class ForkedJob:
    def __init__(self, arguments, output_directory, on_write=lambda write_count, path: None):
        """`on_write` runs in the child, before each file system change that Python makes under `output_directory`."""
        self._read_descriptor, write_descriptor = os.pipe()
        context = multiprocessing.get_context("fork")
        self._write_counter = context.RawValue("i")
        ready = context.Event()
        self.process = context.Process(
            target=self._run_command, args=(arguments, output_directory, on_write, write_descriptor, ready)
        )
        gc.freeze()  # otherwise the child's first collection triggers copy-on-write of the entire heap
        self.process.start()
        os.close(write_descriptor)
        ready.wait()

    def wait_for_exit(self):
        with os.fdopen(self._read_descriptor) as pipe:
            self.output = pipe.read()
        self.process.join()
        self.status = self.process.exitcode
        self.write_count = self._write_counter.value
        return self

    def _run_command(self, arguments, output_directory, on_write, write_descriptor, ready):
        def handle_audit_event(event, details):
            is_write = event in _WRITE_AUDIT_EVENTS or (event == "open" and details[2] & (os.O_WRONLY | os.O_RDWR))
            if is_write and (event == "os.remove" or str(details[0]).startswith(f"{output_directory}/")):
                self._write_counter.value += 1
                on_write(self._write_counter.value, str(details[0]))

        for descriptor in (1, 2):
            os.dup2(write_descriptor, descriptor)
        sys.stdout = sys.stderr = os.fdopen(write_descriptor, "w", buffering=1)
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores SIGINT
        torch.set_num_threads(1)  # torch rebuilds its thread pool after a fork, and loader threads would race to do so
        signal.alarm(JOB_TIMEOUT_SECONDS)  # a hung job exits with a status that fails every assertion
        sys.addaudithook(handle_audit_event)
        ready.set()
        os._exit(run_cli(*arguments))


@dataclass
class FailureInjector:
    """Runs `command` uninterrupted first, to record its expected output, duration and number of writes."""

    command: list[str]
    output_directory: Path
    can_fill_disk: bool = False
    """Whether the file system of `output_directory` may be filled. Otherwise RLIMIT_FSIZE simulates a full disk."""

    def __post_init__(self):
        self._arguments = [*self.command[:-1], self.output_directory / self.command[-1]]
        self._filler_file = self.output_directory.with_name("filler")
        self._clear_output()
        assert run_cli(*self._arguments) == 0
        self._expected_snapshot = _snapshot_directory(self.output_directory)
        self._clear_output()
        start_time = time.perf_counter()
        job = self._run_job()
        self._duration_seconds = time.perf_counter() - start_time
        self._write_count = job.write_count
        self._check_output(job)

    def inject_failures(self, failure, count, rng, timed_fraction=0.5):
        """Stop `count` jobs with `failure`: `timed_fraction` of them at a random time, the rest at a random write."""
        while count:
            for _ in range(min(count, MAX_FAILURES_PER_RUN)):
                job = self._run_with_failure(failure, rng, is_timed=rng.random() < timed_fraction)
                if self._is_complete(job):
                    break
                # A signal can arrive before `main` installs its handlers.
                is_early = job.write_count == 0 and failure in ("SIGINT", "SIGTERM")
                # The interpreter prints "Exception ignored in" for objects that a signal left partly initialized.
                has_traceback = job.output.count("Traceback") > job.output.count("ignored in")
                if not is_early:
                    assert job.status == EXPECTED_EXIT_STATUS[failure] and not has_traceback, (
                        f"status {job.status}: {job.output}"
                    )
                    count -= 1
            else:
                job = self._run_job()
            self._check_output(job)

    def check_concurrent_job_rejected(self):
        """Check that a second job is rejected while the first is suspended at its first data write."""
        is_suspended = False

        def suspend_once(write_count, path):
            nonlocal is_suspended
            if path.endswith((".partial", ".sqlite")) and not is_suspended:
                is_suspended = True
                os.kill(os.getpid(), signal.SIGSTOP)

        first = ForkedJob(self._arguments, self.output_directory, suspend_once)
        try:
            os.waitid(os.P_PID, first.process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
            second = self._run_job()
        finally:
            os.kill(first.process.pid, signal.SIGCONT)
        first.wait_for_exit()
        assert second.status == 2 and "another job" in second.output, f"status {second.status}: {second.output}"
        self._check_output(first)

    def _run_job(self):
        return ForkedJob(self._arguments, self.output_directory).wait_for_exit()

    def _run_with_failure(self, failure, rng, is_timed):
        progress_fraction = rng.random()
        free_bytes = rng.choice([0, rng.randrange(2**13), rng.randrange(2**17)])
        failing_write = None if is_timed else 1 + int(progress_fraction * self._write_count)

        def inject_failure(pid):
            if failure != "full disk":
                os.kill(pid, signal.Signals[failure])
            elif self.can_fill_disk:
                with self._filler_file.open("wb") as file, suppress(OSError):
                    os.posix_fallocate(file.fileno(), 0, shutil.disk_usage(self._filler_file).free - free_bytes)
            else:
                resource.prlimit(pid, resource.RLIMIT_FSIZE, (free_bytes, free_bytes))

        def inject_at_write(write_count, path):
            if write_count == failing_write:
                inject_failure(os.getpid())

        job = ForkedJob(self._arguments, self.output_directory, inject_at_write)
        if is_timed:
            job.process.join(progress_fraction * self._duration_seconds)
            if job.process.exitcode is None:
                inject_failure(job.process.pid)
        job.wait_for_exit()
        self._filler_file.unlink(missing_ok=True)
        return job

    def _is_complete(self, job):
        """`export` and `merge` reject a non-empty output directory, even if they wrote it."""
        return job.status == 0 or (self.command[0] in ("export", "merge") and "is not empty" in job.output)

    def _check_output(self, job):
        assert self._is_complete(job), f"status {job.status}: {job.output}"
        actual, expected = _snapshot_directory(self.output_directory), self._expected_snapshot
        mismatched_files = [name for name in actual | expected if actual.get(name) != expected.get(name)]
        assert not mismatched_files, mismatched_files
        self._clear_output()

    def _clear_output(self):
        shutil.rmtree(self.output_directory, ignore_errors=True)
        self.output_directory.mkdir(parents=True)


def _respond_deterministically(body):
    """Act as the policy, the judges and the rubric writer. The response depends only on the request."""
    if "tools" in body:
        return [CORRECTED_REPLY, "No."][body["seed"] % 2]
    data = get_judge_input(body)
    if "first" in data:
        return {"reason": "The longer.", "better": "first" if len(data["first"]) > len(data["second"]) else "second"}
    if "one_answer" in json.dumps(body["response_format"]):
        return {"reason": "Read it.", "clear": crc32(repr(data).encode()) % 4 > 0, "one_answer": True, "lasting": True}
    return judge_by_substring(body) if "gold_answers" in data else FakeRubricModels()(body)


def _snapshot_directory(directory):
    """Read every file, including temporary ones, except locks, caches and older checkpoints."""
    snapshot = {}
    for path in directory.rglob("*"):
        if path.is_dir() or path.name.endswith(".lock") or ".sqlite" in path.name:
            continue
        checkpoint = next((parent for parent in path.parents if parent.match("checkpoints/step-*")), None)
        if not checkpoint or checkpoint == max(checkpoint.parent.iterdir()):
            snapshot[str(path.relative_to(directory))] = _read_normalized(path)
    return snapshot


def _read_normalized(path):
    if path.suffix == ".jsonl":
        rows = [json.dumps(_remove_volatile_fields(row)) for row in read_jsonl(path)]
        is_in_completion_order = path.parent.name == "eval" or path.name == "attempts.jsonl"
        return sorted(rows) if is_in_completion_order else rows
    if path.suffix == ".json":
        return _remove_volatile_fields(json.loads(path.read_bytes()))
    if path.parent.name == "optimizer":  # the order of the safetensors header varies
        return {name: tensor.tobytes() for name, tensor in load_file(path).items()}
    if path.suffix == ".html":  # a report contains timings, so only its closing tag is compared
        return path.read_bytes().rstrip()[-len("</html>") :]
    return path.read_bytes()


def _remove_volatile_fields(value):
    if isinstance(value, list):
        items = (item for item in value if not (isinstance(item, dict) and _is_volatile(item.get("measure"))))
        return list(map(_remove_volatile_fields, items))
    if isinstance(value, dict):
        return {key: _remove_volatile_fields(item) for key, item in value.items() if not _is_volatile(key)}
    return value


def _is_volatile(key):
    return any(part in str(key) for part in _VOLATILE_KEY_PARTS)
