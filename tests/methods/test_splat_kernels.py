"""The rasteriser's pictures and gradients equal those of plain PyTorch."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from plain_rasteriser import photo_loss, rasterise
from scipy.spatial.transform import Rotation

from rayloom.base.memory import aligned_zeros
from rayloom.base.threads import using_threads
from rayloom.geometry.cameras import Camera, look_at
from rayloom.geometry.harmonics import harmonics
from rayloom.geometry.lenses import pack_lenses
from rayloom.geometry.space import Space, similarity
from rayloom.kernels.pixels import MASKED
from rayloom.methods.splats import gaussians
from rayloom.methods.splats.densification import densified
from rayloom.methods.splats.kernels import descent, learning
from rayloom.methods.splats.method import Splats
from rayloom.methods.splats.rasteriser import Rasteriser
from rayloom.rendering.frames import camera_rays, render_frame, render_rgb
from rayloom.training.metrics import psnr
from rayloom.training.splats.loop import strided

PINHOLE = Camera(look_at((2.5, 0.4, 0.8), (0, 0, 0)), 45, 35, 50, 52, 21.3, 18.1)
CAMERAS = {
    "pinhole": PINHOLE,
    "distorted": replace(PINHOLE, distortion=(-0.1, 0.02, 0, 0, 0.01, -0.005)),
    "fisheye": replace(PINHOLE, projection="fisheye", distortion=(0.03,)),
}
BACKGROUND = 0.2, 0.5, 0.9


def random_table(count=150, size=0.05, opacity=0.5, seed=0):
    rng = np.random.default_rng(seed)
    means, scales = rng.uniform(-0.7, 0.7, (count, 3)), size * np.exp(rng.normal(0, 0.5, (count, 3)))
    opacities = opacity * rng.uniform(0.2, 1, count)
    table = gaussians.new_table(means, scales, rng.random((count, 3)), opacities, Rotation.random(count, rng))
    table[:, 14:] = rng.normal(0, 0.1, (count, 45))
    return table


def splats_of(table, focal=51):
    space = replace(Space.around((0, 0, 0), (1, 1, 1), 0.01), background=BACKGROUND)
    method = Splats(space, Splats.Settings(negligible=0))
    method.take(table, focal, near=0.1)
    return method


def as_bytes(colour, alpha):
    return ((colour + (1 - alpha[..., None]) * torch.tensor(BACKGROUND)).clamp(0, 1) * 255).detach().numpy()


@pytest.mark.parametrize("lens", CAMERAS)
def test_pictures_equal_the_plain_ones(lens):
    table, camera = random_table(), CAMERAS[lens]
    frame = render_frame(method := splats_of(table, focal=(50 * 52) ** 0.5), camera)
    assert abs(render_rgb(method, camera).astype(int) - frame.rgb).max() <= 1
    colour, alpha, disparity = rasterise(torch.tensor(table).double(), camera)
    assert alpha.max() > 0.8
    assert abs(frame.rgb - as_bytes(colour, alpha)).max() < 1.6  # Rounding, and an alpha on the edge of the cut-off.
    assert np.allclose(frame.alpha, alpha.detach(), atol=0.005)
    cosines = camera_rays(camera.posed(np.eye(4)), np.eye(4)).directions[:, 2].view(35, 45) if lens == "fisheye" else 1
    assert np.allclose(frame.disparity, (disparity / cosines).detach(), atol=0.003)


def test_no_gaussian_is_dropped_however_many_share_a_tile():
    table = random_table(70_000)
    table[:, :3] *= 1e-3
    table[:, 3:7] = -9, -9, -9, -3
    table[-1, :7] = *(-0.1 * PINHOLE.position), -0.5, -0.5, -0.5, 3  # A wide one behind all those tiny ones.
    alone, crowded = (render_frame(splats_of(part), PINHOLE).alpha for part in (table[-1:], table))
    assert alone[16, 17] > 0.5
    assert crowded[16, 17] == pytest.approx(alone[16, 17])


def learnt(table, camera, photo, response, stride=1, left=0, top=0, threads=2):
    """One step that moves only the harmonics. Returns the gradients, the picture's sums, the wrench and that move."""
    method, rasteriser, lens = splats_of(table), Rasteriser(), strided(pack_lenses([camera]), stride, left, top)
    chunks, state = method.chunks.numpy(), aligned_zeros(len(method.chunks), descent.STATE_ROWS, 16)
    shading = method.shading(BACKGROUND)._replace(response=response)
    target = learning.Target(photo.view(np.uint32)[..., 0], left, top, stride, shading)
    rates = descent.Rates(*np.float32([0, 0, 0, 0, 0, 1, 0, 0, 50, -20, 20]))
    with using_threads(threads):
        rasteriser.project(chunks, lens, method.viewport(lens))
        sums = rasteriser.learn(target, method.loss_at(0, 1))
        wrench = rasteriser.descend(state, rates, posed=True)
    assert np.isfinite(chunks).all()  # Also in the lanes that only fill up the last chunk.
    gradients = gaussians.columns(state)[: len(table), : descent.SQUARE] / (1 - descent.BETA_1)
    return gradients, sums, wrench, gaussians.table_of(chunks)[:, 14:] - table[:, 14:]


