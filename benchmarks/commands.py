"""Whole commands, start-up included, on a 6 x 6 and a 38 x 38 world and on drone-b."""

import os
import tempfile
from collections.abc import Iterator
from unittest.mock import patch

from benchmarks.report import measured
from benchmarks.timing import Row


def world(side: int) -> str:
    return f"--set width={side} --set height={side}"


def run() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:

        def row(command: str, note: str = "") -> Row:
            seconds, peak = measured(*command.replace("OUT", f"{folder}/out").split())
            return Row(f"`compare {command}`", seconds, note=f"peak {peak / 1e9:.1f} GB{note}")

        def commands(side: int) -> list[str]:
            exact = f"exact {world(side)} --policy best --horizon 30 --state 0,0,1,0"
            return [
                f"{exact} --engine sweep",
                exact,
                f"export {world(side)} --out OUT.umb",
                f"shield default {world(side)} --kind classical",
                f"train {world(side)} --out OUT.safetensors",
            ]

        yield row("--help")
        for command in commands(6):
            with patch.dict(os.environ, NUMBA_CACHE_DIR=tempfile.mkdtemp(dir=folder)):
                yield row(command, "; first run, compiling")
            row(command)
        for side in (6, 12, 38):
            yield from map(row, commands(side))
        yield row("shield corridor")
        yield row("shield drone-b --kind classical")
        yield row("shield drone-b --kind tailored --risk 0.05")
