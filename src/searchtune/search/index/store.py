"""On-disk passage storage and BM25 retrieval, on tantivy."""

import json
import math
import os
import shutil
import tempfile
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import cast

import tantivy
from tantivy import Occur, Query

from searchtune.search.index.identifiers import append_identifier_terms, encode_exact_term, parse_identifier
from searchtune.search.index.manifest import IndexedFile, IndexManifest
from searchtune.search.index.tokenizer import (
    extract_function_terms,
    extract_query_terms,
    get_analyzer,
    pretokenize_text,
)
from searchtune.search.index.windows import split_windows
from searchtune.types import SearchResult
from searchtune.utils.errors import InputError, RunError

FIELDS = ("title", "text")
TITLE_BOOST = 2.0
FUNCTION_WORD_BOOST = 0.1
WRITER_HEAP_BYTES = 128_000_000
PROBE_BYTES = 2**20
MAX_TIES = 5000
WINDOW_OVERLAP_CHARS = 250
# A large index skips query terms above this document frequency: they dominate latency and barely affect the ranking.
LARGE_INDEX_PASSAGES = 100_000
MAX_DOCUMENT_FREQUENCY_RATIO = 0.2

ScoredIndices = list[tuple[int, float]]
"""(passage index, score) pairs, best first."""
_encode_json = json.JSONEncoder(ensure_ascii=False).encode


