"""From photos and video to shots."""

from fractions import Fraction
from types import SimpleNamespace

import av
import numpy as np
import pillow_heif
import psutil
import pytest
from av.video.reformatter import VideoReformatter
from PIL import Image, ImageCms
from PIL.ExifTags import IFD, Base
from scipy.ndimage import gaussian_filter, uniform_filter1d

from rayloom.base.errors import RayloomError
from rayloom.capture.decoding import decoded_frames, picture_of
from rayloom.capture.originals import find_photos
from rayloom.capture.photos import copy_photos
from rayloom.capture.video import copy_frames

pillow_heif.register_heif_opener()

GRAIN = gaussian_filter(np.random.default_rng(0).normal(size=(96, 900, 1)), (3, 3, 0))
WALL = (115 + 250 * GRAIN + 50 * np.sin(np.arange(900)[:, None] / 30 + [0, 2, 4])).clip(20, 210).astype(np.uint8)
BT2020_FROM_SRGB = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]])


def hdr_signal(srgb, transfer):
    """ITU-R BT.2100's forward curves, with white at 203 nits."""
    value = srgb / 255
    nits = 203 * np.where(value <= 0.04045, value / 12.92, ((value + 0.055) / 1.055) ** 2.4) @ BT2020_FROM_SRGB.T
    if transfer == "pq":
        power = (nits / 1e4) ** 0.1593017578125
        return ((0.8359375 + 18.8515625 * power) / (1 + 18.6875 * power)) ** 78.84375
    scene = nits / 1000 * (nits @ [0.2627, 0.678, 0.0593] / 1000 + 1e-9)[..., None] ** (-0.2 / 1.2)
    return np.where(scene <= 1 / 12, np.sqrt(3 * scene), 0.17883277 * np.log(abs(12 * scene - 0.28466892)) + 0.55991073)


