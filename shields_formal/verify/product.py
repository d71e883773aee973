"""The product of a frozen shield's memory with the MDP, as an explicit model.

With an agent it is a Markov chain. Without one it is an MDP for the worst case: in each state, the
distributions that the shield passes form a polytope, risk is linear in them, and so the polytope's
vertices suffice as choices.

A stationary tailored shield stays in its first stage here: the caller applies its deadline.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from crackworld.support.jit import as_written, inner
from mdp_export import MDP, Transitions
from mdp_export.derived import sort_row
from mdp_export.limits import require_memory
from mdp_export.mdp import Floats, Ints
from shields_formal.runtime.guide import enter, room_at, split
from shields_formal.runtime.rule import (
    BLOCKED,
    COST,
    GAP,
    GUIDED,
    LISTED,
    OPEN,
    PLAYED,
    PROPOSAL,
    TAILORED,
    TREE,
    TRIAL,
    Memory,
    StepRule,
    decide,
    decide_action,
    first_node,
    new_memory,
    next_node,
    price,
)
from shields_formal.runtime.simulation import AgentTask, open_actions, screen, task_of
from shields_formal.runtime.tree import OFF_TREE, contents

STATES_PER_CALL = 300_000


class Product(NamedTuple):
    transitions: Transitions
    states: Ints  # the MDP's state in each
    starts: Ints
    start_weights: Floats
    blocked: Floats  # for a chain, the probability that the query is blocked
    reward: Floats  # for a chain, the expected reward
    played: NDArray[np.int32]  # for any agent, each choice's one passing action, or else -1
    policy: Floats  # for a chain, the probability [action, state] that each action is executed


class _Work(NamedTuple):
    """A (node, state) pair's key is its place in `mass` and `number`; classical ones come last."""

    listed_ptr: Ints  # [node], into `listed_choice`
    listed_choice: Ints
    mass: Floats  # [key], of the row being made
    number: NDArray[np.int32]  # [key]; -1 until found
    found: NDArray[np.int32]  # keys, in the order found
    row: NDArray[np.int32]  # the keys of the row being made
    tally: Ints  # of found keys, choices, entries, and entries in the row being made
    played: NDArray[np.int32]  # see Product; empty until the choices have been counted


FOUND, CHOICES, ENTRIES, IN_ROW = range(4)


def any_agent_task(mdp: MDP, drawn: bool) -> AgentTask:
    """The task of a product that is built for any agent."""
    return task_of(mdp, np.empty((0, mdp.n_actions)), drawn, 1)


def build_product(
    rule: StepRule, task: AgentTask, *, any_agent: bool, roots: Ints | None = None
) -> Product:
    """The part that the starts reach, or that `roots` do. For any agent, bad states absorb."""
    n, actions = len(rule.bad), len(task.agent)
    nodes, choices, _ = contents(rule.tree)
    keys = n + (len(nodes) if rule.tag == TREE else rule.tables.size)
    keys += n * rule.steps * len(rule.guide.levels)
    order = np.argsort(choices["node"], kind="stable")
    listing = {TREE: len(nodes), LISTED: n + 1}.get(rule.tag, 0)
    work = _Work(
        choices["node"][order].searchsorted(np.arange(listing + 1)), order, np.zeros(keys),
        np.full(keys, -1, np.int32), np.empty(keys, np.int32), np.empty(keys, np.int32),
        np.zeros(4, np.int64), np.empty(0, np.int32),
    )  # fmt: skip
    memory = new_memory(1, actions)
    memory.episodes["version"] = (
        0 if any_agent and not task.drawn else len(choices)
    )  # see `_vertices`
    weights = np.outer([rule.first_branch, 1 - rule.first_branch], task.start_weights).ravel()
    origins = np.tile(task.starts, 2)[weights > 0]
    branches = np.repeat([0, 1], len(task.starts))[weights > 0]
    start_keys = np.empty(len(origins), np.int64)
    _seed(rule, work, origins, branches, start_keys)
    if roots is not None:
        _seed(rule, work, roots, np.zeros_like(roots), np.empty_like(roots))

    def expand(size: int, choices: int, entries: int) -> tuple[Transitions, Floats]:
        """With no room for entries, find and count them. With room, write them."""
        out = Transitions(
            np.zeros(size + 1, np.int64), np.zeros(choices, np.int32),
            np.zeros(choices + 1, np.int64), np.empty(entries, np.int32), np.empty(entries),
        )  # fmt: skip
        facts, done = np.zeros((3 + actions * (not any_agent), size)), 0
        while done < work.tally[FOUND]:
            last = int(min(work.tally[FOUND], done + STATES_PER_CALL))
            if size == 0:
                work.found[done:last].sort()  # for locality
            _expand(rule, task, memory, work, any_agent, done, last, out, facts)
            done = last
        return out, facts

    expand(0, 0, 0)
    size, n_choices, entries, _ = map(int, work.tally)
    require_memory(12 * entries + 40 * n_choices, f"A shielded model of {entries:,} transitions")
    work.found[:size].sort()
    work.number[work.found[:size]] = np.arange(size)
    work.tally[CHOICES:] = 0
    work = work._replace(played=np.full(n_choices * any_agent, -1, np.int32))
    transitions, (states, blocked, reward, *policy) = expand(size, n_choices, entries)
    starts = work.number[start_keys].astype(np.int64)
    return Product(
        transitions, states.astype(np.int64), starts, weights[weights > 0], blocked, reward,
        work.played, np.array(policy),
    )  # fmt: skip


