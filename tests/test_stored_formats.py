"""Files in released formats open in every later release. test_shield_files.py has the shields."""

import json
from pathlib import Path

import numpy as np
from learned_worlds import small_world

from compare.results import read_json
from crackworld import simulate, table_controller
from shields_learned import decision_points, load_learned

DATA = Path(__file__).parent / "data"


def predictions(learned):
    played = simulate(small_world(), table_controller(np.full((20, 21, 5), 0.2), 2), 2)
    return learned.predict(played.history, *decision_points(played.history))


def test_a_version_1_predictor_predicts_as_it_did_when_saved():
    learned = load_learned(DATA / "predictor-v1.safetensors")
    expected = json.loads((DATA / "predictor-v1.json").read_text())
    assert np.ptp(expected) > 0.1
    np.testing.assert_allclose(predictions(learned), expected, atol=1e-4)


def test_a_version_1_result_opens_whole():
    path = DATA / "calibration-v1.json"
    assert read_json(path, "calibration") == json.loads(path.read_text())
