"""Support, unlabelled questions, the RAG baseline and forced answers in `eval`, against a scripted endpoint."""

import json

import pytest

import searchtune
from searchtune import InputError
from searchtune.commands.loaders.agent import AgentLoader
from searchtune.evals.side_by_side import score_against_references
from searchtune.report.stages import read_stages
from searchtune.report.verdict import build_comparisons
from searchtune.types import Task, serialize_support
from searchtune.utils.stats import compute_paired_interval
from tests.evals.test_suites import build_search_call
from tests.support.commands import read_jsonl, run_cli, write_rows
from tests.support.fake_endpoint import FakeEndpoint, get_judge_input, judge_by_substring, make_completion, make_error

OFFICES = ["Lisbon", "Oslo", "Quito", "Tunis", "Hanoi", "Perth", "Dakar", "Riga"]
INVENTED_SENTENCE = "Managers must approve every voucher using biometric hardware"
REFUSAL = "I don't know."
AGENT = {"system_prompt": "Cite results as [1].", "result_template": "[{rank}] {text}", "results": 1, "budget": 2}
AGENT_FLAGS = [part for name, value in AGENT.items() for part in (f"--agent.{name.replace('_', '-')}", value)]


def build_passage(office):
    return f"The {office} office grants 25 days of holiday"


def build_reply(body):
    """Every model searches once and cites its result. As RAG, it answers correctly for the first two offices only."""
    messages, model = body["messages"], body["model"]
    if model == "judge":
        return respond_as_judge(body)
    office = next((office for office in OFFICES if f"{office}?" in messages[1]["content"]), None)
    is_rag = messages[1]["content"].startswith("Search results:")
    if body.get("tools") and (len(messages) == 2 or model == "greedy"):
        return make_completion(**build_search_call(office or "pets"))
    if not office or model == "refusing":
        return REFUSAL
    if is_rag and office not in OFFICES[:2]:
        return f"{INVENTED_SENTENCE} [1]."
    suffixes = {"cited": f" {INVENTED_SENTENCE} [1].", "uncited": f" {INVENTED_SENTENCE}."}
    return f"{build_passage(office)} [1].{suffixes.get(model, '')}"


def respond_as_judge(body):
    """In a side-by-side comparison, the longer response wins."""
    data = get_judge_input(body)
    if "first" not in data:
        return judge_by_substring(body)
    return {"reason": "Longer.", "better": max(("first", "second"), key=lambda position: len(data[position]))}


class LengthPreference:
    def compute_probabilities(self, pairs):
        return [0.9 if len(pair.a) > len(pair.b) else 0.1 for pair in pairs]


@pytest.fixture(scope="module")
def eval_inputs(tmp_path_factory):
    directory = tmp_path_factory.mktemp("offices")
    passages = [{"id": office, "title": office, "text": f"{build_passage(office)}."} for office in OFFICES]
    searchtune.index(write_rows(directory / "passages.jsonl", passages), directory / "index")
    rows = [{"id": office, "question": f"How much holiday in {office}?", "answers": ["25 days"]} for office in OFFICES]
    return write_rows(directory / "tasks.jsonl", rows), directory / "index"


@pytest.fixture
def server(monkeypatch):
    with FakeEndpoint(build_reply) as endpoint:
        monkeypatch.setenv("OPENAI_BASE_URL", endpoint.url)
        yield endpoint


def evaluate_models(names, eval_inputs, output_directory, **settings):
    models = {name: f"openai:{name}" for name in names}
    return searchtune.evaluate(models, *eval_inputs, output_directory, agent=AGENT, **settings)


def get_values(summary, metric_name):
    return [result["measures"].get(metric_name, {}).get("value") for result in summary["results"]]


def test_support_and_citations_are_saved_summarized_and_gated(eval_inputs, server, tmp_path):
    rules = ["support.change<0", "citation_precision>=1", "citation_recall>=0.9"]
    summary = evaluate_models(["plain", "refusing", "cited", "uncited"], eval_inputs, tmp_path, limit=2, require=rules)
    assert get_values(summary, "accuracy") == [1, 0, 1, 1]
    assert get_values(summary, "citation_precision") == [1, None, 0.5, 1]
    assert get_values(summary, "citation_recall") == [1, None, 0.5, 0.5]
    assert [check["passed"] for check in summary["thresholds"]] == [True, True, False]
    row = read_jsonl(tmp_path / "rollouts.jsonl")[-1]
    assert (
        row["unsupported_sentences"] == [f"{INVENTED_SENTENCE}."] and row["support"] < get_values(summary, "support")[0]
    )


