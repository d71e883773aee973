"""The backward pass that decides where to pass a known agent, and the bound that it gives.

For a price λ of risk and a rate ρ, it minimises blocked - ρ * queries + λ * risk over shields that
pass classically safe proposals, otherwise pass or play the classical fallback, and are classical
after the last step and after a bad state.
"""

from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from crackworld.support.jit import as_written, inlined, inner, kernel
from crackworld.support.lanes import DOUBLES, load, prefetch, spread, store, where
from mdp_export import MDP
from mdp_export.mdp import Floats, Mask
from shields_formal.runtime.simulation import AgentTask
from shields_formal.tailoring.plans import Bound, Plan
from shields_formal.values.risks import least_risk
from shields_formal.values.step import Form, action_values, block_span, mix, scratch
from shields_formal.values.sweeps import Sweeps, by_action


class _Costs(NamedTuple):
    drawn: bool  # whether each action passes on its own, or the whole distribution does
    price: Floats  # [channel]; a channel is a linear mix of blocked, queries and risk
    per_block: Floats
    per_query: Floats
    agent: Floats
    shares: Floats  # the agent again, as `mix` takes it
    safe: Mask
    menu: Mask  # the risky actions that may be passed


class Tail(NamedTuple):
    """The channels' values [channel, state] with some steps to go."""

    steps: int
    values: Floats


