"""The host's time for one decode pass of the CUDA runner, with the captured region replaced by random samples."""

import argparse
import os
import tempfile
from pathlib import Path
from statistics import median

import torch
from shapes import make_model
from throughput import load_causal_lm, make_prompts, time_decode_passes

from searchtune.inference.cuda_graphs import GraphRunner
from searchtune.inference.engine import InferenceEngine


def measure_host_time(directory, sequence_count, context_tokens):
    """Scheduling, filling the static buffers, the event loop's iterations, and appending the samples."""
    options = argparse.Namespace(device="cpu", lora=None, runtime=[f"concurrency={sequence_count}", "cache_gb=64"])
    causal_lm = load_causal_lm(directory, options, is_training=False)
    engine = InferenceEngine(causal_lm)
    engine.runner = GraphRunner(causal_lm, sequence_count, record_routes=False)
    engine.runner.token_budget = sequence_count * context_tokens
    samples = torch.stack((torch.randint(256, (2**16,)), -torch.rand(2**16)), dim=1)
    offsets = iter(range(2**16))
    engine.runner.run_pass = lambda inputs: (samples[next(offsets) :], None)
    return median(time_decode_passes(engine, make_prompts(sequence_count, context_tokens, 0), 300))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sequences", type=int, default=256)
    sequence_count = parser.parse_args().sequences
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    with tempfile.TemporaryDirectory() as temporary:
        directory = make_model(argparse.Namespace(shape="toy", layers=None, out=Path(temporary)), [__doc__])
        for context_tokens in (500, 16_000):
            seconds = measure_host_time(directory, sequence_count, context_tokens)
            print(f"{sequence_count} sequences at a context of {context_tokens:,}: {1000 * seconds:.2f} ms a pass")


if __name__ == "__main__":
    main()
