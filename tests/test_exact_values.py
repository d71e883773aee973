"""Exact values: the reference table, brute force, and each engine against the other."""

import itertools

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from oracle import small_worlds
from scipy.sparse import csr_array
from terminal import DATA, answer, refusal, run

from crackworld import InputError, make_world, parse_map
from mdp_export import MDP, CrackworldMDP, from_arrays, load_model, load_task
from shields_formal import action_viability, optimal_policy, reach_probability, viability
from shields_formal.values.exact import EngineMismatch, engine_difference
from shields_formal.values.forward import pushed
from shields_formal.values.occupancy import occupancy
from shields_formal.values.sweeps import Sweeps

pytestmark = pytest.mark.filterwarnings("ignore:No bad state")
ENGINES = ["storm", "sweep"]
SMALL = ["--map", DATA / "small.map"]
REFERENCE = {  # best, uniform, worst
    ("3,0,0.01,0.30", 1): (0.8, 0.22, 0),
    ("4,2,0.01,0.50", 1): (0.75, 0.3, 0),
    ("1,2,1.00,0.95", 1): (1, 0.79, 0),
    ("2,1,0.12,0.90", 5): (0.81, 0.107424920390, 0),
    ("0,0,0.20,0.60", 5): (1, 1, 1),
    ("0,0,0.20,0.60", 30): (0.617811080570, 0.042591492481, 0),
    ("2,1,0.12,0.90", 30): (0.191013993984, 0.033077016500, 0),
}


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize(("column", "policy"), [(0, "best"), (1, "uniform"), (2, "worst")])
def test_reference_values(engine, column, policy):
    states = [word for state, _ in REFERENCE for word in ("--state", state)]
    query = ["--policy", policy, "--horizon", "1", "--horizon", "5,30", "--engine", engine]
    rows = answer("exact", *SMALL, *query, *states)["rows"]
    found = {
        "{x},{y},{battery:.2f},{damage:.2f} {horizon}".format(**r): r["viability"] for r in rows
    }
    for (state, horizon), values in REFERENCE.items():
        assert found[f"{state} {horizon}"] == pytest.approx(values[column], abs=1e-12)


def test_reference_outcomes_on_the_full_map():
    mdp = load_task(DATA / "full.map")
    _, mass = occupancy(mdp, "uniform", 500)
    assert mass[-3:] == pytest.approx([0.316400072, 0.654458164, 0.029117975], abs=1e-9)


def random_model(seed):
    """Sparse rows and many self-loops, so that end components are common. Bad need not absorb."""
    rng = np.random.default_rng(seed)
    n, width = rng.integers(3, 8), rng.integers(1, 4)
    p = np.zeros((n, width, n))
    for state, action in np.ndindex(n, width):
        count = rng.integers(1, 4)
        np.add.at(p[state, action], rng.integers(n, size=count), rng.dirichlet(np.ones(count)))
    p[-1] = np.eye(n)[-1]
    enabled = (rng.random((n, width)) < 0.7) | (rng.integers(width, size=(n, 1)) == range(width))
    return from_arrays(p, bad=[1], enabled=enabled), p


def chain_risk(chain, bad):
    """Unbounded reachability by a linear solve on the states that can reach `bad`."""
    reaches = np.linalg.matrix_power((chain > 0) + np.eye(len(bad)), len(bad)) @ bad > 0
    free, risk = reaches & ~bad, bad.astype(float)
    risk[free] = np.linalg.solve(np.eye(free.sum()) - chain[free][:, free], chain[free] @ bad)
    return risk


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.integers(0, 10**6))
def test_both_engines_against_brute_force(seed):
    mdp, p = random_model(seed)
    states, uniform = np.arange(mdp.n_states), mdp.enabled / mdp.enabled.sum(axis=1, keepdims=True)
    policies = itertools.product(*(np.flatnonzero(row) for row in mdp.enabled))
    risks = np.array([chain_risk(p[states, actions], mdp.bad) for actions in policies])
    cases = {
        "best": (risks.min(axis=0), lambda q: np.nanmin(q, axis=1)),
        "worst": (risks.max(axis=0), lambda q: np.nanmax(q, axis=1)),
        "uniform": (
            chain_risk(np.einsum("sa,sat->st", uniform, p), mdp.bad),
            lambda q: np.nanmean(q, axis=1),
        ),
    }
    for policy, (ever, combine) in cases.items():
        bounded = [mdp.bad.astype(float)]
        for _ in range(4):
            q = np.where(mdp.enabled, np.where(mdp.bad[:, None], 1, p @ bounded[-1]), np.nan)
            bounded.append(combine(q))
        for engine in ENGINES:
            found = reach_probability(mdp, policy, [4, None, 0, 1], engine=engine)
            assert found[[2, 3, 0]] == pytest.approx(np.array(bounded)[[0, 1, 4]], abs=1e-13)
            assert found[1] == pytest.approx(ever, abs=1e-7)
            some = reach_probability(mdp, policy, [4, None], states=[2, 0, 2], engine=engine)
            assert some == pytest.approx(found[:2, [2, 0, 2]], abs=1e-7)
        per_action = action_viability(mdp, policy, 4, engine="sweep")
        assert per_action == pytest.approx(1 - q, abs=1e-13, nan_ok=True)
        if policy != "uniform":
            risk = bounded[0]
            for actions in optimal_policy(mdp, 4, policy)[::-1]:
                assert mdp.enabled[states, actions].all()
                risk = np.where(mdp.bad, 1, p[states, actions] @ risk)
            assert risk == pytest.approx(bounded[4], abs=1e-13)


