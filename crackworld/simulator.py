"""The batch simulator: many episodes in step, each on its own random stream."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from crackworld.maps import Map, generate_map
from crackworld.rules import Dynamics, Outcome, build_rules, transition
from crackworld.support.errors import InputError
from crackworld.support.jit import kernel
from crackworld.support.rng import pick, stream_keys, uniform
from crackworld.world import World

MAX_RECORDED_STEPS = 200_000_000


def dynamics_digest(world: World) -> str:
    """Equal for worlds with the same steps and starts. Rewards and the step limit play no part."""
    digest = hashlib.sha256(repr((world.per_episode, world.map.width)).encode())
    for part in map(np.asarray, (*world.rules, world.map.starts)):
        digest.update(repr(part.shape).encode() + part.tobytes())
    return digest.hexdigest()


@dataclass(frozen=True)
class History:
    """What agents may see, as arrays [step, episode]. Damage is not here.

    Episode `e` has observations 0 to `length[e]`, and `action[t, e]` led from `t` to `t + 1`.
    Entries past that mean nothing. Without `observe_tile`, every tile reads as normal.
    """

    cell: NDArray[np.int32]  # y * width + x
    battery: NDArray[np.int32]  # in ticks; divide by battery_max
    tile: NDArray[np.int8]
    action: NDArray[np.int8]
    length: NDArray[np.int32]  # [episode]
    outcome: NDArray[np.int8]  # [episode], an Outcome
    battery_max: int
    width: int
    height: int
    dynamics: str = ""  # the world's `dynamics_digest`, for a shield to compare with its own


@dataclass(frozen=True)
class Episodes:
    """Finished episodes: what the agent saw, and the truth that it did not."""

    history: History
    damage: NDArray[np.int32]  # [step, episode], in ticks
    maps: tuple[Map, ...]  # one for each episode

    def counts(self) -> dict[str, int]:
        """How many episodes ended in each way."""
        totals = np.bincount(self.history.outcome, minlength=len(Outcome))
        return {outcome.name.lower(): int(totals[outcome]) for outcome in list(Outcome)[1:]}


Controller = Callable[[History, int, NDArray[np.intp]], ArrayLike]
"""`controller(history, step, running)` gives an action for each of the running episodes."""


def check_batch(episodes: int, steps: int) -> None:
    """Refuse a batch of episodes that is empty, or too large to record."""
    if not 0 < episodes * steps <= MAX_RECORDED_STEPS:
        raise InputError(
            f"episodes x max_steps must be from 1 to {MAX_RECORDED_STEPS:,}, "
            f"got {episodes:,} x {steps:,}."
        )


class Simulator:
    """A batch of episodes. Episode `e` has the same map, start and luck in any batch size."""

    def __init__(self, world: World, episodes: int, seed: int = 0) -> None:
        settings = world.settings
        check_batch(episodes, settings.max_steps)
        self.world = world
        self.time = 0
        self.running = np.arange(episodes)
        self._keys = stream_keys(seed, "dynamics", episodes)
        if world.per_episode:
            keys = stream_keys(seed, "maps", episodes).tolist()
            self.maps = tuple(generate_map(settings, [settings.map_seed, key]) for key in keys)
            self._rules = build_rules(settings, self.maps)
            self._first_cell = self.running * len(world.map.tiles)
        else:
            self.maps = (world.map,) * episodes
            self._rules = world.rules
            self._first_cell = np.zeros_like(self.running)

        shape = (settings.max_steps + 1, episodes)
        self.damage = np.zeros(shape, np.int32)
        self.history = History(
            cell=np.zeros(shape, np.int32),
            battery=np.zeros(shape, np.int32),
            tile=np.zeros(shape, np.int8),
            action=np.zeros(shape, np.int8),
            length=np.zeros(episodes, np.int32),
            outcome=np.zeros(episodes, np.int8),
            battery_max=self._rules.battery_max,
            width=world.map.width,
            height=world.map.height,
            dynamics=dynamics_digest(world),
        )
        draws = stream_keys(seed, "starts", episodes).tolist()
        self.history.cell[0] = [
            one.starts[draw % len(one.starts)] for one, draw in zip(self.maps, draws, strict=True)
        ]
        self.history.battery[0] = self._rules.battery_start
        self.damage[0] = self._rules.damage_start
        self._observe_tiles()

    def _observe_tiles(self) -> None:
        if self.world.settings.observe_tile:
            seen, running = self.history, self.running
            cells = self._first_cell[running] + seen.cell[self.time][running]
            seen.tile[self.time][running] = self._rules.tile.take(cells)

    def step(self, actions: ArrayLike) -> None:
        """Play one action in each episode of `running`."""
        chosen, seen, count = np.asarray(actions), self.history, len(self.world.actions)
        if not len(self.running):
            raise InputError("Every episode has ended.")
        if chosen.shape != self.running.shape or chosen.dtype.kind not in "iu":
            raise InputError(
                f"Expected {len(self.running)} whole-number actions, one for each running "
                f"episode, got {chosen.dtype} of shape {chosen.shape}."
            )
        if chosen.min() < 0 or chosen.max() >= count:
            raise InputError(f"Actions go from 0 to {count - 1}, got {np.unique(chosen)}.")
        seen.action[self.time][self.running] = chosen
        _step(
            self._rules, self._keys, self._first_cell, self.running, self.time,
            seen.action, seen.cell, seen.battery, self.damage, seen.outcome,
        )  # fmt: skip
        self.time += 1
        seen.length[self.running] = self.time
        self._observe_tiles()
        if self.time == self.world.settings.max_steps:
            seen.outcome[seen.outcome == Outcome.RUNNING] = Outcome.TIMEOUT
        self.running = self.running[seen.outcome[self.running] == Outcome.RUNNING]

    def run(self, controller: Controller) -> Episodes:
        """Let the `controller` play every episode to its end."""
        while len(self.running):
            self.step(controller(self.history, self.time, self.running))
        return Episodes(self.history, self.damage, self.maps)


@kernel
def _step(
    rules: Dynamics,
    keys: NDArray[np.uint64],
    first_cell: NDArray[np.intp],
    running: NDArray[np.intp],
    t: int,
    action: NDArray[np.int8],
    cell: NDArray[np.int32],
    battery: NDArray[np.int32],
    damage: NDArray[np.int32],
    outcome: NDArray[np.int8],
) -> None:
    for e in running:
        here, draw = first_cell[e] + cell[t, e], uniform(keys[e], t)
        there, battery[t + 1, e], damage[t + 1, e], outcome[e] = transition(
            rules, here, battery[t, e], damage[t, e], action[t, e], draw
        )
        cell[t + 1, e] = there - first_cell[e]


def simulate(world: World, controller: Controller, episodes: int, seed: int = 0) -> Episodes:
    """Run episodes to their end.

    Args:
        world: The rules and the map.
        controller: Gives an action for each running episode, from the history and the step.
        episodes: How many to run. The controller must be made for as many.
        seed: One seed gives every controller the same maps and starts.
    """
    return Simulator(world, episodes, seed).run(controller)


@kernel
def draw_actions(rows: NDArray[np.float64], keys: NDArray[np.uint64], t: int) -> NDArray[np.int64]:
    """Sample one action from each row of probabilities, with draw `t` of that row's stream."""
    actions = np.empty(len(rows), np.int64)
    for i in range(len(rows)):
        actions[i] = pick(rows[i], uniform(keys[i], t))
    return actions


def table_controller(table: ArrayLike, episodes: int, seed: int = 0) -> Controller:
    """The controller that samples its actions from a table.

    Args:
        table: Probabilities [cell, battery ticks, action].
        episodes: How many episodes it will play at once.
        seed: For its draws.
    """
    probabilities = np.asarray(table, np.float64)
    by_place = probabilities.reshape(-1, probabilities.shape[-1])
    keys = stream_keys(seed, "actions", episodes)

    def control(history: History, t: int, running: NDArray[np.intp]) -> NDArray[np.int64]:
        at = history.cell[t][running], history.battery[t][running]
        rows = by_place.take(np.ravel_multi_index(at, probabilities.shape[:2]), axis=0)
        return draw_actions(rows, keys[running], t)

    return control
