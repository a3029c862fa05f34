"""NeRF-VAE and ShaRF, on a small generated class. Its instances are stout and unlike, so a few seconds teach it."""

import shutil
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import numpy as np
import pytest
import torch
import trimesh
from layouts import write_srn
from PIL import Image
from research.test_priors import over_white, weights
from safetensors import numpy as tensor_files
from safetensors import safe_open
from training.test_ranks import torchrun

import rayloom
from rayloom.geometry.cameras import look_at, unit
from rayloom.research.priors.inferring import drawn_views
from rayloom.research.priors.latent.conditional import WeightDelta
from rayloom.research.priors.latent.family import LatentFamily
from rayloom.research.priors.latent.posed import Posed
from rayloom.research.priors.starts.fields import SceneFamily
from rayloom.scenes import classes
from rayloom.scenes.photos import Photos
from rayloom.scenes.raytracer import Block, Material, trace
from rayloom.scenes.writers import write_blender
from rayloom.training.metrics import ground_truth, psnr

STORED = Path(__file__).parents[1] / "stored" / "priors-2"
SMALL = {"voxels": 16, "code": 16, "inner_batch": 192}
rng = np.random.default_rng


def box(generator, train_views, test_views=0):
    """A scene of one box, of any size, place and colour, and that box."""
    albedo = generator.uniform(0.05, 1, (3, 1)) ** 2.2
    shape = Block(generator.uniform(-0.15, 0.15, 3), generator.uniform(0.3, 0.8, 3), Material(lambda _: albedo))
    turns = generator.uniform(0, 7) + 2.4 * np.arange(train_views + test_views)
    places = (2.6 * unit(np.array([np.cos(turn), np.sin(turn), generator.uniform(-0.3, 0.8)])) for turn in turns)
    cameras = [rayloom.Camera.centred(look_at(place, (0, 0, 0)), 32, 32, 0.7) for place in places]
    views = [rayloom.View(f"{number:03}", camera, trace(camera, [shape])) for number, camera in enumerate(cameras)]
    return rayloom.Scene(views[:train_views], views[train_views:]), shape


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scene-priors")
    for number in range(25):
        scene, shape = box(rng(number), 3)
        write_blender(scene, instance := folder / "boxes" / f"box_{number:04}")
        (instance / "mesh.ply").write_bytes(classes.mesh_file([shape]))
    return folder


@pytest.fixture(scope="module")
def scenes(folder):
    return [rayloom.load_scene(path) for path in sorted((folder / "boxes").glob("box_*"))]


@pytest.fixture(scope="module")
def unseen():
    return [box(rng([1, number]), 2, 4)[0] for number in range(4)]


@pytest.fixture(scope="module")
def vae(folder):
    return rayloom.train_prior(folder / "boxes", folder / "vae", kind="vae", steps=250, channels=16, **SMALL)


def learn_sharf(scenes, out=None, **settings):
    few = [replace(scene, train=scene.train[:2]) for scene in scenes[:8]]
    return rayloom.train_prior(few, out, kind="sharf", steps=100, fit_steps=30, **SMALL, **settings)


@pytest.fixture(scope="module")
def sharf(scenes, folder):
    return learn_sharf(scenes, folder / "sharf")


def frames(model, one):
    return [rayloom.render_view(model, view.camera) for view in one.test]


def score(models, boxes):
    pairs = (
        (frame.rgb, ground_truth(view.pixels()))
        for model, one in zip(models, boxes, strict=True)
        for frame, view in zip(frames(model, one), one.test, strict=True)
    )
    return fmean(psnr(*pair) for pair in pairs)


def posed(prior, views):
    return Posed(Photos.load(views, quiet=True), prior.record.start.space, None)


def test_the_gradient_of_a_delta_agrees_with_finite_differences(scenes):
    family = LatentFamily.of(scenes[:2], "vae", 0, SMALL)
    model, batches = family.start, [instance.rays(instance.views, 256, rng(0)) for instance in family.instances]
    model.field.settings = replace(model.field.settings, cutoff=0, negligible=0)
    delta = WeightDelta(*(part.detach().requires_grad_() for part in model.decode(model.sampled(rng(0)).repeat(2, 1))))
    slopes = torch.autograd.grad(model.data_loss(delta, batches)[0], delta)
    for name, slope in zip(WeightDelta._fields, slopes, strict=True):
        moved = (delta._replace(**{name: getattr(delta, name) + h * slope / slope.norm()}) for h in (0.01, -0.01))
        above, below = (model.data_loss(one, batches)[1] * 3 * 512 / 2 for one in moved)
        assert (above - below) / 0.02 == pytest.approx(float(slope.norm()), rel=0.1)


