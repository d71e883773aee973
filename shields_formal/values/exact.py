"""Exact reachability, risk and viability, for the best, the worst or a given policy.

Let T count the steps up to and including the one that enters a bad state. The risk over H steps
with discount γ is E[γ^(T - 1); T ≤ H], and 1 in a bad state. With γ = 1 it is P(bad within H
steps). Viability is 1 - risk. A horizon of None is unbounded.
"""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from crackworld import InputError
from crackworld.support.errors import InternalError
from mdp_export import MDP, Transitions
from mdp_export.derived import Derived, induced_chain, left_within, restricted
from mdp_export.limits import require_memory
from mdp_export.mdp import Floats, Ints, Mask
from mdp_export.queries import Direction, storm_bounded, storm_rational, storm_unbounded
from mdp_export.storm.process import require_storm
from shields_formal.policies import Policy, checked_rows, policy_table
from shields_formal.values.forward import pushed
from shields_formal.values.sweeps import Sweeps, by_action
from shields_formal.values.unbounded.bounds import NEGLIGIBLE, enclose

Engine = Literal["storm", "sweep"]
Horizon = int | None

MAX_HORIZON = 1_000_000
EXTREMES: dict[str, Direction] = {"best": "min", "worst": "max"}
BOUNDED_TOLERANCE, UNBOUNDED_TOLERANCE = 1e-9, 1e-6
FEW_ENTRIES = 10_000
"""On a stiff model with so few transitions, fractions are likely to be quicker than doubles."""


class EngineMismatch(InternalError):
    """Storm and the sweeps disagree: a fault in one of them, never in the user's input."""


class EngineWarning(UserWarning):
    """Storm was asked for, but the value is the sweeps'. It is proven all the same."""


def engine_difference(storm: ArrayLike, sweep: ArrayLike, *, bounded: bool) -> float:
    """The largest difference between the engines' values. Raises if it is not negligible."""
    difference = float(np.abs(np.subtract(storm, sweep)).max(initial=0))
    limit = BOUNDED_TOLERANCE if bounded else UNBOUNDED_TOLERANCE
    if not difference <= limit:
        raise EngineMismatch(f"Storm and the sweeps differ by {difference:g}, more than {limit:g}.")
    return difference


def check_engine(engine: str) -> None:
    if engine not in ("storm", "sweep"):
        raise InputError(f"The engine is 'storm' or 'sweep', got {engine!r}.")


def check_steps(steps: Horizon, name: str = "A horizon", least: int = 0) -> None:
    if not isinstance(steps, int | np.integer) or not least <= steps <= MAX_HORIZON:
        raise InputError(f"{name} is a whole number from {least} to {MAX_HORIZON:,}, got {steps}.")


def check_discount(discount: float) -> None:
    if not 0 < discount <= 1:
        raise InputError(f"The discount is above 0 and at most 1, got {discount}.")


def _resolve(mdp: MDP, policy: Policy, target: Mask) -> tuple[Direction, Floats | None]:
    """The direction of an optimum, or the table of any other policy."""
    if not isinstance(policy, str) or policy not in (*EXTREMES, *EXTREMES.values()):
        return "min", policy_table(mdp, policy)
    if policy not in EXTREMES:
        return "min" if policy == "min" else "max", None
    if mdp.bad[target].all():
        return EXTREMES[policy], None
    if "goal" in mdp.labels and (mdp.labels["goal"] & ~mdp.bad)[target].all():
        return "max" if policy == "best" else "min", None
    raise InputError(
        f"This target is neither bad nor the goal, so {policy!r} could mean either direction. "
        "Give the policy 'min' or 'max', for its least or its greatest probability."
    )


