"""Frozen tables against the live controllers, and the parts of the rule that stops the drawing."""

import tracemalloc
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from learned_worlds import MAP, RULES, SETTINGS, small_learned, small_world

from compare.calibrate.posterior import Flow
from compare.diagnosis.ground_truth import HeldOut
from compare.diagnosis.live_check import OUTCOMES, live_check
from compare.diagnosis.worst_agent import greatest_risks, shielded_worst_case
from compare.pages.shields import live_warnings
from compare.running.score import score_frozen
from compare.running.simulate import play, pooled_row
from crackworld import InputError, make_world, parse_map, simulate, table_controller
from crackworld.influence import influence
from mdp_export import CrackworldMDP
from shields_learned import (
    LiveController,
    Rule,
    decision_points,
    environment,
    freeze,
    freeze_any_map,
    table_on,
    train,
)
from shields_learned.controllers import refining
from shields_learned.frames import ACTION_MASK, windows
from shields_learned.planner import score_actions
from shields_learned.world_model import WorldModel

EPISODES = 50_000


def outcomes(world, table):
    mdp = CrackworldMDP(world)
    found = Flow(mdp, mdp.policy_from_observations(table), world.settings.max_steps).outcomes
    return np.array([found[key] for key in OUTCOMES])


def beyond_live(exact, live):
    low, high = np.transpose([live[key].interval for key in OUTCOMES])
    return np.maximum(low - exact, exact - high).max()


def with_untried_actions():
    """The small predictor, with a world model of so few episodes that it lacks many actions."""
    few = simulate(small_world(), table_controller(np.full((20, 21, 5), 0.2), 30), 30).history
    return replace(small_learned(), model=WorldModel(5).updated(few))


@cache
def line():
    world = make_world(map=parse_map("s...mg"), step_drain=0.1)
    learned = train(world, seed=2)
    return world, learned, pooled_row([play(learned, world, Rule(), EPISODES, 0)])


@pytest.mark.parametrize("seed", range(3))
def test_on_a_line_of_six_cells_the_table_is_the_live_controller(seed):
    world, learned, live = line()
    frozen = freeze(learned, world, {0: Rule()}, seed=seed)[0]
    assert beyond_live(outcomes(world, frozen.table), live) < 0.005 and frozen.error <= 0.005
    # An episode meets 10 of the 100 battery levels, and the others get no further draws.
    assert np.median(frozen.draws[:5]) == 4 and frozen.draws.max() > 1000
    mdp = CrackworldMDP(world)
    visits = Flow(mdp, mdp.policy_from_observations(frozen.table), 500).visits[: mdp.running]
    fallback = frozen.fallback[mdp.ticks_of_state(np.arange(mdp.running))[:2]]
    assert np.average(fallback, weights=visits) == pytest.approx(live["fallback_rate"], abs=0.01)


def test_the_worst_agent_on_the_line_fails_as_often_as_the_live_controller():
    world, learned, live = line()
    frozen, held_out = freeze(learned, world, {0: Rule()})[0], HeldOut(100, 0, 0.8, "sweep", 1)
    found = score_frozen(CrackworldMDP(world), Rule(), frozen, {"hard": learned}, held_out)
    (row,) = found["shields"]
    assert row["worst_case_risk"].method == "lower bound"
    assert row["worst_case_risk"] >= max(row["risk"], live["risk_within_steps"] - 0.005)


def test_the_worst_case_is_a_lower_bound_however_rough_the_table():
    learned, mdp, rule = small_learned(), CrackworldMDP(small_world()), Rule(tau=0.9)
    rough, fine = (freeze(learned, mdp.world, {0: rule}, draws=n)[0] for n in (1, 500))
    truth = mdp.from_start(greatest_risks(mdp, fine))
    assert shielded_worst_case(mdp, learned, rule, rough, 0) <= truth < 0.99
    assert truth - 0.1 < shielded_worst_case(mdp, learned, rule, fine, 0) <= truth


def test_a_table_of_few_draws_becomes_a_finding():
    world, learned, live = line()
    tables = [freeze(learned, world, {0: Rule()}, draws=1, seed=seed)[0] for seed in range(5)]
    exact = max((outcomes(world, one.table) for one in tables), key=lambda o: beyond_live(o, live))
    row = {"scenario": "line", "controller": "mh-hard"} | dict(zip(OUTCOMES, exact, strict=True))
    (warning,) = live_warnings([row | live_check(row, live)])
    assert "mh-hard disagrees with the live controller" in warning and tables[0].error is None
    close = row | {key: live[key] for key in OUTCOMES} | {"success": live["success"] + 0.006}
    assert live_warnings([close | live_check(close, live)]) == []


