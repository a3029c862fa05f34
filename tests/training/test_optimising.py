"""The one loop, on a problem that has no rays."""

import math

import pytest
import torch

from rayloom.training.budget import Budget, Counters
from rayloom.training.optimiser import Optimiser
from rayloom.training.optimising import DivergedError, minimise, optimise


def noisy_bowl():
    point = torch.nn.ParameterList([torch.zeros(2)])

    def backward(moment):
        target = torch.tensor([1.0, -2.0]) + 0.01 * moment.rng.normal()
        (loss := (point[0] - target).square().sum()).backward()
        return loss.item()

    return point[0], (backward, Optimiser(point), lambda _, moment: 0.2 * (1 - moment.progress))


def test_it_finds_the_minimum_and_a_stop_on_the_way_changes_nothing():
    (whole, problem), (stopped, same), counters = noisy_bowl(), noisy_bowl(), Counters()
    assert minimise(*problem, 200) < 0.01
    assert whole.tolist() == pytest.approx([1, -2], abs=0.02)
    next(step for step in optimise(*same, Budget(steps=200), counters) if step.progress > 0.3)
    assert len(list(optimise(*same, Budget(steps=200), counters))) == 139
    assert torch.equal(stopped, whole)


def test_a_step_whose_error_is_not_finite_is_not_taken():
    point, (backward, *rest) = noisy_bowl()
    with pytest.raises(DivergedError, match="step 0"):
        minimise(lambda moment: backward(moment) * math.nan, *rest, 5)
    assert not point.any()
