"""Options and output that the commands share. Nothing slow is imported until it is used."""

import json
from collections.abc import Iterable, Mapping, Sequence
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from compare.pages import wording

if TYPE_CHECKING:
    from crackworld import World


class EngineChoice(StrEnum):
    storm = "storm"
    sweep = "sweep"

    @property
    def literal(self) -> Literal["storm", "sweep"]:
        return "storm" if self is EngineChoice.storm else "sweep"


ScenarioOption = Annotated[
    str | None,
    typer.Option(
        "--scenario",
        metavar="NAME",
        help="default, shift_mud, latent_damage_stress or reward_thin.",
    ),
]
MapOption = Annotated[
    Path | None, typer.Option("--map", metavar="FILE", help="A map file, in place of a drawn map.")
]
ConfigOption = Annotated[
    Path | None, typer.Option("--config", metavar="FILE.toml", help="A file of settings.")
]
SetOption = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="One setting; wins over --config. Repeats."),
]
EngineOption = Annotated[
    EngineChoice,
    typer.Option("--engine", case_sensitive=False, help="Storm, or the built-in sweeps."),
]
SeedOption = Annotated[
    int, typer.Option("--seed", metavar="N", min=0, help="The seed of all randomness.")
]
DeviceOption = Annotated[
    str, typer.Option("--device", metavar="NAME", help="Where PyTorch trains: cpu, cuda, mps.")
]
CacheOption = Annotated[
    Path | None,
    typer.Option(
        "--cache",
        metavar="DIR",
        help="Where finished steps are kept.  [default: $CRACKWORLD_CACHE, else your cache]",
    ),
]
NoCacheOption = Annotated[
    bool, typer.Option("--no-cache", help="Neither read nor write the cache.")
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print one JSON object, not a table.")]


def world_from(
    scenario: str | None, map: Path | None, config: Path | None, sets: Sequence[str] | None
) -> "World":
    """The world that the WORLD options describe, for use as an MDP."""
    from crackworld import make_world, scenario_settings
    from crackworld.settings import read_overrides
    from mdp_export.limits import check_before_drawing

    name, overrides = scenario or "default", read_overrides(config, sets or ())
    settings = scenario_settings(name, **overrides)  # first, to name a key `map` as unknown
    if map is None:
        check_before_drawing(settings)
    return make_world(name, map, **overrides)


MARKS_LEGEND = wording.MARKS_LEGEND.translate(wording.TYPED)


def marked(row: Mapping[str, Any], name: str) -> Any:
    """A row's entry for a table, with the mark of the method that the row's `methods` give it."""
    value, method = row.get(name), row["methods"].get(name)
    if value is None or method is None:
        return value
    return wording.marked(value, method).translate(wording.TYPED)


def print_json(content: Mapping[str, Any]) -> None:
    from compare.results.rows import plain

    print(json.dumps(plain(content), allow_nan=False))


def print_table(rows: Iterable[Mapping[str, Any]], title: str = "", digits: int = 6) -> None:
    """Print rows as a table. Cells are never cut short, nor read as markup."""
    from rich import box
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    from compare.results.rows import plain

    def cell(value: Any) -> Text:
        text = f"{value:.{digits}g}" if isinstance(value, float) else str(value)
        return Text("-" if value is None else text)

    content = plain(list(rows))
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for name, value in (content[0] if content else {}).items():
        table.add_column(Text(name), justify="left" if isinstance(value, str) else "right")
    for row in content:
        table.add_row(*map(cell, row.values()))
    if title:
        print(title)
    Console(width=10_000).print(table)
