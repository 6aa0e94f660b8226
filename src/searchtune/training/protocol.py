"""The trainer interface, local or hosted. SFT and RL differ only in the loss weight that they give each token."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

import numpy as np

from searchtune.models.config import ModelConfig
from searchtune.settings.training import LossSettings
from searchtune.types import Row, TokenSequence

ADAM_BETAS = (0.9, 0.95)
ADAM_EPSILON = 1e-8


@dataclass(frozen=True)
class TrainingSample:
    """The loss is -Σ weight · importance ratio if `tokens` has sampler logprobs, and -Σ weight · logprob otherwise."""

    tokens: TokenSequence
    weight: float | Sequence[float]
    """One weight for all completion tokens, or one per token."""
    kl_weight: float = 0.0
    reference_logprobs: Sequence[float] = ()
    """The reference policy's logprob per completion token. Required if `kl_weight` is nonzero."""
    teacher_name: str | None = None
    teacher_weight: float = 0.0
    """Weight of the exact KL from that one of `Objective.teachers`, at each completion token."""

    @property
    def has_nonzero_weight(self) -> bool:
        return bool(self.tokens.completion_indices and (np.any(self.weight) or self.kl_weight or self.teacher_weight))


@dataclass(frozen=True)
class Objective:
    temperature: float = 1.0
    loss: LossSettings = LossSettings()  # noqa: RUF009 (frozen)
    teachers: Mapping[str, "LogprobScorer"] = field(default_factory=dict)
    """Frozen local trainers by name, for the exact KL."""


class LogprobScorer(Protocol):
    def compute_logprobs(self, sequences: Sequence[TokenSequence], temperature: float, /) -> list[list[float]]:
        """Return the logprobs of each sequence's completion tokens."""


class Trainer(LogprobScorer, Protocol):
    @property
    def model_config(self) -> ModelConfig: ...

    @property
    def update_count(self) -> int:
        """Incremented whenever the weights change."""

    def step(self, samples: Sequence[TrainingSample], learning_rate: float, objective: Objective) -> Row:
        """Run one optimizer step and return its metrics. A non-finite gradient leaves the weights unchanged."""

    def save_checkpoint(self, directory: Path, include_optimizer: bool = True) -> None: ...

    def restore_checkpoint(self, directory: Path) -> None:
        """Load the weights and the optimizer state of one of this run's checkpoints. Without a state, reset it."""

    def load_optimizer_state(self, checkpoint_directory: Path) -> None:
        """`checkpoint_directory` must be the checkpoint that the weights were loaded from."""

    def delete_remote_checkpoint(self, checkpoint_directory: Path) -> None:
        """Delete the checkpoint's data that is stored outside `checkpoint_directory`."""
