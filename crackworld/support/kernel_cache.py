"""A disk cache for kernels whose key covers all that Numba freezes into them.

Numba's own key covers a kernel's file. But the machine code also holds the constants, kernels and
intrinsics that it takes from other files, and the order of the fields in its arguments. These go
into the cached file's name. The name is found at a kernel's first call, so importing costs nothing,
and an edit recompiles only the kernels of that file and those that use what was edited.
"""

import hashlib
import inspect
import logging
import re
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from enum import EnumMeta
from functools import cache
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
from numba.core.caching import FunctionCache, NullCache
from numba.core.sigutils import normalize_signature
from numba.extending import is_jitted

from crackworld.support.references import layout

LIBRARIES = {"llvmlite", "numba", "numpy", "scipy", *sys.stdlib_module_names}
_listeners: list[Callable[[], None]] = []


class KernelCache(NullCache):
    """Numba's cache, under a name for each key. It is skipped where nothing can be written."""

    def __init__(self, kernel: Any, files: Any = FunctionCache) -> None:
        self._kernel, self._open = kernel, files

    def load_overload(self, signature: Any, context: Any) -> Any:
        files = self._files(signature)
        found = files.load_overload(signature, context)
        if found is None:
            _announce_once()
            while _listeners and not isinstance(files, NullCache):
                _listeners.pop()()
        return found

    def save_overload(self, signature: Any, result: Any) -> None:
        with suppress(OSError):  # a full disk
            self._files(signature).save_overload(signature, result)

    def _files(self, signature: Any) -> Any:
        function = self._kernel.py_func
        arguments = normalize_signature(signature)[0]
        parts = [_compiler(), *_closure(self._kernel), *map(layout, arguments)]
        named = FunctionType(function.__code__, function.__globals__, closure=function.__closure__)
        named.__qualname__ = f"{function.__qualname__}_{_digest(repr(parts).encode())}"
        try:
            return self._open(named)
        except RuntimeError:  # it found no folder
            _warn_once()
            return NullCache()


@contextmanager
def before_compiling(listener: Callable[[], None]) -> Iterator[None]:
    """Call `listener` once, when the block first misses a kernel that can be cached."""
    _listeners.append(listener)
    try:
        yield
    finally:
        with suppress(ValueError):
            _listeners.remove(listener)


@cache
def _announce_once() -> None:
    logging.getLogger("crackworld").info(
        "Compiling numerical code for this machine. This can take a minute; later runs reuse it."
    )


@cache
def _warn_once() -> None:
    warnings.warn(
        "There is no writable folder for compiled code, so each run compiles it again. "
        "Set NUMBA_CACHE_DIR to one.",
        stacklevel=1,
    )


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


@cache
def _compiler() -> str:
    """A digest of our changes to Numba, which shape all code."""
    files = (Path(__file__).with_name(name) for name in ("dispatch.py", "references.py"))
    return _digest(b"".join(file.read_bytes() for file in files))


def _closure(kernel: Any) -> list[str]:
    """The digests of a kernel and of every function that it can reach."""
    found = [kernel]
    for function in found:
        found += [other for other in _contents(function)[1] if other not in found]
    return [_contents(function)[0] for function in found]


@cache
def _contents(function: Any) -> tuple[str, list[Any]]:
    """A digest of a function's code and of the values that it names, and the functions it names."""
    callees: dict[Any, None] = {}
    if is_jitted(function):
        plain, about = function.py_func, sorted(function.targetoptions.items())
    else:  # an intrinsic or its helper, which may rest on anything that its file registers
        plain = inspect.unwrap(function)
        about = [("file", _digest(Path(plain.__code__.co_filename).read_bytes()))]
    names = sorted(set(_names(plain.__code__)))

    def describe(value: Any, inside: tuple[ModuleType, ...] = ()) -> Any:
        if isinstance(value, CodeType):
            return value.co_code, value.co_names, value.co_varnames, describe(value.co_consts)
        if isinstance(value, np.ndarray):
            return value.dtype.descr, value.shape, _digest(value.tobytes())
        if isinstance(value, tuple | list):
            return getattr(value, "_fields", ()), [describe(item) for item in value]
        if isinstance(value, set | frozenset):
            return sorted(map(repr, value))
        if isinstance(value, EnumMeta):
            return repr(dict(value.__members__))
        if isinstance(value, ModuleType) and _ours(value.__name__) and value not in inside:
            members = vars(value)
            return [(n, describe(members[n], (*inside, value))) for n in names if n in members]
        if isinstance(value, ModuleType):
            return value.__name__
        if isinstance(value, type):
            defaults = tuple(getattr(value, "_field_defaults", {}).items())
            return value.__qualname__, getattr(value, "_fields", ()), describe(defaults)
        if callable(value) and inspect.isfunction(inner := inspect.unwrap(value)):
            if _ours(inner.__module__):
                callees[value] = None
            return inner.__module__, inner.__qualname__
        return re.sub(r" at 0x\w+", "", repr(value))

    used = [(name, plain.__globals__[name]) for name in names if name in plain.__globals__]
    cells = [cell.cell_contents for cell in plain.__closure__ or ()]
    text = repr(describe([about, plain.__code__, plain.__defaults__, cells, used]))
    return _digest(text.encode()), list(callees)


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _ours(module: str) -> bool:
    return module.partition(".")[0] not in LIBRARIES
