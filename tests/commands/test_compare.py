"""`compare`: stage caching, resuming, confidence intervals, and the shipped experiments."""

import json
import shutil
import subprocess
import sys
from math import hypot
from pathlib import Path
from random import Random
from statistics import fmean, quantiles, stdev
from xml.etree import ElementTree

import pytest

import searchtune
from searchtune import InputError
from searchtune.commands.compare import stage_keys
from searchtune.commands.compare.arms import parse_variations, read_arms
from searchtune.commands.compare.run import plan_arms
from searchtune.commands.compare.stage_store import StageStore
from searchtune.commands.recipe.parsing import read_recipe
from searchtune.evals.comparison import ArmScores, MetricValues, compare_arms
from searchtune.training.checkpoints import CheckpointManager
from searchtune.utils.plugins import load_plugin
from searchtune.utils.run_directory import read_config
from tests.support.agents import FakeSearch
from tests.support.commands import read_jsonl, run_cli, write_rows
from tests.support.paths import ROOT, SHARED

EXPERIMENTS = ROOT / "experiments"


@pytest.fixture
def write_recipe(toy, tmp_path):
    """A factory of recipes that extend a small base recipe in another directory."""
    base_directory = tmp_path / "common"
    base_directory.mkdir()
    write_rows(
        base_directory / "test.jsonl", [{"question": f"Colour {index}!", "answers": ["red"]} for index in range(10, 22)]
    )
    (base_directory / "small.toml").write_text(
        f"""model = "{toy.model}"
        data = {{ search = "{toy.index}", train = "{toy.tasks}", test = "test.jsonl", conversations = "{toy.data}" }}
        runtime.precision = "fp32"
        sft = {{ steps = 1, batch_size = 2 }}
        rl = {{ steps = 2, prompts = 2, group_size = 4, learning_rate = 1e-3, checkpoint_every = 1 }}
        eval.temperature = 1"""
    )

    def write_file(text="", name="recipe.toml"):
        (tmp_path / name).write_text(f'extends = "common/small.toml"\n{text}')
        return tmp_path / name

    return write_file


def list_entries(store, stage):
    return sorted(store.glob(f"{stage}-*"))


def find_result(summary, metric, arm):
    [row] = (row for row in summary["results"] if (row["measure"], row["arm"]) == (metric, arm))
    return row


def test_arms_share_stages_match_standalone_runs_and_can_be_added(write_recipe, tmp_path, capsys):
    output_directory = tmp_path / "out"
    store = output_directory / "stages"
    flags = ["--out", output_directory, "--vary", "rl.learning_rate=1e-3,1e-2", "--seeds", 1]
    assert run_cli("compare", write_recipe(), *flags) == 0
    assert "cover the choice of tasks only" in capsys.readouterr().out
    assert [len(list_entries(store, stage)) for stage in ("sft", "rl", "eval")] == [1, 2, 1]
    assert not list(store.glob("*/*/checkpoints"))
    logs = {path: path.read_bytes() for path in store.glob("*/*/*.jsonl")}

    summary = searchtune.compare(write_recipe(), output_directory, {"rl.learning_rate": [1e-3, 1e-2, 3e-3]}, seeds=2)
    assert summary == json.loads((output_directory / "summary.json").read_text())
    assert [len(list_entries(store, stage)) for stage in ("sft", "rl", "eval")] == [2, 6, 2]
    assert all(path.read_bytes().startswith(previous_content) for path, previous_content in logs.items())
    assert [len(read_jsonl(entry / "eval" / "rollouts.jsonl")) for entry in list_entries(store, "eval")] == [36, 36]

    row = find_result(summary, "accuracy", "rl.learning_rate=0.01")
    run_summary = searchtune.run(write_recipe(), tmp_path / "run", {"rl.learning_rate": 1e-2, "seed": 1})
    assert row["values"][1] == run_summary["results"][-1]["accuracy"]
    assert (row["tasks"], row["covers"]) == (12, "seeds and tasks")
    baseline_row = find_result(summary, "accuracy", summary["baseline"])
    assert row["difference"] == pytest.approx(row["value"] - baseline_row["value"])
    model_directory = Path(summary["arms"][1]["runs"][1]["model"])
    expected_weights = (tmp_path / "run/rl/model/model.safetensors").read_bytes()
    assert (model_directory / "model.safetensors").read_bytes() == expected_weights
    steps = read_jsonl(model_directory.parent / "metrics.jsonl")
    speed = find_result(summary, "steps_an_hour", row["arm"])
    assert (speed["values"][1], speed["covers"]) == (7200 / sum(step["seconds"] for step in steps), "seeds")


