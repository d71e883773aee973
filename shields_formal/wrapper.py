"""Any formal shield around a Gymnasium environment."""

import random
from collections.abc import Sequence
from operator import index
from typing import Any

import gymnasium as gym
import numpy as np

from crackworld import InputError
from crackworld.settings import suggestion
from mdp_export.mdp import Mask
from shields_formal.episodes import ModelMismatch, Run
from shields_formal.shield import Shield
from shields_formal.trackers import StateOf, tracker_for


class ShieldWrapper(gym.Wrapper[Any, Any, Any, Any], gym.utils.RecordConstructorArgs):
    """Replaces each action that the shield blocks, and leaves the spaces as they are.

    `info` gains `proposed_action`, `executed_action` and `intervened`. A step that the model rules
    out raises `ModelMismatch`. Crackworld and environments whose observation is the state's number
    are followed as they are; any other needs `state_of`. If the environment numbers its actions
    differently from the model, `actions` gives the model's name for each.

    >>> from mdp_export import from_gymnasium
    >>> from shields_formal import make_shield
    >>> env = gym.make("CliffWalking-v1")
    >>> env = ShieldWrapper(env, make_shield(from_gymnasium(env), "classical", engine="sweep"))
    >>> _ = env.reset(seed=0)
    >>> env.action_masks()
    array([ True, False,  True,  True])
    """

    def __init__(
        self,
        env: gym.Env[Any, Any],
        shield: Shield,
        *,
        state_of: StateOf | None = None,
        actions: Sequence[str] | None = None,
    ) -> None:
        gym.utils.RecordConstructorArgs.__init__(
            self, shield=shield, state_of=state_of, actions=actions, _disable_deepcopy=True
        )
        super().__init__(env)
        mdp, names = shield.mdp, shield.mdp.actions if actions is None else actions
        if env.action_space != gym.spaces.Discrete(len(names)) or len(set(names)) < len(names):
            raise InputError(
                f"The actions are {env.action_space}, but the shield has {', '.join(names)}. "
                "Give `actions`: a different one of the model's names for each."
            )
        for name in names:
            if name not in mdp.actions:
                raise InputError(
                    f"The model has no action {name!r}. {suggestion(name, mdp.actions)}"
                )
        self._to_model = [mdp.actions.index(name) for name in names]
        self._to_env = {action: own for own, action in enumerate(self._to_model)}
        for action, name in enumerate(mdp.actions):
            if action not in self._to_env and (mdp.enabled[:, action] & ~mdp.absorbing).any():
                raise InputError(f"The shield may play {name}, which `actions` leaves out.")
        self.shield = shield
        self._order = None if actions is None else np.array(self._to_model)
        self._enabled = None if mdp.enabled.all() else mdp.enabled
        self._tracker = tracker_for(env, mdp, state_of)
        self._random: random.Random | None = None
        self._run: Run | None = None
        self.model_state = -1
        """The number, in the shield's model, of the current state."""

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict[str, Any]]:
        if self._run is not None:
            self._run.end()
        self._run = None
        observation, info = self.env.reset(seed=seed, options=options)
        if seed is not None or self._random is None:
            self._random = random.Random(seed)
        self.model_state = self._tracker.first(observation, info)
        self._run = self.shield.start(self.model_state, self._random.getrandbits(63))
        return observation, info

    def action_masks(self) -> Mask:
        """Which actions the shield would pass now, as sb3-contrib's MaskablePPO reads it."""
        if self._run is None:
            raise gym.error.ResetNeeded("Call reset() before action_masks().")
        return self._run.mask() if self._order is None else self._run.mask()[self._order]

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        run, state, proposed = self._run, self.model_state, index(action)
        if run is None:
            raise gym.error.ResetNeeded("Call reset() before step().")
        if not 0 <= proposed < len(self._to_model):
            raise InputError(f"Actions go from 0 to {len(self._to_model) - 1}, got {action}.")
        wanted = self._to_model[proposed]
        if self._enabled is not None and not self._enabled[state, wanted]:
            wanted = self._any_passing()
        played = run.choose(wanted)
        executed = self._to_env[played]
        self._run = None  # if anything below fails, the shield has lost track until a reset
        result = self.env.step(executed)
        self.model_state = self._tracker.after(state, played, result)
        run.advance(played, self.model_state)
        self._run = run
        info = {
            **result[4],
            "proposed_action": proposed,
            "executed_action": executed,
            "intervened": executed != proposed,
        }
        return result[0], result[1], result[2], result[3], info

    def _any_passing(self) -> int:
        """What is proposed in place of an action that the model disables."""
        assert self._random
        if not len(passing := np.flatnonzero(self.action_masks())):
            where = self.shield.mdp.state_name(self.model_state)
            raise ModelMismatch(f"The model ends in {where}, but the environment goes on.")
        return self._to_model[self._random.choice(passing.tolist())]
