"""`data rubrics` with a scripted writer, judge and policy."""

import json
from collections import Counter
from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st

import searchtune
from searchtune import InputError, RunError
from searchtune.commands.rubrics import rubrics
from searchtune.data.rubrics.constraints import read_constraints
from searchtune.data.rubrics.writer import Draft, Drafts
from searchtune.data.tasks import get_follow_up_tasks, read_prompts, read_tasks
from searchtune.rewards.graders.rubrics import parse_rubric
from tests.support.commands import read_jsonl, run_cli, write_rows
from tests.support.fake_endpoint import FakeEndpoint, get_judge_input
from tests.support.markers import needs_shared
from tests.support.paths import SHARED
from tests.support.rubric_models import (
    ARTICLE_DRAFTS,
    CORRECTED_REPLY,
    CORRECTION_PROMPT,
    FakeRubricModels,
    build_draft,
    is_research_request,
)


@pytest.fixture
def run_rubrics(tmp_path):
    with FakeEndpoint() as server:

        def run_command(models, prompts=({"prompt": CORRECTION_PROMPT},), constraints=None, grading=(), **settings):
            server.script = models
            if constraints:
                settings["constraints"] = str(tmp_path / "rules.txt")
                (tmp_path / "rules.txt").write_text(constraints)
            file = write_rows(tmp_path / "prompts.jsonl", prompts)
            output_file = tmp_path / "out.jsonl"
            summary = rubrics(
                file, output_file, model="fake:m", grading=server.get_service_settings() | dict(grading), **settings
            )
            return summary, read_jsonl(output_file)

        run_command.server = server
        yield run_command


def test_article_example_yields_rubrics_in_precedence_order(run_rubrics, tmp_path):
    no_citation_rubric = {"type": "not_pattern", "pattern": r"\[\w+:\d+\]"}
    constraints_text = f"# House style\n{json.dumps(no_citation_rubric)}\n- Is all capitals\nAlways: Says you\n"
    _, [row] = run_rubrics(FakeRubricModels(overridden=[2, 3]), constraints=constraints_text)
    assert row["rubrics"] == [
        {"type": "language", "language": "English"},
        {"type": "contains", "text": "manpower"},
        {"type": "not_contains", "text": "Plz"},
        {"type": "pattern", "pattern": "[.?]$"},
        no_citation_rubric,
        {"type": "judge", "text": "Says you"},
        {"type": "judge", "text": "Asks for tools"},
    ]
    origin = row["origin"]
    assert origin["bases"] == ["user"] * 4 + ["constraint"] * 2 + ["reference"]
    assert (origin["file"], origin["writer"], row["reference"]) == ("prompts.jsonl", "fake:m", CORRECTED_REPLY)
    assert read_tasks(tmp_path / "out.jsonl")[0].rubrics == row["rubrics"]


def test_rl_trains_on_generated_tasks(run_rubrics, toy, tmp_path):
    run_rubrics(FakeRubricModels())
    settings = {"steps": 1, "prompts": 1, "group_size": 2, "grading": run_rubrics.server.get_grading_settings()}
    searchtune.rl(toy.model, tmp_path / "out.jsonl", toy.index, tmp_path / "rl", **settings)
    assert [row["base"] for row in read_jsonl(tmp_path / "rl" / "rollouts.jsonl")] == [0, 0]


def test_invalid_rubrics_are_dropped_with_reasons(run_rubrics):
    invalid_drafts = [
        build_draft("judge", statement=f"Fails as {criterion}")
        for criterion in ("atomic", "objective", "necessary", "skipped")
    ]
    invalid_drafts += [
        build_draft("contains", "budget"),
        build_draft("contains", "manpower"),
        build_draft("judge", statement=""),
    ]
    summary, [row] = run_rubrics(FakeRubricModels(ARTICLE_DRAFTS + invalid_drafts), max_rubrics=20)
    reasons = ["not atomic", "not objective", "not necessary", "not reviewed", "the reference fails it", "duplicate"]
    assert summary["rubric_funnel"] == {"entered": 12, "dropped": dict.fromkeys([*reasons, "unreadable"], 1), "kept": 5}
    assert len(row["rubrics"]) == 5


def test_reference_failing_user_rubric_is_rewritten(run_rubrics):
    summary, [row] = run_rubrics(FakeRubricModels(references=["Plz send tools.", CORRECTED_REPLY]))
    assert (row["reference"], summary["rubric_funnel"]["dropped"]) == (CORRECTED_REPLY, {})