def test_arm_can_reference_an_earlier_model_and_names_are_escaped(write_recipe, tmp_path):
    name = "<script>&\\u0001"
    file = write_recipe(
        f"""compare.seeds = 1
        [compare.arms.rl]
        [compare.arms."{name}"]
        rl.reference_model = "@rl"
        [compare.arms.staged]
        model = "@rl/sft"
        stages = ["eval"]
        [compare.arms.sft]
        stages = ["sft", "eval"]"""
    )
    summary = searchtune.compare(file, tmp_path / "out")
    first, second, staged, sft = (arm["runs"][0] for arm in summary["arms"])
    assert read_config(Path(second["stages"]["rl"]) / "rl")["reference_model"] == first["model"]
    assert staged["evaluated_as"] == sft["evaluated_as"] != first["evaluated_as"]
    texts = [element.text for element in ElementTree.parse(tmp_path / "out" / "plot.svg").iter()]
    assert "<script>& " in texts


def test_arms_share_reference_rollouts_if_only_optimization_settings_differ(write_recipe, tmp_path):
    def run_and_list_reference_files(**vary):
        summary = searchtune.compare(write_recipe("eval.limit = 1"), tmp_path / "out", vary, seeds=1)
        return [Path(arm["runs"][0]["stages"]["rl"]) / "rl" / "references.jsonl" for arm in summary["arms"]]

    anchored_file, flat_file = run_and_list_reference_files(**{"rl.reward.penalties": ["anchored", "flat"]})
    assert not flat_file.exists()
    marked_rows = [row | {"lengths": [12345]} for row in read_jsonl(anchored_file)]
    write_rows(anchored_file, marked_rows)
    assert read_jsonl(run_and_list_reference_files(**{"rl.learning_rate": [1e-3, 1e-2]})[1]) == marked_rows
    assert "12345" not in run_and_list_reference_files(**{"rl.temperature": [1, 0.9]})[1].read_text()


def test_stage_is_not_reused_after_training_code_changes(tmp_path, monkeypatch):
    package = shutil.copytree(stage_keys.PACKAGE_DIRECTORY, tmp_path / "src", ignore=shutil.ignore_patterns("*.pyc"))
    monkeypatch.setattr(stage_keys, "PACKAGE_DIRECTORY", package)

    def find_entry_after_editing(subpackage):
        with (package / subpackage / "__init__.py").open("a") as file:
            file.write("CHANGED = True\n")
        with StageStore(tmp_path / "store").open_entry("rl", {}) as directory:
            return directory

    first, after_report_change, after_training_change = map(find_entry_after_editing, ("cli", "report", "training"))
    assert first == after_report_change != after_training_change


def test_stage_key_depends_on_input_contents_not_paths(write_recipe, toy, tmp_path):
    def run_and_count_sft_entries(rows, name):
        file = write_recipe(f'stages = ["sft", "eval"]\neval.limit = 1\ndata.conversations = "{name}"')
        write_rows(tmp_path / name, rows)
        searchtune.compare(file, tmp_path / "out", {"sft.checkpoint_every": [1, 2]}, seeds=1)
        return len(list_entries(tmp_path / "out" / "stages", "sft"))

    rows = read_jsonl(toy.data)
    assert run_and_count_sft_entries(rows, "a.jsonl") == 1
    assert run_and_count_sft_entries(rows, "b.jsonl") == 1
    assert run_and_count_sft_entries(rows[1:], "b.jsonl") == 2


def test_interrupted_comparison_resumes(write_recipe, tmp_path, monkeypatch):
    original_save = CheckpointManager.save

    def save_or_interrupt(self, trainer, step, pending_metrics=None):
        if step == 2:
            raise KeyboardInterrupt
        original_save(self, trainer, step, pending_metrics)

    command = ["compare", write_recipe(), "--out", tmp_path / "out", "--vary", "eval.temperature=1,0", "--seeds", 1]
    with monkeypatch.context() as patch:
        patch.setattr(CheckpointManager, "save", save_or_interrupt)
        assert run_cli(*command) == 130
    [metrics_file] = tmp_path.glob("out/stages/rl-*/rl/metrics.jsonl")
    first = read_jsonl(metrics_file)[0]
    assert run_cli(*command) == 0
    assert [row == first for row in read_jsonl(metrics_file)] == [True, False]


