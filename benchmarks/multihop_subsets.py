"""Split a multihop evaluation into guessable questions (yes/no and either/or) and the rest, and the
rest's errors into search and reading."""

import argparse
from collections import defaultdict
from pathlib import Path

from searchtune.evals.metrics import MAIN_SUITE
from searchtune.evals.runner import compute_paired_differences, summarize_episodes
from searchtune.report.table import build_result_table
from searchtune.report.text import format_difference_lines
from searchtune.rewards.evidence import ANSWER_TEXT, is_guessable, track_evidence
from searchtune.types import Task, Trajectory
from searchtune.utils.files import read_log


def build_task(row):
    return Task(row["task_id"], row["messages"][:2], row["answers"])


def describe_errors(name, rows):
    """An error is one of reading if the results showed the answer's text, and otherwise one of search."""
    errors = [row for row in rows if row["grade"] != "correct"]
    histories = (track_evidence(Trajectory(build_task(row), row["budget"], row["messages"])) for row in errors)
    reading_count = sum(ANSWER_TEXT in history[-1] for history in histories)
    return f"{name}: of {len(errors)} errors, {len(errors) - reading_count} are search and {reading_count} reading"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="an evaluation's --out")
    rows = read_log(parser.parse_args().directory / "rollouts.jsonl")
    latest = {(row["model"], row["budget"], row["task_id"]): row for row in rows if row["suite"] == MAIN_SUITE}.values()
    for title, guessable in (("Yes/no, or the answer is in the question", True), ("The rest", False)):
        by_budget = defaultdict(lambda: defaultdict(list))
        for row in (row for row in latest if is_guessable(build_task(row)) == guessable):
            by_budget[row["budget"]][row["model"]].append(row)
        summary = {"results": [], "differences": []}
        for budget, by_model in by_budget.items():
            metadata = {"tasks": title, "budget": budget, "main": True}
            summary["results"] += [
                metadata | {"name": name} | summarize_episodes(model_rows) for name, model_rows in by_model.items()
            ]
            summary["differences"] += [metadata | difference for difference in compute_paired_differences(by_model)]
        print("", title, *map("\t".join, build_result_table(summary)), *format_difference_lines(summary), sep="\n")
        if not guessable:
            for name, model_rows in by_budget[max(by_budget)].items():
                print(describe_errors(name, model_rows))


if __name__ == "__main__":
    main()
