from pathlib import Path
from typing import Any

from rayloom.base.files import Place
from rayloom.base.shell import quoted
from rayloom.commands.options import Force, Threads
from rayloom.commands.printing import Show
from rayloom.devices.computing import computing
from rayloom.devices.seeding import check_seed
from rayloom.research.priors.adapting import sampled_run
from rayloom.research.priors.stored import Prior, as_prior
from rayloom.training import runs
from rayloom.training.runs import Run
from rayloom.training.sessions import commit_finished, write_preview


def sample_prior(
    prior: Prior | Place, out: Place, *, seed: int = 0, force: Force = False, threads: Threads = None
) -> Run:
    """Draw a new instance of the class from a vae or a sharf prior.

    Args:
        prior: The file that `rayloom prior train` wrote.
        out: The folder to make. It is a model like any other.
        seed: Another seed gives another instance.
    """
    check_seed(seed)
    with runs.run_output(folder := Path(out).expanduser(), force=force) as output, computing("cpu", threads):
        write_preview(output.staging, run := sampled_run(as_prior(prior), folder, seed))
        commit_finished(output, run)
    return run


def report(run: Run, show: Show, /, out: Path, seed: int = 0, **_: Any) -> None:
    advice = f"rayloom render {quoted(out)} --cameras orbit --out orbit.mp4"
    show({"out": out, "seed": seed}, f"Drew an instance. See {out / 'preview.png'}.\nNext: {advice}")
