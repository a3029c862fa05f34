"""Running a coordinate network's own tensors through the CPU kernels.

raw: (n, channels), the network's values before its output activation. Plain autograd is the oracle of all this.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rayloom.base.memory import aligned_zeros, available_bytes
from rayloom.base.runner import Arrays, Runner
from rayloom.base.threads import pieces, spans_up_to
from rayloom.devices.computing import torch_threads
from rayloom.fields.encodings import HashFeatures
from rayloom.fields.networks import gradient_array
from rayloom.kernels import hashgrid
from rayloom.kernels.network import NARROW, ROWS, Matrices
from rayloom.rendering.parallel import infer_in_parallel
from rayloom.research.signals.kernels import perceptron
from rayloom.research.signals.kernels.perceptron import BLOCK
from rayloom.research.signals.kernels.rounded import new_scratch
from rayloom.research.signals.network import CoordinateNetwork

_ENCODED_AT_ONCE = 1024
_FEWEST_ROWS = 2048  # In a piece, unless a thread would get none. Its partial gradient costs as much as 50 rows.
_MOST_KEPT = 2**26  # Bytes of hidden layers. Beyond the caches, fetching them is hardly faster than computing them.


@dataclass
class _Workspace:
    """One thread's memory. It has its own copy of the weights, since another core's cache is slow to read."""

    layers: perceptron.Layers
    activations: tuple[Matrices, Matrices]  # The values and slopes of one block, if the batch's are not kept.
    step: int = 0  # The forward pass whose weights `layers` has.


class FusedNetwork:
    """`network` at fixed `points`. To learn, give the most that one pass will take of them as `batch`.

    If `rounded`, wide layers multiply in bfloat16 on a processor that is faster so.
    """

    def __init__(self, network: CoordinateNetwork, points: Tensor, batch: int = 0, *, rounded: bool = False) -> None:
        self._network, self._points, self._step = network, points, 0
        self._linear, self._gains = network.layers()
        sizes = [[-(-side // NARROW) * NARROW for side in layer.weight.shape] for layer in self._linear]
        self._inputs, sines = sizes[0][1], network.design.network == "siren"
        keep = 0 < 4 * batch * sum(outputs for outputs, _ in sizes) <= _MOST_KEPT
        self._kept = _new_activations(sizes, batch, sines) if keep else None
        shapes = [*map(tuple, sizes), *((outputs,) for outputs, _ in sizes)]
        self._runner = Runner(lambda: _new_workspace(sizes, sines, rounded), shapes)
        self._grid = network.encoding.grid if isinstance(network.encoding, HashFeatures) else None
        self._stored: np.ndarray | None = None  # The batch's features for a hash grid, and otherwise all points'.
        if batch and isinstance(network.encoding, HashFeatures):
            self._places = network.encoding.places(network.centred(points)).numpy()
            self._stored = aligned_zeros(batch + ROWS, self._inputs)
        elif batch and 4 * len(points) * self._inputs <= min(2**30, available_bytes() / 4):
            stored = aligned_zeros(len(points) + ROWS, self._inputs)
            infer_in_parallel(lambda at: self._encode(at, stored[at]), spans_up_to(len(points), _ENCODED_AT_ONCE))
            self._stored = stored

    def forward(self, batch: slice) -> Tensor:
        raw, grid = np.empty((batch.stop - batch.start, self._network.design.channels), np.float32), self._grid
        self._step += 1

        def apply(work: _Workspace, piece: slice) -> None:
            for at in self._runs(piece):
                features = self._features(batch, at)
                if grid and self._stored is not None:
                    hashgrid.encode(grid.table.detach().numpy(), grid.levels, self._places[batch][at], features)
                perceptron.apply(*self._state(work, at), features, raw[at])

        infer_in_parallel(lambda piece: self._runner.call(apply, piece), pieces(len(raw), BLOCK, _FEWEST_ROWS))
        return torch.from_numpy(raw)

    def backward(self, batch: slice, d_raw: Tensor) -> None:
        """Add to the parameters' `grad`, after `forward` of the same batch."""
        d_outputs, grid, depth = d_raw.contiguous().numpy(), self._grid, len(self._linear)

        def learn(work: _Workspace, gradients: Arrays, piece: slice) -> None:
            for at in self._runs(piece):
                state = *self._state(work, at), self._features(batch, at)
                perceptron.apply_backward(*state, d_outputs[at], gradients[:depth], gradients[depth:], grid is not None)

        cuts = pieces(len(d_outputs), BLOCK, _FEWEST_ROWS)
        with torch_threads(1):
            gradients, _ = self._runner.learn(learn, cuts)
        for layer, gain, d_weight, d_bias in zip(self._linear, self._gains, gradients, gradients[depth:], strict=False):
            used = d_weight[: layer.out_features, : layer.in_features]
            gradient_array(layer.weight)[:] += used if gain == 1 else gain * used
            gradient_array(layer.bias)[:] += gain * d_bias[: layer.out_features]
        if grid and self._stored is not None:
            by_level = self._stored[: len(d_outputs)].reshape(len(d_outputs), -1, hashgrid.FEATURES).transpose(1, 0, 2)
            grid.back_propagate([(self._places[batch][at], by_level[:, at]) for at in cuts])

    def _state(self, work: _Workspace, at: slice) -> tuple[perceptron.Layers, Matrices, Matrices, bool]:
        """The kernels' first arguments for these rows of the batch, with the workspace's weights made current."""
        if work.step != self._step:
            self._copy_weights(work.layers)
            work.step = self._step
        if self._kept is None:
            return work.layers, *work.activations, False
        values, slopes = (tuple(part[at.start :] for part in parts) for parts in self._kept)
        return work.layers, values, slopes, True

    def _runs(self, piece: slice) -> list[slice]:
        """Features that are not stored are encoded a few rows at a time, so that they stay in the cache."""
        size = _ENCODED_AT_ONCE if self._stored is None else piece.stop - piece.start
        return [slice(start, min(start + size, piece.stop)) for start in range(piece.start, piece.stop, size)]

    def _features(self, batch: slice, at: slice) -> np.ndarray:
        if self._stored is not None:
            return self._stored[at] if self._grid else self._stored[batch][at]
        features = aligned_zeros(at.stop - at.start + ROWS, self._inputs)[:-ROWS]
        self._encode(slice(batch.start + at.start, batch.start + at.stop), features)
        return features

    @torch.no_grad()
    def _encode(self, at: slice, into: np.ndarray) -> None:
        into[:, : self._network.encoding.width] = self._network.encode(self._points[at]).numpy()

    def _copy_weights(self, into: perceptron.Layers) -> None:
        for layer, gain, forwards, backwards, bias in zip(self._linear, self._gains, *into[:3], strict=True):
            np.multiply(layer.weight.detach().numpy(), gain, out=backwards[: layer.out_features, : layer.in_features])
            np.multiply(layer.bias.detach().numpy(), gain, out=bias[: layer.out_features])
            forwards[:] = backwards.T


def _new_activations(sizes: list[list[int]], rows: int, sines: bool) -> tuple[Matrices, Matrices]:
    """Each layer's values and slopes. Only sines need slopes."""
    values, slopes = (
        tuple(aligned_zeros(n, outputs) for outputs, _ in sizes) for n in (rows + ROWS, (rows + ROWS) * sines)
    )
    return values, slopes


def _new_workspace(sizes: list[list[int]], sines: bool, rounded: bool) -> _Workspace:
    layers = perceptron.Layers(
        forwards=tuple(aligned_zeros(inputs, outputs) for outputs, inputs in sizes),
        backwards=tuple(aligned_zeros(outputs, inputs) for outputs, inputs in sizes),
        biases=tuple(aligned_zeros(outputs) for outputs, _ in sizes),
        sines=sines,
        scratch=new_scratch(max(BLOCK, *map(max, sizes)) * rounded),
    )
    return _Workspace(layers, _new_activations(sizes, BLOCK, sines))
