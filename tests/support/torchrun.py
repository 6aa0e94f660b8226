"""Starts a command under torchrun, and waits for it."""

import os
import subprocess
import sys

FP32 = ("--runtime.device", "cpu", "--runtime.precision", "fp32")


def start_torchrun(*arguments, world_size=2):
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        f"--nproc-per-node={world_size}",
    ]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([*command, *map(str, arguments)], env=os.environ | {"OMP_NUM_THREADS": "1"}, **pipes)


def wait_for_job(job):
    try:
        stdout, stderr = job.communicate(timeout=150)
    finally:
        job.terminate()
    assert job.returncode == 0, stderr
    return stdout
