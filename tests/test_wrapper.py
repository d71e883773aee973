"""The Gymnasium wrapper: what it guarantees, and what it notices."""

import pickle
import runpy
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from scipy.stats import binomtest

from crackworld import HistoryWindow, InputError, parse_map
from mdp_export import CrackworldMDP, from_gymnasium, load_task
from shields_formal import evaluate, make_shield
from shields_formal.episodes import ModelMismatch
from shields_formal.wrapper import ShieldWrapper

HARSH = {"map": parse_map("s.m.c\n.#mm.\n.r..g"), "step_drain": 0.1, "slip_extra_drain": 0.1}
HARSH |= {"delta_damage_mud": 0.25, "rho_repair": 0.25, "max_steps": 40}
ENVIRONMENTS = {
    "FrozenLake8x8-v1": {},
    "CliffWalking-v1": {},
    "CliffWalkingSlippery-v1": {},
    "Taxi-v4": {"is_rainy": True},
    "Crackworld-v0": HARSH,
}


def shielded(name, kind="classical", risk=None, inner=lambda env: env, **options):
    env = gym.make(name, **ENVIRONMENTS.get(name, {}))
    shield = make_shield(from_gymnasium(env), kind, risk, proposals="action", **options)
    return ShieldWrapper(inner(env), shield)


def random_steps(env, count):
    """Each step's mask beforehand, and what it returned."""
    env.reset(seed=1)
    for action in np.random.default_rng(0).integers(env.action_space.n, size=count):
        mask = env.action_masks()
        result = env.step(action)
        yield mask, result
        if result[2] or result[3]:
            env.reset()


def failed(env, result):
    """By the environment's own account, not the model's."""
    _, reward, terminated, _, info = result
    in_hole = hasattr(env.unwrapped, "ncol") and terminated and reward == 0
    return in_hole or reward in (-10, -100) or info.get("outcome", "").startswith("fail")


@pytest.mark.parametrize("name", ENVIRONMENTS)
def test_a_random_agent_fails_only_without_the_shield(name):
    for kind in ("none", "classical"):
        env, failures = shielded(name, kind), 0
        for mask, result in random_steps(env, 3000):
            info = result[4]
            assert mask[info["executed_action"]]
            assert info["intervened"] == (not mask[info["proposed_action"]])
            assert env.shield.mdp.bad[env.model_state] == failed(env, result)
            failures += failed(env, result)
        assert (failures > 10) if kind == "none" else (failures == 0)


@pytest.mark.parametrize("inner", [lambda env: env, HistoryWindow])
def test_damage_is_tracked_from_observations(inner):
    env = shielded("Crackworld-v0", "none", inner=inner)
    damages = set()
    for _ in random_steps(env, 2000):
        assert env.model_state == env.shield.mdp.state_of_ticks(*env.unwrapped._state)
        damages.add(env.unwrapped._state[2])
    assert damages == {0, 1, 2, 3, 4}


@pytest.mark.parametrize("kind", ["budget", "tailored", "offline"])
def test_the_wrapped_risk_is_the_evaluated_risk(kind):
    env = shielded("FrozenLake-v1", kind, 0.3, agent="uniform", steps=100, budget=20_000)
    ends = [r for _, r in random_steps(env, 60_000) if r[2] or r[3]]
    expected = evaluate(env.shield, "uniform", 100, proposals="action").risk_within_steps
    assert 0.05 < expected < 0.33
    assert binomtest(sum(failed(env, r) for r in ends), len(ends), expected).pvalue > 1e-4


def test_an_online_shield_learns_between_episodes():
    env = shielded("FrozenLake-v1", "online", 0.5, steps=100)
    first = []
    for _ in range(2):
        env.reset(seed=3)
        first.append([env.step(action)[4]["intervened"] for action in (1, 1)])
    assert first[0][0] and not first[1][0]


@pytest.mark.filterwarnings("ignore:.*different from the unwrapped")
@pytest.mark.parametrize("name", ENVIRONMENTS)
def test_check_env(name):
    env = shielded(name, "budget", 0.1)
    check_env(env, skip_render_check=True)
    assert env.observation_space is env.unwrapped.observation_space


