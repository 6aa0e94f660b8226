"""Reading tables exported by pandas, datasets and spreadsheet applications."""

import json
from datetime import date, datetime

import datasets
import openpyxl
import pandas
import pytest

from searchtune import InputError
from searchtune.commands.import_data import import_data
from searchtune.data.conversations import read_conversations
from searchtune.data.tasks import read_tasks
from searchtune.search.ingest.passages import parse_passage
from searchtune.utils.readers.formats import read_rows
from tests.support.commands import read_jsonl, write_rows
from tests.support.paths import FIXTURES

READER_FIXTURES = FIXTURES / "readers"
DISPLAYED_VALUES = [["50%"], ["01234"], ["9:30"], ["$4.50"], ["True"]]
EXPORTERS = {
    "datasets.csv": lambda dataset, path: dataset.to_csv(path),
    "datasets.tsv": lambda dataset, path: dataset.to_csv(path, sep="\t"),
    "datasets.jsonl": lambda dataset, path: dataset.to_json(path),
    "datasets.parquet": lambda dataset, path: dataset.to_parquet(path),
    "numpy.csv": lambda dataset, path: dataset.to_pandas().to_csv(path),
    "numpy.xlsx": lambda dataset, path: dataset.to_pandas().to_excel(path),
    "pandas.csv": lambda dataset, path: pandas.DataFrame(dataset.to_list()).to_csv(path),
    "columns.json": lambda dataset, path: dataset.to_pandas().to_json(path),
    "index.json": lambda dataset, path: dataset.to_pandas().to_json(path, orient="index", indent=2),
    "split.json": lambda dataset, path: dataset.to_pandas().to_json(path, orient="split"),
    "table.json": lambda dataset, path: dataset.to_pandas().to_json(path, orient="table"),
    "via_csv.parquet": lambda dataset, path: reload_from_csv(dataset, path).to_parquet(path),
}


def reload_from_csv(dataset, path):
    dataset.to_csv(path)
    return pandas.read_csv(path)


def read_answers(path):
    return [task.answers for task in read_tasks(path)]


def write_workbook(path, sheets):
    workbook = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(row)
    workbook.save(path)
    return path


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("datasets_export.csv", [["Paris", "Lutetia"], ["Jane Austen", "Austen"]]),
        ("joined_aliases.jsonl", [["istanbul", "constantinople"]]),
        ("ragas.jsonl", [["12 days"]]),
        ("title_comma.csv", [["16 weeks"]]),
        ("formatted_cells.xlsx", DISPLAYED_VALUES),
        ("formatted_cells.xls", DISPLAYED_VALUES),
        ("formatted_cells.ods", DISPLAYED_VALUES),
    ],
)
def test_fixture_files_yield_expected_answers(name, expected):
    assert read_answers(READER_FIXTURES / name) == expected


@pytest.mark.parametrize("name", EXPORTERS)
def test_exported_tasks_equal_the_original(tmp_path, name):
    empty = dict.fromkeys(("answers", "answerable", "gold_ids", "rubrics"))
    rubrics = [{"type": "length", "max": 9}, {"type": "list", "numbered": True}]
    rows = [
        empty | {"question": "A?", "answers": ["l'eau", 'a "b"', "x y " * 30 + "z", None], "gold_ids": [1, 20]},
        empty | {"question": "B?", "answerable": False},
        empty | {"question": "C?", "answers": ["é"], "answerable": True, "gold_ids": [3, None]},
        empty | {"question": "D?", "rubrics": rubrics},
    ]
    EXPORTERS[name](datasets.Dataset.from_list(rows), tmp_path / name)

    def read_fields(path):
        return [
            (task.question, task.answers, task.answerable, task.rubrics, task.extra.get("gold_ids"))
            for task in read_tasks(path)
        ]

    assert read_fields(tmp_path / name) == read_fields(write_rows(tmp_path / "original.jsonl", rows))


