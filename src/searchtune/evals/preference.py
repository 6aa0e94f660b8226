"""Accuracy, log loss and calibration of a preference model on labeled pairs."""

from collections import defaultdict
from collections.abc import Sequence
from math import log
from statistics import fmean

from searchtune.types import Pair, Row
from searchtune.utils.files import compute_fingerprint
from searchtune.utils.stats import compute_clustered_interval

CALIBRATION_BIN_COUNT = 5


def compute_preference_metrics(pairs: Sequence[Pair], probabilities: Sequence[float | None]) -> Row:
    """`probabilities` are P(a wins). Pairs with no winner or no probability are excluded."""
    scored = [
        (pair, p) for pair, p in zip(pairs, probabilities, strict=True) if pair.label in ("a", "b") and p is not None
    ]
    if not scored:
        return {"n": 0}
    prompt_keys = [compute_fingerprint(pair.messages) for pair, _ in scored]
    winner_probabilities = [p if pair.label == "a" else 1 - p for pair, p in scored]
    model_scores = [_score_margin(p - 0.5) for p in winner_probabilities]
    length_scores = [
        _score_margin((len(pair.a) - len(pair.b)) * (1 if pair.label == "a" else -1)) for pair, _ in scored
    ]
    bins = _compute_calibration_bins(winner_probabilities, model_scores)
    return {
        "n": len(scored),
        "accuracy": fmean(model_scores),
        "ci": compute_clustered_interval(model_scores, prompt_keys),
        "longer_wins": fmean(length_scores),
        "longer_wins_ci": compute_clustered_interval(length_scores, prompt_keys),
        "log_loss": fmean(-log(max(p, 1e-12)) for p in winner_probabilities),
        "calibration_error": sum(row["n"] * abs(row["confidence"] - row["accuracy"]) for row in bins) / len(scored),
        "calibration": bins,
    }


def _compute_calibration_bins(probabilities: Sequence[float], scores: Sequence[float]) -> list[Row]:
    bins = defaultdict(list)
    for p, score in zip(probabilities, scores, strict=True):
        confidence = max(p, 1 - p)
        index = min(CALIBRATION_BIN_COUNT - 1, int((confidence - 0.5) * 2 * CALIBRATION_BIN_COUNT))
        bins[index].append((confidence, score))
    return [
        {
            "n": len(members),
            "confidence": fmean(confidence for confidence, _ in members),
            "accuracy": fmean(score for _, score in members),
        }
        for _, members in sorted(bins.items())
    ]


def _score_margin(margin: float) -> float:
    """A tie counts as half correct."""
    return 0.5 if margin == 0 else float(margin > 0)
