"""Hybrid search, reranking and recall. The encoders are tiny BERT models with hand-set or random weights."""

import asyncio
import json
import shutil
import threading

import numpy as np
import pytest
import torch
from transformers import BertConfig, BertForSequenceClassification, BertModel, BertTokenizer

import searchtune
from searchtune import InputError
from searchtune.search.index import encoders, vectors
from searchtune.search.index.batching import RequestBatcher
from searchtune.search.index.local_search import Index
from searchtune.search.index.manifest import IndexManifest
from searchtune.utils.http import enforce_timeout
from tests.support.commands import run_cli, write_rows

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "car", "automobile", "otter", "river", "red", "road"]
TEXTS = ["red automobile", "otter river", "red otter", "road river", "red road", "otter"]


def save_model(model, directory):
    model.save_pretrained(directory)
    BertTokenizer(vocab={word: number for number, word in enumerate(WORDS)}).save_pretrained(directory)
    return str(directory)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Paths of an embedder and a reranker. The embedder is a bag of words in which "car" equals "automobile"."""
    torch.manual_seed(0)
    config_values = {"vocab_size": len(WORDS), "hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 16}
    embedder = BertModel(BertConfig(**config_values, num_hidden_layers=0))
    embedder.embeddings.word_embeddings.weight.data = 10 * torch.eye(16)[[0, 0, 0, 0, 0, 1, 1, 2, 3, 4, 5]]
    reranker = BertForSequenceClassification(
        BertConfig(**config_values, num_hidden_layers=1, num_labels=1, initializer_range=1.0)
    )
    return [save_model(model, tmp_path_factory.mktemp("model")) for model in (embedder, reranker)]


def write_passages(directory, texts=TEXTS):
    return write_rows(directory / "passages.jsonl", [{"id": text, "text": text} for text in texts])


def retrieve_ids(query, index, results=10):
    return [result.id for result in searchtune.retrieve(query, index, results=results)]


def read_vector_files(index_directory):
    return {path.name: path.read_bytes() for path in index_directory.glob("vectors*")}


def test_hybrid_setting_persists_in_index(models, tmp_path):
    index_directory = tmp_path / "index"
    bm25_index = searchtune.index(write_passages(tmp_path), index_directory)
    assert retrieve_ids("car", index_directory) == []
    assert run_cli("index", "--out", index_directory, "--embedder", models[0]) == 0
    assert (
        retrieve_ids("car", index_directory, 1),
        retrieve_ids("red car", index_directory, 1),
        retrieve_ids("otter", index_directory, 1),
    ) == ([TEXTS[0]], [TEXTS[0]], ["otter"])
    assert (
        retrieve_ids(" ", index_directory),
        len(retrieve_ids("\ud800", index_directory)),
        Index(index_directory).name != bm25_index.name,
    ) == ([], 6, True)
    assert run_cli("index", "--out", index_directory, "--no-hybrid") == 0
    assert (Index(index_directory).name, list(index_directory.glob("vectors*"))) == (bm25_index.name, [])


def test_only_new_passages_are_embedded_and_interrupted_embedding_resumes(models, tmp_path, monkeypatch):
    monkeypatch.setattr("searchtune.search.index.vectors.BLOCK_ROWS", 2)
    index_directory = tmp_path / "index"
    searchtune.index(write_passages(tmp_path, TEXTS[2:5]), index_directory, embedder=models[0])
    rebuilt_index = searchtune.index(write_passages(tmp_path), tmp_path / "new", embedder=models[0])
    embedded_texts = []
    original_embed_texts = encoders.embed_texts

    def embed_and_interrupt_once(settings, texts):
        embedded_texts.extend(set(texts) & set(TEXTS))
        if texts == ["otter"] and embedded_texts.count("otter") == 1:
            raise KeyboardInterrupt
        return original_embed_texts(settings, texts)

    monkeypatch.setattr(encoders, "embed_texts", embed_and_interrupt_once)
    with pytest.raises(KeyboardInterrupt):
        searchtune.index([], index_directory)
    assert len(Index(index_directory)) == 3
    with (index_directory / rebuilt_index.manifest.vectors_file_name).open("ab") as file:
        file.write(b"half a row")
    searchtune.index([], index_directory)
    assert sorted(embedded_texts) == sorted([*TEXTS[:2], "otter", "otter"])
    assert read_vector_files(index_directory) == read_vector_files(tmp_path / "new")


def test_reranker_reorders_top_results(models, tmp_path):
    bm25_index = searchtune.index(write_passages(tmp_path), tmp_path / "index")
    bm25_ids = retrieve_ids("red otter river", bm25_index, 4)
    index = searchtune.index([], tmp_path / "index", reranker=models[1], rerank_depth=4)
    model = BertForSequenceClassification.from_pretrained(models[1])
    tokenizer = BertTokenizer.from_pretrained(models[1])
    expected_ids = sorted(
        bm25_ids, key=lambda text: -model(**tokenizer("red otter river", text, return_tensors="pt")).logits.item()
    )
    assert retrieve_ids("red otter river", index, 3) == expected_ids[:3] != bm25_ids[:3]
    with pytest.raises(InputError, match="not a cross-encoder"):
        searchtune.index([], tmp_path / "index", reranker=models[0])


def test_long_row_is_embedded_in_windows_and_ranked_by_the_best(models, tmp_path):
    texts = ["otter river " * 500 + "automobile " * 200, "red road automobile", "otter"]
    rows = write_rows(tmp_path / "rows.jsonl", [{"id": number, "text": text} for number, text in enumerate(texts)])
    index = searchtune.index(rows, tmp_path / "index", embedder=models[0])
    results = asyncio.run(index.search("car " * 20, 10))
    assert ([result.id for result in results], results[0].text) == (["0", "1", "2"], texts[0].strip())


def test_exact_identifier_ranks_first_despite_the_encoders(models, tmp_path):
    passages = write_passages(tmp_path, [*TEXTS, "river river river red_otter"])
    index = searchtune.index(passages, tmp_path / "index", embedder=models[0], embedding_weight=1, reranker=models[1])
    results = asyncio.run(index.search("red_otter", 7))
    assert (results[0].id, len({result.id for result in results})) == ("river river river red_otter", 7)
    assert results == sorted(results, key=lambda result: -result.score)


@pytest.mark.parametrize("use_thread", [False, True])
def test_concurrent_queries_share_encoder_calls_and_match_single_queries(models, tmp_path, monkeypatch, use_thread):
    monkeypatch.setattr(encoders, "uses_accelerator", lambda settings: use_thread)
    index = searchtune.index(write_passages(tmp_path), tmp_path / "index", embedder=models[0], reranker=models[1])
    requests = [("car", 2), ("red otter", 6), ("car", 2), ("road river river", 1), ("car", 3)]
    single_rankings = [asyncio.run(index.search(*request)) for request in requests]
    calls = []

    def record_calls(function):
        def record_call(settings, inputs, **options):
            calls.append((len(inputs), threading.current_thread() is not threading.main_thread()))
            return function(settings, inputs, **options)

        monkeypatch.setattr(encoders, function.__name__, record_call)

    async def search_concurrently():
        return await asyncio.gather(*(index.search(*request) for request in requests))

    record_calls(encoders.embed_texts)
    record_calls(encoders.compute_rerank_scores)
    for ranking, single_ranking in zip(asyncio.run(search_concurrently()), single_rankings, strict=True):
        expected_scores = {result.id: result.score for result in single_ranking}
        assert {result.id: result.score for result in ranking} == pytest.approx(expected_scores, abs=1e-3)
    assert calls == [(4, use_thread), (4 * len(TEXTS), use_thread)]


def test_threaded_batcher_leaves_loop_running_and_survives_errors_and_cancellation():
    batches, has_started, may_finish = [], threading.Event(), threading.Event()

    def process_batch(numbers):
        batches.append(numbers)
        has_started.set()
        assert may_finish.wait(10)
        return [1 / number for number in numbers]

    batcher = RequestBatcher(process_batch, use_thread=True)

    async def submit_with_timeout(number):
        async with enforce_timeout(0.005):
            return await batcher.submit(number)

    async def submit_requests():
        tasks = [asyncio.create_task(submit_with_timeout(0))]
        await asyncio.to_thread(has_started.wait)
        for number in (1, 2, 4):
            tasks.append(asyncio.create_task(submit_with_timeout(number)))
            await asyncio.sleep(0.005)
        tasks[2].cancel()
        may_finish.set()
        return await asyncio.gather(*tasks, return_exceptions=True)

    failure, first, cancellation, last = asyncio.run(submit_requests())
    assert (type(failure), first, type(cancellation), last) == (ZeroDivisionError, 1, asyncio.CancelledError, 0.25)
    assert batches == [[0], [1, 4]]


def test_approximate_index_matches_exact_scan_and_interrupted_build_resumes(models, tmp_path, monkeypatch):
    monkeypatch.setattr(vectors, "MIN_APPROXIMATE_ROWS", 1000)
    monkeypatch.setattr("searchtune.search.index.approximate.PROBED_LIST_COUNT", 16)  # of 88
    rng = np.random.default_rng(0)
    embeddings = rng.normal(size=(40, 16))[rng.integers(40, size=2050)] + rng.normal(size=(2050, 16)) / 2
    embeddings = (embeddings / np.linalg.norm(embeddings, axis=1, keepdims=True)).astype(np.float32)
    monkeypatch.setattr(
        encoders, "embed_texts", lambda settings, texts: embeddings[[int(text, 16) % 2050 for text in texts]]
    )
    texts = [f"{number:x}" for number in range(2000)]
    index_directory = tmp_path / "index"
    searchtune.index(write_passages(tmp_path, texts[:900]), index_directory, embedder=models[0])
    write_passages(tmp_path, texts)
    with monkeypatch.context() as patch:
        patch.setattr("faiss.write_index", lambda index, writer: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            searchtune.index([], index_directory)
    assert len(Index(index_directory)) == 900

    store = vectors.VectorStore(index_directory, searchtune.index([], index_directory).manifest)
    searchtune.index(tmp_path / "passages.jsonl", tmp_path / "new", embedder=models[0])
    assert read_vector_files(index_directory) == read_vector_files(tmp_path / "new")
    assert store.approximate_index
    found_counts = [
        len({*store.find_nearest_passages(query, 20)} & {*np.argsort(embeddings[:2000] @ query)[-10:].tolist()})
        for query in embeddings[2000:]
    ]
    assert np.mean(found_counts) >= 9.8
    next(index_directory.glob("*.faiss")).write_bytes(b"truncated")
    with pytest.raises(InputError, match="corrupt"):
        Index(index_directory)


def test_model_in_manifest_cannot_execute_remote_code(models, tmp_path):
    index_directory = tmp_path / "index"
    searchtune.index(write_passages(tmp_path), index_directory, embedder=models[0])
    model = shutil.copytree(models[0], index_directory / "model")
    (model / "custom.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\nclass Module: ...")
    (model / "modules.json").write_text(json.dumps([{"idx": 0, "name": "0", "path": "", "type": "custom.Module"}]))
    manifest_path = index_directory / "searchtune-index.json"
    manifest_values = json.loads(manifest_path.read_text())
    manifest_values["settings"]["embedder"] = str(model)
    manifest_path.write_text(json.dumps(manifest_values))
    for path in list(index_directory.glob("vectors*")):
        path.rename(path.with_stem(IndexManifest.load(index_directory).vectors_file_name))
    with pytest.raises(InputError, match="trust_remote_code"):
        searchtune.retrieve("car", index_directory)
    assert not (tmp_path / "ran").exists()


def test_recall_by_gold_ids_and_by_answers(tmp_path, capsys):
    texts = ["Otters swim in the Thames's mouth.", "Otters dig. " + "And so on. " * 60 + "They eat eels.", "水獭吃小鱼"]
    searchtune.index(
        write_rows(tmp_path / "p.jsonl", [{"id": number, "text": text} for number, text in enumerate(texts)]),
        tmp_path / "i",
    )
    tasks = [
        {"question": "Where do otters swim?", "answers": ["the Thames"], "gold_ids": [0, 1]},
        {"question": "Diet of otters?", "answers": ["eels"]},
        {"question": "水獭吃什么", "answers": ["鱼"]},
        {"question": "Do otters swim?", "answers": ["yes"], "gold_ids": ["absent"]},
        {"question": "Where do otters go?", "answers": ["Thames"], "hidden_ids": ["0"]},
        {"question": "Otters or beavers?", "answers": ["Otters"]},
        {"question": "Who?", "answerable": False},
    ]
    command = [
        "search",
        "--evaluate",
        write_rows(tmp_path / "t.jsonl", tasks),
        "--search",
        tmp_path / "i",
        "--results",
        2,
        "--result-tokens",
        128,
    ]
    assert run_cli(*command, "--json") == 0
    output = capsys.readouterr()
    summary = json.loads(output.out)
    assert {name: (metric["tasks"], *metric["at"].values()) for name, metric in summary["measures"].items()} == {
        "gold": (2, 0.25, 0.5),
        "all_gold": (2, 0, 0.5),
        "answer": (4, 0.5, 0.75),
        "answer_shown": (4, 0.5, 0.5),
    }
    assert (summary["left_out"], summary["missed"], "'absent'" in output.err) == (2, 2, True)
    assert (run_cli(*command), run_cli(*command, "otter"), run_cli("search", "--search", tmp_path / "i")) == (0, 2, 2)
    assert "Answer in a passage             4    50.0%    75.0%" in capsys.readouterr().out
