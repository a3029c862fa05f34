"""An object alone, as one solid: level, at its real size, smooth under gloss, and in files that others open."""

import blocks
import gaussians
import numpy as np
import pytest
import solids
import trimesh
from blocks import Block
from scipy.spatial.transform import Rotation

import rayloom
from benchmarks.inputs import mottled
from benchmarks.outside import usd_complaints
from rayloom.editing.changes import Changes, subject_of
from rayloom.editing.stored import assembly_of
from rayloom.exchange.formats import ply
from rayloom.geometry.cameras import Camera, look_at, unit
from rayloom.geometry.lenses import pack_lenses
from rayloom.geometry.space import similarity, transformed
from rayloom.meshing.formats import write_mesh
from rayloom.meshing.kernels.fusion import mark_blocks
from rayloom.meshing.refinement import refined
from rayloom.meshing.simplification import simplified
from rayloom.meshing.surface import Surface
from rayloom.meshing.survey import DepthView, doubled, typical_haze
from rayloom.rendering.boxes import Box
from rayloom.rendering.rays import Rendered
from rayloom.scenes.raytracer import Material, Sphere, trace

RED, GREEN, GREY, SKY = (1, 0, 0), (0, 1, 0), (0.4, 0.4, 0.4), (0.45, 0.65, 0.95)
SIDES = np.array([0.9, 0.5, 0.6])
BRICK, TABLE = Block("-0.45,-0.25,0,0.45,0.25,0.6", RED), Block("-9,-9,-1,9,9,0", GREEN)
ASKEW = similarity(1, (0.2, 0, 0), Rotation.from_euler("zx", (25, 7), degrees=True).as_matrix())


def solid_of(mesh):
    return trimesh.Trimesh(mesh.vertices, mesh.faces, process=False)


@pytest.fixture(scope="module")
def on_a_table():
    return blocks.in_the_open([BRICK, TABLE], world_from_blocks=ASKEW)


@pytest.fixture(scope="module")
def brick(on_a_table):
    corners = transformed(ASKEW, [(-0.45, 0.25, 0.6), (0.45, 0.25, 0.6)])
    return rayloom.mesh(on_a_table, crop="object", upright=True, closed=True, distance=(*corners, 9), resolution=72)


def test_an_object_on_a_sloping_table_comes_alone_level_square_and_at_its_real_size(brick):
    solid = solid_of(brick)
    assert (solid.is_watertight, solid.body_count, solid.euler_number) == (True, 1, 2)
    assert solid.bounds == pytest.approx(10 * SIDES * [(-0.5, -0.5, 0), (0.5, 0.5, 1)], abs=0.12)
    assert solid.volume == pytest.approx(1000 * SIDES.prod(), rel=0.03)
    top = unit(solid.area_faces @ np.where(solid.face_normals[:, 2:] > 0.95, solid.face_normals, 0))
    assert np.degrees(np.arccos(top[2])) < 0.5
    assert brick.scattered(5000).colours[:, 1].max() < 60


def test_a_bump_on_the_floor_under_the_objects_roof_is_left_out():
    stem, roof = Block("-0.1,-0.1,0,0.1,0.1,0.8", RED), Block("-0.45,-0.25,0.7,0.45,0.25,0.8", RED)
    scene = blocks.in_the_open([stem, roof, Block("0.28,-0.1,0,0.45,0.1,0.13", GREEN), TABLE])
    vertices = rayloom.mesh(scene, crop="object", resolution=32).vertices
    assert vertices[:, 0].max() > 0.4
    assert vertices[vertices[:, 2] < 0.2, 0].max() < 0.25


def test_a_mesh_that_is_not_closed_lacks_only_the_underside_and_has_exactly_its_size(on_a_table):
    solid = solid_of(rayloom.mesh(on_a_table, crop="object", upright=True, size=0.9, resolution=32))
    assert (solid.body_count, solid.extents.max()) == (1, pytest.approx(0.9))
    assert solid.area == pytest.approx(0.9 * 0.5 + 2 * (0.9 + 0.5) * 0.6, rel=0.08)


def test_an_stl_is_a_solid_for_another_library(brick, tmp_path):
    write_mesh(tmp_path / "brick.stl", brick)
    read = trimesh.load_mesh(tmp_path / "brick.stl")
    assert read.is_volume
    assert read.volume == pytest.approx(solid_of(brick).volume, rel=1e-5)