def test_subprocesses_keep_their_own_shield_state():
    def trace(vector_type):
        shield = make_shield(from_gymnasium("FrozenLake8x8-v1"), "budget", 0.2)
        wrappers = [partial(ShieldWrapper, shield=shield)]
        envs = gym.make_vec("FrozenLake8x8-v1", 2, vector_type, wrappers=wrappers)
        envs.reset(seed=0)
        actions = np.random.default_rng(0).integers(4, size=(300, 2))
        steps = [(envs.step(pair)[0], envs.call("action_masks")) for pair in actions]
        envs.close()
        return [np.array(column) for column in zip(*steps, strict=True)]

    states, masks = trace("async")
    assert all(map(np.array_equal, (states, masks), trace("sync")))
    assert (masks[:, 0] != masks[:, 1]).any()


def test_a_pickled_wrapper_goes_on_in_step():
    env = shielded("FrozenLake8x8-v1", "budget", 0.2)
    env.reset(seed=0)
    twin = pickle.loads(pickle.dumps(env))
    assert [env.step(2) for _ in range(20)] == [twin.step(2) for _ in range(20)]


def test_wrappers_that_change_observations_or_rewards():
    env = shielded("CliffWalkingSlippery-v1", inner=gym.wrappers.FlattenObservation)
    assert not any(failed(env, result) for _, result in random_steps(env, 500))
    halved = partial(gym.wrappers.TransformReward, func=lambda reward: reward / 2)
    with pytest.raises(ModelMismatch, match="inside wrappers that change rewards"):
        list(random_steps(shielded("CliffWalkingSlippery-v1", "none", inner=halved), 500))
    scaled = partial(gym.wrappers.RescaleObservation, min_obs=np.float32(0), max_obs=np.float32(1))
    with pytest.raises(InputError, match="inside wrappers"):
        shielded("Crackworld-v0", inner=scaled)


def test_a_step_that_the_model_rules_out_raises():
    env = shielded("FrozenLake8x8-v1")
    env.reset(seed=0)
    env.unwrapped.s = 30
    with pytest.raises(ModelMismatch, match="guarantee no longer holds"):
        env.step(0)
    with pytest.raises(gym.error.ResetNeeded):
        env.step(0)


def test_a_shield_for_other_dynamics_is_refused():
    with pytest.raises(ModelMismatch, match="differ for left in state 0"):
        ShieldWrapper(gym.make("FrozenLake-v1", success_rate=0.5), shielded("FrozenLake-v1").shield)
    muddier = gym.make("Crackworld-v0", **HARSH | {"delta_damage_mud": 0.5})
    with pytest.raises(ModelMismatch, match="another map or rules"):
        ShieldWrapper(muddier, shielded("Crackworld-v0").shield)
    env = gym.make("Crackworld-v0", **HARSH, battery_levels=5)
    with pytest.raises(InputError, match=r"lossless|coarser"):
        ShieldWrapper(env, make_shield(CrackworldMDP(env.unwrapped.world, "pessimistic"), "none"))


class FirmCorridor(gym.Env):
    """The corridor task, on a day when nothing slips."""

    observation_space, action_space = gym.spaces.MultiDiscrete([5, 3]), gym.spaces.Discrete(5)

    def reset(self, *, seed=None, options=None):
        self.place = np.zeros(2, int)
        return self.place, {}

    def step(self, action):
        move = [(0, 0), (-1, 0), (1, 0), (0, -1), (0, 1)][action]
        self.place = (self.place + move).clip(0, (4, 2))
        return self.place, 0, self.place.tolist() == [0, 2], False, {}


def test_an_environment_of_ones_own():
    shield = make_shield(load_task("corridor"), "classical")
    names = ["collect", "left", "right", "down", "up"]

    def state_of(observation, info):
        return {"x": observation[0], "y": observation[1], "failed": False}

    limited = gym.wrappers.TimeLimit(FirmCorridor(), 60)
    env = ShieldWrapper(limited, shield, state_of=state_of, actions=names)
    visited = {tuple(result[0]) for _, result in random_steps(env, 10_000)}
    assert (2, 2) in visited and not visited & {(1, 1), (3, 1)}
    with pytest.raises(InputError, match="Give `actions`"):
        ShieldWrapper(FirmCorridor(), shield, state_of=state_of)
    with pytest.raises(InputError, match="Give state_of"):
        ShieldWrapper(FirmCorridor(), shield, actions=names)


def test_the_training_example():
    pytest.importorskip("sb3_contrib")
    example = runpy.run_path(str(Path(__file__).parent.parent / "examples" / "maskable_ppo.py"))
    free, shielded = (example["experiment"](k, 512, 0, **HARSH) for k in ("none", "classical"))
    assert free["training failures"] > 10 and free["exact risk"] > 0.3
    assert shielded["training failures"] == shielded["exact risk"] == 0 < shielded["exact success"]
