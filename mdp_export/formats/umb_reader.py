"""Reading UMB files, without Storm."""

import json
import lzma
import posixpath
import tarfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from crackworld.support.errors import InputError
from mdp_export.formats.notes import find_notes
from mdp_export.importing.checks import Draft
from mdp_export.limits import check_size, require_memory
from mdp_export.mdp import Floats, Ints, Mask

PIECE = 2**18
"""The bytes read at once. tarfile makes a copy of each piece, which should stay in the cache."""


def read_umb(path: Path, name: str) -> Draft:
    """Read a UMB file, compressed or not, without Storm. Messages call it `name`."""
    damage = (tarfile.TarError, EOFError, zlib.error, lzma.LZMAError)
    nonsense = (KeyError, IndexError, TypeError, ValueError, AttributeError, ArithmeticError)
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


class _Members:
    """The arrays of an archive. By the specification, one that is absent holds zeros."""

    def __init__(self, archive: tarfile.TarFile, name: str) -> None:
        self.archive, self.name = archive, name
        self.present = {posixpath.normpath(member.name): member for member in archive}
        # tarfile takes a cut or a damaged header for the end, and the rest would then be zeros.
        archive.fileobj.seek(archive.offset)
        if archive.fileobj.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
            raise ValueError("it ends too early")

    def _open(self, member: str) -> Any:
        if member not in self.present:
            raise ValueError(f"it has no {member}")
        return self.archive.extractfile(self.present[member])

    def content(self, member: str) -> bytes:
        return bytes(self._open(member).read())

    def array(self, member: str, dtype: str, length: int) -> NDArray[Any]:
        values = np.zeros(length, dtype)
        if member in self.present:
            file, raw = self._open(member), values.view(np.uint8)
            if sum(file.readinto(raw[i : i + PIECE]) for i in range(0, len(raw), PIECE)) < len(raw):
                raise ValueError(f"{member} is too short")
        return values

    def pointers(self, member: str, length: int) -> Ints:
        given = member in self.present
        return self.array(member, "<i8", length + 1) if given else np.arange(length + 1)

    def mask(self, member: str, length: int) -> Mask:
        packed = self.array(member, "u1", -(-length // 8))
        return np.unpackbits(packed, count=length, bitorder="little").view(bool)

    def numbers(self, member: str, kind: dict[str, Any], length: int, what: str) -> Floats:
        """Doubles, or the doubles nearest to rationals."""
        if kind["type"] not in ("double", "rational"):
            raise InputError(f"{self.name} has {kind['type']} {what}. Give doubles or rationals.")
        if kind["type"] == "double" or member not in self.present:
            return self.array(member, "<f8", length)
        half = kind.get("size", 128) // 16
        if self.present[member].size != 2 * half * length:
            raise ValueError(f"{member} has the wrong size")
        distinct, which = np.unique(self.array(member, f"V{2 * half}", length), return_inverse=True)
        values = [
            int.from_bytes(raw[:half], "little", signed=True) / int.from_bytes(raw[half:], "little")
            for raw in distinct.tolist()
        ]
        return np.array(values, np.float64)[which]


def _read(archive: tarfile.TarFile, name: str) -> Draft:
    members = _Members(archive, name)
    array, content, present = members.array, members.content, members.present
    index = json.loads(content("index.json"))
    system, notes = index["transition-system"], index.get("annotations") or {}
    if index["format-version"] > 1:
        raise InputError(f"{name} has UMB version {index['format-version']}; only 1 is known.")
    if system["time"] != "discrete" or system["#players"] > 1:
        raise InputError(f"{name} has continuous time or several players. Give an MDP or a DTMC.")
    if not (kind := system.get("branch-probability-type")):
        raise InputError(f"{name} has no probabilities. Give an MDP or a DTMC.")
    states, choices, branches = system["#states"], system["#choices"], system["#branches"]
    check_size(name, states)
    require_memory(30 * branches + 30 * choices, f"{name}, with {branches:,} transitions,")

    draft = Draft(
        name=name,
        state_ptr=members.pointers("state-to-choices.bin", states),
        row_ptr=members.pointers("choice-to-branches.bin", choices),
        target=array("branch-to-target.bin", "<i8", branches),
        probability=members.numbers("branch-to-probability.bin", kind, branches, "probabilities"),
        starts=np.flatnonzero(members.mask("state-is-initial.bin", states)),
        action=np.zeros(choices, np.int32),
        actions=[""],
        partially_observable=system.get("#observations", 0) > 0,
    )
    if count := system.get("#choice-actions"):
        draft.actions = [str(number) for number in range(count)]
        draft.action = array("actions/choices/values.bin", "<i4", choices)
        if "actions/choices/string-mapping.bin" in present:
            cuts = array("actions/choices/string-mapping.bin", "<i8", count + 1)
            text = content("actions/choices/strings.bin") if cuts[-1] else b""
            draft.actions = [text[cuts[i] : cuts[i + 1]].decode() for i in range(count)]
    lengths = {"states": states, "choices": choices, "branches": branches}
    for key, note in (notes.get("aps") or {}).items():
        if note["applies-to"] != ["states"]:
            raise ValueError(f"the label {key} is not on states")
        member = f"annotations/aps/{key}/states/values.bin"
        draft.labels[note.get("alias", key)] = members.mask(member, states)
    for key, note in (notes.get("rewards") or {}).items():
        if note.get("probability-type"):
            raise InputError(f"{name} draws the reward {key} at random. Give its mean.")
        draft.rewards[note.get("alias", key)] = {
            part: members.numbers(
                f"annotations/rewards/{key}/{part}/values.bin",
                note["type"],
                lengths[part],
                "rewards",
            )
            for part in note["applies-to"]
        }
    if "file-data" not in index and "r0" in notes.get("rewards", ()) and branches > choices:
        draft.averaged_rewards = set(draft.rewards)  # release 0.1.0 wrote means, and no notes
    classes = ((index.get("valuations") or {}).get("states") or {}).get("classes", [])
    if len(classes) == 1:
        records = np.frombuffer(content("valuations/states/valuations.bin"), "u1")
        draft.variables = _unpack(classes[0]["variables"], records.reshape(states, -1))
    find_notes(json.dumps(index.get("file-data")), name).restore(draft)
    return draft


def _unpack(fields: list[dict[str, Any]], records: NDArray[np.uint8]) -> dict[str, NDArray[Any]]:
    """The numeric variables of bit-packed records."""
    variables, end, width = {}, 0, records.shape[1]
    words = np.ascontiguousarray(np.pad(records, ((0, 0), (0, -width % 8))).view("<u8").T)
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
        if end > 8 * width:
            raise ValueError("its valuations are too short")
        place, shift = divmod(first, 64)
        word = words[place] >> shift
        if shift + size > 64:
            word |= words[place + 1] << (64 - shift)
        word <<= 64 - size  # drops the next field's bits, and puts a sign bit on top
        if kind == "bool":
            variables[field["name"]] = word > 0
        elif kind == "double":
            variables[field["name"]] = word.view(np.float64)
        else:
            whole = word.view(np.int64) if kind == "int" else word
            whole >>= 64 - size
            variables[field["name"]] = whole = whole.view(np.int64)
            whole += field.get("offset", 0)
    return variables
