"""Borrowing an environment: copies of its state, in memory, and everything put back at the end.

The layers themselves stay, and only their attributes are swapped. So a function that holds on to
the environment, as one in a wrapper may, sees the state that is being tried.
"""

import gc
import io
import pickle
import random
import sys
import types
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.envs.registration import EnvSpec

from crackworld import InputError
from mdp_export.importing.gym_layers import Effect, Trust, effect_of, name_of, wrappers_of
from mdp_export.importing.simulators.draws import BranchingGenerator, Unlistable
from mdp_export.importing.simulators.named import named_objects
from mdp_export.observations import hashable

GENERATORS = (np.random.Generator, np.random.RandomState, random.Random)
CONSTANT = (
    *(gym.Space, EnvSpec, BranchingGenerator, *GENERATORS),
    *(type, types.FunctionType, types.ModuleType),
)
PLAIN = {int, float, str, bool, bytes, type(None), tuple, list}


class Sandbox:
    """An environment whose generator branches. Call `give_back` when done.

    Wrappers that only watch or truncate, and trusted ones, are passed by: they would record
    episodes that never happened.
    """

    def __init__(self, env: gym.Env[Any, Any], trust: Trust, constant: tuple[type, ...]) -> None:
        self.base: Any = env.unwrapped
        self.draws, self._constant = BranchingGenerator(), CONSTANT + constant
        every, untrusted = wrappers_of(env), wrappers_of(env, trust)
        self._before = [(layer, dict(vars(layer))) for layer in (*every, self.base)]
        self.shared: list[Any] = [self.draws, *every, self.base]
        """What all copies have in common."""
        self._places = {id(item): place for place, item in enumerate(self.shared)}
        self._kinds: dict[type, bool] = {}
        self.wrappers: list[Any] = []
        """Those that take part, from the outside in."""
        for wrapper in reversed(every):
            watches = not effect_of(wrapper) and type(wrapper).step is not gym.Wrapper.step
            shows = Effect.OBSERVATIONS in effect_of(wrapper)
            if watches or not (wrapper in untrusted or shows):
                wrapper.step = types.MethodType(gym.Wrapper.step, wrapper)
                wrapper.reset = types.MethodType(gym.Wrapper.reset, wrapper)
            else:
                self.wrappers.insert(0, wrapper)
        self.layers = [*self.wrappers, self.base]
        if (own := vars(self.base).get("_np_random")) is not None:
            self._places[id(own)] = 0  # under whatever name the environment has it
        if isinstance(table := vars(self.base).get("P"), dict | list):
            self._share(table)
        self.named = {
            name: item
            for name, item in named_objects(self.layers).items()
            if not isinstance(item, self._constant) and id(item) not in self._places
        }
        """Objects that the code knows by name. A copy would not be the object that it expects."""
        self._named = set(map(id, self.named.values()))
        if self.base.render_mode == "human":
            vars(self.base)["render_mode"] = None
        vars(self.base).update(_np_random=self.draws, _np_random_seed=-1)

    def give_back(self) -> None:
        for layer, attributes in self._before:
            vars(layer).clear()
            vars(layer).update(attributes)

    def _share(self, item: Any) -> int:
        self._places[id(item)] = len(self.shared)
        self.shared.append(item)
        return len(self.shared) - 1

    def _place(self, item: Any) -> int | None:
        place, kind = self._places.get(id(item)), type(item)
        if place is not None or kind in PLAIN:
            return place
        if (constant := self._kinds.get(kind)) is None:
            outside = kind is object or kind.__module__.startswith("pygame")
            constant = self._kinds[kind] = outside or issubclass(kind, self._constant)
        fixed = kind is np.ndarray and item.base is None and not item.flags.writeable
        return self._share(item) if constant or fixed or id(item) in self._named else None

    def _pickled(self, value: Any) -> bytes:
        pickler: Any = _Pickler(buffer := io.BytesIO(), 4)
        pickler.persistent_id = self._place
        pickler.dump(value)
        return buffer.getvalue()

    def _unpickled(self, copy: bytes) -> Any:
        unpickler: Any = _Unpickler(io.BytesIO(copy))
        unpickler.persistent_load = self.shared.__getitem__
        return unpickler.load()

    def _attributes(self) -> Iterator[tuple[str, Any]]:
        for layer in self.layers:
            yield from ((f"{type(layer).__name__}.{k}", v) for k, v in vars(layer).items())

    def save(self) -> bytes:
        """A copy of the present state."""
        try:
            return self._pickled([vars(layer) for layer in self.layers])
        except Exception:
            for name, value in self._attributes():
                try:
                    self._pickled(value)
                except Exception as error:
                    raise Unlistable(f"keeps {name}, which cannot be copied: {error}") from None
            raise

    def load(self, copy: bytes) -> None:
        for layer, attributes in zip(self.layers, self._unpickled(copy), strict=True):
            layer.__dict__ = attributes

    def differences(self, one: bytes, other: bytes) -> list[str]:
        """The attributes in which two copies differ."""
        values = []
        for copy in (one, other):
            self.load(copy)
            values.append(dict(self._attributes()))
        first, second = values
        return [
            name
            for name, value in first.items()
            if self._pickled(hashable(value)) != self._pickled(hashable(second.get(name)))
        ]

    def contents(self, name: str) -> dict[str, Any]:
        """The numbers, text and arrays of a named object. Private attributes may be caches."""
        return {k: _plain(v) for k, v in vars(self.named[name]).items() if not k.startswith("_")}

    def name_of(self, generator: Any) -> str:
        for name, value in self._attributes():
            if value is generator:
                return f"its own generator {name}"
            if isinstance(value, gym.Space) and value._np_random is generator:
                return f"{name}.sample()"
        return f"a {type(generator).__name__} that is not its np_random"


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple | set):
        return list(map(_plain, value))
    if isinstance(value, np.ndarray | np.generic):
        return value.tobytes()
    return repr(value) if type(value) in PLAIN else None


