"""Anyone's agent as a checked (state, action) table or, if it has memory, step by step."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy.special import softmax

from crackworld import InputError
from crackworld.support.jit import inner
from crackworld.support.lanes import DOUBLES, any_set, counting, load, spread, store, where
from mdp_export import MDP
from mdp_export.mdp import Floats, Ints, Mask
from shields_formal.networks import Asker, Follower, Network, WrongShape, as_array
from shields_formal.networks.baselines import baseline_fields, is_baseline
from shields_formal.networks.functions import either_reading
from shields_formal.networks.modules import is_module
from shields_formal.networks.sampling import global_generators, refuse_draws, refuse_sampling
from shields_formal.schedules import Countdown

Policy: TypeAlias = Any
"""`"uniform"`, an `Agent`, or anything that an `Agent` takes as its source."""

SUM_TOLERANCE = 1e-5
"""How far from 1 a distribution's sum may be: enough for float32, or six printed digits."""
SPOT_CHECKS = 256
"""A function that gives probabilities is asked again about so many observations."""
BY_STEP = (
    "This policy depends on the steps left, so no table of states describes it. `compare exact` "
    "plays it, and so does `compare shield` with a --kind that is not built for one agent."
)
UNSCALED = (
    " Expected probabilities. For logits give Agent(..., logits=True), and for Q-values "
    "Agent(..., greedy=True)."
)


@dataclass(frozen=True, eq=False)
class Agent(Network):
    """An agent, with how to read it. Without options, its source can be given as it is.

    Args:
        source: A Stable-Baselines3 or sb3-contrib model. Or a torch module or function that maps
            a batch of observations to probabilities [input, action], or to one action for each.
            Or a table [state, action], or one action for each state.
        greedy: Play the action of the greatest output, which may be a Q-value.
        logits: The outputs are logits, to which a softmax is applied.
        transform: Turns a batch of inputs into what the source takes.
        window: An input is the last so many steps, as `HistoryWindow` gives them.
        recurrent: Call `source(inputs, last_actions, memory)`, which returns `(outputs, memory)`.
            On the first step the actions are -1 and the memory is None.
    """

    _: KW_ONLY
    greedy: bool = False


def distribution_problem(mdp: MDP, state: int, row: Floats) -> str | None:
    """Why `row` is no distribution over the state's actions, if it is none."""
    if row.shape != (mdp.n_actions,):
        return f"has shape {row.shape}, but the actions are {', '.join(mdp.actions)}"
    if not np.isfinite(row).all():
        return "holds NaN or infinity"
    if (row < 0).any():
        return f"gives {mdp.actions[row.argmin()]} the negative probability {row.min():g}"
    if (disabled := (row > 0) & ~mdp.enabled[state]).any():
        return f"puts mass on {mdp.actions[disabled.argmax()]}, which is disabled there"
    if abs(row.sum() - 1) > SUM_TOLERANCE:
        return f"sums to {row.sum():.7g}, not 1"
    return None


def has_memory(mdp: MDP, given: Any) -> bool:
    """Whether an agent or a critic looks further back than the present observation."""
    return _as_agent(mdp, given).remembers


def policy_table(mdp: MDP, policy: Policy) -> Floats:
    """A memoryless agent as a table [state, action] whose rows sum to 1.

    Args:
        mdp: The model. What the agent does in its absorbing states is ignored.
        policy: `"uniform"`, an `Agent`, or anything that an `Agent` takes. A plain function that
            cannot take observations gets an array of state numbers.
    """
    if isinstance(policy, str):
        if policy != "uniform":
            raise InputError(
                f"Unknown policy {policy!r}. Give 'uniform', a table, a function or a loaded model."
            )
        return _shares(mdp.enabled)
    if callable(policy) and not is_module(policy) and not is_baseline(policy):
        return either_reading(
            mdp, lambda: policy_table(mdp, Agent(policy)), lambda: _by_number(mdp, policy)
        )
    agent = _as_agent(mdp, policy)
    outputs, rows = _outputs(mdp, agent, policy)
    if rows is not None and mdp.enabled.all():  # convert each observation's row once
        return checked_rows(mdp, _spread(_converted(agent, outputs, np.True_), rows))
    return checked_rows(mdp, _converted(agent, _spread(outputs, rows), mdp.enabled))


def masked_policy(mdp: MDP, policy: Policy, mask: Mask) -> Floats:
    """The table of an agent that chooses within `mask[state, action]`, as MaskablePPO does.

    It renormalises its distribution over the mask, and is uniform on the mask where it has no mass
    there. A greedy agent takes its best action within the mask.
    """
    agent = _as_agent(mdp, policy)
    if not (agent.greedy or agent.logits):
        return _within(policy_table(mdp, policy), mask)
    return _within(
        checked_rows(mdp, _converted(agent, _spread(*_outputs(mdp, agent, policy)), mask)), mask
    )


