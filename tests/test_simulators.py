"""Gymnasium's own environments, explored, against tables, closed forms and real episodes."""

from collections import defaultdict
from functools import cache

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import wrappers
from simulated_envs import lake, play, risk

from crackworld import InputError
from mdp_export import from_gymnasium
from mdp_export.importing.simulators.simulator import GymSimulator
from shields_formal import ShieldWrapper, make_shield

pytestmark = pytest.mark.filterwarnings("ignore::mdp_export.ModelWarning")


def rows(mdp, state):
    t = mdp.transitions
    for choice in range(t.state_ptr[state], t.state_ptr[state + 1]):
        span = slice(t.row_ptr[choice], t.row_ptr[choice + 1])
        yield list(zip(t.target[span], t.probability[span], strict=True)), choice


@pytest.mark.parametrize(
    ("name", "options"),
    [("FrozenLake8x8-v1", {}), ("CliffWalkingSlippery-v1", {}), ("Taxi-v4", {"is_rainy": True})],
)
def test_toy_text_simulators_equal_their_tables(name, options):
    env = gym.make(name, **options)
    mdp, base = from_gymnasium(env, "terminated", explore=True), env.unwrapped
    number, ended = mdp.variables["s"], mdp.labels["terminated"]
    starts = np.bincount(number, mdp.start_distribution(), len(base.P))
    assert np.abs(starts - base.initial_state_distrib).max() < 1e-12
    assert np.array_equal(starts > 0, base.initial_state_distrib > 0)
    assert np.array_equal(mdp.observations.batch[mdp.observations.index], number)
    for state in np.flatnonzero(~ended):
        for action, (row, choice) in enumerate(rows(mdp, state)):
            gaps, reward = defaultdict(float), mdp.rewards["reward"][choice]
            for to, p in row:
                gaps[number[to], ended[to]] += p
            for p, to, paid, terminated in base.P[number[state]][action]:
                gaps[to, terminated] -= p
                reward -= p * paid
            assert max(map(abs, (*gaps.values(), reward))) < 1e-12


def test_wrappers_against_matrix_products():
    p = np.zeros((4, 16, 16))
    for s, a in np.ndindex(16, 4):
        for chance, to, *_ in lake().unwrapped.P[s][a]:
            p[a, s, to] += chance
    holes, agent = [5, 7, 11, 12], np.array([0.1, 0.5, 0.3, 0.1])

    def found(env, bad="bad"):
        mdp = from_gymnasium(env, bad)
        return pytest.approx(risk(mdp, 6, np.tile(agent, (mdp.n_states, 1))), abs=1e-12)

    def after_six(matrices):
        return np.linalg.matrix_power(np.tensordot(agent, matrices, 1), 6)[0, holes].sum()

    assert after_six(p @ p @ p) == found(wrappers.RepeatAction(lake(), 3), holes)
    assert after_six(p[::-1]) == found(wrappers.TransformAction(lake(), lambda a: 3 - a, None))
    by_last = agent[:, None] * p[:, 0]
    for _ in range(5):
        before = 0.25 * by_last + 0.75 * agent[:, None] * by_last.sum(axis=0)
        by_last = np.einsum("as,ast->at", before, p)
    assert by_last[:, holes].sum() == found(wrappers.StickyAction(lake(), 0.25))
    costly = wrappers.TransformReward(lake(), lambda reward: reward - 1)
    assert found(costly, lambda step: step.terminated and step.reward == -1) == after_six(p)


def test_only_a_plain_formula_is_spared_the_check_of_the_key():
    env, stake = gym.make("Blackjack-v1"), 2
    assert GymSimulator(
        wrappers.TransformReward(env, lambda r: stake * r), None, (), False
    ).complete
    spying = wrappers.TransformReward(inner := lake(), lambda r: r + (inner.unwrapped.s > 99))
    assert not GymSimulator(spying, None, (), False).complete


def test_the_fickle_passenger_changes_destination_once():
    env = gym.make("Taxi-v4", fickle_passenger=True, fickle_probability=0.2)
    mdp = from_gymnasium(env)
    v = {**mdp.variables, **mdp.labels}
    assert mdp.from_start(v["fickle"] * 1.0) == pytest.approx(0.2)
    at = v["fickle"] & (v["passenger"] == 4) & (v["row"] == 0) & (v["col"] == 0)
    state = np.flatnonzero(at & (v["destination"] == 1))[0]
    south, _ = next(rows(mdp, state))
    assert {v["destination"][to]: p for to, p in south} == pytest.approx(
        {0: 1 / 3, 2: 1 / 3, 3: 1 / 3}
    )
    assert not any(v["fickle"][to] for to, _ in south)
    play(ShieldWrapper(env, make_shield(mdp, "none")), 5)


@cache
def dealer_ends(total, ace):
    """Without Gymnasium: the chances that the dealer ends on each score, with 0 for bust."""
    score, ends = total + 10 * (ace and total <= 11), np.zeros(22)
    if score >= 17:
        ends[score * (score <= 21)] = 1
        return ends
    cards = (min(card, 10) for card in range(1, 14))
    return sum(dealer_ends(total + card, ace or card == 1) for card in cards) / 13


def test_blackjack_against_a_recursion_and_real_games():
    env = gym.make("Blackjack-v1", sab=False)
    mdp = from_gymnasium(env)
    v, pay = mdp.variables, mdp.table(mdp.rewards["reward"])
    for state in np.flatnonzero(~mdp.absorbing):
        ends = dealer_ends(v["dealer"][state], v["dealer"][state] == 1)
        assert pay[state, 0] == pytest.approx(ends @ np.sign(v["player"][state] - np.arange(22)))
    hits = v["player"] < 17
    exact = risk(mdp, 30, np.column_stack([~hits, hits]) * 1.0)
    shielded = ShieldWrapper(env, make_shield(mdp, "none"))
    returns, last = play(shielded, 4000, lambda seen: int(seen[0] < 17))
    assert np.array_equal(returns < 0, mdp.bad[last.astype(int)])
    assert abs((returns < 0).mean() - exact) < 4 * np.sqrt(0.25 / 4000)


def test_wrappers_that_add_up_rewards_and_meet_the_time_limit_midway():
    env = wrappers.RepeatAction(gym.make("CliffWalking-v1", max_episode_steps=3), 2)
    with pytest.raises(InputError, match="Say what is bad"):
        from_gymnasium(env)
    mdp = from_gymnasium(env, "reward<=-100")
    assert (risk(mdp, 1), mdp.episode_steps) == (0.25, None)
    assert play(ShieldWrapper(env, make_shield(mdp, "classical")), 30)[0].min() == -3


def test_observations_with_memory_are_refused_only_when_asked_for():
    mdp = from_gymnasium(wrappers.DelayObservation(wrappers.StickyAction(lake(), 0.25), 2))
    with pytest.raises(InputError, match="DelayObservation"):
        _ = mdp.observations