class Planner:
    """Backward passes for one agent, each of which also tightens `bound`."""

    def __init__(self, mdp: MDP, task: AgentTask) -> None:
        self.mdp, self.task, self.sweeps, self.least = mdp, task, Sweeps(mdp), least_risk(mdp)
        self.shares = self.sweeps.shares(task.agent.T)
        # Any shield is asked at least once, unless the episode is over, and at most `steps` times.
        self.bound = Bound(
            [(0, -1, mdp.from_start(np.where(mdp.absorbing, 0.0, 1.0))), (0, 1, -task.steps)]
        )
        # After a bad state the classical shield rules: its counts there, by the steps left.
        self._pinned = np.flatnonzero(mdp.absorbing)
        self._after = np.zeros((task.steps + 1, 3, len(self._pinned)))
        bad = np.flatnonzero(mdp.bad & ~mdp.absorbing)
        if len(bad):
            history = np.zeros((task.steps + 1, 3, len(bad)))
            for left, values in self._passes(np.eye(3), np.zeros(3), self.least.safe):
                history[left] = values[:, bad]
            self._pinned = np.concatenate([self._pinned, bad])
            self._after = np.concatenate([self._after, history], axis=2)
        self._after[:, 2] = mdp.bad[self._pinned]

    def _passes(
        self,
        basis: Floats,
        price: Floats,
        menu: Mask | None = None,
        steps: int | None = None,
        vetoes: Mask | None = None,
        after: Tail | None = None,
    ) -> Iterator[Tail]:
        """The values with 1 to `steps` steps to go, or from `after` on, in two reused arrays."""
        steps, menu = steps or self.task.steps, self.mdp.enabled if menu is None else menu
        per_block, per_query, per_risk = np.ascontiguousarray(basis.T)
        tables = self.task.agent, self.shares, by_action(self.least.safe), by_action(menu)
        costs = _Costs(self.task.drawn, price, per_block, per_query, *tables)
        done, values = after or (0, np.outer(per_risk, self.least.values))
        values, spare, no_veto = values.copy(), np.empty_like(values), np.empty((0, 0), bool)
        for left in range(done + 1, steps + 1):
            veto = (
                no_veto if vetoes is None or steps - left >= len(vetoes) else vetoes[steps - left]
            )
            self.sweeps.run(_choose, costs, values, spare, veto)
            values, spare = spare, values
            values[:, self._pinned] = basis @ self._after[left]
            yield Tail(left, values)

    def plan(
        self, price: float, rate: float, tables: Floats | None = None, vetoes: Mask | None = None
    ) -> Plan:
        """The best plan; an infinite price gives the classical shield. Fills the arrays given."""
        classical = price == np.inf
        weights = np.array([1, -rate, 0 if classical else price])
        menu = self.least.safe if classical else None
        for left, values in self._passes(np.eye(3), weights, menu, vetoes=vetoes):
            if tables is not None:
                tables[-left] = values[2].clip(0, 1)
        totals = values[:, self.mdp.starts] @ self.mdp.start_weights
        if not classical:
            self.bound.points.append((price, rate, float(weights @ totals)))
        return Plan(float(totals[0]), float(totals[1]), float(totals[2]), price, rate)

    def tail(
        self,
        price: float,
        rate: float,
        steps: int,
        menu: Mask | None = None,
        after: Tail | None = None,
        vetoes: Mask | None = None,
    ) -> Tail:
        """Only the minima, with `steps` steps to go: a third of a plan's work."""
        basis = np.array([[1, -rate, price]], np.float64)
        return deque(self._passes(basis, np.ones(1), menu, steps, vetoes, after), maxlen=1)[0]

    def minimum(self, price: float, rate: float, *, hurry: bool = False) -> float:
        """The minimum at the start, for the bound.

        At rate 0 no step earns anything, so in a `hurry` the first steps alone bound it from below.
        """
        steps = -(-self.task.steps // 4) if hurry and rate == 0 else self.task.steps
        total = self.mdp.from_start(self.tail(price, rate, steps).values[0])
        self.bound.points.append((price, rate, total))
        return total

    def first_vetoes(
        self,
        price: float,
        rate: float,
        steps: int,
        menu: Mask | None = None,
        after: Tail | None = None,
    ) -> Mask:
        """The actions [action, state] that the best plan blocks with `steps` steps to go."""
        vetoes = np.zeros((1, self.mdp.n_actions, self.mdp.n_states), bool)
        self.tail(price, rate, steps, menu, after, vetoes)
        return np.asarray(vetoes[0])


@as_written
@kernel
def _choose(
    form: Form, low: int, high: int, costs: _Costs, values: Floats, out: Floats, veto: Mask
) -> None:
    one, room = scratch(form)
    q = np.zeros((len(values), one.shape[0], one.shape[1]))
    blocked, passed = np.empty((len(values), DOUBLES)), np.empty((len(one), DOUBLES), np.bool_)
    for block in range(low, high):
        for channel in range(len(values)):
            action_values(form, values[channel], block, 0.0, q[channel], room)
        first, size = block_span(form, block)
        if len(values) == 1 and costs.drawn and not len(veto):
            _take_least(costs, q[0], first, size)
        else:
            _settle(costs, q, first, size, blocked, passed, veto)
        for channel in range(len(values)):
            mix(form, block, q[channel], costs.shares, out[channel])


@inner
def _settle(
    costs: _Costs, q: Floats, first: int, size: int, blocked: Floats, passed: Mask, veto: Mask
) -> None:
    """Turn `q[channel, action, i]`, the value of playing an action, into that of proposing it."""
    channels, actions, _ = q.shape
    for i in range(0, size, DOUBLES):
        state, n = first + i, size - i
        for channel in range(channels):
            value = _fall_back(costs, q[channel], i, state, n, costs.drawn)
            store(blocked[channel], 0, DOUBLES, value + costs.per_block[channel])
        _select(costs, q, i, state, n, blocked, passed)
        for action in range(actions):
            ok = load(passed[action], 0, DOUBLES)
            for channel in range(channels):
                row, replaced = q[channel, action], load(blocked[channel], 0, DOUBLES)
                value = where(ok, load(row, i, DOUBLES), replaced)
                store(row, i, DOUBLES, costs.per_query[channel] + value)
            if len(veto):
                proposed, safe = (
                    load(costs.agent[action], state, n),
                    load(costs.safe[action], state, n),
                )
                store(veto[action], state, n, where(ok | safe, 0.0, proposed) > 0)


@inner
def _take_least(costs: _Costs, q: Floats, first: int, size: int) -> None:
    """`_settle` for one channel and drawn actions, where the lesser value decides."""
    per_block, per_query = costs.per_block[0], costs.per_query[0]
    for i in range(0, size, DOUBLES):
        state, n = first + i, size - i
        replaced = _fall_back(costs, q, i, state, n, True) + per_block
        for action in range(len(q)):
            prefetch(costs.safe[action], state + 4 * size)
            prefetch(costs.menu[action], state + 4 * size)
            kept, safe = load(q[action], i, DOUBLES), load(costs.safe[action], state, n)
            ok = safe | (load(costs.menu[action], state, n) & (kept <= replaced))
            store(q[action], i, DOUBLES, per_query + where(ok, kept, replaced))


@inlined
def _fall_back(costs: _Costs, q: Floats, i: int, state: int, n: int, drawn: bool) -> Any:
    """A channel's value of playing the classical fallback, in the `n` states from `state` on."""
    mass = value = weights = spread(0.0)
    for action in range(0 if drawn else len(q)):
        mass += load(costs.agent[action], state, n) * load(costs.safe[action], state, n)
    for action in range(len(q)):
        weight = where(load(costs.safe[action], state, n), 1.0, 0.0)
        if not drawn:
            weight = weight * where(mass > 0, load(costs.agent[action], state, n), 1.0)
        weights += weight
        value += weight * load(q[action], i, DOUBLES)
    return value / weights


@inlined
def _select(
    costs: _Costs, q: Floats, i: int, state: int, n: int, blocked: Floats, passed: Mask
) -> None:
    """Decide what passes, by what passing each action gains over a block."""
    gain = risky = barred = spread(0.0)
    for action in range(len(passed)):
        saved = spread(0.0)
        for channel in range(len(q)):
            loss = load(blocked[channel], 0, DOUBLES) - load(q[channel, action], i, DOUBLES)
            saved += costs.price[channel] * loss
        safe, menu = load(costs.safe[action], state, n), load(costs.menu[action], state, n)
        store(passed[action], 0, DOUBLES, safe | (menu & (saved >= 0)))
        if not costs.drawn:
            share = load(costs.agent[action], state, n)
            gain += share * saved
            risky += where(safe, 0.0, share)
            barred += where(safe | menu, 0.0, share)
    for action in range(0 if costs.drawn else len(passed)):
        store(passed[action], 0, DOUBLES, (risky == 0) | ((barred == 0) & (gain >= 0)))