@settings(max_examples=25, derandomize=True, deadline=None)
@given(small_worlds())
def test_factored_sweeps_equal_sparse_rows_and_storm(world):
    mdp, rng = CrackworldMDP(world), np.random.default_rng(0)
    sparse = MDP(mdp.transitions, mdp.actions, mdp.starts, mdp.labels)
    table, values = rng.dirichlet(np.ones(mdp.n_actions), mdp.n_states), rng.random(mdp.n_states)
    assert np.allclose(Sweeps(mdp).q(values), Sweeps(sparse).q(values), rtol=0, atol=1e-14)
    blind = table[mdp.observations.index]
    for policy, step in itertools.product((table, blind), (pushed, Sweeps.mean)):
        one, other = (step(s, values, s.shares(policy)) for s in (Sweeps(mdp), Sweeps(sparse)))
        assert np.allclose(one, other, rtol=1e-13, atol=0)
    assert Sweeps(mdp).shares(blind).shape[1] == len(mdp.observations)
    for policy in ("best", "worst", table):
        storm, sweep = (viability(mdp, policy, [9, None], engine=engine) for engine in ENGINES)
        assert engine_difference(storm[0], sweep[0], bounded=True) < 1e-12
        assert engine_difference(storm[1], sweep[1], bounded=False) < 1e-7


def test_a_table_that_sees_no_damage_is_checked_and_scaled_like_any_other():
    mdp = CrackworldMDP(make_world(map=parse_map("cm.\n.mg"), step_drain=0.1))
    rows = np.random.default_rng(0).dirichlet(np.ones(mdp.n_actions), len(mdp.observations))
    table = (rows * (1 + 1e-7))[mdp.observations.index]
    one, other = (viability(mdp, np.array(table, order=o), [20], engine="sweep") for o in "CF")
    assert np.array_equal(one, other) and one.min() < 0.5
    table[mdp.observations.index == 3] *= 2
    with pytest.raises(InputError, match=r"state 300 .* sums to 2"):
        viability(mdp, np.asfortranarray(table), [20], engine="sweep")


@pytest.mark.parametrize("allow_wait", [True, False])
@pytest.mark.parametrize(
    "rules",
    [
        {"delta_damage_mud": 1 / 32, "rho_repair": 0.375},  # rows of whole lanes
        {"delta_damage_mud": 0.26, "rho_repair": 0.02, "step_drain": 0},
        {"delta_damage_mud": 1, "rho_repair": 1, "slip_extra_drain": 0},  # one damage level
    ],
)
def test_occupancy_among_many_goals_equals_powers_of_the_matrix(rules, allow_wait):
    rules = {"step_drain": 0.1, "slip_extra_drain": 0.2, "allow_wait": allow_wait} | rules
    mdp = CrackworldMDP(make_world(map=parse_map("mg.c#\ng.gmr\nrgm.c\n.m.#m"), **rules))
    t, rng = mdp.transitions, np.random.default_rng(0)
    rows = csr_array((t.probability, t.target, t.row_ptr), (len(t.action), mdp.n_states))
    table = rng.dirichlet(np.ones(mdp.n_actions), mdp.n_states)
    for policy in (table, table[mdp.observations.index]):
        mass, visits = mdp.start_distribution(), np.zeros(mdp.n_states)
        for _ in range(25):
            visits, mass = visits + mass, (mass[:, None] * policy).ravel() @ rows
        assert np.allclose(occupancy(mdp, policy, 25), [visits, mass], rtol=1e-12, atol=0)
        assert np.allclose(Sweeps(mdp).q(visits).ravel(), rows @ visits, rtol=1e-12, atol=0)


