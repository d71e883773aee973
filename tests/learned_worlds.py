"""A small world, and a predictor trained on it, shared by the tests of the learned side."""

from functools import cache

from crackworld import make_world, parse_map
from shields_learned import LearnedSettings, train

MAP = parse_map("..m..\n.#m.c\nr.m..\n..mmg")
RULES = {
    "step_drain": 0.05,
    "slip_extra_drain": 0.1,
    "delta_damage_mud": 0.2,
    "rho_repair": 0.2,
    "max_steps": 60,
    "history_length": 3,
}
SETTINGS = LearnedSettings(
    horizons=(2, 6), rollouts=8, iterations=4, episodes_per_iteration=150, epochs=6, hidden=(16, 9)
)


def small_world(**changes):
    return make_world(map=MAP, **RULES | changes)


@cache
def small_learned():
    return train(small_world(), SETTINGS)