def random_photo(camera):
    rng = np.random.default_rng(1)
    photo = rng.integers(256, size=(camera.height, camera.width, 4), dtype=np.uint8)
    photo[..., 3] = photo[..., 3].clip(1)
    photo[:10, :10], photo[20:, 30:] = 0, MASKED
    return photo, (np.eye(3, 4, 1) + rng.normal(0, 0.1, (3, 4))).astype(np.float32)


@pytest.mark.parametrize(("lens", "stride"), [("pinhole", 1), ("pinhole", 2), ("distorted", 1), ("fisheye", 1)])
def test_all_gradients_equal_autograds(lens, stride):
    table, camera = random_table(opacity=0.35), CAMERAS[lens]
    (photo, response), corner = random_photo(camera), (stride - 1, 0)
    gradients, sums, wrench, moves = learnt(table, camera, photo, response, stride, *corner)

    leaves = [
        torch.tensor(array).double().requires_grad_() for array in (table, np.zeros((150, 3)), np.zeros(6), response)
    ]
    colour, alpha, _ = rasterise(leaves[0], camera, *leaves[1:3], dilation=0.3 * 50 * 52 / 51**2)
    rgba, behind = torch.tensor(photo / 255), torch.tensor(BACKGROUND)
    made = torch.cat([alpha[..., None], colour], 2) @ leaves[3].T + (1 - alpha[..., None]) * behind
    truth, valid = rgba[..., :3] * rgba[..., 3:] + (1 - rgba[..., 3:]) * behind, torch.tensor((photo != MASKED).any(2))
    made, truth, valid = (part[corner[1] :: stride, corner[0] :: stride] for part in (made, truth, valid))
    photo_loss(made, truth, valid, Splats.Settings.huber, Splats.Settings.structure).backward()
    d_table, d_turns, d_twist, d_response = (leaf.grad.numpy() for leaf in leaves)

    def assert_close(ours, theirs, share=0.005):
        assert np.linalg.norm(ours - theirs) < share * np.linalg.norm(theirs)

    curved = 0.005 if lens == "pinhole" else 0.03  # The kernel leaves out a lens's curvature.
    assert_close(gaussians.rotations_of(table).apply(gradients[:, :3]), d_table[:, :3], curved)
    assert_close(gradients[:, 3:6], d_table[:, 3:6])
    assert_close(gradients[:, 6], d_table[:, 6])
    assert_close(gradients[:, 7:10], d_turns)
    assert_close(gradients[:, 10:] * harmonics(0, 0, 1)[0], d_table[:, 11:14])
    assert_close(wrench, d_twist, 2 * curved)
    assert_close(sums[: learning.PHOTO_SUM], d_response.ravel())
    assert sums[learning.SQUARES] == pytest.approx(float((made - truth)[valid].square().sum().detach()), rel=1e-3)
    assert sums[learning.COUNT] == valid.sum()
    seen = gradients[:, 10:].any(1)
    assert_close(
        moves[seen], -d_table[seen, 14:] / np.sqrt(np.square(gradients[seen, 10:]).mean(1, keepdims=True)), 0.01
    )


