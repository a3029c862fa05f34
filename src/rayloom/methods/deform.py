"""A subject that moves: D-NeRF (Pumarola et al. 2021) and Nerfies (Park et al. 2021).

A *warp* takes each sample from its instant to a canonical space, where a static field is queried. It gets the instant
as a *code*: Fourier features of the time, as in D-NeRF, or if the photos have no times, one that each learns, as in
Nerfies. The defaults suit a CPU, and `paper` has the published sizes.
"""

import math
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn

from rayloom.base.errors import RayloomError
from rayloom.base.settings import Octaves, Positive, Share, Weight
from rayloom.fields.base import Preset
from rayloom.fields.encodings import positional_encoding
from rayloom.fields.groups import Group
from rayloom.fields.mlp import MLP, Linear
from rayloom.fields.networks import TinyNetwork
from rayloom.fields.twists import screwed
from rayloom.geometry.space import Space, transformed
from rayloom.methods.base import FieldMethod, Method
from rayloom.methods.hash.defaults import modest_defaults
from rayloom.methods.hash.method import HashField, TableSettings, Width, hash_groups, hash_rate
from rayloom.methods.losses import HuberSettings
from rayloom.methods.nerf import method as nerf
from rayloom.methods.nerf.method import Nerf, NerfField
from rayloom.methods.schedules import AnnealSettings
from rayloom.methods.steps import Moment
from rayloom.rendering.marcher import Cells, Marched
from rayloom.rendering.model import Capture
from rayloom.rendering.occupancy import Density
from rayloom.rendering.rays import Rays
from rayloom.rendering.volume import BackwardSettings, Trace

_DEEPEST_TINY = 4  # A deeper warp needs the skip connection and the biases of an ordinary network.
_ANCHORS, _PROBES = 4096, 128  # Static points that are kept; points that a piece of a batch tries the penalties on.
_NUDGE = 0.004  # Of the grid, for the warp's slopes. The kernels have no second derivatives.
_GAINS = (0.4, 0.4, 0.4, 0.1, 0.1, 0.1)  # From the network's outputs to a twist. Both halves then move points as far.
_FIRST_ADMITTED, _FRONT = 0.1, 0.06  # Of the period: what trains first, and what counts as newly admitted.
_SETTLED = 0.5  # Photos that were admitted earlier get this share of the rays that new ones do.
_FIRST_OPENING, _CANONICAL_DELAY = 0.4, 1.5  # The canonical field's window takes so many times as long as the warp's.
_REFRESH_EVERY, _INSTANTS_PROBED = 32, 8


def robust(squares: Tensor, scale: float) -> Tensor:
    """Geman and McClure's penalty: quadratic in a residual below `scale`, and hardly growing beyond."""
    return 2 * scale * squares / (squares + 4 * scale**2)


def strain(jacobians: Tensor) -> Tensor:
    """How far each (3, 3) matrix is from a rotation: the sum of its singular values' squared logarithms."""
    return torch.linalg.svdvals(jacobians).clamp(min=1e-6).log().square().sum(-1)


@dataclass(frozen=True)
class WarpSettings:
    warp_depth: Annotated[int, Field(ge=1, le=16)] = 3
    """The warp's hidden layers."""
    warp_width: Width = 64
    """Of those layers."""
    warp_octaves: Octaves = 3
    """Of the positional encoding of the warp's points."""
    screw: bool = True
    """The warp gives a rigid motion at each point, as in Nerfies. Without, it gives D-NeRF's shift."""


class Warp(nn.Module):
    """Points in the grid, and a code for each -> canonical points. It starts as the identity."""

    centre: Tensor

    def __init__(self, space: Space, settings: WarpSettings, code_width: int) -> None:
        super().__init__()
        self.encoding, self.screw = positional_encoding(3, settings.warp_octaves), settings.screw
        self.padding = 8 - (self.encoding.width + code_width) % 8  # With ones, which serve as biases.
        inputs, width, depth = self.encoding.width + code_width + self.padding, settings.warp_width, settings.warp_depth
        if depth <= _DEEPEST_TINY:
            self.network: nn.Module = TinyNetwork(inputs, *[width] * depth, 8)
        else:
            self.network = nn.Sequential(MLP(inputs, width, depth, rejoin=4), Linear(width, 8))
        nn.init.zeros_([matrix for matrix in self.network.parameters() if matrix.ndim == 2][-1])
        self.register_buffer("centre", torch.tensor(space.extent) / 2, persistent=False)

    def forward(self, points: Tensor, codes: Tensor) -> Tensor:
        centred = points - self.centre
        features = self.encoding(math.tau * centred)
        outputs = self.network(torch.cat([features, codes, codes.new_ones(len(codes), self.padding)], 1))
        twists = outputs[:, :6] * outputs.new_tensor(_GAINS)
        return screwed(twists, centred) + self.centre if self.screw else points + twists[:, 3:]

    def jacobians(self, points: Tensor, codes: Tensor) -> Tensor:
        nudged = points[:, None] + _NUDGE * torch.eye(4, 3, device=points.device)
        moved = self(nudged.view(-1, 3), codes.repeat_interleave(4, 0)).view(-1, 4, 3)
        return (moved[:, :3] - moved[:, 3:]) / _NUDGE


