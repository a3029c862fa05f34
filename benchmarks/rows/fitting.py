"""`fit` and `ntk`: the encodings on each task, the search for the bandwidth, and the speed.

Scales and learning rates are chosen on a part of the fitted measurements, never on those that are scored.
"""

import math
import statistics
import time
from dataclasses import replace

from benchmarks.harness import data, one_thread, row, scratch

KODAK = ("01", "03", "05", "07", "08", "13", "20", "23")
KODAK_STEPS = 400
CHOICES = {name: {"encoding": name} for name in ("none", "basic", "positional", "gaussian", "hash")}
CHOICES["SIREN"] = {"network": "siren"}


def photo(name):
    return data("kodak") / f"{name}.png"


def shepp_logan(side):
    from skimage.data import shepp_logan_phantom
    from skimage.transform import resize

    return resize(shepp_logan_phantom(), (side, side), anti_aliasing=True)


def tasks(kind, source, stride=None, **options):
    """The measurements to fit, and those to score."""
    from rayloom.commands.fit import _read, _split

    return _split(_read(kind, source, **options), None, stride)


def first_rate(design):
    return 0.001 if design.network == "siren" else 0.03 if design.encoding == "hash" else 0.01


def best_rate(score, guess):
    """The bandwidth's search, in steps of three times. On CT, `climb` ends at a false peak, or diverges."""
    from rayloom.research.signals.bandwidth import search

    def rate(octaves):
        return float(f"{guess * octaves ** math.log2(3):.2g}")

    return rate(search(lambda octaves: score(rate(octaves)), 1, 8)[0])


@one_thread
def tuned_rate(task, steps, **choice):
    from rayloom.research.signals import defaults
    from rayloom.research.signals.fitting import Schedule, fit_network
    from rayloom.research.signals.network import CoordinateNetwork
    from rayloom.research.signals.sessions import SPARE_EVERY, expected_score
    from rayloom.training.budget import Budget

    design, (seen, unseen) = defaults.design_for(task, **choice), task.split(task.spare(SPARE_EVERY))

    def score(rate):
        network = CoordinateNetwork(design)
        fit_network(network, seen, Schedule(Budget(steps=steps), rate, defaults.batch_for(design, seen)))
        return expected_score(network, seen, unseen)

    return best_rate(score, first_rate(design))


def quarter_fit(name, **options):
    import rayloom

    return rayloom.fit("image", photo(name), stride=2, steps=KODAK_STEPS, threads=1, **options).record


@row("fit-kodak", needs=["kodak"])
def kodak():
    first, table = tasks("image", photo(KODAK[0]), 2)[0], []
    rates = {e: tuned_rate(first, KODAK_STEPS, encoding=e) for e in ("none", "gaussian")}
    for name in KODAK:
        none, found = (quarter_fit(name, encoding=encoding, learning_rate=rate) for encoding, rate in rates.items())
        table.append([name, none.scores["psnr"], found.scores["psnr"], found.design.scale])
    table.append(["mean", *(statistics.fmean(line[column] for line in table) for column in (1, 2)), ""])
    return [
        {
            "picture": name,
            f"none, at the rate {rates['none']}": round(none, 2),
            f"gaussian, at {rates['gaussian']}": round(found, 2),
            "gain (dB)": round(found - none, 2),
            "scale found": scale,
        }
        for name, none, found, scale in table
    ]


@row("fit-bandwidth", needs=["kodak"])
def bandwidth():
    table = []
    for name in ("03", "07"):
        found = quarter_fit(name)
        sweep = {scale: quarter_fit(name, scale=scale).scores["psnr"] for scale in (8, 11, 16, 23, 32)}
        line = {"picture": name} | {f"scale {scale}": round(score, 2) for scale, score in sweep.items()}
        score, loss = found.scores["psnr"], max(sweep.values()) - found.scores["psnr"]
        table.append(
            line | {"scale found": found.design.scale, "its score": round(score, 2), "short by": round(loss, 2)}
        )
    return table


@one_thread
def compared(title, kind, source, steps, **options):
    """A line of the table. Each encoding gets its scale, then its learning rate at that scale."""
    from rayloom.research.signals import defaults
    from rayloom.research.signals.fitting import Schedule, fit_network
    from rayloom.research.signals.network import CoordinateNetwork
    from rayloom.research.signals.sessions import finished, with_best_scale
    from rayloom.training.budget import Budget

    (seen, unseen), scores, settings = tasks(kind, source, **options), {"task": title}, {"task": "rate, scale"}
    for name, choice in CHOICES.items():
        design = defaults.design_for(seen, **choice)
        schedule = Schedule(Budget(steps=steps), first_rate(design), defaults.batch_for(design, seen))
        if design.has_scale:
            design = with_best_scale(design, seen, schedule)[0]
            choice = choice | {"scale": design.scale}
        rate, network = tuned_rate(seen, steps, **choice), CoordinateNetwork(design)
        fit_network(network, seen, replace(schedule, learning_rate=rate))
        score = finished(network, seen, unseen)[0].record.scores[seen.metric]
        scores[name] = round(score, 3 if kind == "shape" else 2)
        settings[name] = f"{rate:g}" + f", {design.scale:g}" * design.has_scale
    return [scores, settings]


