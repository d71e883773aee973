"""Graph analysis of an MDP: attractors, strongly connected components and end components."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from crackworld.jit import kernel
from mdp_export import Transitions
from mdp_export.mdp import Ints, Mask

Index = NDArray[np.int32]


class Graph(NamedTuple):
    """Transitions with their reverse: the choices `source[pointer[s]:pointer[s + 1]]` enter s."""

    t: Transitions
    owner: Index
    pointer: Ints
    source: Index


def graph_of(t: Transitions) -> Graph:
    return Graph(t, t.owners(), *_reverse(t))


@kernel
def _reverse(t: Transitions) -> tuple[Ints, Index]:
    pointer = np.zeros(len(t.state_ptr) + 1, np.int64)
    for state in t.target:
        pointer[state + 2] += 1
    for state in range(1, len(pointer)):
        pointer[state] += pointer[state - 1]
    source = np.empty(len(t.target), np.int32)
    for choice in range(len(t.action)):
        for entry in range(t.row_ptr[choice], t.row_ptr[choice + 1]):
            slot = t.target[entry] + 1
            source[pointer[slot]] = choice
            pointer[slot] += 1
    return pointer[:-1], source


@kernel
def attractor(graph: Graph, seeds: Mask, forced: bool, barred: Mask, hit: Mask) -> Mask:
    """The states from which `seeds` can be reached: by some choices or, if `forced`, by all.

    `barred` states never join. `hit` marks choices that count as entering from the outset, and
    is updated in place with those found to enter the result.
    """
    inside, t = seeds.copy(), graph.t
    missing, queue, size = np.empty(len(seeds), np.int32), np.empty(len(seeds), np.int32), 0
    for state in range(len(seeds)):
        missing[state] = t.state_ptr[state + 1] - t.state_ptr[state] if forced else 1
        for choice in range(t.state_ptr[state], t.state_ptr[state + 1]):
            missing[state] -= hit[choice]
        if inside[state] or (missing[state] <= 0 and not barred[state]):
            inside[state], queue[size] = True, state
            size += 1
    while size:
        size -= 1
        state = queue[size]
        for slot in range(graph.pointer[state], graph.pointer[state + 1]):
            choice = graph.source[slot]
            if not hit[choice]:
                hit[choice], owner = True, graph.owner[choice]
                missing[owner] -= 1
                if missing[owner] <= 0 and not inside[owner] and not barred[owner]:
                    inside[owner], queue[size] = True, owner
                    size += 1
    return inside


@kernel
def components(t: Transitions, within: Mask, dropped: Mask) -> Index:
    """Tarjan's strongly connected components, numbered so that successors come first.

    Only states `within` and choices not `dropped` count; other states get -1.
    """
    n = len(within)
    component, order = np.full(n, -1, np.int32), np.zeros(n, np.int32)
    low, waiting, path = np.empty(n, np.int32), np.empty(n, np.int32), np.empty(n, np.int32)
    at_choice, at_entry = np.empty(n, np.int64), np.empty(n, np.int64)
    visited = found = open_count = 0
    for root in range(n - 1, -1, -1):
        if not within[root] or order[root]:
            continue
        depth, path[0] = 0, root
        while depth >= 0:
            state = path[depth]
            if not order[state]:
                visited += 1
                order[state] = low[state] = visited
                waiting[open_count] = state
                open_count += 1
                at_choice[depth] = t.state_ptr[state]
                at_entry[depth] = t.row_ptr[t.state_ptr[state]]
            choice, entry, child = at_choice[depth], at_entry[depth], -1
            while choice < t.state_ptr[state + 1] and child < 0:
                if dropped[choice] or entry == t.row_ptr[choice + 1]:
                    choice += 1
                    entry = t.row_ptr[choice]
                    continue
                successor = t.target[entry]
                if within[successor] and not order[successor]:
                    child = successor  # this entry is looked at again once the child is done
                    continue
                if within[successor] and component[successor] < 0:
                    low[state] = min(low[state], low[successor])
                entry += 1
            if child >= 0:
                at_choice[depth], at_entry[depth] = choice, entry
                depth += 1
                path[depth] = child
                continue
            if low[state] == order[state]:
                while component[state] < 0:
                    open_count -= 1
                    component[waiting[open_count]] = found
                found += 1
            depth -= 1
    return component


@kernel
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
        component = components(graph.t, ~outside, dropped)
        if not _drop_leaving(graph.t, component, dropped):
            return component, ~dropped
