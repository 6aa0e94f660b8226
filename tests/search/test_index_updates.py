"""Incremental index updates, including recovery from a killed process and a full disk."""

import asyncio
import errno
import json
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from filelock import FileLock

import searchtune
from searchtune import InputError
from searchtune.search.index.local_search import Index
from searchtune.search.ingest import sources
from tests.support.commands import run_cli, write_rows
from tests.support.paths import STORED, TESTS

QUERIES = ["otter", "otter river 3", "beaver dam", "note"]


@pytest.fixture
def docs_directory(tmp_path):
    directory = tmp_path / "docs"
    directory.mkdir()
    for number in range(30):
        (directory / f"{number:02}.md").write_text(
            f"# Note {number}\n\nAn otter in river {number}.\n\n## More\n\nIt swims."
        )
    return directory


def snapshot_index(directory, include_scores=True):
    index = Index(directory)
    results = [[result if include_scores else result.id for result in index.search_bm25(query, 5)] for query in QUERIES]
    frequencies = [index.get_document_frequency(word) for word in ("otter", "beaver", "7")]
    return index.name, [index.get_by_index(passage_index) for passage_index in range(len(index))], results, frequencies


@pytest.mark.parametrize("removed_count", [1, 12])
def test_update_reads_only_changed_files_and_matches_rebuild(docs_directory, tmp_path, monkeypatch, removed_count):
    before = searchtune.index(docs_directory, tmp_path / "index")
    removed_passage = before.get_by_index(14)
    for number in range(7, 7 + removed_count):
        (docs_directory / f"{number:02}.md").unlink()
    (docs_directory / "03.md").write_text("A beaver.")
    (docs_directory / "00a.md").write_text("A beaver dam, and an otter.")
    searchtune.index(docs_directory, tmp_path / "new")

    parsed_contents = []
    monkeypatch.setitem(
        sources.DOCUMENT_READERS, ".md", lambda data: parsed_contents.append(data) or sources.read_markdown(data)
    )
    after = searchtune.index([], tmp_path / "index")
    assert parsed_contents == [b"A beaver dam, and an otter.", b"A beaver."]
    was_rebuilt = after.manifest.serials == len(after)
    assert was_rebuilt == (removed_count == 12)
    assert snapshot_index(tmp_path / "index", was_rebuilt) == snapshot_index(tmp_path / "new", was_rebuilt)
    assert (after.get(removed_passage.id), after.search_all_terms("river 7", 5), after.name != before.name) == (
        None,
        [],
        True,
    )
    assert before.get(removed_passage.id).text == removed_passage.text  # an open index is a snapshot
    assert len(list((tmp_path / "index").glob("terms-*"))) == 1


def test_paths_are_added_and_removed_only_on_request(docs_directory, tmp_path, capsys):
    index_directory = tmp_path / "index"
    other_directory = tmp_path / "other" / "docs"
    other_directory.mkdir(parents=True)
    (other_directory / "00.md").write_text("A beaver.")
    assert (
        run_cli("index", docs_directory, "--out", index_directory, "--language", "german")
        == run_cli("index", other_directory, "--out", index_directory)
        == 0
    )
    assert (len(Index(index_directory)), Index(index_directory).settings.language) == (61, "german")
    assert [Index(index_directory).get_by_index(passage_index).url for passage_index in (0, 60)] == [
        "docs/00.md",
        "other/docs/00.md",
    ]

    moved_directory = tmp_path / "moved"
    moved_directory.mkdir()
    docs_directory.rename(moved_directory / "docs")
    assert (run_cli("index", "--out", index_directory), len(Index(index_directory))) == (0, 61)
    assert "is missing or empty" in capsys.readouterr().err
    assert (
        run_cli("index", moved_directory / "docs", moved_directory / "docs" / "01.md", "--out", index_directory),
        len(Index(index_directory)),
    ) == (0, 61)

    assert run_cli("index", "--out", index_directory, "--remove", other_directory / "00.md") == 2
    assert (run_cli("index", "--out", index_directory, "--remove", other_directory), len(Index(index_directory))) == (
        0,
        60,
    )
    assert (run_cli("index", other_directory, "--out", index_directory, "--only"), len(Index(index_directory))) == (
        0,
        1,
    )
    assert (run_cli("index", "--out", index_directory, "--remove", other_directory), len(Index(index_directory))) == (
        2,
        1,
    )


def test_index_inside_source_directory_does_not_index_itself(docs_directory):
    assert (
        searchtune.index(docs_directory, docs_directory / "index").name
        == searchtune.index(docs_directory, docs_directory / "index").name
    )


