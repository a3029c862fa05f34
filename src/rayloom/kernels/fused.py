"""The fused CPU path of the `hash` method: march, look up, composite, shade and back-propagate in one kernel.

Rays go through in packets, small enough for all their samples to stay in the cache. A packet is traced in rounds:
every ray that is still lit finds its next sample, and those samples go through the field together. So no sample is
evaluated behind an opaque surface, and the memory always has many independent reads to work on.
A *row* is a sample's place in the workspace. Rows are in the order of rounds, so each ray's run front to back.

The field gives 8 channels. The first is the logarithm of density; the others are squashed to 0..1, and are diffuse
colour and four features. Once density has been read, a 1 takes its lane, so that compositing sums alpha there.
"""

from typing import Any, NamedTuple

import numpy as np

from rayloom.base.jit import device, i64, kernel, stage
from rayloom.base.memory import aligned_zeros
from rayloom.geometry.harmonics import HARMONICS, harmonics
from rayloom.kernels import network
from rayloom.kernels.bundles import launch_bundles
from rayloom.kernels.compositing import absorb, absorb_backward, cauchy_slope, separation
from rayloom.kernels.hashgrid import FEATURES, Levels, look_up
from rayloom.kernels.marching import MARCHER, Lattice, cell_of, coordinate, distance, go_on, leap_on
from rayloom.kernels.network import Matrices
from rayloom.kernels.simd import Vector, exp, first, load, on_stack, prefetch, splat, store, total, with_first

f32 = np.float32

PACKET = 128
CHANNELS = 8
LOGIT_LIMIT = 14.0  # Keeps `exp` finite. A density of e^14 is opaque within a millionth of the scene.
THICKEST = 4.0  # Behind a thicker sample nothing shows, and its gradient is not allowed to grow further.
_STRAGGLERS = 0.25
_LEFT = 255  # In place of a gap, for a ray that has left the grid.


MOST_SAMPLES = 512  # On one training ray. The workspace has room for a packet of those.

# `moment` sums weight / distance in rendering, and weight * index in training. The rest serve the backward pass.
RAY = np.dtype([(name, "f4") for name in ("light", "moment", "behind", "weight_behind", "moment_behind")])
SAMPLE = np.dtype([("ray", "u4"), ("index", "f4"), ("thickness", "f4"), ("weight", "f4"), ("passed", "f4")])


class Parameters(NamedTuple):
    table: np.ndarray
    levels: Levels
    decoder: Matrices  # Per sample: grid features -> channels.
    shader: Matrices  # Per ray: composited channels and direction -> what to add to the diffuse colour.


class Loss(NamedTuple):
    """The method's settings of these names."""

    cutoff: np.float32
    huber: np.float32
    distortion: np.float32
    sparsity: np.float32
    negligible: np.float32
    crowding: np.float32
    elbow_room: np.float32


class Workspace(NamedTuple):
    """One thread's scratch memory."""

    marchers: np.ndarray
    rays: np.ndarray
    lit: np.ndarray  # The packet's rays that still want samples.
    sums: np.ndarray  # Per ray: the composited channels, later their gradient.
    unlit: np.ndarray  # Those channels before a light changed them.
    shader: Matrices
    samples: np.ndarray
    decoder: Matrices


class Gradients(NamedTuple):
    """What one thread learns from its rays. The table's gradient is scattered later, from points and `d_features`."""

    decoder_transposed: Matrices
    shader_transposed: Matrices
    d_decoder: Matrices
    d_shader: Matrices
    points: np.ndarray
    owners: np.ndarray  # Each point's ray.
    d_features: np.ndarray  # (levels, samples, 4)


def new_workspace(parameters: Parameters, rows: int) -> Workspace:
    return Workspace(
        marchers=np.zeros(PACKET, MARCHER),
        rays=np.zeros(PACKET, RAY),
        lit=np.zeros(PACKET, np.uint32),
        sums=aligned_zeros(PACKET, CHANNELS),
        unlit=aligned_zeros(PACKET, CHANNELS),
        shader=network.new_values(parameters.shader, PACKET),
        samples=np.zeros(rows + 1, SAMPLE),
        decoder=network.new_values(parameters.decoder, rows),
    )


@device
def launch_packet(work: Any, lattice: Lattice, start: int, origins: Any, directions: Any, offsets: Any) -> int:
    """Begin these rays at the workspace's place `start`. Returns how many may meet something, and so are lit."""
    for ray in range(start, start + len(origins)):
        state = work.rays[ray]
        state.light, state.moment, state.behind, state.weight_behind, state.moment_behind = 1, 0, 0, 0, 0
        store(work.sums, (ray, 0), splat(0, CHANNELS))
    return launch_bundles(work.marchers, lattice, start, origins, directions, offsets, work.lit)


