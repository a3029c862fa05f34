"""`make`: a video to a page, and what its first run on a machine adds."""

import json
import statistics
import sys
import time

from benchmarks.harness import KERNELS, WORK, data, rayloom, row, scratch, timed


def small_make(name):
    from benchmarks.inputs import WRITERS

    if not (walk := WORK / "walk.mp4").exists():
        WRITERS["walk.mp4"](walk, 1)
    return rayloom("make", walk, "--out", scratch(name), "--seconds", 2, "--hold-out", 8)


@row("start-up", quick=True)
def start_up():
    scratch(KERNELS)
    cold, warm = small_make("cold").seconds, small_make("warm").seconds
    help_seconds = statistics.median(timed(sys.executable, "-m", "rayloom", "--help").seconds for _ in range(5))
    makes = {"first `make` (s)": round(cold), "second (s)": round(warm), "compiling (s)": round(cold - warm)}
    return [makes | {"`rayloom --help` (s)": round(help_seconds, 2)}]


@row("make-can", needs=["can.mp4"])
def make():
    if not (WORK / "warm").exists():
        small_make("warm")
    folder, began = scratch("can-made"), time.time()
    making = rayloom("make", data("can.mp4"), "--out", folder, "--hold-out", 8)
    made, report = making.result, json.loads((folder / "scene" / "capture.json").read_bytes())
    return [
        {
            "frames posed": f"{report['registered']} of {report['total']}",
            "page ready (s)": round((folder / "web" / "index.html").stat().st_mtime - began),
            "all done (s)": round(making.seconds),
            "stages (s)": ", ".join(f"{stage} {seconds:.0f}" for stage, seconds in made["seconds"].items()),
            "page (MB)": round(made["page_megabytes"], 1),
            "PSNR (dB)": round(made["psnr"], 2),
            "memory (GB)": round(making.gigabytes, 1),
        }
    ]