def test_searchtune_output_under_a_source_directory_is_not_indexed(docs_directory):
    from searchtune.commands.index import fingerprint_sources
    from searchtune.settings.index import IndexSettings

    (docs_directory / "config.toml").write_text('stage = "draft"')
    expected = (
        searchtune.index(docs_directory, docs_directory / "index").name,
        fingerprint_sources(docs_directory, IndexSettings()),
    )
    stage = shutil.copytree(STORED / "eval", docs_directory / "runs" / "eval")
    searchtune.write_report(stage)
    searchtune.write_report(stage, out=docs_directory / "results.html")
    (shutil.copytree(stage.parents[1] / "index", docs_directory / "old-index") / "notes.txt").write_text(
        "Not a document."
    )
    model = docs_directory / "exported"
    model.mkdir()
    (model / "agent.json").write_text(json.dumps({"format_version": 1, "system_prompt": "Go."}, indent=2))
    (model / "merges.txt").write_text("o t")
    rows = write_rows(
        docs_directory.parent / "rows.jsonl", [{"question": "Q?", "answers": ["a"], "response": "a", "text": "t"}]
    )
    searchtune.grade(rows, docs_directory / "graded.jsonl")
    assert (
        searchtune.index(docs_directory, docs_directory / "index").name,
        fingerprint_sources(docs_directory, IndexSettings()),
    ) == expected


def test_run_inside_passages_directory_resumes(docs_directory, tiny, monkeypatch):
    monkeypatch.chdir(docs_directory)
    write_rows(docs_directory / "test.jsonl", [{"question": "Who swims?", "answers": ["otter"]}])
    data = 'passages = "."\ntrain = "test.jsonl"\ntest = "test.jsonl"'
    Path("recipe.toml").write_text(f'model = "{tiny}"\nstages = ["eval"]\n[agent]\nmax_tokens = 2\n[data]\n{data}')
    for _ in range(2):
        searchtune.run("recipe.toml", "runs/first")
        assert len(Index(docs_directory / "runs" / "first" / "index")) == 60


def test_directory_with_same_name_does_not_replace_missing_root(docs_directory, tmp_path):
    searchtune.index(docs_directory, tmp_path / "index")
    other_directory = tmp_path / "other" / "docs"
    other_directory.mkdir(parents=True)
    shutil.copy(docs_directory / "00.md", other_directory)
    docs_directory.rename(tmp_path / "unmounted")
    assert len(searchtune.index(other_directory, tmp_path / "index")) == 62


def test_an_unreadable_file_keeps_its_passages(docs_directory, tmp_path, monkeypatch):
    expected = searchtune.index(docs_directory, tmp_path / "index").name
    real_open = Path.open

    def open_or_deny(path, *arguments, **options):
        if path.name == "03.md":
            raise PermissionError(errno.EACCES, "Permission denied")
        return real_open(path, *arguments, **options)

    monkeypatch.setattr(Path, "open", open_or_deny)
    assert searchtune.index(docs_directory, tmp_path / "index").name == expected


def test_tantivy_thread_write_error_reports_one_message(tmp_path):
    rng = random.Random(0)
    rows = write_rows(tmp_path / "rows.jsonl", [{"text": rng.randbytes(300).hex(" ", 4)} for _ in range(12_000)])
    script = "import resource as r; r.setrlimit(r.RLIMIT_FSIZE, (50_000,) * 2); from searchtune.cli import main; main()"
    command = [sys.executable, "-B", "-c", script, "index", rows, "--out", tmp_path / "index"]
    result = subprocess.run(command, capture_output=True, text=True, check=False, timeout=120)
    [message] = result.stderr.splitlines()
    assert (result.returncode, message.endswith("File too large")) == (1, True)


def test_concurrent_update_is_rejected(docs_directory, tmp_path):
    searchtune.index(docs_directory, tmp_path / "index")
    with FileLock(tmp_path / "index" / ".searchtune-index.json.lock"), pytest.raises(InputError, match="another job"):
        searchtune.index(docs_directory, tmp_path / "index")


INTERRUPTED_UPDATE_SCRIPT = """
import itertools, json, os, resource, shutil, signal, sys
from pathlib import Path
from searchtune import index

WRITE_EVENTS = ("os.rename", "os.link", "os.mkdir", "os.remove", "os.rmdir")

def kill_at_file_operation(operation_number):
    counter = itertools.count()
    def count_operation(event, arguments):
        is_operation = event in WRITE_EVENTS or (event == "open" and "try-" in str(arguments[0]))
        if is_operation and next(counter) == operation_number:
            os.kill(os.getpid(), signal.SIGKILL)
    sys.addaudithook(count_operation)

docs_directory, initial_index = map(Path, sys.argv[1:3])
for number, (trigger, amount) in enumerate(json.loads(sys.argv[3])):
    index_directory = docs_directory.parent / f"try-{number}"
    if initial_index.exists():
        shutil.copytree(initial_index, index_directory)
    if not os.fork():
        if trigger == "disk":
            resource.setrlimit(resource.RLIMIT_FSIZE, (amount, amount))
        elif trigger == "step":
            kill_at_file_operation(amount)
        else:
            signal.setitimer(signal.ITIMER_REAL, amount / 1000)
        try:
            index(docs_directory, index_directory)
        except OSError:
            os._exit(7)
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
"""


