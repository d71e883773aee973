"""`compare train`: the collect-train loop, saved as one file."""

from pathlib import Path
from typing import Annotated

import typer

from compare.commands.common import (
    ConfigOption,
    DeviceOption,
    JsonOption,
    MapOption,
    ScenarioOption,
    SeedOption,
    SetOption,
    print_json,
    print_table,
)

COLUMNS = ("iteration", "windows", "success", "fail_battery", "fail_damage", "fallback_rate", "bce")


def command(
    out: Annotated[
        Path, typer.Option("--out", metavar="FILE", help="Where the predictor is saved.")
    ] = Path("predictor.safetensors"),
    scenario: ScenarioOption = None,
    map: MapOption = None,
    config: ConfigOption = None,
    sets: SetOption = None,
    seed: SeedOption = 0,
    device: DeviceOption = "cpu",
    json: JsonOption = False,
) -> None:
    """Train a viability predictor and its world model, for `compare report --predictor`.

    --set takes the world's settings and the method's, such as iterations=20 or horizons=5,15,30.
    """
    from rich.console import Console
    from rich.progress import Progress

    from crackworld import make_world
    from crackworld.settings import read_overrides
    from crackworld.support.files import check_output
    from shields_learned import check_device, save_learned, split_settings, train

    check_output(out, [map, config])
    overrides, settings = split_settings(read_overrides(config, sets or ()))
    world = make_world(scenario or "default", map, **overrides)
    check_device(device)
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("Training", total=settings.iterations)
        learned = train(
            world, settings, seed=seed, device=device, progress=lambda *_: bar.advance(task)
        )
    save_learned(learned, out)
    if json:
        print_json({"path": str(out), "horizons": learned.horizons, "rows": learned.log})
    else:
        rows = [{key: row[key] for key in COLUMNS} for row in learned.log]
        print_table(rows, "Training episodes under the hard shield (simulated)", digits=5)
        print(f"Saved {out}")