class _Pickler(pickle.Pickler):
    """Unlike its base class, it takes attributes, and keeps a view of an array a view."""

    def reducer_override(self, item: Any) -> Any:
        if isinstance(item, gym.utils.EzPickle):
            raise TypeError(f"a copy of a {type(item).__name__} would be a new one")
        if type(item) is not np.ndarray or type(base := item.base) is not np.ndarray:
            return NotImplemented
        if not base.flags.forc or item.dtype.hasobject or not (item.size and base.flags.writeable):
            return NotImplemented
        offset = item.ctypes.data - base.ctypes.data
        return np.ndarray, (item.shape, item.dtype, base, offset, item.strides)


class _Unpickler(pickle.Unpickler):
    """Likewise. It only ever reads what `_Pickler` wrote in this process."""


def numpy_state() -> bytes:
    """The state of NumPy's global generator."""
    return pickle.dumps(np.random.get_state())  # noqa: NPY002


class Outside:
    """Notices what would escape the search: another generator in use, or a table that changes."""

    def __init__(self, sandbox: Sandbox) -> None:
        self._sandbox, self._name = sandbox, name_of(sandbox.base)
        for space in sandbox.shared:
            if isinstance(space, gym.Space):
                _ = space.np_random  # it is made on first use
        self._generators = [item for item in gc.get_objects() if type(item) in GENERATORS]
        self._known = set(map(id, self._generators))
        self._table = getattr(sandbox.base, "P", None)
        self._before = [state for _, state in self._states()]
        self._entropy = False
        self._contents = {name: sandbox.contents(name) for name in sandbox.named}

    def _states(self) -> Iterable[tuple[Any, Any]]:
        yield "NumPy's global generator, np.random", numpy_state()
        yield "Python's global generator, random", random.getstate()
        torch = sys.modules.get("torch")
        yield "torch's global generator", torch and torch.get_rng_state().numpy().tobytes()
        yield from ((generator, pickle.dumps(generator)) for generator in self._generators)
        yield None, hashable(self._table)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Check at the end, even after an error: another generator explains any other trouble."""
        # An unseeded NumPy generator, `secrets` and `SystemRandom` all get their bits here.
        source = vars(random)["_urandom"]

        def noticed(size: int) -> Any:
            self._entropy = True
            return source(size)

        vars(random)["_urandom"] = noticed
        try:
            yield
        finally:
            vars(random)["_urandom"] = source
            self.check()

    def check(self) -> None:
        pairs = zip(self._states(), self._before, strict=True)
        used = [what for (what, state), before in pairs if before is not None and state != before]
        new = (item for item in self._sandbox.shared if isinstance(item, GENERATORS))
        for what in [*used, *(item for item in new if id(item) not in self._known)]:
            if what is None:
                raise InputError(f"{self._name} changes its table P as it runs.")
            name = what if isinstance(what, str) else self._sandbox.name_of(what)
            raise InputError(
                f"{self._name} draws from {name}. Only draws from self.np_random can be enumerated."
            )
        if self._entropy:
            raise InputError(
                f"{self._name} makes a generator of its own as it runs, as default_rng() does. "
                "Only draws from self.np_random can be enumerated."
            )
        for name, before in self._contents.items():
            if not before.items() <= self._sandbox.contents(name).items():
                raise InputError(
                    f"{self._name} keeps state in {name}, which is no attribute of its own and so "
                    "is not copied."
                )
