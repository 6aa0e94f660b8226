"""RL with a judge, rubric tasks and custom reward functions."""

import threading
from itertools import count
from zlib import crc32

import pytest

import searchtune
from searchtune import InputError, RunError, Task
from searchtune.settings.training import RlSettings
from searchtune.training.rl.task_sampler import TaskSampler
from tests.support.commands import read_jsonl, run_cli, write_rows
from tests.support.fake_endpoint import FakeEndpoint, get_judge_input, judge_by_substring, make_error
from tests.support.recipes import RECIPES, get_toy_overrides
from tests.support.training import read_run_outputs, run_toy_rl


def test_rubric_share_is_independent_of_the_task_file():
    questions = [Task(f"q{index}", [], ["x"]) for index in range(18)]
    rubric_tasks = [Task(f"c{index}", [], rubrics=[{"type": "json"}]) for index in range(50)]

    def sample_task_ids(tasks, **settings):
        task_sampler = TaskSampler(tasks, RlSettings(**settings))
        return [task.id for step in range(1, 26) for task, _ in task_sampler.get_prompts(step)]

    mixed = sample_task_ids(rubric_tasks + questions)
    assert [index for index, name in enumerate(mixed) if name[0] == "c"] == list(range(9, 200, 10))
    assert [name for name in mixed if name[0] == "q"] == sample_task_ids(questions)[:180]
    assert len(set(sample_task_ids(rubric_tasks))) == 50
    assert sample_task_ids(rubric_tasks + questions, rubric_share=0) == sample_task_ids(questions)


def test_question_and_rubric_tasks_have_separate_metrics(toy, tmp_path):
    rubric_tasks = [{"question": "Colour 1?", "id": "typed", "rubrics": [{"type": "contains", "text": "blue"}]}]
    rubric_tasks.append({"question": "Colour 2?", "id": "judged", "rubrics": ["It says blue"]})
    tasks = write_rows(tmp_path / "tasks.jsonl", read_jsonl(toy.tasks) + rubric_tasks)
    options = {"steps": 1, "prompts": 4, "rubric_share": 0.5}
    with pytest.raises(InputError, match="only a model can check"):
        searchtune.rl(toy.model, tasks, toy.index, tmp_path / "rl", tasks, **options)
    with FakeEndpoint() as server:
        searchtune.rl(
            toy.model, tasks, toy.index, tmp_path / "rl", tasks, grading=server.get_grading_settings(), **options
        )
    rows, [metrics] = (read_jsonl(tmp_path / "rl" / name) for name in ("rollouts.jsonl", "metrics.jsonl"))
    for name, word, is_chat in (("qa_base", "red", False), ("rubric_base", "blue", True)):
        kind_rows = [row for row in rows if (row["task_id"] in ("typed", "judged")) == is_chat]
        assert metrics[name] == sum(word in row["messages"][-1]["content"] for row in kind_rows) / 16
    assert "eval_rubric_pass_rate" in metrics
    assert "Share of rubric tasks passed" in (tmp_path / "rl" / "report.html").read_text()


def test_judge_errors_leave_rollouts_ungraded_instead_of_incorrect(toy, tmp_path):
    def judge_unreliably(body):
        return make_error(500) if crc32(repr(get_judge_input(body)).encode()) // 16 % 2 else judge_by_substring(body)

    with FakeEndpoint(judge_unreliably) as server:
        run_toy_rl(toy, tmp_path, steps=4, prompts=6, grading=server.get_grading_settings())
    rows = [row for row in read_jsonl(tmp_path / "rollouts.jsonl") if row["stop_reason"] == "answered"]
    assert 0.25 < sum(row["base"] is None for row in rows) / len(rows) < 0.75
    assert all(row["base"] in (None, "red" in row["messages"][-1]["content"]) for row in rows)
    assert all(row["advantage"] == 0 for row in rows if row["base"] is None)


