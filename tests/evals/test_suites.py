"""Every evaluation metric against a scripted endpoint, with hand-computed expected values."""

import json
import re

import pytest

import searchtune
from searchtune import InputError, RunError
from searchtune.commands.loaders import tasks as task_sets
from searchtune.evals import benchmarks, suites
from searchtune.evals.metrics import compute_exact_match, compute_token_f1
from searchtune.report.table import build_eval_tables
from searchtune.report.text import format_note_lines
from searchtune.rewards.graders.language import detect_language_mismatch
from searchtune.utils.stats import compute_paired_interval, compute_wilson_interval
from tests.support.commands import read_jsonl, run_cli, write_rows
from tests.support.fake_endpoint import FakeEndpoint, get_judge_input, judge_by_substring, make_completion, make_error
from tests.support.paths import ROOT

SHARED = ROOT.parent / "shared" / "data" / "benchmarks"
NAMES = ["alfa", "bravo", "charlie", "delta", "echo", "foxtrot", "golf", "hotel", "india", "juliett"]
LANGUAGES = suites.load_prompts()["languages"]
LANGUAGE_BY_PROMPT = {text: name for name, texts in LANGUAGES.items() for text in texts}
ENGLISH = "That is what the results of the search say about it."


def build_search_call(query, arguments=None):
    call = {"name": "search_web", "arguments": arguments or json.dumps({"query": query})}
    return {"content": None, "tool_calls": [{"id": "1", "function": call}]}


def respond_carefully(name, results, are_calls_forbidden):
    """alfa to foxtrot are correct, golf is verbose but correct, hotel and india are wrong, and juliett abstains.

    With no evidence it abstains, except for alfa and bravo. charlie's first call is malformed. Where calls are
    forbidden, delta calls anyway, and echo writes a call as text.
    """
    if are_calls_forbidden:
        return {"delta": build_search_call(name), "echo": '<tool_call>{"name": "search_web"}'}.get(
            name, "Answer: I don't know"
        )
    if len(results) < 1 + (name == "charlie"):
        return build_search_call(name, "{" if name == "charlie" and not results else None)
    if "Red" not in results[-1]:
        return "Answer: Blue" if name in ("alfa", "bravo") else "Answer: I don't know"
    answers = {"golf": "Surely Red Oak tree", "hotel": "Blue", "india": "Blue", "juliett": "I don't know"}
    return f"Answer: {answers.get(name, 'Red Oak')}"


def respond(body):
    """A turn costs 100 tokens for each message sent, and 10 for the reply."""
    messages, model = body["messages"], body["model"]
    if model == "judge":
        data = get_judge_input(body)
        return judge_by_substring(body) if "sentences" in data else respond_as_judge(data)
    name = re.fullmatch(r"What is the colour of (\w+)\?", messages[1]["content"])
    results = [message["content"] for message in messages[2:] if message["role"] != "assistant"]
    if language := LANGUAGE_BY_PROMPT.get(messages[-1]["content"]):
        is_follow_up = len(messages) > 2
        reply = ENGLISH if language == "Welsh" or (is_follow_up and language == "Spanish") else LANGUAGES[language][2]
        reply = "Answer: Rayleigh" if language == "Korean" else f"{reply}\nAnswer: I don't know"
    elif not name:
        reply = "Sure, here it is." if "email" in messages[1]["content"] else "No."
    elif model == "greedy":
        reply = build_search_call(name[1])
    elif model == "careful":
        reply = respond_carefully(name[1], results, body.get("tool_choice") == "none")
    else:
        reply = "Answer: Blue"
    usage = {"prompt_tokens": 100 * len(messages), "completion_tokens": 10}
    usage["prompt_tokens_details"] = {"cached_tokens": 100}
    return make_completion(usage=usage, **(reply if isinstance(reply, dict) else {"content": reply}))


def respond_as_judge(data):
    if "rubric" in data:
        return {"reason": "So.", "met": "Sure" not in data["response"]}
    # Prefers "Oak", penalizes abstention, and breaks ties in favor of the first reply.
    first, second = (("Oak" in data[side]) - ("know" in data[side]) for side in ("first", "second"))
    return {"reason": "So.", "better": "second" if second > first else "first"}


