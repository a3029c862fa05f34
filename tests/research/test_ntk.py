"""The neural tangent kernel: what Fourier features do to it, and what it predicts."""

import numpy as np
import pytest
import torch
from comparing import files_in

import rayloom
from rayloom.research.signals.network import CoordinateNetwork, Design
from rayloom.research.signals.tangents import analytic_kernel, bandwidth, empirical_kernel
from rayloom.research.signals.tasks import grid_points

LINE = grid_points([64])


def network(seed=0, **choices):
    return CoordinateNetwork(Design(extent=(1,), channels=1, output="linear", **choices), seed)


def drift(kernel):
    """How much the kernel changes when both points move by a quarter of the line, as a share of its range."""
    shift = len(kernel) // 4
    return float((kernel[shift:, shift:] - kernel[:-shift, :-shift]).abs().max() / (kernel.max() - kernel.min()))


def test_the_mapping_makes_the_kernel_stationary():
    for encoding in ("basic", "positional", "gaussian"):
        assert drift(analytic_kernel(network(encoding=encoding), LINE)) < 1e-3
    assert drift(analytic_kernel(network(encoding="none"), LINE)) > 0.2


def test_the_mapping_makes_real_networks_kernels_stationary_too():
    def mean_kernel(encoding):
        return sum(empirical_kernel(network(seed, encoding=encoding, width=256, depth=2), LINE) for seed in range(12))

    assert drift(mean_kernel("basic")) < 0.2 < 0.3 < drift(mean_kernel("none"))


def test_the_bandwidth_follows_the_scale():
    points = grid_points([512])
    widths = [bandwidth(analytic_kernel(network(scale=scale, features=512), points)) for scale in (4, 8, 16)]
    assert np.divide(widths[1:], widths[:-1]) == pytest.approx([2, 2], rel=0.15)


@pytest.mark.parametrize("choice", [{}, {"encoding": "hash"}, {"encoding": "none", "network": "siren"}], ids=str)
def test_the_empirical_kernel_is_the_gram_matrix_of_the_gradients(choice):
    small, points = network(width=8, features=4, **choice), LINE[::8]
    rows = [torch.autograd.grad(value, list(small.parameters()), retain_graph=True) for value in small(points)]
    jacobian = torch.stack([torch.cat([part.flatten() for part in row]) for row in rows]).double()
    torch.testing.assert_close(empirical_kernel(small, points), jacobian @ jacobian.T, rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("layers", ["relu", "siren"])
@pytest.mark.parametrize("encoding", ["none", "positional"])
def test_wide_networks_have_the_analytic_kernel_on_average(encoding, layers):
    networks = [network(seed, encoding=encoding, network=layers, width=384, depth=2) for seed in range(12)]
    mean, analytic = sum(empirical_kernel(each, LINE) for each in networks) / 12, analytic_kernel(networks[0], LINE)
    assert (mean - analytic).norm() < 0.1 * analytic.norm()


def test_a_wide_networks_loss_follows_the_prediction():
    study = rayloom.ntk(width=2048, depth=1, scale=4, features=64, points=64, steps=120)
    measured = study.losses("measured")
    assert measured[-1] < measured[0] / 5
    for kernel in ("analytic", "empirical"):
        assert study.losses(kernel) == pytest.approx(measured, rel=0.1)
        assert study.amplitudes(kernel) == pytest.approx(study.amplitudes("measured"), abs=0.05)
    assert study.amplitudes("measured")[-1, -1] > 3 * study.amplitudes("measured")[-1, 0]  # High frequencies wait.


def test_the_command_plots_and_keeps_the_numbers(command, tmp_path):
    code, facts, _ = command("ntk", "--out", tmp_path, "--width", 64, "--points", 16, "--steps", 5, "--json")
    assert (code, facts["encoding"]) == (0, "gaussian")
    assert set(files_in(tmp_path)) == {"kernel.png", "spectrum.png", "convergence.png", "ntk.npz"}
    assert np.load(tmp_path / "ntk.npz")["analytic_kernel"].shape == (16, 16)
    assert command("ntk", "--out", tmp_path)[0] == 2
