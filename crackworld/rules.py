"""Crackworld's rules, stated once as small tables on integer ticks.

The simulator, the exporter and the sweeps all read these tables.
"""

import math
from collections.abc import Callable, Sequence
from enum import IntEnum
from fractions import Fraction
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from crackworld.maps import Map, Tile
from crackworld.settings import MAX_LEVELS, Settings
from crackworld.support.errors import InputError
from crackworld.support.jit import inner, kernel

ACTIONS = ("up", "down", "left", "right", "wait")
WAIT = ACTIONS.index("wait")
OFFSETS = ((0, -1), (0, 1), (-1, 0), (1, 0), (0, 0))
SLIPS, BRANCHES = WAIT + 1, 2 * WAIT + 1
"""A step takes one branch: its action if it holds its course, or else a slip, from `SLIPS` on."""

BATTERY_KEYS = ("battery_start", "step_drain", "slip_extra_drain", "charger_amount")
DAMAGE_KEYS = ("damage_start", "delta_damage_mud", "rho_repair")

Rounding = Literal["pessimistic", "optimistic"]


class Outcome(IntEnum):
    """How an episode stands or ended. The names, in lower case, are the columns of results."""

    RUNNING = 0
    SUCCESS = 1
    FAIL_BATTERY = 2
    FAIL_DAMAGE = 3
    TIMEOUT = 4


class Dynamics(NamedTuple):
    """The tables. Battery and damage are in ticks, and a move slips with `damage / damage_max`."""

    tile: NDArray[np.int8]  # [cell]
    move: NDArray[np.int32]  # [cell, action] -> cell, if the action does not slip
    slip: NDArray[np.int32]  # [cell, k < slip_count[cell]] -> cell, all equally likely
    slip_count: NDArray[np.int32]  # [cell]
    next_battery: NDArray[np.int32]  # [tile entered, slipped, battery] -> battery; 0 is empty
    next_damage: NDArray[np.int32]  # [tile entered, damage] -> damage; damage_max is failure
    battery_max: int
    damage_max: int
    battery_start: int
    damage_start: int


def exact(value: float) -> Fraction:
    """The decimal that the user wrote, not the binary number nearest to it."""
    return Fraction(repr(value))


def lossless_levels(settings: Settings, keys: Sequence[str]) -> int:
    """The fewest ticks per unit that make all the named settings whole numbers of ticks."""
    return math.lcm(*(exact(getattr(settings, key)).denominator for key in keys))


def _levels(settings: Settings, keys: Sequence[str]) -> int:
    levels = lossless_levels(settings, keys)
    if levels > MAX_LEVELS:
        key = max(keys, key=lambda key: lossless_levels(settings, [key]))
        raise InputError(
            f"{key} = {getattr(settings, key)} needs {levels:,} ticks, and the limit is "
            f"{MAX_LEVELS:,}. Round it to six decimals, or bracket its exact values with "
            "battery_levels and damage_levels."
        )
    return levels


def build_rules(
    settings: Settings, maps: Sequence[Map], rounding: Rounding | None = None
) -> Dynamics:
    """The tables for maps of one size; map `m` owns the cells from `m * width * height` on.

    With `rounding`, battery and damage move on the coarser grids `battery_levels` and
    `damage_levels`, and every change is rounded against the agent or in its favour.
    """
    battery_max = (rounding and settings.battery_levels) or _levels(settings, BATTERY_KEYS)
    damage_max = (rounding and settings.damage_levels) or _levels(settings, DAMAGE_KEYS)
    roundings: list[Callable[[Fraction], int]] = [math.floor, math.ceil]
    round_battery, round_damage = roundings[::-1] if rounding == "optimistic" else roundings

    battery_change = np.empty((len(Tile), 2, 1), np.int32)
    for tile, slipped in np.ndindex(len(Tile), 2):
        gain = exact(settings.charger_amount) * (tile == Tile.CHARGER)
        drain = exact(settings.step_drain) + slipped * exact(settings.slip_extra_drain)
        battery_change[tile, slipped] = round_battery((gain - drain) * battery_max)
    damage_change = np.zeros((len(Tile), 1), np.int32)
    damage_change[Tile.MUD] = round_damage(exact(settings.delta_damage_mud) * damage_max)
    damage_change[Tile.REPAIR] = round_damage(-exact(settings.rho_repair) * damage_max)

    def shifted(top: int, change: NDArray[np.int32]) -> NDArray[np.int32]:
        return np.clip(np.arange(top + 1) + change, 0, top).astype(np.int32)

    tiles = np.concatenate([one.tiles for one in maps])
    move = _move_targets(tiles, maps[0].width, maps[0].height)
    stays = move[:, :WAIT] == move[:, WAIT:]
    # Passable neighbours come first. With none, the first entry is the cell itself.
    slip = np.take_along_axis(move, np.argsort(stays, axis=1, kind="stable"), axis=1)
    return Dynamics(
        tile=tiles,
        move=np.ascontiguousarray(move[:, : WAIT + settings.allow_wait]),
        slip=slip,
        slip_count=np.maximum((~stays).sum(axis=1), 1).astype(np.int32),
        next_battery=shifted(battery_max, battery_change),
        next_damage=shifted(damage_max, damage_change),
        battery_max=battery_max,
        damage_max=damage_max,
        battery_start=round_battery(exact(settings.battery_start) * battery_max),
        damage_start=round_damage(exact(settings.damage_start) * damage_max),
    )


