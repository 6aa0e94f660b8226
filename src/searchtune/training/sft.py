"""Supervised fine-tuning on conversations."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from searchtune.models.config import ModelConfig
from searchtune.models.directory import ModelDirectory
from searchtune.settings.training import SftSettings
from searchtune.training.backends import open_trainer
from searchtune.training.loop import open_training_loop
from searchtune.training.protocol import Objective, TrainingSample
from searchtune.types import Message, TokenSequence, ToolSchema
from searchtune.utils.errors import InputError
from searchtune.utils.logging import logger, track_progress
from searchtune.utils.seeds import get_batch_indices

type SftExample = tuple[list[Message], list[ToolSchema]]


def train_sft(
    initial_model: ModelDirectory,
    examples: Sequence[SftExample],
    output_directory: Path,
    settings: SftSettings,
    pair_ids: Sequence[str] = (),
) -> None:
    """Examples with the same non-empty value in `pair_ids` are one item of a batch."""
    sequences_by_index = _tokenize_examples(initial_model, examples, settings)
    dropped_count = len(examples) - len(sequences_by_index)
    items = defaultdict[str | int, list[TokenSequence]](list)
    for index, sequences in sequences_by_index.items():
        items[pair_ids[index] if pair_ids and pair_ids[index] else index] += sequences
    dataset = list(items.values())
    with (
        open_trainer(initial_model, output_directory, settings) as trainer,
        open_training_loop("sft", trainer, output_directory, settings) as loop,
    ):
        for step in loop.iterate_steps():
            indices = get_batch_indices(settings.seed, step, settings.batch_size, len(dataset))
            sequences = [sequence for index in indices for sequence in dataset[index]]
            token_count = sum(len(sequence.completion_indices) for sequence in sequences)
            samples = [TrainingSample(sequence, 1 / token_count) for sequence in sequences]
            metrics = trainer.step(samples, loop.learning_rate, Objective())
            loop.finish_step(metrics | {"trained_tokens": token_count, "dropped_rows": dropped_count})


def _tokenize_examples(
    model_directory: ModelDirectory, examples: Sequence[SftExample], settings: SftSettings
) -> dict[int, list[TokenSequence]]:
    """An example that is too long even without its old results is dropped: truncated, it would teach never to stop."""
    model_config = ModelConfig(model_directory, settings.agent)
    max_tokens = model_config.context_tokens
    dataset = {}
    with track_progress("tokenize", len(examples)) as advance:
        for index, (messages, tools) in enumerate(examples):
            sequences = []
            for sequence in model_config.chat.iterate_episodes_reversed(messages, tools, max_tokens):
                if len(sequence.ids) > max_tokens:
                    break
                sequences += sequence.segments[::-1]
            else:
                dataset[index] = sequences[::-1]
            advance()
    if dropped_count := len(examples) - len(dataset):
        message = f"{dropped_count} of {len(examples)} conversations are longer than {max_tokens} tokens"
        if not dataset:
            raise InputError(f"{message}, so there is nothing to train on; see `agent.context_tokens`")
        logger.warning(f"{message} and are dropped")
    return dataset
