"""The figures of Heck et al. for the random agent, and the best allowed ratios on their tasks."""

from functools import cache

import numpy as np
import pytest

from mdp_export import load_task
from shields_formal import evaluate, greatest_risk, least_risk, make_shield

task = cache(load_task)


def agent_of(mdp, name):
    """Uniform, or on dpm the agent that always requests the active mode."""
    if name == "random":
        return "uniform"
    active = mdp.actions.index("active")
    return np.where(mdp.enabled[:, active], active, mdp.enabled.argmax(axis=1))


@pytest.mark.parametrize(
    ("name", "risk", "within_steps", "greatest"),
    [("corridor", 0.732813, 0.731652, 1), ("dpm", 0.131208, 0.029029, 0.47923),
     ("drone", 0.961501, 0.269893, 1)],
)  # fmt: skip
def test_no_shield(name, risk, within_steps, greatest):
    mdp = task(name)
    found = evaluate(make_shield(mdp, "none"))
    assert (found.risk, found.risk_within_steps) == pytest.approx((risk, within_steps), abs=6e-7)
    assert found.allowed_ratio == 1
    assert least_risk(mdp).start == 0
    assert found.worst_case_risk == pytest.approx(greatest, abs=6e-6)
    assert mdp.from_start(greatest_risk(mdp)) == pytest.approx(greatest, abs=6e-6)


@pytest.mark.parametrize(
    ("name", "agent", "kind", "risk", "ratio"),
    [
        ("corridor", "random", "classical", 0, 0.115864),
        ("corridor", "random", "delta-plus", 0, 0.115864),
        ("dpm", "random", "classical", 0, 0.797713),
        ("dpm", "random", "delta-plus", 0.131208, 1),
        ("dpm", "greedy", "classical", 0, 0.770977),
        ("dpm", "greedy", "delta-plus", 0.479232, 1),
        ("drone", "random", "classical", 0, 0.721909),
        ("drone", "random", "delta-plus", 0.051768, 0.839055),
    ],
)
def test_classical_and_additive_rows(name, agent, kind, risk, ratio):
    mdp = task(name)
    for bound in (0.05, 0.1, 0.2) if name == "corridor" else (0.01, 0.05, 0.2):
        engine = "storm" if bound == 0.2 else "sweep"
        found = evaluate(make_shield(mdp, kind, bound), agent_of(mdp, agent), engine=engine)
        assert (found.risk, found.allowed_ratio) == pytest.approx((risk, ratio), abs=6e-7)


def test_the_classical_row_of_the_large_drone():
    found = evaluate(make_shield(load_task("drone-b")), unbounded=False)
    assert (found.risk_within_steps, found.allowed_ratio) == pytest.approx((0, 0.761935), abs=6e-7)


# The ranges span the slides and an independent implementation, whose seeds differ by up to .015.
CONSTRUCTED = [
    ("corridor", 0.05, 409_600, 0.05, (0.124, 0.142), 0.015),
    ("corridor", 0.1, 409_600, 0.1, (0.148, 0.163), 0.015),
    ("corridor", 0.2, 409_600, 0.2, (0.187, 0.215), 0.015),
    ("dpm", 0.2, 1_024_000, 0.006, (0.831, 0.841), 0.003),
    ("drone", 0.2, 512_000, 0, (0.721, 0.722), 0.003),
]


@pytest.mark.parametrize(("name", "bound", "budget", "risk", "ratios", "spread"), CONSTRUCTED)
def test_constructed_rows(name, bound, budget, risk, ratios, spread):
    mdp = task(name)
    shield = make_shield(mdp, "offline", bound, agent="uniform", budget=budget)
    offline = evaluate(shield, engine="sweep")
    online = evaluate(make_shield(mdp, "online", bound))
    assert offline.risk == pytest.approx(risk, abs=0.001)
    assert offline.risk - 1e-9 <= offline.worst_case_risk <= bound + 1e-9
    # Four standard errors, and the slides' online values lie up to .002 below their offline ones.
    error = 4 * (risk / 20_480) ** 0.5 + 0.0005
    assert risk - 0.002 - error <= online.risk_within_steps <= risk + error
    for found in (offline, online):
        assert ratios[0] - spread <= found.allowed_ratio <= ratios[1] + spread


@pytest.mark.parametrize(
    ("name", "agent", "optima"),
    [
        ("drone", "random", {0.01: 0.805, 0.05: 0.859, 0.2: 0.918}),
        ("dpm", "random", {0.01: 0.867, 0.05: 1, 0.2: 1, 0.003: None}),
        ("dpm", "greedy", {0.01: 0.800, 0.05: 0.894, 0.2: 1, 0.08: None}),
        ("corridor", "random", {0.05: 0.138, 0.1: 0.162, 0.2: 0.219, 0.001: None, 0.5: None}),
    ],
)
def test_tailored_shields_reach_the_optimum(name, agent, optima):
    mdp = task(name)
    table = agent_of(mdp, agent)
    for bound, optimum in optima.items():
        shield = make_shield(mdp, "tailored", bound, agent=table)
        found = evaluate(shield, table, engine="storm")
        assert found.risk <= bound
        assert found.worst_case_risk <= bound
        assert (
            shield.details["bound"] - 1e-5 <= found.allowed_ratio <= shield.details["bound"] + 1e-9
        )
        if optimum:
            assert found.allowed_ratio == pytest.approx(optimum, abs=0.001)
        if (name, bound) == ("drone", 0.2):
            assert 1 - found.allowed_ratio < (1 - 0.812) / 2  # the slides' best safe shield


def test_the_budget_shield_on_the_drone():
    found = evaluate(make_shield(task("drone"), "budget", 0.2), episodes=5000)
    low, high = found.intervals["allowed_ratio"]
    assert 0.812 < low < high < 0.918  # the slides' best safe shield, and the optimum
    assert found.intervals["risk_within_steps"][0] <= 0.2
