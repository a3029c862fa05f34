"""The coordinate network: an encoding, a multilayer perceptron, and an activation that suits the signal."""

import math
from collections.abc import Callable
from typing import Annotated, Literal

import torch
from pydantic import BaseModel, ConfigDict, Field
from torch import Tensor, nn
from torch.nn import functional

from rayloom.fields.encodings import Encoding, encoder
from rayloom.fields.mlp import MLP, Linear, Siren, siren_bound
from rayloom.fields.networks import TinyNetwork
from rayloom.kernels.network import NARROW
from rayloom.training.loop import SEEDING

Network = Literal["relu", "siren"]
Output = Literal["sigmoid", "softplus", "linear", "offset"]

MOST_SCALE = 16384
_OUTPUTS: dict[Output, Callable[[Tensor], Tensor]] = {
    "sigmoid": torch.sigmoid,
    "softplus": lambda raw: functional.softplus(raw, beta=4),
    "linear": lambda raw: raw,
    "offset": lambda raw: raw + 0.5,
}


class Design(BaseModel):
    """All that a network is besides its tensors."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    extent: Annotated[tuple[Annotated[float, Field(gt=0, le=1)], ...], Field(min_length=1, max_length=3)] = (1, 1)
    channels: Annotated[int, Field(ge=1, le=4)] = 3
    output: Output = "sigmoid"
    encoding: Encoding = "gaussian"
    network: Network = "relu"
    # The bandwidth, along a side of 1: the Gaussian's deviation and the highest positional frequency in cycles, the
    # hash grid's finest cells, and the first omega of a SIREN that has no encoding.
    scale: Annotated[float, Field(gt=0, le=MOST_SCALE)] = 10
    features: Annotated[int, Field(ge=1, le=4096)] = 128  # Frequencies. Each gives a sine and a cosine.
    width: Annotated[int, Field(ge=8, le=4096, multiple_of=NARROW)] = 128
    depth: Annotated[int, Field(ge=1, le=16)] = 3  # Hidden layers.
    omega: Annotated[float, Field(gt=0)] = 30  # Of a SIREN's other layers.

    def __str__(self) -> str:
        scale = f", scale {self.scale:g}" * self.has_scale
        return f"encoding {self.encoding}{scale}, {self.network} {self.depth}x{self.width}"

    @property
    def has_scale(self) -> bool:
        return self.encoding != "basic" and (self.encoding, self.network) != ("none", "relu")


class CoordinateNetwork(nn.Module):
    """Points (n, dimensions) in the box from the origin to `design.extent` -> values (n, channels).

    Except with the hash grid it is plain PyTorch in the precision of the points, and can be differentiated twice.
    """

    def __init__(self, design: Design, seed: int = 0) -> None:
        super().__init__()
        self.design = design
        with SEEDING, torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            self.encoding = encoder(design.encoding, design.extent, design.scale, design.features)
            self.trunk, self.head = _layers(design, self.encoding.width)

    def forward(self, points: Tensor) -> Tensor:
        return self.decode(self.encode(points, points.dtype), points.dtype)

    def encode(self, points: Tensor, dtype: torch.dtype) -> Tensor:
        # A few features must keep all their digits to tell neighbours apart, and so must what a SIREN makes angles of.
        rounded = self.design.encoding in ("positional", "gaussian") and self.design.network == "relu"
        return self.encoding(2 * points - points.new_tensor(self.design.extent), dtype if rounded else points.dtype)

    def decode(self, features: Tensor, dtype: torch.dtype) -> Tensor:
        """The hidden layers compute in `dtype`. The result is float32 at least."""
        raw = self.head(features if self.trunk is None else self.trunk(features, dtype))[:, : self.design.channels]
        return _OUTPUTS[self.design.output](raw.to(torch.promote_types(dtype, torch.float32)))


def _layers(design: Design, inputs: int) -> tuple[MLP | Siren | None, nn.Module]:
    if design.network == "siren":
        head, bound = Linear(design.width, design.channels), siren_bound(design.width, design.omega)
        nn.init.uniform_(head.weight, -bound, bound)
        first_omega = design.scale if design.encoding == "none" else design.omega
        return Siren(inputs, design.width, design.depth, first_omega, design.omega), head
    if design.encoding == "hash":
        return None, TinyNetwork(inputs, *[design.width] * design.depth, NARROW)
    trunk = MLP(inputs, design.width, design.depth)
    if design.encoding == "none":  # Without biases every kink would start at the origin.
        bound = math.sqrt(6 / (inputs + design.width))
        nn.init.uniform_(next(trunk.layers.children()).get_parameter("bias"), -bound, bound)
    return trunk, Linear(design.width, design.channels)
