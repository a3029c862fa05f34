"""The live viewer, in a real browser."""

import http.client
import http.server
import io
import itertools
import os
import re
import shlex
import signal
import socket
import sys
import threading
import time
from dataclasses import dataclass, replace
from pathlib import Path
from unittest.mock import Mock
from urllib.parse import quote, urlsplit

import numpy as np
import psutil
import pytest
import solids
import torch
import viser
from PIL import Image
from scipy import ndimage
from scipy.spatial.transform import Rotation
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

import rayloom
from rayloom import Camera, Scene, View, cli
from rayloom.base.shell import quoted
from rayloom.geometry.cameras import look_at, unit
from rayloom.geometry.space import Space
from rayloom.rendering.boxes import Box, Cropped
from rayloom.rendering.frames import camera_rays, render_frame
from rayloom.rendering.model import Capture
from rayloom.rendering.paths import fitted, orbit
from rayloom.rendering.probes import probe_depth
from rayloom.rendering.rays import Rendered
from rayloom.training.metrics import psnr
from rayloom.viewer.live import LiveViewer
from rayloom.viewer.live_painting import Painter
from rayloom.viewer.live_ruler import point_under
from rayloom.viewer.live_server import PrivateServer
from rayloom.viewer.navigation import Sight

expect = pytest.importorskip("playwright.sync_api").expect

WIDTH, HEIGHT = 1000, 320
CLEAR = np.s_[:, 350:650]  # The middle of the window, which the panel does not cover.
MIDDLE, RADIUS, WALLS = (
    np.array([30.0, -40.0, 5.0]),
    0.25,
    np.array([9.0, 7.0, 3.0]),
)
GREEN = np.array([0, 220, 0])
PROTOCOL = f"viser-v{viser.__version__}"


@dataclass(frozen=True)
class Room:
    """A model that is known on paper, and quick: a ball that turns from red to blue, in a chequered room."""

    space: Space
    capture: Capture
    instant: float = 0
    folder, rays_at_once, period = Path("<room>"), 65536, (0.0, 2.0)

    def at(self, time):
        return replace(self, instant=time)

    def render_rays(self, rays):
        starts, ways = self.space.to_world(rays.origins.numpy()) - MIDDLE, rays.directions.numpy() + 1e-12
        along = -np.sum(starts * ways, 1)
        with np.errstate(invalid="ignore"):
            ball = along - np.sqrt(along**2 - np.sum(starts**2, 1) + RADIUS**2)
        hits = np.column_stack([ball, ((np.sign(ways) * WALLS - starts) / ways).min(1)]) * self.space.scale
        near, far = (0, np.inf) if rays.windows is None else rays.windows.numpy().T[..., None]
        hits = np.where((hits > near) & (hits < far), hits, np.inf)
        t = hits.min(1, keepdims=True)
        squares = np.floor((starts + ways * np.minimum(t / self.space.scale, 99)) / 2 + 0.25).sum(1, keepdims=True) % 2
        rgb = np.where(hits[:, :1] == t, [1 - self.instant / 2, 0, self.instant / 2], 0.3 + 0.4 * squares)
        return Rendered(*(torch.tensor(part).float() for part in (rgb * (t < np.inf), t[:, 0] < np.inf, 1 / t[:, 0])))


@pytest.fixture(scope="module")
def room():
    """Its cameras are held askew and have an imperfect lens. Its photos are green, unlike anything in the model."""
    lens = {"width": 120, "height": 80, "fx": 90, "fy": 90, "cx": 66, "cy": 37, "distortion": (0.03,)}
    places = [np.add(MIDDLE, (np.cos(turn), np.sin(turn), 0.3)) for turn in np.arange(6) * np.pi / 3]
    cameras = [Camera(look_at(at, MIDDLE, (0, 0, 1) + 0.3 * np.cross((0, 0, 1), at - MIDDLE)), **lens) for at in places]
    views = [
        View(f"shot{n}", camera, np.full((80, 120, 3), GREEN, np.uint8), time=n / 2.5)
        for n, camera in enumerate(cameras)
    ]
    world = Space.around(MIDDLE - 1, MIDDLE + 1, 0.01)
    space = Space("unbounded", world.field_from_world, (1, 1, 1), world.pixel_size, near=0.02, shell=0.25)
    return Room(space, Capture.of(scene := Scene(views), None)), scene


