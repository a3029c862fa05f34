"""Compiling ahead in child processes."""

import subprocess
import sys

from rayloom.base import jit
from rayloom.base.threads import using_threads
from rayloom.training.rehearsal import Rehearsal, rehearsing

# Prints the kernels of the methods that a real job needs and the rehearsals have not called with the same types.
UNREHEARSED = """
import sys
from numba.core.dispatcher import Dispatcher
import rayloom
from rayloom.training import rehearsal

def called():
    modules = [module for name, module in sys.modules.items() if name.startswith("rayloom.methods.")]
    kernels = {each for module in modules for each in vars(module).values() if isinstance(each, Dispatcher)}
    return {(each.__name__, types) for each in kernels for types in each.signatures}

rehearsal.NERF.act(), rehearsal.GAUSSIANS.act()
rehearsed = called()
nerf = rayloom.train(sys.argv[1], "nerf", steps=70)
rayloom.bake(rayloom.train(sys.argv[1], "splats", method="splats", start_from=nerf, steps=70), "page")
print(len(rehearsed), *(name for name, _ in called() - rehearsed))
"""

TINY = """
from rayloom.base.jit import kernel

@kernel
def double(x):
    return 2 * x

def act():
    double(1)

def fail():
    raise SystemExit(1)
"""


def test_the_rehearsals_call_the_kernels_that_lead_to_a_page(loom_folder, tmp_path):
    line = [sys.executable, "-c", UNREHEARSED, loom_folder]
    count, *missed = subprocess.check_output(line, cwd=tmp_path, text=True).split()
    assert (int(count) > 5, missed) == (True, [])


def test_a_child_fills_the_cache_once_and_its_failure_is_harmless(tmp_path, monkeypatch):
    (tmp_path / "tiny_job.py").write_text(TINY)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("RAYLOOM_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("rayloom.base.jit.cache_folder", jit.cache_folder.__wrapped__)
    import tiny_job

    def rehearse(act):
        with using_threads(2), rehearsing([Rehearsal(act, tiny_job.double)]) as wait:
            wait()

    rehearse(tiny_job.fail)
    rehearse(tiny_job.act)
    assert (tiny_job.double(2), len(tiny_job.double.stats.cache_hits)) == (4, 1)
    monkeypatch.setattr("rayloom.training.rehearsal.started_in_child", None)
    rehearse(tiny_job.act)
