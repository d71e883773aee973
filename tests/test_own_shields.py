"""A user's shield, masked agents and backed shields, against plain NumPy."""

import warnings
from collections import defaultdict

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mask_shields import MODES, STEPS, Lax, Opaque, Tables, front_of, random_masks, seeded
from shield_oracle import build, detour, fork, random_agent, random_model

from crackworld import InputError
from shields_formal import (
    KINDS,
    Agent,
    BackedShield,
    MaskShield,
    check_shield,
    evaluate,
    failure_path,
    load_shield,
    make_shield,
    save_shield,
    shield_from_mask,
    worst_case_risk,
)
from shields_formal.values import exact

pytestmark = pytest.mark.filterwarnings("ignore::mdp_export.ModelWarning")
MEASURES = ("risk_within_steps", "allowed_ratio", "expected_return")


def within(row, mask):
    kept = row * mask if row @ mask else mask * 1.0
    return kept / kept.sum()


def by_numpy(model, masks, agent, mode, safe=None, preference=None):
    """The three measures, by pushing a distribution over (state, memory, failed) forward."""
    mass = {(s, 0, model.bad[s]): model.start[s] for s in model.starts}
    queries = passed = gain = 0.0
    for _ in range(STEPS):
        after = defaultdict(float)
        for (s, memory, failed), weight in mass.items():
            mask, row = masks[memory, s], agent[s]
            if mode == "distribution":
                played = within(row, mask)
                share = 1.0 * (not row[~mask].any())
                if safe is not None:
                    share, played = share * (not played[~safe[s]].any()), within(played, safe[s])
            else:
                if safe is not None:
                    mask = mask & safe[s] if (mask & safe[s]).any() else safe[s]
                share = row @ mask
                played = row * mask + (1 - share) * mask / mask.sum()
                if mode == "masked":
                    played = within(row, mask)
                if preference is not None:
                    played = model.hot[np.where(mask, preference[s], -np.inf).argmax()]
            if not model.absorbing[s]:
                queries, passed = queries + weight, passed + weight * share
            gain += weight * played @ model.rewards[s]
            for action, to, chance in model.steps_from(s, played):
                after[to, action % len(masks), failed or model.bad[to]] += weight * chance
        mass = after
    return sum(w for key, w in mass.items() if key[2]), passed / queries, gain


def measured(shield, agent, mode, **options):
    reward = next(iter(shield.mdp.rewards))
    result = evaluate(
        shield, agent, STEPS, proposals=mode, engine="sweep", reward=reward, **options
    )
    return [getattr(result, name) for name in MEASURES]


def covers(simulated, truths):
    """Whether each truth lies within twice the 95% interval of a simulated figure."""
    return all(
        one.method == "simulated" and abs(one - truth) <= np.ptp(one.interval) + 1e-12
        for one, truth in zip(simulated, truths, strict=True)
    )


@seeded
@given(
    st.integers(0, 15), st.integers(0, 99), st.sampled_from(MODES), st.integers(1, 3), st.booleans()
)
def test_masks_with_and_without_memory_or_backing_are_exact(number, seed, mode, memories, backed):
    model = random_model(number)
    masks, agent = random_masks(model, seed, memories), random_agent(model, seed)
    shield = front_of(model, masks)
    if backed:
        shield = BackedShield(shield, make_shield(model.mdp, "classical"))
    found = measured(shield, agent, mode)
    assert {one.method for one in found} == {"exact"}
    assert found == pytest.approx(
        by_numpy(model, masks, agent, mode, model.safe if backed else None)
    )
    if memories == 1 or backed:
        allowed = model.safe if backed else masks[0]
        policies = np.array(np.meshgrid(*model.actions, indexing="ij")).reshape(model.n, -1).T
        kept = allowed[np.arange(model.n), policies].all(axis=1)
        worst = worst_case_risk(shield, proposals=mode, engine="sweep").worst_case_risk
        assert worst == pytest.approx((model.risks[kept] @ model.start).max(), abs=1e-8)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("memories", "backed"), [(1, False), (1, True), (3, False), (3, True)])
def test_the_running_shield_is_the_one_that_was_solved(mode, memories, backed):
    model = random_model(3)
    masks, agent = random_masks(model, 5, memories), random_agent(model, 2)
    shield = front_of(model, masks)
    shield = BackedShield(shield, make_shield(model.mdp, "classical")) if backed else shield
    truths = by_numpy(model, masks, agent, mode, model.safe if backed else None)
    assert covers(measured(shield, agent, mode, simulate=True, episodes=3000), truths)
    assert covers(measured(Opaque(shield), agent, mode, episodes=3000), truths)