@pytest.fixture(scope="module")
def shared(browser, room):
    with LiveViewer(room[0], 0, room[1]) as viewer, new_tab(browser) as page:
        viewer.paint_in_background()
        page.goto(f"{viewer.url}?fixedDpr=1")  # Or else the page blurs itself to spare a slow graphics card.
        yield viewer, page


@pytest.fixture
def in_room(shared):
    """One page for several tests, which each find it looking through the first photo."""
    _, page = shared
    for name in "Crop", "Measure":
        page.get_by_role("checkbox", name=name).uncheck()
    page.get_by_label("Photo").first.click()
    page.get_by_role("option", name="shot0").click()
    expect(page.locator("img[src^='blob']")).to_be_visible()
    return page


def new_tab(browser):
    expect.set_options(timeout=90_000)
    return browser.new_page(
        viewport={"width": WIDTH, "height": HEIGHT}, permissions=["clipboard-read", "clipboard-write"]
    )


@pytest.fixture
def tab(browser):
    with new_tab(browser) as page:
        yield page


def seen(page):
    clip = {"x": CLEAR[1].start, "y": 0, "width": CLEAR[1].stop - CLEAR[1].start, "height": HEIGHT}
    return np.asarray(Image.open(io.BytesIO(page.screenshot(clip=clip))).convert("RGB"))


def eventually(page, holds):
    deadline = time.monotonic() + 90
    while not holds(picture := seen(page)):
        assert time.monotonic() < deadline, "the picture never came"
        page.wait_for_timeout(100)
    return picture


def drag(page, start, by):
    page.mouse.move(*start)
    page.mouse.down()
    page.mouse.move(*np.add(start, by).tolist(), steps=2)
    page.mouse.up()


def lower_the_ceiling(page, pixels):
    (thumb := page.locator(".multi-slider-thumb").last).scroll_into_view_if_needed()
    box = thumb.bounding_box()
    drag(page, (box["x"] + box["width"] / 2, box["y"] + box["height"] / 2), (-pixels, 0))


def copied(page, command, having):
    """What `command` makes of the flags that the page's button copies for it, once they hold the text `having`."""
    button = page.get_by_role("button", name=re.compile(f"Copy the flags for .*{command}"))
    expect(button.locator("+ code")).to_contain_text(having)
    button.click()
    expect(button).to_have_text("Copied")
    flags = shlex.split(page.evaluate("navigator.clipboard.readText()"))
    return cli.parse([command, "model", "--out", "out", *flags]).keywords


def through(room, name):
    model = room[0]
    return model.at(model.capture.train_times[name]), fitted(model.capture.train[name], WIDTH, HEIGHT)


def test_a_click_on_a_thumbnail_shows_that_photos_roll_lens_and_instant_until_the_eye_moves(shared, in_room, room):
    page, eye = in_room, next(iter(shared[0]._server.get_clients().values())).camera
    assert page.title() == "<room> - Rayloom"

    def greens(picture):
        return ndimage.binary_erosion((abs(picture - GREEN) < 60).all(2), iterations=2)

    page.get_by_role("button", name="All").click()
    picture = eventually(page, lambda picture: ndimage.label(greens(picture))[1] >= 3)
    eventually(page, lambda picture: (picture > 220).all(2).sum() > 50)  # The names are on white, and nothing else is.
    row, column = np.argwhere(greens(picture))[0].tolist()
    page.mouse.click(CLEAR[1].start + column, row)
    expected = {name: render_frame(*through(room, name)).rgb[CLEAR] for name in room[0].capture.train}

    def shows_the_chosen(picture):  # The browser's report of its last pose may still be on its way, and blank the name.
        name = page.get_by_label("Photo").first.input_value()
        return name in expected and psnr(picture, expected[name]) > 33

    eventually(page, shows_the_chosen)
    beside = {"x": 50, "y": 250, "width": 200, "height": 50}  # The frame, beyond which the lens is not known.
    assert np.asarray(Image.open(io.BytesIO(page.screenshot(clip=beside))).convert("RGB")).max() < 10

    drag(page, (400, 250), (60, 0))
    expect(page.get_by_label("Photo").first).to_have_value("(none)")
    eventually(page, lambda _: abs(Rotation.from_quat(eye.wxyz, scalar_first=True).as_matrix()[2, 0]) < 1e-3)


