"""Measure the accuracy of the language check on XQuAD's questions, which are parallel across languages.

    python benchmarks/language_check.py xquad.*.json --half test

The articles are split in two. Tune the check on `tune` only, and report results on `test`.
"""

import argparse
import json
from pathlib import Path
from statistics import fmean

from searchtune.evals.suites import extract_reply_prose
from searchtune.rewards.graders.language import detect_language, detect_language_mismatch, get_language_name


def load_questions(path: Path, half: str) -> list[dict]:
    articles = json.loads(path.read_text(encoding="utf-8"))["data"][half == "test" :: 2]
    return [qa for article in articles for paragraph in article["paragraphs"] for qa in paragraph["qas"]]


def is_name_or_number(text: str) -> bool:
    return all(word.istitle() or word.isupper() or not any(map(str.isalpha, word)) for word in text.split())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("files", type=Path, nargs="+", help="named xquad.CODE.json")
    parser.add_argument("--half", choices=("tune", "test"), required=True)
    arguments = parser.parse_args()
    rows_by_language = {path.suffixes[0][1:]: load_questions(path, arguments.half) for path in arguments.files}
    names = [text for qa in rows_by_language.get("en", []) if is_name_or_number(text := qa["answers"][0]["text"])]
    for code, rows in rows_by_language.items():
        texts = [qa["question"] for qa in rows]
        answers = [qa["answers"][0]["text"] for qa in rows]
        accept_rate = fmean(detect_language_mismatch(text, code) is None for text in texts)
        reject_rate = fmean(
            bool(detect_language_mismatch(text, other)) for text in texts for other in rows_by_language if other != code
        )
        print(f"{code}: of {len(texts)}, {accept_rate:.1%} pass as {code}, {reject_rate:.1%} fail as another language")
        detected = [language for language in map(detect_language, texts) if language]
        precision = detected.count(get_language_name(code)) / len(detected)
        print(f"  {len(detected)} are detected without an expected language, {precision:.1%} of them correctly")
        answer_texts = filter(None, (extract_reply_prose(f"Answer: {text}") for text in answers))
        failure_count = sum(bool(detect_language_mismatch(text, code)) for text in answer_texts)
        print(f"  {failure_count} of their answers fail as an answer line")
        failure_count = sum(bool(detect_language_mismatch(text, code)) for text in names)
        print(f"  {failure_count} of {len(names)} English names or numbers fail")
