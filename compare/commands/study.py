"""`compare study`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from compare.commands.common import CacheOption, JsonOption, NoCacheOption, print_json


def command(
    file: Annotated[Path, typer.Argument(metavar="FILE.toml", help="The study's grid.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where results go.")] = Path("out/study"),
    workers: Annotated[
        int | None,
        typer.Option(metavar="N", help="Local processes.  [default: as cores and memory allow]"),
    ] = None,
    scheduler: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Run on this Dask scheduler's workers.")
    ] = None,
    cache: CacheOption = None,
    no_cache: NoCacheOption = False,
    as_json: JsonOption = False,
) -> None:
    """Compare shields over many maps, scenarios, training seeds, thresholds and risk bounds.

    \b
    FILE.toml may be as short as its first line:
      maps = 20
      scenarios = ["default", "shift_mud"]
      seeds = [0, 1]
      shields = ["mh-hard", "classical", "budget"]
      taus = [0.7, 0.8]
      risks = [0.05]
      [settings]
      width = 8

    Writes report.html, summary.json and CSV tables. Each job is saved as it finishes, so the same
    command carries on after an interruption. If a job failed, the exit status is 1.
    """
    try:
        from compare.running.cache import Cache
        from compare.study import study

        jobs = Cache(cache, enabled=not no_cache)
        summary = study(file, out, workers=workers, scheduler=scheduler, cache=jobs)
    except KeyboardInterrupt:
        resume = "" if no_cache else " The same command carries on from the finished jobs."
        print(f"Interrupted.{resume}", file=sys.stderr)
        raise typer.Exit(130) from None
    if as_json:
        print_json(summary)
    else:
        from compare.pages.terminal import print_page
        from compare.study.page import study_page

        print_page(study_page(summary))
        print(f"\nOpen {out / 'report.html'}")
    if summary["failures"]:
        raise typer.Exit(1)
