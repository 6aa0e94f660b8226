"""Sampling with torch operations. `kernels.sampling` does the same in two kernels."""

import numpy as np
import torch
from torch import Tensor

from searchtune.inference.batch import Batch


def sample_tokens(logits: Tensor, batch: Batch) -> Tensor:
    """Return [samples, 2] in fp32: an id, sampled by inverting the cumulative distribution, and its log-probability."""
    outputs = logits.new_empty(len(batch.logit_indices), 2, dtype=torch.float32)
    for temperature in np.unique(batch.temperatures).tolist():
        samples = np.flatnonzero(batch.temperatures == temperature)
        # Rollouts that are still equal share a row of logits.
        distinct, rows = (
            torch.from_numpy(indices).to(logits.device)
            for indices in np.unique(batch.logit_indices[samples], return_inverse=True)
        )
        scaled = (logits if len(distinct) == len(logits) else logits[distinct]).float()
        probabilities = (scaled if temperature in (0, 1) else scaled / temperature).softmax(dim=-1)
        if temperature == 0:
            token_ids = probabilities.max(dim=-1).indices[rows]
        else:
            cumulative = probabilities.cumsum(dim=-1)
            targets = torch.from_numpy(batch.uniforms[samples]).to(logits.device) * cumulative[rows, -1]
            token_ids = torch.searchsorted(cumulative[rows], targets[:, None], right=True)[:, 0]
            token_ids.clamp_(max=logits.shape[1] - 1)  # reached only with NaN, which the engine reports
        outputs[torch.from_numpy(samples)] = torch.stack(
            (token_ids.float(), probabilities[rows, token_ids].log()), dim=1
        )
    return outputs
