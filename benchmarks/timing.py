"""Timing, and the row that every benchmark yields."""

import time
from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class Row:
    """`work` took `seconds`. If `against` took `baseline`, the ratio is baseline / seconds."""

    work: str
    seconds: float
    against: str = ""
    baseline: float | None = None
    goal: float | None = None  # the least ratio that meets the goal
    note: str = ""


def timed(work: Callable[[], object], repeats: int = 3, *, warm: bool = True) -> float:
    """The shortest wall time of `repeats` calls, after one untimed call if `warm`."""
    if warm:
        work()
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)
