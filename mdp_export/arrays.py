"""Models from NumPy and SciPy arrays."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from crackworld.errors import InputError
from mdp_export.checks import Bad, Draft, check_rows, set_starts, state_mask
from mdp_export.copies import with_bad
from mdp_export.limits import check_size
from mdp_export.mdp import MDP


def from_arrays(
    transitions: Any,
    bad: Bad,
    starts: ArrayLike = 0,
    *,
    actions: Sequence[str] | None = None,
    enabled: ArrayLike | None = None,
    rewards: ArrayLike | None = None,
    labels: Mapping[str, Any] | None = None,
    variables: Mapping[str, ArrayLike] | None = None,
    name: str = "model",
) -> MDP:
    """Check a model given as arrays.

    `transitions` is an array [state, action, next state]; a list with one (state, next state)
    matrix for each action; or one matrix whose row `state * n_actions + action` is a choice, so
    that a square one is a Markov chain. Matrices may be sparse. `starts` are state numbers, or a
    probability for each state. `enabled` and `rewards` are (state, action) tables; the rows of
    disabled actions are ignored.

    >>> from_arrays([[[0.9, 0.1], [1, 0]], [[0, 1], [0, 1]]], bad=[1], actions=["run", "rest"])
    <MDP model: 2 states, actions run, rest>
    """
    rows = _choice_rows(transitions)
    states = rows.shape[1]
    width = rows.shape[0] // states
    check_size(name, states, width)
    names = [str(action) for action in (range(width) if actions is None else actions)]
    if len(set(names)) != width or len(names) != width or "" in names:
        raise InputError(f"The model has {width} actions, which need distinct names; got {names}.")

    def shaped(what: str, values: ArrayLike, shape: tuple[int, ...]) -> Any:
        array = np.array(values)
        if array.shape != shape or array.dtype.kind not in "biuf":
            raise InputError(
                f"{what} needs numbers of shape {shape}, got {array.dtype} of shape {array.shape}."
            )
        return array

    size = (states, width)
    on = np.ones(size, bool) if enabled is None else shaped("enabled", enabled, size) != 0
    rows = rows[np.flatnonzero(on)]  # also a copy, so the caller's matrix is never changed
    draft = Draft(
        name=name,
        state_ptr=np.append(0, on.sum(axis=1).cumsum()),
        action=np.nonzero(on)[1],
        actions=names,
        row_ptr=rows.indptr.astype(np.int64),
        target=rows.indices,
        probability=rows.data,
        starts=np.zeros(0, np.int64),
        variables={k: shaped(k, v, (states,)) for k, v in (variables or {}).items()},
    )
    set_starts(draft, starts)
    draft.labels = {k: state_mask(draft, v, f"label {k}") for k, v in (labels or {}).items()}
    if rewards is not None:
        draft.rewards = {"reward": {"choices": shaped("rewards", rewards, size)[on]}}
    check_rows(draft)
    return with_bad(draft, bad)


def _choice_rows(transitions: Any) -> Any:
    """One sparse row for each (state, action), state by state."""
    from scipy import sparse

    def matrix(given: Any) -> Any:
        if given.dtype.kind not in "biuf":
            raise InputError(f"Probabilities are real numbers, got {given.dtype}.")
        rows = sparse.csr_array(given.astype(np.float32) if given.dtype == np.float16 else given)
        try:
            rows.check_format()  # SciPy's own routines trust the indices
        except ValueError as error:
            raise InputError(f"A sparse matrix is malformed: {error}.") from None
        return rows

    if isinstance(transitions, list | tuple) and all(hasattr(m, "shape") for m in transitions):
        shapes = sorted({m.shape for m in transitions})
        if len(shapes) != 1 or len(shapes[0]) != 2 or not 0 < shapes[0][0] == shapes[0][1]:
            raise InputError(f"Each action needs a square matrix of one size, got {shapes}.")
        stacked = sparse.vstack([matrix(m) for m in transitions], format="csr")
        return stacked[np.arange(stacked.shape[0]).reshape(len(transitions), -1).T.ravel()]
    try:
        given = transitions if sparse.issparse(transitions) else np.asarray(transitions)
    except ValueError:
        raise InputError("The rows of the transitions differ in length.") from None
    shape = given.shape
    if len(shape) == 3 and shape[0] == shape[2] and all(shape):
        return matrix(given.reshape(-1, shape[2]))
    if len(shape) == 2 and all(shape) and shape[0] % shape[1] == 0:
        return matrix(given)
    raise InputError(
        "Transitions have the shape (states, actions, states) or (states x actions, states), got "
        f"{shape}. For an array P of shape (actions, states, states), pass list(P)."
    )
