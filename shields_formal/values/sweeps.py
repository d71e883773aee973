"""Whole-model sweeps: backups in either form."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from crackworld.support.errors import InternalError
from crackworld.support.jit import as_written, in_parallel, kernel
from crackworld.support.lanes import DOUBLES, load, prefetch, spread, store, where
from mdp_export import MDP
from mdp_export.mdp import Floats, Mask
from mdp_export.queries import Direction
from shields_formal.values.step import (
    Form,
    action_values,
    block_span,
    form_of,
    mix,
    scratch,
)

STATES_PER_THREAD = 30_000


def by_action(table: NDArray[Any]) -> NDArray[Any]:
    """A (state, action) table as kernels read it, [action, state]. Free in Fortran order."""
    return np.asfortranarray(table).T


class Sweeps:
    """One-step operators of an MDP. Tables are (state, action); `out` must not be `values`."""

    def __init__(self, mdp: MDP) -> None:
        self.mdp = mdp
        self.form = form_of(mdp)

    def run(self, sweep: Callable[..., None], *arguments: Any) -> None:
        """Call the kernel `sweep(form, first block, last block, *arguments)` on all blocks."""
        in_parallel(
            lambda first, last: sweep(self.form, first, last, *arguments),
            self.form.n_blocks,
            grain=STATES_PER_THREAD // self.form.block_size,
        )

    def q(self, values: Floats, fill: float = np.nan) -> Floats:
        """The expected next value of each (state, action); `fill` where it is disabled."""
        out = np.empty((self.mdp.n_actions, self.mdp.n_states))
        self.run(_each, np.ascontiguousarray(values, np.float64), fill, out)
        return out.T

    def extreme(
        self,
        values: Floats,
        direction: Direction,
        allowed: Mask | None = None,
        out: Floats | None = None,
    ) -> Floats:
        """The least or greatest expected next value over the enabled, or `allowed`, actions."""
        out = np.empty_like(values) if out is None else out
        mask = np.empty((0, 0), bool) if allowed is None else by_action(allowed)
        self.run(_extreme, values, 1.0 if direction == "min" else -1.0, mask, out)
        return out

    def shares(self, policy: Floats) -> Floats:
        """A (state, action) table as `mean` and a `Walk` take it, and as small as it can be."""
        table, running = by_action(policy), self.mdp.running
        if self.form.factored and _same_in_rows(table, running, self.form.lattice.damage_max):
            return np.ascontiguousarray(table[:, : running : self.form.lattice.damage_max])
        return table

    def mean(self, values: Floats, shares: Floats, out: Floats | None = None) -> Floats:
        """The expected next value under a policy's `shares`."""
        out = np.empty_like(values) if out is None else out
        self.run(_mean, values, self.fitting(shares), out)
        return out

    def fitting(self, shares: Floats) -> Floats:
        """`shares`, checked, as the kernels take it."""
        columns = self.mdp.n_states, self.mdp.running // max(self.form.lattice.damage_max, 1)
        if len(shares) != self.mdp.n_actions or shares.shape[1] not in columns:
            raise InternalError(f"A sweep needs a policy's `shares`, got shape {shares.shape}.")
        return np.ascontiguousarray(shares, np.float64)


@kernel
def _same_in_rows(table: Floats, size: int, width: int) -> bool:
    for action in range(len(table)):
        for first in range(0, size, width):
            row, others = table[action, first:], 0
            for d in range(width):
                others += row[d] != row[0]
            if others:
                return False
    return True


@as_written
@kernel
def _each(form: Form, low: int, high: int, values: Floats, fill: float, out: Floats) -> None:
    q, room = scratch(form)
    for block in range(low, high):
        action_values(form, values, block, fill, q, room)
        first, size = block_span(form, block)
        for action in range(form.n_actions):
            for i in range(0, size, DOUBLES):
                store(out[action], first + i, size - i, load(q[action], i, DOUBLES))


@as_written
@kernel
def _extreme(
    form: Form, low: int, high: int, values: Floats, sign: float, allowed: Mask, out: Floats
) -> None:
    q, room = scratch(form)
    worst = sign * np.inf
    for block in range(low, high):
        action_values(form, values, block, worst, q, room)
        first, size = block_span(form, block)
        for i in range(0, size, DOUBLES):
            prefetch(out, first + i + 4 * size)
            best = spread(np.inf)
            for action in range(len(q)):
                value = sign * load(q[action], i, DOUBLES)
                if len(allowed):
                    value = where(load(allowed[action], first + i, size - i), value, np.inf)
                best = where(value < best, value, best)
            store(out, first + i, size - i, sign * best)


@as_written
@kernel
def _mean(form: Form, low: int, high: int, values: Floats, shares: Floats, out: Floats) -> None:
    q, room = scratch(form)
    for block in range(low, high):
        action_values(form, values, block, 0.0, q, room)
        mix(form, block, q, shares, out)
