"""The child process that runs Storm. Only this package imports stormpy.

It is started as the top-level package `worker` and imports nothing else of ours, so that it starts
quickly. Each line on standard input is a JSON request, and is answered by one JSON line. Arrays
travel as files.
"""

import json
import os
import queue
import signal
import sys
import threading
from collections.abc import Callable
from importlib import import_module
from typing import Any

MODULES = {"convert": ".building"} | dict.fromkeys(("bounded", "unbounded", "rational"), ".solving")
"""Where each operation is."""


class Unavailable(Exception):
    """stormpy cannot be imported."""


def operation_named(name: str) -> Callable[..., Any]:
    """Only what the operation needs is imported: building a model takes no NumPy."""
    try:
        import stormpy  # noqa: F401
    except Exception as error:
        raise Unavailable(f"{type(error).__name__}: {error}") from None
    return getattr(import_module(MODULES[name], __name__), name)


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent decides what Ctrl-C means
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Storm logs to standard output from C++
    requests: queue.SimpleQueue[str] = queue.SimpleQueue()

    def listen() -> None:
        for line in sys.stdin:
            requests.put(line)
        os._exit(0)  # the parent has gone, perhaps in the middle of a long check

    threading.Thread(target=listen, daemon=True).start()
    while True:
        request = json.loads(requests.get())
        try:
            operation = operation_named(request["operation"])
            answer = {"result": operation(**request["arguments"])}
        except Exception as error:
            answer = {"error": str(error), "type": type(error).__name__}
        print(json.dumps(answer), file=answers, flush=True)