@row("fit-table-image", needs=["kodak"])
def image():
    return compared("**image** (dB)", "image", photo("07"), 400, stride=2, downscale=2)


@row("fit-table-shape", needs=["meshes"])
def shape():
    return compared("**shape** (IoU)", "shape", data("meshes") / "armadillo.obj", 250, points=2**17)


@row("fit-table-ct")
def ct():
    return compared("**CT** (dB)", "ct", shepp_logan(96), 200, projections=12)


@row("fit-table-mri")
def mri():
    return compared("**MRI** (dB)", "mri", shepp_logan(96), 200)


@row("fit-table-nerf", needs=["lego"])
def nerf():
    import rayloom

    whole, scores, settings = rayloom.load_scene(data("lego"), downscale=10), {"task": "**NeRF** (dB)"}, {}
    scene = replace(whole, train=whole.train[4:], test=whole.train[:4])
    small = {
        "width": 64,
        "batch": 2**12,
        "hierarchical": False,
        "view_dependence": False,
        "cells": 48**3,
        "samples": 96,
    }
    for name in ("none", "basic", "positional", "gaussian", "hash"):
        runs = {}

        def score(rate, name=name, runs=runs):
            options = small | {"encoding": name, "learning_rate": rate, "steps": 300, "threads": 1}
            run = rayloom.train(scene, scratch(f"fit-nerf-{len(runs)}"), method="nerf", **options)
            runs[rate] = rayloom.evaluate(run, scene, lpips=False, threads=1).psnr, run
            return runs[rate][0]

        rate = max((0.005, 0.015, 0.045), key=score)
        tested = rayloom.evaluate(runs[rate][1], replace(whole, test=whole.test[::3]), lpips=False, threads=1)
        scores[name], settings[name] = round(tested.psnr, 2), rate
    return [scores, {"task": "rate"} | settings]


@row("fit-hash-512", needs=["kodak"])
def hash_speed():
    import rayloom
    from rayloom.research.signals.arrays import read_picture

    rayloom.fit("image", shepp_logan(64), encoding="hash", steps=1)  # Load the kernels.
    lines = {seconds: {"`--seconds`": seconds} for seconds in (0.5, 2)}
    for name in KODAK[::-1]:
        for seconds, line in lines.items():
            fit = rayloom.fit("image", read_picture(photo(name))[:512, :512], encoding="hash", seconds=seconds)
            line[name] = round(fit.record.scores["psnr"], 1)
    return [{key: line[key] for key in ("`--seconds`", *KODAK)} for line in lines.values()]


@row("fit-speed", needs=["kodak", "meshes"])
def speed():
    from benchmarks.plain_fits import plain_fit
    from rayloom.devices.computing import computing
    from rayloom.research.signals import defaults
    from rayloom.research.signals.fitting import Schedule, fit_network
    from rayloom.research.signals.network import CoordinateNetwork
    from rayloom.research.signals.sessions import finished
    from rayloom.training.budget import Budget

    picture, head, table = tasks("image", photo("07"), 2, downscale=2), shepp_logan(96), []
    for name, (seen, unseen), steps, choice in [
        ("image, gaussian", picture, 300, {"scale": 8}),
        ("image, none", picture, 300, {"encoding": "none"}),
        ("image, SIREN", picture, 300, {"network": "siren"}),
        ("image, hash", tasks("image", photo("07"), downscale=2), 80, {"encoding": "hash"}),
        ("shape, gaussian", tasks("shape", data("meshes") / "armadillo.obj", points=2**17), 300, {"scale": 4}),
        ("CT, gaussian", tasks("ct", head, projections=20), 200, {"scale": 1}),
        ("MRI, gaussian", tasks("mri", head), 200, {"scale": 1}),
    ]:
        design = defaults.design_for(seen, **choice)
        rate, batch = defaults.learning_rate_for(design), defaults.batch_for(design, seen)

        def ours(design, task, steps, rate, batch):
            fit_network(network := CoordinateNetwork(design), task, Schedule(Budget(steps=steps), rate, batch))
            return network

        def timed(fit, steps, design=design, seen=seen, unseen=unseen, rate=rate, batch=batch):
            began = time.perf_counter()
            network = fit(design, seen, steps, rate, batch)
            seconds = time.perf_counter() - began
            if design.encoding == "hash":
                return seconds, seen.score(network(seen.points).detach())
            return seconds, finished(network, seen, unseen)[0].record.scores[seen.metric]

        with computing("cpu", None):
            for fit in (plain_fit, ours):  # Load what each needs.
                fit(design, seen, 1, rate, batch)
            plain_seconds, goal = timed(plain_fit, steps)
            for share in [0.25, 0.5] * (seen.kind == "ct") + [1, 1.2, 1.5, 2, 3]:
                seconds, score = timed(ours, round(share * steps))
                if score >= goal:
                    break
        digits = 3 if seen.kind == "shape" else 2
        table.append(
            {
                "fit": name,
                "plain: steps": steps,
                "score": round(goal, digits),
                "time (s)": round(plain_seconds, 2),
                "ours: steps": round(share * steps),
                "our score": round(score, digits),
                "our time (s)": round(seconds, 2),
                "times as fast": round(plain_seconds / seconds, 1),
            }
        )
    return table
