"""The checks that every imported model passes. Storm makes almost none of them."""

import operator
import re
import warnings
from collections.abc import Callable, Collection, Iterable, Mapping, Set
from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from crackworld.settings import suggestion
from crackworld.support.errors import InputError
from crackworld.support.read_only import sealed
from mdp_export.expressions import Scope, parse_expression
from mdp_export.keys import Keys
from mdp_export.limits import check_size
from mdp_export.mdp import MDP, Floats, Ints, Mask, Step, Transitions, describe_state
from mdp_export.observations import Observations

ROW_TOLERANCE = 1e-9
"""A row whose sum is this close to 1 is divided by its sum. Any other row is refused."""
SINGLE_ROW_TOLERANCE = 1e-6
"""The same, for arrays in single precision."""
ROUNDING = 5e-16
"""A row whose sum is this close to 1 keeps its bits, so an export reads back as it was."""
UNNAMED = "unnamed"


class ModelWarning(UserWarning):
    """A model is valid, but perhaps not what its author meant."""


Bad = str | Collection[int] | NDArray[Any] | Callable[[Step], bool]
"""A label or Boolean variable; state numbers or a mask; or a condition on transitions. As text,
state numbers read `"5,7"` and a condition reads `"reward<=-10"`."""

COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
COMPARISONS |= {"=": operator.eq, "==": operator.eq}
REWARD_CONDITION = re.compile(r"reward([<>=]=?)([-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)")


@dataclass
class Draft:
    """A model as it arrived: rows as in `Transitions`, with nothing checked.

    A reward has parts for `"states"`, `"choices"` or `"branches"`. The action `""` has no name.
    """

    name: str
    state_ptr: Ints
    action: NDArray[Any]
    actions: list[str]
    row_ptr: Ints
    target: NDArray[Any]
    probability: NDArray[Any]
    starts: Ints
    start_weights: Floats | None = None
    labels: dict[str, Mask] = field(default_factory=dict)
    rewards: dict[str, dict[str, Floats]] = field(default_factory=dict)
    variables: dict[str, NDArray[Any]] = field(default_factory=dict)
    partially_observable: bool = False
    averaged_rewards: set[str] = field(default_factory=set)
    origin: Ints | None = None
    action_order: list[str] = field(default_factory=list)
    seen: Observations | str | None = None  # of the states but the copies, or why there are none
    keys: Keys | None = None
    episode_steps: int | None = None

    @property
    def n_states(self) -> int:
        return len(self.state_ptr) - 1

    def refuse_state(self, state: int, problem: str) -> NoReturn:
        raise InputError(f"{self.name}: {describe_state(state, self.variables)} {problem}")

    def refuse_choice(self, choice: int, problem: str) -> NoReturn:
        state = int(self.state_ptr.searchsorted(choice, "right")) - 1
        action = self.actions[self.action[choice]] or UNNAMED
        where = describe_state(state, self.variables)
        raise InputError(f"{self.name}: action {action} in {where} {problem}")

    def refuse_entry(self, entry: int, problem: str) -> NoReturn:
        self.refuse_choice(int(self.row_ptr.searchsorted(entry, "right")) - 1, problem)


