"""`fit` as it is usually written: float32, one autograd graph for a batch, and `torch.optim.Adam`.

It has the sizes, the first weights and the schedule of ours.
"""

import itertools

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from rayloom.research.signals.network import CoordinateNetwork


class PlainHashGrid(nn.Module):
    def __init__(self, design):
        super().__init__()
        axes, self.extent = len(design.extent), torch.tensor(design.extent)
        self.resolutions = np.geomspace(min(8, design.scale / 2), design.scale, 8).tolist()
        self.tables = nn.ParameterList(
            torch.empty(min(2**19, (int(cells) + 2) ** axes), 4).uniform_(-1e-4, 1e-4) for cells in self.resolutions
        )
        self.corners = torch.tensor(list(itertools.product((0, 1), repeat=axes)))

    def forward(self, values, dtype):
        points, features = (values + self.extent) / 2, []
        for cells, table in zip(self.resolutions, self.tables, strict=True):
            places = points[:, None] * cells
            corners = places.long() + self.corners
            weights = (1 - (places - corners).abs()).prod(2, keepdim=True)
            indices = (corners * (int(cells) + 2) ** torch.arange(points.shape[1])).sum(2) % len(table)
            features.append((weights * table.index_select(0, indices.flatten()).view(*indices.shape, 4)).sum(1))
        return torch.cat(features, 1)


def plain_projector(task):
    (height, width), detectors = task.shape, task.projector.detectors
    angles = torch.tensor(task.projector.angles).float().deg2rad()[:, None, None]
    along = torch.arange(detectors) - detectors // 2
    x = width // 2 + angles.cos() * along[:, None] + angles.sin() * along
    y = height // 2 - angles.sin() * along[:, None] + angles.cos() * along
    grid = torch.stack([2 * x / (width - 1) - 1, 2 * y / (height - 1) - 1], -1).flatten(0, 1)[None]

    def project(values):
        samples = functional.grid_sample(values.view(1, 1, height, width), grid, align_corners=True)
        return samples.view(len(angles), detectors, detectors).sum(2) / max(task.shape)

    return project


def plain_fit(design, task, steps, rate, batch):
    torch.manual_seed(0)
    model = CoordinateNetwork(design)  # Plain PyTorch, except for the hash grid.
    if design.encoding == "hash":
        model.encoding = PlainHashGrid(design)
    measure = plain_projector(task) if task.kind == "ct" else task.measure
    error = functional.binary_cross_entropy_with_logits if task.kind == "shape" else functional.mse_loss
    optimiser = torch.optim.Adam(model.parameters(), rate, (0.9, 0.99), 1e-12)
    for step in range(steps):
        rows = torch.randint(len(task.points), (batch,)) if task.pointwise else slice(None)
        optimiser.param_groups[0]["lr"] = rate * min(1, (step + 1) / 40) * min(1, 2 - 2 * step / steps)
        optimiser.zero_grad()
        error(measure(model(task.points[rows])), task.measurements[rows]).backward()
        optimiser.step()
    return model.requires_grad_(False)
