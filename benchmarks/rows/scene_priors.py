"""NeRF-VAE and ShaRF beside the learned start, and beside their controls, on the same unseen chairs.

The two methods run with their defaults. Each control gets its own learning rate, found on other chairs.
"""

import statistics
import time
from functools import cache, partial

import numpy as np

from benchmarks.harness import WORK, climb, one_thread, row, scratch
from benchmarks.rows.priors import LEARN, SCORE, TUNE, draw, generated, seen, truth

PRIORS = {
    "reptile": {"kind": "reptile", "steps": 1000},
    "vae": {"kind": "vae", "steps": 2400},
    "sharf": {"kind": "sharf", "steps": 2000},
    "silhouettes": {"kind": "sharf", "steps": 2000, "meshes": False},
    "codes": {"kind": "sharf", "steps": 2000, "scaffold": False},
    "sharf-longer": {"kind": "sharf", "steps": 4800},
    "codes-longer": {"kind": "sharf", "steps": 4800, "scaffold": False},  # About the CPU time of "sharf".
}


@cache
def learnt(name):
    """The prior, and the CPU seconds that it took with loading. One that lies in the work folder is used again."""
    import rayloom

    chairs, path, note = WORK / "chairs", WORK / f"{name}.prior", WORK / f"{name}.seconds"
    if not chairs.exists():
        rayloom.generate_class("chairs", chairs, seed=LEARN)
    if not note.exists():
        began = time.process_time()
        rayloom.train_prior(chairs, path, force=True, threads=1, **PRIORS[name])
        note.write_text(f"{time.process_time() - began:.0f}")
    return rayloom.load_prior(path), int(note.read_text())


def fitted(name, chair, views, rate=None, **options):
    import rayloom

    names = [view.name for view in chair.train[:views]]
    return rayloom.fit_prior(learnt(name)[0], chair, scratch("chair"), views=names, learning_rate=rate, **options)


def from_nothing(chair, views, rate, table_rate):
    """The priors' own field, in the box that they found for the class."""
    from rayloom.research.priors.starts.fields import descend
    from rayloom.scenes.photos import Photos
    from rayloom.training.ray_sampler import RaySampler

    start = learnt("vae")[0].record.start
    field, sampler = start.module(), RaySampler(Photos.load(chair.train[:views], quiet=True), start.space, 0.65, None)
    descend(field, sampler, 100, rate, 512, np.random.default_rng(0), table_rate / rate)
    return field


def score(models, chairs):
    from rayloom.training.metrics import psnr

    pairs = zip(models, chairs, strict=True)
    return statistics.fmean(psnr(seen(model, view), truth(view)) for model, one in pairs for view in one.test)


@row("priors-scenes")
@one_thread
def scenes():
    from rayloom.scenes.classes import chair

    make = partial(chair, size=64, train_views=2, test_views=6)
    tuning, scored, table = generated(make, TUNE, 4), generated(make, SCORE, 16), []

    def line(label, name, fit, counts, rates=()):
        """Add it to the table. Returns its models for each count of views."""
        if rates:
            rates = climb(lambda *tried: score([fit(one, counts[0], *tried) for one in tuning], tuning), rates)[1]
        models = {views: [fit(one, views, *rates) for one in scored] for views in counts}
        effort = {"steps": PRIORS[name]["steps"], "learning (CPU s)": learnt(name)[1]} if name else {}
        scores = {f"{n} view{'s' * (n > 1)} (dB)": round(score(models[n], scored), 2) for n in sorted(counts)}
        table.append({"method": label, **effort, **scores})
        print(table[-1], rates, flush=True)
        return models

    def anothers(one, views):
        return vae[views][scored.index(one) - 1]

    def refined(one, views):
        return fitted("vae", one, views, steps=50)

    start = line("learned start (Reptile)", "reptile", partial(fitted, "reptile"), [1, 2], [0.0125])
    vae = line("NeRF-VAE, one pass", "vae", partial(fitted, "vae"), [1, 2])
    better = line("NeRF-VAE, refined for 50 steps", None, refined, [1, 2])
    line("NeRF-VAE, another chair's latent", None, anothers, [2])
    alone = line("a field fitted to the views alone", None, from_nothing, [2], [0.025, 0.02])
    sharf = line("ShaRF", "sharf", partial(fitted, "sharf"), [1, 2])
    line("ShaRF, scaffolds from silhouettes", "silhouettes", partial(fitted, "silhouettes"), [1])
    codes = line("ShaRF, no scaffold", "codes", partial(fitted, "codes"), [1], [0.15])
    line("ShaRF, no scaffold, learnt longer", "codes-longer", partial(fitted, "codes-longer"), [1], [0.15])

    some = scored[:3]
    columns = {"learned start": start[1], "NeRF-VAE": vae[1], "refined": better[1], "ShaRF": sharf[1]}
    columns |= {"no scaffold": codes[1], "no prior, 2 views": alone[2]}
    shown = {"the one view": [truth(one.train[0]) for one in some], "truth": [truth(one.test[0]) for one in some]}
    for heading, models in columns.items():
        shown[heading] = [seen(model, one.test[0]) for model, one in zip(models, some, strict=False)]
    draw("priors-scenes", shown)
    return table


@one_thread
def scaffold(*names):
    """Chair by chair, the gain varies by several times its mean. So it gets more of them, and a standard error."""
    from rayloom.scenes.classes import chair

    make = partial(chair, size=64, train_views=2, test_views=6)
    tuning, scored = generated(make, TUNE, 6), generated(make, SCORE, 48)

    def scores(name):
        rates = climb(lambda rate: score([fitted(name, one, 1, rate) for one in tuning], tuning), [0.15])[1]
        return np.array([score([fitted(name, one, 1, *rates)], [one]) for one in scored])

    with_it, without = map(scores, names)
    gains = with_it - without
    figures = {
        "with the scaffold (dB)": with_it.mean(),
        "without (dB)": without.mean(),
        "gain (dB)": gains.mean(),
        "its standard error": gains.std(ddof=1) / len(gains) ** 0.5,
    }
    return [{"steps": PRIORS[names[0]]["steps"]} | {name: round(float(value), 2) for name, value in figures.items()}]


row("priors-scaffold-2000")(partial(scaffold, "sharf", "codes"))
row("priors-scaffold-4800")(partial(scaffold, "sharf-longer", "codes-longer"))
