"""How a shield follows an environment: from what is observed to the model's state."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import gymnasium as gym
import numpy as np

from crackworld import CrackworldEnv, InputError
from mdp_export import MDP, CrackworldMDP
from shields_formal.episodes import ModelMismatch

StateOf = Callable[[Any, dict[str, Any]], int | Mapping[str, Any]]
"""From an observation and its `info` to a state's number, or to the values of its variables."""

NO_GUARANTEE = "so the shield's guarantee does not hold"


class Tracker(Protocol):
    def first(self, observation: Any, info: dict[str, Any]) -> int: ...

    def after(self, state: int, action: int, result: tuple[Any, ...]) -> int:
        """The state after a step, from what `env.step` returned."""


def tracker_for(env: gym.Env[Any, Any], mdp: MDP, state_of: StateOf | None) -> Tracker:
    if state_of is not None:
        return FunctionTracker(mdp, state_of)
    if isinstance(mdp, CrackworldMDP):
        return DamageTracker(env, mdp)
    return TableTracker(env, mdp)


class FunctionTracker:
    """The user's function names the state."""

    def __init__(self, mdp: MDP, state_of: StateOf) -> None:
        self.mdp, self.state_of = mdp, state_of
        self._numbers: dict[tuple[Any, ...], int] = {}

    def first(self, observation: Any, info: dict[str, Any]) -> int:
        found, variables = self.state_of(observation, info), self.mdp.variables
        if not isinstance(found, Mapping):
            return found
        if found.keys() != variables.keys():
            raise InputError(f"state_of must give the variables {list(variables)}, got {found}.")
        if not self._numbers:
            rows = zip(*(values.tolist() for values in variables.values()), strict=True)
            for state, row in enumerate(rows):
                self._numbers.setdefault(row, state)
        if (key := tuple(found[name] for name in variables)) not in self._numbers:
            raise ModelMismatch(f"{self.mdp.name} has no state {dict(found)}, {NO_GUARANTEE}.")
        return self._numbers[key]

    def after(self, state: int, action: int, result: tuple[Any, ...]) -> int:
        return self.first(result[0], result[4])


class DamageTracker:
    """Crackworld. Damage is never observed, but it follows from the tiles that were visited."""

    def __init__(self, env: gym.Env[Any, Any], mdp: CrackworldMDP) -> None:
        base, space = env.unwrapped, env.observation_space
        if not isinstance(base, CrackworldEnv):
            raise InputError(
                "This shield is for Crackworld. Give state_of for another environment."
            )
        # Other damage rules would never show in an observation, so compare the models.
        if CrackworldMDP(base.world).fingerprint != mdp.fingerprint:
            raise ModelMismatch(f"The shield was made for another map or rules, {NO_GUARANTEE}.")
        high = base.observation_space.high  # type: ignore[attr-defined]
        if not (
            isinstance(space, gym.spaces.Box)
            and np.array_equal(np.atleast_2d(space.high)[-1, : len(high)], high)
        ):
            raise InputError(
                "Put the shield inside wrappers that change Crackworld's observations."
            )
        rules = mdp.rules
        self.windowed, self.width = len(space.shape) > 1, mdp.world.map.width
        self.full, self.broken, self.running = rules.battery_max, rules.damage_max, mdp.running
        self.tile, self.next_damage = rules.tile.tolist(), rules.next_damage.tolist()
        cells, batteries = np.ogrid[: len(rules.tile), : self.full + 1]
        self.undamaged = mdp.state_of_ticks(cells, batteries, 0)
        self.worn_out = int(mdp.labels["fail_damage"].argmax())
        self.damage = self.damage_start = rules.damage_start

    def _state(self, observation: Any, *, stepped: bool) -> int:
        x, y, battery = (observation[-1] if self.windowed else observation).tolist()[:3]
        cell, ticks = int(y) * self.width + int(x), round(battery * self.full)
        if not (0 <= x < self.width and 0 <= cell < len(self.tile) and 0 <= ticks <= self.full):
            raise ModelMismatch(f"The observation {x, y, battery} is no state, {NO_GUARANTEE}.")
        self.damage = (
            self.next_damage[self.tile[cell]][self.damage] if stepped else self.damage_start
        )
        if (state := int(self.undamaged[cell, ticks])) >= self.running:
            return state
        return state + self.damage if self.damage < self.broken else self.worn_out

    def first(self, observation: Any, info: dict[str, Any]) -> int:
        return self._state(observation, stepped=False)

    def after(self, state: int, action: int, result: tuple[Any, ...]) -> int:
        return self._state(result[0], stepped=True)


class TableTracker:
    """The observation is the state's number. Behind a wrapper that changes it, `s` is."""

    def __init__(self, env: gym.Env[Any, Any], mdp: MDP) -> None:
        base: Any = env.unwrapped
        self.origin = range(mdp.n_states) if mdp.origin is None else mdp.origin.tolist()
        numbers = gym.spaces.Discrete(max(self.origin) + 1)
        self.base = None if env.observation_space == numbers else base
        if base.observation_space != numbers and self.base is not None:
            raise InputError(
                f"The observations are {env.observation_space}, not the numbers of the "
                f"{numbers.n:,} states of {mdp.name}. Give state_of."
            )
        if hasattr(base, "P") and base.observation_space == numbers:
            self._compare_table(base, mdp)
        self.copies: dict[tuple[int, int, int], dict[tuple[float, bool], int]] = defaultdict(dict)
        for step, entered in (mdp.entered or {}).items():
            self.copies[step[:3]][step.reward, step.terminated] = entered
        self.copies = {k: v for k, v in self.copies.items() if set(v.values()) != {k[2]}}
        if mdp.origin is not None and mdp.entered is None:
            raise InputError(
                f"Observations cannot tell the bad transitions of {mdp.name}. Give state_of."
            )

    def _compare_table(self, base: Any, mdp: MDP) -> None:
        """Other probabilities over the same successors would never show in a step."""
        t = mdp.transitions
        owners, pointers = t.owners().tolist(), t.row_ptr.tolist()
        entries = list(zip(t.target.tolist(), t.probability.tolist(), strict=True))
        for choice, (state, action) in enumerate(zip(owners, t.action.tolist(), strict=True)):
            if state != self.origin[state] or mdp.absorbing[state]:
                continue
            excess: Any = Counter()
            for probability, successor, *_ in base.P[state][action]:
                excess[successor] += probability
            for successor, probability in entries[pointers[choice] : pointers[choice + 1]]:
                excess[self.origin[successor]] -= probability
            if max(map(abs, excess.values())) > 1e-6:
                raise ModelMismatch(
                    f"The environment's table and the shield's model differ for "
                    f"{mdp.actions[action]} in {mdp.state_name(state)}, {NO_GUARANTEE}."
                )

    def first(self, observation: Any, info: dict[str, Any]) -> int:
        if self.base is not None and not hasattr(self.base, "s"):
            raise InputError("Put the shield inside wrappers that change the observations.")
        return int(observation if self.base is None else self.base.s)

    def after(self, state: int, action: int, result: tuple[Any, ...]) -> int:
        seen = int(result[0] if self.base is None else self.base.s)
        if not (options := self.copies.get((self.origin[state], action, seen))):
            return seen
        if len(entered := set(options.values())) == 1:
            return entered.pop()
        if (outcome := (float(result[1]), bool(result[2]))) not in options:
            raise ModelMismatch(
                f"Only the reward tells whether this step was bad, and {outcome[0]:g} is not in "
                f"the table, {NO_GUARANTEE}. Put the shield inside wrappers that change rewards."
            )
        return options[outcome]