@inner
def _key(rule: StepRule, work: _Work, node: int, state: int) -> int:
    n = len(rule.bad)
    if node == OFF_TREE:
        return len(work.mass) - n + state
    return node if rule.tag == TREE else (node - 1) * n + state


@inner
def _find(work: _Work, key: int) -> None:
    if work.number[key] < 0:
        work.number[key], work.found[work.tally[FOUND]] = 0, key
        work.tally[FOUND] += 1


@as_written
@inner
def _seed(rule: StepRule, work: _Work, states: Ints, branches: Ints, keys: Ints) -> None:
    for i, state in enumerate(states):
        keys[i] = _key(rule, work, first_node(rule, state, branches[i]), state)
        _find(work, keys[i])


@inner
def _add_choice(rule: StepRule, memory: Memory, work: _Work, choice: int, weight: float) -> None:
    """Add `weight` of one choice's successors to the row being made."""
    now, t, at = memory.episodes[0], rule.t, (0, 0.0)
    guided = rule.tag == GUIDED and now["node"] != OFF_TREE
    if guided:
        at = split(rule.guide, t, rule.steps, now["step"], choice, now["room"] - rule.gap[choice])
    for entry in range(t.row_ptr[choice], t.row_ptr[choice + 1]):
        successor, flow, node = t.target[entry], weight * t.probability[entry], now["node"]
        if guided:
            node = enter(rule.guide, rule.steps, now["step"] + 1, successor, *at)[0]
        elif node != OFF_TREE:
            node = next_node(rule, node, now["step"], now["choice"], t.action[choice], successor)
        key = _key(rule, work, node, successor)
        if work.mass[key] == 0 and flow > 0:
            work.row[work.tally[IN_ROW]] = key
            work.tally[IN_ROW] += 1
        work.mass[key] += flow


@inner
def _add_played(
    rule: StepRule, task: AgentTask, memory: Memory, work: _Work, share: float
) -> float:
    """Add `share` of PLAYED's successors to the row being made, and return that much reward."""
    state, t, reward = memory.episodes[0]["state"], rule.t, 0.0
    for choice in range(t.state_ptr[state], t.state_ptr[state + 1]):
        weight = share * memory.rows[0, PLAYED, t.action[choice]]
        if weight > 0:
            reward += weight * task.reward[choice] if len(task.reward) else 0.0
            _add_choice(rule, memory, work, choice, weight)
    return reward


@inner
def _end_row(work: _Work, out: Transitions) -> None:
    size, writing = work.tally[IN_ROW], len(out.target) > 0
    if writing:
        sort_row(work.row, 0, size)
        out.row_ptr[work.tally[CHOICES] + 1] = work.tally[ENTRIES] + size
    for i in range(size):
        key, entry = work.row[i], work.tally[ENTRIES] + i
        if writing:
            out.target[entry], out.probability[entry] = work.number[key], work.mass[key]
        _find(work, key)
        work.mass[key] = 0.0
    work.tally[CHOICES] += 1
    work.tally[ENTRIES] += size
    work.tally[IN_ROW] = 0


