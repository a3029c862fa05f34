"""NSVF's network in one kernel, a block of rows at a time: encode the embeddings, run the trunk, then colour's layers.

embeddings: (n, a multiple of 8). views: (n, a multiple of 8), the encoded directions.
outputs: (n, 4), density's logit and colour. Without views, (n, 1).
"""

from typing import NamedTuple

import numpy as np

from rayloom.base.jit import device, i64, kernel, stage
from rayloom.kernels import network
from rayloom.kernels.network import BLOCK, NARROW, Matrices
from rayloom.kernels.simd import cos_turns, exp, load, sin_turns, splat, store

f32 = np.float32


class Layers(NamedTuple):
    """Matrices for each of the two networks: their weights, values or gradients."""

    trunk: Matrices
    colour: Matrices


@stage
def _forward(weights: Layers, values: Layers, embeddings: np.ndarray, views: np.ndarray) -> None:
    """One block. The last of `values.colour` ends as colour, not as its logits."""
    (rows, width), encoded = embeddings.shape, values.trunk[0]
    waves = (encoded.shape[1] - width) // 2
    for row in range(rows):
        for column in range(0, width, NARROW):
            embedding = load(embeddings, (row, column), NARROW)
            store(encoded, (row, column), embedding)
            turns = embedding * 0.5  # The lowest frequency is pi.
            for at in range(width + column, width + waves, width):
                store(encoded, (row, at), sin_turns(turns))
                store(encoded, (row, at + waves), cos_turns(turns))
                turns += turns
    network.forward(weights.trunk, values.trunk, i64(0), rows)
    features, inputs, logits = values.trunk[-1], values.colour[0], values.colour[-1]
    for row in range(len(views)):
        for column in range(0, features.shape[1], NARROW):
            store(inputs, (row, column), load(features, (row, column), NARROW))
        for column in range(0, views.shape[1], NARROW):
            store(inputs, (row, features.shape[1] + column), load(views, (row, column), NARROW))
    network.forward(weights.colour, values.colour, i64(0), len(views))
    for row in range(len(views)):
        store(logits, (row, 0), 1 / (1 + exp(min(max(-load(logits, (row, 0), NARROW), -30), 30))))


@kernel
def apply(weights: Layers, values: Layers, embeddings: np.ndarray, views: np.ndarray, outputs: np.ndarray) -> None:
    for start in range(0, len(embeddings), BLOCK):
        block = outputs[start : start + BLOCK]
        _forward(weights, values, embeddings[start : start + BLOCK], views[start : start + BLOCK])
        features, colours = values.trunk[-1], values.colour[-1]
        for row in range(len(block)):
            block[row, 0] = features[row, 0]
            for channel in range(1, block.shape[1]):
                block[row, channel] = colours[row, channel - 1]


@device
def _encoding_backward(embeddings: np.ndarray, d_encoded: np.ndarray, d_embeddings: np.ndarray) -> None:
    rows, width = embeddings.shape
    waves = (d_encoded.shape[1] - width) // 2
    for row in range(rows):
        for column in range(0, width, NARROW):
            turns, frequency = load(embeddings, (row, column), NARROW) * 0.5, splat(np.pi, NARROW)
            d_embedding = load(d_encoded, (row, column), NARROW)
            for at in range(width + column, width + waves, width):
                d_sin, d_cos = load(d_encoded, (row, at), NARROW), load(d_encoded, (row, at + waves), NARROW)
                d_embedding += frequency * (d_sin * cos_turns(turns) - d_cos * sin_turns(turns))
                turns, frequency = turns + turns, frequency + frequency
            store(d_embeddings, (row, column), d_embedding)


@kernel
def apply_backward(
    weights: Layers,
    transposed: Layers,
    values: Layers,
    gradients: Layers,
    embeddings: np.ndarray,
    views: np.ndarray,
    d_outputs: np.ndarray,
    d_embeddings: np.ndarray,
) -> None:
    """Add to `gradients`, and fill in `d_embeddings`. The block is computed again, and so stays in the cache."""
    features, inputs, colours = values.trunk[-1], values.colour[0], values.colour[-1]
    for start in range(0, len(embeddings), BLOCK):
        block, d_block = embeddings[start : start + BLOCK], d_outputs[start : start + BLOCK]
        _forward(weights, values, block, views[start : start + BLOCK])
        for row in range(len(block)):
            for channel in range(NARROW):
                colour = colours[row, channel]
                colours[row, channel] = (
                    colour * (f32(1) - colour) * d_block[row, 1 + channel] if channel < 3 else f32(0)
                )
        network.backward(transposed.colour, values.colour, gradients.colour, i64(0), len(block))
        for row in range(len(block)):
            inputs[row, 0] += d_block[row, 0]
        for row in range(len(block)):
            for column in range(0, features.shape[1], NARROW):
                store(features, (row, column), load(inputs, (row, column), NARROW))
        network.backward(transposed.trunk, values.trunk, gradients.trunk, i64(0), len(block))
        _encoding_backward(block, values.trunk[0], d_embeddings[start : start + BLOCK])
