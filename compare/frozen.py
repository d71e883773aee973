"""A learned controller frozen into a table, and the most that any agent can do under its shield."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from crackworld import World
from crackworld.jit import kernel
from crackworld.rng import stream_keys
from mdp_export import CrackworldMDP
from mdp_export.mdp import Floats, Mask
from shields_formal.step import Form, action_values, form_of, scratch
from shields_learned import Learned, Rule, freeze

FIELDS = ("table", "fallback", "hopeless", "blocked", "admitted", "called_safe", "viability")
MAX_PASSES = 150


def derived_seeds(seed: int, purpose: str, count: int = 1) -> list[int]:
    """Seeds that no other purpose, and no neighbouring `seed`, shares."""
    return [int(key) for key in stream_keys(seed, purpose, count) >> np.uint64(33)]


@dataclass(frozen=True)
class Draws:
    """Independent decisions for each observation: `Frozen`'s fields, with a first axis of draws."""

    each: Mapping[str, NDArray[Any]]

    def mean(self, field: str) -> Floats:
        return np.asarray(self.each[field].mean(axis=0))

    @cached_property
    def table(self) -> Floats:
        """The policy [cell, battery ticks, action]."""
        return self.mean("table")

    def safe_scores(self) -> Floats:
        """The shield's mean score of each action, over the draws that played it as safe."""
        weight = self.each["called_safe"]
        with np.errstate(invalid="ignore"):
            return np.asarray((weight * self.each["viability"]).sum(axis=0) / weight.sum(axis=0))


def draw_decisions(
    learned: Learned, world: World, rules: Mapping[str, Rule], seeds: list[int]
) -> dict[str, dict[str, NDArray[Any]]]:
    """For each rule, the content of `Draws`, with one draw for each seed."""
    draws = [freeze(learned, world, rules, draws=1, seed=seed) for seed in seeds]
    return {
        name: {field: np.array([getattr(draw[name], field) for draw in draws]) for field in FIELDS}
        for name in rules
    }


def worst_case_risk(mdp: CrackworldMDP, draws: Draws | None) -> tuple[float, bool]:
    """The greatest risk of an agent that sees the draw, and plays any action that it admits.

    Where a draw admits nothing, its fallback is played. With no draws, all is admitted. The value
    rises from below, so it is a lower bound, and exact if the second result is true.
    """
    shape = (1, len(mdp.rules.tile), mdp.rules.battery_max + 1, mdp.n_actions)
    admitted = np.ones(shape, bool) if draws is None else draws.each["admitted"] > 0
    table = np.zeros(shape) if draws is None else np.ascontiguousarray(draws.each["table"])
    values, form = mdp.bad.astype(np.float64), form_of(mdp)
    for _ in range(MAX_PASSES):
        rise = _raise_risk(form, mdp.cells, admitted, table, values)
        risk = min(1.0, mdp.from_start(values))
        if settled := rise < 1e-15 or risk > 1 - 1e-9:
            break
    return risk, settled


@kernel
def _raise_risk(
    form: Form, cells: NDArray[np.intp], admitted: Mask, table: Floats, values: Floats
) -> float:
    """One pass in place, from the empty battery up. Returns the largest rise."""
    q, arrivals = scratch(form)
    width, rise = form.lattice.damage_max, 0.0
    best, total = np.empty(width), np.empty(width)
    for block in range(form.n_blocks - 2, -1, -1):
        action_values(form, values, block, 0.0, q, arrivals)
        battery = form.lattice.battery_max - block
        for place in range(len(cells)):
            cell, first = cells[place], place * width
            total[:] = 0.0
            for draw in range(len(table)):
                free = False
                for action in range(form.n_actions):
                    free |= admitted[draw, cell, battery, action]
                best[:] = 0.0
                for action in range(form.n_actions):
                    row, share = q[action, first:], table[draw, cell, battery, action]
                    if admitted[draw, cell, battery, action]:
                        for d in range(width):
                            best[d] = row[d] if row[d] > best[d] else best[d]
                    elif not free and share > 0:
                        for d in range(width):
                            best[d] += share * row[d]
                for d in range(width):
                    total[d] += best[d]
            old = values[block * form.block_size + first :]
            for d in range(width):
                new = total[d] / len(table)
                rise = max(rise, new - old[d])
                old[d] = new
    return rise
