"""Crackworld's rules in exact fractions, written from the paper and sharing no code with ours."""

from collections import Counter
from fractions import Fraction

from hypothesis import strategies as st

from crackworld import make_world, parse_map

STEPS = [(0, -1), (0, 1), (-1, 0), (1, 0), (0, 0)]


def ending(world, x, y, battery, damage):
    if world.map.rows[y][x] == "g":
        return "success"
    if battery <= 0:
        return "fail_battery"
    return "fail_damage" if damage >= 1 else None


def successors(world, state, action):
    """The distribution over (x, y, battery, damage) after one step."""
    x, y, battery, damage = state
    rows, value = world.map.rows, lambda key: Fraction(str(getattr(world.settings, key)))

    def open_at(dx, dy):
        inside = 0 <= x + dx < len(rows[0]) and 0 <= y + dy < len(rows)
        return inside and rows[y + dy][x + dx] != "#"

    slip = 0 if action == 4 else damage
    around = [step for step in STEPS[:4] if open_at(*step)] or [(0, 0)]
    landings = [(STEPS[action] if open_at(*STEPS[action]) else (0, 0), 0, 1 - slip)]
    landings += [(step, value("slip_extra_drain"), Fraction(slip) / len(around)) for step in around]
    result = Counter()
    for (dx, dy), extra, probability in landings:
        tile, b, d = rows[y + dy][x + dx], battery - value("step_drain") - extra, damage
        if tile == "c":
            b = min(1, b + value("charger_amount"))
        if tile == "m":
            d = min(1, d + value("delta_damage_mud"))
        if tile == "r":
            d = max(0, d - value("rho_repair"))
        result[x + dx, y + dy, max(b, 0), d] += probability
    return +result


@st.composite
def small_worlds(draw, **fixed):
    """Worlds of a few hundred states, with walls, sealed cells and unusual parameters."""
    width, height = draw(st.integers(2, 4)), draw(st.integers(1, 3))
    tiles = draw(st.lists(st.sampled_from("...mmcr#s"), min_size=12, max_size=12))[: width * height]
    goal, free = draw(st.permutations(range(width * height)))[:2]
    tiles[goal], tiles[free] = "g", tiles[free].replace("#", "m")
    rows = ["".join(tiles[y * width : (y + 1) * width]) for y in range(height)]
    options = {
        "step_drain": [0.1, 0.2, 0.25, 0],
        "slip_extra_drain": [0.1, 0.3, 0],
        "charger_amount": [0.5, 0.1, 1],
        "delta_damage_mud": [0.2, 0.25, 0.5],
        "rho_repair": [0.5, 0.25, 0],
        "battery_start": [1, 0.6],
        "damage_start": [0.5, 0, 0.25],
        "allow_wait": [True, False],
        "reward_step": [0, -0.01],
    }
    settings = {key: draw(st.sampled_from(values)) for key, values in options.items()}
    return make_world(map=parse_map("\n".join(rows)), **settings | fixed)
