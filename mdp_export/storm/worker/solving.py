"""Model checking, on a model that arrives as arrays."""

from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from fractions import Fraction
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import stormpy

PRECISION = "1/1000000000"
WIDEST, NEGLIGIBLE = 1e-7, 1e-20


def _load(folder: Path) -> Any:
    options = stormpy.io.UmbImportOptions()
    options.build_state_valuations = options.build_choice_labeling = False
    model = stormpy.build_model_from_umb(str(folder / "model.umb"), options=options)
    (folder / "model.umb").unlink()
    return model


def _check(model: Any, formula: str, environment: Any) -> Any:
    return stormpy.model_checking(model, stormpy.parse_property(formula), environment=environment)


def bounded(folder: str, direction: str, steps: list[int]) -> None:
    """Save as `i.npy` the expectation of `final.npy` after `steps[i]` steps of `model.umb`.

    `steps` rise, and each query carries on from the one before. With an absorbing target as
    `final`, that equals `F<=k`, for which Storm would spend most of its time on a graph search.
    """
    here = Path(folder)
    model, values = _load(here), np.load(here / "final.npy").tolist()
    for index, (done, step) in enumerate(pairwise([0, *steps])):
        model.add_reward_model(f"v{index}", stormpy.models.SparseRewardModel[float](values, None))
        formula = f'R{{"v{index}"}}{direction}=? [I={step - done}]'
        values = _check(model, formula, stormpy.environments.sound()).get_value_vector()
        np.save(here / f"{index}.npy", values)


def unbounded(folder: str, direction: str, passes: int, seconds: float) -> str:
    """Save as `0.npy` the probability of ever reaching the target, if it is found in time."""
    return _ever(
        folder, _load(Path(folder)), direction, _sound_methods(passes, not direction), seconds
    )


def _ever(folder: str, model: Any, direction: str, methods: Iterable[Any], seconds: float) -> str:
    """Try each method in turn, and answer after `seconds` in any case.

    Optimistic iteration can loop past its limit on passes, and nothing predicts how long fractions
    grow. Storm cannot be interrupted, so an "unfinished" check is left to end with the process.
    """

    def first_result() -> Any:
        for environment in methods:
            with suppress(RuntimeError):  # rounding can leave Storm a state without choices
                result = _check(model, f'P{direction}=? [F "target"]', environment)
                if model.is_exact or _finished(result):
                    return result
        return None

    try:
        result = ThreadPoolExecutor(1).submit(first_result).result(seconds)
    except TimeoutError:
        return "unfinished"
    if result is not None:
        np.save(Path(folder, "0.npy"), np.fromiter(map(float, result.get_value_vector()), float))
    return "finished"


def _finished(result: Any) -> bool:
    """Whether Storm says that it has converged. Out of passes, it gives wide bounds or none."""
    if not (result.has_lower_bounds() and result.has_upper_bounds()):
        return False
    lower = np.array(result.get_lower_bound_vector())
    return bool((result.get_upper_bound_vector() - lower <= WIDEST * lower + NEGLIGIBLE).all())


def _sound_methods(passes: int, chain: bool) -> Iterator[Any]:
    """Two methods, briefly and then at length, since each stalls where the other does not.

    Rounding can keep optimistic iteration from ever confirming its guess. Interval iteration
    crawls where an agent can dawdle.
    """
    kinds = stormpy.environments
    for limit in (500, passes):
        for interval in (chain, not chain):
            environment = kinds.sound()
            solvers = environment.solver()
            if interval:
                solvers.set_linear_equation_solver_type(kinds.EquationSolverType.NATIVE)
                solvers.native().method = kinds.NativeLinearEquationSolverMethod.INTERVAL_ITERATION
                solvers.min_max().method = kinds.MinMaxMethod.INTERVAL_ITERATION
            for solver in (solvers.min_max(), solvers.native()):
                solver.precision = stormpy.Rational(PRECISION)
                solver.relative_termination_criterion = True
                solver.maximal_number_of_iterations = limit
            yield environment


def rational(folder: str, direction: str, seconds: float) -> str:
    """As `unbounded`, in rational arithmetic, for the rows in `model.npz`."""
    with np.load(Path(folder, "model.npz")) as arrays:
        model = _rational_model(**{name: array.tolist() for name, array in arrays.items()})
    return _ever(folder, model, direction, [stormpy.environments.exact()], seconds)


def _rational_model(
    state_ptr: list[int],
    row_ptr: list[int],
    target: list[int],
    probability: list[float],
    goal: list[int],
) -> Any:
    """The model in which each row's doubles are divided by their exact sum."""
    number, size = stormpy.Rational, len(state_ptr) - 1
    builder = stormpy.datastructures.SparseMatrixBuilder[number](
        len(row_ptr) - 1, size, len(target), has_custom_row_grouping=True, row_groups=size
    )
    for first, last in pairwise(state_ptr):
        builder.new_row_group(first)
        for choice in range(first, last):
            entries = range(row_ptr[choice], row_ptr[choice + 1])
            total = sum(Fraction(probability[entry]) for entry in entries)
            for entry in entries:
                share = number(Fraction(probability[entry]) / total)
                builder.add_next_value(choice, target[entry], share)
    labels = stormpy.models.StateLabeling(size)
    for name, states in (("init", [0]), ("target", goal)):
        labels.add_label(name)
        labels.set_states(name, stormpy.datastructures.BitVector(size, states))
    parts = stormpy.models.SparseModelComponents[number](builder.build(), labels)
    return stormpy.models.SparseMdp[number](parts)
