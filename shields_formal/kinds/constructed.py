"""Shields constructed from histories: a history tree from a log or from an agent's episodes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from crackworld import InputError
from crackworld.support.jit import kernel
from crackworld.support.rng import stream_keys
from mdp_export import MDP
from mdp_export.mdp import Floats, Ints
from shields_formal.formal import FormalShield, base_rule, tree_value
from shields_formal.runtime.compiled import CompiledBatch
from shields_formal.runtime.extension import extend
from shields_formal.runtime.rule import (
    NONE,
    PASSED,
    PROPOSAL,
    TREE,
    Memory,
    StepRule,
    advance,
    begin,
    decide,
    new_memory,
    note_query,
    step_problem,
)
from shields_formal.runtime.simulation import AT_ONCE, AgentTask, allowed_share, play
from shields_formal.runtime.tree import with_room
from shields_formal.shield import room_above_least

History = Sequence[Any]
"""`(s0, d1, a1, s1, ..., st)`: states, the distributions played, and the actions drawn."""
Pair = tuple[History, ArrayLike]
"""A history and a distribution proposed after it."""
Episode = tuple[ArrayLike, ArrayLike, ArrayLike]
"""States [step], distributions [step, action] and actions [step]. The last action is not needed."""

CURVE_POINTS = 7
CURVE_STEPS = 50_000
STEPS_AT_ONCE = 1_000_000
"""A memoryless construction keeps a trace of the episodes that it runs together."""


def tree_shield(mdp: MDP, kind: str, risk: float | None, steps: int = 0) -> FormalShield:
    """The classical shield as an empty history tree, which may grow until its value is `risk`."""
    room = np.inf if risk is None else room_above_least(mdp, risk)
    rule = base_rule(mdp, TREE, room=room)
    return FormalShield(mdp, kind, "none" if risk is None else "safe", risk, rule, steps)


def stages(
    task: AgentTask, budget: int, seed: int, spent: list[int]
) -> Iterator[NDArray[np.uint64]]:
    """Keys for episodes, in rounds that double, until `spent[0]` steps reach `budget`."""
    for point in range(CURVE_POINTS):
        goal, turn = budget >> (CURVE_POINTS - 1 - point), 0
        while spent[0] < goal:
            count = -(-min(goal - spent[0], STEPS_AT_ONCE) // task.steps)
            yield stream_keys(seed, f"construction {point} {turn}", count)
            turn += 1
        yield np.empty(0, np.uint64)  # a round is over


def curve_point(
    rule: StepRule, task: AgentTask, steps: int, risk: float, seed: int
) -> dict[str, float]:
    """The frozen shield's worst-case risk, and its allowed ratio in simulated held-out episodes."""
    _, runs = play(rule, task, stream_keys(seed, "curve", CURVE_STEPS // task.steps + 100))
    return {"steps": steps, "risk": risk, "allowed_ratio": allowed_share(runs)}


def offline_from_agent(
    mdp: MDP, risk: float, task: AgentTask, budget: int, seed: int
) -> FormalShield:
    """Run the agent for `budget` steps, trying each blocked query as an extension at once."""
    shield, spent, curve = tree_shield(mdp, "offline", risk, task.steps), [0], []
    for keys in stages(task, budget, seed, spent):
        if len(keys):
            shield.rule, runs = play(shield.rule, task, keys, AT_ONCE, task.steps)
            spent[0] += int(np.maximum(runs["queries"], 1).sum())
        else:
            value = tree_value(mdp, shield.rule)
            curve.append(curve_point(shield.rule, task, spent[0], value, seed))
    shield.details = {"budget": f"{spent[0]:,} steps", "curve": curve}
    return shield


def offline_from_log(
    mdp: MDP, risk: float, episodes: Iterable[Episode], drawn: bool
) -> FormalShield:
    """Try every history-choice pair of the logged episodes as an extension, in order.

    If `drawn`, a step's choice is its action, and otherwise its distribution.
    """
    shield, mixed, empty = tree_shield(mdp, "offline", risk), False, True
    for states, choices, actions in episodes:
        if drawn and len(taken := np.asarray(actions)) + 1 >= np.size(states):
            states, choices = np.asarray(states)[: len(taken)], _single_actions(mdp, taken)
            if not len(taken):
                continue
        _replay(shield, states, choices, actions, every_step=True)
        mixed, empty = mixed or int(np.count_nonzero(choices)) > np.size(states), False
    if empty:
        raise InputError("The log is empty.")
    shield.proposals = "action" if drawn else "distribution" if mixed else None
    return shield


def _single_actions(mdp: MDP, actions: NDArray[Any]) -> Floats:
    """Each action as the distribution that plays it for certain."""
    rows = actions[:, None] == np.arange(mdp.n_actions)
    if not (known := rows.any(axis=1)).all():
        raise InputError(f"Actions go from 0 to {mdp.n_actions - 1}, got {actions[~known][0]}.")
    return np.asarray(rows, np.float64)


def shield_from_pairs(mdp: MDP, pairs: Iterable[Pair], risk: float | None = None) -> FormalShield:
    """The least shield that allows the classical choices, these pairs and the way to them.

    With `risk`, the pairs are safe extensions in order: one that would exceed it is left out.

    Args:
        mdp: The model.
        pairs: Each a history `(s0, d1, a1, s1, ..., st)` and a distribution proposed after it.
        risk: The bound ν, if the shield is to be safe.
    """
    shield = tree_shield(mdp, "offline", risk)
    for history, choice in pairs:
        if len(history) % 3 != 1:
            raise InputError(
                f"A history is (state, distribution, action, state, ...), got {len(history)} items."
            )
        _replay(shield, history[::3], [*history[1::3], choice], history[2::3], every_step=False)
    return shield


def _replay(
    shield: FormalShield, states: ArrayLike, choices: Any, actions: ArrayLike, *, every_step: bool
) -> None:
    mdp = shield.mdp
    path, drawn = mdp.checked_states(states), np.asarray(actions, np.int64)
    if any(np.shape(choice) != (mdp.n_actions,) for choice in choices):
        raise InputError(f"A choice is {mdp.n_actions} probabilities: {', '.join(mdp.actions)}.")
    if not (len(choices) == len(path) > 0 and len(path) - len(drawn) in (0, 1)):
        raise InputError("An episode needs a state, a distribution and an action for each step.")
    shield.rule = shield.rule._replace(tree=with_room(shield.rule.tree, 2 * len(path)))
    batch = CompiledBatch(mdp, shield.rule, path[:1])
    batch.memory = new_memory(1, mdp.n_actions, len(path))
    unshielded, rows = shield.rule._replace(tag=NONE), np.array(choices, np.float64)
    status, step = _extend(shield.rule, unshielded, batch.memory, path, rows, drawn, every_step)
    if status == PASSED:
        return
    taken = (int(drawn[step]), int(path[step + 1])) if step < len(path) - 1 else ()
    raise InputError(f"Step {step} of a history: {batch.error(status, 0, *taken)}")


@kernel
def _extend(
    rule: StepRule,
    unshielded: StepRule,
    memory: Memory,
    states: Ints,
    choices: Floats,
    actions: Ints,
    every_step: bool,
) -> tuple[int, int]:
    begin(unshielded, memory, 0, states[0], np.uint64(0))
    for step in range(len(states)):
        for action in range(choices.shape[1]):
            memory.rows[0, PROPOSAL, action] = choices[step, action]
        status = decide(unshielded, memory, 0)
        if status != PASSED:
            return status, step
        note_query(memory, 0)
        if step < len(states) - 1:
            status = step_problem(unshielded, memory, 0, actions[step], states[step + 1])
            if status != PASSED:
                return status, step
            advance(unshielded, memory, 0, actions[step], states[step + 1])
    for step in range(0 if every_step else len(states) - 1, len(states)):
        if memory.trace[step, 0]["gap"] > 0 or not every_step:
            extend(rule, memory, 0, step)
    return PASSED, 0
