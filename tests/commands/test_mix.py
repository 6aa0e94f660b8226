"""`data mix`: decontamination, quality filters, weights and mix recipes."""

import tomllib
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from searchtune import InputError, RunError
from searchtune.commands.mix import mix, trained_on
from searchtune.data.conversations import read_conversations
from searchtune.data.decontamination import find_overlapping_rows
from searchtune.data.mixing import RowPool, allocate_row_counts
from searchtune.data.tasks import read_tasks
from searchtune.types import Task
from searchtune.utils.funnel import Funnel
from tests.support.commands import read_jsonl, run_cli, write_rows
from tests.support.fake_endpoint import FakeEndpoint, get_judge_input, make_completion
from tests.support.markers import needs_shared
from tests.support.paths import ROOT, SHARED

BASELINE_RECIPE = ROOT / "recipes" / "mixes" / "public-baseline.toml"
QUESTION = "Who co-founded the U.S. café chain Peet's?"


def make_task(*turns, **extra):
    return Task("t", [{"role": "user", "content": turn} for turn in turns], ["x"], extra)


def make_conversation(question, reply):
    return {"messages": [{"role": "user", "content": question}, {"role": "assistant", "content": reply}]}


def write_numbered_tasks(path, count, **fields):
    rows = [{"id": index, "question": f"What is {path.stem} {index}?", "answer": "x"} for index in range(count)]
    return write_rows(path, [row | fields for row in rows])


@pytest.mark.parametrize(
    ("turns", "expected"),
    [
        (["WHO COFOUNDED THE US CAFE CHAIN PEETS"], True),
        ([f"Quick one: {QUESTION}\n\nReply in a table."], True),
        (["Hello", QUESTION, "Thanks"], True),
        (["Who co-founded the U.S. café chain Peet's rival?"], False),
        (["Who co-founded the U.K. café chain Peet's?"], False),
        (["Who?"], False),
    ],
)
def test_overlap_ignores_case_punctuation_and_surrounding_text(turns, expected):
    test_task, other_task = make_task(QUESTION), make_task(*turns)
    assert (
        bool(find_overlapping_rows([test_task], [other_task]))
        == bool(find_overlapping_rows([other_task], [test_task]))
        == expected
    )


def test_overlap_ignores_format_requests():
    test_task, train_task = (make_task(f"{QUESTION}\n\nUse a {kind}.", format=kind) for kind in ("list", "table"))
    assert find_overlapping_rows(
        [test_task, make_task("Who else is there?\n\nUse a table.", format="table")], [train_task]
    ) == [test_task]


def test_trained_on_reports_leaked_test_questions(tmp_path):
    questions = [QUESTION, "Why?", "When did Peet's open?"]
    test_file = write_rows(tmp_path / "test.jsonl", [{"question": question, "answer": "x"} for question in questions])
    tasks = write_rows(
        tmp_path / "train.jsonl", [{"question": "who cofounded the us cafe chain, peets!", "answer": "y"}]
    )
    conversations = write_rows(tmp_path / "sft.jsonl", [make_conversation("WHY", "Because.")])
    assert [task.question for task in trained_on(test_file, [tasks, conversations])] == questions[:2]


@needs_shared
def test_trained_on_matches_known_overlaps_in_public_data():
    train, dev = SHARED / "multihop/train.jsonl", SHARED / "multihop/dev.jsonl"
    test_files = [SHARED / "formats/fireact_messages.jsonl", SHARED / "guardrails/selfaware.json", dev]
    assert [len(trained_on(test_file, [train])) for test_file in test_files] == [50, 5, 0]


def test_funnel_accounts_for_every_row(tmp_path, capsys):
    questions = {
        "Where is the Louvre?": "Paris",
        "where is the LOUVRE": "Paris",
        "Which is older, Rome or Paris?": "Rome",
        "Which city is Paris?": "Paris",
        "Where is the caf\u00c3\u00a9?": "Here",
        "Why?": "So",
        "What is the plot?": "word " * 100,
        "Is Rome in Italy?": "Yes",
        QUESTION: "Alfred Peet",
    }
    rows = [{"question": question, "answer": answer} for question, answer in questions.items()]
    rows += [{"question": "Where is the Louvre?", "answerable": False}, rows[0] | {"canary": "Do not train."}]
    test_file = write_rows(tmp_path / "test.jsonl", [{"question": QUESTION.upper()}])
    command = ["data", "mix", write_rows(tmp_path / "qa.jsonl", rows), "--out", tmp_path / "mix.jsonl"]
    assert run_cli(*command, "--exclude", test_file, "--quality.no-yes-no") == 0
    assert capsys.readouterr().out.splitlines()[:-1] == [
        "qa: 3 of 11, 100.0% of the mix",
        "11  entered",
        "-1  with a canary (--include qa takes them)",
        "-1  in test.jsonl",
        "-1  with garbled text",
        "-1  too short to be a question",
        "-1  with too long an answer",
        "-1  answered by yes or no",
        "-1  with the answer in the question",
        "-1  duplicates",
        " 3  kept",
    ]
    assert run_cli(*command) == 2
    assert len(read_tasks(tmp_path / "mix.jsonl")) == 3


