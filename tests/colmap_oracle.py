"""pycolmap's own answers. For `call_in_child` only: it cannot share a process with PyTorch."""

import numpy as np
import pycolmap


def _rays(camera, pixels):
    rays = np.column_stack([camera.cam_from_img(np.array(pixels, float)), np.ones(len(pixels))])
    return rays / np.linalg.norm(rays, axis=1, keepdims=True)


def write_every_model(cameras, binary, text):
    """Write a model with one image for each camera, in both forms."""
    model = pycolmap.Reconstruction()
    for key, (name, params) in enumerate(cameras.items(), 1):
        model.add_camera_with_trivial_rig(
            pycolmap.Camera(camera_id=key, model=name, width=64, height=48, params=params)
        )
        pose = pycolmap.Rigid3d(pycolmap.Rotation3d(np.array([0.1 * key, 1, -0.5])), np.array([key, 2.0, 3.0]))
        model.add_image_with_trivial_frame(pycolmap.Image(name=f"{name}.png", camera_id=key, image_id=key), pose)
    model.write_binary(binary)
    model.write_text(text)
    return describe(binary)


def describe(folder):
    """The points, and for each image its position and the rays through a grid of its pixels."""
    model, images = pycolmap.Reconstruction(folder), {}
    for image in model.images.values():
        camera = image.camera
        pixels = [(u, v) for u in np.linspace(0, camera.width, 5) for v in np.linspace(0, camera.height, 5)]
        rays = _rays(camera, pixels) @ image.cam_from_world().rotation.matrix()
        images[image.name] = {"position": image.projection_center().tolist(), "pixels": pixels, "rays": rays.tolist()}
    return {"images": images, "points": [point.xyz.tolist() for point in model.points3D.values()]}
