"""Reading NeRFs that the paper's own code trained, exported as one raw file for each tensor.

A folder holds `coarse/` and `fine/`. Each has `shapes.txt`, with a tensor's name and sizes on each line, and NAME.bin
for each tensor: little-endian float32, a kernel as (inputs, outputs).
"""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from rayloom.base.errors import RayloomError
from rayloom.devices.seeding import seeded
from rayloom.geometry.space import Space
from rayloom.methods.nerf.method import Nerf, Network, paper
from rayloom.methods.registry import checked_settings

_LAYOUT = "It should hold coarse/ and fine/, each with shapes.txt and a .bin file for each tensor."
_AGAIN = "Export the weights again."
_LINE = re.compile(r"(\w+)((?:\s+[0-9]{1,5}){1,2})", re.ASCII)
_LONGEST_LIST = 2**16

# Near and far are those of the Blender scenes. The rest is how a finished field is best marched.
_SETTINGS = {"near": 2, "far": 6, "skip": True, "cells": 2**22, "samples": 280, "faintest": 0.04, "cutoff": 0.05}


@dataclass(frozen=True)
class Weights:
    folder: Path
    networks: dict[str, dict[str, np.ndarray]]

    @classmethod
    def read(cls, folder: Path) -> "Weights":
        return cls(folder, {name: _read_network(folder / name) for name in ("coarse", "fine")})

    def method(self, space: Space) -> Nerf:
        """A method with these weights. They know the world's frame, so `space` must have the world's axes."""
        settings = checked_settings(Nerf, paper(space) | _SETTINGS | self._sizes(), self.folder, _AGAIN)
        with seeded():
            method = Nerf(space, settings).eval()
        method.corner[:], method.size[:] = torch.from_numpy(space.to_world(np.zeros(3))), 1 / space.scale
        for name, tensors in self.networks.items():
            _fill(getattr(method, name), tensors, self.folder / name)
        return method

    def _sizes(self) -> dict[str, Any]:
        tensors = self.networks["fine"]
        try:
            (positions, width), (joined, _) = tensors["dense0_kernel"].shape, tensors["viewdirs_kernel"].shape
        except (KeyError, ValueError):
            raise RayloomError(f"{self.folder / 'fine'} lacks dense0_kernel or viewdirs_kernel. {_AGAIN}") from None
        return {
            "depth": sum(bool(re.fullmatch(r"dense\d+_kernel", name)) for name in tensors),
            "width": width,
            "position_octaves": positions // 6,
            "direction_octaves": (joined - width) // 6,
        }


def _read_network(folder: Path) -> dict[str, np.ndarray]:
    listing = folder / "shapes.txt"
    if not listing.is_file():
        raise RayloomError(f"{folder.parent} has no {folder.name}/{listing.name}. {_LAYOUT}")
    with listing.open(encoding="utf-8-sig", errors="replace") as file:
        lines = [line.strip() for line in file.read(_LONGEST_LIST).splitlines() if line.strip()]
    tensors = {}
    for line in lines:
        if not (found := _LINE.fullmatch(line)):
            raise RayloomError(f"{listing}: {line!r:.60} is not a name and one or two sizes. {_AGAIN}")
        path, shape = folder / f"{found[1]}.bin", tuple(map(int, found[2].split()))
        if not path.is_file() or path.stat().st_size != 4 * math.prod(shape):
            raise RayloomError(f"{path} is missing, or is not {math.prod(shape):,} float32 values long. {_AGAIN}")
        tensors[found[1]] = np.fromfile(path, "<f4").astype(np.float32).reshape(shape)
        if not np.isfinite(tensors[found[1]]).all():
            raise RayloomError(f"{path} is not finite. {_AGAIN}")
    return tensors


def _fill(network: Network, tensors: dict[str, np.ndarray], folder: Path) -> None:
    layers = {f"dense{index}": layer for index, layer in enumerate(network.trunk.layers)}
    layers |= {"alpha": network.to_density, "bottleneck": network.bottleneck}
    layers |= {"viewdirs": network.shader.layers[0], "rgb": network.to_colour}
    encoded = {"dense0": (0, network.position.width), f"dense{network.trunk.rejoin}": (0, network.position.width)}
    encoded["viewdirs"] = (network.bottleneck.out_features, network.direction.width)
    for name, layer in layers.items():
        weight, bias = (parameter.detach().numpy() for parameter in layer.parameters())
        for part, ours in ((f"{name}_kernel", weight.T), (f"{name}_bias", bias)):
            if part not in tensors or tensors[part].shape != ours.shape:
                raise RayloomError(f"{folder} needs a {part} of shape {ours.shape} to be a NeRF. {_AGAIN}")
            ours[:] = tensors[part]
        if name in encoded:
            start, width = encoded[name]
            weight[:, start : start + width] = weight[:, start + _our_order(width)]


def _our_order(width: int) -> np.ndarray:
    """Their encoding alternates sines and cosines by octave. Ours has all the sines first."""
    return np.concatenate([np.arange(3), np.arange(3, width).reshape(-1, 2, 3).swapaxes(0, 1).ravel()])
