"""Measure the keyless support scorer against human labels, and against corrupted answers in other domains.

    python benchmarks/support_agreement.py ragtruth support.jsonl.gz --half tune
    python benchmarks/support_agreement.py qa_feedback qa_feedback_dev.json --half test
    python benchmarks/support_agreement.py docs_qa DIRECTORY --half test    # corpus.jsonl.gz and questions.jsonl
    python benchmarks/support_agreement.py xquad xquad.de.json --half test

The questions are split in two by a hash. Tune the scorer on `tune` only, and report results on `test`.
"""

import argparse
import gzip
import json
import time
import zlib
from collections import defaultdict
from pathlib import Path
from random import Random
from statistics import fmean
from typing import NamedTuple

import numpy as np

from searchtune.rewards.support.claims import split_sentences
from searchtune.rewards.support.lexical import score_support

LENGTH_BANDS = 4
DISTRACTOR_COUNT = 7  # random passages, so that a docs_qa case has about as many as one search
BOOTSTRAP_SAMPLES = 1000


class Case(NamedTuple):
    question: str
    passages: list[str]
    response: str
    kind: str
    """`supported`, or the kind of fault."""


def read_jsonl(path):
    with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8") as file:
        return [json.loads(line) for line in file]


def load_ragtruth(path):
    for row in read_jsonl(path):
        yield Case(
            row["question"], row["passages"], row["response"], "supported" if row["supported"] else "unsupported"
        )


def load_qa_feedback(path):
    """Only the first prediction has error labels."""
    for row in json.loads(path.read_text(encoding="utf-8")):
        has_error = any(
            error["error type"] in ("Unverifiable", "Wrong-Grounding") for error in row["feedback"]["errors"]
        )
        passages = [" ".join(sentences) for sentences in row["passages"]]
        yield Case(row["question"], passages, row["prediction 1"], "unsupported" if has_error else "supported")


def load_docs_qa(directory):
    texts = {row["id"]: row["text"] for row in read_jsonl(directory / "corpus.jsonl.gz")}
    rows = [row for row in read_jsonl(directory / "questions.jsonl") if row["answerable"] and row["gold_ids"]]
    rng = Random(0)
    cases = []
    for row in rows:
        passage_ids = [*row["gold_ids"], *rng.sample(list(texts), DISTRACTOR_COUNT)]
        cases.append(Case(row["question"], [texts[key] for key in passage_ids], row["answers"][0], "supported"))
    return corrupt_cases(cases)


def load_xquad(path):
    """The response is a question's own words followed by its answer, so that it is not a copy of the passage."""
    paragraphs = [item for article in json.loads(path.read_bytes())["data"] for item in article["paragraphs"]]
    cases = []
    for paragraph in paragraphs:
        first = paragraph["qas"][0]
        response = f"{first['question'].strip('?\uff1f\u061f\u00bf ')}: {first['answers'][0]['text']}."
        cases.append(Case(first["question"], [paragraph["context"]], response, "supported"))
    return corrupt_cases(cases)


def corrupt_cases(cases):
    """Add two unsupported variants of each case, with text from a case that has other passages."""
    rng = Random(0)
    for case in cases:
        other = rng.choice([other for other in cases if set(other.passages).isdisjoint(case.passages)])
        sentence = rng.choice(list(split_sentences(other.response)))
        yield case
        yield case._replace(passages=other.passages, kind="swapped passages")
        yield case._replace(response=f"{case.response}\n{sentence}", kind="inserted sentence")


def compute_auroc(scores, labels):
    if labels.all() or not labels.any():
        return float("nan")
    differences = scores[labels][:, None] - scores[~labels]
    return float(np.mean(np.sign(differences)) + 1) / 2


def compute_auroc_interval(scores, labels, questions):
    """A 95% bootstrap interval that resamples questions."""
    indices_by_question = defaultdict(list)
    for index, question in enumerate(questions):
        indices_by_question[question].append(index)
    groups = list(indices_by_question.values())
    rng = Random(0)
    samples = (np.concatenate(rng.choices(groups, k=len(groups))) for _ in range(BOOTSTRAP_SAMPLES))
    return np.percentile([compute_auroc(scores[sample], labels[sample]) for sample in samples], [2.5, 97.5])


def report_agreement(cases):
    start_time = time.process_time()
    results = [score_support(case.response, case.passages, case.question) for case in cases]
    milliseconds = 1000 * (time.process_time() - start_time) / len(cases)
    print(f"{len({case.question for case in cases})} questions, {len(cases)} responses, {milliseconds:.2f} CPU ms each")
    for kind in sorted({case.kind for case in cases}):
        flags = [bool(r and r.unsupported_sentences) for c, r in zip(cases, results, strict=True) if c.kind == kind]
        print(f"{kind}: {fmean(flags):.1%} of {len(flags)} have an unsupported sentence")
        if kind == "supported":
            continue
        indices = [index for index, case in enumerate(cases) if case.kind in ("supported", kind)]
        scores = np.array([results[index].score if results[index] else 1.0 for index in indices])
        labels = np.array([cases[index].kind == "supported" for index in indices])
        low, high = compute_auroc_interval(scores, labels, [cases[index].question for index in indices])
        order = np.argsort([len(cases[index].response.split()) for index in indices], kind="stable")
        bands = [compute_auroc(scores[band], labels[band]) for band in np.array_split(order, LENGTH_BANDS)]
        print(f"  AUROC {compute_auroc(scores, labels):.3f} ({low:.3f} to {high:.3f})", end="; ")
        print(f"within length quartiles {fmean(bands):.3f} ({', '.join(f'{value:.3f}' for value in bands)})")


LOADERS = {"ragtruth": load_ragtruth, "qa_feedback": load_qa_feedback, "docs_qa": load_docs_qa, "xquad": load_xquad}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("dataset", choices=LOADERS)
    parser.add_argument("path", type=Path)
    parser.add_argument("--half", choices=("tune", "test"), required=True)
    arguments = parser.parse_args()
    all_cases = LOADERS[arguments.dataset](arguments.path)
    report_agreement(
        [case for case in all_cases if ("tune", "test")[zlib.crc32(case.question.encode()) % 2] == arguments.half]
    )
