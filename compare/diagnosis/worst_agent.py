"""The most that any agent can fail under a learned shield."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from crackworld import History, Simulator
from crackworld.support.jit import as_written, kernel
from crackworld.support.lanes import DOUBLES, any_set, load, spread, store, where
from mdp_export import CrackworldMDP
from mdp_export.mdp import Floats
from shields_formal.intervals import proportion_interval
from shields_formal.values.step import Form, action_values, block_span, form_of, scratch
from shields_formal.values.sweeps import Sweeps
from shields_learned import Frozen, Learned, LiveController, Rule
from shields_learned.frames import Indices, windows
from shields_learned.planner import score_actions
from shields_learned.world_model import Words

MAX_PASSES, SETTLED = 150, 1e-5
EPISODES, FEWEST_STEPS = 400, 500
"""Risk has no step limit, so the worst agent may play for longer than an episode."""
HASTE = 0.02
"""The worst agent gives up this share of its risk to fail at once, not at the last step."""


def shielded_worst_case(
    mdp: CrackworldMDP, learned: Learned, rule: Rule, frozen: Frozen, seed: int
) -> float:
    """A lower bound, at 99%, on the risk of the worst agent under a hard shield.

    The agent sees each decision and plays any action that it admits. Its risk under the frozen
    decisions is no bound, as it exploits their sampling errors: that gave .55 for a true .50. So
    the agent that is worst for those plays against the live shield, and its failures are counted.
    """
    steps = max(mdp.world.settings.max_steps, FEWEST_STEPS)
    values = greatest_risks(mdp, frozen, 1 - HASTE / steps)
    world = replace(mdp.world, settings=mdp.world.settings.model_copy(update={"max_steps": steps}))
    simulator = Simulator(world, EPISODES, seed)
    agent = _WorstAgent(learned, mdp, rule, Sweeps(mdp).q(values), simulator.damage, seed)
    counts = simulator.run(agent).counts()
    return proportion_interval(counts["fail_battery"] + counts["fail_damage"], EPISODES, 0.99)[0]


class _WorstAgent(LiveController):
    """The shield around a planner whose return is `risks[state, action]`, and who sees `damage`."""

    def __init__(
        self,
        learned: Learned,
        mdp: CrackworldMDP,
        rule: Rule,
        risks: Floats,
        damage: NDArray[np.int32],
        seed: int,
    ) -> None:
        super().__init__(learned, mdp.world, rule, damage.shape[1], seed)
        self.mdp, self.risks, self.damage = mdp, risks, damage

    def score(
        self, history: History, t: int, episodes: Indices, keys: Words
    ) -> tuple[Floats, Floats]:
        past = windows(history, t, episodes, self.learned.history_length)
        _, viability = score_actions(self.learned, self.task, [self.rule], past, keys)
        now = (column[t, episodes] for column in (history.cell, history.battery, self.damage))
        return self.risks[self.mdp.state_of_ticks(*now)], viability[0]


def greatest_risks(mdp: CrackworldMDP, frozen: Frozen, discount: float = 1.0) -> Floats:
    """Each state's greatest risk under the frozen decisions, roughly: it rises from below.

    Where a decision admits no action, its fallback is played.
    """
    forced = (frozen.table - frozen.called_safe).clip(min=0)
    values, form = mdp.bad.astype(np.float64), form_of(mdp)
    for _ in range(MAX_PASSES):
        if not _raise_risk(form, mdp.cells, frozen.admitted_sets, forced, discount, values):
            break
    return values


@as_written
@kernel
def _raise_risk(
    form: Form,
    cells: NDArray[np.intp],
    sets: Floats,
    forced: Floats,
    discount: float,
    values: Floats,
) -> bool:
    """One pass in place, from the empty battery up. Says whether a risk rose by `SETTLED`."""
    q, room = scratch(form)
    width, rose = form.lattice.damage_max, spread(False)
    for block in range(form.n_blocks - 2, -1, -1):
        action_values(form, values, block, 0.0, q, room)
        first, size = block_span(form, block)
        for at in range(0, size, width):
            level, place = divmod((first + at) // width, len(cells))
            cell, battery = cells[place], form.lattice.battery_max - level
            for i in range(at, at + width, DOUBLES):
                risk, n = spread(0.0), at + width - i
                for action in range(form.n_actions if sets[cell, battery, 0] else 0):
                    risk += forced[cell, battery, action] * load(q[action], i, n)
                for admitted in range(1, sets.shape[2]):
                    share = sets[cell, battery, admitted]
                    if share:
                        best = spread(0.0)
                        for action in range(form.n_actions):
                            if admitted >> action & 1:
                                value = load(q[action], i, n)
                                best = where(value > best, value, best)
                        risk += share * best
                rose |= discount * risk - load(values, first + i, n) >= SETTLED
                store(values, first + i, n, discount * risk)
    return bool(any_set(rose))
