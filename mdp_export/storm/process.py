"""Calls into Storm's child process.

Storm ignores Ctrl-C and some models crash it, so it never runs in the caller's interpreter. A
child is kept for the next call, unless it still computes or holds much memory.
"""

import atexit
import importlib.util
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from crackworld.support.errors import CrackworldError, InputError, InternalError, ResourceError

IDLE_BYTES = 150_000_000
START = "import sys; sys.path.insert(0, sys.argv[1]); import worker; worker.main()"
JANITOR = 'trap "" HUP INT TERM; read _; rm -rf "$0" || { sleep 1; rm -rf "$0"; }'

Child = subprocess.Popen[str]
_idle: dict[int, list[Child]] = {}  # by process, so that a fork shares none
_busy: set[Child] = set()


class StormError(InputError):
    """Storm refused a model."""


def storm_available() -> bool:
    """Whether stormpy is installed. It has no wheels for Windows."""
    return importlib.util.find_spec("stormpy") is not None


def require_storm() -> None:
    if not storm_available():
        raise _no_storm("is not installed (see Install in the README)")


def _no_storm(cause: str) -> ResourceError:
    return ResourceError(
        f"This needs Storm, and stormpy {cause}. "
        "Exact values also come from --engine sweep; reading PRISM, JANI or DRN needs Storm."
    )


@contextmanager
def storm_folder() -> Iterator[Path]:
    """A temporary folder for Storm's files, which goes even if this process is killed.

    A shell waits for the end of a pipe that this process holds, and then removes the folder.
    """
    require_storm()
    folder = Path(tempfile.gettempdir(), f"crackworld-storm-{uuid.uuid4().hex}")
    quiet = subprocess.DEVNULL
    with subprocess.Popen(
        ["/bin/sh", "-c", JANITOR, folder],
        stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True,
    ) as janitor:  # fmt: skip
        try:
            folder.mkdir(0o700)
            yield folder
        except OSError as error:
            raise _no_room(error.strerror or error) from None
        finally:
            shutil.rmtree(folder, ignore_errors=True)
            janitor.kill()


def _no_room(cause: object) -> ResourceError:
    return ResourceError(
        f"Cannot exchange files with Storm in {tempfile.gettempdir()}: {cause}. "
        "Set TMPDIR to a folder with room."
    )


def _take() -> Child:
    with suppress(IndexError):
        while True:
            child = _idle.setdefault(os.getpid(), []).pop()
            if child.poll() is None:
                return child
            _end(child)
    require_storm()
    command = [sys.executable, "-P", "-c", START, str(Path(__file__).parent)]
    # Huge pages make checks of large models a quarter faster. NumPy's threads would only spin.
    env = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1", **os.environ, "OPENBLAS_NUM_THREADS": "1"}
    pipe = subprocess.PIPE
    return subprocess.Popen(
        command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, text=True, env=env
    )


def _is_small(child: Child) -> bool:
    import psutil

    with suppress(psutil.Error):  # another thread may have ended it
        return bool(psutil.Process(child.pid).memory_info().rss < IDLE_BYTES)
    return False


def _end(child: Child) -> None:
    child.kill()
    with suppress(OSError), child:  # closes the pipes, and waits
        pass


@atexit.register
def stop_storm() -> None:
    """End every child now. Calls that other threads are waiting on raise an error."""
    for child in list(_busy):
        child.kill()
    for child in _idle.pop(os.getpid(), []):
        _end(child)


def call(operation: str, **arguments: Any) -> Any:
    """Run one of the worker's operations. Several threads may call at once."""
    child = _take()
    answer: dict[str, Any] = {}
    assert child.stdin and child.stdout
    _busy.add(child)
    try:
        with suppress(BrokenPipeError):
            request = json.dumps({"operation": operation, "arguments": arguments})
            print(request, file=child.stdin, flush=True)
            answer = json.loads(child.stdout.readline() or "{}")
    finally:
        _busy.discard(child)
        if answer and answer.get("result") != "unfinished" and _is_small(child):
            _idle.setdefault(os.getpid(), []).append(child)
        else:
            _end(child)
    answer = answer or {"status": child.returncode}
    if "result" not in answer:
        raise _failure(answer, users_file=operation == "convert")
    return answer["result"]


def _failure(answer: dict[str, Any], users_file: bool) -> CrackworldError:
    """Whose fault it is. Storm can only object to a user's file: we have checked all else."""
    way_out = "The model is too large for this machine." if users_file else "Try --engine sweep."
    match answer:
        case {"status": status} if status == -signal.SIGFPE and users_file:
            return StormError("The model divides by zero (in `/` or `mod`), which stopped Storm.")
        case {"status": status} if status == -signal.SIGKILL:
            return ResourceError(f"Storm was killed, most likely for lack of memory. {way_out}")
        case {"status": status} if -status in (signal.SIGTERM, signal.SIGXCPU):
            return ResourceError(f"Storm was stopped from outside: {signal.strsignal(-status)}.")
        case {"status": status}:
            cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            return InternalError(f"Storm crashed ({cause}).")
        case {"type": "Unavailable"}:
            return _no_storm(f"cannot be imported ({answer['error']})")
        case {"type": "MemoryError"}:
            return ResourceError(f"Storm ran out of memory. {way_out}")
        case {"type": "OSError"}:
            return _no_room(answer["error"])
        case {"type": "Refusal"}:
            return StormError(answer["error"])
        case {"type": "RuntimeError" | "StormError" | "UnicodeDecodeError"} if users_file:
            return StormError(f"Storm: {answer['error'].strip()}")
    return InternalError(f"Storm failed with {answer['type']}: {answer['error'].strip()}")
