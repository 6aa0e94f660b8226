"""The approximate vector index of a large corpus: a faiss inverted file over 8-bit copies of the embeddings."""

import math
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from searchtune.utils.errors import InputError
from searchtune.utils.files import write_atomically
from searchtune.utils.plugins import import_optional_module

LISTS_PER_SQRT_VECTOR = 2
TRAINING_VECTORS_PER_LIST = 40
PROBED_LIST_COUNT = 128
BLOCK_VECTORS = 32_768


class ApproximateIndex:
    def __init__(self, path: Path) -> None:
        faiss = import_optional_module("faiss", "hybrid")
        try:
            self._index = faiss.read_index(str(path), faiss.IO_FLAG_MMAP_IFC)
        except RuntimeError:
            raise InputError(f"{path}: corrupt; rebuild the index in a new directory") from None
        self._index.nprobe = PROBED_LIST_COUNT

    def find_nearest_rows(self, query_vector: NDArray[np.float32], count: int) -> NDArray[np.int64]:
        """Return up to `count` row numbers, best first."""
        _, [rows] = self._index.search(query_vector[np.newaxis], count)
        return np.asarray(rows[rows >= 0])


def write_approximate_index(path: Path, vectors: NDArray[np.float16]) -> None:
    """The file depends only on `vectors`, so an update ranks like a rebuild."""
    faiss = import_optional_module("faiss", "hybrid")
    vector_count, dimensions = vectors.shape
    list_count = LISTS_PER_SQRT_VECTOR * math.isqrt(vector_count)
    index = faiss.index_factory(dimensions, f"IVF{list_count},SQ8", faiss.METRIC_INNER_PRODUCT)
    index.cp.min_points_per_centroid = 1
    sample_size = min(vector_count, TRAINING_VECTORS_PER_LIST * list_count)
    sample_rows = np.sort(np.random.default_rng(0).choice(vector_count, sample_size, replace=False))
    index.train(vectors[sample_rows].astype(np.float32))
    for start in range(0, vector_count, BLOCK_VECTORS):
        index.add(vectors[start : start + BLOCK_VECTORS].astype(np.float32))
    # Through a Python file, so that a full disk raises an OSError.
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        faiss.write_index(index, faiss.PyCallbackIOWriter(file.write))
