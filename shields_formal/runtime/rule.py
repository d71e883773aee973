"""What every shield does in one step of one episode.

Single queries, batches, simulation, construction and model checking all call these functions, so
the shield that is verified is the shield that runs. Most kinds give each action a cost, and pass
a distribution whose expected cost is within a limit. Constructed kinds look it up in a list.
"""

from typing import NamedTuple

import numpy as np

from crackworld.support.jit import inner
from crackworld.support.rng import bits, pick, uniform
from mdp_export import Transitions
from mdp_export.mdp import Floats, Mask
from shields_formal.policies import SUM_TOLERANCE
from shields_formal.runtime.guide import Guide, enter, split, stage_of, vetoed
from shields_formal.runtime.tree import NO_CHOICE, OFF_TREE, Records, Tree, find_choice, find_node
from shields_formal.values.risks import TIE
from shields_formal.values.unbounded.bounds import SMALLEST

NONE, CLASSICAL, MASK, DELTA, DELTA_PLUS, OPTIMISTIC, PESSIMISTIC = range(7)
BUDGET, TREE, LISTED, TAILORED, GUIDED = range(7, 12)
"""The kernel's tags. They are never stored, and their order means nothing."""
PASSED, BLOCKED, BAD_PROPOSAL, NOT_QUERIED, NOT_PLAYED, IMPOSSIBLE = 0, 1, -1, -2, -3, -4

CERTIFICATE_SLACK = 10 * TIE
"""The relative rounding that a tailored shield forgives, in each of finitely many steps."""


class StepRule(NamedTuple):
    """A shield as the kernels take it. Arrays that its kind does not use are empty.

    A BUDGET rule from samples has bounds in place of Vmin and Vmax. If it has `steps`, it allows
    for any successor, and `gap`, `least`, `greatest` and `spread` hold a `layer` for each step.
    """

    tag: int
    t: Transitions
    bad: Mask
    start_weight: Floats  # [state]
    gap: Floats  # [choice]; see LeastRisk. For MASK, 0 if the choice is allowed and otherwise 1
    least: Floats  # Vmin
    greatest: Floats  # Vmax
    spread: Floats  # [choice]: the expected next Vmax - Vmin, if that does not follow from `t`
    delta: float  # the threshold of DELTA and DELTA_PLUS
    room: float  # the cost that an OPTIMISTIC or PESSIMISTIC episode, or a whole TREE, may run up
    fraction: float  # the share of Vmax - Vmin at the start that BUDGET may spend
    allowance: float  # how far a TAILORED certificate may rise in each step
    tree: Tree  # for LISTED, a choice's node is its state plus 1
    tables: Floats  # [branch, stage, state], the certificate; the last stage is Vmin
    vetoes: Mask  # [branch, stage, action, state]: blocked, whatever the certificate says
    guide: Guide  # for GUIDED, a tailored shield that carries its room
    first_branch: float  # the probability of branch 0
    steps: int  # a tailored shield is classical from this step on
    each_draw: bool  # a drawn action's fallback keeps the bound, whichever of its actions is drawn


EPISODE = np.dtype(
    [
        *((name, "i8") for name in ("state", "step", "node", "choice", "version", "queried")),
        ("each_draw", "i8"),  # the rule's, if the last proposal had all its mass on one action
        *((name, "f8") for name in ("weight", "room", "limit")),
        ("budget", "f8"),  # the risk that may still be taken from here on; NaN if none is carried
        ("key", "u8"),
    ]
)
PROPOSAL, PLAYED, COST, GAP, TRIAL, OPEN = range(6)
STEP = np.dtype(
    [
        *((name, "i8") for name in ("state", "action", "blocked", "node", "choice")),
        *((name, "f8") for name in ("weight", "gap", "proposed_gap", "node_excess", "excess")),
    ]
)


class Memory(NamedTuple):
    """What a shield remembers of each episode. Only a learning shield keeps a trace.

    An episode's `node` is its place on the history tree or, for a tailored shield, 1 + its row
    among the certificate's (branch, stage) pairs or the guide's (step, level) pairs. Node 0 is
    classical for all.
    """

    episodes: Records
    rows: Floats  # [episode, PROPOSAL | PLAYED | COST | GAP | TRIAL | OPEN, action]
    trace: Records  # [step, episode], so that steps not yet taken use no memory
    trace_rows: Floats  # [step, episode, PROPOSAL | PLAYED, action]


def new_memory(episodes: int, n_actions: int, trace: int = 0) -> Memory:
    return Memory(
        np.zeros(episodes, EPISODE),
        np.zeros((episodes, 6, n_actions)),
        np.zeros((trace, episodes), STEP),
        np.zeros((trace, episodes, 2, n_actions)),
    )