def follow_agent(mdp: MDP, policy: Policy) -> Follower:
    """Begin one batch of episodes of any agent, with or without memory.

    Call the result once for each time step, as `step(states, last_actions)`, with the same
    episodes in the same order. The last actions are those executed, and -1 at first. It returns
    probabilities [episode, action]. A third argument, `mask`, is as for `masked_policy`.
    """
    agent = _as_agent(mdp, policy)
    if agent.remembers:
        ask = agent.follow(mdp) if isinstance(agent, Countdown) else _asker(mdp, agent).follow()
    elif agent.greedy or agent.logits:
        table = _spread(*_outputs(mdp, agent, policy))
    else:
        table = policy_table(mdp, policy)

    def step(states: Ints, last_actions: Ints, mask: Mask | None = None) -> Floats:
        allowed = mdp.enabled[states] if mask is None else mask
        rows = _shares(allowed)
        if len(live := np.flatnonzero(~mdp.absorbing[states])):
            outputs = ask(states, last_actions) if agent.remembers else table[states[live]]
            rows[live] = checked_rows(mdp, _converted(agent, outputs, allowed[live]), states[live])
        return rows if mask is None else _within(rows, mask)

    return step


def is_deterministic(mdp: MDP, table: Floats) -> bool:
    """Whether a checked table plays one action for certain in each state that does not absorb."""
    return bool((mdp.absorbing | (np.count_nonzero(table, axis=1) == 1)).all())


def _as_agent(mdp: MDP, given: Any) -> Any:
    agent = given if isinstance(given, Network) else Agent(given)
    if isinstance(agent, Agent) and is_baseline(agent.source):
        return replace(agent, **baseline_fields(mdp, agent, agent.greedy))
    return agent


def _asker(mdp: MDP, agent: Agent) -> Asker:
    def fits(answers: NDArray[Any]) -> bool:
        actions = answers.ndim == 1 and answers.dtype.kind in "iu"
        return actions or answers.shape[1:] == (mdp.n_actions,)

    expected = f"for each input a row of {mdp.n_actions} probabilities, or one action number"
    return Asker(mdp, agent, "agent", fits, expected)


