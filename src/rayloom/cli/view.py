import sys
from pathlib import Path

import rayloom
from rayloom.cli.options import Device, Json, Light, OwnMethod, Port, Threads, Time, show


def view(
    model: Path,
    /,
    *,
    port: Port = 8080,
    light: Light = None,
    time: Time = None,
    method: OwnMethod = None,
    device: Device = "auto",
    threads: Threads = None,
    as_json: Json = False,
) -> None:
    """Look round a model in the browser, until Ctrl-C.

    Parameters
    ----------
    model
        A model's folder.
    """
    with rayloom.view(
        rayloom.load(model, light=light, time=time, method=method), port=port, device=device, threads=threads
    ) as viewer:
        show({"url": viewer.url}, as_json, f"Open {viewer.url} in a browser. Ctrl-C stops the viewer.")
        sys.stdout.flush()
        viewer.wait()