@pytest.mark.parametrize("first_build", [True, False])
def test_index_stays_valid_after_kill_or_full_disk_and_rerun_completes(docs_directory, tmp_path, first_build):
    initial_index = tmp_path / "start"
    valid_snapshots = []
    if not first_build:
        searchtune.index(docs_directory, initial_index)
        valid_snapshots.append(snapshot_index(initial_index))
    (docs_directory / "07.md").unlink()
    (docs_directory / "new.md").write_text("A beaver dam.")
    if not first_build:
        shutil.copytree(initial_index, tmp_path / "uninterrupted")
    searchtune.index(docs_directory, tmp_path / "uninterrupted")
    valid_snapshots.append(snapshot_index(tmp_path / "uninterrupted"))

    rng = random.Random(0)
    interruptions = [("step", step) for step in range(0, 20 if first_build else 60, 2 if first_build else 4)]
    interruptions += [("time", rng.randint(1, 60)) for _ in range(4)] + [("disk", size) for size in (0, 500, 1500)]
    command = [
        sys.executable,
        "-c",
        INTERRUPTED_UPDATE_SCRIPT,
        docs_directory,
        initial_index,
        json.dumps(interruptions),
    ]
    exit_codes = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout.split()
    assert exit_codes.count("-9") >= 8
    assert exit_codes[-3:] == ["7"] * 3
    for index_directory in (tmp_path / f"try-{number}" for number in range(len(interruptions))):
        if not first_build or (index_directory / "searchtune-index.json").exists():
            assert snapshot_index(index_directory) in valid_snapshots
        searchtune.index(docs_directory, index_directory)
        assert snapshot_index(index_directory) == valid_snapshots[-1]
        assert len(list(index_directory.iterdir())) == 2


def test_corrupt_manifest_raises_input_error(docs_directory, tmp_path):
    index_directory = tmp_path / "index"
    searchtune.index(docs_directory, index_directory)
    manifest_path = index_directory / "searchtune-index.json"
    manifest_values = json.loads(manifest_path.read_text())
    changes = [{"format_version": 9}, {"generation": "../x"}, {"generation": 5}, {"files": []}]
    for text in ("{", "[1]", *(json.dumps(manifest_values | change) for change in changes)):
        manifest_path.write_text(text)
        with pytest.raises(InputError, match=str(index_directory)):
            Index(index_directory)


def test_page_returns_passage_and_rest_of_document(docs_directory, tmp_path):
    rows = [{"id": number, "title": title, "text": f"{number} " * 4000} for number, title in enumerate("AAAAB")]
    index = searchtune.index([docs_directory, write_rows(tmp_path / "rows.jsonl", rows)], tmp_path / "index")

    def read_page(result):
        return asyncio.run(index.page(result))

    [excerpt_result] = searchtune.retrieve("river 3", index, results=1, result_tokens=8)
    assert read_page(excerpt_result) == "An otter in river 3.\n\n## Note 3 > More\n\nIt swims."
    assert [set(read_page(index.get(passage_id)).split()) for passage_id in "0134"] == [
        {"0", "1"},
        {"1", "2"},
        {"3"},
        {"4"},
    ]


def test_duplicate_ids_across_tables_log_a_warning(tmp_path, caplog):
    for name in "ab":
        assert "Several" not in caplog.text
        searchtune.index(write_rows(tmp_path / f"{name}.jsonl", [{"id": 0, "text": name}]), tmp_path / "index")
    assert "Several passages have the id '0'" in caplog.text


def test_version_2_index_keeps_its_name_ids_and_ranking_through_updates(tmp_path):
    index_directory = shutil.copytree(TESTS / "stored_index", tmp_path / "index", copy_function=shutil.copyfile)
    notes_directory = tmp_path / "notes"
    notes_directory.mkdir()
    (notes_directory / "a.md").write_text("# Otters\n\nThey swim in 东京.\n")
    (notes_directory / "skipped.md").write_text("Stands for a format that the release could not read: maxRetryCount.")
    os.utime(notes_directory / "skipped.md", (0, 0))

    index = searchtune.index(notes_directory, index_directory, only=True)  # as a resumed recipe does
    assert (index.name, index.get_by_index(0).id) == (
        "BM25 over 1 passages (ee62c9bc941c2509)",
        "notes/a.md#9a965b693f",
    )

    index = searchtune.index([], index_directory)
    assert (len(index), index.manifest.format_version, index.get_by_index(0).id) == (2, 2, "notes/a.md#9a965b693f")
    assert (len(index.search_bm25("maxRetryCount", 5)), index.search_bm25("retry", 5)) == (1, [])
    (notes_directory / "new.md").write_text("Beavers swim.")
    os.utime(notes_directory / "new.md", (2**33, 2**33))
    assert len(searchtune.index(notes_directory, index_directory, only=True)) == 3


def test_stored_index_opens_and_accepts_updates(tmp_path):
    """Every later release must read this directory unmodified."""
    index_directory = shutil.copytree(TESTS / "stored_index", tmp_path / "index")
    assert [(result.title, result.url) for result in Index(index_directory).search_bm25("swimming 东京", 5)] == [
        ("Otters", "notes/a.md")
    ]
    (tmp_path / "b.md").write_text("Beavers swim.")
    assert len(searchtune.index(tmp_path / "b.md", index_directory).search_bm25("swim", 5)) == 2
