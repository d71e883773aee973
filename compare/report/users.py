"""A user's own agent and critics in a report: reading them, and the critics' rows."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from compare.calibrate import calibrate
from compare.calibrate.cases import by_horizon
from compare.calibrate.scores import reliability
from compare.controllers import PLANNER, controller
from compare.diagnosis.ground_truth import HeldOut
from compare.results.rows import Row, Tables, labelled
from compare.running.shield import EPISODES, build_shield, evaluation_row, refusal
from compare.tables import read_critic, read_policy, read_predictions
from compare.tables.columns import CRITIC, read_named
from compare.tables.formats import holds_arrays, read_arrays
from crackworld import InputError
from crackworld.support.files import StrPath
from mdp_export import MDP
from mdp_export.mdp import Floats
from shields_formal import (
    BackedShield,
    Critic,
    Estimate,
    Shield,
    evaluate,
    make_shield,
    policy_table,
)
from shields_formal.values.exact import check_discount, check_steps

BACKING = "budget"


@dataclass(frozen=True)
class UserCritic:
    """A critic with its threshold shield. `predictions` is None if its horizon is not known."""

    name: str
    shield: Shield
    threshold: float
    predictions: Any
    horizons: list[int | None] | None
    discount: float


@dataclass(frozen=True)
class Supplied:
    """What a user adds to a report. The fields are the arguments of `task_report`."""

    agent: Any = None
    critics: Mapping[str, Any] | Sequence[Any] = ()
    threshold: float | None = None
    horizon: int | None = None
    discount: float = 1.0

    def __post_init__(self) -> None:
        described = (self.threshold, self.horizon, self.discount) != (None, None, 1)
        if not _named(self.critics) and described:
            raise InputError("--threshold, --horizon and --discount describe a --critic. Give one.")

    def __bool__(self) -> bool:
        return self.agent is not None or bool(_named(self.critics))

    def files(self) -> list[Any]:
        """The files that are read."""
        return list(filter(_is_file, [self.agent, *_named(self.critics).values()]))

    def agent_on(self, mdp: MDP) -> Floats | None:
        """The agent's table [state, action], if there is an agent."""
        if _is_file(self.agent) and self.agent != "uniform":
            return read_policy(self.agent, mdp)
        return None if self.agent is None else policy_table(mdp, self.agent)

    def critics_on(self, mdp: MDP, tau: float) -> list[UserCritic]:
        threshold = round(1 - tau, 12) if self.threshold is None else self.threshold
        return [
            _read_critic(name, given, mdp, threshold, self.horizon, self.discount)
            for name, given in _named(self.critics).items()
        ]

    def who(self) -> str:
        """The agent, as the page names it."""
        uniform = isinstance(self.agent, str) and self.agent == "uniform"
        return "a uniformly random one" if uniform else "yours"

    def describe(self, rows: list[Row]) -> None:
        """Let the rows of shields say whose agent they wrap."""
        for row in rows:
            if self.agent is not None and row["controller"] == PLANNER.name:
                row |= {
                    "description": f"The agent alone, {self.who()}.",
                    "knows": "what you gave it",
                }


def _named(critics: Mapping[str, Any] | Sequence[Any]) -> dict[str, Any]:
    """The critics by their names in tables: a file's stem, or else `critic` and a number."""
    if isinstance(critics, Mapping):
        found = {str(name): one for name, one in critics.items()}
    else:
        given: list[Any] = list(critics) if isinstance(critics, list | tuple) else [critics]
        found = {
            Path(one).stem if _is_file(one) else "critic" + f"-{i}" * (len(given) > 1): one
            for i, one in enumerate(given, start=1)
        }
        if len(found) < len(given):
            raise InputError("Two critics' files have the same name. Rename one.")
    for name in found:
        try:
            controller(name)
        except InputError:
            continue
        raise InputError(f"{name} is the name of a built-in shield. Give the critic another.")
    return found