@device
def ask_for_gap(marcher: Any, gaps: np.ndarray) -> None:
    prefetch(gaps, cell_of(marcher))


@device
def find_samples(
    work: Any, lattice: Lattice, count: int, samples: Any, points: np.ndarray, stragglers: float
) -> tuple[int, int]:
    """Take each of the first `count` lit rays to its next sample. Returns how many have one, and how many stay lit.

    The rays take turns, and the grid is read in a short loop of its own, so that many reads are under way at once.
    For the same reason, up to the share `stragglers` are left to seek on in the next round.
    """
    marchers, seeking, gaps, found = work.marchers, work.lit, on_stack(1, PACKET, np.uint8), np.uint64(0)
    while count > stragglers * found:
        for i in range(count):
            marcher = marchers[seeking[i]]
            gaps[0, i] = lattice.gaps[cell_of(marcher)] if go_on(marcher, lattice) else np.uint8(_LEFT)
        kept = np.uint64(0)
        for i in range(count):
            ray, gap = seeking[i], gaps[0, i]
            samples[found].ray, seeking[kept], gaps[0, kept] = ray, ray, gap
            found += np.uint64(gap == 0)
            kept += np.uint64((gap != 0) & (gap != _LEFT))
        count = i64(kept)
        for i in range(count):
            leap_on(marchers[seeking[i]], gaps[0, i])
            ask_for_gap(marchers[seeking[i]], lattice.gaps)
    for row in range(i64(found)):
        marcher = marchers[samples[row].ray]
        samples[row].index = index = marcher.index
        marcher.index += f32(1)
        ask_for_gap(marcher, lattice.gaps)
        for axis in range(3):
            points[row, axis] = coordinate(marcher, index, axis) / lattice.resolution
    return i64(found), count


@device
def activate(logits: Vector) -> tuple[Any, Vector]:
    """Density, and the channels with a 1 in its place. One `exp` serves both."""
    grown = exp(min(max(logits, -LOGIT_LIMIT), LOGIT_LIMIT))
    return first(grown), with_first(grown / (grown + 1), 1)


@device
def absorb_samples(
    work: Any, lattice: Lattice, cutoff: Any, training: bool, samples: Any, outputs: Any, lit: Any
) -> int:
    """Composite a round's samples. Returns how many of their rays go on, and lists those in `lit`."""
    for row in range(len(samples)):
        density, channels = activate(load(outputs, (row, 0), CHANNELS))
        samples[row].thickness = density * lattice.step
        store(outputs, (row, 0), channels)
    for row in range(len(samples)):
        sample = samples[row]
        ray, marcher = work.rays[sample.ray], work.marchers[sample.ray]
        weight, light = absorb(ray.light, sample.thickness)
        sample.weight, sample.passed, ray.light = weight, light, light
        ray.moment += weight * sample.index if training else weight / distance(marcher, sample.index)
        share = weight * load(outputs, (row, 0), CHANNELS)
        store(work.sums, (sample.ray, 0), load(work.sums, (sample.ray, 0), CHANNELS) + share)
    count = np.uint64(0)
    for row in range(len(samples)):
        lit[count], light = samples[row].ray, samples[row].passed
        count += np.uint64(light > cutoff)
    return i64(count)


@device
def _relight(work: Workspace, lights: np.ndarray) -> None:
    """`lights` is empty, or has for each ray a (3, 8) matrix from its sums to what they add to its diffuse colour."""
    for ray in range(len(lights)):
        sums = load(work.sums, (ray, 0), CHANNELS)
        store(work.unlit, (ray, 0), sums)
        for colour in range(3):
            work.sums[ray, 1 + colour] += total(sums * load(lights, (ray, colour, 0), CHANNELS))


@device
def _relight_backward(work: Workspace, lights: np.ndarray) -> None:
    """Take the gradient of the sums back through the lights, and replace those by theirs."""
    for ray in range(len(lights)):
        d_sums = load(work.sums, (ray, 0), CHANNELS)
        for colour in range(3):
            d_colour = work.sums[ray, 1 + colour]
            d_sums += d_colour * load(lights, (ray, colour, 0), CHANNELS)
            store(lights, (ray, colour, 0), d_colour * load(work.unlit, (ray, 0), CHANNELS))
        store(work.sums, (ray, 0), d_sums)


