"""The `eval` command with a tiny local model: scoring, resuming and decontamination."""

import asyncio
import json

import pytest

import searchtune
from searchtune import InputError
from searchtune.data.conversations import read_conversations
from searchtune.settings.agent import AgentSettings
from searchtune.utils.stats import (
    compute_bounded_interval,
    compute_mean_interval,
    compute_paired_interval,
    compute_wilson_interval,
)
from tests.support.agents import FakeSearch
from tests.support.commands import read_jsonl, run_cli, write_rows


@pytest.fixture
def ten_tasks(tmp_path):
    rows = [{"id": number, "question": f"Colour {number % 6}?", "answers": ["red"]} for number in range(10)]
    return write_rows(tmp_path / "ten.jsonl", rows)


def test_eval_scores_every_task_and_reports_the_method(toy, ten_tasks, tmp_path, capsys):
    output_directory = tmp_path / "<b>x"
    flags = [
        "--keep-trained",
        "--tasks",
        ten_tasks,
        "--search",
        toy.index,
        "--out",
        output_directory,
        "--runtime.concurrency",
        4,
    ]
    assert run_cli("eval", "--model", toy.model, "--budgets", "0,2", *flags) == 0
    assert "10/10" in capsys.readouterr().out
    results = json.loads((output_directory / "summary.json").read_text())["results"]
    assert [(result["budget"], result["n"]) for result in results] == [(0, 10), (2, 10)]
    assert {"model", "tasks", "budget", "n", "accuracy", "ci", "calls", "cost"} <= set(results[0])
    is_correct = [
        row["messages"][-1]["content"] == "Answer: red"
        for row in read_jsonl(output_directory / "rollouts.jsonl")
        if row["budget"]
    ]
    assert 0 < results[1]["accuracy"] == sum(is_correct) / 10 < 1
    page = (output_directory / "report.html").read_text()
    for expected_text in (
        "10/10",
        "a gold answer stated",
        "BM25 over 1 passages",
        "results a call",
        "Budget",
        "temperature 0.6",
    ):
        assert expected_text in page
    assert "&lt;b&gt;x" in page
    assert "<b>" not in page


def test_resume_runs_only_missing_episodes(toy, ten_tasks, tmp_path):
    output_directory, search = tmp_path / "eval", FakeSearch("red")
    searchtune.evaluate(toy.model, ten_tasks, search, output_directory, limit=6, keep_trained=True)
    with (output_directory / "rollouts.jsonl").open("a") as log:
        log.write('{"model": "cut o')
    assert (
        searchtune.evaluate(toy.model, ten_tasks, search, output_directory, keep_trained=True)["results"][0]["n"] == 10
    )
    assert sorted(int(row["task_id"]) for row in read_jsonl(output_directory / "rollouts.jsonl")) == list(range(10))
    with pytest.raises(InputError, match="temperature"):
        searchtune.evaluate(toy.model, ten_tasks, search, output_directory, temperature=0, keep_trained=True)


def test_training_questions_are_excluded_for_all_models(toy, tmp_path, capsys):
    def write_tasks(name, *questions):
        return write_rows(tmp_path / name, [{"question": question, "answers": ["red"]} for question in questions])

    trained_model = searchtune.rl(
        toy.model, write_tasks("rl.jsonl", "Hue?"), toy.index, tmp_path / "rl", steps=1, prompts=1
    )
    exported_model = searchtune.export(trained_model, tmp_path / "export")
    test_tasks = write_tasks("test.jsonl", "COLOUR 1", "hue", "Shade?")
    models = ["--model", exported_model, "--model", toy.base, "--agent.max-tokens", 20]
    assert run_cli("eval", *models, "--tasks", test_tasks, "--search", toy.index, "--out", tmp_path / "eval") == 0
    assert "trained on them: 2 questions" in capsys.readouterr().out
    assert [row["messages"][1]["content"] for row in read_jsonl(tmp_path / "eval" / "rollouts.jsonl")] == ["Shade?"] * 2
    with pytest.raises(InputError, match="trained on all 6"):
        searchtune.evaluate(tmp_path / "rl" / "checkpoints" / "step-000001", toy.tasks, toy.index, tmp_path / "none")


def test_decontamination_ignores_format_requests_and_evidence(toy, tmp_path):
    prompts = ["Hue?\n\nUse JSON.", "Some evidence.\n\nMore.\n\nTint?", "Be brief.\n\nTone?"]
    rows = [
        {"messages": [{"role": "user", "content": text}, {"role": "assistant", "content": "red"}]} for text in prompts
    ]
    model = searchtune.sft(toy.model, write_rows(tmp_path / "sft.jsonl", rows), tmp_path / "sft", steps=1)
    trained_rows = [{"question": "Hue?"}, {"question": "Tint?"}, {"question": "Hue?\n\nUse a list.", "format": "list"}]
    tasks = [row | {"answers": ["red"]} for row in [*trained_rows, {"question": "Be brief.\n\nShade?"}]]
    summary = searchtune.evaluate(model, write_rows(tmp_path / "test.jsonl", tasks), toy.index, tmp_path / "eval")
    assert (summary["left_out"][0]["trained"], summary["results"][0]["n"]) == (3, 1)


def test_api_works_inside_a_running_event_loop(toy):
    async def run_notebook_cell():
        return searchtune.ask("Colour 1?", toy.model, toy.index)

    assert asyncio.run(run_notebook_cell()).response.startswith("Answer: ")


def test_confidence_intervals_match_reference_values():
    assert compute_wilson_interval(81, 263) == pytest.approx((0.2553, 0.3662), abs=1e-4)
    assert compute_wilson_interval(0, 20) == pytest.approx((0, 0.1611), abs=1e-4)
    assert compute_mean_interval([1, 2, 3, 4, 5]) == pytest.approx((1.037, 4.963), abs=0.02)  # t is 2.776
    assert compute_bounded_interval([0.2] * 3, -1, 1)[0] < 0 < compute_bounded_interval([0.2] * 30, -1, 1)[0]
    # 10/100 either side of 1.96 · sqrt(21 - 100/100) / 100
    assert compute_paired_interval([1] * 15 + [-1] * 5 + [0] * 78) == pytest.approx((0.0123, 0.1877), abs=1e-4)


def test_sft_trains_a_control_that_runs_as_rag(toy, ten_tasks, tmp_path):
    model = searchtune.sft(toy.model, toy.data, tmp_path / "sft", steps=1, batch_size=1, rag_baseline=True)
    models = {"agent": model, "control": tmp_path / "sft" / "rag" / "model"}
    settings = {"limit": 2, "keep_trained": True, "rag_baseline": True, "require": "tokens.rag>=-1000"}
    summary = searchtune.evaluate(models, ten_tasks, toy.index, tmp_path / "eval", **settings)
    assert [(result["name"], result["budget"], result["agent"]["search_first"]) for result in summary["results"]] == [
        ("agent (RAG)", 1, True),
        ("agent", 2, False),
        ("control", 1, True),
    ]
    assert [(check["name"], check["baseline"]) for check in summary["thresholds"]] == [
        ("agent", "agent (RAG)"),
        ("agent", "control"),
    ]
    # The control is evaluated on the prompt that it was trained on.
    row = read_jsonl(tmp_path / "eval" / "rollouts.jsonl")[-1]
    agent_settings = AgentSettings.parse(summary["results"][-1]["agent"])
    prompts = [
        [message["content"] for message in transcript.apply_agent_settings(agent_settings)[0][:2]]
        for transcript in read_conversations(toy.data)
    ]
    assert [message["content"] for message in row["messages"][:2]] in prompts