@pytest.mark.parametrize("untried", [False, True])
def test_the_stated_error_is_the_spread_over_seeds_and_there_is_no_bias(monkeypatch, untried):
    monkeypatch.setattr(environment, "EPISODES", 2000)
    learned, world, rules = small_learned(), small_world(), {0: Rule("none")}
    if untried:
        learned, rules = with_untried_actions(), {0: Rule("soft")}
    tables = [freeze(learned, world, rules, tolerance=0.02, seed=seed)[0] for seed in range(100)]
    truth = outcomes(world, freeze(learned, world, rules, tolerance=0.003, seed=99)[0].table)
    gaps = np.array([outcomes(world, one.table) - truth for one in tables])
    stated = np.mean([one.error for one in tables]) / 2.576
    assert gaps.std(axis=0).max() == pytest.approx(stated, rel=0.3)
    assert np.abs(gaps.mean(axis=0)).max() < 0.004 and np.abs(gaps).max() < 0.025


def test_a_table_for_any_map_stands_for_the_live_controller_on_new_maps():
    maps = make_world(maps="per_episode", width=4, height=3, charger_density=0.1, **RULES)
    learned = train(maps, SETTINGS.model_copy(update={"iterations": 2}))
    frozen = freeze_any_map(learned, maps.settings, {"hard": Rule()})["hard"]
    for seed in (1, 2):
        world = make_world(width=4, height=3, charger_density=0.1, map_seed=seed, **RULES)
        live = pooled_row([play(learned, world, Rule(), 20_000, 0)])
        assert beyond_live(outcomes(world, table_on(frozen.table, world)), live) < 0.005


def test_a_table_that_reaches_the_limit_on_draws_says_so(monkeypatch):
    monkeypatch.setattr(refining, "MOST_DRAWS", 3000)
    frozen = freeze(small_learned(), small_world(), {0: Rule()})[0]
    row = {"scenario": "default", "controller": "mh-hard", "table_error": frozen.error}
    assert "reached the limit on draws" in live_warnings([row])[0]


@pytest.mark.parametrize(
    "changes", [{}, {"max_steps": 8}, {"allow_wait": False}, {"delta_damage_mud": 0.13}]
)
def test_the_gradient_predicts_how_exact_outcomes_move(changes):
    world, rng = make_world(map=MAP, **RULES | changes), np.random.default_rng(0)
    count = len(world.actions)
    table = rng.dirichlet(np.ones(count), (20, world.rules.battery_max + 1))
    gradient = influence(world, table, 40_000, 0).gradient
    for action in (1, count - 1):
        step = np.eye(count)[action] - table
        moved = (outcomes(world, table + 1e-5 * step) - outcomes(world, table)) / 1e-5
        predicted = np.einsum("cba,cbae->e", step, gradient)
        assert predicted == pytest.approx(moved, abs=0.05 * np.abs(moved).max())


def test_at_the_longest_memoryless_window_the_past_changes_no_decision():
    world = small_world(history_length=SETTINGS.depth + 1)
    learned = train(world, SETTINGS.model_copy(update={"iterations": 1}))
    history = simulate(world, LiveController(learned, world, Rule(), 30), 30).history
    past = windows(history, *decision_points(history), learned.history_length)
    bare = np.tile(past[-1] | ACTION_MASK, (len(past), 1))
    keys = np.arange(past.shape[1], dtype="u8")
    live, frozen = (score_actions(learned, world.settings, [Rule()], w, keys) for w in (past, bare))
    assert np.array_equal(live, frozen)


@pytest.mark.parametrize("rule", [Rule(tau=0.6), Rule("soft"), Rule(scoring="next", tau=0.6)])
def test_evening_out_untried_actions_changes_no_mean(rule, monkeypatch):
    def frozen():
        return freeze(learned, world, {0: rule}, draws=1500, forget_history=True)[0]

    learned, world = with_untried_actions(), small_world()
    evened = frozen()
    monkeypatch.setattr(WorldModel, "untried", lambda model, now: ~model.offered(now))
    plain = frozen()
    assert (evened.table == plain.table).all() == (rule.scoring == "next")
    for name in ("table", "called_safe", "admitted", "viability", "admitted_sets"):
        mine, theirs = getattr(evened, name), getattr(plain, name)
        assert mine == pytest.approx(theirs, abs=0.05, nan_ok=True)
    members = np.arange(32)[:, None] >> np.arange(5) & 1
    assert evened.admitted_sets @ members == pytest.approx(evened.admitted)
    assert evened.halves.mean(axis=2) == pytest.approx(evened.table)


def test_memory_does_not_grow_with_the_draws():
    def peak(draws):
        tracemalloc.start()
        freeze(small_learned(), small_world(), {0: Rule("none")}, draws=draws)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    # The peak varies by a fifth with how threads overlap. One float for each draw would double it.
    assert peak(800) < 1.5 * peak(50)


@pytest.mark.parametrize("options", [{"tolerance": 0}, {"tolerance": np.nan}, {"draws": 0}])
def test_bad_options_are_refused(options):
    with pytest.raises(InputError, match=r"tolerance|at least 1 draw"):
        freeze(small_learned(), small_world(), {0: Rule()}, **options)