@pytest.mark.parametrize("name", EXPORTERS)
@pytest.mark.parametrize("json_type", [False, True])
def test_exported_conversations_equal_the_original(tmp_path, name, json_type):
    def build_row(argument, value):
        call = {"type": "function", "function": {"name": "find", "arguments": {argument: value}}}
        messages = [
            {"role": "user", "content": "Who's\nthere?"},
            {"role": "assistant", "content": "", "tool_calls": [call], "weight": 0},
            {"role": "tool", "content": "Ann"},
            {"role": "assistant", "content": "Answer: Ann"},
        ]
        parameters = {"type": "object", "properties": {argument: {"description": argument}}, "required": [argument]}
        tools = [{"type": "function", "function": {"name": "find", "parameters": parameters}}]
        return {"messages": messages, "tools": tools, "agent": {"results": 2}, "budget": 3, "format_version": 1}

    rows = [build_row("tags", ["a", "b"]), build_row("query", "kiln")]
    features = {"messages": datasets.List(datasets.Json()), "tools": datasets.List(datasets.Json())}
    features |= {"agent": datasets.Json(), "budget": datasets.Value("int64"), "format_version": datasets.Value("int64")}
    dataset = datasets.Dataset.from_list(rows, datasets.Features(features) if json_type else None)
    EXPORTERS[name](dataset, tmp_path / name)

    def read_fields(path):
        return [
            (conversation.messages, conversation.tools, conversation.agent, conversation.budget)
            for conversation in read_conversations(path)
        ]

    assert read_fields(tmp_path / name) == read_fields(write_rows(tmp_path / "original.jsonl", rows))


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ("[1999 2000]", ["1999", "2000"]),
        ("[np.str_('a'), np.str_('b')]", ["a", "b"]),
        ("[ 1. nan]", ["1"]),
        ("['a', 'b',]", ["a", "b"]),
        ("[1,000]", ["[1,000]"]),
        ("[citation needed]", ["[citation needed]"]),
        ("['a' 'b', 'c']", None),
        ("['O''Brien']", None),
        ("['a' 'b' 'c' ... 'x' 'y' 'z']", None),
    ],
)
def test_serialized_list_cells_are_decoded_or_rejected(tmp_path, cell, expected):
    path = tmp_path / "tasks.csv"
    path.write_text(f'question,answer\nWho?,"{cell}"\n')
    if expected:
        assert read_answers(path) == [expected]
    else:
        with pytest.raises(InputError, match="line 2: `answers` looks like a list"):
            read_tasks(path)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"answer": True}, ["true"]),
        ({"answer": False}, ["false"]),
        ({"answer": "['a', 'b']"}, ["['a', 'b']"]),
        ({"answer": "x", "ground_truths": ["a"]}, ["a"]),
        ({"answer": "x", "Gold Answer": "a"}, ["a"]),
        ({"answers": ["a", "b"], "ground_truth": "A"}, ["a", "b"]),
        ({"answers": ["a<|answer_split|>b"], "answerable": 1.0}, ["a", "b"]),
        ({"answer": "a", "reference": "https://example.org"}, ["a"]),
        ({"answers": ["a"], "ground_truth": "b"}, "`answers` and `ground_truth` hold different"),
        ({"answer": "a", "final_answer": "b"}, "`answer` and `final_answer` hold different"),
        ({"answer": "a", "expected_answer": "b"}, "`answer` and `expected_answer` hold different"),
        ({"answer": "a", "reference": "b", "contexts": ["c"]}, "`answer` and `reference` hold different"),
        ({"answer": "a", "ground_truth": None}, "needs at least one of `answers`"),
    ],
)
def test_gold_answer_column_is_selected_or_conflict_is_reported(tmp_path, fields, expected):
    path = write_rows(tmp_path / "tasks.jsonl", [{"question": "Who?"} | fields])
    if isinstance(expected, str):
        with pytest.raises(InputError, match=expected):
            read_tasks(path)
    else:
        import_data(path, tmp_path / "imported.jsonl")
        assert read_answers(path) == read_answers(tmp_path / "imported.jsonl") == [expected]


