"""The places round which a new field is thickened."""

import numpy as np
import pytest
from scipy.spatial import KDTree

from rayloom.training.head_start import spread_over_surfaces


def test_a_blank_wall_is_filled_between_its_few_points_and_a_poster_on_it_counts_by_its_area():
    rng = np.random.default_rng(0)
    wall, poster = rng.random((200, 2)), rng.uniform(0.4, 0.5, (5000, 2))
    places = spread_over_surfaces(np.pad(np.vstack([wall, poster]), ((0, 0), (0, 1)), constant_values=0.505))
    assert places[:, 2] == pytest.approx(0.505)
    assert np.quantile(KDTree(places[:, :2]).query(rng.uniform(0.1, 0.9, (500, 2)))[0], 0.99) < 0.02
    assert (abs(places[:, :2] - 0.45) < 0.05).all(1).mean() < 0.03


def test_the_air_between_two_surfaces_stays_empty():
    points = np.random.default_rng(0).random((600, 3))
    points[:, 2] = points[:, 2].round()
    assert abs(spread_over_surfaces(points)[:, 2] - 0.5) == pytest.approx(0.5)


def test_a_single_point_stays_where_it_is():
    assert spread_over_surfaces(np.full((1, 3), 0.255)) == pytest.approx(np.full((1, 3), 0.255))
