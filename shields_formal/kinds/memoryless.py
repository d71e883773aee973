"""The memoryless constructed shield: a list of allowed distributions for each state."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from crackworld.support.jit import inner
from mdp_export import MDP
from mdp_export.derived import restricted
from mdp_export.mdp import Floats, Ints, Mask
from shields_formal.certificate import Certificate
from shields_formal.formal import FormalShield, base_rule
from shields_formal.kinds.constructed import curve_point, stages
from shields_formal.runtime.rule import LISTED, PROPOSAL, StepRule, new_memory
from shields_formal.runtime.simulation import FROZEN, RESULT, AgentTask, play_into
from shields_formal.runtime.tree import CHOICE, NODE, tree_from
from shields_formal.shield import room_above_least
from shields_formal.values.exact import Engine
from shields_formal.values.graph import Graph, Index, graph_of
from shields_formal.values.risks import TIE, least_risk
from shields_formal.values.unbounded.bounds import enclose
from shields_formal.values.unbounded.interval_iteration import WIDEST
from shields_formal.verify.product import any_agent_task, build_product
from shields_formal.verify.worst_case import worst_case_risk

FIRST_GROUP = 8
SOLVES, SOLVED_STATES = 8, 20_000
"""The most linear solves in the search for an agent that rules a candidate out, and their size."""

Candidate = tuple[int, tuple[float, ...]]


def _listing(rule: StepRule, listed: list[Candidate], n_actions: int) -> StepRule:
    choices = np.array([(state + 1, 0) for state, _ in listed], CHOICE)
    rows = np.array([row for _, row in listed]).reshape(-1, n_actions)
    return rule._replace(tree=tree_from(np.zeros(1, NODE), choices, rows))


def memoryless_shield(
    mdp: MDP, risk: float, task: AgentTask, budget: int, candidates: int, seed: int
) -> FormalShield:
    """Run the agent, and list each blocked proposal whose worst case keeps within `risk`.

    It stops after `budget` steps or `candidates` distinct proposals, whichever comes first.
    """
    worst = least_risk(mdp).start
    limit = worst + room_above_least(mdp, risk)
    rule, spent, stiff = base_rule(mdp, LISTED), [0], False
    curve = [curve_point(rule, task, 1, worst, seed)]  # it begins as the classical shield
    listed: list[Candidate] = []
    fresh: list[Candidate] = []
    seen: set[Candidate] = set()  # a rejected proposal stays rejected, as the list only grows
    for keys in stages(task, budget, seed, spent):
        memory, runs = new_memory(len(keys), mdp.n_actions, task.steps), np.zeros(len(keys), RESULT)
        play_into(rule, task, memory, keys, FROZEN, runs)
        spent[0] += int(np.maximum(runs["queries"], 1).sum())
        at = np.nonzero(memory.trace["blocked"])  # in the order of episodes run in parallel
        states, rows = memory.trace["state"][at], memory.trace_rows[(*at, PROPOSAL)]
        # The agent is memoryless, so a state and its likeliest action name a proposal.
        names = states * mdp.n_actions + rows.argmax(axis=1)
        first = np.sort(np.unique(names, return_index=True)[1])
        for candidate in zip(states[first].tolist(), map(tuple, rows[first].tolist()), strict=True):
            if candidate not in seen and len(seen) < candidates:
                seen.add(candidate)
                fresh.append(candidate)
        if len(keys) and len(seen) < candidates:
            continue
        if fresh:
            offered = _listing(rule, listed + fresh, mdp.n_actions)
            listed, worst, stiff = _sift(offered, task, listed, fresh, limit, worst, stiff)
            rule, fresh = _listing(rule, listed, mdp.n_actions), []
        curve.append(curve_point(rule, task, spent[0], worst, seed))
        if len(seen) == candidates:
            break
    used = f"{spent[0]:,} steps and {len(seen):,} candidates, of which {len(listed):,} accepted"
    return FormalShield(
        mdp, "memoryless", "safe", risk, rule, task.steps, {"budget": used, "curve": curve}
    )


def _sift(
    rule: StepRule,
    task: AgentTask,
    listed: list[Candidate],
    fresh: list[Candidate],
    limit: float,
    worst: float,
    stiff: bool,
) -> tuple[list[Candidate], float, bool]:
    """Accept or reject `fresh` in order. `rule` lists them all, after those already `listed`.

    Returns the new list, its `worst` case and `stiff`: whether iteration has proved slow on a model
    small enough to factorise. The cheap test then solves, and misses so little that all the
    candidates that pass it are tried as one group.
    """
    pool = build_product(rule, task._replace(drawn=False), any_agent=True)
    t, bad = pool.transitions, rule.bad[pool.states]
    # A state's listed choices are its last rows. Those in states beyond reach get -1.
    owners = np.array([state for state, _ in listed + fresh])
    place = pool.states.searchsorted(owners).clip(max=len(pool.states) - 1)
    rows, taken = np.full(len(owners), -1), np.zeros(len(pool.states), int)
    for number in np.flatnonzero(pool.states[place] == owners)[::-1]:
        taken[place[number]] += 1
        rows[number] = t.state_ptr[place[number] + 1] - taken[place[number]]
    rows = rows[len(listed) :]

    start = np.asarray(np.bincount(pool.starts, pool.start_weights, t.n_states), np.float64)
    active = np.ones(len(t.action) + 1, bool)  # with a spare entry for row -1
    active[rows] = False
    test = _Test(graph_of(t), active, bad, start, limit)
    known = _Adversary(rule.least[pool.states], t.state_ptr[:-1].copy())
    test.exceeded(known, np.arange(t.n_states), stiff)
    accepted, waiting = list(listed), list(range(len(fresh)))[::-1]
    size = len(fresh) if stiff else FIRST_GROUP
    failed: set[bytes] = set()  # halving a group can lead back to a list that was tried
    while waiting:
        # If a group is safe, so is each of its prefixes: one solve can accept many.
        group: list[int] = []
        since: list[int] = []  # its first member, and all that were judged as if that is safe
        hoped = known
        while waiting and len(group) < size:
            row = rows[number := waiting.pop()]
            active[row], trial = True, _Adversary(hoped.risk.copy(), hoped.choice.copy())
            if row >= 0 and test.exceeded(trial, test.graph.owner[[row]], stiff):
                active[row] = False
            else:
                group.append(number)
                hoped = trial
            since += [number] if group else []
        if not group:
            break
        value, tried = np.inf, active[rows].tobytes()
        if tried not in failed:
            allowed = np.zeros((t.n_states, t.action.max() + 1), bool, order="F")
            allowed[test.graph.owner, t.action] = active[:-1]
            part = restricted(t, allowed, pool.starts, bad)
            found = enclose(part.transitions, bad[part.states], "max", effort=1)
            value = float(start[part.states] @ found.upper)
        if value <= limit:
            accepted += [fresh[number] for number in group]
            known, worst, size = hoped, value, 2 * len(group)
            known.risk[part.states] = found.lower
        else:
            failed.add(tried)
            active[rows[group]] = False
            waiting += since[len(group) == 1 :][::-1]
            size = max(len(group) // 2, 1)
        if found.stiff and not stiff and t.n_states <= SOLVED_STATES:
            stiff, size = True, len(fresh)
    return accepted, worst, stiff


class _Adversary(NamedTuple):
    """For each state, a risk that some agent attains, and the choice that last raised it."""

    risk: Floats
    choice: Ints


class _Test(NamedTuple):
    """A cheap search for an agent that exceeds the limit. It only rejects, which needs no proof."""

    graph: Graph
    active: Mask
    bad: Mask
    start: Floats
    limit: float

    def exceeded(self, agent: _Adversary, changed: NDArray[Any], solving: bool) -> bool:
        """Improve `agent` in place, from the states that have new choices.

        Where risk builds up too slowly to spread, `solving` evaluates the agent exactly in between.
        """
        n, most = len(self.bad), self.limit * (1 + 1e-9)
        queue, queued = np.empty(n, np.int32), np.zeros(n, bool)
        least = (1e-10 if solving else 1e-6) * self.limit
        for _ in range(SOLVES):
            queue[: len(changed)], queued[:], queued[changed] = changed, False, True
            left = float(most - self.start @ agent.risk)
            switched = _spread(self, agent, queue, queued, len(changed), left, least)
            if solving and switched and self.start @ agent.risk <= most:
                np.maximum(agent.risk, self._risk_of(agent.choice), out=agent.risk)
            if (over := self.start @ agent.risk > most) or not (solving and switched):
                break
            changed = np.arange(n)
        return bool(over)

    def _risk_of(self, choice: Ints) -> Floats:
        """A policy's risk. A slight discount keeps it solvable, and rounding on the low side."""
        from scipy.sparse import csr_array, eye_array
        from scipy.sparse.linalg import splu

        t = self.graph.t
        rows = csr_array((t.probability, t.target, t.row_ptr), (len(t.action), t.n_states))[choice]
        rows.data *= np.repeat(~self.bad * (1 - 1e-13), np.diff(rows.indptr))
        matrix = (eye_array(t.n_states) - rows).tocsc()
        factors = splu(matrix, diag_pivot_thresh=0, options={"SymmetricMode": True})
        return np.asarray(factors.solve(self.bad.astype(np.float64)))