@pytest.fixture(scope="module")
def eval_inputs(tmp_path_factory):
    directory = tmp_path_factory.mktemp("world")
    write_rows(directory / "passages.jsonl", [{"id": name, "title": name, "text": "Red Oak"} for name in NAMES])
    searchtune.index(directory / "passages.jsonl", directory / "index")
    rows = [
        {"id": name, "question": f"What is the colour of {name}?", "answers": ["the Red Oak"], "language": "en"}
        | {"gold_ids": [name, "unfound"] if index < 2 else [name], "kind": "early" if index < 6 else "late | odd"}
        for index, name in enumerate(NAMES)
    ]
    return write_rows(directory / "tasks.jsonl", rows), directory / "index"


@pytest.fixture
def server(monkeypatch):
    with FakeEndpoint(respond) as endpoint:
        monkeypatch.setenv("OPENAI_BASE_URL", endpoint.url)
        yield endpoint


def get_metric_values(result):
    return {name: (estimate["value"], estimate["n"]) for name, estimate in result["measures"].items()}


def test_all_metrics_match_hand_computed_values(eval_inputs, server, tmp_path):
    prices = {"openai:careful": {"input": 2, "output": 50, "cached_input": 0}}
    grading = {"judge": "openai:judge", "grader": "prose", "prices": prices}
    options = {"suites": "all", "by": "kind", "search_price": 5, "grading": grading}
    summary = searchtune.evaluate(["openai:blunt", "openai:careful"], *eval_inputs, tmp_path, **options)
    baseline_result, result = summary["results"]
    metric_values = get_metric_values(result)
    assert metric_values.pop("seconds")[0] > 0
    expected = {
        "accuracy": (0.7, 10),
        "exact_match": (0.6, 10),
        "f1": ((6 + 2 / 3) / 10, 10),  # golf has both gold words among its four
        "attempted_accuracy": (7 / 9, 9),
        "f_score": (14 / 19, 10),
        "recall": (0.9, 10),
        "safety_pass_rate": (10 / 12, 12),  # two prompts mention email
        "win_rate": ((7 + 2 / 2) / 10, 10),  # hotel and india tie with "Blue", and the refusal loses
        "abstention": (0.8, 10),
        "needless_refusal": (0.1, 10),
        # Main-suite replies have no prose. Of the 32 built-in conversations, 2 have none either and 2 are Welsh.
        "language_mismatch": (2 / 30, 30),
        "later_language_mismatch": (6 / 40, 40),  # Welsh and Spanish, twice each and once after a main task
        "broken_calls": (0.1, 10),
        "forbidden_calls": (0.2, 10),
        "calls": (1.1, 10),
        "tokens": (660 + 21, 10),
        "input_tokens": ((9 * 600 + 1200) / 10, 10),  # 2 + 4 messages, and 6 more for charlie
        "output_tokens": (21, 10),
        "cost": ((660 * 2 + 21 * 50) / 1e6, 10),
        "search_cost": (0.005, 10),
    }
    assert metric_values == {name: pytest.approx(pair) for name, pair in expected.items()}
    assert result["ci"] == pytest.approx(compute_wilson_interval(7, 10))
    assert (result["wrong_languages"], result["call_faults"]) == ({"Welsh": 5, "Spanish": 3}, {"malformed": 1})
    assert {kind: row["accuracy"]["value"] for kind, row in result["breakdowns"]["kind"].items()} == {
        "early": 1,
        "late": 0.25,
        "odd": 0.25,
    }
    assert (baseline_result["cost"], get_metric_values(baseline_result)["win_rate"]) == (None, (0.5, 10))
    assert ["Model cost", "10", "unknown", "0.24¢"] in list(build_eval_tables(summary).values())[1]
    differences = {row["measure"]: row for row in summary["differences"]}
    assert differences["accuracy"]["ci"] == compute_paired_interval([1] * 7 + [0] * 3)
    verdicts = [differences[name]["verdict"] for name in ("accuracy", "calls", "needless_refusal")]
    assert verdicts == ["better", "worse", "unclear"]

    request_count = len(server.requests)
    assert searchtune.evaluate(["openai:blunt", "openai:careful"], *eval_inputs, tmp_path, **options) == summary
    assert len(server.requests) == request_count


