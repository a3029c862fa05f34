"""Running NSVF's small network as one CPU kernel, on its own tensors and under autograd."""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from rayloom.base.memory import aligned_zeros
from rayloom.base.runner import Runner
from rayloom.kernels.network import BLOCK, new_values
from rayloom.methods.nsvf.kernels import network as nsvf
from rayloom.methods.nsvf.kernels.network import Layers


def run_fused(trunk: Sequence[Tensor], colour: Sequence[Tensor], embeddings: Tensor, views: Tensor | None) -> Tensor:
    """As `nsvf.Network.forward`, given its matrices. `views` get no gradient, and without them nothing does."""
    if views is not None and views.shape != (len(embeddings), len(colour[0]) - trunk[-1].shape[1]):
        raise ValueError(f"{len(embeddings)} points cannot have the views {tuple(views.shape)}.")
    return _Apply.apply(embeddings.contiguous(), views, len(trunk), *trunk, *colour)


class _Apply(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, embeddings: Tensor, views: Tensor | None, depth: int, *matrices: Tensor) -> Tensor:
        arrays = tuple(matrix.detach().numpy() for matrix in matrices)
        inputs = (
            embeddings.detach().numpy(),
            np.empty((0, 0), np.float32) if views is None else views.contiguous().numpy(),
        )
        ctx.saved = weights, _ = Layers(arrays[:depth], arrays[depth:]), inputs
        outputs = np.empty((len(embeddings), 1 if views is None else 4), np.float32)
        _runner(weights).call(partial(nsvf.apply, weights), *inputs, outputs)
        return torch.from_numpy(outputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        weights, inputs = ctx.saved
        transposed, gradients = _each(weights, lambda m: m.T.copy()), _each(weights, lambda m: aligned_zeros(*m.shape))
        d_outputs, d_embeddings = gradient.contiguous().numpy(), np.empty_like(inputs[0])
        learn = partial(nsvf.apply_backward, weights, transposed)
        _runner(weights).call(learn, gradients, *inputs, d_outputs, d_embeddings)
        return torch.from_numpy(d_embeddings), None, None, *map(torch.from_numpy, gradients.trunk + gradients.colour)


def _runner(weights: Layers) -> Runner[Layers]:
    return _runner_of(tuple(tuple(matrix.shape for matrix in matrices) for matrices in weights))


@cache
def _runner_of(shapes: tuple[tuple[tuple[int, ...], ...], ...]) -> Runner[Layers]:
    return Runner(lambda: Layers(*(new_values(tuple(map(np.empty, network)), BLOCK) for network in shapes)))


def _each(layers: Layers, change: Callable[[np.ndarray], np.ndarray]) -> Layers:
    return Layers(*(tuple(map(change, matrices)) for matrices in layers))
