"""Learned initialisations, on small generated classes."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from layouts import write_srn
from PIL import Image
from safetensors import numpy as tensor_files
from safetensors import safe_open
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from training.test_ranks import torchrun

import rayloom
from rayloom.research.priors.instances import find_instances
from rayloom.research.priors.meta import maml, reptile
from rayloom.research.priors.starts.pictures import PictureFamily, unrolled_error
from rayloom.research.signals.network import CoordinateNetwork, Design
from rayloom.research.signals.tasks import Pixels, Projections, decibels
from rayloom.scenes import classes
from rayloom.scenes.writers import write_blender
from rayloom.training.metrics import ground_truth, psnr

STORED = Path(__file__).parents[1] / "stored" / "priors-1"
rng = np.random.default_rng


def weights(prior):
    return parameters_to_vector(prior.module.parameters()).detach()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("priors")
    for name in ("faces", "phantoms"):
        rayloom.generate_class(name, folder / name, count=40, size=24)
        rayloom.generate_class(name, folder / f"new-{name}", count=1, size=24, seed=1)
    return folder


@pytest.fixture(scope="module")
def faces(folder):
    return rayloom.train_prior(folder / "faces", folder / "faces.prior", steps=120, inner_batch=256)


@pytest.fixture(scope="module")
def phantoms(folder):
    return rayloom.train_prior(folder / "phantoms", folder / "phantoms.prior", task="ct", steps=80, width=32)


def over_white(scene):
    """As SRN's photos are: opaque."""
    return replace(scene, train=[replace(view, image=ground_truth(view.pixels())) for view in scene.train])


@pytest.fixture(scope="module")
def chairs(folder):
    for number in range(12):
        write_srn(over_white(classes.chair(rng(number), 32, 8)), folder / "chairs" / "chairs_train" / f"{number:02}")
    write_srn(over_white(classes.chair(rng(99), 32, 5)), folder / "new-chair")
    return rayloom.train_prior(folder / "chairs", folder / "chairs.prior", steps=50, inner_steps=16)


@pytest.mark.parametrize("task", ["image", "ct"])
def test_the_maml_gradient_agrees_with_finite_differences(task):
    picture, design = classes.phantom(rng(0), 12) / 255, {"encoding": "none", "network": "siren", "scale": 10}
    network = CoordinateNetwork(Design(channels=1, output="linear", width=8, depth=2, **design)).double()
    unseen = Pixels.of(picture).to(torch.float64)
    seen = unseen.pick(slice(None, None, 3)) if task == "image" else Projections.of(picture, [10, 70]).to(torch.float64)
    start = parameters_to_vector(network.parameters()).detach()

    def error_from(weights):
        vector_to_parameters(weights.clone(), network.parameters())
        return unrolled_error(network, seen, unseen, steps=3, rate=0.1)

    exact = parameters_to_vector(torch.autograd.grad(error_from(start), list(network.parameters())))
    nudges = 1e-6 * torch.eye(len(start), dtype=torch.float64)
    measured = torch.stack([(error_from(start + h) - error_from(start - h)).detach() / 2e-6 for h in nudges])
    assert (exact - measured).norm() < 1e-5 * measured.norm()
    # The second derivatives matter here: without them the gradient would be the plain one at the adapted weights.
    vector_to_parameters(start.clone(), network.parameters())
    for _ in range(3):
        slope = parameters_to_vector(torch.autograd.grad(seen.loss(network), list(network.parameters())))
        vector_to_parameters(parameters_to_vector(network.parameters()).detach() - 0.1 * slope, network.parameters())
    first_order = parameters_to_vector(torch.autograd.grad(unseen.loss(network), list(network.parameters())))
    assert (first_order - measured).norm() > 0.1 * measured.norm()


