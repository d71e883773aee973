"""Bounds for small models that mix too slowly to iterate on, by policy iteration.

A direct solve alone proves nothing when a model is ill-conditioned. So each bound solves the
problem with a tiny reward or cost on every step, and counts only if it is then inductive.
"""

import numpy as np

from mdp_export import Transitions
from mdp_export.mdp import Floats, Mask

ROUNDS = 100
NUDGES = (1e-15, 1e-13)


def tighten(t: Transitions, open_states: Mask, minimum: bool, bounds: Floats) -> None:
    """Improve `bounds[state, lower or upper]`. The open states must hold no end component."""
    from scipy.sparse import csr_array, diags_array
    from scipy.sparse.linalg import splu

    states, owner = np.flatnonzero(open_states), t.owners()
    choices = np.flatnonzero(open_states[owner])
    rows = csr_array((t.probability, t.target, t.row_ptr), (len(owner), t.n_states))[choices]
    source = np.repeat(owner[choices], np.diff(rows.indptr))
    rows.data[rows.indices == source] = 0  # a self-loop only delays
    rows.data /= np.repeat(rows.sum(axis=1), np.diff(rows.indptr)).clip(min=1e-300)
    place = states.searchsorted(owner[choices])
    first, sign = place.searchsorted(np.arange(len(states))), -1 if minimum else 1

    def drifts(values: Floats) -> Floats:
        steps = rows.data * (values[rows.indices] - values[source])
        return np.add.reduceat(steps, rows.indptr[:-1])

    def best(drift: Floats) -> np.ndarray:
        return np.lexsort((-sign * drift, place))[first]

    def solve(values: Floats, bonus: Floats) -> Floats:
        values, policy = values.copy(), best(drifts(values))
        for _ in range(ROUNDS):
            solver = splu((diags_array(np.ones(len(states))) - rows[policy][:, states]).tocsc())
            for _ in range(4):  # refinement, on residuals that keep their precision
                values[states] += solver.solve(drifts(values)[policy] + bonus)
            drift = drifts(values)
            better = best(drift)
            switch = sign * (drift[better] - drift[policy]) > 3e-16 * np.abs(values[states])
            if not switch.any():
                break
            policy = np.where(switch, better, policy)
        return values

    try:
        with np.errstate(all="ignore"):
            estimate = solve(bounds[:, 0], np.zeros(len(states)))
            for side, outwards in enumerate((-1, 1)):
                for nudge in NUDGES:
                    values = solve(estimate, outwards * nudge * np.abs(estimate[states]))
                    drift = drifts(values)
                    if (outwards * drift[best(drift)] <= 0).all():
                        tighter = np.minimum if side else np.maximum
                        bounds[:, side] = tighter(bounds[:, side], values)
                        break
    except RuntimeError:  # singular to working precision: the bounds stay as they are
        return
