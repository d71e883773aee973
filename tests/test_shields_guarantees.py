"""Every stated guarantee, against brute force over history-dependent agents."""

import warnings
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from shield_oracle import (
    Model,
    as_pair,
    build,
    deterministic_policies,
    fork,
    measure,
    model_of,
    passed_pairs,
    random_agent,
    random_model,
    single_actions,
    with_mixtures,
    worst_risk,
)

from mdp_export import ModelWarning
from shields_formal import (
    KINDS,
    evaluate,
    greatest_risk,
    least_risk,
    make_shield,
    shield_from_pairs,
    shield_value,
)

SAFE = ("classical", "pessimistic", "online", "offline", "memoryless", "budget", "tailored")
ROUNDING = 1e-9


def most_risk(model, shield):
    return max(
        worst_risk(model, shield, single_actions, 4), worst_risk(model, shield, with_mixtures, 3)
    )


def test_the_kinds_checked_here_are_all_that_claim_safety():
    claims = {kind: build(fork(), kind, 0.5).guarantee for kind in KINDS}
    assert {kind for kind in KINDS if claims[kind] == "safe"} == set(SAFE)
    assert {kind for kind in KINDS if claims[kind] == "permissive"} == {"optimistic"}


@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.integers(0, 10_000))
def test_least_and_greatest_risk_are_those_of_the_extreme_policies(seed):
    model = random_model(seed)
    assert least_risk(model.mdp).values == pytest.approx(model.least, abs=1e-12)
    assert greatest_risk(model.mdp) == pytest.approx(model.risks.max(axis=0), abs=1e-11)
    assert (least_risk(model.mdp).safe == model.safe).all()


@pytest.mark.parametrize("cyclic", [False, True])
@pytest.mark.parametrize("kind", SAFE)
def test_no_agent_exceeds_the_bound_of_a_safe_shield(kind, cyclic):
    spent = []
    for seed in range(8):
        model, share = random_model(seed, cyclic), (0.1, 0.4, 0.8)[seed % 3]
        risk, low = model.risk_at(share), model.risk_at(0)
        shield = build(model, kind, risk, proposals="action" if seed % 3 == 1 else "distribution")
        spent.append((most_risk(model, shield) - low) / (risk - low))
    assert max(spent) <= 1 + ROUNDING
    assert max(spent) > 0.5 or kind == "classical", "the agents never came near the bound"


@pytest.mark.parametrize("kind", SAFE)
@pytest.mark.parametrize("seed", [2, 3, 5, 6])
def test_at_the_least_risk_nothing_is_given_away(kind, seed):
    model = random_model(seed)
    shield = build(model, kind, model.risk_at(0))
    assert worst_risk(model, shield, with_mixtures, 3) <= model.risk_at(0) * (1 + ROUNDING)


def test_the_same_check_catches_the_kinds_that_promise_no_safety():
    for kind in ("delta-plus", "optimistic"):
        models = [random_model(seed) for seed in range(4)]
        assert any(most_risk(m, build(m, kind, m.risk_at(0.2))) > m.risk_at(0.25) for m in models)


@pytest.mark.parametrize("kind", ["budget", "tailored", "offline"])
def test_the_same_check_catches_a_broken_shield(kind):
    model = random_model(1)
    broken = replace(build(model, kind, model.risk_at(0.11)), risk=model.risk_at(0.1))
    assert most_risk(model, broken) > broken.risk + ROUNDING