class PassageStore:
    """Passages are stored by serial number, which is assigned on insertion, and addressed by passage index.

    A passage index follows the order of `manifest.files`, so it is the same after an update as after a rebuild.
    Each window of a passage is a tantivy document. The first holds the passage, and the others have `~serial`."""

    def __init__(self, directory: Path, manifest: IndexManifest) -> None:
        self.manifest = manifest
        try:
            tantivy_index = tantivy.Index.open(str(directory / manifest.terms_directory_name))
            tantivy_index.config_reader("manual")
        except ValueError as error:
            raise InputError(f"{directory}: cannot be opened ({error})") from None
        self._schema = tantivy_index.schema
        self._searcher = tantivy_index.searcher()
        self._file_start_indices = [0, *accumulate(file.count for file in manifest.files)]
        stored_passages = self._searcher.search(_build_serial_range_query(0, manifest.serials), 1)
        if len(self) != stored_passages.count or not len(self):  # type: ignore[attr-defined]
            raise InputError(f"{directory}: corrupt; rebuild the index in a new directory")
        file_starts = sorted(zip((file.first for file in manifest.files), self._file_start_indices, strict=False))
        self._first_serials = [serial for serial, _ in file_starts]
        self._serial_to_index_offsets = [index - serial for serial, index in file_starts]

    def __len__(self) -> int:
        return self._file_start_indices[-1]

    def search_bm25(self, query: str, count: int) -> list[SearchResult]:
        """Return the top `count` passages by BM25 alone."""
        return self._promote_exact_matches(query, self._load_results(self.compute_bm25_hits(query, count)), count)

    def compute_bm25_hits(self, query: str, count: int) -> ScoredIndices:
        return self._search_top_k(self._build_bm25_query(query), count)

    def _promote_exact_matches(self, query: str, results: list[SearchResult], count: int) -> list[SearchResult]:
        """If `query` is one identifier, rank the passages that contain its exact form above `results`."""
        if self.manifest.is_version_2 or not (identifier := parse_identifier(query)):
            return results[:count]
        exact_query = self._build_any_field_query(encode_exact_term(identifier), FIELDS)
        clauses = [(Occur.Must, exact_query), (Occur.Should, self._build_bm25_query(query))]
        matches = self._load_results(self._search_top_k(Query.boolean_query(clauses), count))
        matched_passages = {(match.id, match.text) for match in matches}
        others = [result for result in results if (result.id, result.text) not in matched_passages]
        score_offset = max([0.0, *(result.score for result in others)])
        return [*(replace(match, score=match.score + score_offset) for match in matches), *others][:count]

    def _build_bm25_query(self, query: str) -> Query:
        language = self.manifest.settings.language
        is_version_2 = self.manifest.is_version_2
        terms = extract_query_terms(query, language, with_identifiers=not is_version_2)
        function_terms = extract_function_terms(query) if language == "english" and not is_version_2 else set()
        frequencies = {(field, term): self._searcher.doc_freq(field, term) for term in terms for field in FIELDS}
        field_terms = [pair for pair, frequency in frequencies.items() if frequency]
        if len(self) >= LARGE_INDEX_PASSAGES:
            max_frequency = MAX_DOCUMENT_FREQUENCY_RATIO * len(self)
            field_terms = [pair for pair in field_terms if frequencies[pair] <= max_frequency] or field_terms
        clauses = []
        for field, term in field_terms:
            boost = FUNCTION_WORD_BOOST if term in function_terms else 1.0
            if field == "title":
                boost *= self._compute_title_boost(frequencies["title", term], frequencies["text", term])
            clauses.append((Occur.Should, Query.boost_query(self._build_term_query(field, term), boost)))
        return Query.boolean_query(clauses)

    def _compute_title_boost(self, title_frequency: int, text_frequency: int) -> float:
        """Cap a term's IDF in titles at its IDF in texts, because a common word can be rare in titles."""
        if self.manifest.is_version_2:
            return TITLE_BOOST
        document_count = max(self._searcher.num_docs, title_frequency, text_frequency)
        title_idf, text_idf = (
            math.log((document_count + 1) / (count + 0.5)) for count in (title_frequency, text_frequency)
        )
        return TITLE_BOOST * min(1.0, text_idf / title_idf)

    def get(self, passage_id: str) -> SearchResult | None:
        results = self._load_results(self._find_by_id(passage_id, 1))
        return results[0] if results else None

    def get_by_index(self, index: int, score: float = 0.0) -> SearchResult:
        """Return the passage at `index`, from 0 to `len(self) - 1`."""
        file, offset = self._locate_passage(index)
        return self.get_by_serial(file.first + offset, score)

    def get_by_serial(self, serial: int, score: float = 0.0) -> SearchResult:
        query = Query.term_query(self._schema, "serial", serial, "basic")
        [(_, address)] = self._searcher.search(query, 1, count=False).hits
        passage_id, title, text, url = json.loads(self._searcher.doc(address)["passage"][0])
        return SearchResult(passage_id, title, text, url, score)

    def search_all_terms(self, query: str, count: int, fields: Sequence[str] = FIELDS) -> list[SearchResult]:
        """Return the top `count` passages with a window in which every term of `query` occurs in one of `fields`."""
        clauses = [(Occur.Must, self._build_any_field_query(term, fields)) for term in self._extract_terms(query)]
        return self._load_results(self._search_top_k(Query.boolean_query(clauses), count))

    def get_document_frequency(self, word: str) -> int:
        """Return the number of passages whose text contains `word`. A long passage counts once per window."""
        terms = self._extract_terms(word)
        if self.manifest.serials == len(self):  # otherwise `doc_freq` would count removed passages too
            return min((self._searcher.doc_freq("text", term) for term in terms), default=0)
        results = (self._searcher.search(self._build_term_query("text", term), 1) for term in terms)
        return min((result.count for result in results), default=0)  # type: ignore[attr-defined]

    def find_duplicate_id(self) -> str | None:
        """Checks only the first row of every table, which detects overlapping numbering and duplicate tables."""
        first_ids = (self.get_by_serial(file.first).id for file in self.manifest.files if file.is_table)
        return next((passage_id for passage_id in first_ids if len(self._find_by_id(passage_id, 2)) > 1), None)

    def _extract_terms(self, text: str) -> list[str]:
        return extract_query_terms(text, self.manifest.settings.language)

    def _build_term_query(self, field: str, term: str) -> Query:
        return Query.term_query(self._schema, field, term, "freq")

    def _build_any_field_query(self, term: str, fields: Iterable[str]) -> Query:
        return Query.boolean_query([(Occur.Should, self._build_term_query(field, term)) for field in fields])

    def _find_by_id(self, passage_id: str, count: int) -> ScoredIndices:
        return self._search_top_k(Query.term_query(self._schema, "id", passage_id, "basic"), count)

    def _locate_passage(self, index: int) -> tuple[IndexedFile, int]:
        """Return the file that contains the passage, and the passage's offset within it."""
        file_index = bisect_right(self._file_start_indices, index) - 1
        return self.manifest.files[file_index], index - self._file_start_indices[file_index]

    def _search_top_k(self, query: Query, count: int) -> ScoredIndices:
        """Ties go to the lower passage index, because tantivy's order depends on how its segments were merged."""
        limit = count + 8 + int(count * (self._searcher.num_docs / len(self) - 1))
        while True:
            window_hits = self._searcher.search(query, limit, count=False).hits
            hits = self._select_best_windows(window_hits)[:count]
            if len(window_hits) < limit:
                return hits
            if len(hits) == count and (window_hits[-1][0] < hits[-1][1] or limit >= count + MAX_TIES):
                return hits
            limit *= 16

    def _select_best_windows(self, window_hits: list[tuple[float, tantivy.DocAddress]]) -> ScoredIndices:
        """`window_hits` are best first. A passage has the score of its best window."""
        serials = cast(list[int], self._searcher.fast_field_values("serial", [address for _, address in window_hits]))
        scores_by_index: dict[int, float] = {}
        for window_serial, (score, _) in zip(serials, window_hits, strict=True):
            serial = max(window_serial, ~window_serial)
            offset = self._serial_to_index_offsets[bisect_right(self._first_serials, serial) - 1]
            scores_by_index.setdefault(serial + offset, score)
        return sort_by_score(scores_by_index.items())

    def _load_results(self, hits: ScoredIndices) -> list[SearchResult]:
        return [self.get_by_index(index, score) for index, score in hits]


