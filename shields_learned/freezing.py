"""Memoryless controllers as tables over observations, which induce a Markov chain."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from numpy.typing import ArrayLike

from crackworld import InputError, Settings, Tile, World
from crackworld.rng import stream_keys
from shields_learned import frames
from shields_learned.frames import BATTERY_BINS, BATTERY_SHIFT, NO_ACTION, Frames
from shields_learned.learned import Learned
from shields_learned.planner import DECISIONS_PER_CALL, derived_keys, is_memoryless, score_actions
from shields_learned.rules import Floats, Rule, verdict

K = TypeVar("K")
MAX_OBSERVATIONS = 20_000_000


@dataclass(frozen=True)
class Frozen:
    """Means over a few drawn decisions, as [cell, battery ticks] or [cell, battery ticks, action].

    Ties are not drawn: each decision's weight is spread evenly over its best actions.
    """

    table: Floats  # how often each action is played
    called_safe: Floats  # the part of `table` that is played without fallback
    admitted: Floats  # how often each action passes the gate
    viability: Floats  # v(a); NaN without a gate, and where nothing was computed
    fallback: Floats
    blocked: Floats  # how often the action played is not the planner's own

    @property
    def hopeless(self) -> Floats:
        """How often max v(a) < τ, which for the hard gate is its fallback."""
        return self.fallback


def freeze(
    learned: Learned,
    world: World,
    rules: Mapping[K, Rule],
    *,
    draws: int = 4,
    seed: int = 0,
    observations: ArrayLike | None = None,
    forget_history: bool = False,
) -> dict[K, Frozen]:
    """Freeze several rules on the world's map, all from the same rollouts.

    With the mask `observations[cell, battery ticks]`, only those are computed, to the values that
    a full table has there. Every other row is uniform, as are walls, goals and an empty battery.
    A rule that uses history is refused, unless `forget_history` asks for the different controller
    that decides at each observation as if the episode began there.
    """
    learned.check(world)
    if world.per_episode:
        raise InputError("A table needs one map, but maps = per_episode. Use world.on_map(map).")
    if draws < 1:
        raise InputError(f"Freezing needs at least 1 draw for each observation, got {draws}.")
    for name, rule in rules.items():
        if not (forget_history or is_memoryless(learned, rule)):
            raise InputError(
                f"The controller {name} judges windows that reach into the real history "
                f"(history_length = {learned.history_length}), so no table over observations "
                "describes it. Run it live, or shorten history_length."
            )
    tiles, top = world.map.tiles, world.rules.battery_max
    if len(tiles) * top > MAX_OBSERVATIONS:
        raise InputError(
            f"A table for {len(tiles):,} cells x {top:,} battery levels is past the limit of "
            f"{MAX_OBSERVATIONS:,} observations. Use a smaller map or rounder parameters."
        )
    wanted = (tiles < Tile.GOAL)[:, None] & (np.arange(top + 1) > 0)
    if observations is not None:
        if np.shape(observations) != wanted.shape:
            raise InputError(
                f"observations has shape {wanted.shape}, got {np.shape(observations)}."
            )
        wanted &= np.asarray(observations, bool)
    cell, battery = np.nonzero(wanted)
    tile = tiles[cell] * world.settings.observe_tile
    seen = frames.observations(cell, battery, tile, world.map.width, top)
    distinct, index = np.unique(seen, return_inverse=True)  # battery ticks may share a bin
    means = _draw(learned, world.settings, list(rules.values()), distinct, draws, seed)

    def spread(values: Floats, fill: float) -> Floats:
        table = np.full(wanted.shape + values.shape[1:], fill)
        table[cell, battery] = values[index]
        return table

    uniform = 1 / len(world.actions)
    fills = (uniform, uniform, 1.0, np.nan, 0.0, 0.0)
    return {
        name: Frozen(*map(spread, parts, fills)) for name, parts in zip(rules, means, strict=True)
    }


def freeze_any_map(
    learned: Learned, task: Settings, rule: Rule, *, draws: int = 4, seed: int = 0
) -> Frozen:
    """As `freeze` with `forget_history`, for all maps at once: [tile, cell, battery bin, ...].

    `table_on` picks one map's table out of any of its fields.
    """
    shape = (Tile.GOAL if task.observe_tile else 1, task.width * task.height, BATTERY_BINS)
    tile, cell, level = np.indices(shape)
    seen = frames.observations(cell, level + 1, tile, task.width, BATTERY_BINS).ravel()
    (fields,) = _draw(learned, task, [rule], seen, draws, seed)
    return Frozen(*(values.reshape(shape + values.shape[1:]) for values in fields))


def table_on(field: Floats, world: World) -> Floats:
    """A field of `freeze_any_map` as [cell, battery ticks, ...] on the world's map.

    Rows of walls, goals and an empty battery, where nothing is decided, repeat other rows.
    """
    tiles, top = world.map.tiles, world.rules.battery_max
    ticks = np.arange(top + 1).clip(min=1)
    level = frames.observations(0 * ticks, ticks, 0 * ticks, 1, top) >> BATTERY_SHIFT
    tile = np.where(tiles < len(field), tiles, Tile.NORMAL)
    return field[tile, np.arange(len(tiles))][:, level - 1]


def _draw(
    learned: Learned, task: Settings, rules: list[Rule], seen: Frames, draws: int, seed: int
) -> list[list[Floats]]:
    """For each rule, the fields of `Frozen` by observation."""
    shapes = [(len(seen), learned.model.n_actions)] * 4 + [(len(seen),)] * 2
    totals = [[np.zeros(shape) for shape in shapes] for _ in rules]
    for key in stream_keys(seed, "freezing", draws):
        for first in range(0, len(seen), DECISIONS_PER_CALL):
            part = slice(first, first + DECISIONS_PER_CALL)
            keys = derived_keys(np.full(len(seen[part]), key), seen[part].astype(np.int64))
            past = np.tile(seen[part] | NO_ACTION, (learned.history_length, 1))
            scores = score_actions(learned, task, rules, past, keys)
            for rule, returns, viability, sums in zip(rules, *scores, totals, strict=True):
                proposed, played, admitted, fallback = verdict(rule, returns, viability)
                share = played / played.sum(axis=1, keepdims=True)
                # In one random order, two sets have the same first action exactly when the first
                # of their union lies in both.
                blocked = (proposed ^ played).sum(axis=1) / (proposed | played).sum(axis=1)
                safe = share * ~fallback[:, None]
                found = (share, safe, admitted, viability, fallback, blocked)
                for total, values in zip(sums, found, strict=True):
                    total[part] += values
    return [[total / draws for total in sums] for sums in totals]
