"""Two processes against one, and against one process with two threads."""

import sys
from functools import partial

from benchmarks.harness import data, rayloom, row, scratch, timed

SETUPS = {"1 x 1": (1, 1), "2 x 1": (2, 1), "1 x 2": (1, 2)}


def launched(ranks, threads, *arguments):
    launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1"] * (ranks > 1)
    return timed(sys.executable, *launcher, "-m", "rayloom", *arguments, "--threads", threads, "--json").result


def scaling(method, steps, downscale):
    table = []
    for name, setup in SETUPS.items():
        run = scratch(f"ranks-{method}")
        flags = "--method", method, "--steps", steps, "--downscale", downscale
        seconds = launched(*setup, "train", data("lego"), "--out", run, *flags)["seconds"]
        table.append({"job": f"`{method}`, {steps} steps", "processes x threads": name, "seconds": round(seconds, 1)})
        table[-1]["speed-up"] = round(table[0]["seconds"] / table[-1]["seconds"], 2)
        if method == "hash":
            table[-1]["PSNR (dB)"] = round(rayloom("eval", run, "--no-lpips").result["psnr"], 2)
    return table


row("ranks-hash", needs=["lego"])(partial(scaling, "hash", 1000, 2))
row("ranks-nerf", needs=["lego"])(partial(scaling, "nerf", 150, 8))
