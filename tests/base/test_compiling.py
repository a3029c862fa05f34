"""The kernels' cache, and other processors."""

import ast
import os
import platform
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import rayloom
from rayloom.base.jit import compiled_sources

TESTS = Path(__file__).parents[1]

AIM = """
import numpy as np
from rayloom.base.jit import on_first_compile
from rayloom.geometry.cameras import Camera
from rayloom.geometry.lenses import pack_lenses
from rayloom.kernels.pixels import frame_rays
origins, directions = np.zeros((2, 1, 3), np.float32)
with on_first_compile(lambda: print("compiled")):
    frame_rays(pack_lenses([Camera.centred(np.eye(4), 1, 1, 1)]), 0, origins, directions)
print(directions[0, 2])
"""


def python(*arguments, **environment):
    result = subprocess.run([sys.executable, *arguments], env=os.environ | environment, capture_output=True, text=True)
    assert result.returncode == 0, f"{environment}\n{result.stdout}{result.stderr}"
    return result.stdout.split()


def test_editing_a_device_function_in_another_file_never_leaves_a_stale_kernel(tmp_path):
    package = shutil.copytree(Path(rayloom.__file__).parent, tmp_path / "rayloom")
    places = {"PYTHONPATH": str(tmp_path), "RAYLOOM_CACHE": str(tmp_path / "cache"), "PYTHONDONTWRITEBYTECODE": "1"}
    assert python("-c", AIM, **places) == ["compiled", "1.0"]
    assert python("-c", AIM, **places) == ["1.0"]
    lenses = package / "geometry" / "lenses.py"
    lenses.write_text(lenses.read_text().replace("scale = f32(1) / math.sqrt(", "scale = f32(2) / math.sqrt("))
    assert python("-c", AIM, **places) == ["compiled", "2.0"]


def test_the_cache_is_named_after_all_compiled_source_and_its_constants():
    package, named = Path(rayloom.__file__).parent, set(compiled_sources())
    decorators = {"rayloom.base.jit": {"device", "stage", "kernel"}, "rayloom.kernels.items": {"per_item"}}
    for source in package.rglob("*.py"):
        nodes = ast.walk(ast.parse(source.read_bytes()))
        imports = [(node.module, a.name) for node in nodes if isinstance(node, ast.ImportFrom) for a in node.names]
        if any(name in decorators.get(module, ()) for module, name in imports):
            assert source in named, "Compiled code belongs in a folder named kernels, or in a file named *kernels.py."
            for module, name in imports:
                if module.startswith("rayloom.") and not module.startswith("rayloom.base."):
                    place = package.joinpath(*module.split(".")[1:])
                    assert named & {place.with_suffix(".py"), place / f"{name}.py"}, f"{source} imports {module}"


def test_kernels_run_where_no_cache_can_be_written(tmp_path):
    (tmp_path / "file").touch()
    assert python("-c", AIM, RAYLOOM_CACHE=str(tmp_path / "file" / "cache")) == ["compiled", "1.0"]


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="names x86 processors")
def test_kernels_are_right_without_avx512(tmp_path):
    def check(name, features):
        processor = {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features, "RAYLOOM_CACHE": str(tmp_path / name)}
        assert python("-c", "from rayloom.kernels import simd; print(simd.HAS_AVX512)", **processor) == ["False"]
        files = [str(TESTS / file) for file in ("methods/test_fused.py", "kernels/test_kernels.py")]
        python("-m", "pytest", "-x", "-p", "no:cacheprovider", "-k", "not skipping and not adam", *files, **processor)

    with ThreadPoolExecutor() as pool:  # Most of the time goes on compiling, which takes one core.
        list(pool.map(check, ["haswell", "x86-64-v2"], ["+avx2,+fma,+f16c,-avx512f", ""]))
