"""Exploring a user's environment: its key, its clock, its copies, and what is refused."""

import itertools
import random
import threading

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import wrappers
from simulated_envs import lake, play, risk
from terminal import answer, refusal

from crackworld import InputError
from mdp_export import export_model, from_gymnasium, load_model
from shields_formal import ModelMismatch, ShieldWrapper, make_shield

pytestmark = pytest.mark.filterwarnings("ignore::mdp_export.ModelWarning")


class Ledge(gym.Env):
    """Walk from 0 to 3. A hidden wind, drawn at the start, blows the walker off."""

    observation_space, action_space = gym.spaces.Discrete(4), gym.spaces.Discrete(2)

    def __init__(self, falls=None, pay=lambda env: 0, limit=None, gale=0.5):
        self.falls, self.pay, self.limit, self.gale = falls, pay, limit, gale
        self.action_space, self.spare = gym.spaces.Discrete(2), np.random.default_rng(0)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.t, self.windy = 0, 0, self.np_random.random() < 0.25
        return 0, {}

    def step(self, action):
        self.x, self.t = self.x + int(action), self.t + 1
        gust = (
            self.falls(self) if self.falls else self.windy and self.np_random.random() < self.gale
        )
        return self.x, -1 if gust else self.pay(self), gust or self.x == 3, self.t == self.limit, {}


def whole(env):
    return {"x": env.unwrapped.x, "windy": env.unwrapped.windy}


def walking(mdp):
    return np.tile([0.0, 1.0], (mdp.n_states, 1))


@pytest.mark.filterwarnings("error")
def test_a_key_of_ones_own_is_proved_and_the_environment_is_left_alone():
    env = wrappers.RecordEpisodeStatistics(Ledge(limit=8))
    env.reset(seed=3)
    before, luck = dict(vars(env.unwrapped)), env.np_random.bit_generator.state
    mdp = from_gymnasium(env, "reward<0", key=whole)
    assert risk(mdp, 3, walking(mdp)) == pytest.approx(0.25 * (1 - 0.5**3))
    assert (mdp.episode_steps, mdp.variable_names) == (8, ("x", "windy"))
    assert vars(env.unwrapped) == before and env.np_random.bit_generator.state == luck
    assert (env.episode_lengths, env.episode_count) == (0, 0)
    windy = from_gymnasium(env, lambda step: step.next_state["windy"], key=whole)
    assert risk(windy, 1) == pytest.approx(0.25)


@pytest.mark.parametrize("suffix", ["umb", "drn"])
def test_an_export_keeps_observations_and_keys(tmp_path, suffix):
    env = wrappers.FlattenObservation(Ledge(limit=8))
    mdp = from_gymnasium(env, "reward<0", key=whole)
    export_model(mdp, path := tmp_path / f"ledge.{suffix}")
    read = load_model(path)
    assert read.fingerprint == mdp.fingerprint and read.episode_steps == 8
    assert read.observations.space == env.observation_space
    assert np.array_equal(
        read.observations.take(read.observations.index).argmax(1), read.variables["x"]
    )
    with pytest.raises(InputError, match="same function as key="):
        ShieldWrapper(env, make_shield(read, "none"))
    returns, last = play(ShieldWrapper(env, make_shield(read, "none"), key=whole), 50)
    assert np.array_equal(returns < 0, read.bad[last.astype(int)]) and returns.any()


def test_time_is_part_of_the_state_only_if_the_key_says_so():
    late = Ledge(lambda env: env.t == 40, limit=50)
    with pytest.raises(InputError, match=r"merges states.*next states.*Ledge\.t"):
        from_gymnasium(late, "reward<0")
    with pytest.raises(InputError, match=r"other rewards.*Ledge\.t"):
        from_gymnasium(Ledge(pay=lambda env: 1 / env.t, limit=5), "reward<0", key=whole)
    for env in (late, wrappers.TimeLimit(Ledge(lambda env: env.t == 40), 50)):
        mdp = from_gymnasium(env, "reward<0", key=lambda e: (e.unwrapped.x, e.unwrapped.t))
        assert (risk(mdp, 39), risk(mdp, 40, 1 - walking(mdp))) == (0, 1)
    with pytest.raises(InputError, match="more than 100 states"):
        from_gymnasium(Ledge(), "reward<0", key=lambda env: env.t, max_states=100)


def test_a_key_that_is_not_proved_is_refused_unless_the_user_vouches():
    late = Ledge(lambda env: env.t == 400, limit=500)
    with pytest.raises(InputError, match=r"could not be proved.*Ledge\.t.*trust_key"):
        from_gymnasium(late, "reward<0", key_branches=300)
    with pytest.raises(InputError, match="merges states"):
        from_gymnasium(late, "reward<0", trust_key=True)
    mdp = from_gymnasium(Ledge(), "reward<0", key=whole, key_branches=300, trust_key=True)
    assert risk(mdp, 3, walking(mdp)) == pytest.approx(0.25 * (1 - 0.5**3))


def test_a_wind_that_rises_after_some_episodes_is_refused():
    class Seasons(Ledge):
        episodes = 0

        def reset(self, **options):
            self.episodes += 1
            self.gale = 0.5 if self.episodes < 10 else 0.9
            return super().reset(**options)

    with pytest.raises(InputError, match=r"merges states.*Seasons\.episodes"):
        from_gymnasium(Seasons(limit=4), "reward<0", key=whole)


