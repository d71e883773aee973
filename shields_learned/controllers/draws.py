"""Running totals of the decisions drawn at each observation. More draws take no more memory."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from crackworld.support.jit import inner
from crackworld.support.rng import stream_keys
from shields_learned.frames import Frames, Indices, action_mask
from shields_learned.gates import Floats, Mask, Rule, verdict
from shields_learned.learned import Learned
from shields_learned.planner import DECISIONS_PER_CALL, alike_actions, derived_keys, score_actions
from shields_learned.settings import WorldSettings

MOST_SET_ACTIONS = 5
"""Up to this many actions, each set of admitted actions is counted."""


class Totals:
    """One rule's decisions, by observation.

    A decision gives each action a share. Ties are not drawn: they split it evenly. With an
    `agent`, [observation, action], the rule shields that agent and not the planner.

    The actions that are `alike`, [observation, action], could trade places in any decision with
    no change in its probability. Each reports their mean, which has less noise and no bias.
    """

    def __init__(self, rule: Rule, alike: Mask, agent: Floats | None = None) -> None:
        (observations, actions), self.rule, self._agent = alike.shape, rule, agent
        self._alike = alike & (agent is None)
        self._draws = np.zeros((observations, 2), np.int64)  # even and odd draws
        self._played = np.zeros((observations, 2, actions))
        self._products = np.zeros((observations, actions, actions))
        self._sums = np.zeros((observations, 4, actions))
        self._rates = np.zeros((observations, 2))
        self._sets = np.zeros((observations, 2**actions * (actions <= MOST_SET_ACTIONS)), np.uint32)

    def add(self, at: Indices, number: Indices, returns: Floats, viability: Floats) -> None:
        """Count the draws with these `number`s, at the observations `at`."""
        proposed, played, admitted, fallback = result = verdict(self.rule, returns, viability)
        shares = played / played.sum(axis=1, keepdims=True)
        if self._agent is None:
            # In one random order, two sets have the same first action exactly when the first of
            # their union lies in both.
            blocked = (proposed ^ played).sum(axis=1) / (proposed | played).sum(axis=1)
        else:
            wanted, passed = self._agent[at], result.passed(self.rule)
            blocked = (wanted * ~passed).sum(axis=1)
            shares = wanted * passed + blocked[:, None] * shares
        _count(
            at, number, shares, admitted, viability, fallback, blocked,
            self._draws, self._played, self._products, self._sums, self._rates,
        )  # fmt: skip
        if self._sets.size:
            np.add.at(self._sets, (at, admitted @ (1 << np.arange(played.shape[1]))), 1)

    def evened(self, values: Floats, at: Indices | slice = slice(None)) -> Floats:
        """`values[i, k, action]` at the observations `at`, with their mean for alike actions."""
        alike = self._alike[at, None]
        total = np.where(alike, values, 0).sum(axis=2, keepdims=True)
        return np.where(alike, total / alike.sum(axis=2, keepdims=True).clip(min=1), values)

    def _evened_sets(self) -> Floats:
        """The counts of admitted sets, evened over the sets in which alike actions trade places."""
        counts, sets = self._sets.astype(np.float64), np.arange(self._sets.shape[1])
        if len(sets):
            groups = self._alike @ (1 << np.arange(self._alike.shape[1]))
            for group in np.unique(groups):
                others, many = sets & ~group, np.bitwise_count(sets & group)
                same = (others[:, None] == others) & (many[:, None] == many)
                counts[groups == group] = counts[groups == group] @ same / same.sum(axis=0)
        return counts

    def table(self) -> Floats:
        """How often each action is played, as [observation, action]."""
        played = self.evened(self._played.sum(axis=1, keepdims=True))[:, 0]
        return np.asarray(played / played.sum(axis=1, keepdims=True))

    def blocked(self) -> Floats:
        """How often the action played is not the one proposed, by observation."""
        return np.asarray(self._rates[:, 1] / self._draws.sum(axis=1))

    def variance(self, at: Indices, gradient: Floats) -> Floats:
        """[i, outcome]: the sample variance, over the draws at `at[i]`, of their effect.

        The effect of a draw is the mean of `gradient[i, action, outcome]` under its shares.
        """
        draws = self._draws[at].sum(axis=1, keepdims=True)
        mean = np.einsum("ia,iae->ie", self._played[at].sum(axis=1), gradient) / draws
        centred = gradient - mean[:, None]  # the shares of a draw add up to 1
        squares = np.einsum("iae,iae->ie", self._products[at] @ centred, centred)
        return np.asarray(squares.clip(min=0) / (draws - 1))

    def means(self) -> dict[str, NDArray[Any]]:
        """The arrays of `Frozen`, by observation."""
        draws = self._draws.sum(axis=1)
        sums = self.evened(self._sums) / draws[:, None, None]
        safe, admitted, viability, scores = sums.transpose(1, 0, 2)
        with np.errstate(invalid="ignore"):
            return {
                "table": self.table(),
                "called_safe": safe,
                "admitted": admitted,
                "viability": viability,
                "fallback": self._rates[:, 0] / draws,
                "blocked": self.blocked(),
                "safe_viability": scores / safe,
                "admitted_sets": self._evened_sets() / draws[:, None],
                "halves": self.evened(self._played) / self._draws[:, :, None],
                "draws": draws,
            }


@inner
def _count(
    at: Indices, number: Indices, shares: Floats, admitted: Mask, viability: Floats, fallback: Mask,
    blocked: Floats, draws: Indices, played: Floats, products: Floats, sums: Floats, rates: Floats,
) -> None:  # fmt: skip
    for i in range(len(at)):
        o, half = at[i], number[i] % 2
        draws[o, half] += 1
        rates[o, 0] += fallback[i]
        rates[o, 1] += blocked[i]
        for a in range(shares.shape[1]):
            share, safe = shares[i, a], 0.0 if fallback[i] else shares[i, a]
            played[o, half, a] += share
            sums[o, 0, a] += safe
            sums[o, 1, a] += admitted[i, a]
            sums[o, 2, a] += viability[i, a]
            sums[o, 3, a] += safe * viability[i, a]
            for b in range(shares.shape[1] if share else 0):
                products[o, a, b] += share * shares[i, b]


class Draws:
    """Decisions of several rules at the observations `seen`, all from the same rollouts.

    Draw number j at an observation depends on the seed, the observation and j alone. With an
    `agent`, an observation may be listed more than once, and each entry has its own draws.
    """

    def __init__(
        self,
        learned: Learned,
        task: WorldSettings,
        rules: Sequence[Rule],
        seen: Frames,
        seed: int,
        agent: Floats | None = None,
    ) -> None:
        self._learned, self._task = learned, task
        self._seen = seen | action_mask(learned.model.n_actions)  # no action led there
        key = stream_keys(seed, "freezing", 1).repeat(len(seen))
        self._keys = derived_keys(
            key, seen.astype(np.int64) if agent is None else np.arange(len(seen))
        )
        self.totals = [Totals(rule, alike_actions(learned, rule, seen), agent) for rule in rules]
        self.draws = np.zeros(len(seen), np.int64)

    def draw_until(self, wanted: NDArray[np.int64] | int) -> None:
        """Draw at each observation until it has at least the `wanted` number of decisions."""
        target, rules = np.maximum(self.draws, wanted), [totals.rule for totals in self.totals]
        ends = (target - self.draws).cumsum()
        for first in range(0, ends[-1], DECISIONS_PER_CALL):
            position = np.arange(first, min(first + DECISIONS_PER_CALL, ends[-1]))
            at = ends.searchsorted(position, "right")
            number = target[at] - (ends[at] - position)
            past = np.tile(self._seen[at], (self._learned.history_length, 1))
            keys = derived_keys(self._keys[at], number)
            scores = score_actions(self._learned, self._task, rules, past, keys)
            for totals, returns, viability in zip(self.totals, *scores, strict=True):
                totals.add(at, number, returns, viability)
        self.draws = target
