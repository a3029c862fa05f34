"""A batch that suits a field's speed. A slow field learns more from many small steps than from a few large ones."""

import math

import torch
from torch.nn import functional

from rayloom.base.jit import working_seconds
from rayloom.fields.base import RadianceField

_FEW, _MANY = 2**10, 2**13  # Points that the field is timed on.
_TRIES = 2  # The first call also allocates, and may compile.
_STEPS_IN_A_SECOND = 120  # A budget should have so many times the root of its seconds.
_OVERHEAD = 1.5  # A step also marches, which queries the field without gradients.


def batch_for(field: RadianceField, seconds: float, most: int) -> int:
    """A power of two, or `most`. It is never so small that what a step costs at any size is most of its time."""
    few, many = (min(_seconds_for(field, count) for _ in range(_TRIES)) for count in (_FEW, _MANY))
    per_sample = _OVERHEAD * max(many - few, 1e-9) / (_MANY - _FEW)
    step_seconds = max(math.sqrt(seconds) / _STEPS_IN_A_SECOND, few)
    return min(most, max(_FEW, 2 ** round(math.log2(step_seconds / per_sample))))


@torch.enable_grad()
def _seconds_for(field: RadianceField, count: int) -> float:
    """For a query and its backward pass."""
    points = torch.rand(count, 3) * torch.tensor(field.space.extent)
    directions, began = functional.normalize(torch.randn(count, 3)), working_seconds()
    density, values = field.field(points, directions)
    if (total := density.sum() + values.sum()).requires_grad:
        total.backward()
    return working_seconds() - began