def test_two_processes_share_one_store(write_recipe, tmp_path):
    file = write_recipe()
    store = tmp_path / "store"
    command = [sys.executable, "-m", "searchtune", "compare", file, "--store", store, "--seeds", "1"]
    jobs = [
        subprocess.Popen([*command, "--out", tmp_path / name, "--vary", f"rl.steps={steps}"], stderr=subprocess.PIPE)
        for name, steps in (("a", "2,1"), ("b", "2,3"))
    ]
    error_outputs = [job.communicate()[1] for job in jobs]
    assert [job.returncode for job in jobs] == [0, 0], error_outputs
    assert sorted(len(read_jsonl(entry / "rl" / "metrics.jsonl")) for entry in list_entries(store, "rl")) == [1, 2, 3]
    first_summary, second_summary = (json.loads((tmp_path / name / "summary.json").read_text()) for name in "ab")
    assert first_summary["arms"][0] == second_summary["arms"][0]
    assert len(list_entries(store, "sft")) == 1


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        ("", [], "needs two arms"),
        ("", ["--vary", "rl.steps"], "expected KEY=A,B"),
        ("", ["--vary", "rl.steps=1,1"], "listed twice"),
        ("", ["--vary", "seed=1,2"], "none may set `seed`"),
        ("", ["--vary", "rl.steps=1,2", "--seeds", 0], "`seeds`"),
        ("", ["--vary", "rl.group_size=2,1"], "arm `rl.group_size=1`: `rl.group_size`"),
        ("", ["--vary", 'stages=["sft","eval"],["sft"]'], "`stages` needs eval"),
        ("", ["--vary", 'eval.suites=[],["safety"]'], "needs `grading.judge`"),
        ("[compare.arms.a]\n[compare.arms.b]\nrl.stps = 1", [], "the nearest is `rl.steps`"),
        ('[compare.arms.a]\nmodel = "@b"\n[compare.arms.b]', [], "an arm before this one"),
        ('[compare.arms.a]\n[compare.arms.b]\nmodel = "@a/preference"', [], "base, sft, rl"),
        ('[compare.arms.a]\n[compare.arms.b]\nrl.reference_model = "common"', [], "contains no complete model"),
        ('[compare.arms.a]\n[compare.arms.b]\ndata.test = "other.jsonl"', [], "different test tasks"),
    ],
)
def test_every_arm_is_validated_before_training(write_recipe, tmp_path, capsys, text, flags, message):
    write_rows(tmp_path / "other.jsonl", [{"question": "Other?", "answers": ["red"]}])
    assert run_cli("compare", write_recipe(text), "--out", tmp_path / "out", *flags) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out" / "stages").exists()


def test_variations_parse_as_toml_or_strings():
    assert parse_variations(["a=gate, sum", "b=[1,2],[3]", "c=1,x"]) == {
        "a": ["gate", "sum"],
        "b": [[1, 2], [3]],
        "c": [1, "x"],
    }


def test_recipe_extends_a_base_recipe_and_rejects_cycles(write_recipe, tmp_path):
    recipe = read_recipe(write_recipe("rl.steps = 7"))
    assert (recipe.rl.steps, recipe.rl.prompts, recipe.data.test) == (7, 2, [str(tmp_path / "common" / "test.jsonl")])
    (tmp_path / "common" / "small.toml").write_text('extends = "../recipe.toml"')
    with pytest.raises(InputError, match="forms a cycle"):
        read_recipe(write_recipe())


def compare_to_zero_baseline(deltas, same_tasks, metric="calls"):
    """Compare an arm with the values `deltas[seed][task]` against a baseline whose values are all 0."""

    def build_scores(scale):
        values_by_seed = (
            {(0 if same_tasks else seed, task): scale * delta for task, delta in enumerate(seed_deltas)}
            for seed, seed_deltas in enumerate(deltas)
        )
        return [ArmScores({}, {"test": {metric: MetricValues(values)}}, {}) for values in values_by_seed]

    return compare_arms({"a": build_scores(0), "b": build_scores(1)})[1]