@pytest.mark.parametrize(
    ("drafts", "constraints", "reason"),
    [
        (
            [build_draft("not_contains", "Plz"), build_draft("length", "words", min=0, max=50)],
            None,
            "an empty reply passes",
        ),
        ([build_draft("contains", "tools")], None, "an echo of the prompt passes"),
        ([build_draft("contains", "manpower"), build_draft("not_contains", "Plz")], None, "a list of keywords passes"),
        ([build_draft("contains", "budget")], "Says you", "no rubric is left"),
        (ARTICLE_DRAFTS, "Says goodbye", "the reference fails a given rubric or a constraint"),
        ("not a list", None, "the writer failed"),
    ],
)
def test_prompt_with_unusable_rubric_set_is_dropped(run_rubrics, drafts, constraints, reason):
    with pytest.raises(RunError, match=f"-1  {reason}"):
        run_rubrics(FakeRubricModels(drafts), constraints=constraints)


def test_difficulty_filter_handles_all_grade_combinations(run_rubrics):
    """A pattern lists 4 replies: P passes, F fails, and U is ungraded during the judge outage but passes after it."""
    patterns = ["".join(letters) for letters in product("PFU", repeat=4)]
    texts = {"P": CORRECTED_REPLY, "F": "Please send manpower.", "U": f"OUTAGE {CORRECTED_REPLY}"}
    models = FakeRubricModels(replies=lambda prompt: [texts[letter] for letter in prompt[-4:]])
    prompts = [{"id": pattern, "prompt": f"{CORRECTION_PROMPT} {pattern}"} for pattern in patterns]

    summary, rows = run_rubrics(models, prompts)
    assert [row["id"] for row in rows] == [pattern for pattern in patterns if "P" in pattern and "F" in pattern]
    assert summary["funnel"]["dropped"] == {"too few replies graded": 29, "every reply passes": 1, "no reply passes": 1}
    letters_by_grade = {"correct": "P", "incorrect": "F", "ungraded": "U"}
    assert all(Counter(map(letters_by_grade.get, row["origin"]["grades"])) == Counter(row["id"]) for row in rows)

    models.outage = False
    request_count = len(run_rubrics.server.requests)
    summary, rows = run_rubrics(models, prompts)
    assert [row["id"] for row in rows] == [pattern for pattern in patterns if 1 <= pattern.count("F") <= 3]
    assert summary["funnel"]["dropped"] == {"every reply passes": 16, "no reply passes": 1}
    assert all("OUTAGE" in get_judge_input(body)["response"] for body in run_rubrics.server.requests[request_count:])


def test_multi_turn_prompts_are_expanded_and_duplicates_and_qa_tasks_dropped(run_rubrics):
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    prompts = [
        {"turns": ["Draft a note.", CORRECTION_PROMPT], "topic": "work"},
        {"messages": [*turns, {"role": "user", "content": CORRECTION_PROMPT + "!"}], "rubrics": ["Says site"]},
        {"turns": ["DRAFT a note", CORRECTION_PROMPT]},
        {"question": "Capital of France?", "answers": ["Paris"]},
    ]
    summary, [expanded_row, chat_log_row] = run_rubrics(FakeRubricModels(), prompts)
    assert summary["funnel"]["dropped"] == {"has an answer": 1, "duplicate": 1}
    assert [message["content"] for message in expanded_row["messages"]] == [
        "Draft a note.",
        CORRECTED_REPLY,
        CORRECTION_PROMPT,
    ]
    assert expanded_row["topic"] == "work" and "turns" not in expanded_row
    assert (chat_log_row["messages"][:2], chat_log_row["rubrics"][0]["text"]) == (turns, "Says site")


def test_run_resumes_after_spending_cap(run_rubrics):
    models = FakeRubricModels()
    prompts = [{"prompt": f"{CORRECTION_PROMPT} {number}"} for number in range(5)]
    grading = {"prices": {"fake:m": {"input": 0, "output": 1e5}}, "reply_tokens": 10}
    with pytest.raises(RunError, match="spending cap"):
        run_rubrics(models, prompts, grading=grading | {"spending_cap": 7}, agent={"max_tokens": 10})
    assert len(run_rubrics.server.requests) == 7
    summary, rows = run_rubrics(models, prompts, grading=grading | {"spending_cap": 100}, agent={"max_tokens": 10})
    distinct_count = len(set(map(json.dumps, run_rubrics.server.requests)))
    assert (
        len(rows) == 5
        and distinct_count
        <= summary["spending"][0]["at_most"]
        == len(run_rubrics.server.requests)
        <= distinct_count + 1
    )


def test_cli_requires_model_and_prints_funnel(tmp_path, capsys):
    prompts_file = write_rows(tmp_path / "in.jsonl", [{"prompt": CORRECTION_PROMPT}])
    command = ["data", "rubrics", prompts_file, "--out", tmp_path / "out.jsonl"]
    assert run_cli(*command) == 2 and "`model`" in capsys.readouterr().err
    with FakeEndpoint(FakeRubricModels()) as server:
        command += ["--model", "fake:m", "--grading.endpoints.fake.url", server.url, "--samples", 0]
        assert run_cli(*command, "--search", f"searxng:{server.url}") == 0  # a URL must not be normalized as a path
    assert "Prompts\n  1  entered\n  1  kept" in capsys.readouterr().out
    assert [is_research_request(body) for body in server.requests if "tools" in body] == [True]


