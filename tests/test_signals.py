"""Coordinate networks, their forward models, and the loop that fits them."""

import numpy as np
import pytest
import torch
from skimage.transform import radon

from rayloom.base.threads import using_threads
from rayloom.signals.fitting import Schedule, fit_network, infer
from rayloom.signals.network import CoordinateNetwork, Design
from rayloom.signals.radon import Projector
from rayloom.signals.tasks import Pixels, Projections
from rayloom.training.loop import Budget

ANGLES = np.array([0, 17.5, 45, 90, 133, 180, 270, -20])


def waves(height=32, width=48):
    y, x = np.mgrid[:height, :width] / max(height, width)
    return 0.5 + 0.2 * np.sin(2 * np.pi * (5 * x + 2 * y)) + 0.2 * np.cos(2 * np.pi * (3 * x - 4 * y))


@pytest.mark.parametrize("shape", [(32, 32), (31, 31), (20, 33)])
def test_the_projector_agrees_with_scikit_images(shape):
    picture = np.random.default_rng(0).random(shape)
    theirs = radon(picture, ANGLES, circle=False).T
    ours = Projections.of(picture, ANGLES).measurements * max(shape)
    assert ours.numpy() == pytest.approx(theirs, abs=1e-3)


def test_filtered_back_projection_finds_an_oblong_picture_again():
    picture = np.exp(-(((np.mgrid[:37, :48] - [[[20]], [[27]]]) / 6) ** 2).sum(0))
    task = Projections.of(picture, np.arange(0, 180, 4))
    assert task.projector.filtered_back_projection(48 * task.measurements).numpy() == pytest.approx(picture, abs=0.03)


def test_the_projector_has_first_and_second_derivatives():
    picture, projector = torch.rand(5, 6, dtype=torch.float64, requires_grad=True), Projector((5, 6), ANGLES, 9)
    assert torch.autograd.gradcheck(projector, picture)
    assert torch.autograd.gradgradcheck(lambda x: projector(x).square(), picture)


@pytest.mark.parametrize("choice", [{}, {"encoding": "none", "network": "siren"}, {"encoding": "hash"}], ids=str)
@pytest.mark.parametrize("task", [Pixels.of(waves()), Projections.of(waves(), ANGLES)], ids=["image", "ct"])
def test_a_step_of_the_loop_is_a_step_of_plain_autograd(task, choice):
    network = CoordinateNetwork(Design(channels=1, width=16, features=8, **choice))
    twin = CoordinateNetwork(network.design)
    with using_threads(3):
        fit_network(network, task, Schedule(Budget(steps=1), 0.5, optimiser="sgd", precision="float32"))
    task.loss(twin).backward()
    for ours, plain in zip(network.parameters(), twin.parameters(), strict=True):
        torch.testing.assert_close((plain - ours) / 0.5, plain.grad, atol=1e-3 * plain.grad.abs().max() + 2e-7, rtol=0)


def test_gaussian_features_fill_in_pixels_that_bare_coordinates_cannot():
    whole = Pixels.of(waves())
    seen, unseen = whole.split(whole.spare(2))
    scores = {}
    for encoding in ("none", "gaussian"):
        network = CoordinateNetwork(Design(channels=1, encoding=encoding, scale=3, features=32, width=32))
        fit_network(network, seen, Schedule(Budget(steps=150), 0.02, batch=512))
        scores[encoding] = unseen.score(infer(network, unseen.points))
    assert scores["gaussian"] > scores["none"] + 8
