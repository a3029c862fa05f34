"""Resolve each `pip install` of the manual and of .ci/run against PyPI's own wheels, for every supported platform.

uv reads only metadata, and ignores whatever wheels pip is set up to prefer on this machine. It needs the network.
"""

import itertools
import os
import re
import shlex
import subprocess
import sys
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from packaging.specifiers import SpecifierSet
from packaging.version import Version

ROOT = Path(__file__).parents[1]
WINDOWS = "x86_64-pc-windows-msvc"
PLATFORMS = ["x86_64-manylinux_2_28", WINDOWS, "aarch64-apple-darwin"]
OLDEST_MACOS = "14.0"
# PyTorch's CUDA wheels for Windows are not on PyPI. They hold their own nvJitLink, which may be as old as this.
WINDOWS_NVJITLINK = "13.0"


def documented_installs() -> set[str]:
    """Each command's arguments, as the lines of a requirements file."""
    files = [ROOT / "README.md", ROOT / ".ci" / "run", *ROOT.glob("docs/*.md")]
    text = "\n".join(file.read_text(encoding="utf-8") for file in files)
    commands = re.findall(r"pip install (?:--quiet )?([^`&#\n]+)", text)
    return {re.sub(r"^(-\w)\n", r"\1 ", "\n".join(shlex.split(line)), flags=re.MULTILINE) for line in commands}


def supported_pythons() -> list[str]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    return list(SpecifierSet(project["requires-python"]).filter(f"3.{minor}" for minor in range(30)))


def fault_of(requirements: str, platform: str, python: str) -> str | None:
    command = [sys.executable, "-m", "uv", "pip", "compile", "-", "--quiet", "--only-binary", ":all:"]
    command += ["--python-platform", platform, "--python-version", python]
    command += ["--python", sys.executable]  # Else uv would download each version.
    environment = os.environ | {"MACOSX_DEPLOYMENT_TARGET": OLDEST_MACOS}
    done = subprocess.run(command, input=requirements, cwd=ROOT, env=environment, capture_output=True, text=True)
    subject = f"pip install {' '.join(requirements.split())} ({platform}, Python {python})"
    if done.returncode:
        return f"{subject}:\n{done.stderr}"
    versions = dict(re.findall(r"^([\w-]+)==(\S+)", done.stdout, re.MULTILINE))
    if nvvm := versions.get("nvidia-nvvm"):
        nvjitlink = WINDOWS_NVJITLINK if platform == WINDOWS else versions["nvidia-nvjitlink"]
        if Version(nvvm).release[:2] > Version(nvjitlink).release[:2]:
            return f"{subject}: nvJitLink {nvjitlink} cannot read what NVVM {nvvm} writes."
    return None


def main() -> int:
    cases = list(itertools.product(sorted(documented_installs()), PLATFORMS, supported_pythons()))
    with ThreadPoolExecutor(4) as pool:
        faults = [fault for fault in pool.map(lambda case: fault_of(*case), cases) if fault]
    print(*faults, f"{len(cases) - len(faults)} of {len(cases)} installs resolve.", sep="\n")
    return 1 if faults or not cases else 0


if __name__ == "__main__":
    sys.exit(main())
