"""The GPU's code path, without a card."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import rayloom


@pytest.mark.skipif(sys.platform != "linux", reason="requirements-dev.txt has the GPU's compiler only for Linux")
def test_every_kernel_compiles_and_is_right_and_commands_run_on_a_pretend_card():
    command = [sys.executable, "-m", "pytest", "tests/gpu", "--confcutdir", "tests/gpu", "-rs"]
    result = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert result.returncode == 0 and "skipped" not in result.stdout, result.stdout + result.stderr


def test_cuda_is_refused_without_a_card(loom, tmp_path):
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "-1"
    with pytest.raises(rayloom.RayloomError, match="finds no NVIDIA card"):
        rayloom.train(loom, tmp_path / "run", steps=1, device="cuda")
    assert not (tmp_path / "run").exists()