def test_one_step_of_reptile_is_the_plain_gradient_and_neither_kind_moves_the_start():
    picture, settings = torch.rand(8, 8, 3, generator=torch.Generator().manual_seed(0)), {"inner_steps": 1, "width": 8}
    family = PictureFamily.of([picture], "image", "reptile", 1, 0, settings)
    before, copy = parameters_to_vector(family.start.parameters()).detach(), family.new_copy()
    plain = parameters_to_vector(torch.autograd.grad(Pixels.of(picture).loss(copy), list(copy.parameters())))
    found = parameters_to_vector(reptile(family, copy, rng(0))[0])
    assert (found / family.recipe.inner_rate - plain).norm() < 1e-3 * plain.norm()
    maml(family, copy, rng(0))
    assert torch.equal(parameters_to_vector(family.start.parameters()), before)


def test_a_new_picture_takes_two_steps(command, faces, folder, tmp_path):
    new = folder / "new-faces" / "face_0000.png"
    facts = command("prior", "fit", faces.path, new, "--out", tmp_path / "fit", "--json")[1]
    unlearnt = replace(faces, module=faces.record.start.module())
    assert facts["steps"] == 2
    assert facts["psnr"] > 5 + max(rayloom.fit_prior(unlearnt, new, learning_rate=r).facts()["psnr"] for r in (0.1, 1))
    assert rayloom.sample(tmp_path / "fit", size=50).shape == (50, 50, 3)
    further = command("fit", "image", new, "--prior", faces.path, "--steps", 40, "--out", tmp_path / "more", "--json")[
        1
    ]
    assert further["steps"] == 42
    assert further["psnr"] > facts["psnr"] + 1


def test_pictures_may_be_grey_and_of_any_shape(faces):
    face = classes.face(rng(0), 40)
    assert rayloom.fit_prior(faces, face[:, 4:-4, 1]).facts()["psnr"] > 17
    mixed = rayloom.train_prior([face, face[5:], face[:, 9:, 0]], kind="reptile", steps=2)
    assert mixed.facts() | {"members": 3, "task": "image", "kind": "reptile"} == mixed.facts()


def test_a_stray_file_neither_joins_a_class_nor_decides_its_task(folder, tmp_path):
    pictures = shutil.copytree(folder / "faces", tmp_path / "faces")
    np.save(pictures / "attributes.npy", np.ones((40, 10)))
    assert find_instances(pictures, None) == ("image", sorted(pictures.glob("*.png")))
    for task, shape in {"ct": (8, 8), "image": (8, 8, 3)}.items():
        (arrays := tmp_path / task).mkdir()
        shutil.copy(pictures / "face_0000.png", arrays / "a_preview.png")
        for name in "bc":
            np.save(arrays / name, np.ones(shape))
        assert find_instances(arrays, None) == (task, [arrays / "b.npy", arrays / "c.npy"])


def test_four_projections_give_a_slice_in_the_sinograms_own_units(phantoms, folder):
    truth, angles = classes.phantom(rng(99), 24) / 255, np.arange(4) * 45.0
    unlearnt = replace(phantoms, module=phantoms.record.start.module())
    learnt, random = (rayloom.fit_prior(p, truth, projections=4).facts()["psnr"] for p in (phantoms, unlearnt))
    assert learnt > random + 3
    sinogram = 700 * 24 * Projections.of(truth, angles).measurements.numpy()
    found = rayloom.fit_prior(phantoms, sinogram, angles=angles, size=24).sample() / 700
    assert decibels(torch.tensor(found - truth)) > random + 3


def test_a_rate_that_overshoots_is_lowered_in_a_fit_and_named_in_learning(phantoms, folder):
    new = folder / "new-phantoms" / "phantom_0000.png"
    assert rayloom.fit_prior(phantoms, new, projections=4, learning_rate=1, steps=20).facts()["psnr"] > 15
    with pytest.raises(rayloom.RayloomError, match="lower `inner_rate=`"):
        rayloom.train_prior(folder / "phantoms", task="ct", kind="reptile", steps=3, inner_rate=100, width=8)