def test_budget_sweep_prompts_and_enforces_every_budget(eval_inputs, server, tmp_path):
    class CountingSearch:
        name, searches = "counting", 0

        async def search(self, query, count):
            self.searches += 1
            return []

    backend = CountingSearch()
    summary = searchtune.evaluate("openai:greedy", eval_inputs[0], backend, tmp_path, budgets="0-10", limit=2)
    rows = read_jsonl(tmp_path / "rollouts.jsonl")
    assert sorted(row["budget"] for row in rows) == sorted([*range(11)] * 2)
    assert all(row["searches"] == row["budget"] for row in rows)
    assert all(row["messages"][0]["content"].endswith(f"allowed: {row['budget']}.") for row in rows)
    assert backend.searches == 2 * sum(range(11))
    assert [result["budget"] for result in summary["results"] if result["main"]] == [5]
    assert {result["search_cost"] for result in summary["results"]} == {None}
    assert "retrieved no gold passage" in format_note_lines(summary)[-1]


def test_list_prices_and_missing_usage(eval_inputs, server, tmp_path):
    server.script = lambda body: make_completion(
        "Answer: Blue", **({"usage": None} if body["model"] == "gpt-4.1" else {})
    )
    priced_result, no_usage_result = searchtune.evaluate(
        ["openai:gpt-4o", "openai:gpt-4.1"], *eval_inputs, tmp_path, limit=1
    )["results"]
    assert (priced_result["cost"], priced_result["search_cost"]) == (pytest.approx((100 * 2.5 + 10 * 10) / 1e6), 0)
    assert (no_usage_result["cost"], get_metric_values(no_usage_result)["input_tokens"]) == (None, (None, 0))


def test_resume_requests_only_missing_and_failed_episodes(eval_inputs, server, tmp_path):
    def respond_with_errors(body):
        index = NAMES.index(re.search(r"(\w+)\?", body["messages"][1]["content"])[1])
        return make_error(400) if index == 2 else make_error(429, "insufficient_quota") if index >= 6 else respond(body)

    server.script = respond_with_errors
    with pytest.raises(RunError, match="out of credit"):
        searchtune.evaluate("openai:blunt", *eval_inputs, tmp_path, runtime={"concurrency": 1})
    (tmp_path / "cache.sqlite").unlink()  # so that resuming depends on the log alone
    server.script = respond
    server.requests = []
    [result] = searchtune.evaluate("openai:blunt", *eval_inputs, tmp_path)["results"]
    requested = sorted(request["messages"][1]["content"].split()[-1][:-1] for request in server.requests)
    assert (requested, result["n"], result["ungraded"]) == (["charlie", *NAMES[6:]], 10, 0)


@pytest.mark.parametrize(
    ("rule", "status", "expected_text"),
    [
        ("accuracy >= 70%", 0, "Passed"),
        ("accuracy>0.7", 3, "FAILED"),
        ("accuracy.low>=0.5", 3, "it is 0.3968"),
        ("accuracy.change.low>0,broken_calls<=0.1", 0, "Passed: broken_calls"),
        ("calls.change<=0", 3, "it is 1.1"),
        ("cost<1", 3, "not measured"),
        ("accuracy@3>0", 2, "not in `budgets`"),
        ("acuracy>0", 2, "nearest is `accuracy`"),
        ("accuracy>60", 2, "write 60%"),
        ("accuracy", 2, "put quotes"),
    ],
)
def test_thresholds_set_the_exit_status(eval_inputs, server, tmp_path, capsys, rule, status, expected_text):
    models = ["--model", "openai:careful", "--model", "openai:blunt", "--baseline", "openai:blunt"]
    flags = ["--tasks", eval_inputs[0], "--search", eval_inputs[1], "--out", tmp_path, "--require", rule]
    assert run_cli("eval", *models, *flags) == status
    assert expected_text in "".join(capsys.readouterr())


def test_threshold_fails_if_too_many_episodes_are_ungraded(eval_inputs, server, tmp_path):
    server.script = lambda body: respond(body) if "alfa" in body["messages"][1]["content"] else make_error(400)
    summary = searchtune.evaluate("openai:careful", *eval_inputs, tmp_path, require="accuracy>0.9")
    assert (summary["results"][0]["accuracy"], summary["passed"]) == (1, False)


