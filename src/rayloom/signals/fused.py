"""Running a coordinate network's own tensors through the CPU kernels: scratch memory, threads and gradients.

raw: (n, channels), the network's values before its output activation. Plain autograd is the oracle of all this.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rayloom.base.memory import aligned_zeros, available_bytes
from rayloom.base.threads import spans, thread_count
from rayloom.fields.encodings import HashFeatures
from rayloom.fields.networks import gradient_array
from rayloom.kernels import hashgrid, perceptron
from rayloom.kernels.network import NARROW, ROWS, Matrices
from rayloom.kernels.perceptron import BLOCK
from rayloom.kernels.rounded import new_scratch
from rayloom.rendering.parallel import infer_in_parallel
from rayloom.signals.network import CoordinateNetwork

_ENCODED_AT_ONCE = 1024
_MOST_KEPT = 2**26  # Bytes of hidden layers. Beyond the caches, fetching them is hardly faster than computing them.


class _Desk(NamedTuple):
    """One thread's memory. It has its own copy of the weights, since another core's cache is slow to read."""

    layers: perceptron.Layers
    values: Matrices
    slopes: Matrices
    d_weights: Matrices
    d_biases: Matrices

    def rows_from(self, first: int) -> tuple[perceptron.Layers, Matrices, Matrices]:
        return self.layers, tuple(part[first:] for part in self.values), tuple(part[first:] for part in self.slopes)


class FusedNetwork:
    """`network` at fixed `points`. To learn, give the most that one pass will take of them as `batch`.

    If `rounded`, wide layers multiply in bfloat16 on a processor that is faster so.
    """

    def __init__(self, network: CoordinateNetwork, points: Tensor, batch: int = 0, *, rounded: bool = False) -> None:
        self._network, self._points, self._threads = network, points, thread_count()
        self._linear, self._gains = network.layers()
        sizes = [[-(-side // NARROW) * NARROW for side in layer.weight.shape] for layer in self._linear]
        self._inputs, self._kept = sizes[0][1], 0 < 4 * batch * sum(outputs for outputs, _ in sizes) <= _MOST_KEPT
        rows = batch // self._threads + 2 * BLOCK if self._kept else BLOCK
        self._desks = [
            _new_desk(sizes, rows + ROWS, network.design.network == "siren", rounded) for _ in range(self._threads)
        ]
        self._grid = network.encoding.grid if isinstance(network.encoding, HashFeatures) else None
        self._stored: np.ndarray | None = None  # The batch's features for a hash grid, and otherwise all points'.
        if batch and isinstance(network.encoding, HashFeatures):
            self._places = network.encoding.places(network.centred(points)).numpy()
            self._stored = aligned_zeros(batch + ROWS, self._inputs)
        elif batch and 4 * len(points) * self._inputs <= min(2**30, available_bytes() / 4):
            stored = aligned_zeros(len(points) + ROWS, self._inputs)
            infer_in_parallel(lambda at: self._encode(at, stored[at]), self._pieces(slice(0, len(points))))
            self._stored = stored

    def forward(self, batch: slice) -> Tensor:
        raw, grid = np.empty((batch.stop - batch.start, self._network.design.channels), np.float32), self._grid

        def work(desk: _Desk, share: slice) -> None:
            self._copy_weights(desk.layers)
            for at in self._pieces(share):
                features = self._features(batch, at)
                if grid and self._stored is not None:
                    hashgrid.encode(grid.table.detach().numpy(), grid.levels, self._places[batch][at], features)
                perceptron.apply(*desk.rows_from((at.start - share.start) * self._kept), self._kept, features, raw[at])

        infer_in_parallel(lambda task: work(*task), self._shares(batch))
        return torch.from_numpy(raw)

    def backward(self, batch: slice, d_raw: Tensor) -> None:
        """Add to the parameters' `grad`, after `forward` of the same batch."""
        pulls, shares, grid = d_raw.contiguous().numpy(), self._shares(batch), self._grid

        def work(desk: _Desk, share: slice) -> None:
            for gradient in desk.d_weights + desk.d_biases:
                gradient.fill(0)
            for at in self._pieces(share):
                state = *desk.rows_from((at.start - share.start) * self._kept), self._kept, self._features(batch, at)
                perceptron.apply_backward(*state, pulls[at], desk.d_weights, desk.d_biases, grid is not None)

        infer_in_parallel(lambda task: work(*task), shares)
        for index, (layer, gain) in enumerate(zip(self._linear, self._gains, strict=True)):
            d_weight, d_bias = gradient_array(layer.weight), gradient_array(layer.bias)
            for desk, _ in shares:
                part = desk.d_weights[index][: layer.out_features, : layer.in_features]
                d_weight += part if gain == 1 else gain * part
                d_bias += gain * desk.d_biases[index][: layer.out_features]
        if grid and self._stored is not None:
            by_level = self._stored[: len(pulls)].reshape(len(pulls), -1, hashgrid.FEATURES).transpose(1, 0, 2)
            grid.back_propagate([(self._places[batch][share], by_level[:, share]) for _, share in shares])

    def _shares(self, batch: slice) -> list[tuple[_Desk, slice]]:
        """Each thread's rows, counted from the start of the batch."""
        return list(zip(self._desks, spans(batch.stop - batch.start, self._threads, BLOCK), strict=False))

    def _pieces(self, share: slice) -> list[slice]:
        size = _ENCODED_AT_ONCE if self._stored is None else share.stop - share.start
        return [slice(start, min(start + size, share.stop)) for start in range(share.start, share.stop, size)]

    def _features(self, batch: slice, at: slice) -> np.ndarray:
        if self._stored is not None:
            return self._stored[at] if self._grid else self._stored[batch][at]
        features = aligned_zeros(at.stop - at.start + ROWS, self._inputs)[:-ROWS]
        self._encode(slice(batch.start + at.start, batch.start + at.stop), features)
        return features

    def _encode(self, at: slice, into: np.ndarray) -> None:
        into[:, : self._network.encoding.width] = self._network.encode(self._points[at]).numpy()

    def _copy_weights(self, into: perceptron.Layers) -> None:
        for layer, gain, forwards, backwards, bias in zip(self._linear, self._gains, *into[:3], strict=True):
            np.multiply(layer.weight.detach().numpy(), gain, out=backwards[: layer.out_features, : layer.in_features])
            np.multiply(layer.bias.detach().numpy(), gain, out=bias[: layer.out_features])
            forwards[:] = backwards.T


def _new_desk(sizes: list[list[int]], rows: int, sines: bool, rounded: bool) -> _Desk:
    def matrices() -> Matrices:
        return tuple(aligned_zeros(*size) for size in sizes)

    def by_output(*leading: int) -> Matrices:
        return tuple(aligned_zeros(*leading, outputs) for outputs, _ in sizes)

    scratch = new_scratch(max(BLOCK, *map(max, sizes)) * rounded)
    layers = perceptron.Layers(
        tuple(aligned_zeros(*size[::-1]) for size in sizes), matrices(), by_output(), sines, scratch
    )
    return _Desk(layers, by_output(rows), by_output(rows * sines), matrices(), by_output())