def test_the_sliders_reach_the_walls_of_a_room_and_the_flags_hold_the_instant(in_room, room):
    page = in_room
    page.get_by_role("button", name="Next").click()
    page.get_by_role("checkbox", name="Crop").check()
    expect(page.get_by_text("--time=0.4").first).to_be_visible()
    options, (model, camera) = copied(page, "mesh", "--crop"), through(room, "shot1")
    assert options["time"] == model.instant
    box, walls = Box.parse(options["crop"]), probe_depth(model, model.capture.viewpoints, side=64).points
    assert abs(walls - MIDDLE).max() == pytest.approx(WALLS.max(), rel=0.01)
    assert box.holds(walls).all()
    assert box.diagonal < 4 * np.linalg.norm(WALLS)
    assert copied(page, "edit", "--crop").keys() == {"models", "out", "crop"}  # An edit takes no instant.
    expected = render_frame(model, camera).rgb[CLEAR]
    eventually(page, lambda picture: psnr(picture, expected) > 28)
    assert not page.locator("input[value*='--crop'], textarea").count()  # Nothing takes typing to no effect.


def test_two_clicks_and_a_length_make_the_flag_for_the_real_size(in_room, room):
    page, camera = in_room, through(room, "shot0")[1]
    page.get_by_role("checkbox", name="Measure").check()
    clicks = [(500, 140), (620, 30), (560, 165)]  # On the ball, on the floor, and on the ball again.
    for click, advice in zip(clicks, ["first point", "second point", "apart in the model"], strict=True):
        expect(page.get_by_text(advice)).to_be_visible()
        before = page.get_by_text(advice).inner_text()
        page.mouse.click(*click)
    expect(page.get_by_text(before)).to_have_count(0)
    page.get_by_label("Real length").fill("0.35")
    *points, length = copied(page, "edit", "0.35")["distance"]
    assert copied(page, "mesh", "0.35")["distance"] == copied(page, "make", "0.35")["distance"] == (*points, length)
    a, b = np.array([point.split(",") for point in points], float)
    assert length == 0.35
    assert np.linalg.norm(a - MIDDLE) == pytest.approx(RADIUS, abs=1e-3)
    assert (abs(b - MIDDLE) / WALLS).max() == pytest.approx(1, abs=1e-3)
    rays = camera_rays(camera, np.eye(4)).directions.reshape(HEIGHT, WIDTH, 3).numpy()
    for point, (column, row) in (a, clicks[2]), (b, clicks[1]):
        assert np.linalg.norm(unit(point - camera.position) - rays[row, column]) < 1.5 / camera.fx


def test_the_first_view_of_the_page_is_taken_from_the_eye(in_room, room):
    camera = room[0].capture.train["shot0"]
    in_room.get_by_role("button", name="first view").click()
    eye, target = np.array(copied(in_room, "bake", "--first-view")["first_view"].split(","), float).reshape(2, 3)
    assert eye == pytest.approx(camera.position, abs=1e-3)
    assert target == pytest.approx(MIDDLE, abs=1e-3)
    assert (
        Sight.parse(copied(in_room, "make", "--first-view")["first_view"], room[0].capture).eye.tolist() == eye.tolist()
    )


