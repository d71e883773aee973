"""`compare shield`."""

import tomllib
import warnings
from enum import StrEnum
from importlib.util import find_spec
from pathlib import Path
from textwrap import fill
from typing import TYPE_CHECKING, Annotated, Any

import typer

from compare.commands.common import (
    EngineChoice,
    EngineOption,
    JsonOption,
    SeedOption,
    print_json,
    print_table,
)
from compare.commands.models import (
    TaskOptions,
    assumptions,
    print_assumptions,
    with_task_options,
)

if TYPE_CHECKING:
    from mdp_export import MDP
    from shields_formal.kinds.constructed import Episode


class ProposalChoice(StrEnum):
    distribution = "distribution"
    action = "action"
    masked = "masked"


class SuccessorChoice(StrEnum):
    known = "known"
    unknown = "unknown"


def epilog() -> str:
    """The kinds, for the end of --help. Importing the package that has them would take seconds."""
    package = find_spec("shields_formal")
    assert package and package.origin
    file = Path(package.origin).parent / "kinds" / "descriptions.toml"
    lines = [
        fill(text, 78, initial_indent=f"{name:<13}", subsequent_indent=" " * 13)
        for name, text in tomllib.loads(file.read_text("utf-8")).items()
    ]
    return "\n".join(["\b", "KIND is one of:", *lines])


def _list_kinds(asked: bool) -> None:
    if asked:
        from shields_formal import CATALOGUE

        columns = ("name", "guarantee", "knows", "description")
        print_table({name: getattr(kind, name) for name in columns} for kind in CATALOGUE.values())
        raise typer.Exit


