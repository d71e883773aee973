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
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import stormpy

PRECISION = "1/100000000"


def solve(folder: str, direction: str, steps: list[int], unbounded: bool) -> None:
    """Check `model.umb`, and save the results beside it.

    `steps` rise; result `i` is the expectation of `final.npy` after `steps[i]` steps. Each query
    carries on from the one before. With an absorbing target as `final`, that equals `F<=k`, for
    which Storm would spend most of its time on a graph search.
    """
    here = Path(folder)
    options = stormpy.io.UmbImportOptions()
    options.build_state_valuations = options.build_choice_labeling = False
    model = stormpy.build_model_from_umb(str(here / "model.umb"), options=options)
    (here / "model.umb").unlink()

    environment = stormpy.environments.sound()
    for solver in (environment.solver().min_max(), environment.solver().native()):
        solver.precision = stormpy.Rational(PRECISION)

    def check(formula: str, name: str) -> list[float]:
        result = stormpy.model_checking(
            model, stormpy.parse_property(formula), environment=environment
        )
        if not (result.has_lower_bounds() and result.has_upper_bounds()):
            raise RuntimeError(f"no bounds for {formula}, so it did not converge")
        values: list[float] = result.get_value_vector()
        rows = (values, result.get_lower_bound_vector(), result.get_upper_bound_vector())
        np.save(here / f"{name}.npy", np.array(rows))
        return values

    values = np.load(here / "final.npy").tolist() if steps else []
    for index, (done, step) in enumerate(zip([0, *steps], steps, strict=False)):
        model.add_reward_model(f"v{index}", stormpy.models.SparseRewardModel[float](values, None))
        values = check(f'R{{"v{index}"}}{direction}=? [I={step - done}]', str(index))
    if unbounded:
        check(f'P{direction}=? [F "target"]', "unbounded")


OPERATIONS: dict[str, Callable[..., Any]] = {"solve": solve}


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
