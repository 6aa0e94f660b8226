"""Helpers for running the CLI in-process, and for reading and writing JSONL files."""

import json

from searchtune.cli import main


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def read_jsonl(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def run_cli(*arguments):
    """Run a command in this process, and return its exit status."""
    try:
        main([str(argument) for argument in arguments])
    except SystemExit as system_exit:
        return system_exit.code
    return 0
