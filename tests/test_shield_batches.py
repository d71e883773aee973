"""Batches on a model so large that the step kernel fetches ahead."""

import numpy as np
import pytest

from crackworld import InputError
from mdp_export import load_task
from shields_formal import make_shield, policy_table
from shields_formal.catalogue import options_for
from shields_formal.runtime.prefetch import LARGE

EPISODES = 40


@pytest.fixture(scope="module")
def mdp():
    mdp = load_task("default", settings={"width": 5, "height": 5})
    assert len(mdp.transitions.target) >= LARGE
    return mdp


@pytest.mark.parametrize("kind", ["optimistic", "pessimistic", "online", "budget"])
def test_a_batch_goes_as_its_episodes_do_alone(mdp, kind):
    shield = make_shield(mdp, kind, 0.5, **options_for(kind, steps=4))
    t, uniform, rng = mdp.transitions, policy_table(mdp, "uniform"), np.random.default_rng(0)
    states = rng.choice(mdp.starts, EPISODES)
    batch, runs = shield.batch(states), [shield.start(state) for state in states]
    for _ in range(6):
        played, _ = batch.query(uniform[states])
        alone = [run.query(uniform[run.state])[0] for run in runs]
        assert np.array_equal(played, alone)
        actions = (played * rng.random(played.shape)).argmax(axis=1)
        choices = mdp.table(np.arange(len(t.action)))[states, actions].astype(int)
        states = t.target[rng.integers(t.row_ptr[choices], t.row_ptr[choices + 1])]
        for wild in (-(2**62), 2**62):
            with pytest.raises(InputError, match="Actions go from"):
                batch.advance(np.full(EPISODES, wild), states)
            with pytest.raises(InputError, match="unknown state"):
                batch.advance(actions, np.full(EPISODES, wild))
        batch.advance(actions, states)
        for run, action, state in zip(runs, actions, states, strict=True):
            run.advance(action, state)
