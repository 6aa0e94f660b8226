"""Recall of gold passages for BM25, hybrid and reranked search, and of BM25 in six languages.

    python benchmarks/retrieval.py --data MULTIHOP --out SCRATCH [--split dev] [--xquad DIRECTORY] [--docs-qa DIRECTORY]

The first run embeds the corpus, which takes most of the time; later runs on the same --out do not.
`--methods BM25` embeds nothing.
"""

import argparse
import json
import time
from pathlib import Path

import searchtune
from searchtune.commands.index import recall
from searchtune.search.index.local_search import open_index
from searchtune.utils.files import write_rows

METHODS = {
    "BM25": ("words", {}),
    "Hybrid": ("hybrid", {"hybrid": True}),
    "Hybrid, reranked": ("hybrid", {"hybrid": True, "rerank": True}),
}
LANGUAGES = {"en": "english", "de": "german", "es": "spanish", "ar": "arabic", "hi": "english", "zh": "english"}


def print_recall(label: str, tasks: Path, index_directory: Path) -> None:
    index = open_index(index_directory)
    start = time.process_time()
    metrics = recall(tasks, index)["measures"]
    seconds = time.process_time() - start
    gold = metrics["gold"]
    recalls = " / ".join(f"{gold['at'][rank]:.1%}" for rank in ("2", "5", "10"))
    low, high = gold["intervals"]["10"]
    print(
        f"{label}: gold at 2 / 5 / 10: {recalls} ({low:.1%} to {high:.1%}); all gold at 10: "
        f"{metrics['all_gold']['at']['10']:.1%}; "
        f"{gold['tasks']} tasks, {seconds / gold['tasks'] * 1000:.0f} ms of CPU time per task",
        flush=True,
    )


def benchmark_xquad(xquad_file: Path, output_directory: Path, language: str) -> None:
    paragraphs = [
        paragraph for article in json.loads(xquad_file.read_bytes())["data"] for paragraph in article["paragraphs"]
    ]
    write_rows(
        output_directory / "passages.jsonl",
        ({"id": number, "text": paragraph["context"]} for number, paragraph in enumerate(paragraphs)),
    )
    tasks = (
        {
            "id": question["id"],
            "question": question["question"],
            "answers": [question["answers"][0]["text"]],
            "gold_ids": [number],
        }
        for number, paragraph in enumerate(paragraphs)
        for question in paragraph["qas"]
    )
    write_rows(output_directory / "tasks.jsonl", tasks)
    for stemmer in dict.fromkeys(["english", language]):
        searchtune.index(output_directory / "passages.jsonl", output_directory / "index", language=stemmer)
        print_recall(
            f"{xquad_file.stem}, stemmed as {stemmer}", output_directory / "tasks.jsonl", output_directory / "index"
        )


def benchmark_docs_qa(data_directory: Path, output_directory: Path, methods: list[str]) -> None:
    """Settings are chosen on every other conversation in id order, and the remaining ones are held out."""
    tasks = list(map(json.loads, (data_directory / "questions.jsonl").read_text().splitlines()))
    tuning_ids = sorted({task["conversation_id"] for task in tasks})[::2]
    for split, is_tuning in (("tuning", True), ("held-out", False)):
        split_tasks = (task for task in tasks if (task["conversation_id"] in tuning_ids) == is_tuning)
        write_rows(output_directory / f"{split}.jsonl", split_tasks)
    for label in methods:
        name, settings = METHODS[label]
        searchtune.index(
            data_directory / "corpus.jsonl.gz", output_directory / name, only=True, embedding_weight=0.7, **settings
        )
        for split in ("tuning", "held-out"):
            print_recall(f"{label}, {split}", output_directory / f"{split}.jsonl", output_directory / name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="contains corpus.jsonl.gz, train.jsonl and dev.jsonl")
    parser.add_argument("--xquad", type=Path, help="contains xquad.en.json and its translations")
    parser.add_argument("--docs-qa", type=Path, help="contains corpus.jsonl.gz and questions.jsonl")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--split", default="dev")
    options = parser.parse_args()
    if options.data:
        for label in options.methods:
            name, settings = METHODS[label]
            searchtune.index(options.data / "corpus.jsonl.gz", options.out / name, only=True, **settings)
            print_recall(label, options.data / f"{options.split}.jsonl", options.out / name)
    if options.docs_qa:
        benchmark_docs_qa(options.docs_qa, options.out / "docs_qa", options.methods)
    if options.xquad:
        for language_code, language in LANGUAGES.items():
            benchmark_xquad(options.xquad / f"xquad.{language_code}.json", options.out / language_code, language)


if __name__ == "__main__":
    main()