@inner
def first_node(rule: StepRule, state: int, branch: int) -> int:
    if rule.tag == TREE:
        return find_node(rule.tree, NO_CHOICE, 0, state)
    if rule.tag == TAILORED and not rule.bad[state]:
        return int(1 + branch * rule.tables.shape[1])
    if rule.tag == GUIDED:
        return enter(rule.guide, rule.steps, 0, state, *rule.guide.start)[0]
    return OFF_TREE


@inner
def next_node(
    rule: StepRule, node: int, step: int, choice: int, action: int, successor: int
) -> int:
    if rule.tag == TREE and choice != NO_CHOICE:
        return find_node(rule.tree, choice, action, successor)
    if rule.tag == TAILORED and node and step + 1 < rule.steps and not rule.bad[successor]:
        return node + int(rule.tables.shape[1] > 2)  # a stationary certificate has two stages
    return OFF_TREE


@inner
def begin(rule: StepRule, memory: Memory, e: int, state: int, key: np.uint64) -> None:
    now = memory.episodes[e]
    now["state"], now["step"], now["queried"], now["key"] = state, 0, 0, bits(key, 0)
    now["node"] = first_node(rule, state, int(uniform(key, 1) >= rule.first_branch))
    # Choices are numbered in order, so this count freezes an online shield for the episode.
    now["version"] = rule.tree.size[0]["choices"]
    now["weight"] = 0.0 if rule.bad[state] else rule.start_weight[state]
    now["room"], now["budget"] = rule.room, np.nan
    if rule.tag == BUDGET:
        now["room"] = rule.fraction * (rule.greatest[state] - rule.least[state])
    elif rule.tag == GUIDED:
        now["room"] = enter(rule.guide, rule.steps, 0, state, *rule.guide.start)[1]
    if rule.tag in (BUDGET, GUIDED):
        now["budget"] = rule.least[state] + now["room"]
    price(rule, memory, e)


@inner
def layer(rule: StepRule, step: int) -> int:
    return min(step, rule.steps) if rule.tag == BUDGET else 0


@inner
def mass_of(row: Floats) -> float:
    """`row.sum()`, which Numba takes far longer to compile."""
    total = 0.0
    for action in range(len(row)):
        total += row[action]
    return total


@inner
def drift(t: Transitions, choice: int, values: Floats, here: float) -> float:
    """The expected next value less `here`. Summing differences keeps tiny leaks visible."""
    total = 0.0
    for entry in range(t.row_ptr[choice], t.row_ptr[choice + 1]):
        total += t.probability[entry] * (values[np.uint32(t.target[entry])] - here)
    return total


@inner
def price(rule: StepRule, memory: Memory, e: int) -> None:
    """Set the costs, the gaps and the limit for the episode's state. Disabled: gap infinity."""
    now, t, tag = memory.episodes[e], rule.t, rule.tag
    state, cost, gap = now["state"], memory.rows[e, COST], memory.rows[e, GAP]
    cost[:], gap[:] = np.inf, np.inf
    branch, stage = divmod(now["node"] - 1, max(rule.tables.shape[1], 1))
    certified = tag == TAILORED and now["node"] != OFF_TREE
    guided = tag == GUIDED and now["node"] != OFF_TREE
    for choice in range(t.state_ptr[state], t.state_ptr[state + 1]):
        action = t.action[choice]
        price = gap[action] = rule.gap[layer(rule, now["step"]) * len(t.action) + choice]
        if tag == NONE:
            price = 0.0
        elif tag == DELTA:
            within = rule.delta * (rule.least[state] + price) <= rule.least[state] * (1 + TIE)
            price = 0.0 if within else np.inf
        elif tag == OPTIMISTIC:
            price *= now["weight"]
        elif tag == PESSIMISTIC:
            price = now["weight"] * min(drift(t, choice, rule.greatest, rule.greatest[state]), 0.0)
        elif certified:
            after = rule.tables[branch, stage + int(rule.tables.shape[1] > rule.steps)]
            price = drift(t, choice, after, rule.tables[branch, stage, state])
            if rule.vetoes[branch, stage, action, state]:
                price = np.inf
        elif guided and price > 0:  # each action must fit on its own, in a mixture too
            step, level = divmod(now["node"] - 1, len(rule.guide.levels))
            veto = vetoed(rule.guide, stage_of(rule.guide, rule.steps, step), choice, level)
            price = np.inf if veto or price > now["room"] * (1 + TIE) else 0.0
        cost[action] = price
    if certified:
        now["limit"] = rule.allowance + CERTIFICATE_SLACK * rule.tables[branch, stage, state]
    elif tag == DELTA_PLUS:
        now["limit"] = rule.delta * (1 - TIE) if rule.delta else -1.0  # a tie is blocked
    elif tag in (NONE, DELTA) or guided:
        now["limit"] = 0.0
    elif tag in (OPTIMISTIC, PESSIMISTIC, BUDGET):
        now["limit"] = now["room"] * (1 + TIE * (tag == BUDGET))
    else:
        now["limit"] = -1.0  # no cost is so low, so only safe actions and listed choices pass


