"""3D Gaussian splatting in plain PyTorch, every Gaussian against every pixel: the oracle of the kernels."""

import numpy as np
import torch
from torch.nn import functional

from rayloom.geometry.cameras import DISTORTION_TERMS
from rayloom.geometry.harmonics import harmonics


def skew(vectors):
    return torch.linalg.cross(
        torch.eye(3, dtype=vectors.dtype).expand(*vectors.shape[:-1], 3, 3), vectors[..., None, :]
    )


def rotation_matrices(quaternions):
    w, cross = quaternions[:, :1, None], skew(quaternions[:, 1:])
    return torch.eye(3) + 2 * w * cross + 2 * cross @ cross


def image_positions(local, camera):
    """u, v and depth, by the lens model that `Camera` documents."""
    if camera.projection == "fisheye":
        off_axis, depth = local[:, :2].norm(dim=1), local.norm(dim=1)
        x, y = local[:, :2].T * torch.atan2(off_axis, local[:, 2]) / off_axis
    else:
        (x, y), depth = local[:, :2].T / local[:, 2], local[:, 2]
    t, rr = (
        dict.fromkeys(DISTORTION_TERMS, 0) | dict(zip(DISTORTION_TERMS, camera.distortion, strict=False)),
        x * x + y * y,
    )
    radial = 1 + t["k1"] * rr + t["k2"] * rr**2 + t["k3"] * rr**3 + t["k4"] * rr**4
    u = x * radial + 2 * t["p1"] * x * y + t["p2"] * (rr + 2 * x * x)
    v = y * radial + 2 * t["p2"] * x * y + t["p1"] * (rr + 2 * y * y)
    return torch.stack([camera.fx * u + camera.cx, camera.fy * v + camera.cy, depth], 1)


def rasterise(table, camera, turns=None, twist=None, dilation=0.3):
    """Premultiplied colour, alpha and disparity. `turns` are about the Gaussians' axes; `twist` moves the camera."""
    means, scales, opacity = table[:, :3], table[:, 3:6].exp(), table[:, 6].sigmoid()
    axes, pose = rotation_matrices(table[:, 7:11]), torch.tensor(camera.world_from_camera)
    if turns is not None:
        axes = axes @ torch.matrix_exp(skew(turns))
    if twist is not None:
        pose = torch.matrix_exp(functional.pad(torch.cat([skew(twist[:3]), twist[3:, None]], 1), (0, 0, 0, 1))) @ pose
    local = (means - pose[:3, 3]) @ pose[:3, :3]
    local = local if local.requires_grad else local.requires_grad_()
    centres = image_positions(local, camera)
    slopes = [torch.autograd.grad(part.sum(), local, create_graph=True)[0] for part in centres.T]
    factor = torch.stack(slopes, 1) @ pose[:3, :3].T @ axes * scales[:, None]
    covariance = factor @ factor.mT
    conic = (covariance[:, :2, :2] + dilation * torch.eye(2)).inverse()

    basis = torch.stack(harmonics(*functional.normalize(means - pose[:3, 3]).detach().T), 1)
    colours = 0.5 + (basis[:, None] @ table[:, 11:].view(-1, 16, 3))[:, 0]
    colours = colours + (colours.relu() - colours).detach()
    pixels = torch.tensor(np.indices((camera.height, camera.width))[::-1].reshape(2, -1).T + 0.5)
    offsets = pixels - centres[:, None, :2]
    alpha = opacity[:, None] * (-0.5 * (offsets @ conic * offsets).sum(2)).exp()
    depth = centres[:, 2:]
    disparity = 1 / depth - (offsets @ conic @ covariance[:, :2, 2:])[..., 0] / depth**2
    order = centres[:, 2].argsort()
    alpha = (alpha * (alpha > 2**-8))[order]
    weights = alpha * functional.pad((1 - alpha).cumprod(0), (0, 0, 1, -1), value=1)
    results = weights.T @ colours[order], weights.sum(0), (weights * disparity[order]).sum(0)
    return [part.view(camera.height, camera.width, -1).squeeze(2) for part in results]


def photo_loss(made, truth, valid, huber, structure):
    """A Huber loss, plus SSIM's term for contrast and structure in each tile of 8x8 pixels."""
    loss = (functional.huber_loss(made, truth, reduction="none", delta=huber) / huber)[valid].sum()
    for top, left in np.ndindex(-(-len(made) // 8), -(-made.shape[1] // 8)):
        tile = np.s_[8 * top : 8 * top + 8, 8 * left : 8 * left + 8]
        if count := valid[tile].sum():
            ours, theirs = made[tile][valid[tile]], truth[tile][valid[tile]]
            variances = [part.var(0, correction=0) for part in (ours - theirs, ours, theirs)]
            loss = loss + structure * count / 2 * (variances[0] / (variances[1] + variances[2] + 0.03**2)).sum()
    return loss
