"""Recipe runs: generated data, skipped stages and pilots."""

import json
import shutil
from collections import Counter
from statistics import fmean

import pytest

import searchtune
from searchtune import InputError
from searchtune.agent.loop import LAST_TURN_NOTICE
from searchtune.commands.recipe.parsing import read_recipe
from searchtune.commands.recipe.plan import RecipePlan
from searchtune.commands.recipe.stages import StageRunner
from searchtune.data.toy_corpus import generate_toy_corpus
from tests.support.commands import read_jsonl, run_cli, write_rows
from tests.support.fake_endpoint import FakeEndpoint
from tests.support.recipes import RECIPES, build_set_flags, get_toy_overrides
from tests.support.rubric_models import CORRECTION_PROMPT, FakeRubricModels

TINY_OVERRIDES = {"agent.max_tokens": 4, "agent.context_tokens": 2048, "sft.batch_size": 1, "rl.group_size": 2}


@pytest.fixture(scope="module")
def document_overrides(tiny, tmp_path_factory):
    passages = write_rows(
        tmp_path_factory.mktemp("documents") / "passages.jsonl", generate_toy_corpus(0, {"all": 0})[0]
    )
    return TINY_OVERRIDES | {"model": tiny, "data.passages": passages}


def test_recipe_trains_and_evaluates_from_documents_only(document_overrides, tmp_path, caplog):
    overrides = document_overrides | {"synth.count": 40, "sft.steps": 1, "rl.steps": 1, "rl.prompts": 1}
    summary = searchtune.run(RECIPES / "my-documents.toml", tmp_path, overrides)
    train_rows, test_rows = (read_jsonl(tmp_path / "tasks" / name) for name in ("questions.jsonl", "test.jsonl"))
    assert len(train_rows) + len(test_rows) == 40
    assert [(result["name"], result["n"]) for result in summary["results"]] == [
        (name, len(test_rows)) for name in ("base", "sft", "rl")
    ]
    caplog.clear()
    assert searchtune.run(RECIPES / "my-documents.toml", tmp_path, overrides) == summary
    assert "Running on" not in caplog.text


def test_pilot_projects_time_and_cost_and_lists_recipients(toy, tmp_path, capsys):
    tasks = write_rows(
        tmp_path / "tasks.jsonl", [{"question": f"Colour {index}?", "answers": ["red"]} for index in range(100)]
    )
    test_file = write_rows(
        tmp_path / "test.jsonl", [{"question": f"Colour {index}!", "answers": ["red"]} for index in range(100, 160)]
    )
    with FakeEndpoint() as server:
        overrides = get_toy_overrides(toy) | {
            "model": toy.model,
            "data.train": tasks,
            "data.test": test_file,
            "data.conversations": toy.data,
        }
        overrides |= {"agent.budget": 2, "eval.budgets": [2], "grading.grader": "", "grading.judge": "fake:judge"}
        overrides |= {
            "grading.endpoints.fake.url": server.url,
            "grading.prices.fake:judge.input": 1e4,
            "grading.prices.fake:judge.output": 0,
        }
        summary = searchtune.pilot(RECIPES / "multihop-cpu.toml", tmp_path / "run", 12, overrides)
        request_count = len(server.requests)
        assert (
            run_cli(
                "run",
                RECIPES / "multihop-cpu.toml",
                "--out",
                tmp_path / "run",
                "--pilot",
                12,
                *build_set_flags(overrides),
            )
            == 0
        )
    stages = summary["stages"]
    assert list(stages) == ["index", "sft", "rl", "eval"]
    assert sum(stage["dollars"] for stage in stages.values()) == pytest.approx(request_count) == len(server.requests)
    assert stages["eval"]["projected_dollars"] == pytest.approx(stages["eval"]["dollars"] * 60 / 12)
    rollout_count = 40 * 16 * 4 + 5 * 3
    assert stages["rl"]["projected_seconds"] == pytest.approx(stages["rl"]["seconds"] * rollout_count / (2 * 6 * 4))
    assert f"{server.url}, as the judge in rl, the judge in eval" in capsys.readouterr().out
    assert (
        json.loads((tmp_path / "run-pilot" / "pilot.json").read_text())["stages"]["rl"]["seconds"]
        == stages["rl"]["seconds"]
    )
    assert not (tmp_path / "run").exists()


