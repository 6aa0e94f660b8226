"""Building and querying the BM25 index, and extracting excerpts."""

import gzip
import io
import json
import tarfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

import searchtune
from searchtune import InputError, SearchResult
from searchtune.search.excerpt import estimate_token_count, extract_excerpt
from searchtune.search.index import store
from searchtune.search.index.local_search import Index
from tests.support.commands import run_cli, write_rows
from tests.support.markers import needs_shared
from tests.support.paths import SHARED

FILLER = "Nothing much happened that year. " * 40
PASSAGES = [
    {"id": "title", "title": "Otters", "text": "A family of swimming mammals.", "url": "https://example.org/o"},
    {"id": "body", "title": "Rivers", "text": "Home of the otter."},
    {"id": 7, "contents": '"Zürich"\nA city. ' + FILLER + "Its tram network opened in 1882. " + FILLER},
]


@pytest.fixture(scope="module")
def index_directory(tmp_path_factory):
    root = tmp_path_factory.mktemp("search")
    searchtune.index(write_rows(root / "passages.jsonl", PASSAGES), root / "index")
    return root / "index"


def test_search_stems_folds_accents_and_boosts_titles(index_directory):
    assert [result.id for result in searchtune.retrieve("OTTER", index_directory)] == ["title", "body"]
    assert [result.id for result in searchtune.retrieve("swims", index_directory)] == ["title"]
    assert [(result.id, result.title) for result in searchtune.retrieve("zurich", index_directory)] == [("7", "Zürich")]


def test_excerpt_contains_matching_text(index_directory):
    [result] = searchtune.retrieve("Zurich trams", index_directory, result_tokens=20)
    assert "tram network" in result.text
    assert searchtune.retrieve("Zurich", index_directory, result_tokens=20)[0].text.startswith("A city.")


@pytest.mark.parametrize("query", ["", "-otter", 'title:"( AND', "*", "\ud800\x00", "a " * 100_000], ids=range(6))
def test_any_string_is_a_valid_query(index_directory, capsys, query):
    assert run_cli("search", query, "--search", index_directory, "--json") == 0
    results = json.loads(capsys.readouterr().out)
    assert all(list(result) == ["id", "title", "text", "url", "score"] for result in results)
    assert len(results) == {"-o": 2, "a ": 2}.get(query[:2], 0)


words_strategy = st.lists(
    st.sampled_from(["tram", "city.", "\n", "東京", "1882", "x" * 30, "é", "-"]) | st.text(max_size=4), max_size=80
)


@given(words_strategy, words_strategy, st.integers(8, 40))
def test_excerpt_is_substring_within_token_limit(text, query, max_tokens):
    passage = SearchResult("id", "", " ".join(text))
    excerpt_text = extract_excerpt(passage, " ".join(query), max_tokens).text
    assert estimate_token_count(excerpt_text) <= max_tokens
    assert excerpt_text.removeprefix("… ").removesuffix(" …") in passage.text


def test_table_with_bom_crlf_gzip_and_uppercase_keys_is_indexed(tmp_path):
    text = '\ufeff{"ID": 1, "Title": "Otter", "Text": "Swims."}\r\n\r\n  \r\n{"text": ""}\n{"text": "No id or title."}'
    (tmp_path / "in" / ".hidden").mkdir(parents=True)
    (tmp_path / "in" / ".hidden" / "b.jsonl").write_text("broken")
    (tmp_path / "in" / "A.JSONL.GZ").write_bytes(gzip.compress(text.encode()))
    index = searchtune.index(tmp_path / "in", tmp_path / "index")
    assert (len(index), index.get("1").text) == (2, "Swims.")


@pytest.mark.parametrize(
    ("line", "expected_message"),
    [
        (b'{"id": 1, "text"', "not valid JSON"),
        (b'{"body": "x"}', "body"),
        (b'{"text": "\xe9"}', "UTF-8"),
        (b"[]", "object"),
    ],
)
def test_invalid_row_reports_line_number_and_leaves_no_output(tmp_path, capsys, line, expected_message):
    (tmp_path / "bad.jsonl").write_bytes(b'{"text": "fine"}\n' * 999 + b"\n" + line)
    assert run_cli("index", tmp_path / "bad.jsonl", "--out", tmp_path / "index") == 2
    message = capsys.readouterr().err
    assert "bad.jsonl, line 1001: " in message
    assert expected_message in message
    assert [path.name for path in tmp_path.iterdir()] == ["bad.jsonl"]


