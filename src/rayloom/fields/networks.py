"""Small networks."""

from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn

from rayloom.base.memory import aligned_zeros


class TinyNetwork(nn.Module):
    """ReLU layers without biases, whose (inputs, outputs) matrices the fused kernels can read as they are."""

    def __init__(self, *widths: int) -> None:
        super().__init__()
        matrices = [torch.from_numpy(aligned_zeros(*shape)) for shape in pairwise(widths)]
        self.weights = nn.ParameterList(nn.init.xavier_normal_(matrix) for matrix in matrices)

    def forward(self, values: Tensor) -> Tensor:
        *hidden, last = self.weights
        for matrix in hidden:
            values = (values @ matrix).relu_()
        return values @ last

    def arrays(self) -> tuple[np.ndarray, ...]:
        return tuple(matrix.detach().numpy() for matrix in self.parameters())


def gradient_array(parameter: Tensor) -> np.ndarray:
    """A view of `parameter.grad` for a kernel to add to."""
    if parameter.grad is None:
        parameter.grad = torch.from_numpy(aligned_zeros(*parameter.shape))
    return parameter.grad.numpy()
