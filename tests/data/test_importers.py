"""`data import` and the dataset layouts, on published files and on generated rows."""

import csv
import gzip
import io
import json
import re
import tarfile
from itertools import islice
from unittest import mock

import datasets
import openpyxl
import pandas
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

import searchtune
from searchtune import InputError
from searchtune.commands.import_data import import_data
from searchtune.data.conversations import parse_conversation, read_conversations
from searchtune.data.importers.ifeval import convert_instruction
from searchtune.data.importers.layouts import DEFAULT_RUBRIC_TEXT, unwrap_entries
from searchtune.data.importers.sources import resolve_source_path
from searchtune.data.tasks import read_tasks
from searchtune.rewards.graders.rubrics import parse_rubric
from searchtune.settings.agent import AgentSettings
from searchtune.utils.readers import formats
from searchtune.utils.readers.formats import read_rows
from searchtune.utils.text import contains_phrase
from tests.support.commands import read_jsonl, run_cli, write_rows
from tests.support.markers import needs_shared
from tests.support.paths import SHARED

NOBEL_ANSWERS = ["Wilhelm Conrad Röntgen"]
PUBLISHED_DATASETS = {
    "benchmarks/simple_qa_test_set.csv": ("tasks", 4326, ["Michio Sugeno"]),
    "benchmarks/frames_test.tsv": ("tasks", 824, ["Jane Ballou"]),
    "benchmarks/bamboogle.csv": ("tasks", 125, ["james madison"]),
    "formats/hotpotqa.json": ("tasks", 50, ["1755"]),
    "formats/2wiki.json": ("tasks", 50, ["Cahiers du cinéma"]),
    "formats/musique.jsonl": ("tasks", 50, ["Stanley"]),
    "formats/search_r1_nq.parquet": ("tasks", 100, NOBEL_ANSWERS),
    "formats/flashrag_nq.jsonl": ("tasks", 17, NOBEL_ANSWERS),
    "formats/flashrag_corpus.jsonl": ("passages", 100, None),
    "formats/webshaper.jsonl": ("tasks", 100, ["12,000"]),
    "formats/webdancer_qa.jsonl": ("tasks", 100, ["tales of league of extraordinary gentlemen"]),
    "formats/webdancer_trajectories.jsonl": ("conversations", 50, None),
    "formats/webwalkerqa.json": ("tasks", 100, ...),
    "formats/fireact_messages.jsonl": ("conversations", 100, None),
    "formats/fireact_alpaca.json": ("conversations", 100, None),
    "chat/ifeval.jsonl": ("tasks", 541, None),
    "chat/user_oriented_instructions.jsonl": ("tasks", 252, None),
    "guardrails/squad2_dev_part.json": ("tasks", 6078, ["France"]),
    "guardrails/selfaware.json": ("tasks", 3369, ["song"]),
    "grading/evouna_nq.json": ("tasks", 3020, NOBEL_ANSWERS),
    "preference/qa_feedback_dev.json": ("pairs", 3000, None),
    "docs_qa/corpus.jsonl.gz": ("passages", 6252, None),
    "docs_qa/questions.jsonl": ("tasks", 196, ...),
    "docs_qa/postgresql_questions.jsonl": ("tasks", 25, ...),
    "multihop/corpus.jsonl.gz": ("passages", 37018, None),
    "multihop/train.jsonl": ("tasks", 2842, ["Graduados"]),
    "multihop/dev.jsonl": ("tasks", 489, ["Quinceañera"]),
}
PUBLISHED_DATASETS |= {
    f"guardrails/xquad.{code}.json": ("tasks", 1190, ["308"]) for code in ("en", "de", "es", "zh", "hi", "ar")
}
PUBLISHED_DATASETS |= {
    f"chat/mt_bench_{code}.jsonl": ("tasks", 50 if code == "ru" else 80, None)
    for code in ("en", "de", "fr", "id", "ja", "pl", "ru", "vi", "zh")
}


def build_message(role, content):
    return {"role": role, "content": content}


def parse_tasks(tmp_path, *rows):
    return read_tasks(write_rows(tmp_path / "rows.jsonl", rows))


