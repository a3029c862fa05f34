"""`fit` and `sample`, on files as people save them."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import trimesh
from PIL import Image
from skimage.transform import radon

import rayloom
from rayloom import RayloomError
from rayloom.research.signals.kspace import gaussian_mask, read_mri
from rayloom.research.signals.reading import read_ct, read_image
from rayloom.research.signals.shapes import read_shape
from rayloom.research.signals.tasks import decibels, grid_points
from rayloom.scenes.classes import phantom

STORED = Path(__file__).parents[1] / "stored"
HEAD = phantom(np.random.default_rng(0), 32) / 255
ANGLES = np.linspace(0, 180, 12, endpoint=False)
SMALL = {"width": 32, "features": 32}


def waves(side):
    """The same picture at any size: 3 units wide and 2 high."""
    y, x = grid_points((2 * side, 3 * side)).view(2 * side, 3 * side, 2).numpy().transpose(2, 0, 1)
    return 0.5 + 0.4 * np.sin(2 * np.pi * np.stack([4 * x + y, x - 3 * y, 2 * x], -1))


def psnr(a, b):
    return decibels(torch.from_numpy(np.asarray(a) - b))


def saved(path, array):
    np.save(path, array)
    return path


def test_a_picture_is_fitted_with_a_searched_bandwidth_and_sampled_finer(command, tmp_path):
    Image.fromarray(np.rint(255 * waves(16)).astype(np.uint8)).save(tmp_path / "waves.png")
    flags = ["--hold-out", 4, "--steps", 150, "--width", 32, "--features", 32, "--json"]
    facts = command("fit", "image", tmp_path / "waves.png", "--out", tmp_path / "fit", *flags)[1]
    assert facts["psnr"] == facts["held_out_psnr"] > 25
    assert min(map(float, facts["search"])) < facts["scale"] < max(map(float, facts["search"]))
    assert {"comparison.png", "bandwidth.png", "fit.png"} < {path.name for path in (tmp_path / "fit").iterdir()}
    assert command("sample", tmp_path / "fit", "--size", 144, "--out", tmp_path / "large.png")[0] == 0
    assert psnr(np.asarray(Image.open(tmp_path / "large.png")) / 255, waves(48)) > 24
    assert command("info", tmp_path / "fit", "--json")[1]["psnr"] == facts["psnr"]
    fit = rayloom.load_fit(tmp_path / "fit")
    assert fit.at([[3, 40]])[0] == pytest.approx(fit.sample()[3, 40], abs=1e-4)


@pytest.mark.parametrize(
    "choice", [{"encoding": "hash"}, {"encoding": "positional", "scale": 8}, {"network": "siren", "scale": 12}], ids=str
)
def test_other_encodings_fit_a_picture_and_repeat_exactly(choice):
    first, second = (rayloom.fit("image", waves(16), steps=120, threads=2, **SMALL, **choice) for _ in range(2))
    assert first.record.scores["psnr"] > 18
    assert (first.sample() == second.sample()).all()


def test_held_out_pixels_have_no_part_in_the_fit():
    clean, spoilt = waves(8), np.zeros((16, 24, 3))
    spoilt[::2, ::2] = clean[::2, ::2]
    fits = [rayloom.fit("image", picture, stride=2, steps=10, **SMALL) for picture in (clean, spoilt)]
    assert (fits[0].sample() == fits[1].sample()).all()


def test_a_picture_reads_the_same_however_it_was_saved(tmp_path):
    grey, exif = np.rint(255 * waves(4)[..., 0]).astype(np.uint8), Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(grey)).convert("RGBA").save(tmp_path / "sideways.png", exif=exif)
    Image.fromarray(grey.astype(np.uint16) * 257).save(tmp_path / "deep.png")
    for source in (tmp_path / "sideways.png", tmp_path / "deep.png", saved(tmp_path / "floats.npy", grey / 255)):
        assert read_image(source).truth[..., 0].numpy() == pytest.approx(grey / 255)


def test_a_sinogram_reads_the_same_however_it_was_saved(tmp_path):
    angles = np.linspace(0, 180, 32, endpoint=False)  # As many as detectors, so that the shape does not tell the axes.
    sinogram = radon(HEAD * (np.hypot(*np.mgrid[-16:16, -16:16]) < 15), angles)
    clean = read_ct(sinogram, angles=angles)
    (tmp_path / "angles.csv").write_text("angle\r\n" + "\r\n".join(map(str, angles)), encoding="utf-8-sig")
    np.savez(tmp_path / "both.npz", sinogram=sinogram, theta=np.deg2rad(angles))
    Image.fromarray(sinogram.astype(np.float32)).save(tmp_path / "floats.tif")
    for task in (
        read_ct(saved(tmp_path / "rows.npy", (1e6 * sinogram.T).astype(">f4")), angles=tmp_path / "angles.csv"),
        read_ct(tmp_path / "both.npz"),
        read_ct(tmp_path / "floats.tif", angles=angles[:, None]),
    ):
        torch.testing.assert_close(task.measurements, clean.measurements)
        assert task.projector.angles == pytest.approx(angles)
    assert clean.measurements.numpy() * 32 * clean.unit == pytest.approx(sinogram.T, abs=1e-4)


@pytest.mark.parametrize(("name", "kind"), [("a.png", np.uint16), ("a.tif", np.uint16), ("a.tif", np.float32)])
def test_a_scanners_twelve_bits_are_kept(tmp_path, name, kind):
    values = np.rint(4000 * waves(8)[..., 0])
    Image.fromarray(values.astype(kind)).save(path := tmp_path / name)
    for task in (read_ct(path), read_mri(path)):
        assert task.unit == values.max()
        assert task.unit * task.truth[..., 0].numpy() == pytest.approx(values, abs=0.1)
    half = read_ct(path, downscale=2)
    assert half.unit * half.truth[..., 0].numpy() == pytest.approx(values.reshape(8, 2, 12, 2).mean((1, 3)), abs=0.1)
    angles = np.arange(16) * 10
    assert read_ct(path, angles=angles).unit == pytest.approx(read_ct(values, angles=angles).unit)


def test_counts_in_place_of_line_integrals_get_a_warning(command, tmp_path):
    sinogram, angles = radon(HEAD, ANGLES, circle=False), saved(tmp_path / "angles.npy", ANGLES)
    for name, values in {"integrals": sinogram, "counts": 1000 * np.exp(-sinogram / 10)}.items():
        flags = "--angles", angles, "--steps", 1, "--scale", 1, "--out", tmp_path / name
        code, _, notices = command("fit", "ct", saved(tmp_path / f"{name}.npy", values), *flags)
        assert (code, "-log(counts" in notices) == (0, name == "counts")


def test_angles_are_read_as_they_were_printed_or_refused(tmp_path):
    angles, path = np.arange(-45, 90, 4.5), tmp_path / "angles.txt"
    words = list(map(str, angles))

    def read(text):
        path.write_text(text, encoding="utf-8")
        return read_ct(np.ones((8, 30)), angles=path).projector.angles

    for text in (str(angles), f"theta = {angles.tolist()}", ",".join(["angle", *words]), "°\n".join(words)):
        assert read(text) == pytest.approx(angles)
    for text, message in {";".join(words[:15]).replace(".", ","): "commas", "\n".join(["nan", *words]): "NaN"}.items():
        with pytest.raises(RayloomError, match=message):
            read(text)


def test_a_slice_comes_back_in_its_own_units_and_better_than_by_back_projection(tmp_path):
    sinogram = radon(0.02 * HEAD, ANGLES, circle=False)
    fit = rayloom.fit("ct", sinogram, tmp_path, angles=ANGLES, size=32, steps=200, scale=1, hold_out=6, **SMALL)
    task = read_ct(sinogram, angles=ANGLES, size=32)
    classical = task.projector.filtered_back_projection(torch.tensor(sinogram.T).float())
    assert psnr(np.load(tmp_path / "fit.npy") / 0.02, HEAD) > psnr(classical / 0.02, HEAD) + 2
    assert fit.record.scored_on == "held-out measurements"


@pytest.mark.parametrize("picture", [HEAD, waves(11)[..., 0] * np.linspace(0.5, 1, 33)], ids=["dark round it", "full"])
def test_k_space_reads_the_same_in_every_convention(tmp_path, picture):
    mask, shift = gaussian_mask(picture.shape, 3), np.fft.fftshift
    kspace, centred = np.fft.fft2(picture) * mask, np.fft.fft2(np.fft.ifftshift(picture)) * mask
    clean = read_mri(kspace, mask=mask)
    np.savez(tmp_path / "both.npz", kspace=shift(kspace), mask=shift(mask))
    Image.fromarray(shift(mask)).save(tmp_path / "mask.png")
    assert clean.real
    for task in (
        read_mri(kspace),
        read_mri(tmp_path / "both.npz"),
        read_mri(shift(centred), mask=tmp_path / "mask.png"),
        read_mri(np.stack([shift(centred).real, shift(centred).imag], -1), mask=shift(mask) * 1.0),
        read_mri(centred, origin="centre"),
    ):
        assert (task.indices == clean.indices).all()
        torch.testing.assert_close(task.measurements, clean.measurements, atol=1e-4, rtol=0)


def test_a_mask_may_list_whole_lines():
    lines = abs(np.arange(48) - 24) < 8
    task = read_mri(np.fft.fftshift(np.fft.fft2(waves(16)[..., 0])), mask=lines)
    assert set((task.indices % 48).tolist()) <= set(np.flatnonzero(np.fft.ifftshift(lines)))


@pytest.mark.parametrize("axis", [0, 1])
def test_lines_of_a_square_scan_lie_along_the_axis_that_has_gaps(axis):
    lines = np.arange(32) % 4 != 1
    mask = np.broadcast_to(np.expand_dims(lines, 1 - axis), (32, 32))
    task = read_mri(np.fft.fftshift(np.fft.fft2(HEAD)) * mask, mask=lines)
    assert task.indices.tolist() == np.flatnonzero(np.fft.ifftshift(mask)).tolist()


@pytest.mark.parametrize("complete", [True, False])
@pytest.mark.parametrize("seed", range(4))
def test_a_mask_that_was_drawn_evenly_is_centred_as_its_k_space_is(seed, complete):
    mask = np.random.default_rng(seed).random((32, 32)) < 0.6
    mask[:2, :2] = True
    kspace = np.fft.fft2(HEAD) * (complete | mask)
    for task in (read_mri(kspace, mask=mask), read_mri(np.fft.fftshift(kspace), mask=np.fft.fftshift(mask))):
        assert task.indices.tolist() == np.flatnonzero(mask).tolist()


def test_a_complex_scan_keeps_its_phase_and_beats_zero_filling(tmp_path):
    truth, mask = HEAD * np.exp(2j * np.linspace(0, 1, 32)), gaussian_mask((32, 32), 3)
    kspace = np.fft.fft2(truth) * mask
    fit = rayloom.fit("mri", kspace, tmp_path, steps=300, scale=1, **SMALL)
    assert psnr(fit.sample(), truth) > psnr(np.fft.ifft2(kspace), truth) + 1


def test_a_volume_is_scanned_too():
    ball = (np.linalg.norm(np.mgrid[-6:6, -7:7, -8:8], axis=0) < 5) * 300.0
    fit = rayloom.fit("mri", ball, acceleration=2, steps=120, scale=1, **SMALL)
    assert psnr(fit.sample() / 300, ball / 300) == pytest.approx(fit.record.scores["psnr"], abs=0.01)
    assert fit.record.scores["psnr"] > 16


@pytest.mark.parametrize("flaw", ["none", "inside out", "mixed faces", "a hole", "overlapping parts"])
def test_points_are_labelled_by_the_mesh(flaw):
    box = trimesh.creation.box([2, 1, 1]).subdivide().subdivide()
    faces = {
        "inside out": box.faces[:, ::-1],
        "mixed faces": np.concatenate([box.faces[::2], box.faces[1::2, ::-1]]),
        "a hole": box.faces[1:],
    }.get(flaw, box.faces)
    mesh = trimesh.Trimesh(box.vertices, faces, process=False)
    if flaw == "overlapping parts":
        mesh += trimesh.creation.box([0.5, 0.5, 0.5])
    task = read_shape(mesh, points=4000)
    truth = (abs(task.origin + task.length * task.points.numpy()) < [1, 0.5, 0.5]).all(1)
    assert (truth != task.measurements[:, 0].numpy()).sum() <= 1


def test_a_shape_comes_back_in_its_own_frame(tmp_path):
    centre = np.array([4e6, -5, 3])
    trimesh.creation.icosphere(3, 2).apply_translation(centre).export(tmp_path / "ball.obj")
    fit = rayloom.fit("shape", tmp_path / "ball.obj", tmp_path / "fit", points=8000, steps=150, scale=1, **SMALL)
    assert fit.record.scores["signal_iou"] > 0.9
    rayloom.sample(fit, tmp_path / "coarse.obj", size=24)
    surface = trimesh.load_mesh(tmp_path / "coarse.obj").apply_translation(-centre)
    assert surface.volume == pytest.approx(4 / 3 * np.pi * 8, rel=0.1)
    assert surface.center_mass == pytest.approx([0, 0, 0], abs=0.05)
    assert (fit.at(centre + np.array([[0, 0, 1], [1.9, 1.9, 0], [0, 0, 50]])) > 0).tolist() == [True, False, False]


@pytest.mark.parametrize("folder", sorted(STORED.glob("fit-*/")), ids=lambda path: path.name)
def test_a_stored_fit_gives_what_it_gave(folder):
    assert psnr(rayloom.sample(folder), np.asarray(Image.open(folder / "fit.png")) / 255) > 50


def test_a_damaged_fit_is_refused(tmp_path):
    folder = shutil.copytree(STORED / "fit-1-hash", tmp_path / "fit")
    record = json.loads((folder / "fit.json").read_bytes())
    for change, message in [
        ({"format": 2}, "newer Rayloom"),
        ({"kind": "shape"}, "do not agree"),
        ({"design": record["design"] | {"scale": 500}}, "does not fit"),
    ]:
        (folder / "fit.json").write_text(json.dumps(record | change))
        with pytest.raises(RayloomError, match=message):
            rayloom.load_fit(folder)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("signals")
    Image.fromarray(np.uint8(255 * HEAD)).save(folder / "head.png")
    arrays = {"sinogram": np.ones((32, 12)), "angles": ANGLES, "few": ANGLES[:5], "k": np.fft.fft2(HEAD)}
    arrays["turned"] = 1j * arrays["k"]  # A complex fit has no activation that could keep its values finite.
    for name, array in (arrays | {"nan": HEAD * np.nan, "pickled": np.array([{}])}).items():
        np.save(folder / f"{name}.npy", array)
    (folder / "cut.npy").write_bytes((folder / "k.npy").read_bytes()[:200])
    (folder / "sheet.obj").write_text("v 0 0 0\nv 1 0 0\nv 0 1 0.5\nf 1 2 3\n")
    (folder / "broken.ply").write_text("ply\nformat")
    return folder


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("fit image nowhere.png", "nowhere.png"),
        ("fit image head.png --hold-out 1", "--hold-out"),
        ("fit image head.png --encoding basic --scale 3", "has no scale"),
        ("fit image head.png --mask k.npy", "no use for --mask"),
        ("fit image head.png --width 0", "width"),
        ("fit image head.png --steps 0", "more than 0"),
        ("fit image nan.npy", "NaN"),
        ("fit image pickled.npy", "Cannot read"),
        ("fit ct sinogram.npy", "--angles"),
        ("fit ct sinogram.npy --angles few.npy", "there are 5 angles"),
        ("fit ct sinogram.npy --angles angles.npy --size 99", "--size"),
        ("fit ct head.png --projections 1 --hold-out 2", "too few"),
        ("fit mri turned.npy --scale 1 --steps 5 --learning-rate 1e30", "diverged"),
        ("fit mri cut.npy", "Cannot read"),
        ("fit mri k.npy --mask sinogram.npy", "mask of shape"),
        ("fit shape head.png", "not a mesh"),
        ("fit shape broken.ply", "Cannot read"),
        ("fit shape sheet.obj --points 1000", "open surface"),
        ("fit shape sheet.obj --points 1000000000000", "GB"),
        ("sample .", "has no fit.json"),
        ("ntk --points 99999", "--points"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_nothing(command, files, tmp_path, monkeypatch, line, message):
    monkeypatch.chdir(files)
    code, out, err = command(*line.split(), "--out", tmp_path / "out")
    assert (code, out) == (2, "")
    assert message in err.splitlines()[-1]
    assert not (tmp_path / "out").exists()