@device
def shade(work: Workspace, shader: Matrices, directions: np.ndarray, rgb: np.ndarray) -> None:
    inputs, residual = work.shader[0], work.shader[-1]
    for ray in range(len(rgb)):
        sums = load(work.sums, (ray, 0), CHANNELS)
        store(inputs, (ray, 0), 4 * sums - 2 * first(sums))  # Centred on zero, where a network learns best.
        basis = harmonics(directions[ray, 0], directions[ray, 1], directions[ray, 2])
        for term in range(HARMONICS):
            inputs[ray, CHANNELS + term] = basis[term]
    network.forward(shader, work.shader, i64(0), len(rgb))
    for ray in range(len(rgb)):
        for colour in range(3):
            rgb[ray, colour] = work.sums[ray, 1 + colour] + work.sums[ray, 0] * residual[ray, colour]


@stage
def _trace_packet(
    parameters: Parameters,
    work: Workspace,
    lattice: Lattice,
    cutoff: Any,
    origins: np.ndarray,
    directions: np.ndarray,
    offsets: np.ndarray,
    lights: np.ndarray,
    points: np.ndarray,
    training: bool,
    rgb: np.ndarray,
) -> int:
    """Render up to `PACKET` rays into `rgb`, premultiplied. Returns the number of samples.

    Training keeps every round's rows for the backward pass; rendering uses the same few again and again.
    """
    lit, taken = launch_packet(work, lattice, i64(0), origins, directions, offsets), 0
    while lit and (taken + lit < len(work.samples) or not training):
        start = taken if training else 0
        found, lit = find_samples(work, lattice, lit, work.samples[start:], points[start:], _STRAGGLERS)
        stop = start + found
        look_up(parameters.table, parameters.levels, points[start:stop], work.decoder[0][start:stop])
        network.forward(parameters.decoder, work.decoder, start, stop)
        samples, outputs = work.samples[start:stop], work.decoder[-1][start:stop]
        lit += absorb_samples(work, lattice, cutoff, training, samples, outputs, work.lit[lit:])
        taken += found
    if taken or training:
        _relight(work, lights)
        shade(work, parameters.shader, directions, rgb)
    else:
        rgb[:] = 0
    return taken


@kernel
def render_rays(
    parameters: Parameters,
    work: Workspace,
    lattice: Lattice,
    cutoff: Any,
    origins: np.ndarray,
    directions: np.ndarray,
    offsets: np.ndarray,
    lights: np.ndarray,
    points: np.ndarray,
    rgb: np.ndarray,
    alpha: np.ndarray,
    nearness: np.ndarray,
) -> int:
    taken = 0
    for start in range(0, len(origins), PACKET):
        at = slice(start, start + PACKET)
        taken += _trace_packet(
            parameters,
            work,
            lattice,
            cutoff,
            origins[at],
            directions[at],
            offsets[at],
            lights[at],
            points,
            start < 0,
            rgb[at],
        )
        for ray in range(len(rgb[at])):
            alpha[start + ray], nearness[start + ray] = work.sums[ray, 0], work.rays[ray].moment
    return taken


@device
def shade_backward(work: Workspace, into: Gradients, huber: Any, rgb: Any, targets: Any, backgrounds: Any) -> None:
    """Lay `rgb` over the backgrounds, and take the Huber loss's gradient back to the composited channels."""
    residual = work.shader[-1]
    for ray in range(len(rgb)):
        alpha, d_alpha = work.sums[ray, 0], f32(0)
        store(work.sums, (ray, 0), splat(0, CHANNELS))
        for colour in range(3):
            rgb[ray, colour] += (f32(1) - alpha) * backgrounds[ray, colour]
            d_colour = min(max(rgb[ray, colour] - targets[ray, colour], -huber), huber)
            d_alpha += d_colour * (residual[ray, colour] - backgrounds[ray, colour])
            work.sums[ray, 1 + colour], residual[ray, colour] = d_colour, d_colour * alpha
        work.sums[ray, 0] = d_alpha
        for unused in range(3, residual.shape[1]):
            residual[ray, unused] = 0
    network.backward(into.shader_transposed, work.shader, into.d_shader, i64(0), len(rgb))
    for ray in range(len(rgb)):
        d_inputs = load(work.shader[0], (ray, 0), CHANNELS)
        d_sums = 4 * d_inputs - with_first(splat(0, CHANNELS), 2 * total(d_inputs))
        store(work.sums, (ray, 0), load(work.sums, (ray, 0), CHANNELS) + d_sums)


