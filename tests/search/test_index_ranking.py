"""Identifiers, function words and windows in BM25 ranking, and `base_url`."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import searchtune
from searchtune import InputError
from searchtune.search.index import identifiers, windows
from searchtune.search.index.local_search import Index
from tests.support.commands import run_cli, write_rows

ROWS = [
    {"id": "C", "title": "C style guide", "text": "Indent C code by 8 spaces."},
    {"id": "C#", "title": "C# style guide", "text": "Indent C# code by 4 spaces."},
    {"id": "C++", "title": "C++ style guide", "text": "Indent C++ code by 2 spaces."},
    {"id": "target", "title": "maxRetryCount", "text": "maxRetryCount defaults to 7."},
    {"id": "other", "title": "Billing", "text": "The seat count is billed monthly."},
]
# Each identifier, with words that BM25 on its parts alone would rank higher.
DISTRACTORS = {
    "log_rotation_age": "log rotation age",
    "--dry-run": "dry run",
    "-T": "-t",
    "os.path.join": "os path join",
    "std::vector": "std vector",
    "15.2.1": "15.1.2",
    "ORA-00942": "ORA 00942",
    ".NET": "net",
    "__init__": "init",
    "HTTPServer": "HTTP server",
}


def index_rows(directory, rows):
    return searchtune.index(write_rows(directory / "rows.jsonl", rows), directory / "index")


def search_ids(index, query, count=10):
    return [result.id for result in index.search_bm25(query, count)]


def test_language_names_and_camel_case(tmp_path):
    index = index_rows(tmp_path, ROWS)
    for name in ("C", "C#", "C++"):
        first, second = index.search_bm25(f"{name} style guide", 2)
        assert (first.id, first.score > second.score) == (name, True)
    for query in ("max retry count", "max_retry_count", "maxretrycount", "MaxRetryCount"):
        assert search_ids(index, query, 1) == ["target"]


def test_exact_form_ranks_first_and_parts_still_match(tmp_path):
    rows = [{"id": words, "title": words, "text": words} for words in DISTRACTORS.values()]
    rows += [{"id": name, "text": f"Some filler. See\n({name})."} for name in [*DISTRACTORS, "pg_catalog.pg_class"]]
    index = index_rows(tmp_path, rows)
    for name, words in DISTRACTORS.items():
        assert search_ids(index, name, 2) == search_ids(index, f"`{name}()`", 2) == [name, words]
        assert search_ids(index, words, 2) == [words, name]
    assert search_ids(index, "path.join", 1) == ["os.path.join"]
    assert search_ids(index, "PG_CLASS") == ["pg_catalog.pg_class"]


@given(st.text("abAB1é_-.:+# \n", max_size=40))
def test_candidate_words_contain_every_identifier(text):
    candidates = " ".join(identifiers._find_candidate_words(text))
    assert identifiers.find_identifiers(candidates) == identifiers.find_identifiers(text)


def test_function_words_count_little_unless_capitalized(tmp_path):
    texts = ["Where do I start?", "Printer setup.", "Printer drivers.", "Keyboard."]
    index = index_rows(tmp_path, [{"id": text, "text": text} for text in texts])
    assert search_ids(index, "where do I find a printer") == [*texts[1:3], texts[0]]
    assert search_ids(index, "printer WHERE", 1) == search_ids(index, "where", 1) == texts[:1]


def test_common_word_in_a_title_does_not_outrank_a_rare_word(tmp_path):
    rows = [{"id": number, "title": "Guide", "text": "Acme is simple."} for number in range(20)]
    rows += [{"id": "about", "title": "Acme", "text": "History."}, {"id": "rare", "title": "Guide", "text": "Backups."}]
    assert search_ids(index_rows(tmp_path, rows), "acme backups", 2) == ["rare", "about"]


@given(st.lists(st.tuples(st.sampled_from(["otter ", "東", "\n", "x" * 90 + " "]), st.integers(1, 400)), max_size=8))
def test_windows_cover_the_text(runs):
    text = "".join(unit * count for unit, count in runs)
    parts = windows.split_windows(text)
    assert "".join(parts) == text
    assert max(map(len, parts)) <= windows.MAX_UNSPLIT_CHARS
    assert all(map(str.startswith, windows.split_windows(text, 250), parts))


def test_long_row_is_ranked_by_its_best_window_and_keeps_its_id(tmp_path):
    long_text = "Rivers flow. " * 3000 + "An otter eats eels. Otter cubs eat eels too."
    short_rows = [{"id": f"short{number}", "text": "Rivers flow. " * 30} for number in range(30)]
    short_rows[0]["text"] += "An otter eats eels."
    write_rows(tmp_path / "long.jsonl", [{"id": "long", "text": long_text}])
    write_rows(tmp_path / "short.jsonl", short_rows)
    index = searchtune.index(tmp_path, tmp_path / "index")
    assert (len(index), search_ids(index, "otter eels"), index.get("long").text) == (31, ["long", "short0"], long_text)
    assert search_ids(index, "rivers", 3) == ["long", "short1", "short2"]

    (tmp_path / "long.jsonl").unlink()
    index = searchtune.index([], tmp_path / "index")
    assert (index.manifest.serials, search_ids(index, "otter eels")) == (31, ["short0"])


def test_base_url_makes_links_of_document_urls_without_reindexing(tmp_path):
    (tmp_path / "docs" / "a b").mkdir(parents=True)
    (tmp_path / "docs" / "a b" / "C# é.md").write_text("# Guide\n\n## Paid leave\n\nOtters.")
    (tmp_path / "single.txt").write_text("Otters.")
    write_rows(tmp_path / "docs" / "rows.jsonl", [{"text": "Otters.", "url": "docs/rows.jsonl"}])
    index_directory = tmp_path / "index"
    before = searchtune.index([tmp_path / "docs", tmp_path / "single.txt"], index_directory)
    assert run_cli("index", "--out", index_directory, "--base-url", "https://example.org/wiki/") == 0
    after = Index(index_directory)
    assert {result.url for result in searchtune.retrieve("otters", after)} == {
        "https://example.org/wiki/a%20b/C%23%20%C3%A9.md#paid-leave",
        "https://example.org/wiki/single.txt",
        "docs/rows.jsonl",
    }
    assert (after.name, after.manifest.generation) == (before.name, before.manifest.generation)
    searchtune.index([], index_directory, language="german")  # copies the stored passages
    assert searchtune.index([], index_directory, base_url="").get_by_index(0) == before.get_by_index(0)
    for base_url in ("example.org", "javascript:alert(1)", "https://user:key@example.org", "https://example.org/?k=1"):
        with pytest.raises(InputError, match="base_url"):
            searchtune.index([], index_directory, base_url=base_url)
