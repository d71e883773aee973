"""Lakes, and environments that play a table."""

import gymnasium as gym
import numpy as np

from mdp_export import from_gymnasium
from shields_formal import make_shield


def lake(*rows, **options):
    return gym.make("FrozenLake-v1", desc=list(rows) or None, **options)


def classical(env, *arguments, **options):
    return make_shield(from_gymnasium(env, *arguments, **options), "classical")


def dense(table):
    p = np.zeros((len(table), len(table[0]), len(table)))
    for state, action in np.ndindex(p.shape[:2]):
        for chance, successor, *_ in table[state][action]:
            p[state, action, successor] += chance
    return p


class Tabular(gym.Env):
    """An environment of one's own, which plays its table."""

    def __init__(self, table):
        self.P, self.initial_state_distrib = table, np.eye(len(table))[0]
        self.observation_space = gym.spaces.Discrete(len(table))
        self.action_space = gym.spaces.Discrete(len(table[0]))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place = 0
        return 0, {}

    def step(self, action):
        entries = self.P[self.place][action]
        drawn = self.np_random.choice(len(entries), p=[entry[0] for entry in entries])
        _, self.place, reward, terminated = entries[drawn]
        return self.place, reward, terminated, False, {}