def test_a_usdz_passes_the_checks_of_openusd_and_stands_up(brick, tmp_path):
    usd = pytest.importorskip("pxr.Usd")
    write_mesh(path := tmp_path / "my brick.usdz", brick)
    assert usd_complaints(path) == []
    stage = usd.Stage.Open(str(path))
    points = np.array(stage.GetPrimAtPath("/Capture/Mesh").GetAttribute("points").Get())
    assert stage.GetMetadata("upAxis") == "Y"
    assert points[:, 1] == pytest.approx(brick.vertices[:, 2], abs=1e-5)


def test_gloss_that_lies_deep_behind_a_veil_leaves_no_dent():
    rim = [
        Block(box, RED)
        for box in ("-.5,-.5,0,.5,-.3,.6", "-.5,.3,0,.5,.5,.6", "-.5,-.5,0,-.3,.5,.6", ".3,-.5,0,.5,.5,.6")
    ]
    veil, highlight = Block("-.3,-.3,.595,.3,.3,.6", RED, 0.3), Block("-.3,-.3,0,.3,.3,.35", RED)
    made = rayloom.mesh(blocks.in_the_open([*rim, veil, highlight]), crop="-1,-1,-1,1,1,1", closed=True, resolution=40)
    middle = made.vertices[(abs(made.vertices[:, :2]).max(1) < 0.25) & (made.vertices[:, 2] > 0.1)]
    assert middle[:, 2] == pytest.approx(0.6, abs=0.04)


def test_the_photos_pull_a_dent_out_of_a_surface():
    ball = [Sphere((0, 0, 0), 20, Material(lambda points: mottled(points / 20)))]
    cameras = solids.dome(np.zeros(3), 80, 24, size=(56, 56), fov=0.65)
    views = [DepthView(each, np.ones((56, 56), np.float32), None, trace(doubled(each), ball)) for each in cameras]
    globe = trimesh.creation.icosphere(4, 20)
    dents = 2.5 * np.exp(-np.sum((globe.vertices - (20, 0, 0)) ** 2, 1) / 80)
    dented = Surface(globe.vertices * (1 - dents[:, None] / 20), globe.faces.astype(np.int32))
    haze, walled = np.full(len(dents), 5, np.float32), np.zeros(len(dents), bool)
    mended = refined(dented, haze, walled, views, lambda *_: None, cut_out=True)[0]
    assert np.linalg.norm(mended.vertices, axis=1) == pytest.approx(20, abs=0.4)


@pytest.mark.parametrize("count", [2000, 100])
def test_simplifying_keeps_a_thin_ring_manifold(count):
    ring = trimesh.creation.torus(20, 1, 160, 24)
    fewer = simplified(Surface(ring.vertices, ring.faces.astype(np.int32)), np.ones(len(ring.faces), bool), count)[0]
    solid = solid_of(fewer)
    assert (len(solid.faces), solid.is_volume, solid.euler_number) == (count, True, 0)


def test_the_sky_is_no_roof_and_a_street_is_not_called_a_subject(caplog):
    house, ground = Block("-2,3,0,2,4,1.2", GREY), Block("-9,-9,-1,9,9,0", GREEN)
    sky = [Block("-20,-20,2.2,20,20,2.3", SKY), Block("-20,4.5,0.7,20,4.6,2.3", SKY)]
    cameras = [Camera.centred(look_at((x, 0, 0.6), (x, 3, 0.9)), 96, 72, 1.1) for x in np.linspace(-1, 1, 6)]
    with caplog.at_level("INFO", "rayloom"):
        points = rayloom.mesh(blocks.in_the_open([house, ground, *sky], cameras), resolution=40).scattered(5000)
    assert points.positions[:, 2].max() == pytest.approx(1.2, abs=0.2)
    assert np.mean(points.colours[:, 2] > 180) < 0.005
    assert "circle no subject" in caplog.text


def test_an_object_cannot_be_told_where_the_cameras_circle_nothing():
    cameras = [Camera.centred(look_at((x, -3, 1), (x, 0, 0)), 32, 24, 1) for x in np.linspace(-2, 2, 5)]
    with pytest.raises(rayloom.RayloomError, match="circle nothing"):
        subject_of(assembly_of([blocks.in_the_open([BRICK, TABLE], cameras)]), "object")