def test_confidence_interval_combines_seed_and_task_margins():
    row = compare_to_zero_baseline([[0, 2], [2, 4], [4, 6]], same_tasks=False)
    margin = hypot(4.303 * 2 / 3**0.5, 2.571 * stdev([0, 2, 2, 4, 4, 6]) / 6**0.5)
    assert (row["differences"], row["ci"]) == ([1, 3, 5], pytest.approx([3 - margin, 3 + margin], abs=0.01))
    one_seed, three_seeds = (compare_to_zero_baseline([[0, 1, 2, 5]] * seeds, same_tasks=True) for seeds in (1, 3))
    assert (one_seed["ci"], one_seed["covers"]) == (three_seeds["ci"], "tasks")
    assert compare_to_zero_baseline([[0] * 20] * 3, False, "accuracy")["ci"][1] > 0


@pytest.mark.parametrize("same_tasks", [True, False])
@pytest.mark.parametrize(("seed_noise", "task_noise"), [(1, 0), (0, 3), (0.3, 1)])
def test_confidence_interval_coverage_under_seed_and_task_noise(same_tasks, seed_noise, task_noise):
    rng = Random(0)

    def interval_covers_zero():
        task_effects = [[rng.gauss(0, task_noise) for _ in range(20)] for _ in range(3)]
        seed_effects = [rng.gauss(0, seed_noise) for _ in task_effects]
        deltas = [
            [seed_effect + effect + rng.gauss(0, 0.3) for effect in task_effects[0 if same_tasks else seed]]
            for seed, seed_effect in enumerate(seed_effects)
        ]
        return compare_to_zero_baseline(deltas, same_tasks)["verdict"] == "unclear"

    assert fmean(interval_covers_zero() for _ in range(300)) > 0.92


@pytest.mark.parametrize("file", sorted(EXPERIMENTS.glob("[0-9]*.toml")), ids=lambda file: file.stem)
def test_every_experiment_has_a_valid_plan(file, tiny, tmp_path):
    if "shared/data" in file.read_text() and not SHARED.exists():
        pytest.skip("the public data in ../shared is absent")
    arms, seeds = read_arms(file, {}, None, {"model": tiny})
    plans = plan_arms(arms, tmp_path)
    assert seeds == (1 if file.name[0] in "578" else 3)
    assert len({json.dumps(plan.recipe.dump_all()) for plan in plans}) == len(arms)
    if file.stem == "8-synthesis":
        assert plans[0].row_counts["train"] == plans[1].recipe.synth.count


def test_experiment_measures_guardrails_without_a_judge(tiny, tmp_path):
    (tmp_path / "marked.py").write_text(
        "from types import SimpleNamespace\n"
        "def wrap(search): return SimpleNamespace(name='marked', search=search.search)"
    )
    overrides = {
        "model": tiny,
        "agent.max_tokens": 2,
        "eval.limit": 100,
        "data.rl_search": f"{tmp_path}/marked.py:wrap",
    }
    overrides |= {f"{stage}.steps": 1 for stage in ("sft", "preference", "rl")} | {"rl.prompts": 1, "sft.batch_size": 1}
    summary = searchtune.compare(EXPERIMENTS / "2-gate.toml", tmp_path / "out", seeds=1, overrides=overrides)
    metric_names = {row["measure"] for row in summary["results"] if row["ci"]}
    assert metric_names >= {"accuracy", "rubric_pass_rate", "abstention", "broken_calls", "forbidden_calls", "calls"}
    stage_roots = summary["arms"][0]["runs"][0]["stages"]
    search_names = [read_config(Path(stage_roots[stage]) / stage)["fingerprints"]["search"] for stage in ("rl", "eval")]
    assert (search_names[0], search_names[1][:4]) == ("marked", "BM25")
    assert read_config(Path(stage_roots["eval"]) / "eval")["preference_model"].startswith(stage_roots["preference"])


def test_slow_search_matches_its_documented_latency_percentiles():
    search, second_search = (
        load_plugin(f"{EXPERIMENTS}/slow_search.py:add_search_delays").value(FakeSearch()) for _ in range(2)
    )
    delays = [search.sample_delay(str(number % 100)) for number in range(20_000)]
    percentiles = quantiles(delays, n=100)
    assert (percentiles[49], percentiles[98]) == pytest.approx((0.5, 20), rel=0.12)
    assert second_search.sample_delay("7") == delays[7]
