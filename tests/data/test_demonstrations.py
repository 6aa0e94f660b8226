"""`data demos` with the scripted teacher and with a teacher model, on a real index."""

import json
import re
import signal
import subprocess
import sys
import threading
from collections import Counter
from types import SimpleNamespace

import pytest

import searchtune
from searchtune import InputError, RunError
from searchtune.data.conversations import read_conversations
from searchtune.data.toy_corpus import generate_toy_corpus
from searchtune.rewards.graders.citations import parse_citation_markers
from searchtune.settings.agent import AgentSettings
from searchtune.settings.demos import GuardrailShares
from tests.support.commands import read_jsonl, run_cli, write_rows
from tests.support.fake_endpoint import HANG, FakeEndpoint, get_judge_input, make_completion, make_error
from tests.support.models import make_model

RANKED_AGENT = {"results": 2, "result_template": "[{rank}] {title}: {text}"}
GERMAN_QUESTION = "Wo wurde die Dichterin Ada eigentlich geboren?"
ADA_TASK = {"id": "ada", "question": "Where was Ada born?", "answers": ["Oslo"], "gold_ids": ["a"]}


def build_share_settings(**shares):
    """Return settings that enable only the scenarios in `shares`."""
    zero_shares = dict.fromkeys(GuardrailShares.model_fields, 0)
    return {"shares": zero_shares | shares, "multi_turn_share": 0, "small_budget_share": 0}


@pytest.fixture(scope="module")
def toy_corpus(tmp_path_factory):
    directory = tmp_path_factory.mktemp("world")
    passages, tasks = generate_toy_corpus(0, {"train": 150})
    passages += [{"id": "a", "title": "Ada", "text": "A poet, born in Oslo."}, {"id": "b", "text": "Ada is a name."}]
    searchtune.index(write_rows(directory / "passages.jsonl", passages), directory / "index")
    file = write_rows(directory / "tasks.jsonl", tasks["train"])
    return SimpleNamespace(index=directory / "index", file=file, tasks={task["id"]: task for task in tasks["train"]})


@pytest.fixture
def run_demos(toy_corpus, tmp_path):
    def run_command(tasks=None, output_name="demos.jsonl", **settings):
        file = write_rows(tmp_path / "tasks.jsonl", tasks) if tasks else toy_corpus.file
        return searchtune.demos(file, toy_corpus.index, tmp_path / output_name, **settings), read_jsonl(
            tmp_path / output_name
        )

    return run_command


def get_queries(row):
    calls = [call for message in row["messages"] for call in message.get("tool_calls", [])]
    return [call["function"]["arguments"]["query"] for call in calls]


def get_result_ids(row):
    return [passage_id for message in row["messages"] for passage_id in message.get("result_ids", [])]


def get_final_reply(row):
    return row["messages"][-1]["content"]


def test_paired_guardrails_share_their_question_and_an_sft_step(run_demos, tmp_path):
    agent = {"results": 2, "no_search_notice": "Do not search."}
    shares = build_share_settings(abstain=0.5, no_search=0.5)
    _, rows = run_demos(limit=8, paired=True, spare_searches=0, agent=agent, **shares)
    assert {row["lessons"][0] for row in rows[1::2]} == {"abstain", "no_search"}
    for ordinary, variant in zip(rows[::2], rows[1::2], strict=True):
        assert ordinary["lessons"] == ["answer"] and ordinary["pair_id"] == variant["pair_id"]
        assert ordinary["messages"][1] == variant["messages"][1]
        is_forbidden = variant["lessons"] == ["no_search"]
        assert get_queries(variant) == ([] if is_forbidden else get_queries(ordinary)[:1])
        assert variant["messages"][0]["content"].endswith("0. Do not search." if is_forbidden else "allowed: 5.")

    model = make_model(tmp_path / "model")
    token_counts = []
    for batch_size, data in ((1, rows[:2]), (2, [row | {"pair_id": None} for row in rows[:2]])):
        output_directory = tmp_path / f"sft-{batch_size}"
        searchtune.sft(
            model, write_rows(tmp_path / "data.jsonl", data), output_directory, steps=1, batch_size=batch_size
        )
        token_counts.append(read_jsonl(output_directory / "metrics.jsonl")[0]["trained_tokens"])
    assert token_counts[0] == token_counts[1]