def test_a_greedy_masked_agent_takes_its_best_action_within_the_mask():
    model = random_model(1)
    masks, values = random_masks(model, 1, 1), np.random.default_rng(4).normal(size=(6, 3))
    free = model.hot[np.where(model.enabled, values, -np.inf).argmax(axis=1)]
    truths = by_numpy(model, masks, free, "masked", preference=values)
    assert truths != pytest.approx(by_numpy(model, masks, free, "masked"))
    shield, agent = front_of(model, masks), Agent(values, greedy=True)
    assert measured(shield, agent, "masked") == pytest.approx(truths)
    assert covers(measured(Opaque(shield), agent, "masked", episodes=3000), truths)


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "online"])
def test_every_kind_serves_masked_agents_and_the_safe_ones_back_a_mask(kind):
    model = random_model(2)
    risk, agent = model.risk_at(0.4), random_agent(model, 1)
    shield = build(model, kind, risk, STEPS, "action", agent)
    cases = [(shield, "masked")]
    if shield.guarantee == "safe":
        pair = BackedShield(shield_from_mask(model.mdp, random_masks(model, 8, 1)[0]), shield)
        cases += [(pair, mode) for mode in MODES]
        assert (
            check_shield(pair, STEPS, episodes=200, engine="sweep").worst_case_risk <= risk + 1e-9
        )
    for one, mode in cases:
        kernel, stepwise = (measured(s, agent, mode, episodes=3000) for s in (one, Opaque(one)))
        for a, b in zip(kernel, stepwise, strict=True):
            assert abs(a - b) <= np.ptp(b.interval) + np.ptp(a.interval or (0, 0))


def test_an_agent_with_memory_is_simulated_with_intervals():
    def after_wait_go(observations, last, memory):  # action 2 at first, and then always action 0
        return np.where(np.asarray(last) < 0, 2, 0), None

    result = evaluate(
        make_shield(detour().mdp, "none"),
        Agent(after_wait_go, recurrent=True),
        3,
        engine="sweep",
        episodes=2000,
    )
    assert covers([result.risk_within_steps], [0.5]) and result.risk is None
    assert result.worst_case_risk.method == "exact"
    frame = result.to_frame()
    assert frame.loc["risk_within_steps", "low"] < 0.5 < frame.loc["risk_within_steps", "high"]


def test_a_memory_that_is_no_key_is_simulated_and_a_claim_is_no_bound():
    class Listing(MaskShield):
        guarantee, risk = "safe", 0.0

        def first_memory(self, state):
            return []

        def allowed(self, state, memory):
            return [True, False]

    shield = Listing(fork().mdp)
    result = evaluate(shield, episodes=100, engine="sweep")
    assert result.allowed_ratio.method == "simulated" and result.worst_case_risk is None
    assert check_shield(shield, 3, episodes=100).verdict == "not refuted"


def test_a_mask_and_a_backed_pair_come_back_from_a_file(tmp_path):
    model = random_model(0)
    front = shield_from_mask(model.mdp, random_masks(model, 3, 1)[0])
    for shield in (front, BackedShield(front, build(model, "memoryless", 0.2, STEPS, "action"))):
        save_shield(shield, tmp_path / "shield")
        loaded = load_shield(tmp_path / "shield", model.mdp)
        assert (loaded.kind, loaded.guarantee) == (shield.kind, shield.guarantee)
        assert measured(loaded, "uniform", "action") == measured(shield, "uniform", "action")


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda mdp: shield_from_mask(mdp, np.ones((5, 3), bool)), r"shape \(5, 2\)"),
        (lambda mdp: shield_from_mask(mdp, np.full((5, 2), 0.5)), "Booleans"),
        (lambda mdp: shield_from_mask(mdp, np.eye(5, 2) > 0), "no action in state 2"),
        (lambda mdp: BackedShield(Lax(mdp), make_shield(mdp, "none")), "Only a safe shield"),
        (lambda mdp: BackedShield(Lax(mdp), make_shield(detour().mdp)), "different models"),
        (lambda mdp: save_shield(Lax(mdp), "unused"), "needs a built-in shield"),
        (lambda mdp: failure_path(make_shield(mdp, "budget", 0.1)), "no finite product"),
    ],
)
def test_bad_input_is_named(make, cause):
    with pytest.raises(InputError, match=cause):
        make(fork().mdp)


def test_storm_is_not_named_for_a_value_that_it_did_not_give(monkeypatch):
    for method in ("storm_unbounded", "storm_rational"):
        monkeypatch.setattr(exact, method, lambda *_: None)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", exact.EngineWarning)
        result = evaluate(make_shield(random_model(4).mdp))
    assert (result.certified_by, result.engine_difference) == ("sweep", None)


def test_a_memory_without_end_is_simulated(monkeypatch):
    class Counting(Tables):
        def allowed(self, state, memory):
            return self.masks[0, state]

        def next_memory(self, memory, state, action, next_state):
            return memory + 1

    monkeypatch.setattr("shields_formal.verify.unfolding.MAX_LAYERS", 50)
    model = random_model(0)
    masks = model.enabled[None]
    found = measured(Counting(model.mdp, masks), "uniform", "action", episodes=2000)
    assert covers(found, by_numpy(model, masks, model.uniform, "action"))