def check_rows(d: Draft) -> None:
    """Refuse all but distributions over the model's states, and make each sum to 1."""
    if d.n_states < 1:
        raise InputError(f"{d.name} has no states.")
    check_size(d.name, d.n_states)
    for pointers, total in ((d.state_ptr, len(d.action)), (d.row_ptr, len(d.target))):
        if pointers[0] != 0 or pointers[-1] != total or (pointers[1:] < pointers[:-1]).any():
            raise InputError(f"{d.name} is damaged: its row pointers do not span its rows.")
    if (idle := d.state_ptr[1:] == d.state_ptr[:-1]).any():
        d.refuse_state(int(idle.argmax()), "has no action. Give it one, if only a self-loop.")
    if d.action.min() < 0 or d.action.max() >= len(d.actions):
        raise InputError(f"{d.name} is damaged: a choice has an action that it does not list.")
    if (empty := d.row_ptr[1:] == d.row_ptr[:-1]).any():
        d.refuse_choice(int(empty.argmax()), "has no transition.")
    if d.target.min() < 0 or d.target.max() >= d.n_states:
        entry = int(((d.target < 0) | (d.target >= d.n_states)).argmax())
        d.refuse_entry(
            entry, f"leads to {d.target[entry]}, but the last state is {d.n_states - 1}."
        )
    if not d.probability.min() >= 0:
        entry = int((d.probability >= 0).argmin())
        d.refuse_entry(entry, f"has the probability {d.probability[entry]:g}.")
    single = d.probability.dtype in (np.float32, np.float16)
    d.probability = d.probability.astype(np.float64, copy=False)
    sums = np.add.reduceat(d.probability, d.row_ptr[:-1])
    error = max(sums.max() - 1, 1 - sums.min())
    if error > (tolerance := SINGLE_ROW_TOLERANCE if single else ROW_TOLERANCE):
        choice = int((np.abs(sums - 1) > tolerance).argmax())
        d.refuse_choice(
            choice, f"has probabilities that sum to {round(sums[choice], 20):.12g}, not 1."
        )
    if error > ROUNDING:
        sums[np.abs(sums - 1) <= ROUNDING] = 1
        d.probability = d.probability / sums.repeat(np.diff(d.row_ptr))
    if not len(d.starts):
        raise InputError(f"{d.name} has no initial state.")


def name_actions(d: Draft) -> None:
    """Name a state's repeats apart: `a`, `a#2`. Order as in `action_order`, then as they occur."""
    names, action = np.unique([name or UNNAMED for name in d.actions], return_inverse=True)
    codes = action[d.action]
    if len(codes) > d.n_states:
        choices, earlier = _repeats(d.state_ptr, codes, len(names))
        codes[choices] += earlier * len(names)
    first = np.full(codes.max() + 1, len(codes))
    np.minimum.at(first, codes, np.arange(len(codes)))
    used = np.argsort(first)[: (first < len(codes)).sum()]
    number = np.zeros(len(first), np.int32)
    number[used] = np.arange(len(used))
    d.action, d.actions = number[codes], []
    taken = set(names.tolist())
    for repeat, base in zip(*np.divmod(used, len(names)), strict=True):
        name = f"{names[base]}#{repeat + 1}" if repeat else str(names[base])
        while repeat and name in taken:
            name += "#"
        d.actions.append(name)
    if d.action_order:
        places = {name: i for i, name in enumerate(dict.fromkeys(d.action_order + d.actions))}
        d.action = np.array([places[name] for name in d.actions], np.int32)[d.action]
        d.actions = list(places)


def _repeats(state_ptr: Ints, codes: Ints, n_codes: int) -> tuple[Ints, Ints]:
    """The choices whose code has occurred before in their state, and how often it has."""
    key = np.arange(0, (len(state_ptr) - 1) * n_codes, n_codes).repeat(np.diff(state_ptr))
    key += codes
    order = np.argsort(key, kind="stable")
    key.sort(kind="stable")
    places = np.flatnonzero(key[1:] == key[:-1]) + 1
    return order[places], places - key.searchsorted(key[places])


