"""A tabular agent under a shield, simulated on the MDP. Constructions run through here too."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from crackworld.support.jit import as_written, inner
from crackworld.support.rng import bits, pick, uniform
from mdp_export import MDP, Transitions
from mdp_export.mdp import Floats, Ints, Mask
from shields_formal.runtime.extension import extend, learn
from shields_formal.runtime.rule import (
    BLOCKED,
    GAP,
    OPEN,
    PROPOSAL,
    TRIAL,
    Memory,
    StepRule,
    advance,
    begin,
    choice_of,
    decide,
    decide_action,
    draw_action,
    fill_mask,
    mass_of,
    new_memory,
    note_query,
)
from shields_formal.runtime.tree import OFF_TREE, Records, with_room
from shields_formal.values.sweeps import by_action

FROZEN, AFTER_EPISODE, AT_ONCE = range(3)
"""When blocked queries are tried as extensions: never, online, or offline."""

RESULT = np.dtype(
    [
        *((name, "i8") for name in ("queries", "blocked", "bad", "state", "marks")),
        ("gain", "f8"),
    ]
)
WORK_PER_CALL = 200_000


class AgentTask(NamedTuple):
    """An agent's episodes."""

    agent: Floats  # [action, state]
    drawn: bool  # whether it proposes the action that it drew
    steps: int
    starts: NDArray[np.int64]
    start_weights: Floats
    absorbing: Mask
    reward: Floats  # [choice], or empty
    marks: Ints  # [state], or empty; an episode's result has the bits of all states that it visits
    masked: bool  # whether it draws among the actions that would pass; then it is `drawn` too
    ranking: Floats  # [action, state], or empty: a masked agent takes the highest that would pass
    front: Mask  # [action, state], or empty: what a shield in front of this one allows


def task_of(
    mdp: MDP, agent: Floats, drawn: bool, steps: int, reward: Floats | None = None
) -> AgentTask:
    paid = np.empty(0) if reward is None else reward
    return AgentTask(
        by_action(agent), drawn, int(steps), mdp.starts, mdp.start_weights, mdp.absorbing, paid,
        np.empty(0, np.int64), False, np.empty((0, 0)), np.empty((0, 0), bool),
    )  # fmt: skip


@inner
def open_actions(rule: StepRule, task: AgentTask, memory: Memory, e: int) -> None:
    """Set OPEN to 1 for the actions that may reach the shield, as `BackedShield` defines them."""
    rows, state = memory.rows[e], memory.episodes[e]["state"]
    if task.drawn:
        fill_mask(rule, memory, e, rows[OPEN])
    if not task.drawn or mass_of(rows[OPEN]) == 0:
        for action in range(rows.shape[1]):
            rows[OPEN, action] = rows[GAP, action] < np.inf
    shared = False
    for action in range(len(task.front)):
        shared |= task.front[action, state] and rows[OPEN, action] > 0
    for action in range(len(task.front) if shared else 0):
        rows[OPEN, action] *= task.front[action, state]


@inner
def screen(rule: StepRule, task: AgentTask, memory: Memory, e: int) -> float:
    """The agent's probability outside OPEN. TRIAL becomes the distribution that replaces it."""
    if not (task.masked or len(task.front)):
        return 0.0
    open_actions(rule, task, memory, e)
    rows, state = memory.rows[e], memory.episodes[e]["state"]
    kept, refused, best = 0.0, 0.0, -np.inf
    for action in range(rows.shape[1]):
        kept += task.agent[action, state] * rows[OPEN, action]
        refused += task.agent[action, state] * (1 - rows[OPEN, action])
        if len(task.ranking) and rows[OPEN, action]:
            best = max(best, task.ranking[action, state])
    for action in range(rows.shape[1]):
        rows[TRIAL, action] = rows[OPEN, action]
        if len(task.ranking):
            rows[TRIAL, action] *= task.ranking[action, state] == best
        elif kept > 0 and (task.masked or not task.drawn):
            rows[TRIAL, action] *= task.agent[action, state]
    total = mass_of(rows[TRIAL])
    for action in range(rows.shape[1]):
        rows[TRIAL, action] /= total
    return refused


