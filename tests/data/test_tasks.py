"""Reading tasks and conversations, the holdout split, and the toy corpus."""

import json
from collections import Counter

import pytest

import searchtune
from searchtune import InputError
from searchtune.commands.recipe.world import QUESTION_COUNTS, GeneratedCorpus
from searchtune.data.conversations import infer_agent_settings, read_conversations
from searchtune.data.tasks import read_questions, read_tasks, split_holdout
from searchtune.data.toy_corpus import generate_toy_corpus
from searchtune.settings.agent import AgentSettings
from searchtune.settings.recipe import WorldSettings
from searchtune.utils.text import contains_phrase
from tests.support.commands import read_jsonl, write_rows
from tests.support.markers import needs_shared
from tests.support.models import TOOLS
from tests.support.paths import SHARED

USER = {"role": "user", "content": "Hi"}
REPLY = {"role": "assistant", "content": "Hello"}


def test_toy_corpus_train_split_is_independent_of_test_size():
    small, large = (GeneratedCorpus(0, WorldSettings(full=True, test_questions=count)) for count in (8, 192))
    assert Counter(task.is_chat for task in small.build_tasks()["test"]) == {False: 8, True: 4}
    assert small.build_tasks()["train"] == large.build_tasks()["train"]
    assert small.cache_key != large.cache_key


def test_toy_corpus_splits_are_disjoint_and_all_questions_are_solvable(tmp_path):
    sizes = QUESTION_COUNTS | {"test": 192}
    passages, tasks = generate_toy_corpus(0, sizes)
    assert len({passage["id"] for passage in passages}) == len(passages)
    assert {split: len(rows) for split, rows in tasks.items()} == sizes
    gold_ids_by_split = [{name for task in rows for name in task["gold_ids"]} for rows in tasks.values()]
    assert sum(map(len, gold_ids_by_split)) == len(set.union(*gold_ids_by_split))
    assert Counter(task["hops"] for task in tasks["test"]) == {1: 64, 2: 64, 3: 64}
    assert not any(contains_phrase(task["question"], task["answers"][0]) for task in tasks["test"])

    searchtune.index(write_rows(tmp_path / "passages.jsonl", passages), tmp_path / "index")
    test_file = write_rows(tmp_path / "test.jsonl", tasks["test"])
    settings = {"agent": {"results": 2}, "guardrails": False, "multi_turn_share": 0}
    assert (
        searchtune.demos(test_file, tmp_path / "index", tmp_path / "demos.jsonl", **settings)["funnel"]["kept"] == 192
    )
    budgets = set()
    for demo, task in zip(read_jsonl(tmp_path / "demos.jsonl"), tasks["test"], strict=True):
        calls = [message["tool_calls"][0] for message in demo["messages"] if "tool_calls" in message]
        queries = [call["function"]["arguments"]["query"] for call in calls]
        assert queries == task["gold_ids"]
        assert demo["messages"][-1]["content"] == f"Answer: {task['answers'][0]}"
        assert demo["messages"][0]["content"].endswith(f"allowed: {demo['budget']}.")
        budgets.add(demo["budget"])
    assert budgets == {1, 2, 3, 4, 5}


def test_scripted_teacher_drops_tasks_without_retrievable_evidence(tmp_path):
    passages = [
        {"id": "a", "title": "Ada (poet)", "text": "Born in Oslo."},
        {"id": "b", "title": "Bo", "text": "Tall."},
    ]
    searchtune.index(write_rows(tmp_path / "passages.jsonl", passages), tmp_path / "index")
    cases = [("Oslo", ["a"]), ("Rome", ["a"]), ("Oslo", ["a", "b"]), ("Oslo", ["gone"]), ("Oslo", [])]
    tasks = [{"question": "Where was Ada born?", "answers": [answer], "gold_ids": gold} for answer, gold in cases]
    arguments = write_rows(tmp_path / "tasks.jsonl", tasks), tmp_path / "index", tmp_path / "demos.jsonl"
    assert list(searchtune.demos(*arguments)["funnel"]["dropped"].values()) == [1] * 4
    assert len(read_jsonl(tmp_path / "demos.jsonl")) == 1
    with pytest.raises(InputError, match="already exists"):
        searchtune.demos(*arguments, agent={"budget": 9})

    [transcript] = read_conversations(tmp_path / "demos.jsonl")
    messages, tools = transcript.apply_agent_settings(AgentSettings(system_prompt="New {budget}"))
    assert (messages[0]["content"], tools) == (f"New {transcript.budget}", TOOLS)


def test_task_field_names_and_values_are_normalized(tmp_path):
    rows = [{"ID": 1.0, "Question": " When? ", "Answer": 1999, "topic": "x"}, {"messages": [USER], "answers": ["a", 0]}]
    first, second = read_tasks(write_rows(tmp_path / "tasks.jsonl", rows))
    assert (first.id, first.question, first.answers, first.extra) == ("1", "When?", ["1999"], {"topic": "x"})
    assert (second.question, second.answers) == ("Hi", ["a", "0"])