def test_one_pass_of_the_encoder_beats_a_field_fitted_to_the_views_and_anothers_latent(vae, unseen, tmp_path):
    runs = [rayloom.fit_prior(vae, one, tmp_path / str(number)) for number, one in enumerate(unseen)]
    fitted = [rayloom.train(one, tmp_path / "fitted", steps=40, batch=4096, force=True) for one in unseen]
    assert runs[0].record.tally.steps == 0
    assert score(runs, unseen) > score(fitted, unseen)
    assert score(runs, unseen) > score(runs[::-1], unseen) + 1
    refined = rayloom.fit_prior(vae, unseen[0], tmp_path / "refined", steps=30)
    given = [replace(unseen[0], test=unseen[0].train)]
    assert score([refined], given) > score(runs[:1], given) + 0.5


def test_the_encoder_takes_any_number_of_views_in_any_order(vae, unseen):
    views = [*unseen[0].train, *unseen[0].test]
    all_six, reversed_six, one = (
        torch.cat(vae.module.infer(posed(vae, some), vae.record.recipe, rng(0)))
        for some in (views, views[::-1], views[:1])
    )
    assert torch.allclose(all_six, reversed_six, atol=1e-4)
    assert not torch.allclose(all_six, one, atol=0.1)


def test_samples_of_the_posterior_differ_most_where_nothing_was_seen(vae, unseen):
    """Each box is given once from either side. Whichever that is, it is the surer one."""
    seen, hidden, refining = [], [], vae.record.recipe.model_copy(update={"fit_steps": 30})
    for one in unseen:
        for given, other in (one.train, one.train[::-1]):
            posterior = vae.module.infer(posed(vae, [given]), refining, rng(0))
            spread = drawn_views(vae.module, posterior, [given.camera, other.camera], 8, rng(0)).var(0)
            seen.append(spread[0].mean())
            hidden.append(spread[1].mean())
    assert fmean(hidden) > 1.1 * fmean(seen)


@pytest.mark.parametrize("kind", ["vae", "sharf"])
def test_samples_of_the_prior_differ_and_each_is_one_solid_from_all_sides(command, kind, request, unseen, tmp_path):
    prior, views = request.getfixturevalue(kind), []
    for seed in (0, 1):
        assert command("prior", "sample", prior.path, "--seed", seed, "--out", tmp_path / str(seed))[0] == 0
        views.append(frames(rayloom.load(tmp_path / str(seed)), unseen[0]))
    assert psnr(views[0][0].rgb, views[1][0].rgb) < 45
    # A surface that one camera sees must lie within the outline that the next one sees.
    (first, second), cameras = views[0][:2], [view.camera for view in unseen[0].test]
    rows, columns = np.nonzero(first.alpha > 0.6)
    rays = np.stack([(columns + 0.5 - 16) / cameras[0].fx, (rows + 0.5 - 16) / cameras[0].fy, np.ones(len(rows))])
    points = np.vstack([rays * first.depth[rows, columns], np.ones(len(rows))])
    x, y, z, _ = np.linalg.inv(cameras[1].world_from_camera) @ cameras[0].world_from_camera @ points
    within = second.alpha[tuple((16 + cameras[1].fx * np.stack([y, x]) / z).astype(int).clip(0, 31))]
    assert len(rows) > 20
    assert within.mean() > 1.5 * second.alpha.mean()


def test_the_scaffold_beats_the_codes_alone_on_the_other_views(sharf, scenes, unseen, tmp_path):
    codes = learn_sharf(scenes, scaffold=False)
    with_it, without = (
        score([rayloom.fit_prior(prior, one, tmp_path, views=["000"], force=True) for one in unseen], unseen)
        for prior in (sharf, codes)
    )
    assert with_it > without


def test_another_appearance_keeps_the_outline_and_brings_its_colour(command, sharf, unseen, tmp_path):
    def painted(one, channel):
        def paint(view):
            return replace(
                view, image=np.uint8(view.pixels() * [0, 0, 0, 1] + 40 + 150 * np.eye(4)[channel] - [0, 0, 0, 40])
            )

        return rayloom.Scene(list(map(paint, one.train)))

    write_blender(painted(unseen[0], 0), tmp_path / "red")
    write_blender(painted(unseen[1], 2), tmp_path / "blue")
    flags = "prior", "fit", sharf.path, tmp_path / "red" / "train" / "000.png", "--out"
    assert command(*flags, tmp_path / "own")[0] == 0
    assert command(*flags, tmp_path / "swapped", "--appearance", tmp_path / "blue" / "train" / "001.png")[0] == 0
    own, swapped = (frames(rayloom.load(tmp_path / name), unseen[0])[0] for name in ("own", "swapped"))
    assert np.array_equal(own.alpha, swapped.alpha)
    own_redness, swapped_redness = (frame.rgb[frame.alpha > 0.6].mean(0) @ [1, 0, -1] for frame in (own, swapped))
    assert own_redness > 20 > -20 > swapped_redness