def test_recipe_can_skip_sft_and_use_an_existing_index(toy, tmp_path, caplog):
    shutil.copytree(toy.index, tmp_path / "index")
    test_rows = [{"question": "COLOUR 1!", "answers": ["red"]}, {"question": "Colour 9?", "answers": ["red"]}]
    write_rows(tmp_path / "test.jsonl", test_rows)
    recipe = tmp_path / "recipe.toml"
    recipe.write_text(
        f"""model = "{toy.model}"
        stages = ["rl", "eval"]
        data = {{ search = "index", train = "{toy.tasks}", test = "test.jsonl" }}
        rl = {{ steps = 1, prompts = 1 }}
        eval.require = ["calls<0.5"]"""
    )
    assert run_cli("run", recipe, "--out", tmp_path / "run") == 3
    assert "1 questions of" in caplog.text
    results = json.loads((tmp_path / "run" / "eval" / "summary.json").read_text())["results"]
    assert [(result["name"], result["n"]) for result in results] == [("base", 1), ("rl", 1)]
    assert not any((tmp_path / "run" / name).exists() for name in ("sft", "index", "demos.jsonl"))
    with pytest.raises(InputError, match="and only one of them"):
        searchtune.run(recipe, tmp_path / "other", {"data.passages": "x.jsonl"})


def test_prompts_become_rubric_tasks_for_rl(toy, tmp_path):
    prompts = write_rows(tmp_path / "prompts.jsonl", [{"id": 1, "prompt": CORRECTION_PROMPT}])
    overrides = get_toy_overrides(toy) | {
        "model": toy.model,
        "stages": ["rl"],
        "data.prompts": prompts,
        "agent.budget": 2,
    }
    overrides |= {"rl.steps": 1, "rl.prompts": 2, "rl.rubric_share": 0.5, "rubrics.model": "fake:m"}
    with FakeEndpoint(FakeRubricModels()) as server:
        overrides |= {"grading.endpoints.fake.url": server.url, "rubrics.policy": "fake:m"}
        with pytest.raises(InputError, match=r"`grading\.judge` for RL"):
            searchtune.run(RECIPES / "multihop-cpu.toml", tmp_path / "run", overrides)
        overrides |= {"grading.judge": "fake:m"}
        assert (
            run_cli("run", RECIPES / "multihop-cpu.toml", "--out", tmp_path / "run", *build_set_flags(overrides)) == 0
        )
    assert "rubrics-1" in {row["task_id"] for row in read_jsonl(tmp_path / "run" / "rl" / "rollouts.jsonl")}
    assert read_jsonl(tmp_path / "run" / "rl" / "metrics.jsonl")[0]["rubric_base"] == 0


def test_hard_world_has_four_hops_unanswerable_questions_and_redundant_searches(tiny, tmp_path):
    recipe = RECIPES.parent / "experiments" / "world.toml"
    assert searchtune.dry_run(recipe, {"model": tiny})["rows"] == {"train": 800, "validation": 72, "test": 144}
    runner = StageRunner(RecipePlan(read_recipe(recipe, {"model": tiny}), tmp_path))
    for stage in ("world", "index", "demos"):
        runner.run_stage(stage)
    questions = {row["id"]: row for row in read_jsonl(runner.paths.train_file) if "hops" in row}
    kind_counts = Counter((row["hops"], row.get("answerable", True)) for row in questions.values())
    assert kind_counts == {
        (hops, answerable): 120 if answerable else 30 for hops in (1, 2, 3, 4) for answerable in (True, False)
    }

    demos = [row for row in read_jsonl(runner.paths.conversations_file) if "lessons" in row]
    assert len(demos) > 540
    assert {row["lessons"][0] for row in demos} == {"answer", "abstain", "no_search"}
    has_repeated_search = []
    for row in demos:
        results = [message["content"] for message in row["messages"] if message["role"] == "tool"]
        assert not results or results[-1].endswith(LAST_TURN_NOTICE) == (len(results) == row["budget"])
        assert row["messages"][-1]["content"].endswith("I don't know") == (row["lessons"] != ["answer"])
        if row["lessons"] == ["answer"]:
            has_repeated_search.append(len(results) > 1 and results[-1].startswith(results[-2]))
    assert 0.35 < fmean(has_repeated_search) < 0.55

    answers = {row["question"]: row["answers"] for row in questions.values()}
    pairs = (pair for pair in read_jsonl(runner.paths.pairs_file) if pair["prompt"] in answers)
    assert 0.4 < fmean(pair[pair["label"]].endswith(answers[pair["prompt"]][0]) for pair in pairs) < 0.6
