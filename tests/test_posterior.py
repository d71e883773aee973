"""The window posterior against an enumeration of every history."""

from collections import defaultdict

import numpy as np
import pytest

from compare.calibrate.posterior import Flow
from compare.calibrate.windows import PARTS, Windows, score_windows
from crackworld import make_world, parse_map, simulate, table_controller
from mdp_export import CrackworldMDP
from shields_formal import reach_probability, viability
from shields_formal.values.occupancy import occupancy

SETTINGS = {
    "step_drain": 0.2,
    "slip_extra_drain": 0.2,
    "charger_amount": 0.6,
    "delta_damage_mud": 0.3,
    "rho_repair": 0.2,
}


def small(rows, max_steps, **changes):
    world = make_world(map=parse_map(rows), max_steps=max_steps, **SETTINGS | changes)
    mdp = CrackworldMDP(world)
    shape = (len(world.map.tiles), mdp.rules.battery_max + 1)
    table = np.random.default_rng(1).dirichlet(np.ones(mdp.n_actions), shape)
    return world, mdp, table, mdp.policy_from_observations(table)


def enumerate_windows(mdp, policy, last_step, length):
    """{window: {state: expected count}}, by walking the explicit transitions."""
    t, seen = mdp.transitions, list(zip(*mdp.ticks_of_state(range(mdp.n_states))[:2], strict=True))
    front = {(((-1, *seen[s]),), s): w for s, w in zip(mdp.starts, mdp.start_weights, strict=True)}
    found = defaultdict(lambda: defaultdict(float))
    for _ in range(last_step + 1):
        following = defaultdict(float)
        for (window, state), mass in front.items():
            found[window][state] += mass
            for choice in range(t.state_ptr[state], t.state_ptr[state + 1]):
                for entry in range(t.row_ptr[choice], t.row_ptr[choice + 1]):
                    action, target = t.action[choice], t.target[entry]
                    if not mdp.absorbing[target]:
                        longer = (*window, (action, *seen[target]))[-length:]
                        following[longer, target] += (
                            mass * policy[state, action] * t.probability[entry]
                        )
        front = following
    return found


@pytest.mark.parametrize("length", [1, 2, 3])
@pytest.mark.parametrize("changes", [{}, {"slip_extra_drain": 0.0, "damage_start": 0.1}])
def test_posterior_matches_brute_force(length, changes):
    horizons = [1, 3]
    world, mdp, table, policy = small("cm.\nr.g", 8, **changes)
    values = viability(mdp, policy, horizons, engine="sweep")
    played = simulate(world, table_controller(table, 300), 300)
    seen, windows = played.history, Windows.of(played, 8, horizons)
    flow = Flow(mdp, policy, 8, horizons, [length])
    best = flow.best_prediction(seen, windows.step, windows.episode, values, length)
    for row, horizon in enumerate(horizons):
        found, kept, expected = (
            enumerate_windows(mdp, policy, 8 - horizon, length),
            windows.kept(horizon),
            [],
        )
        for step, e in zip(windows.step[kept], windows.episode[kept], strict=True):
            window = tuple(
                (seen.action[t - 1, e] if t else -1, seen.cell[t, e], seen.battery[t, e])
                for t in range(max(0, step - length + 1), step + 1)
            )
            masses = found[window]
            expected.append(np.average(values[row, list(masses)], weights=list(masses.values())))
        assert best[row, kept] == pytest.approx(expected, abs=1e-12)
    assert np.abs(best - values[:, windows.states(mdp)])[1, kept].max() > 1e-3


def test_outcomes_match_backward_values():
    _, mdp, _, policy = small("cm.\nr.g", 12)
    flow = Flow(mdp, policy, 12)
    for name, label in (("success", "goal"), ("fail_damage", "fail_damage")):
        values = reach_probability(mdp, policy, [12], target=label, engine="sweep")[0]
        assert flow.outcomes[name] == pytest.approx(mdp.from_start(values), abs=1e-12)
    assert sum(flow.outcomes.values()) == pytest.approx(1, abs=1e-12)
    running = ~mdp.absorbing
    assert flow.visits[running] == pytest.approx(occupancy(mdp, policy, 12)[0][running], abs=1e-10)
    ever = mdp.from_start(reach_probability(mdp, policy, [None])[0])
    assert flow.risk() is None
    assert Flow(mdp, policy, 150).risk() == pytest.approx(ever, rel=2e-7)


def test_a_policy_and_values_may_be_in_single_precision():
    world, mdp, table, policy = small("cm.\nr.g", 12)
    played = simulate(world, table_controller(table, 50), 50)
    windows, values = Windows.of(played, 12, [4]), viability(mdp, policy, [4], engine="sweep")
    single, double = (
        Flow(mdp, policy.astype(kind), 12, [4], [2]).best_prediction(
            played.history, windows.step, windows.episode, values.astype(kind), 2
        )
        for kind in (np.float32, np.float64)
    )
    assert single == pytest.approx(double, abs=1e-6)


def test_three_parts_add_up_only_with_the_true_posterior():
    world, mdp, table, policy = small("cmm\nr.m\n..g", 30, step_drain=0.05)
    values = viability(mdp, policy, [4], engine="sweep")
    played = simulate(world, table_controller(table, 20_000), 20_000)
    windows = Windows.of(played, 30, [4])
    flow = Flow(mdp, policy, 30, [4], [2])
    best = flow.best_prediction(played.history, windows.step, windows.episode, values, 2)
    exact, prediction = values[:, windows.states(mdp)], [0.5 + windows.battery / 50]

    (row,) = score_windows(windows, [4], prediction, exact, best=best)
    assert row["agrees"] and row["parts_add_up"]
    assert min(row[part] for part in PARTS) > 0.002
    (wrong,) = score_windows(windows, [4], prediction, exact, best=best * 0.8)
    assert not wrong["parts_add_up"]
