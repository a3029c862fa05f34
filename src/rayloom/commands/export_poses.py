from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from rayloom.base.errors import RayloomError
from rayloom.base.files import Place
from rayloom.base.store import output_folder
from rayloom.commands.options import Device, Force, OwnMethod, Threads
from rayloom.devices.computing import computing
from rayloom.geometry.space import transformed
from rayloom.models.inputs import inputs_of, scene_of
from rayloom.models.opening import as_model
from rayloom.rendering.model import Model
from rayloom.rendering.parallel import infer_in_parallel
from rayloom.scenes.layouts.nerf_json import SINGLE_FILE
from rayloom.scenes.readers import load_scene
from rayloom.scenes.scene import Scene
from rayloom.scenes.writers import write_nerfstudio
from rayloom.training.alignment import Alignment


def export_poses(
    model: Model | Place,
    out: Place,
    *,
    scene: Scene | Place | None = None,
    method: OwnMethod = None,
    force: Force = False,
    device: Device = "auto",
    threads: Threads = None,
) -> Scene:
    """Write the scene of a model that refined its poses, with those poses, and return it.

    Views that were not trained on become its test views, each with the pose that suits the model best.

    Args:
        model: A run, or a bake or an edit of one.
        out: The scene's folder.
        scene: The model's photos, if they have moved.
    """
    folder = Path(out).expanduser()
    with computing(device, threads), ExitStack() as stack:
        model = as_model(model, method=method)
        place = output_folder(folder, "scene", force=force, inputs=inputs_of(model, scene), names=[SINGLE_FILE])
        output = stack.enter_context(place)
        if not model.capture.given:
            raise RayloomError(
                f"{model.folder} has its scene's own poses. Train with `refine_poses=True` to learn better."
            )
        scene, known = scene_of(model, scene, "Exporting", load_scene), model.capture.train
        if missing := sorted(known.keys() - {view.name for view in scene.train}):
            raise RayloomError(f"The scene lacks the view {missing[0]}. Name the model's own scene with `scene=`.")
        alignment, others = Alignment.of(model, scene), scene.test or [v for v in scene.train if v.name not in known]
        scene = replace(
            scene,
            train=[alignment.trained(view) for view in scene.train if view.name in known],
            test=infer_in_parallel(alignment.registered, map(alignment.carried, others)),
            points=None if scene.points is None else transformed(alignment.model_from_scene, scene.points),
        )
        write_nerfstudio(scene, output.staging)
        output.commit(SINGLE_FILE)
    return load_scene(folder)
