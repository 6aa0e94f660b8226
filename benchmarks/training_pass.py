"""The trainer's forward and backward pass against stock transformers, on 8 rollouts with a shared prefix."""

import argparse
import json
import time
from pathlib import Path
from random import Random
from statistics import median

import torch
from shapes import add_shape_options, make_model
from transformers import AutoModelForCausalLM

from searchtune.models.causal_lm import CausalLM
from searchtune.models.device import DeviceContext
from searchtune.models.directory import ModelDirectory
from searchtune.settings.training import TrainSettings
from searchtune.training.protocol import Objective, TrainingSample
from searchtune.training.trainer import LocalTrainer
from searchtune.types import TokenSequence

ROLLOUT_COUNT = 8


def make_samples(length):
    """Every sequence is a shared prefix (two thirds) and a random suffix, whose last 64 tokens are the completion."""
    rng = Random(0)
    prefix = rng.choices(range(256), k=2 * length // 3)
    rows = (prefix + rng.choices(range(256), k=length - len(prefix)) for _ in range(ROLLOUT_COUNT))
    return [TrainingSample(TokenSequence(ids, list(range(length - 64, length))), 1 / 64) for ids in rows]


def run_reference_pass(model, samples, batch_size):
    """Stock transformers, with logits only where they are needed."""
    total_loss = 0
    for start in range(0, len(samples), batch_size):
        ids = torch.tensor([sample.tokens.ids for sample in samples[start : start + batch_size]], device=model.device)
        logits = model(input_ids=ids[:, :-1], use_cache=False, logits_to_keep=64).logits.float()
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), ids[:, -64:].flatten(), reduction="sum") / 64
        loss.backward()
        total_loss += loss.item()
    return total_loss


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_shape_options(parser, "qwen3.5-0.8b")
    parser.add_argument("--tokens", type=int, default=768, help="in each rollout")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--precision", default="auto")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--out", type=Path, default=Path(__file__).resolve().parents[1] / "runs" / "shapes")
    options = parser.parse_args()

    model_directory, samples = make_model(options, [__doc__]), make_samples(options.tokens)
    settings = TrainSettings(runtime={"device": options.device, "precision": options.precision})
    device_context = DeviceContext.from_settings(settings.runtime)
    trainer = LocalTrainer(CausalLM(ModelDirectory(model_directory), settings.agent, device_context, settings))
    reference_model, checkpointed_model = (
        AutoModelForCausalLM.from_pretrained(model_directory, dtype=device_context.dtype)
        .to(device_context.device)
        .train()
        for _ in range(2)
    )
    checkpointed_model.gradient_checkpointing_enable()
    implementations = {
        "searchtune": lambda: trainer.accumulate_gradients(samples, Objective())["loss"],
        "plain, 1 row at a time": lambda: run_reference_pass(reference_model, samples, 1),
        "plain, 4 rows at a time": lambda: run_reference_pass(reference_model, samples, 4),
        "plain, recomputing layers": lambda: run_reference_pass(checkpointed_model, samples, 1),
    }
    seconds, losses = {name: [] for name in implementations}, {}
    for _ in range(1 + options.repeats):  # the first is a warm-up
        for name, run in implementations.items():
            start_time = time.perf_counter()
            losses[name] = run()  # reading the loss synchronizes the device
            seconds[name].append(time.perf_counter() - start_time)
    medians = {name: median(times[1:]) for name, times in seconds.items()}
    print(f"{model_directory.name}, {ROLLOUT_COUNT} x {options.tokens} tokens, on {device_context}")
    for name, median_seconds in medians.items():
        print(
            json.dumps(
                {
                    "side": name,
                    "seconds": median_seconds,
                    "ratio": median_seconds / medians["searchtune"],
                    "loss": losses[name],
                }
            )
        )


if __name__ == "__main__":
    main()
