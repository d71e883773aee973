"""The tailored shield: safe against every agent, and as permissive as it can be for a known one.

It holds up to two certificates, and each episode draws one. `docs/tailored.md` has the proof.
"""

from collections.abc import Callable, Sequence
from itertools import product

import numpy as np

from crackworld.rng import stream_keys
from mdp_export import MDP
from mdp_export.derived import induced_chain
from mdp_export.mdp import Floats, Mask
from shields_formal.certificate import Certificate, verify_certificate
from shields_formal.classical import TIE, least_risk
from shields_formal.lagrangian import SETS, Bound, Plan, Planner
from shields_formal.rule import CERTIFICATE_SLACK, TAILORED, Rule
from shields_formal.shield import Shield, base_rule, room_above_least
from shields_formal.simulation import Task, allowed_share, play
from shields_formal.sweeps import by_action
from shields_formal.unbounded import reach_bounds

TABLE_ENTRIES = 10_000_000
"""Up to this many states x steps, a certificate has a table for each step."""
LOOK_AHEAD = 150
TRIAL_STEPS = 1_000_000
MAX_PRICE = 1e9


def certified_shield(
    mdp: MDP, risk: float, steps: int, stages: Floats, vetoes: Mask, weight: float, allowance: float
) -> Shield:
    """The shield of a certificate that `verify_certificate` accepts.

    `stages` is [branch, stage, state] without the last stage, Vmin: one for each step, or one only.
    """
    least = np.broadcast_to(least_risk(mdp).values, (len(stages), 1, mdp.n_states))
    tables = np.concatenate([stages, least], axis=1)
    rule = base_rule(
        mdp, TAILORED, tables=tables, vetoes=vetoes, first_branch=float(weight),
        threshold=float(allowance), steps=int(steps),
    )  # fmt: skip
    details = {"certified": verify_certificate(mdp, tailored_certificate(rule), risk)}
    return Shield(mdp, "tailored", "safe", risk, rule, steps, details)


