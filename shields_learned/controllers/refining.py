"""Where to draw more decisions for a frozen table, and when to stop.

The table's row for an observation o is the mean of n(o) independent draws, and the live controller
is its expectation. To first order, an outcome's error is therefore a sum of independent terms, with
variance Σ s(o)² / n(o). Here s(o) is the standard deviation, over draws, of the outcome's gradient
at the action drawn. Drawing stops once each outcome is within the tolerance at 99% confidence.

The fewest draws would have n(o) in proportion to s(o). But a row would then stay small for as long
as its own draws happen to agree, which biases the table: by up to .005 on the default maps. So n(o)
follows the stake, the gradient's range over the actions, which those draws hardly affect.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from crackworld.support.jit import thread_count
from crackworld.support.rng import stream_keys
from shields_learned.controllers.draws import Draws, Totals
from shields_learned.environment import OUTCOMES, Environment
from shields_learned.frames import Indices
from shields_learned.gates import Floats

TOLERANCE = 0.005
DEVIATIONS = 2.576
"""Standard errors within which a normal error stays with probability .99."""
FIRST_DRAWS, GROWTH = 4, 32
"""A round multiplies an observation's draws by at most `GROWTH`: early stakes are rough."""
DRAWS_TO_MOVE = 10
"""It takes at least this many draws to move an outcome by the tolerance. So the error is close to
normal, and an action that is rare, yet frequent enough to matter, is seen."""
AIM = 0.93
"""A round aims at this share of the tolerance, so that the next, on new episodes, can stop."""
MOST_ROUNDS, MOST_DRAWS = 30, 50_000_000

Sample = Sequence[tuple[Environment, Indices]]
"""Tasks or fixed maps, each with the observation's number at every place of its table."""


def refine(
    decisions: Draws,
    sample: Callable[[int], Sample],
    tolerance: float,
    seed: int,
    fixed: int | None = None,
    pooled: Callable[[Floats], Floats] = np.asarray,
) -> Sequence[float | None]:
    """Draw until every rule's table is within the tolerance, and return the error of each.

    Each round judges the tables on the maps of `sample(a new seed)`. Where those stand for other
    maps, the variance is their mean, and `pooled` averages a quantity over the observations that
    play the same part on different maps.
    With a `fixed` number of draws for every observation, the errors are unknown.
    """
    decisions.draw_until(fixed or FIRST_DRAWS)
    if fixed:
        return [None] * len(decisions.totals)
    errors, unsettled = [np.inf] * len(decisions.totals), dict(enumerate(decisions.totals))
    for number, key in enumerate(stream_keys(seed, "refining", MOST_ROUNDS).tolist(), start=1):
        draws, maps = decisions.draws, sample(key)
        wanted = draws.astype(np.float64)
        for index, totals in list(unsettled.items()):
            share, squared, variance = _stakes(totals, maps, key)
            stake = np.sqrt(pooled(squared))
            # The first term keeps rates over decisions, such as the fallback rate, near the live
            # ones too, with a standard error of at most the tolerance.
            least = np.maximum(pooled(share) / (4 * tolerance), stake * DRAWS_TO_MOVE) / tolerance
            errors[index] = _error(variance, draws)
            if errors[index] <= tolerance and (draws >= least).all():
                del unsettled[index]
            else:
                # Too few draws can hide their own variance. Errors go as 1 / √draws.
                errors[index] = max(errors[index], tolerance * float((least / draws).max()) ** 0.5)
                floor = np.maximum(draws, 2 * least)
                wanted = np.maximum(wanted, _enough(variance, stake, floor, AIM * tolerance))
        wanted = np.minimum(np.ceil(wanted), GROWTH * draws)
        if not unsettled or number == MOST_ROUNDS or wanted.sum() > MOST_DRAWS:
            break
        decisions.draw_until(wanted.astype(np.int64))
    return errors


def _stakes(totals: Totals, maps: Sample, seed: int) -> tuple[Floats, Floats, Floats]:
    """By observation, as means over the maps: its share of decisions, stake², and s² by outcome."""
    table, blocked = totals.table(), totals.blocked()
    (share, squared), variance = np.zeros((2, len(table))), np.zeros((len(table), OUTCOMES))
    with ThreadPoolExecutor(thread_count()) as pool:  # a simulation may itself use `in_parallel`
        found = pool.map(lambda m: m[0].influence(table[m[1]], blocked[m[1]], seed), maps)
    for (_, index), (visits, gradient) in zip(maps, found, strict=True):
        met = visits > 0
        at, row = np.unique(index[met], return_inverse=True)  # places may look the same
        summed = np.zeros((len(at), *gradient.shape[-2:]))
        np.add.at(summed, row, gradient[met])
        summed = totals.evened(summed.swapaxes(1, 2), at).swapaxes(1, 2)
        share[at] += np.bincount(row, visits[met]) / visits.sum()
        squared[at] += np.ptp(summed, axis=1).max(axis=1) ** 2
        variance[at] += totals.variance(at, summed)
    return share / len(maps), squared / len(maps), variance / len(maps)


def _error(variance: Floats, draws: Floats | Indices) -> float:
    """How far an outcome may be off, at 99%, with these draws at each observation."""
    return DEVIATIONS * float((variance / draws[:, None]).sum(axis=0).max()) ** 0.5


def _enough(variance: Floats, stake: Floats, floor: Floats, error: float) -> Floats:
    """The fewest draws, in proportion to the stake and above the floor, that give this error."""
    draws, scale = floor, 1 / error
    while (excess := _error(variance, draws) / error) > 1:
        scale *= max(excess**2, 1.02)  # no smaller step could be enough
        draws = np.maximum(floor, scale * stake)
    return draws