def play(
    rule: StepRule,
    task: AgentTask,
    keys: NDArray[np.uint64],
    learning: int = FROZEN,
    depth: int = 0,
) -> tuple[StepRule, Records]:
    """Run an episode for each key. Returns the rule, whose tree may have grown, and the results.

    Learning looks at the first `depth` steps of an episode.
    """
    memory = new_memory(1, len(task.agent), depth)
    results, chunk = np.zeros(len(keys), RESULT), WORK_PER_CALL // task.steps + 1
    for first in range(0, len(keys), chunk):
        part = slice(first, first + chunk)
        if learning:
            rule = rule._replace(tree=with_room(rule.tree, 2 * task.steps * len(keys[part])))
        play_into(rule, task, memory, keys[part], learning, results[part])
    return rule, results


@inner
def successor_of(t: Transitions, choice: int, draw: float) -> int:
    first, last = t.row_ptr[choice], t.row_ptr[choice + 1]
    return int(t.target[first + pick(t.probability[first:last], draw)])


@as_written
@inner
def play_into(
    rule: StepRule,
    task: AgentTask,
    memory: Memory,
    keys: NDArray[np.uint64],
    learning: int,
    results: Records,
) -> None:
    """Episode `i` uses the memory's row `i`, or its last row if it has fewer."""
    t = rule.t
    for i, key in enumerate(keys):
        e, result = min(i, len(memory.episodes) - 1), results[i]
        state = task.starts[pick(task.start_weights, uniform(key, 0))]
        begin(rule, memory, e, state, bits(key, 1))
        now, proposal, result["bad"] = memory.episodes[e], memory.rows[e, PROPOSAL], rule.bad[state]
        result["marks"] = task.marks[state] if len(task.marks) else 0
        for step in range(task.steps):
            if task.absorbing[state]:
                for choice in range(t.state_ptr[state], t.state_ptr[state + 1]):
                    share = (task.steps - step) * task.agent[t.action[choice], state]
                    result["gain"] += share * task.reward[choice] if len(task.reward) else 0.0
                break
            stopped, instead = screen(rule, task, memory, e) > 0, memory.rows[e, TRIAL]
            for action in range(len(proposal)):
                swapped = stopped and not task.drawn
                proposal[action] = instead[action] if swapped else task.agent[action, state]
            if task.drawn:
                action = pick(proposal, uniform(key, 2 * step + 2))
                stopped = stopped and memory.rows[e, OPEN, action] == 0
                if stopped:
                    action = pick(instead, uniform(bits(key, 2 * step + 2), 0))
                status = decide_action(rule, memory, e, action)
            else:
                status = decide(rule, memory, e)
            if status == BLOCKED and learning == AT_ONCE:
                note_query(memory, e)
                node = extend(rule, memory, e, step)
                if node != OFF_TREE:
                    now["node"], now["version"] = node, rule.tree.size[0]["choices"]
                    status = decide(rule, memory, e)
            action = draw_action(memory, e)
            choice = choice_of(t, state, action)
            state = successor_of(t, choice, uniform(key, 2 * step + 3))
            advance(rule, memory, e, action, state)
            result["queries"] += 1
            result["blocked"] += status == BLOCKED or stopped
            result["bad"] |= rule.bad[state]
            result["marks"] |= task.marks[state] if len(task.marks) else 0
            result["gain"] += task.reward[choice] if len(task.reward) else 0.0
        result["state"] = state
        if learning == AFTER_EPISODE:
            learn(rule, memory, e)


def allowed_share(results: Records) -> float:
    return float(1 - results["blocked"].sum() / max(results["queries"].sum(), 1))
