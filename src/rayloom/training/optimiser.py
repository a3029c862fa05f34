"""Adam over a module's parameters. PyTorch's own takes seconds to import, and is slow on large sparse tables."""

import math
from collections.abc import Callable

import numpy as np
from torch import nn

from rayloom.base.memory import aligned_zeros
from rayloom.base.threads import in_parallel, spans, thread_count
from rayloom.kernels.adam import LANES, AdamStep, adam

_SHARED_FROM = 2**16  # Smaller parameters are not worth waking a thread for.


class Adam:
    def __init__(self, module: nn.Module, betas: tuple[float, float] = (0.9, 0.99), epsilon: float = 1e-12) -> None:
        self.betas, self.epsilon = betas, epsilon
        self._parameters = {name: value for name, value in module.named_parameters() if value.requires_grad}
        self.state = {
            f"{moment}.{name}": aligned_zeros(value.numel())
            for name, value in self._parameters.items()
            for moment in ("mean", "square")
        }

    def step(self, count: int, learning_rate: Callable[[str], float]) -> None:
        """Take step number `count`, from 1, and clear the gradients."""
        first, second = self.betas
        correction, large = math.sqrt(1 - second**count) / (1 - first**count), []
        for name, value in self._parameters.items():
            if value.grad is None:
                continue
            step = AdamStep(*map(np.float32, (learning_rate(name) * correction, 1 - first, 1 - second, self.epsilon, 0)))
            flat = value.detach().view(-1).numpy(), value.grad.view(-1).numpy()
            arrays = (*flat, self.state[f"mean.{name}"], self.state[f"square.{name}"])
            if value.numel() < _SHARED_FROM:
                adam(*arrays, step)
            else:
                large += [(*(a[at] for a in arrays), step) for at in spans(value.numel(), thread_count(), LANES)]
        in_parallel(lambda task: adam(*task), large)
