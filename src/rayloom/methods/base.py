"""What a method is. With only `field` filled in, it is marched, composited and trained like the default one."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

import numpy as np
import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional

from rayloom.base.errors import RayloomError
from rayloom.geometry.space import Space, Triple
from rayloom.kernels.compositing import HAZE
from rayloom.kernels.marching import Lattice
from rayloom.methods.poses import Poses
from rayloom.methods.wild import Appearance, Transients, relit
from rayloom.rendering.compositing import composite, distortion, per_ray
from rayloom.rendering.model import Capture
from rayloom.rendering.occupancy import Occupancy
from rayloom.rendering.parallel import backward_in_parallel, torch_threads
from rayloom.rendering.rays import Rays, Rendered
from rayloom.rendering.samplers import Field as RayField
from rayloom.rendering.samplers import Samples, march

Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Weight = Annotated[float, Field(ge=0, allow_inf_nan=False)]
Share = Annotated[float, Field(ge=0, lt=1)]
Preset = Callable[[Space], dict[str, Any]]  # The settings that a name stands for, in a scene of this kind.

_WARM_UP_STEPS = 20
_FIRST_REFRESH = 64  # Before this step the field has not yet told matter from air.


class Batch(NamedTuple):
    rays: Rays
    targets: Tensor  # (n, 3): the photos' pixels, laid over...
    backgrounds: Tensor  # (n, 3): ...these colours, over which the rendered rays must be laid too.

    def pick(self, which: slice | Tensor) -> "Batch":
        return Batch(self.rays.pick(which), self.targets[which], self.backgrounds[which])


class Outcome(NamedTuple):
    colours: Tensor  # (n, 3): what was rendered for a batch, over its backgrounds.
    samples: int


class Moment(NamedTuple):
    step: int  # From 0.
    progress: float  # From 0 to 1 over the budget.
    rng: np.random.Generator  # Depends only on the run's seed and the step, and so does PyTorch's generator.
    # Makes these tensors the same in all processes of a run, for a choice that rounding must not tip in only one.
    agree: Callable[[Sequence[Tensor]], None] = lambda _: None


class Trace(NamedTuple):
    rendered: Rendered
    samples: Samples
    weights: Tensor
    density: Tensor
    rays: Rays


class Method(nn.Module):
    @dataclass(frozen=True)
    class Settings:
        """Each of these is stored with a run, and is a flag of `rayloom train`."""

        learning_rate: Positive = 0.01
        batch: Annotated[int, Field(ge=64, le=2**24)] = 2**16  # Samples in a step. The number of rays adapts.
        samples: Annotated[int, Field(ge=4, le=8192)] = 256  # Steps along the grid's longest side.
        haste: Annotated[float, Field(ge=1, le=16)] = 1  # Training ends with steps that are so many times as long...
        growth: Annotated[float, Field(ge=1, le=16)] = 2  # ...and begins with steps so many times as long again.
        coarse_start: bool = True  # The very first ones are up to 8 times as long.
        cells: Annotated[int, Field(ge=64, le=2**27)] = 64**3  # In the occupancy grid.
        skip: bool = True  # Leap over empty cells.
        faintest: Positive = 0.03  # A cell is empty unless one step through it absorbs this share of the light.
        cutoff: Share = 0.005  # End a ray when so little of its light is left. 0 never does.
        negligible: Share = 0.003  # A sample of less weight is rendered, but learns nothing.
        huber: Positive = 0.1  # A colour error beyond this counts linearly.
        distortion: Weight = 0.0  # The penalty for spreading weight along a ray.
        sparsity: Weight = 0.0  # SNeRG's Cauchy penalty on haze, which makes bakes smaller.
        crowding: Weight = 0.0  # Against floaters: the penalty for weight at a ray's start...
        elbow_room: Positive = 0.1  # ...which fades to nothing over this length of the grid.
        head_start: bool = True  # Begin with some density round the sparse points, if the scene has any.
        focus: Share = 0.65  # The share of rays that are drawn in proportion to their last error.
        refine_poses: bool = False  # Learn the training cameras' poses too.
        rough_poses: Literal["before", "during", "given"] = "before"  # When poses that are far off are brought near.
        pose_rate: Positive = 5e-4  # How far a step may shift a picture, in radians.
        pose_every: Annotated[int, Field(ge=1, le=64)] = 4  # The cameras move once in so many steps.
        pose_wait: Share = 0.1  # They rest for this share of the budget, or would turn to suit a young field's depths.
        coarse_to_fine: Share = 0.0  # With `refine_poses`, detail comes in over this share of the budget.
        wild: bool = False  # Give each photo a light of its own...
        transients: bool = True  # ...and a layer for what only it shows.
        transient_cost: Weight = 0.1  # The penalty on that layer's opacity.
        least_uncertainty: Positive = 0.1  # Errors below this never count as transient.

    presets: ClassVar[dict[str, Preset]] = {}
    moves: ClassVar[bool] = False  # Whether the field depends on time.
    adam: tuple[float, ...] = ()  # Adam's two betas and its epsilon, if the usual ones will not do.
    backdrop: Triple | None = None  # A colour to train over, in place of random ones.
    # If set, each thread trains on its own pieces of a batch, which is faster. The loss must then be a sum over rays
    # that changes no state, and draws nothing from PyTorch's shared generator.
    samples_in_a_piece: int | None = None
    rays_at_once = 4096
    preview_size = 200  # The longest side of the picture that training leaves in the run folder.
    stride = 6  # Samples a ray in the first round of marching.

    def __init__(self, space: Space, settings: Any) -> None:
        super().__init__()
        self.space, self.settings = space, settings
        self.occupancy = Occupancy(space, settings.cells)
        self.coarseness = 1.0  # Young fields are blurry, so their steps can be so many times as long.
        self.maturity = 1.0  # From 0 to 1. Pulling weight together too early would fix surfaces in the wrong places.
        self.fenced = False  # Whether rays now enter cells that training skipped, where the field has learnt nothing.
        self.poses: Poses | None = None
        self.chances: np.ndarray | None = None  # For each photo, that a ray drawn from it is trained on in this step.
        self.appearance: Appearance | None = None
        self.transients: Transients | None = None
        self.light: Tensor | None = None  # With `appearance`: the one that is shown, if not the first photo's.
        self.period: tuple[float, float] | None = None  # The first and the last instant, while the field moves.
        self.instant = 0.0  # The one that is shown.

    def meet(self, capture: Capture, points: np.ndarray | None = None) -> None:
        """Make what depends on the photos. It follows the constructor, for a new run and for one that is opened.

        `Rays.photos` count through `capture.train`. Only a new run has `points`: the scene's own, in the world.
        """
        settings = self.settings
        if settings.refine_poses:
            self.poses = Poses(list(capture.train.values()), self.space)
            self.register_load_state_dict_post_hook(lambda own, _: own.open_up(float(own.poses.opening)))
        if settings.wild:
            with torch.no_grad():
                channels = self.field(torch.zeros(1, 3), torch.eye(3)[:1])[1].shape[-1]
            self.appearance = Appearance(list(capture.train), channels)
        if settings.wild and settings.transients:
            cameras = [camera.moved(self.space.field_from_world) for camera in capture.train.values()]
            self.transients = Transients(cameras, settings.least_uncertainty, settings.transient_cost)

    @classmethod
    def defaults(cls, space: Space, seconds: float) -> dict[str, Any]:
        """The settings that should differ for this scene and for so many seconds of training on two cores."""
        if space.kind == "object":
            return {"distortion": 0.03}
        elbow_room = max(0.1, 1.5 * space.near) if space.kind == "unbounded" else space.extent[2] / 3
        return {"distortion": 0.015, "crowding": 0.004, "elbow_room": elbow_room, "huber": 0.2, "cutoff": 0.01}

    def check_memory(self) -> None:
        """Refuse a new run that will outgrow this machine. Nothing has been written or replaced yet."""

    def make_room(self, stored: Mapping[str, np.ndarray]) -> None:
        """If training changes the shapes of tensors, take those of `stored`, or raise ValueError. It is loaded next."""

    def describe(self) -> dict[str, Any]:
        """What `rayloom info` says about this field, besides its settings."""
        return {}

    @property
    def device(self) -> torch.device:
        return self.occupancy.gaps.device

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """PyTorch's way to another device, which by itself leaves behind the tensors that are plain attributes."""
        for attributes in map(vars, self.modules()):
            attributes |= {name: fn(value) for name, value in attributes.items() if isinstance(value, Tensor)}
        return super()._apply(fn, recurse)

    # The field.

    def field(self, points: Tensor, directions: Tensor) -> tuple[Tensor, Tensor]:
        """Density (n,) and colour (n, 3) at `points` in the box from the origin to `space.extent`."""
        raise NotImplementedError(f"{type(self).__name__} must define field(points, directions).")

    def density(self, points: Tensor) -> Tensor:
        return self.field(points, functional.pad(points.new_full((1, 1), -1), (2, 0)).expand_as(points))[0]

    def shade(self, sums: Tensor, alpha: Tensor, directions: Tensor) -> Tensor:
        """Each ray's premultiplied colour, given the weighted sums of what `field` returned."""
        return sums

    def open_up(self, opening: float) -> None:
        """Let the field show only its coarsest detail at 0, and all of it at 1: BARF's window."""

    def points_of(self, rays: Rays, samples: Samples) -> Tensor:
        """Where to ask the field with gradients. Through these points, the cameras learn their poses."""
        return samples.points if self.poses is None else self.poses.tied(rays, samples)

    # Lights and instants.

    @property
    def varies(self) -> bool:
        """Whether each photo showed a scene of its own, so that the photos are no guide to what is rendered."""
        return self.moves or self.settings.wild

    def under(self, light: str | Tensor) -> Self:
        """The same field, with the same tensors, in another light."""
        if self.appearance is None:
            raise RayloomError("This model has only one light. Leave out --light, or train with --wild.")
        twin = copy.copy(self)
        twin.light = self.appearance.named(light) if isinstance(light, str) else light
        return twin

    def at(self, time: float) -> Self:
        """The same field, with the same tensors, held still at an instant. Beyond its period it stays as it ended."""
        if self.period is None:
            raise RayloomError("This model does not move. Leave out --time, or train with --method deform.")
        if math.isnan(time):
            raise RayloomError("--time must be a number.")
        twin = copy.copy(self)
        twin.instant, twin.period = min(max(time, self.period[0]), self.period[1]), None
        return twin

    def lights(self, photos: Tensor | None) -> Tensor | None:
        """The light of each of `photos`, or without them the one that is shown. None unless the run is wild."""
        if self.appearance is None:
            return None
        lights = self.appearance()
        if photos is not None:
            return lights.index_select(0, photos)
        return lights[:1] if self.light is None else self.light.to(lights)[None]

    def lit_field(self, points: Tensor, directions: Tensor) -> tuple[Tensor, Tensor]:
        """`field` in the light that is shown: what a bake stores."""
        (density, values), lights = self.field(points, directions), self.lights(None)
        return density, values if lights is None else relit(lights, values, torch.ones_like(density))

    # Rendering.

    def switch(self, skip: bool | None, terminate: bool | None, *, imported: bool = False) -> None:
        """Turn skipping and early termination on or off for a trained field. None leaves one as it is."""
        settings = self.settings
        self.fenced = skip is False and settings.skip and not imported
        if skip and not settings.skip:
            self.derive_occupancy()
        if terminate is not None:
            settings = replace(settings, cutoff=terminate * (settings.cutoff or self.Settings.cutoff or 0.005))
        self.settings = settings if skip is None else replace(settings, skip=skip)

    def derive_occupancy(self) -> None:
        self.occupancy.derive(self.density, self.settings.faintest * self.settings.samples)

    def lattice(self) -> Lattice:
        step = (self.coarseness if self.training else 1) / self.settings.samples
        return self.occupancy.lattice(step, self.settings.skip)

    def fenced_in(self, points: Tensor, density: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        return density * self.occupancy.holds(points) if self.fenced else density, values

    def trace(self, rays: Rays) -> Trace:
        """The general path: sampler -> field -> composite -> shade."""
        return self.marched(rays, self.field, rays.directions)

    def marched(self, rays: Rays, field: RayField, about: Tensor) -> Trace:
        """`trace` for a `field` that takes, with each point, its ray's row of `about`."""

        def fenced(points: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
            return self.fenced_in(points, *field(points, rows))

        samples, density, values = march(rays, self.lattice(), fenced, self.settings.cutoff, self.stride, about)
        if torch.is_grad_enabled():  # Ask again, with gradients, where they are worth having.
            weights = composite(samples, density, values[:, :0])[0]
            # A field that has faded everywhere must still learn, or it would stay blank for good.
            weighty = (weights > weights.mean().clamp(max=self.settings.negligible)).nonzero()[:, 0]
            points = self.points_of(rays, samples).index_select(0, weighty)
            again = field(points, about.index_select(0, samples.owners[weighty]))
            density, values = (
                old.index_copy(0, weighty, new.float()) for old, new in zip((density, values), again, strict=True)
            )
        return self.composite(rays, samples, density, values)

    def composite(self, rays: Rays, samples: Samples, density: Tensor, values: Tensor) -> Trace:
        weights, sums = composite(samples, density, values)
        alpha, nearness = per_ray(samples, weights), per_ray(samples, weights / samples.distances)
        return Trace(self.shaded(rays, sums, alpha, nearness), samples, weights, density, rays)

    def shaded(self, rays: Rays, sums: Tensor, alpha: Tensor, nearness: Tensor) -> Rendered:
        if (lights := self.lights(rays.photos)) is not None:
            sums = relit(lights, sums, alpha)
        return Rendered(self.shade(sums, alpha, rays.directions), alpha, nearness)

    def render_rays(self, rays: Rays) -> Rendered:
        return self.trace(rays).rendered

    # Training.

    def loss(self, batch: Batch) -> tuple[Tensor, Outcome]:
        """Summed, not averaged, over the rays."""
        return self.loss_of(self.trace(batch.rays), batch)

    def loss_of(self, trace: Trace, batch: Batch) -> tuple[Tensor, Outcome]:
        colours = trace.rendered.over(batch.backgrounds)
        loss = functional.huber_loss(colours, batch.targets, reduction="sum", delta=self.settings.huber)
        return loss + self.penalty(trace), Outcome(colours.detach(), len(trace.weights))

    def penalty(self, trace: Trace) -> Tensor:
        """The part of the loss that is about where along its ray the weight lies."""
        (_, samples, weights, density, _), loss = trace, trace.weights.new_zeros(())
        if self.settings.distortion:
            loss = loss + self.maturity * self.settings.distortion * distortion(samples, weights)
        if self.settings.sparsity:
            haze = density.minimum(HAZE / samples.lengths)
            loss = loss + self.settings.sparsity * (2 * haze.square()).log1p().sum()
        if self.settings.crowding:
            loss = loss + self.settings.crowding * weights @ (1 - samples.paths / self.settings.elbow_room).relu()
        return loss

    def learn(self, batch: Batch) -> Outcome:
        """A step's gradient: `backward`, behind the photos' transients if they have any."""
        if self.appearance is None or not len(batch.targets):
            return self.backward(batch)
        # After the few operations on whole rays, PyTorch's threads would spin on the cores that ours need.
        with torch_threads(1 if self.samples_in_a_piece else torch.get_num_threads()):
            return Outcome(*self.transients.backward(self, batch)) if self.transients else self.backward(batch)

    def backward(self, batch: Batch) -> Outcome:
        """Add the gradient of the loss to every parameter's `grad`."""
        if self.samples_in_a_piece is None or not batch.targets.is_cpu:
            loss, outcome = self.loss(batch)
            loss.backward()
            return outcome
        pieces, parameters = self.settings.batch // self.samples_in_a_piece, list(self.parameters())
        outcomes = backward_in_parallel(lambda at: self.loss(batch.pick(at)), len(batch.targets), pieces, parameters)
        colours = torch.cat([batch.targets[:0], *(outcome.colours for outcome in outcomes)])
        return Outcome(colours, sum(outcome.samples for outcome in outcomes))

    def prepare(self, moment: Moment) -> None:
        """Called before every step."""
        step, settings = moment.step, self.settings
        self.ripen(moment)
        if settings.skip and refresh_is_due(step):
            self.occupancy.refresh(self.density, settings.faintest * settings.samples, 0.7, moment.rng)

    def ripen(self, moment: Moment) -> None:
        settings = self.settings
        early = settings.coarse_start * 8 * 0.5 ** (moment.step / 48)
        self.coarseness = settings.haste * max(1, early, settings.growth ** (1 - moment.progress / 0.7))
        self.maturity = min(1, moment.progress / 0.4)

    def batch_samples(self, moment: Moment) -> float:
        return self.settings.batch * min(1, 0.25 + 2 * moment.progress)

    def learning_rate(self, parameter: str, moment: Moment) -> float:
        """A short warm-up, and a straight descent to a hundredth."""
        return self.settings.learning_rate * min(1, (moment.step + 1) / _WARM_UP_STEPS) * (1 - 0.99 * moment.progress)


def refresh_is_due(step: int) -> bool:
    """Four times in each doubling of the steps, as the field changes ever more slowly, but at least every 256."""
    return step >= _FIRST_REFRESH and step % min(256, 2 ** (step.bit_length() - 3)) == 0
