"""Thousands of tiny networks, one for each cell of a grid, run on samples that are grouped by network (KiloNeRF).

A network is one matrix, 32 wide. From the top it holds its layers, each with a row for every input: two that make the
*trunk*, a linear one that may be left out, and one that also takes the direction. A layer's last input is a 1, so its
last row is its bias. Then come the *heads*: a row each for density, red, green and blue, and one with their biases.

A *query* is a row of 8: a point of the grid, and a direction. An *output* is a row of 8: the logarithm of density, and
colour before its sigmoid. Samples wait in a queue for their network, which takes a `BLOCK` of them at a time: so its
weights are fetched once, and no network is padded to the load of the busiest.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from rayloom.base.jit import device, i64, kernel, stage
from rayloom.base.memory import aligned_zeros
from rayloom.kernels.descent import Descent, adam
from rayloom.kernels.fused import CHANNELS, activate
from rayloom.kernels.network import ADD, BLOCK, RELU, REPLACE, WHERE_ACTIVE, Matrices, multiply
from rayloom.kernels.simd import Vector, choose, load, sin_turns, splat, store, total, where_positive, with_first

f32 = np.float32

WIDTH = 32
TRUNK = 2  # The number of the layer that takes it. If that is not the last, it is the linear one.
MOST_LAYERS = 4
HEADS = 4
QUERY = 8
LANES = 16  # Of an encoding, at a time.
AIR = 0  # The network of all the cells that have none of their own. It is never trained.
END = -1
UNIT, LEAK, LEAST = f32(2), f32(0.01), f32(1e-7)  # Of a ReLU density. NeRF's scene is 2 long, and the grid 1.


class Networks(NamedTuple):
    weights: np.ndarray  # (networks, rows, 32)
    edges: np.ndarray  # The row at which each layer begins, and at which the heads do.
    numbers: np.ndarray  # int32: the network of each cell.
    resolution: np.float32  # Cells in one unit of the grid.
    position: np.ndarray  # Both from `encoding_table`.
    direction: np.ndarray
    rectified: bool  # Density is the ReLU of what its head gives, not the exponential.


class Queues(NamedTuple):
    """Linked lists of numbers, which end with `END`."""

    first: np.ndarray  # For each network.
    after: np.ndarray  # For each number.


class BlockWorkspace(NamedTuple):
    """One thread's scratch memory for a block."""

    chosen: np.ndarray  # The numbers of its queries.
    local: np.ndarray  # Those queries, each point within its cell's own [-1, 1]^3.
    values: Matrices  # The inputs of each layer and of the heads, then zeros. Going backward, their gradients.
    outputs: np.ndarray
    transposed: np.ndarray  # The weights that lead back from each layer to the one before.


