"""A cached kernel is compiled again when, and only when, something in it has changed."""

import gc
import importlib
import os
import signal
import subprocess
import sys
from typing import NamedTuple

import numba
import numpy as np
import pytest

from compare.running import rehearsal
from crackworld.support import kernel_cache
from crackworld.support.jit import inner, kernel

PARTS = """
from enum import IntEnum
from typing import NamedTuple
import numpy as np
from crackworld.support.jit import kernel

DIRECT, INDIRECT, DOTTED, UNUSED = 1, 10, 100, 0
TABLE = np.full(2000, 1000)

class Kind(IntEnum):
    ONE = 10000

class Pair(NamedTuple):
    left: int
    right: int

@kernel
def helper():
    return INDIRECT + 0
"""
MACHINE = """
from numba import types
from numba.extending import intrinsic

@intrinsic
def large(_):
    return types.int64(), lambda context, *_: context.get_constant(types.int64, 100000)
"""
USER = """
import edited_parts as parts
from edited_machine import large
from edited_parts import DIRECT, TABLE, Kind, helper
from crackworld.support.jit import kernel

@kernel
def total(pair):
    return later() + helper() + parts.DOTTED + TABLE[900] + Kind.ONE.value + large() + pair.left

@kernel
def later():
    return DIRECT
"""


def test_each_thing_that_a_kernel_takes_from_another_file_is_in_its_key(tmp_path, monkeypatch):
    sources = {"edited_parts": PARTS, "edited_machine": MACHINE, "edited_user": USER}
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def after_editing(old="", new=""):
        for name, text in sources.items():
            sources[name] = text.replace(old, new)
            if not old or old in text:  # Numba 0.61 goes by a file's time
                (tmp_path / f"{name}.py").write_text(sources[name])
        user = importlib.import_module("edited_user")
        result = user.total(user.parts.Pair(0, 1_000_000))
        for name in sources:
            del sys.modules[name]
        return result, bool(user.total.stats.cache_hits)

    assert after_editing() == (111_111, False)
    assert after_editing("100, 0", "100, 5") == (111_111, True)
    assert after_editing("= 1, 10,", "= 2, 10,") == (111_112, False)
    assert after_editing("2, 10,", "2, 20,") == (111_122, False)
    assert after_editing("20, 100", "20, 200") == (111_222, False)
    assert after_editing("2000, 1000", "2000, 2000") == (112_222, False)
    assert after_editing("ONE = 10000", "ONE = 20000") == (122_222, False)
    assert after_editing("100000)", "200000)") == (222_222, False)
    assert after_editing("INDIRECT + 0", "INDIRECT + 1") == (222_223, False)
    swapped = after_editing("left: int\n    right: int", "right: int\n    left: int")
    assert swapped == (1_222_223, False)


def test_our_kernels_have_the_same_keys_in_every_process():
    code = """
import gc, shields_formal, shields_learned
from crackworld.support.kernel_cache import KernelCache, _closure
keys = [str(_closure(c._kernel)) for c in gc.get_objects() if type(c) is KernelCache]
print(*sorted(keys), sep="\\n")
"""
    seeded = [os.environ | {"PYTHONHASHSEED": seed} for seed in "12"]
    first, second = (subprocess.check_output([sys.executable, "-c", code], env=e) for e in seeded)
    assert first == second and first.count(b"\n") > 50


def test_kernels_run_where_no_folder_can_be_written(monkeypatch):
    from numba.core.caching import _CacheLocator

    def read_only(_):
        raise PermissionError

    monkeypatch.setattr(_CacheLocator, "ensure_cache_path", read_only)
    kernel_cache._warn_once.cache_clear()

    @kernel
    def double(x):
        return 2 * x

    with pytest.warns(UserWarning, match="NUMBA_CACHE_DIR"):
        assert double(4) == 8


def test_compiling_is_announced_once(tmp_path, monkeypatch, caplog):
    (tmp_path / "announced.py").write_text(PARTS + "\n@kernel\ndef two():\n    return helper()\n")
    monkeypatch.syspath_prepend(tmp_path)
    caplog.set_level("INFO", "crackworld")
    for expected in (1, 0):  # compiled, and then found in the cache
        kernel_cache._announce_once.cache_clear()
        caplog.clear()
        assert importlib.import_module("announced").two() == 10
        del sys.modules["announced"]
        assert caplog.text.count("Compiling") == expected


class Inside(NamedTuple):
    first: np.ndarray
    second: np.ndarray


class Outside(NamedTuple):
    flag: bool
    inside: Inside
    factor: float


@inner
def _scale(inside, at, factor=2.0):
    inside.second[at] = factor * inside.first[at]


@kernel
def _scaled_tail(outside):
    _scale(outside.inside, 0)
    _scale(outside.inside, np.int32(1), factor=outside.factor if outside.flag else 0.0)
    return outside.inside.second[1:]


def test_a_tuple_of_arrays_is_read_by_reference_and_nothing_leaks():
    first, second = np.array([3.0, 5.0]), np.zeros(2)
    given = Outside(True, Inside(first, second), 10.0)
    counts = sys.getrefcount(first), sys.getrefcount(second)
    assert _scaled_tail(given).tolist() == [50] and second.tolist() == [6, 50]
    assert _scaled_tail(given._replace(flag=False)).tolist() == [0]
    assert (sys.getrefcount(first), sys.getrefcount(second)) == counts
    tail = _scaled_tail(Outside(True, Inside(first, np.zeros(2)), 7.0))
    assert tail.tolist() == [35]  # it outlives its tuple
    _scale(given.inside, 1, 1.0)  # a part can still be called from Python
    assert second[1] == 5 and gc.isenabled()


def test_the_rehearsal_reaches_the_large_formal_kernels():
    code = """
from compare.running.rehearsal import rehearse
from shields_formal.runtime.simulation import play_into
from shields_formal.tailoring.lagrangian import _choose
from shields_formal.verify.product import _expand
rehearse()
assert play_into.signatures and _choose.signatures and _expand.signatures
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("cores", [1, 2])
def test_a_child_compiles_ahead_only_after_a_miss_and_ends_with_the_block(
    cores, tmp_path, monkeypatch
):
    (tmp_path / "ahead.py").write_text(PARTS + "\n@kernel\ndef two():\n    return helper()\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(rehearsal, "thread_count", lambda: cores)
    children, popen = [], subprocess.Popen

    def recorded(*arguments, **options):
        children.append(popen(*arguments, **options))
        return children[-1]

    monkeypatch.setattr(subprocess, "Popen", recorded)
    for _ in range(2):  # compiled, and then found in the cache
        with rehearsal.compiling_ahead():
            assert importlib.import_module("ahead").two() == 10
        del sys.modules["ahead"]
        assert [child.returncode for child in children] == [-signal.SIGKILL] * (cores - 1)


def test_a_users_own_numba_code_compiles_after_ours():
    def source(n):
        return np.zeros(max(n, 2)) + min(n, 1)

    ours = kernel(source)
    assert ours(3).tolist() == numba.njit(source)(3).tolist() == [1, 1, 1]
    assert numba.njit(lambda n: ours(n).sum())(4) == 4
