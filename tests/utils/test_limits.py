"""Boundary tests of the limits in docs/reference.md. benchmarks/limits.py tests the large limits at full size."""

import json

import pytest

from searchtune import Grade, InputError
from searchtune.commands.recipe.parsing import read_recipe
from searchtune.data.conversations import read_conversations
from searchtune.data.pairs import read_pairs
from searchtune.data.rubrics.constraints import read_constraints
from searchtune.data.tasks import read_tasks
from searchtune.models.chat.tool_parsers import parse_json_calls, parse_xml_calls
from searchtune.rewards.graders.fuzzy_match import grade_prose
from searchtune.rewards.graders.rubrics import parse_rubric
from searchtune.utils.readers import formats, workbooks
from searchtune.utils.text import normalize_text
from tests.support.commands import write_rows

TASK_ROW = {"question": "Who?", "answer": "Ann"}


def build_nested_list(depth):
    return "[" * depth + "]" * depth


def build_task_json(extra):
    return f'{{"question": "Who?", "answer": "Ann", "extra": {extra}}}'


def build_csv(column_count):
    return ",".join(["question", "answer", *map(str, range(column_count - 2))]) + "\nWho?,Ann\n"


def build_trajectory_json(count):
    reply = "<think>a</think>" * (count - 1) + "<answer>Ann</answer>"
    return json.dumps({"messages": [{"role": "user", "content": "Who?"}, {"role": "assistant", "content": reply}]})


def build_ranking_json(count):
    return json.dumps({"question": "Who?"} | {f"prediction_{number + 1}": "a" for number in range(count)})


def read_unlabeled_pairs(path):
    return read_pairs(path, require_labels=False)


FILES_AT_LIMIT = {
    "deep.jsonl": (build_task_json(build_nested_list(99)), read_tasks),
    "deep.json": (f"[{build_task_json(build_nested_list(99))}]", read_tasks),
    "wide.csv": (build_csv(1000), read_tasks),
    "padded.csv": (build_csv(2).replace("\n", "," * 16_000 + "\n"), read_tasks),
    "steps.jsonl": (build_trajectory_json(5000), read_conversations),
    "ranked.jsonl": (build_ranking_json(64), read_unlabeled_pairs),
}
FILES_OVER_LIMIT = {
    "deep.jsonl": (build_task_json(build_nested_list(100)), read_tasks, "line 1: nested more than 100 deep"),
    "deeper.jsonl": (build_task_json(build_nested_list(100_000)), read_tasks, "line 1: .*nested more than 100 deep"),
    "deep.json": (
        f"[{build_task_json(1)}, {build_task_json(build_nested_list(100_000))}]",
        read_tasks,
        "item 2: .*nested more than 100 deep",
    ),
    "number.jsonl": (build_task_json("9" * 5000), read_tasks, "line 1: .*a number is too long"),
    "wide.csv": (build_csv(1001), read_tasks, "line 1: over the limit of 1,000 columns"),
    "steps.jsonl": (build_trajectory_json(5001), read_conversations, "line 1: over the limit of 5,000 thoughts"),
    "ranked.jsonl": (build_ranking_json(65), read_unlabeled_pairs, "line 1: a row needs 2 to 64 predictions"),
    "lone.jsonl": (build_ranking_json(1), read_unlabeled_pairs, "line 1: a row needs 2 to 64 predictions"),
    # Files that are not streamed
    "key.toml": ("a" + ".a" * 200_000 + " = 1", read_recipe, "nested more than 100 deep"),
    "list.toml": ("a = " + "[" * 5000, read_recipe, "nested more than 100 deep"),
    "long.toml": ("#" * 1_000_001, read_recipe, "over the limit of 1,000,000 bytes"),
    "rules.txt": ("#" * 16_000_001, read_constraints, "over the limit of 16,000,000 bytes"),
}


@pytest.mark.parametrize("name", FILES_AT_LIMIT)
def test_file_at_limit_is_read(name, tmp_path):
    text, reader = FILES_AT_LIMIT[name]
    (tmp_path / name).write_text(text)
    assert reader(tmp_path / name)


@pytest.mark.parametrize("name", FILES_OVER_LIMIT)
def test_file_over_limit_is_rejected(name, tmp_path):
    text, reader, message = FILES_OVER_LIMIT[name]
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        reader(tmp_path / name)


