"""One step of an MDP, backwards, in two forms: sparse rows and Crackworld's own.

The factored form runs along the damage axis, and shares the slip term between the moves. Both
work through the states in blocks. Algorithms fill a block's action values with `action_values`,
and then reduce them, so that each is written once for both forms.

A policy is `shares[action, column]`, with a column for each state. In the factored form, one that
does not see damage may have a column for each damage row instead. Reading a column for each state
would take as long as all the rest of a step.
"""

from typing import NamedTuple

import numpy as np

from crackworld import Tile
from crackworld.rules import WAIT
from crackworld.support.jit import inlined, inner, kernel
from crackworld.support.lanes import (
    DOUBLES,
    counting,
    load,
    prefetch,
    spread,
    store,
)
from mdp_export import MDP, Transitions
from mdp_export.gridworld.model import Lattice
from mdp_export.mdp import Floats

BLOCK_ENTRIES = 2560
"""The action values of a block, few enough to stay in the fastest cache."""

Arrival = tuple[int, int, int, int]


class Form(NamedTuple):
    """A model as the kernels take it. Of `rows` and `lattice`, the one not in use is empty."""

    factored: bool
    n_states: int
    n_actions: int
    regular: int  # the states before Crackworld's endings, which have the last block to themselves
    block_size: int
    n_blocks: int
    rows: Transitions
    lattice: Lattice


