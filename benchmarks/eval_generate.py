"""Greedy evaluation time: searchtune's inference engine against transformers' `generate`. Run rl_step.py first."""

import argparse
import asyncio
from functools import partial
from pathlib import Path

from alternate import print_medians, run_interleaved

from searchtune.agent.loop import Agent
from searchtune.agent.tools.search import SearchTool
from searchtune.data.tasks import read_tasks
from searchtune.evals.runner import run_tasks, summarize_episodes
from searchtune.models.client.pricing import BillingAccount
from searchtune.models.directory import ModelDirectory
from searchtune.rewards.graders.exact_match import ExactGrader
from searchtune.rewards.graders.grading import GradingPipeline
from searchtune.search.index.local_search import open_index
from searchtune.settings.runtime import ModelCommandSettings
from searchtune.settings.services import SpendingSettings
from searchtune.types import Completion

ROOT = Path(__file__).resolve().parents[1]
OUTPUT_DIRECTORY = ROOT / "runs" / "benchmark"


class GenerateSampler:
    """Samples the pending turns of all episodes in left-padded batches, sorted by prompt length."""

    def __init__(self, model_directory, model_config, device_context, batch_size):
        from transformers import AutoModelForCausalLM

        self._model = AutoModelForCausalLM.from_pretrained(model_directory.path, dtype=device_context.dtype).to(
            device_context.device
        )
        self._renderer = model_config.chat
        self.context_tokens = model_config.context_tokens
        self._batch_size = batch_size
        self._pending = []

    async def sample(self, request):
        future = asyncio.get_running_loop().create_future()
        self._pending.append((request, future))
        for _ in range(20):  # let the other episodes finish their searches and enqueue
            await asyncio.sleep(0)
        pending = sorted(self._pending, key=lambda item: len(item[0].prompt))
        self._pending = []
        for start in range(0, len(pending), self._batch_size):
            self._generate_batch(pending[start : start + self._batch_size])
        return await future

    def _generate_batch(self, batch):
        stop_ids = self._renderer.stop_ids
        prompts = self._renderer.tokenizer.pad(
            {"input_ids": [request.prompt for request, _ in batch]}, padding_side="left", return_tensors="pt"
        ).to(self._model.device)
        limit = max(request.max_tokens for request, _ in batch)
        rows = self._model.generate(**prompts, do_sample=False, max_new_tokens=limit, eos_token_id=list(stop_ids))
        for (request, future), row in zip(batch, rows[:, prompts["input_ids"].shape[1] :].tolist(), strict=True):
            length = min([request.max_tokens, *(index + 1 for index, token in enumerate(row) if token in stop_ids)])
            future.set_result(Completion(row[:length]))


def run_evaluation(use_searchtune, options, timer):
    from searchtune.inference.policy import TokenPolicy, open_policy
    from searchtune.models.config import ModelConfig
    from searchtune.models.device import DeviceContext

    model_directory = ModelDirectory.find(options.model)
    agent_settings = model_directory.load_agent_settings()
    settings = ModelCommandSettings(runtime={"device": options.device})
    if use_searchtune:
        account = BillingAccount.from_settings(SpendingSettings(), OUTPUT_DIRECTORY)
        policy = open_policy(model_directory, agent_settings, settings.runtime, 0, account)
    else:
        model_config = ModelConfig(model_directory, agent_settings)
        sampler = GenerateSampler(
            model_directory, model_config, DeviceContext.from_settings(settings.runtime), options.batch_size
        )
        policy = TokenPolicy(model_config.chat, sampler, 0, agent_settings.max_tokens)
    agent_loop = Agent(policy, [SearchTool(open_index(OUTPUT_DIRECTORY / "index"), agent_settings)], agent_settings)
    tasks = read_tasks(options.tasks)
    for run in range(options.runs):
        timer.start()
        rows = run_tasks(
            agent_loop, tasks[run * options.limit :][: options.limit], GradingPipeline(ExactGrader()), settings
        )
        summary = summarize_episodes(rows)
        timer.stop(
            accuracy=summary["accuracy"], calls=summary["calls"], output_tokens=sum(row["length"] for row in rows)
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=OUTPUT_DIRECTORY / "sft")
    parser.add_argument("--tasks", type=Path, default=ROOT.parent / "shared" / "data" / "multihop" / "dev.jsonl")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--limit", type=int, default=32, help="questions in a run")
    parser.add_argument("--batch-size", type=int, default=16, help="of `generate`")
    parser.add_argument("--runs", type=int, default=3)
    implementations = {"searchtune": partial(run_evaluation, True), "generate": partial(run_evaluation, False)}
    print_medians(run_interleaved(implementations, parser.parse_args()))
