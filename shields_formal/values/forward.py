"""One step of an MDP, forwards, in the two forms of `step.py`.

In the factored form, a battery level's mass is first set aside. Each place then collects what
enters it from its neighbours, which takes fewer writes than handing it out would.
"""

from typing import NamedTuple

import numpy as np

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

SLIP = WAIT + 1
"""Stands for all four moves together, which slip alike."""
AHEAD = 512
"""How many states ahead memory is fetched."""


@inner
def advance_rows(
    t: Transitions,
    first: int,
    shares: Floats,
    absorbing: Mask,
    floor: float,
    mass: Floats,
    visits: Floats,
    out: Floats,
) -> bool:
    """`Sweeps.advance` for the states from `first` on. Those that absorb need no rows."""
    moved = False
    for state in range(first, len(mass)):
        here, mass[state] = mass[state], 0.0
        if absorbing[state]:
            visits[state] += here
            out[state] += here
        elif here > floor:
            visits[state], moved = visits[state] + here, True
            for choice in range(t.state_ptr[state], t.state_ptr[state + 1]):
                flow = here * shares[t.action[choice], state]
                if flow != 0:
                    for entry in range(t.row_ptr[choice], t.row_ptr[choice + 1]):
                        out[np.uint32(t.target[entry])] += flow * t.probability[entry]
    return moved


class Inflow(NamedTuple):
    """The ways into each place, in groups of four moves and four slips, and room for one level.

    Only the goal can need several groups. A way that is not used starts at the goal, with no mass.
    """

    place: Ints  # [group]
    moves: Ints  # [group, way, from which place | by which action]
    slips: Ints  # [group, way]: from which place
    leaving: Floats  # [action, state in the level]
    weight: Floats  # [action, place]: what `leaving` is multiplied by
    room: Floats  # [slipped, damage]


def inflow_of(lattice: Lattice) -> Inflow:
    goal, width = lattice.places, lattice.damage_max
    moves: list[list[tuple[int, int]]] = [[] for _ in range(goal + 1)]
    slips: list[list[int]] = [[] for _ in range(goal + 1)]
    tables = lattice.move.tolist(), lattice.slip.tolist(), lattice.slip_count.tolist()
    for place, (move, slip, count) in enumerate(zip(*tables, strict=True)):
        for action in range(WAIT):
            moves[move[action]].append((place, action))
        for there in slip[:count]:
            slips[there].append(place)
    groups = [
        (place, (moves[place][k:] + [(goal, 0)] * 4)[:4], (slips[place][k:] + [goal] * 4)[:4])
        for place in range(goal, -1, -1)  # backwards, no load waits for the row before to be stored
        for k in range(0, max(len(moves[place]), len(slips[place]), 1), 4)
    ]
    places, by_move, by_slip = map(np.array, zip(*groups, strict=True))
    leaving, weight = (
        np.zeros((SLIP + 1, (goal + 1) * width + DOUBLES)),
        np.zeros((SLIP + 1, goal + 1)),
    )
    return Inflow(places, by_move, by_slip, leaving, weight, np.zeros((2, width + DOUBLES)))


@inner
def advance_lattice(
    lattice: Lattice,
    inflow: Inflow,
    shares: Floats,
    floor: float,
    mass: Floats,
    visits: Floats,
    out: Floats,
) -> bool:
    """`Sweeps.advance` for Crackworld's running states."""
    moved, by_state, size = False, shares.shape[1] == len(mass), lattice.places * lattice.damage_max
    for level in range(lattice.battery_max):
        if not _set_aside(level * size, size, floor, mass, visits, inflow.leaving[0]):
            continue
        if by_state:
            _share_out(level * size, size, shares, inflow.leaving)
        for place in range(lattice.places):
            moves = 0.0
            for action in range(len(shares)):
                share = 1.0 if by_state else shares[action, level * lattice.places + place]
                inflow.weight[action, place], moves = share, moves + share * (action != WAIT)
            inflow.weight[SLIP, place] = (1.0 if by_state else moves) / lattice.slip_count[place]
        _collect(lattice, inflow, lattice.battery_max - level, int(by_state), out)
        moved = True
    return moved


@inner
def _set_aside(
    first: int, size: int, floor: float, mass: Floats, visits: Floats, kept: Floats
) -> bool:
    """Count a level's mass as visits and move it to `kept`. Says whether it had any."""
    found = spread(False)
    for i in range(0, size, DOUBLES):
        prefetch(mass, first + i + AHEAD)
        prefetch(visits, first + i + AHEAD)
        here, n = load(mass, first + i, size - i), size - i
        here, found = where(here > floor, here, 0.0), found | (here > floor)
        store(mass, first + i, n, 0.0)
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
def _collect(lattice: Lattice, inflow: Inflow, battery: int, by_state: int, out: Floats) -> None:
    """Add to `out` the mass that enters each place from the level that was set aside."""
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
        one, i, other, j = (out, held[0], out, slipped[0]) if plain else (room[0], 0, room[1], 0)
        damage = counting()
        for d in range(0, width, DOUBLES):
            n = width - d
            prefetch(out, slipped[0] + d - AHEAD)
            aimed = w0 * load(leaving, m0 + d, DOUBLES) + w1 * load(leaving, m1 + d, DOUBLES)
            aimed += w2 * load(leaving, m2 + d, DOUBLES) + w3 * load(leaving, m3 + d, DOUBLES)
            aimed = aimed * ((width - damage) * tick) + waits * load(leaving, own + d, DOUBLES)
            astray = z0 * load(leaving, s0 + d, DOUBLES) + z1 * load(leaving, s1 + d, DOUBLES)
            astray += z2 * load(leaving, s2 + d, DOUBLES) + z3 * load(leaving, s3 + d, DOUBLES)
            store(one, i + d, n, load(one, i + d, n) + aimed)
            store(other, j + d, n, load(other, j + d, n) + astray * (damage * tick))
            damage += DOUBLES
        if not plain:
            _deliver(room[0], width, held, out)
            _deliver(room[1], width, slipped, out)


@inlined
def _way(weight: Floats, place: int, action: int, width: int, plane: int) -> tuple[float, int]:
    """The weight of leaving a place by an action, and where that mass starts in `leaving`."""
    return weight[np.uint64(action), np.uint64(place)], action * plane + place * width


@inner
def _deliver(flow: Floats, width: int, there: Arrival, out: Floats) -> None:
    """Move the mass that has entered a place with each damage to where that leads."""
    shift, low, high, other = there
    for d in range(low, high, DOUBLES):
        store(out, shift + d, high - d, load(out, shift + d, high - d) + load(flow, d, DOUBLES))
    first, last, rest = 0 if low else high, low or width, spread(0.0)
    for d in range(first, last, DOUBLES):
        rest += load(flow, d, last - d)
    out[other] += total(rest)
    for d in range(0, width, DOUBLES):
        store(flow, d, DOUBLES, 0.0)