class Clock(nn.Module):
    """Codes for *phases*, which run from 0 at the first photo's instant to 1 at the last one's."""

    phases: Tensor  # Of the training photos.

    def __init__(self, phases: Tensor, octaves: int, learnt: bool) -> None:
        super().__init__()
        self.encoding = positional_encoding(1, octaves)
        self.register_buffer("phases", phases, persistent=False)
        # Added to the features of a photo's number, which suit a video from the start.
        self.codes = nn.Parameter(torch.zeros(len(phases), self.encoding.width)) if learnt else None

    def forward(self, phases: Tensor) -> Tensor:
        features = self.encoding(math.pi * (phases[:, None] - 0.5))
        if self.codes is None:
            return features
        known, order = self.phases.sort()
        after = torch.searchsorted(known, phases).clamp(1, len(known) - 1)
        shares = (phases - known[after - 1]) / (known[after] - known[after - 1])
        return features + self.codes[order[after - 1]].lerp(self.codes[order[after]], shares[:, None])


def paper(space: Space) -> dict[str, Any]:
    """Nerfies' warp, penalties and rates, with NeRF's network as the canonical field.

    Unlike theirs, it takes even steps in place of a coarse and a fine pass, its rates fall in a straight line, its
    window starts 40% open, and its elastic penalty uses finite differences.
    """
    warp = {"warp_depth": 6, "warp_width": 128, "warp_octaves": 6, "time_octaves": 10, "screw": True, "window": 0.32}
    penalties = {"elastic": 0.001, "elastic_scale": 0.03, "background": 1, "background_scale": 0.001}
    descent = {"batch": 6144 * 256, "samples": 256, "learning_rate": 1e-3, "network_rate": 1e-3, "warp_rate": 1e-3}
    later_ideas = ("skip", "cutoff", "negligible", "focus", "distortion", "crowding", "head_start", "lead_in")
    without = dict.fromkeys(later_ideas, 0)
    return {"canonical": "nerf", **warp, **penalties, **descent, "growth": 1, "huber": 1, **without}


class _CanonicalHash(HashField, Marched):
    """A static field, with an occupancy grid in the canonical space."""

    Settings: ClassVar[Any]


class _CanonicalNerf(NerfField, Marched):
    """The same, with NeRF's network."""

    Settings: ClassVar[Any]


