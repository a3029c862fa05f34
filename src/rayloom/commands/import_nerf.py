import dataclasses
from pathlib import Path

from rayloom.base.files import Place
from rayloom.base.progress import log
from rayloom.commands.options import Device, Force, HoldOut, Threads
from rayloom.devices.computing import computing
from rayloom.methods.nerf.weights import Weights
from rayloom.models.inputs import inputs_of
from rayloom.models.placing import placed_volume
from rayloom.scenes.scene import Scene
from rayloom.training import runs
from rayloom.training.budget import Budget, Counters
from rayloom.training.importing import bounds_of, shift_of
from rayloom.training.run_record import RunRecord
from rayloom.training.runs import Run
from rayloom.training.sessions import commit_finished
from rayloom.training.starting import read_scene


def import_nerf(
    weights: Place,
    scene: Scene | Place,
    out: Place,
    *,
    hold_out: HoldOut = None,
    force: Force = False,
    device: Device = "auto",
    threads: Threads = None,
) -> Run:
    """Make a run from the weights of a classic NeRF.

    Args:
        weights: A folder with coarse/ and fine/, each holding shapes.txt and a .bin file for each tensor.
        scene: The scene that they were trained on, which gives the cameras and the bounds.
        out: The run folder to make.
    """
    folder, source = Path(out).expanduser(), Weights.read(Path(weights).expanduser())
    with runs.run_output(folder, force=force, inputs=inputs_of(scene)) as output, computing(device, threads):
        scene, capture = read_scene(scene, 1, hold_out)
        method = source.method(bounds_of(scene))
        log.info("Finding where the field is empty.")
        (probed := placed_volume(method)).derive_occupancy()
        method.occupancy.load_state_dict(probed.occupancy.state_dict())
        shift = shift_of(method, scene)
        record = RunRecord(
            method="nerf",
            settings=dataclasses.asdict(method.settings),
            seed=0,
            budget=Budget(steps=1),
            tally=Counters(),
            space=method.space,
            capture=capture.shifted(shift),
        )
        commit_finished(output, run := Run(folder, record, method))
    return run