def _outputs(mdp: MDP, agent: Agent, given: Policy) -> tuple[NDArray[Any], Ints | None]:
    """What a memoryless agent says, and each state's row in it, unless that is its number."""
    if isinstance(agent, Countdown):
        raise InputError(BY_STEP)
    if not isinstance(agent, Agent):
        raise InputError(f"Expected an agent, got a {type(agent).__name__}.")
    if agent.remembers:
        raise InputError(
            "This agent has memory, so no table of states describes it, and it has no exact "
            "values. `evaluate` simulates it, with intervals."
        )
    if not callable(agent.source):
        return _by_state(mdp, as_array(agent.source)), None
    asker, generators = _asker(mdp, agent), global_generators()
    # Where no state has a choice to make, the first one's answer stands in and is ignored.
    live = np.flatnonzero(~mdp.absorbing) if not mdp.absorbing.all() else np.zeros(1, np.int64)
    outputs, at = asker.each_observation(live)
    rows = np.zeros(mdp.n_states, np.int64)
    rows[live] = at
    single = outputs.ndim == 1 or bool((np.count_nonzero(outputs, axis=1) == 1).all())
    if is_module(agent.source):
        refuse_draws(generators)
    elif not is_baseline(getattr(given, "source", given)):
        some = np.arange(len(outputs))[:: 1 if single else len(outputs) // SPOT_CHECKS + 1]
        state = np.empty(len(outputs), np.int64)
        state[at] = live
        seen = mdp.observations
        refuse_sampling(
            lambda copies: asker.in_batches(seen.take, np.tile(seen.index[state[some]], copies)),
            outputs[some],
            np.ones(len(some), bool),
            lambda row: mdp.state_name(state[some[row]]),
            single,
        )
    return outputs, rows


def _by_number(mdp: MDP, function: Any) -> Floats:
    """The table of a function of state numbers. Copies of a state play as it does."""
    origin = mdp.numbered_observations().index
    asker = replace(_asker(mdp, Agent(function)), fits=lambda _: True)
    answer = asker.ask(origin.copy(), rows=(mdp.n_states, mdp.own_states))[0]
    table = checked_rows(mdp, _by_state(mdp, answer))
    refuse_sampling(
        lambda copies: asker.ask(np.tile(origin, copies), rows=(copies * len(answer),))[0],
        answer,
        ~mdp.absorbing[: len(answer)],
        mdp.state_name,
        is_deterministic(mdp, table),
    )
    return table


def _by_state(mdp: MDP, given: NDArray[Any]) -> NDArray[Any]:
    """A table or actions, with rows added for the copies of states that an import made."""
    if mdp.origin is not None and given.shape[:1] == (mdp.own_states,):
        given = given[mdp.origin]
    actions = given.shape == (mdp.n_states,) and given.dtype.kind in "iu"
    if not actions and (given.shape != mdp.enabled.shape or given.dtype.kind not in "biuf"):
        raise WrongShape(
            f"A policy for {mdp.name} is a table of numbers of shape "
            f"({mdp.own_states}, {mdp.n_actions}), or one action number for each state; "
            f"got {given.dtype} of shape {given.shape}."
        )
    return given


def _spread(outputs: NDArray[Any], rows: Ints | None) -> NDArray[Any]:
    return outputs if rows is None else outputs.T.take(rows, axis=-1).T


def _converted(agent: Agent, outputs: NDArray[Any], allowed: Any) -> NDArray[Any]:
    """Logits and greedy scores as probabilities over the `allowed` actions. NaN stays."""
    if outputs.ndim == 1 or not (agent.greedy or agent.logits):
        return outputs
    least = np.finfo(np.float64).min
    scores = np.where(allowed, np.maximum(outputs, least), -np.inf)
    if not agent.greedy:
        with np.errstate(over="ignore", invalid="ignore"):
            return np.asarray(softmax(scores, axis=1))
    best = np.eye(outputs.shape[1])[scores.argmax(axis=1)]
    return np.where(np.isnan(scores), np.nan, best)


def _shares(weights: NDArray[Any]) -> Floats:
    table = weights.astype(np.float64, order="F")
    table /= table.sum(axis=1, keepdims=True)
    return table


def _within(rows: Floats, mask: Mask) -> Floats:
    kept = rows * mask
    return _shares(np.where(kept.any(axis=1, keepdims=True), kept, mask))


def checked_rows(mdp: MDP, given: NDArray[Any], states: Ints | None = None) -> Floats:
    """Distributions or actions, for `states` or else for all, as rows that sum to 1."""
    some = slice(None) if states is None else states
    ended, number = mdp.absorbing[some], range(mdp.n_states) if states is None else states
    if given.ndim == 1:
        if (wrong := ((given < 0) | (given >= mdp.n_actions)) & ~ended).any():
            raise InputError(
                f"The policy plays action {given[wrong][0]} in "
                f"{mdp.state_name(number[int(wrong.argmax())])}, "
                f"but actions go from 0 to {mdp.n_actions - 1}."
            )
        given = (given == np.arange(mdp.n_actions)[:, None]).T
    given, table = np.asfortranarray(given, np.float64), np.empty(given.shape, order="F")
    enabled = np.asfortranarray(mdp.enabled[some])
    if (at := _normalise(given.T, enabled.T, np.ascontiguousarray(ended), table.T)) >= 0:
        at += int(np.isnan(table[at : at + DOUBLES, 0]).argmax())
        row, state = given[at], number[at]
        unscaled = np.isfinite(row).all() and (row.min() < 0 or abs(row.sum() - 1) > 0.01)
        raise InputError(
            f"The policy in {mdp.state_name(state)} {distribution_problem(mdp, state, row)}."
            + bool(unscaled) * UNSCALED
        )
    return table


@inner
def _normalise(given: Floats, enabled: Mask, ended: Mask, out: Floats) -> int:
    """Make each column of [action, state] sum to 1, and return -1.

    A column that cannot becomes NaN. Then the result is the first state of its lanes.
    """
    for state in range(0, len(ended), DOUBLES):
        n, total, wrong = len(ended) - state, spread(0.0), spread(False)
        over = load(ended, state, n)
        for action in range(len(given)):
            offered = where(load(enabled[action], state, n), 1.0, 0.0)
            share = where(over, offered, load(given[action], state, n))
            total, wrong = total + share, wrong | (share < 0) | ((share > 0) & (offered == 0))
            store(out[action], state, n, share)
        near = (total - 1 <= SUM_TOLERANCE) & (1 - total <= SUM_TOLERANCE)
        total = where(wrong, np.nan, where(near | over | (counting() >= n), total, np.nan))
        for action in range(len(given)):
            store(out[action], state, n, load(out[action], state, n) / total)
        if any_set(total != total):
            return state
    return -1


def policy_from_log(mdp: MDP, log: Iterable[tuple[ArrayLike, ArrayLike, ArrayLike]]) -> Floats:
    """The mean logged distribution of each state, and uniform where the log has none.

    An episode is its states [step], distributions [step, action] and actions [step].
    """
    totals = np.zeros((mdp.n_states, mdp.n_actions), order="F")
    counts = np.zeros(mdp.n_states)
    for states, distributions, _ in log:
        path, rows = mdp.checked_states(states), np.asarray(distributions, np.float64)
        if rows.shape != (shape := (len(path), mdp.n_actions)):
            raise InputError(
                f"An episode's distributions need the shape {shape}, got {rows.shape}."
            )
        np.add.at(totals, path, rows)
        np.add.at(counts, path, 1)
    if not counts.any():
        raise InputError("The log is empty.")
    unseen = counts == 0
    totals[unseen], counts[unseen] = mdp.enabled[unseen], mdp.enabled[unseen].sum(axis=1)
    return policy_table(mdp, totals / counts[:, None])
