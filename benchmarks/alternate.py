"""Times implementations in interleaved runs, one process per implementation to isolate peak memory."""

import multiprocessing
import sys
import time
from statistics import median


class RunTimer:
    def __init__(self, pipe, is_alone):
        self._pipe = pipe
        self._shares_gpu = not is_alone

    def start(self):
        """Block until the parent process schedules this implementation."""
        self._pipe.send(None)
        self._pipe.recv()
        self._start_time = _get_synchronized_time()

    def get_elapsed_seconds(self):
        return _get_synchronized_time() - self._start_time

    def stop(self, **metrics):
        self._pipe.send({"seconds": self.get_elapsed_seconds(), **metrics, "peak_gb": get_peak_bytes() / 1e9})
        if self._shares_gpu:
            import torch

            torch.cuda.empty_cache()  # free GPU memory for the next implementation


def run_interleaved(implementations, options):
    """An implementation takes (options, timer), and starts and stops the timer `options.runs` times."""
    context = multiprocessing.get_context("spawn")
    pipes = {}
    processes = []
    for name, implementation in implementations.items():
        pipes[name], child_pipe = context.Pipe()
        processes.append(
            context.Process(
                target=implementation, args=(options, RunTimer(child_pipe, len(implementations) == 1)), daemon=True
            )
        )
        processes[-1].start()
        child_pipe.close()
        pipes[name].recv()  # wait until it has loaded
    records = {name: [] for name in implementations}
    for run in range(options.runs):
        for (name, pipe), process in zip(pipes.items(), processes, strict=True):
            pipe.send(None)
            records[name].append(pipe.recv())
            print(f"{name}: {records[name][-1]}", file=sys.stderr, flush=True)
            if run + 1 < options.runs:
                pipe.recv()
            else:
                process.join()
    return records


def print_medians(records):
    """Print every implementation's median run, and the speedup of the first over the others."""
    median_runs = {name: sorted(runs, key=lambda run: run["seconds"])[len(runs) // 2] for name, runs in records.items()}
    for name, runs in records.items():
        median_runs[name] |= {"peak_gb": runs[-1]["peak_gb"]}
    first, *others = median_runs
    print(f"{'':20}" + "".join(f"{name:>14}" for name in median_runs))
    for metric in dict.fromkeys(metric for run in median_runs.values() for metric in run):
        cells = (run.get(metric) for run in median_runs.values())
        print(f"{metric:20}" + "".join(f"{'' if cell is None else format(round(cell, 2), ','):>14}" for cell in cells))
    seconds = {name: [run["seconds"] for run in runs] for name, runs in records.items()}
    for name in median_runs:
        print(f"{name}: {', '.join(f'{value:.1f}' for value in seconds[name])} s")
    for name in others:
        print(f"{median(seconds[name]) / median(seconds[first]):.2f} times as fast as {name}")


def get_peak_bytes():
    import torch

    from searchtune.training.throughput import get_peak_memory

    return get_peak_memory(torch.device("cuda" if torch.cuda.is_initialized() else "cpu"))


def _get_synchronized_time():
    import torch

    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter()
