"""Means and 95% confidence intervals."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from math import hypot, sqrt
from statistics import NormalDist, fmean, stdev, variance

Z_CRITICAL = NormalDist().inv_cdf(0.975)
# Fisher's expansion of the t distribution's 0.975 quantile, in powers of 1 / degrees of freedom. It is within 0.13% of
# scipy.special.stdtrit, whose import would add 0.44 s to the 0.45 s start-up of `eval` and `report`.
_T_EXPANSION_COEFFICIENTS = (Z_CRITICAL, 2.3723, 2.8225, 2.5558, 1.5895)
_T_CRITICAL_BY_SAMPLE_SIZE = {2: 12.7062, 3: 4.3027}  # where the expansion is inaccurate


def compute_mean(values: Iterable[float | None]) -> float | None:
    """The mean, ignoring None. None if no value remains."""
    numbers = [value for value in values if value is not None]
    return fmean(numbers) if numbers else None


def compute_wilson_interval(successes: float, count: float) -> tuple[float, float]:
    z_squared = Z_CRITICAL**2
    center = (successes + z_squared / 2) / (count + z_squared)
    margin = Z_CRITICAL * sqrt(max(0, successes * (count - successes)) / count + z_squared / 4) / (count + z_squared)
    return max(0.0, center - margin), min(1.0, center + margin)


def compute_paired_interval(differences: Sequence[float]) -> tuple[float, float]:
    """The Agresti-Min interval for paired differences of -1, 0 or 1. It does not collapse when few pairs differ."""
    gains = differences.count(1) + 0.5
    losses = differences.count(-1) + 0.5
    count = len(differences) + 2
    center = (gains - losses) / count
    margin = Z_CRITICAL * sqrt(gains + losses - (gains - losses) ** 2 / count) / count
    return max(-1.0, center - margin), min(1.0, center + margin)


def compute_mean_interval(values: Sequence[float]) -> tuple[float, float] | None:
    """Student's t interval. None for fewer than two values."""
    if len(values) < 2:
        return None
    margin = _compute_t_critical(len(values)) * stdev(values) / sqrt(len(values))
    return fmean(values) - margin, fmean(values) + margin


def compute_seed_interval(
    seed_values: Sequence[float], lower_margin: float, upper_margin: float
) -> tuple[float, float]:
    """An interval for the mean over seeds: their t margin, added in quadrature to the margins from task sampling.

    It is conservative, because the variance between seeds includes some of the variance between tasks."""
    center = fmean(seed_values)
    seed_interval = compute_mean_interval(seed_values)
    seed_margin = seed_interval[1] - center if seed_interval else 0.0
    return center - hypot(seed_margin, lower_margin), center + hypot(seed_margin, upper_margin)


def compute_difference_margin(before: Sequence[float], after: Sequence[float]) -> float:
    """The half-width of Welch's interval for a difference of means, with the smaller sample's degrees of freedom."""
    standard_error = sqrt(variance(before) / len(before) + variance(after) / len(after))
    return _compute_t_critical(min(len(before), len(after))) * standard_error


def compute_bounded_interval(values: Sequence[float], minimum: float, maximum: float) -> tuple[float, float]:
    """A t interval with both bounds as pseudo-observations, so that a few equal values do not give zero width."""
    lower, upper = compute_mean_interval([*values, minimum, maximum]) or (minimum, maximum)
    return max(minimum, lower), min(maximum, upper)


def compute_clustered_interval(scores: Sequence[float], clusters: Sequence[str]) -> tuple[float, float]:
    """The Wilson interval at the effective sample size, for scores in [0, 1] that are correlated within a cluster."""
    rate = fmean(scores)
    residuals = defaultdict[str, float](float)
    for score, cluster in zip(scores, clusters, strict=True):
        residuals[cluster] += score - rate
    rate_variance = sum(residual**2 for residual in residuals.values()) / len(scores) ** 2
    effective_size = min(len(scores), rate * (1 - rate) / rate_variance) if rate_variance > 1e-12 else len(residuals)
    return compute_wilson_interval(rate * effective_size, effective_size)


def _compute_t_critical(sample_size: int) -> float:
    if sample_size in _T_CRITICAL_BY_SAMPLE_SIZE:
        return _T_CRITICAL_BY_SAMPLE_SIZE[sample_size]
    terms = (coefficient / (sample_size - 1) ** power for power, coefficient in enumerate(_T_EXPANSION_COEFFICIENTS))
    return float(sum(terms))
