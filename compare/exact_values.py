"""Exact viability and risk as rows and files: what `compare exact` gives."""

from __future__ import annotations

import csv
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from compare.results.rows import Row
from compare.tables.columns import COORDINATES, STATE, name_columns, variable_columns
from compare.tables.states import states_of
from compare.tables.table import UserTable
from crackworld import InputError
from crackworld.settings import suggestion
from crackworld.support.files import StrPath, atomic_path, check_output
from mdp_export import MDP
from mdp_export.limits import require_memory
from mdp_export.mdp import Floats, Ints
from shields_formal.policies import Policy
from shields_formal.values.exact import (
    Engine,
    Horizon,
    action_risk,
    check_steps,
    one_step_back,
    risk,
)
from shields_formal.values.optimal import Schedule, scheduled_risk

ROWS_AT_ONCE = 1 << 16


def parse_horizons(texts: Sequence[str]) -> list[Horizon]:
    """Horizons from texts such as `30`, `5,15,30` and `inf`."""
    words = [word.strip().lower() for text in texts for word in text.split(",")]
    for word in words:
        if not (word.isdecimal() and len(word) < 19) and word not in ("inf", "unbounded"):
            raise InputError(f"A horizon is a whole number of steps, or inf; got {word!r}.")
    return [int(word) if word.isdecimal() else None for word in words]


def parse_state(text: str, mdp: MDP) -> UserTable:
    """One row from `X,Y,BATTERY,DAMAGE`, from `NAME=VALUE,...`, or from a state's number."""
    cells, lattice = text.strip("() ").split(","), mdp.lattice is not None
    if all("=" in cell for cell in cells):
        pairs = [(name.strip(), value) for name, _, value in (c.partition("=") for c in cells)]
        columns = variable_columns(mdp)
        known = ["state", *columns, *columns.values()]
        for name, _ in pairs:
            if name.lower() not in map(str.lower, known):
                raise InputError(f"{mdp.name} has no variable {name!r}. {suggestion(name, known)}")
        row = [(columns.get(name, name), [value]) for name, value in pairs]
        return name_columns(UserTable("The state", row, lambda _: text), mdp, STATE)
    names = COORDINATES if lattice else ("state",)
    if len(cells) != len(names):
        form = "X,Y,BATTERY,DAMAGE with decimal points" if lattice else "a number or NAME=VALUE,..."
        raise InputError(f"A state is written {form}; got {text!r}.")
    return UserTable(
        "The state", zip(names, ([cell] for cell in cells), strict=True), lambda _: text
    )


def state_columns(mdp: MDP) -> dict[str, NDArray[Any]]:
    """Each state's number and variables, by the names that tables give them."""
    variables = {column: mdp.variables[name] for name, column in variable_columns(mdp).items()}
    return {"state": np.arange(mdp.n_states), **variables}


def point_of(table: UserTable) -> Row:
    """Crackworld's coordinates as given: those of an ending cannot be had from its number."""
    x, y, battery, damage = (float(table.numbers(name)[0]) for name in COORDINATES)
    return {"x": int(x), "y": int(y), "battery": battery, "damage": damage}


def exact_rows(
    mdp: MDP,
    policy: Policy | Schedule,
    horizons: Sequence[Horizon],
    states: Sequence[str] = (),
    *,
    per_action: bool = False,
    discount: float = 1.0,
    engine: Engine = "storm",
    out: StrPath | None = None,
) -> list[Row]:
    """Viability and risk for each state and horizon; without `states`, their mean over the starts.

    Args:
        mdp: The model.
        policy: Who acts: `"best"`, `"worst"`, any `Policy`, or a `Schedule`.
        horizons: Numbers of steps. None is unbounded.
        states: Texts for `parse_state`.
        per_action: Add the values of playing each action first.
        discount: A failure on step T counts `discount ** (T - 1)`.
        engine: `"storm"` or `"sweep"`.
        out: A CSV or NPZ file for the values of all states.

    >>> from mdp_export import load_task
    >>> exact_rows(load_task("gym:FrozenLake-v1"), "uniform", [1], ["row=0,col=1"], engine="sweep")
    [{'state': 1, 'row': 0, 'col': 1, 'horizon': 1, 'viability': 0.75, 'risk': 0.25}]
    """
    check_out(out)
    tables = [parse_state(text, mdp) for text in states]
    numbers = np.concatenate([states_of(table, mdp) for table in tables] or [mdp.starts])
    some = None if out else numbers
    values = state_values(mdp, policy, horizons, some, per_action, discount, engine)
    if out:
        save_values(out, mdp, horizons, values)
        values = {name: table[:, numbers] for name, table in values.items()}
    if not tables:
        means = {name: table @ mdp.start_weights[:, None] for name, table in values.items()}
        return rows_of([{"state": "start"}], horizons, means)
    if mdp.lattice is not None:
        points = [
            point_of(table) if "x" in table else mdp.coordinates(number)
            for table, number in zip(tables, numbers, strict=True)
        ]
    else:
        columns = state_columns(mdp)
        points = [{name: v[number].item() for name, v in columns.items()} for number in numbers]
    return rows_of(points, horizons, values)


