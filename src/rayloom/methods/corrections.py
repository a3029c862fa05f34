"""What is learnt about the photos instead of the scene: their poses, their lights, and what only one of them shows."""

from typing import TYPE_CHECKING

from torch import nn

if TYPE_CHECKING:
    from rayloom.methods.base import Moment


class Correction(nn.Module):
    """A part that any method can be given. It learns at a rate of its own, whatever suits the method's field."""

    def learning_rate(self, moment: "Moment") -> float:
        return 0.01 * (1 - 0.99 * moment.progress)
