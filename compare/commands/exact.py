"""`compare exact`."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from compare.commands.common import (
    EngineChoice,
    EngineOption,
    JsonOption,
    MapOption,
    ScenarioOption,
    print_json,
    print_table,
)
from compare.commands.models import (
    NAMED_POLICIES,
    DiscountOption,
    TaskOption,
    TaskOptions,
    assumptions,
    policy_from,
    print_assumptions,
    with_task_options,
)

HEADINGS = {
    "exact": "Exact viability",
    "bound": "Bounds on viability, from a coarser grid,",
    "approximate": "Approximate viability, from a coarser grid and with no bound,",
}
BY = {
    ("storm",): "Storm",
    ("sweep",): "sweeps",
    ("storm", "sweep"): "Storm where bounded, and else by sweeps",
}


@with_task_options
def command(
    scenario: ScenarioOption = None,
    map: MapOption = None,
    task: TaskOption = None,
    *,
    options: TaskOptions,
    policy: Annotated[
        str | None,
        typer.Option(
            metavar="best|worst|uniform|FILE",
            help="Who acts. FILE is a policy table.  [default: the property's, or best]",
        ),
    ] = None,
    horizon: Annotated[
        list[str] | None,
        typer.Option(
            metavar="H", help="Steps, or inf. Repeats.  [default: the property's, or 5,15,30]"
        ),
    ] = None,
    state: Annotated[
        list[str] | None,
        typer.Option(
            metavar="X,Y,BATTERY,DAMAGE",
            help="With --task, a number or NAME=VALUE,... Repeats.  [default: mean of the starts]",
        ),
    ] = None,
    per_action: Annotated[
        bool, typer.Option("--per-action", help="Add the values of playing each action first.")
    ] = False,
    discount: DiscountOption = 1.0,
    engine: EngineOption = EngineChoice.storm,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Save all states, as .csv or .npz.")
    ] = None,
    save_policy: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Save the best or worst policy, as .csv or .npz."),
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Compute risk, the probability of a bad state within a horizon, and viability, 1 - risk.

    With the settings battery_levels or damage_levels, a pessimistic and an optimistic model on
    that coarser grid bracket the best policy's value, and approximate any other's.
    """
    from compare import saved_policies
    from compare.coarse_values import coarse_rows
    from compare.exact_values import check_out, exact_rows, parse_horizons
    from crackworld import InputError
    from crackworld.support.files import check_output
    from mdp_export import CrackworldMDP
    from mdp_export.importing.checks import REWARD_CONDITION
    from shields_formal.values.exact import check_discount
    from shields_formal.values.optimal import optimal_policy

    check_discount(discount)
    for path in (out, save_policy):
        check_out(path)
        check_output(path, [task, map, *options.files(), policy])
    if out and save_policy and out.resolve() == save_policy.resolve():
        raise InputError("--out and --save-policy name the same file.")
    horizons, states = parse_horizons(horizon or ["5,15,30"]), state or []
    mdp = options.model(task, scenario, map, "pessimistic")
    if asked := options.asked(task):
        horizons, policy = horizons if horizon else [asked.horizon], policy or asked.policy
        if policy is None and not mdp.transitions.is_chain:
            raise InputError(
                f"The property {asked.name} says neither Pmin nor Pmax, and {mdp.name} has "
                "choices. Say who makes them with --policy."
            )
    policy = policy or "best"
    named = policy.lower() if policy.lower() in NAMED_POLICIES else None
    if save_policy and (named not in ("best", "worst") or len(horizons) > 1 or mdp.rounding):
        raise InputError(
            "--save-policy needs the best or the worst policy, one --horizon, and no coarser grid."
        )
    on_reward = REWARD_CONDITION.fullmatch(options.bad.replace(" ", ""))
    tested = next(iter(mdp.rewards)) if on_reward else None
    if options.reward and not tested:
        warnings.warn("--reward has no effect, since --bad is no condition on it.", stacklevel=1)
    timed = not (named or mdp.rounding) and saved_policies.counts_steps(policy, mdp)
    acting: Any = (saved_policies.read_schedule if timed else policy_from)(policy, mdp)

    how: dict[str, Any] = {"discount": discount, "engine": engine.literal, "out": out}
    with _engines_used(engine.literal, horizons) as used:
        if isinstance(mdp, CrackworldMDP) and mdp.rounding:
            if per_action:
                raise InputError("A coarser grid does not bracket one action. Drop --per-action.")
            rows = coarse_rows(mdp.world, acting, horizons, states, **how)
        else:
            rows = exact_rows(mdp, acting, horizons, states, per_action=per_action, **how)
    method = rows[0]["method"] if mdp.rounding else "exact"
    if save_policy:
        actions = optimal_policy(mdp, horizons[0], acting, discount=discount)
        saved_policies.save_policy(save_policy, mdp, actions)

    if as_json:
        about = {"model": mdp.name, "states": mdp.n_states, "policy": policy}
        about |= {"engine": "+".join(used), "discount": discount, "property": asked and asked.name}
        print_json({**about, "reward": tested, "method": method, **assumptions(mdp), "rows": rows})
        return
    who = f"the {named} policy" if named else f"the policy in {policy}"
    who += f", discounted by {discount:g}" * (discount < 1)
    by = BY[tuple(used)]
    hidden = "viability_" if discount < 1 or asked else "risk_"  # one column an action is enough
    print_table(
        (
            {name: value for name, value in row.items() if not name.startswith(hidden)}
            | ({"horizon": "inf"} if row["horizon"] is None else {})
            for row in rows
        ),
        f"{HEADINGS[method]} under {who} ({mdp.name}, {mdp.n_states:,} states, by {by})",
        digits=7 if None in horizons else 12,  # unbounded values are proved to a relative 1e-7
    )
    if asked and (named, horizons, discount) == (asked.policy or named, [asked.horizon], 1):
        print(f"The risk is the probability that the property {asked.name} asks for.")
    if tested:
        print(f"--bad tests the reward {tested!r}.")
    print_assumptions(mdp)
    if out:
        print(f"Saved all states to {out}.")
    if save_policy:
        print(f"Saved the {named} policy to {save_policy}.")


@contextmanager
def _engines_used(engine: str, horizons: Sequence[int | None]) -> Iterator[list[str]]:
    """The engines behind the values: the sweeps stand in where Storm gives no unbounded one."""
    from shields_formal.values.exact import EngineWarning

    used = [engine]
    with warnings.catch_warnings(record=True) as heard:
        warnings.simplefilter("always", EngineWarning)
        yield used
    for one in heard:
        if one.category is EngineWarning:
            used[:] = ["sweep"] if set(horizons) == {None} else ["storm", "sweep"]
        warnings.warn(one.message, one.category, stacklevel=1)
