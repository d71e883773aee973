"""Wrappers and subclasses inside a shield are followed, trusted, or refused by name."""

from functools import partial

import gymnasium as gym
import pytest
from gymnasium import wrappers
from gymnasium.envs.toy_text import FrozenLakeEnv
from shielded_envs import HARSH, failed, random_steps, shielded
from table_envs import Tabular, classical, dense, lake

from crackworld import CrackworldEnv, InputError
from mdp_export import from_arrays, from_gymnasium
from shields_formal import ModelMismatch, ShieldWrapper, make_shield

pytestmark = pytest.mark.filterwarnings("ignore::mdp_export.ModelWarning")


@pytest.mark.parametrize("name", ["FrozenLake8x8-v1", "CliffWalkingSlippery-v1"])
@pytest.mark.parametrize(
    "inner",
    [
        partial(wrappers.DelayObservation, delay=1),
        lambda env: wrappers.TransformObservation(env, lambda o: 47 - o % 48, None),
        partial(wrappers.FrameStackObservation, stack_size=2),
        lambda env: wrappers.RecordEpisodeStatistics(wrappers.FlattenObservation(env)),
    ],
)
def test_the_true_state_is_followed_behind_observation_wrappers(name, inner):
    env = shielded(name, inner=inner)
    assert from_gymnasium(env.env).fingerprint == env.shield.mdp.fingerprint
    for _, result in random_steps(env, 600):
        assert not failed(env, result) and (result[2] or env.model_state == env.unwrapped.s)


def test_observations_that_hide_the_only_sign_of_the_state_are_refused():
    own = Tabular(lake().unwrapped.P)
    env = ShieldWrapper(wrappers.DelayObservation(own, 1), classical(own, [5, 7, 11, 12]))
    with pytest.raises(InputError, match="DelayObservation may change the observations"):
        env.reset()


def test_state_of_need_not_know_the_copies_of_a_state():
    env = shielded("CliffWalkingSlippery-v1", "none")
    env = ShieldWrapper(env.env, env.shield, state_of=lambda o, i: {"row": o // 12, "col": o % 12})
    falls = [(env.shield.mdp.bad[env.model_state], r[1] == -100) for _, r in random_steps(env, 300)]
    assert {*falls} == {(False, False), (True, True)}


def test_variables_that_fit_several_states_are_refused():
    mdp = from_arrays(dense(lake("SFH").unwrapped.P), [2], variables={"x": [0, 0, 1]})
    env = ShieldWrapper(lake("SFH"), make_shield(mdp, "none"), state_of=lambda o, i: {"x": o // 2})
    with pytest.raises(InputError, match="Several states"):
        env.reset()


class Logged(gym.Wrapper):
    def step(self, action):
        return self.env.step(action)


class Noisy(gym.ActionWrapper):
    def action(self, action):
        return 1 if self.np_random.random() < 0.25 else action


class Patient(wrappers.TimeLimit):
    def step(self, action):
        return [self.env.step(action) for _ in range(2)][-1]


class Windy(FrozenLakeEnv):
    def step(self, action):
        return super().step(1)


class Dropped(FrozenLakeEnv):
    def reset(self, **options):
        return super().reset(**options)


def patched(layer):
    layer.step = partial(type(layer).step, layer)
    return layer


UNMODELLED = {
    "StickyAction": lambda: wrappers.StickyAction(lake(), 0.25),
    "Autoreset": lambda: wrappers.Autoreset(lake()),
    "MaxAndSkip": lambda: wrappers.MaxAndSkipObservation(wrappers.FlattenObservation(lake())),
    "TransformAction": lambda: wrappers.TransformAction(lake(), lambda a: 3 - a, None),
    "ShieldWrapper": lambda: shielded("FrozenLake-v1"),
    "Logged": lambda: wrappers.TimeLimit(Logged(lake()), 10),
    "Noisy": lambda: Noisy(lake()),
    "Patient": lambda: Patient(lake(), 10),
    "TimeLimit": lambda: patched(lake()),
    "Windy overrides the step": Windy,
    "Dropped overrides the reset": Dropped,
    "FrozenLakeEnv overrides the step": lambda: patched(FrozenLakeEnv()),
}


@pytest.mark.parametrize("name", UNMODELLED)
def test_code_that_the_table_does_not_know_is_refused_by_name(name):
    env, shield = UNMODELLED[name](), classical(lake())
    for state_of in (None, lambda observation, info: observation):
        with pytest.raises(ModelMismatch, match=name):
            ShieldWrapper(env, shield, state_of=state_of)
    if name in ("Autoreset", "ShieldWrapper"):
        with pytest.raises(InputError, match=name):
            from_gymnasium(env)
    elif name not in ("TimeLimit", "Patient"):  # whose counters make the check of the key slow
        own = make_shield(from_gymnasium(env), "classical")
        assert own.mdp.keys and len(list(random_steps(ShieldWrapper(env, own), 50))) == 50


def test_crackworld_and_taxi_are_checked_alike():
    class Leaky(CrackworldEnv):
        def step(self, action):
            return super().step(0)

    cases = {
        "Leaky": (Leaky(**HARSH), "Crackworld-v0"),
        "StickyAction": (wrappers.StickyAction(CrackworldEnv(**HARSH), 0.25), "Crackworld-v0"),
        "fickle": (gym.make("Taxi-v4", is_rainy=True, fickle_passenger=True), "Taxi-v4"),
    }
    for word, (env, name) in cases.items():
        if name == "Crackworld-v0":
            with pytest.raises(InputError, match=word):
                from_gymnasium(env)
        with pytest.raises(ModelMismatch, match=word):
            ShieldWrapper(env, shielded(name, "none").shield)


def test_an_action_wrapper_must_be_the_renumbering_that_actions_says():
    shield = classical(lake())
    wrap = partial(ShieldWrapper, shield=shield, actions=shield.mdp.actions)
    for name in ("Noisy", "StickyAction"):
        with pytest.raises(ModelMismatch, match=name):
            wrap(UNMODELLED[name]())
    with pytest.raises(ModelMismatch, match="differ for left"):
        wrap(UNMODELLED["TransformAction"]())
    inner = lake()
    with pytest.raises(ModelMismatch, match="TransformAction does more than renumber"):
        wrap(wrappers.TransformAction(inner, lambda a: (a + inner.unwrapped.s) % 4, None))
    turn = [0]
    env = wrap(wrappers.TransformAction(lake(), lambda a: (a + turn[0]) % 4, None))
    env.reset()
    turn[0] = 1
    with pytest.raises(ModelMismatch, match="TransformAction does not always"):
        env.step(0)


def test_reward_wrappers_are_refused_where_rewards_count():
    costly = partial(wrappers.TransformReward, func=lambda reward: reward - 1)
    with pytest.raises(ModelMismatch, match="TransformReward may change the rewards"):
        shielded("CliffWalking-v1", inner=costly)
    env = shielded("FrozenLake-v1", inner=costly)
    assert not any(env.shield.mdp.bad[env.model_state] for _ in random_steps(env, 300))


def test_trusted_classes_are_let_through_and_still_compared():
    inner, trust = Logged(Dropped()), [Logged, Dropped]
    env = ShieldWrapper(inner, classical(inner, trust=trust), trust=trust)
    assert not any(failed(env, result) for _, result in random_steps(env, 300))
    with pytest.raises(ModelMismatch, match="differ for left"):
        ShieldWrapper(Logged(lake(success_rate=0.5)), env.shield, trust=Logged)
    with pytest.raises(InputError, match="trust lists classes"):
        from_gymnasium(inner, trust=["Logged"])