@device
def composite_backward(work: Any, lattice: Lattice, loss: Loss, rows: int) -> None:
    """Replace the decoder's outputs by the gradient of its logits."""
    outputs = work.decoder[-1]
    for row in range(rows - 1, -1, -1):
        sample = work.samples[np.uint64(row)]
        ray = work.rays[sample.ray]
        channels, d_sums = load(outputs, (row, 0), CHANNELS), load(work.sums, (sample.ray, 0), CHANNELS)
        apart = separation(sample.index, f32(1) - ray.light, ray.moment, ray.weight_behind, ray.moment_behind)
        ray.weight_behind += sample.weight
        ray.moment_behind += sample.weight * sample.index
        d_weight = total(d_sums * channels) + f32(2) * loss.distortion * lattice.step * apart
        d_weight += loss.crowding * max(f32(0), f32(1) - sample.index * lattice.step / loss.elbow_room)
        d_thickness, ray.behind = absorb_backward(sample.passed, sample.weight, d_weight, ray.behind)
        d_thickness += loss.sparsity * cauchy_slope(sample.thickness, lattice.step)
        d_logits = sample.weight * d_sums * channels * (1 - channels)
        store(outputs, (row, 0), with_first(d_logits, d_thickness * min(sample.thickness, f32(THICKEST))))


@device
def _keep_weighty(work: Workspace, negligible: Any, rows: int, first_ray: int, points: Any, owners: Any) -> int:
    """Close up the rows of the samples whose weight, and so whose gradient, is worth a backward pass."""
    kept = np.uint64(0)
    for row in range(rows):
        owners[kept] = first_ray + work.samples[row].ray
        work.samples[kept].ray = row
        kept += np.uint64(work.samples[row].weight > negligible)
    for values in work.decoder:
        for row in range(i64(kept)):
            for column in range(0, values.shape[1], CHANNELS):
                store(values, (row, column), load(values, (work.samples[row].ray, column), CHANNELS))
    for row in range(i64(kept)):
        for axis in range(3):
            points[row, axis] = points[work.samples[row].ray, axis]
    return i64(kept)


@device
def _decode_backward(work: Workspace, into: Gradients, rows: int, taken: int) -> None:
    for start in range(0, rows, network.BLOCK):
        stop = min(start + network.BLOCK, rows)
        network.backward(into.decoder_transposed, work.decoder, into.d_decoder, start, stop)
        for level in range(len(into.d_features)):
            for row in range(start, stop):
                store(
                    into.d_features, (level, taken + row, 0), load(work.decoder[0], (row, level * FEATURES), FEATURES)
                )


@kernel
def learn_rays(
    parameters: Parameters,
    work: Workspace,
    lattice: Lattice,
    loss: Loss,
    origins: np.ndarray,
    directions: np.ndarray,
    offsets: np.ndarray,
    lights: np.ndarray,
    targets: np.ndarray,
    backgrounds: np.ndarray,
    rgb: np.ndarray,
    into: Gradients,
) -> tuple[int, int, int]:
    """Render rays over their backgrounds and back-propagate the loss, until they end or `into` might overflow.

    Returns how many rays and samples that was, and how many of the samples are in `into`.
    """
    taken = kept = 0
    for start in range(0, len(origins), PACKET):
        if kept + len(work.samples) > len(into.points):
            return start, taken, kept
        at, points = slice(start, start + PACKET), into.points[kept:]
        rows = _trace_packet(
            parameters,
            work,
            lattice,
            loss.cutoff,
            origins[at],
            directions[at],
            offsets[at],
            lights[at],
            points,
            start >= 0,
            rgb[at],
        )
        shade_backward(work, into, loss.huber, rgb[at], targets[at], backgrounds[at])
        _relight_backward(work, lights[at])
        composite_backward(work, lattice, loss, rows)
        weighty = _keep_weighty(work, loss.negligible, rows, start, points, into.owners[kept:])
        _decode_backward(work, into, weighty, kept)
        taken, kept = taken + rows, kept + weighty
    return len(origins), taken, kept


@kernel
def query_density(parameters: Parameters, work: Workspace, points: np.ndarray, density: np.ndarray) -> None:
    for start in range(0, len(points), PACKET):
        block = points[start : start + PACKET]
        look_up(parameters.table, parameters.levels, block, work.decoder[0])
        network.forward(parameters.decoder, work.decoder, i64(0), len(block))
        for row in range(len(block)):
            density[start + row] = activate(load(work.decoder[-1], (row, 0), CHANNELS))[0]
