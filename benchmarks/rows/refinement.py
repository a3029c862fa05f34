"""`--refine-poses`: how far off poses may be, and what refining them costs."""

from dataclasses import replace

import numpy as np


def shaken(scene, degrees, units, seed=0):
    """Each training camera turned by so many degrees and moved by so many units, in random directions."""
    from scipy.spatial.transform import Rotation

    rng, views = np.random.default_rng(seed), []
    for view in scene.train:
        axis, way = (vector / np.linalg.norm(vector) for vector in rng.normal(size=(2, 3)))
        pose = view.camera.world_from_camera.copy()
        pose[:3, :3] = pose[:3, :3] @ Rotation.from_rotvec(degrees * axis, degrees=True).as_matrix()
        pose[:3, 3] += units * way
        views.append(view.posed(pose))
    return replace(scene, train=views)


def barf_noise(scene, seed=0):
    """A normal twist of deviation 0.15 for each training camera, on the world's side, as in BARF's code."""
    import torch

    from rayloom.fields.twists import exponential

    motions = exponential(torch.from_numpy(np.random.default_rng(seed).normal(0, 0.15, (len(scene.train), 6)))).numpy()
    pairs = zip(scene.train, motions, strict=True)
    return replace(scene, train=[view.posed(motion @ view.camera.world_from_camera) for view, motion in pairs])


def unposed(scene):
    train, test = ([view.posed(np.eye(4)) for view in views] for views in (scene.train, scene.test))
    return replace(scene, train=train, test=test, points=None)