@pytest.mark.parametrize("seed", range(8))
def test_the_optimistic_shield_blocks_just_the_pairs_of_no_safe_deterministic_policy(seed):
    model = random_model(seed, cyclic=False)
    policies = deterministic_policies(model)
    every = frozenset().union(*(pairs for _, pairs in policies))
    risks = sorted({risk for risk, _ in policies})
    for bound in risks[:: len(risks) // 4 + 1]:  # each is a tie
        needed = frozenset().union(*(pairs for risk, pairs in policies if risk <= bound + 1e-14))
        assert passed_pairs(model, make_shield(model.mdp, "optimistic", bound), every) == needed


@pytest.mark.parametrize("seed", range(8))
def test_the_optimistic_shield_never_blocks_a_safe_mixed_policy(seed):
    model = random_model(seed)
    table = random_agent(model, seed)
    risk = min(model.start @ model.chain_risk(table), 1)
    assert measure(model, build(model, "optimistic", risk), table, 4, False)["blocked"] == 0


@pytest.mark.parametrize("seed", range(8))
def test_the_pessimistic_shield_passes_a_risky_choice_only_if_all_its_policies_are_safe(seed):
    model = random_model(seed, cyclic=False)
    policies, bound = deterministic_policies(model), model.risk_at(0.83)
    every = frozenset().union(*(pairs for _, pairs in policies))
    passed = passed_pairs(model, make_shield(model.mdp, "pessimistic", bound), every)
    for path, action in every:
        if len(path) == 1 or (path[:-2], path[-2]) in passed:
            harmless = all(risk <= bound for risk, pairs in policies if (path, action) in pairs)
            assert ((path, action) in passed) == (harmless or model.safe[path[-1], action])


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("share", [0.23, 0.61])
def test_construction_over_all_choices_is_saturated(seed, share):
    model = random_model(seed, cyclic=False)
    policies, bound = deterministic_policies(model), model.risk_at(share)
    every = sorted(frozenset().union(*(pairs for _, pairs in policies)))
    order = np.random.default_rng(seed).permutation(len(every))
    shield = shield_from_pairs(model.mdp, [as_pair(model, *every[i]) for i in order], bound)
    passed = passed_pairs(model, shield, every)
    classical = {(path, action) for path, action in every if model.safe[path[-1], action]}

    def value(pairs):
        allowed = pairs | classical
        return max(risk for risk, needed in policies if needed <= allowed)

    assert value(passed) <= bound + ROUNDING
    assert shield_value(shield) == pytest.approx(value(passed), abs=1e-12)
    left_out = [needed for _, needed in policies if not needed <= passed]
    assert left_out
    assert all(value(passed | needed) > bound for needed in left_out[:: len(left_out) // 100 + 1])


@pytest.mark.parametrize("seed", range(8))
def test_the_budget_shield_follows_its_definition(seed):
    model, rng = random_model(seed), np.random.default_rng(seed)
    low, high = model.least, model.risks.max(axis=0)
    shield = make_shield(model.mdp, "budget", model.risk_at(0.3))
    for state in model.starts * 20:
        run, fraction = shield.start(state), 0.3
        while not (model.bad[state] or model.absorbing[state]) and rng.random() < 0.9:
            left = low[state] + fraction * (high[state] - low[state])
            proposal = rng.dirichlet(np.ones(3)) * model.enabled[state]
            proposal /= proposal.sum()
            played, blocked = run.query(proposal)
            assert blocked == (proposal @ model.p[state] @ low > left + 1e-12)
            after = played @ model.p[state]
            fraction = min((left - after @ low) / max(after @ (high - low), 1e-15), 1)
            action = rng.choice(3, p=played)
            state = rng.choice(model.n, p=model.p[state, action])
            run.advance(action, state)


def test_a_budget_is_spent_to_the_end_but_never_overspent_in_a_loop():
    model = model_of({0: [{0: 1}, {0: 0.99, 1: 0.01}]}, [1])
    run, alive = make_shield(model.mdp, "budget", 0.2).start(0), 1.0
    for _ in range(200):
        played, _ = run.query([0, 1])
        alive *= 1 - 0.01 * played[1]
        run.advance(int(played.argmax()), 0)
    assert alive == pytest.approx(0.99**22)  # one more step would pass 0.2


EDGES = {
    "a bad start": Model(random_model(2).p, [0, 5]),
    "one bad start of two": Model(random_model(3).p, [1, 5], [0.7, 0.3, 0, 0, 0, 0]),
    "an absorbing bad start": Model(random_model(0).p, [5], np.eye(6)[5]),
    "one action": model_of({0: [{0: 0.5, 1: 0.2, 2: 0.3}]}, [1]),
    "several starts and a passable bad state": random_model(7),
}
with warnings.catch_warnings():
    warnings.simplefilter("ignore", ModelWarning)
    EDGES["an absorbing start"] = Model(random_model(0).p, [5], np.eye(6)[4])
    EDGES["a bad state beyond reach"] = model_of({0: [{0: 1}, {1: 1}]}, [2])


@pytest.mark.parametrize("name", EDGES)
@pytest.mark.parametrize("kind", KINDS)
def test_edge_cases(name, kind):
    model = EDGES[name]
    cases = [(model.risk_at(0), 2, "action"), (model.risk_at(0.1), 1, "distribution")]
    for risk, steps, proposals in [*cases, (1, 2, "distribution")]:
        shield = build(model, kind, risk, steps, proposals)
        found = evaluate(shield, steps=steps, proposals=proposals, engine="sweep", episodes=20)
        expected = measure(model, shield, model.uniform, steps, proposals == "action")
        if found.methods["allowed_ratio"] == "exact":
            assert found.allowed_ratio == pytest.approx(expected["allowed_ratio"], abs=1e-10)
            assert found.risk_within_steps == pytest.approx(expected["risk_within_steps"])
        if shield.guarantee == "safe":
            worst = worst_risk(model, shield, with_mixtures, 2)
            assert worst - ROUNDING <= found.worst_case_risk <= risk + ROUNDING
        if kind == "tailored":
            assert shield.details["bound"] >= expected["allowed_ratio"] - ROUNDING
