"""Models from Gymnasium environments that have a transition table."""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.toy_text import CliffWalkingEnv, FrozenLakeEnv, TaxiEnv
from numpy.typing import ArrayLike

from crackworld import CrackworldEnv, InputError
from mdp_export.checks import Bad, Draft, check_rows, set_starts
from mdp_export.copies import with_bad
from mdp_export.lattice import CrackworldMDP
from mdp_export.limits import check_size
from mdp_export.mdp import MDP


def from_gymnasium(
    env: gym.Env[Any, Any] | str,
    bad: Bad = "bad",
    *,
    starts: ArrayLike | None = None,
    **arguments: Any,
) -> MDP:
    """The MDP of the table `env.unwrapped.P`. An id goes to `gym.make`, with `arguments`.

    State `s` is the observation `s`. Bad or terminating transitions lead to further states, as
    `mdp.origin` records, so no step is added. `bad` defaults to FrozenLake's holes, CliffWalking's
    falls and Taxi's illegal pick-ups and drop-offs. `starts` default to `initial_state_distrib`.

    >>> from_gymnasium("FrozenLake-v1").bad.nonzero()[0]
    array([ 5,  7, 11, 12])
    """
    if isinstance(env, str):
        try:
            env = gym.make(env, **arguments)
        except (gym.error.Error, ImportError, KeyError, TypeError, ValueError) as error:
            reason = str(error).split(" was raised from")[0]
            raise InputError(f"Cannot make {env}: {reason}") from None
    elif arguments:
        raise InputError(f"{', '.join(arguments)} can only go with an environment's id.")
    base: Any = env.unwrapped
    name = base.spec.id if base.spec else type(base).__name__
    default = isinstance(bad, str) and bad == "bad"
    if isinstance(base, CrackworldEnv):
        if not default or starts is not None:
            raise InputError("Crackworld's bad states and starts follow from its settings and map.")
        return CrackworldMDP(base.world)
    if getattr(base, "fickle_passenger", False):
        raise InputError(f"{name}'s table leaves out the fickle passenger. Turn that option off.")

    draft, terminated = _read_table(base, name)
    usual = _describe(base, draft)
    if default and usual is None:
        raise InputError(
            f"Say what is bad in {name} (--bad): state numbers such as 5,7 or a condition on "
            "transitions such as 'reward<=-10'."
        )
    starts = getattr(base, "initial_state_distrib", None) if starts is None else starts
    if starts is None:
        raise InputError(f"{name} has no initial_state_distrib. Give its starts.")
    set_starts(draft, starts)
    check_rows(draft)
    return with_bad(draft, usual if default and usual else bad, terminated)


def _read_table(base: Any, name: str) -> tuple[Draft, Any]:
    spaces = (base.observation_space, base.action_space)
    numbered = all(isinstance(s, gym.spaces.Discrete) and s.start == 0 for s in spaces)
    if not hasattr(base, "P") or not numbered:
        raise InputError(
            f"{name} has no transition table. That takes Discrete spaces that start at 0, and "
            "P[state][action] = [(probability, next state, reward, terminated), ...]."
        )
    states, actions = (int(space.n) for space in spaces)
    check_size(name, states, actions)
    entries, row_ptr = [], [0]
    for state, action in np.ndindex(states, actions):
        try:
            for probability, successor, reward, ended in base.P[state][action]:
                entries.append((float(probability), int(successor), float(reward), bool(ended)))
        except (LookupError, TypeError, ValueError):
            raise InputError(
                f"{name}: P[{state}][{action}] is no list of "
                "(probability, next state, reward, terminated)."
            ) from None
        row_ptr.append(len(entries))
    probabilities, targets, rewards, terminated = np.array(entries).reshape(-1, 4).T.copy()
    draft = Draft(
        name=name,
        state_ptr=np.arange(states + 1) * actions,
        action=np.tile(np.arange(actions), states),
        actions=[str(action) for action in range(actions)],
        row_ptr=np.array(row_ptr),
        target=targets.astype(np.int64),
        probability=probabilities,
        starts=np.zeros(0, np.int64),
        rewards={"reward": {"branches": rewards}},
    )
    return draft, terminated > 0


def _describe(base: Any, draft: Draft) -> Bad | None:
    """Name the actions, variables and labels of a known environment, and say what is bad in it."""
    states = np.arange(draft.n_states)
    if isinstance(base, FrozenLakeEnv):
        draft.actions = ["left", "down", "right", "up"]
        draft.variables = {"row": states // base.ncol, "col": states % base.ncol}
        draft.labels = {"hole": np.ravel(base.desc) == b"H", "goal": np.ravel(base.desc) == b"G"}
        return "hole"
    if isinstance(base, CliffWalkingEnv):
        draft.actions = ["up", "right", "down", "left"]
        draft.variables = {"row": states // base.shape[1], "col": states % base.shape[1]}
        draft.labels = {"goal": states == states[-1]}
        return "reward==-100"
    if isinstance(base, TaxiEnv):
        draft.actions = ["south", "north", "east", "west", "pickup", "dropoff"]
        columns = np.array([tuple(base.decode(state)) for state in states]).T
        draft.variables = dict(
            zip(("row", "col", "passenger", "destination"), columns, strict=True)
        )
        draft.labels = {"goal": columns[2] == columns[3]}
        return "reward==-10"
    return None