@pytest.mark.parametrize(
    ("error_response", "message"),
    [(make_error(500), "could be judged"), (make_error(429, "insufficient_quota"), "out of credit")],
)
def test_a_judge_outage_stops_the_run_with_a_checkpoint(toy, tmp_path, error_response, message):
    # New questions at each step, so that no verdict comes from the cache.
    tasks = write_rows(
        tmp_path / "tasks.jsonl", [{"question": f"Colour {index}?", "answers": ["red"]} for index in range(12)]
    )

    def run_with_judge(output_directory, server):
        searchtune.rl(
            toy.model,
            tasks,
            toy.index,
            output_directory,
            steps=3,
            prompts=4,
            holdout=0,
            learning_rate=1e-3,
            grading=server.get_grading_settings(),
        )

    metrics_file = tmp_path / "resumed" / "metrics.jsonl"
    with FakeEndpoint(
        lambda body: error_response if metrics_file.read_text().count("\n") == 2 else judge_by_substring(body)
    ) as server:
        with pytest.raises(RunError, match=message):
            run_with_judge(tmp_path / "resumed", server)
        assert [path.name for path in (tmp_path / "resumed" / "checkpoints").glob("step-*")] == ["step-000002"]
        server.script = judge_by_substring
        for name in ("resumed", "uninterrupted"):
            run_with_judge(tmp_path / name, server)
    assert read_run_outputs(tmp_path / "resumed") == read_run_outputs(tmp_path / "uninterrupted")


def test_sampling_continues_while_the_judge_is_busy(toy, tmp_path):
    second_request, request_counter = threading.Event(), count(1)

    def wait_for_second_request(body):
        if next(request_counter) > 1:
            second_request.set()
        return judge_by_substring(body) if second_request.wait(20) else make_error(500)

    with FakeEndpoint(wait_for_second_request) as server:
        searchtune.rl(
            toy.model,
            toy.tasks,
            toy.index,
            tmp_path,
            steps=1,
            prompts=2,
            grading=server.get_grading_settings(),
            runtime={"concurrency": 1},
        )
    assert read_jsonl(tmp_path / "metrics.jsonl")[0]["ungraded"] == 0


def test_a_recipe_resolves_relative_reward_functions_and_its_stages_share_a_ledger(toy, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("JUDGE_KEY", "sk-very-secret")
    (tmp_path / "custom.py").write_text(
        "def short(group):\n    return [-len(rollout.response) / 100 for rollout in group.rollouts]\n"
    )
    with FakeEndpoint() as server:
        (tmp_path / "recipe.toml").write_text(
            f"""model = "{toy.model}"
            data.passages = "{toy.index.parent / "passages.jsonl"}"
            data.train = "{toy.tasks}"
            data.test = "{toy.tasks}"
            data.conversations = "{toy.data}"
            grading.judge = "fake:judge"
            grading.endpoints.fake = {{ url = "{server.url}", key_variable = "JUDGE_KEY" }}
            sft.steps = 1
            eval.keep_trained = true
            rl = {{ steps = 1, prompts = 1, reward.functions = ["custom.py:short"] }}"""
        )
        assert searchtune.dry_run(tmp_path / "recipe.toml")["problems"] == []
        assert run_cli("run", tmp_path / "recipe.toml", "--out", tmp_path / "run") == 0
    captured = capsys.readouterr()
    assert f"fake:judge so far: {len(server.requests)} requests" in captured.out
    assert read_jsonl(tmp_path / "run" / "rl" / "metrics.jsonl")[0]["term_short"] < 0
    assert "very-secret" not in captured.out + captured.err
    assert not any(b"very-secret" in file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())
    assert "cannot be reached" in searchtune.dry_run(tmp_path / "recipe.toml")["problems"][0]


def test_the_memory_estimate_includes_a_local_judge_and_the_preference_model(toy, tmp_path):
    pairs = write_rows(tmp_path / "pairs.jsonl", [{"prompt": "?", "chosen": "a", "rejected": "b"}])
    overrides = get_toy_overrides(toy) | {"data.pairs": pairs, "grading.judge": toy.base}
    memory = searchtune.dry_run(RECIPES / "multihop-cpu.toml", overrides)["memory"]
    assert list(memory) == ["sft", "preference", "rl"]
    assert {"the preference model", "the judge and its cache"} <= {requirement["what"] for requirement in memory["rl"]}


def test_the_full_quickstart_runs_every_stage(tiny, tmp_path):
    overrides = {
        "model": tiny,
        "sft.steps": 1,
        "preference.steps": 1,
        "rl.steps": 1,
        "rl.prompts": 2,
        "rl.rubric_share": 0.5,
    }
    summary = searchtune.quickstart(tmp_path, 0, overrides | {"eval.limit": 3, "agent.max_tokens": 4}, full=True)
    assert summary["method"]["preference"].endswith("against replies of sft")
    assert read_jsonl(tmp_path / "rl" / "metrics.jsonl")[0]["rubric_base"] == 0
    assert "Preference model" in (tmp_path / "report.html").read_text()
    questions = [
        {row["question"] for row in read_jsonl(tmp_path / "world" / f"{name}.jsonl")} for name in ("train", "test")
    ]
    assert not questions[0] & questions[1]
