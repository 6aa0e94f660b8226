"""Loads a preference model from a directory or a server URL, and caches its scores."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from searchtune.models.directory import ModelDirectory
from searchtune.rewards.preference import MAX_PAIRS_PER_REQUEST, PreferenceScorer, RemotePreferenceScorer, is_http_url
from searchtune.settings.runtime import RuntimeSettings
from searchtune.types import Pair
from searchtune.utils.errors import InputError
from searchtune.utils.files import PathLike, append_rows, compute_fingerprint, recover_rows
from searchtune.utils.logging import track_progress


class PreferenceModelLoader:
    def __init__(self, model: PathLike, runtime: RuntimeSettings) -> None:
        """Validate `model` without loading weights."""
        self._runtime = runtime
        self._model: RemotePreferenceScorer | ModelDirectory
        if is_http_url(str(model)):
            self._model = RemotePreferenceScorer(str(model), runtime.request_seconds)
            self.model_fingerprint = self._model.weights
        else:
            self._model = ModelDirectory.find(model, allow_preference=True)
            if not self._model.is_preference_model:
                raise InputError(f"{model}: not a preference model; train one with `searchtune preference train`")
            self.model_fingerprint = self._model.compute_fingerprint()

    @contextmanager
    def open_model(self) -> Iterator[PreferenceScorer]:
        if isinstance(self._model, RemotePreferenceScorer):
            yield self._model
        else:
            from searchtune.training.reward_model import open_local_preference_scorer

            with open_local_preference_scorer(self._model, self._runtime) as preference:
                yield preference

    def compute_probabilities(self, pairs: Sequence[Pair]) -> list[float | None]:
        """Score `pairs`, loading the model for the duration of this call."""
        if not pairs:
            return []
        batches = _batch_pair_indices(pairs)
        scores: dict[int, float | None] = {}
        with self.open_model() as preference, track_progress("score", len(batches)) as advance:
            for indices in batches:
                scores |= zip(
                    indices, preference.compute_probabilities([pairs[index] for index in indices]), strict=True
                )
                advance()
        return [scores[index] for index in range(len(pairs))]


@dataclass(frozen=True)
class CachedPreferenceScorer:
    """Loads the model only if `cache_file` lacks a score for some pair."""

    loader: PreferenceModelLoader
    cache_file: Path

    def compute_probabilities(self, pairs: Sequence[Pair]) -> list[float | None]:
        keys = [compute_fingerprint([self.loader.model_fingerprint, pair]) for pair in pairs]
        scores = {row["key"]: row["p"] for row in recover_rows(self.cache_file)}
        if uncached := {key: pair for key, pair in zip(keys, pairs, strict=True) if key not in scores}:
            new_scores = dict(zip(uncached, self.loader.compute_probabilities(list(uncached.values())), strict=True))
            append_rows(self.cache_file, ({"key": key, "p": score} for key, score in new_scores.items()))
            scores |= new_scores
        return [scores[key] for key in keys]


def _batch_pair_indices(pairs: Sequence[Pair]) -> list[list[int]]:
    """Sort by prompt, so that a batch computes each prompt once. A pair and its swapped copy share a batch."""
    keys = [(compute_fingerprint(pair.messages), *sorted((pair.a, pair.b))) for pair in pairs]
    batches: list[list[int]] = [[]]
    for index in sorted(range(len(pairs)), key=keys.__getitem__):
        if len(batches[-1]) >= MAX_PAIRS_PER_REQUEST // 2 and keys[index] != keys[batches[-1][-1]]:
            batches.append([])
        batches[-1].append(index)
    return batches