def _shares_of_rows(mdp: MDP, policy: Policy) -> Floats | None:
    """The `shares` of a table that does not see damage, checked without copying the table."""
    shape = mdp.n_states, mdp.n_actions
    if mdp.lattice is None or type(policy) is not np.ndarray or policy.shape != shape:
        return None
    if policy.dtype != np.float64 or not policy.flags.f_contiguous:
        return None
    rows, firsts = Sweeps(mdp).shares(policy), np.arange(0, mdp.running, mdp.lattice.damage_max)
    return checked_rows(mdp, rows.T, firsts).T if rows.shape[1] == len(firsts) else None


def _refuse_direction(policy: Policy) -> None:
    if isinstance(policy, str) and policy in EXTREMES.values():
        raise InputError(f"For risk and viability the policy is 'best' or 'worst', not {policy!r}.")


def reach_probability(
    mdp: MDP,
    policy: Policy,
    horizons: Sequence[Horizon],
    *,
    target: str | Mask = "bad",
    discount: float = 1.0,
    states: ArrayLike | None = None,
    engine: Engine = "storm",
) -> Floats:
    """The probability of reaching a label or set of states, as [horizon, state].

    Args:
        mdp: The model.
        policy: `"min"` or `"max"` for the least or greatest probability, or any `Policy`. `"best"`
            avoids a target of bad states and seeks one of `goal` states, and `"worst"` does the
            reverse. Both are refused for any other target.
        horizons: Numbers of steps. None is unbounded, and is proved; see `docs/exact-values.md`.
        target: A label, or a mask over the states.
        discount: Reaching the target on step T counts `discount ** (T - 1)`.
        states: Return only these, and solve only what they can reach.
        engine: `"storm"` or `"sweep"`.
    """
    check_engine(engine)
    check_discount(discount)
    for horizon in horizons:
        if horizon is not None:
            check_steps(horizon)
    goal = mdp.label(target) if isinstance(target, str) else np.asarray(target)
    if goal.shape != (mdp.n_states,) or not np.array_equal(goal, goal.astype(bool)):
        raise InputError(
            f"A target marks each of {mdp.n_states} states as True or False, got {goal.dtype} of "
            f"shape {goal.shape}."
        )
    goal = goal.astype(bool, copy=False)
    roots = np.arange(mdp.n_states) if states is None else mdp.checked_states(states)
    require_memory(8 * len(horizons) * len(roots), f"A result for {len(horizons):,} horizons")
    result = np.empty((len(horizons), len(roots)))
    swept = [i for i, h in enumerate(horizons) if engine == "sweep" and h is not None]
    solved = [i for i in range(len(horizons)) if i not in swept]
    shares = None if solved else _shares_of_rows(mdp, policy)
    direction, table = _resolve(mdp, policy if shares is None else "min", goal)
    if swept:
        shares = shares if table is None else Sweeps(mdp).shares(table)
        some = None if states is None else roots
        _sweep(mdp, goal, direction, shares, horizons, discount, some, result)
    if solved and len(roots):
        wanted, stop = [horizons[i] for i in solved], goal
        if None not in wanted and len(roots) * 100 < mdp.n_states:  # the rest may be out of reach
            allowed, depth = (
                mdp.enabled if table is None else table > 0,
                max(h or 0 for h in wanted),
            )
            stop = goal | ~left_within(mdp.transitions, allowed, roots, goal, depth)
        # Only Storm needs a target that absorbs, which may take a copy of the model.
        whole = table is None and states is None and engine == "sweep"
        part = Derived(mdp.transitions, roots) if whole else _explicit(mdp, table, roots, stop)
        t, reached = part.transitions, goal if whole else goal[part.states]
        if discount < 1:
            t, reached = leaking(t, reached, discount), np.append(reached, False)
        asked = slice(len(roots)) if whole else part.index(roots)
        for row, values in zip(solved, solve(t, reached, direction, wanted, engine), strict=True):
            result[row] = values[asked]
    return result.clip(0, 1, out=result)


