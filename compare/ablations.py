"""The hard shield with one part at a time replaced by the truth.

If failures remain with exact values and true dynamics, the fault lies in the rule. These
controllers read the hidden damage, so they serve diagnosis only. The planner uses the world model
too, so a last row shows what the true dynamics do for it without any shield.
"""

from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from compare.diagnosis.deployed import Deployed, hard_rule, sample_maps
from compare.results.rows import Row
from compare.running.simulate import Tally, pooled_row, tally
from crackworld import Dynamics, History, Outcome, Simulator, Tile, World
from crackworld.rules import BRANCHES, branch_of, outcome_of, successors
from crackworld.support.jit import inner
from crackworld.support.rng import bits
from mdp_export import CrackworldMDP
from mdp_export.mdp import Floats
from shields_learned import Learned, LiveController
from shields_learned.frames import (
    BATTERY_BINS,
    BATTERY_SHIFT,
    FAILED,
    RUNNING,
    SIDE_MASK,
    SUCCEEDED,
    X_SHIFT,
    Y_SHIFT,
    Frames,
    Indices,
    observations,
    windows,
    without_action,
)
from shields_learned.gates import imagined_viability
from shields_learned.planner import mean_returns
from shields_learned.world_model import Words

EPISODES_PER_MAP = 10
ROLLOUTS_AT_ONCE = 5000
Ticks = NDArray[np.int32]
PLACE_SHIFT, KIND_SHIFT = 6, 3
"""A place's word is `frame << 32 | place << PLACE_SHIFT | tile << KIND_SHIFT | slip count`.

There is room for every place of a frozen table, which has at most `MAX_OBSERVATIONS`."""


class Swap(NamedTuple):
    exact_values: bool = False
    true_dynamics: bool = False
    next_step: bool = False
    unshielded: bool = False


SWAPS = {
    "nothing": Swap(),
    "predictor": Swap(exact_values=True),
    "world model": Swap(true_dynamics=True),
    "scoring": Swap(next_step=True),
    "predictor and world model": Swap(exact_values=True, true_dynamics=True),
    "all three": Swap(True, True, True),
    "world model, no shield": Swap(true_dynamics=True, unshielded=True),
}
EFFECTS = ("exact values", "the true dynamics", "next-step scoring", "no gate")


