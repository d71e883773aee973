"""Episodes under a built-in shield, which the step kernel runs."""

from collections.abc import Callable
from functools import cache
from operator import index
from typing import Any, NamedTuple

import numba
import numpy as np
from numpy.typing import ArrayLike

from crackworld import InputError
from crackworld.support.jit import as_written, compiled, in_parallel, kernel
from crackworld.support.references import Address, Box, copied
from crackworld.support.rng import bits
from mdp_export import MDP
from mdp_export.mdp import Floats, Ints, Mask
from shields_formal.runtime.episodes import Batch, Run
from shields_formal.runtime.extension import learn
from shields_formal.runtime.prefetch import (
    CHOICES,
    LARGE,
    LINKS,
    ROWS,
    fetch_row,
    fetch_rows,
    fetch_step,
    fetch_successors,
)
from shields_formal.runtime.rule import (
    BLOCKED,
    BUDGET,
    PASSED,
    PLAYED,
    PROPOSAL,
    Memory,
    StepRule,
    advance,
    begin,
    decide,
    execute,
    fill_mask,
    is_weighed,
    new_memory,
    step_problem,
)
from shields_formal.runtime.tree import NO_CHOICE

LEAD = 3
"""In a batch, the episodes that take their step while one link of a later one is fetched."""


class CompiledBatch(Batch):
    """A `Batch` on the step kernel.

    A shield that learns keeps a `trace` of so many steps, and `growing(room)` gives its current
    rule with room for so many more nodes. `refusal` says why it cannot serve drawn actions.
    """

    def __init__(
        self,
        mdp: MDP,
        rule: StepRule,
        states: ArrayLike,
        key: int = 0,
        trace: int = 0,
        growing: Callable[[int], StepRule] | None = None,
        refusal: str | None = None,
    ) -> None:
        self.mdp, self._rule, self._growing, self._refusal = mdp, rule, growing, refusal
        starts = self._starts(states)
        self.memory = new_memory(len(starts), mdp.n_actions, trace)
        _begin(rule, self.memory, starts, key)

    def _are_starts(self, states: Ints) -> Mask:
        return self._rule.start_weight[states] > 0

    @property
    def states(self) -> Ints:
        return np.array(self.memory.episodes["state"])

    @property
    def risk_budget(self) -> Floats | None:
        budget = self.memory.episodes["budget"]
        return None if np.isnan(budget).any() else budget.clip(0, 1)

    def query(self, proposals: ArrayLike, rows: ArrayLike | None = None) -> tuple[Floats, Mask]:
        (episodes,) = self._rows(rows)
        played = self._table(proposals, episodes)
        status = self._spread(_query, episodes, played)
        self._raise_first(status, episodes)
        return played, status != PASSED

    def choose(self, actions: ArrayLike, rows: ArrayLike | None = None) -> Ints:
        if self._refusal:
            raise InputError(self._refusal)
        episodes, drawn = self._rows(rows, actions)
        executed = self._spread(_choose, episodes, drawn)
        self._raise_first(executed, episodes, drawn)
        return executed

    def mask(self, rows: ArrayLike | None = None) -> Mask:
        return _masks(self._rule, self.memory, *self._rows(rows))

    def overrule(self, actions: ArrayLike, rows: ArrayLike | None = None) -> None:
        episodes, executed = self._rows(rows, actions)
        other = self.memory.rows[episodes, PLAYED, executed] == 0
        episodes, now = episodes[other], self.memory.episodes
        self.memory.rows[episodes, PLAYED] = np.eye(self.mdp.n_actions)[executed[other]]
        now["choice"][episodes], now["queried"][episodes] = NO_CHOICE, 1 + BLOCKED

    def advance(
        self,
        actions: ArrayLike,
        states: ArrayLike,
        rows: ArrayLike | None = None,
        *,
        check: bool = True,
    ) -> None:
        arrays = self._rows(rows, actions, states)
        self._refuse_steps(self._spread(_advance, *arrays, commit=False), check, *arrays)
        self._spread(_advance, *arrays, commit=True)

    def end(self, rows: ArrayLike | None = None) -> None:
        if self._growing:
            (episodes,) = self._rows(rows)
            steps = np.minimum(self.memory.episodes["step"][episodes], len(self.memory.trace))
            _learn(self._growing(2 * int(steps.sum())), self.memory, episodes)

    def _proposal(self, e: int) -> Floats:
        return self.memory.rows[e, PROPOSAL]

    def _spread(self, work: Callable[..., Ints], *arrays: Any, **options: bool) -> Ints:
        """Call a kernel on slices of the episodes, in threads."""
        status = np.empty(len(arrays[0]), np.int64)

        def part(first: int, last: int) -> None:
            slices = (array[first:last] for array in arrays)
            status[first:last] = work(self._rule, self.memory, *slices, **options)

        in_parallel(part, len(status), grain=2000)
        return status


