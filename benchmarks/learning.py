"""A tiny model learns by SFT to search and answer one of two colors at random, and then by RL which is correct."""

import argparse
import json
import sys
import tempfile
from pathlib import Path
from statistics import fmean

from replay import write_call
from shapes import make_model

import searchtune
from searchtune.utils.files import format_jsonl

QUESTIONS = [f"Colour {number}?" for number in range(6)]
RL_STEPS = 12


def train_toy_model(directory, device):
    """Return RL's metrics."""
    conversations = [
        {
            "messages": [
                {"role": "user", "content": question},
                {"role": "assistant", "content": write_call("colour")},
                {"role": "tool", "content": "colour: red"},
                {"role": "assistant", "content": f"Answer: {color}"},
            ]
        }
        for question in QUESTIONS
        for color in ("red", "blue")
    ]
    tasks = [{"question": question, "answers": ["red"]} for question in QUESTIONS]
    passages = [{"id": "p", "title": "colour", "text": "red"}]
    for name, rows in (("conversations", conversations), ("tasks", tasks), ("passages", passages)):
        (directory / f"{name}.jsonl").write_text(format_jsonl(rows))
    searchtune.index(directory / "passages.jsonl", directory / "index")
    texts = [message["content"] for conversation in conversations for message in conversation["messages"]]
    base = make_model(argparse.Namespace(shape="toy", layers=None, out=directory), texts)
    agent, runtime = {"budget": 2, "max_tokens": 60, "system_prompt": "Go."}, {"device": device}
    schedule = {"steps": 100, "batch_size": 4, "learning_rate": 1e-2, "decay_steps": 100, "checkpoint_every": 100}
    model = searchtune.sft(
        base, directory / "conversations.jsonl", directory / "sft", agent=agent, runtime=runtime, **schedule
    )
    schedule = {
        "steps": RL_STEPS,
        "prompts": 4,
        "group_size": 8,
        "learning_rate": 2e-3,
        "warmup_steps": 0,
        "holdout": 0,
    }
    schedule |= {"small_budget_share": 0, "no_search_share": 0, "reward": {"length_weight": 0}}
    searchtune.rl(model, directory / "tasks.jsonl", directory / "index", directory / "rl", runtime=runtime, **schedule)
    return [json.loads(line) for line in (directory / "rl" / "metrics.jsonl").read_text().splitlines()]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--out", type=Path, help="where to make the temporary directory")
    parser.add_argument("--json", type=Path, help="write the result to this file")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=options.out) as directory:
        rows = train_toy_model(Path(directory), options.device)
    accuracies = [row["base"] for row in rows]
    result = {"accuracy": accuracies, "sampler_kl": max(row["sampler_kl"] or 0 for row in rows)}
    print(json.dumps(result))
    if options.json:
        options.json.write_text(json.dumps(result))
    return int(fmean(accuracies[-3:]) < accuracies[0] + 0.2)


if __name__ == "__main__":
    sys.exit(main())
