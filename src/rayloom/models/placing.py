"""Putting a model on the device of the command in hand. The caller's own model is never moved."""

import copy
from dataclasses import replace
from typing import Any, TypeVar

import torch

from rayloom.devices.choice import current_device, tried_on_gpu
from rayloom.devices.tensors import CPU
from rayloom.editing.stored import Edited
from rayloom.fields.base import RadianceField
from rayloom.methods.stored import StoredMethod
from rayloom.rendering.rays import Rays
from rayloom.rendering.volume import Volume

AnyModel = TypeVar("AnyModel")
AnyVolume = TypeVar("AnyVolume", bound=Volume)


def placed(model: AnyModel) -> AnyModel:
    """The model itself if it lies on the current device, or cannot run there. Else a copy that does."""
    changes: dict[str, Any] = {}
    if isinstance(model, Edited):
        parts = tuple(replace(part, source=placed(part.source)) for part in model.parts)
        if any(new.source is not old.source for new, old in zip(parts, model.parts, strict=True)):
            changes = {"parts": parts}
    elif isinstance(model, StoredMethod) and isinstance(model.method, Volume):  # Gaussians stay on the CPU.
        changes = {} if (method := placed_volume(model.method)) is model.method else {"method": method}
    return replace(model, **changes) if changes else model  # type: ignore[type-var]


def placed_volume(volume: AnyVolume) -> AnyVolume:
    if current_device() == volume.device:
        return volume
    if current_device() == CPU:
        return copy.deepcopy(volume).to(CPU)
    return tried_on_gpu(volume, _answer_a_little) or volume


@torch.no_grad()
def _answer_a_little(volume: Volume) -> None:
    directions = torch.eye(3, device=volume.device)
    points = directions.new_tensor(volume.space.extent).repeat(3, 1) / 2
    if type(volume).field is not RadianceField.field:
        volume.field(points, directions)
    volume.render_rays(Rays(points, directions, points.new_zeros(3)))
