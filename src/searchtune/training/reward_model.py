"""Training and scoring of the pairwise reward model (the preference model).
One sequence holds the conversation and both replies, and the trainer treats it as SFT with a two-token vocabulary."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from math import tanh
from pathlib import Path

from searchtune.models.config import ModelConfig
from searchtune.models.directory import ModelDirectory
from searchtune.settings.preference import PreferenceSettings
from searchtune.settings.runtime import RuntimeSettings
from searchtune.training.backends import open_local_trainer, open_trainer
from searchtune.training.loop import compute_learning_rate, open_training_loop
from searchtune.training.protocol import LogprobScorer, Objective, TrainingSample
from searchtune.types import Pair, TokenSequence
from searchtune.utils.errors import InputError
from searchtune.utils.files import compute_fingerprint
from searchtune.utils.logging import logger
from searchtune.utils.seeds import get_batch_indices

FIRST_WINS = 0
SECOND_WINS = 1
_SEPARATOR_MESSAGE = {"role": "user", "content": "Reply again."}
_FINAL_MESSAGE = {"role": "user", "content": "Which reply was better?"}


@dataclass(frozen=True)
class LocalPreferenceScorer:
    scorer: LogprobScorer
    model_config: ModelConfig

    def compute_probabilities(self, pairs: Sequence[Pair]) -> list[float | None]:
        """Return P(a is preferred) per pair, or None if the pair exceeds the context length.

        A pair and its swapped copy share one computation, so their probabilities sum to 1 in any precision.
        """
        sorted_pairs = [pair if pair.a <= pair.b else replace(pair, a=pair.b, b=pair.a) for pair in pairs]
        keys = [compute_fingerprint([pair.messages, pair.a, pair.b]) for pair in sorted_pairs]
        margins = self._compute_margins(dict(zip(keys, sorted_pairs, strict=True)))
        probabilities: list[float | None] = []
        for key, pair in zip(keys, pairs, strict=True):
            sign = 1 if pair.a <= pair.b else -1
            probabilities.append((1 + sign * tanh(margins[key] / 2)) / 2 if key in margins else None)
        return probabilities

    def _compute_margins(self, pairs: dict[str, Pair]) -> dict[str, float]:
        """Return the logit of P(a is preferred), averaged over both orders, for the pairs that fit in the context."""
        margins: dict[str, float] = {}
        encoded_pairs: dict[str, list[list[int]]] = {}
        for key, pair in pairs.items():
            if pair.a == pair.b:
                margins[key] = 0.0
            elif orders := encode_both_orders(self.model_config, pair):
                encoded_pairs[key] = orders
        sequences = [
            _append_label(token_ids, label)
            for orders in encoded_pairs.values()
            for token_ids in orders
            for label in (FIRST_WINS, SECOND_WINS)
        ]
        logprobs = [logprob for [logprob] in self.scorer.compute_logprobs(sequences, 1.0)]
        logits = [first - second for first, second in zip(logprobs[::2], logprobs[1::2], strict=True)]
        for key, logit_ab, logit_ba in zip(encoded_pairs, logits[::2], logits[1::2], strict=True):
            margins[key] = (logit_ab - logit_ba) / 2
        return margins


@contextmanager
def open_local_preference_scorer(
    model_directory: ModelDirectory, runtime: RuntimeSettings
) -> Iterator[LocalPreferenceScorer]:
    local_runtime = runtime.model_copy(update={"learner": "local"})
    settings = PreferenceSettings(agent=model_directory.load_agent_settings(), runtime=local_runtime)
    with open_local_trainer(model_directory, settings, frozen=True) as scorer:
        yield LocalPreferenceScorer(scorer, ModelConfig(model_directory, settings.agent))


def train_reward_model(
    initial_model: ModelDirectory, pairs: Sequence[Pair], output_directory: Path, settings: PreferenceSettings
) -> None:
    """`pairs` must not contain ties."""
    model_config = ModelConfig(initial_model, settings.agent)
    dataset = [(orders, pair.label) for pair in pairs if (orders := encode_both_orders(model_config, pair))]
    dropped_count = len(pairs) - len(dataset)
    if dropped_count:
        message = f"{dropped_count} of {len(pairs)} pairs are longer than {model_config.context_tokens} tokens"
        if not dataset:
            raise InputError(f"{message}, so there is nothing to train on; see `agent.context_tokens`")
        logger.warning(f"{message} and are dropped")

    with (
        open_trainer(initial_model, output_directory, settings) as trainer,
        open_training_loop("preference", trainer, output_directory, settings) as loop,
    ):
        for step in loop.iterate_steps():
            batch = [
                dataset[index] for index in get_batch_indices(settings.seed, step, settings.batch_size, len(dataset))
            ]
            samples = []
            for orders, winner in batch:
                labels = (FIRST_WINS, SECOND_WINS) if winner == "a" else (SECOND_WINS, FIRST_WINS)
                for token_ids, label in zip(orders, labels, strict=True):
                    samples.append(TrainingSample(_append_label(token_ids, label), 1 / (2 * len(batch))))
            metrics = trainer.step(samples, compute_learning_rate(step, settings), Objective())
            loop.finish_step(metrics | {"dropped_rows": dropped_count})


def encode_both_orders(model_config: ModelConfig, pair: Pair) -> list[list[int]] | None:
    """Return the token ids of (a, b) and (b, a), or None if they exceed the context length.

    They are never truncated, since that could remove the difference between the replies.
    """
    context = [
        {"role": message["role"], "content": message["content"]}
        for message in pair.messages
        if message["role"] != "tool" and message["content"]
    ]
    # Text cannot encode to an end-of-turn token, but chat templates drop what precedes `</think>`, so it is escaped.
    reply_a, reply_b = (
        {"role": "assistant", "content": text.replace("</think>", "< /think>")} for text in (pair.a, pair.b)
    )
    orders = [
        model_config.chat.render_prompt([*context, first, _SEPARATOR_MESSAGE, second, _FINAL_MESSAGE], [])
        for first, second in ((reply_a, reply_b), (reply_b, reply_a))
    ]
    return orders if max(map(len, orders)) <= model_config.context_tokens else None


def _append_label(token_ids: Sequence[int], label: int) -> TokenSequence:
    """The value head has one output per reply, and their softmax is sigmoid(Δ), so `label` acts as the next token."""
    return TokenSequence([*token_ids, label], [len(token_ids)])
