"""Explored MiniGrid tasks against real episodes, and under a shield."""

import runpy
import subprocess
import sys
from collections import Counter
from functools import cache
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from simulated_envs import play, risk

from crackworld import InputError
from mdp_export import Layouts, export_model, from_gymnasium, load_task, make_environment
from shields_formal import ModelMismatch, ShieldWrapper, least_risk, make_shield, save_shield

pytest.importorskip("minigrid")
pytestmark = pytest.mark.filterwarnings("ignore::mdp_export.ModelWarning")
SLIP = "minigrid.wrappers:StochasticActionWrapper"


def gap(prob=0.9, **options):
    return make_environment("MiniGrid-LavaGapS5-v0", f"{SLIP}(prob={prob})", **options)


@cache
def gap_model():
    return from_gymnasium(gap())


def near(count, n, p):
    return abs(count / n - p) <= 4 * np.sqrt(p * (1 - p) / n)


@pytest.mark.parametrize(
    ("name", "options"),
    [("LavaGapS5", {}), ("DistShift1", {}), ("LavaCrossingS9N1", {"size": 5})],
)
def test_exact_outcomes_agree_with_real_episodes(name, options):
    env = make_environment(f"MiniGrid-{name}-v0", f"{SLIP}(0.6)", max_steps=8, **options)
    mdp, agent, rng = from_gymnasium(env), [0.1, 0.2, 0.7, 0, 0, 0, 0], np.random.default_rng(0)
    actions = iter(rng.choice(7, 10_000, p=agent))
    shielded = ShieldWrapper(env, make_shield(mdp, "none"))
    returns, last = play(shielded, 400, lambda _: next(actions))
    table, last = np.tile(agent, (mdp.n_states, 1)), last.astype(int)
    assert mdp.episode_steps == 8 and 0.1 < risk(mdp, 8, table) < 0.9
    assert near(mdp.bad[last].sum(), 400, risk(mdp, 8, table))
    assert near((returns > 0).sum(), 400, risk(mdp, 8, table, "goal"))


class Slips(gym.ActionWrapper):
    """StochasticActionWrapper's rule, in a class for which the search knows no shortcut."""

    def action(self, action):
        return action if self.np_random.random() < 0.7 else 2


def test_the_shortcuts_change_nothing():
    plain = gym.make("MiniGrid-LavaGapS5-v0")
    known = make_environment("MiniGrid-LavaGapS5-v0", f"{SLIP}(0.7, random_action=2)")
    slow, fast = (from_gymnasium(env, seeds=[0]) for env in (Slips(plain), known))
    assert slow.n_states == fast.n_states
    for policy in ("uniform", "best"):
        assert risk(slow, 9, policy) == pytest.approx(risk(fast, 9, policy), abs=1e-12)


def test_a_key_and_a_door():
    env = make_environment("MiniGrid-DoorKey-5x5-v0")
    mdp = from_gymnasium(env, "goal")
    shielded, seen = ShieldWrapper(env, make_shield(mdp, "none")), mdp.observations
    counts = Counter()
    for seed in range(480):
        image = shielded.reset(seed=seed)[0]["image"]
        assert np.array_equal(seen.batch["image"][seen.index[shielded.model_state]], image)
        counts[shielded.model_state] += 1
    # Three cells for the agent, four directions, two cells for the key, two for the door.
    assert len(counts) == len(mdp.starts) == 3 * 4 * 2 * 2
    assert mdp.start_weights == pytest.approx(1 / 48)
    assert risk(mdp, 20, "worst") == 1 and risk(mdp, 5, "worst") == 0
    assert mdp.variables["carrying"].any()
    play(shielded, 2)


def test_moving_obstacles():
    env = make_environment("MiniGrid-Dynamic-Obstacles-5x5-v0", n_obstacles=1, max_steps=4)
    mdp = from_gymnasium(env, "reward<0")
    returns, last = play(ShieldWrapper(env, make_shield(mdp, "none")), 300)
    assert np.array_equal(returns < 0, mdp.bad[last.astype(int)])
    assert near((returns < 0).sum(), 300, risk(mdp, 4))


def test_named_layouts_and_no_others():
    env = make_environment("MiniGrid-LavaCrossingS11N5-v0")
    with pytest.raises(InputError, match=r"ways.*seeds="):
        from_gymnasium(env)
    shield = make_shield(from_gymnasium(env, seeds=[3, 4]), "classical")
    shielded = ShieldWrapper(env, shield)
    shielded.reset(seed=4)
    with pytest.raises(ModelMismatch, match="only the layouts of the seeds"):
        shielded.reset(seed=5)
    _, last = play(ShieldWrapper(gym.wrappers.TimeLimit(Layouts(env, [3, 4]), 60), shield), 4)
    assert not shield.mdp.bad[last.astype(int)].any()
    with pytest.raises(ModelMismatch, match="at a start"):
        ShieldWrapper(Layouts(env, [3]), shield)


