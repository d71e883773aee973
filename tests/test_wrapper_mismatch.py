"""An environment that is not the shield's model is noticed, and one that is, is left alone."""

import copy
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import wrappers
from hypothesis import given, settings
from hypothesis import strategies as st
from shielded_envs import HARSH, failed, random_steps, shielded
from table_envs import Tabular, classical, dense, lake

from compare.learned_shield import BackedController
from crackworld import CrackworldEnv, InputError, make_world, parse_map, simulate
from mdp_export import CrackworldMDP, from_arrays, from_gymnasium
from shields_formal import ModelMismatch, ShieldWrapper, make_shield

pytestmark = pytest.mark.filterwarnings("ignore::mdp_export.ModelWarning")


@pytest.mark.parametrize("state_of", [None, lambda observation, info: observation])
def test_other_tables_starts_and_holes_are_refused_at_once(state_of):
    two_starts, wrap = ("SFFG", "FFFF", "HFFF", "SFFF"), partial(ShieldWrapper, state_of=state_of)
    weights = np.bincount([0, 12], [0.95, 0.05], 16)
    with pytest.raises(ModelMismatch, match=r"start in state 0 .*: 0\.5 against 0\.95"):
        wrap(lake(*two_starts), classical(lake(*two_starts), starts=weights))
    with pytest.raises(ModelMismatch, match="differ for left in state 0"):
        wrap(lake(success_rate=0.5), classical(lake()))
    with pytest.raises(ModelMismatch, match="differ for left in state 0"):
        wrap(lake(), classical(lake()), actions=["down", "left", "right", "up"])
    for bad in ("bad", [5], "reward>0"):
        with pytest.raises(ModelMismatch, match=r"whether state 2 .* is a hole"):
            wrap(lake("SFH", "FFG"), classical(lake("SFG", "FFH"), bad))


def test_a_model_from_arrays_is_compared_too():
    table = lake("SFG", "FFH").unwrapped.P
    shield = make_shield(from_arrays(dense(table), [5]), "classical")
    env = ShieldWrapper(lake("SFG", "FFH"), shield)
    assert not any(failed(env, result) for _, result in random_steps(env, 300))
    with pytest.raises(ModelMismatch, match="is a hole"):
        ShieldWrapper(lake("SFH", "FFG"), shield)
    ends_early, goes_on = copy.deepcopy(table), copy.deepcopy(table)
    ends_early[0][2] = [(p, to, reward, to == 1) for p, to, reward, _ in table[0][2]]
    with pytest.raises(ModelMismatch, match=r"no step to state 1 .* terminated=True"):
        ShieldWrapper(Tabular(ends_early), shield)
    goes_on[1][2], goes_on[2][0] = [(*e[:3], False) for e in table[1][2]], [(1.0, 5, 0, True)]
    with pytest.raises(ModelMismatch, match="differ for 0 in state 2"):
        ShieldWrapper(Tabular(goes_on), shield)


def test_rewards_are_compared_where_they_may_say_what_is_bad():
    costly = partial(lake, reward_schedule=(1, -1, 0))
    ShieldWrapper(costly(), classical(lake()))
    with pytest.raises(ModelMismatch, match="reward=-1"):
        ShieldWrapper(costly(), classical(lake(), "reward<=-1"))
    tables = [Tabular(lake(*rows).unwrapped.P) for rows in (("SG", "FH"), ("SH", "FG"))]
    with pytest.raises(ModelMismatch, match="reward=0"):
        ShieldWrapper(tables[1], classical(tables[0], [3]))


@pytest.mark.parametrize(("built", "played"), [(0.1, 0.5), (1e-9, 1e-7)])
def test_the_share_of_a_bad_step_to_the_same_state_is_compared(built, played):
    def task(chance):
        return Tabular([[[(chance, 0, -1, False), (1 - chance, 0, 0, False)]]])

    with pytest.raises(ModelMismatch, match="the chance of state"):
        ShieldWrapper(task(played), classical(task(built), "reward<0"))


ENTRIES = st.tuples(st.integers(0, 3), st.sampled_from([0, -1]), st.booleans())
ROWS = st.lists(ENTRIES, min_size=1, max_size=2).map(lambda r: [(1 / len(r), *e) for e in r])
TABLES = st.lists(st.lists(ROWS, min_size=2, max_size=2), min_size=4, max_size=4)


@given(TABLES, st.sampled_from([[3], "reward<0"]))
@settings(max_examples=100, derandomize=True, deadline=None, database=None)
def test_no_table_is_a_mismatch_with_its_own_model(table, bad):
    shield = make_shield(from_gymnasium(Tabular(table), bad), "none")
    env = ShieldWrapper(wrappers.TimeLimit(Tabular(table), 8), shield)
    for _, (state, reward, *_) in random_steps(env, 40):
        assert shield.mdp.bad[env.model_state] == (state == 3 if bad == [3] else reward < 0)


def test_a_table_that_is_replaced_later_is_compared_again():
    env = shielded("FrozenLake-v1")
    env.reset()
    env.unwrapped.P = lake(success_rate=0.5).unwrapped.P
    with pytest.raises(ModelMismatch, match="differ for left in state 0"):
        env.reset()


def test_a_lake_that_is_refilled_in_place_is_compared_again():
    inner, other = lake("SFG", "FFH"), lake("SFH", "FFG").unwrapped
    env = ShieldWrapper(inner, classical(inner))
    inner.unwrapped.P.update(other.P)
    inner.unwrapped.desc = other.desc
    with pytest.raises(ModelMismatch, match="is a hole"):
        env.reset()