class CompiledRun(Run):
    """A `Run` whose methods take about a microsecond."""

    _batch: CompiledBatch

    def __init__(self, batch: CompiledBatch) -> None:
        self._batch = batch
        self._attach()

    def _attach(self) -> None:
        memory = self._batch.memory
        self._proposal, self._played = memory.rows[0, PROPOSAL], memory.rows[0, PLAYED]
        self._mask, self._budget = np.zeros(len(self._played), bool), memory.episodes["budget"]
        self._box = _box(_Held(self._batch._rule, memory, self._mask))
        self._call, self._address = _entry_point(self._box._numba_type_), self._box.address

    def __getstate__(self) -> CompiledBatch:
        return self._batch

    def __setstate__(self, batch: CompiledBatch) -> None:
        self._batch = batch
        self._attach()

    @property
    def risk_budget(self) -> float | None:
        budget = self._budget.item()
        return budget if budget <= 1 else 1.0 if budget > 1 else None  # the last case is NaN

    def query(self, proposal: ArrayLike) -> tuple[Floats, bool]:
        try:
            if len(proposal) != len(self._proposal):  # type: ignore[arg-type]
                raise ValueError
            self._proposal[...] = proposal
        except (TypeError, ValueError):
            actions = self._batch.mdp.actions
            raise InputError(
                f"A proposal is {len(actions)} probabilities, for {', '.join(actions)}; "
                f"got {proposal!r}."
            ) from None
        if (status := self._call(self._address, _QUERY, 0, 0)) < 0:
            raise self._batch.error(status, 0)
        return self._played.copy(), status != PASSED

    def choose(self, action: int) -> int:
        if self._batch._refusal:
            raise InputError(self._batch._refusal)
        if (executed := self._call(self._address, _CHOOSE, index(action), 0)) < 0:
            raise self._batch.error(executed, 0, action)
        return executed

    def mask(self) -> Mask:
        self._call(self._address, _MASK, 0, 0)
        return self._mask.copy()

    def advance(self, action: int, state: int) -> None:
        if (status := self._call(self._address, _ADVANCE, index(action), index(state))) < 0:
            raise self._batch.error(status, 0, action, state)


@as_written
@kernel
def _begin(rule: StepRule, memory: Memory, states: Ints, seed: int) -> None:
    for e in range(len(states)):
        begin(rule, memory, e, states[e], bits(bits(np.uint64(seed), 0), e))


@as_written
@kernel
def _query(rule: StepRule, memory: Memory, rows: Ints, distributions: Floats) -> Ints:
    status = np.empty(len(rows), np.int64)
    for i, e in enumerate(rows):
        for action in range(distributions.shape[1]):
            memory.rows[e, PROPOSAL, action] = distributions[i, action]
        status[i] = decide(rule, memory, e)
        for action in range(distributions.shape[1]):
            distributions[i, action] = memory.rows[e, PLAYED, action]
    return status


@as_written
@kernel
def _choose(rule: StepRule, memory: Memory, rows: Ints, actions: Ints) -> Ints:
    executed = np.empty(len(rows), np.int64)
    for i, e in enumerate(rows):
        executed[i] = execute(rule, memory, e, actions[i])
    return executed


@as_written
@kernel
def _masks(rule: StepRule, memory: Memory, rows: Ints) -> Mask:
    masks = np.empty((len(rows), memory.rows.shape[2]), np.bool_)
    for i, e in enumerate(rows):
        fill_mask(rule, memory, e, masks[i])
    return masks


@as_written
@kernel
def _advance(
    rule: StepRule, memory: Memory, rows: Ints, actions: Ints, states: Ints, commit: bool
) -> Ints:
    status = np.zeros(len(rows), np.int64)
    fetching = len(rows) - LINKS * LEAD if len(rule.t.target) >= LARGE else 0
    for i, e in enumerate(rows):
        if i < fetching:
            for link in range(LINKS):
                j = i + (LINKS - link) * LEAD
                later = memory.episodes[rows[j]]
                if commit:
                    fetch_step(rule, later["node"], later["state"], states[j], link)
                if not commit or is_weighed(rule, memory, later["step"]):
                    fetch_row(rule.t, later["state"], actions[j], link)
        if commit:
            advance(rule, memory, e, actions[i], states[i])
        else:
            status[i] = step_problem(rule, memory, e, actions[i], states[i])
    return status


@as_written
@kernel
def _learn(rule: StepRule, memory: Memory, rows: Ints) -> None:
    for e in rows:
        learn(rule, memory, e)


# Unpacking a rule's arrays at each call would take ten times as long as the query itself, so a
# run hands them over once, in a box.
class _Held(NamedTuple):
    rule: StepRule
    memory: Memory
    mask: Mask


_QUERY, _CHOOSE, _MASK, _ADVANCE = range(4)


@kernel
def _box(held: _Held) -> Any:
    return Box(copied(held))


@compiled(nogil=False)
def _operate(held: _Held, operation: int, action: int, state: int) -> int:
    rule, memory = held.rule, held.memory
    now, large = memory.episodes[0], len(rule.t.target) >= LARGE
    if operation == _QUERY:
        if large:  # these loads go on while Python runs
            fetch_successors(rule.t, now["state"], rule.t.state_ptr)
            if rule.tag == BUDGET:
                fetch_successors(rule.t, now["state"], rule.least)
                fetch_successors(rule.t, now["state"], rule.greatest)
        return decide(rule, memory, 0)
    if operation == _CHOOSE:
        return execute(rule, memory, 0, action)
    if operation == _MASK:
        fill_mask(rule, memory, 0, held.mask)
        return PASSED
    status = step_problem(rule, memory, 0, action, state)
    if status == PASSED:
        if large:
            fetch_step(rule, now["node"], now["state"], state, CHOICES)
            fetch_rows(rule.t, state, CHOICES)
        advance(rule, memory, 0, action, state)
        if large:
            fetch_rows(rule.t, state, ROWS)
    return status


@cache
def _entry_point(box_type: Any) -> Callable[[Any, int, int, int], int]:
    """`_operate` itself, without the dispatcher's look at its arguments' types."""
    return _operate.compile((Address(box_type), *[numba.int64] * 3))  # type: ignore[attr-defined]
