"""Inputs for benchmarks/run.py: seeded files of any size, tiny models and a scripted endpoint."""

import csv
import json
import re
import shutil
import sys
from collections import Counter
from functools import cache, cached_property
from itertools import count, islice
from math import ceil
from pathlib import Path
from random import Random

import tomli_w

import searchtune
from searchtune.data import toy_corpus
from searchtune.data.toy_corpus import generate_toy_corpus
from searchtune.utils.files import read_log, write_rows

sys.path.insert(0, str(Path(__file__).parents[1]))
from tests.support.fake_endpoint import FakeEndpoint, get_judge_input, judge_by_substring

AGENT_SETTINGS = {"budget": 2, "results": 2, "max_tokens": 60, "system_prompt": "Go."}
RL_SETTINGS = {"prompts": 2, "group_size": 4}


def create_endpoint():
    """A fake endpoint that acts as the judge, the rubric writer, and a policy with a 50% pass rate."""

    def respond(body):
        if "tools" in body:
            return "Here it is, kindly" if body["seed"] % 2 else "No."
        if "gold_answers" in (data := get_judge_input(body)) or "rubric" in data:
            return judge_by_substring(body)
        if "first" in data:
            return {"reason": "Longer.", "better": "first" if len(data["first"]) > len(data["second"]) else "second"}
        if "rubrics" in data:
            return {"reviews": [{"number": 1, "reason": ".", "atomic": True, "objective": True, "necessary": True}]}
        rubric = {"basis": "user", "statement": "It says kindly", "type": "judge"}
        return {"overridden": [], "rubrics": [rubric]} if "reference" in data else {"response": "Done, kindly"}

    return FakeEndpoint(respond)


@cache
def _generate_corpus(seed, number):
    """The toy corpus, with a suffix on entity names that makes them unique to `number`."""
    passages, tasks = generate_toy_corpus(seed * 10_000 + number, {"train": 400})
    words = Counter(word for page in passages for word in page["title"].split())
    name_suffix = "".join(chr(ord("a") + int(digit)) for digit in str(number))
    text = json.dumps([passages, [task | {"id": f"{number}-{task['id']}"} for task in tasks["train"]]])
    return json.loads(re.sub(r"[A-Z]\w+", lambda word: word[0] + name_suffix * (0 < words[word[0]] <= 2), text))


class BenchmarkModels:
    """Tiny models, created lazily."""

    def __init__(self, directory, seed):
        self.directory = directory
        self.inputs = BenchmarkInputs(directory, 40, seed, self)

    @cached_property
    def base(self):
        from tests.support.models import make_model

        return make_model(self.directory / "base", tie_word_embeddings=True)

    @cached_property
    def agent(self):
        """Searches once, and then answers red or blue at random, so that RL has nonzero advantages."""
        schedule = {"steps": 80, "learning_rate": 1e-2, "decay_steps": 80, "checkpoint_every": 80}
        searchtune.sft(self.base, self.inputs.conversations, self.directory / "sft", agent=AGENT_SETTINGS, **schedule)
        return self.directory / "sft"

    @cached_property
    def preference(self):
        searchtune.train_preference(self.base, self.inputs.pairs, self.directory / "preference", steps=1)
        return self.directory / "preference"

    @cached_property
    def run(self):
        searchtune.rl(
            self.agent, self.inputs.color_tasks, self.inputs.index, self.directory / "rl", steps=5, **RL_SETTINGS
        )
        return self.directory / "rl"


