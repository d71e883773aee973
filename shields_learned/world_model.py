"""The tabular world model, and imagination: rollouts sampled from its counts."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from crackworld.support.jit import inner
from crackworld.support.rng import bits
from shields_learned.frames import (
    FAILED,
    RUNNING,
    Frames,
    Indices,
    Record,
    Trajectories,
    action_mask,
    decision_points,
    observation_numbers,
    windows,
    without_action,
)

Words = NDArray[np.uint64]
Halves = NDArray[np.uint32]
Earned = NDArray[np.float32]


class Sampler(NamedTuple):
    """Counts laid out for sampling. A state is an index into `observations`.

    A row is `first entry << 32 | entries`, and an entry is `frame << 32 | state`. A successor has
    as many entries as its count, so one uniform index draws it with its exact frequency.

    Where episodes go on after a failure, each state has a second copy for the rollouts that have
    failed. They show the frame of a failure, and go on earning rewards.
    """

    observations: Frames  # rising, the two endings first
    rows: Words  # [state, action]
    entries: Words
    rewards: Earned  # [entry], or empty


class Continuation(NamedTuple):
    """Who acts after a rollout's first step: one of a state's first `slots` rows, at random."""

    rows: Words  # [state, slot]
    slots: NDArray[np.uint8]  # [state]


@dataclass(frozen=True, eq=False)
class WorldModel:
    """How often each observation and action led to each next observation, or to an ending."""

    n_actions: int
    transitions: Words = field(default_factory=lambda: np.empty(0, np.uint64))
    """Distinct and rising: `(observation | action) << 32 | next observation`, plus 1 if the step
    was a failure after which the episode went on."""
    counts: NDArray[np.int64] = field(default_factory=lambda: np.empty(0, np.int64))
    rewards: NDArray[np.float64] = field(default_factory=lambda: np.empty(0))
    """The sum of the rewards of each transition. Empty where rewards are known beforehand."""
    available: NDArray[np.bool_] | None = None
    """[observation number, action]. None in Crackworld, which offers every action everywhere."""

    def updated(self, history: Record) -> "WorldModel":
        """This model, with the transitions of finished episodes counted too."""
        (steps, episodes), mask = decision_points(history), action_mask(self.n_actions)
        before, after = windows(history, steps + 1, episodes, 2)
        source, target = without_action(before, mask) | after & mask, without_action(after, mask)
        if isinstance(history, Trajectories):
            target |= history.failed[steps + 1, episodes] & (target >= RUNNING)
        seen = np.append(self.transitions, source.astype(np.uint64) << 32 | target)
        transitions, index = np.unique(seen, return_inverse=True)
        counts = np.bincount(index, np.append(self.counts, np.ones(len(steps))))
        rewards = self.rewards
        if isinstance(history, Trajectories):
            paid = np.append(rewards, history.reward[steps, episodes])
            rewards = np.bincount(index, paid).astype(np.float64)
        return replace(
            self, transitions=transitions, counts=counts.astype(np.int64), rewards=rewards
        )

    def offered(self, frames: Frames) -> NDArray[np.bool_]:
        """The actions available at each frame's observation, as [i, action]."""
        if self.available is None:
            return np.ones((len(frames), self.n_actions), bool)
        return self.available[observation_numbers(frames, self.n_actions)]

    def untried(self, frames: Frames) -> NDArray[np.bool_]:
        """The available actions that training never played at each observation, as [i, action]."""
        seen = without_action(frames, action_mask(self.n_actions))
        pairs = seen[:, None] | np.arange(self.n_actions, dtype=np.uint64)
        return self.offered(frames) & ~np.isin(pairs, self.transitions >> 32)

    @cached_property
    def sampler(self) -> Sampler:
        width, mask = self.n_actions, action_mask(self.n_actions)
        source, target = (self.transitions >> 32).astype("u4"), self.transitions.astype("u4")
        origin, arrival = without_action(source, mask), without_action(target, mask)
        seen = np.unique(np.concatenate([np.array([FAILED, mask + 1], "u4"), origin, arrival]))
        row = seen.searchsorted(origin) * width + (source & mask)
        # An action never tried stays in place for no reward, as every action does after an ending.
        untried = np.flatnonzero(np.bincount(row, minlength=len(seen) * width) == 0)
        row, failing = np.append(row, untried), target & 1
        after = np.append(seen.searchsorted(arrival) + failing * len(seen), untried // width)
        counts = np.append(self.counts, np.ones_like(untried))
        paid = np.zeros(len(row), np.float32)
        paid[: len(self.rewards)] = self.rewards / self.counts[: len(self.rewards)]
        if failing.any():
            row = np.append(row, row + len(seen) * width)
            after = np.append(after, after % len(seen) + len(seen))
            counts, paid = np.tile(counts, 2), np.tile(paid, 2)
        order = np.argsort(row, kind="stable")
        row, after, counts, paid = row[order], after[order], counts[order], paid[order]
        first = np.flatnonzero(np.diff(row, prepend=-1))
        counts //= np.gcd.reduceat(counts, first)[row]  # most rows shrink to one entry
        sizes = np.add.reduceat(counts, first)
        rows = (np.cumsum(sizes) - sizes) << 32 | sizes
        shown = np.append(seen, np.full_like(seen, FAILED))
        frames = (shown[after] | row % width).astype(np.uint64)
        entries = np.repeat(frames << 32 | after.astype(np.uint64), counts)
        rewards = paid[:0] if self.available is None else paid.repeat(counts)
        return Sampler(seen, rows.astype(np.uint64).reshape(-1, width), entries, rewards)

    def continuation(
        self, actions: NDArray[np.integer], count: ArrayLike | None = None
    ) -> Continuation:
        """For `imagine`: play one of the first `count` of `actions[state]`, by default of all."""
        rows = self.sampler.rows
        chosen = np.resize(actions, (len(rows), actions.shape[1])).astype(np.intp)
        counts = np.resize(actions.shape[1] if count is None else count, len(rows))
        return Continuation(np.take_along_axis(rows, chosen, axis=1), counts.astype(np.uint8))

    @cached_property
    def uniform(self) -> Continuation:
        """The continuation that plays each available action equally often."""
        offered = self.offered(self.sampler.observations)
        return self.continuation(np.argsort(~offered, axis=1, kind="stable"), offered.sum(axis=1))

    def imagine(
        self,
        past: Frames,
        keys: Words,
        rollouts: int,
        depth: int,
        kept: int,
        continuation: Continuation | None = None,
        earned: Earned | None = None,
    ) -> Frames:
        """Roll out `depth` steps from each window of `past[frame, i]`, with its random key.

        The result holds the last `kept` frames, real ones first where the rollout is shorter, as
        [frame, (i, first action, rollout)]. Later actions are uniform without a `continuation`.
        Each rollout's learned rewards are added to its entry of `earned`.
        """
        sampler, now = self.sampler, without_action(past[-1], action_mask(self.n_actions))
        states = sampler.observations.searchsorted(now).clip(max=len(sampler.observations) - 1)
        states[sampler.observations[states] != now] = -1
        lanes, real = self.n_actions * rollouts, max(kept - depth, 0)
        trace = np.empty((kept, len(now) * lanes), np.uint32)
        if real:
            trace[:real].reshape(real, -1, lanes)[:] = past[-real:, :, None]
        if earned is None:
            earned = np.zeros(trace.shape[1] if len(sampler.rewards) else 0, np.float32)
        later = continuation or self.uniform
        noise = np.empty((lanes * depth + 1) // 2, np.uint64)
        _roll(
            sampler, later.rows.ravel(), later.rows.shape[1], later.slots, states, now,
            self.offered(now), keys, depth, noise, noise.view(np.uint32),
            np.empty(lanes, np.uint64), np.empty(lanes, np.uint32), trace, earned,
        )  # fmt: skip
        return trace


@inner
def _roll(
    sampler: Sampler, later: Words, n_slots: int, count: NDArray[np.uint8], states: Indices,
    now: Frames, offered: NDArray[np.bool_], keys: Words, depth: int, noise: Words, draws: Halves,
    words: Words, places: Halves, trace: Frames, earned: Earned,
) -> None:  # fmt: skip
    """All rollouts of a decision advance together, so that their look-ups overlap.

    Look-ups and arithmetic take turns in short loops, of which the arithmetic ones vectorise.
    `noise`, its halves `draws`, `words` and `places` are room for one decision.
    """
    u64, u32, half = np.uint64, np.uint32, np.uint64(32)
    n_actions, slots, lanes = sampler.rows.shape[1], u32(n_slots), len(words)
    rollouts, entries, rewards = lanes // n_actions, sampler.entries, sampler.rewards
    unkept = depth - len(trace)
    for i in range(len(states)):
        key, state, here = keys[i], states[i], now[i]
        skipped = max(unkept, 0) if state < 0 else 0
        for j in range(u64(skipped * lanes // 2), u64(len(noise))):
            noise[j] = bits(key, j)
        action = 0
        while action < n_actions:
            first, rolled = action * rollouts, offered[i, action]
            while action < n_actions and offered[i, action] == rolled:
                row = sampler.rows[state, action]
                for j in range(u64(action * rollouts), u64((action + 1) * rollouts)):
                    words[j] = row
                action += 1
            size = action * rollouts - first
            word, gain = words[first:], earned[i * lanes + first :]
            for step in range(skipped, depth):
                out, draw = (
                    trace[max(step - unkept, 0), i * lanes + first :],
                    draws[step * lanes + first :],
                )
                if state < 0 or not rolled:  # never seen, or not offered: it stays in place
                    for j in range(size):
                        out[j] = here | u32(u64(draw[j]) * u64(u32(n_actions)) >> half)
                    for j in range(0 if step else size):
                        out[j] = here | u32((first + j) // rollouts)
                    continue
                if step:  # a draw picks the action, and the fraction that is left, the successor
                    if len(rewards):
                        for j in range(size):
                            scaled = u64(draw[j]) * u64(count[u32(word[j])])
                            places[j], draw[j] = u32(word[j]) * slots + (scaled >> half), scaled
                    else:
                        for j in range(size):
                            scaled = u64(draw[j]) * u64(slots)
                            places[j], draw[j] = u32(word[j]) * slots + (scaled >> half), scaled
                    for j in range(size):
                        word[j] = later[places[j]]
                for j in range(size):
                    places[j] = (word[j] >> half) + (u64(draw[j]) * u64(u32(word[j])) >> half)
                for j in range(size):
                    word[j] = entries[places[j]]
                for j in range(size if len(rewards) else 0):
                    gain[j] += rewards[places[j]]
                for j in range(size if step >= unkept else 0):
                    out[j] = word[j] >> half
