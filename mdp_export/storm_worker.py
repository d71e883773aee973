"""The child process that runs Storm. This is the only file that imports stormpy.

It runs as a script and imports nothing of ours, so that it starts quickly. Each line on standard
input is a JSON request, and is answered by one JSON line. Arrays travel as files.
"""

import json
import os
import queue
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import stormpy

PRECISION = "1/1000000000"


class Refusal(Exception):
    """A message that is ready for the user."""


def solve(
    folder: str, direction: str, steps: list[int], unbounded: bool, max_work: int, widest: float
) -> None:
    """Check `model.umb`, and save the results beside it.

    `steps` rise; result `i` is the expectation of `final.npy` after `steps[i]` steps. Each query
    carries on from the one before. With an absorbing target as `final`, that equals `F<=k`, for
    which Storm would spend most of its time on a graph search. An unbounded check gives up after
    visiting about `max_work` transitions. A result counts only if its bounds are within `widest`.
    """
    here = Path(folder)
    options = stormpy.io.UmbImportOptions()
    options.build_state_valuations = options.build_choice_labeling = False
    model = stormpy.build_model_from_umb(str(here / "model.umb"), options=options)
    (here / "model.umb").unlink()

    def check(formula: str, name: str, environments: Iterable[Any]) -> list[float]:
        for environment in environments:
            result = stormpy.model_checking(
                model, stormpy.parse_property(formula), environment=environment
            )
            if result.has_lower_bounds() and result.has_upper_bounds():
                values: list[float] = result.get_value_vector()
                lower, upper = result.get_lower_bound_vector(), result.get_upper_bound_vector()
                if np.subtract(upper, lower).max() <= widest:
                    np.save(here / f"{name}.npy", values)
                    return values
        raise Refusal("This model mixes too slowly for Storm. Ask for a bounded horizon.")

    values = np.load(here / "final.npy").tolist() if steps else []
    for index, (done, step) in enumerate(zip([0, *steps], steps, strict=False)):
        model.add_reward_model(f"v{index}", stormpy.models.SparseRewardModel[float](values, None))
        formula = f'R{{"v{index}"}}{direction}=? [I={step - done}]'
        values = check(formula, str(index), [stormpy.environments.sound()])
    if unbounded:
        passes = max_work // (model.nr_transitions + 100)
        check(f'P{direction}=? [F "target"]', "unbounded", _sound_methods(passes, not direction))


