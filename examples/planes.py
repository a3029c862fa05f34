"""A method of one's own: three planes of features, multiplied, and a small network.

rayloom train SCENE --out RUN --method examples/planes.py:Planes --side 192
rayloom eval RUN --method examples/planes.py:Planes
"""

from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional

import rayloom

FEATURES = 8
AXES = torch.tensor([[0, 1], [0, 2], [1, 2]])


class Planes(rayloom.Method):
    @dataclass(frozen=True)
    class Settings(rayloom.Method.Settings):
        """Each is stored with the run, and is a flag of `rayloom train`."""

        side: int = 128
        smoothness: float = 1.0
        learning_rate: float = 0.03
        batch: int = 2**14

    def __init__(self, space: rayloom.Space, settings: Settings) -> None:
        super().__init__(space, settings)
        self.planes = nn.Parameter(0.5 + 0.2 * torch.rand(3, FEATURES, settings.side, settings.side))
        self.decoder = nn.Sequential(nn.Linear(FEATURES, 32), nn.ReLU(), nn.Linear(32, 4))

    def field(self, points, directions):
        """All that a method must have: density and colour at points between the origin and `space.extent`."""
        places = (2 * points / points.new_tensor(self.space.extent) - 1)[:, AXES].transpose(0, 1)
        xy, xz, yz = functional.grid_sample(self.planes, places[:, None], align_corners=True)[:, :, 0]
        raw = self.decoder((xy * xz * yz).T)
        return 30 * functional.softplus(raw[:, 0] - 3), raw[:, 1:].sigmoid()

    def loss(self, batch: rayloom.Batch):
        """The usual loss, and one that keeps the planes smooth."""
        loss, outcome = super().loss(batch)
        roughness = self.planes.diff(dim=2).square().mean() + self.planes.diff(dim=3).square().mean()
        return loss + self.settings.smoothness * roughness, outcome