def test_scaffolds_come_from_meshes_that_fit_and_else_from_silhouettes(folder, tmp_path, caplog):
    copies = [shutil.copytree(folder / "boxes" / f"box_000{n}", tmp_path / str(n)) for n in range(4)]
    mesh = trimesh.load_mesh(copies[1] / "mesh.ply")
    mesh.apply_scale(100).export(copies[1] / "mesh.ply")
    (copies[2] / "mesh.ply").write_bytes(b"ply\n")
    (copies[3] / "mesh.ply").unlink()
    scenes = list(map(rayloom.load_scene, copies))
    family = LatentFamily.of(scenes, "sharf", 0, {})
    hulls = [instance.scaffold for instance in LatentFamily.of(scenes, "sharf", 0, {"meshes": False}).instances]
    same = [np.array_equal(instance.scaffold, hull) for instance, hull in zip(family.instances, hulls, strict=True)]
    assert same == [False, True, True, True]
    assert "2 meshes cannot be used" in caplog.text
    volume = family.instances[0].scaffold.sum() / 255 / (family.start.resolution * family.start.field.space.scale) ** 3
    assert volume == pytest.approx(trimesh.load_mesh(copies[0] / "mesh.ply").volume, rel=0.15)
    assert hulls[0].sum() > family.instances[0].scaffold.sum()


@pytest.mark.parametrize("kind", ["vae", "sharf"])
def test_srn_folders_in_any_frame_and_unit_are_learnt_alike(command, kind, scenes, tmp_path):
    moved, errors = np.diag([300.0, 300, 300, 1]) + 1e5 * np.eye(4, k=3), []
    for name, new_from_world in {"near": np.eye(4), "far": moved}.items():
        for number, scene in enumerate(map(over_white, scenes[:3])):
            views = [replace(view, camera=view.camera.moved(new_from_world)) for view in scene.train]
            write_srn(rayloom.Scene(views), tmp_path / name / str(number))
        flags = "--kind", kind, "--steps", 5, "--voxels", 12, "--fit-steps", 3, "--json"
        errors.append(command("prior", "train", tmp_path / name, "--out", tmp_path / f"{name}.prior", *flags)[1])
    assert errors[0]["adapted_psnr"] == pytest.approx(errors[1]["adapted_psnr"], abs=0.5)
    photo = tmp_path / "far" / "0" / "rgb" / "001.png"
    assert command("prior", "fit", tmp_path / "far.prior", photo, "--out", tmp_path / "run")[0] == 0
    assert "do not look at" in command("prior", "fit", tmp_path / "near.prior", photo, "--out", tmp_path / "no")[2]


def before(scene, colour):
    """Its photos are opaque, over one colour."""
    laid = ([replace(v, image=ground_truth(v.pixels(), colour)) for v in views] for views in (scene.train, scene.test))
    return rayloom.Scene(*laid)


def test_each_instance_may_have_a_backdrop_of_its_own(scenes, caplog):
    mixed = [scenes[0], before(scenes[1], (1, 1, 1)), before(scenes[2], (0, 0, 0))]
    clean, family = (LatentFamily.of(some, "sharf", 0, SMALL | {"meshes": False}) for some in (scenes[:3], mixed))
    for one, other in zip(family.instances, clean.instances, strict=True):
        assert one.scaffold.mean() == pytest.approx(other.scaffold.mean(), rel=0.4)
    start = SceneFamily.of(mixed, "object", "reptile", 1, 0, {}, family.description.capture)
    assert [start.backdrops[instance] for instance in start.instances] == [None, (1, 1, 1), (0, 0, 0)]
    assert "backdrop" not in caplog.text


def test_a_model_is_shown_before_the_backdrop_of_its_photos(vae, unseen, tmp_path, caplog):
    dark = before(unseen[0], (0, 0, 0))
    rayloom.fit_prior(vae, dark, tmp_path / "dark")
    assert score([rayloom.load(tmp_path / "dark")], [dark]) > 12
    assert "backdrop" not in caplog.text
    cluttered = [replace(view, image=rng(0).integers(256, size=(32, 32, 3), dtype=np.uint8)) for view in dark.train]
    rayloom.fit_prior(vae, rayloom.Scene(cluttered), tmp_path / "cluttered")
    assert "no plain backdrop" in caplog.text


