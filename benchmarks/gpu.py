"""All GPU tests, then the GPU's benchmark. It is meant to take under 8 minutes, and Rayloom need not be installed."""

import argparse
import json
import subprocess
import sys
import tempfile
from dataclasses import replace
from datetime import date
from importlib.util import find_spec
from pathlib import Path

ROOT = Path(__file__).parents[1]
sys.path.insert(0, str(ROOT / "src"))

import rayloom  # noqa: E402  It imports nothing more until it is used.

RESULTS = ROOT / "benchmarks" / "results"
RUNS = (("hash", 5), ("hash", 20), ("nerf", 20), ("nsvf", 20))  # Methods, and their seconds.
GENERATED = {"size": 400, "train_views": 100, "test_views": 8}
TEST_VIEWS, TESTS_SECONDS, PROFILED_STEPS = 25, 300, 20
NEEDS = ("filelock", "matplotlib", "platformdirs", "psutil", "pydantic", "pytest", "rich", "safetensors", "torch")
PACKAGES = {name: name for name in NEEDS} | {"numba_cuda": "numba-cuda", "PIL": "pillow", "skimage": "scikit-image"}


def scored(folder, scene):
    model = rayloom.load(folder, device="cuda")
    scores = rayloom.evaluate(model, scene, lpips=False, device="cuda")
    return {"PSNR (dB)": round(scores.psnr, 2), "frame (ms)": round(1000 * scores.frame_seconds, 1)}


def measure(scene, folder, runs=RUNS, **settings):
    """A row for each of `runs`, and one for a bake of the first."""
    settings |= {"device": "cuda"}
    for number, (method, seconds) in enumerate(runs):
        counters = rayloom.train(scene, folder / f"{number}", method=method, seconds=seconds, **settings).record.tally
        row = {
            "method": method,
            "training (s)": seconds,
            "step (ms)": round(1000 * counters.seconds / counters.steps, 2),
        }
        row["million samples/s"] = round(counters.samples / counters.seconds / 1e6, 1)
        yield row | scored(folder / f"{number}", scene)
    rayloom.bake(folder / "0", folder / "baked", seconds=runs[0][1], scene=scene, device="cuda")
    yield {"method": f"{runs[0][0]}, baked"} | scored(folder / "baked", scene)


def profile(scene, run):
    """Where the time of some further steps goes, on the card and on the host."""
    import torch

    schedule = torch.profiler.schedule(wait=PROFILED_STEPS, warmup=1, active=PROFILED_STEPS, repeat=1)
    steps = rayloom.info(run)["steps"] + 3 * PROFILED_STEPS
    with torch.profiler.profile(schedule=schedule) as profiler:
        rayloom.train(scene, run, resume=True, steps=steps, device="cuda", on_step=lambda _: profiler.step())
    return profiler.key_averages().table("self_device_time_total", row_limit=20, max_name_column_width=48)


def tested():
    tests = [sys.executable, "-m", "pytest", "tests/gpu", "--confcutdir", "tests/gpu", "-o", "pythonpath=. src"]
    try:
        return "failed" if subprocess.run(tests, cwd=ROOT, timeout=TESTS_SECONDS).returncode else "passed"
    except subprocess.TimeoutExpired:
        return f"took over {TESTS_SECONDS} s"


def card():
    """Its name, once it has run a kernel."""
    import torch

    from rayloom.base.progress import show_messages
    from rayloom.devices.choice import current_device, using_device

    show_messages()
    with using_device("cuda"):
        return torch.cuda.get_device_name(current_device())


def main(arguments=None):
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("scene", nargs="?", type=Path, help="a folder of posed images; by default a generated scene")
    parser.add_argument("--no-tests", action="store_true", help="only the benchmark")
    parser.add_argument("--out", type=Path, default=RESULTS, help="the folder for gpu-SCENE.json")
    asked = parser.parse_args(arguments)
    if missing := [package for name, package in PACKAGES.items() if not find_spec(name)]:
        sys.exit(f"This needs more packages: pip install {' '.join(missing)}")
    result, table = {"date": date.today().isoformat(), "hardware": card()}, []
    scene = rayloom.load_scene(asked.scene, hold_out=8) if asked.scene else rayloom.demo_scene(**GENERATED)
    scene = replace(scene, test=scene.test[:: -(-len(scene.test) // TEST_VIEWS)])
    name = asked.scene.resolve().name if asked.scene else "generated"
    asked.out.mkdir(parents=True, exist_ok=True)
    result |= {"tests": "not run" if asked.no_tests else tested(), "table": table}  # Figures help after a failure too.
    with tempfile.TemporaryDirectory() as folder:
        for row in measure(scene, Path(folder), RUNS):
            table.append({"scene": name} | row)
            print(table[-1], flush=True)
            (asked.out / f"gpu-{name}.json").write_text(json.dumps(result, indent=1) + "\n", encoding="utf-8")
        print(profile(scene, Path(folder) / "1"))
    if result["tests"] not in ("passed", "not run"):
        sys.exit(f"The tests {result['tests']}. See above.")


if __name__ == "__main__":
    try:
        main()
    except rayloom.RayloomError as error:
        sys.exit(str(error))