def encoding_table(frequencies: np.ndarray) -> np.ndarray:
    """For the inputs (v, sin(v F), cos(v F), 1): each one's factors of x, y, z and 1, and whether it is a wave."""
    waves, turns = frequencies.shape[1], frequencies / (2 * math.pi)
    table = aligned_zeros(5, -(-(2 * waves + 4) // LANES) * LANES)
    table[:3, : 3 + 2 * waves] = np.hstack([np.eye(3), turns, turns])
    table[3, 3 + waves : 3 + 2 * waves], table[3, 3 + 2 * waves], table[4, 3 : 3 + 2 * waves] = 1 / 4, 1, 1
    return table


def new_queues(networks: Networks, numbers: int) -> Queues:
    return Queues(np.full(len(networks.weights), END, np.int32), np.empty(numbers, np.int32))


def new_block_workspace(networks: Networks) -> BlockWorkspace:
    widths = networks.position.shape[1], *[WIDTH + networks.direction.shape[1]] * MOST_LAYERS
    values = tuple(aligned_zeros(BLOCK, width) for width in widths)
    values[1][:, WIDTH] = values[TRUNK][:, WIDTH] = 1
    local, outputs = aligned_zeros(BLOCK, QUERY), aligned_zeros(BLOCK, CHANNELS)
    return BlockWorkspace(
        np.zeros(BLOCK, np.uint32), local, values, outputs, aligned_zeros(MOST_LAYERS, WIDTH + 1, WIDTH)
    )


# Grouping.


@device
def join_queue(networks: Networks, queues: Queues, number: Any, point: np.ndarray) -> None:
    """Put `number` in the queue of the network that `point` belongs to."""
    (width, height, depth), scale, network = networks.numbers.shape, networks.resolution, np.uint32(AIR)
    x, y, z = point[0] * scale, point[1] * scale, point[2] * scale
    if 0 <= x < f32(width) and 0 <= y < f32(height) and 0 <= z < f32(depth):
        network = np.uint32(networks.numbers[np.uint32(x), np.uint32(y), np.uint32(z)])
    queues.after[number], queues.first[network] = queues.first[network], number


@device
def take_block(queues: Queues, network: int, chosen: np.ndarray) -> int:
    count, number = 0, queues.first[network]
    while number != END and count < BLOCK:
        chosen[count], number = number, queues.after[np.uint32(number)]
        count += 1
    queues.first[network] = number
    return count


@kernel
def line_up(networks: Networks, queues: Queues, queries: np.ndarray, start: int, stop: int) -> None:
    for number in range(stop - 1, start - 1, -1):
        join_queue(networks, queues, number, queries[number])


# One network on one block.


@device
def _encode(table: np.ndarray, vectors: np.ndarray, axis: int, count: int, into: np.ndarray, column: int) -> None:
    for at in range(0, table.shape[1], LANES):
        x, y, z = load(table, (0, at), LANES), load(table, (1, at), LANES), load(table, (2, at), LANES)
        constant, is_wave = load(table, (3, at), LANES), load(table, (4, at), LANES)
        for row in range(count):
            line = constant + vectors[row, axis] * x + vectors[row, axis + 1] * y + vectors[row, axis + 2] * z
            store(into, (row, column + at), choose(is_wave, sin_turns(line), line))


@stage
def forward(networks: Networks, network: int, work: BlockWorkspace, queries: np.ndarray, count: int) -> None:
    """Run the first `count` chosen queries. `work.outputs` gets what the heads give."""
    weights, edges, values, layers = networks.weights[network], networks.edges, work.values, len(networks.edges) - 1
    for row in range(count):
        query = load(queries, (work.chosen[row], 0), QUERY)
        cells = query * networks.resolution
        store(work.local, (row, 0), 2 * (cells - np.floor(cells)) - 1)
        for axis in range(3, 6):
            work.local[row, axis] = queries[work.chosen[row], axis]
    _encode(networks.position, work.local, 0, count, values[0], 0)
    _encode(networks.direction, work.local, 3, count, values[layers - 1], WIDTH)
    for layer in range(layers):
        mode = REPLACE if TRUNK <= layer < layers - 1 else RELU
        multiply(values[layer][:count], weights[edges[layer] : edges[layer + 1]], values[layer + 1][:, :WIDTH], mode)
    heads, last = weights[edges[layers] :], values[layers]
    for row in range(count):
        trunk, shaded = load(values[TRUNK], (row, 0), WIDTH), load(last, (row, 0), WIDTH)
        for head in range(HEADS):
            inputs = shaded if head else trunk
            work.outputs[row, head] = total(inputs * load(heads, (head, 0), WIDTH)) + heads[HEADS, head]


@device
def output(networks: Networks, work: BlockWorkspace, row: int) -> Vector:
    given = load(work.outputs, (row, 0), CHANNELS)
    return with_first(given, math.log(max(UNIT * work.outputs[row, 0], LEAST))) if networks.rectified else given


@stage
def _transpose(networks: Networks, network: int, work: BlockWorkspace) -> None:
    weights, edges = networks.weights[network], networks.edges
    for layer in range(1, len(edges) - 1):
        square, transposed = weights[edges[layer] :], work.transposed[layer]
        for i in range(WIDTH):
            for j in range(WIDTH):
                transposed[j, i] = square[i, j]
    store(work.transposed, (TRUNK, WIDTH, 0), load(weights, (edges[-1], 0), WIDTH))  # Density's head.


@stage
def _backward(networks: Networks, network: int, work: BlockWorkspace, count: int, gradient: np.ndarray) -> None:
    """After `_transpose` and `forward`, with the outputs replaced by their gradient, add to the network's."""
    edges, values, d_results, layers = networks.edges, work.values, work.outputs, len(networks.edges) - 1
    heads, d_heads, last = networks.weights[network, edges[layers] :], gradient[edges[layers] :], values[layers]
    for head in range(HEADS):
        inputs, d_head, d_bias = values[layers if head else TRUNK], load(d_heads, (head, 0), WIDTH), f32(0)
        for row in range(count):
            d_head += d_results[row, head] * load(inputs, (row, 0), WIDTH)
            d_bias += d_results[row, head]
        store(d_heads, (head, 0), d_head)
        d_heads[HEADS, head] += d_bias
    for row in range(count):
        d_shaded = splat(0, WIDTH)
        for head in range(1, HEADS):
            d_shaded += d_results[row, head] * load(heads, (head, 0), WIDTH)
        store(last, (row, 0), where_positive(load(last, (row, 0), WIDTH), d_shaded))
    for layer in range(layers - 1, -1, -1):
        inputs, d_outputs, rows = values[layer], values[layer + 1][:count], edges[layer + 1] - edges[layer]
        # This runs over into the next layer's rows, but only with the zeros behind the inputs.
        multiply(inputs[:count, :rows].T, d_outputs[:, :WIDTH], gradient[edges[layer] :], i64(ADD))
        if layer == TRUNK:  # Density is one more output of these inputs.
            for row in range(count):
                d_outputs[row, WIDTH] = d_results[row, 0]
        if layer > 0:
            back = work.transposed[layer, : WIDTH + (layer == TRUNK)]
            multiply(d_outputs, back, inputs[:, :WIDTH], REPLACE if layer > TRUNK else WHERE_ACTIVE)


# The networks from `start` to `stop`, on their queues. Threads can share them out, since none writes another's.


@kernel
def evaluate(
    networks: Networks,
    queues: Queues,
    work: BlockWorkspace,
    start: int,
    stop: int,
    queries: np.ndarray,
    outputs: np.ndarray,
) -> None:
    for network in range(start, stop):
        while queues.first[network] != END:
            count = take_block(queues, network, work.chosen)
            forward(networks, network, work, queries, count)
            for row in range(count):
                store(outputs, (work.chosen[row], 0), output(networks, work, row))


@kernel
def back_propagate(
    networks: Networks,
    queues: Queues,
    work: BlockWorkspace,
    start: int,
    stop: int,
    queries: np.ndarray,
    d_outputs: np.ndarray,
    gradients: np.ndarray,
) -> None:
    """The hidden layers are computed again, which is quicker than fetching them from memory."""
    for network in range(max(start, AIR + 1), stop):
        if queues.first[network] != END:
            _transpose(networks, network, work)
        while queues.first[network] != END:
            count = take_block(queues, network, work.chosen)
            forward(networks, network, work, queries, count)
            for row in range(count):
                given, d_output = work.outputs[row, 0], load(d_outputs, (work.chosen[row], 0), CHANNELS)
                if networks.rectified:
                    d_output = with_first(
                        d_output, d_outputs[work.chosen[row], 0] / given if UNIT * given > LEAST else f32(0)
                    )
                store(work.outputs, (row, 0), d_output)
            _backward(networks, network, work, count, gradients[network])


# Distillation.


class Distillation(NamedTuple):
    """The examples and the schedule on which one network is distilled."""

    queries: np.ndarray  # In random order, and used in turn.
    targets: np.ndarray  # A row of 8 for each: the teacher's opacity and colour, and last how much that colour counts.
    length: np.float32  # Of the step over which density becomes that opacity.
    batch: int
    rates: np.ndarray  # Adam's for each step, with its bias corrections.
    descent: Descent


@device
def _compare(networks: Networks, work: BlockWorkspace, plan: Distillation, row: int) -> None:
    """Replace an output by the gradient of the squared errors in opacity and colour."""
    example, given = work.chosen[row], work.outputs[row, 0]
    density, colour = activate(load(work.outputs, (row, 0), CHANNELS))
    slope = density
    if networks.rectified:  # Leaky, so that a network that has dropped below zero can come back.
        slope = UNIT if given > 0 else UNIT * LEAK
        density = slope * given
    transmitted = math.exp(-plan.length * density)
    d_density = (f32(1) - transmitted - plan.targets[example, 0]) * transmitted * plan.length
    d_colour = (colour - load(plan.targets, (example, 0), CHANNELS)) * plan.targets[example, CHANNELS - 1]
    store(work.outputs, (row, 0), with_first(d_colour * colour * (1 - colour), d_density * slope))


@kernel
def distil(networks: Networks, network: int, work: BlockWorkspace, plan: Distillation, state: np.ndarray) -> None:
    """Take all of one network's steps at once, while it is in the cache. `state` is (3, rows, 32) zeros."""
    size, example, (_, mean_rate, square_rate, epsilon, shrink) = state[0].size, 0, plan.descent
    weights, flat = networks.weights[network].reshape(size), state.reshape(3, size)
    for rate in plan.rates:
        _transpose(networks, network, work)
        for done in range(0, plan.batch, BLOCK):
            count = min(BLOCK, plan.batch - done)
            for row in range(count):
                work.chosen[row], example = example, example + 1 if example + 1 < len(plan.queries) else 0
            forward(networks, network, work, plan.queries, count)
            for row in range(count):
                _compare(networks, work, plan, row)
            _backward(networks, network, work, count, state[0])
        adam(weights, flat[0], flat[1], flat[2], Descent(rate, mean_rate, square_rate, epsilon, shrink))
