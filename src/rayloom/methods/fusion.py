"""Whether a fused kernel may stand in for the general path."""

from dataclasses import dataclass

from rayloom.methods.corrections.base import RENDERING_HOOKS, Correction
from rayloom.methods.trainable import Trainable

RENDER_HOOKS = ("field", "shade", "trace", "marched", "points_of", "composite", "shaded")
LOSS_HOOKS = (*RENDER_HOOKS, "loss", "penalty")


@dataclass(frozen=True)
class Composition:
    """What a kernel computes: these `hooks` as the class `owner` has them, with or without these `corrections`."""

    owner: type
    hooks: tuple[str, ...]
    corrections: tuple[type[Correction], ...] = ()

    def matches(self, method: Trainable) -> bool:
        others = (part for part in method.photo_corrections.values() if type(part) not in self.corrections)
        unseen = all(inherits(correction, Correction, RENDERING_HOOKS) for correction in others)
        return unseen and inherits(method, self.owner, self.hooks)


def inherits(instance: object, owner: type, hooks: tuple[str, ...]) -> bool:
    """Whether neither a subclass nor the instance itself has replaced any of `owner`'s `hooks`."""
    kind, own = type(instance), vars(instance)
    return all(getattr(kind, hook) is getattr(owner, hook) and hook not in own for hook in hooks)
