"""The neural tangent kernel (Jacot et al. 2018) of a coordinate network, and the convergence that it predicts.

kernel: (n, n) in float64. Entry (i, j) is the dot product of the output's gradients at points i and j, with respect to
all parameters. The network has one channel and no output activation.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rayloom.base.progress import progress_bar
from rayloom.fields.mlp import siren_bound
from rayloom.research.signals.fitting import Schedule, fitting_steps
from rayloom.research.signals.network import CoordinateNetwork, Design
from rayloom.research.signals.tasks import Pixels, grid_points
from rayloom.training.budget import Budget, Counters

_AMPLITUDE = 0.01  # Of each wave in the target. The theory holds while the weights barely move.
_LOOKS = 60


@torch.no_grad()
def analytic_kernel(network: CoordinateNetwork, points: Tensor) -> Tensor:
    """The kernel that networks of this design and these frequencies approach as they widen. Not for the hash grid.

    Layer by layer: `gram` holds the dot products of its inputs, `slopes` the same of their derivatives with respect to
    what was activated, and `kernel` the tangent kernel of one of its units before its activation.
    """
    design = network.design
    features = network.encode(points).double()
    siren, width, inputs = design.network == "siren", design.width, features.shape[1]
    gram = features @ features.T
    kernel = gram + 1
    if siren:  # Its first weights are uniform, and its first biases give every phase.
        first_omega = design.scale if design.encoding == "none" else design.omega
        gaps = (row - features for row in features)
        gram = slopes = width / 2 * torch.stack([(first_omega / inputs / math.pi * gap).sinc().prod(1) for gap in gaps])
        kernel = first_omega**2 * kernel
    else:
        gram, slopes = width * _relu_moments(2 / (inputs + width) * (gram + (design.encoding == "none")))
    for layer in range(1, design.depth + 1):
        last = layer == design.depth
        variance = siren_bound(width, design.omega) ** 2 / 3 if siren else 2 / (width + (1 if last else width))
        gain = design.omega**2 if siren and not last else 1
        kernel = gain * (gram + 1 + variance * slopes * kernel)
        gram, slopes = width * (_sine_moments if siren else _relu_moments)(gain * variance * gram)
    return kernel


def _relu_moments(covariance: Tensor) -> Tensor:
    """E[relu(u) relu(v)] and E[relu'(u) relu'(v)] of a Gaussian pair (Cho and Saul 2009)."""
    deviations = torch.outer(*[covariance.diagonal().sqrt()] * 2)
    angle = (covariance / deviations).clamp(-1, 1).arccos()  # Rounding takes the diagonal past 1.
    return torch.stack([deviations * (angle.sin() + (math.pi - angle) * angle.cos()), math.pi - angle]) / (2 * math.pi)


def _sine_moments(covariance: Tensor) -> Tensor:
    """E[sin u sin v] and E[cos u cos v] of a Gaussian pair."""
    mean_variance = (covariance.diagonal()[:, None] + covariance.diagonal()) / 2
    together, apart = (covariance - mean_variance).exp(), (-covariance - mean_variance).exp()
    return torch.stack([together - apart, together + apart]) / 2


@torch.enable_grad()
def empirical_kernel(network: CoordinateNetwork, points: Tensor) -> Tensor:
    """The kernel of this very network, at its present weights."""
    if network.design.encoding == "hash":
        rows = (torch.autograd.grad(network(point[None]), list(network.parameters())) for point in points)
        jacobian = torch.stack([torch.cat([part.flatten() for part in row]) for row in rows]).double()
        return jacobian @ jacobian.T
    # A layer's gradient at one point is an outer product, so the far larger Jacobian is never needed.
    inputs, outputs = [], []

    def note(_: nn.Module, given: tuple[Tensor], result: Tensor) -> Tensor:
        inputs.append(given[0].detach().double())
        outputs.append(result)
        return result.clone()  # The activation works in place.

    hooks = [layer.register_forward_hook(note) for layer in network.modules() if isinstance(layer, nn.Linear)]
    total = network(points).sum()
    for hook in hooks:
        hook.remove()
    gradients = (gradient.double() for gradient in torch.autograd.grad(total, outputs))
    return torch.stack([(a @ a.T + 1) * (b @ b.T) for a, b in zip(inputs, gradients, strict=True)]).sum(0)


def spectrum(kernel: Tensor) -> Tensor:
    """How strongly the kernel answers a wave of 0, 1, 2... cycles over evenly spaced points."""
    return torch.fft.ifft(torch.fft.fft(kernel, dim=0), dim=1).diagonal().real[: len(kernel) // 2 + 1]


def bandwidth(kernel: Tensor) -> float:
    """The cycles below which half of the spectrum lies, leaving out the constant."""
    sums = np.cumsum([0, *spectrum(kernel)[1:].tolist()])
    return float(np.interp(sums[-1] / 2, sums, np.arange(len(sums)) + 0.5))


def predicted_residuals(kernel: Tensor, target: Tensor, rate: float, steps: Tensor) -> Tensor:
    """(steps, n): what gradient descent on the mean squared error leaves of `target`, if the kernel stays as it is."""
    values, vectors = torch.linalg.eigh(kernel)
    shrinking = (1 - 2 * rate * values / len(target)) ** steps[:, None]
    return (shrinking * (target @ vectors)) @ vectors.T


@dataclass(frozen=True, eq=False)
class Study:
    """A network's kernels on a line, and how it learns a sum of waves. All arrays are NumPy's."""

    design: Design
    kernels: dict[str, np.ndarray]  # "empirical", and "analytic" unless the encoding is the hash grid.
    spectra: dict[str, np.ndarray]
    learning_rate: float
    cycles: np.ndarray  # Of the target's waves.
    steps: np.ndarray
    residuals: dict[str, np.ndarray]  # (steps, points): "measured", and what each kernel predicts.

    def losses(self, source: str) -> np.ndarray:
        return np.square(self.residuals[source]).mean(1)

    def amplitudes(self, source: str) -> np.ndarray:
        """(steps, cycles): the share of each wave that is still to be learnt."""
        amplitudes = abs(np.fft.rfft(self.residuals[source]))[:, self.cycles]
        return amplitudes / amplitudes[0]

    def facts(self) -> dict[str, Any]:
        design, facts = self.design, self.design.model_dump(include={"encoding", "network", "width", "depth"})
        facts |= {"scale": design.scale if design.has_scale else None, "learning_rate": self.learning_rate}
        for name, kernel in self.kernels.items():
            facts[f"{name}_bandwidth"] = bandwidth(torch.from_numpy(kernel))
            facts[f"{name}_loss_error"] = float(abs(self.losses(name) / self.losses("measured") - 1).max())
        if "analytic" in self.kernels:
            analytic, empirical = self.kernels["analytic"], self.kernels["empirical"]
            facts["kernel_difference"] = float(np.linalg.norm(empirical - analytic) / np.linalg.norm(analytic))
        return facts


def study(design: Design, count: int, steps: int, seed: int) -> Study:
    network, points = CoordinateNetwork(design, seed), grid_points([count])
    kernels = {} if design.encoding == "hash" else {"analytic": analytic_kernel(network, points)}
    kernels["empirical"] = empirical_kernel(network, points)
    # Half the rate at which descent would diverge.
    rate = count / (2 * max(float(torch.linalg.eigvalsh(kernel)[-1]) for kernel in kernels.values()))
    cycles = 2 ** np.arange((count // 4).bit_length())
    phases = np.random.default_rng(seed).random(len(cycles))
    target = torch.from_numpy(_AMPLITUDE * np.sin(2 * np.pi * (points.numpy() * cycles + phases)).sum(1))
    looks = np.unique([0, *np.geomspace(1, steps, _LOOKS).round().astype(int)])
    residuals = {
        name: predicted_residuals(kernel, target, rate, torch.tensor(looks)) for name, kernel in kernels.items()
    }
    residuals["measured"] = _measured_residuals(network, points, target, rate, looks)
    return Study(
        design=design,
        kernels={name: kernel.numpy() for name, kernel in kernels.items()},
        spectra={name: spectrum(kernel).numpy() for name, kernel in kernels.items()},
        learning_rate=rate,
        cycles=cycles,
        steps=looks,
        residuals={name: values.numpy() for name, values in residuals.items()},
    )


@torch.no_grad()
def _measured_residuals(
    network: CoordinateNetwork, points: Tensor, target: Tensor, rate: float, looks: np.ndarray
) -> Tensor:
    """The network learns `target` on top of what it gave at first, which the theory takes as 0."""
    task = Pixels(shape=(len(points),), points=points, measurements=network(points) + target.float()[:, None])
    schedule = Schedule(Budget(steps=int(looks[-1])), rate, len(points), optimiser="sgd")
    residuals, counters = [target], Counters()
    with progress_bar("Descending") as report:
        for step in fitting_steps(network, task, schedule, counters):
            report(step.progress)
            if counters.steps in looks:
                residuals.append((task.measurements - network(points))[:, 0].double())
    return torch.stack(residuals)
