"""Build time, peak memory and query throughput of the BM25 index at two corpus sizes, compared with bm25s.

    pip install bm25s PyStemmer
    python benchmarks/index_scale.py --out SCRATCH [--sizes 400000 1000000]
    python benchmarks/index_scale.py --out SCRATCH --sizes 1000000 --engines searchtune hybrid [--baseline SRC]

`hybrid` adds generated vectors to the `searchtune` index. Its query time includes the default embedder, whose output is
then replaced by a noisy copy of the passage's vector. `--baseline` also measures the searchtune in another checkout.

Passages have 100 words, as in wiki-18, sampled from a Zipf distribution. A query contains a passage's title and
six of its words, common ones included. Each measurement runs in a subprocess. Linux only.
"""

import argparse
import asyncio
import json
import logging
import os
import shutil
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np

WIKI_18_PASSAGES = 21_000_000
STEP_SECONDS = 35
SEARCHES_PER_STEP = 64
QUERY_COUNT = 500
BLOCK_PASSAGES = 10_000
WORDS_PER_PASSAGE = 100
VECTOR_DIMENSIONS = 384
TOPIC_COUNT = 20_000
COMMON_WORDS = "the of and in to a was is for as on by with that at from it an be are"
SYLLABLES = [consonant + vowel for consonant in "bcdfghjklmnprstvwxyz" for vowel in "aeiou"]


