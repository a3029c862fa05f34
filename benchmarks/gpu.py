"""All GPU tests, then the GPU's benchmark. It is meant to take under 8 minutes, and needs no pycolmap, PyAV or viser.

python -m benchmarks.gpu            on a generated scene
python -m benchmarks.gpu SCENE      on a folder of posed images, such as lego
"""

import json
import subprocess
import sys
import tempfile
from dataclasses import replace
from datetime import date
from pathlib import Path

import torch

import rayloom
from benchmarks.harness import HERE
from rayloom.base.progress import show_messages

RUNS = (("hash", 5), ("hash", 20), ("nerf", 20), ("nsvf", 20))  # Methods, and their seconds.
GENERATED = {"size": 400, "train_views": 100, "test_views": 8}
TEST_VIEWS, TESTS_SECONDS, PROFILED_STEPS = 25, 300, 20


def scored(model, scene, folder):
    scores = rayloom.evaluate(model, scene, out=folder, lpips=False, device="cuda")
    return {"PSNR (dB)": round(scores.psnr, 2), "frame (ms)": round(1000 * scores.frame_seconds, 1)}


def measure(scene, folder, runs=RUNS, **settings):
    """A row for each of `runs`, and one for a bake of the first."""
    for number, (method, seconds) in enumerate(runs):
        run = rayloom.train(scene, folder / f"{number}", method=method, seconds=seconds, device="cuda", **settings)
        tally = run.record.tally
        row = {"method": method, "training (s)": seconds, "step (ms)": round(1000 * tally.seconds / tally.steps, 2)}
        row["million samples/s"] = round(tally.samples / tally.seconds / 1e6, 1)
        yield row | scored(run, scene, folder / f"{number}-eval")
    baked = rayloom.bake(folder / "0", folder / "baked", seconds=runs[0][1], scene=scene, device="cuda")
    yield {"method": f"{runs[0][0]}, baked"} | scored(baked, scene, folder / "baked-eval")


def profile(scene, run):
    """Where the time of some further steps goes, on the card and on the host."""
    schedule = torch.profiler.schedule(wait=PROFILED_STEPS, warmup=1, active=PROFILED_STEPS, repeat=1)
    steps = rayloom.info(run)["steps"] + 3 * PROFILED_STEPS
    with torch.profiler.profile(schedule=schedule) as profiler:
        rayloom.train(scene, run, resume=True, steps=steps, device="cuda", on_step=lambda _: profiler.step())
    return profiler.key_averages().table("self_device_time_total", row_limit=20, max_name_column_width=48)


def main(path=None):
    if not torch.cuda.is_available():
        sys.exit("PyTorch finds no NVIDIA card. Without one, `python -m pytest tests/test_gpu.py` checks what it can.")
    tests = [sys.executable, "-m", "pytest", "tests/gpu", "--confcutdir", "tests/gpu"]
    if failed := subprocess.run(tests, cwd=HERE.parent, timeout=TESTS_SECONDS).returncode:
        sys.exit(failed)
    show_messages()
    scene = rayloom.load_scene(path, hold_out=8) if path else rayloom.demo_scene(**GENERATED)
    scene, table = replace(scene, test=scene.test[:: -(-len(scene.test) // TEST_VIEWS)]), []
    name = Path(path).resolve().name if path else "generated"
    result = {"date": date.today().isoformat(), "hardware": torch.cuda.get_device_name(), "table": table}
    with tempfile.TemporaryDirectory() as folder:
        for row in measure(scene, Path(folder)):
            table.append({"scene": name} | row)
            print(table[-1], flush=True)
            (HERE / "results" / f"gpu-{name}.json").write_text(json.dumps(result, indent=1) + "\n", encoding="utf-8")
        print(profile(scene, Path(folder) / "1"))


if __name__ == "__main__":
    try:
        main(*sys.argv[1:2])
    except rayloom.RayloomError as error:
        sys.exit(str(error))
