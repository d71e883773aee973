"""An environment that can be asked for all the outcomes of `reset`, and of each action."""

import math
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import gymnasium as gym

from crackworld import InputError
from mdp_export.importing.gym_layers import (
    Effect,
    Trust,
    class_name,
    effect_of,
    name_of,
    wrappers_of,
)
from mdp_export.importing.simulators.draws import Unlistable
from mdp_export.importing.simulators.known import EnvKind, NoRoom, env_kind_of
from mdp_export.importing.simulators.layouts import Layouts
from mdp_export.importing.simulators.named import is_formula
from mdp_export.importing.simulators.sandbox import Sandbox, numpy_state
from mdp_export.keys import Ending, Key
from mdp_export.observations import hashable

MAX_BRANCHES = 20_000_000
"""The most calls of `reset` and `step` for one model."""
QUIET_SECONDS = 5
"""The time between lines of progress."""

SLIPPERY = "minigrid.StochasticActionWrapper"
MEMORY: dict[str, tuple[str, ...]] = {
    "gymnasium.StickyAction": ("last_action", "is_sticky_actions", "num_repeats", "repeats_taken"),
    **dict.fromkeys(("gymnasium.RepeatAction", "gymnasium.MaxAndSkipObservation"), ()),
    **dict.fromkeys((SLIPPERY, "minigrid.NoDeath", "minigrid.MoveActionWrapper"), ()),
    **dict.fromkeys(("gymnasium.ClipReward", "mdp_export.Layouts"), ()),
}
"""Wrappers whose code is known, and all the attributes that their next step depends on."""
REFUSED = {
    "gymnasium.Autoreset": "joins episodes. Put it outside",
    "shields_formal.ShieldWrapper": "is part of the agent. Pass the environment inside it",
    "minigrid.ReseedWrapper": "repeats the luck of each step too. Use mdp_export.Layouts",
    **dict.fromkeys(
        ("gymnasium.NormalizeReward", "minigrid.ActionBonus", "minigrid.PositionBonus"),
        "pays by all earlier episodes. Put it outside",
    ),
}

Identity = tuple[Any, tuple[Any, ...]]
"""What tells states apart: the key, and the values of the marks."""


class StepOutcome(NamedTuple):
    state: Identity
    ending: Ending
    reward: float


Row = dict[StepOutcome, float]
Visit = Callable[[StepOutcome, Any], None]
"""Hears of an outcome and its observation, while the environment is in that state."""


class Reader:
    """Reads the state of an environment, borrowed or running."""

    def __init__(self, env: gym.Env[Any, Any], key: Key | None, timed: bool) -> None:
        self.env, self.own_key, self.kind = env, key, env_kind_of(env.unwrapped, timed)
        self._memory = [
            (wrapper, attribute)
            for wrapper in wrappers_of(env)
            for kind in type(wrapper).__mro__
            for attribute in MEMORY.get(class_name(kind), ())
        ]
        self._shown = env.env if isinstance(env, Layouts) else env
        self._plain = key is None and type(self.kind) is not EnvKind

    def key(self, observation: Any) -> Any:
        return self.kind.key(observation) if self.own_key is None else self.own_key(self._shown)

    def marks(self) -> list[tuple[str, Any]]:
        held = [(name, getattr(wrapper, name)) for wrapper, name in self._memory]
        return [*self.kind.marks().items(), *((k, -1 if v is None else int(v)) for k, v in held)]

    def identity(self, observation: Any) -> Identity:
        key = self.key(observation)
        return key if self._plain else hashable(key), tuple([value for _, value in self.marks()])


