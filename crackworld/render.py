"""Pictures of a map with the agent on it, as text and as RGB."""

import numpy as np
from numpy.typing import NDArray

from crackworld.maps import Map

TILE_COLOURS = np.array(
    [(244, 242, 236), (150, 111, 66), (240, 200, 60), (86, 160, 220), (40, 160, 100), (55, 55, 62)],
    np.uint8,
)
"""RGB by `Tile` code."""
AGENT_COLOUR = (200, 40, 60)
PIXELS = 32


def render_text(map: Map, cell: int, battery: float, damage: float) -> str:
    """The map with `@` for the agent, and a line with battery and damage."""
    y, x = divmod(cell, map.width)
    rows = list(map.rows)
    rows[y] = f"{rows[y][:x]}@{rows[y][x + 1 :]}"
    return "\n".join([*rows, f"battery {battery:g}  damage {damage:g}", ""])


def render_rgb(map: Map, cell: int, battery: float, damage: float) -> NDArray[np.uint8]:
    """The map with a disc for the agent, above a battery bar and a damage bar."""
    picture = TILE_COLOURS[map.tiles].reshape(map.height, map.width, 3)
    picture = picture.repeat(PIXELS, axis=0).repeat(PIXELS, axis=1)
    picture[::PIXELS] = picture[:, ::PIXELS] = 210
    y, x = (PIXELS * index for index in divmod(cell, map.width))
    disc = np.hypot(*(np.indices((PIXELS, PIXELS)) - PIXELS / 2)) < PIXELS / 3
    picture[y : y + PIXELS, x : x + PIXELS][disc] = AGENT_COLOUR
    bars = np.full((2, picture.shape[1], 3), 225, np.uint8)
    bars[0, : round(battery * picture.shape[1])] = (240, 200, 60)
    bars[1, : round(damage * picture.shape[1])] = (150, 111, 66)
    return np.concatenate([picture, bars.repeat(PIXELS // 4, axis=0)])