def _explicit(mdp: MDP, table: Floats | None, roots: Ints, stop: Mask) -> Derived:
    if table is not None:
        return induced_chain(mdp.transitions, table, roots, stop)
    if len(roots) >= mdp.n_states and mdp.absorbing[stop].all():
        return Derived(mdp.transitions, np.arange(mdp.n_states))
    return restricted(mdp.transitions, mdp.enabled, roots, stop)


def leaking(t: Transitions, target: Mask, discount: float) -> Transitions:
    """A discount as chance: a step that misses `target` ends in a new last state with 1 - γ."""
    missing = np.where(target[t.target], 0.0, t.probability)
    leak = (1 - discount) * np.add.reduceat(missing, t.row_ptr[:-1])
    kept = np.where(missing > 0, discount * missing, t.probability)
    ends = np.append(t.row_ptr[1:][leak > 0], len(t.target))
    return Transitions(
        np.append(t.state_ptr, len(t.action) + 1),
        np.append(t.action, np.int32(0)),
        t.row_ptr[np.r_[: len(t.row_ptr), -1]] + np.r_[0, leak > 0, 1].cumsum(),
        np.insert(t.target, ends, t.n_states),
        np.insert(kept, ends, np.append(leak[leak > 0], 1.0)),
    )


def solve(
    t: Transitions, target: Mask, direction: Direction, horizons: Sequence[Horizon], engine: Engine
) -> list[Floats]:
    """Reach an absorbing target in explicit rows. The sweep engine takes only None horizons."""
    found: dict[Horizon, Floats] = {}
    if bounded := [horizon for horizon in horizons if horizon is not None]:
        values = storm_bounded(t, target.astype(np.float64), direction, bounded)
        found.update(zip(bounded, values, strict=True))
    if None in horizons:
        found[None] = ever(t, target, direction, engine).values
    return [found[horizon] for horizon in horizons]


class Ever(NamedTuple):
    """Unbounded values, and whose they are."""

    values: Floats
    engine: Engine
    difference: float | None = None
    """If Storm's, the furthest that they lay from the sweeps' before being moved into bounds."""


def ever(t: Transitions, target: Mask, direction: Direction, engine: Engine) -> Ever:
    """The unbounded value. Storm's is returned only where our own proven bounds confirm it."""
    if engine == "sweep":
        return Ever(enclose(t, target, direction).checked().value, "sweep")
    require_storm()
    proven = enclose(t, target, direction, 1e-9).checked()
    methods = [storm_unbounded, storm_rational]
    for method in methods[:: -1 if proven.stiff and len(t.target) <= FEW_ENTRIES else 1]:
        if (found := method(t, target, direction)) is None:
            continue
        margin = UNBOUNDED_TOLERANCE * proven.lower + NEGLIGIBLE
        if (confirmed := (proven.lower - margin <= found) & (found <= proven.upper + margin)).all():
            difference = float(np.abs(found - proven.value).max())
            # The check says nothing of negligible values, which Storm may even give as zero.
            found = np.where(proven.value < NEGLIGIBLE, proven.value, found)
            return Ever(found.clip(proven.lower, proven.upper), "storm", difference)
        if method is storm_rational:
            state = int(confirmed.argmin())
            raise EngineMismatch(
                f"Storm's exact value {found[state]:.17g} lies outside the sweeps' bounds, "
                f"{proven.lower[state]:.17g} to {proven.upper[state]:.17g}."
            )
    message = "Storm found no unbounded value that could be confirmed, so the sweeps' is given."
    warnings.warn(message, EngineWarning, stacklevel=1)
    return Ever(proven.value, "sweep")


def _sweep(
    mdp: MDP,
    target: Mask,
    direction: Direction,
    shares: Floats | None,
    horizons: Sequence[Horizon],
    discount: float,
    states: Ints | None,
    result: Floats,
) -> None:
    """Fill the rows of all bounded horizons in one pass."""
    sweeps, pinned = Sweeps(mdp), np.flatnonzero(target)
    values, spare, done = target.astype(np.float64), np.empty(mdp.n_states), 0
    for horizon, row in sorted((h, row) for row, h in enumerate(horizons) if h is not None):
        for _ in range(horizon - done):
            if discount < 1:
                values *= discount
                values[pinned] = 1
            if shares is None:
                sweeps.extreme(values, direction, out=spare)
            else:
                sweeps.mean(values, shares, out=spare)
            spare[pinned] = 1
            values, spare = spare, values
        result[row], done = values if states is None else values[states], horizon