@pytest.mark.parametrize("name", ["rows.jsonl", "rows.json", "rows.csv"])
@pytest.mark.parametrize(("filler", "unit"), [("a" * 3000, "characters"), ("," * 300, "values")])
def test_size_limit_applies_per_row(name, filler, unit, tmp_path, monkeypatch):
    for limit, value in (("MAX_ROW_CHARS", 1000), ("MAX_ROW_VALUES", 100), ("CHUNK_CHARS", 16)):
        monkeypatch.setattr(formats, limit, value)

    def write_and_read_tasks(last_extra):
        rows = [TASK_ROW | {"extra": extra} for extra in ["a"] * 200 + [last_extra]]
        lines = ["question,answer,extra", *(f'Who?,Ann,"{row["extra"]}"' for row in rows)]
        texts = {".jsonl": "\n".join(map(json.dumps, rows)), ".json": json.dumps(rows), ".csv": "\n".join(lines)}
        path = tmp_path / name
        path.write_text(texts[path.suffix])
        return read_tasks(path)

    assert len(write_and_read_tasks("a")) == 201
    with pytest.raises(InputError, match=rf" 20[12]: over the limit of [\d,]+ {unit}"):
        write_and_read_tasks(filler)


def test_syntax_error_in_json_list_is_reported_before_size_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(formats, "MAX_ROW_CHARS", 20_000)
    monkeypatch.setattr(formats, "CHUNK_CHARS", 1000)
    (tmp_path / "rows.json").write_text(json.dumps([TASK_ROW] * 5000).replace(":", "", 1))
    with pytest.raises(InputError, match=r"item 1: not valid JSON \(Expecting ':'"):
        read_tasks(tmp_path / "rows.json")


def test_sheet_limit_counts_stored_cells(tmp_path, monkeypatch):
    workbook = pytest.importorskip("openpyxl").Workbook()
    workbook.active.append(list(TASK_ROW))
    workbook.active.append(list(TASK_ROW.values()))
    workbook.active["CV100"] = "stray"  # row 100, column 100
    workbook.save(tmp_path / "tasks.xlsx")
    monkeypatch.setattr(workbooks, "MAX_CELLS", 201)
    assert len(read_tasks(tmp_path / "tasks.xlsx")) == 1
    monkeypatch.setattr(workbooks, "MAX_CELLS", 200)
    with pytest.raises(InputError, match="over the limit of 200 cells"):
        read_tasks(tmp_path / "tasks.xlsx")


def test_tool_result_after_later_call_is_rejected(tmp_path):
    reply = "<search>a</search><search>b</search><result>A</result><search>c</search><result>B</result>"
    row = {"messages": [{"role": "user", "content": "Who?"}, {"role": "assistant", "content": reply}]}
    with pytest.raises(InputError, match="line 1: a new turn makes a call before"):
        read_conversations(write_rows(tmp_path / "rows.jsonl", [row]))


def test_nan_answer_is_treated_as_missing(tmp_path):
    with pytest.raises(InputError, match="needs at least one of `answers`"):
        read_tasks(write_rows(tmp_path / "tasks.jsonl", [TASK_ROW | {"answer": float("nan")}]))


def test_tool_call_has_lower_depth_limit():
    def get_parse_error(depth):
        text = f'<tool_call>{{"name": "f", "arguments": {{"a": {build_nested_list(depth)}}}}}</tool_call>'
        return parse_json_calls(text, [])[1][0].error

    assert (get_parse_error(30), get_parse_error(31)) == (None, "the call is not valid JSON")


def test_unclosed_parameter_invalidates_tool_call():
    [call] = parse_xml_calls("<tool_call><function=f><parameter=query>a</function></tool_call>", [])[1]
    assert call.error == "query is not closed"


def test_long_gold_answer_without_spaces_requires_exact_match():
    for part_count, expected_fuzzy_grade in ((100, Grade.CORRECT), (101, Grade.INCORRECT)):
        gold = "/".join(f"w{number:03}" for number in range(part_count))
        assert grade_prose("What?", [gold], gold).grade is Grade.CORRECT
        assert grade_prose("What?", [gold], f"It is {gold}").grade is expected_fuzzy_grade


def test_combining_marks_are_truncated_to_thirty():
    assert normalize_text("\u0e01" + "\u0e49" * 40) == "\u0e01" + "\u0e49" * 30


@pytest.mark.parametrize("pattern", ["(?R)a", "(a(?1)?)", "(?x)(a{999}) {999}"])
def test_pattern_that_could_exhaust_memory_is_rejected(pattern):
    with pytest.raises(InputError, match=r"calls itself|multiply"):
        parse_rubric({"type": "pattern", "pattern": pattern})