def tailored_certificate(rule: Rule) -> Certificate:
    branches, stages, _ = rule.tables.shape
    weights = (rule.first_branch, 1 - rule.first_branch)[:branches]
    return Certificate(rule.tables, weights, rule.steps // (stages - 1), rule.threshold)


def tailored_shield(mdp: MDP, risk: float, task: Task, seed: int = 0) -> Shield:
    """Build the shield for the task's agent. With tables, `details["bound"]` comes with it."""
    room_above_least(mdp, risk)
    # The margin covers the slack of each step, and the precision of whoever checks the result.
    target = max(risk * (1 - 1e-7 - 2 * CERTIFICATE_SLACK * task.steps), least_risk(mdp).start)
    planner = Planner(mdp, task)
    if mdp.n_states * task.steps > TABLE_ENTRIES:
        return _stationary(planner, risk, target, seed)
    plans = _optimise(planner, target)
    if task.drawn:
        rate, plans = _mixture(plans, target)[0], plans[:1]

        def attempt(price: float) -> float:
            plans.append(planner.plan(price, rate, SETS))
            return plans[-1].risk

        _bisect(attempt, target, 1e-3, MAX_PRICE, 16)
    _, weight, chosen = _mixture(plans, target)
    stages = np.empty((len(chosen), task.steps, mdp.n_states))
    vetoes = np.empty((len(chosen), task.steps, mdp.n_actions, mdp.n_states), bool)
    for branch, number in enumerate(chosen):
        plan, mode = plans[number], SETS if task.drawn else planner.relaxed
        planner.plan(plan.price, plan.rate, mode, stages[branch], vetoes[branch])
    shield = certified_shield(mdp, risk, task.steps, stages, vetoes, weight, 0.0)
    shield.details["bound"] = planner.bound.allowed_ratio(risk)
    return shield


def _optimise(planner: Planner, target: float) -> list[Plan]:
    """Column generation: the plans so far set λ and ρ, and a backward pass finds the next plan."""
    from scipy.optimize import linprog

    plans = [planner.plan(np.inf, 0, planner.relaxed)._replace(risk=planner.least.start)]
    for _ in range(100):
        scale = target or 1.0
        rows = [(plan.queries, (target - plan.risk) / scale) for plan in plans]
        limits = [(0, 1), (0, MAX_PRICE * scale)]
        # The small cost of λ picks the lowest price among equals.
        rate, price = linprog([-1, 1e-12], rows, [p.blocked for p in plans], bounds=limits).x
        plans.append(planner.plan(price / scale, rate, planner.relaxed))
        repeated = any(plans[-1][:3] == plan[:3] for plan in plans[:-1])
        if repeated or planner.bound.rate(target) >= _mixture(plans, target)[0] - 1e-6:
            break
    return plans


def _mixture(plans: Sequence[Plan], target: float) -> tuple[float, float, tuple[int, ...]]:
    """The least blocked share of one plan or two within the target, the first's weight, and which."""
    options: list[tuple[float, float, tuple[int, ...]]] = []
    for (i, low), (j, high) in product(enumerate(plans), repeat=2):
        if low.risk <= target and (i == j or high.risk > target):
            weight = 1.0 if i == j else (high.risk - target) / (high.risk - low.risk)
            blocked, queries = weight * np.array(low[:2]) + (1 - weight) * np.array(high[:2])
            options.append((blocked / (queries or 1), weight, (i,) if weight == 1 else (i, j)))
    return min(options, key=lambda option: (round(option[0], 12), len(option[2])))


def _bisect(
    risk_at: Callable[[float], float], target: float, low: float, high: float, rounds: int
) -> None:
    """Try prices of risk that close in on the one at which the risk meets the target."""
    for _ in range(rounds):
        price = (low * high) ** 0.5
        low, high = (price, high) if risk_at(price) > target else (low, price)


def _stationary(planner: Planner, risk: float, target: float, seed: int) -> Shield:
    """The best of a few stationary certificates, by simulation. Each is safe whichever wins."""
    mdp, task, least = planner.mdp, planner.task, planner.least
    keys = stream_keys(seed, "tailoring", TRIAL_STEPS // task.steps + 100)
    look_ahead = min(task.steps, LOOK_AHEAD)

    def build(
        values: Sequence[Floats], vetoes: Sequence[Mask], weight: float, allowance: float
    ) -> Shield:
        stages, barred = np.array(values)[:, None], np.array(vetoes)[:, None]
        return certified_shield(mdp, risk, task.steps, stages, barred, weight, allowance)

    def score(shield: Shield) -> float:
        return allowed_share(play(shield.rule, task, keys)[1])

    # Spread the spare risk evenly over the steps, and veto what would cost more blocks later.
    allowance = (target - least.start) / task.steps
    gaps, agent = mdp.table(least.gap), task.agent.T
    if not task.drawn:
        gaps[:] = (gaps * agent).sum(axis=1, keepdims=True)
    menu = gaps <= allowance
    del gaps
    shields = [build([least.values], [np.zeros(task.agent.shape, bool)], 1, allowance)]
    rate = 1 - score(shields[0])
    shields.append(
        build([least.values], [planner.first_vetoes(0, rate, look_ahead, menu)], 1, allowance)
    )
    if task.drawn:
        return max(shields, key=score)

    # With whole distributions, the agent's own risk is a certificate, and can be spent freely.
    plans: list[Plan] = []
    found: list[tuple[Floats, Mask]] = []

    def attempt(price: float) -> float:
        vetoes = planner.first_vetoes(price, rate, look_ahead)
        played = np.where(vetoes.any(axis=0)[:, None], agent * least.safe, agent)
        played += least.safe * ~played.any(axis=1, keepdims=True)
        played /= played.sum(axis=1, keepdims=True)
        chain = induced_chain(mdp.transitions, played, np.arange(mdp.n_states), mdp.bad)
        values = np.maximum(reach_bounds(chain.transitions, mdp.bad, "max", 1e-4)[1], least.values)
        trial = shields[0].rule._replace(
            tables=np.array([[values, least.values]]), vetoes=vetoes[None, None], threshold=0.0
        )
        runs = play(trial, task, keys)[1]
        plans.append(Plan(runs["blocked"].mean(), runs["queries"].mean(), mdp.from_start(values)))
        found.append((values, vetoes))
        return plans[-1].risk

    _bisect(attempt, target, 1, 1e4 / max(target, 1e-3), 6)
    if any(plan.risk <= target for plan in plans):
        _, weight, chosen = _mixture(plans, target)
        shields.append(
            build([found[i][0] for i in chosen], [found[i][1] for i in chosen], weight, 0)
        )
    return max(shields, key=score)


def allowed_ratio_bound(
    mdp: MDP, task: Task, risk: float, reached: float, passes: int = 8
) -> Bound:
    """A bound for a model too large to optimise in full, from a few backward passes.

    `reached` is an allowed ratio that some shield has within `risk`, and guides the search. More
    passes give a tighter bound; any number gives a true one.
    """
    planner = Planner(mdp, task)
    if mdp.n_states * task.steps <= TABLE_ENTRIES:
        _optimise(planner, max(risk, planner.least.start))
        return planner.bound
    ceiling = 1 - reached
    price, rate = ceiling * task.steps / (16 * max(risk, 1e-4)), ceiling / 2

    def spare(price: float, rate: float) -> float:
        return planner.minimum(price, rate) - price * risk

    best, factor = spare(price, rate), 1 / 3
    for turn in range(passes - 3):  # climb in λ: turn round, in shorter steps, at each descent
        if (found := spare(price * factor, rate)) > best:
            best, price = found, price * factor
        else:
            factor = factor ** (-0.5 if turn else -1)
    # Then bracket the root in ρ, and close in on it.
    spare(price, ceiling if best > 0 else 0.0)
    spare(price, planner.bound.rate(risk))
    return planner.bound
