"""Proven bounds on the probability of ever reaching a set. `docs/exact-values.md` has the method.

Strongly connected components are solved one by one, successors first, each by the cheapest method
that closes its bounds: iteration, a checked linear solve, or elimination in long decimals.
"""

from typing import NamedTuple

import numpy as np

from crackworld import InputError
from crackworld.support.jit import as_written, inner, kernel
from mdp_export import Transitions
from mdp_export.mdp import Floats, Ints, Mask
from mdp_export.queries import Direction
from shields_formal.values.graph import (
    Index,
    acyclic_order,
    attractor,
    components,
    end_components,
    graph_of,
)
from shields_formal.values.unbounded.component import Component, Solution, cut_out
from shields_formal.values.unbounded.elimination import solve_in_decimals
from shields_formal.values.unbounded.interval_iteration import (
    LOWER,
    TIGHT,
    UPPER,
    VALUE,
    WIDEST,
    Goal,
    Problem,
    sweep,
    sweep_components,
)

BUDGETS = (3e8, 2e9, 3e10)
"""Each method in turn may spend this much on a component, in visits of a transition. The last is
about a minute's work."""
WORK_PER_CALL = 100_000_000
"""Kernels come back to Python this often, for Ctrl-C."""
LEAST_PASSES = 1000
"""Iteration gets this many passes on any budget, and no direct solver a budget for fewer."""
NEGLIGIBLE = 1e-20
"""Bounds this close get only the first budget, however small the value."""
CACHED_STATES = 2000
"""A larger component is swept from its last state to its first, which reads memory in order."""
FEW_STATES = 30
"""So small a component is eliminated sooner than a linear solver starts."""
SMALLEST = 1e-300
"""Stands for any positive probability below it, so that none underflows to zero."""


class Enclosure(NamedTuple):
    """For each state, proven bounds and an estimate between them. Zero is exact in all three."""

    lower: Floats
    upper: Floats
    value: Floats
    choice: Ints
    """An optimal choice of each state whose value is neither 0 nor 1. For a maximum, the states
    of an end component share one, by which to leave it."""
    tied: Ints
    """More choices that keep the value: by a direct solver's proof, or inside an end component."""
    stiff: bool
    """Whether a direct solver was needed."""

    def checked(self, absolute: float = NEGLIGIBLE) -> "Enclosure":
        """Refuse bounds that are more than a relative `WIDEST` and `absolute` apart."""
        width = self.upper - self.lower
        if (wide := width > WIDEST * self.lower + absolute).any():
            state = (width * wide).argmax()
            raise InputError(
                "This model mixes too slowly for an unbounded value: one is only known to lie "
                f"between {self.lower[state]:.9g} and {self.upper[state]:.9g}. Some cycle is left "
                "too rarely to iterate on, and is too large to solve directly. "
                "Ask for a bounded horizon."
            )
        return self


def enclose(
    t: Transitions,
    target: Mask,
    direction: Direction,
    precision: float = 1e-10,
    *,
    effort: int = len(BUDGETS),
) -> Enclosure:
    """Bound the least or greatest probability of reaching a set, whatever rounding does.

    Args:
        t: The model. A row's probabilities count in proportion to their exact sum.
        target: The states to reach.
        direction: `"min"` or `"max"`, over all policies.
        precision: The relative width to aim for, as far as rounding allows.
        effort: How many of the `BUDGETS` to use. Bounds that need more are left wide.
    """
    minimum = direction == "min" or t.is_chain
    zero, one, merged = np.zeros_like(target), target, None
    # Only choices on a cycle can form end components, which take graph analysis to remove.
    parts = components(t, ~target) if t.is_chain else acyclic_order(t, ~target)
    if parts is None:
        t, zero, one, merged = _settle(t, target, minimum)
        parts = components(t, ~(zero | one))
    for large in np.flatnonzero(np.diff(parts.pointer) > CACHED_STATES):
        parts.states[parts.pointer[large] : parts.pointer[large + 1]][::-1].sort()
    bounds = np.empty((t.n_states, 3))
    _begin(zero, one, bounds)
    p = Problem(t, minimum, parts, bounds, t.state_ptr[:-1].copy())

    part = 0
    tied: list[Ints] = []
    while part < len(parts.pointer) - 1:
        part, inherited, own, entries = sweep_components(p, part, precision, WORK_PER_CALL)
        if entries:
            states = parts.states[parts.pointer[part] : parts.pointer[part + 1]]
            if not _persist(p, states, inherited, own, entries, BUDGETS[:effort], tied):
                effort = 1  # one long wait is enough
            part += 1
    choice, also = p.choice, np.concatenate([p.choice[:0], *tied])
    if merged:
        bounds, choice = bounds[merged.leader], merged.kept[choice[merged.leader]]
        also = np.concatenate([merged.kept[also], merged.internal])
    lower, upper, value = columns = np.empty((3, len(bounds)))
    _finish(bounds, columns)
    return Enclosure(lower, upper, value, choice, also, bool(tied))


@as_written
@inner
def _begin(zero: Mask, one: Mask, bounds: Floats) -> None:
    for state in range(len(bounds)):
        bounds[state, LOWER] = one[state]
        bounds[state, UPPER] = bounds[state, VALUE] = not zero[state]


@as_written
@inner
def _finish(bounds: Floats, columns: Floats) -> None:
    """Transpose, and raise each positive value to at least `SMALLEST`."""
    for state in range(len(bounds)):
        upper, value = bounds[state, UPPER], bounds[state, VALUE]
        if value < SMALLEST and upper > 0:
            upper, value = max(upper, SMALLEST), SMALLEST
        columns[LOWER, state], columns[UPPER, state] = bounds[state, LOWER], upper
        columns[VALUE, state] = value


