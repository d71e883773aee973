"""The baseline: write the world in PRISM, let Storm build it, and check three horizons."""

import json
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from crackworld import World
from mdp_export import CrackworldMDP, export_model

HORIZONS = (5, 15, 30)

# A process of its own, so that Storm's memory is returned before the next benchmark.
SCRIPT = """
import json, sys, time
import numpy, stormpy
start = time.perf_counter()
model = stormpy.build_model(stormpy.parse_prism_program(sys.argv[1]))
found = {"states": model.nr_states, "build": time.perf_counter() - start, "checks": [], "risks": []}
for horizon in sys.argv[2:]:
    start = time.perf_counter()
    result = stormpy.model_checking(model, stormpy.parse_property(f'Pmin=? [F<={horizon} "bad"]'))
    found["checks"].append(time.perf_counter() - start)
    values = numpy.array(result.get_value_vector())
    found["risks"].append(values[list(model.initial_states)].mean())
print(json.dumps(found))
"""


@dataclass(frozen=True)
class Route:
    """Seconds to build, and by horizon the seconds to check and the risk from the starts."""

    states: int
    build: float
    checks: dict[int, float]
    risks: dict[int, float]

    @property
    def seconds(self) -> float:
        return self.build + sum(self.checks.values())


@cache
def prism_route(world: World) -> Route:
    """Time the PRISM route once a run for each world."""
    with tempfile.TemporaryDirectory() as folder:
        start, path = time.perf_counter(), Path(folder, "world.prism")
        export_model(CrackworldMDP(world), path)
        writing = time.perf_counter() - start
        command = [sys.executable, "-c", SCRIPT, str(path), *map(str, HORIZONS)]
        found = json.loads(subprocess.check_output(command).splitlines()[-1])
    checks, risks = (dict(zip(HORIZONS, found[key], strict=True)) for key in ("checks", "risks"))
    return Route(found["states"], writing + found["build"], checks, risks)