def test_what_is_inferred_is_a_model_like_any_other(command, vae, sharf, unseen, tmp_path):
    write_blender(unseen[0], scene := tmp_path / "scene")
    run = tmp_path / "run"
    assert command("prior", "fit", vae.path, scene, "--out", run, "--json")[1]["steps"] == 0
    assert np.asarray(Image.open(run / "uncertainty.png"))[-96:].min() < 230
    assert command("eval", run, "--json")[1]["psnr"] > 13
    assert command("mesh", run, "--out", tmp_path / "box.ply")[0] == 0
    assert 0.6 < trimesh.load_mesh(tmp_path / "box.ply").extents.max() < 1.4
    assert command("bake", run, "--seconds", 0, "--out", tmp_path / "baked")[0] == 0
    mean, baked = (frames(rayloom.load(path), unseen[0])[0].rgb for path in (run, tmp_path / "baked"))
    assert psnr(mean, baked) > 20
    drawn = rayloom.fit_prior(vae, scene, tmp_path / "drawn", sample=True)
    assert 15 < psnr(mean, frames(drawn, unseen[0])[0].rgb) < 60
    assert command("train", scene, "--prior", sharf.path, "--steps", 2, "--out", run, "--force")[0] == 0
    assert not (run / "uncertainty.png").exists()
    assert command("info", vae.path, "--json")[1]["kind"] == "vae"


def test_a_run_from_a_prior_refuses_a_teacher_where_a_new_run_would(vae, unseen, tmp_path):
    timed = rayloom.Scene([replace(view, time=at) for at, view in enumerate(unseen[0].train)])
    with pytest.raises(rayloom.RayloomError, match="does not go with a scene that moves"):
        rayloom.train(timed, tmp_path / "run", prior=vae, steps=2, teacher=0.25)


def test_two_ranks_learn_what_one_process_does(scenes, tmp_path):
    instances, options = (
        [str(scene.source) for scene in scenes[:3]],
        {"steps": 4, "tasks": 3, "voxels": 12, "threads": 1},
    )
    calls = (
        f"rayloom.train_prior({instances}, {str(tmp_path / k)!r}, kind={k!r}, **{options})" for k in ("vae", "sharf")
    )
    (tmp_path / "both.py").write_text("\n".join(["import rayloom", *calls]), encoding="utf-8")
    done = torchrun(2, tmp_path / "both.py")
    assert done.returncode == 0, done.stderr
    for kind in ("vae", "sharf"):
        alone = rayloom.train_prior(instances, kind=kind, **options | {"threads": 3})
        moved = weights(alone) - weights(replace(alone, module=alone.record.module()))
        assert (weights(rayloom.load_prior(tmp_path / kind)) - weights(alone)).norm() < 0.05 * moved.norm()


def test_mistakes_are_named_and_write_nothing(command, vae, sharf, folder, tmp_path):
    out, boxes, one = tmp_path / "out", folder / "boxes", folder / "boxes" / "box_0000"
    with safe_open(vae.path, "numpy") as file:
        (key, text), tensors = *file.metadata().items(), tensor_files.load_file(vae.path)
    tensor_files.save_file(tensors, tmp_path / "damaged", {key: text.replace('"finest":14', '"finest":9000')})
    for arguments, words in [
        (("train", one, "--kind", "vae"), "a scene for each "),
        (("train", boxes, "--kind", "vae", "--no-scaffold"), "no setting 'scaffold'"),
        (("train", boxes, "--kind", "sharf", "--voxels", 1000), "voxels"),
        (("fit", vae.path, one, "--appearance", one), "of the kind sharf"),
        (("fit", sharf.path, one, "--sample"), "of the kind vae"),
        (("fit", sharf.path, one, "--appearance", tmp_path / "none"), "does not exist"),
        (("sample", STORED.with_name("priors-1") / "object.safetensors"), "no samples"),
        (("sample", tmp_path / "damaged"), "damaged"),
    ]:
        code, _, message = command("prior", *arguments, "--out", out)
        assert (code, out.exists()) == (2, False), arguments
        assert words in message


@pytest.mark.parametrize("kind", ["vae", "sharf"])
def test_priors_that_earlier_releases_wrote_show_what_they_did(kind, tmp_path):
    prior = rayloom.load_prior(STORED / f"{kind}.safetensors")
    camera = prior.record.start.capture.train["000"]
    given = rayloom.Scene([rayloom.View("given", camera, STORED / "given.png")])
    now = rayloom.render_view(rayloom.fit_prior(prior, given, tmp_path, steps=0), camera).rgb
    before = np.asarray(Image.open(STORED / f"{kind}.png"))
    assert before.std() > 20
    assert psnr(now, before) > 45
