"""Learned starts against their controls, on instances that no start has seen.

Every start gets its own learning rate, found on other instances than those that are scored.
"""

import copy
import math
import statistics
import time
from dataclasses import replace
from functools import partial

import numpy as np

from benchmarks.harness import WORK, climb, data, one_thread, row, scratch

LEARN, TUNE, SCORE = range(3)  # The seeds of three sets of instances.


def generated(make, seed, count):
    return [make(np.random.default_rng([seed, number])) for number in range(count)]


def learnt(instances, budgets, **options):
    """A prior of each kind, by its line's name, and the CPU seconds that each took."""
    import rayloom

    priors, seconds = {}, {}
    for name, steps in budgets.items():
        began = time.process_time()
        priors[name] = rayloom.train_prior(instances, kind=name.split()[-1].lower(), steps=steps, threads=1, **options)
        seconds[name] = round(time.process_time() - began)
    return priors, seconds


def shuffled(module):
    import torch

    generator = torch.Generator().manual_seed(0)
    for value in module.parameters():
        value.detach().view(-1)[:] = value.detach().view(-1)[torch.randperm(value.numel(), generator=generator)]
    return module


def draw(name, columns):
    """A picture in the work folder: under each heading, a column of square uint8 pictures."""
    from PIL import Image, ImageDraw

    side, top = 112, 18
    sheet = Image.new("RGB", (side * len(columns), top + side * len(next(iter(columns.values())))), "white")
    for x, (heading, pictures) in enumerate(columns.items()):
        ImageDraw.Draw(sheet).text(((x + 0.5) * side, top / 2), heading, "black", anchor="mm", font_size=12)
        for y, picture in enumerate(pictures):
            sheet.paste(Image.fromarray(picture).resize((side - 2,) * 2, Image.BICUBIC), (x * side + 1, top + y * side))
    sheet.save(WORK / f"{name}.jpg", quality=88)


def compare_networks(name, make, task_of, budgets, steps, counts, **options):
    """Each start's PSNR after so many steps on `task_of(picture)`, with the better of SGD and Adam."""
    import torch

    from rayloom import RayloomError
    from rayloom.research.signals.fitting import Schedule, fit_network, infer
    from rayloom.research.signals.network import CoordinateNetwork
    from rayloom.research.signals.tasks import Pixels, decibels
    from rayloom.training.budget import Budget

    instances = generated(make, LEARN, 1000)
    tuning, scored = (
        [task_of(p / 255) for p in generated(make, *pair)] for pair in zip((TUNE, SCORE), counts, strict=True)
    )
    priors, seconds = learnt(instances, budgets, **options)
    first = next(iter(priors.values()))

    def fitted(start, task, steps, optimiser, rate):
        fit_network(network := copy.deepcopy(start), task, Schedule(Budget(steps=steps), rate, 2**16, optimiser))
        return network

    def picture(start, task, *how):
        try:
            values = infer(fitted(start, task, steps, *how), task.points)
        except RayloomError:
            return torch.zeros_like(task.truth)
        return values.nan_to_num().clamp(0, 1).view_as(task.truth)

    def psnr(start, tasks, *how):
        return statistics.fmean(decibels(picture(start, task, *how) - task.truth) for task in tasks)

    def fit_to(values):
        return fitted(random, Pixels.of(values.reshape(scored[0].truth.shape)), 300, "adam", 1e-3)

    random = CoordinateNetwork(first.module.design, 1)
    starts = {
        "random": random,
        "mean": fit_to(np.mean(instances, 0) / 255),
        "matched": fit_to(infer(first.module, scored[0].points)),
        "shuffled": shuffled(copy.deepcopy(first.module)),
    } | {kind: prior.module for kind, prior in priors.items()}
    table, shown = [], {"truth": [task.truth for task in scored[:2]]}
    for label, start in starts.items():
        usual = {
            "sgd": priors.get(label, first).record.recipe.inner_rate / 2,
            "adam": 2e-3 if steps > 40 else 0.03,
        }  # Adam warms up.
        found = {how: climb(partial(psnr, start, tuning, how), [rate]) for how, rate in usual.items()}
        how = max(found, key=found.get)
        (rate,) = found[how][1]
        table.append(line(label, budgets, seconds, f"{rate:.2g} ({how})", psnr(start, scored, how, rate)))
        shown[label] = [picture(start, task, how, rate) for task in scored[:2]]
    draw(name, {label: [(255 * p).byte().squeeze().numpy() for p in pictures] for label, pictures in shown.items()})
    return table


def line(label, budgets, seconds, rate, psnr):
    effort = {"outer steps": budgets.get(label, ""), "learning (CPU s)": seconds.get(label, "")}
    return {"start": label, **effort, "tuned rate": rate, "PSNR (dB)": round(psnr, 2)}


@row("priors-image")
@one_thread
def images():
    from rayloom.research.signals.tasks import Pixels
    from rayloom.scenes.classes import face

    budgets = {"MAML": 4500, "Reptile": 1000}
    return compare_networks("priors-image", partial(face, size=64), Pixels.of, budgets, 2, (8, 32))


@row("priors-ct")
@one_thread
def scans():
    from rayloom.research.signals.tasks import Projections
    from rayloom.scenes.classes import phantom

    scan, budgets = partial(Projections.of, angles=[0, 45, 90, 135]), {"MAML": 500, "Reptile": 300}
    return compare_networks("priors-ct", partial(phantom, size=48), scan, budgets, 100, (3, 12), task="ct", width=48)


