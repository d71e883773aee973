"""How every package compiles its hot loops, and spreads them over threads."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from typing import Any, TypeVar, cast

import numba

from crackworld.support.dispatch import Kernel
from crackworld.support.machine import allowed_cores

F = TypeVar("F", bound=Callable[..., Any])


def compiled(**options: Any) -> Callable[[F], F]:
    """A decorator like `numba.njit`, which caches on disk and releases the interpreter lock."""
    settings = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True, **options}

    def decorate(function: F) -> F:
        return function if numba.config.DISABLE_JIT else cast(F, Kernel(function, settings))

    return decorate


kernel = compiled()
inner = compiled(_nrt=False)
"""For loops that allocate nothing: without reference counts, slices in them cost nothing."""
inlined = compiled(_nrt=False, forceinline=True)
"""For a small part of such a loop, which costs less than a call would."""


def as_written(function: F) -> F:
    """Put above a large kernel whose loops gain nothing from being unrolled or vectorised.

    That halves LLVM's time. It applies to all that the kernel calls, when Python calls the kernel.
    """
    if isinstance(function, Kernel):
        function.as_written = True
    return function


def thread_count() -> int:
    """Threads that one computation may use: `NUMBA_NUM_THREADS`, by default every core allowed."""
    threads = int(getattr(numba.config, "NUMBA_NUM_THREADS"))  # noqa: B009 - set at run time
    return threads if "NUMBA_NUM_THREADS" in os.environ else int(min(threads, _cores()))


_cores = cache(allowed_cores)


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
