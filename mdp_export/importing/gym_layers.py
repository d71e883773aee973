"""What the wrappers and subclasses around a Gymnasium environment may change.

A transition table describes the bare environment. This is the one place that decides whether it
still describes the whole: code that is not listed as harmless may change anything.
"""

from collections.abc import Collection
from enum import Flag, auto
from typing import Any

import gymnasium as gym

from crackworld import InputError


class Effect(Flag):
    """What a wrapper may change. Cutting an episode short by truncation is no change."""

    NOTHING = 0
    OBSERVATIONS = auto()
    REWARDS = auto()
    ACTIONS = auto()
    DYNAMICS = auto()


_KNOWN = {
    Effect.NOTHING: (
        "gymnasium.Env", "gymnasium.Wrapper", "gymnasium.TimeLimit", "gymnasium.OrderEnforcing",
        "gymnasium.PassiveEnvChecker", "gymnasium.RecordEpisodeStatistics", "gymnasium.RecordVideo",
        "gymnasium.RenderCollection", "gymnasium.HumanRendering", "stable_baselines3.Monitor",
    ),
    Effect.OBSERVATIONS: (
        "gymnasium.ObservationWrapper", "gymnasium.DelayObservation",
        "gymnasium.FrameStackObservation", "gymnasium.TimeAwareObservation",
        "crackworld.HistoryWindow", "sb3_contrib.TimeFeatureWrapper",
        "minigrid.DirectionObsWrapper",
    ),
    Effect.REWARDS: (
        "gymnasium.RewardWrapper", "gymnasium.NormalizeReward", "minigrid.ActionBonus",
        "minigrid.PositionBonus",
    ),
    Effect.ACTIONS: ("gymnasium.ActionWrapper",),
}  # fmt: skip
EFFECTS = {name: effect for effect, names in _KNOWN.items() for name in names}
"""By package and class, the effect of a `step` and `reset`. Subclasses inherit it with them."""

NOISY_ACTIONS = ("gymnasium.StickyAction", "minigrid.StochasticActionWrapper")
"""These change actions at random, but keep their numbering."""

Trust = type | Collection[type]
"""Classes of wrappers or environments that the user vouches for."""


def name_of(base: Any) -> str:
    """What messages call a bare environment."""
    return str(base.spec.id if base.spec else type(base).__name__)


def is_stock(base: Any, package: str) -> bool:
    """Whether a bare environment is of a package's own class, with no method replaced."""
    replaced = any(callable(getattr(type(base), name, None)) for name in vars(base))
    return type(base).__module__.startswith(f"{package}.") and not replaced


def class_name(kind: type) -> str:
    """A class as the tables here name it."""
    return f"{kind.__module__.partition('.')[0]}.{kind.__name__}"


def _authors(layer: Any, method: str) -> list[type]:
    """The classes whose code for `method` may run. An assignment to the object counts too."""
    codes = [(type(layer), vars(layer).get(method))]
    codes += [(kind, vars(kind).get(method)) for kind in type(layer).__mro__ if kind is not gym.Env]
    return [kind for kind, code in codes if code and not hasattr(code, "__isabstractmethod__")]


def effect_of(wrapper: gym.Wrapper[Any, Any, Any, Any]) -> Effect:
    """All that one wrapper may change."""
    effect = Effect.DYNAMICS if vars(wrapper).keys() & {"step", "reset"} else Effect.NOTHING
    for kind in (*_authors(wrapper, "step"), *_authors(wrapper, "reset")):
        effect |= EFFECTS.get(class_name(kind), Effect.DYNAMICS)
    return effect | Effect.DYNAMICS if class_name(type(wrapper)) in NOISY_ACTIONS else effect


def remembers_steps(wrapper: gym.Wrapper[Any, Any, Any, Any]) -> bool:
    """Whether a wrapper has code of its own between steps, where it may keep what it has seen."""
    plain = {"gymnasium.ObservationWrapper", "gymnasium.Wrapper", "minigrid.DirectionObsWrapper"}
    authors = set(map(class_name, (*_authors(wrapper, "step"), *_authors(wrapper, "reset"))))
    return not isinstance(wrapper, gym.ObservationWrapper) or bool(authors - plain)


def may_change_observations(wrapper: gym.Wrapper[Any, Any, Any, Any]) -> bool:
    """Whether a wrapper may show something other than the environment inside it does."""
    other_space = wrapper.observation_space != wrapper.env.observation_space
    return other_space or Effect.OBSERVATIONS in effect_of(wrapper)


def may_renumber(wrapper: gym.Wrapper[Any, Any, Any, Any]) -> bool:
    """Whether an action's number may mean another action inside this wrapper."""
    if wrapper.action_space != wrapper.env.action_space:
        return True
    return isinstance(wrapper, gym.ActionWrapper) and class_name(type(wrapper)) not in NOISY_ACTIONS


def _is_trusted(layer: gym.Env[Any, Any], trust: Trust) -> bool:
    kinds = tuple(trust) if isinstance(trust, Collection) else (trust,)
    if not all(isinstance(kind, type) for kind in kinds):
        raise InputError(f"trust lists classes, such as [MyWrapper]; got {trust!r}.")
    return isinstance(layer, kinds)


def wrappers_of(env: gym.Env[Any, Any], trust: Trust = ()) -> list[Any]:
    """The wrappers around an environment, from the outside in, less those of a trusted class."""
    if not isinstance(env, gym.Wrapper):
        return []
    return [env] * (not _is_trusted(env, trust)) + wrappers_of(env.env, trust)


def wrapper_problem(wrappers: list[Any], effects: Effect, remedy: str) -> str | None:
    """A message that names the first wrapper that may have one of `effects`, if there is one."""
    for wrapper in wrappers:
        if found := effect_of(wrapper) & effects:
            name, what = type(wrapper).__name__, str([*found][-1].name).lower()
            return (
                f"The wrapper {name} may change the {what}, and the model would not know. "
                f"{remedy} If the model is right with it, say trust=[{name}]."
            )
    return None


def base_problem(base: gym.Env[Any, Any], trust: Trust) -> str | None:
    """Why a bare environment's own code may depart from its table or its world, if it may."""
    if getattr(base, "fickle_passenger", False):
        return "Taxi's table leaves out the fickle passenger. Use from_gymnasium(env)."
    for method in () if _is_trusted(base, trust) else ("step", "reset"):
        if len(authors := _authors(base, method)) > 1:
            name = type(base).__name__
            return (
                f"{name} overrides the {method}() of {authors[-1].__name__}, so it may not do what "
                f"its transition table or its starts say. If it does, say trust=[{name}]."
            )
    return None
