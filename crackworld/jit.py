"""How every package compiles its hot loops, and spreads them over threads."""

import hashlib
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.extending import is_jitted

F = TypeVar("F", bound=Callable[..., Any])


@cache
def _digest(filename: str) -> str:
    return hashlib.sha256(Path(filename).read_bytes()).hexdigest()


def compiled(**options: Any) -> Callable[[F], F]:
    """A `numba.njit` decorator that caches on disk and releases the interpreter lock.

    Numba's cache does not notice an edit to a function that a kernel calls in another file. So
    the cached name carries a digest of every file whose kernels the module has imported by name.
    """

    def decorate(function: F) -> F:
        imported = [f.py_func for f in function.__globals__.values() if is_jitted(f)]
        sources = {
            _digest(f.__code__.co_filename) + f.__qualname__
            for f in imported
            if f.__module__ != function.__module__
        }
        if sources:
            key = hashlib.sha256("".join(sorted(sources)).encode()).hexdigest()[:10]
            function.__qualname__ += f"_{key}"
        settings = {
            "cache": True,
            "nogil": True,
            "error_model": "numpy",
            "no_cfunc_wrapper": True,
            **options,
        }
        return cast(F, numba.njit(**settings)(function))

    return decorate


kernel = compiled()
inner = compiled(_nrt=False)
"""For loops that allocate nothing: without reference counts, slices in them cost nothing."""


def thread_count() -> int:
    """Threads that one computation may use: `NUMBA_NUM_THREADS`, by default every core."""
    return int(getattr(numba.config, "NUMBA_NUM_THREADS"))  # noqa: B009 - set at run time


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    # Keyed by process, because a forked child inherits the pool but not its threads.
    return ThreadPoolExecutor(thread_count())


def in_parallel(work: Callable[[int, int], object], count: int, *, grain: int = 1) -> None:
    """Call `work(first, last)` on slices of `range(count)` of at least `grain`, one per thread.

    The result must not depend on the slicing, and `work` must not itself call `in_parallel`.
    """
    parts = max(1, min(thread_count(), count // max(grain, 1)))
    edges = [count * part // parts for part in range(parts + 1)]
    others = [_pool(os.getpid()).submit(work, *edges[i : i + 2]) for i in range(1, parts)]
    work(edges[0], edges[1])
    for other in others:
        other.result()