def test_unquoted_tsv_preserves_quote_characters():
    passages = read_rows(READER_FIXTURES / "stray_quote.tsv", parse_passage)
    expected = [("Hello", '"Hello is a song.'), ("Height", 'It is 5 feet 3"'), ("Otter", "Otters swim.")]
    assert [(passage.title, passage.text) for passage in passages] == expected


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ('1\t"Hello" is a song.\n2\tb\n', ['"Hello" is a song.', "b"]),
        ('1\t"unclosed\n2\tb\n', ['"unclosed', "b"]),
        ('1\t"two\nlines"\n2\t"a ""b"""\n', ["two\nlines", 'a "b"']),
    ],
)
def test_tsv_quoting_is_detected(tmp_path, body, expected):
    path = tmp_path / "passages.tsv"
    path.write_text(f"id\ttext\n{body}")
    assert [row["text"] for row in read_rows(path, dict)] == expected


@pytest.mark.parametrize("suffix", [".csv", ".xlsx"])
@pytest.mark.parametrize("header", [["question", "answer"], ["Frage", "Antwort"]])
def test_title_rows_with_several_cells_are_skipped(tmp_path, suffix, header):
    rows = [["Staff FAQ", "March 2024"], [], ["Exported by", "HR"], header, ["Which field?", "text"]]
    path = tmp_path / f"faq{suffix}"
    if suffix == ".csv":
        path.write_text("".join(",".join(row) + "\n" for row in rows))
    else:
        write_workbook(path, {"FAQ": rows})
    import_data(path, tmp_path / "tasks.jsonl", columns={"question": header[0], "answers": header[1]})
    assert [row["answers"] for row in read_jsonl(tmp_path / "tasks.jsonl")] == [["text"]]


def test_workbook_dates_and_numbers_are_formatted(tmp_path):
    cases = [
        (date(2010, 5, 3), "mm-dd-yy", "2010-05-03"),
        (datetime(2010, 5, 3), "YYYY-MM-DD HH:MM:SS", "2010-05-03"),
        (date(2010, 5, 3), "d mmmm yyyy", "3 May 2010"),
        (1.75, "# ?/?", "1 3/4"),
        (123456789012345, "General", "123456789012345"),
        (0.1 + 0.2, "General", "0.3"),
    ]
    workbook = openpyxl.Workbook()
    workbook.active.append(["question", "answer"])
    for value, number_format, _ in cases:
        workbook.active.append(["What?", value])
        workbook.active.cell(workbook.active.max_row, 2).number_format = number_format
    workbook.save(tmp_path / "tasks.xlsx")
    assert read_answers(tmp_path / "tasks.xlsx") == [[expected] for _, _, expected in cases]


def test_sheet_is_selected_by_known_columns(tmp_path):
    notes, tasks = [["Owner", "HR"], ["Year", 2024]], [["question", "answer"], ["Who?", "Ann"]]
    assert read_answers(write_workbook(tmp_path / "one.xlsx", {"Notes": notes, "FAQ": tasks})) == [["Ann"]]
    with pytest.raises(InputError, match="the sheets '2023', '2024' have the same columns"):
        read_tasks(write_workbook(tmp_path / "two.xlsx", {"2023": tasks, "2024": tasks}))


def test_parquet_date_omits_midnight_time(tmp_path):
    pandas.DataFrame({"question": ["When?"], "answer": [datetime(2010, 5, 3)]}).to_parquet(tmp_path / "tasks.parquet")
    assert read_answers(tmp_path / "tasks.parquet") == [["2010-05-03"]]


def test_conversations_under_data_key_are_read(tmp_path):
    path = tmp_path / "chats.json"
    path.write_text(json.dumps({"data": [{"prompt": "Hi", "response": "Hello"}]}))
    assert len(read_conversations(path)) == 1
