"""The lattice of shields, against sets of deterministic policies."""

from itertools import product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from shield_oracle import (
    as_pair,
    build,
    deterministic_policies,
    fork,
    measure,
    passed_pairs,
    random_agent,
    random_model,
    single_actions,
    worst_risk,
)

from crackworld import InputError
from shields_formal import (
    allows,
    allows_within,
    at_most_as_permissive,
    from_table,
    join,
    make_shield,
    meet,
    safe_extension,
    shield_from_pairs,
    shield_value,
    transform,
)

FORK = fork()
LEFT, RIGHT = (as_pair(FORK, (0, 0, state), 1) for state in (1, 2))
seeded = settings(derandomize=True, deadline=None, max_examples=30)


def same(first, second):
    return at_most_as_permissive(first, second) and at_most_as_permissive(second, first)


def three_shields(seed):
    model, rng = random_model(seed % 8, cyclic=False), np.random.default_rng(seed)
    policies = deterministic_policies(model)
    every = sorted(frozenset().union(*(pairs for _, pairs in policies)))
    chosen = [[every[i] for i in rng.choice(len(every), rng.integers(8))] for _ in range(3)]
    shields = [shield_from_pairs(model.mdp, [as_pair(model, *p) for p in c]) for c in chosen]
    return model, policies, every, chosen, shields


@seeded
@given(st.integers(0, 10_000))
def test_operations_are_those_on_sets_of_choices(seed):
    model, policies, every, chosen, (a, b, _) = three_shields(seed)
    classical = {(path, action) for path, action in every if model.safe[path[-1], action]}

    def allowed(listed):
        ways = {(path[:k], path[k]) for path, _ in listed for k in range(1, len(path), 2)}
        pairs = classical | ways | set(listed)
        return {
            (path, action)
            for path, action in pairs
            if all((path[:k], path[k]) in pairs for k in range(1, len(path), 2))
        }

    ours, theirs = allowed(chosen[0]), allowed(chosen[1])
    for shield, pairs in [
        (a, ours), (join(a, b), allowed(chosen[0] + chosen[1])), (meet(a, b), ours & theirs),
    ]:  # fmt: skip
        assert passed_pairs(model, shield, every) == pairs
        value = max(risk for risk, needed in policies if needed <= pairs)
        assert shield_value(shield) == pytest.approx(value, abs=1e-12)
    assert at_most_as_permissive(a, b) == (ours <= theirs)


@seeded
@given(st.integers(0, 10_000))
def test_lattice_laws(seed):
    model, *_, (a, b, c) = three_shields(seed)
    bottom = make_shield(model.mdp)
    for one, other in ((join, meet), (meet, join)):
        assert same(one(a, a), a)
        assert same(one(a, b), one(b, a))
        assert same(one(one(a, b), c), one(a, one(b, c)))
        assert same(one(a, other(a, b)), a)
    assert same(join(a, bottom), a)
    assert same(meet(a, bottom), bottom)
    assert at_most_as_permissive(meet(a, b), a)
    assert at_most_as_permissive(a, join(a, b))
    assert at_most_as_permissive(a, b) == same(join(a, b), b)


@pytest.mark.parametrize("seed", range(8))
def test_construction_is_a_fold_of_safe_extensions(seed):
    model, _, every, *_ = three_shields(seed)
    risk, folded = model.risk_at(0.37), make_shield(model.mdp)
    pairs = [as_pair(model, *every[i]) for i in np.random.default_rng(seed).permutation(len(every))]
    for pair in pairs:
        folded = safe_extension(folded, shield_from_pairs(model.mdp, [pair]), risk)
    assert same(folded, shield_from_pairs(model.mdp, pairs, risk))
    assert worst_risk(model, folded, single_actions, 4) <= risk + 1e-12


def test_no_shield_is_both_safe_and_permissive():
    left, right = (shield_from_pairs(FORK.mdp, [pair], 0.5) for pair in (LEFT, RIGHT))
    both = join(left, right)
    assert [shield_value(s) for s in (meet(left, right), left, right, both)] == [0, 0.5, 0.5, 1]
    assert (left.guarantee, meet(left, right).guarantee, both.guarantee) == ("safe", "safe", "none")
    assert not at_most_as_permissive(left, right)
    assert not at_most_as_permissive(right, left)
    assert safe_extension(left, right, 0.5) is left
    assert safe_extension(right, left, 0.5) is right
    assert same(safe_extension(left, right, 1), both)
    for first, second in product((0, 1), repeat=2):
        policy = np.array([0, first, second, 0, 0])
        assert [allows(s, policy) for s in (left, right, both)] == [not second, not first, True]


def test_the_transformer_gives_a_policy_that_the_shield_allows():
    shield = shield_from_pairs(FORK.mdp, [LEFT], 0.5)
    reckless = from_table(shield, np.array([0, 1, 1, 0, 0]))
    tamed = transform(shield, reckless)
    assert [tamed(history).tolist() for history, _ in (LEFT, RIGHT)] == [[0, 1], [1, 0]]
    assert allows_within(shield, reckless, 1)
    assert not allows_within(shield, reckless, 2)
    assert allows_within(shield, tamed, 10)
    with pytest.raises(InputError, match="blocks the distribution at step 1"):
        tamed((*RIGHT[0], RIGHT[1], 1, 4))


@pytest.mark.parametrize("kind", ["classical", "delta-plus", "offline", "online", "memoryless"])
def test_a_policy_is_allowed_if_no_history_blocks_it(kind):
    verdicts = set()
    for seed in range(8):
        model = random_model(seed, cyclic=False)
        shield = build(model, kind, model.risk_at(0.7), steps=4)
        careful = model.safe / model.safe.sum(axis=1, keepdims=True)
        for table in (model.uniform, careful, random_agent(model, seed)):
            expected = measure(model, shield, table, 4, False)["blocked"] == 0
            assert allows(shield, table) == expected
            assert allows_within(shield, from_table(shield, table), 4) == expected
            verdicts.add(expected)
    assert verdicts == {True, False}


def test_what_is_outside_the_lattice_is_refused():
    classical, budget = make_shield(FORK.mdp), make_shield(FORK.mdp, "budget", 0.5)
    with pytest.raises(InputError, match="not budget"):
        join(classical, budget)
    with pytest.raises(InputError, match="different models"):
        meet(classical, make_shield(random_model(0).mdp))
    with pytest.raises(InputError, match="allows_within"):
        allows(budget, "uniform")
    with pytest.raises(InputError, match="got 2 items"):
        shield_from_pairs(FORK.mdp, [((0, 1), [1, 0])])