def test_a_fall_that_state_of_hides_is_noticed():
    model = from_arrays(dense(lake("SFG", "FFH").unwrapped.P), {5})
    env = ShieldWrapper(
        lake("SFH", "FFG"), make_shield(model, "classical"), state_of=lambda seen, info: seen
    )
    with pytest.raises(ModelMismatch, match="is a hole"):
        list(random_steps(env, 500))


def test_a_step_that_the_model_rules_out_raises():
    env = shielded("FrozenLake8x8-v1")
    env.reset(seed=0)
    env.unwrapped.s = 30
    with pytest.raises(ModelMismatch, match="guarantee no longer holds"):
        env.step(0)
    with pytest.raises(gym.error.ResetNeeded):
        env.step(0)


@pytest.mark.parametrize(
    "change", [{"delta_damage_mud": 0.5}, {"map": parse_map("s.m.c\ns#mm.\n.r..g")}]
)
def test_a_shield_for_another_crackworld_is_refused(change):
    shield = shielded("Crackworld-v0").shield
    for state_of in (None, lambda observation, info: 0):
        with pytest.raises(ModelMismatch, match="another map or rules"):
            ShieldWrapper(CrackworldEnv(**HARSH | change), shield, state_of=state_of)
    backed = BackedController(lambda history, t, running: 0 * running, shield, 5)
    with pytest.raises(ModelMismatch, match="another map or rules"):
        simulate(make_world(**HARSH | change), backed, 5)
    simulate(make_world(**HARSH | {"max_steps": 3, "reward_goal": 5}), backed, 5)


def test_crackworld_keeps_its_action_names_and_its_grid():
    with pytest.raises(ModelMismatch, match="up, down, left, right, wait, in order"):
        names = ["down", "up", "left", "right", "wait"]
        ShieldWrapper(CrackworldEnv(**HARSH), shielded("Crackworld-v0").shield, actions=names)
    env = gym.make("Crackworld-v0", **HARSH, battery_levels=5)
    with pytest.raises(InputError, match=r"lossless|coarser"):
        ShieldWrapper(env, make_shield(CrackworldMDP(env.unwrapped.world, "pessimistic"), "none"))


class Track(gym.Env):
    """Cells 0 to 3 and a ditch, 4, with no table. Action 1 moves on, or into the ditch."""

    observation_space, action_space = gym.spaces.Discrete(5), gym.spaces.Discrete(2)

    def __init__(self, ends=(3, 4), slip=0.0, late_start=0.0):
        self.ends, self.slip, self.late_start = ends, slip, late_start

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cell = 2 * (self.np_random.random() < self.late_start)
        return self.cell, {}

    def step(self, action):
        if action and self.cell < 3:
            self.cell = 4 if self.np_random.random() < self.slip else self.cell + 1
        return self.cell, 0, self.cell in self.ends, False, {}


def on_track(env, kind="none", risk=None, slip=0.1, bad=(4,), **options):
    p = np.stack([np.eye(5), np.eye(5)], axis=1)
    p[:3, 1] = (1 - slip) * np.eye(5)[1:4] + slip * np.eye(5)[4]
    shield = make_shield(from_arrays(p, bad, **options), kind, risk)
    return ShieldWrapper(env, shield, state_of=lambda observation, info: observation)


def dash(env, seed=0):
    """The cell in which an episode of at most five moves ends."""
    env.reset(seed=seed)
    for _ in range(5):
        cell, _, terminated, truncated, _ = env.step(1)
        if terminated or truncated:
            break
    return cell


def test_an_episode_must_end_where_the_model_does():
    with pytest.raises(ModelMismatch, match="terminated in state 2, where the model goes on"):
        dash(on_track(Track(ends=(2, 3, 4))))  # lava, where the model has floor
    with pytest.raises(ModelMismatch, match="ends in state 3, but the environment goes on"):
        dash(on_track(Track(ends=(4,))))
    env = on_track(Track(ends=(3,), slip=1))
    env.reset()
    assert env.step(1)[0] == 4  # the failure itself is shown
    with pytest.raises(ModelMismatch, match="ends in state 4, but the environment goes on"):
        env.step(1)


def test_endings_that_the_model_accounts_for():
    assert dash(on_track(wrappers.TimeLimit(Track(), 2))) == 2
    assert dash(on_track(wrappers.TimeLimit(Track(ends=()), 3))) == 3
    assert dash(on_track(Track(ends=(2,)), labels={"goal": [2]})) == 2
    for ends in ((2, 3), (3,)):  # a bad state that does not absorb may end the episode, or not
        assert dash(on_track(Track(ends), bad=(2, 4))) == ends[0]


@pytest.mark.parametrize(
    ("world", "model"),
    [({"slip": 0.2}, {"slip": 0.02}), ({"slip": 0.1}, {"starts": [0.01, 0, 0.99, 0, 0]})],
)
def test_too_many_failures_show_probabilities_that_no_table_states(world, model):
    env = on_track(Track(**world), "budget", 0.11, **model)
    with pytest.raises(ModelMismatch, match=r"chance cannot explain under the bound of 0\.11"):
        for seed in range(600):
            dash(env, seed)


@pytest.mark.filterwarnings("ignore:Episode after episode")
def test_failures_within_the_bound_or_under_one_seed_prove_nothing():
    risk = 1 - 0.9**3
    env = on_track(Track(slip=0.1), "budget", risk * (1 + 1e-9))
    ends = [dash(env, seed) for seed in range(3000)]
    assert np.mean(np.equal(ends, 4)) == pytest.approx(risk, abs=0.03)
    assert all(dash(env, ends.index(4)) == 4 for _ in range(1000))
