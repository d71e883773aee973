"""Crackworld as an MDP: the numbering of its states, and its explicit transitions."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from crackworld import CrackworldEnv, InputError, Outcome, Tile, World
from crackworld.rules import WAIT, Rounding, build_rules, exact, outcome_of
from crackworld.support.jit import in_parallel, inner, kernel
from crackworld.support.read_only import sealed
from mdp_export.gridworld.programs import jani_text, prism_text
from mdp_export.limits import check_lattice, require_memory
from mdp_export.mdp import MDP, Floats, Ints, Mask, Transitions
from mdp_export.observations import Observations

ENDINGS = (Outcome.SUCCESS, Outcome.FAIL_BATTERY, Outcome.FAIL_DAMAGE)
"""The three absorbing states, which come last and in this order."""


class Lattice(NamedTuple):
    """The rule tables over places: cells that are neither wall nor goal, then one for all goals.

    A running state has the number `((battery_max - battery) * places + place) * damage_max +
    damage`. Steps away from chargers therefore lead to higher numbers, which lets an in-place
    solver that runs backwards settle a whole battery's worth of steps in one pass.
    """

    tile: NDArray[np.int8]  # [place], with the goal as the last
    move: NDArray[np.int32]
    slip: NDArray[np.int32]
    slip_count: NDArray[np.int32]
    next_battery: NDArray[np.int32]
    next_damage: NDArray[np.int32]
    places: int
    battery_max: int
    damage_max: int


@inner
def state_number(lattice: Lattice, place: int, battery: int, damage: int) -> int:
    """The state that a place with this battery and damage, in ticks, belongs to."""
    places, top, width = lattice.places, lattice.battery_max, lattice.damage_max
    outcome = outcome_of(lattice.tile[place], battery, damage, width)
    if outcome == Outcome.RUNNING:
        return ((top - battery) * places + place) * width + damage
    return top * places * width + outcome - 1


@inner
def _number(lattice: Lattice, place: Ints, battery: Ints, damage: Ints, numbers: Ints) -> None:
    for i in range(len(place)):
        numbers[i] = state_number(lattice, place[i], battery[i], damage[i])


class CrackworldMDP(MDP):
    """The lossless MDP of a world's map. Its explicit transitions are built on first use.

    Labels: `bad`, `goal`, `fail_battery` and `fail_damage`. With `rounding`, it is instead the
    pessimistic or optimistic model on the grid of `battery_levels` and `damage_levels`.
    """

    averaged_rewards = ("reward",)
    variable_names = ("x", "y", "battery", "damage")
    shares = ("battery", "damage")
    lattice: Lattice
    episode_steps: int
    running = 0

    def __init__(self, world: World, rounding: Rounding | None = None) -> None:
        if world.per_episode:
            raise InputError("An MDP needs one map, but maps = per_episode. Set maps = fixed.")
        self.world = world
        self._fix(rounding=rounding, episode_steps=world.settings.max_steps)
        self.rules = rules = sealed(build_rules(world.settings, [world.map], rounding))
        self.cells = sealed(np.flatnonzero(rules.tile < Tile.GOAL))
        self._fix(running=len(self.cells) * rules.battery_max * rules.damage_max)
        n_states = self.running + len(ENDINGS)
        check_lattice(len(self.cells), rules)
        require_memory(100 * n_states, f"A world of {n_states:,} states")

        self._place = np.full(len(rules.tile), len(self.cells), np.int32)
        self._place[self.cells] = np.arange(len(self.cells))
        sealed(self._place)
        lattice = Lattice(
            tile=np.append(rules.tile[self.cells], np.int8(Tile.GOAL)),
            move=self._place[rules.move[self.cells]],
            slip=self._place[rules.slip[self.cells]],
            slip_count=rules.slip_count[self.cells],
            next_battery=rules.next_battery,
            next_damage=rules.next_damage,
            places=len(self.cells),
            battery_max=rules.battery_max,
            damage_max=rules.damage_max,
        )
        self._fix(lattice=sealed(lattice))
        endings = np.zeros((len(ENDINGS), n_states), bool)
        endings[:, self.running :] = np.eye(len(ENDINGS))
        goal, battery, damage = endings
        labels = {"bad": battery | damage, "goal": goal}
        labels |= {"fail_battery": battery, "fail_damage": damage}
        starts = self.state_of_ticks(world.map.starts, rules.battery_start, rules.damage_start)
        self._describe("Crackworld", n_states, world.actions, starts, None, sealed(labels))

    def state_of_ticks(self, cell: ArrayLike, battery: ArrayLike, damage: ArrayLike) -> Ints:
        """State numbers of the simulator's own cells and ticks, unchecked."""
        columns = np.broadcast_arrays(self._place[np.asarray(cell)], battery, damage)
        place, battery, damage = (np.array(column, np.int64).ravel() for column in columns)
        numbers = np.empty(columns[0].shape, np.int64)
        _number(self.lattice, place, battery, damage, numbers.ravel())
        return numbers

    def ticks_of_state(self, state: ArrayLike) -> tuple[Ints, Ints, Ints]:
        """Cell, battery ticks and damage ticks of states. All are -1 for the three endings."""
        number = np.asarray(state, np.int64)
        row, damage = np.divmod(number, self.rules.damage_max)
        level, place = np.divmod(row, len(self.cells))
        parts = (self.cells[place], self.rules.battery_max - level, damage)
        cell, battery, damage = (np.where(number < self.running, part, -1) for part in parts)
        return cell, battery, damage

    def state_of(self, x: ArrayLike, y: ArrayLike, battery: ArrayLike, damage: ArrayLike) -> Ints:
        """State numbers of (x, y, battery, damage), with battery and damage from 0 to 1.

        A goal tile, an empty battery and full damage give the endings. A point off the lattice
        raises `OffLattice`.
        """
        size = self.world.map
        column = _ticks("x", x, 1, size.width - 1)
        cell = _ticks("y", y, 1, size.height - 1) * size.width + column
        if (wall := np.ravel(self.rules.tile[cell] == Tile.WALL)).any():
            y, x = divmod(int(np.ravel(cell)[wall][0]), size.width)
            raise OffLattice(f"x = {x}, y = {y} is a wall.", int(wall.argmax()))
        return self.state_of_ticks(
            cell,
            _ticks("battery", battery, self.rules.battery_max, 1),
            _ticks("damage", damage, self.rules.damage_max, 1),
        )

    def rounded_state(self, x: Floats, y: Floats, battery: Floats, damage: Floats) -> Ints:
        """As `state_of`, after rounding any battery and damage as this coarse model does."""
        columns = []
        for name, values, top, down in (
            ("battery", battery, self.rules.battery_max, self.rounding != "optimistic"),
            ("damage", damage, self.rules.damage_max, self.rounding == "optimistic"),
        ):
            if (wrong := (values < 0) | (values > 1)).any():
                raise InputError(f"{name} goes from 0 to 1, got {values[wrong][0]:g}.")
            ticks = [(math.floor if down else math.ceil)(exact(v) * top) for v in values.tolist()]
            columns.append(np.array(ticks) / top)
        return self.state_of(x, y, *columns)

    def coordinates(self, state: ArrayLike) -> dict[str, NDArray[Any]]:
        """x, y, battery and damage of states. All are -1 for the three endings."""
        cell, battery, damage = self.ticks_of_state(state)
        y, x = np.divmod(cell, self.world.map.width)
        columns = (x, y, battery / self.rules.battery_max, damage / self.rules.damage_max)
        named = zip(self.variable_names, columns, strict=True)
        return {name: np.where(cell < 0, -1, column) for name, column in named}

    def file_variables(self) -> Mapping[str, NDArray[Any]]:
        """Battery and damage are written in ticks."""
        cell, battery, damage = self.ticks_of_state(np.arange(self.n_states))
        y, x = np.where(cell < 0, -1, np.divmod(cell, self.world.map.width))
        return dict(zip(self.variable_names, (x, y, battery, damage), strict=True))

    def program(self, language: str, notes: dict[str, Any]) -> str:
        return (prism_text if language == "prism" else jani_text)(self.world, self.rounding, notes)

    def own_observations(self) -> Observations:
        """What `CrackworldEnv` shows: x, y, battery and tile, but no damage.

        An ending stands for many places, and nobody acts in it. It gets the first observation.
        """
        width = self.rules.damage_max
        firsts = np.arange(0, self.running, width)
        x, y, battery, _ = self.coordinates(firsts).values()
        tile = self.rules.tile[self.ticks_of_state(firsts)[0]]
        env = CrackworldEnv(map=self.world.map, observe_tile=self.world.settings.observe_tile)
        rows = np.column_stack([x, y, battery, tile][: 3 + self.world.settings.observe_tile])
        index = np.append(np.arange(len(firsts)).repeat(width), [0] * len(ENDINGS))
        return Observations(env.observation_space, rows.astype(np.float32), index)

    def state_name(self, state: int) -> str:
        if state >= self.running:
            return f"state {state} ({ENDINGS[state - self.running].name.lower()})"
        values = ", ".join(f"{name}={value}" for name, value in self.coordinates(state).items())
        return f"state {state} ({values})"

    def policy_from_observations(self, table: ArrayLike) -> Floats:
        """The (state, action) table of a policy `table[cell, battery ticks, action]`."""
        shape = (len(self.rules.tile), self.rules.battery_max + 1, self.n_actions)
        if np.shape(table) != shape:
            raise InputError(f"An observation policy has shape {shape}, got {np.shape(table)}.")
        rows = np.asarray(table, np.float64)[self.cells, :0:-1].T.reshape(self.n_actions, -1, 1)
        policy = np.full((self.n_actions, self.n_states), 1 / self.n_actions)
        for action, row in enumerate(rows):
            policy[action, : self.running].reshape(len(row), -1)[:] = row
        return policy.T

    @cached_property
    def variables(self) -> Mapping[str, NDArray[Any]]:  # type: ignore[override]
        return sealed(self.coordinates(np.arange(self.n_states)))

    @cached_property
    def rewards(self) -> Mapping[str, Floats]:  # type: ignore[override]
        t, settings = self.transitions, self.world.settings
        entries = np.flatnonzero(t.target == self.running)
        reward = np.full(len(t.action), settings.reward_step)
        reward[t.row_ptr.searchsorted(entries, "right") - 1] += (
            settings.reward_goal * t.probability[entries]
        )
        reward[self.running * self.n_actions :] = 0
        return sealed({"reward": reward})

    @cached_property
    def enabled(self) -> Mask:
        return sealed(np.ones((self.n_states, self.n_actions), bool, order="F"))

    @cached_property
    def absorbing(self) -> Mask:
        return sealed(self.bad | self.labels["goal"])

    def _dynamics(self) -> Sequence[NDArray[Any]]:
        return [np.asarray(field) for field in (*self.lattice, self.cells, self.world.map.width)]

    @cached_property
    def transitions(self) -> Transitions:  # type: ignore[override]
        require_memory(330 * self.n_states, f"The explicit MDP of {self.n_states:,} states")
        width, states = self.n_actions, self.n_states
        row_ptr = np.zeros(states * width + 1, np.int64)

        def walk(target: NDArray[np.int32], probability: Floats) -> None:
            in_parallel(
                lambda first, last: _rows(self.lattice, first, last, row_ptr, target, probability),
                self.running // self.rules.damage_max,
                grain=500,
            )

        walk(np.empty(0, np.int32), np.empty(0))
        row_ptr[self.running * width + 1 :] = 1
        np.cumsum(row_ptr, out=row_ptr)
        target, probability = np.empty(row_ptr[-1], np.int32), np.empty(row_ptr[-1])
        walk(target, probability)
        loops = len(ENDINGS) * width
        target[-loops:], probability[-loops:] = np.arange(self.running, states).repeat(width), 1
        actions = np.tile(np.arange(width, dtype=np.int32), states)
        state_ptr = np.arange(states + 1) * width
        return sealed(Transitions(state_ptr, actions, row_ptr, target, probability))


