"""The `hash` method's field for the GPU pre-pass of `gpu_tracing.py`."""

import math
from functools import cache
from typing import Any

import numpy as np

from rayloom.base.jit import device
from rayloom.kernels.fused import CHANNELS, LOGIT_LIMIT
from rayloom.kernels.gpu_grid import cell_of, interpolated
from rayloom.kernels.gpu_tracing import pre_pass_through
from rayloom.kernels.hashgrid import FEATURES
from rayloom.kernels.items import PerItem, local
from rayloom.kernels.marching import MarchGrid

f32 = np.float32


@cache
def hash_pre_pass(width: int) -> PerItem:
    """For a field of table, levels and two matrices. A constant `width` keeps the hidden layer in registers."""

    @device
    def sample(field: Any, march_grid: MarchGrid, x: Any, y: Any, z: Any, channels: np.ndarray) -> Any:
        (table, levels, inner, outer), hidden, logits = field, local(width, f32), local(CHANNELS, f32)
        x, y, z = x / march_grid.resolution, y / march_grid.resolution, z / march_grid.resolution
        for unit in range(width):
            hidden[unit] = f32(0)
        for level in range(len(inner) // FEATURES):
            edges, shares = cell_of(levels, level, x, y, z)
            for feature in range(FEATURES):
                value, weights = interpolated(table, edges, shares, feature), inner[level * FEATURES + feature]
                for unit in range(width):
                    hidden[unit] += value * weights[unit]
        for channel in range(CHANNELS):
            logit = f32(0)
            for unit in range(width):
                logit += max(hidden[unit], f32(0)) * outer[unit, channel]
            logits[channel] = math.exp(min(max(logit, f32(-LOGIT_LIMIT)), f32(LOGIT_LIMIT)))
        for channel in range(1, CHANNELS):
            channels[channel] = logits[channel] / (logits[channel] + f32(1))
        return logits[0] * march_grid.step

    return pre_pass_through(f"hash_pre_pass_{width}", sample)