def test_a_step_is_the_same_on_any_number_of_threads():
    table, camera = random_table(40_000, size=0.004), PINHOLE.resized(225, 175)
    photo, response = random_photo(camera)
    one, many = (learnt(table, camera, photo, response, threads=threads) for threads in (1, 16))
    assert np.abs(one[0]).sum() > 0
    assert np.array_equal(one[0], many[0])


@pytest.mark.parametrize("lens", CAMERAS)
def test_rays_show_what_the_camera_does(lens):
    method, camera = splats_of(random_table(60, size=0.04), 102), CAMERAS[lens].resized(90, 70)
    frame, rays = render_frame(method, camera), camera_rays(camera, np.eye(4))
    colour, alpha, disparity = method.render_rays(rays)
    assert psnr(as_bytes(colour, alpha).round().astype(np.uint8).reshape(70, 90, 3), frame.rgb) > 40
    depths = (alpha / disparity * (rays.directions @ torch.tensor(camera.forward).float())).view(70, 90).numpy()
    assert np.median(abs(depths - frame.depth)[frame.alpha > 0.3]) < 0.005


def test_rays_may_go_any_way_from_anywhere_and_keep_to_their_windows():
    ways = np.random.default_rng(0).normal(size=(3000, 3))
    ways /= np.linalg.norm(ways, axis=1, keepdims=True)
    shells = [
        gaussians.new_table(
            radius * ways, np.full((3000, 3), 0.06 * radius), np.tile(colour, (3000, 1)), 0.9, Rotation.identity(3000)
        )
        for radius, colour in ((1, (1, 0, 0)), (2, (0, 1, 0)))
    ]
    method, rays = splats_of(np.vstack(shells)), camera_rays(PINHOLE, np.eye(4)).pick(slice(0, 500))
    origins = torch.tensor(np.where(np.arange(500)[:, None] % 2, 0, 0.02)).float().expand(500, 3).contiguous()
    rays = rays._replace(origins=origins, directions=torch.tensor(ways[:500]).float())
    for window, colour, distance in (
        ((0, 9), (1, 0, 0), 1),
        ((1.5, 9), (0, 1, 0), 2),
        ((0, 0.5), (0, 0, 0), None),
        ((3, 2), (0, 0, 0), None),
    ):
        rendered = method.render_rays(rays._replace(windows=torch.tensor(window).float().expand(500, 2)))
        assert np.allclose(rendered.rgb.mean(0), colour, atol=0.02)
        assert distance is None or np.allclose(rendered.alpha / rendered.disparity, distance, rtol=0.06)


@pytest.mark.parametrize("factor", [0.25, 3])
def test_another_size_is_neither_thinner_nor_thicker(factor):
    method = splats_of(random_table(400, size=0.004, opacity=0.9), 204)
    own, other = (render_frame(method, PINHOLE.downscaled(1 / (4 * size))).alpha.mean() for size in (1, factor))
    assert other == pytest.approx(own, rel=0.1)


def test_moved_gaussians_look_the_same_from_a_moved_camera():
    table, change = random_table(), similarity(3, (1, -2, 0.5), Rotation.from_rotvec((0.5, 1, -2)).as_matrix())
    before, after = (
        render_frame(splats_of(table), PINHOLE),
        render_frame(splats_of(gaussians.moved(table, change)), PINHOLE.moved(change)),
    )
    assert psnr(before.rgb, after.rgb) > 55


def test_densifying_drops_the_useless_splits_the_needy_and_keeps_the_picture():
    table = random_table(300)
    table[200:213, 6] = -3.9
    table[:20, 6], table[20:30, 3], table[30:40, 3:6] = -6, -4, -2
    method, state = splats_of(table), np.zeros((300, descent.STATE_ROWS), np.float32)
    state[:, descent.SUM_WEIGHT :] = state[:, descent.SQUARE + 6] = 2
    state[20:40, descent.SUM_WEIGHT] = 0
    state[100:163, descent.SUM_ERROR] = 9
    after = gaussians.table_of(densified(method.chunks.numpy(), gaussians.chunked(state), 320, 0.1)[0])
    untouched = np.isin(table[:, 0], after[:, 0])
    assert len(after) == 320
    assert np.array_equal(np.flatnonzero(~untouched), [*range(30), *range(100, 163), *range(200, 213)])
    assert psnr(*(render_frame(splats_of(part), PINHOLE).rgb for part in (table[30:], after))) > 35