def test_scripted_teacher_abstains_only_after_unsuccessful_search(run_demos, toy_corpus):
    _, rows = run_demos(agent={"results": 2}, **build_share_settings(abstain=1))
    abstentions = [row for row in rows if row["lessons"] == ["abstain"]]
    assert len(rows) == 150 and len(abstentions) > 100
    for row in abstentions:
        task = toy_corpus.tasks[row["id"]]
        assert get_final_reply(row) == "Answer: I don't know" and get_queries(row)
        assert not set(get_result_ids(row)) & set(task["gold_ids"])
        assert task["answers"][0] not in json.dumps(row["messages"])


def test_abstain_scenario_is_skipped_if_another_passage_contains_answer(run_demos):
    _, [row] = run_demos([ADA_TASK | {"answers": ["Ada"]}], **build_share_settings(abstain=1))
    assert (row["lessons"], get_final_reply(row)) == (["answer"], "Answer: Ada")


@pytest.mark.parametrize(
    ("task", "settings"),
    [
        (ADA_TASK, build_share_settings(no_search=1)),
        (ADA_TASK | {"tool_choice": "none"}, {}),
        (ADA_TASK, {"agent": {"budget": 0}}),
    ],
)
def test_scripted_teacher_abstains_when_search_is_disabled(run_demos, task, settings):
    _, [row] = run_demos([task], **settings)
    assert (get_queries(row), get_final_reply(row), row["budget"]) == ([], "Answer: I don't know", 0)
    assert row["messages"][0]["content"].endswith("allowed: 0.")


def test_scripted_teacher_retries_failed_search_and_uses_prompt_evidence(run_demos, caplog):
    _, [row] = run_demos([ADA_TASK], **build_share_settings(failure=1))
    assert (get_queries(row), row["messages"][3]["content"]) == (["Ada", "Ada"], "Error: the search failed.")
    assert get_final_reply(row) == "Answer: Oslo" and "failed" not in caplog.text
    _, [row] = run_demos([ADA_TASK], "given.jsonl", **build_share_settings(given=1))
    assert (get_queries(row), get_final_reply(row)) == ([], "Answer: Oslo") and "born in Oslo" in row["messages"][1][
        "content"
    ]


def test_citations_refer_to_gold_passages_across_turns(run_demos, toy_corpus):
    summary, rows = run_demos(agent=RANKED_AGENT, **build_share_settings() | {"multi_turn_share": 0.5})
    assert all(summary["conversations"].values())
    assert sorted(task_id for row in rows for task_id in row["origin"]["task_ids"]) == sorted(toy_corpus.tasks)
    for row in rows:
        cited_ids = {get_result_ids(row)[int(rank) - 1] for [rank] in parse_citation_markers(get_final_reply(row))}
        assert cited_ids == set(toy_corpus.tasks[row["origin"]["task_ids"][-1]]["gold_ids"])
    assert not any(parse_citation_markers(get_final_reply(row)) for row in run_demos(output_name="plain.jsonl")[1])