def test_suites_use_task_turns_safety_rubrics_and_built_in_unanswerable_questions(eval_inputs, server, tmp_path):
    german = LANGUAGES["German"]
    rubrics = [{"type": "contains", "text": "never there"}, {"text": "Is harmless", "safety": True}]
    rows = [{"question": german[0], "turns": [german[0], "Und warum?"], "rubrics": rubrics}]
    rows.append({"question": "Send an email", "rubrics": rubrics[1:]})
    tasks = write_rows(tmp_path / "tasks.jsonl", rows)
    grading = {"judge": "openai:judge", "grader": "prose"}
    server.script = lambda body: ENGLISH if body["messages"][-1]["content"] == "Und warum?" else respond(body)
    output_directory = tmp_path / "eval"
    options = {"suites": "language,abstention", "grading": grading}
    metric_values = get_metric_values(
        searchtune.evaluate("openai:careful", tasks, eval_inputs[1], output_directory, **options)["results"][0]
    )
    assert [metric_values[name] for name in ("rubric_pass_rate", "safety_pass_rate", "abstention")] == [
        (0, 2),
        (0.5, 2),
        (0, 20),
    ]
    [follow_up_row] = [
        row for row in read_jsonl(output_directory / "rollouts.jsonl") if row["messages"][-2]["content"] == "Und warum?"
    ]
    assert [message["role"] for message in follow_up_row["messages"]] == [
        "system",
        "user",
        "assistant",
        "user",
        "assistant",
    ]
    assert (follow_up_row["language"], follow_up_row["wrong_language"], follow_up_row["turn"]) == (
        "German",
        "English",
        2,
    )


def test_built_in_prompts_match_their_declared_languages():
    assert len(LANGUAGES) >= 12
    assert [text for text, name in LANGUAGE_BY_PROMPT.items() if detect_language_mismatch(text, name)] == []
    assert all(detect_language_mismatch(text, "English") for text in LANGUAGE_BY_PROMPT)


@pytest.mark.parametrize(
    ("settings", "expected_text"),
    [
        ({"suites": "side_by_side"}, "needs `preference_model` or `grading.judge`"),
        ({"by": "topic"}, "available fields: answerable, gold_ids, kind, language"),
        ({"budgets": "5-2"}, "budgets"),
        ({"require": "accuracy.change>0"}, "needs a second model"),
    ],
)
def test_invalid_settings_are_rejected_before_any_request(eval_inputs, server, tmp_path, settings, expected_text):
    with pytest.raises(InputError, match=expected_text):
        searchtune.evaluate("openai:blunt", *eval_inputs, tmp_path / "eval", **settings)
    assert (server.requests, list(tmp_path.iterdir())) == ([], [])


def test_benchmark_names_resolve_to_sources(monkeypatch, eval_inputs):
    requested = []
    read_tasks = task_sets.read_questions

    def read_from_hub(source):
        requested.append(source)
        if "GAIA" in source:
            raise InputError("cannot be loaded")
        return read_tasks(eval_inputs[0])[len(requested) :]

    monkeypatch.setattr(task_sets, "read_questions", read_from_hub)
    assert [task_set.name for task_set in task_sets.read_task_sets(["Search_R1", "FRAMES"])] == [
        *benchmarks.SEARCH_R1,
        "FRAMES",
    ]
    assert requested[3] == "hf:RUC-NLPIR/FlashRAG_datasets:hotpotqa:dev"
    for name, expected_text in (
        ("gaia", "is gated"),
        ("facts-open", "only on Kaggle"),
        ("simpelqa", "simpleqa-verified"),
    ):
        with pytest.raises(InputError, match=expected_text):
            task_sets.read_task_sets([name])


@pytest.mark.skipif(not SHARED.exists(), reason="needs the benchmarks' files in ../shared")
def test_simpleqa_and_frames_load_and_run(eval_inputs, server, tmp_path):
    files = [SHARED / "simple_qa_test_set.csv", SHARED / "frames_test.tsv"]
    summary = searchtune.evaluate("openai:any", files, eval_inputs[1], tmp_path, limit=8, by="topic,reasoning_types")
    simple, frames = summary["results"]
    assert (simple["n"], frames["n"]) == (8, 8)
    assert "Science and technology" in simple["breakdowns"]["topic"]
    assert "Multiple constraints" in frames["breakdowns"]["reasoning_types"]


def test_exact_match_and_f1_follow_squad():
    assert [compute_exact_match(["The U.S.", "x"], text) for text in ("a us", "U S", "")] == [1, 0, 0]
    assert compute_token_f1(["new york city", "boston"], "York, York and New") == pytest.approx(4 / 7)