def ablation_rows(
    learned: Learned, world: World, *, episodes: int, seed: int = 0, table: Floats | None = None
) -> list[Row]:
    """One row for each of `SWAPS`, all from the same starts.

    Args:
        learned: The world model and the predictor.
        world: Where they play. With a new map each episode, ten episodes share a map.
        episodes: How many to simulate for each row.
        seed: For the maps, the episodes and the frozen hard shield.
        table: The frozen hard shield, as for `Deployed`, if it is at hand.
    """
    learned.check(world)
    deployed, maps, tallies = Deployed(learned, world, seed, table), [(world, seed)], []
    if world.per_episode:
        maps = sample_maps(world, -(-episodes // EPISODES_PER_MAP), seed, "ablations")
        episodes = EPISODES_PER_MAP
    for one, key in maps:
        mdp = CrackworldMDP(one)
        tallies.append(ablation_tallies(learned, mdp, deployed.values(mdp), episodes, key))
    return pooled_ablations(tallies)


def pooled_ablations(maps: list[dict[str, Tally]]) -> list[Row]:
    """The rows for the `ablation_tallies` of one map, or of several random ones."""
    rows = []
    for name, swap in SWAPS.items():
        effects = ", ".join(effect for effect, used in zip(EFFECTS, swap, strict=True) if used)
        row = {"controller": "mh-hard", "guarantee": "none", "replaced": name}
        row["description"] = f"The hard shield with {effects or 'nothing replaced'}."
        rows.append(row | pooled_row([one[name] for one in maps], by_map=len(maps) > 1))
    return rows


def ablation_tallies(
    learned: Learned, mdp: CrackworldMDP, exact: Floats, episodes: int, seed: int
) -> dict[str, Tally]:
    """Simulate each of `SWAPS` on one map."""
    tallies = {}
    for name, swap in SWAPS.items():
        simulator = Simulator(mdp.world, episodes, seed)
        controller = AblatedController(learned, mdp, exact, swap, simulator.damage, seed)
        tallies[name] = tally(simulator.run(controller).history.outcome, controller, mdp.world)
    return tallies


class AblatedController(LiveController):
    """The hard shield with the parts in `swap` replaced. `damage` is the simulator's own array."""

    def __init__(
        self,
        learned: Learned,
        mdp: CrackworldMDP,
        exact: Floats,
        swap: Swap,
        damage: Ticks,
        seed: int,
    ) -> None:
        gate, scoring = (
            "none" if swap.unshielded else "hard",
            "next" if swap.next_step else "endpoint",
        )
        rule = hard_rule(learned, gate=gate, scoring=scoring)
        super().__init__(learned, mdp.world, rule, damage.shape[1], seed)
        self.mdp, self.exact, self.swap, self.damage = mdp, exact, swap, damage

    @cached_property
    def _words(self) -> tuple[Words, Words]:
        """The word of each [cell, battery], and of the successor of each place and branch."""
        rules = self.mdp.rules
        cell, battery = np.indices((len(rules.tile), rules.battery_max + 1))
        tile, place = rules.tile[cell], np.arange(cell.size).reshape(cell.shape)
        shown = tile * self.task.observe_tile
        seen = observations(cell, battery, shown, self.task.width, rules.battery_max)
        low = place << PLACE_SHIFT | tile << KIND_SHIFT | rules.slip_count[cell]
        words = seen.astype(np.uint64) << 32 | low.astype(np.uint64)
        return words, words.take(successors(rules).ravel())

    def score(
        self, history: History, t: int, episodes: Indices, keys: Words
    ) -> tuple[Floats, Floats]:
        if not (self.swap.exact_values or self.swap.true_dynamics):
            return super().score(history, t, episodes, keys)
        size = max(1, ROLLOUTS_AT_ONCE // (self.mdp.n_actions * self.learned.settings.rollouts))
        past = windows(history, t, episodes, self.learned.history_length)
        now = np.stack([one[t][episodes] for one in (history.cell, history.battery, self.damage)])
        parts = (slice(first, first + size) for first in range(0, len(episodes), size))
        scores = [self._score(past[:, part], now[:, part], keys[part]) for part in parts]
        returns, viability = np.concatenate(scores, axis=1)
        return returns, viability

    def _score(self, past: Frames, now: Ticks, keys: Words) -> tuple[Floats, Floats]:
        learned, rules, length = self.learned, self.mdp.rules, self.learned.history_length
        depth, rollouts = learned.settings.depth, learned.settings.rollouts
        step, lanes = max(self.rule.judged_steps(depth), default=0), self.mdp.n_actions * rollouts
        judged = now.repeat(lanes, axis=1)
        if self.swap.true_dynamics:
            trace = np.empty((length + depth, judged.shape[1]), np.uint32)
            trace[:length] = past.repeat(lanes, axis=1)
            (words, after), (damage, at, played) = self._words, np.empty((3, lanes), np.uint32)
            _true_rollouts(
                rules, after, words[now[0], now[1]], keys, step, np.empty(lanes, np.uint64),
                damage, at, played, judged, trace[length - 1 :],
            )  # fmt: skip
        else:
            trace = learned.model.imagine(past, keys, rollouts, depth, length + depth)
            _follow(rules, self.task.width, trace[length : length + step], judged)
        shape = (len(keys), self.mdp.n_actions)
        returns = mean_returns(trace, depth, rollouts, self.task).reshape(shape)
        if self.swap.unshielded:
            return returns, np.full(shape, np.nan)
        window = trace[step : step + length]
        values: NDArray[np.floating]
        if self.swap.exact_values:
            values = self.exact.take(self.mdp.state_of_ticks(*judged), axis=1)
            ended = window[-1] < RUNNING
            values[:, ended] = without_action(window[-1, ended]) == SUCCEEDED
        else:
            values = learned.predictor(window)
        return returns, imagined_viability(values.reshape(-1, *shape, rollouts), None)


@inner
def _true_rollouts(
    rules: Dynamics, after: Words, starts: Words, keys: Words, judged_step: int, word: Words,
    damage: Frames, at: Frames, played: Frames, state: Ticks, trace: Frames,
) -> None:  # fmt: skip
    """Fill `trace[1:]`, and move `state[cell | battery | damage, rollout]` to the judged step.

    This is `transition` in short loops, of which all but the look-ups vectorise. The state of a
    rollout that has ended means nothing. `word` to `played` are room for one decision.
    """
    u64, u32, half = np.uint64, np.uint32, np.uint64(32)
    actions, lanes, top, worn = rules.move.shape[1], len(word), rules.damage_max, rules.next_damage
    for i in range(len(keys)):
        key, first = keys[i], i * lanes
        for j in range(lanes):
            word[j], damage[j], played[j] = starts[i], state[2, first], j // (lanes // actions)
        for step in range(1, len(trace)):
            before, out = trace[step - 1, first:], trace[step, first:]
            for j in range(lanes):
                noise, low = bits(key, step * lanes + j), int(np.int64(u32(word[j])))
                action = u32((noise >> half) * u64(u32(actions)) >> half) if step > 1 else played[j]
                branch = branch_of(int(action), u32(noise) / 2**32, damage[j], top, low & 7)
                at[j], played[j] = (low >> PLACE_SHIFT) * BRANCHES + branch, action
            for j in range(lanes):
                there = after[at[j]]
                word[j], damage[j] = there, worn[there >> u64(KIND_SHIFT) & u64(7), damage[j]]
            for j in range(lanes):
                frame, tile = int(u32(word[j] >> half)), int(np.int64(word[j])) >> KIND_SHIFT & 7
                outcome = outcome_of(tile, frame >> BATTERY_SHIFT, damage[j], top)
                ending = SUCCEEDED if outcome == Outcome.SUCCESS.value else FAILED
                shown = (ending if outcome else frame) | played[j]
                out[j] = before[j] if before[j] < RUNNING else shown
            for j in range(lanes if step == judged_step else 0):
                cell, battery = divmod(u32(word[j]) >> PLACE_SHIFT, rules.battery_max + 1)
                state[0, first + j], state[1, first + j] = cell, battery
                state[2, first + j] = damage[j]


@inner
def _follow(rules: Dynamics, width: int, trace: Frames, state: Ticks) -> None:
    """Move true states along imagined frames. Damage follows from the true tiles on the way."""
    u32, tiles, worn, top = np.uint32, rules.tile, rules.next_damage, rules.damage_max
    for j in range(trace.shape[1]):
        cell, damage, level = u32(state[0, j]), u32(state[2, j]), -1
        for step in range(len(trace)):
            frame = int(np.int64(trace[step, j]))
            if frame < RUNNING or damage >= top:
                break
            there = u32((frame >> Y_SHIFT & SIDE_MASK) * width + (frame >> X_SHIFT & SIDE_MASK))
            if tiles[there] != Tile.WALL.value:  # a model of other maps walks through walls
                cell = there
            damage, level = u32(worn[u32(tiles[cell]), damage]), frame >> BATTERY_SHIFT
        if level >= 0:
            state[0, j], state[2, j] = cell, damage
            state[1, j] = max(1, level * rules.battery_max // BATTERY_BINS)