def test_indexing_never_overwrites_unrelated_files(index_directory, tmp_path):
    assert len(searchtune.index(index_directory.parent / "passages.jsonl", index_directory)) == 3
    other_table = write_rows(tmp_path / "other.jsonl", PASSAGES[:1])
    for output_path in (tmp_path, other_table):
        with pytest.raises(InputError, match="choose another --out"):
            searchtune.index(other_table, output_path)


@needs_shared
def test_flashrag_corpus_format(tmp_path):
    index = searchtune.index(SHARED / "formats" / "flashrag_corpus.jsonl", tmp_path / "index")
    assert (len(index), index.search_bm25("lobbyist for Genentech", 1)[0].title) == (100, "Evan Morris")


def test_passage_lookup_by_index_and_by_all_terms(index_directory):
    index = Index(index_directory)
    assert [index.get_by_index(passage_index).id for passage_index in range(len(index))] == ["title", "body", "7"]
    assert [result.id for result in index.search_all_terms("otter rivers", 5)] == ["body"]
    assert [result.id for result in index.search_all_terms("otter", 5, ["title"])] == ["title"]
    assert (
        index.search_all_terms("", 5),
        index.get_document_frequency("Otters"),
        index.get_document_frequency("?"),
    ) == ([], 1, 0)


def test_wiki_18_tar_archive_with_jsonl_name_is_indexed(tmp_path):
    lines = b'{"id": "0", "contents": "\\"Aaron\\"\\nA prophet."}\n{"id": "1", "contents": "\\"Abacus\\"\\nA frame."}\n'
    with tarfile.open(tmp_path / "wiki-18.jsonl.gz", "w:gz") as archive:
        member = tarfile.TarInfo("data00/wiki_dpr_100w/wiki_dump.jsonl")
        member.size = len(lines)
        archive.addfile(member, io.BytesIO(lines))
    index = searchtune.index(tmp_path / "wiki-18.jsonl.gz", tmp_path / "index")
    assert (len(index), index.get_by_index(0)) == (2, SearchResult("0", "Aaron", "A prophet."))


def test_non_latin_scripts_are_searchable(tmp_path):
    cases = {
        "北京": "中国的首都是北京市",
        "タワー": "東京ﾀﾜｰは高い",
        "서울": "수도는 서울입니다",
        "กรุงเทพ": "เมืองหลวงคือกรุงเทพมหานคร",
        "दिल्ली": "राजधानी दिल्ली है",
        "كتاب": "هذا كِتَاب",
        "СТОЛИЦА": "Столица Москва",
        "python": "用Python写",
        "caf\u00e9s": "cafe\u0301s",
    }
    rows = [{"text": text} for text in ("中国的首都是京北市", "दिल् ली", *cases.values())]
    index = searchtune.index(write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "index")
    assert {query: index.search_bm25(query, 1)[0].text for query in cases} == cases
    assert not index.search_bm25("Москвы", 1)
    assert searchtune.index([], tmp_path / "index", language="russian").search_bm25("Москвы", 1)

    long_passage = SearchResult("id", "", "没有什么事情发生。" * 30 + "电车在那年开通。" + "没有什么事情发生。" * 30)
    assert "电车在那年开通。" in extract_excerpt(long_passage, "电车什么时候开通", 20).text


def test_ties_are_broken_by_passage_index(tmp_path):
    for name in "ba":  # the file added last sorts first in the index
        write_rows(tmp_path / f"{name}.jsonl", [{"id": f"{name}{number}", "text": "otter"} for number in range(50)])
        index = searchtune.index(tmp_path, tmp_path / "index")
    assert [result.id for result in index.search_bm25("otter", 3)] == ["a0", "a1", "a2"]


def test_large_index_skips_common_terms_unless_query_has_no_others(tmp_path, monkeypatch):
    rows = [{"text": f"the {word}"} for word in ["otter", *"bcdefghij"]]
    index = searchtune.index(write_rows(tmp_path / "rows.jsonl", rows), tmp_path / "index")
    assert len(index.search_bm25("the otter", 5)) == 5
    monkeypatch.setattr(store, "LARGE_INDEX_PASSAGES", 10)
    assert [len(index.search_bm25(query, 5)) for query in ("the otter", "the", "the yeti")] == [1, 5, 5]
