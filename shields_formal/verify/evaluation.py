"""What an agent gets under a shield: exactly where they have a finite product, else simulated."""

from __future__ import annotations

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from crackworld import InputError
from crackworld.support.rng import stream_keys
from mdp_export import MDP
from mdp_export.derived import restricted
from mdp_export.mdp import Floats, Ints, Mask
from shields_formal.estimate import Estimate
from shields_formal.formal import FormalShield
from shields_formal.policies import (
    Agent,
    Policy,
    follow_agent,
    has_memory,
    masked_policy,
    policy_table,
)
from shields_formal.runtime.masking import renormalised
from shields_formal.runtime.simulation import AgentTask, task_of
from shields_formal.shield import Proposals, Shield
from shields_formal.values.exact import Engine, check_engine, check_steps
from shields_formal.values.occupancy import occupancy
from shields_formal.verify.product import Product, build_product
from shields_formal.verify.result import Evaluation, probability
from shields_formal.verify.sampling import (
    Actor,
    add_simulated,
    kernel_episodes,
    outcome_labels,
    stepwise_episodes,
)
from shields_formal.verify.unfolding import kernel_form
from shields_formal.verify.worst_case import add_worst_case, as_mdp, blank, greatest_risk_in


def evaluate(
    shield: Shield,
    agent: Policy = "uniform",
    steps: int = 50,
    *,
    proposals: Proposals | None = None,
    engine: Engine = "storm",
    unbounded: bool = True,
    reward: str | None = None,
    bonus: Mapping[str, float] | None = None,
    simulate: bool = False,
    episodes: int = 20_480,
    seed: int = 0,
) -> Evaluation:
    """Measure an agent under a shield: its risk, and how many of its proposals pass.

    The figures are exact if the agent has no memory and the shield's memory is finite. Otherwise
    they are simulated, with intervals. Each says which. The shield is left unchanged.

    Args:
        shield: Any `Shield`.
        agent: "uniform", a table, a network, a function or an `Agent`.
        steps: The episode's length.
        proposals: What the agent hands to the shield: its whole "distribution", the "action" that
            it drew, or, if "masked", an action that it drew among those that would pass. By
            default, what the shield was built for, or else its distribution.
        engine: "storm" or "sweep", for `risk` and `worst_case_risk`, which have no step limit.
        unbounded: False skips solving for those two.
        reward: The name of the model's reward that the return adds up.
        bonus: For each label, what the return gains if the last state has it.
        simulate: Simulate even where exact figures could be had.
        episodes: How many to simulate.
        seed: For the simulation.
    """
    check_engine(engine)
    check_steps(steps, "steps", least=1)
    result, mdp = blank(shield, proposals), shield.mdp
    paid = None if reward is None else _reward(mdp, reward)
    if bonus and paid is None:
        paid = np.zeros(len(mdp.transitions.action))
    final = np.zeros(mdp.n_states)
    for label, amount in (bonus or {}).items():
        final += amount * mdp.label(label)
    remembers, masked = has_memory(mdp, agent), result.proposals == "masked"
    table = np.empty((0, mdp.n_actions)) if remembers else policy_table(mdp, agent)
    task = task_of(mdp, table, result.proposals != "distribution", steps, paid)
    task = task._replace(masked=masked)
    if masked and not remembers and isinstance(agent, Agent) and agent.greedy:
        task = task._replace(ranking=_ranking(mdp, agent))

    form = kernel_form(shield, task.drawn)
    inner = None if form is None or remembers else form.shield
    exact = inner and inner.finite and not inner.learns and not 0 < inner.deadline < steps
    if form and exact and not simulate:
        _add_exact(form.shield, form.lifted(task), form.by_state(final), engine, unbounded, result)
    else:
        check_steps(episodes, "episodes", least=2)
        keys = stream_keys(seed, "evaluation", episodes)
        if form and inner:
            run = partial(kernel_episodes, inner, keys=keys, result=result)
            add_simulated(inner.mdp, form.lifted(task), form.by_state(final), run, result)
        else:
            begin = partial(_actor, mdp, agent if remembers else None, task)
            add_simulated(
                mdp, task, final, partial(stepwise_episodes, shield, begin, keys=keys), result
            )
    add_worst_case(shield, form, engine if unbounded else None, result)
    return result


