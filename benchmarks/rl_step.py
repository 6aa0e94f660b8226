"""One GRPO step in searchtune and in TRL's GRPOTrainer, on the same work. docs/benchmarks.md has the method."""

import argparse
import asyncio
import json
import sys
import tomllib
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from importlib.util import find_spec
from multiprocessing import get_context
from pathlib import Path
from random import Random

import replay
from alternate import print_medians, run_interleaved
from replay import GROUP_SIZE
from shapes import add_shape_options

import searchtune
from searchtune.agent.loop import prepend_system_prompt
from searchtune.agent.tools.search import SearchTool
from searchtune.commands.recipe.parsing import parse_override
from searchtune.data.tasks import read_tasks
from searchtune.models.directory import ModelDirectory
from searchtune.rewards.graders.exact_match import ExactGrader
from searchtune.search.index.local_search import Index
from searchtune.settings.training import RlSettings
from searchtune.types import Group

REPOSITORY_ROOT = Path(__file__).resolve().parents[1]
WARM_UP_SFT = {"steps": 40, "batch_size": 4, "learning_rate": 3e-4, "warmup_steps": 2, "decay_steps": 40}
TRL_FASTEST = {"per_device_train_batch_size": 2, "activation_checkpointing": False, "optim": "adamw_torch_fused"}
TRL_ON_GPU = {"per_device_train_batch_size": 4}


class Workload:
    """The shared inputs: checkpoint, index, tool, prompts, limits, precision and allocator settings."""

    def __init__(self, options):
        from transformers.utils import get_json_schema

        from searchtune.models.device import DeviceContext

        self.model = ModelDirectory.find(options.model)
        agent = replay.EpisodeSpec.from_options(options).agent if options.shape else self.model.load_agent_settings()
        runtime = {"precision": options.precision, "device": options.device}
        self.settings = RlSettings(
            agent=agent,
            prompts=options.prompts,
            group_size=GROUP_SIZE,
            small_budget_share=0,
            warmup_steps=0,
            runtime=runtime | dict(map(parse_override, options.runtime)),
            lora={"rank": options.lora},
        )
        self.device_context = DeviceContext.from_settings(self.settings.runtime)
        # Every step gets the same questions, from the end of the file, for which the warm-up has no demonstrations.
        self.tasks = [task for task in read_tasks(options.data / "train.jsonl") if task.extra["hops"] == 2]
        del self.tasks[: -options.prompts]
        self.call = SearchTool(Index(options.out / "index"), agent).call

        def search_web(query: str):
            """Search for passages.

            Args:
                query: Words to find.
            """
            return asyncio.run(self.call({"query": query}, self.tasks[0])).text

        self.function = search_web
        self.schema = get_json_schema(search_web)


def build_step_record(sampling_seconds, sequences, policy_tokens, calls):
    from searchtune.models.prefix_tree import pack_prefix_trees

    return {
        "sampling_seconds": sampling_seconds,
        "tokens": sum(map(len, sequences)),
        "distinct_tokens": len(next(pack_prefix_trees(sequences, sys.maxsize)).ids),
        "policy_tokens": policy_tokens,
        "calls": calls / len(sequences),
    }


