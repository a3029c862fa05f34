"""The NVIDIA card if there is one. Else importing this puts a pretend one in its place."""

import os
import sys

import torch

from rayloom.devices import choice
from rayloom.kernels import driver
from tests.gpu import engines, pretend

REAL = torch.cuda.is_available()
HOST = engines.HostDriver()
SIMULATED = set()  # The names of the kernels that the simulator has run.

if not REAL:
    from numba.cuda.cudadrv import nvvm

    sys.modules |= dict.fromkeys(["av", "cyclopts", "pillow_heif", "pycolmap", "viser"])  # A GPU's host may lack them.
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    vars(torch.cuda).update(pretend.install())
    choice.GPU, nvvm.compile_ir = pretend.NAME, HOST.spying_on(nvvm.compile_ir)
    driver._driver, driver.cache_folder = lambda: HOST, lambda: None
