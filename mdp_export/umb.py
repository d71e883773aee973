"""UMB, Storm's binary format: a tar of `index.json` and little-endian arrays."""

import json
import lzma
import tarfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from crackworld.errors import InputError
from mdp_export.checks import Draft
from mdp_export.limits import check_size, require_memory
from mdp_export.mdp import Floats, Ints, Mask, Transitions

CHUNK = 1 << 20
DOUBLE = {"type": "double", "size": 64}
Member = tuple[NDArray[Any], str]
"""An array, and the type that it has in the file."""


def _bits(mask: Mask) -> Member:
    packed = np.packbits(mask, bitorder="little")
    return np.pad(packed, (0, -len(packed) % 8)), "u1"


def _valuations(variables: Mapping[str, NDArray[Any]]) -> tuple[dict[str, Any], Member]:
    """One packed record a state. Whole numbers take 32 bits."""
    fields: list[dict[str, Any]] = []
    for name, values in variables.items():
        if values.dtype.kind == "b":
            fields += [{"name": name, "type": {"type": "bool", "size": 1}}, {"padding": 7}]
        else:
            kind = DOUBLE if values.dtype.kind == "f" else {"type": "int", "size": 32}
            fields.append({"name": name, "type": kind})
    formats = [{"b": "u1", "f": "<f8"}.get(v.dtype.kind, "<i4") for v in variables.values()]
    records = np.rec.fromarrays(list(variables.values()), formats=formats)
    description = {"states": {"unique": False, "classes": [{"variables": fields}]}}
    return description, (np.frombuffer(records, "u1"), "u1")


def write_umb(
    path: Path,
    t: Transitions,
    starts: Ints,
    labels: Mapping[str, Mask],
    actions: Sequence[str] = (),
    rewards: Mapping[str, Floats] | None = None,
    variables: Mapping[str, NDArray[Any]] | None = None,
) -> None:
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
    if actions:
        names = [action.encode() for action in actions]
        files["actions/choices/values.bin"] = (t.action, "<u4")
        files["actions/choices/string-mapping.bin"] = (np.cumsum([0, *map(len, names)]), "<u8")
        files["actions/choices/strings.bin"] = (np.frombuffer(b"".join(names), "u1"), "u1")
    notes: dict[str, dict[str, Any]] = {}
    for number, (name, mask) in enumerate(labels.items()):
        note = {"alias": name, "applies-to": ["states"], "type": {"type": "bool", "size": 1}}
        notes.setdefault("aps", {})[f"l{number}"] = note
        files[f"annotations/aps/l{number}/states/values.bin"] = _bits(mask)
    for number, (name, values) in enumerate((rewards or {}).items()):
        note = {"alias": name, "applies-to": ["choices"], "type": DOUBLE}
        notes.setdefault("rewards", {})[f"r{number}"] = note
        files[f"annotations/rewards/r{number}/choices/values.bin"] = (values, "<f8")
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
            "#choice-actions": len(actions),
            "#branch-actions": 0,
            "#observations": 0,
            "branch-probability-type": DOUBLE,
        },
        "annotations": notes,
    }
    if variables:
        index["valuations"], files["valuations/states/valuations.bin"] = _valuations(variables)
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


def read_umb(path: Path, name: str) -> Draft:
    """Read a UMB file, compressed or not, without Storm. Messages call it `name`."""
    damage = (tarfile.TarError, EOFError, zlib.error, lzma.LZMAError)
    nonsense = (KeyError, IndexError, TypeError, ValueError, AttributeError)
    try:
        with tarfile.open(path) as archive:
            return _read(archive, name)
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"Cannot read {name}: {error.strerror or error}.") from None
    except damage + nonsense as error:
        reason = "it is no tar archive" if "\n" in str(error) else str(error).strip("\"'")
        raise InputError(f"{name} is damaged, or is no UMB file: {reason}.") from None


