"""The deployed hard shield as a table on any map, and episodes on a sample of maps."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from crackworld import Episodes, World, generate_map, simulate, table_controller
from crackworld.rng import stream_keys
from mdp_export import CrackworldMDP
from mdp_export.mdp import Floats
from shields_formal import viability
from shields_learned import Learned, freeze, freeze_any_map, named_rule, table_on


def sample_maps(world: World, count: int, seed: int, purpose: str) -> list[tuple[World, int]]:
    """`count` maps of a world that draws its own, or else its one map; each with a seed."""
    settings = world.settings
    keys = stream_keys(seed, purpose, count if world.per_episode else 1).tolist()
    if not world.per_episode:
        return [(world, keys[0])]
    return [(world.on_map(generate_map(settings, [settings.map_seed, key])), key) for key in keys]


class Deployed:
    """The frozen hard shield, under which the exact values are what the predictor estimates.

    If `history_length` is so long that the shield uses history, this is the table of its
    decisions without any. `tables` is the field `table` of `freeze_any_map`, if that is at hand.
    """

    def __init__(
        self, learned: Learned, world: World, seed: int, tables: Floats | None = None
    ) -> None:
        self.horizons, self._any_map = learned.horizons, world.per_episode
        rule = named_rule("mh-hard", learned.settings)
        if not self._any_map:
            tables = freeze(learned, world, {0: rule}, seed=seed, forget_history=True)[0].table
        elif tables is None:
            tables = freeze_any_map(learned, world.settings, rule, seed=seed).table
        self._tables = tables

    def table(self, world: World) -> Floats:
        return table_on(self._tables, world) if self._any_map else self._tables

    def values(self, mdp: CrackworldMDP) -> Floats:
        """Exact viability [horizon, state]."""
        policy = mdp.policy_from_observations(self.table(mdp.world))
        return viability(mdp, policy, self.horizons, engine="sweep")

    def play(self, world: World, episodes: int, seed: int) -> Episodes:
        return simulate(world, table_controller(self.table(world), episodes, seed), episodes, seed)


def joined(batches: Sequence[Episodes]) -> Episodes:
    """Batches of one world's episodes as one batch."""
    columns = {
        name: np.concatenate([getattr(batch.history, name) for batch in batches], axis=-1)
        for name in ("cell", "battery", "tile", "action", "length", "outcome")
    }
    damage = np.concatenate([batch.damage for batch in batches], axis=1)
    maps = tuple(map for batch in batches for map in batch.maps)
    return Episodes(replace(batches[0].history, **columns), damage, maps)
