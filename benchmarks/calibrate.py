"""Calibration of a million predictions on the 12 x 12 world."""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from benchmarks.report import measured
from benchmarks.timing import Row, timed
from compare.calibrate import calibrate
from crackworld import make_world
from mdp_export import CrackworldMDP

ROWS = 1_000_000


def run() -> Iterator[Row]:
    mdp, rng = CrackworldMDP(make_world()), np.random.default_rng(0)
    columns = mdp.coordinates(rng.integers(mdp.running, size=ROWS))
    columns |= {"horizon": rng.choice([5, 15, 30], ROWS), "prediction": rng.random(ROWS).round(6)}
    work = "Calibrate a million rows"
    from_arrays = partial(calibrate, columns, mdp, "uniform", engine="sweep")
    yield Row(f"{work}: arrays, sweeps", timed(from_arrays))
    with tempfile.TemporaryDirectory() as folder:
        pd.DataFrame(columns).to_csv(file := Path(folder, "predictions.csv"), index=False)
        for engine in ("sweep", "storm"):
            seconds, peak = measured(
                "calibrate", str(file), "--policy", "uniform", "--engine", engine
            )
            note = f"the whole command; peak {peak / 1e9:.1f} GB"
            yield Row(f"{work}: CSV, --engine {engine}", seconds, note=note)