def test_weights_and_size_determine_row_counts(tmp_path):
    sets = [write_numbered_tasks(tmp_path / "qa.jsonl", 100), write_numbered_tasks(tmp_path / "talk.jsonl", 5)]
    output_file = tmp_path / "mix.jsonl"
    assert run_cli("data", "mix", *sets, "--weights", 0.9, 0.1, "--out", output_file) == 0
    assert Counter(task.extra["set"] for task in read_tasks(output_file)) == {"qa": 45, "talk": 5}
    for seed in (0, 1):
        assert mix(sets[0], tmp_path / f"{seed}.jsonl", size_of=output_file, seed=seed)["funnel"]["kept"] == 50
    assert read_jsonl(tmp_path / "0.jsonl") != read_jsonl(tmp_path / "1.jsonl")
    mix(sets[0], tmp_path / "0.jsonl", size=50)  # succeeds only if the content is identical
    for weights, settings, message in (
        ([1, 1], {"size": 11}, "at most 10 rows, because `talk` has 5"),
        ([1], {}, "one weight for each"),
        ([1, -1], {}, "above 0"),
        ([], {"include": ["seal"]}, "the sets are: qa, talk"),
    ):
        with pytest.raises(InputError, match=message):
            mix(sets, tmp_path / "refused.jsonl", weights, **settings)


@given(st.lists(st.tuples(st.integers(1, 60), st.floats(0.01, 9)), min_size=1, max_size=5))
def test_row_counts_match_weights_to_within_one_row(sets):
    counts = allocate_row_counts(
        [RowPool("", "", [None] * row_count, Funnel(), weight) for row_count, weight in sets], None
    )
    total_weight = sum(weight for _, weight in sets)
    for count, (row_count, weight) in zip(counts, sets, strict=True):
        assert count <= row_count
        assert abs(count - sum(counts) * weight / total_weight) < 1
    assert any((sum(counts) + 1) * weight / total_weight > row_count - 1e-9 for row_count, weight in sets)


def test_mixed_conversations_retain_their_settings(tmp_path):
    saved_settings = {"format_version": 1, "budget": 2, "agent": {"results": 3}}
    demos = write_rows(
        tmp_path / "demos.jsonl",
        [make_conversation(QUESTION, "Peet") | saved_settings, make_conversation("Who?", "Ada") | saved_settings],
    )
    truncated = make_conversation("When?", "")
    truncated["messages"][1]["tool_calls"] = [{"name": "search_web", "arguments": {"query": "when"}}]
    style = write_rows(
        tmp_path / "style.jsonl", [make_conversation("who", "Ada."), make_conversation("Who?", "Bo"), truncated]
    )
    test_file = write_rows(tmp_path / "test.jsonl", [{"question": QUESTION, "answer": "Peet"}])
    summary = mix([demos, style], tmp_path / "mix.jsonl", exclude=[test_file])
    assert summary["funnel"]["dropped"] == {"in test.jsonl": 1, "without a final reply": 1, "duplicates": 1}
    assert {conversation.budget for conversation in read_conversations(tmp_path / "mix.jsonl")} == {2, None}
    with pytest.raises(InputError, match="`demos` contains conversations, `test` contains tasks"):
        mix([demos, test_file], tmp_path / "refused.jsonl")


def test_baseline_includes_sealqa_only_on_request(tmp_path, caplog):
    """Uses the shipped recipe, with a local file substituted for each hub dataset."""
    text = BASELINE_RECIPE.read_text()
    recipe = tomllib.loads(text)
    assert list(recipe["sets"]) == ["deepdive", "bamboogle", "webshaper", "webwalkerqa", "sealqa"]
    for name, set_values in recipe["sets"].items():
        write_numbered_tasks(tmp_path / f"{name}.jsonl", 3, **({"canary": "Do not train."} if name == "sealqa" else {}))
        text = text.replace(set_values["source"], f"{name}.jsonl")
    for source in recipe["exclude"]:
        text = text.replace(source, "test.jsonl")
    write_rows(tmp_path / "test.jsonl", [{"problem": "what is deepdive 0", "answer": "x"}])
    extra_test_file = write_rows(tmp_path / "more.jsonl", [{"problem": "what is deepdive 1", "answer": "x"}])
    path = tmp_path / "baseline.toml"
    path.write_text(text)
    assert mix(path, tmp_path / "four.jsonl")["funnel"] == {"entered": 12, "dropped": {"in test.jsonl": 1}, "kept": 11}
    assert "canary" not in caplog.text
    assert mix(path, tmp_path / "five.jsonl", include=["sealqa"], exclude=[extra_test_file])["funnel"]["kept"] == 13
    assert "`sealqa` contains a canary" in caplog.text
    assert mix(tmp_path / "five.jsonl", tmp_path / "again.jsonl")["funnel"]["kept"] == 10


def test_judge_filters_tasks_and_counts_its_errors_separately(tmp_path):
    def review_question(body):
        number = int(get_judge_input(body)["question"][-2])
        verdicts = {"clear": number != 1, "one_answer": number != 2, "lasting": number != 3}
        return make_completion("Fine!") if number == 4 else {"reason": "Read it."} | verdicts

    source = write_numbered_tasks(tmp_path / "qa.jsonl", 6)
    with FakeEndpoint(review_question) as server:
        summary = mix(source, tmp_path / "mix.jsonl", **server.get_grading_settings())
    assert list(summary["funnel"]["dropped"].values()) == [1, 1, 1, 1]
    assert {row["id"] for row in read_jsonl(tmp_path / "mix.jsonl")} == {"qa/0", "qa/5"}
    with FakeEndpoint(lambda body: make_completion("Fine!")) as server, pytest.raises(RunError, match="no verdict"):
        mix(source, tmp_path / "refused.jsonl", **server.get_grading_settings())
