"""Safe extension of a history tree, in time proportional to the history's length."""

import numpy as np

from crackworld.support.jit import inner, kernel
from shields_formal.runtime.rule import PLAYED, PROPOSAL, Memory, StepRule, chance_of
from shields_formal.runtime.tree import (
    NO_CHOICE,
    OFF_TREE,
    add_choice,
    add_node,
    find_choice,
    find_node,
)
from shields_formal.values.unbounded.bounds import SMALLEST


@inner
def extend(rule: StepRule, memory: Memory, e: int, last: int) -> int:
    """Allow the proposal of the trace's step `last`, and its history, if that is safe.

    Safe means that the tree's excess stays within `rule.room`. Returns the history's node,
    or OFF_TREE with the tree untouched. The caller has made room for `last + 1` nodes.
    """
    tree, trace, rows = rule.tree, memory.trace[:, e], memory.trace_rows
    # The tree only grows, so nodes and choices that an earlier call found are still right.
    parent, action = NO_CHOICE, 0
    for k in range(last + 1):
        step = trace[k]
        if step["node"] == OFF_TREE:
            step["node"] = find_node(tree, parent, action, step["state"])
        if step["node"] != OFF_TREE and step["choice"] == NO_CHOICE and k < last:
            step["choice"] = find_choice(tree, step["node"], rows[k, e, PLAYED])
        if step["choice"] == NO_CHOICE:
            break
        parent, action = step["choice"], step["action"]
    node = int(trace[last]["node"])
    if node != OFF_TREE and find_choice(tree, node, rows[last, e, PROPOSAL]) != NO_CHOICE:
        return node

    rise = 0.0
    for k in range(last, -1, -1):
        step = trace[k]
        if k == last:
            step["excess"] = step["proposed_gap"]
        else:
            known = step["choice"] != NO_CHOICE
            step["excess"] = tree.choices[step["choice"]]["excess"] if known else step["gap"]
            step["excess"] += _scaled(rise, step["weight"])
        before = tree.nodes[step["node"]]["excess"]
        step["node_excess"] = 0.0 if rule.bad[step["state"]] else max(before, step["excess"])
        rise = step["node_excess"] - before
    total = tree.size[0]["excess"] + _scaled(rise, rule.start_weight[trace[0]["state"]])
    if total > rule.room:
        return OFF_TREE

    tree.size[0]["excess"], parent, action = total, NO_CHOICE, 0
    for k in range(last + 1):
        step = trace[k]
        if step["node"] == OFF_TREE:
            step["node"] = add_node(tree, parent, action, step["state"])
        if k < last and step["choice"] == NO_CHOICE:
            step["choice"] = add_choice(tree, step["node"], rows[k, e, PLAYED])
        parent = (
            step["choice"] if k < last else add_choice(tree, step["node"], rows[k, e, PROPOSAL])
        )
        tree.nodes[step["node"]]["excess"], action = step["node_excess"], step["action"]
        tree.choices[parent]["excess"] = step["excess"]
    return int(trace[last]["node"])


@inner
def _scaled(rise: float, weight: float) -> float:
    """A positive risk never underflows to none."""
    return max(rise * weight, SMALLEST) if rise > 0 else 0.0


@inner
def learn(rule: StepRule, memory: Memory, e: int) -> None:
    """Try each blocked query of an episode that has ended as an extension."""
    for k in range(min(memory.episodes[e]["step"], len(memory.trace))):
        if memory.trace[k, e]["blocked"]:
            extend(rule, memory, e, k)
            memory.trace[k, e]["blocked"] = 0


@kernel
def revalue(rule: StepRule) -> None:
    """Compute every excess of the tree from scratch."""
    tree, t = rule.tree, rule.t
    nodes, choices = tree.size[0]["nodes"], tree.size[0]["choices"]
    below = np.zeros(choices + 1)  # from each choice's children; the last entry is the roots'
    by_node = np.argsort(tree.choices[:choices]["node"])
    at = choices - 1
    for number in range(nodes - 1, 0, -1):
        node = tree.nodes[number]
        state, node["excess"] = node["state"], 0.0
        while at >= 0 and tree.choices[by_node[at]]["node"] == number:
            choice, at = by_node[at], at - 1
            excess = below[choice]
            for row in range(t.state_ptr[state], t.state_ptr[state + 1]):
                share = tree.distributions[choice, t.action[row]]
                if share > 0:
                    excess += _scaled(rule.gap[row], share)
            tree.choices[choice]["excess"] = excess
            node["excess"] = 0.0 if rule.bad[state] else max(node["excess"], excess)
        weight = rule.start_weight[state]
        if node["parent"] != NO_CHOICE:
            before = tree.nodes[tree.choices[node["parent"]]["node"]]["state"]
            weight = tree.distributions[node["parent"], node["action"]]
            weight *= chance_of(t, before, node["action"], state)
        below[node["parent"]] += _scaled(node["excess"], weight)
    tree.size[0]["excess"] = below[choices]
