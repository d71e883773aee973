"""How a shield follows an environment: from what is observed to the model's state."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import gymnasium as gym
import numpy as np
from gymnasium.envs.toy_text import CliffWalkingEnv, FrozenLakeEnv, TaxiEnv

from crackworld import CrackworldEnv, InputError
from mdp_export import MDP, CrackworldMDP
from mdp_export.importing.gym_layers import Trust, may_change_observations, wrappers_of
from mdp_export.keys import Key
from shields_formal.claims import Claim
from shields_formal.environments.matching import NO_GUARANTEE
from shields_formal.environments.simulated import KeyTracker
from shields_formal.runtime.episodes import ModelMismatch

StateOf = Callable[[Any, dict[str, Any]], int | Mapping[str, Any]]
"""From an observation and its `info` to a state's number, or to the values of its variables."""

AMBIGUOUS = -1


class Tracker(Protocol):
    def first(self, observation: Any, info: dict[str, Any]) -> int: ...

    def after(self, state: int, action: int, result: tuple[Any, ...]) -> int:
        """The state after a step, from what `env.step` returned."""


def tracker_for(
    env: gym.Env[Any, Any],
    mdp: MDP,
    state_of: StateOf | None,
    key: Key | None,
    trust: Trust,
    claim: Claim,
) -> Tracker:
    if state_of is None and mdp.keys:
        return KeyTracker(env, mdp, key, trust, claim)
    if key is not None:
        raise InputError("key goes with a model that was explored with it, and not with state_of.")
    if state_of is None and isinstance(mdp, CrackworldMDP):
        return DamageTracker(env, mdp)
    tracker = TableTracker(env, mdp) if state_of is None else FunctionTracker(mdp, state_of)
    return tracker if mdp.origin is None or mdp.entered is None else CopyTracker(tracker, mdp)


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
            for state, row in zip(range(self.mdp.own_states), rows, strict=False):
                self._numbers[row] = AMBIGUOUS if row in self._numbers else state
        if (key := tuple(found[name] for name in variables)) not in self._numbers:
            raise ModelMismatch(f"{self.mdp.name} has no state {dict(found)}, {NO_GUARANTEE}.")
        if (state := self._numbers[key]) == AMBIGUOUS:
            raise InputError(
                f"Several states of {self.mdp.name} have {dict(found)}. Let state_of give the "
                "state's number."
            )
        return state

    def after(self, state: int, action: int, result: tuple[Any, ...]) -> int:
        return self.first(result[0], result[4])


class DamageTracker:
    """Crackworld. Damage is never observed, but it follows from the tiles that were visited."""

    def __init__(self, env: gym.Env[Any, Any], mdp: CrackworldMDP) -> None:
        if not isinstance(env.unwrapped, CrackworldEnv):
            raise InputError(
                "This shield is for Crackworld. Give state_of for another environment."
            )
        self.base, rules = env.unwrapped, mdp.rules
        self.broken, self.running = rules.damage_max, mdp.running
        self.tile, self.next_damage = rules.tile.tolist(), rules.next_damage.tolist()
        cells, batteries = np.ogrid[: len(rules.tile), : rules.battery_max + 1]
        self.undamaged = mdp.state_of_ticks(cells, batteries, 0)
        self.worn_out = int(mdp.labels["fail_damage"].argmax())
        self.damage = self.damage_start = rules.damage_start

    def _state(self, visible: tuple[int, int]) -> int:
        if (state := int(self.undamaged[visible])) >= self.running:
            return state
        return state + self.damage if self.damage < self.broken else self.worn_out

    def first(self, observation: Any, info: dict[str, Any]) -> int:
        self.damage = self.damage_start
        return self._state(self.base.visible)

    def after(self, state: int, action: int, result: tuple[Any, ...]) -> int:
        visible = self.base.visible
        self.damage = self.next_damage[self.tile[visible[0]]][self.damage]
        return self._state(visible)


class TableTracker:
    """The bare environment's observation is the state's number. Where that is hidden, `s` is."""

    def __init__(self, env: gym.Env[Any, Any], mdp: MDP) -> None:
        base: Any = env.unwrapped
        numbers = gym.spaces.Discrete(mdp.own_states)
        if base.observation_space != numbers:
            raise InputError(
                f"The observations are {base.observation_space}, not the numbers of the "
                f"{numbers.n:,} states of {mdp.name}. Give state_of."
            )
        self.hiding = [type(w).__name__ for w in wrappers_of(env) if may_change_observations(w)]
        known = isinstance(base, FrozenLakeEnv | CliffWalkingEnv | TaxiEnv)
        self.base: Any = base if known or self.hiding else None
        if mdp.origin is not None and mdp.entered is None:
            raise InputError(
                f"Observations cannot tell the bad transitions of {mdp.name}. Give state_of."
            )

    def first(self, observation: Any, info: dict[str, Any]) -> int:
        if self.hiding and not hasattr(self.base, "s"):
            raise InputError(
                f"{self.hiding[-1]} may change the observations, and the environment keeps no "
                "state number `s`. Put that wrapper outside the shield, or give state_of."
            )
        return int(observation if self.base is None else self.base.s)

    def after(self, state: int, action: int, result: tuple[Any, ...]) -> int:
        return int(result[0] if self.base is None else self.base.s)


class CopyTracker:
    """Another tracker names the table's state, and the step says which copy of it was entered."""

    def __init__(self, tracker: Tracker, mdp: MDP) -> None:
        assert mdp.origin is not None and mdp.entered is not None
        self.tracker, self.origin = tracker, mdp.origin.tolist()
        self.copies: dict[tuple[int, int, int], dict[tuple[float, bool], int]] = defaultdict(dict)
        for step, entered in mdp.entered.items():
            self.copies[step[:3]][step.reward, step.terminated] = entered
        self.copies = {k: v for k, v in self.copies.items() if set(v.values()) != {k[2]}}

    def first(self, observation: Any, info: dict[str, Any]) -> int:
        return self.tracker.first(observation, info)

    def after(self, state: int, action: int, result: tuple[Any, ...]) -> int:
        seen = self.tracker.after(state, action, result)
        if not (options := self.copies.get((self.origin[state], action, seen))):
            return seen
        if len(entered := set(options.values())) == 1:
            return entered.pop()
        if (outcome := (float(result[1]), bool(result[2]))) not in options:
            raise ModelMismatch(
                f"Only the reward tells whether this step was bad, and {outcome[0]:g} is not in "
                f"the table, {NO_GUARANTEE}."
            )
        return options[outcome]