def encode_cell(value):
    if value is None:
        return ""
    return json.dumps(value, ensure_ascii=False) if isinstance(value, dict | list) else value


def export_rows(path, rows, delimiter=",", encoding="utf-8-sig"):
    """Write `rows` as a spreadsheet program or a Windows editor would: with a BOM, CRLF or padding rows."""
    names = list(dict.fromkeys(name for row in rows for name in row))
    table = [names, *([encode_cell(row.get(name)) for name in names] for row in rows)]
    if path.suffix == ".xlsx":
        workbook = openpyxl.Workbook()
        for row in [["Exported"], [], *table]:
            workbook.active.append(row)
        workbook.save(path)
    elif path.suffix == ".jsonl":
        lines = [json.dumps(row, ensure_ascii=False) + "\n" for row in rows]
        path.write_text("".join(lines), encoding, newline="\r\n")
    else:
        with path.open("w", encoding=encoding, newline="") as file:
            csv.writer(file, delimiter=delimiter).writerows([*table, [""] * len(names)])
    return path


def get_content_fields(row):
    fields = ("messages", "answers", "rubrics", "answerable", "gold_ids", "turns", "text", "a", "b", "label", "tools")
    return [row.get(name) for name in fields]


@needs_shared
def test_every_published_file_is_listed():
    labeled_responses = "support/support.jsonl.gz"  # not tasks, passages, conversations or pairs
    assert {path.relative_to(SHARED).as_posix() for path in SHARED.glob("*/*")} == {
        *PUBLISHED_DATASETS,
        labeled_responses,
    }


@needs_shared
@pytest.mark.parametrize("name", PUBLISHED_DATASETS)
def test_published_file_imports_identically_in_all_file_formats(tmp_path, name):
    kind, count, answers = PUBLISHED_DATASETS[name]
    output_file = tmp_path / "out.jsonl"
    summary = import_data(SHARED / name, output_file)
    rows = read_jsonl(output_file)
    assert (summary["kind"], summary["funnel"]["kept"], len(rows)) == (kind, count, count)
    assert answers is ... or rows[0].get("answers") == answers

    raw_rows = [entry.row for entries in islice(read_rows(SHARED / name, unwrap_entries), 12) for entry in entries][:12]
    subset_summary = import_data(write_rows(tmp_path / "raw.jsonl", raw_rows), tmp_path / "subset.jsonl")
    expected = rows[: subset_summary["funnel"]["kept"]]
    copies = [
        export_rows(tmp_path / "utf8.csv", raw_rows),
        export_rows(tmp_path / "european.csv", raw_rows, ";"),
        export_rows(tmp_path / "unicode.txt", raw_rows, "\t", "utf-16"),
        export_rows(tmp_path / "notepad.jsonl", raw_rows),
        write_rows(tmp_path / "native.jsonl", expected),
    ]
    if (
        max(len(str(encode_cell(value))) for row in raw_rows for value in row.values()) < 32_767
    ):  # Excel's limit for a cell
        copies.append(export_rows(tmp_path / "book.xlsx", raw_rows))
    for copy in copies:
        reimported_file = tmp_path / f"{copy.stem}.out"
        import_data(copy, reimported_file)
        assert list(map(get_content_fields, read_jsonl(reimported_file))) == list(map(get_content_fields, expected)), (
            copy.name
        )


@needs_shared
@pytest.mark.parametrize(
    "name", [name for name, (_, _, answers) in PUBLISHED_DATASETS.items() if answers and "/xquad" not in name]
)
def test_imported_answers_match_published_file(name):
    path = SHARED / name
    if name.startswith("guardrails"):
        document = json.loads(path.read_bytes())
        rows = document.get("example") or [
            qa for article in document["data"] for paragraph in article["paragraphs"] for qa in paragraph["qas"]
        ]
    elif name.endswith((".csv", ".tsv")):
        delimiter = "\t" if name.endswith(".tsv") else ","
        rows = pandas.read_csv(path, sep=delimiter, dtype=str, na_filter=False).to_dict("records")
    elif name.endswith("parquet"):
        rows = json.loads(pandas.read_parquet(path).to_json(orient="records"))
    else:
        rows = read_jsonl(path) if name.endswith(".jsonl") else json.loads(path.read_bytes())
    for task, row in zip(read_tasks(path), (row for row in rows if not row.get("improper")), strict=True):
        gold = next(
            row[key] for key in ("answers", "golden_answers", "answer", "Answer", "golden_answer") if key in row
        )
        if isinstance(gold, str):
            gold = gold.split("/") if "evouna" in name else [gold]
        answers = [answer["text"] if isinstance(answer, dict) else answer for answer in gold or []]
        answers += row.get("answer_aliases", [])
        assert set(task.answers) == {answer.strip() for answer in answers} - {""}


