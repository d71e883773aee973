"""A perceptron with ReLU units: its weights as arrays, and a compiled forward pass."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from crackworld.support.jit import inner, kernel
from crackworld.support.lanes import SINGLES, add_product, any_set, load, spread, store, where

Floats32 = NDArray[np.float32]
Units = NDArray[np.uint64]
LANES = SINGLES
"""Inputs that go through the network together."""
GROUP = 4
"""Units computed together: enough independent sums to keep the multipliers busy."""


class Packed(NamedTuple):
    """Weights in the order that `forward` reads them: by group, its biases and then by input."""

    weights: Floats32
    sizes: NDArray[np.int64]  # units in each layer, the inputs first


@dataclass(frozen=True, eq=False)
class Perceptron:
    """Layer `i` maps `x` to `weights[i] @ x + biases[i]`. The last layer has no ReLU."""

    weights: tuple[Floats32, ...]
    biases: tuple[Floats32, ...]

    @classmethod
    def random(cls, sizes: Sequence[int], rng: np.random.Generator) -> "Perceptron":
        """PyTorch's initial distribution for linear layers, from a generator of our own."""

        def draw(inputs: int, *shape: int) -> Floats32:
            return (rng.uniform(-1, 1, shape) / np.sqrt(inputs)).astype(np.float32)

        layers = list(pairwise(sizes))
        return cls(tuple(draw(n, m, n) for n, m in layers), tuple(draw(n, m) for n, m in layers))

    @property
    def sizes(self) -> tuple[int, ...]:
        return (self.weights[0].shape[1], *map(len, self.biases))

    @cached_property
    def packed(self) -> Packed:
        parts = []
        for weight, bias in zip(self.weights, self.biases, strict=True):
            rows = np.pad(np.column_stack([bias, weight]), ((0, -len(bias) % GROUP), (0, 0)))
            parts.append(rows.reshape(-1, GROUP, rows.shape[1]).transpose(0, 2, 1).ravel())
        return Packed(np.concatenate(parts), np.array(self.sizes, np.int64))

    def __call__(self, inputs: Floats32) -> Floats32:
        """The outputs [i, output] for `inputs[i, feature]`."""
        return _apply(self.packed, np.ascontiguousarray(inputs, np.float32))


@kernel
def workspace(network: Packed) -> tuple[Floats32, Units]:
    """Room for `forward`: two layers of [unit, lane], aligned to cache lines, and a list."""
    units = network.sizes.max() + GROUP
    room = np.zeros(2 * units * LANES + 16, np.float32)
    skip = np.int64(-np.int64(room.ctypes.data) % 64 // 4)
    return room[skip : skip + 2 * units * LANES].reshape(2, -1, LANES), np.empty(units, np.uint64)


@inner
def forward(network: Packed, room: Floats32, active: Units) -> int:
    """Run `room[0]`, as [feature, lane], through all layers. Gives the half with the outputs."""
    w, at, layers = network.weights, 0, len(network.sizes) - 1
    for layer in range(layers):
        source, target, inputs = room[layer & 1], room[1 - (layer & 1)], network.sizes[layer]
        floor, count = np.float32(0 if layer < layers - 1 else -np.inf), 0
        for unit in range(inputs):  # an input that is 0 in every lane adds nothing
            active[count] = unit
            count += any_set(load(source, unit * LANES, LANES) != 0)
        for unit in range(0, network.sizes[layer + 1], GROUP):
            a, b, c, d = spread(w[at]), spread(w[at + 1]), spread(w[at + 2]), spread(w[at + 3])
            wa, wb, wc, wd = w[at + 4 :], w[at + 5 :], w[at + 6 :], w[at + 7 :]
            for index in range(count):
                x = load(source, active[index] * np.uint64(LANES), LANES)
                k = active[index] * np.uint64(GROUP)
                a, b = add_product(a, wa[k], x), add_product(b, wb[k], x)
                c, d = add_product(c, wc[k], x), add_product(d, wd[k], x)
            store(target, unit * LANES, LANES, where(a > floor, a, floor))
            store(target, (unit + 1) * LANES, LANES, where(b > floor, b, floor))
            store(target, (unit + 2) * LANES, LANES, where(c > floor, c, floor))
            store(target, (unit + 3) * LANES, LANES, where(d > floor, d, floor))
            at += GROUP * (inputs + 1)
    return layers & 1


@kernel
def _apply(network: Packed, inputs: Floats32) -> Floats32:
    room, active = workspace(network)
    out = np.empty((len(inputs), network.sizes[-1]), np.float32)
    for first in range(0, len(inputs), LANES):
        count = min(LANES, len(inputs) - first)
        for i in range(count):
            for k in range(inputs.shape[1]):
                room[0, k, i] = inputs[first + i, k]
        result = room[forward(network, room, active)]
        for i in range(count):
            for k in range(out.shape[1]):
                out[first + i, k] = result[k, i]
    return out