class OffLattice(InputError):
    """A point that is no state. `index` is its position among the points given."""

    def __init__(self, message: str, index: int = 0) -> None:
        super().__init__(message)
        self.index = index


def _ticks(name: str, value: ArrayLike, per_unit: int, top: int) -> Ints:
    values = np.asarray(value, np.float64)
    ticks = np.rint(values * per_unit)
    # The slack admits values that went through float32, as observations do.
    with np.errstate(invalid="ignore"):
        good = (
            (np.abs(ticks / per_unit - values) <= 2e-7) & (ticks >= 0) & (ticks <= top * per_unit)
        )
    if not good.all():
        index = int(np.ravel(good).argmin())
        raise OffLattice(
            f"{name} = {np.ravel(values)[index]:.10g} is off the lattice: {name} goes from 0 to "
            f"{top} in steps of {1 / per_unit:g}.",
            index,
        )
    return ticks.astype(np.int64)


@kernel
def _rows(
    lattice: Lattice,
    first: int,
    last: int,
    row_ptr: Ints,
    target: NDArray[np.int32],
    probability: Floats,
) -> None:
    """Write the choices of the (battery, place) rows `first:last`, or count them if no `target`."""
    width, actions = lattice.damage_max, lattice.move.shape[1]
    arrivals = np.empty((actions + 4, width), np.int64)
    slips, shares = np.empty(5, np.int64), np.empty(5, np.int64)
    for row in range(first, last):
        battery, place = lattice.battery_max - row // lattice.places, row % lattice.places
        count = lattice.slip_count[place]
        for k in range(actions + count):
            there = lattice.move[place, k] if k < actions else lattice.slip[place, k - actions]
            tile = lattice.tile[there]
            after = lattice.next_battery[tile, int(k >= actions), battery]
            for damage in range(width):
                worn = lattice.next_damage[tile, damage]
                arrivals[k, damage] = state_number(lattice, there, after, worn)
        for damage in range(width):
            size = 0  # the distinct slip targets, in rising order
            for k in range(count if damage else 0):
                state, at = arrivals[actions + k, damage], 0
                while at < size and slips[at] < state:
                    at += 1
                if at == size or slips[at] != state:
                    for j in range(size, at, -1):
                        slips[j], shares[j] = slips[j - 1], shares[j - 1]
                    slips[at], shares[at] = state, 0
                    size += 1
                shares[at] += damage
            for action in range(actions):
                choice, aim = (row * width + damage) * actions + action, arrivals[action, damage]
                slipping = 0 if action == WAIT else size
                # Whole-number weights over one denominator: each probability is rounded once.
                own, before, merged = (width - damage * (action != WAIT)) * count, 0, 0
                for k in range(slipping):
                    before += slips[k] < aim
                    merged += slips[k] == aim
                if len(target) == 0:
                    row_ptr[choice + 1] = slipping + 1 - merged
                    continue
                start = row_ptr[choice]
                for k in range(slipping):
                    entry = start + k + (k >= before and not merged)
                    target[entry], probability[entry] = slips[k], shares[k] / (width * count)
                if merged:
                    own += shares[before]
                target[start + before], probability[start + before] = aim, own / (width * count)
