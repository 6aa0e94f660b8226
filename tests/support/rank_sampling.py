"""A torchrun script that runs RL and evaluation, saves what each rank sampled, and then fails on rank 1."""

import sys
from collections import defaultdict
from contextlib import contextmanager
from functools import wraps
from pathlib import Path
from unittest.mock import patch
from weakref import WeakSet

import torch

import searchtune
from searchtune.inference.engine import InferenceEngine
from searchtune.training.optimizer import Optimizer, gather_full_tensor
from searchtune.utils.distributed import get_rank

RUNTIME = {"device": "cpu", "precision": "fp32"}
RL_SETTINGS = {"prompts": 2, "group_size": 4, "learning_rate": 5e-4, "warmup_steps": 0, "runtime": RUNTIME}


@contextmanager
def record_gradients():
    """Yield a list that receives the unsharded gradient of every optimizer step."""
    gradients, step_optimizer = [], Optimizer.step

    def record_and_step(optimizer, learning_rate):
        gradients.append(
            torch.cat([gather_full_tensor(weight.grad).flatten() for weight in optimizer.weights.values()])
        )
        return step_optimizer(optimizer, learning_rate)

    with patch.object(Optimizer, "step", record_and_step):
        yield gradients


@contextmanager
def observe_requests(callback):
    """Call `callback(engine, request)` before this rank's engine samples."""
    sample = InferenceEngine.sample

    @wraps(sample)
    async def observe_and_sample(engine, request):
        callback(engine, request)
        return await sample(engine, request)

    with patch.object(InferenceEngine, "sample", observe_and_sample):
        yield


def run_commands(directory, model, tasks, index):
    episode_keys, engines, replica_counts = defaultdict(set), WeakSet(), []

    def record_request(engine, request):
        engines.add(engine)
        replica_counts.append(len(engines))
        is_training = (directory / "resumed" / "references.jsonl").exists()
        if not gradients and (request.temperature or is_training):  # step 1 only: later ones are assigned anew
            phase = "validation" if not request.temperature else "rollouts" if is_training else "references"
            episode_keys[phase].add(request.episode_key)

    with record_gradients() as gradients:
        with observe_requests(record_request):
            searchtune.rl(model, tasks, index, directory / "resumed", tasks, steps=2, **RL_SETTINGS)
        searchtune.rl(model, tasks, index, directory / "resumed", tasks, steps=4, **RL_SETTINGS)
    with observe_requests(lambda _, request: episode_keys["eval"].add(request.episode_key)):
        searchtune.evaluate(
            {"sft": model}, tasks, index, directory / "eval", limit=2, keep_trained=True, runtime=RUNTIME
        )
    record = {"gradients": gradients, "episode_keys": dict(episode_keys), "max_replica_count": max(replica_counts)}
    torch.save(record, directory / f"rank-{get_rank()}.pt")

    def fail_after_two_steps(engine, request):
        if get_rank() == 1 and len(gradients) >= 2:
            raise torch.OutOfMemoryError("injected")

    with record_gradients() as gradients, observe_requests(fail_after_two_steps):
        settings = RL_SETTINGS | {"max_staleness": 1, "reward": {"length_weight": 0}}
        searchtune.rl(model, tasks, index, directory / "failure", steps=20, **settings)


if __name__ == "__main__":
    run_commands(*map(Path, sys.argv[1:]))