class IndexWriter:
    def __init__(self, writer: tantivy.IndexWriter, directory: Path, next_serial: int, is_version_2: bool) -> None:
        self._writer = writer
        self._is_version_2 = is_version_2
        self._directory = directory
        self.next_serial = next_serial

    def add_passage(self, passage: SearchResult) -> None:
        title = self._pretokenize_field(passage.title)
        windows = [passage.text] if self._is_version_2 else split_windows(passage.text, WINDOW_OVERLAP_CHARS)
        with _translate_write_errors(self._directory):
            for window_number, window in enumerate(windows):
                document = tantivy.Document()
                document.add_integer("serial", ~self.next_serial if window_number else self.next_serial)
                document.add_text("title", title)
                document.add_text("text", self._pretokenize_field(window))
                if not window_number:
                    document.add_text("id", passage.id)
                    stored_fields = [passage.id, passage.title, passage.text, passage.url]
                    document.add_bytes("passage", _encode_json(stored_fields).encode())
                self._writer.add_document(document)
        self.next_serial += 1

    def delete_file(self, file: IndexedFile) -> None:
        last_serial = file.first + file.count - 1
        self._writer.delete_documents_by_query(_build_serial_range_query(file.first, last_serial))
        self._writer.delete_documents_by_query(_build_serial_range_query(~last_serial, ~file.first))

    def _pretokenize_field(self, text: str) -> str:
        text = pretokenize_text(text)
        return text if self._is_version_2 else append_identifier_terms(text)


def sort_by_score(hits: Iterable[tuple[int, float]]) -> ScoredIndices:
    return sorted(hits, key=lambda hit: (-hit[1], hit[0]))


@contextmanager
def open_index_writer(
    directory: Path, manifest: IndexManifest, base_directory: Path | None, next_serial: int
) -> Iterator[IndexWriter]:
    """Create a store in `directory`, starting from hard links to the files in `base_directory`, and commit it on exit.

    The base store is unaffected, because tantivy never modifies a file in place."""
    directory.mkdir()
    if base_directory:
        for path in base_directory.iterdir():
            if path.suffix != ".lock":
                _link_or_copy(path, directory / path.name)
    with _translate_write_errors(directory):
        tantivy_index = tantivy.Index(_build_schema(), str(directory))
        tantivy_index.config_reader("manual")
        tantivy_index.register_tokenizer("stemmed", get_analyzer(manifest.settings.language))
        writer = tantivy_index.writer(WRITER_HEAP_BYTES, num_threads=1)  # reading the input is the bottleneck
    try:
        yield IndexWriter(writer, directory, next_serial, manifest.is_version_2)
        with _translate_write_errors(directory):
            writer.commit()
    except BaseException:
        with suppress(ValueError):  # a failed worker thread would be reported again, masking the first error
            writer.wait_merging_threads()
        raise
    with _translate_write_errors(directory):
        writer.wait_merging_threads()


@contextmanager
def _translate_write_errors(directory: Path) -> Iterator[None]:
    """tantivy raises every failure as a ValueError, often without its cause. A probe write obtains the errno."""
    try:
        yield
    except ValueError as error:
        with tempfile.TemporaryFile(dir=directory) as probe:
            # Past the size of the largest file, so that a file size limit is detected too.
            probe.seek(max((path.stat().st_size for path in directory.iterdir()), default=0))
            probe.write(os.urandom(PROBE_BYTES))
            probe.flush()
            os.fsync(probe.fileno())
        raise RunError(
            f"{directory.parent}: cannot write the index ({error}); check the free disk space, and run the same command"
        ) from None


def _link_or_copy(source_path: Path, target_path: Path) -> None:
    try:
        os.link(source_path, target_path)
    except OSError:  # not every file system supports hard links
        shutil.copyfile(source_path, target_path)


def _build_serial_range_query(first_serial: int, last_serial: int) -> Query:
    return Query.range_query(_build_schema(), "serial", tantivy.FieldType.Integer, first_serial, last_serial)


def _build_schema() -> tantivy.Schema:
    builder = tantivy.SchemaBuilder()
    builder.add_integer_field("serial", indexed=True, fast=True)
    builder.add_text_field("id", tokenizer_name="raw", index_option="basic")
    for name in FIELDS:
        builder.add_text_field(name, tokenizer_name="stemmed", index_option="freq")
    builder.add_bytes_field("passage", stored=True)
    return builder.build()
