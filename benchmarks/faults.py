"""Interrupts every long command at seeded random points, resumes it, and compares with a clean run. Linux only.

python benchmarks/faults.py [--moments 20] [--small-disk DIRECTORY] [COMMAND ...]
"""

import argparse
import io
import sys
import tempfile
import traceback
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from random import Random

sys.path.insert(0, str(Path(__file__).parents[1]))

import torch

from tests.support.fault_injection import EXPECTED_EXIT_STATUS, FailureInjector, prepare_commands


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="COMMAND", help="such as rl or 'data mix'; unset: all")
    parser.add_argument("--moments", type=int, default=20, help="interruptions per command and failure mode")
    parser.add_argument(
        "--fault", dest="failure_modes", action="append", choices=EXPECTED_EXIT_STATUS, help="unset: all"
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--small-disk", type=Path, help="a file system of about 20 MB, which will be filled")
    options = parser.parse_args()
    failure_count = 0
    torch.set_num_threads(1)  # thread pools are not fork-safe
    with (
        tempfile.TemporaryDirectory() as input_directory,
        tempfile.TemporaryDirectory(dir=options.small_disk) as output_directory,
        prepare_commands(Path(input_directory)) as command_lines,
    ):
        for name in options.names or command_lines:
            try:
                with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
                    campaign = FailureInjector(
                        command_lines[name], Path(output_directory, "out"), bool(options.small_disk)
                    )
                for failure_mode in options.failure_modes or EXPECTED_EXIT_STATUS:
                    print(f"{name}: {failure_mode} x{options.moments}", flush=True)
                    campaign.inject_failures(
                        failure_mode, options.moments, Random(f"{options.seed} {name} {failure_mode}")
                    )
                campaign.check_concurrent_job_rejected()
                print(f"{name}: all outputs match the clean run, and a concurrent job is rejected", flush=True)
            except AssertionError:
                traceback.print_exc()
                failure_count += 1
    print(f"{failure_count} commands failed")
    return bool(failure_count)


if __name__ == "__main__":
    sys.exit(main())
