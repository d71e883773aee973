"""Memoryless policies, as checked (state, action) tables."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from crackworld import InputError
from mdp_export import MDP
from mdp_export.mdp import Floats, Ints

Policy = str | ArrayLike | Callable[[Ints], ArrayLike]
"""`"uniform"`; a (state, action) table of probabilities; one action number for each state; or a
function that gives either of the last two for an array of state numbers."""

SUM_TOLERANCE = 1e-5
"""How far from 1 a distribution's sum may be: enough for float32, or six printed digits."""


def distribution_problem(mdp: MDP, state: int, row: Floats) -> str | None:
    """Why `row` is no distribution over the state's actions, if it is none."""
    if row.shape != (mdp.n_actions,):
        return f"has shape {row.shape}, but the actions are {', '.join(mdp.actions)}"
    if not np.isfinite(row).all():
        return "holds NaN or infinity"
    if (row < 0).any():
        return f"gives {mdp.actions[row.argmin()]} the negative probability {row.min():g}"
    if (disabled := (row > 0) & ~mdp.enabled[state]).any():
        return f"puts mass on {mdp.actions[disabled.argmax()]}, which is disabled there"
    if abs(row.sum() - 1) > SUM_TOLERANCE:
        return f"sums to {row.sum():.7g}, not 1"
    return None


def policy_table(mdp: MDP, policy: Policy) -> Floats:
    """A policy as a checked table whose rows sum to 1. Rows of absorbing states are ignored."""
    if isinstance(policy, str):
        if policy != "uniform":
            raise InputError(f"Unknown policy {policy!r}. Give 'uniform', a table or a function.")
        return np.asarray(mdp.enabled / mdp.enabled.sum(axis=1, keepdims=True))
    # An imported environment's own states are enough: copies of a state play as it does.
    origin = np.arange(mdp.n_states) if mdp.origin is None else mdp.origin
    given: Any = np.asarray(policy(origin) if callable(policy) else policy)
    if mdp.origin is not None and given.shape[:1] == (origin.max() + 1,):
        given = given[origin]
    if given.shape == (mdp.n_states,) and given.dtype.kind in "iu":
        if (wrong := ((given < 0) | (given >= mdp.n_actions)) & ~mdp.absorbing).any():
            state = int(wrong.argmax())
            raise InputError(
                f"The policy plays action {given[state]} in {mdp.state_name(state)}, "
                f"but actions go from 0 to {mdp.n_actions - 1}."
            )
        given = (given == np.arange(mdp.n_actions)[:, None]).T
    if given.shape != (mdp.n_states, mdp.n_actions) or given.dtype.kind not in "biuf":
        raise InputError(
            f"A policy for {mdp.name} is a table of numbers of shape "
            f"({mdp.n_states}, {mdp.n_actions}), or one action number for each state; "
            f"got {given.dtype} of shape {given.shape}."
        )
    table = np.array(given, np.float64, order="F")
    ended = mdp.enabled[mdp.absorbing]
    table[mdp.absorbing] = ended / ended.sum(axis=1, keepdims=True)
    total = table.sum(axis=1)
    wrong = ~(np.abs(total - 1) <= SUM_TOLERANCE)
    wrong |= ((table < 0) | ((table > 0) & ~mdp.enabled)).any(axis=1)
    if wrong.any():
        state = int(wrong.argmax())
        problem = distribution_problem(mdp, state, table[state])
        raise InputError(f"The policy in {mdp.state_name(state)} {problem}.")
    table /= total[:, None]
    return table


def policy_from_log(mdp: MDP, log: Iterable[tuple[ArrayLike, ArrayLike, ArrayLike]]) -> Floats:
    """The mean logged distribution of each state, and uniform where the log has none.

    An episode is its states [step], distributions [step, action] and actions [step].
    """
    totals = np.zeros((mdp.n_states, mdp.n_actions), order="F")
    counts = np.zeros(mdp.n_states)
    for states, distributions, _ in log:
        path, rows = mdp.checked_states(states), np.asarray(distributions, np.float64)
        if rows.shape != (shape := (len(path), mdp.n_actions)):
            raise InputError(
                f"An episode's distributions need the shape {shape}, got {rows.shape}."
            )
        np.add.at(totals, path, rows)
        np.add.at(counts, path, 1)
    if not counts.any():
        raise InputError("The log is empty.")
    unseen = counts == 0
    totals[unseen], counts[unseen] = mdp.enabled[unseen], mdp.enabled[unseen].sum(axis=1)
    return policy_table(mdp, totals / counts[:, None])