def _persist(
    p: Problem,
    states: Index,
    inherited: Goal,
    own: float,
    entries: int,
    budgets: tuple[float, ...],
    tied: list[Ints],
) -> bool:
    """Work on a component that its first passes left open, and say whether that closed it.

    If a direct solver does, the choices that it proves optimal are added to `tied`.
    """
    from shields_formal.values.unbounded.policy_iteration import solve_in_doubles

    relative, absolute = inherited
    component, converging = None, False
    solvers = [solve_in_doubles, solve_in_decimals][:: 1 if len(states) > FEW_STATES else -1]
    enough = Goal(relative + max(own, TIGHT), absolute)
    for budget in budgets:
        direct = entries * LEAST_PASSES < budget and (budget == budgets[-1] or not converging)
        for solver in solvers if direct else ():
            component = component or cut_out(p, states)
            solution = solver(component, budget)
            if solution and _meets(solution.bounds, enough):
                tied.append(_adopt(p, component, solution))
                return True
        passes = int(max(budget / entries, LEAST_PASSES))
        moved, converging = _iterate(p, states, Goal(relative + own, absolute), passes, entries)
        # The larger budgets are spent only on bounds that are far from done.
        absolute = max(absolute, NEGLIGIBLE / 100)
        enough = Goal(relative + max(own, WIDEST / 100), absolute)
        goal = Goal(relative + max(own, TIGHT), absolute) if moved else enough
        if _meets(p.bounds[states], goal):
            return True
    return _meets(p.bounds[states], Goal(WIDEST, NEGLIGIBLE))


def _iterate(p: Problem, states: Index, goal: Goal, passes: int, entries: int) -> tuple[bool, bool]:
    """Are the bounds still moving after `passes`, and did the second half of them halve the gap?"""
    chunk, gaps = min(WORK_PER_CALL // entries, passes // 2) + 1, []
    for _ in range(-(-passes // chunk)):
        close, moved = sweep(p, states, goal, chunk)
        if close or not moved:
            return moved, False
        gaps.append((p.bounds[states, UPPER] - p.bounds[states, LOWER]).max())
    return True, gaps[-1] < gaps[(len(gaps) - 1) // 2] / 2


def _meets(bounds: Floats, goal: Goal) -> bool:
    lower, upper = bounds[:, LOWER], bounds[:, UPPER]
    return bool((upper - lower <= goal.relative * lower + goal.absolute).all())


def _adopt(p: Problem, component: Component, solution: Solution) -> Ints:
    lower, upper, value = solution.bounds.clip(0, 1).T
    p.bounds[component.states] = np.column_stack([lower, upper, value.clip(lower, upper)])
    optimal = component.choices[solution.optimal]
    p.choice[component.states[component.owner[solution.optimal]]] = optimal
    return optimal


def reachable_for_certain(t: Transitions, target: Mask) -> Mask:
    """The states from which some policy reaches `target` with probability 1."""
    _, _, one, merged = _settle(t, target, False)
    return one[merged.leader] if merged else one


class _Merged(NamedTuple):
    """How a model without end components stands for the original."""

    leader: Index  # [state]: the state that stands for it
    kept: Ints  # [choice]: its number in the original
    internal: Ints  # the original's choices that stay in their end component


def _settle(
    t: Transitions, target: Mask, minimum: bool
) -> tuple[Transitions, Mask, Mask, _Merged | None]:
    """The model without end components, its states of value 0, and some of value 1.

    For a minimum, end components have value 0. For a maximum each is merged into one of its states
    (Haddad and Monmege), and all states of value 1 are found.
    """
    graph = graph_of(t)

    def reaches(seeds: Mask, forced: bool, barred: Mask) -> Mask:
        return attractor(graph, seeds, forced, barred, np.zeros(len(t.action), bool))

    zero = ~reaches(target, minimum, np.zeros_like(target))
    if minimum:
        return t, zero, target, None
    one, merged = ~reaches(zero, False, target), None
    component, internal = end_components(graph, ~(zero | one))
    if len(members := np.flatnonzero(component >= 0)):
        _, first, which = np.unique(component[members], return_index=True, return_inverse=True)
        leader = np.arange(t.n_states, dtype=np.int32)
        leader[members] = members[first][which]
        owner, exits = leader[graph.owner], np.flatnonzero(~internal)
        kept = exits[np.argsort(owner[exits], kind="stable")]
        t = Transitions(*_merge(t, kept, owner, leader))
        merged = _Merged(leader, kept, np.flatnonzero(internal))
        graph = graph_of(t)
        zero |= leader != np.arange(len(leader))
    # With no end component left, to avoid `zero` for certain is to reach the target.
    return t, zero, ~reaches(zero, True, one), merged


@kernel
def _merge(
    t: Transitions, choices: Ints, owner: Index, leader: Index
) -> tuple[Ints, Index, Ints, Index, Floats]:
    """Keep `choices`, each under its new `owner`, with every target replaced by its leader."""
    state_ptr, row_ptr = np.zeros(len(leader) + 1, np.int64), np.zeros(len(choices) + 1, np.int64)
    target, probability, size = np.empty_like(t.target), np.empty_like(t.probability), 0
    for index, choice in enumerate(choices):
        state_ptr[owner[choice] + 1] += 1
        for entry in range(t.row_ptr[choice], t.row_ptr[choice + 1]):
            target[size], probability[size] = leader[t.target[entry]], t.probability[entry]
            size += 1
        row_ptr[index + 1] = size
    action = np.zeros(len(choices), np.int32)
    return np.cumsum(state_ptr), action, row_ptr, target[:size], probability[:size]
