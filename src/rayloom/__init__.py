"""Neural radiance fields that train in a minute on a CPU.

Names are imported on first use, so that `import rayloom` does not wait for PyTorch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rayloom.api.baking import bake as bake
    from rayloom.api.demo import demo as demo
    from rayloom.api.describing import info as info
    from rayloom.api.editing import edit as edit
    from rayloom.api.fitting import fit as fit
    from rayloom.api.fitting import load_fit as load_fit
    from rayloom.api.fitting import sample as sample
    from rayloom.api.importing import import_nerf as import_nerf
    from rayloom.api.making import make as make
    from rayloom.api.meshing import mesh as mesh
    from rayloom.api.models import load as load
    from rayloom.api.priors import fit_prior as fit_prior
    from rayloom.api.priors import generate_class as generate_class
    from rayloom.api.priors import load_prior as load_prior
    from rayloom.api.priors import train_prior as train_prior
    from rayloom.api.refining import export_poses as export_poses
    from rayloom.api.rendering import render as render
    from rayloom.api.rendering import render_view as render_view
    from rayloom.api.scoring import evaluate as evaluate
    from rayloom.api.tangents import ntk as ntk
    from rayloom.api.training import train as train
    from rayloom.api.viewing import view as view
    from rayloom.base.errors import RayloomError as RayloomError
    from rayloom.capture.estimate import estimate_poses as estimate_poses
    from rayloom.geometry.cameras import Camera as Camera
    from rayloom.geometry.space import Space as Space
    from rayloom.methods.base import Batch as Batch
    from rayloom.methods.base import Method as Method
    from rayloom.methods.base import Moment as Moment
    from rayloom.rendering.model import Model as Model
    from rayloom.rendering.rays import Rays as Rays
    from rayloom.scenes.demo import demo_scene as demo_scene
    from rayloom.scenes.readers import load_scene as load_scene
    from rayloom.scenes.scene import Scene as Scene
    from rayloom.scenes.scene import View as View

_HOMES = {
    "make": "api.making",
    "load_scene": "scenes.readers",
    "estimate_poses": "capture.estimate",
    "export_poses": "api.refining",
    "train": "api.training",
    "import_nerf": "api.importing",
    "load": "api.models",
    "evaluate": "api.scoring",
    "render": "api.rendering",
    "render_view": "api.rendering",
    "bake": "api.baking",
    "mesh": "api.meshing",
    "edit": "api.editing",
    "view": "api.viewing",
    **dict.fromkeys(["fit", "load_fit", "sample"], "api.fitting"),
    "ntk": "api.tangents",
    **dict.fromkeys(["train_prior", "fit_prior", "load_prior", "generate_class"], "api.priors"),
    "info": "api.describing",
    "demo": "api.demo",
    "demo_scene": "scenes.demo",
    "Camera": "geometry.cameras",
    "View": "scenes.scene",
    "Scene": "scenes.scene",
    "Model": "rendering.model",
    **dict.fromkeys(["Method", "Batch", "Moment"], "methods.base"),
    "Space": "geometry.space",
    "Rays": "rendering.rays",
    "RayloomError": "base.errors",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'rayloom' has no attribute {name!r}")
    return getattr(import_module(f"rayloom.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
