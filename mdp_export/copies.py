"""Bad and terminating transitions, turned into states without adding a step.

Such a transition enters a copy of its target. A bad copy acts as its original does, and an ended
copy absorbs. Copies come after the model's own states, which keep their numbers.
"""

from collections.abc import Callable

import numpy as np

from mdp_export.checks import Bad, Draft, Step, bad_states, choice_rewards, finished
from mdp_export.mdp import MDP, Ints, Mask


def with_bad(d: Draft, bad: Bad, terminated: Mask | None = None) -> MDP:
    """The MDP of a checked draft. `terminated` marks the entries that end an episode.

    Afterwards the first entries of `d.target` say which state each original entry enters.
    """
    mask, possible = bad_states(d, bad), d.probability > 0
    if not callable(bad) and terminated is None:
        return finished(d, mask)
    ends = np.zeros(len(d.target), bool) if terminated is None else terminated
    choice = np.repeat(np.arange(len(d.action)), np.diff(d.row_ptr))
    source = np.repeat(np.arange(d.n_states), np.diff(d.state_ptr))[choice]
    fails = _matching(d, bad, source, choice, ends) if callable(bad) else np.zeros_like(ends)
    # A state that only loops, unrewarded and without fault, is already an ending.
    active = (d.target != source) | fails
    for parts in d.rewards.values():
        active |= parts.get("branches", 0) != 0
    ends = ends & np.isin(d.target, source[active & possible])
    moved = (fails | ends) & possible
    if not moved.any():
        return finished(d, mask)

    kinds = (d.target.astype(np.int64) * 2 + fails) * 2 + ends
    keys, which = np.unique(kinds[moved], return_inverse=True)
    original, is_bad, is_ended = keys // 4, keys & 2 > 0, keys & 1 > 0
    own = d.n_states
    d.target = d.target.astype(np.int64)
    d.target[moved] = own + which
    _append(d, original, is_ended)
    origin = np.concatenate([np.arange(own), original])
    d.labels = {name: values[origin] for name, values in d.labels.items()}
    d.variables = {name: values[origin] for name, values in d.variables.items()}
    return finished(d, np.concatenate([mask, mask[original] | is_bad]), origin)


def _matching(
    d: Draft, condition: Callable[[Step], bool], source: Ints, choice: Ints, ends: Mask
) -> Mask:
    """The entries that meet a condition. It sees the model's first reward."""
    reward = np.zeros(len(source))
    if d.rewards:
        name, parts = next(iter(d.rewards.items()))
        reward = parts["branches"] if "branches" in parts else choice_rewards(d)[name][choice]
    columns = (source, d.action[choice], d.target, reward, ends)
    steps = map(Step._make, zip(*(column.tolist() for column in columns), strict=True))
    return np.fromiter(map(condition, steps), bool, len(source))


def _spans(pointers: Ints, rows: Ints) -> tuple[Ints, Ints]:
    """The items that `rows` own, and how many each owns."""
    counts = pointers[rows + 1] - pointers[rows]
    return np.arange(counts.sum()) + (pointers[rows + 1] - counts.cumsum()).repeat(counts), counts


def _append(d: Draft, original: Ints, ended: Mask) -> None:
    """Add a state with the rows of each `original`; those of an `ended` one loop."""
    choices, per_state = _spans(d.state_ptr, original)
    entries, per_choice = _spans(d.row_ptr, choices)
    copy = np.arange(len(original)).repeat(per_state)
    owner = copy.repeat(per_choice)
    rewards = choice_rewards(d)
    d.rewards = {
        name: {"choices": np.concatenate([values, np.where(ended[copy], 0, values[choices])])}
        for name, values in rewards.items()
    }
    loops = np.where(ended[owner], d.n_states + owner, d.target[entries])
    d.target = np.concatenate([d.target, loops])
    d.probability = np.concatenate([d.probability, d.probability[entries]])
    d.action = np.concatenate([d.action, d.action[choices]])
    d.row_ptr = np.concatenate([d.row_ptr, d.row_ptr[-1] + per_choice.cumsum()])
    d.state_ptr = np.concatenate([d.state_ptr, d.state_ptr[-1] + per_state.cumsum()])
