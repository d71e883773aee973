"""The whole report against the PRISM route for its three maps, and the other presets."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress

import psutil

from benchmarks.prism_route import prism_route
from benchmarks.timing import Row
from crackworld import make_world

DISTINCT_SCENARIOS = ("default", "shift_mud", "latent_damage_stress")
MEMORY_GOAL = 4e9


def measured(*arguments: str) -> tuple[float, float]:
    """Seconds of a `compare` command, and the most bytes that it and its children held at once."""
    started, peak = time.perf_counter(), 0
    command = [sys.executable, "-m", "compare", *arguments]
    with (
        tempfile.TemporaryFile("w+") as log,
        psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=log) as process,
    ):
        while process.poll() is None:
            with suppress(psutil.NoSuchProcess):
                # Until a new child has begun its own program, it shows its parent's memory.
                sizes = [(one.cmdline(), one.memory_info().rss) for one in process.children(True)]
                children = sum(size for words, size in sizes if words != command)
                peak = max(peak, process.memory_info().rss + children)
            time.sleep(0.2)
        if process.returncode:
            log.seek(0)
            raise RuntimeError(f"compare {' '.join(arguments)} failed:\n{log.read()}")
    return time.perf_counter() - started, peak


def run() -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as folder:

        def report(preset: str, *options: str) -> tuple[float, float]:
            return measured("report", "--preset", preset, "--out", f"out/{preset}", *options)

        report("quick", "--no-cache")  # compiles the kernels
        seconds, peak = report("quick", "--no-cache")
        yield Row("Quick report, nothing cached", seconds, note=f"peak {peak / 1e9:.1f} GB")

        default, peak = report("default", "--cache", f"{folder}/cache")
        route = sum(prism_route(make_world(name)).seconds for name in DISTINCT_SCENARIOS)
        verdict = "within" if peak < MEMORY_GOAL else "MISSES"
        note = f"peak {peak / 1e9:.1f} GB with Storm's processes, {verdict} 4 GB"
        against = "The PRISM route for its three maps"
        yield Row("Default report, nothing cached", default, against, route, 2.0, note)
        yield Row("Default report, all cached", report("default", "--cache", f"{folder}/cache")[0])

        drone = ("report", "--task", "drone", "--no-cache", "--out", "out/drone")
        seconds = min(measured(*drone)[0] for _ in range(2))  # the first may compile
        yield Row("Report on drone, nothing cached", seconds, "The default report", default, 5)

        seconds, peak = report("paper", "--no-cache")
        note = f"peak {peak / 1e9:.1f} GB"
        yield Row(
            "Paper preset, nothing cached", seconds, "The default report", default, 1 / 3, note
        )
