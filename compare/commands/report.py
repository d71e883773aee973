"""`compare report`."""

import os
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from compare.commands.common import (
    CacheOption,
    DeviceOption,
    EngineChoice,
    EngineOption,
    JsonOption,
    MapOption,
    NoCacheOption,
    ScenarioOption,
    SeedOption,
    print_json,
)
from compare.commands.models import TaskOption, TaskOptions, with_task_options


class Preset(StrEnum):
    quick = "quick"
    default = "default"
    paper = "paper"


@with_task_options
def command(
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where to write.")] = Path("out/report"),
    preset: Annotated[
        Preset,
        typer.Option(
            case_sensitive=False,
            help="quick: a 7 x 7 world. default: 12 x 12. paper: a new map each episode.",
        ),
    ] = Preset.default,
    scenario: ScenarioOption = None,
    map: MapOption = None,
    task: TaskOption = None,
    *,
    options: TaskOptions,
    steps: Annotated[
        int | None,
        typer.Option(metavar="N", help="A task's episode length.  [default: its own, or 50]"),
    ] = None,
    agent: Annotated[
        str | None,
        typer.Option(
            metavar="uniform|FILE",
            help="The agent under every shield.  [default: the learned planner]",
        ),
    ] = None,
    critics: Annotated[
        list[Path] | None,
        typer.Option("--critic", metavar="FILE", help="Your critic's predicted risks. Repeats."),
    ] = None,
    threshold: Annotated[
        float | None,
        typer.Option(metavar="T", help="The most risk that a critic passes.  [default: 1 - tau]"),
    ] = None,
    horizon: Annotated[
        int | None, typer.Option(metavar="H", help="The horizon of a critic in an NPY file.")
    ] = None,
    discount: Annotated[
        float, typer.Option(metavar="G", help="The critics count a failure on step T as G^(T-1).")
    ] = 1.0,
    predictor: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A predictor saved by `compare train`.")
    ] = None,
    risks: Annotated[
        list[float] | None,
        typer.Option(
            "--risk", metavar="NU", help="A formal shield's bound. Repeats.  [default: .01 .05 .2]"
        ),
    ] = None,
    episodes: Annotated[
        int | None, typer.Option(metavar="N", help="Held-out episodes a row.  [default: 1000]")
    ] = None,
    engine: EngineOption = EngineChoice.storm,
    seed: SeedOption = 0,
    device: DeviceOption = "cpu",
    cache: CacheOption = None,
    no_cache: NoCacheOption = False,
    json: JsonOption = False,
) -> None:
    """Train the learned shields, and compare them with exact values and formal shields.

    Writes report.html, summary.json, calibration.csv and shields.csv, and the page's figures and
    tables. Training is on the default scenario; the comparison is on all four, or on --scenario
    alone. --map, --config and --set apply to all of them. The last two also take the learner's
    settings, such as iterations, and tau, the least viability that the hard shield admits.

    With --task it trains and compares on that task. Your own --agent and --critic get rows too.
    """
    try:
        from compare.report import report, task_report
        from compare.results import check_folder
        from compare.running.cache import Cache
        from crackworld import SCENARIOS, InputError
        from crackworld.settings import read_overrides
        from mdp_export import load_task

        shared: dict[str, Any] = {
            "settings": read_overrides(options.config, options.sets or ()), "risks": risks,
            "episodes": episodes, "seed": seed, "engine": engine.literal, "device": device,
            "cache": Cache(cache, enabled=not no_cache),
            "agent": agent, "critics": critics or (), "threshold": threshold, "horizon": horizon,
            "discount": discount,
        }  # fmt: skip
        if task and (scenario or map):
            raise InputError(f"The task {task} names the model already. Drop --scenario and --map.")
        if task and task.lower().endswith(".map"):
            map, task = Path(task), None
        elif task and task.strip().lower().replace("-", "_") in SCENARIOS:
            task, scenario = None, task
        if task is not None:
            if predictor or preset != Preset.default:
                raise InputError("--preset and --predictor are for Crackworld, not for a --task.")
            check_folder(out, "report", [task, *options.files()])
            mdp = load_task(task, **options.arguments())
            summary = task_report(mdp, out, steps=options.steps(task, steps), **shared)
        elif options.consts or options.reward or options.changes_question() or steps is not None:
            raise InputError(
                "--bad, --goal, --property, --const, --reward and --steps go with --task. "
                "Crackworld's settings, such as max_steps, take --set."
            )
        else:
            summary = report(
                out, preset.value, scenario=scenario, map=map, predictor=predictor, **shared
            )
    except KeyboardInterrupt:
        resume = "" if no_cache else " The same command carries on from the finished steps."
        print(f"Interrupted.{resume}", file=sys.stderr, flush=True)
        os._exit(130)  # an orderly exit would wait for any kernel that is being compiled
    if json:
        print_json(summary)
        return
    from compare.pages.terminal import print_page
    from compare.report.page import report_page

    print_page(report_page(summary))
    print(f"\nOpen {out / 'report.html'}")