def write_clip(path, pictures, *, rotation=0, transfer=None, full_range=False, aspect=1, mirrored=False, tagged=True):
    """Upright sRGB pictures, stored as a phone would, at an uneven frame rate."""
    unmirrored = (picture[:, :: -1 if mirrored else 1] for picture in pictures)
    stored = [np.ascontiguousarray(np.rot90(picture, -rotation // 90)) for picture in unmirrored]
    layout, matrix = ("yuv420p10le", 9) if transfer else ("yuv420p", 1)
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", rate=30, options={"crf": "10", "preset": "ultrafast"})
        stream.height, stream.width, stream.pix_fmt = *stored[0].shape[:2], layout
        stream.set_display_rotation(rotation, hflip=mirrored)
        codec = stream.codec_context
        codec.colorspace, codec.color_trc = matrix if tagged else 2, {"pq": 16, "hlg": 18, None: 1}[transfer]
        codec.color_range, codec.sample_aspect_ratio = 2 if full_range else 1, Fraction(aspect)
        for index, picture in enumerate(stored):
            pixels = np.rint(65535 * hdr_signal(picture, transfer)).astype(np.uint16) if transfer else picture
            frame = av.VideoFrame.from_ndarray(pixels, "rgb48le" if transfer else "rgb24")
            frame = frame.reformat(format=layout, dst_colorspace=matrix, dst_color_range=codec.color_range)
            frame.colorspace = codec.colorspace
            frame.pts, frame.time_base = 3 * index + index % 3, Fraction(1, 30)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def view(offset):
    return WALL[:, offset : offset + 128]


def frame_numbers(shots):
    return [int(shot.source.removeprefix("frame ")) for shot in shots]


def pixels_of(folder, shot):
    with Image.open(folder / shot.file) as picture:
        return np.asarray(picture, float)


@pytest.mark.parametrize(
    "storage",
    [
        *({"rotation": rotation, "mirrored": mirrored} for rotation in (0, -90, 180) for mirrored in (False, True)),
        {"full_range": True},
        {"transfer": "pq"},
        {"transfer": "hlg"},
    ],
    ids=str,
)
def test_frames_come_out_upright_in_their_true_colours(tmp_path, storage):
    pictures = [view(5 * step) for step in range(5)]
    write_clip(tmp_path / "clip.mp4", pictures, **storage)
    shots = copy_frames(tmp_path / "clip.mp4", tmp_path, 1600, None)
    for number, shot in zip(frame_numbers(shots), shots, strict=True):
        assert abs(pixels_of(tmp_path, shot) - pictures[number]).mean() < 2


def test_untagged_hd_video_is_bt709(tmp_path):
    pictures = [np.tile(view(5 * step), (1, 10, 1)) // np.uint8([1, 4, 2]) for step in range(5)]
    write_clip(tmp_path / "clip.mp4", pictures, tagged=False)
    frame = next(decoded_frames(tmp_path / "clip.mp4", ""))
    assert frame.colorspace == 2
    assert abs(np.asarray(picture_of(frame, VideoReformatter(), 1600), float) - pictures[0]).mean() < 2


def test_wide_pixels_are_made_square_and_large_frames_small(tmp_path):
    write_clip(tmp_path / "clip.mp4", [view(5 * step) for step in range(5)], aspect=Fraction(3, 2))
    assert copy_frames(tmp_path / "clip.mp4", tmp_path, 96, None)[0].size == (96, 48)


def test_frames_are_spaced_by_motion_and_not_by_time(tmp_path):
    offsets = [*range(60), *[60] * 100, *range(60, 180, 3)]  # Slowly, a pause, then fast.
    write_clip(tmp_path / "clip.mp4", [view(offset) for offset in offsets])
    steps = np.diff(
        [offsets[number] for number in frame_numbers(copy_frames(tmp_path / "clip.mp4", tmp_path, 128, 10))]
    )
    assert len(steps) == 9 and steps.min() > 5 and steps.max() < 32


def test_a_hand_that_trembles_in_a_pause_takes_no_frames_from_the_walk(tmp_path):
    offsets = [*range(60), *60 + np.random.default_rng(0).integers(-3, 4, 100), *range(60, 120)]
    write_clip(tmp_path / "clip.mp4", [view(offset) for offset in offsets])
    numbers = frame_numbers(copy_frames(tmp_path / "clip.mp4", tmp_path, 128, 10))
    assert len(numbers) == 10 and sum(60 <= number < 160 for number in numbers) <= 2


def test_shaken_frames_are_passed_over(tmp_path):
    pictures = [uniform_filter1d(view(step), 7, axis=step % 2) if step % 3 else view(step) for step in range(90)]
    write_clip(tmp_path / "clip.mp4", pictures)
    assert all(number % 3 == 0 for number in frame_numbers(copy_frames(tmp_path / "clip.mp4", tmp_path, 128, 12)))


def test_a_camera_that_never_moves_is_refused(tmp_path):
    write_clip(tmp_path / "clip.mp4", [view(0)] * 20)
    with pytest.raises(RayloomError, match=r"clip\.mp4 .*does not move"):
        copy_frames(tmp_path / "clip.mp4", tmp_path, 128, None)


def copied(tmp_path, longest=1600):
    (tmp_path / "out").mkdir(exist_ok=True)
    return copy_photos(find_photos(tmp_path, lambda folder: folder.name == "out"), tmp_path, tmp_path / "out", longest)


def test_every_pixel_format_gives_the_same_colours(tmp_path):
    grey = Image.fromarray(view(0)).convert("L")
    grey.save(tmp_path / "grey.png")
    grey.convert("P").save(tmp_path / "palette.png")
    grey.convert("CMYK").save(tmp_path / "cmyk.jpg", quality=98)
    Image.fromarray(np.asarray(grey).astype(np.uint16) * 257).save(tmp_path / "deep.png")
    grey.convert("RGB").save(tmp_path / "phone.heic", quality=95)
    grey.convert("RGB").save(tmp_path / "bad-profile.png", icc_profile=b"nonsense")
    shots = copied(tmp_path)
    assert len(shots) == 6
    assert all(abs(pixels_of(tmp_path / "out", shot) - np.asarray(grey)[..., None]).mean() < 1.5 for shot in shots)


def test_profiles_are_applied_transparency_is_kept_and_equal_names_stay_apart(tmp_path):
    srgb = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped = srgb.replace(b"rXYZ", b"tXYZ").replace(b"gXYZ", b"rXYZ").replace(b"tXYZ", b"gXYZ")  # Red means green.
    (tmp_path / "more").mkdir()
    Image.new("RGB", (32, 32), (200, 0, 0)).save(tmp_path / "a.jpg", icc_profile=swapped)
    Image.new("RGBA", (32, 32), (9, 9, 9, 0)).save(tmp_path / "a.png", icc_profile=srgb)
    Image.new("RGB", (32, 32)).save(tmp_path / "more" / "A.jpg")
    shots = copied(tmp_path)
    assert len({shot.file.lower().rpartition(".")[0] for shot in shots}) == 3
    assert pixels_of(tmp_path / "out", shots[0])[0, 0] == pytest.approx((0, 200, 0), abs=6)
    assert not pixels_of(tmp_path / "out", shots[1])[..., 3].any()


def test_lenses_are_told_apart_by_their_tags_and_focal_lengths_follow_the_copy(tmp_path):
    for index, millimetres in enumerate([26, 26, 52, 0]):
        tags = Image.Exif()
        tags.get_ifd(IFD.Exif)[Base.FocalLengthIn35mmFilm] = millimetres
        Image.new("RGB", (720, 480)).save(tmp_path / f"{index}.jpg", exif=tags)
    shots = copied(tmp_path, longest=360)
    assert [shot.size for shot in shots] == [(360, 240)] * 4
    assert [shot.focal for shot in shots] == [pytest.approx(260), pytest.approx(260), pytest.approx(520), None]
    assert shots[0].lens == shots[1].lens != shots[2].lens


def test_a_photo_too_large_for_the_memory_is_refused_before_it_is_read(tmp_path, monkeypatch):
    for index in range(3):
        Image.new("RGB", (400 + index, 300)).save(tmp_path / f"{index}.jpg")
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=1_000_000))
    with pytest.raises(RayloomError, match=r"2\.jpg needs .* is free"):
        copied(tmp_path)
