"""Intervals for simulated figures. Steps of one episode are never treated as independent."""

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import special

RESAMPLES = 2000


def proportion_interval(count: int, total: int, confidence: float = 0.95) -> tuple[float, float]:
    """The Clopper-Pearson interval, which stays valid at 0 and at `total`."""
    tail = (1 - confidence) / 2
    low = special.betaincinv(count, total - count + 1, tail) if count else 0.0
    high = special.betaincinv(count + 1, total - count, 1 - tail) if count < total else 1.0
    return float(low), float(high)


def mean_interval(values: ArrayLike, confidence: float = 0.95) -> tuple[float, float]:
    """Student's interval for the mean of independent values; NaN for fewer than two."""
    sample = np.asarray(values, np.float64)
    if len(sample) < 2:
        return np.nan, np.nan
    error = sample.std(ddof=1) / np.sqrt(len(sample))
    half = special.stdtrit(len(sample) - 1, (1 + confidence) / 2) * error
    return float(sample.mean() - half), float(sample.mean() + half)


def ratio_interval(
    numerators: ArrayLike, denominators: ArrayLike, confidence: float = 0.95, seed: int = 0
) -> NDArray[np.float64]:
    """Percentile intervals [low or high, ...] of sum(numerators) / sum(denominators).

    The last axis is the episode, and whole episodes are resampled.
    """
    top, bottom = np.asarray(numerators, np.float64), np.asarray(denominators, np.float64)
    episodes, rng = len(bottom), np.random.default_rng(seed)
    ratios = np.empty((RESAMPLES, *top.shape[:-1]))
    with np.errstate(invalid="ignore"):
        for ratio in range(RESAMPLES):
            copies = np.bincount(rng.integers(episodes, size=episodes), minlength=episodes)
            ratios[ratio] = (top * copies).sum(axis=-1) / (bottom * copies).sum()
    tail = (1 - confidence) / 2
    return np.asarray(np.nanquantile(ratios, [tail, 1 - tail], axis=0))