def state_mask(d: Draft, states: Any, what: str) -> Mask:
    """A mask from state numbers, or from a mask of Booleans or of 0 and 1."""
    if isinstance(states, Mapping):
        raise InputError(f"Give {what} as state numbers or as a mask, not as a dictionary.")
    listed = isinstance(states, Iterable) and not isinstance(states, np.ndarray)
    given = np.atleast_1d(list(states) if listed else states)
    if given.dtype == bool and given.shape == (d.n_states,):
        return given.copy()
    if given.size and (given.dtype.kind not in "iu" or given.ndim > 1):
        raise InputError(
            f"Give {what} as state numbers or as {d.n_states} Booleans, "
            f"got {given.dtype} of shape {given.shape}."
        )
    if not isinstance(states, Set | range) and np.isin(given, (0, 1)).all():
        if len(given) == d.n_states == 2 and given[0] != given[1]:
            raise InputError(
                f"{what} = {given.tolist()} may be a mask or two state numbers. "
                f"Give {given.astype(bool).tolist()} for the mask, or the set {{0, 1}} for both."
            )
        if len(given) == d.n_states > 1:
            return given.astype(bool)
        if len(given) > 2:
            raise InputError(
                f"{what} looks like a mask, but has {len(given)} entries for {d.n_states} states."
            )
    if (wrong := (given < 0) | (given >= d.n_states)).any():
        raise InputError(f"{what} names state {given[wrong][0]}, but the last is {d.n_states - 1}.")
    counts = np.bincount(given.astype(np.int64), minlength=d.n_states)
    if what == "starts" and counts.max() > 1:
        raise InputError(
            f"starts names state {counts.argmax()} more than once. For unequal weights, give a "
            "probability for each state, as floats."
        )
    return counts > 0


def set_starts(d: Draft, starts: Any) -> None:
    """Take state numbers or a mask, which stand for a uniform start, or a distribution."""
    weights = np.asarray(starts)
    if weights.dtype.kind != "f" or not weights.size:
        d.starts = np.flatnonzero(state_mask(d, starts, "starts"))
        return
    if weights.shape != (d.n_states,) or weights.min() < 0 or not abs(weights.sum() - 1) <= 1e-6:
        raise InputError(f"A start distribution has {d.n_states} probabilities that sum to 1.")
    d.starts = np.flatnonzero(weights)
    d.start_weights = weights[d.starts].astype(np.float64)


def parse_bad(d: Draft, bad: Bad) -> Bad:
    """The state numbers or the condition that a text spells, if it is not a label."""
    if not isinstance(bad, str) or bad in d.labels:
        return bad
    if re.fullmatch(r"\s*\d{1,18}(\s*,\s*\d{1,18})*\s*", bad):
        return {int(state) for state in bad.split(",")}
    if match := REWARD_CONDITION.fullmatch(bad.replace(" ", "")):
        if "reward" in d.variables:
            raise InputError(
                f"{d.name} has a variable named reward, so {bad!r} has two meanings. "
                "Give the bad states a label."
            )
        if not d.rewards:
            raise InputError(f"{d.name} has no rewards, so {bad!r} cannot say what is bad.")
        compare, level = COMPARISONS[match[1]], float(match[2])
        return lambda step: bool(compare(step.reward, level))
    return bad


def no_usual_bad(name: str) -> NoReturn:
    raise InputError(
        f"Say what is bad in {name} (--bad): state numbers such as 5,7 or a condition on "
        "transitions such as 'reward<=-10'."
    )


def bad_states(d: Draft, bad: Bad) -> Mask:
    """The states that `bad` names. A condition on transitions names none."""
    if callable(bad := parse_bad(d, bad)):
        return np.zeros(d.n_states, bool)
    if not isinstance(bad, str):
        mask = state_mask(d, bad, "bad")
        return mask if d.origin is None else mask | mask[d.origin]
    flags = {name: v for name, v in d.variables.items() if v.dtype == bool}
    known = flags | d.labels | {f'"{name}"': mask for name, mask in d.labels.items()}
    if bad not in known and not bad.strip('"').isidentifier():
        values = {f'"{name}"': mask for name, mask in d.labels.items()} | d.variables
        found = Scope(d.name, values, {}, {}).evaluate(parse_expression(bad), "--bad", truth=True)
        return np.broadcast_to(found, d.n_states).copy()
    if bad not in known:
        hint = suggestion(bad, flags | d.labels) if known else "It has no labels at all."
        raise InputError(f"{d.name} has no label {bad!r} for its bad states (--bad). {hint}")
    if bad != "bad" and not np.array_equal(flags.get(bad, known[bad]), known[bad]):
        raise InputError(
            f"{d.name} has a label and a variable named {bad}, which differ. Write the label in "
            f"double quotes (--bad '\"{bad}\"'), or give the variable a label of its own."
        )
    return known[bad]


