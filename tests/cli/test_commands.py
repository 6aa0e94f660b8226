"""The command line end to end: the quickstart, recipes, error messages and the shipped configuration."""

import json
import shlex
import subprocess
import sys

import pytest
import torch
from packaging.requirements import Requirement

import searchtune
from searchtune import InputError
from searchtune.commands.recipe.parsing import read_recipe
from searchtune.models import device
from searchtune.settings.recipe import Recipe
from searchtune.settings.runtime import RuntimeSettings
from searchtune.utils.run_directory import read_config, read_toml
from tests.support.commands import read_jsonl, run_cli, write_rows
from tests.support.models import make_model
from tests.support.paths import ROOT


def test_quickstart_runs_resumes_and_extends(tiny, tmp_path, capsys):
    overrides = ["sft.steps=2", "rl.steps=1", "rl.prompts=1", "eval.limit=3", "agent.max_tokens=8", f"model={tiny}"]
    command = ["quickstart", "--out", tmp_path, *(part for setting in overrides for part in ("--set", setting))]
    assert run_cli(*command) == 0
    first_output = capsys.readouterr()
    assert "Running on " in first_output.err
    results = json.loads((tmp_path / "eval" / "summary.json").read_text())["results"]
    assert [result["name"] for result in results] == ["base", "sft", "rl"]
    assert "<figcaption>Reward" in (tmp_path / "report.html").read_text()
    suggested_command = shlex.split(first_output.out.splitlines()[-1])
    assert run_cli(*suggested_command[suggested_command.index("ask") :]) == 1  # 8 tokens truncate the answer

    capsys.readouterr()
    assert run_cli(*command) == 0
    second_output = capsys.readouterr()
    assert (second_output.out, "Running on" in second_output.err) == (first_output.out, False)
    assert run_cli(*command, "--set", "sft.steps=3") == 2
    assert run_cli(*command, "--set", "rl.steps=2") == 0
    assert [len(read_jsonl(tmp_path / stage / "metrics.jsonl")) for stage in ("sft", "rl")] == [2, 2]


def test_recipe_resolves_relative_paths_and_excludes_validation_tasks_from_sft(tmp_path):
    make_model(tmp_path / "base")
    write_rows(tmp_path / "passages.jsonl", [{"id": "p", "title": "Colour", "text": "red"}])
    tasks = [
        {"id": number, "question": f"Colour {number}?", "answers": ["red"], "gold_ids": ["p"]} for number in range(8)
    ]
    write_rows(tmp_path / "train.jsonl", tasks[:6])
    write_rows(tmp_path / "test.jsonl", tasks[6:])
    (tmp_path / "recipe.toml").write_text(
        'model = "base"\nseed = 7\nagent.max_tokens = 4\nsft.steps = 1\nrl = {steps = 1, prompts = 1, holdout = 0.5}\n'
        'data = {passages = "passages.jsonl", train = "train.jsonl", test = "test.jsonl"}'
    )
    output_directory = tmp_path / "out"
    assert [result["n"] for result in searchtune.run(tmp_path / "recipe.toml", output_directory)["results"]] == [
        2,
        2,
        2,
    ]
    validation_ids = {row["id"] for row in read_jsonl(output_directory / "tasks" / "validation.jsonl")}
    demo_ids = {row["id"] for row in read_jsonl(output_directory / "demos.jsonl")}
    assert (len(validation_ids), len(demo_ids), validation_ids & demo_ids) == (3, 3, set())
    assert [read_config(output_directory / stage)["seed"] for stage in ("sft", "rl", "eval")] == [7, 7, 7]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[rl]\nlearning_rte = 1e-5", "unknown setting `rl.learning_rte`; the nearest is `rl.learning_rate`"),
        ("[sft]\ngroup_size = 4", "the nearest is `rl.group_size`"),
        ("[rl]\ntop_p = 0.8", "unknown setting `rl.top_p`"),
        ("[rl]\ngroup_size = 1", "`rl.group_size`: Input should be greater than or equal to 2"),
        ("[rl.agent]\nbudget = 1", "move `rl.agent` to `agent`"),
        ("[rl", "line 4"),
    ],
)
def test_invalid_setting_fails_before_any_output_is_written(tmp_path, capsys, text, message):
    recipe = tmp_path / "recipe.toml"
    recipe.write_text(f'model = "m"\ndata = {{passages = "p", train = "t", test = "t"}}\n\n{text}\n')
    assert run_cli("run", recipe, "--out", tmp_path / "out") == 2
    [line] = capsys.readouterr().err.splitlines()
    assert line.startswith(f"Error: {recipe}: ")
    assert message in line
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("flag", "message"), [("--learning-rte", "--learning-rate"), ("--group-size", "group_size")])
def test_invalid_flag_prints_one_error_line(capsys, flag, message):
    assert run_cli("rl", "--model", "m", "--tasks", "t", "--search", "s", "--out", "o", flag, 1) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert message in line


def test_invalid_input_exits_before_torch_is_imported(tmp_path):
    (tmp_path / "tasks.jsonl").write_text('{"question": "x"}')
    flags = ["--model", "m", "--tasks", "tasks.jsonl", "--search", "s", "--out", "o"]
    process = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "searchtune", "rl", *flags],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert process.returncode == 2
    assert "tasks.jsonl, line 1" in process.stderr
    assert " torch\n" not in process.stderr


def test_device_selection_requires_hardware_support(monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "DEFAULT")
    assert not device.has_x86_kernels()
    assert device.DeviceContext.from_settings(RuntimeSettings(device="cpu")).dtype == torch.float32
    with pytest.raises(InputError, match="cuda:99"):
        device.DeviceContext.from_settings(RuntimeSettings(device="cuda:99"))


def test_pinned_versions_satisfy_dependency_ranges():
    _header, *lines = (ROOT / "constraints.txt").read_text().splitlines()
    pinned_versions = dict(line.lower().replace("_", "-").split("==") for line in lines)
    for requirement in map(Requirement, read_toml(ROOT / "pyproject.toml")["project"]["dependencies"]):
        assert pinned_versions[requirement.name] in requirement.specifier


def test_shipped_recipes_parse():
    assert [read_recipe(path).model for path in (ROOT / "recipes").glob("*.toml")]


def test_every_setting_is_documented():
    page = (ROOT / "docs" / "settings.md").read_text()
    assert not {key for key in Recipe.get_dotted_keys() if f"`{key.split('.')[-1]}`" not in page}