def test_a_truncation_at_no_fixed_step_is_no_time_limit():
    class Tiring(Ledge):
        def step(self, action):
            self.t -= int(action)  # only waiting counts
            return super().step(action)

    with pytest.raises(InputError, match=r"no fixed step.*Tiring\.t"):
        from_gymnasium(Tiring(limit=3), "reward<0", key=whole)


class Ground:
    def __init__(self):
        self.steps = 0


ICE, ROCK = Ground(), Ground()


class Shared(Ledge):
    """Its `place` is a view of its `body`, and it tells the ground by which object it is."""

    def reset(self, **options):
        self.body = np.zeros((2, 2), int)
        self.place, self.ground = self.body[:, 1], ICE
        return super().reset(**options)

    def step(self, action):
        self.place += int(action)
        return super().step(action)


@pytest.mark.parametrize(
    "falls", [lambda env: env.body[1, 1] == 2, lambda env: env.ground in (ICE, ROCK)]
)
def test_a_copy_keeps_views_and_the_objects_that_code_names(falls):
    mdp = from_gymnasium(Shared(falls, limit=4), "reward<0")
    assert risk(mdp, 2, walking(mdp)) == 1


def wearing(env):
    ROCK.steps += 1


def rejecting(env):
    while env.np_random.integers(3) == 0:
        pass


def swallowing(env):
    try:
        return env.np_random.normal() > 1
    except Exception:
        return False


def reseeding(env):
    gym.Env.reset(env, seed=1)


def locking(env):
    env.lock = threading.Lock()


ELSEWHERE, CALLS = np.random.default_rng(0), itertools.count()
UNLISTABLE = {
    "np_random.normal": swallowing,
    "arithmetic on a uniform": lambda env: 2 * env.np_random.random() < 1,
    "endless rejection loop": rejecting,
    "a shuffle": lambda env: env.np_random.shuffle(list(range(52))),
    "NumPy's global generator": lambda env: np.random.random() < 1e-9,  # noqa: NPY002
    "Python's global generator": lambda env: random.random() < 1e-9,
    "own generator Ledge.spare": lambda env: env.spare.random() < 1e-9,
    "Ledge.action_space.sample": lambda env: env.action_space.sample() > 1,
    "a Generator that is not its np_random": lambda env: ELSEWHERE.random() < 1e-9,
    "makes a generator of its own": lambda env: np.random.default_rng().random() < 1e-9,
    "keeps state in ROCK": wearing,
    "seeds or replaces np_random": reseeding,
    "Ledge.lock, which cannot be copied": locking,
    "does not repeat itself": lambda env: next(CALLS) == 6,
    r"by default the observation\) merges.*Ledge.windy": None,
}


@pytest.mark.parametrize("name", UNLISTABLE)
def test_what_cannot_be_enumerated_is_refused_by_name(name):
    env = Ledge(UNLISTABLE[name], limit=5)
    before = dict(vars(env))
    with pytest.raises(InputError, match=name):
        from_gymnasium(env, "reward<0", key=(lambda e: (e.x, e.t)) if "repeat" in name else None)
    assert vars(env) == before


def test_starts_that_depend_on_earlier_episodes_are_refused():
    class Curriculum(Ledge):
        x = 0

        def reset(self, **options):
            reached = self.x
            super().reset(**options)
            self.x = min(reached, 1)
            return self.x, {}

    with pytest.raises(InputError, match="earlier episodes"):
        from_gymnasium(Curriculum(limit=2), "reward<0", key=lambda e: (e.x, e.windy, e.t))


def test_another_environment_is_refused_before_the_first_step():
    shield = make_shield(from_gymnasium(wrappers.StickyAction(lake(), 0.25)), "classical")
    play(ShieldWrapper(wrappers.NormalizeReward(wrappers.StickyAction(lake(), 0.25)), shield), 5)
    with pytest.raises(ModelMismatch, match="layers: FrozenLakeEnv against StickyAction"):
        ShieldWrapper(lake(), shield)
    with pytest.raises(ModelMismatch, match="the chance of state"):
        ShieldWrapper(wrappers.StickyAction(lake(), 0.3), shield)
    shield = make_shield(from_gymnasium(Ledge(limit=4), "reward<0", key=whole), "none")
    with pytest.raises(ModelMismatch, match="the chance of state"):
        ShieldWrapper(Ledge(gale=0.6), shield)


def test_a_trap_that_does_not_terminate_is_no_ending():
    class Trap(Ledge):
        def step(self, action):
            self.x = min(self.x + int(action), 1)
            return self.x, 0, False, False, {}

    env = wrappers.TimeLimit(Trap(), 9)
    mdp = from_gymnasium(env, [0])
    assert mdp.absorbing[play(ShieldWrapper(env, make_shield(mdp, "none")), 3)[1].astype(int)].all()


def test_the_command_line():
    gym.register("OwnLedge-v0", Ledge, kwargs={"limit": 8})
    task = ["exact", "--task", f"gym:{__name__}:OwnLedge-v0", "--bad", "reward<0", "--horizon", "1"]
    assert "merges states" in refusal(*task)
    task += ["--const", f"key={__name__}:whole", "--engine", "sweep"]
    assert answer(*task)["rows"][0]["viability"] == pytest.approx(1 - 0.25 * 0.5)
    twice = ["--const", "wrappers=gymnasium.wrappers:RepeatAction(num_repeats=2)"]
    assert answer(*task, *twice)["rows"][0]["viability"] == pytest.approx(1 - 0.25 * 0.75)
    assert "no Gymnasium wrapper" in refusal(*task, "--const", "wrappers=math:sqrt")
    del gym.registry["OwnLedge-v0"]
