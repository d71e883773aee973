"""Optimal policies as tables: `compare exact --save-policy`, and `--policy` for what it saved."""

from __future__ import annotations

import re
import zipfile
from pathlib import Path

import numpy as np

from compare.exact_values import check_out, save_columns, state_columns
from compare.tables import read_policy
from compare.tables.columns import Layout, name_columns, spellings
from compare.tables.formats import read_table
from compare.tables.states import actions_of, check_enabled, states_of
from crackworld import InputError
from crackworld.support.files import StrPath
from mdp_export import MDP
from shields_formal.policies import BY_STEP, Policy
from shields_formal.schedules import Countdown, Schedule, schedule_of
from shields_formal.values.exact import MAX_HORIZON
from shields_formal.values.optimal import Actions


def _clock(mdp: MDP) -> str:
    """The name of the column of steps left, which no variable has."""
    name = "steps_left"
    while name in map(str.lower, mdp.variable_names):
        name += "_"
    return name


def _words(mdp: MDP) -> list[str]:
    """Each action's name, or its number where a spreadsheet would run the name as a formula."""
    return [
        str(number) if re.match(r"\s*[=+\-@](?![\d.]+$)", name) else name
        for number, name in enumerate(mdp.actions)
    ]


def save_policy(path: StrPath, mdp: MDP, actions: Actions) -> None:
    """Write a policy as a table, with the column `steps_left` if its actions depend on the step.

    Args:
        path: A `.csv` or `.npz` file.
        mdp: The model.
        actions: What `optimal_policy` gives: [state], or [step, state].
    """
    check_out(path)
    if not actions.size:
        raise InputError("A policy for 0 steps has nothing to save.")
    schedule = schedule_of(actions)
    acting = ~mdp.absorbing if not mdp.absorbing.all() else mdp.absorbing
    rows = np.flatnonzero(acting[schedule.state])
    rows = rows[np.argsort(schedule.state[rows], kind="stable")]
    columns = {name: values[schedule.state[rows]] for name, values in state_columns(mdp).items()}
    if (left := schedule.steps_left[rows]).max() > 1:
        columns[_clock(mdp)] = left
    save_columns(path, [columns | {"action": np.array(_words(mdp))[schedule.action[rows]]}])


def counts_steps(path: StrPath, mdp: MDP) -> bool:
    """Whether a file is a policy table with the column `steps_left`."""
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            return f"{_clock(mdp)}.npy" in archive.namelist()
    if not Path(path).is_file():
        return False
    with Path(path).open("rb") as file:
        return _clock(mdp).encode() in re.findall(rb"\w+", file.readline(1 << 20))


def read_agent(path: StrPath, mdp: MDP, steps: int | None = None) -> Policy:
    """The agent in a policy table. One with `steps_left` needs the `steps` of an episode."""
    if not counts_steps(path, mdp):
        return read_policy(path, mdp)
    if steps is None:
        raise InputError(f"{path}: {BY_STEP}")
    return Countdown(read_schedule(path, mdp), steps)


def read_schedule(path: StrPath, mdp: MDP) -> Schedule:
    """Read the columns of a state, `steps_left` and `action`.

    A row holds when that many steps or more are left, up to the state's next row.
    """
    layout = Layout((_clock(mdp), "action"))
    table = name_columns(read_table(path, spellings(mdp, layout)), mdp, layout)
    state, left = states_of(table, mdp), table.whole(_clock(mdp), MAX_HORIZON)
    action = actions_of(table, mdp)
    table.check(left < 1, lambda _: "an action needs at least one step left.")
    check_enabled(table, mdp, state, action)
    _, first = np.unique(left * mdp.n_states + state, return_index=True)
    table.check(
        np.bincount(first, minlength=len(state)) == 0,
        lambda _: "an earlier row has the same state and steps left.",
    )
    unlisted = ~mdp.absorbing & (mdp.enabled.sum(axis=1) > 1)
    unlisted[state[left == 1]] = False
    if unlisted.any():
        name = mdp.state_name(int(unlisted.argmax()))
        raise InputError(f"{path} has no row for {name} with one step left.")
    return Schedule(left[first], state[first], action[first])
