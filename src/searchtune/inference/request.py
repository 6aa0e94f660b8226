"""A sampling request, from its arrival to its completion."""

from collections import deque
from collections.abc import Set
from random import Random

import numpy as np
from numpy.typing import NDArray

from searchtune.types import SampleRequest

_BELOW_ONE = 1 - 2**-23


class Request:
    """The nth token is always sampled with the nth uniform number. A draft only lets one pass give the logits of
    several positions, and is accepted as far as the samples agree with it, so it cannot change the result."""

    def __init__(self, parameters: SampleRequest) -> None:
        self.parameters = parameters
        self.prompt_length = len(parameters.prompt)
        # The scheduler's tables hold these while the request runs.
        self.token_ids = np.array(parameters.prompt, np.int64)
        self.logprobs: NDArray[np.float32] = np.zeros(self.prompt_length, np.float32)
        self.row = -1
        self.draft_token_ids: list[int] = []
        self.streamed_ids: list[int] = []
        self._drafts = deque(parameters.draft_token_ids)
        self._expected_ids: list[int] = []

    @property
    def trigger_ids(self) -> list[int]:
        """The ids that start a draft. Its first id often merges with the preceding text, so its second counts too."""
        return self._drafts[0][:2] if self._drafts else []

    @property
    def observes_every_token(self) -> bool:
        return bool(self._expected_ids or self.parameters.on_token_ids)

    def generate_uniforms(self, count: int) -> NDArray[np.float64]:
        """The first `count` values of `Random(seed).random()`, to 32 bits."""
        words = np.frombuffer(Random(self.parameters.seed).randbytes(8 * count), "<u4")
        return np.minimum(words[::2] / 2**32, _BELOW_ONE)

    def match_draft(self, token_id: int) -> bool:
        """Advance through the drafts, and return whether `token_id` was the expected one."""
        if self._expected_ids[:1] == [token_id]:
            self._expected_ids = self._expected_ids[1:]
            if not self._expected_ids:
                self._drafts.rotate(-1)
            return True
        is_trigger = token_id in self.trigger_ids
        self._expected_ids = self._drafts[0][self._drafts[0].index(token_id) + 1 :] if is_trigger else []
        return False

    def update_draft(self, max_length: int, stop_ids: Set[int]) -> None:
        self.draft_token_ids = [token_id for token_id in self._expected_ids[:max_length] if token_id not in stop_ids]