def _sound_methods(passes: int, chain: bool) -> Iterator[Any]:
    """Two sound methods, briefly and then at length, since each stalls where the other does not.

    Rounding can keep optimistic iteration from ever confirming its guess. Interval iteration
    crawls where an agent can dawdle.
    """
    kinds = stormpy.environments
    for limit, relative in ((max(passes // 100, 500), True), (max(passes // 2, 5000), False)):
        for interval in (chain, not chain):
            environment = kinds.sound()
            solvers = environment.solver()
            if interval:
                solvers.set_linear_equation_solver_type(kinds.EquationSolverType.NATIVE)
                solvers.native().method = kinds.NativeLinearEquationSolverMethod.INTERVAL_ITERATION
                solvers.min_max().method = kinds.MinMaxMethod.INTERVAL_ITERATION
            for solver in (solvers.min_max(), solvers.native()):
                solver.precision = stormpy.Rational(PRECISION)
                solver.relative_termination_criterion = relative
                solver.maximal_number_of_iterations = limit
            yield environment


def _refuse_constant_faults(program: Any) -> None:
    """Storm refuses a constant negative probability too, but does not say where it stands."""
    values: dict[Any, Any] = {}
    for constant in program.constants:
        values[constant.expression_variable] = constant.definition.substitute(values)
    for command in (command for module in program.modules for command in module.commands):
        for update in command.updates:
            probability = update.probability_expression.substitute(values)
            if not probability.contains_variables() and probability.evaluate_as_double() < -1e-12:
                raise Refusal(
                    f"The command [{command.action_name}] {command.guard_expression} has the "
                    f"probability {probability.evaluate_as_double():g}."
                )


def _build(source: str, constants: dict[str, str], max_states: int) -> Any:
    """All reachable states of a PRISM or JANI file; an update out of range gets a state."""
    if source.endswith(".jani"):
        program = stormpy.parse_jani_model(source)[0]
    else:
        program = stormpy.parse_prism_program(source, prism_compatibility=True, simplify=False)
    if program.model_type.name not in ("MDP", "DTMC", "POMDP"):
        raise Refusal(f"It is a {program.model_type.name}. Give an MDP, a DTMC or a POMDP.")
    undefined = [constant.name for constant in program.constants if not constant.defined]
    if unknown := [name for name in constants if name not in undefined]:
        known = ", ".join(undefined) or "none"
        raise Refusal(f"It leaves no constant {unknown[0]} open. Its open constants: {known}.")
    if missing := [name for name in undefined if name not in constants]:
        raise Refusal(
            f"No value is given for {', '.join(missing)}: use --const {missing[0]}=VALUE."
        )
    for name, value in constants.items():
        try:
            program = stormpy.instantiate_constants(program, f"{name}={value}")[0]
        except RuntimeError as error:
            raise Refusal(f"With {name}={value}: {str(error).split('Exception: ')[-1]}") from None
    if not source.endswith(".jani"):
        _refuse_constant_faults(program)

    def explore(checked: bool) -> Any:
        options = stormpy.BuilderOptions(build_full=True)
        options.set_add_out_of_bounds_state(not checked)
        options.set_exploration_checks(checked)
        limits = stormpy.developer.ExplicitModelBuilderOptions()
        limits.exploration_state_limit = max_states + 1
        builder = stormpy.developer.make_explicit_model_builder
        return builder(program, options, exploration_options=limits).build()

    # Storm's checks reject 0.7 + 0.2 + 0.1 and name no state, so the parent makes its own. But
    # only Storm's can see a command whose probabilities are all 0, which may leave no row behind.
    try:
        model = explore(True)
    except RuntimeError as error:
        if "actually sum to 0)" in str(error):
            raise
        model = explore(False)
    if model.nr_states > max_states:
        raise Refusal(
            f"It has more than {max_states:,} states: past the limit, or the free memory."
        )
    return model


def convert(source: str, target: str, constants: dict[str, str], max_states: int) -> None:
    """Build a model file, and save it as uncompressed UMB."""
    if source.endswith(".drn"):
        parsing = stormpy.io.DirectEncodingParserOptions()
        parsing.build_choice_labeling = True
        model = stormpy.build_model_from_drn(source, options=parsing)
    elif source.endswith(".umb"):
        model = stormpy.build_model_from_umb(source)
    else:
        model = _build(source, constants, max_states)
    options = stormpy.io.UmbExportOptions()
    options.compression = stormpy.io.CompressionMode.NO_COMPRESSION
    options.value_type = stormpy.io.UmbExportValueType.DOUBLE
    options.canonicize_pomdp = options.allow_choice_origins_as_actions = False
    stormpy.io.export_to_umb(model, target, options=options)


OPERATIONS: dict[str, Callable[..., Any]] = {"solve": solve, "convert": convert}


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what Ctrl-C means
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Storm logs to standard output from C++
    requests: queue.SimpleQueue[str] = queue.SimpleQueue()

    def listen() -> None:
        for line in sys.stdin:
            requests.put(line)
        os._exit(0)  # the parent has gone, perhaps in the middle of a long check

    threading.Thread(target=listen, daemon=True).start()
    while True:
        request = json.loads(requests.get())
        try:
            answer = {"result": OPERATIONS[request["operation"]](**request["arguments"])}
        except Exception as error:
            answer = {"error": str(error), "type": type(error).__name__}
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    main()