@pytest.mark.parametrize("support", ["lexical", "judge"])
@pytest.mark.parametrize(("baseline", "expected_wins"), [("plain", [0.5, 0, 0]), ("cited", [1, 0.5, 0])])
def test_invented_sentence_loses_although_the_judge_prefers_it(
    eval_inputs, server, tmp_path, support, baseline, expected_wins
):
    settings = {"suites": "side_by_side", "grading": {"judge": "openai:judge", "support": support}}
    summary = evaluate_models(
        ["plain", "cited", "uncited"], eval_inputs, tmp_path, limit=1, baseline=baseline, **settings
    )
    assert get_values(summary, "win_rate") == expected_wins


def test_invented_sentence_loses_although_the_preference_model_prefers_it(eval_inputs, server, tmp_path):
    evaluate_models(["plain", "cited", "uncited", "refusing"], eval_inputs, tmp_path, limit=1)
    log_path = tmp_path / "rollouts.jsonl"
    plain, cited, uncited, refusing = (row | {"reply": row["messages"][-1]["content"]} for row in read_jsonl(log_path))
    tasks = [Task(OFFICES[0], [{"role": "user", "content": "How much?"}])]

    def compute_win(row, reference):
        score_against_references([row], [reference], tasks, LengthPreference(), 1)
        return row["win"], row["decided_by"]

    for invented in (cited, uncited):
        assert (compute_win(invented, plain), compute_win(plain, invented)) == ((0, "support"), (1, "support"))
    assert compute_win(refusing, cited) == (0, "preference_model")


def test_side_by_side_judge_sees_the_sources_in_both_orders(eval_inputs, server, tmp_path):
    settings = {"suites": "side_by_side", "grading": {"judge": "openai:judge", "support": "off"}}
    summary = evaluate_models(["plain", "cited"], eval_inputs, tmp_path, limit=1, **settings)
    assert (get_values(summary, "win_rate"), get_values(summary, "support")) == ([0.5, 1], [None, None])
    judge_inputs = [get_judge_input(body) for body in server.requests if body["model"] == "judge"]
    forward, reverse = (data for data in judge_inputs if "first" in data)
    assert (forward["first"], forward["second"]) == (reverse["second"], reverse["first"])
    assert forward["first_sources"] == forward["second_sources"] == {"1": f"[1] {build_passage(OFFICES[0])}."}


def test_unlabelled_questions_have_no_accuracy(eval_inputs, server, tmp_path, capsys):
    questions = tmp_path / "questions.txt"
    questions.write_text("How much holiday in Oslo?\n\nCan I bring a cat, or a dog?\n")
    flags = ["--model", "openai:cited", "--tasks", questions, "--search", eval_inputs[1], "--out", tmp_path / "eval"]
    assert run_cli("eval", *flags, *AGENT_FLAGS, "--require", "refusal_rate<=50%") == 0
    output = capsys.readouterr().out
    assert "Accuracy" not in output and "no accuracy: 2." in output
    [result] = json.loads((tmp_path / "eval" / "summary.json").read_text())["results"]
    values = {name: estimate["value"] for name, estimate in result["measures"].items()}
    assert result["accuracy"] is None and "accuracy" not in values
    assert [values[name] for name in ("refusal_rate", "citation_precision", "calls", "tokens")] == [0.5, 0.5, 1, 220]

    assert run_cli("eval", *flags, *AGENT_FLAGS, "--require", "accuracy>=0") == 3
    assert len(read_jsonl(tmp_path / "eval" / "rollouts.jsonl")) == 2


def test_failed_support_judgment_is_ungraded_and_retried(eval_inputs, server, tmp_path):
    def fail_for_oslo(body):
        return make_error(400) if body["model"] == "judge" and "Oslo" in json.dumps(body) else build_reply(body)

    questions = write_rows(tmp_path / "questions.jsonl", [{"question": f"In {office}?"} for office in OFFICES[:2]])
    settings = {"grading": {"judge": "openai:judge"}, "require": "support>0.5"}
    for server.script, expected in ((fail_for_oslo, (1, 1, False)), (build_reply, (2, 0, True))):
        summary = evaluate_models(["plain"], (questions, eval_inputs[1]), tmp_path / "eval", **settings)
        estimate = summary["results"][0]["measures"]["support"]
        assert (estimate["n"], estimate["ungraded"], summary["passed"]) == expected


def test_rows_without_support_are_scored_without_regrading_answers(eval_inputs, server, tmp_path):
    settings = {"limit": 2, "suites": "side_by_side", "grading": {"judge": "openai:judge"}}
    summary = evaluate_models(["plain", "cited"], eval_inputs, tmp_path, **settings)
    new_fields = {*serialize_support(None), "support_scorer", "labelled", "refused", "force_answer"}
    for path in (tmp_path / "rollouts.jsonl", tmp_path / "references.jsonl"):
        write_rows(path, [{name: row[name] for name in row.keys() - new_fields} for row in read_jsonl(path)])
    (tmp_path / "cache.sqlite").unlink()
    server.requests.clear()
    assert evaluate_models(["plain", "cited"], eval_inputs, tmp_path, **settings)["results"] == summary["results"]
    assert server.requests and all("sentences" in get_judge_input(body) for body in server.requests)


