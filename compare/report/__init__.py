"""The report: learned predictions and shields against exact values, as a page with its data."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from compare.origin import recorded
from compare.paper.protocol import Sizes, paper_settings, paper_tables
from compare.report.experiment import FixedMapRecipe, fixed_map_settings, fixed_map_tables
from compare.report.output import write_report
from compare.report.task import task_report
from compare.report.users import Supplied
from compare.report.users_on_grid import SuppliedRecipe
from compare.results import check_folder
from compare.results.typed import Result
from compare.running.cache import Cache
from compare.running.plan import Plan, make_plan
from compare.running.rehearsal import compiling_ahead
from compare.running.runner import Runner
from compare.running.workers import Threads
from crackworld import InputError, Map
from crackworld.support.files import StrPath
from crackworld.support.jit import thread_count
from crackworld.support.machine import available_memory
from mdp_export import CrackworldMDP
from mdp_export.limits import require_memory
from shields_formal.values.exact import Engine
from shields_learned import Learned

__all__ = ["report", "task_report"]

BYTES_PER_STATE = 1900
"""What one step may hold at its peak, Storm's process included."""


@recorded
def report(
    out: StrPath = "out/report",
    preset: str = "default",
    *,
    scenario: str | None = None,
    map: Map | StrPath | None = None,
    settings: Mapping[str, Any] | None = None,
    predictor: Learned | StrPath | None = None,
    agent: Any = None,
    critics: Mapping[str, Any] | Sequence[Any] = (),
    threshold: float | None = None,
    horizon: int | None = None,
    discount: float = 1.0,
    risks: Sequence[float] | None = None,
    episodes: int | None = None,
    seed: int = 0,
    engine: Engine = "storm",
    device: str = "cpu",
    cache: Cache | None = None,
    show_progress: bool = True,
) -> Result:
    """Write report.html, summary.json, calibration.csv and shields.csv, and return the summary.

    Args:
        out: The folder to write to.
        preset: "quick" (a 7 x 7 world), "default" (12 x 12) or "paper" (a new map each episode).
        scenario: The one scenario to judge on; by default all four. Training is on `default`.
        map: A map or its file, for every scenario.
        settings: The world's and the learner's settings, for every scenario.
        predictor: A trained predictor or its file, in place of training one.
        agent: Your own agent, in place of the planner under every shield, as for `task_report`.
        critics: Your own critics, as for `task_report`.
        threshold: The greatest predicted risk that a critic's shield passes; by default 1 - τ.
        horizon: The steps that the critics predict.
        discount: The critics' discount γ.
        risks: The formal shields' bounds ν; by default 0.01, 0.05 and 0.2.
        episodes: The held-out episodes for each row; by default 1,000.
        seed: The seed of all randomness.
        engine: "storm", or "sweep" for the built-in sweeps alone.
        device: Where PyTorch trains.
        cache: Where finished steps are kept; by default, `Cache()`.
        show_progress: Whether to print each finished step on standard error.
    """
    plan = make_plan(
        preset, scenario=scenario, map=map, settings=settings, predictor=predictor,
        risks=risks, episodes=episodes, seed=seed, engine=engine, device=device,
    )  # fmt: skip
    folder, supplied = Path(out), Supplied(agent, critics, threshold, horizon, discount)
    check_folder(folder, "report", [map, predictor, *supplied.files()])
    if supplied and preset == "paper":
        raise InputError("--preset paper follows the paper, so it takes no --agent or --critic.")

    with (
        nullcontext() if preset == "paper" else compiling_ahead(),
        Runner(Threads(_threads(plan)), cache or Cache(), show_progress) as runner,
    ):
        if preset == "paper":
            tables, about = paper_tables(plan, runner, Sizes()), paper_settings(plan, Sizes())
        else:
            recipe = SuppliedRecipe(plan, supplied) if supplied else FixedMapRecipe(plan)
            tables, about = fixed_map_tables(recipe, runner), fixed_map_settings(plan)
    if agent is not None:
        supplied.describe(tables["shields"])
        about["agent"] = supplied.who()
    return write_report(
        folder, runner, tables, preset=preset, seed=seed, engine=engine, device=device,
        learned_settings=plan.settings.model_dump(), **about,
    )  # fmt: skip


def _threads(plan: Plan) -> int:
    """Steps to run at once: as many as the cores and the memory allow, but at most three."""
    states = max(CrackworldMDP(w.on_map(w.map)).n_states for w in plan.worlds.values())
    need = BYTES_PER_STATE * states
    require_memory(need, f"A report on {states:,} states")
    return max(1, min(thread_count(), 3, available_memory() // need))