def test_a_click_just_beside_a_thing_picks_it_and_not_what_is_behind(room):
    model, camera = through(room, "shot0")
    edge = np.flatnonzero(render_frame(model, camera).rgb[HEIGHT // 2, :, 1] == 0).max() + 0.5
    near, far = (point_under(model, camera, ((edge + miss) / WIDTH, 0.5)) for miss in (2, 6))
    assert np.linalg.norm(near - MIDDLE) == pytest.approx(RADIUS, abs=1e-3)
    assert np.linalg.norm(far - MIDDLE) > 2
    assert point_under(Cropped(model, [Box((0, 0, 50), (1, 1, 1), np.eye(3))]), camera, (0.5, 0.5)) is None


def test_a_browser_shows_turns_and_crops_the_model_and_keeps_the_flag_after_ctrl_c(spawn, tab, loom_run):
    process = spawn("view", loom_run.folder, "--port", 0, env=os.environ | {"NUMBA_THREADING_LAYER": "workqueue"})
    (url,) = (word for word in process.stdout.readline().split() if "http" in word)  # As a terminal would link it.
    requests, errors = [], []
    listening = [link for link in psutil.Process(process.pid).net_connections() if link.status == psutil.CONN_LISTEN]
    assert [tuple(link.laddr) for link in listening] == [("127.0.0.1", urlsplit(url).port)]
    tab.on("request", lambda request: requests.append(request.url))
    tab.on("pageerror", lambda error: errors.append(error))
    tab.goto(f"{url}?fixedDpr=1")

    expected = rayloom.render_view(loom_run, first_camera(loom_run)).rgb[CLEAR]
    eventually(tab, lambda picture: psnr(picture, expected) > 18)
    tab.get_by_role("checkbox", name="Cameras").uncheck()
    sharp = eventually(tab, lambda picture: psnr(picture, expected) > 35)

    drag(tab, (400, 250), (90, 0))
    turned = eventually(tab, lambda picture: psnr(picture, sharp) < 20)

    tab.get_by_role("checkbox", name="Crop").check()
    lower_the_ceiling(tab, 100)
    eventually(tab, lambda picture: np.mean(picture[:110] < 200) < 0.4 * np.mean(turned[:110] < 200))
    tab.locator("input[value='colour']:visible").click()
    tab.get_by_role("option", name="depth").click()
    eventually(tab, lambda picture: np.median(picture[:20]) < 10 and picture.max() > 200)
    assert not errors
    assert all(request.startswith((url, "blob:", "data:")) for request in requests), requests

    if sys.platform != "win32":
        process.send_signal(signal.SIGINT)
        printed = process.communicate(timeout=60)
        expect(tab.get_by_text("The viewer has stopped")).to_be_visible()
        assert printed == ("", f"For edit, mesh, make: {tab.locator('code').inner_text()}\n")
    box, whole = Box.parse(copied(tab, "edit", "--crop")["crop"]), Box.of(loom_run.space)
    assert box.corners.min(0) == pytest.approx(whole.corners.min(0), abs=0.01)
    assert box.sides[2] < 0.6 * whole.sides[2]


def test_imported_gaussians_are_shown_and_measured_without_their_made_up_cameras(tab, tmp_path):
    rayloom.export(Path(__file__).parents[1] / "stored" / "run-1-splats", tmp_path / "splats.ply")
    model = rayloom.import_model(tmp_path / "splats.ply", tmp_path / "imported")
    frame = rayloom.render_view(model, camera := first_camera(model))
    with rayloom.view(model, port=0) as viewer:
        tab.goto(f"{viewer.url}?fixedDpr=1")
        eventually(tab, lambda picture: psnr(picture, frame.rgb[CLEAR]) > 33)
        assert not re.search("Cameras|Photo", tab.inner_text("body"))
    row, column = np.unravel_index(ndimage.uniform_filter(frame.alpha, 9).argmax(), frame.alpha.shape)
    point = point_under(model, camera, ((column + 0.5) / WIDTH, (row + 0.5) / HEIGHT))
    assert (point - camera.position) @ camera.forward == pytest.approx(frame.depth[row, column], rel=0.05)


def watch_in(tab, caplog):
    (message,) = (message for message in caplog.messages if "http" in message)
    tab.goto(f"{message.split()[-1]}?fixedDpr=1")


def first_camera(run):
    return fitted(orbit(run.space, run.capture.viewpoints, 1)[0], WIDTH, HEIGHT)


def test_training_can_be_watched_to_its_end_and_comes_out_the_same(tab, loom_folder, tmp_path, caplog):
    caplog.set_level("INFO", "rayloom")

    def watch(run):
        if run.record.tally.steps == 100:
            watch_in(tab, caplog)
            tab.get_by_role("checkbox", name="Cameras").uncheck()

    options = {"steps": 150, "batch": 4096}
    watched = rayloom.train(loom_folder, tmp_path / "watched", view=True, port=0, on_step=watch, **options)
    for text in "Training has finished", "Step 150, 100% trained", f"rayloom view {quoted(tmp_path / 'watched')}":
        expect(tab.get_by_text(text)).to_be_visible()
    expect(tab.locator(".mantine-Loader-root")).to_be_hidden()
    expected = rayloom.render_view(watched, first_camera(watched)).rgb[CLEAR]
    eventually(tab, lambda picture: psnr(picture, expected) > 28)
    assert watched.record.field_file == rayloom.train(loom_folder, tmp_path / "alone", **options).record.field_file


def test_the_picture_of_a_slow_field_keeps_up_with_the_step_that_is_named(tab, loom_folder, tmp_path, caplog):
    """The field is given a new colour at one step, which every picture that names a later step must show."""
    caplog.set_level("INFO", "rayloom")
    dyed = []

    def step_named():
        return int(re.search(r"Step (\d+)|$", tab.inner_text("body")).group(1) or "0")

    def watch(run):
        if run.record.tally.steps == 1:
            watch_in(tab, caplog)
            tab.get_by_role("checkbox", name="Cameras").uncheck()
        if not dyed and step_named():
            dyed.append(run.record.tally.steps)
            run.method.fine.to_colour.bias.data += torch.tensor([20, -20, -20])
            run.method.fine.to_density.bias.data += 20
        elif dyed and step_named() > dyed[0]:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        rayloom.train(loom_folder, tmp_path / "run", method="nerf", steps=999, view=True, port=0, on_step=watch)
    expect(tab.get_by_text("Training has stopped")).to_be_visible()
    eventually(tab, lambda picture: np.mean(picture[..., 0] - picture[..., 1].astype(int)) > 50)


def test_the_flags_repeat_the_light_and_the_instant_that_a_model_was_opened_in(loom_run, caplog):
    caplog.set_level("INFO", "rayloom")
    LiveViewer(loom_run, 0, light="at dawn", time=0.25).close()
    assert caplog.messages == [f"For mesh, bake: --time=0.25 --light={quoted('at dawn')}"]


def test_painting_starts_coarse_and_its_strips_add_up_to_the_whole_frame():
    ball, painter = solids.ball((0, 0, 0), 1), Painter()
    camera = ball.cameras[0].resized(200, 150)
    assert painter.sketch(ball, camera).alpha.size < 200 * 150 / 10
    frames = [frame for frame in painter.passes(ball, camera) if frame]
    assert np.array_equal(frames[-1].rgb, render_frame(ball, camera).rgb)


def test_strips_grow_where_even_the_smallest_is_slow(room, monkeypatch):
    """As with millions of Gaussians, which are all projected for each strip."""
    model, camera = through(room, "shot0")
    monkeypatch.setattr("rayloom.viewer.live_painting.time", Mock(perf_counter=itertools.count(step=0.2).__next__))
    assert sum(frame is None for frame in Painter().passes(model, camera)) < 30


def test_a_port_that_is_taken_gives_way_to_the_next(loom_run):
    with (
        rayloom.view(loom_run, port=0) as first,
        rayloom.view(loom_run, port=urlsplit(first.url).port) as second,
    ):
        assert urlsplit(second.url).port != urlsplit(first.url).port
        assert urlsplit(second.url).path != urlsplit(first.url).path
    with pytest.raises(rayloom.RayloomError, match="`port=`"):
        rayloom.view(loom_run, port=-1)


@pytest.fixture(scope="module")
def server():
    server = PrivateServer(0, "")
    yield server
    server.stop()


def get(server, path, **headers):
    connection = http.client.HTTPConnection("127.0.0.1", server.get_port(), timeout=30)
    connection.request("GET", path, headers=headers)
    with connection.getresponse() as response:
        return response.status, response.read()


def handshake(server, path, Host=None, Origin=None):
    """The status of opening a websocket. Whatever `Host` claims, the connection is to `server`."""
    link = socket.create_connection(("127.0.0.1", server.get_port()))
    try:
        address = f"ws://{Host or urlsplit(server.url).netloc}{path}"
        with connect(address, sock=link, origin=Origin, subprotocols=[PROTOCOL]) as opened:
            assert opened.recv(30)
            return opened.response.status_code
    except InvalidStatus as refusal:
        return refusal.response.status_code


def test_the_page_and_the_websocket_need_the_secret_a_loopback_host_and_their_own_origin(server):
    _, own, path, _, _ = urlsplit(server.url)

    def statuses(path, **headers):
        return get(server, path, **headers)[0], handshake(server, path, **headers)

    assert statuses(path) == statuses(f"{path}/?fixedDpr=1", Origin=f"http://{own}") == (200, 101)
    assert statuses(path, Host="localhost:9000", Origin="http://localhost:9000") == (200, 101)  # Forwarded by SSH.
    for wrong in "/", "/index.html", path[:-1], f"{path}0", f"/?{path}":
        assert statuses(wrong) == (403, 403), wrong
    for host in "other.example", "127.0.0.1.other.example", "localhost.other.example:81":
        assert statuses(path, Host=host) == statuses(path, Host=host, Origin=f"http://{host}") == (403, 403), host
    for origin in "https://other.example", "null", f"http://127.0.0.1:{server.get_port() + 1}":
        assert statuses(path, Origin=origin) == (403, 403), origin


def test_no_path_reaches_a_file(server, tmp_path):
    (file := tmp_path / "private.txt").write_text("private")
    posix, secret = file.as_posix(), urlsplit(server.url).path
    page, refusal = get(server, secret), get(server, "/")
    names = [posix, f"C:/{posix}", f"C:{posix}", "../" * 20 + posix, "index.html"]
    for name in *names, *(name.replace("/", "\\") for name in names):
        for spelling in quote(name, safe="/\\:"), quote(name, safe=""), quote(quote(name, safe="")):
            for path in f"/{spelling}", f"{secret}/{spelling}", f"{secret}{spelling}":
                assert get(server, path) == refusal, path
            assert get(server, f"{secret}?{spelling}") == page


def test_in_a_browser_a_page_from_another_port_cannot_connect_even_with_the_secret(server, tab):
    opens = """([url, protocol]) => new Promise(answer => {
        const socket = new WebSocket(url.replace("http", "ws"), [protocol]);
        [socket.onopen, socket.onerror] = [() => answer(true), () => answer(false)];
    })"""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler) as other:
        threading.Thread(target=other.serve_forever, daemon=True).start()
        tab.goto(f"http://127.0.0.1:{other.server_port}")
        other.shutdown()
    assert not tab.evaluate(opens, [server.url, PROTOCOL])
    assert tab.goto(server.url.rpartition("/")[0]).status == 403
    assert "the whole address" in tab.content()
    assert tab.evaluate(opens, [server.url, PROTOCOL])