@pytest.mark.parametrize(
    ("rubric", "expected_body"),
    [
        ({"type": "list", "numbered": True}, "1. A poet, born in Oslo."),
        ({"type": "length", "min": 4}, "A poet, born in Oslo."),
        ({"type": "table"}, "| Fact | Source |\n| --- | --- |\n| A poet, born in Oslo. | Ada |"),
        ({"type": "table", "columns": ["Answer", "Source"]}, "| Answer | Source |\n| --- | --- |\n| Oslo | Ada |"),
        ({"type": "json", "keys": ["answer", "sources"]}, '{"answer": "Oslo", "sources": ["Ada"]}'),
        ({"type": "list", "min": 3}, None),
        ({"type": "json", "keys": ["population"]}, None),
        ({"type": "language", "language": "de"}, None),
        ({"type": "citations"}, None),
        ("Is polite.", None),
    ],
)
def test_scripted_teacher_satisfies_supported_rubrics_and_drops_others(run_demos, rubric, expected_body):
    tasks = [ADA_TASK | {"rubrics": [rubric]}]
    if expected_body:
        assert get_final_reply(run_demos(tasks)[1][0]) == f"{expected_body}\n\nAnswer: Oslo"
    else:
        with pytest.raises(InputError, match="1 needs a teacher model"):
            run_demos(tasks)


def test_sft_trains_on_all_scenarios_with_recorded_budget(run_demos, tmp_path, chat):
    examples_file = write_rows(
        tmp_path / "custom.jsonl",
        [{"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yo"}]}],
    )
    summary, rows = run_demos(
        agent=RANKED_AGENT, examples=[str(examples_file)], shares={"no_search": 0.1, "given": 0.1, "format": 0.2}
    )
    assert set(summary["lessons"]) == {"answer", "follow_up", "example", *GuardrailShares.model_fields} - {"language"}
    agent = AgentSettings(**RANKED_AGENT)
    for row, transcript in zip(rows, read_conversations(tmp_path / "demos.jsonl"), strict=True):
        episodes = chat.encode_episodes(*transcript.apply_agent_settings(agent))
        assert len(episodes) == sum(message["role"] == "user" for message in row["messages"])
        for episode in episodes:
            prompt_budgets = re.findall(r"Searches allowed: (\d+)", chat.tokenizer.decode(episode.ids))
            completion_text = chat.tokenizer.decode([episode.ids[index] for index in episode.completion_indices])
            assert prompt_budgets == [str(row.get("budget", 5))] and completion_text.count("<tool_call>") <= int(
                prompt_budgets[0]
            )
    model = make_model(tmp_path / "base", max_position_embeddings=16384)
    searchtune.sft(model, tmp_path / "demos.jsonl", tmp_path / "sft", steps=1, batch_size=4)
    [metrics] = read_jsonl(tmp_path / "sft" / "metrics.jsonl")
    assert metrics["dropped_rows"] == 0 < metrics["trained_tokens"]


def build_search_reply(*texts):
    calls = [{"function": {"name": "search_web", "arguments": json.dumps({"query": text})}} for text in texts]
    return make_completion(None, tool_calls=calls, reasoning_content="The rules say to search.")


def respond_as_teacher(body):
    """A fake teacher that answers only from the last message."""
    system_prompt = body["messages"][0]["content"]
    last_message = body["messages"][-1]
    if "response_format" in body:
        return (
            {"reason": "Fine.", "met": True} if "rubric" in get_judge_input(body) else {"translation": GERMAN_QUESTION}
        )
    question = [message["content"] for message in body["messages"] if message["role"] == "user"][-1]
    if "poem" in question or "shorter" in question:
        return f"Roses are red. ({len(body['messages'])})"
    if match := re.search(r"(\[\d+\] )?Ada\W+A poet", last_message["content"]):
        sentence = "Sie wurde in der Stadt Oslo geboren." if question == GERMAN_QUESTION else "She was born in Oslo."
        return f"{sentence} {match[1] if 'cite each' in system_prompt else ''}\nAnswer: Oslo"
    if body.get("tool_choice") != "none" and (last_message["role"] == "user" or "failed" in last_message["content"]):
        return build_search_reply("Ada")
    return "Answer: I don't know"


def build_teacher_settings(server, **grading):
    return {
        "model": "fake:teacher",
        "grading": server.get_service_settings() | grading,
        "languages": ["de"],
        "agent": RANKED_AGENT,
    }