def state_values(
    mdp: MDP,
    policy: Policy | Schedule,
    horizons: Sequence[Horizon],
    states: Ints | None,
    per_action: bool,
    discount: float,
    engine: Engine,
) -> dict[str, Floats]:
    """Tables [horizon, state] by column name: `viability` and `risk`, also as `NAME_ACTION`."""
    how: dict[str, Any] = {"discount": discount, "engine": engine}
    asked, q = horizons if per_action else [], []
    if isinstance(policy, Schedule):
        some = slice(None) if states is None else states
        risks = {"": scheduled_risk(mdp, policy, horizons, **how)[:, some]}
        for horizon in asked:
            check_steps(horizon, least=1)
            later = scheduled_risk(mdp, policy, [horizon and horizon - 1], **how)[0]
            q.append(one_step_back(mdp, later, discount)[some])
    else:
        risks = {"": risk(mdp, policy, horizons, states=states, **how)}
        q = [action_risk(mdp, policy, horizon, states=states, **how) for horizon in asked]
    if per_action:
        by_action = np.moveaxis(np.array(q), -1, 0)
        risks |= {f"_{name}": table for name, table in zip(mdp.actions, by_action, strict=True)}
    values = {f"viability{ending}": 1 - table for ending, table in risks.items()}
    return values | {f"risk{ending}": table for ending, table in risks.items()}


def rows_of(
    points: Sequence[Row], horizons: Sequence[Horizon], values: Mapping[str, Floats]
) -> list[Row]:
    """One row for each point and horizon, from tables [horizon, point]. NaN becomes None."""
    return [
        {**point, "horizon": horizon}
        | {name: None if np.isnan(v[h, i]) else float(v[h, i]) for name, v in values.items()}
        for i, point in enumerate(points)
        for h, horizon in enumerate(horizons)
    ]


def check_out(path: StrPath | None) -> None:
    if path is not None and Path(path).suffix.lower() not in (".csv", ".npz"):
        raise InputError(f"Values and policies are saved as .csv or .npz, got {path}.")
    check_output(path)


def save_values(
    path: StrPath, mdp: MDP, horizons: Sequence[Horizon], values: Mapping[str, Floats]
) -> None:
    """Write one row for each horizon and state. Crackworld's three endings are left out."""
    columns = {name: column[: mdp.running] for name, column in state_columns(mdp).items()}
    if Path(path).suffix.lower() == ".npz":
        cells = mdp.running * len(horizons) * (len(columns) + len(values) + 1)
        require_memory(8 * cells, f"Saving {path}")
    blocks = (
        columns
        | {"horizon": np.broadcast_to(np.inf if horizon is None else horizon, mdp.running)}
        | {name: table[row, : mdp.running] for name, table in values.items()}
        for row, horizon in enumerate(horizons)
    )
    save_columns(path, blocks)


def save_columns(path: StrPath, blocks: Iterable[Mapping[str, NDArray[Any]]]) -> None:
    """Write blocks of rows, which all have the same columns, as one CSV or NPZ table."""
    with atomic_path(path) as temporary:
        if temporary.suffix.lower() == ".npz":
            parts = list(blocks)
            arrays: dict[str, Any] = {n: np.concatenate([p[n] for p in parts]) for n in parts[0]}
            with temporary.open("wb") as binary:
                np.savez(binary, **arrays)
            return
        with temporary.open("w", encoding="utf-8", newline="") as file:
            for place, block in enumerate(blocks):
                if not place:  # a spreadsheet would run a name that starts like a formula
                    names = [f"'{name}" if name.lstrip()[:1] in "=+-@" else name for name in block]
                    csv.writer(file, lineterminator="\n").writerow(names)
                for first in range(0, len(block["state"]), ROWS_AT_ONCE):
                    cells = [_cells(v[first : first + ROWS_AT_ONCE]) for v in block.values()]
                    file.write("\n".join(map(",".join, zip(*cells, strict=True))) + "\n")


def _cells(column: NDArray[Any]) -> list[str]:
    """Most columns repeat a few values, so each is formatted once."""
    distinct, code = np.unique(column, return_inverse=True)
    texts = [str(value) if value == value else "" for value in distinct.tolist()]
    if column.dtype.kind == "U":
        texts = [t if t.isidentifier() else '"{}"'.format(t.replace('"', '""')) for t in texts]
    return list(np.array(texts, object)[code])
