"""Any MDP as an environment for the learned shields, which see its episodes and nothing else."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike, NDArray

from crackworld import InputError
from crackworld.influence import Influence
from crackworld.settings import validated
from crackworld.simulator import check_batch, draw_actions
from crackworld.support.rng import stream_keys
from mdp_export import MDP
from mdp_export.limits import require_memory
from mdp_export.mdp import Floats, Ints, Mask
from mdp_export.observations import leaves
from shields_formal import policy_table
from shields_formal.sampled.counts import branch_keys
from shields_formal.verify.sampling import move
from shields_learned.environment import OUTCOMES, Actor, Places
from shields_learned.frames import ENDED, Frames, Trajectories, decision_points, numbered_frames
from shields_learned.settings import TaskSettings
from shields_learned.views import ListedView

DEFAULT_STEPS = 50


@dataclass(frozen=True)
class TaskEpisodes:
    """Finished episodes: what the agent saw, and the states `[step, episode]` behind that."""

    history: Trajectories
    states: NDArray[np.int32]
    outcomes: dict[str, Mask]
    """By episode: `success` is a visit to the goal, `failure` one to a bad state, and `timeout`
    the step limit. They overlap where an episode goes on after a failure."""

    def counts(self) -> dict[str, int]:
        """How many episodes had each outcome."""
        return {name: int(happened.sum()) for name, happened in self.outcomes.items()}

    def transitions(self) -> Ints:
        """Every step as a row (state, action, next state), episode by episode."""
        steps, episodes = decision_points(self.history)
        order = np.argsort(episodes, kind="stable")
        t, e = steps[order], episodes[order]
        columns = self.states[t, e], self.history.action[t, e], self.states[t + 1, e]
        return np.column_stack(columns).astype(np.int64)


@dataclass(init=False, repr=False, eq=False)
class TaskEnvironment:
    """An MDP as a `shields_learned.Environment`: give it to `train`, `freeze` or `LiveController`.

    An episode ends in an absorbing state or after `steps`. Each step shows the observation, the
    actions available, the reward, and whether the state is bad. `seeks` says what is rewarded:
    the model's first "reward", or else entering the "goal", or else "nothing".

    Args:
        mdp: The task.
        steps: The length of an episode; by default the task's own, or else 50.
        options: `history_length`, the observations in a predictor's window (1), and
            `min_updates`, the fewest gradient steps in an iteration of training (80).
    """

    mdp: MDP
    view: ListedView
    observation: NDArray[np.int32]  # [state]: its number in the view, or `ENDED`
    rewards: Floats  # [transition]

    def __init__(self, mdp: MDP, steps: int | None = None, **options: Any) -> None:
        if mdp.lattice is not None:
            raise InputError("Crackworld is an environment already. Pass `mdp.world`.")
        steps = mdp.episode_steps or DEFAULT_STEPS if steps is None else steps
        settings = validated(TaskSettings, {"max_steps": steps} | options)
        self.mdp, self.steps, self.live = mdp, settings.max_steps, ~mdp.absorbing
        if not self.live[mdp.starts[mdp.start_weights > 0]].any():
            raise InputError(f"{mdp.name} starts where nothing can change, so it has no episodes.")
        self.goal = mdp.labels.get("goal", np.zeros(mdp.n_states, bool))
        t = mdp.transitions
        choice = np.repeat(np.arange(len(t.action)), np.diff(t.row_ptr))
        self._keys = branch_keys(mdp)
        self.seeks, self.rewards = self._paid(choice)

        shown = np.hstack([_values(mdp)[self.live], mdp.enabled[self.live]], dtype=np.float32) + 0
        rows = np.ascontiguousarray(shown).view(f"V{4 * shown.shape[1]}").ravel()
        _, first, number = np.unique(rows, return_index=True, return_inverse=True)
        self.observation = np.full(mdp.n_states, ENDED, np.int32)
        self.observation[self.live] = number
        values, available = np.hsplit(shown[first], [-mdp.n_actions])
        self.view = ListedView(mdp.name, mdp.actions, values.copy(), available > 0, settings)

    def _paid(self, choice: Ints) -> tuple[str, Floats]:
        """What is rewarded, and the reward of each transition.

        Where a reward depends on the next state, its mean would betray the probabilities.
        """
        mdp, t = self.mdp, self.mdp.transitions
        name = next(iter(mdp.rewards), None)
        source, rewards = t.owners()[choice], np.zeros(len(choice))
        if name is not None and name not in mdp.averaged_rewards:
            rewards = mdp.rewards[name][choice]
        elif name is not None and mdp.entered:
            paid = {(s.state, s.action, there): s.reward for s, there in mdp.entered.items()}
            own = source if mdp.origin is None else mdp.origin[source]
            steps = zip(own.tolist(), t.action[choice].tolist(), t.target.tolist(), strict=True)
            rewards = np.array([paid.get(step, 0.0) for step in steps])
        if rewards[self.live[source]].any():
            return "reward", rewards
        rewards = (self.goal[t.target] & ~self.goal[source]).astype(np.float64)
        return "goal" if rewards.any() else "nothing", rewards

    def play(self, controller: Actor, episodes: int, seed: int = 0) -> TaskEpisodes:
        """Run episodes to their end. Episode `e` has the same start and luck in any batch.

        Args:
            controller: `controller(history, step, running)` gives the running episodes' actions.
            episodes: How many.
            seed: For the starts and the dynamics.
        """
        return self._play(lambda seen, _, t, running: controller(seen, t, running), episodes, seed)

    def play_table(self, agent: ArrayLike, episodes: int, seed: int = 0) -> TaskEpisodes:
        """As `play`, for an `agent` that is a table [state, action] of probabilities."""
        table, keys = policy_table(self.mdp, agent), stream_keys(seed, "actions", episodes)

        def act(_: Trajectories, states: Ints, t: int, running: Ints) -> Ints:
            return draw_actions(np.ascontiguousarray(table[states]), keys[running], t)

        return self._play(act, episodes, seed)

    def _play(self, act: Callable[..., ArrayLike], episodes: int, seed: int) -> TaskEpisodes:
        check_batch(episodes, self.steps)
        mdp, shape = self.mdp, (self.steps + 1, episodes)
        seen = Trajectories(
            np.full(shape, ENDED, np.int32), np.zeros(shape, bool), np.zeros(shape, np.uint8),
            np.zeros(shape), np.zeros(episodes, np.int32), mdp.n_actions,
        )  # fmt: skip
        states, success = np.zeros(shape, np.int32), np.zeros(episodes, bool)
        running, keys = np.arange(episodes), stream_keys(seed, "dynamics", episodes)
        draws = stream_keys(seed, "starts", episodes) * 2.0**-64
        now = mdp.starts[mdp.start_weights.cumsum()[:-1].searchsorted(draws, "right")]
        for t in range(self.steps + 1):
            states[t, running], seen.length[running] = now, t
            seen.observation[t, running], seen.failed[t, running] = (
                self.observation[now],
                mdp.bad[now],
            )
            success[running] |= self.goal[now]
            running, now = running[self.live[now]], now[self.live[now]]
            if t == self.steps or not len(running):
                break
            actions = np.asarray(act(seen, now, t, running))
            choices, now = self._move(now, actions, keys[running], t)
            paid = self.rewards[self._keys.searchsorted(choices * mdp.n_states + now)]
            seen.action[t, running], seen.reward[t, running] = actions, paid
        outcomes: dict[str, Any] = {"success": success} if "goal" in mdp.labels else {}
        outcomes |= {"failure": seen.failed.any(axis=0), "timeout": seen.observation[-1] != ENDED}
        return TaskEpisodes(seen, states, outcomes)

    def _move(
        self, states: Ints, actions: NDArray[Any], keys: NDArray[np.uint64], t: int
    ) -> tuple[Ints, Ints]:
        whole = actions.shape == states.shape and actions.dtype.kind in "iu"
        if not whole or actions.min() < 0 or actions.max() >= self.mdp.n_actions:
            raise InputError(
                f"Give each of the {len(states)} running episodes one action from 0 to "
                f"{self.mdp.n_actions - 1}, got {actions}."
            )
        choices, after = move(self.mdp.transitions, states, actions.astype(np.int64), keys, t)
        if choices[wrong := choices.argmin()] < 0:
            name, state = self.mdp.actions[actions[wrong]], self.mdp.state_name(states[wrong])
            raise InputError(f"The action {name} is not available in {state}.")
        return choices, after

    def frames(self, states: Ints) -> Frames:
        """What these states show, as the learner packs it. Those that absorb show anything."""
        return numbered_frames(self.observation[states].clip(min=0), self.mdp.n_actions)

    def places(self) -> Places:
        """A frozen table has a row for each state."""
        return Places(self.live, self.frames(np.flatnonzero(self.live)), self.mdp.enabled)

    def influence(self, table: Floats, blocked: Floats, seed: int) -> Influence:
        """The exact visits, and derivatives of the risk, success, timeout and allowed ratio.

        By the policy gradient theorem, a derivative by `table[s, a]` is the sum over the steps of
        the probability of being in s, times the figure's value after a.
        """
        from scipy.sparse import csr_array

        mdp, t, live = self.mdp, self.mdp.transitions, self.live
        require_memory(8 * OUTCOMES * self.steps * mdp.n_states, f"Freezing {mdp.name}")
        owner, shape = t.owners(), (len(t.action), mdp.n_states)
        moves = csr_array((t.probability, t.target, t.row_ptr), shape)
        shares = np.where(live[owner], table[owner, t.action], 0)
        mix = csr_array((shares, np.arange(len(owner)), t.state_ptr), shape[::-1])
        forward, nowhere = (mix @ moves).T.tocsr(), np.zeros_like(live)
        decided = np.column_stack([mdp.bad, self.goal, nowhere, nowhere])  # the figure is then 1
        going = live[:, None] & ~decided
        masses = [mdp.start_distribution()[:, None] * going]
        for _ in range(self.steps - 1):
            masses.append(forward @ masses[-1] * going)
        visits = np.sum([mass[:, -1] for mass in masses], axis=0)
        gain = decided.astype(np.float64)
        gain[:, -1] = live * (np.average(blocked, weights=visits) - blocked) / visits.sum()
        values, gradient = (
            np.column_stack([mdp.bad, self.goal, live, 0.0 * live]),
            np.zeros((shape[0], OUTCOMES)),
        )
        for mass in reversed(masses):
            after = moves @ values
            gradient += mass[owner] * after
            values = mix @ after * going + gain
        # An action that is not available gets the mean, which adds nothing to any spread.
        by_action = np.repeat((mix @ gradient)[:, None], mdp.n_actions, axis=1)
        by_action[owner, t.action] = gradient
        return Influence(visits, by_action)


def _values(mdp: MDP) -> Floats:
    """The numbers that each state's observation shows, as [state, column]."""
    seen = mdp.observations
    numbered = (
        part if part.dtype.kind in "biuf" else np.unique(part.astype(str), return_inverse=True)[1]
        for part in leaves(seen.batch)
    )
    values = np.hstack([part.reshape(len(seen), -1) for part in numbered])[seen.index]
    if isinstance(seen.space, gym.spaces.Discrete) and mdp.variables:
        # Where the variables follow from the number, as a row and a column do, they spell it out.
        spelt, one = np.column_stack([*mdp.variables.values()]), np.zeros(len(seen), np.intp)
        one[seen.index] = np.arange(mdp.n_states)
        values = np.hstack([values, spelt[:, (spelt == spelt[one[seen.index]]).all(axis=0)]])
    return np.asarray(values, np.float64)
