"""Storm's values for models given as arrays. An unbounded one is only a claim, to be checked."""

from collections.abc import Sequence
from pathlib import Path
from typing import Literal

import numpy as np

from mdp_export.formats.umb import write_umb
from mdp_export.limits import require_memory
from mdp_export.mdp import Floats, Mask, Transitions
from mdp_export.storm.process import call, storm_folder

Direction = Literal["min", "max"]

MAX_WORK = 10**10
"""Transitions that one of Storm's iterations may visit before the next is tried."""
SECONDS, SECONDS_PER_ENTRY = 2.8, 2e-5
"""The time for an unbounded check, after which Storm's process is ended."""
RATIONAL_ENTRIES = 50_000
"""The most transitions that are worth trying in rational arithmetic."""


def storm_bounded(
    t: Transitions, final: Floats, direction: Direction, horizons: Sequence[int]
) -> Floats:
    """The least or greatest expectation of `final` after each horizon, as [horizon, state].

    If `final` is 1 on an absorbing set and 0 elsewhere, that is the probability of reaching it.
    """
    steps = sorted({int(horizon) for horizon in horizons if horizon})
    with storm_folder() as folder:
        optimum = _hand_over(folder, t, final > 0, direction)
        np.save(folder / "final.npy", final)
        call("bounded", folder=str(folder), direction=optimum, steps=steps)
        return np.array(
            [np.load(folder / f"{steps.index(h)}.npy") if h else final for h in horizons]
        )


def storm_expectation(t: Transitions, final: Floats, direction: Direction, steps: int) -> Floats:
    """For each state, the least or greatest expectation of `final` after `steps` steps."""
    return np.asarray(storm_bounded(t, final, direction, [steps])[0])


def storm_unbounded(t: Transitions, target: Mask, direction: Direction) -> Floats | None:
    """What Storm's sound iteration in doubles makes of ever reaching `target`, if it finishes.

    Where a model mixes slowly the result can be wrong, although Storm's bounds on it are close.
    """
    with storm_folder() as folder:
        optimum = _hand_over(folder, t, target, direction)
        passes = int(np.clip(MAX_WORK // len(t.target), 5000, 100_000))
        return _ever("unbounded", folder, t, direction=optimum, passes=passes)


def storm_rational(t: Transitions, target: Mask, direction: Direction) -> Floats | None:
    """The same in exact rational arithmetic, if the model is small and Storm is quick."""
    if len(t.target) > RATIONAL_ENTRIES:
        return None
    with storm_folder() as folder:
        np.savez(
            folder / "model.npz", state_ptr=t.state_ptr, row_ptr=t.row_ptr, target=t.target,
            probability=t.probability, goal=np.flatnonzero(target),
        )  # fmt: skip
        return _ever("rational", folder, t, direction=direction)


def _hand_over(folder: Path, t: Transitions, target: Mask, direction: Direction) -> str:
    """Write the model, and return the direction as a formula spells it: a chain has none."""
    require_memory(
        60 * len(t.target), f"On {len(t.target):,} transitions Storm, unlike --engine sweep,"
    )
    write_umb(folder / "model.umb", t, np.zeros(1, np.int64), {"target": target})
    return "" if t.is_chain else direction


def _ever(operation: str, folder: Path, t: Transitions, **arguments: object) -> Floats | None:
    seconds = SECONDS + SECONDS_PER_ENTRY * len(t.target)
    call(operation, folder=str(folder), seconds=seconds, **arguments)
    return np.load(folder / "0.npy") if (folder / "0.npy").exists() else None
