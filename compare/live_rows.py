"""Learned controllers, simulated, as rows of the report's tables."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import betaincinv

from crackworld import Controller, Outcome, World, simulate
from shields_formal.intervals import proportion_interval, ratio_interval
from shields_learned import Learned, LiveController, Rule, SetpointController, named_rule

Row = dict[str, Any]
Tally = dict[str, NDArray[Any]]
"""By episode: its `outcome` and, for a shield, its `decisions`, `fallback` and `blocked` steps."""

DESCRIPTIONS = {
    "none": "The planner alone.",
    "mh-hard": "The paper's hard shield, on the least of several horizons.",
    "mh-soft": "The paper's soft shield, which trades return against predicted risk.",
    "sh30-hard": "The hard shield, with a predictor for 30 steps only.",
    "mh-hard-next": "The hard shield, judging the window one step ahead.",
    "mh-hard-path": "The hard shield, judging the mean of four windows along each rollout.",
    "mh-hard-matched": "The hard shield, imagining that it also plays the later steps.",
    "mh-hard-quantile": "The hard shield, on a low quantile of the rollouts.",
    "mh-hard-exact-targets": "The hard shield, with a predictor trained further on exact values.",
    "mh-hard-isotonic": "The hard shield, with isotonic recalibration on observed survival.",
    "setpoint": "The planner, sent to the nearest charger it has seen below battery 0.3.",
    "memory": "Learned action values over a memory of the current episode.",
    "explorer": "The same memory with nothing learned: it goes to the nearest unseen cell.",
    "uniform": "A uniform random walk.",
}


def tally(outcome: NDArray[np.int8], controller: Controller) -> Tally:
    """What a finished batch of episodes adds to a row."""
    steps = ("decisions", "fallback", "blocked") if isinstance(controller, LiveController) else ()
    return {"outcome": outcome} | {name: getattr(controller, name) for name in steps}


def live_tally(
    learned: Learned, world: World, name: str, episodes: int, seed: int, rule: Rule | None = None
) -> Tally:
    """Simulate the controller `name`, or `rule` if one is given."""
    controller: LiveController
    if name == "setpoint":
        controller = SetpointController(learned, world, episodes, seed)
    else:
        rule = rule or named_rule(name, learned.settings)
        controller = LiveController(learned, world, rule, episodes, seed)
    return tally(simulate(world, controller, episodes, seed).history.outcome, controller)


def live_row(
    learned: Learned, world: World, name: str, episodes: int, seed: int, rule: Rule | None = None
) -> Row:
    """A learned controller's outcomes and rates, with 95% intervals."""
    return pooled_row(name, [live_tally(learned, world, name, episodes, seed, rule)])


def interval_over_maps(rates: ArrayLike) -> tuple[float, float]:
    """A 95% interval for the mean of a rate from 0 to 1, given its value on independent maps.

    Failure is often confined to a few maps, which a sample can miss, and Student's interval then
    covers far too seldom. This is Gaffke's: each end adds one map at its extreme, and is a quantile
    of the mean under uniform Dirichlet weights, here taken from the beta law with the same mean
    and variance. For rates of only 0 and 1 it is the Clopper-Pearson interval.
    """

    def end(extreme: float, level: float) -> float:
        values = np.append(rates, extreme)
        mean, variance = values.mean(), values.var() / (len(values) + 1)
        if variance < 1e-24:
            return extreme
        size = mean * (1 - mean) / variance - 1
        return float(betaincinv(mean * size, (1 - mean) * size, level))

    return end(0.0, 0.025), end(1.0, 0.975)


def pooled_row(name: str, tallies: Sequence[Mapping[str, Any]], *, by_map: bool = False) -> Row:
    """One row for all the episodes, which must be independent.

    With `by_map`, each tally is a batch of equal size on one random map, and the intervals treat
    only the maps as independent.
    """
    all_ = {key: np.concatenate([one[key] for one in tallies]) for key in tallies[0]}
    events = {ending.name.lower(): all_["outcome"] == ending for ending in list(Outcome)[1:]}
    events["risk_within_steps"] = events["fail_battery"] | events["fail_damage"]
    total = len(all_["outcome"])
    row: Row = {"controller": name, "guarantee": "none", "description": DESCRIPTIONS.get(name, "")}
    row |= {"episodes": total} | {key: float(event.mean()) for key, event in events.items()}

    def units(values: NDArray[Any]) -> NDArray[Any]:
        return np.asarray(values.reshape(len(tallies) if by_map else total, -1).sum(axis=1))

    intervals = {}
    for key, event in events.items():
        if by_map:
            intervals[key] = list(interval_over_maps(units(event) * len(tallies) / total))
        else:
            intervals[key] = list(proportion_interval(int(event.sum()), total))
    rates = dict.fromkeys(("fallback_rate", "hopeless_rate", "allowed_ratio"))
    if "decisions" in all_:
        decisions, fallback = units(all_["decisions"]), units(all_["fallback"])
        counts = np.array([fallback, fallback, decisions - units(all_["blocked"])])
        intervals |= dict(zip(rates, ratio_interval(counts, decisions).T.tolist(), strict=True))
        rates = dict(zip(rates, (counts.sum(axis=1) / decisions.sum()).tolist(), strict=True))
    methods = dict.fromkeys(intervals, "simulated")
    intervals = {key: pair for key, pair in intervals.items() if pair[0] < pair[1]}
    return row | rates | {"methods": methods, "intervals": intervals}