@pytest.mark.parametrize(
    ("row", "expected_error"),
    [
        ({"ask": "x", "answers": ["y"]}, "needs a `question`.*ask"),
        ({"question": "x", "answers": [" "]}, "at least one of `answers`"),
        ({"question": "x", "answers": [{"text": "y"}]}, "`answers` must be text"),
        ({"id": "a", "question": "x", "answers": ["y"]}, "used twice"),
        ({"messages": [USER, {"role": "tool", "content": "r"}], "answers": ["y"]}, "end with a user message"),
        ({"messages": [{"role": "robot"}], "answers": ["y"]}, "robot"),
    ],
)
def test_invalid_task_error_includes_line_number(tmp_path, row, expected_error):
    path = write_rows(tmp_path / "tasks.jsonl", [{"id": "a", "question": "x", "answers": ["y"]}, row])
    with pytest.raises(InputError, match=f"tasks.jsonl, line 2: .*{expected_error}"):
        read_tasks(path)


def test_json_array_is_equivalent_to_jsonl(tmp_path):
    rows = [{"question": "a", "answers": ["b"]}, {"question": "c", "answers": ["d"]}]
    path = tmp_path / "tasks.json"
    path.write_text("\n" + json.dumps(rows, indent=2))
    assert read_tasks(path) == read_tasks(write_rows(tmp_path / "tasks.jsonl", rows))
    path.write_text(json.dumps([*rows, {"question": "e"}]))
    with pytest.raises(InputError, match="item 3: a task needs"):
        read_tasks(path)


def test_holdout_questions_have_no_duplicate_in_training_split(tmp_path):
    rows = [{"question": f"{word} {number}?", "answers": ["x"]} for number in range(40) for word in ("why", "WHY")]
    training, holdout = split_holdout(read_tasks(write_rows(tmp_path / "tasks.jsonl", rows)), 0.25)
    assert (len(training), len(holdout)) == (60, 20)
    assert not {task.question.lower() for task in training} & {task.question.lower() for task in holdout}


def test_openai_messages_are_normalized(tmp_path):
    call_message = {
        "role": "assistant",
        "content": None,
        "tool_calls": [{"function": {"name": "f", "arguments": '{"a": 1}'}}],
    }
    multipart_message = {"role": "User", "content": [{"type": "text", "text": "Hi"}]}
    reply = {"role": "assistant", "content": "<think>So.</think> Hello"}
    rows = [
        {
            "messages": [
                multipart_message,
                call_message,
                {"role": "tool", "content": "r", "tool_call_id": "1"},
                reply,
                USER,
            ]
        }
    ]
    [transcript] = read_conversations(write_rows(tmp_path / "data.jsonl", rows))
    assert transcript.messages[0] == USER
    assert transcript.messages[1]["tool_calls"][0]["function"]["arguments"] == {"a": 1}
    assert transcript.messages[-1] == REPLY | {"reasoning_content": "So."}
    assert infer_agent_settings([transcript]).thinking


@needs_shared
@pytest.mark.parametrize(("name", "count"), [("fireact_messages", 100), ("webdancer_trajectories", 50)])
def test_published_trajectories_train_on_every_assistant_turn(chat, name, count):
    transcripts = read_conversations(SHARED / "formats" / f"{name}.jsonl")
    assert len(transcripts) == count
    for transcript in transcripts[:5]:
        episodes = chat.encode_episodes(*transcript.apply_agent_settings(AgentSettings()))
        end_token_count = sum(
            episode.ids[index] == chat.end_id for episode in episodes for index in episode.completion_indices
        )
        assert end_token_count == sum(message["role"] == "assistant" for message in transcript.messages)


@needs_shared
@pytest.mark.parametrize(("name", "count"), [("multihop/dev", 489), ("formats/flashrag_nq", 17)])
def test_published_tasks_have_expected_counts(name, count):
    assert len(read_tasks(SHARED / f"{name}.jsonl")) == count


QUESTIONS = ["What is a prompt, query, or answer?", 'Explain "leave"; be brief', "Où ?"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("plain.txt", "\n".join(QUESTIONS).encode()),
        ("windows.TXT", ("\r\n\r\n".join(QUESTIONS) + " \r\n").encode("utf-8-sig")),
        ("header.txt", "\n".join(["Questions", *QUESTIONS]).encode("utf-16")),
        ("table.txt", "\n".join(["Export", "Team\tQuestion", *(f"HR\t{text}" for text in QUESTIONS)]).encode()),
        ("column.csv", f'query\n"{QUESTIONS[0]}"\n"Explain ""leave""; be brief"\nOù ?'.encode()),
        ("rows.jsonl", "\n".join(json.dumps({"question": text, "answers": []}) for text in QUESTIONS).encode()),
    ],
)
def test_unlabelled_questions_are_read_but_not_for_training(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    tasks = read_questions(tmp_path / name)
    assert [(task.question, task.is_labelled) for task in tasks] == [(text, False) for text in QUESTIONS]
    with pytest.raises(InputError, match="searchtune data label"):
        read_tasks(tmp_path / name)


def test_serving_log_is_read_as_unlabelled_questions(tmp_path):
    rows = [{"type": "conversation", "messages": [USER], "response": "Hello"}, {"type": "feedback", "rating": "up"}]
    [task] = read_questions(
        write_rows(tmp_path / "log.jsonl", [{"format_version": 1, "id": "a"} | row for row in rows])
    )
    assert (task.id, task.messages, task.is_labelled) == ("a", [USER], False)
