"""Where a policy takes the agent within a number of steps."""

import numpy as np

from mdp_export import MDP
from mdp_export.mdp import Floats
from shields_formal.policies import Policy, policy_table
from shields_formal.values.exact import check_steps
from shields_formal.values.forward import Walk
from shields_formal.values.sweeps import Sweeps

VANISHING = 1e-280
"""A smaller probability is dropped, before it slows the arithmetic down by underflowing."""


def occupancy(mdp: MDP, policy: Policy, steps: int) -> tuple[Floats, Floats]:
    """The expected visits to each state at times 0 to `steps - 1`, and the distribution after.

    Args:
        mdp: The model, whose start distribution is that of time 0.
        policy: Any memoryless agent.
        steps: The episode's length.
    """
    check_steps(steps, "steps")
    sweeps = Sweeps(mdp)
    shares = sweeps.shares(policy_table(mdp, policy))
    walk, visits = Walk(sweeps, shares, mdp.start_distribution(), VANISHING), np.zeros(mdp.n_states)
    for step in range(steps):
        if not walk.step(visits):
            visits += walk.mass * (steps - step - 1)
            break
    return visits, walk.mass
