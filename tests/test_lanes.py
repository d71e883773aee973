"""The vector type against NumPy, on this CPU and on one that has no masks."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from crackworld.support.jit import inner
from crackworld.support.lanes import DOUBLES, any_set, counting, load, store, total, where


@inner
def work(values, flags, size, out, marks):
    summed, found = 0.0, False
    for i in range(0, size, DOUBLES):
        x, flag = load(values, i, size - i), load(flags, i, size - i)
        store(out, i, size - i, where(flag & (x > 0), (1 - x) / 3, x * flag + (counting() + i)))
        store(marks, i, size - i, flag | (x <= -1))
        summed, found = summed + total(x), found or any_set(x != x)
    return summed, found


@pytest.mark.parametrize("size", [0, 1, 7, 8, 9, 29])
def test_lanes_equal_numpy_and_leave_the_rest_alone(size):
    rng = np.random.default_rng(size)
    values, flags = rng.normal(size=40), rng.random(40) < 0.5
    values[size:] = np.nan
    out, marks = np.full(40, 7.0), np.ones(40, bool)
    summed, found = work(values, flags, size, out, marks)
    wanted = np.where(flags & (values > 0), (1 - values) / 3, values * flags + np.arange(40))
    assert np.array_equal(out, np.where(np.arange(40) < size, wanted, 7))
    assert np.array_equal(marks, flags | ~(values > -1))
    assert summed == pytest.approx(values[:size].sum()) and not found


def test_a_plain_cpu_gives_the_same(tmp_path):
    script = (
        "import test_lanes as t\n"
        "for size in (0, 7, 8, 29): t.test_lanes_equal_numpy_and_leave_the_rest_alone(size)"
    )
    plain = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": "", "NUMBA_CACHE_DIR": tmp_path}
    here = Path(__file__).parent
    subprocess.run([sys.executable, "-c", script], cwd=here, env=os.environ | plain, check=True)