def risk(
    mdp: MDP,
    policy: Policy,
    horizons: Sequence[Horizon],
    *,
    discount: float = 1.0,
    states: ArrayLike | None = None,
    engine: Engine = "storm",
) -> Floats:
    """The discounted probability of reaching a bad state, as [horizon, state].

    It is not found as 1 - viability, so a risk of 1e-12 keeps its digits.

    Args:
        mdp: The model.
        policy: Who acts: `"best"`, `"worst"`, or any `Policy`.
        horizons: Numbers of steps. None is unbounded.
        discount: A failure on step T counts `discount ** (T - 1)`.
        states: Return only these, and solve only what they can reach.
        engine: `"storm"` or `"sweep"`.
    """
    _refuse_direction(policy)
    return reach_probability(mdp, policy, horizons, discount=discount, states=states, engine=engine)


def action_risk(
    mdp: MDP,
    policy: Policy,
    horizon: Horizon,
    *,
    discount: float = 1.0,
    states: ArrayLike | None = None,
    engine: Engine = "storm",
) -> Floats:
    """The risk of playing each action first and `policy` after it, as [state, action].

    It is NaN where the action is disabled. `horizon` counts the first step. The other arguments
    are those of `risk`.
    """
    if horizon is not None:
        check_steps(horizon, least=1)
    rest, needed = np.zeros(mdp.n_states), None
    some = slice(None) if states is None else mdp.checked_states(states)
    if states is not None and (engine == "storm" or horizon is None):  # these solve only a part
        rest[some] = 1
        needed = np.flatnonzero(
            pushed(Sweeps(mdp), rest, by_action(mdp.enabled).astype(np.float64))
        )
    rest[slice(None) if needed is None else needed] = risk(
        mdp, policy, [horizon and horizon - 1], discount=discount, states=needed, engine=engine
    )[0]
    return one_step_back(mdp, rest, discount)[some]


def one_step_back(mdp: MDP, later: Floats, discount: float = 1.0) -> Floats:
    """The risk of each [state, action], if `later` is the risk of each state after that step."""
    table = Sweeps(mdp).q(np.where(mdp.bad, 1.0, discount * later))
    table[mdp.bad] = np.where(mdp.enabled[mdp.bad], 1, np.nan)
    return table.clip(0, 1, out=table)


def viability(
    mdp: MDP,
    policy: Policy,
    horizons: Sequence[Horizon],
    *,
    discount: float = 1.0,
    states: ArrayLike | None = None,
    engine: Engine = "storm",
) -> Floats:
    """1 - `risk`, whose arguments it takes: the probability of reaching no bad state.

    >>> from crackworld import make_world, parse_map
    >>> from mdp_export import CrackworldMDP
    >>> mdp = CrackworldMDP(make_world(map=parse_map("..g")))
    >>> state = mdp.state_of(x=1, y=0, battery=0.01, damage=0.4)
    >>> viability(mdp, "best", [1], states=state, engine="sweep").round(12)
    array([[0.8]])
    """
    table = risk(mdp, policy, horizons, discount=discount, states=states, engine=engine)
    return np.subtract(1, table, out=table)


def action_viability(
    mdp: MDP,
    policy: Policy,
    horizon: Horizon,
    *,
    discount: float = 1.0,
    states: ArrayLike | None = None,
    engine: Engine = "storm",
) -> Floats:
    """1 - `action_risk`, whose arguments it takes."""
    table = action_risk(mdp, policy, horizon, discount=discount, states=states, engine=engine)
    return np.subtract(1, table, out=table)