class Cloudy(blocks.Blocks):
    """Most rays that meet the green floor end at a random depth, as among the Gaussians of a glossy one."""

    def render_rays(self, rays):
        rgb, alpha, disparity = super().render_rays(rays)
        chance, shift = ((rays.directions.double().sum(1) * scale).remainder(1).float() for scale in (7919, 104729))
        is_lost = (rgb[:, 1] > 0.5) & (chance > 0.1)
        return Rendered(rgb, alpha, disparity / (1 + is_lost * (0.6 * shift - 0.3)))


def test_an_object_is_found_on_a_floor_whose_depth_is_mostly_noise():
    model = blocks.in_the_open([BRICK, TABLE], solids.dome(np.array([0, 0, 0.3]), 3, 32, lowest=0.25, size=(320, 240)))
    subject = subject_of(assembly_of([Cloudy(**vars(model))]))
    assert sorted(subject.tight.sides) == pytest.approx(sorted(SIDES), abs=0.15)


@pytest.mark.parametrize(("alpha", "soft", "is_hazy"), [(0.15, False, True), (0.15, True, False), (0.3, True, True)])
def test_only_gaussians_may_have_a_faint_fringe_that_is_no_haze(alpha, soft, is_hazy):
    model = blocks.in_the_open([BRICK, Block("-0.65,-0.45,-0.2,0.65,0.45,0.8", RED, alpha)])
    glances = [camera.downscaled(8) for camera in model.cameras[:4]]
    assert (typical_haze(model, glances, [Box.parse("-1,-1,-1,1,1,1")], soft) > 0.05) == is_hazy


def test_a_ledge_on_something_that_floats_is_no_floor():
    model = blocks.in_the_open([Block("-.5,-.5,-.3,.5,.5,.3", RED), Block("-.5,-.5,.3,0,.5,.8", RED)])
    assert subject_of(assembly_of([model])).tight.sides == pytest.approx((1, 1, 1.1), abs=0.05)


def test_gaussians_lose_their_plate_and_the_edit_says_their_size(command, tmp_path):
    run = gaussians.stored(tmp_path / "run", gaussians.still_life(shine=0))
    flags = "--crop", "object", "--upright", "--distance", "-1,0,0", "1,0,0", 20, "--out", tmp_path / "alone"
    assert command("edit", run.folder, *flags, "--json")[1]["subject_size"][2] == pytest.approx(12.5, abs=1)
    rayloom.export(tmp_path / "alone", tmp_path / "alone.ply")
    heights = -ply.read(tmp_path / "alone.ply").means[:, 1]
    assert 780 < len(heights) <= 900  # The tower and the ball have 900, and the plate as many again.
    code, out, _ = command("mesh", tmp_path / "alone", "--out", tmp_path / "alone.stl", "--resolution", 24)
    assert (code, "They measure" in out, trimesh.load_mesh(tmp_path / "alone.stl").is_watertight) == (0, True, True)


def test_a_tilt_leans_the_model_and_leaves_up_alone(on_a_table):
    tilted = Changes(tilt="90,0").applied_to(assembly_of([on_a_table]))
    x, y, z = on_a_table.cameras[0].position
    assert tilted.cameras()["00"].position == pytest.approx([x, -z, y])
    assert tilted.space.up == pytest.approx([0, 0, 1])


def test_a_later_edit_levels_an_object_by_the_table_that_is_gone_but_keeps_a_tilt(on_a_table):
    alone = Changes(scale=2).applied_to(Changes(crop="object").applied_to(assembly_of([on_a_table])))
    level = Changes(upright=True).applied_to(alone)
    assert level.parts[0].world_from_source[2, :3] / 2 == pytest.approx(ASKEW[:3, 2], abs=0.005)
    on_end = Changes(upright=True).applied_to(Changes(tilt="0,90").applied_to(level))
    assert on_end.subject.sides[2] == pytest.approx(2 * SIDES[0], rel=0.03)


@pytest.mark.parametrize("side", [1, 4, 5, 6])
def test_each_pixel_of_a_depth_map_marks_one_block(side):
    camera, sums = Camera.centred(look_at((8, 0, 8), (8, 8, 8)), side, side, 0.1), np.zeros((2, 4, 4, 4), np.float32)
    memory, haze = np.full((side + 2, side), 8, np.float32), np.ones((-(-side // 3),) * 2, np.float32)
    mark_blocks(pack_lenses([camera]), memory[:side], haze, sums)
    assert sums.sum((1, 2, 3)).tolist() == [side**2] * 2
