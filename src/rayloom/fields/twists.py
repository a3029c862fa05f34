"""Rigid motions by their logarithms, in plain PyTorch, with derivatives of any order at zero too.

twists: (..., 6). The first three, w, turn by |w| radians about w; the last three, v, are the velocity of the origin.
"""

import torch
from torch import Tensor
from torch.linalg import cross

_SERIES_BELOW = 0.1  # Of the squared angle. Under it the closed forms cancel, and four terms are exact in float32.


def screwed(twists: Tensor, points: Tensor) -> Tensor:
    """`points` (..., 3) moved by the SE(3) exponential of `twists`. Both have as many dimensions, and broadcast."""
    w, v = twists[..., :3], twists[..., 3:]
    a, b, c = _coefficients(w.square().sum(-1, keepdim=True))
    return points + v + cross(w, a * points + b * v + cross(w, b * points + c * v))


def exponential(twists: Tensor) -> Tensor:
    """The same motions as (..., 4, 4) matrices."""
    corners = torch.eye(4, dtype=twists.dtype, device=twists.device).expand(*twists.shape[:-1], 4, 4)
    moved = screwed(twists[..., None, :], corners[..., :3])  # The tips of the three axes, and the origin.
    columns = torch.cat([moved[..., :3, :] - moved[..., 3:, :], moved[..., 3:, :]], -2)
    return torch.cat([columns.mT, corners[..., 3:, :]], -2)


def _coefficients(squares: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """sin t / t, (1 - cos t) / t^2 and (t - sin t) / t^3, given t^2."""
    small = squares < _SERIES_BELOW
    safe = squares.where(~small, 1)  # The branch that is not taken must not have an infinite slope either.
    angles = safe.sqrt()
    b = torch.where(small, (1 - squares / 12 * (1 - squares / 30 * (1 - squares / 56))) / 2, (1 - angles.cos()) / safe)
    c = torch.where(
        small, (1 - squares / 20 * (1 - squares / 42 * (1 - squares / 72))) / 6, (1 - angles.sin() / angles) / safe
    )
    return 1 - squares * c, b, c
