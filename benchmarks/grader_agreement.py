"""Measure the agreement of the built-in prose grader with EVOUNA's human labels on Natural Questions.

    python benchmarks/grader_agreement.py evouna_nq.json --half tune

The questions are split in two by a hash. Tune the grader on `tune` only, and report results on `test`.
"""

import argparse
import json
from pathlib import Path

from searchtune.rewards.graders.fuzzy_match import grade_prose
from searchtune.types import Grade
from searchtune.utils.files import compute_fingerprint
from searchtune.utils.stats import compute_wilson_interval
from searchtune.utils.text import normalize_text

SYSTEMS = ("fid", "gpt35", "chatgpt", "gpt4", "newbing")
GRADERS = {
    "containment": lambda question, golds, response: any(
        normalize_text(gold) in normalize_text(response) for gold in golds
    ),
    "prose grader": lambda question, golds, response: grade_prose(question, golds, response).grade is Grade.CORRECT,
}


def load_cases(path: Path, half: str) -> list[tuple[str, list[str], str, bool]]:
    """Return (question, gold answers, response, human label) tuples."""
    return [
        (row["question"], [gold for gold in row["golden_answer"].split("/") if gold.strip()], str(response), accepted)
        for row in json.loads(path.read_text(encoding="utf-8"))
        if not row["improper"]
        and ("tune", "test")[int(compute_fingerprint(normalize_text(row["question"])), 16) % 2] == half
        for response, accepted in ((row[f"answer_{system}"], row[f"judge_{system}"]) for system in SYSTEMS)
        if response is not None and isinstance(accepted, bool)
    ]


def format_rate(flags: list[bool]) -> str:
    return "{:.1%} ({:.1%} to {:.1%})".format(sum(flags) / len(flags), *compute_wilson_interval(sum(flags), len(flags)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("file", type=Path)
    parser.add_argument("--half", choices=("tune", "test"), required=True)
    arguments = parser.parse_args()
    cases = load_cases(arguments.file, arguments.half)
    print(f"{len({case[0] for case in cases}):,} questions, {len(cases):,} responses")
    for name, predict in GRADERS.items():
        predictions = [(predict(*case), label) for *case, label in cases]
        print(f"{name}: agrees {format_rate([predicted == label for predicted, label in predictions])}", end="; ")
        false_accept_rate = format_rate([predicted for predicted, label in predictions if not label])
        print(f"accepts {false_accept_rate} of the responses that annotators rejected")
