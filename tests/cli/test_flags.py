"""The spelling of the endpoint, price and spending flags."""

import re
from collections import defaultdict

from searchtune.cli import app
from tests.support.commands import run_cli

SERVICE_FLAG = re.compile(r"--([\w-]+\.)*(endpoints|prices|spending-cap|ledger|reply-tokens)\b")


def iterate_commands(parent=app, path=()):
    for name in parent:
        if not name.startswith("-"):
            if parent[name].default_command:
                yield " ".join([*path, name]), parent[name]
            yield from iterate_commands(parent[name], (*path, name))


def test_service_flags_have_one_spelling_in_every_command():
    commands_by_flag = defaultdict(set)
    for name, command in iterate_commands():
        for argument in command.assemble_argument_collection():
            for match in filter(None, map(SERVICE_FLAG.match, argument.names)):
                commands_by_flag[match[0]].add(name)
    fields = ("endpoints", "prices", "spending-cap", "ledger", "reply-tokens")
    assert set(commands_by_flag) == {f"--grading.{field}" for field in fields}
    for commands in commands_by_flag.values():
        assert commands >= {"grade", "data synth", "data pairs", "data mix", "data demos", "eval", "rl", "serve"}


def test_errors_name_the_prefixed_flag(tmp_path, capsys):
    command = ["data", "pairs", tmp_path / "votes.jsonl", "--out", tmp_path / "pairs.jsonl"]
    assert run_cli(*command, "--spending-cap", 1) == 2
    assert "Did you mean --grading.spending-cap?" in capsys.readouterr().err
    assert run_cli(*command, "--grading.spending-cap", -1) == 2
    assert "Error: `grading.spending_cap`: " in capsys.readouterr().err