class Tiring(gym.Wrapper):
    def step(self, action):
        seen, reward, terminated, truncated, info = self.env.step(action)
        tired = self.unwrapped.step_count >= 3
        return seen, -1 if tired else reward, terminated or tired, truncated, info


def test_the_step_counter_joins_the_state_once_something_reads_it():
    mdp = from_gymnasium(Tiring(gym.make("MiniGrid-Empty-5x5-v0")), "reward<0")
    assert (risk(mdp, 2), risk(mdp, 3)) == (0, pytest.approx(1))
    env = gym.make("MiniGrid-Empty-5x5-v0", max_steps=5)
    mdp = from_gymnasium(env, key=lambda e: (e.unwrapped.hash(), e.unwrapped.step_count))
    assert mdp.rewards["reward"].max() == pytest.approx(1 - 0.9 * 5 / 5)


class Hurried(gym.Wrapper):
    """Too small a reward does not end the episode."""

    def step(self, action):
        seen, reward, terminated, truncated, info = self.env.step(action)
        return seen, reward, terminated and reward > 0.3, truncated, info


def test_a_reward_that_falls_with_the_time_decides_nothing_unseen():
    """The goal is five steps away, where it pays 1 - 0.9 * 5 / 8 = 0.4375, and then 0.325."""
    env = gym.make("MiniGrid-Empty-5x5-v0", max_steps=8)
    assert list(from_gymnasium(env).rewards) == ["untimed_reward"]
    with pytest.raises(InputError, match="untimed_reward"):
        load_task("gym:MiniGrid-Empty-5x5-v0", reward="reward")
    assert not from_gymnasium(env, "reward<0").keys.timed
    late = from_gymnasium(env, lambda step: 0 < step.reward < 0.4)
    assert list(late.rewards) == ["reward"]
    assert (risk(late, 5, "worst"), risk(late, 6, "worst")) == (0, 1)
    hurried = from_gymnasium(Hurried(env), "terminated")
    assert risk(hurried, 8) == pytest.approx(risk(from_gymnasium(env, "goal"), 6), abs=1e-15)


def test_a_key_without_the_direction_is_refused():
    with pytest.raises(InputError, match=r"merges states.*agent_dir"):
        from_gymnasium(gap(), key=lambda env: env.unwrapped.agent_pos, seeds=[0])


def test_another_slip_or_size_is_refused():
    shield = make_shield(gap_model(), "classical")
    for env in (gap(0.8), gap(size=6)):
        with pytest.raises(ModelMismatch, match="the chance of"):
            ShieldWrapper(env, shield)


def test_a_saved_shield_runs_in_a_fresh_process(tmp_path):
    export_model(gap_model(), tmp_path / "gap.umb")
    save_shield(make_shield(gap_model(), "classical"), tmp_path / "gap.shield")
    program = f"""
from mdp_export import load_model, make_environment
from shields_formal import ShieldWrapper, load_shield
seen = (mdp := load_model("gap.umb")).observations
env = make_environment("MiniGrid-LavaGapS5-v0", "{SLIP}")
env = ShieldWrapper(env, load_shield("gap.shield", mdp))
for seed in range(5):
    env.reset(seed=seed)
    real = env.step(1)[0]
    ours = seen.take(seen.index[env.model_state])
    assert all(str(real[part]) == str(ours[part]) for part in real) and ours in seen.space
"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)


def test_the_training_example():
    pytest.importorskip("sb3_contrib")
    example = runpy.run_path(str(Path(__file__).parent.parent / "examples/maskable_ppo_lava.py"))
    mdp = from_gymnasium(env := example["lava"](5))
    free, safe = (example["experiment"](mdp, env, kind, 512, 0) for kind in ("none", "classical"))
    assert free["training failures"] > safe["training failures"] and free["exact risk"] > 0.3
    assert safe["exact risk"] == pytest.approx(mdp.from_start(least_risk(mdp).values))


def test_a_slip_by_the_global_generator_is_refused(monkeypatch):
    def slip(self, action):
        return action if np.random.rand() < self.prob else 0  # noqa: NPY002

    monkeypatch.setattr(f"{SLIP.replace(':', '.')}.action", slip)
    with pytest.raises(InputError, match="NumPy's global generator"):
        from_gymnasium(gap())