@inner
def expected(distribution: Floats, values: Floats) -> float:
    total = 0.0
    for action in range(len(distribution)):
        if distribution[action] > 0:
            total += distribution[action] * values[action]
    return total


@inner
def _passes(rule: StepRule, memory: Memory, e: int, played: Floats) -> tuple[bool, int]:
    """Whether a distribution passes, and which listed choice it is."""
    now, gap = memory.episodes[e], memory.rows[e, GAP]
    if rule.tag == LISTED or (rule.tag == TREE and now["node"] != OFF_TREE):
        node = now["node"] if rule.tag == TREE else now["state"] + 1
        choice = find_choice(rule.tree, node, played)
        if 0 <= choice < now["version"]:
            return True, choice
    if expected(played, memory.rows[e, COST]) <= now["limit"]:
        return True, NO_CHOICE
    # A certificate may license much risk after a classically safe action, so it has the last word.
    risky = rule.tag == TAILORED and now["node"] != OFF_TREE
    for action in range(len(played)):
        risky |= played[action] > 0 and gap[action] > 0
    return not risky, NO_CHOICE


@inner
def _accept(rule: StepRule, memory: Memory, e: int) -> bool:
    """Whether PLAYED passes. If it is a listed choice, it becomes the stored one exactly."""
    played = memory.rows[e, PLAYED]
    passes, choice = _passes(rule, memory, e, played)
    memory.episodes[e]["choice"] = choice
    for action in range(len(played) if choice != NO_CHOICE else 0):
        played[action] = rule.tree.distributions[choice, action]
    return passes


@inner
def decide(rule: StepRule, memory: Memory, e: int) -> int:
    """Turn the episode's PROPOSAL into PLAYED, and say whether it passed."""
    now, rows = memory.episodes[e], memory.rows[e]
    proposal, played, gap, cost = rows[PROPOSAL], rows[PLAYED], rows[GAP], rows[COST]
    total = safe_mass = 0.0
    now["queried"] = proposed = 0
    for action in range(len(proposal)):
        if not proposal[action] >= 0 or (proposal[action] > 0 and gap[action] == np.inf):
            return BAD_PROPOSAL
        total += proposal[action]
        proposed += proposal[action] > 0
        safe_mass += proposal[action] * (gap[action] == 0)
    if not abs(total - 1) <= SUM_TOLERANCE:
        return BAD_PROPOSAL
    for action in range(len(proposal)):
        played[action] = proposal[action] / total
    now["queried"], now["each_draw"] = 1 + PASSED, rule.each_draw and proposed == 1
    if _accept(rule, memory, e):
        return PASSED

    now["queried"], total = 1 + BLOCKED, 0.0
    # Only a certificate can rule a safe action out. Any budget covers them all.
    one_by_one = now["each_draw"] and rule.tag == TAILORED and now["node"] != OFF_TREE
    for action in range(len(proposal)):
        fits = gap[action] == 0 and (cost[action] <= now["limit"] or not one_by_one)
        played[action] = (proposal[action] if safe_mass > 0 else 1.0) * fits
        total += played[action]
    cheapest = 0
    for action in range(len(proposal)):
        played[action] /= total or 1.0
        cheapest = action if cost[action] < cost[cheapest] else cheapest
    if total == 0 or not _accept(rule, memory, e):
        played[:] = 0.0
        played[cheapest] = 1.0
    return BLOCKED


@inner
def decide_action(rule: StepRule, memory: Memory, e: int, action: int) -> int:
    """`decide` for an agent that proposes the one action that it drew."""
    proposal = memory.rows[e, PROPOSAL]
    proposal[:] = 0.0
    if 0 <= action < len(proposal):
        proposal[action] = 1.0
    return decide(rule, memory, e)


@inner
def draw_action(memory: Memory, e: int) -> int:
    now = memory.episodes[e]
    return pick(memory.rows[e, PLAYED], uniform(now["key"], now["step"]))


@inner
def execute(rule: StepRule, memory: Memory, e: int, action: int) -> int:
    """The action to execute for a drawn one, or BAD_PROPOSAL."""
    status = decide_action(rule, memory, e, action)
    return status if status < 0 else draw_action(memory, e)


@inner
def fill_mask(rule: StepRule, memory: Memory, e: int, mask: Mask | Floats) -> None:
    """Which drawn actions would pass. A query that awaits its `advance` is left as it is."""
    trial = memory.rows[e, TRIAL]
    trial[:] = 0.0
    for action in range(len(mask)):
        trial[action] = 1.0
        enabled = memory.rows[e, GAP, action] < np.inf
        mask[action] = enabled and _passes(rule, memory, e, trial)[0]
        trial[action] = 0.0


