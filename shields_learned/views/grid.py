"""The view of Crackworld: position, battery and tiles, with kernels for their features."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

import numpy as np
from numpy.typing import NDArray

from crackworld import InputError, Settings, Tile
from crackworld.rules import WAIT
from crackworld.support.jit import inner, kernel
from shields_learned.frames import (
    ACTION_MASK,
    BATTERY_SHIFT,
    RUNNING,
    SIDE_MASK,
    SUCCEEDED,
    TILE_MASK,
    TILE_SHIFT,
    X_SHIFT,
    Y_SHIFT,
    Frames,
)
from shields_learned.network.perceptron import (
    LANES,
    Floats32,
    Packed,
    Perceptron,
    Units,
    forward,
    workspace,
)

if TYPE_CHECKING:
    from shields_learned.views import View

INTERFACE = ("width", "height", "allow_wait", "observe_tile", "history_length")
"""The settings that shape observations and actions. All others may shift after training."""


def feature_count(length: int) -> int:
    """Position and battery now, three tile flags a frame, and five numbers a step."""
    return 3 + 3 * length + 5 * (length - 1)


@dataclass(frozen=True, eq=False)
class GridView:
    """The observations and actions of a Crackworld with these settings."""

    settings: Settings
    available: ClassVar[None] = None  # every action, everywhere

    @property
    def n_actions(self) -> int:
        return WAIT + self.settings.allow_wait

    @property
    def n_features(self) -> int:
        return feature_count(self.settings.history_length)

    def features(self, windows: Frames) -> Floats32:
        """A predictor's inputs [i, feature] for `windows[frame, i]`."""
        out = np.empty((-(-windows.shape[1] // LANES), feature_count(len(windows)), LANES), "f4")
        _all_features(np.ascontiguousarray(windows), self.settings.width, self.settings.height, out)
        return out.transpose(0, 2, 1).reshape(-1, out.shape[1])[: windows.shape[1]]

    def negative_logits(self, network: Perceptron, windows: Frames) -> Floats32:
        """The network's negated outputs [head, i]: ∞ at a failure, and -∞ at a safe ending."""
        return _negative_logits(network.packed, self.settings.width, self.settings.height, windows)

    def quickened(self, predict: Callable[[Frames], Floats32]) -> Callable[[Frames], Floats32]:
        """The same function of windows: there are too many of them for a table."""
        return predict

    def check(self, other: View) -> None:
        """Refuse a task whose observations or actions are not these."""
        if not isinstance(other, GridView):
            raise InputError(f"The predictor was trained on Crackworld, not on {other.name}.")
        for key in INTERFACE:
            trained, given = getattr(self.settings, key), getattr(other.settings, key)
            if trained != given:
                raise InputError(
                    f"The predictor was trained with {key} = {trained}, but this world has "
                    f"{key} = {given}. Use the same value, or train a predictor for this world."
                )


@inner
def _features(
    windows: Frames, first: int, count: int, width: int, height: int, out: Floats32
) -> None:
    """Write the features of `count` windows to `out[feature, lane]`.

    Older frames enter as differences, in which a slip stands out.
    """
    length, f32, i32 = len(windows), np.float32, np.int32
    now = windows[length - 1, first:]
    x_scale, y_scale = f32(4 / width), f32(4 / height)
    for i in range(count):
        out[0, i] = f32(i32(now[i] >> X_SHIFT & SIDE_MASK)) * x_scale - f32(2)
        out[1, i] = f32(i32(now[i] >> Y_SHIFT & SIDE_MASK)) * y_scale - f32(2)
        out[2, i] = f32(i32(now[i] >> BATTERY_SHIFT)) * f32(0.1) - f32(5)
    for frame in range(length):
        now = windows[frame, first:]
        for kind in range(Tile.MUD.value, Tile.REPAIR.value + 1):
            row = out[2 + 3 * frame + kind]
            for i in range(count):
                row[i] = f32(1) if i32(now[i] >> TILE_SHIFT & TILE_MASK) == i32(kind) else f32(0)
    for frame in range(1, length):
        before, now = windows[frame - 1, first:], windows[frame, first:]
        at = 3 + 3 * length + 5 * (frame - 1)
        for axis in range(2):
            shift, moved, meant = X_SHIFT + 10 * axis, out[at + axis], out[at + 2 + axis]
            back = i32(2 - 2 * axis)  # left or up; the action after it is right or down
            for i in range(count):
                moved[i] = f32(
                    i32((now[i] >> shift & SIDE_MASK) - (before[i] >> shift & SIDE_MASK))
                )
            for i in range(count):
                turn = i32((now[i] & ACTION_MASK) - back)
                meant[i] = f32(1) if turn == 1 else f32(-1) if turn == 0 else f32(0)
        row = out[at + 4]
        for i in range(count):
            change = f32(i32((now[i] >> BATTERY_SHIFT) - (before[i] >> BATTERY_SHIFT) + 1))
            row[i] = min(max(change * f32(0.5), f32(-3)), f32(1))


@kernel
def _all_features(windows: Frames, width: int, height: int, out: Floats32) -> None:
    for block in range(len(out)):
        first = block * LANES
        _features(windows, first, min(LANES, windows.shape[1] - first), width, height, out[block])


@kernel
def _negative_logits(network: Packed, width: int, height: int, windows: Frames) -> Floats32:
    """Only windows of running episodes go through the network, packed into full lanes."""
    last, count = windows[-1], 0
    out, running = np.empty((network.sizes[-1], len(last)), np.float32), np.empty(len(last), "u4")
    for i in range(len(last)):
        running[count] = i
        count += last[i] >= RUNNING
    for row in out:
        for i in range(len(last)):
            row[i] = -np.inf if last[i] >= SUCCEEDED else np.inf
    room, active = workspace(network)
    block = np.empty((len(windows), LANES), np.uint32)
    for first in range(0, count, LANES):
        chosen = running[first : min(first + LANES, count)]
        _run_block(network, windows, chosen, width, height, block, room, active, out)
    return out


@inner
def _run_block(
    network: Packed,
    windows: Frames,
    chosen: NDArray[np.uint32],
    width: int,
    height: int,
    block: Frames,
    room: Floats32,
    active: Units,
    out: Floats32,
) -> None:
    for frame in range(len(windows)):
        source, target = windows[frame], block[frame]
        for i in range(len(chosen)):
            target[i] = source[chosen[i]]
    _features(block, 0, len(chosen), width, height, room[0])
    logits = room[forward(network, room, active)]
    for head in range(len(out)):
        row, logit = out[head], logits[head]
        for i in range(len(chosen)):
            row[chosen[i]] = -logit[i]
