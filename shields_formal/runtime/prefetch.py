"""Asks the processor for the parts of a model that a step will read, before it reads them.

On a large model a step mostly waits for memory, along a chain of four links: from a state to its
choices, to their transitions, and to the successors' values. A call follows one `link`, and should
come a little after the call for the link before it. Nothing here changes a result.
"""

from crackworld.support.jit import inner
from crackworld.support.lanes import prefetch
from mdp_export import Transitions
from mdp_export.mdp import Floats, Ints
from shields_formal.runtime.rule import BUDGET, PESSIMISTIC, TAILORED, StepRule
from shields_formal.runtime.tree import OFF_TREE

STATE, CHOICES, ROWS, VALUES = range(4)
LINKS = 4
LARGE = 2**21
"""A model with fewer transitions stays in the processor's cache, and asking only costs time."""
MOST = 64
"""The transitions of one state that are asked for."""


@inner
def _entries(t: Transitions, state: int) -> tuple[int, int]:
    first = t.row_ptr[t.state_ptr[state]]
    return first, min(t.row_ptr[t.state_ptr[state + 1]], first + MOST)


@inner
def fetch_rows(t: Transitions, state: int, link: int) -> None:
    """Towards the transitions of all of a state's choices."""
    if link == STATE:
        prefetch(t.state_ptr, state)
    elif link == CHOICES:
        for choice in (t.state_ptr[state], t.state_ptr[state + 1]):
            prefetch(t.action, choice)
            prefetch(t.row_ptr, choice)
    elif link == ROWS:
        first, last = _entries(t, state)
        for entry in range(first, last + 7, 8):  # a cache line holds 8 probabilities
            prefetch(t.target, entry)
            prefetch(t.probability, entry)


@inner
def fetch_row(t: Transitions, state: int, action: int, link: int) -> None:
    """Towards the transitions of one action, on the guess that the state has all before it."""
    if link != ROWS:
        fetch_rows(t, state, link)
    elif 0 <= action < t.state_ptr[state + 1] - t.state_ptr[state]:
        entry = t.row_ptr[t.state_ptr[state] + action]
        prefetch(t.target, entry)
        prefetch(t.probability, entry)


@inner
def fetch_successors(t: Transitions, state: int, values: Floats | Ints) -> None:
    """The last link: what `values` holds for each successor of a state."""
    first, last = _entries(t, state)
    for entry in range(first, last):
        prefetch(values, t.target[entry])


@inner
def fetch_step(rule: StepRule, node: int, state: int, successor: int, link: int) -> None:
    """Towards what `advance` reads on the way from a state at a node to its successor."""
    t, certified = rule.t, rule.tag == TAILORED and node != OFF_TREE
    if link == STATE:
        prefetch(t.state_ptr, successor)
        prefetch(rule.bad, successor)
    elif link == CHOICES:
        for choice in (t.state_ptr[successor], t.state_ptr[successor + 1] - 1):
            prefetch(t.action, choice)
            prefetch(rule.gap, choice)
    if rule.tag == BUDGET:
        fetch_rows(t, state, link)
    elif rule.tag == PESSIMISTIC or certified:
        fetch_rows(t, successor, link)
    if certified and rule.tables.shape[1] == 2:  # a stationary certificate
        branch = (node - 1) // 2
        for action in range(rule.vetoes.shape[2] if link == CHOICES else 0):
            prefetch(rule.vetoes[branch, 0, action], successor)
        if link == VALUES:
            fetch_successors(t, successor, rule.tables[branch, 0])
    elif link == VALUES and rule.tag == PESSIMISTIC:
        fetch_successors(t, successor, rule.greatest)
    elif link == VALUES and rule.tag == BUDGET:
        fetch_successors(t, state, rule.least)
        fetch_successors(t, state, rule.greatest)
