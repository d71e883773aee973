"""One step of an MDP, forwards, in the two forms of `step.py`.

In the factored form, a battery level's mass is first set aside. Each place then collects what
enters it from its neighbours, which takes fewer writes than handing it out would.
"""

from typing import NamedTuple

import numpy as np

from crackworld import Tile
from crackworld.rules import WAIT
from crackworld.support.jit import inlined, inner
from crackworld.support.lanes import (
    DOUBLES,
    any_set,
    counting,
    load,
    prefetch,
    spread,
    store,
    total,
    where,
)
from mdp_export import Transitions
from mdp_export.gridworld.model import Lattice
from mdp_export.mdp import Floats, Ints, Mask
from shields_formal.values.step import Arrival, arrival
from shields_formal.values.sweeps import Sweeps

SLIP = WAIT + 1
"""Stands for all four moves together, which slip alike."""
AHEAD = 512
"""How many states ahead memory is fetched."""


class Walk:
    """A distribution over states that moves on under a policy.

    Args:
        sweeps: The model's operators.
        shares: The policy, from `sweeps.shares`.
        mass: The distribution. The walk takes this array over, and keeps its own in `self.mass`.
        floor: A probability up to this is dropped, before it slows the arithmetic by underflowing.
    """

    def __init__(self, sweeps: Sweeps, shares: Floats, mass: Floats, floor: float = 0.0) -> None:
        self.mass, self._spare, self._floor = mass, np.zeros(len(mass)), floor
        self._sweeps, self._shares = sweeps, sweeps.fitting(shares)
        self._inflow = _inflow(sweeps.form.lattice) if sweeps.form.factored else None

    def step(self, visits: Floats | None = None) -> bool:
        """Count `mass` into `visits`, and move it on. Returns False once all of it is absorbed."""
        form, counts = self._sweeps.form, np.empty(0) if visits is None else visits
        flows = self._shares, self._floor, self.mass, counts, self._spare
        if self._inflow is not None:
            counts[form.regular :] += self.mass[form.regular : len(counts)]
            return _advance_lattice(form.lattice, self._inflow, *flows)
        self.mass, self._spare = self._spare, self.mass
        return _advance_rows(form.rows, self._sweeps.mdp.absorbing, *flows)


def pushed(sweeps: Sweeps, mass: Floats, shares: Floats) -> Floats:
    """The distribution over states one step after `mass`."""
    walk = Walk(sweeps, shares, np.array(mass, np.float64))
    walk.step()
    return walk.mass


@inner
def _advance_rows(
    t: Transitions,
    absorbing: Mask,
    shares: Floats,
    floor: float,
    mass: Floats,
    visits: Floats,
    out: Floats,
) -> bool:
    """Move `mass` into `out`, and leave zeros behind."""
    moved = False
    for state in range(len(mass)):
        here, mass[state] = mass[state], 0.0
        if len(visits) and (absorbing[state] or here > floor):
            visits[state] += here
        if absorbing[state]:
            out[state] += here
        elif here > floor:
            moved = True
            for choice in range(t.state_ptr[state], t.state_ptr[state + 1]):
                flow = here * shares[t.action[choice], state]
                if flow != 0:
                    for entry in range(t.row_ptr[choice], t.row_ptr[choice + 1]):
                        out[np.uint32(t.target[entry])] += flow * t.probability[entry]
    return moved


class _Inflow(NamedTuple):
    """The ways into each place, in groups of four moves and four slips, and room for one level.

    Only the goal can need several groups. A way that is not used starts at the goal, with no mass.
    """

    place: Ints  # [group]
    moves: Ints  # [group, way, from which place | by which action]
    slips: Ints  # [group, way]: from which place
    leaving: Floats  # [action, state in the level]
    weight: Floats  # [action, place]: what `leaving` is multiplied by
    room: Floats  # [slipped, damage]


