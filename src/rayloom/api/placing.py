"""Putting a model on the device of the command in hand. The caller's own model is never moved."""

import copy
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import torch

from rayloom.devices.choice import current_device, tried_on_gpu
from rayloom.devices.tensors import CPU, moved
from rayloom.editing.stored import Edited
from rayloom.methods.base import Method
from rayloom.methods.stored import StoredMethod
from rayloom.rendering.model import Model
from rayloom.rendering.rays import Rays

Placed = TypeVar("Placed", bound=Model)


def placed(model: Placed) -> Placed:
    """The model itself if it lies on the current device, or cannot run there. Else a copy that does."""
    return _with_methods(model, _placed)


def assisted(model: Placed) -> Placed:
    """For work on the CPU that asks much of a model: it lies there too, but its field and its rays use the GPU."""
    return _with_methods(model, assisted_method)


def assisted_method(method: Method) -> Method:
    far, near = _placed(method), _on_cpu(method)
    if far.device == CPU:
        return near
    near = copy.copy(near)
    for name in ("field", "density", "render_rays"):
        setattr(near, name, partial(_asked_there, getattr(far, name), far.device))
    return near


def _asked_there(question: Callable[..., Any], device: torch.device, *arguments: Any) -> Any:
    return moved(question(*moved(arguments, device)), CPU)


def _with_methods(model: Any, change: Callable[[Method], Method]) -> Any:
    if isinstance(model, Edited):
        parts = [replace(part, source=_with_methods(part.source, change)) for part in model.parts]
        if any(new.source is not old.source for new, old in zip(parts, model.parts, strict=True)):
            return replace(model, parts=tuple(parts))
    elif isinstance(model, StoredMethod) and (method := change(model.method)) is not model.method:
        return replace(model, method=method)
    return model


def _placed(method: Method) -> Method:
    if current_device() == CPU:
        return _on_cpu(method)
    if current_device() == method.device:
        return method
    return tried_on_gpu(method, _answer_a_little) or method


def _on_cpu(method: Method) -> Method:
    return method if method.device == CPU else copy.deepcopy(method).to(CPU)


@torch.no_grad()
def _answer_a_little(method: Method) -> None:
    directions = torch.eye(3, device=method.device)
    points = directions.new_tensor(method.space.extent).repeat(3, 1) / 2
    if type(method).field is not Method.field:
        method.field(points, directions)
    method.render_rays(Rays(points, directions, points.new_zeros(3)))