def run_searchtune(options, timer):
    from floor import RooflineModel

    from searchtune.models.causal_lm import CausalLM
    from searchtune.rewards.advantage import compute_advantages
    from searchtune.rewards.graders.grading import GradingPipeline
    from searchtune.rewards.reward_functions import RewardPipeline
    from searchtune.training.rl.environment import Environment
    from searchtune.training.rl.grpo import Grpo
    from searchtune.training.rl.loss_weights import LossWeighting
    from searchtune.training.rl.reference_rollouts import ReferenceRollouts
    from searchtune.training.rl.rollouts import RolloutCollector
    from searchtune.training.rl.task_sampler import TaskSampler
    from searchtune.training.rl.weight_sync import InProcessWeightSync
    from searchtune.training.trainer import LocalTrainer

    workload = Workload(options)
    trainer = LocalTrainer(
        CausalLM(workload.model, workload.settings.agent, workload.device_context, workload.settings)
    )
    if options.shape:
        replay.patch_scheduler(
            replay.Script(trainer.model_config.chat.tokenizer, workload.tasks, replay.EpisodeSpec.from_options(options))
        )
    environment = Environment(
        workload.tasks, [workload], GradingPipeline(ExactGrader()), RewardPipeline(workload.settings.reward)
    )
    settings = workload.settings
    task_sampler = TaskSampler(workload.tasks, settings)
    collector = RolloutCollector(InProcessWeightSync(trainer, settings, options.out), trainer, environment, settings)
    references = ReferenceRollouts(options.out, settings)
    grpo = Grpo(settings, environment, task_sampler, collector, references, LossWeighting(settings), trainer)
    noise_rng = Random(0)
    floor = RooflineModel(trainer.causal_lm)
    print(f"On {workload.device_context}: {floor.peak_flops / 1e9:,.0f} GFLOP/s, {floor.bandwidth / 1e9:,.0f} GB/s")
    for step in range(1, options.runs + 1):
        timer.start()
        collector.sync_weights(step - 1)
        sampled_groups = collector.collect_rollouts(step, {step: task_sampler.get_slots(step)})
        groups = [compute_advantages(group, settings.reward) for group in grpo.compute_rewards(step, sampled_groups)]
        sampling_seconds = timer.get_elapsed_seconds()
        # Noise gives every rollout an advantage, so that no backward pass is skipped.
        groups = [
            Group(
                group.rollouts,
                [replace(score, advantage=score.advantage + noise_rng.random()) for score in group.scores],
            )
            for group in groups
        ]
        metrics = grpo.update_policy(groups, settings.learning_rate)
        seconds = timer.get_elapsed_seconds()
        rollouts = [rollout for group in groups for rollout in group.rollouts]
        policy_tokens = sum(rollout.length for rollout in rollouts)
        calls = sum(rollout.calls for rollout in rollouts)
        record = build_step_record(sampling_seconds, [rollout.tokens.ids for rollout in rollouts], policy_tokens, calls)
        timer.stop(
            **record,
            seconds=seconds,
            trained_per_second=metrics["tokens_per_second"],
            floor_seconds=floor.estimate_step_seconds([rollout.tokens for rollout in rollouts]),
        )


