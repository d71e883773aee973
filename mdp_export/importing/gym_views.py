"""The observations of a table or of Crackworld, as the wrappers around it show them."""

import copy
from typing import Any

import gymnasium as gym
import numpy as np

from crackworld import InputError
from mdp_export.gridworld.model import CrackworldMDP
from mdp_export.importing.gym_layers import may_change_observations, remembers_steps, wrappers_of
from mdp_export.mdp import MDP
from mdp_export.observations import Observations, hashable


def viewed(mdp: MDP, env: gym.Env[Any, Any]) -> MDP:
    """A model that was just made, with the observations of `env`, which are found on first use."""
    if _changing(env):
        mdp.see(lambda: _through(env, mdp))
    elif mdp.lattice is None:
        mdp.see(mdp.numbered_observations())
    return mdp


def _changing(env: gym.Env[Any, Any]) -> list[Any]:
    """The wrappers that may change observations, from the inside out."""
    return list(filter(may_change_observations, reversed(wrappers_of(env))))


def _through(env: gym.Env[Any, Any], mdp: MDP) -> Observations:
    # The wrappers are copied, as they may learn from what they see. The bare environment is only
    # borrowed, since a function in a wrapper may hold on to it.
    base = env.unwrapped
    before = dict(vars(base))
    try:
        return _shown(copy.deepcopy(env, {id(base): base}), mdp)
    finally:
        vars(base).clear()
        vars(base).update(before)


def _shown(env: gym.Env[Any, Any], mdp: MDP) -> Observations:
    base: Any = env.unwrapped
    world = mdp if isinstance(mdp, CrackworldMDP) else None
    bare = mdp.own_observations() if world else mdp.numbered_observations()
    seen, states = list(bare), np.unique(bare.index, return_index=True)[1]
    places = np.column_stack(world.ticks_of_state(states)[:2]).tolist() if world else []

    def show(wrapper: Any, row: int, damage: int) -> Any:
        if world:  # a wrapper may read the environment as well as its observation
            base._state = (*places[row], damage)
        else:
            base.s = row
        return copy.deepcopy(wrapper.observation(copy.deepcopy(seen[row])))

    rows, worn = range(len(seen)), world.rules.damage_max - 1 if world else 0
    for wrapper in _changing(env):
        if not remembers_steps(wrapper):
            shown = [show(wrapper, row, 0) for row in rows]
            if all(hashable(show(wrapper, r, worn)) == hashable(shown[r]) for r in reversed(rows)):
                seen = shown
                continue
        raise InputError(
            f"What {type(wrapper).__name__} shows depends on more than the present observation, "
            f"so the states of {mdp.name} have no one observation each. Make the model from the "
            "environment inside that wrapper."
        )
    final = Observations.of(env.observation_space, seen)
    return final.reindexed(final.index[bare.index])
