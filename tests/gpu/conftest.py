"""These tests run on the NVIDIA card if there is one, and else on a pretend one. They need a process of their own:

python -m pytest tests/gpu --confcutdir tests/gpu
"""

import logging
from contextlib import contextmanager

import pytest
import torch

from rayloom.devices import choice
from rayloom.kernels import driver
from tests.gpu import engines, pretend
from tests.gpu.card import REAL, SIMULATED


@pytest.fixture
def gpu(caplog):
    """The device. Nothing may fall back to the CPU unless the test has cleared that from `caplog`."""
    choice.say_once.cache_clear()
    with caplog.at_level(logging.INFO, "rayloom"), choice.using_device("auto"):
        assert choice.current_device().type != "cpu", caplog.text
        yield choice.current_device()
    assert not [record.message for record in caplog.get_records("call") if "stays on the CPU" in record.message]


@pytest.fixture(params=["compiled"] if REAL else ["compiled", "simulator"])
def engine(request, gpu, monkeypatch):
    """The same device, with its kernels run in each way that there is."""

    def simulate(kernel, kind, words, *_):
        SIMULATED.add(kernel.name)
        engines.simulated(kernel, kind, words)

    if request.param == "simulator":
        monkeypatch.setattr(driver, "launch", simulate)
    return gpu


@pytest.fixture
def never_waiting():
    """A block in which the host must not wait for the GPU."""

    @contextmanager
    def block():
        pretend.waits.clear()
        if REAL:
            torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            if REAL:
                torch.cuda.set_sync_debug_mode("default")
        assert not pretend.waits

    return block
