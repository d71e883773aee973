"""The `compare` command. Each command imports what it needs when it runs, so --help is instant."""

import atexit
import gc
import logging
import os
import shlex
import signal
import socket
import sys
import threading
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

from compare.commands import calibrate, exact, export, report, shield, study, train
from compare.origin import running

TERMINATED = 128 + signal.SIGTERM
GRACE_SECONDS = 3

app = typer.Typer(
    help="Check learned safety predictions and shields against exact probabilities.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for module in (report, exact, export, shield, calibrate, train, study):
    summary = (module.command.__doc__ or "").partition("\n")[0]  # in full, not cut to one line
    name, epilog = module.__name__.rpartition(".")[2], shield.epilog() if module is shield else None
    app.command(name, short_help=summary, epilog=epilog)(module.command)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"crackworld-shields {version('crackworld-shields')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    pass


@contextmanager
def _orderly_termination() -> Iterator[None]:
    """Let SIGTERM end children and remove half-written files, as an exception does.

    Python runs no handler until a kernel returns, so a thread ends a process that lingers.
    """
    heard, told = socket.socketpair()
    told.setblocking(False)

    def watch() -> None:
        with heard:
            while number := heard.recv(1):
                if number[0] == signal.SIGTERM:
                    time.sleep(GRACE_SECONDS)
                    os._exit(TERMINATED)

    threading.Thread(target=watch, daemon=True).start()
    handler = signal.signal(signal.SIGTERM, lambda *_: sys.exit(TERMINATED))
    wakeup = signal.set_wakeup_fd(told.fileno())
    try:
        yield
    finally:
        signal.set_wakeup_fd(wakeup)
        signal.signal(signal.SIGTERM, handler)
        told.close()


def main() -> None:
    """Run the command line. Each of our errors gives one message and its status."""
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"
    if sys.stderr is sys.__stderr__:  # and not a caller's capture of it
        logging.getLogger("crackworld").addHandler(logging.StreamHandler())
        logging.getLogger("crackworld").setLevel(logging.INFO)
        gc.set_threshold(50_000)  # or it keeps searching the libraries' many objects
        atexit.register(gc.freeze)  # and would do so at exit, for more than a second
    try:
        with _orderly_termination(), running(shlex.join(["compare", *sys.argv[1:]])):
            app(prog_name="compare")
    except Exception as error:
        from crackworld.support.errors import CrackworldError, InternalError, ResourceError

        if isinstance(error, MemoryError):
            error = ResourceError("Out of memory. Use a smaller model, or free some memory.")
        if not isinstance(error, CrackworldError):
            raise
        heading = "Internal error" if isinstance(error, InternalError) else "Error"
        print(f"{heading}: {error}", file=sys.stderr)
        sys.exit(error.status)
