"""A torchrun script that saves the sharded trainer's gradients and logprobs for each case in the input file."""

import sys
from dataclasses import replace
from pathlib import Path

import torch

from searchtune.settings.training import TrainSettings
from searchtune.training.distributed import ShardedTrainer
from searchtune.training.optimizer import gather_full_tensor
from searchtune.training.protocol import Objective
from searchtune.utils.rpc import run_on_rank_zero


def pop_gradient(trainer):
    gradient = torch.cat([gather_full_tensor(weight.grad).flatten() for weight in trainer.optimizer.weights.values()])
    trainer.optimizer.step(0.0)
    return gradient.cpu()


def compute_exact_kl(student, teacher, samples):
    """Only the first sample has a teacher, so one rank has no work for it."""
    samples = [replace(samples[0], teacher_name="teacher", teacher_weight=1.0), *samples[1:]]
    metrics = student.accumulate_gradients(samples, Objective(teachers={"teacher": teacher}))
    return metrics["teacher_kl"], student.collective_rpc(pop_gradient, student)[0]


def restore_after_update(trainer, samples, directory):
    """Return the logprobs before an update, after it, and after restoring the checkpoint."""
    sequences = [sample.tokens for sample in samples]
    directory.mkdir()
    trainer.save_checkpoint(directory)
    logprobs = [trainer.compute_logprobs(sequences, 1.0)]
    trainer.step(samples, 0.1, Objective())
    logprobs.append(trainer.compute_logprobs(sequences, 1.0))
    trainer.restore_checkpoint(directory)
    return [*logprobs, trainer.compute_logprobs(sequences, 1.0)]


def compute_gradients():
    results, restored_logprobs = [], []
    output_directory = Path(sys.argv[1]).parent
    for directory, runtime, batches in torch.load(sys.argv[1], weights_only=False):
        trainer = ShardedTrainer.create_on_all_ranks(str(directory), TrainSettings(runtime=runtime), False)
        for samples in batches:
            logprobs = trainer.compute_logprobs([sample.tokens for sample in samples], 1.0)
            metrics = trainer.accumulate_gradients(samples, Objective())
            results.append((metrics, logprobs, trainer.collective_rpc(pop_gradient, trainer)[0]))
        if len(restored_logprobs) == 0:
            teacher = ShardedTrainer.create_on_all_ranks(sys.argv[2], TrainSettings(runtime=runtime), True)
            torch.save(compute_exact_kl(trainer, teacher, batches[1]), output_directory / "exact_kl.pt")
        checkpoint = output_directory / f"checkpoint-{len(restored_logprobs)}"
        restored_logprobs.append(restore_after_update(trainer, batches[-1], checkpoint))
    torch.save(results, output_directory / "results.pt")
    torch.save(restored_logprobs, output_directory / "restored.pt")


if __name__ == "__main__":
    run_on_rank_zero(compute_gradients)