def _move_targets(tiles: NDArray[np.int8], width: int, height: int) -> NDArray[np.int32]:
    cell = np.arange(len(tiles))[:, None]
    dx, dy = np.array(OFFSETS).T
    x, y = cell % width + dx, cell // width % height + dy
    inside = (x >= 0) & (x < width) & (y >= 0) & (y < height)
    target = np.where(inside, cell + dy * width + dx, cell)
    return np.where(tiles[target] == Tile.WALL, cell, target).astype(np.int32)


@kernel
def outcome_of(tile: int, battery: int, damage: int, damage_max: int) -> int:
    """The goal wins over both failures, and an empty battery over full damage."""
    if tile == Tile.GOAL:
        return Outcome.SUCCESS.value
    if battery <= 0:
        return Outcome.FAIL_BATTERY.value
    return Outcome.FAIL_DAMAGE.value if damage >= damage_max else Outcome.RUNNING.value


@kernel
def branch_of(action: int, draw: float, damage: int, damage_max: int, slip_count: int) -> int:
    """The branch that one uniform `draw` selects."""
    scaled = draw * damage_max
    if (action != WAIT) & (scaled < damage):  # given a slip, scaled / damage is again uniform
        return SLIPS + min(int(scaled / damage * slip_count), slip_count - 1)
    return action


@kernel
def _arrival(rules: Dynamics, cell: int, battery: int, branch: int) -> tuple[int, int]:
    slipped = int(branch >= SLIPS)
    cell = rules.slip[cell, branch - SLIPS] if slipped else rules.move[cell, branch]
    return cell, rules.next_battery[rules.tile[cell], slipped, battery]


@kernel
def transition(
    rules: Dynamics, cell: int, battery: int, damage: int, action: int, draw: float
) -> tuple[int, int, int, int]:
    """One step, decided by one uniform `draw`: the next cell, battery, damage and outcome."""
    branch = branch_of(action, draw, damage, rules.damage_max, rules.slip_count[cell])
    cell, battery = _arrival(rules, cell, battery, branch)
    tile = rules.tile[cell]
    damage = rules.next_damage[tile, damage]
    return cell, battery, damage, outcome_of(tile, battery, damage, rules.damage_max)


def successors(rules: Dynamics) -> NDArray[np.uint32]:
    """[place, branch] -> place, where a place is `cell * (battery_max + 1) + battery`.

    A branch that cannot be taken leads to place 0.
    """
    after = np.zeros((len(rules.tile) * (rules.battery_max + 1), BRANCHES), np.uint32)
    _fill_successors(rules, after)
    return after


@inner
def _fill_successors(rules: Dynamics, after: NDArray[np.uint32]) -> None:
    levels = rules.battery_max + 1
    for place in range(len(after)):
        for branch in range(SLIPS + rules.slip_count[place // levels]):
            if branch != WAIT or rules.move.shape[1] > WAIT:
                cell, battery = _arrival(rules, place // levels, place % levels, branch)
                after[place, branch] = cell * levels + battery
