"""How often the agent is shown an answer that one of the top 3 passages contains, and at what cost in tokens.

    python benchmarks/excerpts.py --squad SQUAD_JSON --out SCRATCH [--split tune]

Each SQuAD article is joined into passages of about 500 words. Alternate articles form the `tune` and `test` splits. The
answer is SQuAD's span, or three sentences: the span's and the next two, or a passage's last three.
"""

import argparse
import asyncio
import json
import re
import time
from pathlib import Path
from statistics import mean

import searchtune
from searchtune.search.excerpt import estimate_token_count, select_excerpts
from searchtune.settings.agent import AgentSettings
from searchtune.utils.files import write_rows

PASSAGE_WORDS = 500
FORMATS = {"result_tokens = 128": AgentSettings(result_tokens=128), "default": AgentSettings()}


def join_paragraphs(article):
    """Yield (passage text, [(question, answer offset, answer)])."""
    text, questions = "", []
    for paragraph in article["paragraphs"]:
        if len(text.split()) + len(paragraph["context"].split()) / 2 > PASSAGE_WORDS:
            yield text.strip(), questions
            text, questions = "", []
        for row in paragraph["qas"]:
            for answer in row["answers"][:1]:
                questions.append((row["question"], len(text) + answer["answer_start"], answer["text"]))
        text += paragraph["context"] + " "
    yield text.strip(), questions


def extract_three_sentences(text, offset):
    starts = [0, *(match.end() for match in re.finditer(r"(?<=[a-z0-9)][.!?]) +(?=[A-Z])", text)), len(text)]
    first = max(0, min(sum(start <= offset for start in starts) - 1, len(starts) - 4))
    return text[starts[first] : starts[min(first + 3, len(starts) - 1)]].strip()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--squad", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--split", choices=("tune", "test"), default="test")
    options = parser.parse_args()
    passages, questions = [], []
    for number, article in enumerate(json.loads(options.squad.read_bytes())["data"]):
        for text, rows in join_paragraphs(article):
            passage_id = str(len(passages))
            passages.append({"id": passage_id, "title": article["title"].replace("_", " "), "text": text})
            if number % 2 == (options.split == "test"):
                questions += [
                    (question, passage_id, answer, extract_three_sentences(text, offset))
                    for question, offset, answer in rows
                ]
    write_rows(options.out / "passages.jsonl", passages)
    index = searchtune.index(options.out / "passages.jsonl", options.out / "index")
    searches = [(row, asyncio.run(index.search(row[0], 10))) for row in questions]
    searches = [(row, results) for row, results in searches if row[1] in (result.id for result in results[:3])]
    print(f"The gold passage is in the top 3 for {len(searches):,} of {len(questions):,} questions")
    for name, settings in FORMATS.items():
        started = time.process_time()
        calls = [(row, select_excerpts(results, row[0], settings)) for row, results in searches]
        milliseconds = (time.process_time() - started) / len(calls) * 1000
        gold_excerpts = [(row, next(hit.text for hit in hits if hit.id == row[1])) for row, hits in calls]
        tokens = [sum(estimate_token_count(hit.text) for hit in hits) for _, hits in calls]
        print(
            f"{name}: span shown {mean(row[2] in text for row, text in gold_excerpts):.1%}, "
            f"three sentences shown {mean(row[3] in text for row, text in gold_excerpts):.1%}, "
            f"{mean(tokens):,.0f} tokens a call (at most {max(tokens):,}), {milliseconds:.1f} ms of CPU time a call"
        )


if __name__ == "__main__":
    main()
