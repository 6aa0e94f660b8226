"""Recovery from signals, full disks and server errors. `benchmarks/faults.py` repeats this for every command."""

import asyncio
import errno
import gc
import resource
import signal
import sys
import threading
import traceback
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import count, cycle
from random import Random

import pytest
import torch

import searchtune
from searchtune import InputError, RunError
from searchtune.commands import rl as rl_command
from searchtune.inference import vllm as vllm_server
from searchtune.inference.vllm import VllmSampler
from searchtune.models.config import ModelConfig
from searchtune.models.directory import ModelDirectory
from searchtune.rewards import preference
from searchtune.settings.agent import AgentSettings
from searchtune.settings.runtime import RuntimeSettings
from searchtune.utils.concurrency import map_concurrently
from searchtune.utils.files import append_rows, lock_path, read_log, write_text
from searchtune.utils.signals import SigtermInterrupt, defer_interrupt, handle_sigterm
from tests.stored.make import RL, FixedResultSearch
from tests.support.commands import write_rows
from tests.support.fake_endpoint import (
    DROP,
    HANG,
    FakeEndpoint,
    RawResponse,
    judge_by_substring,
    make_completion,
    make_error,
)
from tests.support.fault_injection import EXPECTED_EXIT_STATUS, FailureInjector, prepare_commands
from tests.support.models import sample_all
from tests.support.paths import STORED
from tests.support.training import read_run_outputs

needs_fork = pytest.mark.skipif(
    sys.platform != "linux" or torch.cuda.is_available(),
    reason="requires Linux without CUDA, which does not support fork",
)


def run_rl(output_directory, search=None, tasks=STORED / "tasks.jsonl", **settings):
    searchtune.rl(
        STORED / "model", tasks, search or FixedResultSearch(), output_directory, **RL | {"steps": 3} | settings
    )
    return read_run_outputs(output_directory)


def list_checkpoint_steps(output_directory):
    return sorted(int(path.name[-6:]) for path in (output_directory / "checkpoints").glob("step-*"))


def write_distinct_tasks(directory):
    """The model knows these questions. A unique gold answer per task gives each judge request its own cache key."""
    rows = [
        {"id": index, "question": f"Colour {index % 6}?", "answers": ["red", f"shade {index}"]} for index in range(40)
    ]
    return write_rows(directory / "many.jsonl", rows)


class FailingSearch(FixedResultSearch):
    """Awaits `inject_failure` before a search whenever `should_fail` returns true."""

    def __init__(self, should_fail, inject_failure):
        self._should_fail = should_fail
        self._inject_failure = inject_failure

    async def search(self, query, count):
        if self._should_fail():
            await self._inject_failure()
        return await super().search(query, count)


async def reset_connection():
    raise ConnectionResetError


def count_completed_steps(output_directory):
    return len(read_log(output_directory / "metrics.jsonl"))


