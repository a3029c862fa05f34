"""The coordinate network: an encoding, a multilayer perceptron, and an activation that suits the signal."""

import math
from collections.abc import Callable
from typing import Annotated, Literal

import torch
from pydantic import BaseModel, ConfigDict, Field
from torch import Tensor, nn
from torch.nn import functional

from rayloom.devices.seeding import seeded
from rayloom.fields.encodings import Encoding, encoder
from rayloom.fields.mlp import MLP, Linear, Siren, siren_bound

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
    scale: Annotated[float, Field(gt=0, le=MOST_SCALE)] = 10
    """The bandwidth, along a side of 1: the Gaussian's deviation and the highest positional frequency in cycles, the
    hash grid's finest cells, and the first omega of a SIREN that has no encoding."""
    features: Annotated[int, Field(ge=1, le=4096)] = 128  # Frequencies. Each gives a sine and a cosine.
    width: Annotated[int, Field(ge=1, le=4096)] = 128
    """Of the hidden layers."""
    depth: Annotated[int, Field(ge=1, le=16)] = 3
    """The number of hidden layers."""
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
        with seeded(seed):
            self.encoding = encoder(design.encoding, design.extent, design.scale, design.features)
            self.trunk, self.head = _layers(design, self.encoding.width)

    def forward(self, points: Tensor) -> Tensor:
        return self.activated(self.head(self.trunk(self.encode(points))))

    def encode(self, points: Tensor) -> Tensor:
        return self.encoding(self.centred(points), points.dtype)

    def centred(self, points: Tensor) -> Tensor:
        return 2 * points - points.new_tensor(self.design.extent)

    def activated(self, raw: Tensor) -> Tensor:
        return _OUTPUTS[self.design.output](raw)

    def layers(self) -> tuple[list[Linear], list[float]]:
        """The linear layers, and the factor by which each one's result is multiplied."""
        layers = [module for module in self.modules() if isinstance(module, Linear)]
        return layers, [*self.trunk.omegas, 1] if isinstance(self.trunk, Siren) else [1] * len(layers)


def _layers(design: Design, inputs: int) -> tuple[MLP | Siren, Linear]:
    if design.network == "siren":
        head, bound = Linear(design.width, design.channels), siren_bound(design.width, design.omega)
        nn.init.uniform_(head.weight, -bound, bound)
        first_omega = design.scale if design.encoding == "none" else design.omega
        return Siren(inputs, design.width, design.depth, first_omega, design.omega), head
    trunk = MLP(inputs, design.width, design.depth)
    if design.encoding == "none":  # Without biases every kink would start at the origin.
        bound = math.sqrt(6 / (inputs + design.width))
        nn.init.uniform_(next(trunk.layers.children()).get_parameter("bias"), -bound, bound)
    return trunk, Linear(design.width, design.channels)
