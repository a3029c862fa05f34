from rayloom.base.files import Place
from rayloom.commands.options import Device, Light, OwnMethod, Skip, Terminate, Threads, Time
from rayloom.devices.computing import computing
from rayloom.models.opening import as_model
from rayloom.rendering.model import Model


def load(
    path: Place,
    *,
    method: OwnMethod = None,
    skip: Skip = None,
    terminate: Terminate = None,
    light: Light = None,
    time: Time = None,
    device: Device = "cpu",
    threads: Threads = None,
) -> Model:
    """Open a model's folder. A run of a method from outside the package opens only if `method=` names that.

    Args:
        path: A run folder, or a baked or edited one.

    Commands copy a model to their own device for as long as they run, unless it lies there already.
    """
    with computing(device, threads):
        return as_model(path, method=method, light=light, time=time, skip=skip, terminate=terminate)
