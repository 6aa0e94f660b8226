"""Selects the backend of a trainer or frozen model: this process, FSDP ranks, or Tinker."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from searchtune.inference.vllm import VllmServerPool
from searchtune.models.causal_lm import CausalLM
from searchtune.models.client.pricing import BillingAccount
from searchtune.models.config import ModelConfig
from searchtune.models.device import init_device_context
from searchtune.models.directory import ModelDirectory
from searchtune.settings.training import RlSettings, SftSettings, TrainSettings
from searchtune.training.checkpoints import CheckpointManager
from searchtune.training.protocol import LogprobScorer, Trainer
from searchtune.training.trainer import LocalTrainer
from searchtune.utils.distributed import get_world_size
from searchtune.utils.logging import logger


@contextmanager
def open_trainer(initial_model: ModelDirectory, output_directory: Path, settings: TrainSettings) -> Iterator[Trainer]:
    """Resume from the latest checkpoint in `output_directory`, or else start from `initial_model`."""
    checkpoints = CheckpointManager(output_directory)
    checkpoint = checkpoints.latest_checkpoint
    if checkpoint:
        logger.info(f"Resuming after step {checkpoints.step}")
    checkpoints.truncate_logs()
    model_directory = checkpoint or initial_model
    if settings.runtime.learner == "tinker":
        from searchtune.training.tinker import TinkerTrainer

        logger.info("Running on Tinker")
        assert isinstance(settings, SftSettings | RlSettings)
        account = BillingAccount.from_settings(settings.grading, output_directory)
        yield TinkerTrainer(ModelConfig(model_directory, settings.agent), settings, account, resuming=bool(checkpoint))
        return
    if settings.runtime.share_gpu:
        VllmServerPool(settings.runtime).set_sleeping(True)
    with open_local_trainer(model_directory, settings, frozen=False) as trainer:
        if checkpoint:
            trainer.load_optimizer_state(checkpoint.path)
        yield trainer


@contextmanager
def open_frozen_model(
    model: ModelDirectory | LogprobScorer, output_directory: Path, settings: RlSettings
) -> Iterator[LogprobScorer]:
    """Load `model`, unless it is already a scorer. `output_directory` is the default for Tinker's spending ledger."""
    if not isinstance(model, ModelDirectory):
        yield model
    elif settings.runtime.learner == "tinker":
        from searchtune.inference.tinker import TinkerSampler

        account = BillingAccount.from_settings(settings.grading, output_directory)
        yield TinkerSampler(ModelConfig(model, settings.agent), account).create_client()
    else:
        with open_local_trainer(model, settings, frozen=True) as scorer:
            yield scorer


@contextmanager
def open_local_trainer(
    model_directory: ModelDirectory, settings: TrainSettings, frozen: bool
) -> Iterator[LocalTrainer]:
    device_context = init_device_context(settings.runtime)
    if get_world_size() == 1:
        causal_lm = CausalLM(model_directory, settings.agent, device_context, None if frozen else settings)
        yield LocalTrainer(causal_lm, settings.max_grad_norm)
    else:
        from searchtune.training.distributed import ShardedTrainer

        logger.info(f"Sharding over {get_world_size()} ranks")
        yield ShardedTrainer.create_on_all_ranks(model_directory.name, settings, frozen)