def generate_word(rank: int) -> str:
    return SYLLABLES[rank % 100] + (generate_word(rank // 100) if rank >= 100 else "n")


def generate_corpus(directory: Path, passage_count: int) -> None:
    rng = np.random.default_rng(0)
    vocabulary = np.array([*COMMON_WORDS.split(), *map(generate_word, range(3_000_000))], dtype=object)
    ranks = np.arange(1, len(vocabulary) + 1)
    cumulative_weights = np.cumsum(
        1 / (ranks * np.maximum(1, ranks / 10_000) ** 0.7)
    )  # English falls off faster in the tail
    queries = []
    with (directory / "corpus.jsonl").open("w") as file:
        for start in range(0, passage_count, BLOCK_PASSAGES):
            texts = vocabulary[
                np.searchsorted(
                    cumulative_weights, rng.random((BLOCK_PASSAGES, WORDS_PER_PASSAGE)) * cumulative_weights[-1]
                )
            ].tolist()
            titles = vocabulary[rng.integers(500, 200_000, (BLOCK_PASSAGES, 2))].tolist()
            for number, (title, text) in enumerate(zip(titles[: passage_count - start], texts, strict=False), start):
                contents = '"{}"\n{}'.format(" ".join(title), " ".join(text))
                file.write(json.dumps({"id": str(number), "contents": contents}) + "\n")
                if number % (passage_count // QUERY_COUNT) == 0:
                    queries.append([str(number), " ".join(title + text[:6])])
    (directory / "queries.json").write_text(json.dumps(queries))
    (directory / "more.md").write_text("# Otters\n\nThey swim.")


def read_memory_megabytes(status_field: str) -> float:
    """VmHWM (peak) includes reclaimable pages of memory-mapped files. RssAnon (heap) does not."""
    status = dict(extrapolated.split(":", 1) for extrapolated in Path("/proc/self/status").read_text().splitlines())
    return int(status[status_field].split()[0]) * 1024 / 1e6


def sample_heap_size(heap_samples: list[float]) -> None:
    while True:
        heap_samples.append(read_memory_megabytes("RssAnon"))
        time.sleep(0.05)


def time_queries(search, directory: Path) -> dict:
    queries = json.loads((directory / "queries.json").read_text())
    start, cpu_start = time.perf_counter(), time.process_time()
    hit_count = sum(expected_id in search(query) for expected_id, query in queries)
    return {
        "per_second": len(queries) / (time.perf_counter() - start),
        "cpu_ms": (time.process_time() - cpu_start) / len(queries) * 1000,
        "recall": hit_count / len(queries),
    }


def build_searchtune_index(directory: Path) -> dict:
    from searchtune import index

    index(directory / "corpus.jsonl", directory / "searchtune")
    return {}


def query_searchtune_index(directory: Path) -> dict:
    import searchtune

    index = searchtune.index([], directory / "searchtune")  # the public API, which every `--baseline` has
    loop = asyncio.new_event_loop()
    return time_queries(
        lambda query: [result.id for result in loop.run_until_complete(index.search(query, 10))], directory
    )


def normalize_rows(vectors: np.ndarray) -> np.ndarray:
    return (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float32)


def build_hybrid_index(directory: Path) -> dict:
    """A vector is a random topic plus noise of equal norm. The topics have a decaying spectrum, like embeddings."""
    from searchtune import index
    from searchtune.search.index import encoders

    rng = np.random.default_rng(0)
    spectrum = np.arange(1, VECTOR_DIMENSIONS + 1) ** -0.5
    topics = normalize_rows(rng.standard_normal((TOPIC_COUNT, VECTOR_DIMENSIONS)) * spectrum)

    def generate_vectors(settings, texts: list[str]) -> np.ndarray:
        noise = normalize_rows(rng.standard_normal((len(texts), VECTOR_DIMENSIONS), np.float32))
        return normalize_rows(topics[rng.integers(TOPIC_COUNT, size=len(texts))] + noise)

    encoders.embed_texts = generate_vectors
    shutil.copytree(directory / "searchtune", directory / "hybrid", copy_function=os.link)
    index([], directory / "hybrid", hybrid=True)
    return {}


def query_hybrid_index(directory: Path) -> dict:
    from searchtune.search.index import encoders
    from searchtune.search.index.local_search import open_index
    from searchtune.search.index.vectors import VectorStore

    index = open_index(directory / "hybrid")
    store = VectorStore(directory / "hybrid", index.manifest)
    passage_ids, queries = zip(*json.loads((directory / "queries.json").read_text()), strict=True)
    noise = normalize_rows(np.random.default_rng(1).standard_normal((len(queries), VECTOR_DIMENSIONS)))
    query_vectors = normalize_rows(store.rows["vector"][store.row_offsets[list(map(int, passage_ids))]] + noise)
    vectors_by_query = dict(zip(queries, query_vectors, strict=True))
    embed_texts = encoders.embed_texts

    def embed_and_replace(settings, texts: list[str], is_query: bool) -> np.ndarray:
        embed_texts(settings, texts, is_query=is_query)
        return np.array([vectors_by_query[text] for text in texts])

    encoders.embed_texts = embed_and_replace
    loop = asyncio.new_event_loop()
    metrics = time_queries(
        lambda query: [result.id for result in loop.run_until_complete(index.search(query, 10))], directory
    )
    if store.approximate_index:
        sample_vectors = query_vectors[::10]
        approximate_hits = [set(store.find_nearest_passages(vector, 100)) for vector in sample_vectors]
        store.approximate_index = None
        exact_hits = [store.find_nearest_passages(vector, 10) for vector in sample_vectors]
        recall = np.mean(
            [len(hits.intersection(top)) / 10 for hits, top in zip(approximate_hits, exact_hits, strict=True)]
        )
        print(f"The approximate index finds {recall:.1%} of the exact scan's top 10", file=sys.stderr)
    return metrics


def update_searchtune_index(directory: Path) -> dict:
    from searchtune import index

    index(directory / "more.md", directory / "searchtune")
    return {}


def build_bm25s_index(directory: Path) -> dict:
    import bm25s
    from Stemmer import Stemmer

    rows = list(map(json.loads, (directory / "corpus.jsonl").open()))
    tokens = bm25s.tokenize([row["contents"] for row in rows], stemmer=Stemmer("english"), show_progress=False)
    retriever = bm25s.BM25()
    retriever.index(tokens, show_progress=False)
    retriever.save(directory / "bm25s", corpus=rows, show_progress=False)
    return {}


def query_bm25s_index(directory: Path) -> dict:
    """Uses bm25s's defaults, which drop stop words, and `mmap`, its option for large indexes."""
    import bm25s
    from Stemmer import Stemmer

    retriever = bm25s.BM25.load(directory / "bm25s", load_corpus=True, mmap=True)
    stemmer = Stemmer("english")

    def search_ids(query: str) -> list[str]:
        tokens = bm25s.tokenize(query, stemmer=stemmer, show_progress=False, return_ids=False)
        return [row["id"] for row in retriever.retrieve(tokens, k=10, show_progress=False).documents[0]]

    return time_queries(search_ids, directory)


def run_job(job: str, directory: Path, source_directory: Path | None = None) -> dict:
    environment = os.environ | ({"PYTHONPATH": str(source_directory)} if source_directory else {})
    start = time.perf_counter()
    process = subprocess.run(
        [sys.executable, __file__, "--job", job, "--out", directory],
        stdout=subprocess.PIPE,
        check=True,
        env=environment,
    )
    return json.loads(process.stdout) | {"seconds": time.perf_counter() - start}


def benchmark_engine(engine: str, directory: Path, source_directory: Path | None = None) -> dict[str, float]:
    build = run_job(f"build_{engine}_index", directory, source_directory)
    search = run_job(f"query_{engine}_index", directory, source_directory)
    if search["recall"] < 0.95:
        raise SystemExit(f"{engine} found only {search['recall']:.0%} of the passages that the queries came from")
    return {
        "build s": build["seconds"],
        "build CPU s": build["cpu_seconds"],
        "build peak MB": build["peak"],
        "build heap MB": build["heap"],
        "disk MB": sum(path.stat().st_size for path in (directory / engine).rglob("*")) / 1e6,
        "search peak MB": search["peak"],
        "search heap MB": search["heap"],
        "ms per query": 1000 / search["per_second"],
        "CPU ms per query": search["cpu_ms"],
    }


def print_metrics(engine: str, passage_count: int, row: dict[str, float], note: str = "") -> None:
    step_fraction = row["ms per query"] / 1000 * SEARCHES_PER_STEP / STEP_SECONDS
    cells = ", ".join(f"{name} {value:,.2f}" for name, value in row.items())
    summary = f"{1000 / row['ms per query']:,.0f} queries/s, {step_fraction:.2%} of a step"
    print(f"{engine} {passage_count:,}{note}: {cells}, {summary}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--sizes", type=int, nargs="+", default=[400_000, 1_000_000])
    parser.add_argument("--engines", nargs="+", default=["searchtune", "bm25s"])
    parser.add_argument("--baseline", type=Path, help="the src directory of another checkout")
    parser.add_argument("--job", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.job:
        logging.disable()
        heap_samples = [0.0]
        threading.Thread(target=sample_heap_size, args=[heap_samples], daemon=True).start()
        print(
            json.dumps(
                globals()[options.job](options.out)
                | {
                    "peak": read_memory_megabytes("VmHWM"),
                    "heap": max(heap_samples),
                    "cpu_seconds": time.process_time(),
                }
            )
        )
        return

    rows: dict[str, list[dict[str, float]]] = {engine: [] for engine in options.engines}
    for passage_count in options.sizes:
        directory = options.out / str(passage_count)
        directory.mkdir(parents=True)
        generate_corpus(directory, passage_count)
        if options.baseline:
            print_metrics("baseline", passage_count, benchmark_engine("searchtune", directory, options.baseline))
            shutil.rmtree(directory / "searchtune")
        for engine, engine_rows in rows.items():
            engine_rows.append(benchmark_engine(engine, directory))
            print_metrics(engine, passage_count, engine_rows[-1])
        if "searchtune" in rows:
            update_seconds = run_job("update_searchtune_index", directory)["seconds"]
            print(f"searchtune {passage_count:,}: adding one file takes {update_seconds:.1f} s")
        shutil.rmtree(directory)
    if len(options.sizes) != 2:
        return
    extrapolation_factor = (WIKI_18_PASSAGES - options.sizes[1]) / (options.sizes[1] - options.sizes[0])
    for engine, (small, large) in rows.items():
        extrapolated = {name: large[name] + max(0, large[name] - small[name]) * extrapolation_factor for name in large}
        print_metrics(engine, WIKI_18_PASSAGES, extrapolated, " (linear extrapolation)")


if __name__ == "__main__":
    main()