@pytest.fixture(scope="module", autouse=True)
def frozen_gc():
    """Every stage starts with a full garbage collection, which would dominate the run time of these tests."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(scope="module")
def command_arguments(tmp_path_factory):
    with prepare_commands(tmp_path_factory.mktemp("inputs")) as arguments_by_command:
        yield arguments_by_command


@needs_fork
@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("name", ["rl", "grade"])
def test_rerun_after_injected_failure_matches_uninterrupted_run(command_arguments, tmp_path, name):
    campaign = FailureInjector(command_arguments[name], tmp_path / "out")
    for failure in EXPECTED_EXIT_STATUS:
        campaign.inject_failures(failure, 1, Random(f"{name} {failure}"), timed_fraction=0)
    campaign.check_concurrent_job_rejected()


def test_sigterm_stops_training_at_a_checkpoint(tmp_path):
    output_directory = tmp_path / "resumed"
    search_counter = count()

    async def raise_sigterm():
        signal.raise_signal(signal.SIGTERM)

    with handle_sigterm(), pytest.raises(SigtermInterrupt):
        run_rl(
            output_directory,
            FailingSearch(
                lambda: count_completed_steps(output_directory) == 1 and not next(search_counter), raise_sigterm
            ),
        )
    assert list_checkpoint_steps(output_directory) == [2]
    assert run_rl(output_directory) == run_rl(tmp_path / "uninterrupted")


@pytest.mark.parametrize("failure", [RunError("spending cap reached"), ZeroDivisionError()])
@pytest.mark.parametrize("failing_step", [2, 3])
def test_periodic_evaluation_error_loses_no_training_step(tmp_path, monkeypatch, failing_step, failure):
    output_directory = tmp_path / "resumed"
    options = {"eval_tasks": STORED / "tasks.jsonl", "eval_every": 2}
    original_summarize = rl_command.summarize_episodes
    call_counter = count(1)

    def fail_at_step(rows):
        if next(call_counter) == failing_step:  # the first call is before step 1
            raise failure
        return original_summarize(rows)

    monkeypatch.setattr(rl_command, "summarize_episodes", fail_at_step)
    with pytest.raises(type(failure)):
        run_rl(output_directory, **options)
    assert list_checkpoint_steps(output_directory)[-1] == failing_step
    assert (
        run_rl(output_directory, **options)
        == run_rl(output_directory, **options)
        == run_rl(tmp_path / "uninterrupted", **options)
    )
    assert [row["step"] for row in read_log(output_directory / "metrics.jsonl") if "eval_accuracy" in row] == [2, 3]


def test_second_interrupt_is_not_deferred():
    survived_signals = []
    with handle_sigterm(), pytest.raises(SigtermInterrupt), defer_interrupt():
        for number in (1, 2):
            signal.raise_signal(signal.SIGTERM)
            survived_signals.append(number)
    assert survived_signals == [1] and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL


def test_interrupt_inside_a_running_event_loop_cancels_tasks():
    cancellations = []
    main_thread_id = threading.main_thread().ident

    def is_main_thread_awaiting_result():
        frames = traceback.walk_stack(sys._current_frames()[main_thread_id])
        return any(frame.f_code is Future.result.__code__ for frame, _ in frames)

    async def interrupt_main_thread(_):
        async with asyncio.timeout(10):
            while not is_main_thread_awaiting_result():
                await asyncio.sleep(0.01)
        signal.pthread_kill(main_thread_id, signal.SIGTERM)
        try:
            await asyncio.wait_for(asyncio.Event().wait(), timeout=10)
        except asyncio.CancelledError:
            cancellations.append(True)

    async def run_notebook_cell():
        with handle_sigterm(), pytest.raises(SigtermInterrupt):
            map_concurrently(interrupt_main_thread, [0], 1)

    asyncio.run(run_notebook_cell())
    assert cancellations


def test_failed_append_leaves_no_partial_line(tmp_path):
    log_file = tmp_path / "log.jsonl"
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    append_rows(log_file, [{"n": 1}])
    resource.setrlimit(resource.RLIMIT_FSIZE, (20, limits[1]))
    try:
        with pytest.raises(OSError) as failure:
            append_rows(log_file, [{"n": "2" * 100}])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    append_rows(log_file, [{"n": 3}])
    assert (failure.value.errno, failure.value.filename) == (errno.EFBIG, str(log_file))
    assert read_log(log_file) == [{"n": 1}, {"n": 3}]
    log_file.write_bytes(b'{"n": 1}\n\0\0\0\n')
    with pytest.raises(InputError, match=r"log\.jsonl, line 2: is corrupt"):
        read_log(log_file)


def test_concurrent_writes_are_serialized_and_leave_no_temporary_files(tmp_path):
    target = tmp_path / "report.html"
    with ThreadPoolExecutor(4) as executor:
        list(executor.map(lambda index: write_text(target, str(index % 10) * 10_000), range(20)))
        with lock_path(target), pytest.raises(InputError, match="another job"):
            executor.submit(lock_path(target).__enter__).result()
    assert len(set(target.read_text())) == 1 and list(tmp_path.iterdir()) == [target]


def test_intermittent_search_failures_leave_rollouts_unscored(tmp_path):
    rng = Random(0)
    failures = cycle([reset_connection, lambda: asyncio.Event().wait()])
    flaky_search = FailingSearch(lambda: rng.random() < 0.4, lambda: next(failures)())
    metrics, rows, _ = run_rl(tmp_path, flaky_search, group_size=8, agent={"call_seconds": 0.02})
    assert 0 < sum(row["timeouts"] for row in metrics) < sum(row["failures"] for row in metrics)
    assert {row["base"] for row in rows if row["failures"]} == {None}
    unscored_rows = [row for row in rows if row["base"] is None]
    assert unscored_rows and all(row["advantage"] == 0 for row in unscored_rows)


def test_reference_rollouts_are_regenerated_after_an_outage(tmp_path):
    options = {"tasks": write_distinct_tasks(tmp_path), "prompts": 8, "group_size": 2}
    with pytest.raises(RunError, match="references of 16 tasks in a row"):
        run_rl(tmp_path / "resumed", FailingSearch(lambda: True, reset_connection), **options)
    assert run_rl(tmp_path / "resumed", **options) == run_rl(tmp_path / "uninterrupted", **options)


def test_judge_timeouts_and_malformed_responses_leave_rollouts_unscored(tmp_path):
    malformed_responses = [
        RawResponse("<html>Bad gateway</html>"),
        RawResponse({"choices": []}),
        RawResponse([]),
        make_completion(""),
        "incorrect",
        make_error(503),
    ]
    truncated_response = make_completion('{"reason": "No.", "grade": "incorrect"}', finish="length")
    error_responses = iter([HANG, DROP, *malformed_responses, truncated_response, {"reason": "?", "grade": "wrong"}])
    request_counter = count()
    with FakeEndpoint(
        lambda body: (next(request_counter) % 2 and next(error_responses, None)) or judge_by_substring(body)
    ) as server:
        grading = server.get_grading_settings(timeout_seconds=1)
        _, rows, _ = run_rl(tmp_path / "rl", tasks=write_distinct_tasks(tmp_path), prompts=7, grading=grading)
    assert next(error_responses, None) is None
    answered = [row for row in rows if row["stop_reason"] == "answered"]
    assert sum(row["base"] is None for row in answered) >= 10
    assert all(row["base"] in (None, "red" in row["messages"][-1]["content"]) for row in answered)
    assert all(row["advantage"] == 0 for row in rows if row["base"] is None)


def build_completion_response(ids, logprobs):
    return 200, {"choices": [{"finish_reason": "stop", "token_ids": ids, "logprobs": {"token_logprobs": logprobs}}]}


def test_malformed_vllm_responses_are_rejected(vllm):
    server = vllm(STORED / "model")
    sampler = VllmSampler(
        ModelConfig(ModelDirectory(STORED / "model"), AgentSettings()), RuntimeSettings(vllm=server.address)
    )
    malformed_responses = [
        build_completion_response([5], [None]),
        build_completion_response([5], [float("nan")]),
        build_completion_response(["red"], [-1.0]),
        build_completion_response([-1], [-1.0]),
    ]
    for error_response in (
        *malformed_responses,
        (200, "<html>Welcome</html>"),
        (200, {"choices": [{"finish_reason": "stop"}]}),
    ):
        server.queued_responses = [error_response] * 5
        with pytest.raises(RunError, match=server.address):
            sample_all(sampler, [[1, 2]])


def test_vllm_restart_during_a_step_stops_a_resumable_run(tmp_path, vllm):
    server = vllm(STORED / "model")
    output_directory = tmp_path / "rl"
    options = {"steps": 2, "prompts": 1, "reward": {"length_weight": 0}}
    options["runtime"] = RL["runtime"] | {"vllm": server.address}

    async def restart_server():
        server.restart()

    with pytest.raises(RunError, match="it was restarted"):
        run_rl(
            output_directory, FailingSearch(lambda: count_completed_steps(output_directory), restart_server), **options
        )
    assert list_checkpoint_steps(output_directory) == [1]
    metrics, rows, _ = run_rl(output_directory, **options)
    assert [row["step"] for row in rows] == [1] * 4 + [2] * 4 and metrics[0]["grad_norm"] > 0


@pytest.mark.parametrize(
    ("error_response", "message"), [(HANG, "no reply"), (RawResponse('{"choices": [{"te'), "invalid JSON")]
)
def test_vllm_timeout_and_truncated_response_are_reported(monkeypatch, error_response, message):
    monkeypatch.setattr(vllm_server, "INITIAL_DELAY_SECONDS", 0)
    with FakeEndpoint(lambda body: error_response) as server, pytest.raises(RunError, match=message):
        asyncio.run(vllm_server.VllmServer(server.url, 0.5)._send_request("/v1/chat/completions", {}))


class FakePreferenceServer(FakeEndpoint):
    """Prefers the longer reply, unless `get_error_response` returns a response to send instead."""

    def __init__(self):
        super().__init__()
        self.get_error_response = lambda: None
        self.address = self.url.removesuffix("/v1")

        class Handler(self.RequestHandlerClass):
            def do_GET(self):
                self.send_response(200)
                self.end_headers()
                self.wfile.write(b'{"weights": "w"}')

            def do_POST(self):
                self.path = "/v1/chat/completions"
                super().do_POST()

        self.RequestHandlerClass = Handler
        self.script = lambda body: (
            self.get_error_response()
            or RawResponse(
                {"weights": "w", "p": [0.7 if len(pair["a"]) > len(pair["b"]) else 0.4 for pair in body["pairs"]]}
            )
        )


def test_preference_server_failure_stops_a_resumable_run(tmp_path, monkeypatch):
    monkeypatch.setattr(preference, "INITIAL_RETRY_DELAY_SECONDS", 0)
    monkeypatch.setattr(preference, "MAX_ATTEMPTS", 2)
    malformed_responses = [RawResponse("<html>"), RawResponse({"weights": "w", "p": [7] * 4})]
    with FakePreferenceServer() as server:
        options = {"preference_model": server.address, "steps": 2}
        short_timeout_runtime = RL["runtime"] | {"request_seconds": 1}
        expected = run_rl(tmp_path / "uninterrupted", **options)
        output_directory = tmp_path / "resumed"
        for error_response in (DROP, HANG, *malformed_responses, RawResponse({"weights": "those after a restart"})):
            server.get_error_response = lambda error_response=error_response: (
                count_completed_steps(output_directory) and error_response
            )
            with pytest.raises(RunError, match=server.address):
                run_rl(
                    output_directory, **options, **{"runtime": short_timeout_runtime} if error_response is HANG else {}
                )
            assert list_checkpoint_steps(output_directory) == [1]
        intermittent_errors = cycle([DROP, None])
        server.get_error_response = lambda: next(intermittent_errors)
        assert run_rl(output_directory, **options) == expected


def test_rollout_log_size_limit_does_not_affect_training(tmp_path):
    metrics, rows, weights = run_rl(tmp_path / "all", steps=6)
    limit_mb = (tmp_path / "all" / "rollouts.jsonl").stat().st_size / 3e6
    bounded_metrics, bounded_rows, bounded_weights = run_rl(tmp_path / "some", steps=6, rollouts_mb=limit_mb)
    assert (bounded_metrics, bounded_weights) == (metrics, weights)
    assert 0.6 * limit_mb < (tmp_path / "some" / "rollouts.jsonl").stat().st_size / 1e6 <= limit_mb
    groups = {(row["step"], row["group"]) for row in bounded_rows}
    assert bounded_rows == [row for row in rows if (row["step"], row["group"]) in groups]
    assert min(groups)[0] <= 2 and max(groups)[0] >= 5
