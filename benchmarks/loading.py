"""Reading a million rows, and writing and reading models at full size."""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.timing import Row, timed
from compare.tables import read_policy, read_predictions
from crackworld import make_world
from mdp_export import CrackworldMDP, export_model, load_model, load_task

ROWS = 1_000_000


def run() -> Iterator[Row]:
    mdp, rng = CrackworldMDP(make_world()), np.random.default_rng(0)
    frame = pd.DataFrame(mdp.coordinates(rng.integers(mdp.running, size=ROWS)))
    frame = frame.assign(horizon=rng.choice([5, 15, 30], ROWS), prediction=rng.random(ROWS))
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        frame.to_csv(folder / "plain.csv", index=False)
        frame.to_csv(folder / "semicolons.csv", index=False, sep=";", decimal=",")
        np.savez(folder / "arrays.npz", **frame)
        parsing = timed(partial(pd.read_csv, folder / "plain.csv"))
        for file in ("plain.csv", "semicolons.csv", "arrays.npz"):
            seconds = timed(partial(read_predictions, folder / file, mdp))
            work = f"Read and check a million predictions, {file}"
            yield Row(work, seconds, "pandas.read_csv alone, plain.csv", parsing)

        policy = pd.DataFrame(mdp.coordinates(np.arange(mdp.running)))
        policy.assign(action=rng.choice(mdp.actions, len(policy))).to_csv(folder / "policy.csv")
        seconds = timed(partial(read_policy, folder / "policy.csv", mdp), 1)
        yield Row(f"Read and check a policy of {len(policy):,} rows", seconds)

        for kind in ("prism", "jani", "drn", "umb"):
            path = folder / f"world.{kind}"
            seconds = timed(lambda path=path: export_model(CrackworldMDP(mdp.world), path), 1)
            size = f"{path.stat().st_size / 1e6:.1f} MB"
            yield Row(f"Export the 12 x 12 world to {kind.upper()}", seconds, note=size)
        seconds = timed(partial(load_model, folder / "world.umb"), 1, warm=False)
        yield Row("Read and check the 12 x 12 world from UMB", seconds)
    yield Row("Build and check drone-b from PRISM", timed(partial(load_task, "drone-b"), 1))