class GymSimulator(Reader):
    """Made by `borrowed`. A copy is a state of the environment, as `sandbox.save` gives it."""

    def __init__(self, env: gym.Env[Any, Any], key: Key | None, trust: Trust, timed: bool) -> None:
        super().__init__(env, key, timed)
        self.name, space = name_of(env.unwrapped), env.action_space
        if not isinstance(space, gym.spaces.Discrete) or space.start:
            raise InputError(
                f"{self.name} has the actions {space}. A model needs Discrete ones from 0."
            )
        self.n_actions = int(space.n)
        wrappers = wrappers_of(env, trust)
        for wrapper in wrappers:
            for kind in type(wrapper).__mro__:
                if reason := REFUSED.get(class_name(kind)):
                    raise InputError(f"The wrapper {type(wrapper).__name__} {reason}.")
        self.shaping = [w for w in wrappers if effect_of(w) & ~Effect.OBSERVATIONS]
        """The wrappers that may change steps or starts."""
        self.complete = key is None and self.kind.stock and all(map(_is_known, self.shaping))
        """Whether the key is known to hold all that matters, so that it needs no check."""
        self.branches = self.states = 0
        self.doing, self._spoke = "", time.monotonic()
        self.sandbox = Sandbox(env, trust, self.kind.constant if self.complete else ())

    def prepare(self) -> None:
        self.kind.prepare(self.sandbox.draws, self.own_key is not None)
        self._mix = self._slips()
        self.unused = self.sandbox.save()

    def _slips(self) -> list[dict[int, float]] | None:
        """If the outermost change of actions is MiniGrid's slip, which has no memory, the actions
        that it makes of each. Then each is tried once, and not once for each way to slip."""
        acting = [w for w in self.shaping if effect_of(w) & (Effect.ACTIONS | Effect.DYNAMICS)]
        acting = [wrapper for wrapper in acting if type(wrapper) is not Layouts]
        if not acting or class_name(type(slip := acting[0])) != SLIPPERY or "action" in vars(slip):
            return None
        before = numpy_state()
        mix: list[dict[int, float]] = [defaultdict(float) for _ in range(self.n_actions)]
        for action, row in enumerate(mix):
            for inner, chance in self.sandbox.draws.branches(lambda: slip.action(action)):  # noqa: B023
                row[int(inner)] += chance
        if numpy_state() != before:  # up to MiniGrid 3.1; the search then refuses, and says why
            return None
        slip.action = int
        return mix

    def starts(self, visit: Visit, copy: bytes | None = None, seed: int | None = None) -> Row:
        """The outcomes of `reset`, after a copy or else as the environment was borrowed."""
        env = self.env if seed is None else Layouts(self.env, [seed])

        def reset() -> tuple[Any, ...] | None:
            try:
                observation, _ = env.reset()
            except NoRoom:
                return None
            self.kind.settle()
            return observation, 0, False, False

        self.doing = "reset()"
        if not (row := self._row(copy or self.unused, reset, visit)):
            raise Unlistable("never finds room for its objects")
        total = math.fsum(row.values())
        return {outcome: chance / total for outcome, chance in row.items()}

    def rows(self, copy: bytes, visit: Visit) -> list[Row]:
        """The outcomes of each action."""
        self.doing, mix = "step()", self._mix
        tried = range(self.n_actions) if mix is None else sorted(set().union(*mix))
        rows = {a: self._row(copy, lambda: self.env.step(a), visit) for a in tried}  # noqa: B023
        if mix is None:
            return list(rows.values())
        mixed: list[Row] = [defaultdict(float) for _ in mix]
        for row, shares in zip(mixed, mix, strict=True):
            for inner, share in shares.items():
                for outcome, chance in rows[inner].items():
                    row[outcome] += share * chance
        return mixed

    def _row(self, copy: bytes, call: Callable[[], Any], visit: Visit) -> Row:
        sandbox, row = self.sandbox, defaultdict[StepOutcome, float](float)

        def run() -> tuple[StepOutcome | None, Any]:
            sandbox.load(copy)
            try:
                if (result := call()) is None:
                    return None, None
                observation, reward, terminated, truncated = result[:4]
                ending = Ending(1 if terminated else 2 if truncated else 0)
                outcome = StepOutcome(self.identity(observation), ending, float(reward))
                hash(outcome)
            except Exception as error:
                raise Unlistable(f"or the key raised {error!r} on one of its branches") from error
            if sandbox.base.np_random is not sandbox.draws:
                raise Unlistable("seeds or replaces np_random, so its draws are no longer seen")
            return outcome, observation

        for (outcome, observation), chance in sandbox.draws.branches(run):
            self._count()
            if outcome and chance:
                row[outcome] += chance
                visit(outcome, observation)
        return row

    def _count(self) -> None:
        self.branches += 1
        if self.branches > MAX_BRANCHES:
            raise InputError(f"{self.name} takes more than the limit of {MAX_BRANCHES:,} branches.")
        if not self.branches % 256 and time.monotonic() > self._spoke + QUIET_SECONDS:
            self._spoke = time.monotonic()
            found = f"{self.states:,} states and {self.branches:,} branches"
            print(f"Exploring {self.name}: {found} so far", file=sys.stderr, flush=True)

    def usual_bad(self) -> str | None:
        """What is bad by default. A reward only says so if nothing may have changed it."""
        usual = self.kind.usual_bad
        paying = any(repeats(w) or Effect.REWARDS in effect_of(w) for w in self.shaping)
        return None if usual and "reward" in usual and (paying or not self.kind.stock) else usual

    def layers(self, rewards: bool) -> tuple[str, ...]:
        """The classes that shape the steps. Those that only change `rewards` may be left out."""
        kept = [w for w in self.shaping if rewards or effect_of(w) != Effect.REWARDS]
        return tuple(type(x).__name__ for x in (*kept, self.sandbox.base) if type(x) is not Layouts)


def _is_known(wrapper: Any) -> bool:
    """Whether all that a wrapper's next step depends on is known."""
    name = class_name(type(wrapper))
    if name in ("gymnasium.TransformReward", "gymnasium.TransformAction"):
        return is_formula(wrapper.func) and not vars(wrapper).keys() & {"step", "reward", "action"}
    return name in MEMORY and "step" not in vars(wrapper)


def repeats(wrapper: Any) -> bool:
    """Whether a wrapper has a `step` of its own, which may take several and add up rewards."""
    return type(wrapper).step.__module__ != "gymnasium.core"


@contextmanager
def borrowed(
    env: gym.Env[Any, Any], key: Key | None, trust: Trust, timed: bool
) -> Iterator[GymSimulator]:
    """The simulator of an environment, which is afterwards as it was before."""
    simulator = GymSimulator(env, key, trust, timed)
    try:
        simulator.prepare()
        yield simulator
    except Unlistable as problem:
        doing = simulator.doing or "it"
        advice = " To model a few layouts, name their seeds: seeds=[0, 1]." * (doing == "reset()")
        raise InputError(
            f"{simulator.name} has no transition table that covers it, and cannot be explored: "
            f"{doing} {problem}.{advice}"
        ) from problem.__cause__
    finally:
        simulator.sandbox.give_back()