@inner
def _spread(
    test: _Test, agent: _Adversary, queue: Index, queued: Mask, tail: int, left: float, least: float
) -> bool:
    """Pass rises above `least` backwards, for a bounded time or until the start's exceeds `left`.

    Says whether any state took another choice.
    """
    graph, t, risk, n = test.graph, test.graph.t, agent.risk, len(queue)
    head, switched = 0, False
    while head < tail and head < 20_000 + 2 * n and left >= 0:
        state = queue[head % n]
        queued[state], head, best, chosen = False, head + 1, risk[state] + least, -1
        for choice in range(t.state_ptr[state], t.state_ptr[state + 1]):
            if test.active[choice]:
                total = 0.0
                for entry in range(np.uint64(t.row_ptr[choice]), np.uint64(t.row_ptr[choice + 1])):
                    total += t.probability[entry] * risk[np.uint32(t.target[entry])]
                if total > best:
                    best, chosen = total, choice
        if chosen >= 0:
            left -= test.start[state] * (best - risk[state])
            switched |= chosen != agent.choice[state]
            risk[state], agent.choice[state] = best, chosen
            for slot in range(graph.pointer[state], graph.pointer[state + 1]):
                source = graph.source[slot]
                if test.active[source] and not queued[graph.owner[source]]:
                    queued[graph.owner[source]], queue[tail % n] = True, graph.owner[source]
                    tail += 1
    return switched


def certified_list(shield: FormalShield, engine: Engine) -> FormalShield:
    """The shield, with its worst case solved and noted in its `details`."""
    worst = worst_case_risk(shield, proposals="distribution", engine=engine)
    shield.details |= {
        "certified": float(worst.worst_case_risk or 0),
        "certified_by": worst.certified_by,
    }
    return shield


def memoryless_certificate(shield: FormalShield) -> Certificate:
    """The worst-case risk under the list, from every state."""
    mdp, rule = shield.mdp, shield.rule
    task = any_agent_task(mdp, drawn=False)
    every = build_product(rule, task, any_agent=True, roots=np.arange(mdp.n_states))
    worst = enclose(every.transitions, mdp.bad, "max", TIE).checked(WIDEST)
    return Certificate(np.maximum(worst.value, rule.least)[None, None])