def run_trl(options, timer):
    import torch
    from datasets import Dataset
    from peft import LoraConfig
    from transformers import AutoTokenizer, TrainerCallback
    from trl import GRPOConfig, GRPOTrainer
    from trl.chat_template_utils import qwen3_template

    workload = Workload(options)
    agent = workload.settings.agent
    noise_rng = Random(0)
    step_metrics = {}
    tokenizer = AutoTokenizer.from_pretrained(workload.model.path)
    tokenizer.response_template = qwen3_template  # the same JSON dialect

    def compute_rewards(completions, task, **_):
        step_metrics["calls"] = sum(
            len(message.get("tool_calls", [])) for completion in completions for message in completion
        )
        replies = zip(task, (completion[-1].get("content") or "" for completion in completions), strict=True)
        grades = [asyncio.run(ExactGrader().grade(workload.tasks[index], reply)) for index, reply in replies]
        return [(grade == "correct") + noise_rng.random() for grade in grades]

    class InstrumentedTrainer(GRPOTrainer):
        def _generate_and_score_completions(self, inputs):
            batch = super()._generate_and_score_completions(inputs)
            ids = torch.cat((batch["prompt_ids"], batch["completion_ids"]), dim=1)
            attention_mask = torch.cat((batch["prompt_mask"], batch["completion_mask"]), dim=1).bool()
            step_metrics["sequences"] = [row[mask].tolist() for row, mask in zip(ids, attention_mask, strict=True)]
            step_metrics["policy_tokens"] = int((batch["completion_mask"] * batch["tool_mask"]).sum())
            step_metrics["sampling_seconds"] = timer.get_elapsed_seconds()
            return batch

    class TimingCallback(TrainerCallback):
        def on_step_begin(self, *_, **__):
            timer.start()

        def on_step_end(self, *_, **__):
            timer.stop(seconds=timer.get_elapsed_seconds(), **build_step_record(**step_metrics))

    config = {
        "output_dir": str(options.out / "trl"),
        "use_cpu": workload.device_context.device.type == "cpu",
        "bf16": workload.device_context.dtype == torch.bfloat16,
        "model_init_kwargs": {
            "dtype": "float32" if workload.device_context.device.type == "cpu" else workload.device_context.dtype
        },
        "max_steps": options.runs,
        "learning_rate": workload.settings.learning_rate,
        "num_generations": GROUP_SIZE,
        "max_tool_calling_iterations": agent.budget,
        # TRL counts results as part of the completion, so the generation limit is set per turn.
        "max_completion_length": 4096,
        "generation_kwargs": {"max_new_tokens": agent.max_tokens},
        "loss_type": "grpo",
        "scale_rewards": "none",
        "beta": 0.0,
        "save_strategy": "no",
        "logging_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
    config |= TRL_FASTEST | ({} if config["use_cpu"] else TRL_ON_GPU) | dict(map(parse_override, options.trl))
    config["gradient_accumulation_steps"] = options.prompts * GROUP_SIZE // config["per_device_train_batch_size"]
    prompts = [
        prepend_system_prompt(task.messages, agent.format_system_prompt(agent.budget)) for task in workload.tasks
    ]
    trainer = InstrumentedTrainer(
        model=str(workload.model.path),
        args=GRPOConfig(**config),
        processing_class=tokenizer,
        train_dataset=Dataset.from_dict({"prompt": prompts, "task": range(options.prompts)}),
        reward_funcs=compute_rewards,
        tools=[workload.function],
        callbacks=[TimingCallback()],
        peft_config=options.lora and LoraConfig(r=options.lora, target_modules="all-linear", task_type="CAUSAL_LM"),
    )
    if options.shape:
        script = replay.Script(tokenizer, workload.tasks, replay.EpisodeSpec.from_options(options))
        replay.patch_generate(script, trainer.model)
        replay.patch_continuous_batching(script)
    trainer.train()


IMPLEMENTATIONS = {"searchtune": run_searchtune, "trl": run_trl}


def run_warm_up_sft(options):
    """A short SFT with the multihop recipe's agent, so that the model searches."""
    recipe = tomllib.loads((REPOSITORY_ROOT / "recipes" / "multihop-cpu.toml").read_text())
    demos_file = options.out / "demos.jsonl"
    searchtune.demos(
        options.data / "train.jsonl",
        options.out / "index",
        demos_file,
        limit=400,
        guardrails=False,
        agent=recipe["agent"],
    )
    searchtune.sft(
        recipe["model"], demos_file, options.out / "sft", checkpoint_every=WARM_UP_SFT["steps"], **WARM_UP_SFT
    )


def prepare_inputs(options):
    if options.shape:
        options.data = options.out = options.out / "replay"
        options.model = replay.prepare_model(options)
        return options
    searchtune.index(options.data / "corpus.jsonl.gz", options.out / "index")
    if not options.model:
        run_warm_up_sft(options)
        options.model = options.out / "sft"
    return options


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=REPOSITORY_ROOT.parent / "shared" / "data" / "multihop")
    parser.add_argument(
        "--out", type=Path, default=REPOSITORY_ROOT / "runs" / "benchmark", help="keeps the index and checkpoint"
    )
    parser.add_argument("--model", help="a warmed-up checkpoint; by default one is trained first")
    parser.add_argument("--device", default="cpu", help="another device implies --shape qwen3-0.6b, unless --model")
    add_shape_options(parser, None)
    parser.add_argument("--precision", choices=("auto", "fp32", "bf16"), default="auto")
    parser.add_argument("--diverse", action="store_true", help="with --shape: reason at length before each call")
    parser.add_argument("--searches", type=int, help="with --shape: in each rollout; 3, or 2 with --diverse")
    parser.add_argument("--results", type=int, help="with --shape: of each search; 5, or 1 with --diverse")
    parser.add_argument("--lora", type=int, metavar="RANK", help="train an adapter")
    parser.add_argument("--runtime", action="append", default=[], metavar="KEY=VALUE", help="change a runtime setting")
    parser.add_argument("--json", type=Path, help="write every step's metrics to this file")
    parser.add_argument("--prompts", type=int, default=4)
    parser.add_argument("--runs", type=int, default=3, help="steps per implementation, interleaved")
    parser.add_argument("--trl", action="append", default=[], metavar="KEY=VALUE", help="change a GRPOConfig field")
    parser.add_argument("--side", choices=IMPLEMENTATIONS, help="run only this implementation")
    options = parser.parse_args()

    if not find_spec("trl"):
        parser.error("TRL is missing; install it with: pip install '.[dev]'")
    if options.device != "cpu" and not (options.model or options.shape):
        options.shape = "qwen3-0.6b"
    if (options.diverse or options.searches or options.results) and not options.shape:
        parser.error("--diverse, --searches and --results need a --shape")
    with ProcessPoolExecutor(1, get_context("spawn")) as executor:  # a subprocess, so that its memory is freed
        options = executor.submit(prepare_inputs, options).result()
    records = run_interleaved(
        {name: implementation for name, implementation in IMPLEMENTATIONS.items() if options.side in (None, name)},
        options,
    )
    if options.json:
        options.json.write_text(json.dumps(records))
    print_medians(records)


if __name__ == "__main__":
    main()