def _read_critic(
    name: str, given: Any, mdp: MDP, threshold: float, horizon: int | None, discount: float
) -> UserCritic:
    """Read and check a critic, before any long work starts."""
    check_discount(discount)
    if horizon is not None:
        check_steps(horizon, "horizon", least=1)
    if _is_file(given) and holds_arrays(given) and len(arrays := read_arrays(given)) == 1:
        given = arrays.popitem()[1]
    critic: Any
    if _is_file(given):
        critic, horizons = read_critic(given, mdp), None
        if "horizon" in read_named(given, mdp, CRITIC):
            _check_scorable(given, mdp)
        elif horizon is not None or discount < 1:
            raise InputError(f"To score {given}, give it a column horizon, which may hold inf.")
        else:
            given = None
    else:
        critic, horizons = given if isinstance(given, Critic) else Critic(given), [horizon]
        given = critic if horizon or discount < 1 else None
    shield = make_shield(mdp, "threshold", critic=critic, threshold=threshold)
    return UserCritic(name, shield, threshold, given, horizons, discount)


def _check_scorable(path: StrPath, mdp: MDP) -> None:
    """A shield takes tables that `calibrate` does not, such as one over some of the variables."""
    try:
        read_predictions(path, mdp)
    except InputError as error:
        raise InputError(f"{error} To leave this critic unscored, drop its horizon.") from None


def critic_tables(
    critic: UserCritic, agent: Floats, steps: int, risk: float, held_out: HeldOut
) -> Tables:
    """The critic's shield around `agent`, alone and with a safe one behind it, and its scores."""
    mdp, what = critic.shield.mdp, f"predicts a risk of at most {critic.threshold:g}"
    description = f"Passes the actions for which your critic {what}."
    about: Row = {
        "controller": critic.name,
        "description": description,
        "knows": "your critic's values",
    }
    shields = [(critic.shield, about)]
    if not refusal(mdp, risk):
        about = {
            "controller": f"{critic.name}+{BACKING}",
            "nu": risk,
            "description": f"The {BACKING} shield, checking the actions that {critic.name} passes.",
            "knows": "your critic's values, and the true probabilities",
        }
        back = build_shield(mdp, BACKING, risk, None, steps)
        shields.append((BackedShield(critic.shield, back), about))
    tables: Tables = {"shields": []}
    for shield, about in shields:
        result = evaluate(
            shield, agent, steps, proposals="action", engine=held_out.engine,
            episodes=max(held_out.episodes, EPISODES), seed=held_out.seed,
        )  # fmt: skip
        tables["shields"].append(about | evaluation_row(shield, result))
    if critic.predictions is not None:
        scores = _scores(critic, agent, steps, held_out)
        tables |= labelled(scores, controller=critic.name, played_by=PLANNER.name)
    return labelled(tables, family="user")


def _scores(critic: UserCritic, agent: Floats, steps: int, held_out: HeldOut) -> Tables:
    """Errors under the unshielded agent, weighted by where it goes."""
    remembers = isinstance(critic.predictions, Critic) and critic.predictions.remembers
    cases: dict[str, Any] = (
        {"episodes": held_out.episodes, "seed": held_out.seed}
        if remembers
        else {"weights": "occupancy"}
    )
    found = calibrate(
        critic.predictions, critic.shield.mdp, agent, horizons=critic.horizons, steps=steps,
        discount=critic.discount, tau=held_out.tau, engine=held_out.engine, **cases,
    )  # fmt: skip
    given, bins = found.predictions, []
    for horizon, at in by_horizon(given).items():
        rows = reliability(given.prediction[at], found.exact[at], weight=given.weight[at])
        bins += [{"horizon": horizon} | row for row in rows]
    scores = [
        row | {"discount": critic.discount, "bias": Estimate(row["bias"], found.method)}
        for row in found.rows
    ]
    return {"calibration": scores, "reliability": bins}


def _is_file(given: Any) -> bool:
    return isinstance(given, str | os.PathLike)
