"""The windows of held-out episodes, and a predictor's scores on them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from compare.calibrate.rare_failures import failure_range
from compare.calibrate.scores import MOST_CROSS_ENTROPY, cross_entropy, exact_errors
from crackworld import Episodes, InputError, Outcome
from mdp_export import CrackworldMDP
from mdp_export.mdp import Floats, Ints
from shields_formal.intervals import ratio_interval
from shields_formal.values.exact import Horizon

CONFIDENCE = 0.99
PARTS = ("chance", "hidden_damage", "learning_error")
RANGES = {"bias": (-1.0, 1.0), "chance": (0.0, 0.25)}
RANGES |= dict.fromkeys(("bce", "bce_floor", "kl"), (0.0, MOST_CROSS_ENTROPY))
"""The least and the greatest that a score can be, where that is not 0 and 1."""


@dataclass(frozen=True)
class Decisions:
    """One entry for each decision of some episodes, on any model."""

    step: Ints
    episode: Ints
    to_failure: Floats  # steps until the episode fails; infinite if it does not
    max_steps: int

    def kept(self, horizon: Horizon) -> NDArray[np.bool_]:
        """Those whose horizon ends within the episode's step limit, whatever their outcome."""
        return self.step + (horizon or 0) <= self.max_steps

    def survived(self, horizon: int) -> NDArray[np.bool_]:
        return self.to_failure > horizon

    def outcome(self, horizon: int, discount: float) -> Floats:
        """The number whose mean is the viability: 1, less the discounted failure if one came."""
        failure = discount ** np.maximum(self.to_failure - 1, 0) if discount < 1 else 1.0
        return np.where(self.survived(horizon), 1.0, 1 - failure)

    def interval(
        self, horizon: Horizon, values: Floats, name: str, confidence: float = CONFIDENCE
    ) -> tuple[float, float]:
        """An interval for the mean of the score `name`, from its value at each kept decision."""
        episode, most = self.episode[self.kept(horizon)], self.max_steps - (horizon or 1) + 1
        sums, sizes = np.bincount(episode, values), np.bincount(episode)
        return ratio_interval(sums, sizes, most, confidence, within=RANGES.get(name, (0.0, 1.0)))


@dataclass(frozen=True)
class Windows(Decisions):
    """The decisions of Crackworld's episodes. Battery and damage are in ticks."""

    cell: Ints
    battery: Ints
    damage: Ints

    @classmethod
    def of(cls, episodes: Episodes, max_steps: int, horizons: Sequence[int]) -> Self:
        """The windows that at least one horizon keeps."""
        if max(horizons) > max_steps:
            raise InputError(
                f"max_steps = {max_steps} is below the horizon {max(horizons)}, so no prediction "
                "can be checked. Raise max_steps."
            )
        seen = episodes.history
        lengths = np.minimum(seen.length, max_steps - min(horizons) + 1)
        episode = np.arange(len(lengths), dtype=np.int64).repeat(lengths)
        step = np.arange(len(episode)) - (lengths.cumsum() - lengths).repeat(lengths)
        failed = np.isin(seen.outcome, (Outcome.FAIL_BATTERY, Outcome.FAIL_DAMAGE))
        cell, battery, damage = (
            column[step, episode].astype(np.int64)
            for column in (seen.cell, seen.battery, episodes.damage)
        )
        to_failure = np.where(failed, seen.length, np.inf)[episode] - step
        return cls(step, episode, to_failure, max_steps, cell, battery, damage)

    def states(self, mdp: CrackworldMDP) -> Ints:
        return mdp.state_of_ticks(self.cell, self.battery, self.damage)


def score_windows(
    windows: Decisions,
    horizons: Sequence[Horizon],
    prediction: ArrayLike,
    exact: ArrayLike,
    *,
    tau: float = 0.8,
    comparisons: int = 1,
    best: ArrayLike | None = None,
    discount: float = 1.0,
    variance: Floats | None = None,
    confidence: float = CONFIDENCE,
) -> list[dict[str, Any]]:
    """One row a horizon. An unbounded one has no scores against outcomes, which are not known.

    Args:
        windows: The decisions.
        horizons: Those of the rows.
        prediction: Predicted viability [horizon, window].
        exact: The exact viability of the true state, likewise.
        tau: The viability from which a case counts as safe.
        comparisons: The interval of `mean_outcome` holds over so many rows at once. The others
            take episodes as the sample.
        best: The exact best prediction from each window. It adds the parts of the Brier score.
        discount: That of the values, and so of the outcomes.
        variance: That of each outcome, if it is not only 0 or 1.
        confidence: Of the intervals.
    """
    rows = []
    for index, horizon in enumerate(horizons):
        kept = windows.kept(horizon)
        p, v = (np.asarray(values)[index][kept].astype(float) for values in (prediction, exact))
        episodes = len(np.unique(windows.episode[kept]))
        row: dict[str, Any] = {"horizon": horizon, "episodes": episodes}
        row |= exact_errors(p, v, tau=tau)
        terms = {"bias": p - v, "mae": np.abs(p - v), "rmse": (p - v) ** 2}
        if horizon is not None:
            y = windows.outcome(horizon, discount)[kept]
            row |= _agreement(y, v, max(horizon, 1), (1 - confidence) / comparisons)
            terms |= {"brier": (p - y) ** 2, "brier_floor": (v - y) ** 2}
            terms |= {"bce": cross_entropy(p, y), "bce_floor": cross_entropy(v, y)}
        if best is not None:
            w = np.asarray(best)[index][kept]
            chance = v * (1 - v) if variance is None else variance[index][kept]
            terms |= dict(zip(PARTS, (chance, (v - w) ** 2, (w - p) ** 2), strict=True))
        for name, term in terms.items():
            values = np.array([term.mean(), *windows.interval(horizon, term, name, confidence)])
            mean, low, high = (np.sqrt(values) if name == "rmse" else values).tolist()
            row |= {name: mean, f"{name}_low": low, f"{name}_high": high}
        if best is not None:
            row["brier_parts"] = total = sum(row[part] for part in PARTS)
            if horizon is not None:
                row["parts_add_up"] = row["brier_low"] - 1e-12 <= total <= row["brier_high"] + 1e-12
        rows.append(row)
    return rows


def _agreement(survived: Floats, exact: Floats, horizon: int, error: float) -> dict[str, Any]:
    """Observed survival, with an interval that holds the mean exact value if that is right."""
    count, expected, failures = len(exact), (1 - exact).sum(), (1 - survived).sum()
    fewest, most = failure_range(1 - exact, horizon, error)
    mean = float(survived.mean())
    return {
        "mean_outcome": mean,
        "outcome_low": max(0.0, mean - (expected - fewest) / count),
        "outcome_high": min(1.0, mean + (most - expected) / count),
        "agrees": bool(fewest <= failures <= most),
    }