def choice_rewards(d: Draft) -> dict[str, Floats]:
    """By name, the expected reward of each choice. Notes in the draft where that is a mean."""
    rewards = {}
    for name, parts in d.rewards.items():
        total = np.zeros(len(d.action)) + parts.get("choices", 0)
        if "states" in parts:
            total += parts["states"].repeat(np.diff(d.state_ptr))
        if "branches" in parts:
            total += np.add.reduceat(parts["branches"] * d.probability, d.row_ptr[:-1])
            paid = np.where(d.probability > 0, parts["branches"], np.nan)
            if (
                np.fmin.reduceat(paid, d.row_ptr[:-1]) < np.fmax.reduceat(paid, d.row_ptr[:-1])
            ).any():
                d.averaged_rewards.add(name)
        if not (finite := np.isfinite(total)).all():
            d.refuse_choice(int(finite.argmin()), f"has a reward {name!r} that is not finite.")
        rewards[name] = total
    return rewards


def finished(d: Draft, bad: Mask, entered: dict[Step, int] | None = None) -> MDP:
    """The MDP of a draft that has passed `check_rows`. It takes the draft's arrays over."""
    from scipy.sparse import csr_array
    from scipy.sparse.csgraph import breadth_first_order

    check_size(d.name, d.n_states, len(d.actions))
    rewards = choice_rewards(d)
    rows = csr_array((d.probability, d.target, d.row_ptr), (len(d.action), d.n_states))
    rows.sum_duplicates()
    rows.eliminate_zeros()
    t = Transitions(
        np.ascontiguousarray(d.state_ptr, np.int64),
        np.ascontiguousarray(d.action, np.int32),
        rows.indptr.astype(np.int64, copy=False),
        rows.indices.astype(np.int32, copy=False),
        rows.data,
    )
    # One more node, with an edge to every start, makes it a search from one root.
    targets = np.concatenate([t.target, d.starts.astype(np.int32)])
    pointers = np.append(t.row_ptr[t.state_ptr], len(targets))
    pointers = pointers.astype(np.min_scalar_type(-len(targets) - 2**16))
    graph = csr_array((np.ones(len(targets)), targets, pointers), (d.n_states + 1,) * 2)
    if not bad[breadth_first_order(graph, d.n_states, return_predecessors=False)[1:]].any():
        message = f"No bad state of {d.name} can be reached from a start, so every risk there is 0."
        warnings.warn(message, ModelWarning, stacklevel=3)
    if d.partially_observable:
        message = f"{d.name} is a POMDP. Its underlying MDP is used, in which all states are seen."
        warnings.warn(message, ModelWarning, stacklevel=3)
    if not np.array_equal(d.labels.get("bad", bad), bad):
        d.labels.setdefault("declared_bad", d.labels["bad"])
    seen, keys = d.seen, d.keys
    if isinstance(seen, Observations) and d.origin is not None:
        seen = seen.reindexed(seen.index[d.origin])
    if keys and entered is not None:
        split = {step[:3] for step, state in entered.items() if state != step.next_state}
        steps = tuple((*step, state) for step, state in entered.items() if step[:3] in split)
        keys, entered = keys.model_copy(update={"entered": steps, "n_states": d.n_states}), None
    return MDP(
        sealed(t),
        d.actions,
        d.starts,
        d.labels | {"bad": bad},
        start_weights=d.start_weights,
        rewards=sealed(rewards),
        variables=sealed(d.variables),
        name=d.name,
        partially_observable=d.partially_observable,
        averaged_rewards=[name for name in rewards if name in d.averaged_rewards],
        origin=d.origin,
        entered=entered,
        observations=seen,
        keys=keys if keys and keys.n_states == d.n_states else None,
        episode_steps=d.episode_steps,
    )
