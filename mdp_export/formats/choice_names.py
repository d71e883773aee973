"""Unlabelled choices, named `MODULE.N` after the command or edge that they come from."""

import re
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from crackworld.support.errors import InputError
from mdp_export import limits
from mdp_export.importing.checks import Draft, ModelWarning, name_actions
from mdp_export.mdp import MDP, Floats, Ints
from mdp_export.storm.worker.program import COMMAND, OWN, Shared

BY_COMMAND = re.compile(r".+\.\d+(#\d+)?")


def name_commands(d: Draft, commands: list[Shared], edges: list[str]) -> None:
    """Decode the marks that the worker has put on these PRISM `commands` or JANI `edges`."""
    if commands:
        _tell_apart(d, commands)
    marked = [COMMAND in name for name in d.actions]
    if COMMAND in d.rewards:
        number = sum(d.rewards.pop(COMMAND).values(), np.zeros(len(d.action))).round().astype(int)
        number = number.clip(0, len(edges))  # scaled by a row's sum, which is checked later
        d.action = np.where(number > 0, len(d.actions) + number - 1, d.action)
        d.actions, marked = d.actions + edges, marked + [True] * len(edges)
    d.actions = [name.replace(OWN + COMMAND, COMMAND).replace(COMMAND, ".") for name in d.actions]
    names = np.count_nonzero(np.bincount(d.action))
    if any(marked) and d.n_states * names > limits.MAX_TABLE_ENTRIES // 2:
        message = f"{d.name} has too many commands to name, so they are unnamed, unnamed#2, ..."
        warnings.warn(message, ModelWarning, stacklevel=3)
        d.actions = ["" if mark else name for name, mark in zip(d.actions, marked, strict=True)]


def _tell_apart(d: Draft, shared: list[Shared]) -> None:
    """Give each choice the mark of its own command, where several commands had one label."""
    owner = np.arange(d.n_states, dtype=np.int32).repeat(np.diff(d.state_ptr))
    codes = {label: code for code, label in enumerate(d.actions)}
    for label, variable, commands in shared:
        if label not in codes or (label and len(commands) == 1):
            continue
        choices = np.flatnonzero(d.action == codes[label])
        if not label:  # a deadlock's self-loop comes from no command
            choices = choices[~d.labels["deadlock"][owner[choices]]]
        values, marks = zip(*commands, strict=True)
        which = np.searchsorted(values, d.variables[variable][owner[choices]]) if variable else 0
        d.action[choices] = len(d.actions) + which
        d.actions += marks


def named_by_position(mdp: MDP) -> MDP | None:
    """The same model with the actions of release 0.1.0, if they differ: `unnamed`, `unnamed#2`.

    States and choices keep their numbers, so `carry_over` can translate a stored table.
    """
    names = ["" if BY_COMMAND.fullmatch(name) else name for name in mdp.actions]
    if names == list(mdp.actions):
        return None
    t = mdp.transitions
    d = Draft(mdp.name, actions=names, starts=mdp.starts, **t._asdict())
    name_actions(d)
    return MDP(
        t._replace(action=d.action), d.actions, mdp.starts, mdp.labels,
        start_weights=mdp.given_weights, variables=mdp.variables, name=mdp.name, origin=mdp.origin,
    )  # fmt: skip


def carry_over(rows: NDArray[Any], old: MDP, new: MDP, states: Ints | None = None) -> NDArray[Any]:
    """Rows [..., row, action] over the actions of `old`, as rows over those of `new`.

    Row `i` is about the state `states[i]`, or else about state `i`. Disabled actions get 0.
    """
    some = slice(None) if states is None else states
    column = new.table(old.transitions.action)[some]
    return np.asarray(rows[..., np.arange(len(column))[:, None], column] * new.enabled[some])


def carry_actions(actions: Ints, old: MDP, new: MDP, states: Ints) -> Ints:
    """The actions of `old` that were played in `states`, as actions of `new`. Disabled is -1."""
    return np.asarray(old.table(new.transitions.action, -1)[states, actions], np.int64)


def under_either_names(read: Callable[[MDP], Floats], mdp: MDP, source: object) -> Floats:
    """The policy table that `read` finds in `source`, which may use the actions of 0.1.0."""
    if (old := named_by_position(mdp)) is None:
        return read(mdp)
    try:
        earlier = carry_over(read(old), old, mdp)
    except InputError:
        return read(mdp)
    try:
        table = read(mdp)
    except InputError:
        return earlier
    if not np.allclose(table, earlier, rtol=1e-12, atol=0):
        raise InputError(
            f"The action numbers in {source} could count {', '.join(mdp.actions)} or, as in "
            f"release 0.1.0, {', '.join(old.actions)}. Give the actions by name."
        )
    return table
