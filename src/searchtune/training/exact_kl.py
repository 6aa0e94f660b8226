"""The reverse KL divergence from a teacher over the whole vocabulary, and its gradient."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from searchtune.models.causal_lm import CausalLM


@dataclass(frozen=True)
class TeacherRows:
    """One teacher's inputs to the loss of a micro-batch, with a row per node that predicts a completion token."""

    causal_lm: CausalLM
    hidden_states: Tensor
    """[rows, the teacher's hidden size]"""
    weights: Tensor
    token_counts: Tensor
    """The number of the teacher's completion tokens that the row predicts."""


@torch.no_grad()
def compute_kl_gradient(
    logits: Tensor, first_row: int, teachers: Sequence[TeacherRows], temperature: float, chunk_rows: int
) -> tuple[Tensor, Tensor]:
    """Return the gradient of Σ weight · KL(student, teacher) for a block of `logits` [rows, vocabulary], and totals.

    The totals, of shape [2], are the weighted KL and the KL summed over tokens.
    """
    gradient = torch.zeros_like(logits)
    totals = logits.new_zeros(2, dtype=torch.float32)
    for teacher in teachers:
        vocabulary_size = teacher.causal_lm.vocabulary_size
        for start in range(0, len(logits), chunk_rows):
            chunk = logits[start : start + chunk_rows, :vocabulary_size]
            rows = slice(first_row + start, first_row + start + len(chunk))
            logprobs = (chunk.float() / temperature).log_softmax(dim=1)
            teacher_logits = teacher.causal_lm.compute_logits(teacher.hidden_states[rows])
            terms = (logprobs - (teacher_logits / temperature).log_softmax(dim=1)).mul_(logprobs.exp_())
            divergences = terms.sum(dim=1)
            terms.addcmul_(logprobs, divergences[:, None], value=-1)  # `logprobs` now holds probabilities
            gradient[start : start + len(chunk), :vocabulary_size] += terms.mul_(
                teacher.weights[rows, None] / temperature
            )
            totals += torch.stack((teacher.weights[rows] @ divergences, teacher.token_counts[rows] @ divergences))
    return gradient, totals