def adapted(start, weights, view, steps, rate, pace, rays=512):
    """A field with these `weights`, after so many steps on one view."""
    from rayloom.research.priors.starts.fields import descend
    from rayloom.scenes.photos import Photos
    from rayloom.training.ray_sampler import RaySampler

    field = start.module()
    field.load_state_dict(weights)
    sampler = RaySampler(Photos.load([view], quiet=True), start.space, field.settings.focus, start.backdrop)
    descend(field, sampler, steps, rate, rays, np.random.default_rng(0), pace)
    return field


def seen(field, view):
    from rayloom.rendering.frames import render_frame

    return render_frame(field, view.camera).rgb


def truth(view):
    from rayloom.training.metrics import ground_truth

    return ground_truth(view.pixels())


@row("priors-object")
@one_thread
def objects():
    import torch

    from rayloom.baking.teachers import RenderSampler
    from rayloom.research.priors.starts.fields import INNER_PACE, descend
    from rayloom.scenes.classes import chair
    from rayloom.scenes.photos import Photos
    from rayloom.training.metrics import psnr
    from rayloom.training.ray_sampler import RaySampler

    instances = generated(partial(chair, size=64, train_views=16), LEARN, 200)
    once = partial(chair, size=64, train_views=1, test_views=6)
    tuning, scored, budgets = generated(once, TUNE, 4), generated(once, SCORE, 16), {"Reptile": 1000}
    priors, seconds = learnt(instances, budgets)
    start, reptile = priors["Reptile"].record.start, priors["Reptile"].module
    views = [view for instance in instances for view in instance.train]
    torch.manual_seed(0)

    def fit_to(sampler):
        descend(field := start.module(), sampler, 1000, 0.01, 1024, np.random.default_rng(0), pace=2)
        return field

    starts = {
        "random": start.module(),
        "mean": fit_to(RaySampler(Photos.load(views), start.space, 0.65, None)),
        "matched": fit_to(RenderSampler(reptile, [view.camera for view in views[:200]], 0)),
    } | {kind: prior.module for kind, prior in priors.items()}

    def pictures(field, chairs, rate, table_rate):
        fields = (adapted(start, field.state_dict(), one.train[0], 100, rate, table_rate / rate) for one in chairs)
        return [[seen(own, view) for view in one.test] for own, one in zip(fields, chairs, strict=True)]

    def score(field, chairs, *rates):
        pairs = zip(pictures(field, chairs, *rates), chairs, strict=True)
        return statistics.fmean(psnr(a, truth(b)) for made, one in pairs for a, b in zip(made, one.test, strict=True))

    table, some = [], scored[:2]
    shown = {"the one view": [truth(one.train[0]) for one in some], "truth": [truth(one.test[0]) for one in some]}
    for label, field in starts.items():
        _, rates = climb(partial(score, field, tuning), [0.025, 0.025 * INNER_PACE if label in priors else 0.01])
        table.append(line(label, budgets, seconds, "{:.2g}, table {:.2g}".format(*rates), score(field, scored, *rates)))
        shown[label] = [made[0] for made in pictures(field, some, *rates)]
    draw("priors-object", shown)
    return table


def transferred(name, scene, pairs, steps, **options):
    """For pairs of views in one light: the second, before and after `fit_prior` on the first. Returns those too."""
    import rayloom
    from rayloom.training.metrics import psnr

    priors, seconds = learnt(scene, {"Reptile": steps}, **options)
    runs = [rayloom.fit_prior(priors["Reptile"], rayloom.Scene([given]), scratch("light")) for given, _ in pairs]
    before = [seen(priors["Reptile"].module, other) for _, other in pairs]
    after = [seen(run, other) for run, (_, other) in zip(runs, pairs, strict=True)]
    scores = {
        f"{when} (dB)": round(statistics.fmean(psnr(a, truth(b)) for a, (_, b) in zip(made, pairs, strict=True)), 2)
        for when, made in (("before adapting", before), ("after", after))
    }
    return [{"place": name, "outer steps": steps, "learning (CPU s)": seconds["Reptile"], **scores}], after


@row("priors-place-loom")
@one_thread
def loom():
    from rayloom.scenes.classes import changing_light

    scene = changing_light(np.random.default_rng(LEARN), 112, 60)
    views = changing_light(np.random.default_rng(SCORE), 112, 12, alike=2).train
    pairs = list(zip(views[::2], views[1::2], strict=True))
    table, after = transferred("generated loom", scene, pairs, 900)
    columns = {}
    for number, ((given, other), made) in enumerate(zip(pairs[:2], after, strict=False), 1):
        columns |= {f"photo {number}": [truth(given)], f"far side {number}": [made], f"truth {number}": [truth(other)]}
    draw("priors-place", columns)
    return table


@row("priors-place-statue", needs=["formats/colmap_statue"])
@one_thread
def statue():
    import rayloom

    def halves(view):
        camera, pixels = view.camera, view.pixels()
        cut = math.ceil(camera.width / 2)
        cameras = replace(camera, width=cut), replace(camera, width=camera.width - cut, cx=camera.cx - cut)
        return [rayloom.View(view.name, *half) for half in zip(cameras, np.hsplit(pixels, [cut]), strict=True)]

    scene = rayloom.load_scene(data("formats/colmap_statue"), downscale=4, hold_out=8)
    return transferred("colmap_statue", scene, list(map(halves, scene.test)), 1500)[0]