@as_written
@inner
def _expand(
    rule: StepRule,
    task: AgentTask,
    memory: Memory,
    work: _Work,
    any_agent: bool,
    first: int,
    last: int,
    out: Transitions,
    facts: Floats,
) -> None:
    n, now, rows = len(rule.bad), memory.episodes[0], memory.rows[0]
    for index in range(first, last):
        key, classical = work.found[index], len(work.mass) - n
        if key >= classical:
            now["node"], now["state"] = OFF_TREE, key - classical
        elif rule.tag == TREE:
            now["node"], now["state"] = key, rule.tree.nodes[key]["state"]
        else:
            now["node"], now["state"] = key // n + 1, key % n
        now["step"] = (now["node"] - 1) % rule.tables.shape[1] if rule.tag == TAILORED else 0
        state, now["room"], blocked, reward = now["state"], rule.room, 0.0, 0.0
        if rule.tag == GUIDED and now["node"] != OFF_TREE:
            now["step"], level = divmod(now["node"] - 1, len(rule.guide.levels))
            now["room"] = room_at(rule.guide, state, level)
        price(rule, memory, 0)
        if any_agent and (rule.bad[state] or task.absorbing[state]):
            work.mass[key], work.row[0], work.tally[IN_ROW] = 1.0, key, 1
            _end_row(work, out)
        elif any_agent:
            _vertices(rule, task, memory, work, out)
        else:
            refused = screen(rule, task, memory, 0)
            blocked = refused if task.drawn else 1.0 * (refused > 0)
            for action in range(len(task.agent) if task.drawn else 1):
                share = task.agent[action, state] if task.drawn else 1.0
                if task.drawn and refused > 0:
                    share = share * rows[OPEN, action] + refused * rows[TRIAL, action]
                if share > 0:
                    for other in range(len(task.agent)):
                        own = rows[TRIAL, other] if refused > 0 else task.agent[other, state]
                        rows[PROPOSAL, other] = other == action if task.drawn else own
                    blocked = min(blocked + share * decide(rule, memory, 0), 1.0)
                    reward += _add_played(rule, task, memory, work, share)
                    for other in range(len(facts) - 3 if facts.size else 0):
                        facts[3 + other, index] += share * rows[PLAYED, other]
            _end_row(work, out)
        if facts.size:
            for choice in range(out.state_ptr[index], work.tally[CHOICES]):
                out.action[choice] = choice - out.state_ptr[index]
            out.state_ptr[index + 1] = work.tally[CHOICES]
            facts[0, index], facts[1, index], facts[2, index] = state, blocked, reward


@inner
def _vertices(
    rule: StepRule, task: AgentTask, memory: Memory, work: _Work, out: Transitions
) -> None:
    """A row for each single action and, unless drawn, each other vertex and listed choice."""
    now, rows = memory.episodes[0], memory.rows[0]
    listing = rule.tag == LISTED or (rule.tag == TREE and now["node"] != OFF_TREE)
    # Only under a certificate or on a tree can the fallback be more than a mix of what passes.
    fallback_due = rule.tag == TAILORED or (listing and rule.tag == TREE)
    # With `each_draw` it is such a mix, so these rows cover an adversary who picks its draws too.
    cost, limit, t = rows[COST], now["limit"], rule.t
    first, last = t.state_ptr[now["state"]], t.state_ptr[now["state"] + 1]
    if len(task.front):
        open_actions(rule, task, memory, 0)
    for choice in range(first, last):
        action = t.action[choice]
        if len(task.front) and rows[OPEN, action] == 0:
            continue
        blocked = decide_action(rule, memory, 0, action) == BLOCKED
        if not blocked and len(work.played):
            work.played[work.tally[CHOICES]] = action
        if not blocked or fallback_due:
            fallback_due &= not blocked or rows[GAP, action] == 0  # risky ones share a fallback
            _add_played(rule, task, memory, work, 1.0)
            _end_row(work, out)
        for other in range(first, last if blocked and not task.drawn else first):
            low, high = cost[t.action[other]], cost[action]
            if low < limit < high < np.inf:
                share = (limit - low) / (high - low)
                _add_choice(rule, memory, work, choice, share)
                _add_choice(rule, memory, work, other, 1 - share)
                _end_row(work, out)
    if listing and not task.drawn:
        node = now["node"] if rule.tag == TREE else now["state"] + 1
        for at in range(work.listed_ptr[node], work.listed_ptr[node + 1]):
            now["choice"] = work.listed_choice[at]
            for action in range(len(cost)):
                rows[PLAYED, action] = rule.tree.distributions[now["choice"], action]
            _add_played(rule, task, memory, work, 1.0)
            _end_row(work, out)