class BenchmarkInputs:
    """Files of `size` items, written lazily."""

    def __init__(self, directory, size, seed, models):
        self.directory = directory
        self.size = size
        self.seed = seed
        self.models = models
        self.rng = Random(seed)
        directory.mkdir(parents=True)

    def write_jsonl(self, name, rows):
        write_rows(self.directory / name, rows)
        return self.directory / name

    @cached_property
    def questions(self):
        return list(islice((task for number in count() for task in _generate_corpus(self.seed, number)[1]), self.size))

    @cached_property
    def pages(self):
        """The pages that `questions` need, about one per question."""
        corpus_count = int(self.questions[-1]["id"].partition("-")[0]) + 1
        return [page for number in range(corpus_count) for page in _generate_corpus(self.seed, number)[0]]

    def generate_prose(self, sentence_count):
        return " ".join(page["text"] for page in self.rng.choices(self.pages, k=sentence_count))

    @cached_property
    def tasks(self):
        return self.write_jsonl("tasks.jsonl", self.questions)

    @cached_property
    def few_tasks(self):
        return self.write_jsonl("few.jsonl", self.questions[::10])

    @cached_property
    def color_tasks(self):
        return self.write_jsonl("colours.jsonl", (task | {"answers": ["red"]} for task in self.questions))

    @cached_property
    def passages(self):
        """About 100 words per passage."""
        rows = (page | {"text": f"{page['text']} {self.generate_prose(7)}"} for page in self.pages[: self.size])
        return self.write_jsonl("passages.jsonl", rows)

    @cached_property
    def documents(self):
        """Alternating Markdown and HTML files of about 1,000 words."""
        directory = self.directory / "documents"
        directory.mkdir()
        for number, page in enumerate(self.pages[: self.size]):
            suffix, template = ("html", "<h2>{}</h2><p>{}</p>") if number % 2 else ("md", "## {}\n\n{}\n\n")
            text = "".join(template.format(f"{page['title']} {part}", self.generate_prose(10)) for part in range(8))
            (directory / f"{number}.{suffix}").write_text(text)
        return directory

    @cached_property
    def index(self):
        searchtune.index(self.write_jsonl("pages.jsonl", self.pages), self.directory / "index")
        return self.directory / "index"

    @cached_property
    def hotpot(self):
        """One JSON list, with ten paragraphs a question."""
        rows = [
            {"_id": task["id"], "question": task["question"], "answer": task["answers"][0]}
            | {
                "supporting_facts": [["0", 0]],
                "context": [[str(title), [self.generate_prose(4)]] for title in range(10)],
            }
            for task in self.questions
        ]
        (self.directory / "hotpot.json").write_text(json.dumps(rows))
        return self.directory / "hotpot.json"

    @cached_property
    def table(self):
        with (self.directory / "table.csv").open("w", newline="") as file:
            csv.writer(file).writerows(
                [["Question", "Answer"], *([task["question"], *task["answers"]] for task in self.questions)]
            )
        return self.directory / "table.csv"

    @cached_property
    def replies(self):
        """About 60 words per reply; half are correct."""
        endings = (f"It is {self.rng.choice([*task['answers'], 'Oslo'])}." for task in self.questions)
        rows = (task | {"response": f"{self.generate_prose(4)} {next(endings)}"} for task in self.questions)
        return self.write_jsonl("replies.jsonl", rows)

    @cached_property
    def prompts(self):
        return self.write_jsonl(
            "prompts.jsonl", ({"prompt": f"Rewrite: {task['question']}"} for task in self.questions)
        )

    @cached_property
    def pairs(self):
        return self.write_jsonl("pairs.jsonl", toy_corpus.generate_pairs(self.seed, self.questions, []))

    @cached_property
    def conversations(self):
        call = {"function": {"name": "search_web", "arguments": {"query": "town"}}}
        towns = [f"{page['title']}: {page['text']}" for page in self.pages if "This town" in page["text"]]
        rows = (
            [
                {"role": "user", "content": task["question"]},
                {"role": "assistant", "tool_calls": [call]},
                {"role": "tool", "content": "\n".join(self.rng.sample(towns, 2))},
                {"role": "assistant", "content": f"Answer: {self.rng.choice(['red', 'blue'])}"},
            ]
            for task in self.questions
        )
        return self.write_jsonl("conversations.jsonl", ({"messages": messages} for messages in rows))

    @cached_property
    def run(self):
        """A real RL run directory, with its steps repeated until it has `size` rollouts."""
        directory = shutil.copytree(self.models.run, self.directory / "rl")
        steps = ceil(self.size / (RL_SETTINGS["prompts"] * RL_SETTINGS["group_size"]))
        for name in ("metrics.jsonl", "rollouts.jsonl"):
            rows = read_log(directory / name)
            repeated_rows = (
                row | {"step": step + 1} for step in range(steps) for row in rows if row["step"] == step % 5 + 1
            )
            write_rows(directory / name, repeated_rows)
        return directory

    @cached_property
    def deep_model(self):
        from tests.support.models import make_model

        return make_model(
            self.directory / "model", num_hidden_layers=self.size, hidden_size=512, intermediate_size=2048
        )

    def get_training_overrides(self, steps):
        """Overrides that make a recipe's work grow with `steps`."""
        step_overrides = {"sft.steps": steps, "rl.steps": steps, "eval.limit": 4 * steps}
        overrides = {
            f"{table}.{key}": value
            for table, keys in (("rl", RL_SETTINGS), ("agent", AGENT_SETTINGS))
            for key, value in keys.items()
        }
        return {"model": str(self.models.agent)} | step_overrides | overrides

    @cached_property
    def recipe(self):
        test = self.write_jsonl("test.jsonl", _generate_corpus(self.seed, 9999)[1])
        data = {"search": str(self.index), "train": str(self.tasks), "test": str(test)}
        (self.directory / "recipe.toml").write_text(tomli_w.dumps({"model": str(self.models.agent), "data": data}))
        return self.directory / "recipe.toml"
