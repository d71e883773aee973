"""A path to failure that a shield called safe: what happened, in words, a figure and a table."""

from collections.abc import Mapping

import numpy as np

from compare.pages.calibration_figures import TILES
from compare.pages.charts import BLUE, INK, MUTED, ORANGE, PINK, RED, Figure, Panel, mark_tiles
from compare.pages.frames import frame
from compare.pages.page import Block, Details
from compare.pages.tables import Table
from compare.pages.wording import counted, outwards, shown
from compare.results.rows import Row
from crackworld import ACTIONS, Map, Tile
from crackworld.render import TILE_COLOURS
from crackworld.rules import WAIT

Paths = Mapping[str, tuple[Map, Row]]
"""By title: a map, and a row of `counterexamples` on it."""
ENDINGS = {
    "fail_battery": ("the battery is empty", {"battery": 0.0}),
    "fail_damage": ("damage reaches 1", {"damage": 1.0}),
}
COLUMNS = ("x", "y", "battery", "damage", "action", "score", "predicted", "exact")


def story(map: Map, path: Row, tau: float) -> str:
    """What happens on a path, in words."""
    mud = map.tiles[np.array(path["y"]) * map.width + path["x"]] == Tile.MUD
    waits, steps = np.array(path["action"]) == ACTIONS[WAIT], path["steps"]
    if path["cause"] == "fail_damage":  # the last step ends in mud too
        muddy = int(mud[1:].sum()) + 1
        doing = (
            f"spends {'all' if muddy == steps else muddy} of its {counted(steps, 'step')} in mud"
        )
        doing += f", waiting there {counted(int((waits & mud).sum()), 'time')}" * bool(
            (waits & mud).any()
        )
    else:
        cells = counted(len(set(zip(path["x"], path["y"], strict=True))), "cell")
        doing = f"drains its battery on {cells}, waiting {counted(int(waits.sum()), 'time')}"
    below = np.flatnonzero(np.array(path["exact"]) < tau)
    truth = f"is below τ from step {below[0]}" if len(below) else "stays at τ or above to the end"
    if len(below) and len(below) < steps - below[0]:
        truth = f"first falls below τ at step {below[0]}"
    return (
        f"The agent starts at ({path['x'][0]}, {path['y'][0]}) and {doing}. At step {steps} "
        f"{ENDINGS[path['cause']][0]}, and it fails. The shield scores every action "
        f"{shown(outwards(min(path['score']), upper=False))} or more, while the exact viability "
        f"{truth}. This one path has probability {path['probability']:.0e}."
    )


def _steps(path: Row) -> list[Row]:
    """A row for each step, and a last one for the failure."""
    rows = [{"step": t} | {key: path[key][t] for key in COLUMNS} for t in range(path["steps"])]
    words, level = ENDINGS[path["cause"]]
    end = {"step": path["steps"], "action": f"fails: {words}", "exact": 0.0}
    return [*rows, end | level]


def _draw(panel: Panel, data: tuple[Map, Row], tau: float) -> None:
    map, path = data
    top, bottom = panel.axes(0.45, 0.14, 0.02, 1.95), panel.axes(0.45, 0.14, 2.2)
    tiles = TILE_COLOURS[map.tiles].reshape(map.height, map.width, 3)
    top.imshow(tiles, interpolation="none")
    mark_tiles(top, map)
    steps = frame(_steps(path))
    cells = steps[["x", "y"]].dropna().to_numpy(float)
    x, y = cells.T + np.linspace(-0.3, 0.3, len(cells))  # keeps repeated visits apart
    top.plot(x, y, color="#a3214f")
    top.plot(x[0], y[0], "o", color="black", markersize=6, markeredgecolor="white")
    top.plot(x[-1], y[-1], "X", color="#a3214f", markersize=9, markeredgecolor="white")
    for key, line, colour, name in (
        ("score", ".-", RED, "shield's score"),
        ("predicted", "--", BLUE, "predicted"),
        ("exact", "-", INK, "exact"),
        ("battery", "-.", ORANGE, "battery"),
        ("damage", ":", PINK, "damage"),
    ):
        bottom.plot(steps[key].to_numpy(float), line, color=colour, label=name)
    bottom.axhline(tau, color=MUTED, linewidth=0.6, label=f"τ = {tau:g}")
    bottom.set(xlabel="step", ylim=(-0.03, 1.05), yticks=[0, 0.5, 1])
    bottom.locator_params(axis="x", integer=True, nbins=5)


def counterexample_blocks(paths: Paths, tau: float, horizon: int) -> list[Block]:
    """The story of each path, one figure of them all, and their steps."""
    caption = (
        "The likeliest path to failure on which the frozen hard shield called every step safe, "
        "from the dot to the cross. Below it are the shield's score of each action played, and the "
        f"predicted and exact viability over {horizon} steps. {TILES}"
    )
    figure = Figure(
        "counterexample", "A failure without warning", caption, ["exact"], paths,
        lambda panel, data: _draw(panel, data, tau), 3.85,
    )  # fmt: skip
    steps = [{"path": title} | row for title, (_, path) in paths.items() for row in _steps(path)]
    table = Table(
        "counterexample", "The paths step by step", frame(steps), ["step", *COLUMNS],
        "The state at each step, and the action then played.", "exact", "path",
        {"score": "shield's score", "predicted": "predicted viability", "exact": "exact viability"},
    )  # fmt: skip
    stories = [f"{title}: {story(*data, tau)}" for title, data in paths.items()]
    opening = "Here is the likeliest way to fail with every step called safe." * bool(paths)
    return [opening, *stories, figure, Details("The paths step by step", [table])]
