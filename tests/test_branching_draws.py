"""The generator that takes every branch of a draw, against NumPy's own."""

from collections import Counter, defaultdict

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mdp_export.importing.simulators.draws import BranchingGenerator

pytestmark = pytest.mark.filterwarnings("ignore::mdp_export.ModelWarning")


def chances(draw):
    draws, found = BranchingGenerator(), defaultdict(float)
    for outcome, chance in draws.branches(lambda: draw(draws)):
        found[str(np.asarray(outcome).tolist())] += chance
    return found


def shuffled(rng):
    items = ["a", "b", "a"]
    rng.shuffle(items)
    return items


def twice_compared(rng):
    u = rng.uniform(2, 6)
    return [u < 5, u >= 3, 2.5 < u <= 4]


@pytest.mark.parametrize(
    "draw",
    [
        shuffled,
        twice_compared,
        lambda rng: rng.integers(3),
        lambda rng: rng.integers([0, 5], [1, 7], endpoint=True),
        lambda rng: rng.choice([7, 7, 8], 2),
        lambda rng: rng.choice(3, 2, replace=False, p=[0.6, 0.3, 0.1]),
        lambda rng: rng.choice([[1, 2], [3, 4]], axis=1, p=[0.2, 0.8]),
        lambda rng: rng.permutation(np.eye(3, dtype=int)),
        lambda rng: rng.binomial(3, 0.3),
        lambda rng: rng.random(2) < [0.2, 0.7],
        lambda rng: np.searchsorted([0.1, 0.5, 1], rng.random()),
    ],
)
def test_draws_branch_as_numpy_samples(draw):
    exact, rng, n = chances(draw), np.random.default_rng(0), 2000
    counts = Counter(str(np.asarray(draw(rng)).tolist()) for _ in range(n))
    assert counts.keys() == exact.keys() and sum(exact.values()) == pytest.approx(1, abs=1e-15)
    for outcome, p in exact.items():
        assert abs(counts[outcome] / n - p) < 4 * np.sqrt(p * (1 - p) / n)


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 9), min_size=1, max_size=40).filter(any))
def test_a_cumulative_sum_gives_its_weights_and_no_other_outcome(weights):
    p = np.array(weights) / sum(weights)
    found = chances(lambda rng: np.argmax(np.cumsum(p) > rng.random()))
    assert found == pytest.approx({str(i): p[i] for i in np.flatnonzero(p)}, abs=1e-14)