def form_of(mdp: MDP) -> Form:
    """The faster of the forms that the model has."""
    if factored := mdp.lattice is not None:
        ints, longs = np.empty(0, np.int32), np.empty(0, np.int64)
        rows, lattice = Transitions(longs, ints, longs, ints, np.empty(0)), mdp.lattice
    else:
        one, two, three = (np.empty((0,) * rank, np.int32) for rank in (1, 2, 3))
        rows = mdp.transitions
        lattice = Lattice(np.empty(0, np.int8), two, two, one, three, two, 0, 0, 0)
    regular, width = mdp.running if factored else mdp.n_states, lattice.damage_max or 1
    size = max(1, BLOCK_ENTRIES // mdp.n_actions // width) * width
    blocks = -(-regular // size) + factored
    return Form(factored, mdp.n_states, mdp.n_actions, regular, size, blocks, rows, lattice)


@kernel
def scratch(form: Form) -> tuple[Floats, Floats]:
    """Room for a block: its action values [action, state], and nine damage rows.

    Rows are padded, so that whole lanes can be loaded and stored at any of their places.
    """
    room = np.zeros((9, form.lattice.damage_max + DOUBLES))
    return np.zeros((form.n_actions, form.block_size + DOUBLES)), room


@inner
def block_span(form: Form, block: int) -> tuple[int, int]:
    """A block's first state and its number of states."""
    first = block * form.block_size
    if first >= form.regular:
        return form.regular, form.n_states - form.regular
    return first, min(form.block_size, form.regular - first)


@inner
def action_values(
    form: Form, values: Floats, block: int, fill: float, q: Floats, room: Floats
) -> None:
    """Set `q[a, i]` to the expected next value of the block's state `i`; `fill` if disabled."""
    first, size = block_span(form, block)
    if not form.factored:
        _sparse_values(form.rows, values, first, size, fill, q)
    elif first < form.regular:
        _factored_values(form.lattice, values, first, size, q, room)
    else:
        for action in range(form.n_actions):
            store(q[action], 0, DOUBLES, load(values, first, size))


@inner
def _sparse_values(
    t: Transitions, values: Floats, first: int, size: int, fill: float, q: Floats
) -> None:
    low, high = t.state_ptr[first], t.state_ptr[first + size]
    if high - low < size * len(q):
        q[:, :] = fill
    # Unsigned indices spare the test for negative ones.
    entry, choice, one = np.uint64(t.row_ptr[low]), np.uint64(low), np.uint64(1)
    for i in range(size):
        last_choice = np.uint64(t.state_ptr[first + i + 1])
        prefetch(t.probability, entry + np.uint64(512))
        prefetch(t.probability, entry + np.uint64(520))
        prefetch(t.target, entry + np.uint64(512))
        prefetch(t.row_ptr, choice + np.uint64(256))
        while choice < last_choice:
            total, last = 0.0, np.uint64(t.row_ptr[choice + one])
            while entry < last:
                total += t.probability[entry] * values[np.uint32(t.target[entry])]
                entry += one
            q[np.uint32(t.action[choice]), i] = total
            choice += one


@inlined
def arrival(lattice: Lattice, place: int, slipped: int, battery: int) -> Arrival:
    """Where entering a place leads, as (shift, low, high, other).

    A damage d from `low` to below `high` leads to state `shift + d`, and the rest to state `other`:
    an ending, or the same place fully repaired.
    """
    tile, width = lattice.tile[place], lattice.damage_max
    goal = lattice.battery_max * lattice.places * width
    after = lattice.next_battery[tile, slipped, battery]
    if tile == Tile.GOAL or after == 0:
        return 0, 0, 0, goal + (tile != Tile.GOAL)
    start = ((lattice.battery_max - after) * lattice.places + place) * width
    # A tile adds one amount to every damage, as far as the limits allow.
    wear = lattice.next_damage[tile, 0] + lattice.next_damage[tile, width] - width
    return start + wear, max(-wear, 0), min(width - wear, width), start if wear < 0 else goal + 2


@inlined
def _entering(
    lattice: Lattice, values: Floats, place: int, slipped: int, battery: int, room: Floats, k: int
) -> tuple[Floats, int]:
    """Where the values of entering a place with each damage start: in `values`, or `room[k]`."""
    there = arrival(lattice, place, slipped, battery)
    if there[2] - there[1] == lattice.damage_max:
        return values, there[0]
    _fetch(values, there, room[k])
    return room[k], 0


@inner
def _fetch(values: Floats, there: Arrival, row: Floats) -> None:
    shift, low, high, other = there
    for d in range(0, low, DOUBLES):
        store(row, d, DOUBLES, values[other])
    for d in range(low, high, DOUBLES):
        store(row, d, DOUBLES, load(values, shift + d, high - d))
    for d in range(high, len(row) - DOUBLES, DOUBLES):
        store(row, d, DOUBLES, values[other])


@inner
def _factored_values(
    lattice: Lattice, values: Floats, first: int, size: int, q: Floats, room: Floats
) -> None:
    """Every successor is named, so that one loop reads them all."""
    width, tick, last = lattice.damage_max, 1.0 / lattice.damage_max, len(q) - 1
    level, place = divmod(first // width, lattice.places)
    ahead = first + 4 * width * lattice.places  # a few battery levels on
    for at in range(0, size, width):
        battery, move, slip = lattice.battery_max - level, lattice.move[place], lattice.slip[place]
        up = _entering(lattice, values, move[0], 0, battery, room, 0)
        down = _entering(lattice, values, move[1], 0, battery, room, 1)
        left = _entering(lattice, values, move[2], 0, battery, room, 2)
        right = _entering(lattice, values, move[3], 0, battery, room, 3)
        stay = _entering(lattice, values, move[last], 0, battery, room, 4)
        a = _entering(lattice, values, slip[0], 1, battery, room, 5)
        b = _entering(lattice, values, slip[1], 1, battery, room, 6)
        c = _entering(lattice, values, slip[2], 1, battery, room, 7)
        e = _entering(lattice, values, slip[3], 1, battery, room, 8)
        count, damage = lattice.slip_count[place], counting()
        wb, wc, we, share = 1.0 * (count > 1), 1.0 * (count > 2), 1.0 * (count > 3), tick / count
        for d in range(0, width, DOUBLES):
            n, i, held = width - d, at + d, (width - damage) * tick
            prefetch(values, ahead + i)
            slips = load(a[0], a[1] + d, n) + wb * load(b[0], b[1] + d, n)
            slips = slips + wc * load(c[0], c[1] + d, n) + we * load(e[0], e[1] + d, n)
            slips, damage = slips * (damage * share), damage + DOUBLES
            v0, v1 = load(up[0], up[1] + d, n), load(down[0], down[1] + d, n)
            v2, v3 = load(left[0], left[1] + d, n), load(right[0], right[1] + d, n)
            store(q[last], i, DOUBLES, load(stay[0], stay[1] + d, n))  # without WAIT, replaced
            store(q[0], i, DOUBLES, held * v0 + slips)
            store(q[1], i, DOUBLES, held * v1 + slips)
            store(q[2], i, DOUBLES, held * v2 + slips)
            store(q[3], i, DOUBLES, held * v3 + slips)
        level, place = (level, place + 1) if place + 1 < lattice.places else (level + 1, 0)


@inner
def mix(form: Form, block: int, q: Floats, shares: Floats, out: Floats) -> None:
    """Set the block's states in `out` to the mean of their action values under a policy."""
    first, size = block_span(form, block)
    if shares.shape[1] == form.n_states:
        for i in range(0, size, DOUBLES):
            mean = spread(0.0)
            for action in range(len(q)):
                mean += load(shares[action], first + i, size - i) * load(q[action], i, DOUBLES)
            store(out, first + i, size - i, mean)
    elif first == form.regular:  # in the endings, all actions are alike
        store(out, first, size, load(q[0], 0, DOUBLES))
    else:
        width, last = form.lattice.damage_max, len(q) - 1
        for at in range(0, size, width):  # Crackworld has four moves, and may have WAIT
            w = shares[:, (first + at) // width]
            s0, s1, s2, s3, s4 = w[0], w[1], w[2], w[3], w[last] * (last == WAIT)
            for i in range(at, at + width, DOUBLES):
                prefetch(out, first + i + BLOCK_ENTRIES)
                mean = s0 * load(q[0], i, DOUBLES) + s1 * load(q[1], i, DOUBLES)
                mean = mean + s2 * load(q[2], i, DOUBLES) + s3 * load(q[3], i, DOUBLES)
                store(out, first + i, at + width - i, mean + s4 * load(q[last], i, DOUBLES))
