"""Small networks."""

from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from rayloom.base.errors import RayloomError
from rayloom.base.memory import aligned_zeros
from rayloom.base.threads import over_spans
from rayloom.devices.tensors import fast_dtype
from rayloom.kernels import network

_FEWEST_ROWS = 2048


class TinyNetwork(nn.Module):
    """ReLU layers without biases, every width a multiple of 8. At such sizes our CPU kernels far outrun BLAS."""

    def __init__(self, *widths: int, rounded: bool = False) -> None:
        """A `rounded` one trains in bfloat16 on a GPU that has it. Without gradients, it is always exact."""
        super().__init__()
        self.rounded = rounded
        if any(width <= 0 or width % network.NARROW for width in widths):
            raise RayloomError(f"The widths of a TinyNetwork must be multiples of {network.NARROW}, not {widths}.")
        matrices = [torch.from_numpy(aligned_zeros(*shape)) for shape in pairwise(widths)]
        self.weights = nn.ParameterList(nn.init.xavier_normal_(matrix) for matrix in matrices)

    def forward(self, values: Tensor) -> Tensor:
        if values.is_cpu:
            return _Apply.apply(values.float().contiguous(), *self.parameters())
        dtype = fast_dtype(values.device) if self.rounded and torch.is_grad_enabled() else torch.float32
        values = values.to(dtype)
        for layer, matrix in enumerate(self.weights):
            values = (values.relu_() if layer else values) @ matrix.to(dtype)
        return values.float()

    def arrays(self) -> tuple[np.ndarray, ...]:
        return tuple(matrix.detach().numpy() for matrix in self.parameters())


class _Apply(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, *matrices: Tensor) -> Tensor:
        if values.shape[1:] != matrices[0].shape[:1]:
            raise ValueError(f"This network takes (n, {len(matrices[0])}), not {tuple(values.shape)}.")
        ctx.save_for_backward(values, *matrices)
        inputs, weights = values.detach().numpy(), tuple(matrix.detach().numpy() for matrix in matrices)
        outputs = np.empty((len(inputs), weights[-1].shape[1]), np.float32)
        over_spans(
            lambda at: network.apply(weights, network.new_values(weights, network.BLOCK), inputs[at], outputs[at]),
            len(inputs),
            _FEWEST_ROWS,
        )
        return torch.from_numpy(outputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, ...]:
        inputs, *matrices = (tensor.detach().numpy() for tensor in ctx.saved_tensors)
        weights, transposed = tuple(matrices), tuple(matrix.T.copy() for matrix in matrices)
        d_outputs, d_inputs = gradient.contiguous().numpy(), np.empty_like(inputs)

        def learn(at: slice) -> network.Matrices:
            values, gradients = network.new_values(weights, network.BLOCK), tuple(map(np.zeros_like, weights))
            network.apply_backward(weights, transposed, values, gradients, inputs[at], d_outputs[at], d_inputs[at])
            return gradients

        partials = over_spans(learn, len(inputs), _FEWEST_ROWS) or [learn(slice(0))]
        return tuple(
            map(torch.from_numpy, (d_inputs, *(np.sum(partial, 0) for partial in zip(*partials, strict=True))))
        )


def gradient_array(parameter: Tensor) -> np.ndarray:
    """A view of `parameter.grad` for a kernel to add to."""
    if parameter.grad is None:
        parameter.grad = torch.from_numpy(aligned_zeros(*parameter.shape))
    return parameter.grad.numpy()