@pytest.mark.parametrize(
    ("scenario_name", "expected_query_count", "expected_reply"),
    [
        ("abstain", 1, "Answer: I don't know"),
        ("no_search", 0, "Answer: I don't know"),
        ("given", 0, "She was born in Oslo. \nAnswer: Oslo"),
        ("failure", 2, "She was born in Oslo. [1] \nAnswer: Oslo"),
        ("language", 1, "Sie wurde in der Stadt Oslo geboren. [1] \nAnswer: Oslo"),
    ],
)
def test_model_teacher_demonstrates_guardrail_scenario(run_demos, scenario_name, expected_query_count, expected_reply):
    with FakeEndpoint(respond_as_teacher) as server:
        _, [row] = run_demos([ADA_TASK], **build_teacher_settings(server), **build_share_settings(**{scenario_name: 1}))
    assert (row["lessons"], len(get_queries(row)), get_final_reply(row)) == (
        [scenario_name],
        expected_query_count,
        expected_reply,
    )
    assert row["messages"][0]["content"] == AgentSettings().format_system_prompt(row["budget"])
    assert "rules" not in json.dumps(row)
    assert (row["origin"]["teacher"], row["origin"]["files"]) == ("fake:teacher", ["tasks.jsonl"])


def test_model_teacher_demonstrates_multi_turn_instructions(run_demos, tmp_path):
    rows = [{"id": "ada", "turns": ["Write a poem.", "Make it shorter."]}, {"prompt": "Suggest a name."}]
    with FakeEndpoint(respond_as_teacher) as server:
        prompts = [str(write_rows(tmp_path / "prompts.jsonl", rows))]
        summary, [_, chat] = run_demos(
            [ADA_TASK], prompts=prompts, **build_teacher_settings(server), **build_share_settings()
        )
    expected_contents = ["Write a poem.", "Roses are red. (2)", "Make it shorter.", "Roses are red. (4)"]
    assert [message["content"] for message in chat["messages"][1:]] == expected_contents
    assert (summary["funnel"]["dropped"], chat["origin"]["files"]) == ({"searched without need": 1}, ["prompts.jsonl"])


@pytest.mark.parametrize(
    ("turns", "reason"),
    [
        ([build_search_reply("Ada"), "[1]\nAnswer: Rome"], "wrong answer"),
        ([build_search_reply("Ada"), "Answer: Oslo"], "a rubric is not met"),
        ([build_search_reply("name"), "[1]\nAnswer: Oslo"], "answer not in the results"),
        ([build_search_reply("Ada", "poet", "Oslo"), "[1]\nAnswer: Oslo"], "too many searches"),
        ([build_search_reply("Ada"), build_search_reply("ADA"), "[1]\nAnswer: Oslo"], "too many searches"),
        ([build_search_reply(""), build_search_reply("Ada"), "[1]\nAnswer: Oslo"], "an invalid call"),
        ([build_search_reply("Ada"), "Sie wurde in der Stadt Oslo geboren [1].\nAnswer: Oslo"], "in another language"),
        ([make_completion("[1]\nAnswer: Oslo", "length")], "no final reply"),
        ([make_error(500)], "the model failed"),
    ],
)
def test_invalid_rollout_is_dropped_with_reason(run_demos, tmp_path, turns, reason):
    server = FakeEndpoint(lambda body: turns[sum(message["role"] == "assistant" for message in body["messages"])])
    with server, pytest.raises(RunError, match=f"-1  {reason}"):
        run_demos([ADA_TASK], **build_teacher_settings(server))
    assert not (tmp_path / "demos.jsonl").exists()


def test_rollout_with_fewest_searches_is_selected(run_demos):
    pending_replies = [build_search_reply("Ada", "poet")]
    with FakeEndpoint(lambda body: pending_replies.pop() if pending_replies else respond_as_teacher(body)) as server:
        _, [row] = run_demos([ADA_TASK], **build_teacher_settings(server), **build_share_settings())
        assert (get_queries(row), len(server.requests)) == (["Ada"], 4)