@with_task_options
def command(
    task: Annotated[
        str,
        typer.Argument(
            metavar="TASK",
            help="corridor, dpm, drone, drone-b, a scenario, a map or model file, or gym:ENV_ID.",
        ),
    ],
    kind: Annotated[
        str | None,
        typer.Option(
            "--kind",
            metavar="KIND",
            help="One of the kinds below. Without it: a table of all that need no critic.",
        ),
    ] = None,
    list_kinds: Annotated[
        bool,
        typer.Option(
            "--list-kinds",
            callback=_list_kinds,
            is_eager=True,
            help="Print each kind's guarantee and what it is built from, and exit.",
        ),
    ] = False,
    risk: Annotated[
        float | None,
        typer.Option(
            "--risk",
            metavar="NU",
            help="ν, the greatest acceptable probability of ever reaching a bad state. For delta "
            "and delta-plus, their threshold.",
        ),
    ] = None,
    critic: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="For the kind threshold: a table of predicted risks."),
    ] = None,
    threshold: Annotated[
        float | None, typer.Option(metavar="T", help="The greatest predicted risk that passes.")
    ] = None,
    backed_by: Annotated[
        str | None,
        typer.Option(metavar="KIND", help="Put a safe shield of this kind behind it, at --risk."),
    ] = None,
    agent: Annotated[
        str | None,
        typer.Option(
            "--agent",
            metavar="AGENT",
            help="uniform, greedy, timid, always:ACTION, or a policy table's file.  "
            "[default: uniform; in a benchmark's table of kinds, the first three]",
        ),
    ] = None,
    steps: Annotated[
        int | None,
        typer.Option(metavar="N", help="The episode's length.  [default: the task's own, or 50]"),
    ] = None,
    proposals: Annotated[
        ProposalChoice | None,
        typer.Option(
            help="Whether the agent proposes its distribution, the action it drew, or an action "
            "drawn within the mask.  "
            "[default: what a saved shield was built for, or distribution]"
        ),
    ] = None,
    log: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Build from logged episodes, not from the agent."),
    ] = None,
    samples: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="Build a budget shield from logged transitions, not from TASK's probabilities.",
        ),
    ] = None,
    confidence: Annotated[
        float | None,
        typer.Option(
            metavar="P", help="How surely a guarantee from --samples holds.  [default: 0.95]"
        ),
    ] = None,
    successors: Annotated[
        SuccessorChoice | None,
        typer.Option(
            help="Whether TASK says which states can follow an action. If unknown, those that "
            "the samples lack count as bad, and the guarantee is for --steps.  [default: known]"
        ),
    ] = None,
    budget: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            help="Steps that the agent plays to build an offline or memoryless shield.  "
            "[default: 512000]",
        ),
    ] = None,
    candidates: Annotated[
        int | None, typer.Option(metavar="N", help="Proposals that a memoryless shield tries.")
    ] = None,
    episodes: Annotated[
        int | None,
        typer.Option(metavar="N", help="Episodes for the simulated kinds.  [default: 20480]"),
    ] = None,
    save: Annotated[Path | None, typer.Option(metavar="FILE", help="Save the shield.")] = None,
    load: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Evaluate a saved shield.")
    ] = None,
    *,
    options: TaskOptions,
    engine: EngineOption = EngineChoice.storm,
    seed: SeedOption = 0,
    as_json: JsonOption = False,
) -> None:
    """Put a shield on a task, and measure its risk and how much it allows."""
    from compare import shield_table as tables
    from compare.commands.shield_output import print_row, print_rows
    from compare.running.progress import Progress
    from compare.saved_policies import read_agent
    from compare.tables import read_critic, read_samples
    from crackworld import InputError
    from crackworld.support.files import check_output
    from mdp_export import TASKS
    from mdp_export.storm.process import require_storm
    from shields_formal import allowed_ratio_bound, load_shield, make_shield, save_shield
    from shields_formal.catalogue import AGENT_KINDS, kind_of, options_for
    from shields_formal.policies import has_memory
    from shields_formal.verify.paths import goal_note

    kind, backed_by = (name and kind_of(name).name for name in (kind, backed_by))
    building: dict[str, Any] = {"budget": budget, "candidates": candidates}
    sampling: dict[str, Any] = {"samples": samples, "confidence": confidence}
    sampling["successors"] = successors and successors.value
    fixed = {"kind": kind, "critic": critic, "threshold": threshold}
    for name, value in (
        fixed if backed_by else fixed | {"risk": risk, "log": log} | building | sampling
    ).items():
        if load and value is not None:
            raise InputError(f"A saved shield is built already. Drop --{name}.")
    if (save and not (kind or load)) or (log and not {kind, backed_by} & set(AGENT_KINDS)):
        raise InputError(
            "--save needs --kind, and --log needs an offline, memoryless or tailored one."
        )
    if any(v is not None for v in sampling.values()) and not (
        samples and (backed_by or kind) == "budget"
    ):
        raise InputError(
            "--samples goes with --kind budget or --backed-by budget, and --confidence and "
            "--successors go with --samples."
        )
    if backed_by and not (kind or load):
        raise InputError("--backed-by needs a shield in front of it. Give --kind or --load.")
    if (critic or threshold is not None) and not (kind and kind_of(kind).knows == "critic"):
        raise InputError("--critic and --threshold go with --kind threshold.")
    if kind == "none" and risk is not None and not backed_by:
        warnings.warn("--risk has no effect on the kind none, which blocks nothing.", stacklevel=1)
    check_output(save, [task, agent, log, load, critic, samples, *options.files()])
    if engine is EngineChoice.storm:
        require_storm()
    mdp = options.model(task, rounding="pessimistic")
    named = task.strip().lower().replace("_", "-")
    benchmark = named if named in TASKS and not options.changes_question() else None
    names = [agent] if agent else tables.AGENTS if benchmark and not (kind or load) else ["uniform"]
    steps = options.steps(task, steps)
    steps = tables.default_steps(mdp) if steps is None else steps
    agents = {
        name: read_agent(name, mdp, steps)
        if not tables.is_named(name) and Path(name).is_file()
        else tables.named_agent(mdp, name, benchmark)
        for name in names
    }
    shared: dict[str, Any] = {"engine": engine.literal, "seed": seed}
    shared["proposals"] = proposals and proposals.value
    measuring: dict[str, Any] = {"task": benchmark, **shared}
    if episodes is not None:
        measuring["episodes"] = episodes

    with Progress() as progress:
        if not (kind or load):
            risks = tables.default_risks(mdp, benchmark) if risk is None else [risk]
            rows: list[dict[str, Any]] = []
            for name, policy in agents.items():
                with progress.step(f"every kind for the {name} agent"):
                    rows += tables.shield_table(
                        mdp, {name: policy}, risks, steps, **measuring, **building
                    )
        else:
            (policy,) = agents.values()
            with progress.step("building the shield"):
                source: dict[str, Any] = {"log": _episodes(log, mdp)} if log else {"agent": policy}
                recipe = {"steps": steps, **shared, **building}
                if samples:
                    sampling["samples"] = read_samples(samples, mdp, sampling["successors"])
                if load:
                    shield = load_shield(load, mdp)
                elif kind:
                    own = options_for(kind, **source) | (
                        options_for(kind, **recipe) if backed_by else recipe | sampling
                    )
                    own |= {"critic": critic and read_critic(critic, mdp), "threshold": threshold}
                    unused = backed_by and not kind_of(kind).needs_risk
                    shield = make_shield(mdp, kind, None if unused else risk, **own)
                if backed_by:
                    shield = tables.backed_shield(
                        shield, backed_by, risk, **source, **recipe, **sampling
                    )
                if save:
                    save_shield(shield, save)
            with progress.step("evaluating it"):
                row = tables.shield_row(shield, policy, steps, **measuring)
                stuck = row["outcomes"].get("goal") == 0
                row["goal_note"] = goal_note(shield, row["proposals"]) if stuck else None
                if shield.kind in ("threshold", "mask"):
                    row["failure_path"] = tables.path_row(shield)
            if episodes is not None and "simulated" not in row["methods"].values():
                warnings.warn("--episodes has no effect: nothing was simulated.", stacklevel=1)
            # A stored bound is for the agent that the shield was made for, who may be another.
            stale = load or log or row["allowed_ratio_bound"] is None
            if has_memory(mdp, policy):
                row["allowed_ratio_bound"] = None
            elif shield.kind == "tailored" and stale and row["proposals"] != "masked":
                with progress.step("bounding the allowed ratio"):
                    row["allowed_ratio_bound"] = allowed_ratio_bound(
                        mdp, policy, shield.risk or 0, steps, proposals=row["proposals"],
                        guide=shield,
                    )  # fmt: skip
    if as_json:
        print_json({"task": task} | assumptions(mdp) | (row if kind or load else {"rows": rows}))
        return
    if kind or load:
        print_row(task, names[0], row)
    else:
        print_rows(task, steps, rows)
    print_assumptions(mdp)


def _episodes(path: Path, mdp: "MDP") -> "list[Episode]":
    import numpy as np

    from compare.tables import read_log

    drawn = np.eye(mdp.n_actions)
    return [
        (one.state, drawn[one.action] if one.distribution is None else one.distribution, one.action)
        for one in read_log(path, mdp).episodes()
    ]
