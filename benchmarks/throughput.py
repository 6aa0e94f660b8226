"""One model's decode or training throughput against the floor, or the agreement of its sampler and trainer."""

import argparse
import asyncio
import json
import sys
import time
from pathlib import Path
from random import Random
from statistics import median

import numpy as np
import replay
import torch
from floor import RooflineModel
from shapes import add_shape_options
from torch.profiler import ProfilerActivity, profile

from searchtune.commands.recipe.parsing import parse_override
from searchtune.inference.engine import InferenceEngine
from searchtune.models.causal_lm import CausalLM
from searchtune.models.device import DeviceContext
from searchtune.models.directory import ModelDirectory
from searchtune.settings.training import TrainSettings
from searchtune.training.protocol import Objective, TrainingSample
from searchtune.training.trainer import LocalTrainer
from searchtune.types import SampleRequest, TokenSequence

TOP_KERNELS = 12
MAX_SAMPLER_KL = 0.01


def load_causal_lm(directory, options, is_training=True) -> CausalLM:
    runtime = {"device": options.device} | dict(map(parse_override, options.runtime))
    settings = TrainSettings(runtime=runtime, lora={"rank": options.lora})
    causal_lm = CausalLM(
        ModelDirectory(directory),
        settings.agent,
        DeviceContext.from_settings(settings.runtime),
        settings if is_training else None,
    )
    causal_lm.chat.stop_ids = frozenset({-1})  # so that every sequence has the same length
    for name, weight in causal_lm.model.named_parameters():
        if "lora_B" in name:  # a new adapter has no effect
            weight.data.normal_(std=0.01)
    return causal_lm


def make_prompts(count, length, shared_length):
    """Each group of eight shares its first `shared_length` tokens."""
    return [
        Random(-1 - index // 8).choices(range(256), k=shared_length)
        + Random(100 + index).choices(range(256), k=length - shared_length)
        for index in range(count)
    ]


def sample_prompts(engine, prompts, token_count):
    async def sample_together():
        requests = (SampleRequest(prompt, token_count, 1.0, seed) for seed, prompt in enumerate(prompts))
        return await asyncio.gather(*map(engine.sample, requests))

    return asyncio.run(sample_together())


def time_decode_passes(engine, prompts, token_count, after_pass=lambda: None):
    """The wall time of each pass that decodes every prompt, the host's work included."""
    finish_pass, times = engine._finish_pass, []

    def finish_and_record(batch, samples):
        finish_pass(batch, samples)
        if len(batch.decode_rows) == len(prompts):
            times.append(time.perf_counter())
            after_pass()

    engine._finish_pass = finish_and_record
    sample_prompts(engine, prompts, token_count)
    del engine._finish_pass
    return np.diff(times).tolist()


def start_profiler(causal_lm: CausalLM, **options):
    is_cuda = causal_lm.device_context.device.type == "cuda"
    return profile(activities=[ProfilerActivity.CUDA if is_cuda else ProfilerActivity.CPU], **options)


def list_top_kernels(profiler, repeat_count=1):
    events = [
        (event.self_device_time_total or event.self_cpu_time_total * (not torch.cuda.is_initialized()), event)
        for event in profiler.key_averages()
    ]
    events.sort(key=lambda pair: -pair[0])
    return [
        {
            "name": event.key[:90],
            "ms": round(microseconds / 1000 / repeat_count, 3),
            "calls": event.count // repeat_count,
        }
        for microseconds, event in events[:TOP_KERNELS]
    ]


def measure_decode(trainer: LocalTrainer, options):
    causal_lm = trainer.causal_lm
    count = options.sequences
    length = options.context or 1400
    token_count = 60
    engine = InferenceEngine(causal_lm)
    floor = RooflineModel(causal_lm)
    result = {}
    for name, shared_length in (("distinct", 0), ("shared", length * 7 // 8)):
        seconds = median(time_decode_passes(engine, make_prompts(count, length, shared_length), token_count))
        slot_reads = count * (length - shared_length + token_count // 2) + count // 8 * shared_length
        floor_seconds = floor.estimate_read_seconds(1, slot_reads, count)
        result[name] = {
            "ms": 1000 * seconds,
            "tokens_per_second": count / seconds,
            "bandwidth_share": floor_seconds / seconds,
        }
    with start_profiler(causal_lm, schedule=torch.profiler.schedule(wait=2, warmup=1, active=4, repeat=1)) as profiler:
        time_decode_passes(engine, make_prompts(count, length, 0), 30, profiler.step)
    return result | {"bandwidth_gb_per_second": floor.bandwidth / 1e9, "top_kernels": list_top_kernels(profiler, 4)}


def measure_training(trainer: LocalTrainer, options):
    """Time full optimizer steps on two sequences that share nothing, with a loss on every token."""
    length = options.context or 16_000
    samples = [
        TrainingSample(TokenSequence(ids, list(range(1, length + 1))), 1 / length)
        for ids in make_prompts(2, length + 1, 0)
    ]
    steps = [trainer.step(samples, 1e-6, Objective()) for _ in range(4)][1:]
    with start_profiler(trainer.causal_lm) as profiler:
        trainer.step(samples, 1e-6, Objective())
    metrics = {name: median(step[name] for step in steps) for name in ("tokens_per_second", "mfu", "peak_memory_gb")}
    return metrics | {
        "is_compiled": bool(trainer.causal_lm.checkpointing.compiled_forward),
        "top_kernels": list_top_kernels(profiler),
    }


def measure_agreement(trainer: LocalTrainer, options):
    """Before and after an update, which the engine's graphs must survive."""
    length = options.context or 700
    engine = InferenceEngine(trainer.causal_lm)
    prompts = make_prompts(16, length, length * 3 // 4)
    divergences = []
    for _ in range(2):
        samples = []
        for prompt, completion in zip(prompts, sample_prompts(engine, prompts, 32), strict=True):
            samples.append(TrainingSample(TokenSequence(list(prompt), logprobs=completion.logprobs), 1e-3))
            samples[-1].tokens.append_completion(completion.ids)
        divergences.append(trainer.step(samples, 1e-3 if options.lora else 1e-4, Objective())["sampler_kl"])
    # Samples from before the last update show what an engine with stale weights would score.
    stale = trainer.accumulate_gradients(samples, Objective())["sampler_kl"]
    return {"sampler_kl": divergences, "stale_kl": stale, "passed": max(divergences) < min(MAX_SAMPLER_KL, stale / 4)}


BENCHMARKS = {"decode": measure_decode, "training": measure_training, "agreement": measure_agreement}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("benchmark", choices=BENCHMARKS)
    add_shape_options(parser, "qwen3-0.6b")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--lora", type=int, metavar="RANK")
    parser.add_argument("--runtime", action="append", default=[], metavar="KEY=VALUE", help="change a runtime setting")
    parser.add_argument("--sequences", type=int, default=64, help="to decode")
    parser.add_argument("--context", type=int, help="tokens in each sequence")
    parser.add_argument("--out", type=Path, default=Path(__file__).resolve().parents[1] / "runs" / "benchmark")
    parser.add_argument("--json", type=Path, help="write the result to this file")
    options = parser.parse_args()
    options.out /= "replay"
    if options.benchmark == "decode":
        options.runtime.append("compile=false")  # only training compiles
    result = BENCHMARKS[options.benchmark](
        LocalTrainer(load_causal_lm(replay.prepare_model(options), options)), options
    )
    print(json.dumps(result, indent=1))
    if options.json:
        options.json.write_text(json.dumps(result))
    return int(not result.get("passed", True))


if __name__ == "__main__":
    sys.exit(main())
