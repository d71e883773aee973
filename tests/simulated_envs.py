"""Playing explored environments, and their exact risk."""

import gymnasium as gym
import numpy as np

from shields_formal import reach_probability


def risk(mdp, steps, policy="uniform", target="bad"):
    return mdp.from_start(reach_probability(mdp, policy, [steps], target=target, engine="sweep")[0])


def lake():
    return gym.make("FrozenLake-v1")


def play(env, episodes, policy=None):
    """The return of each episode, and its last state in the model."""
    env.reset(seed=0)
    env.action_space.seed(0)
    results = []
    for _ in range(episodes):
        seen, ended, total = env.reset()[0], [False], 0
        while not any(ended):
            seen, reward, *ended, _ = env.step(
                policy(seen) if policy else env.action_space.sample()
            )
            total += reward
        results.append((total, env.model_state))
    return np.array(results).T
