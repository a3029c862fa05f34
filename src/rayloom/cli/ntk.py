from pathlib import Path

import rayloom
from rayloom.cli.fit import Depth, Encoding, Features, Network, Width
from rayloom.cli.options import Force, Json, Threads, show


def ntk(
    *,
    out: Path,
    encoding: Encoding = None,
    network: Network = None,
    scale: float | None = None,
    features: Features = None,
    width: Width = None,
    depth: Depth = None,
    points: int = 128,
    steps: int = 500,
    seed: int = 0,
    threads: Threads = None,
    force: Force = False,
    as_json: Json = False,
) -> None:
    """Plot a network's neural tangent kernel, its spectrum, and the convergence that it predicts.

    Parameters
    ----------
    out
        The folder to make.
    scale
        The bandwidth, as for `rayloom fit`.
    points
        Evenly spaced along a line, on which the kernel is taken.
    steps
        Of gradient descent, with which the prediction is compared.
    seed
        Seeds the frequencies, the weights and the target.
    """
    options = {name: value for name, value in locals().items() if name != "as_json"}
    show({"out": out} | rayloom.ntk(**options).facts(), as_json)
