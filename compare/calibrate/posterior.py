"""The exact posterior over hidden damage, given a window of observations and actions."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from crackworld import History, InputError, Outcome, Tile
from crackworld.rules import WAIT, Dynamics
from crackworld.support.jit import inner, kernel
from crackworld.support.lanes import DOUBLES, counting, load, spread, store, total
from mdp_export import CrackworldMDP
from mdp_export.gridworld.model import ENDINGS
from mdp_export.mdp import Floats, Ints
from shields_formal.values.forward import Walk, pushed
from shields_formal.values.sweeps import Sweeps

FURTHER_STEPS, WORTH_FOLLOWING = 200, 3e-5
VANISHING = 1e-40
"""Smaller probabilities are dropped, before they reach the slow subnormal numbers."""


class Seen(NamedTuple):
    """The part of a `History` that windows show."""

    cell: NDArray[np.int32]
    battery: NDArray[np.int32]
    action: NDArray[np.int8]


class Flow:
    """Where a policy that sees no damage takes the agent, over all steps of an episode.

    A row of `policy` may sum to less than 1, and the rest then leaves the count.
    `outcomes` are exact, and `visits` is the expected number of decisions in each state. The
    `horizons` and window `lengths` are those that `best_prediction` will be asked about.
    """

    def __init__(
        self,
        mdp: CrackworldMDP,
        policy: Floats,
        max_steps: int,
        horizons: Sequence[int] = (),
        lengths: Sequence[int] = (),
    ) -> None:
        self.mdp, self._last_steps = mdp, [max_steps - horizon for horizon in horizons]
        self._sweeps = Sweeps(mdp)
        self._shares = self._sweeps.shares(policy)
        if self._shares.shape[1] == mdp.n_states:
            raise InputError("The window posterior needs a policy that does not see damage.")
        wanted = {last - length for last in self._last_steps for length in lengths}
        self._visits_until: dict[int, Floats] = {}
        self._walk = walk = Walk(self._sweeps, self._shares, mdp.start_distribution(), VANISHING)
        self.visits = np.zeros(mdp.n_states)
        for step in range(max_steps):
            walk.step(self.visits)
            if step in wanted:
                self._visits_until[step] = self.visits.copy()
        self.visits[mdp.running :] = 0
        running = walk.mass[: mdp.running].sum()
        shares = np.minimum([*walk.mass[mdp.running :], running], 1).tolist()
        names = [outcome.name.lower() for outcome in (*ENDINGS, Outcome.TIMEOUT)]
        self.outcomes = dict(zip(names, shares, strict=True))

    def risk(self) -> float | None:
        """The probability of ever failing, to 1 part in 1e7, if episodes end soon enough."""
        walk, running = self._walk, self.mdp.running
        for _ in range(FURTHER_STEPS // 10 if self.outcomes["timeout"] < WORTH_FOLLOWING else 0):
            failed = float(walk.mass[running + 1 :].sum())
            if walk.mass[:running].sum() <= 1e-7 * failed:
                return min(1.0, failed)
            for _ in range(10):
                walk.step()
        return None

    def best_prediction(
        self,
        history: History | Seen,
        step: ArrayLike,
        episode: ArrayLike,
        values: Floats,
        length: int,
    ) -> Floats:
        """E[values | window] as [horizon, window], for `values[horizon, state]`.

        A window is the last `length` observations up to `step`, each with the action that led to
        it. It does not show the time, so its prior is the occupancy at its first observation,
        summed over all times at which the horizon keeps it. Where that horizon drops the window,
        the entry means nothing.
        """
        mdp = self.mdp
        last, episode = np.asarray(step, np.int64), np.asarray(episode, np.int64)
        first = np.maximum(last - length + 1, 0)
        # A window that shows the episode's start has the action -1, and its damage is known.
        arrival = np.where(first > 0, history.action[first - 1, episode], -1)
        first_row, last_row = (
            mdp.state_of_ticks(history.cell[t, episode], history.battery[t, episode], 0)
            for t in (first, last)
        )
        result = np.empty((len(values), len(last)))
        room = np.zeros((len(values) + 1, mdp.rules.damage_max + DOUBLES))  # 0 past the last damage
        for action in np.unique(arrival).tolist():
            chosen = np.flatnonzero(arrival == action)
            chosen = chosen[first_row[chosen].argsort()]  # for locality
            _expect(
                mdp.rules, history.cell, history.battery, history.action, chosen, episode,
                first, last, first_row, last_row, self._prior(action, length),
                np.ascontiguousarray(values, np.float64), room, result,
            )  # fmt: skip
        return result

    def _prior(self, action: int, length: int) -> Floats:
        """[horizon, state]: the expected number of kept windows that begin with this arrival."""
        prior = np.zeros((len(self._last_steps), self.mdp.n_states))
        if action < 0:
            prior[:] = self.mdp.start_distribution()
            return prior
        shares = self._shares * (np.arange(self.mdp.n_actions) == action)[:, None]
        for row, last in zip(prior, self._last_steps, strict=True):
            if last >= length:
                row[:] = pushed(self._sweeps, self._visits_until[last - length], shares)
        return prior


@kernel
def step_likelihood(
    rules: Dynamics, cell: int, battery: int, action: int, there: int, after: int
) -> tuple[float, float]:
    """The probability of an observed step if the agent holds its course, and if it slips."""
    tile = rules.tile[there]
    held = 1.0 * (
        rules.move[cell, action] == there and rules.next_battery[tile, 0, battery] == after
    )
    if action == WAIT:
        return held, held
    slipped = 0.0
    for k in range(rules.slip_count[cell]):
        if rules.slip[cell, k] == there and rules.next_battery[tile, 1, battery] == after:
            slipped += 1 / rules.slip_count[cell]
    return held, slipped


@inner
def _expect(
    rules: Dynamics,
    cell: NDArray[np.int32],
    battery: NDArray[np.int32],
    action: NDArray[np.int8],
    chosen: Ints,
    episode: Ints,
    first: Ints,
    last: Ints,
    first_row: Ints,
    last_row: Ints,
    prior: Floats,
    values: Floats,
    beliefs: Floats,
    result: Floats,
) -> None:
    """Filter each chosen window along the damage axis. The policy's own odds cancel out."""
    width = rules.damage_max
    moved = beliefs[-1]
    for i in chosen:
        e = episode[i]
        for h in range(len(prior)):
            for d in range(0, width, DOUBLES):
                store(beliefs[h], d, DOUBLES, load(prior[h], first_row[i] + d, width - d))
        for t in range(first[i], last[i]):
            there = cell[t + 1, e]
            held, slipped = step_likelihood(
                rules, cell[t, e], battery[t, e], action[t, e], there, battery[t + 1, e]
            )
            slope, tile = (slipped - held) / width, rules.tile[there]
            for h in range(len(prior)):
                belief = beliefs[h]
                for d in range(0, width, DOUBLES):
                    likelihood = held + slope * (counting() + d)
                    store(belief, d, DOUBLES, load(belief, d, DOUBLES) * likelihood)
                if tile == Tile.MUD or tile == Tile.REPAIR:
                    moved[:] = 0.0  # its last entry takes the damage failures, which did not occur
                    for d in range(width):
                        moved[rules.next_damage[tile, d]] += belief[d]
                    for d in range(width):
                        belief[d] = moved[d]
        for h in range(len(prior)):
            mass = weighted = spread(0.0)
            for d in range(0, width, DOUBLES):
                mass += load(beliefs[h], d, DOUBLES)
                weighted += load(beliefs[h], d, DOUBLES) * load(
                    values[h], last_row[i] + d, width - d
                )
            result[h, i] = total(weighted) / total(mass)
