"""The least and greatest risk of each state, and the classical shield's safe actions."""

from dataclasses import dataclass
from weakref import WeakKeyDictionary

import numpy as np

from crackworld import InputError
from crackworld.jit import kernel
from mdp_export import MDP, Transitions
from mdp_export.derived import restricted
from mdp_export.mdp import Floats, Mask
from shields_formal.unbounded import SMALLEST, reach_bounds

TIE = 1e-12
"""Risks within this relative distance count as equal. Zero is decided on the graph instead."""


@dataclass(frozen=True, eq=False)
class LeastRisk:
    """Vmin, the least probability of ever reaching a bad state, and the actions that keep it."""

    values: Floats  # [state]
    gap: Floats  # [choice]: expected next Vmin less Vmin; exactly 0 for a safe action
    safe: Mask  # [state, action]
    start: float  # the least achievable risk


_least: WeakKeyDictionary[MDP, LeastRisk] = WeakKeyDictionary()
_greatest: WeakKeyDictionary[MDP, Floats] = WeakKeyDictionary()


def greatest_risk(mdp: MDP) -> Floats:
    """Vmax, the greatest probability of ever reaching a bad state, for each state."""
    if mdp not in _greatest:
        _greatest[mdp] = reach_bounds(mdp.transitions, mdp.bad, "max", TIE)[1]
    return _greatest[mdp]


def least_risk(mdp: MDP) -> LeastRisk:
    """Vmin and the safe actions. No agent that plays only those exceeds Vmin, from any state."""
    if mdp not in _least:
        values = reach_bounds(mdp.transitions, mdp.bad, "min", TIE / 100)[1]
        gap = _certified_gaps(mdp, values)
        _least[mdp] = LeastRisk(values, gap, mdp.table(gap == 0, False), mdp.from_start(values))
    return _least[mdp]


def _certified_gaps(mdp: MDP, values: Floats) -> Floats:
    """A near-tie inside a loop can leak without end, so tighten the ties wherever one does."""
    t, tolerance = mdp.transitions, np.full(mdp.n_states, TIE)
    for tighter in (TIE / 1000, 0.0, None):
        gap, loops = _gaps(t, values, mdp.bad, tolerance)
        if not loops:
            return gap
        part = restricted(t, mdp.table(gap == 0, False), np.arange(mdp.n_states), mdp.bad)
        worst = reach_bounds(part.transitions, mdp.bad, "max")[0]
        leaking = worst > values * (1 + 1e-8) + SMALLEST
        if not leaking.any():
            return gap
        tolerance[leaking] = tighter or 0.0
    state = int(leaking.argmax())
    raise InputError(
        f"Floating point cannot tell the safe actions of {mdp.state_name(state)} from ones that "
        f"leak: its least risk is {values[state]:.6g}, but they reach {worst[state]:.6g}."
    )


@kernel
def _gaps(t: Transitions, values: Floats, bad: Mask, tolerance: Floats) -> tuple[Floats, bool]:
    """Each choice's gap, and whether safe choices may loop among states of risk in (0, 1)."""
    gap, loops = np.zeros(len(t.action)), False
    for state in range(len(values)):
        here, first, last = values[state], t.state_ptr[state], t.state_ptr[state + 1]
        if bad[state] or here == 1:
            continue
        best = first
        for choice in range(first, last):
            total, rises = 0.0, False
            for entry in range(t.row_ptr[choice], t.row_ptr[choice + 1]):
                difference = values[np.uint32(t.target[entry])] - here
                total += t.probability[entry] * difference
                rises |= difference > 0
            gap[choice] = max(total, SMALLEST) if here == 0 and rises else total
            if gap[choice] < gap[best]:
                best = choice
        for choice in range(first, last):
            if choice == best or gap[choice] <= tolerance[state] * here:
                gap[choice] = 0.0
                for entry in range(t.row_ptr[choice], t.row_ptr[choice + 1] if here > 0 else 0):
                    loops |= t.target[entry] <= state and 0 < values[t.target[entry]] < 1
    return gap, loops
