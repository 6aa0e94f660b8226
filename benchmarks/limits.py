"""Import full-size files at and over the limits in docs/reference.md, with limited memory and CPU time.

    python benchmarks/limits.py    # needs Linux and the dev extra

Every file must be read, or rejected with exit status 2. Otherwise this script exits with status 1.
"""

import gzip
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import openpyxl

from searchtune.utils.readers.formats import MAX_ROW_CHARS, MAX_ROW_VALUES

MEMORY_LIMIT_BYTES = 4 * 2**30
CPU_LIMIT_SECONDS = 60
EXIT_SUCCESS = 0
EXIT_REJECTED = 2
TASK_PREFIX = '{"question": "Who?", "answer": "Ann", "extra": '


def build_text_writer(prefix, unit, count, suffix=""):
    def write_file(path):
        with gzip.open(path, "wt", compresslevel=1) if path.suffix == ".gz" else path.open("w") as file:
            file.write(prefix)
            file.writelines(unit * min(10**6, remaining) for remaining in range(count, 0, -(10**6)))
            file.write(suffix)

    return write_file


def build_workbook_writer(stray_cell):
    def write_file(path):
        workbook = openpyxl.Workbook()
        for row in (["question", "answer"], ["Who?", "Ann"]):
            workbook.active.append(row)
        workbook.active[stray_cell] = " "
        workbook.save(path)

    return write_file


CASES = [
    (
        "A row with the maximum character count",
        "jsonl.gz",
        build_text_writer(TASK_PREFIX + '"', "a", MAX_ROW_CHARS - 100, '"}'),
        EXIT_SUCCESS,
    ),
    (
        "A line four times as long",
        "jsonl.gz",
        build_text_writer(TASK_PREFIX + '"', "a", 4 * MAX_ROW_CHARS),
        EXIT_REJECTED,
    ),
    (
        "The same in a JSON list",
        "json.gz",
        build_text_writer(f'[{TASK_PREFIX}"', "a", 4 * MAX_ROW_CHARS),
        EXIT_REJECTED,
    ),
    ("The same in a table", "csv.gz", build_text_writer("question,answer\n", "a", 4 * MAX_ROW_CHARS), EXIT_REJECTED),
    (
        "A row with the maximum value count",
        "jsonl.gz",
        build_text_writer(TASK_PREFIX + "[", "{},", MAX_ROW_VALUES // 2 - 10, "1]}"),
        EXIT_SUCCESS,
    ),
    (
        "80 million empty lists",
        "jsonl.gz",
        build_text_writer(TASK_PREFIX + "[", "[],", 80 * 10**6, "1]}"),
        EXIT_REJECTED,
    ),
    (
        "The same in a JSON list",
        "json.gz",
        build_text_writer(f"[{TASK_PREFIX}[", "[],", 80 * 10**6, "1]}]"),
        EXIT_REJECTED,
    ),
    (
        "The same in a cell",
        "csv.gz",
        build_text_writer('question,answer\nWho?,"[', "[],", 80 * 10**6, '1]"'),
        EXIT_REJECTED,
    ),
    (
        "A cell of 4 million numbers as a Python literal",
        "csv.gz",
        build_text_writer("question,answer\nWho?,\"['',", "1,", 4 * 10**6, ']"'),
        EXIT_REJECTED,
    ),
    ("Nested 5 million deep", "jsonl.gz", build_text_writer(TASK_PREFIX, "[", 5 * 10**6), EXIT_REJECTED),
    ("50 million blank lines", "jsonl.gz", build_text_writer("", "\n", 50 * 10**6, TASK_PREFIX + "1}"), EXIT_SUCCESS),
    ("A stray cell in a sheet's last row", "xlsx", build_workbook_writer("C1048576"), EXIT_SUCCESS),
    ("A stray cell in a sheet's last row and column", "xlsx", build_workbook_writer("XFD1048576"), EXIT_SUCCESS),
    ("A stray cell whose bounding box has 99 million cells", "xlsx", build_workbook_writer("CU1000000"), EXIT_SUCCESS),
    ("A recipe with a key of 400,000 parts", "toml", build_text_writer("a", ".a", 400_000, " = 1"), EXIT_REJECTED),
]


def set_resource_limits():
    resource.setrlimit(resource.RLIMIT_AS, (MEMORY_LIMIT_BYTES, MEMORY_LIMIT_BYTES))
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_LIMIT_SECONDS, CPU_LIMIT_SECONDS))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def run_command(arguments):
    """Return the exit status and the resource usage."""
    process = subprocess.Popen(
        [sys.executable, "-m", "searchtune", *arguments],
        preexec_fn=set_resource_limits,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    _, wait_status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(wait_status)
    return process.returncode, usage


def main():
    print("| File | Outcome | CPU, s | Peak memory, MB |\n|---|---|---:|---:|")
    has_failure = False
    for name, suffix, write_file, expected_status in CASES:
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, f"file.{suffix}")
            write_file(path)
            command = "mix" if suffix == "toml" else "import"
            status, usage = run_command(["data", command, path, "--out", Path(directory, "out.jsonl")])
        if status == expected_status:
            outcome = "read" if status == EXIT_SUCCESS else "rejected"
        else:
            outcome = f"FAILED with status {status}"
            has_failure = True
        cpu_seconds = usage.ru_utime + usage.ru_stime
        print(f"| {name} | {outcome} | {cpu_seconds:.1f} | {usage.ru_maxrss / 1024:,.0f} |", flush=True)
    sys.exit(1 if has_failure else 0)


if __name__ == "__main__":
    main()
