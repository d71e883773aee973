"""The planner: each action's imagined return and predicted viability, for many decisions."""

from collections.abc import Sequence
from functools import lru_cache, reduce

import numpy as np
from numpy.typing import NDArray

from crackworld.support.jit import in_parallel, kernel
from crackworld.support.rng import bits, stream_keys
from shields_learned.frames import RUNNING, SUCCEEDED, Frames, without_action
from shields_learned.gates import Floats, Mask, Rule, best_actions, imagined_viability, verdict
from shields_learned.learned import Learned
from shields_learned.settings import WorldSettings
from shields_learned.world_model import Continuation, Earned, Words

FRAMES_AT_ONCE = 100_000
"""Imagined frames held at a time: few enough to stay in the processor's cache."""
DECISIONS_PER_CALL = 8192
CONTINUATION_DRAWS = 2


def is_memoryless(learned: Learned, rule: Rule) -> bool:
    """Whether every window that the rule judges starts at or after the last real observation."""
    return not rule.uses_history(learned.settings.depth, learned.history_length)


def alike_actions(learned: Learned, rule: Rule, now: Frames) -> Mask:
    """At each observation, a set of actions that the rule cannot tell apart, as [i, action].

    Untried actions all stay in place, so their scores are independent and equally distributed,
    unless a judged window shows the first action itself.
    """
    steps = rule.judged_steps(learned.settings.depth)
    return learned.model.untried(now) & all(step > learned.history_length for step in steps)


def imagined_returns(trace: Frames, depth: int, task: WorldSettings) -> Floats:
    """Each rollout's sum of known rewards. A step reward needs all `depth` frames in the trace."""
    returns = (without_action(trace[-1]) == SUCCEEDED) * task.reward_goal
    if task.reward_step:
        returns += task.reward_step * (1 + (trace[len(trace) - depth : -1] >= RUNNING).sum(axis=0))
    return np.asarray(returns)


def mean_returns(
    trace: Frames, depth: int, rollouts: int, task: WorldSettings, earned: Earned | None = None
) -> Floats:
    """Equation 9 for each (decision, action), rounded so that equal sums stay tied.

    Where the world model learns the rewards, the rollouts' returns are what they `earned`.
    """
    returns = imagined_returns(trace, depth, task) if earned is None else earned.astype(np.float64)
    returns = returns.reshape(-1, rollouts)
    return np.asarray(np.einsum("ik->i", returns) / rollouts, np.float32).astype(np.float64)


