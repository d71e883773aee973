"""One safetensors file for a predictor and its world model, with versioned JSON in its header."""

import json
from itertools import pairwise
from pathlib import Path
from typing import Any

from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from crackworld import InputError, Settings
from crackworld.files import StrPath, atomic_path
from crackworld.rules import WAIT
from shields_learned.frames import ACTION_MASK
from shields_learned.learned import Learned
from shields_learned.network import Network
from shields_learned.predictor import Predictor, feature_count
from shields_learned.settings import LearnedSettings
from shields_learned.world_model import WorldModel

FORMAT, VERSION = "crackworld-predictor", 1


def save_learned(learned: Learned, path: StrPath) -> None:
    """Write the file, or leave what was there."""
    header = {
        "version": VERSION,
        "settings": learned.settings.model_dump(),
        "world": learned.world_settings.model_dump(),
        "seed": learned.seed,
        "log": learned.log,
        "digest": learned.digest,
    }
    with atomic_path(path) as temporary:
        temporary.write_bytes(save(learned.arrays(), {FORMAT: json.dumps(header)}))


def load_learned(path: StrPath) -> Learned:
    """Read a saved predictor. A damaged file, or one in a newer format, is refused."""
    if not Path(path).is_file():
        raise InputError(f"There is no file {path}. `compare train` saves a predictor.")
    try:
        with safe_open(path, "np") as file:
            text = (file.metadata() or {}).get(FORMAT)
            if text is None:
                raise InputError(f"{path} is not a predictor that `compare train` saved.")
            header = json.loads(text)
            if header["version"] != VERSION:
                raise InputError(
                    f"{path} has format version {header['version']}, and this release reads "
                    f"version {VERSION}. Upgrade crackworld-shields, or train again."
                )
            learned = _assemble(header, {name: file.get_tensor(name) for name in file.keys()})  # noqa: SIM118
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from None
    except (SafetensorError, ValueError, KeyError, TypeError):
        learned = None
    if learned is None or learned.digest != header.get("digest"):
        raise InputError(f"{path} is damaged, or is no predictor. Save one with `compare train`.")
    return learned


def _assemble(header: dict[str, Any], arrays: dict[str, NDArray[Any]]) -> Learned | None:
    """None if the arrays do not fit the settings: the kernels index them unchecked."""
    settings = LearnedSettings.model_validate(header["settings"])
    world = Settings.model_validate(header["world"])
    sizes = (feature_count(world.history_length), *settings.hidden, len(settings.horizons))
    layers = list(enumerate(pairwise(sizes)))
    weights = tuple(arrays[f"predictor.{i}.weight"].reshape(m, n) for i, (n, m) in layers)
    biases = tuple(arrays[f"predictor.{i}.bias"].reshape(m) for i, (_, m) in layers)
    model = WorldModel(WAIT + world.allow_wait, arrays["model.transitions"], arrays["model.counts"])
    curves = arrays.get("predictor.recalibration")
    sound = (
        all(array.dtype == "float32" for array in weights + biases)
        and (model.transitions.dtype, model.counts.dtype) == ("uint64", "int64")
        and model.transitions.shape == model.counts.shape == (model.counts.size,)
        and (model.counts > 0).all()
        and (model.transitions >> 32 & ACTION_MASK < model.n_actions).all()
        and (
            curves is None
            or (curves.ndim == 2 and len(curves) == sizes[-1] and curves.shape[1] > 1)
        )
    )
    predictor = Predictor(Network(weights, biases), world.width, world.height, curves)
    return (
        Learned(settings, world, header["seed"], model, predictor, header["log"]) if sound else None
    )
