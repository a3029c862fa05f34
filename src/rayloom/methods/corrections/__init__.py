"""What is learnt about the photos instead of the scene. A line in `CORRECTIONS` gives every method another."""

from dataclasses import make_dataclass
from pkgutil import resolve_name
from typing import Any

from rayloom.methods.corrections.base import Correction

# The key names the method's attribute, and so begins the names of stored tensors.
CORRECTIONS: dict[str, type[Correction]] = {
    "poses": resolve_name(f"{__name__}.poses:Poses"),
    "exposure_gains": resolve_name(f"{__name__}.exposure:Exposure"),
    "appearance": resolve_name(f"{__name__}.appearance:Appearance"),
    "transients": resolve_name(f"{__name__}.transients:Transients"),
}

CorrectionSettings: Any = make_dataclass(
    "CorrectionSettings", [], bases=tuple(kind.Settings for kind in reversed(CORRECTIONS.values())), frozen=True
)