def test_one_view_of_a_new_chair_gives_a_whole_model(command, chairs, folder, tmp_path):
    out, photo = tmp_path / "run", folder / "new-chair" / "rgb" / "000.png"
    facts = command("prior", "fit", chairs.path, photo, "--out", out, "--json")[1]
    assert (facts["train_views"], facts["test_views"]) == (1, 4)
    unlearnt = replace(chairs, module=chairs.record.start.module())
    random = rayloom.fit_prior(unlearnt, folder / "new-chair", tmp_path / "random", views="000")
    learnt, random = (rayloom.evaluate(model, lpips=False).psnr for model in (out, random))
    assert learnt > random + 1.5
    orbit = rayloom.render(out, tmp_path / "orbit", cameras="orbit", frames=4)
    pictures = [np.asarray(Image.open(path)) for path in orbit]
    assert all(picture.std() > 20 for picture in pictures)
    assert psnr(pictures[0], pictures[2]) < 25  # It goes round, though only one side was seen.


def test_training_goes_on_from_a_prior_and_resumes(command, chairs, folder, tmp_path):
    flags = ("train", folder / "new-chair", "--hold-out", 2, "--prior", chairs.path, "--out", tmp_path, "--batch", 4096)
    assert command(*flags, "--finest", 99)[0] == 2
    assert command(*flags, "--steps", 5)[0] == 0
    assert command(*flags, "--steps", 10, "--resume", "--json")[1]["steps"] == 10
    run = rayloom.load(tmp_path)
    assert run.capture.around
    without = rayloom.train(folder / "new-chair", tmp_path / "without", hold_out=2, batch=4096, steps=10)
    assert rayloom.evaluate(run).psnr > rayloom.evaluate(without).psnr + 1


@pytest.mark.parametrize("kind", ["reptile", "maml"])
def test_adapting_to_a_photo_carries_its_light_to_the_far_side(loom, kind, tmp_path):
    tints = rng(0).uniform(0.4, 1, (len(loom.train), 3))

    def tinted(view, tint):
        return replace(view, image=(view.pixels() * [*tint, 1]).astype(np.uint8))

    prior = rayloom.train_prior(rayloom.Scene([*map(tinted, loom.train, tints)]), kind=kind, steps=40, table_bits=12)
    near, far = loom.test[0], loom.test[2]
    truths, renders = [], []
    for name, tint in {"red": (1, 0.5, 0.4), "blue": (0.4, 0.5, 1)}.items():
        run = rayloom.fit_prior(prior, rayloom.Scene([tinted(near, tint)]), tmp_path / name, steps=20)
        renders.append(rayloom.render_view(run, far.camera).rgb.mean((0, 1)))
        truths.append(ground_truth(tinted(far, tint).pixels()).mean((0, 1)))
    change, wanted = np.subtract(*renders), np.subtract(*truths)
    assert np.linalg.norm(change - wanted) < 0.5 * np.linalg.norm(wanted)


def test_a_photo_of_a_place_is_known_by_its_name_wherever_it_lies(command, tmp_path):
    assert command("prior", "generate", "lights", "--count", 8, "--size", 24, "--out", tmp_path / "place")[0] == 0
    facts = command("prior", "train", tmp_path / "place", "--steps", 1, "--out", tmp_path / "p", "--json")[1]
    assert (facts["task"], facts["members"]) == ("place", 8)
    for name, code in (("003.png", 0), ("stranger.png", 2)):
        shutil.copy(tmp_path / "place" / "train" / "003.png", tmp_path / name)
        assert command("prior", "fit", tmp_path / "p", tmp_path / name, "--out", tmp_path / name[:3])[0] == code


def test_two_ranks_learn_what_one_process_does(folder, tmp_path):
    flags = "--steps", 5, "--tasks", 3, "--width", 16, "--threads", 1, "--json"
    done = torchrun(2, "-m", "rayloom", "prior", "train", folder / "faces", "--out", tmp_path / "p", *flags)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["steps"] == 5
    assert [path.name for path in tmp_path.iterdir()] == ["p"]
    alone = rayloom.train_prior(folder / "faces", steps=5, tasks=3, width=16, threads=3)
    moved = weights(alone) - weights(replace(alone, module=alone.record.start.module()))
    assert (weights(rayloom.load_prior(tmp_path / "p")) - weights(alone)).norm() < 0.02 * moved.norm()


