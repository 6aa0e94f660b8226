"""Embedding storage and score fusion for hybrid search. Imported lazily, because importing numpy is slow."""

import hashlib
import math
import os
from array import array
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import batched, islice
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from searchtune.search.index import encoders
from searchtune.search.index.approximate import ApproximateIndex, write_approximate_index
from searchtune.search.index.manifest import IndexManifest
from searchtune.search.index.store import PassageStore, ScoredIndices, sort_by_score
from searchtune.settings.index import IndexSettings
from searchtune.utils.errors import InputError
from searchtune.utils.files import write_atomically
from searchtune.utils.logging import track_progress

BLOCK_ROWS = 1024
MIN_APPROXIMATE_ROWS = 200_000
OFFSETS_SUFFIX = ".npy"
APPROXIMATE_SUFFIX = ".faiss"
_KEY_BYTES = 8
_FP16_BYTES = 2


class VectorStore:
    """A memory-mapped file with one row per window: a 64-bit hash of its text, and its fp16 embedding.

    The rows of passage `i` are `row_offsets[i]` to `row_offsets[i + 1] - 1`."""

    def __init__(self, directory: Path, manifest: IndexManifest) -> None:
        path = directory / manifest.vectors_file_name
        corruption_error = InputError(f"{path}: missing or corrupt; rebuild the index in a new directory")
        try:
            file_bytes = path.stat().st_size
            self.row_offsets: NDArray[np.int64] = (
                np.arange(manifest.passage_count + 1)
                if manifest.is_version_2
                else np.load(path.with_suffix(OFFSETS_SUFFIX))
            )
        except (FileNotFoundError, EOFError, ValueError):
            raise corruption_error from None
        row_bytes, remainder = divmod(file_bytes, int(self.row_offsets[-1]))
        if remainder or row_bytes <= _KEY_BYTES or row_bytes % _FP16_BYTES:
            raise corruption_error
        self.rows = np.asarray(np.memmap(path, _build_row_dtype((row_bytes - _KEY_BYTES) // _FP16_BYTES), "c"))
        approximate_path = path.with_suffix(APPROXIMATE_SUFFIX)
        self.approximate_index = ApproximateIndex(approximate_path) if approximate_path.exists() else None

    def find_nearest_passages(self, query_vector: NDArray[np.float32], count: int) -> list[int]:
        """Return the indices of up to `count` passages whose best window is nearest to `query_vector`."""
        row_count = min(len(self.rows), math.ceil(count * len(self.rows) / (len(self.row_offsets) - 1)))
        if self.approximate_index:
            rows = self.approximate_index.find_nearest_rows(query_vector, row_count)
        else:
            import torch  # its fp16 matrix product is many times faster than numpy's

            scores = torch.from_numpy(self.rows["vector"]) @ torch.from_numpy(query_vector).half()
            rows = scores.topk(row_count).indices.numpy()
        return list(dict.fromkeys((np.searchsorted(self.row_offsets, rows, "right") - 1).tolist()))[:count]

    def compute_similarities(self, indices: Sequence[int], query_vector: NDArray[np.float32]) -> NDArray[np.float32]:
        """Return the cosine similarity of the best window of each passage in `indices`."""
        starts = self.row_offsets[indices]
        row_counts = self.row_offsets[1:][indices] - starts
        result_offsets = np.cumsum(row_counts) - row_counts
        rows = np.repeat(starts - result_offsets, row_counts) + np.arange(row_counts.sum())
        similarities = self.rows["vector"][rows].astype(np.float32) @ query_vector
        return np.asarray(np.maximum.reduceat(similarities, result_offsets))

    def fuse_scores(
        self, bm25_hits: ScoredIndices, query_vector: NDArray[np.float32], embedding_weight: float, count: int
    ) -> ScoredIndices:
        """Interpolate min-max normalized BM25 and cosine scores over the union of the top `count` passages by both."""
        bm25_by_index = dict(bm25_hits)
        indices = sorted({*bm25_by_index, *self.find_nearest_passages(query_vector, count)})
        if not indices:  # every probed list of the approximate index is empty
            return []
        default_bm25_score = bm25_hits[-1][1] if len(bm25_hits) == count else 0.0
        bm25_scores = _normalize_min_max(np.array([bm25_by_index.get(index, default_bm25_score) for index in indices]))
        dense_scores = _normalize_min_max(self.compute_similarities(indices, query_vector))
        scores = (1 - embedding_weight) * bm25_scores + embedding_weight * dense_scores
        return sort_by_score(zip(indices, scores.tolist(), strict=True))

    def look_up_vectors(self, keys: NDArray[np.uint64]) -> tuple[NDArray[np.bool_], NDArray[np.float16]]:
        """Return a mask of the `keys` that have a row, and the embeddings of those rows."""
        order, sorted_keys = self._sorted_key_index
        positions = np.searchsorted(sorted_keys, keys).clip(max=len(order) - 1)
        is_present = sorted_keys[positions] == keys
        return is_present, self.rows["vector"][order[positions[is_present]]]

    @cached_property
    def _sorted_key_index(self) -> tuple[NDArray[np.intp], NDArray[np.uint64]]:
        order = np.argsort(self.rows["key"], kind="stable")
        return order, self.rows["key"][order]


def write_vectors(directory: Path, store: PassageStore, previous_vectors: VectorStore | None) -> None:
    """Embed the windows that `previous_vectors` lacks. An interrupted job resumes after its last complete block."""
    manifest = store.manifest
    path = directory / manifest.vectors_file_name
    row_dtype = _build_row_dtype(encoders.embed_texts(manifest.settings, ["a"]).shape[1])
    block_bytes = BLOCK_ROWS * row_dtype.itemsize
    row_offsets = array("q", [0])
    with path.open("ab") as file, track_progress("embed", len(store)) as advance:
        completed_blocks = file.tell() // block_bytes
        file.truncate(completed_blocks * block_bytes)

        def generate_texts() -> Iterator[str]:
            for passage in map(store.get_by_index, range(len(store))):
                texts = (
                    [encoders.format_passage(passage)] if manifest.is_version_2 else encoders.format_windows(passage)
                )
                row_offsets.append(row_offsets[-1] + len(texts))
                yield from texts
                advance()

        for texts in islice(batched(generate_texts(), BLOCK_ROWS), completed_blocks, None):
            file.write(_embed_block(manifest.settings, texts, row_dtype, previous_vectors))
            file.flush()
        os.fsync(file.fileno())
    if manifest.is_version_2:
        return
    with write_atomically(path.with_suffix(OFFSETS_SUFFIX)) as temporary_path, temporary_path.open("wb") as file:
        np.save(file, row_offsets)
    if row_offsets[-1] >= MIN_APPROXIMATE_ROWS:
        write_approximate_index(path.with_suffix(APPROXIMATE_SUFFIX), np.memmap(path, row_dtype, "r")["vector"])


def _embed_block(
    settings: IndexSettings, texts: Sequence[str], row_dtype: np.dtype[np.void], previous_vectors: VectorStore | None
) -> bytes:
    rows = np.zeros(len(texts), row_dtype)
    rows["key"] = np.frombuffer(b"".join(hashlib.sha256(text.encode()).digest()[:_KEY_BYTES] for text in texts), "<u8")
    is_cached = np.zeros(len(texts), bool)
    if previous_vectors:
        is_cached, cached_vectors = previous_vectors.look_up_vectors(rows["key"])
        rows["vector"][is_cached] = cached_vectors
    if new_texts := [text for text, cached in zip(texts, is_cached, strict=True) if not cached]:
        rows["vector"][~is_cached] = encoders.embed_texts(settings, new_texts)
    return rows.tobytes()


def _build_row_dtype(dimensions: int) -> np.dtype[np.void]:
    return np.dtype([("key", "<u8"), ("vector", "<f2", (dimensions,))])


def _normalize_min_max(scores: NDArray[Any]) -> NDArray[Any]:
    return np.asarray((scores - scores.min()) / (np.ptp(scores) or 1))
