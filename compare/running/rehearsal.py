"""A first report's kernels are compiled on two cores.

Numba compiles one kernel at a time in a process, and Python can do little else meanwhile. So a
child process makes formal shields for a tiny world, which leaves their kernels in the disk cache
while the report is still training. The report never waits for it: what is missing, it compiles.
"""

import os
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import numpy as np

from compare.calibrate.posterior import Flow
from compare.running.shield import build_shield
from crackworld import Map, make_world
from crackworld.support.jit import thread_count
from crackworld.support.kernel_cache import before_compiling
from mdp_export import CrackworldMDP
from mdp_export.derived import induced_chain
from shields_formal import evaluate, least_risk
from shields_formal.values.sweeps import Sweeps

MAP = Map(("csm", "mmg"))
SETTINGS = {"step_drain": 0.2, "delta_damage_mud": 0.25}
RISK, STEPS = 0.5, 10


@contextmanager
def compiling_ahead() -> Iterator[None]:
    """Rehearse in a child, once the block has to compile a kernel and if there is a spare core."""
    with ExitStack() as stack:

        def start() -> None:
            env = {"PYTHONPATH": os.pathsep.join(map(str, sys.path)), "NUMBA_NUM_THREADS": "1"}
            quiet = subprocess.DEVNULL
            with suppress(OSError):
                child = subprocess.Popen(
                    [sys.executable, "-P", "-m", __name__], env=os.environ | env,
                    stdin=subprocess.PIPE, stdout=quiet, stderr=quiet,
                )  # fmt: skip
                stack.callback(stack.enter_context(child).kill)

        if thread_count() > 1:
            stack.enter_context(before_compiling(start))
        yield


def rehearse() -> None:
    """Call the formal kernels with the types that a report gives them.

    The report needs the least risk first. The rest go in the reverse of its order, so that the two
    processes do not compile the same kernels side by side.
    """
    mdp = CrackworldMDP(make_world("default", MAP, **SETTINGS))
    agent = np.full((mdp.n_states, mdp.n_actions), 1 / mdp.n_actions)
    Sweeps(mdp).q(least_risk(mdp).values)
    Flow(mdp, agent, STEPS)
    induced_chain(mdp.transitions, agent, mdp.starts, mdp.bad)
    for kind in ("tailored", "memoryless", "offline"):
        shield = build_shield(mdp, kind, RISK, agent, STEPS, engine="sweep")
    evaluate(shield, agent, STEPS, proposals="action", engine="sweep", simulate=False)


def _end_with_parent() -> None:
    os.read(0, 1)
    os._exit(0)


if __name__ == "__main__":
    threading.Thread(target=_end_with_parent, daemon=True).start()
    rehearse()
