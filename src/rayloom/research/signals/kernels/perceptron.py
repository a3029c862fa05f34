"""Perceptrons with biases, of ReLUs or of sines, forwards and backwards, on the tiny networks' matrix product.

Every width is padded to a multiple of 8, and every matrix of rows has the spare ones that `multiply` needs.
values: each layer's results, later their gradients. slopes: a sine layer's cosines; for ReLUs it has no rows.
Either they have a row for each input, and are `kept` for the backward pass, or they are scratch for one `BLOCK`.
"""

from typing import NamedTuple

import numpy as np

from rayloom.base.jit import i64, kernel, stage
from rayloom.kernels.network import NARROW, REPLACE, WHERE_ACTIVE, Matrices
from rayloom.kernels.simd import cos_turns, load, sin_turns, store
from rayloom.research.signals.kernels.rounded import add_outer_products, product

BLOCK = 128
_LEAST_GRADIENT = 1e-20  # Products of smaller gradients are subnormal, which some processors take far longer over.


class Layers(NamedTuple):
    forwards: Matrices  # (inputs, outputs)
    backwards: Matrices  # (outputs, inputs)
    biases: Matrices
    sines: bool
    scratch: np.ndarray  # For rounded products.


@stage
def _forward(layers: Layers, values: Matrices, slopes: Matrices, inputs: np.ndarray, first: int) -> None:
    for layer in range(len(values)):
        results, bias = values[layer][first : first + len(inputs)], layers.biases[layer]
        product(inputs, layers.forwards[layer], results, i64(REPLACE), layers.scratch)
        hidden, cosines = layer + 1 < len(values), slopes[layer]
        for row in range(len(results)):
            for column in range(0, len(bias), NARROW):
                value = load(results, (row, column), NARROW) + load(bias, column, NARROW)
                if hidden and layers.sines:
                    turns = value * (0.5 / np.pi)
                    store(cosines, (first + row, column), cos_turns(turns))
                    value = sin_turns(turns)
                elif hidden:
                    value = max(value, 0)
                store(results, (row, column), value)
        inputs = results


@kernel
def apply(
    layers: Layers, values: Matrices, slopes: Matrices, kept: bool, inputs: np.ndarray, outputs: np.ndarray
) -> None:
    for start in range(0, len(inputs), BLOCK):
        block, first = inputs[start : start + BLOCK], start * kept
        _forward(layers, values, slopes, block, first)
        for row in range(len(block)):
            for channel in range(outputs.shape[1]):
                outputs[start + row, channel] = values[-1][first + row, channel]


@kernel
def apply_backward(
    layers: Layers,
    values: Matrices,
    slopes: Matrices,
    kept: bool,
    inputs: np.ndarray,
    d_outputs: np.ndarray,
    d_weights: Matrices,
    d_biases: Matrices,
    to_inputs: bool,
) -> None:
    """Add to `d_weights` (outputs, inputs) and `d_biases`. With `to_inputs`, replace the inputs by their gradient."""
    for start in range(0, len(inputs), BLOCK):
        block, first = inputs[start : start + BLOCK], start * kept
        if not kept:
            _forward(layers, values, slopes, block, first)
        d_results = values[-1][first : first + len(block)]
        for row in range(len(block)):
            for channel in range(d_outputs.shape[1]):
                d_output = d_outputs[start + row, channel]
                d_results[row, channel] = d_output if abs(d_output) > _LEAST_GRADIENT else 0
        for layer in range(len(values) - 1, -1, -1):
            below, d_bias = values[layer - 1][first : first + len(block)] if layer else block, d_biases[layer]
            add_outer_products(d_results, below, d_weights[layer], layers.scratch)
            for column in range(0, len(d_bias), NARROW):
                total = load(d_bias, column, NARROW)
                for row in range(len(block)):
                    total += load(d_results, (row, column), NARROW)
                store(d_bias, column, total)
            if layer or to_inputs:
                mode = WHERE_ACTIVE if layer and not layers.sines else REPLACE
                product(d_results, layers.backwards[layer], below, mode, layers.scratch)
            if layer and layers.sines:
                for row in range(len(block)):
                    for column in range(0, below.shape[1], NARROW):
                        slope = load(slopes[layer - 1], (first + row, column), NARROW)
                        store(below, (row, column), load(below, (row, column), NARROW) * slope)
            d_results = below