def test_rag_baseline_is_paired_gated_and_heads_the_verdict(eval_inputs, server, tmp_path, monkeypatch):
    load_count = 0
    load_responder = AgentLoader.load_responder

    def count_loads(*arguments):
        nonlocal load_count
        load_count += 1
        return load_responder(*arguments)

    monkeypatch.setattr(AgentLoader, "load_responder", count_loads)
    rules = ["accuracy.rag.low>0", "support.rag>0", "tokens.rag@1<=100"]
    summary = evaluate_models(["plain"], eval_inputs, tmp_path, rag_baseline=True, budgets="1,2", require=rules)
    assert load_count == 1
    assert [(result["name"], result["budget"], result["calls"]) for result in summary["results"]] == [
        ("plain (RAG)", 1, 1),
        ("plain", 1, 1),
        ("plain", 2, 1),
    ]
    differences = {row["measure"]: row for row in summary["differences"] if row["main"]}
    assert differences["accuracy"]["ci"] == compute_paired_interval([0] * 2 + [1] * 6)
    assert (differences["tokens"]["difference"], differences["tokens"]["rag"]) == (110, True)
    assert [(check["baseline"], check["passed"]) for check in summary["thresholds"]] == [
        ("plain (RAG)", passed) for passed in (True, True, False)
    ]

    rag_requests = [body for body in server.requests if not body.get("tools")]
    system_prompt, question = (message["content"] for message in rag_requests[0]["messages"])
    assert len(rag_requests) == len(OFFICES) and "[1] The " in question
    assert system_prompt.startswith(AGENT["system_prompt"]) and "Searches allowed" not in system_prompt

    comparison = build_comparisons(read_stages([tmp_path])[1])[-1]
    assert (comparison.title, comparison.priority) == ("plain against plain (RAG)", 0)
    assert [change.name for change in comparison.headlines] == ["accuracy", "support", "tokens"]
    assert [change.name for change in comparison.get_changes("worse")] == ["tokens"]


def test_rag_baseline_is_added_to_a_finished_evaluation(eval_inputs, server, tmp_path):
    evaluate_models(["cited", "plain"], eval_inputs, tmp_path, limit=2)
    server.requests.clear()
    summary = evaluate_models(["cited", "plain"], eval_inputs, tmp_path, limit=2, rag_baseline=True)
    assert (len(server.requests), summary["candidate"]) == (4, "plain")
    assert {(row["model"], row["baseline"], row["rag"]) for row in summary["differences"]} == {
        ("plain", "cited", False),
        ("cited", "cited (RAG)", True),
        ("plain", "plain (RAG)", True),
    }


@pytest.mark.parametrize(
    ("settings", "expected_text"),
    [
        ({"require": "accuracy.rag>0"}, "set `rag_baseline`"),
        ({"require": "accuracy.change>0", "rag_baseline": True}, "write `.rag`"),
        ({"rag_baseline": True, "agent": {"search_first": True}}, "needs a model that calls tools"),
    ],
)
def test_invalid_rag_settings_are_rejected(eval_inputs, server, tmp_path, settings, expected_text):
    with pytest.raises(InputError, match=expected_text):
        searchtune.evaluate("openai:plain", *eval_inputs, tmp_path, **settings)


def test_answer_is_forced_as_in_ask_and_the_attempt_is_counted(eval_inputs, server, tmp_path):
    [result] = evaluate_models(["greedy"], eval_inputs, tmp_path, limit=1)["results"]
    assert (result["accuracy"], result["calls"], result["call_faults"]) == (1, 3, {"over_budget": 1})
    [row] = read_jsonl(tmp_path / "rollouts.jsonl")
    answer = searchtune.ask(row["messages"][1]["content"], "openai:greedy", eval_inputs[1], agent=AGENT)
    assert answer.messages == row["messages"]

    # An earlier release ended such an episode without an answer.
    del row["force_answer"]
    write_rows(tmp_path / "rollouts.jsonl", [row | {"stop_reason": "over_budget"}])
    assert evaluate_models(["greedy"], eval_inputs, tmp_path, limit=1)["results"][0]["accuracy"] == 1


def test_compare_accepts_hosted_models(eval_inputs, server, tmp_path):
    recipe = tmp_path / "recipe.toml"
    recipe.write_text(
        f"""model = "openai:plain"
        stages = ["eval"]
        data = {{ search = "{eval_inputs[1]}", test = "{eval_inputs[0]}" }}
        agent.results = 1
        eval.rag_baseline = true
        [compare.arms.rag]
        agent.search_first = true
        [compare.arms.agent]
        [compare.arms.refusing]
        model = "openai:refusing"
        """
    )
    summary = searchtune.compare(recipe, tmp_path / "out", seeds=1)
    assert [row["value"] for row in summary["results"] if row["measure"] == "accuracy"] == [0.25, 1, 0]