class Deform(Method):
    @dataclass(frozen=True)
    class Settings(
        WarpSettings,
        TableSettings,
        HashField.Settings,
        BackwardSettings,
        AnnealSettings,
        HuberSettings,
        FieldMethod.Settings,
    ):
        canonical: Literal["hash", "nerf"] = "hash"
        """The static field. nerf is the published network, 8 layers of 256."""
        time_octaves: Octaves = 4
        """Of the positional encoding of time."""
        warp_rate: Positive = 0.01
        """The warp's learning rate."""
        window: Share = 0.5
        """The share of the budget over which the warp's frequency window opens."""
        lead_in: Share = 0.4
        """The share of the budget over which photos are admitted, from the middle of the period outwards."""
        elastic: Weight = 0.01
        """The penalty on a warp that stretches the subject."""
        elastic_scale: Positive = 0.3
        """That penalty levels off beyond this logarithm of the stretch."""
        background: Weight = 1.0
        """The penalty on moving the scene's sparse points."""
        background_scale: Positive = 0.001
        """That penalty levels off beyond this share of the scene's box."""
        learning_rate: Positive = 0.015  # Any faster, the canonical field grows copies of what the warp should move.
        cells: Cells = 2**21

    presets: ClassVar[dict[str, Preset]] = {"paper": paper}
    moves, samples_in_a_piece, preview_size, stride = True, 2**14, 400, 12

    time_span: tuple[float, float]
    progress: Tensor  # The furthest so far. A run that is extended neither shuts its windows nor drops photos again.
    anchors: Tensor  # Points of the grid that do not move, or all -1.

    def __init__(self, space: Space, settings: Settings) -> None:
        super().__init__(space, settings)
        self.canonical: Marched
        if settings.canonical == "hash":
            self.canonical = _CanonicalHash(space, settings)
        else:
            sizes: dict[str, Any] = {"position_octaves": 8, "activation": "softplus", "cells": settings.cells}
            self.canonical = _CanonicalNerf(space, Nerf.Settings(**nerf.paper(space) | sizes))
            self.rays_at_once, self.samples_in_a_piece = 256, Nerf.samples_in_a_piece
        self.warp = Warp(space, settings, 1 + 2 * settings.time_octaves)
        self.register_buffer("progress", torch.zeros(()))
        self.register_load_state_dict_post_hook(lambda own, _: own._open_windows())
        self.register_buffer("anchors", torch.full((_ANCHORS, 3), -1.0))

    @classmethod
    def defaults(cls, space: Space, seconds: float) -> dict[str, Any]:
        """Those of `hash` for the time in which that takes as many samples, and cells that can be probed often."""
        chosen = modest_defaults(space, seconds / 8)
        return chosen | {
            "cells": min(chosen["cells"], 48**3),
            "batch": 2**15,
            "coarsest": 8,
            "table_bits": chosen["table_bits"] - 1,
            "samples": min(chosen["samples"], 128),
        }

    def meet(self, capture: Capture, points: np.ndarray | None = None) -> None:
        instants = capture.instants("train")
        if untimed := [name for name in capture.train if name not in instants]:
            raise RayloomError(f"The view {untimed[0]} has no time, but others have. Give all a time, or none.")
        first, last = self.time_span = min(instants.values()), max(instants.values())
        if not 0 < last - first < math.inf:
            raise RayloomError("All views show one instant, so nothing can move. Leave out `method='deform'`.")
        phases = torch.tensor([(instants[name] - first) / (last - first) for name in capture.train])
        self.clock = Clock(phases, self.settings.time_octaves, not capture.train_times)
        if points is not None:
            places = self.space.to_grid(transformed(self.space.field_from_world, points))
            if len(places := places[np.isfinite(places[:, 0])]):
                self.anchors[:] = torch.from_numpy(places)[torch.randint(len(places), (_ANCHORS,))]
        self._open_windows()

    def describe(self) -> dict[str, Any]:
        return {
            "times": list(self.time_span),
            "times_are": "the scene's own" if self.clock.codes is None else "frame numbers",
        }

    # The field.

    @property
    def shader(self) -> nn.Module | None:
        """What a bake starts from."""
        return getattr(self.canonical, "shader", None)

    def codes(self, photos: Tensor | None, count: int) -> Tensor:
        """The code of each of `photos`, or without them `count` copies of the one for the instant that is shown."""
        if photos is not None:
            return self.clock(self.clock.phases).index_select(0, photos)
        first, last = self.time_span
        phase = 0 if self.viewing.time is None else (self.viewing.time - first) / (last - first)
        return self.clock(self.anchors.new_tensor([phase])).expand(count, -1)

    def field(self, points: Tensor, directions: Tensor) -> tuple[Tensor, Tensor]:
        with torch.no_grad():  # Only `trace` trains the warp. A head start is for the canonical field.
            points = self.warp(points, self.codes(None, len(points)))
        return self.canonical.field(points, directions)

    def shade(self, sums: Tensor, alpha: Tensor, directions: Tensor) -> Tensor:
        return self.canonical.shade(sums, alpha, directions)

    def trace(self, rays: Rays) -> Trace:
        def field(points: Tensor, about: Tensor) -> tuple[Tensor, Tensor]:
            return self.canonical.field(self.warp(points, about[:, 3:]), about[:, :3])

        return self.marched(rays, field, torch.cat([rays.directions, self.codes(rays.photos, len(rays.origins))], 1))

    # Occupancy: the cells that hold something at any instant.

    def derive_occupancy(self) -> None:
        self.canonical.derive_occupancy()
        self.occupancy.derive(self._ever_filled(np.linspace(0, 1, 8 * _INSTANTS_PROBED)), 0.5)

    def _ever_filled(self, phases: np.ndarray) -> Density:
        """1 where the warp leads into or beside an occupied canonical cell at one of the `phases`, else 0."""
        cells, codes = self.canonical.occupancy, self.clock(self.anchors.new_tensor(phases)).detach()
        cells.occupy(cells.gaps <= 1)

        def filled(points: Tensor) -> Tensor:
            found = torch.zeros_like(points[:, 0])
            for code in codes:
                unknown = (found == 0).nonzero()[:, 0]
                found[unknown] = cells.holds(self.warp(points[unknown], code.expand(len(unknown), -1))).float()
            return found

        return filled

    # Training.

    def penalty(self, trace: Trace) -> Tensor:
        """Nerfies' two, on a few points. Their weights are the paper's, whose colour loss is a mean of squares."""
        settings, loss, weights = self.settings, super().penalty(trace), trace.weights.detach()
        rays = trace.rays
        if (total := weights.sum()) == 0:
            return loss
        # The rays' offsets stand in for PyTorch's generator, which threads cannot share and still repeat exactly.
        spots = (torch.arange(_PROBES, device=weights.device) + rays.offsets[0]) / _PROBES
        shown = torch.searchsorted(weights.cumsum(0), spots * total).clamp(max=len(weights) - 1)
        codes = self.codes(rays.photos, len(rays.offsets))[trace.samples.ray_indices[shown]]
        if settings.elastic:
            strains = strain(self.warp.jacobians(trace.samples.points[shown].detach(), codes))
            loss = loss + 1.5 * settings.elastic * total * robust(strains, settings.elastic_scale).mean()
        if settings.background and self.anchors[0, 0] >= 0:
            points = self.anchors[(spots * (_ANCHORS - 1)).long()]
            drifts = (self.warp(points, codes) - points).square().sum(1)
            penalties = robust(drifts, settings.background_scale)
            loss = loss + 1.5 * settings.background * len(rays.offsets) * penalties.mean()
        return loss

    def prepare(self, moment: Moment) -> None:
        self._admit(float(self.progress.clamp_(min=moment.progress)))
        self._open_windows()
        super().prepare(moment)
        self.canonical.marcher.coarseness = self.marcher.coarseness

    def refresh_occupancy(self, moment: Moment) -> None:
        settings, step, rng = self.settings, moment.step, moment.rng
        every = _REFRESH_EVERY * (1 if float(self.progress) < max(settings.window, settings.lead_in) else 4)
        if settings.skip and step > _REFRESH_EVERY and step % every == 0:
            self.canonical.occupancy.refresh(self.canonical.density, self.marcher.threshold, rng)
            # New instants each time. A cell that was filled at one of them is kept through three more refreshes.
            spread = (np.arange(_INSTANTS_PROBED) + rng.random()) / _INSTANTS_PROBED
            reach = min(0.5, self._reach + _FIRST_ADMITTED)
            self.occupancy.refresh(self._ever_filled(0.5 + reach * (2 * spread - 1)), 0.3, rng)

    def _admit(self, progress: float) -> None:
        """Choose the photos to train on, and note how far their phases reach from the middle.

        A large motion can only be followed from one instant to the next, so training begins with a few, as in D-NeRF.
        """
        distances, lead_in = (self.clock.phases - 0.5).abs().cpu().numpy(), self.settings.lead_in
        reach = max((_FIRST_ADMITTED + progress / lead_in) / 2 if lead_in else 1, np.sort(distances)[:3].max())
        chances = (distances <= reach) * np.where(distances > reach - _FRONT, 1, _SETTLED)
        self.photo_chances, self._reach = chances if reach < 0.5 + _FRONT else None, reach

    def _open_windows(self) -> None:
        """Coarse motion is learnt first, against a canonical field that is still blurred enough to show the way."""
        opening = float(self.progress) / self.settings.window if self.settings.window else _CANONICAL_DELAY
        for encoding in (self.warp.encoding, self.clock.encoding):
            encoding.set_frequency_window(_FIRST_OPENING + (1 - _FIRST_OPENING) * opening)
        self.canonical.set_frequency_window(opening / _CANONICAL_DELAY if self.settings.canonical == "hash" else 1)

    def parameter_groups(self) -> list[Group]:
        return hash_groups(self.canonical, self.settings) if isinstance(self.canonical, HashField) else []

    def learning_rate(self, parameter: str, moment: Moment) -> float:
        owner, _, name = parameter.partition(".")
        if owner == "canonical" and self.settings.canonical == "hash":
            return hash_rate(self.settings, name, moment)
        rate = self.settings.warp_rate if owner in ("warp", "clock") else self.settings.network_rate
        return super().learning_rate(parameter, moment) * rate / self.settings.learning_rate
