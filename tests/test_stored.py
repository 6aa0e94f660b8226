"""Backward compatibility with the files of every released version, which `stored/make.py` generated."""

import asyncio
import json
import re
import shutil
import tomllib
from pathlib import Path

import pytest
from safetensors.numpy import load_file

import searchtune
from searchtune import InputError
from searchtune.commands.loaders.search import open_search
from searchtune.data.conversations import read_conversations
from searchtune.data.pairs import read_pairs
from searchtune.data.tasks import read_tasks
from searchtune.utils.spending import SpendingLedger
from tests.stored.make import CPU, RL, FixedResultSearch, request_cached_reply
from tests.support.commands import read_jsonl, write_rows
from tests.support.paths import TESTS

VERSION_DIRECTORIES = sorted(TESTS.glob("stored/[0-9]*"))


@pytest.fixture(autouse=True, params=VERSION_DIRECTORIES, ids=lambda directory: directory.name)
def stored_directory(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "copy"))


def test_stored_files_contain_no_absolute_paths():
    for file in filter(Path.is_file, Path().rglob("*")):
        assert not re.search(rb"/(tmp|home|root|work|Users)/", file.read_bytes()), file


def test_tasks_conversations_and_pairs_are_read():
    task = read_tasks(Path("tasks.jsonl"))[0]
    assert (task.question, task.answers, task.extra["gold_ids"]) == ("Colour 0?", ["red"], ["p"])
    conversation = read_conversations(Path("conversations.jsonl"))[0]
    assert [message["role"] for message in conversation.messages] == ["user", "assistant", "tool", "assistant"]
    assert conversation.budget == 1
    pair = read_pairs(Path("pairs.jsonl"), require_labels=True)[0]
    assert getattr(pair, pair.label) == "Answer: red"


@pytest.mark.parametrize("model", ["model", "adapter", "rl/checkpoints/step-000002"])
def test_model_loads_saved_agent_settings(model):
    episode = searchtune.ask("Colour 1?", model, FixedResultSearch(), runtime=CPU)
    assert (episode.budget, episode.calls) == (2, 1) and episode.messages[0]["content"].startswith("Go.")
    assert episode.response in ("Answer: red", "Answer: blue")


def test_checkpoint_resumes_with_optimizer_state():
    searchtune.rl("model", "tasks.jsonl", FixedResultSearch(), "rl", steps=3, **RL)
    assert [row["step"] for row in read_jsonl(Path("rl/metrics.jsonl"))] == [1, 2, 3]
    assert len(read_jsonl(Path("rl/rollouts.jsonl"))) == 24
    [shard] = Path("rl/checkpoints/step-000003/optimizer").glob("*.safetensors")
    step_counts = {float(value) for name, value in load_file(shard).items() if name.endswith(".step")}
    assert step_counts <= {2, 3}  # the last update is skipped if all its advantages are zero


def test_run_keeps_its_objective_over_several_resumes():
    for steps in (3, 4):
        model = searchtune.rl("model", "tasks.jsonl", FixedResultSearch(), "rl", steps=steps, **RL)
    config = tomllib.loads(Path("rl/config.toml").read_text())
    assert (config["no_search_share"], config["reward"]["redundancy_weight"], config["keep_best"]) == (0, 0, False)
    assert json.loads((model / "step.json").read_text()) == {"step": 4}
    with pytest.raises(InputError, match=r"no_search_share was 0\.0"):
        searchtune.rl("model", "tasks.jsonl", FixedResultSearch(), "rl", steps=5, no_search_share=0.05, **RL)


def test_setting_missing_from_saved_config_is_accepted_at_default():
    config = Path("rl/config.toml")
    config.write_text(re.sub(r"(?m)^max_grad_norm = .*\n", "", config.read_text()))
    with pytest.raises(InputError, match="max_grad_norm was None"):
        searchtune.rl("model", "tasks.jsonl", FixedResultSearch(), "rl", steps=2, max_grad_norm=2, **RL)
    assert searchtune.rl("model", "tasks.jsonl", FixedResultSearch(), "rl", steps=2, **RL).exists()


def test_rollouts_are_rescored_and_reported():
    summary = searchtune.rescore("rl", "tasks.jsonl")
    assert summary["rollouts"] == 16 and summary["reward"] == pytest.approx(summary["reward_before"])
    for stage, expected_text in {
        "rl": "all 16 rollouts",
        "eval": "all 6 rollouts",
        "preference": "Preference model",
    }.items():
        assert expected_text in searchtune.write_report(stage).read_text()


def test_preference_model_scores_pairs():
    searchtune.score_pairs("preference", "pairs.jsonl", "scored.jsonl", runtime=CPU)
    assert all((row["p"] > 0.5) == (row["label"] == "a") for row in read_jsonl(Path("scored.jsonl")))


def test_finished_evaluation_is_not_rerun():
    rollouts_file = Path("eval/rollouts.jsonl")
    stored_rows = read_jsonl(rollouts_file)
    for _ in range(2):
        summary = searchtune.evaluate(
            "model", "tasks.jsonl", FixedResultSearch(), "eval", keep_trained=True, runtime=CPU
        )
    rows = read_jsonl(rollouts_file)
    assert summary["results"][0]["n"] == 6 and rows[:6] == stored_rows
    # Each episode is appended once, unchanged but for the support fields.
    assert all(old.items() < new.items() and "support" in new for old, new in zip(stored_rows, rows[6:], strict=True))


def test_stored_episodes_are_regraded_with_current_grader():
    rollouts_file = Path("eval/rollouts.jsonl")
    rows = read_jsonl(rollouts_file)
    write_rows(rollouts_file, [row | {"grade": "correct", "answer_grade": "correct"} for row in rows])
    summary = searchtune.evaluate("model", "tasks.jsonl", FixedResultSearch(), "eval", keep_trained=True, runtime=CPU)
    incorrect = [row for row in rows if row["grade"] == "incorrect"]
    assert incorrect and summary["results"][0]["accuracy"] == pytest.approx(1 - len(incorrect) / len(rows))
    assert [(row["messages"], row["usage"]) for row in read_jsonl(rollouts_file)[len(rows) :]] == [
        (row["messages"], row["usage"]) for row in rows
    ]


def test_cached_replies_and_spending_are_read():
    assert request_cached_reply("blue").turn.content == "red"
    [row] = SpendingLedger(Path("ledger")).get_totals()
    assert (row["service"], row["requests"], row["input_tokens"], row["cost"]) == ("paid", 1, 10, 0.25)


def test_searches_and_pages_are_replayed():
    search = open_search("search.toml")  # offline
    [result] = asyncio.run(search.search("capital", 3))
    assert (result.title, result.text) == ("Paris", "The capital of France.")
    assert asyncio.run(search.page(result)) == "All of it."


def test_agent_manifest_is_backward_compatible():
    """Other programs read `agent.json`, so within one format version it may only gain fields."""
    stored = json.loads(Path("agent.json").read_bytes())
    exported = json.loads((searchtune.export("model", "out") / "agent.json").read_bytes())
    assert (stored["system_prompt"], stored["budget"]) == ("Go. Searches allowed: {budget}.", 2)
    assert stored.items() <= exported.items() or stored["format_version"] < exported["format_version"]