def _ranking(mdp: MDP, agent: Agent) -> Floats:
    """A greedy agent's order of preference, as [action, state]: what it takes as actions go."""
    left, ranking = np.array(mdp.enabled), np.zeros((mdp.n_actions, mdp.n_states))
    for rank in range(mdp.n_actions, 0, -1):
        offered = np.where(left.any(axis=1, keepdims=True), left, mdp.enabled)
        taken = (masked_policy(mdp, agent, offered) > 0) & left
        ranking[taken.T], left = rank, left & ~taken
    return ranking


def _actor(mdp: MDP, agent: Policy | None, task: AgentTask) -> Actor:
    """An `agent` with memory, or else the task's table, for one batch of episodes."""
    if agent is not None:
        free = follow_agent(mdp, agent)
        if not task.masked:
            return free
        narrowed = follow_agent(mdp, agent)
        return lambda states, last, mask: (free(states, last), narrowed(states, last, mask))

    def act(states: Ints, last: Ints, mask: Mask | None = None) -> Any:
        rows = task.agent.T[states]
        if mask is None:
            return rows
        if task.ranking.size:
            ranks = task.ranking.T[states] * mask
            mask = mask & (ranks == ranks.max(axis=1, keepdims=True))
        return rows, renormalised(rows, mask)

    return act


def _reward(mdp: MDP, name: str) -> Floats:
    if name not in mdp.rewards:
        raise InputError(f"{mdp.name} has no reward {name!r}; it has {list(mdp.rewards)}.")
    return mdp.rewards[name]


def _stopped(mdp: MDP, product: Product, stop: Mask) -> Product:
    """The chain with the model's states `stop` made absorbing."""
    if mdp.absorbing[stop].all():
        return product
    every = np.ones((len(product.states), 1), bool)
    part = restricted(product.transitions, every, product.starts, stop[product.states])
    return product._replace(
        transitions=part.transitions,
        states=product.states[part.states],
        starts=part.states.searchsorted(product.starts),
    )


def _occupancy(mdp: MDP, chain: Product, steps: int) -> tuple[Floats, Floats]:
    """The chain's `occupancy`. A policy that roams a factored model is faster in that form."""
    small = len(chain.transitions.target) < 2 * mdp.n_states
    if mdp.lattice is None or small or np.bincount(chain.states).max() > 1:
        return occupancy(as_mdp(mdp, chain), "uniform", steps)
    table = np.array(policy_table(mdp, "uniform"), order="F")
    table[chain.states] = chain.policy.T
    visits, last = occupancy(mdp, table, steps)
    return visits[chain.states], last[chain.states]


def _add_exact(
    shield: FormalShield,
    task: AgentTask,
    final: Floats,
    engine: Engine,
    unbounded: bool,
    result: Evaluation,
) -> None:
    """Fill in the agent's measures from the Markov chain that it forms with the shield."""
    mdp, chain = shield.mdp, build_product(shield.rule, task, any_agent=False)
    visits, last = _occupancy(mdp, chain, task.steps)
    queries = visits @ ~mdp.absorbing[chain.states]
    result.allowed_ratio = probability(1 - visits @ chain.blocked / (queries or 1))
    if len(task.reward):
        result.expected_return = Estimate(float(visits @ chain.reward + last @ final[chain.states]))

    def until(stop: Mask) -> tuple[Product, Floats]:
        """The chain that halts at `stop`, and its distribution after the steps."""
        if (part := _stopped(mdp, chain, stop)) is chain:
            return chain, last
        return part, occupancy(as_mdp(mdp, part), "uniform", task.steps)[1]

    stopped, at_end = until(mdp.bad)
    for name, mask in outcome_labels(mdp).items():
        part, mass = (stopped, at_end) if name == "bad" else until(mask)
        result.outcomes[name] = probability(mass @ mask[part.states])
    result.outcomes["running"] = probability(last @ ~mdp.absorbing[chain.states])
    result.risk_within_steps = result.outcomes["bad"]

    forward = at_end @ shield.rule.least[stopped.states] if shield.deadline == task.steps else None
    if unbounded and (engine == "storm" or forward is None):
        result.risk = probability(greatest_risk_in(shield, stopped, engine, result)[0])
        if forward is not None:
            result.compare(result.risk, forward, bounded=True)
    elif forward is not None:
        result.risk = probability(forward)
