"""UMB, Storm's binary format: a tar of `index.json` and little-endian arrays."""

import json
import tarfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mdp_export.mdp import Ints, Mask, Transitions

CHUNK = 1 << 20


def _bits(mask: Mask) -> tuple[NDArray[Any], str]:
    packed = np.packbits(mask, bitorder="little")
    return np.pad(packed, (0, -len(packed) % 8)), "u1"


def write_umb(path: Path, t: Transitions, starts: Ints, labels: Mapping[str, Mask]) -> None:
    """Write an uncompressed UMB file. A model with one choice a state is written as a chain."""
    initial = np.zeros(t.n_states, bool)
    initial[starts] = True
    files = {
        "state-is-initial.bin": _bits(initial),
        "choice-to-branches.bin": (t.row_ptr, "<u8"),
        "branch-to-target.bin": (t.target, "<u8"),
        "branch-to-probability.bin": (t.probability, "<f8"),
    }
    if not t.is_chain:
        files["state-to-choices.bin"] = (t.state_ptr, "<u8")
    aps = {}
    for number, (name, mask) in enumerate(labels.items()):
        kind = {"type": "bool", "size": 1}
        aps[f"l{number}"] = {"alias": name, "applies-to": ["states"], "type": kind}
        files[f"annotations/aps/l{number}/states/values.bin"] = _bits(mask)
    index = {
        "format-version": 1,
        "format-revision": 0,
        "transition-system": {
            "time": "discrete",
            "#players": int(not t.is_chain),
            "#states": t.n_states,
            "#initial-states": int(initial.sum()),
            "#choices": len(t.action),
            "#branches": len(t.target),
            "#choice-actions": 0,
            "#branch-actions": 0,
            "#observations": 0,
            "branch-probability-type": {"type": "double", "size": 64},
        },
        "annotations": {"aps": aps},
    }
    files = {"index.json": (np.frombuffer(json.dumps(index).encode(), "u1"), "u1"), **files}
    with path.open("wb") as archive:
        for name, (array, dtype) in files.items():
            header = tarfile.TarInfo(name)
            header.size = len(array) * np.dtype(dtype).itemsize
            archive.write(header.tobuf(tarfile.GNU_FORMAT))
            for first in range(0, len(array), CHUNK):
                archive.write(np.ascontiguousarray(array[first : first + CHUNK], dtype).data)
            archive.write(bytes(-header.size % tarfile.BLOCKSIZE))
        archive.write(bytes(2 * tarfile.BLOCKSIZE))
