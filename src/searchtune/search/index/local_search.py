"""The local index as a search backend: BM25, optionally with embedding fusion and reranking."""

from dataclasses import replace
from functools import cached_property
from pathlib import Path, PurePosixPath
from urllib.parse import quote

from searchtune.search.excerpt import extract_excerpt
from searchtune.search.index import encoders
from searchtune.search.index.batching import RequestBatcher
from searchtune.search.index.manifest import IndexManifest
from searchtune.search.index.store import PassageStore
from searchtune.types import SearchResult
from searchtune.utils.files import compute_fingerprint

MAX_PAGE_CHARS = 20_000
MAX_QUERY_CHARS = 2000
MAX_RERANKED_TOKENS = 450


class Index(PassageStore):
    """A snapshot of the index in `directory`. Later updates do not affect it."""

    def __init__(self, directory: Path) -> None:
        super().__init__(directory, IndexManifest.load(directory))
        self.settings = self.manifest.settings
        self._vector_store = None
        if self.settings.hybrid:
            from searchtune.search.index.vectors import VectorStore

            self._vector_store = VectorStore(directory, self.manifest)

    @cached_property
    def name(self) -> str:
        settings = self.settings
        method = "BM25"
        ranking_inputs = [self.manifest.content_fingerprint, settings.language]
        if not self.manifest.is_version_2:
            ranking_inputs.append(f"format {self.manifest.format_version}")
        if settings.hybrid:
            method += f" and {Path(settings.embedder).name}"
            ranking_inputs += map(str, [settings.query_prefix, settings.passage_prefix, settings.embedding_weight])
        if settings.rerank:
            method += f", reranked by {Path(settings.reranker).name},"
            ranking_inputs.append(str(settings.rerank_depth))
        return f"{method} over {len(self):,} passages ({compute_fingerprint(ranking_inputs)})"

    def get_by_index(self, index: int, score: float = 0.0) -> SearchResult:
        passage = super().get_by_index(index, score)
        if not self.settings.base_url or not passage.url or (file := self._locate_passage(index)[0]).is_table:
            return passage
        path = file.name.removeprefix(file.root).lstrip("/") or PurePosixPath(file.name).name
        anchor = passage.url.removeprefix(file.name)
        return replace(passage, url=f"{self.settings.base_url.removesuffix('/')}/{quote(path)}{anchor}")

    async def search(self, query: str, count: int) -> list[SearchResult]:
        if not (self.settings.hybrid or self.settings.rerank) or not query.strip():
            return self.search_bm25(query, count)
        return await self._batcher.submit((query, count))

    @cached_property
    def _batcher(self) -> RequestBatcher[tuple[str, int], list[SearchResult]]:
        # On a CPU, a thread would compete with the sampler for the same cores, and its timing would decide which
        # rollouts share a batch. Runs on an accelerator are not bitwise reproducible anyway.
        return RequestBatcher(self._search_batch, use_thread=encoders.uses_accelerator(self.settings))

    def _search_batch(self, requests: list[tuple[str, int]]) -> list[list[SearchResult]]:
        """Answer (query, count) pairs with one call of each encoder. Rollouts of one prompt often repeat a query."""
        settings = self.settings
        distinct_requests = list(dict.fromkeys(requests))
        queries = [query[:MAX_QUERY_CHARS].encode(errors="replace").decode() for query, _ in distinct_requests]
        query_vectors = encoders.embed_texts(settings, queries, is_query=True) if self._vector_store else None
        rankings = []
        for number, (query, count) in enumerate(distinct_requests):
            depth = max(count, settings.rerank_depth) if settings.rerank else count
            if self._vector_store and query_vectors is not None:
                candidate_count = max(depth, encoders.FUSION_CANDIDATE_COUNT)
                bm25_hits = self.compute_bm25_hits(query, candidate_count)
                weight = settings.embedding_weight
                hits = self._vector_store.fuse_scores(bm25_hits, query_vectors[number], weight, candidate_count)
            else:
                hits = self.compute_bm25_hits(query, depth)
            rankings.append(self._load_results(hits[:depth]))
        if settings.rerank:
            rankings = self._rerank_results(queries, rankings)
        results_by_request = {
            (query, count): self._promote_exact_matches(query, ranking, count)
            for (query, count), ranking in zip(distinct_requests, rankings, strict=True)
        }
        return [list(results_by_request[request]) for request in requests]

    def _rerank_results(self, queries: list[str], rankings: list[list[SearchResult]]) -> list[list[SearchResult]]:
        pairs = [
            (query, self._format_for_reranker(result, query))
            for query, ranking in zip(queries, rankings, strict=True)
            for result in ranking
        ]
        scores = iter(encoders.compute_rerank_scores(self.settings, pairs) if pairs else [])
        rescored_rankings = ([replace(result, score=next(scores)) for result in ranking] for ranking in rankings)
        return [sorted(ranking, key=lambda result: -result.score) for ranking in rescored_rankings]

    def _format_for_reranker(self, result: SearchResult, query: str) -> str:
        """The reranker truncates its input, so a long passage is reduced to the part that matches `query`."""
        is_whole = self.manifest.is_version_2
        return encoders.format_passage(result if is_whole else extract_excerpt(result, query, MAX_RERANKED_TOKENS))

    async def page(self, result: SearchResult) -> str:
        """Return the full passage and the following passages of its document, up to `MAX_PAGE_CHARS`.

        In a table, a document is a sequence of consecutive rows with the same title and URL."""
        matches = (
            index for index, _ in self._find_by_id(result.id, 100) if self.get_by_index(index).title == result.title
        )
        start_index = next(matches, None)
        if start_index is None:
            return result.text
        file, offset = self._locate_passage(start_index)
        previous = self.get_by_index(start_index)
        text = previous.text
        for index in range(start_index + 1, start_index + file.count - offset):
            passage = self.get_by_index(index)
            has_same_title = passage.title == previous.title
            is_same_document = has_same_title and passage.url == previous.url and (passage.title or passage.url)
            if len(text) + len(passage.text) > MAX_PAGE_CHARS or (file.is_table and not is_same_document):
                break
            text += f"\n\n{passage.text}" if has_same_title else f"\n\n## {passage.title}\n\n{passage.text}"
            previous = passage
        return text


def open_index(directory: Path) -> Index:
    """Also loads the encoders, so that a missing model fails at start-up."""
    index = Index(directory)
    encoders.load_models(index.settings)
    return index