@inner
def choice_of(t: Transitions, state: int, action: int) -> int:
    for choice in range(t.state_ptr[state], t.state_ptr[state + 1]):
        if t.action[choice] == action:
            return choice
    return -1


@inner
def chance_of(t: Transitions, state: int, action: int, successor: int) -> float:
    choice = choice_of(t, state, action)
    for entry in range(t.row_ptr[choice], t.row_ptr[choice + 1] if choice >= 0 else 0):
        if t.target[entry] == successor:
            return float(t.probability[entry])
    return 0.0


@inner
def note_query(memory: Memory, e: int) -> None:
    """Write the last query into the trace, if the trace is that long."""
    now, rows = memory.episodes[e], memory.rows[e]
    if now["step"] < len(memory.trace):
        step, kept = memory.trace[now["step"], e], memory.trace_rows[now["step"], e]
        step["state"], step["blocked"] = now["state"], now["queried"] - 1
        step["node"], step["choice"] = OFF_TREE, NO_CHOICE
        total = mass_of(rows[PROPOSAL])
        for action in range(rows.shape[1]):
            kept[PROPOSAL, action] = rows[PROPOSAL, action] / total
            kept[PLAYED, action] = rows[PLAYED, action]
        step["gap"] = expected(kept[PLAYED], rows[GAP])
        step["proposed_gap"] = max(expected(kept[PROPOSAL], rows[GAP]), SMALLEST * step["blocked"])


@inner
def step_problem(rule: StepRule, memory: Memory, e: int, action: int, successor: int) -> int:
    """Why the episode cannot take this step, or PASSED."""
    now, played = memory.episodes[e], memory.rows[e, PLAYED]
    if not now["queried"]:
        return NOT_QUERIED
    if not (0 <= action < len(played) and played[action] > 0):
        return NOT_PLAYED
    if rule.tag == BUDGET and rule.steps and 0 <= successor < len(rule.bad):
        return PASSED
    return PASSED if chance_of(rule.t, now["state"], action, successor) > 0 else IMPOSSIBLE


@inner
def is_weighed(rule: StepRule, memory: Memory, step: int) -> bool:
    """Whether a step's probability is needed. If not, the episode's weight becomes 0."""
    return step < len(memory.trace) or rule.tag == OPTIMISTIC or rule.tag == PESSIMISTIC


@inner
def advance(rule: StepRule, memory: Memory, e: int, action: int, successor: int) -> None:
    """Take a step that has no `step_problem`."""
    now, played, t = memory.episodes[e], memory.rows[e, PLAYED], rule.t
    state, weight = now["state"], 0.0
    if is_weighed(rule, memory, now["step"]):
        weight = played[action] * chance_of(t, state, action, successor)
    if now["step"] < len(memory.trace):
        note_query(memory, e)
        step = memory.trace[now["step"], e]
        step["action"], step["weight"] = action, weight
    if rule.tag in (OPTIMISTIC, PESSIMISTIC, BUDGET):
        now["room"] -= expected(played, memory.rows[e, COST])
    there = layer(rule, now["step"] + 1) * len(rule.bad) + successor
    if rule.tag == BUDGET:
        spread = 0.0
        for choice in range(t.state_ptr[state], t.state_ptr[state + 1]):
            if len(rule.spread):
                ahead = rule.spread[layer(rule, now["step"]) * len(t.action) + choice]
            else:
                ahead = drift(t, choice, rule.greatest, 0.0) - drift(t, choice, rule.least, 0.0)
            share = 1.0 * (t.action[choice] == action)
            spread += (share if now["each_draw"] else played[t.action[choice]]) * ahead
        # Round down, so that a cost too small to change the room is still paid for.
        room = max(now["room"] * (1 - 1e-15), 0.0)
        fraction = room / spread if room < spread else 1.0 * (room > 0)
        now["room"] = fraction * (rule.greatest[there] - rule.least[there])
    # What happens after a bad state adds no risk.
    now["weight"] *= 0.0 if rule.bad[successor] else weight
    if rule.tag == GUIDED and now["node"] != OFF_TREE:
        step, choice = now["step"], choice_of(t, state, action)
        at = split(rule.guide, t, rule.steps, step, choice, now["room"] - rule.gap[choice])
        now["node"], now["room"] = enter(rule.guide, rule.steps, step + 1, successor, *at)
    else:
        now["node"] = next_node(rule, now["node"], now["step"], now["choice"], action, successor)
    if rule.tag in (BUDGET, GUIDED):
        now["budget"] = rule.least[there] + now["room"]
    now["state"], now["step"], now["queried"] = successor, now["step"] + 1, 0
    price(rule, memory, e)