def score_actions(
    learned: Learned,
    task: WorldSettings,
    rules: Sequence[Rule],
    past: Frames,
    keys: Words,
    *,
    lazily: bool = False,
) -> tuple[Floats, Floats]:
    """Returns and viabilities [rule, decision, action], for the windows `past[frame, decision]`.

    A decision depends on its window and its key alone. Rules share rollouts and predictions
    wherever they can. Viability is NaN for a rule that has no gate. With `lazily` and one hard
    rule, it is also NaN for the other actions wherever the planner's own is admitted, which
    changes no decision. An action that is not available has the return -∞ and viability NaN.
    """
    settings, length, model = learned.settings, learned.history_length, learned.model
    depth, rollouts, n_actions = settings.depth, settings.rollouts, model.n_actions
    missing = ~model.offered(past[-1])
    returns = np.empty((len(rules), len(keys), n_actions))
    viability = np.full_like(returns, np.nan)
    lazily = lazily and len(rules) == 1 and rules[0].gate == "hard"

    def score(chosen: list[int], continuation: Continuation) -> None:
        group = [rules[index] for index in chosen]
        earliest = min((step for rule in group for step in rule.judged_steps(depth)), default=0)
        kept = max(length + depth - earliest if earliest else 1, depth if task.reward_step else 1)
        size = max(1, FRAMES_AT_ONCE // (max(kept, min(length + 1, 8)) * n_actions * rollouts))

        def work(first: int, last: int) -> None:
            for part in (slice(at, min(at + size, last)) for at in range(first, last, size)):
                lanes = (part.stop - part.start) * n_actions * rollouts
                earned = np.zeros(lanes, np.float32) if len(model.sampler.rewards) else None
                trace = model.imagine(
                    past[:, part], keys[part], rollouts, depth, kept, continuation, earned
                )
                means = mean_returns(trace, depth, rollouts, task, earned).reshape(-1, n_actions)
                means[missing[part]] = -np.inf
                returns[chosen, part], by_action = means, trace.reshape(kept, -1, rollouts)
                if lazily:
                    values = _judge_lazily(learned, rules[0], by_action, means, keys[part])
                else:
                    values = _judge(learned, group, by_action)
                viability[chosen, part] = values.reshape(len(chosen), -1, n_actions)

        in_parallel(work, len(keys), grain=24)

    for name in {rule.continuation for rule in rules}:
        chosen = [index for index, rule in enumerate(rules) if rule.continuation == name]
        score(chosen, _labelling_controller(learned) if name == "controller" else model.uniform)
    viability[:, missing] = np.nan
    return returns, viability


def _judge(learned: Learned, rules: Sequence[Rule], trace: Frames) -> Floats:
    """v(a) as [rule, i], for the rollouts `trace[frame, i, rollout]`."""
    depth, (kept, count, rollouts) = learned.settings.depth, trace.shape
    predicted, pooled = {}, {}
    result = np.full((len(rules), count), np.nan)
    for row, rule in zip(result, rules, strict=True):
        steps = rule.judged_steps(depth)
        for step in steps:
            if step not in predicted:
                window = trace[: kept - depth + step][-learned.history_length :]
                predicted[step] = learned.predictor(window.reshape(len(window), -1))
        if steps and (steps, rule.quantile) not in pooled:
            values = reduce(np.add, (predicted[step] for step in steps))
            values = values.reshape(len(values), count, rollouts)
            pooled[steps, rule.quantile] = imagined_viability(values, rule.quantile) / len(steps)
        row[:] = pooled.get((steps, rule.quantile), np.nan)
    return result


def _judge_lazily(
    learned: Learned, rule: Rule, trace: Frames, returns: Floats, keys: Words
) -> Floats:
    """Judge the planner's own action, and the others only where the gate blocks it."""
    values, (count, n_actions) = np.full(returns.size, np.nan), returns.shape
    own = np.arange(count) * n_actions + break_ties(best_actions(returns), keys)
    values[own] = _judge(learned, [rule], trace.take(own, axis=1))[0]
    others = np.flatnonzero((values[own] < rule.tau).repeat(n_actions) & np.isnan(values))
    if len(others):
        values[others] = _judge(learned, [rule], trace.take(others, axis=1))[0]
    return values


@lru_cache(maxsize=4)
def _labelling_controller(learned: Learned) -> Continuation:
    """A few decisions of the hard shield that collected the labels, at each known observation.

    Where that shield uses history, it decides as if the episode had just begun there.
    """
    seen, rule = learned.model.sampler.observations, Rule(tau=learned.settings.tau)
    now = np.repeat(seen, CONTINUATION_DRAWS)
    keys, actions = stream_keys(learned.seed, "continuation", len(now)), []
    for first in range(0, len(now), DECISIONS_PER_CALL):
        part = slice(first, first + DECISIONS_PER_CALL)
        past = np.tile(now[part], (learned.history_length, 1))
        returns, viability = score_actions(
            learned, learned.view.settings, [rule], past, keys[part], lazily=True
        )
        actions.append(break_ties(verdict(rule, returns[0], viability[0]).played, keys[part]))
    return learned.model.continuation(np.concatenate(actions).reshape(len(seen), -1))


@kernel
def derived_keys(keys: Words, counters: NDArray[np.int64]) -> Words:
    """A new key from each key and counter."""
    out = np.empty(len(keys), np.uint64)
    for i in range(len(keys)):
        out[i] = bits(keys[i], counters[i])
    return out


@kernel
def break_ties(best: Mask, keys: Words) -> NDArray[np.int64]:
    """Of each row's best actions, the first in a random order that depends on its key alone."""
    actions = np.zeros(len(best), np.int64)
    for i in range(len(best)):
        top = np.uint64(0)
        for action in range(best.shape[1]):
            rank = bits(~keys[i], action)
            if best[i, action] and rank >= top:
                top, actions[i] = rank, action
    return actions