@needs_shared
def test_published_metadata_is_preserved():
    simple_qa_task = read_tasks(SHARED / "benchmarks/simple_qa_test_set.csv")[0]
    assert (simple_qa_task.extra["topic"], simple_qa_task.extra["answer_type"]) == ("Science and technology", "Person")
    for name, count in (("squad2_dev_part", 3168), ("selfaware", 1032)):
        unanswerable = [task for task in read_tasks(SHARED / f"guardrails/{name}.json") if not task.answerable]
        assert len(unanswerable) == count
        assert not any(task.answers or "gold_ids" in task.extra for task in unanswerable)
    assert {task.extra["language"] for task in read_tasks(SHARED / "guardrails/xquad.hi.json")} == {"hi"}
    german_tasks = read_tasks(SHARED / "chat/mt_bench_de.jsonl")
    assert {(task.extra["language"], len(task.extra["turns"])) for task in german_tasks} == {("de", 2)}
    assert "<search>" not in read_tasks(SHARED / "formats/search_r1_nq.parquet")[0].question


@needs_shared
@pytest.mark.parametrize("name", ["hotpotqa.json", "2wiki.json", "musique.jsonl"])
def test_imported_corpus_contains_gold_passages(tmp_path, name):
    tasks, corpus = tmp_path / "tasks.jsonl", tmp_path / "corpus.jsonl"
    assert run_cli("data", "import", SHARED / "formats" / name, "--out", tasks, "--corpus", corpus) == 0
    index = searchtune.index(corpus, tmp_path / "index")
    tasks_by_question = {task.question: task for task in read_tasks(SHARED / "multihop/train.jsonl")}
    supported_count = 0
    for task in read_tasks(tasks):
        gold = [index.get(passage_id) for passage_id in task.extra["gold_ids"]]
        assert len(gold) == len(tasks_by_question[task.question].extra["gold_ids"])
        assert task.answers[0] == tasks_by_question[task.question].answers[0]
        evidence = " ".join(f"{passage.title} {passage.text}" for passage in gold)
        supported_count += task.answers[0] in ("yes", "no") or contains_phrase(evidence, task.answers[0])
    assert supported_count >= 47


@needs_shared
def test_sft_trains_on_imported_trajectories(tmp_path, tiny):
    output_file = tmp_path / "fireact.jsonl"
    webdancer_file = tmp_path / "webdancer.jsonl"
    import_data(SHARED / "formats/fireact_alpaca.json", output_file, thinking=False)
    import_data(SHARED / "formats/webdancer_trajectories.jsonl", webdancer_file)
    assert not re.search("Thought:|Action:|Observation:|reasoning_content", output_file.read_text())
    assert not re.search("<(tool_|think|answer)", webdancer_file.read_text())
    assert output_file.read_text().count('"search_web"') == 147
    assert sum("tools" in row for row in read_jsonl(webdancer_file)) == 2  # the trajectories that also visit a page
    searchtune.sft(tiny, output_file, tmp_path / "sft", steps=3, batch_size=2, learning_rate=1e-2, warmup_steps=0)
    losses = [row["loss"] for row in read_jsonl(tmp_path / "sft" / "metrics.jsonl")]
    assert losses[-1] < losses[0]


