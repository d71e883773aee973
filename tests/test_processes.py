"""Storm's child process: whose fault its failures are, and that it leaves nothing behind."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
from terminal import DATA, run

from mdp_export import load_task
from mdp_export.queries import storm_unbounded
from mdp_export.storm.process import IDLE_BYTES, stop_storm

SOLVE = ("exact", "--task", "gym:FrozenLake-v1", "--horizon", 3)
BUILD = ("exact", "--task", DATA / "leak.prism")
LIBRARY = "import mdp_export; mdp_export.load_task('dpm')"


@pytest.fixture
def stormpy(tmp_path, monkeypatch):
    """Have Storm's child run some code in place of importing stormpy."""

    def replace(code):
        (tmp_path / "stormpy.py").write_text(f"import os, signal, time\n{code}\n")
        monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(tmp_path), *sys.path]))

    stop_storm()
    yield replace
    stop_storm()


@pytest.mark.parametrize("command", [SOLVE, BUILD])
@pytest.mark.parametrize(
    ("code", "status", "message"),
    [
        ("raise ImportError('libgmp.so: not found')", 3, "cannot be imported (ImportError: libgmp"),
        ("signal.raise_signal(signal.SIGKILL)", 3, "most likely for lack of memory"),
        ("signal.raise_signal(signal.SIGSEGV)", 4, "Storm crashed (Segmentation fault"),
        ("os._exit(7)", 4, "Storm crashed (exit status 7)"),
    ],
)
def test_a_failure_of_storm_is_no_bad_input(stormpy, command, code, status, message):
    stormpy(code)
    found, out, err = run(*command)
    assert (found, out) == (status, "") and message in err and err.count("\n") == 1


@pytest.mark.parametrize(("held", "starts"), [(0, 1), (IDLE_BYTES, 2)])
def test_a_child_is_kept_unless_it_holds_much_memory(stormpy, tmp_path, held, starts):
    stormpy(
        f"print(file=open({str(tmp_path / 'starts')!r}, 'a'), flush=True)\n"
        f"import sys; sys.held = b'x' * {held}\n"
        f"sys.path.remove({str(tmp_path)!r})\n"
        "del sys.modules['stormpy']; import stormpy"
    )
    assert all(run(*SOLVE)[0] == 0 for _ in range(2))
    assert (tmp_path / "starts").read_text() == "\n" * starts


def test_a_child_that_runs_out_of_time_is_ended(monkeypatch):
    mdp = load_task("drone-b")
    monkeypatch.setattr("mdp_export.queries.SECONDS", 0)
    monkeypatch.setattr("mdp_export.queries.SECONDS_PER_ENTRY", 0)
    monkeypatch.setattr("mdp_export.storm.process.IDLE_BYTES", float("inf"))
    stop_storm()
    before = psutil.Process().children()
    assert storm_unbounded(mdp.transitions, mdp.bad, "max") is None
    assert psutil.Process().children() == before


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize(
    ("program", "number", "status"),
    [
        (["-m", "compare", *BUILD], signal.SIGTERM, 143),
        (["-m", "compare", *BUILD], signal.SIGINT, 130),
        (["-c", LIBRARY], signal.SIGKILL, -9),
    ],
)
def test_a_signal_leaves_no_folder_and_no_child(stormpy, tmp_path, program, number, status):
    started, scratch = tmp_path / "started", tmp_path / "scratch"
    scratch.mkdir()
    stormpy(f"open({str(started)!r}, 'w'); time.sleep(600)")
    command = [sys.executable, *map(str, program)]
    with subprocess.Popen(command, env=os.environ | {"TMPDIR": str(scratch)}) as process:
        try:
            wait_until(started.exists)
            children = psutil.Process(process.pid).children(recursive=True)
            assert children and any(scratch.iterdir())
            process.send_signal(number)
            assert process.wait(60) == status
        finally:
            process.kill()
    wait_until(lambda: all(map(ended, children)))
    assert not any(scratch.iterdir())


def test_sigterm_ends_a_command_in_the_middle_of_a_long_computation():
    code = """
import hashlib, os, threading
from compare import cli

def endless(**_):
    threading.Timer(0.2, os.kill, (os.getpid(), 15)).start()
    hashlib.pbkdf2_hmac("sha256", b"", b"", 2**31 - 1)  # like a kernel, it runs no handler

cli.app, cli.GRACE_SECONDS = endless, 0.1
cli.main()
"""
    assert subprocess.run([sys.executable, "-c", code], timeout=60).returncode == 143