@pytest.mark.parametrize(
    ("rubric_type", "value", "counts", "expected_fields"),
    [
        ("language", " German ", {}, {"language": "German"}),
        ("contains", " tools ", {}, {"text": "tools"}),
        ("not_contains", "Plz", {}, {"text": "Plz"}),
        ("pattern", r"\d+$", {}, {"pattern": r"\d+$"}),
        ("not_pattern", "a  b", {}, {"pattern": "a  b"}),
        ("length", "Sentences", {"min": 1, "max": 3}, {"unit": "sentences", "min": 1, "max": 3}),
        ("list", "Numbered", {"min": 2}, {"numbered": True, "min": 2}),
        ("list", "bulleted", {"max": 4}, {"numbered": False, "max": 4}),
        ("list", "", {}, {}),
        ("table", "Name, Age,", {"min": 2}, {"columns": ["Name", "Age"], "min": 2}),
        ("json", "a, b", {}, {"keys": ["a", "b"]}),
        ("judge", "", {}, {"text": "So."}),
    ],
)
def test_valid_draft_becomes_rubric_of_its_type(rubric_type, value, counts, expected_fields):
    assert Draft(**build_draft(rubric_type, value, **counts)).to_rubric() == {"type": rubric_type} | expected_fields


@pytest.mark.parametrize(
    ("rubric_type", "value", "counts"),
    [
        ("language", "Elvish", {}),
        ("contains", " ", {}),
        ("pattern", "(a", {}),
        ("length", "words", {}),
        ("length", "pages", {"max": 2}),
        ("list", "numbered", {"min": 3, "max": 2}),
        ("table", "a", {"min": -1}),
    ],
)
def test_invalid_draft_falls_back_to_judge_rubric(rubric_type, value, counts):
    assert Draft(**build_draft(rubric_type, value, **counts)).to_rubric() == {"type": "judge", "text": "So."}


def test_draft_schema_name_is_stable():
    """The schema is part of the cache key, so another name would invalidate all cached drafts."""
    definitions = Drafts.model_json_schema()["$defs"]
    assert {name: schema["title"] for name, schema in definitions.items()} == {"Draft": "Draft"}


@given(
    st.sampled_from(Draft.model_fields["type"].annotation.__args__),
    st.text(max_size=12) | st.sampled_from(["words", "numbered", "German", "a, b", "(a"]),
    *[st.none() | st.integers(-2, 5)] * 2,
)
def test_arbitrary_draft_becomes_parseable_rubric(rubric_type, value, min_count, max_count):
    rubric = Draft(**build_draft(rubric_type, value, min=min_count, max=max_count)).to_rubric()
    assert rubric == {"type": "judge", "text": "So."} or parse_rubric(rubric).type == rubric_type
    counts = [bound for bound in (min_count, max_count) if bound is not None]
    has_valid_counts = counts == sorted(counts) and min(counts, default=0) >= 0
    if rubric_type == "json" or (rubric_type in ("list", "table") and has_valid_counts):
        assert rubric["type"] == rubric_type  # these types accept any `value`, so they must not fall back


def test_constraints_file_accepts_markdown_and_rejects_invalid_lines(tmp_path):
    plain_file = tmp_path / "plain.txt"
    markdown_file = tmp_path / "markdown.md"
    plain_file.write_text("Is polite.\nalways: Gives no dosage.\n")
    markdown_file.write_bytes("\ufeff# Rules\r\n\r\n1. Is polite. \r\n  \u2022 ALWAYS:  Gives no dosage.".encode())
    assert read_constraints(markdown_file) == read_constraints(plain_file)
    for content, expected_error in [
        (b'A\n{"type": ', "line 2: not valid JSON"),
        (b'{"type": "lenght"}', "line 1"),
        (b"\xff", "UTF-8"),
    ]:
        markdown_file.write_bytes(content)
        with pytest.raises(InputError, match=expected_error):
            read_constraints(markdown_file)


@needs_shared
@pytest.mark.parametrize(
    ("name", "prompt_count", "follow_up_count"),
    [("ifeval", 541, 0), ("mt_bench_ja", 80, 80), ("user_oriented_instructions", 252, 0)],
)
def test_published_prompts_have_expected_counts(name, prompt_count, follow_up_count):
    prompts = read_prompts(SHARED / "chat" / f"{name}.jsonl")
    assert sum(prompt.is_chat for prompt in prompts) == prompt_count
    assert sum(len(get_follow_up_tasks(prompt)) for prompt in prompts) == follow_up_count