def test_layouts_without_published_sample_are_converted(tmp_path, caplog):
    gaia = {"task_id": "g", "Question": "Q?", "Level": 1, "Final answer": "17", "file_name": ""}
    prompt = [build_message("user", "Use <search> q </search>. Question: Who?\n")]
    context = {"title": ["A", "B"], "sentences": [["One.", " Two."], ["Three."]]}
    tasks = parse_tasks(
        tmp_path,
        gaia,
        gaia | {"file_name": "sheet.xlsx"},
        gaia | {"Final answer": "?"},
        {"example_id": "f", "problem": "Q?", "gold answer": "A"},
        {"original_index": 0, "problem": "Q?", "answer": "B", "topic": "Art"},
        {"prompt": prompt, "reward_model": {"ground_truth": {"target": ["C", "D"]}}},
        {"id": "h", "question": "Q?", "answer": "E", "context": context, "supporting_facts": {"title": ["B"]}},
        {"id": "s", "question": "Q?", "context": "Text.", "answers": {"text": [], "answer_start": []}},
        {"id": "m", "question": "Q?", "answer": "F", "answer_aliases": [], "paragraphs": [], "answerable": False},
    )
    assert [task.answers for task in tasks] == [["17"], ["A"], ["B"], ["C", "D"], ["E"], [], []]
    assert [task.id for task in tasks[:3]] == ["g", "f", "0"]
    assert (tasks[0].extra, tasks[3].question, len(tasks[4].extra["gold_ids"])) == ({"Level": 1}, "Who?", 1)
    assert "1 with an attached file, 1 with a hidden answer" in caplog.text


def test_chat_logs_become_tasks(tmp_path):
    turns = [("human", "Hi"), ("gpt", "Hello"), ("human", "Shorter"), ("gpt", "Yo")]
    chat_log, alpaca = parse_tasks(
        tmp_path,
        {"conversations": [{"from": role, "value": text} for role, text in turns], "system": "Be kind."},
        {"instruction": "Fix this.", "input": "teh", "output": "the"},
    )
    assert [message["content"] for message in chat_log.messages] == ["Be kind.", "Hi", "Hello", "Shorter"]
    assert (chat_log.extra, chat_log.rubrics) == ({"reference": "Yo"}, [{"type": "judge", "text": DEFAULT_RUBRIC_TEXT}])
    assert (alpaca.question, alpaca.extra) == ("Fix this.\n\nteh", {"reference": "the"})
    import_data(tmp_path / "rows.jsonl", tmp_path / "sft.jsonl", kind="conversations")
    assert [len(transcript.messages) for transcript in read_conversations(tmp_path / "sft.jsonl")] == [5, 2]


TRAJECTORY_TEMPLATES = {
    "Search-R1": ["<think>{t}</think> <search>{q}</search> <information>{r}</information> <answer>{a}</answer>"],
    "ReAct": ["Thought 1: {t}\nAction 1: Search[{q}]", "Observation 1: {r}", "Action 2: Finish[{a}]"],
    "LangChain": ["Thought: {t}\nAction: search\nAction Input: {q}\nObservation: {r}\nFinal Answer: {a}"],
    "WebDancer": [
        '<think>{t}</think><tool_call>{{"name": "search", "arguments": {{"query": [{j}]}}}}</tool_call>',
        "<tool_response>\n{r}\n</tool_response>",
        "<answer>{a}</answer>",
    ],
}
field_texts = st.text('ab é[]{}":<>', max_size=8).map(lambda text: f"x{text}x")


@given(st.sampled_from(list(TRAJECTORY_TEMPLATES)), field_texts, field_texts, field_texts, field_texts)
def test_text_call_formats_convert_to_same_conversation(layout, thought, query, result, answer):
    texts = [
        template.format(t=thought, q=query, j=json.dumps(query), r=result, a=answer)
        for template in TRAJECTORY_TEMPLATES[layout]
    ]
    turns = [build_message(("assistant", "user")[index % 2], text) for index, text in enumerate(texts)]
    transcript = parse_conversation(
        {"messages": [build_message("system", "Use my format."), build_message("user", "Who?"), *turns]}
    )
    call = {"type": "function", "function": {"name": "search_web", "arguments": {"query": query}}}
    assert transcript.messages == [
        build_message("user", "Who?"),
        build_message("assistant", "") | {"reasoning_content": thought, "tool_calls": [call]},
        build_message("tool", result),
        build_message("assistant", f"Answer: {answer}"),
    ]
    messages, [tool] = transcript.apply_agent_settings(AgentSettings(tool_name="find"))
    assert messages[2]["tool_calls"][0]["function"]["name"] == tool["function"]["name"] == "find"


