"""A parameter whose rows come and go during training, and of which one step touches few."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from rayloom.base.memory import aligned_zeros


class RowGradient(NamedTuple):
    """The arguments of `Rows.blend`, and the gradient of its result."""

    rows: Tensor
    weights: Tensor
    d_blends: Tensor


class Rows(nn.Parameter):
    """A matrix. `Method.prepare` may `replace` its rows, and the optimiser's state then follows them."""

    origins: Tensor | None = None  # For each row, the one that it has come from since the optimiser's last step.
    calm = 1.0  # The factor by which a new row's gradient is expected to be smaller than the old one's.
    pending: list[RowGradient] | None = None  # An optimiser may collect gradients here, instead of `grad`.

    def blend(self, rows: Tensor, weights: Tensor) -> Tensor:
        """The weighted sums of some rows. Both arguments are (n, k)."""
        matrix = self if self.pending is None else self.detach()
        blends = functional.embedding_bag(rows, matrix, mode="sum", per_sample_weights=weights)
        deferred = self.pending is not None and torch.is_grad_enabled()
        return _Defer.apply(blends, self, rows, weights.detach()) if deferred else blends

    def replace(self, values: Tensor, origins: Tensor, calm: float = 1) -> None:
        """Take these `values`. Each new row inherits the optimiser's state of the old row that `origins` names."""
        self.resize(len(values))
        self.data.copy_(values)
        self.calm = calm * (1 if self.origins is None else self.calm)
        self.origins = origins.long() if self.origins is None else self.origins[origins]

    def resize(self, count: int) -> None:
        """Become so many rows of zeros."""
        self.grad, width = None, self.shape[1]
        self.data = self.new_empty(0, dtype=torch.float64)  # Only a change of type makes autograd forget the shape.
        self.data = torch.from_numpy(aligned_zeros(count, width)).to(self.device)

    def take_gradients(self) -> list[RowGradient]:
        """Sorted, since threads append them in any order, and the order of a sum changes its rounding."""
        partials, self.pending = self.pending or [], []
        return sorted(partials, key=lambda partial: partial.weights[:4].tolist())


class _Defer(torch.autograd.Function):
    """Passes blends through, and notes their gradient: the whole matrix's would be nearly all zeros."""

    @staticmethod
    def forward(ctx: Any, blends: Tensor, matrix: Rows, rows: Tensor, weights: Tensor) -> Tensor:
        ctx.saved = matrix, rows, weights
        return blends.view_as(blends)

    @staticmethod
    def backward(ctx: Any, d_blends: Tensor) -> tuple[Tensor, None, None, None]:
        matrix, rows, weights = ctx.saved
        matrix.pending.append(RowGradient(rows, weights, d_blends.detach().contiguous()))
        return d_blends, None, None, None