def test_mistakes_are_named_and_write_nothing(command, faces, chairs, folder, tmp_path):
    out, face = tmp_path / "out", folder / "faces" / "face_0000.png"
    chair = classes.chair(rng(0), 32, 6)
    shift = np.eye(4) + 50 * np.eye(4, k=3)
    write_blender(chair, tmp_path / "apart" / "a")
    moved = [replace(view, camera=view.camera.moved(shift)) for view in chair.train]
    write_blender(rayloom.Scene(moved), tmp_path / "apart" / "b")
    shutil.copytree(folder / "faces", tmp_path / "broken")
    (tmp_path / "broken" / "face_0007.png").write_bytes(face.read_bytes()[:200])
    for arguments, words in [
        (("prior", "train", tmp_path / "none"), "does not exist"),
        (("prior", "train", folder / "new-faces"), "at least 2"),
        (("prior", "train", tmp_path / "broken"), "face_0007.png"),
        (("prior", "train", tmp_path / "apart"), "one frame"),
        (("prior", "train", folder / "chairs", "--task", "ct"), "class of scenes"),
        (("prior", "train", folder / "faces", "--finest", 9), "no setting 'finest'"),
        (("prior", "train", folder / "faces", "--inner-steps", 0), "inner_steps"),
        (("prior", "fit", face, face), "not a prior"),
        (("prior", "fit", faces.path, face, "--views", "a"), "no --views"),
        (("prior", "fit", faces.path, face, "--steps", -1), "0 or more"),
        (("prior", "fit", chairs.path, face), "no pose"),
        (("prior", "fit", chairs.path, folder / "new-chair", "--views", "a"), "no view 'a'"),
        (("prior", "fit", chairs.path, tmp_path / "apart" / "b"), "do not look at"),
        (("fit", "ct", face, "--prior", faces.path), "task image"),
        (("train", folder / "new-chair", "--prior", faces.path), "not for scenes"),
        (("train", folder / "new-chair", "--prior", chairs.path, "--method", "nerf"), "own method"),
    ]:
        code, _, message = command(*arguments, "--out", out)
        assert (code, out.exists()) == (2, False), arguments
        assert words in message
    before = faces.path.read_bytes()
    assert "--force" in command("prior", "train", folder / "faces", "--out", faces.path)[2]
    assert faces.path.read_bytes() == before


def test_a_damaged_or_newer_file_is_refused(faces, tmp_path):
    content, path = faces.path.read_bytes(), tmp_path / "prior"
    with safe_open(faces.path, "numpy") as file:
        (key, text), tensors = *file.metadata().items(), tensor_files.load(content)
    for damaged, words in [
        (content[:-9], "damaged"),
        (content[:-1] + bytes([content[-1] ^ 1]), "checksum"),
        (tensor_files.save(tensors), "not a prior"),
        (tensor_files.save(tensors, {key: text.replace('"format":1', '"format":99')}), "newer"),
        (tensor_files.save(tensors, {key: text.replace('"width":64', '"width":32')}), "does not fit"),
    ]:
        path.write_bytes(damaged)
        with pytest.raises(rayloom.RayloomError, match=words):
            rayloom.load_prior(path)


def test_priors_that_earlier_releases_wrote_show_what_they_did():
    assert rayloom.info(STORED / "image.safetensors")["format"] == 1
    adapted = rayloom.fit_prior(STORED / "image.safetensors", STORED / "face.png").sample()
    prior = rayloom.load_prior(STORED / "object.safetensors")
    start = rayloom.render_view(prior.module, prior.record.start.capture.train["000"]).rgb
    for now, name in ((np.rint(255 * adapted).astype(np.uint8), "adapted.png"), (start, "start.png")):
        before = np.asarray(Image.open(STORED / name))
        assert before.std() > 10
        assert psnr(now, before) > 45


def test_generated_instances_vary_and_repeat():
    for make in (
        classes.face,
        classes.phantom,
        lambda generator, size: classes.chair(generator, size, 1).train[0].pixels(),
    ):
        first, again, other = (make(rng(seed), 32) for seed in (0, 0, 1))
        assert np.array_equal(first, again)
        assert abs(first.astype(int) - other).mean() > 3
