"""Coordinate networks, their forward models, and the loop that fits them."""

import numpy as np
import pytest
import torch
from skimage.transform import radon

from rayloom.base.threads import using_threads
from rayloom.research.signals import fused
from rayloom.research.signals.bandwidth import search
from rayloom.research.signals.fitting import Schedule, fit_network, infer
from rayloom.research.signals.kspace import read_mri
from rayloom.research.signals.network import CoordinateNetwork, Design
from rayloom.research.signals.radon import Projector
from rayloom.research.signals.tasks import Pixels, Projections, grid_points, opposites
from rayloom.training.budget import Budget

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


def gradients(network):
    return torch.cat([parameter.grad.flatten() for parameter in network.parameters()])


@pytest.mark.parametrize("room", [True, False], ids=["kept", "computed twice"])
@pytest.mark.parametrize("choice", [{}, {"encoding": "none", "network": "siren"}, {"encoding": "hash"}], ids=str)
def test_a_step_of_the_loop_is_a_step_of_plain_autograd(monkeypatch, choice, room):
    if not room:
        monkeypatch.setattr(fused, "_MOST_KEPT", 0)
        monkeypatch.setattr(fused, "available_bytes", lambda: 0)
    for task in (Pixels.of(waves(61, 57)), Projections.of(waves(), ANGLES), read_mri(waves())):
        network, twin = (CoordinateNetwork(Design(channels=1, width=21, features=7, **choice)) for _ in range(2))
        with using_threads(3):
            fit_network(network, task, Schedule(Budget(steps=1), 1000, optimiser="sgd"))
        task.loss(twin).backward()
        for ours, plain in zip(network.parameters(), twin.parameters(), strict=True):
            assert (ours - plain + 1000 * plain.grad).norm() < 0.01 * (1000 * plain.grad).norm()
        torch.testing.assert_close(infer(twin, task.points), twin(task.points), atol=1e-4, rtol=0)


@pytest.mark.parametrize("layers", ["relu", "siren"])
def test_rounded_products_give_nearly_the_same_gradient(layers):
    network, points = CoordinateNetwork(Design(width=128, features=32, network=layers)), grid_points((23, 17))
    network(points).sum().backward()
    exact, everything = gradients(network), slice(0, len(points))
    network.zero_grad()
    fast = fused.FusedNetwork(network, points, len(points), rounded=True)
    raw = fast.forward(everything).requires_grad_()
    fast.backward(everything, *torch.autograd.grad(network.activated(raw).sum(), raw))
    assert (gradients(network) - exact).norm() < 0.06 * exact.norm()


def test_the_search_finds_the_top_of_a_hill_from_either_side():
    for guess in (3, 20, 100):
        found, scores = search(lambda scale: -(np.log(scale / 17) ** 2), guess, 1000)
        assert found == pytest.approx(17, rel=0.01)
        assert len(scores) <= 6
    assert search(lambda scale: scale, 1, 5)[0] == 4


def test_opposite_frequencies_are_held_out_together():
    task = read_mri(waves(), acceleration=3)
    seen, unseen = task.split(task.spare(4))
    assert 0 in seen.indices
    assert not np.isin(opposites(task.shape)[unseen.indices], seen.indices).any()
    assert len(unseen.indices) / len(task.indices) == pytest.approx(0.25, abs=0.05)


def test_gaussian_features_fill_in_pixels_that_bare_coordinates_cannot():
    whole = Pixels.of(waves())
    seen, unseen = whole.split(whole.spare(2))
    scores = {}
    for encoding in ("none", "gaussian"):
        network = CoordinateNetwork(Design(channels=1, encoding=encoding, scale=3, features=32, width=32))
        fit_network(network, seen, Schedule(Budget(steps=150), 0.02, batch=512))
        scores[encoding] = unseen.score(infer(network, unseen.points))
    assert scores["gaussian"] > scores["none"] + 8
