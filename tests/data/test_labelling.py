"""`data label` with a scripted model and a real index, and the documents of `data rubrics --search`."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

import searchtune
from searchtune import InputError, RunError
from searchtune.data.labelling import generator, verification
from searchtune.data.labelling.questions import MAX_CONTEXT_TURNS, split_conversations
from searchtune.data.labelling.research import Passage
from searchtune.data.tasks import read_questions, read_tasks
from searchtune.types import Task
from searchtune.utils.conversation_log import open_conversation_log
from tests.support.commands import read_jsonl, run_cli, write_rows
from tests.support.fake_endpoint import (
    FakeEndpoint,
    get_judge_input,
    judge_by_substring,
    make_completion,
    make_error,
)
from tests.support.rubric_models import CORRECTION_PROMPT, FakeRubricModels, is_research_request

PASSAGES = [
    {
        "id": "backup",
        "title": "Backups",
        "text": "Run \u201cvault  dump\u201d to back up.\nIt doesn\u2019t lock tables.",
    },
    {"id": "port", "title": "Network", "text": "The server listens on port 7070 by default."},
]
QUESTION = "How do I back up?"
ANSWER = "Use vault dump."
POINT = {"statement": "Back up with vault dump.", "quote": 'Run "vault dump" to back up.', "keywords": ["vault dump"]}
INVENTED_POINT = POINT | {"statement": "It is fast.", "quote": "It is very fast."}
UNSUPPORTED_POINT = POINT | {"statement": "Backups are encrypted.", "quote": "It doesn't lock tables."}
WORDS = [
    "Set",
    "max_size,",
    "caf\u00e9",
    "(on);",
    "1,000",
    "3.5",
    "-5",
    "-j",
    "isn't",
    "C++",
    "a>=b",
    "x.",
    "\u8bbe\u7f6e",
]


def build_label(*points, outcome="answerable", answer=ANSWER):
    return {"reason": "So.", "outcome": outcome, "answer": answer, "points": list(points)}


def build_messages(*texts):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


def build_script(*labels, queries=("back up", "port"), notes="See [1]."):
    """The researcher sends `queries` at once. The writer returns the first label, and the last one as a rewrite."""

    def build_reply(body):
        if "tools" in body:
            if body["messages"][-1]["role"] == "tool" or not queries:
                return notes
            functions = [{"name": "search_web", "arguments": json.dumps({"query": query})} for query in queries]
            calls = [{"id": "c", "type": "function", "function": function} for function in functions]
            return make_completion(None, "tool_calls", tool_calls=calls)
        data = get_judge_input(body)
        return labels[-1 if "draft" in data else 0] if "notes" in data else judge_by_substring(body)

    return build_reply


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    directory = tmp_path_factory.mktemp("manual")
    searchtune.index(write_rows(directory / "passages.jsonl", PASSAGES), directory / "index")
    return directory / "index"


@pytest.fixture
def server():
    with FakeEndpoint(build_script(build_label(POINT))) as endpoint:
        yield endpoint


@pytest.fixture
def run_label(server, index, tmp_path):
    def run_command(questions=(QUESTION,), grading=(), **settings):
        (tmp_path / "questions.txt").write_text("\n".join(questions))
        grading = server.get_service_settings() | dict(grading)
        output_file = tmp_path / "tasks.jsonl"
        summary = searchtune.label(
            tmp_path / "questions.txt", index, output_file, model="fake:m", grading=grading, **settings
        )
        return summary, read_jsonl(output_file)

    return run_command


def test_cli_writes_tasks_and_saves_dropped_questions(server, index, tmp_path, capsys):
    rows = [{"id": "a", "question": QUESTION, "answer": "Ask IT.", "team": "ops"}, {"id": "b", "question": QUESTION}]
    point = POINT | {"keywords": ["vault dump", "back up", "Use", "Run", " "]}
    server.script = build_script(build_label(point))
    command = ["data", "label", write_rows(tmp_path / "in.jsonl", rows), "--search", index, "--model", "fake:m"]
    command += ["--out", tmp_path / "tasks.jsonl", "--grading.endpoints.fake.url", server.url]
    assert run_cli(*command) == 0
    assert "tasks.dropped.jsonl" in capsys.readouterr().out
    [task] = read_tasks(tmp_path / "tasks.jsonl")
    assert (task.id, task.answers, task.extra["gold_ids"], task.extra["team"]) == ("a", [ANSWER], ["backup"], "ops")
    rubric_text = "The response conveys this: Back up with vault dump."
    assert task.rubrics == [{"type": "judge", "text": rubric_text, "keywords": ["vault dump"]}]
    assert task.extra["origin"]["given_answers"] == ["Ask IT."]
    [dropped] = read_jsonl(tmp_path / "tasks.dropped.jsonl")
    assert (dropped["id"], dropped["reason"], dropped["duplicate_of"]) == ("b", "duplicate", "a")
    [label_input] = [get_judge_input(body) for body in server.requests if '"notes"' in body["messages"][-1]["content"]]
    assert [passage["title"] for passage in label_input["passages"]] == ["Backups"]

    request_count = len(server.requests)
    assert run_cli(*command) == 0
    assert run_cli(*command, "--max-points", 1) == 2
    assert len(server.requests) == request_count


def test_rejected_points_are_rewritten_once_and_then_dropped(server, run_label):
    server.script = build_script(build_label(INVENTED_POINT), build_label(POINT, POINT, UNSUPPORTED_POINT))
    summary, [row] = run_label()
    assert [rejection["reason"] for rejection in row["origin"]["rewritten_after"]] == [verification.QUOTE_NOT_FOUND]
    assert summary["point_funnel"]["dropped"] == {"duplicate": 1, verification.UNSUPPORTED_POINT: 1}
    assert row["evidence"] == [{"id": "backup", "quote": POINT["quote"]}]


@pytest.mark.parametrize(
    ("label", "reason"),
    [
        (build_label(INVENTED_POINT, UNSUPPORTED_POINT), generator.NO_VERIFIED_POINT),
        # The second point's quote supports the first point, but its own does not.
        (
            build_label(UNSUPPORTED_POINT | {"statement": "Use dump."}, POINT | {"statement": "It is free."}),
            generator.NO_VERIFIED_POINT,
        ),
        (build_label(POINT, answer=f"{ANSWER} Backups are encrypted."), verification.UNSUPPORTED_ANSWER),
        (build_label(POINT, answer=""), verification.UNSUPPORTED_ANSWER),
        (build_label(outcome="unanswerable"), generator.TOO_FEW_SEARCHES),
        (build_label(outcome="no_question"), "asks nothing of the documents"),
    ],
)
def test_unverified_labels_are_saved_with_the_reason(server, run_label, tmp_path, label, reason):
    server.script = build_script(label, queries=("back up", "Back up!", "port"))
    with pytest.raises(RunError, match="nothing was kept"):
        run_label()
    [dropped] = read_jsonl(tmp_path / "tasks.dropped.jsonl")
    assert (dropped["messages"], dropped["reason"]) == (build_messages(QUESTION), reason)


def test_question_is_unanswerable_after_several_queries(server, run_label):
    server.script = build_script(build_label(POINT, outcome="unanswerable"), queries=("price", "cost", "licence"))
    summary, [row] = run_label(["What does it cost?"])
    assert (summary["unanswerable"], row["answerable"]) == (1, False)
    assert row.keys().isdisjoint({"answers", "rubrics", "gold_ids"})


def test_failed_requests_are_saved_without_the_key_and_retried(server, run_label, tmp_path, monkeypatch):
    monkeypatch.setenv("LABEL_KEY", key := "sk-label-0123456789abcdef")
    grading = server.get_service_settings(key_variable="LABEL_KEY")
    questions = [QUESTION, "Fail the research?", "Fail the label?"]
    script = server.script

    def fail_some_requests(body):
        failing_question = "Fail the research?" if "tools" in body else "Fail the label?"
        return make_error(500, message=key) if failing_question in str(body["messages"]) else script(body)

    server.script = fail_some_requests
    summary, _ = run_label(questions, grading)
    assert summary["funnel"] == {"entered": 3, "dropped": {generator.REQUEST_FAILED: 2}, "kept": 1}
    assert all(row["error"] for row in read_jsonl(tmp_path / "tasks.dropped.jsonl"))
    assert not any(key.encode() in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())

    server.script = script
    server.requests.clear()
    _, rows = run_label(questions, grading)
    assert [row["messages"][0]["content"] for row in rows] == questions
    assert read_jsonl(tmp_path / "tasks.dropped.jsonl") == []
    assert QUESTION not in str(server.requests)


def test_run_resumes_after_spending_cap_without_repeating_a_request(server, run_label):
    grading = {"prices": {"fake:m": {"input": 0, "output": 1e5}}, "reply_tokens": 20}  # $1 per request
    with pytest.raises(RunError, match=r"raise `grading\.spending_cap`"):
        run_label(grading=grading | {"spending_cap": 4.5}, max_tokens=20)
    summary, rows = run_label(grading=grading | {"spending_cap": 100}, max_tokens=20)
    assert (len(rows), summary["spending"][0]["requests"]) == (1, 5)


def test_labelled_tasks_are_graded_with_and_without_a_judge(server, run_label, index, tmp_path):
    run_label()
    for name, grading in (("keyless", server.get_service_settings()), ("judged", server.get_grading_settings())):
        for response, grade in ((ANSWER, "correct"), ("Copy the files.", "incorrect")):
            server.script = build_script(notes=response)
            output_directory = tmp_path / f"{name}-{grade}"
            searchtune.evaluate("fake:m", tmp_path / "tasks.jsonl", index, output_directory, grading=grading)
            [rollouts_file] = output_directory.rglob("rollouts.jsonl")
            assert [row["grade"] for row in read_jsonl(rollouts_file)] == [grade]


def test_keywords_accept_a_short_answer_without_a_judge(server, run_label, tmp_path):
    answer = "Any operator may run vault dump, which makes a consistent copy and never holds or blocks other tables."
    server.script = build_script(build_label(POINT, answer=answer))
    _, [row] = run_label()
    rows = [row | {"id": response, "response": response} for response in (ANSWER, answer.replace("dump", "copy"))]
    searchtune.grade(write_rows(tmp_path / "responses.jsonl", rows), tmp_path / "graded.jsonl")
    assert [row["grade"] for row in read_jsonl(tmp_path / "graded.jsonl")] == ["correct", "incorrect"]


def test_labelled_tasks_yield_demonstrations(server, run_label, index, tmp_path):
    run_label()
    server.script = build_script(queries=["back up"], notes=ANSWER)
    settings = {"model": "fake:m", "grading": server.get_service_settings() | {"grader": "prose"}}
    summary = searchtune.demos(tmp_path / "tasks.jsonl", index, tmp_path / "demos.jsonl", **settings)
    assert summary["funnel"]["kept"] == 1


def test_chat_logs_yield_each_user_turn_once_with_its_earlier_turns(tmp_path):
    messages = build_messages(QUESTION, "Use dump [1].", "Does it lock?", "No.")
    call = {"function": {"name": "lookup", "arguments": "{}"}}
    tool_turns = [{"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": "Old."}]
    write_rows(tmp_path / "chat.jsonl", [{"messages": [messages[0], *tool_turns, *messages[1:]]}])
    with open_conversation_log(tmp_path / "serve.jsonl", key="") as log:
        log.append_conversation("a", messages[:1], messages[1]["content"], [])
        log.append_feedback("a", "down", "")
        log.append_conversation("b", messages[:3], "", [])
    for name in ("chat.jsonl", "serve.jsonl"):
        questions = split_conversations(read_questions(tmp_path / name))
        assert [question.messages for question in questions] == [messages[:1], messages[:3]]


def test_context_of_a_long_conversation_is_bounded():
    questions = split_conversations([Task("t", build_messages(*map(str, range(201))))])
    assert len(questions) == 101
    assert max(len(question.messages) for question in questions) == 2 * MAX_CONTEXT_TURNS + 1


@pytest.mark.parametrize(
    ("quote", "is_found"),
    [
        ("set `max_size` to 1,000 - the user's", True),
        ("a=b", True),
        ("\u8bbe\u7f6e", True),
        ("You can", False),
        ("to 100", False),
        ("You set max_size", False),
        ("a > b", False),
        ("...", False),
    ],
)
def test_quotes_match_despite_typography_but_not_with_other_words(quote, is_found):
    text = "You cannot set max_size to\u00a01000 \u2014 the user\u2019s \ufb01le has a = b. \u8bf7\u8bbe\u7f6e\u5b83"
    assert bool(verification.find_quoted_passage(quote, [Passage("p", "Limits", text, True)])) is is_found


@given(st.lists(st.sampled_from(WORDS), min_size=1, max_size=8), st.data())
def test_any_run_of_words_is_found_with_other_spacing(words, data):
    start = data.draw(st.integers(0, len(words) - 1))
    quote = "\n ".join(words[start : data.draw(st.integers(start + 1, len(words)))])
    assert verification.find_quoted_passage(quote, [Passage("p", "Title", " ".join(words), True)])


def test_rubric_writer_and_reviewer_see_the_documents(server, index, tmp_path):
    models, research = FakeRubricModels(), build_script()
    server.script = lambda body: research(body) if is_research_request(body) else models(body)
    prompts = write_rows(tmp_path / "prompts.jsonl", [{"prompt": CORRECTION_PROMPT}])
    settings = {"model": "fake:m", "samples": 0, "grading": server.get_service_settings()}
    searchtune.rubrics(prompts, tmp_path / "out.jsonl", index, **settings)
    documents = [get_judge_input(body)["documents"] for body in server.requests if '"documents"' in str(body)]
    assert [[passage["title"] for passage in passages] for passages in documents] == [["Backups"]] * 3
    assert sum(map(is_research_request, server.requests)) == 2
    with pytest.raises(InputError, match="another `search`"):
        searchtune.rubrics(prompts, tmp_path / "out.jsonl", **settings)
