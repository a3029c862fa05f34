"""The SE(3) exponential and the coarse-to-fine window."""

import pytest
import torch
from torch.testing import assert_close

from rayloom.fields.twists import exponential, screwed
from rayloom.fields.window import window


@pytest.mark.parametrize("size", [0, 1e-4, 0.18, 2])
def test_a_twist_moves_points_as_its_matrix_exponential_does(size):
    generator = torch.Generator().manual_seed(0)
    twists, points = size * torch.randn(50, 6, generator=generator), torch.randn(50, 3, generator=generator)
    generators = torch.zeros(50, 4, 4, dtype=torch.float64)
    generators[:, :3, :3] = torch.linalg.cross(torch.eye(3)[None], twists[:, None, :3])
    generators[:, :3, 3] = twists[:, 3:]
    truth = torch.linalg.matrix_exp(generators).float()
    assert_close(exponential(twists), truth)
    assert_close(screwed(twists, points), (truth[:, :3, :3] @ points[..., None])[..., 0] + truth[:, :3, 3])


def test_twists_have_second_derivatives_where_they_start():
    twists = torch.zeros(2, 6, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(exponential, twists)


def test_the_window_opens_one_band_after_another():
    assert_close(window(-1, 4), torch.zeros(4))
    assert_close(window(2.5 / 4, 4), torch.tensor([1, 1, 0.5, 0]))
    assert_close(window(1, 4), torch.ones(4))
