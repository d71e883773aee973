"""The command line, run in this process."""

import io
import json
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from unittest.mock import patch

import pytest

from compare.cli import main

DATA = Path(__file__).parent / "data"


def run(*arguments):
    """The exit status, standard output and standard error of `compare`."""
    out, err = io.StringIO(), io.StringIO()
    with (
        patch("sys.argv", ["compare", *map(str, arguments)]),
        redirect_stdout(out),
        redirect_stderr(err),
        pytest.raises(SystemExit) as stopped,
    ):
        main()
    return stopped.value.code, out.getvalue(), err.getvalue()


def answer(*arguments):
    status, out, err = run(*arguments, "--json")
    assert status == 0, err
    return json.loads(out)


def refusal(*arguments):
    status, out, err = run(*arguments)
    assert (status, out) == (2, ""), err
    return err
