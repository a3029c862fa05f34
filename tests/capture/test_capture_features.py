"""SIFT, the sampling of patches, and the choice of tracks."""

import numpy as np
import pytest
from PIL import Image
from scipy.ndimage import gaussian_filter, map_coordinates
from scipy.spatial import KDTree

from rayloom.base.processes import call_in_child
from rayloom.capture.sfm.features import Features
from rayloom.capture.sfm.sampling import sampled, square
from rayloom.capture.sfm.sift import sift
from rayloom.capture.sfm.tracks import skeleton


def mottle(side):
    noise = np.random.default_rng(0).normal(size=(side, side))
    return (128 + 250 * gaussian_filter(noise, 2) + 500 * gaussian_filter(noise, 6)).clip(0, 255).astype(np.uint8)


@pytest.mark.parametrize(("sigma", "sign"), [(2, 1), (3, -1), (5, 1), (9, -1)])
def test_a_blob_is_found_at_its_centre_in_any_octave(sigma, sign):
    centre, (y, x) = (61.3, 48.8), np.indices((101, 123)) + 0.5
    picture = 128 + sign * 100 * np.exp(-((x - centre[0]) ** 2 + (y - centre[1]) ** 2) / (2 * sigma**2))
    positions, _ = sift(np.rint(picture).astype(np.uint8), contrast=0.003, most=1)
    assert positions[0] == pytest.approx(centre, abs=0.05 * sigma)


@pytest.mark.parametrize(("degrees", "scale"), [(0, 0.6), (35, 1), (160, 0.8)])
def test_descriptors_survive_a_turn_a_change_of_size_and_dimmer_light(degrees, scale):
    picture, side = mottle(200), round(200 * scale)
    other = Image.fromarray(picture // 2).rotate(degrees, Image.Resampling.BICUBIC, fillcolor=64).resize((side, side))
    (before, first), (after, second) = sift(picture, 0.002, 500), sift(np.asarray(other), 0.001, 60)
    expected = (before[KDTree(first).query(second)[1]] - 100) @ (1, 1j) * scale * np.exp(-1j * np.radians(degrees))
    assert np.mean(abs((after - side / 2) @ (1, 1j) - expected) < 1) > 0.6


@pytest.mark.parametrize("shape", [(1, 1), (2, 300), (300, 3), (40, 40)])
def test_a_blank_picture_of_any_shape_has_no_features(shape):
    positions, descriptors = sift(np.full(shape, 77, np.uint8), 0.0004, 100)
    assert positions.shape == (0, 2) and descriptors.shape == (0, 128)


def test_patches_are_sampled_as_scipy_samples_them_even_beyond_the_edge():
    rng = np.random.default_rng(0)
    picture = rng.random((17, 23), np.float32)
    warps = np.concatenate([rng.normal(size=(50, 2, 2)), rng.uniform(-3, 26, (50, 2, 1))], 2)
    x, y = (warps @ square(5)).swapaxes(0, 1) - 0.5
    expected = map_coordinates(picture, [y, x], order=1, mode="nearest")
    assert sampled(picture, warps, square(5)) == pytest.approx(expected, abs=1e-4)


def test_a_skeleton_takes_long_tracks_and_keeps_every_link():
    """The first 100 features are followed through five images, and 200 others through two. A sixth shares 30 more."""
    features = [Features(np.random.default_rng(0).uniform(0, 99, (400, 2)), None, None)] * 6
    kept = {(0, 1): range(300), (1, 2): range(100), (2, 3): range(100), (3, 4): range(100), (4, 5): range(370, 400)}
    links = {pair: np.column_stack([indices, indices]) for pair, indices in kept.items()}
    thin = skeleton(features, links, 40)
    assert all(len(thin[pair]) >= 20 and np.isin(thin[pair], links[pair]).all() for pair in links)
    assert 40 <= len(thin[0, 1]) < 100 and thin[0, 1].max() < 100


@pytest.mark.parametrize(
    ("missing", "is_open"), [([(0, 59), (0, 58), (1, 59)], True), ([(0, 10), (1, 11), (2, 12)], False), ([], False)]
)
def test_a_loop_is_open_if_its_ends_disagree_but_not_for_false_links_nearby(missing, is_open):
    assert call_in_child("capture_in_child:loop_is_open", {"count": 60, "missing": missing}) == is_open


def test_guided_matching_finds_firm_patches_in_further_images_and_nothing_in_one_that_hides_them(tmp_path):
    wall, shifts = gaussian_filter(np.random.default_rng(0).normal(size=(120, 140)), 1.2), [0, 4, 9, 13]
    wall[60:] = gaussian_filter(wall, (6, 6))[60:] * 4  # So smooth that a patch would slide.
    pictures = [wall[:, shift : shift + 120] for shift in shifts[:3]] + [wall[:, :120].T]
    for index, picture in enumerate(pictures):
        Image.fromarray((128 + 100 * picture).clip(0, 255).astype(np.uint8)).save(tmp_path / f"{index}.png")
    firm, smooth = ([[x, y] for x in range(30, 100, 15) for y in rows] for rows in ((15, 30, 45), (85, 100)))
    arguments = {"files": sorted(tmp_path.iterdir()), "shifts": shifts, "pixels": firm + smooth}
    seen = call_in_child("capture_in_child:guided_observations", arguments)
    assert [len(each) for each in seen] == [25, 25, 15, 1]
    assert KDTree(np.subtract(firm, (9, 0))).query(seen[2])[0].max() < 0.1


def test_a_sliding_point_is_dispensable_only_where_firm_ones_hold_that_part_of_the_picture(tmp_path):
    wall = 128 + 100 * gaussian_filter(np.random.default_rng(0).normal(size=(120, 120)), 1.2)
    wall[45:] = 128 + 4 * (gaussian_filter(wall, 6)[45:] - 128)
    Image.fromarray(wall.clip(0, 255).astype(np.uint8)).save(tmp_path / "wall.png")
    firm, beside_them, alone = [[x, y] for x in range(35, 60, 5) for y in (33, 37)], [45, 56], [45, 100]
    arguments = {"files": [tmp_path / "wall.png"] * 2, "shifts": [0, 0], "pixels": [beside_them, alone, *firm]}
    assert call_in_child("capture_in_child:dispensable_indices", arguments) == [0]
