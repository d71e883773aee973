"""How much the choice at each observation moves the outcome probabilities of a policy table.

By the policy gradient theorem, the derivative of P(ending) by `table[observation, action]` is the
expected sum, over an episode's visits to the observation, of Q: the probability of that ending
after that action. Visits are simulated here, and Q comes from backward induction over the steps
left, with damage interpolated between a few levels. The result guides sampling, and is no figure.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from crackworld.maps import Tile
from crackworld.rules import SLIPS, WAIT, Dynamics, outcome_of, successors
from crackworld.simulator import simulate, table_controller
from crackworld.support.jit import inner
from crackworld.world import World

Floats = NDArray[np.float64]
Ticks = NDArray[np.int32]
Index = NDArray[np.uint32]
Values = NDArray[np.float32]
"""1 + P(ending), as [place, lane]. The 1 keeps slow subnormal numbers away.

A place is a cell and battery ticks, and a lane is a damage level and an ending."""

LEVELS = 16
ENDINGS = 3  # success and the two failures, in the order of `Outcome`; the rest is timeout
LANES = ENDINGS * LEVELS
LINE = 16  # values in a cache line
SETTLED = 0.02
"""Backward induction stops once no probability can move by more than this in the steps left."""
MOST_RECORDED_STEPS = 10_000_000


class Influence(NamedTuple):
    visits: Floats  # [cell, battery ticks]: the expected decisions there, in one episode
    gradient: Floats  # [cell, battery ticks, action, ending], for the four endings of `Outcome`


class _Grid(NamedTuple):
    """Where steps lead, with each damage tick as a mixture of two neighbouring levels."""

    after: Index  # [place, branch] -> place
    kind: Index  # [place]: its tile, twice, plus 1 unless its battery is empty
    outcome: NDArray[np.int8]  # [kind, damage] on entering such a place with that damage
    lane: Index  # [kind, damage] -> the first lane of the lower level after entering
    weight: Values  # [kind, damage]: the share of the upper level
    ticks: Index  # [level]
    slip: Values  # [lane]: the probability of slipping


def influence(world: World, table: Floats, episodes: int, seed: int) -> Influence:
    """Estimate the visits and the gradient of `table[cell, battery ticks, action]` on one map."""
    rules, steps = world.rules, world.settings.max_steps
    episodes = min(episodes, MOST_RECORDED_STEPS // steps)
    played = simulate(world, table_controller(table, episodes, seed), episodes, seed)
    seen, grid, (*shape, actions) = played.history, _grid(rules), table.shape
    shares, settled = table.reshape(-1, actions).astype(np.float32), False
    visits, sums = np.zeros(len(shares)), np.zeros((len(shares), SLIPS + 1, ENDINGS))
    room = np.ones(2 * len(shares) * LANES + LINE, np.float32)
    skip = -room.ctypes.data // room.itemsize % LINE  # so that no vector straddles two lines
    values, earlier = room[skip : skip - LINE].reshape(2, -1, LANES)
    row, longest = np.empty(LANES, np.float32), seen.length.max()
    for t in reversed(range(steps)):
        if t < longest:
            states = seen.cell[t], seen.battery[t], played.damage[t]
            _add_visits(rules, grid, values, np.flatnonzero(seen.length > t), *states, visits, sums)
        if not settled:
            before = values.copy() if t % 16 == 0 else None
            _enter(grid, values, row)
            _back_up(grid, rules.slip_count, shares, values, earlier)
            values, earlier = earlier, values
            if before is not None:
                before -= values
                settled = np.abs(before, out=before).max() * t < SETTLED
    sums[:, :WAIT] += sums[:, SLIPS:]
    gradient = np.dstack([sums[:, :actions], visits[:, None] - sums[:, :actions].sum(axis=-1)])
    return Influence(
        visits.reshape(shape) / episodes, gradient.reshape(*table.shape, -1) / episodes
    )


def _grid(rules: Dynamics) -> _Grid:
    top, batteries = rules.damage_max, rules.battery_max + 1
    ticks = np.linspace(0, top - 1, LEVELS).round().astype(np.uint32)
    level = np.interp(rules.next_damage.repeat(2, axis=0), ticks, np.arange(LEVELS))
    below = np.minimum(level.astype(np.uint32), LEVELS - 2)
    grid = _Grid(
        after=successors(rules),
        kind=(2 * rules.tile[:, None] + (np.arange(batteries) > 0)).astype(np.uint32).ravel(),
        outcome=np.zeros(level.shape, np.int8),
        lane=below * ENDINGS,
        weight=(level - below).astype(np.float32),
        ticks=ticks,
        slip=(ticks / top).repeat(ENDINGS).astype(np.float32),
    )
    _fill_outcomes(rules, grid.outcome)
    return grid


@inner
def _fill_outcomes(rules: Dynamics, outcome: NDArray[np.int8]) -> None:
    top = rules.damage_max
    for kind in range(len(outcome)):
        for damage in range(top + 1):
            worn = rules.next_damage[kind // 2, damage]
            outcome[kind, damage] = outcome_of(kind // 2, kind % 2, worn, top)


@inner
def _entered(grid: _Grid, values: Values, place: int, damage: int) -> tuple[np.float32, ...]:
    """1 + P(ending) on entering a place: after the battery has changed, and before the damage."""
    f32, u64, kind = np.float32, np.uint64, grid.kind[place]
    outcome = grid.outcome[kind, damage]
    if outcome:
        return f32(1 + (outcome == 1)), f32(1 + (outcome == 2)), f32(1 + (outcome == 3))
    lane, weight, v = u64(grid.lane[kind, damage]), grid.weight[kind, damage], values[place]
    a, b, c = v[lane], v[lane + u64(1)], v[lane + u64(2)]
    d, e, f = v[lane + u64(3)], v[lane + u64(4)], v[lane + u64(5)]
    return a + weight * (d - a), b + weight * (e - b), c + weight * (f - c)


@inner
def _enter(grid: _Grid, values: Values, row: Values) -> None:
    """Turn the values of being at each place into those of entering it."""
    for place in range(np.uint64(len(values))):
        if grid.kind[place] not in (2 * Tile.NORMAL.value + 1, 2 * Tile.CHARGER.value + 1):
            for level in range(LEVELS):
                at = ENDINGS * level
                row[at], row[at + 1], row[at + 2] = _entered(grid, values, place, grid.ticks[level])
            for lane in range(LANES):
                values[place, lane] = row[lane]


@inner
def _back_up(grid: _Grid, slips: Ticks, table: Values, entering: Values, values: Values) -> None:
    """One step of backward induction, where each cell has its number of `slips`.

    Every successor is named, so that one vector loop adds them all.
    """
    batteries, slip, after = len(values) // len(slips), grid.slip, grid.after
    for cell in range(len(slips)):
        count = slips[cell]
        f1, f2, f3 = np.float32(count > 1), np.float32(count > 2), np.float32(count > 3)
        for place in range(np.uint64(cell * batteries + 1), np.uint64((cell + 1) * batteries)):
            shares, out, to = table[place], values[place], after[place]
            up, down, left, right = shares[0], shares[1], shares[2], shares[3]
            moving, stay = up + down + left + right, entering[to[WAIT]]
            waiting, each = np.float32(1) - moving, moving / np.float32(count)
            h0, h1, h2, h3 = entering[to[0]], entering[to[1]], entering[to[2]], entering[to[3]]
            z0, z1, z2, z3 = entering[to[5]], entering[to[6]], entering[to[7]], entering[to[8]]
            for i in range(LANES):
                held = up * h0[i] + down * h1[i] + left * h2[i] + right * h3[i]
                slipped = each * (z0[i] + f1 * z1[i] + f2 * z2[i] + f3 * z3[i])
                out[i] = waiting * stay[i] + held + slip[i] * (slipped - held)


@inner
def _add_visits(
    rules: Dynamics, grid: _Grid, values: Values, alive: NDArray[np.intp], cells: Ticks,
    batteries: Ticks, damages: Ticks, visits: Floats, sums: Floats,
) -> None:  # fmt: skip
    """Count one step's states, and add their Q, given the `values` of the next step.

    `sums[place]` has each action where it holds its course, and then the slips, which moves share.
    """
    for e in alive:
        place = np.uint64(cells[e] * (rules.battery_max + 1) + batteries[e])
        damage, count = int(np.uint32(damages[e])), rules.slip_count[cells[e]]
        slip = damage / rules.damage_max
        visits[place] += 1
        for branch in range(SLIPS + (count if damage else 0)):
            a, b, c = _entered(grid, values, grid.after[place, branch], damage)
            share = 1 - slip if branch < WAIT else 1.0 if branch == WAIT else slip / count
            out = sums[place, min(branch, SLIPS)]
            out[0] += share * (a - 1)
            out[1] += share * (b - 1)
            out[2] += share * (c - 1)