def _read(archive: tarfile.TarFile, name: str) -> Draft:
    def content(member: str) -> bytes:
        return archive.extractfile(member).read()  # type: ignore[union-attr]

    def array(member: str, dtype: str, length: int) -> NDArray[Any]:
        values = np.empty(length, dtype)
        if archive.extractfile(member).readinto(values) != values.nbytes:  # type: ignore[union-attr]
            raise ValueError(f"{member} is too short")
        return values

    def pointers(member: str, length: int) -> Ints:
        return array(member, "<i8", length + 1) if member in present else np.arange(length + 1)

    def mask(member: str) -> Mask:
        packed = array(member, "u1", -(-states // 8))
        return np.unpackbits(packed, count=states, bitorder="little").view(bool)

    index = json.loads(content("index.json"))
    system, notes = index["transition-system"], index.get("annotations") or {}
    if index["format-version"] > 1:
        raise InputError(f"{name} has UMB version {index['format-version']}; only 1 is known.")
    if system["time"] != "discrete" or system["#players"] > 1:
        raise InputError(f"{name} has continuous time or several players. Give an MDP or a DTMC.")
    if (kind := system["branch-probability-type"]["type"]) != "double":
        raise InputError(f"{name} has {kind} probabilities. Export it with doubles.")
    states, choices, branches = system["#states"], system["#choices"], system["#branches"]
    check_size(name, states)
    require_memory(30 * branches + 30 * choices, f"{name}, with {branches:,} transitions,")
    present = set(archive.getnames())

    draft = Draft(
        name=name,
        state_ptr=pointers("state-to-choices.bin", states),
        row_ptr=pointers("choice-to-branches.bin", choices),
        target=array("branch-to-target.bin", "<i8", branches),
        probability=array("branch-to-probability.bin", "<f8", branches),
        starts=np.flatnonzero(mask("state-is-initial.bin")),
        action=np.zeros(choices, np.int32),
        actions=[""],
        partially_observable=system.get("#observations", 0) > 0,
    )
    if count := system.get("#choice-actions"):
        draft.actions = [str(number) for number in range(count)]
        if "actions/choices/values.bin" in present:
            draft.action = array("actions/choices/values.bin", "<i4", choices)
        if "actions/choices/string-mapping.bin" in present:
            cuts = array("actions/choices/string-mapping.bin", "<i8", count + 1)
            text = content("actions/choices/strings.bin") if cuts[-1] else b""
            draft.actions = [text[cuts[i] : cuts[i + 1]].decode() for i in range(count)]
    for key, note in (notes.get("aps") or {}).items():
        draft.labels[note.get("alias", key)] = mask(f"annotations/aps/{key}/states/values.bin")
    for key, note in (notes.get("rewards") or {}).items():
        if note["type"]["type"] != "double":
            raise InputError(f"{name} has {note['type']['type']} rewards. Export it with doubles.")
        lengths = {"states": states, "choices": choices, "branches": branches}
        draft.rewards[note.get("alias", key)] = {
            part: array(f"annotations/rewards/{key}/{part}/values.bin", "<f8", lengths[part])
            for part in note["applies-to"]
        }
    classes = ((index.get("valuations") or {}).get("states") or {}).get("classes", [])
    if len(classes) == 1:
        records = np.frombuffer(content("valuations/states/valuations.bin"), "u1")
        draft.variables = _unpack(classes[0]["variables"], records.reshape(states, -1))
    return draft


def _unpack(fields: list[dict[str, Any]], records: NDArray[np.uint8]) -> dict[str, NDArray[Any]]:
    """The numeric variables of bit-packed records."""
    variables, end = {}, 0
    for field in fields:
        if "padding" in field:
            end += field["padding"]
            continue
        kind = field["type"]["type"]
        size = field["type"].get("size", {"bool": 1, "rational": 128}.get(kind, 64))
        first = end + bool(field.get("is-optional"))
        end = first + size
        if kind not in ("bool", "uint", "int", "double") or not 0 < size <= 64:
            continue
        word = np.zeros(len(records), np.uint64)
        for byte in range(first // 8, -(-end // 8)):
            column, shift = records[:, byte].astype(np.uint64), 8 * byte - first
            word |= column << shift if shift >= 0 else column >> -shift
        word <<= 64 - size  # drops the next field's bits, and puts a sign bit on top
        if kind == "bool":
            variables[field["name"]] = word > 0
        elif kind == "double":
            variables[field["name"]] = word.view(np.float64)
        else:
            whole = (word.view(np.int64) if kind == "int" else word) >> (64 - size)
            variables[field["name"]] = whole.astype(np.int64) + field.get("offset", 0)
    return variables
