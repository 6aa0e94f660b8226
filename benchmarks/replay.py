"""A workload for a model with random weights. Both trainers decode every token, but a script overrides the sample."""

import json
import re
from collections import Counter
from dataclasses import dataclass
from functools import cache
from random import Random

import numpy as np
from shapes import make_model

import searchtune
from searchtune.data.toy_corpus import generate_toy_corpus
from searchtune.settings.agent import AgentSettings
from searchtune.utils.files import format_jsonl

GROUP_SIZE, BRANCHES, ANSWER_WORDS, PAGES_PER_PASSAGE = 8, 2, 80, 8
REASONING_WORDS = 90, 140


@dataclass(frozen=True)
class EpisodeSpec:
    searches: int
    results: int
    is_diverse: bool
    """Each rollout reasons before every call, and so shares the prompt alone. Otherwise they split BRANCHES ways."""

    @classmethod
    def from_options(cls, options):
        searches, results = (2, 1) if options.diverse else (3, 5)
        return cls(options.searches or searches, options.results or results, options.diverse)

    @property
    def agent(self):
        return AgentSettings(budget=self.searches + 1, results=self.results, max_tokens=1024)


def prepare_corpus(directory):
    """Write the index and the tasks. Return texts on which to train a tokenizer."""
    pages, tasks = generate_toy_corpus(0, {"train": 30})
    if not (directory / "index").exists():
        rng = Random(0)
        passages = [
            page | {"text": " ".join(other["text"] for other in rng.sample(pages, PAGES_PER_PASSAGE))} for page in pages
        ]
        directory.mkdir(parents=True, exist_ok=True)
        for name, rows in (("passages", passages), ("train", tasks["train"])):
            (directory / f"{name}.jsonl").write_text(format_jsonl(rows))
        searchtune.index(directory / "passages.jsonl", directory / "index")
    return [format_jsonl(pages + tasks["train"]), AgentSettings().system_prompt, write_call("a")] * 2


def prepare_model(options):
    """Write the corpus and the model."""
    return make_model(options, prepare_corpus(options.out))


class Script:
    """Every step has the same rollouts, so after the first the script costs a lookup."""

    def __init__(self, tokenizer, tasks, episodes):
        self._tokenizer = tokenizer
        self._tasks = tasks
        self._episodes = episodes
        self._request_counts = Counter()
        self._words = " ".join(page["text"] for page in generate_toy_corpus(0, {"train": 30})[0]).split()
        self._read_history, self._write_turn = cache(self._read_history), cache(self._write_turn)

    def get_turn(self, prompt):
        history = self._read_history(tuple(prompt))
        self._request_counts[history] += 1
        branch_count = BRANCHES if not self._episodes.is_diverse else GROUP_SIZE if len(history) == 1 else 1
        return self._write_turn(
            history, self._request_counts[history] % min(branch_count, GROUP_SIZE >> len(history) - 1)
        )

    def _read_history(self, prompt):
        text = self._tokenizer.decode(list(prompt))
        question = next(task.question for task in self._tasks if task.question in text)
        return question, *re.findall(r'"query": "([^"]*)"', text)

    def _write_turn(self, history, branch):
        rng = Random(repr((history, branch)))

        def write_words(count):
            return " ".join(rng.choices(self._words, k=count))

        if len(history) > self._episodes.searches:
            turn = write_words(ANSWER_WORDS)
        else:
            turn = (
                write_words(rng.randint(*REASONING_WORDS)) + "\n" if self._episodes.is_diverse else ""
            ) + write_call(write_words(5))
        return self._tokenizer.encode(turn + "<|im_end|>")


def patch_scheduler(script):
    from searchtune.inference.scheduler import Scheduler

    add_request, update = Scheduler.add_request, Scheduler.update

    def add_scripted(scheduler, request):
        request.scripted = script.get_turn(request.parameters.prompt)
        add_request(scheduler, request)

    def update_scripted(scheduler, batch, token_ids, logprobs):
        counts = [(scheduler._running[row], 1) for row in batch.decode_rows.tolist()]
        counts += [(span.request, span.sample_count) for span in batch.spans]
        lengths = scheduler.lengths.tolist()
        scripted = [
            request.scripted[min(lengths[request.row] - request.prompt_length + index, len(request.scripted) - 1)]
            for request, count in counts
            for index in range(count)
        ]
        return update(scheduler, batch, np.array(scripted, np.int64), logprobs)

    Scheduler.add_request, Scheduler.update = add_scripted, update_scripted


def patch_generate(script, model):
    import torch
    from torch.nn.utils.rnn import pad_sequence

    generate = model.generate

    def generate_scripted(input_ids, **options):
        turns = pad_sequence([torch.tensor(script.get_turn(row)) for row in input_ids.tolist()], batch_first=True)
        turns = turns.to(input_ids.device)

        def force_scripted_token(ids, scores):
            index = min(ids.shape[1] - input_ids.shape[1], turns.shape[1] - 1)
            return scores.scatter_(1, turns[:, index, None], 1e4)

        return generate(input_ids=input_ids, logits_processor=[force_scripted_token], **options)

    model.generate = generate_scripted


def patch_continuous_batching(script):
    from transformers.generation.continuous_batching.requests import RequestState

    update = RequestState.update_and_check_completion

    def update_scripted(state, token_id, logprob):
        if not hasattr(state, "scripted"):
            state.scripted = script.get_turn(state.initial_tokens)
        return update(state, state.scripted[min(state.generated_len(), len(state.scripted) - 1)], logprob)

    RequestState.update_and_check_completion = update_scripted


def write_call(query):
    return f"<tool_call>\n{json.dumps({'name': 'search_web', 'arguments': {'query': query}})}\n</tool_call>"
