"""Parameter groups: by which rule the optimiser steps which parameters.

Any module may have a method `parameter_groups()`. A parameter follows the outermost module that names it, and Adam if
none does.
"""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

from torch import nn


class Group(NamedTuple):
    # "table" is RMSprop with one mean square for each entry of a hash table, and "rows" for each touched row of `Rows`.
    rule: Literal["adam", "soap", "table", "rows"]
    parameters: Sequence[nn.Parameter]
    grid: Any = None  # For "table": the `HashGrid`, which scatters the gradient.
    decay: float = 0  # For "table": entries that get a gradient also shrink, by this times the learning rate.
    half: bool = False  # For "table": a CPU may keep it in float16 until the optimiser is released.
    variation: float = 0  # For "table": the weight of its total variation, along one axis in each step.


def groups_of(module: nn.Module) -> dict[str, Group]:
    """The group of each parameter that trains, by the parameter's name."""
    groups = [group for part in module.modules() for group in getattr(part, "parameter_groups", list)()]
    chosen = {parameter: group for group in reversed(groups) for parameter in group.parameters}
    trained = ((name, parameter) for name, parameter in module.named_parameters() if parameter.requires_grad)
    return {name: chosen.get(parameter) or Group("adam", [parameter]) for name, parameter in trained}