def _inflow(lattice: Lattice) -> _Inflow:
    goal, width = lattice.places, lattice.damage_max
    used = np.arange(WAIT) < lattice.slip_count[:, None]
    # A way's number is 4 x its place + its action or slip, so `4 * goal` is one that is not used.
    ends = lattice.move[:, :WAIT].ravel(), np.where(used, lattice.slip[:, :WAIT], -1).ravel()
    sizes = np.maximum(*(np.bincount(end[end >= 0], minlength=goal + 1) for end in ends))
    groups = np.maximum(-(-sizes // 4), 1)
    ways = np.full((2, 4 * groups.sum()), 4 * goal)
    for row, end in zip(ways, ends, strict=True):
        order = np.argsort(end, kind="stable")[(end < 0).sum() :]
        rank = np.arange(len(order)) - end[order].searchsorted(end[order])
        row[4 * (groups.cumsum() - groups)[end[order]] + rank] = order
    # From the last place back, no load has to wait for the row before it to be stored.
    moves, slips = ways.reshape(2, -1, 4)[:, ::-1]
    return _Inflow(
        np.arange(goal + 1).repeat(groups)[::-1].copy(),
        np.dstack(np.divmod(moves, 4)),
        slips // 4,
        np.zeros((SLIP + 1, (goal + 1) * width + DOUBLES)),
        np.zeros((SLIP + 1, goal + 1)),
        np.zeros((2, width + DOUBLES)),
    )


@inner
def _advance_lattice(
    lattice: Lattice,
    inflow: _Inflow,
    shares: Floats,
    floor: float,
    mass: Floats,
    visits: Floats,
    charged: Floats,
) -> bool:
    """Move the running states' mass in place, which spares a third of the traffic with memory.

    From the empty battery up, mass moves only into levels that are done. The exception is what
    enters a charger, and that waits in `charged`, which is 0 before and after.
    """
    moved, by_state, size = False, shares.shape[1] == len(mass), lattice.places * lattice.damage_max
    for level in range(lattice.battery_max - 1, -1, -1):
        if not _set_aside(level * size, size, floor, mass, visits, inflow.leaving[0]):
            continue
        if by_state:
            _share_out(level * size, size, shares, inflow.leaving)
        for place in range(lattice.places):
            moves = 0.0
            for action in range(len(shares)):
                share = 1.0 if by_state else shares[action, level * lattice.places + place]
                prefetch(shares[action], (level - 1) * lattice.places + place)
                inflow.weight[action, place], moves = share, moves + share * (action != WAIT)
            inflow.weight[SLIP, place] = (1.0 if by_state else moves) / lattice.slip_count[place]
        _collect(lattice, inflow, lattice.battery_max - level, int(by_state), mass, charged)
        moved = True
    for place in range(lattice.places):
        for level in range(lattice.battery_max if lattice.tile[place] == Tile.CHARGER else 0):
            first = level * size + place * lattice.damage_max
            for state in range(first, first + lattice.damage_max):
                mass[state], charged[state] = mass[state] + charged[state], 0.0
    return moved


@inner
def _set_aside(
    first: int, size: int, floor: float, mass: Floats, visits: Floats, kept: Floats
) -> bool:
    """Count a level's mass as visits and move it to `kept`. Says whether it had any."""
    found = spread(False)
    for i in range(0, size, DOUBLES):
        prefetch(mass, first + i + AHEAD)
        here, n = load(mass, first + i, size - i), size - i
        here, found = where(here > floor, here, 0.0), found | (here > floor)
        store(mass, first + i, n, 0.0)
        if len(visits):
            prefetch(visits, first + i + AHEAD)
            store(visits, first + i, n, load(visits, first + i, n) + here)
        store(kept, i, DOUBLES, here)
    return bool(any_set(found))


@inner
def _share_out(first: int, size: int, shares: Floats, leaving: Floats) -> None:
    """Split `leaving[0]` among the actions. With a column for each row, `weight` does that."""
    for i in range(0, size, DOUBLES):
        here, moving = load(leaving[0], i, DOUBLES), spread(0.0)
        for action in range(len(shares)):
            prefetch(shares[action], first + i + AHEAD)
            flow = here * load(shares[action], first + i, size - i)
            store(leaving[action], i, DOUBLES, flow)
            moving += flow * (action != WAIT)
        store(leaving[SLIP], i, DOUBLES, moving)


@inner
def _collect(
    lattice: Lattice, inflow: _Inflow, battery: int, by_state: int, mass: Floats, charged: Floats
) -> None:
    """Add the mass that enters each place from the level that was set aside."""
    width, tick, room = lattice.damage_max, 1.0 / lattice.damage_max, inflow.room
    leaving, weight, plane = inflow.leaving, inflow.weight, by_state * inflow.leaving.shape[1]
    for group in range(len(inflow.place)):
        place, move, slip = inflow.place[group], inflow.moves[group], inflow.slips[group]
        w0, m0 = _way(weight, move[0, 0], move[0, 1], width, plane)
        w1, m1 = _way(weight, move[1, 0], move[1, 1], width, plane)
        w2, m2 = _way(weight, move[2, 0], move[2, 1], width, plane)
        w3, m3 = _way(weight, move[3, 0], move[3, 1], width, plane)
        z0, s0 = _way(weight, slip[0], SLIP, width, plane)
        z1, s1 = _way(weight, slip[1], SLIP, width, plane)
        z2, s2 = _way(weight, slip[2], SLIP, width, plane)
        z3, s3 = _way(weight, slip[3], SLIP, width, plane)
        waits, own = _way(weight, place, WAIT, width, plane)
        held, slipped = arrival(lattice, place, 0, battery), arrival(lattice, place, 1, battery)
        plain = min(held[2] - held[1], slipped[2] - slipped[1]) == width
        out = charged if lattice.tile[place] == Tile.CHARGER else mass
        one, i, other, j = (out, held[0], out, slipped[0]) if plain else (room[0], 0, room[1], 0)
        damage = counting()
        for d in range(0, width, DOUBLES):
            n = width - d
            aimed = w0 * load(leaving, m0 + d, DOUBLES) + w1 * load(leaving, m1 + d, DOUBLES)
            aimed += w2 * load(leaving, m2 + d, DOUBLES) + w3 * load(leaving, m3 + d, DOUBLES)
            aimed = aimed * ((width - damage) * tick) + waits * load(leaving, own + d, DOUBLES)
            astray = z0 * load(leaving, s0 + d, DOUBLES) + z1 * load(leaving, s1 + d, DOUBLES)
            astray += z2 * load(leaving, s2 + d, DOUBLES) + z3 * load(leaving, s3 + d, DOUBLES)
            store(one, i + d, n, load(one, i + d, n) + aimed)
            store(other, j + d, n, load(other, j + d, n) + astray * (damage * tick))
            damage += DOUBLES
        if not plain:
            _deliver(room[0], width, held, out, mass)
            _deliver(room[1], width, slipped, out, mass)


@inlined
def _way(weight: Floats, place: int, action: int, width: int, plane: int) -> tuple[float, int]:
    """The weight of leaving a place by an action, and where that mass starts in `leaving`."""
    return weight[np.uint64(action), np.uint64(place)], action * plane + place * width


@inner
def _deliver(flow: Floats, width: int, there: Arrival, out: Floats, mass: Floats) -> None:
    """Move the mass that has entered a place with each damage to where that leads."""
    shift, low, high, other = there
    for d in range(low, high, DOUBLES):
        store(out, shift + d, high - d, load(out, shift + d, high - d) + load(flow, d, DOUBLES))
    first, last, rest = 0 if low else high, low or width, spread(0.0)
    for d in range(first, last, DOUBLES):
        rest += load(flow, d, last - d)
    mass[other] += total(rest)
    for d in range(0, width, DOUBLES):
        store(flow, d, DOUBLES, 0.0)