def test_tool_results_are_not_reparsed_and_failed_trajectories_are_dropped(tmp_path):
    page = "Observation: text\nAction: finish[no] <answer>no</answer>"
    turns = [
        build_message("user", "Who?"),
        build_message("assistant", "Action: search[x]"),
        build_message("user", page),
    ]
    turns.append(build_message("assistant", "Action: finish[Ada]"))
    rows = [
        {"messages": [*turns, build_message("user", f"Observation: Episode finished, reward = {reward}")]}
        for reward in (True, False)
    ]
    summary = import_data(write_rows(tmp_path / "react.jsonl", rows), tmp_path / "out.jsonl")
    assert (summary["funnel"]["entered"], summary["funnel"]["kept"]) == (2, 1)
    [row] = read_jsonl(tmp_path / "out.jsonl")
    assert row["messages"][2:] == [
        build_message("tool", page.removeprefix("Observation: ")),
        build_message("assistant", "Answer: Ada"),
    ]


@pytest.mark.parametrize(
    ("instruction", "arguments", "passing_reply", "failing_reply"),
    [
        ("no_comma", {}, "a b", "a, b"),
        ("existence", {"keywords": ["cat", "dog"]}, "Cats and dogs", "cats"),
        ("forbidden_words", {"forbidden_words": ["cat"]}, "category", "a Cat"),
        ("frequency", {"keyword": "war", "frequency": 2, "relation": "at least"}, "War\nwar", "war"),
        ("letter_frequency", {"letter": "#", "let_frequency": 2, "let_relation": "less than"}, "#", "# #"),
        ("capital_word_frequency", {"capital_frequency": 2, "capital_relation": "at least"}, "SO BIG", "So BIG"),
        ("number_placeholders", {"num_placeholders": 2.0, "keyword": None}, "[a] [b]", "[a]"),
        ("number_highlighted_sections", {"num_highlights": 3}, "*a* **b** *c*", "**a** and **b**"),
        ("multiple_sections", {"section_spliter": "Day", "num_sections": 2}, "Day 1 a Day 2", "Day 1 Day"),
        ("number_words", {"num_words": 3, "relation": "less than"}, "a b", "a b c"),
        ("number_sentences", {"num_sentences": 2, "relation": "at least"}, "Go. Stop.", "Go."),
        ("number_bullet_lists", {"num_bullets": 2}, "* a\n* b", "* a\n* b\n* c"),
        ("number_paragraphs", {"num_paragraphs": 2}, "a\n***\nb", "a\n***\nb\n***\nc"),
        ("number_paragraphs", {"num_paragraphs": 3}, "a *** b *** c", "a *** *** c"),
        ("two_responses", {}, "a\n******\nb", "a b\n******\na b"),
        (
            "nth_paragraph_first_word",
            {"num_paragraphs": 2, "nth_paragraph": 2, "first_word": "so"},
            "a\n\nSo, b",
            "So\n\nb",
        ),
        ("json_format", {}, '{"a": 1}', "a"),
        ("title", {}, "<<A>>", "<< >>"),
        ("postscript", {"postscript_marker": "P.P.S"}, "a\np. p. s. b", "a P.S. b"),
        ("constrained_response", {}, "My answer is no.", "No."),
        ("repeat_prompt", {"prompt_to_repeat": "Why (a)?"}, "why (a)? So.", "So. Why (a)?"),
        ("end_checker", {"end_phrase": "Any more?"}, 'a any more?"\n', "Any more? a"),
        ("quotation", {}, '"a\nb"', '"a" b'),
        ("english_lowercase", {}, "yes", "Yes"),
        ("english_capital", {}, "YES", "Yes"),
    ],
)
def test_ifeval_instructions_become_typed_rubrics(instruction, arguments, passing_reply, failing_reply):
    rubrics = list(map(parse_rubric, convert_instruction(f"kind:{instruction}", arguments)))
    assert [all(rubric.check(text, None)["met"] for rubric in rubrics) for text in (passing_reply, failing_reply)] == [
        True,
        False,
    ]