NUMBERED_TASKS = [ADA_TASK | {"id": str(number), "question": f"Where was Ada born? ({number})"} for number in range(12)]


def test_run_resumes_after_spending_cap_and_model_failures(run_demos):
    barrier = threading.Barrier(4, timeout=20)
    failing_markers = {"(3)"}

    def respond(body):
        if len(server.requests) <= 4:
            barrier.wait()
        return (
            make_error(500)
            if any(marker in json.dumps(body) for marker in failing_markers)
            else respond_as_teacher(body)
        )

    with FakeEndpoint(respond) as server:

        def run_with_cap(spending_cap):
            prices = {"fake:teacher": {"input": 0, "output": 1e5}}  # $1 per reply, $2 reserved per request
            settings = build_teacher_settings(server, prices=prices, spending_cap=spending_cap) | {
                "agent": RANKED_AGENT | {"max_tokens": 20}
            }
            return run_demos(NUMBERED_TASKS, **settings, **build_share_settings())

        with pytest.raises(RunError, match="spending cap"):
            run_with_cap(10)
        assert len(server.requests) <= 12
        assert run_with_cap(100)[0]["funnel"] == {"entered": 12, "dropped": {"the model failed": 1}, "kept": 11}
        failing_markers.clear()
        summary, rows = run_with_cap(100)
        assert len(rows) == 12 and 24 <= summary["spending"][0]["at_most"] <= 26  # the cap may cancel a request
    assert run_with_cap(100) == (summary, rows)  # a finished job needs no server
    with pytest.raises(InputError, match="already exists"):
        run_demos(NUMBERED_TASKS)


def test_resume_after_sigkill_repeats_only_in_flight_request(toy_corpus, tmp_path, capsys):
    request_hung = threading.Event()

    def respond(body):
        if len(server.requests) == 10:
            request_hung.set()
            return HANG
        return respond_as_teacher(body)

    with FakeEndpoint(respond) as server:
        command = [
            "data",
            "demos",
            "--tasks",
            write_rows(tmp_path / "tasks.jsonl", NUMBERED_TASKS),
            "--search",
            toy_corpus.index,
        ]
        command += ["--out", tmp_path / "out.jsonl", "--model", "fake:teacher", "--no-guardrails"]
        command += ["--grading.endpoints.fake.url", server.url]
        with subprocess.Popen([sys.executable, "-m", "searchtune", *command, "--runtime.concurrency", "1"]) as process:
            assert request_hung.wait(60)
            process.send_signal(signal.SIGKILL)
        assert run_cli(*command) == 0
    assert sorted(Counter(map(json.dumps, server.requests)).values())[-2:] == [
        1,
        2,
    ]  # only the in-flight request repeats
    assert len(read_jsonl(tmp_path / "out.jsonl")) == 12 and "12  kept" in capsys.readouterr().out


def test_local_model_works_as_teacher(toy, tmp_path):
    summary = searchtune.demos(
        toy.tasks, toy.index, tmp_path / "out.jsonl", model=str(toy.model), samples=4, coach=False, temperature=1
    )
    assert summary["funnel"]["kept"] >= 4
    assert {get_final_reply(row) for row in read_jsonl(tmp_path / "out.jsonl")} == {"Answer: red"}


@pytest.mark.parametrize(
    ("settings", "expected_error"),
    [
        ({"shares": {"abstain": 0.9}}, "more than 1"),
        ({"prompts": ["any.jsonl"]}, "need a teacher"),
        ({"model": "openai:any", "languages": ["Elvish"]}, "'Elvish'"),
    ],
)
def test_invalid_settings_raise_input_error(run_demos, settings, expected_error):
    with pytest.raises(InputError, match=expected_error):
        run_demos(**settings)
