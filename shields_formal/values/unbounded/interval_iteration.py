"""Iteration from below and from above, with every operation's rounding pushed outwards.

Each iterate is therefore a true bound, however slowly the model mixes and whenever the iteration
stops. A third number, rounded to nearest as usual, is the estimate between the two.
"""

from typing import NamedTuple

import numpy as np

from crackworld.support.jit import inlined, inner
from crackworld.support.lanes import prefetch
from mdp_export import Transitions
from mdp_export.mdp import Floats, Ints
from shields_formal.values.graph import Components, Index

LOWER, UPPER, VALUE = range(3)
ULP = 2.0**-52
"""Twice the greatest relative error of one operation on doubles."""
TINY = 2.0**-1022
"""More than a row can lose to underflow."""
FLOOR = 1e-280
"""Bounds this close are closed, however small the value."""
WIDEST = 1e-7
"""Bounds that are relatively wider give no value."""
TIGHT = 1e-11
"""Bounds this close are worth no costlier method, once they have stopped moving."""
FIRST_PASSES = 500


class Problem(NamedTuple):
    """A model, and what is known so far of its least or greatest reachability probability."""

    t: Transitions
    minimum: bool
    parts: Components
    bounds: Floats  # [state, LOWER | UPPER | VALUE]
    choice: Ints  # [state]; under it, a minimum's upper bound holds, or a maximum's lower one


class Goal(NamedTuple):
    """Bounds meet a goal if they are at most `relative × lower + absolute` apart."""

    relative: float
    absolute: float


@inner
def sweep(p: Problem, states: Index, goal: Goal, passes: int) -> tuple[bool, bool]:
    """Update `states` in place. Are their bounds within `goal`, and are they still moving?"""
    t, bounds, close, moved = p.t, p.bounds, False, True
    for _ in range(passes):
        close, moved = True, False
        for signed in states:
            state = np.uint32(signed)  # unsigned indices spare the test for negative ones
            lower = upper = value = 2.0 if p.minimum else 0.0
            first = best = t.state_ptr[state]
            for choice in range(first, t.state_ptr[state + np.uint32(1)]):
                low, high, near = _backup(
                    t.row_ptr, t.target, t.probability, bounds, state, np.uint64(choice)
                )
                if p.minimum:
                    best = choice if high < upper else best
                    lower, upper, value = min(lower, low), min(upper, high), min(value, near)
                else:
                    best = choice if low > lower else best
                    lower, upper, value = max(lower, low), max(upper, high), max(value, near)
            below, above = bounds[state, LOWER], bounds[state, UPPER]
            if upper <= above if p.minimum else lower >= below:
                p.choice[state] = best
            lower, upper = max(lower, below), min(upper, above)
            moved |= (lower - below) + (above - upper) > ULP * lower
            close &= upper - lower <= goal.relative * lower + goal.absolute
            bounds[state, LOWER], bounds[state, UPPER] = lower, upper
            bounds[state, VALUE] = min(max(value, lower), upper)
        if close or not moved:
            break
    return close, moved


@inlined
def _backup(
    row_ptr: Ints,
    target: Index,
    chance: Floats,
    bounds: Floats,
    state: np.uint32,
    choice: np.uint64,
) -> tuple[float, float, float]:
    """A choice's mean next value. A self-loop only delays, so the mean is over the rest."""
    leaving = low = high = near = greatest = 0.0
    least, first, last = 1.0, row_ptr[choice], row_ptr[choice + np.uint64(1)]
    successor = np.uint32(target[np.uint64(first)])
    if last - first == 1 and successor != state:
        return bounds[successor, LOWER], bounds[successor, UPPER], bounds[successor, VALUE]
    for entry in range(np.uint64(first), np.uint64(last)):
        successor, probability = np.uint32(target[entry]), chance[entry]
        if successor != state:
            leaving += probability
            low += probability * bounds[successor, LOWER]
            high += probability * bounds[successor, UPPER]
            near += probability * bounds[successor, VALUE]
            least = min(least, bounds[successor, LOWER])
            greatest = max(greatest, bounds[successor, UPPER])
    if leaving == 0:
        return 0.0, 0.0, 0.0
    # With k entries, each result has passed through at most 2k + 2 roundings. A mean also lies
    # between its extremes, which keeps 0 and 1 exact.
    slack = (last - first + 2) * ULP
    return (
        max((low - TINY) / leaving * (1 - slack), least),
        min((high + TINY) / leaving * (1 + slack), greatest),
        near / leaving,
    )


@inner
def _from_exits(p: Problem, states: Index, widest: float) -> tuple[Goal, int]:
    """Bound a component by the states that it exits to. Returns their goal, and its size."""
    t, bounds, number = p.t, p.bounds, p.parts.number
    least, greatest, relative, absolute, entries = 1.0, 0.0, 0.0, 0.0, 0
    for state in states:
        first, last = t.row_ptr[t.state_ptr[state]], t.row_ptr[t.state_ptr[state + 1]]
        entries += last - first
        for entry in range(first, last):
            successor = np.uint32(t.target[entry])
            if number[successor] != number[state]:
                lower, upper = bounds[successor, LOWER], bounds[successor, UPPER]
                least, greatest = min(least, lower), max(greatest, upper)
                if upper - lower < widest * lower:
                    relative = max(relative, (upper - lower) / lower)
                else:
                    absolute = max(absolute, upper - lower)
    for state in states:
        bounds[state, LOWER] = max(bounds[state, LOWER], min(least, greatest))
        bounds[state, UPPER] = bounds[state, VALUE] = min(bounds[state, UPPER], greatest)
    return Goal(relative, absolute), entries


@inlined
def _fetch_ahead(p: Problem, place: int) -> None:
    """Ask for the rows of the states that come a little after `parts.states[place]`."""
    t, states = p.t, p.parts.states
    if place + 24 < len(states):
        prefetch(t.state_ptr, states[place + 24])
        prefetch(p.bounds, 3 * states[place + 24])
        prefetch(p.choice, states[place + 24])
        prefetch(t.row_ptr, t.state_ptr[states[place + 16]])
        entry = t.row_ptr[t.state_ptr[states[place + 8]]]
        prefetch(t.target, entry)
        prefetch(t.probability, entry)


@inner
def sweep_components(
    p: Problem, first: int, precision: float, work: int
) -> tuple[int, Goal, float, int]:
    """Solve the components from `first` on, up to one that needs more than its first passes.

    Returns that one's number, the width that its exits pass on, the relative width that it may
    add, and its number of transitions. If that is 0, the call has only used up its `work`.
    """
    pointer, left, part = p.parts.pointer, work, first
    while part < len(pointer) - 1 and left > 0:
        states, part = p.parts.states[pointer[part] : pointer[part + 1]], part + 1
        _fetch_ahead(p, pointer[part])
        if len(states) == 1 and sweep(p, states, Goal(WIDEST, FLOOR), 1)[0]:
            continue
        (relative, absolute), entries = _from_exits(p, states, max(precision, WIDEST))
        # Widths add up along a path, so each component gets its share of the precision.
        own, absolute = precision * len(states) / len(p.parts.states), absolute * 1.000001 + FLOOR
        passes = min(work // entries + 1, FIRST_PASSES)
        close, moved = sweep(p, states, Goal(relative + own, absolute), passes)
        if not close and (moved or not sweep(p, states, Goal(relative + TIGHT, absolute), 1)[0]):
            return part - 1, Goal(relative, absolute), own, entries
        left -= entries * passes
    return part, Goal(0.0, 0.0), 0.0, 0