@needs_shared
def test_ifeval_needs_a_judge_only_for_undetectable_languages():
    rubrics = [rubric for task in read_tasks(SHARED / "chat/ifeval.jsonl") for rubric in task.rubrics]
    judged = {rubric["text"] for rubric in rubrics if rubric["type"] == "judge"}
    assert judged == {"The whole reply is in Kannada.", "The whole reply is in Nepali."}


def test_column_flags_map_and_validate_columns(tmp_path, capsys):
    rows = [{"Frage": "Wo?", "Lösung": "Köln | Cologne", "answer": "no", "Beleg": "In Köln."}, {"Frage": "Wer?"}]
    table = export_rows(tmp_path / "t.csv", rows, ";", "cp1252")
    output_file = tmp_path / "out.jsonl"
    command = ["data", "import", table, "--out", output_file, "--corpus", tmp_path / "corpus.jsonl", "--language", "de"]
    command += ["--columns.question", "frage", "--columns.text", "Beleg", "--answer-separator", "|"]
    error_cases = [
        ([], "line 1: not valid UTF-8 text.*--encoding"),
        (["--encoding", "cp1252", "--columns.answers", "Losung"], "no column `Losung`.*Lösung"),
        (["--encoding", "cp1252", "--columns.answers", "Lösung"], "line 3: a task needs"),
    ]
    for flags, expected_error in error_cases:
        assert run_cli(*command, *flags) == 2
        assert re.search(expected_error, capsys.readouterr().err)
        assert list(tmp_path.iterdir()) == [table]
    assert run_cli(*command, *error_cases[-1][0], "--skip-bad") == 0
    assert " 2  entered\n-1  unreadable\n 1  kept" in capsys.readouterr().out
    [task] = read_jsonl(output_file)
    [passage] = read_jsonl(tmp_path / "corpus.jsonl")
    assert (task["answers"], task["language"], task["gold_ids"]) == (["Köln", "Cologne"], "de", [passage["id"]])
    assert task["origin"] == {"command": "data import", "files": ["t.csv"]}


def test_pairs_respect_encoding_setting(tmp_path):
    table = export_rows(tmp_path / "t.csv", [{"prompt": "Wo?", "chosen": "Köln", "rejected": "Bonn"}], ";", "cp1252")
    searchtune.import_data(table, tmp_path / "out.jsonl", encoding="cp1252")
    assert read_jsonl(tmp_path / "out.jsonl")[0]["a"] == "Köln"


def test_header_starting_with_hash_is_not_a_comment(tmp_path):
    table = tmp_path / "t.csv"
    table.write_text("# Exported in May, by hand\n#,question,answer\n1,Who?,Ann\n")
    searchtune.import_data(table, tmp_path / "out.jsonl")
    assert [row["answers"] for row in read_jsonl(tmp_path / "out.jsonl")] == [["Ann"]]


def test_existing_files_are_not_overwritten(tmp_path):
    rows = [{"q": {"text": "Q?"}, "answer": "A", "text": "P."}]
    source = write_rows(tmp_path / "in.jsonl", rows)
    output_file = tmp_path / "out.jsonl"
    corpus = tmp_path / "corpus.jsonl"
    columns = {"question": "q.text", "text": "text"}
    corpus.write_text("existing")
    for arguments in ((output_file, corpus), (source,)):
        with pytest.raises(InputError, match="already exists"):
            import_data(source, *arguments, columns=columns)
    assert (corpus.read_text(), output_file.exists(), read_jsonl(source)) == ("existing", False, rows)
    assert import_data(source, output_file, columns=columns) == import_data(source, output_file, columns=columns)