@pytest.mark.parametrize("engine", ENGINES)
def test_a_slow_leak_is_certain(engine):
    mdp = load_model(DATA / "leak.prism")
    risks = [reach_probability(mdp, p, [None], engine=engine)[0, 0] for p in ("best", "worst")]
    assert risks == [0, 1]


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("horizon", [1, None])
def test_the_best_policy_seeks_the_goal_and_avoids_bad_states(engine, horizon):
    p = np.stack([np.eye(4)] * 2, axis=1)
    p[0] = [0, 0.9, 0.1, 0], [0, 0.2, 0.3, 0.5]
    rows = from_arrays(p, bad=[2]).transitions
    goal, bad, other = np.eye(4, dtype=bool)[1:]
    mdp = MDP(rows, "ab", [0], {"goal": goal, "bad": bad, "other": other})

    def reach(policy, target):
        return reach_probability(mdp, policy, [horizon], target=target, engine=engine)[0, 0]

    for target, expected in [("goal", [0.9, 0.2, 0.2, 0.9]), ("bad", [0.1, 0.3, 0.1, 0.3])]:
        for given_as in (target, mdp.label(target)):
            found = [reach(policy, given_as) for policy in ("best", "worst", "min", "max")]
            assert found == pytest.approx(expected)
    assert [reach("min", "other"), reach("max", "other")] == pytest.approx([0, 0.5])
    for target in ("other", goal | bad):
        with pytest.raises(InputError, match="'min' or 'max'"):
            reach("best", target)
    for function, horizons in ((viability, [horizon]), (action_viability, horizon)):
        with pytest.raises(InputError, match="'best' or 'worst'"):
            function(mdp, "max", horizons)


def test_engines_that_differ_are_an_error():
    with pytest.raises(EngineMismatch):
        engine_difference([0.5], [0.5 + 1e-8], bounded=True)


@pytest.mark.parametrize("suffix", ["csv", "npz"])
def test_saved_values_and_actions(tmp_path, suffix):
    out = tmp_path / f"values.{suffix}"
    query = ["--horizon", "3,inf", "--per-action", "--policy", "worst", "--engine", "sweep"]
    rows = answer("exact", "--task", "corridor", *query, "--state", "x=0,y=1", "--out", out)["rows"]
    saved = pd.read_csv(out) if suffix == "csv" else pd.DataFrame(dict(np.load(out)))
    mdp = load_task("corridor")
    assert saved["horizon"].tolist() == [3] * 15 + [np.inf] * 15
    assert np.allclose(saved["viability"], viability(mdp, "worst", [3, None]).ravel())
    assert np.allclose(saved.filter(like="viability_").min(axis=1), saved["viability"])
    assert [row["horizon"] for row in rows] == [3, None] and rows[0]["viability_done"] is None
    assert rows[0]["viability_up"] == pytest.approx(saved["viability_up"][rows[0]["state"]])


def test_the_table_says_who_acts():
    status, out, _ = run("exact", "--task", "corridor", "--policy", "Uniform", "--horizon", "inf")
    assert status == 0 and "under the uniform policy" in out and "0.26718" in out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--state", "0,0,0.205,0"], "battery = 0.205 is off the lattice"),
        (["--state", "1,1,1,0"], "is a wall"),
        (["--state", "9,0,1,0"], "x goes from 0 to 4"),
        (["--state", "0,0,0,2,0,6"], "X,Y,BATTERY,DAMAGE"),
        (["--state", "0,0,nan,0"], "battery is empty or not a finite"),
        (["--horizon", "-1"], "whole number of steps"),
        (["--horizon", "9999999"], "1,000,000"),
        (["--policy", "bets"], "'bets' is none of them"),
        (["--out", "values.xlsx"], ".csv or .npz"),
        (["--task", "dpm"], "Drop --scenario and --map"),
    ],
)
def test_bad_queries(arguments, message):
    assert message in refusal("exact", *SMALL, *arguments)
