"""Graph analysis of an MDP: attractors, strongly connected components and end components."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from crackworld.support.jit import as_written, inner
from mdp_export import Transitions
from mdp_export.mdp import Ints, Mask

Index = NDArray[np.int32]
UNDECIDED = -2


class Graph(NamedTuple):
    """Transitions with their reverse: the choices `source[pointer[s]:pointer[s + 1]]` enter s."""

    t: Transitions
    owner: Index
    pointer: Ints
    source: Index


def graph_of(t: Transitions) -> Graph:
    pointer, source = np.zeros(t.n_states + 2, np.int64), np.empty(len(t.target), np.int32)
    _reverse(t, pointer, source)
    return Graph(t, t.owners(), pointer[:-1], source)


@as_written
@inner
def _reverse(t: Transitions, pointer: Ints, source: Index) -> None:
    for state in t.target:
        pointer[np.uint32(state + 2)] += 1
    for state in range(1, len(pointer)):
        pointer[state] += pointer[state - 1]
    for choice in range(len(t.action)):
        for entry in range(np.uint64(t.row_ptr[choice]), np.uint64(t.row_ptr[choice + 1])):
            slot = np.uint32(t.target[entry] + 1)
            source[np.uint64(pointer[slot])] = choice
            pointer[slot] += 1


def attractor(graph: Graph, seeds: Mask, forced: bool, barred: Mask, hit: Mask) -> Mask:
    """The states from which `seeds` can be reached: by some choices or, if `forced`, by all.

    `barred` states never join. `hit` marks choices that count as entering from the outset, and
    is updated in place with those found to enter the result.
    """
    inside = seeds.copy()
    _attract(graph, inside, forced, barred, hit, *np.empty((2, len(seeds)), np.int32))
    return inside


@as_written
@inner
def _attract(
    graph: Graph, inside: Mask, forced: bool, barred: Mask, hit: Mask, missing: Index, queue: Index
) -> None:
    t, head, size = graph.t, 0, 0
    for state in range(len(inside)):
        missing[state] = t.state_ptr[state + 1] - t.state_ptr[state] if forced else 1
    for choice in range(len(hit)):
        if hit[choice]:
            missing[np.uint32(graph.owner[choice])] -= 1
    for state in range(len(inside)):
        if inside[state] or (missing[state] <= 0 and not barred[state]):
            inside[state], queue[size] = True, state
            size += 1
    while head < size:  # in a queue, unlike a stack, no step waits for the last one's memory
        joined, head = np.uint32(queue[head]), head + 1
        for slot in range(np.uint64(graph.pointer[joined]), np.uint64(graph.pointer[joined + 1])):
            source = np.uint32(graph.source[slot])
            if not hit[source]:
                hit[source], owner = True, np.uint32(graph.owner[source])
                missing[owner] -= 1
                if missing[owner] <= 0 and not inside[owner] and not barred[owner]:
                    inside[owner], queue[size] = True, owner
                    size += 1


class Components(NamedTuple):
    """Strongly connected components, numbered so that successors come first.

    Component c has the states `states[pointer[c]:pointer[c + 1]]`, in the order in which a
    depth-first search left them. That too puts successors first, as far as cycles allow.
    """

    number: Index  # [state]; -1 outside all
    states: Index
    pointer: Index


def components(t: Transitions, within: Mask, dropped: Mask | None = None) -> Components:
    """The components of the states `within`, under the choices that are not `dropped`."""
    dropped = np.zeros(len(t.action), bool) if dropped is None else dropped
    return _search(t, within, dropped, False)


def acyclic_order(t: Transitions, within: Mask) -> Components | None:
    """The components if each is a single state. The search ends at the first longer cycle."""
    found = _search(t, within, np.zeros(len(t.action), bool), True)
    return found if len(found.pointer) else None


def on_cycles(t: Transitions, within: Mask) -> Mask:
    """The states on a cycle inside `within`. A self-loop does not count."""
    parts, cyclic = components(t, within), np.zeros_like(within)
    cyclic[parts.states] = np.diff(parts.pointer)[parts.number[parts.states]] > 1
    return cyclic


def _search(t: Transitions, within: Mask, dropped: Mask, stop_at_cycle: bool) -> Components:
    n, number = len(within), np.where(within, np.int32(UNDECIDED), np.int32(-1))
    states, pointer, order, low, waiting, path = (np.zeros(n + 1, np.int32) for _ in range(6))
    stack = order, low, waiting, path, np.empty(n, np.int64), np.empty(n, np.int64)
    found = _tarjan(t, dropped, stop_at_cycle, number, states, pointer, *stack)
    return Components(number, states[: pointer[found]], pointer[: found + 1])


@as_written
@inner
def _tarjan(
    t: Transitions,
    dropped: Mask,
    stop_at_cycle: bool,
    number: Index,
    states: Index,
    pointer: Index,
    order: Index,
    low: Index,
    waiting: Index,
    path: Index,
    at_choice: Ints,
    at_entry: Ints,
) -> int:
    """Tarjan's search. Returns the number of components, or -1 if it has stopped at a cycle."""
    visited = found = size = n_waiting = 0
    for root in range(len(number) - 1, -1, -1):
        depth, path[0] = 0, root
        while number[root] == UNDECIDED and depth >= 0:
            state = path[depth]
            if not order[state]:
                visited += 1
                order[state] = low[state] = visited
                at_choice[depth] = t.state_ptr[state]
                at_entry[depth] = t.row_ptr[t.state_ptr[state]]
            choice, entry, child = at_choice[depth], at_entry[depth], -1
            while choice < t.state_ptr[state + 1] and child < 0:
                last = t.row_ptr[choice + 1]
                while entry < last and not dropped[choice]:
                    successor = np.uint32(t.target[entry])
                    if number[successor] == UNDECIDED:
                        if not order[successor]:
                            child = t.target[entry]  # this entry is looked at again once it is done
                            break
                        low[state] = min(low[state], low[successor])
                    entry += 1
                if child < 0:
                    choice, entry = choice + 1, last
            if stop_at_cycle and low[state] < order[state]:
                return -1
            if child >= 0:
                at_choice[depth], at_entry[depth] = choice, entry
                depth += 1
                path[depth] = child
                continue
            waiting[n_waiting] = state
            n_waiting, depth = n_waiting + 1, depth - 1
            if low[state] == order[state]:
                first = n_waiting - 1
                while first and order[waiting[first - 1]] > order[state]:
                    first -= 1
                for place in range(first, n_waiting):
                    number[waiting[place]], states[size] = found, waiting[place]
                    size += 1
                found, n_waiting = found + 1, first
                pointer[found] = size
    return found


@as_written
@inner
def _drop_leaving(t: Transitions, component: Index, dropped: Mask) -> bool:
    changed = False
    for state in range(len(component)):
        for choice in range(t.state_ptr[state], t.state_ptr[state + 1]):
            if component[state] >= 0 and not dropped[choice]:
                for entry in range(t.row_ptr[choice], t.row_ptr[choice + 1]):
                    if component[t.target[entry]] != component[state]:
                        dropped[choice] = changed = True
    return changed


def end_components(graph: Graph, within: Mask) -> tuple[Index, Mask]:
    """The maximal end components inside `within`: sets that an agent can stay in for ever.

    Returns each state's component, or -1, and the choices that stay in their state's component.
    """
    dropped, outside, nowhere = ~within[graph.owner], ~within, np.zeros_like(within)
    while True:
        outside = attractor(graph, outside, True, nowhere, dropped)
        if outside.all():
            return np.full(len(within), -1, np.int32), ~dropped
        component = components(graph.t, ~outside, dropped).number
        if not _drop_leaving(graph.t, component, dropped):
            return component, ~dropped