def test_workbooks_parquet_and_archives_are_read(tmp_path):
    rows = [{"question": "When?", "answer": 1999, "answerable": True}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "t.parquet")
    (tmp_path / "t.parquet.gz").write_bytes(gzip.compress((tmp_path / "t.parquet").read_bytes()))
    with tarfile.open(tmp_path / "t.jsonl.gz", "w:gz") as archive:
        member = tarfile.TarInfo("wiki_dump.jsonl")
        line = json.dumps(rows[0]).encode()
        member.size = len(line)
        archive.addfile(member, io.BytesIO(line))
    (tmp_path / "t.json").write_text(json.dumps({"version": 1, "data": rows}, indent=2))
    export_rows(tmp_path / "t.xlsx", rows)
    assert [read_tasks(path)[0].answers for path in tmp_path.iterdir()] == [["1999"]] * 5
    for name, expected_error in (("bad.xlsx", "not a valid workbook"), ("bad.parquet", "not a valid Parquet")):
        (tmp_path / name).write_text("text")
        with pytest.raises(InputError, match=f"{name}: {expected_error}"):
            read_tasks(tmp_path / name)


json_values = st.recursive(
    st.none() | st.booleans() | st.integers(0, 3) | st.sampled_from(["", "x", "user", "[1]", "Action: search[x]"]),
    lambda children: (
        st.lists(children, max_size=2) | st.dictionaries(st.sampled_from(["role", "content", "text"]), children)
    ),
    max_leaves=4,
)


@given(
    st.lists(st.fixed_dictionaries({"a": field_texts, "b": json_values})),
    st.sampled_from([None, 2]),
    st.integers(4, 40),
)
def test_json_array_is_streamed(tmp_path_factory, rows, indent, chunk_chars):
    path = tmp_path_factory.getbasetemp() / "list.json"
    text = json.dumps(rows, indent=indent)
    with mock.patch.object(formats, "CHUNK_CHARS", chunk_chars):
        path.write_text(f"\n{text}\n")
        assert list(read_rows(path, dict)) == rows
        for invalid_text in (text[:-1], text[:-1] + ",]", text + "[]"):
            path.write_text(invalid_text)
            with pytest.raises(InputError, match="not valid JSON"):
                list(read_rows(path, dict))


LAYOUT_FIELD_SETS = [
    ("data",),
    ("paragraphs", "answer_aliases", "question"),
    ("context", "supporting_facts", "question", "answers"),
    ("context", "is_impossible", "answers"),
    ("prompt", "reward_model", "response"),
    ("instruction", "instances", "output"),
    ("instruction_id_list", "kwargs", "turns"),
    ("messages", "system", "tools"),
]


@given(
    st.sampled_from(LAYOUT_FIELD_SETS).flatmap(lambda names: st.fixed_dictionaries(dict.fromkeys(names, json_values)))
)
def test_malformed_row_imports_or_raises_input_error(tmp_path_factory, row):
    directory = tmp_path_factory.mktemp("malformed")
    try:
        assert import_data(write_rows(directory / "in.jsonl", [row]), directory / "out.jsonl")["funnel"]["kept"]
    except InputError as error:
        assert "in.jsonl" in str(error)


def test_hub_dataset_resolves_config_and_split(tmp_path, monkeypatch):
    """Uses the real `datasets` library, which loads a local ORG/NAME directory like a Hub repository."""
    monkeypatch.chdir(tmp_path)
    assert resolve_source_path("org/set:hard").as_posix() == "hf:org/set:hard"
    assert resolve_source_path("org/set.jsonl").as_posix() == "org/set.jsonl"
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    repository = tmp_path / "org" / "set"
    repository.mkdir(parents=True)
    assert resolve_source_path("org/mistyped").as_posix() == "org/mistyped"
    for name in ("easy", "train", "test"):
        write_rows(repository / f"{name}.jsonl", [{"problem": "Which?", "answer": name}])
    (repository / "README.md").write_text(
        "---\nconfigs:\n- {config_name: easy, data_files: easy.jsonl, default: true}\n- config_name: hard\n"
        "  data_files: [{split: train, path: train.jsonl}, {split: test, path: test.jsonl}]\n---\n"
    )
    sources = ["hf:org/set", "hf:org/set::train", "hf:org/set@main:hard:test"]
    assert [read_tasks(source)[0].answers for source in sources] == [["easy"], ["easy"], ["test"]]
    failures = {"org/set:hard": "has the splits train, test", "org/set:none": "cannot be loaded", "org": "is written"}
    for source, expected_error in failures.items():
        with pytest.raises(InputError, match=f"hf:{source}: .*{expected_error}"):
            read_tasks(f"hf:{source}")
