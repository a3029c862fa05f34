"""The live viewer, in a real browser."""

import http.client
import http.server
import io
import json
import os
import signal
import socket
import sys
import threading
import time
from urllib.parse import quote, urlsplit

import numpy as np
import psutil
import pytest
import solids
import viser
from PIL import Image
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

import rayloom
from rayloom.rendering.boxes import Box
from rayloom.rendering.frames import render_frame
from rayloom.rendering.paths import fitted, orbit
from rayloom.training.metrics import psnr
from rayloom.viewer.live_painting import Painter
from rayloom.viewer.live_server import PrivateServer

WIDTH, HEIGHT = 1000, 320
CLEAR = np.s_[:, 350:650]  # The middle of the window, which the panel does not cover.
PROTOCOL = f"viser-v{viser.__version__}"


@pytest.fixture
def tab(browser):
    page = browser.new_page(viewport={"width": WIDTH, "height": HEIGHT})
    yield page
    page.close()


def seen(page):
    return np.asarray(Image.open(io.BytesIO(page.screenshot())).convert("RGB"))[CLEAR]


def eventually(page, holds):
    deadline = time.monotonic() + 90
    while not holds(picture := seen(page)):
        assert time.monotonic() < deadline, "the picture never came"
        page.wait_for_timeout(250)
    return picture


def test_a_browser_shows_turns_and_crops_the_model(spawn, tab, loom_run):
    process = spawn(
        "view", loom_run.folder, "--port", 0, "--json", env=os.environ | {"NUMBA_THREADING_LAYER": "workqueue"}
    )
    url, requests, errors = json.loads(process.stdout.readline())["url"], [], []
    listening = [link for link in psutil.Process(process.pid).net_connections() if link.status == psutil.CONN_LISTEN]
    assert [tuple(link.laddr) for link in listening] == [("127.0.0.1", urlsplit(url).port)]
    tab.on("request", lambda request: requests.append(request.url))
    tab.on("pageerror", lambda error: errors.append(error))
    tab.goto(f"{url}?fixedDpr=1")  # Or else the page blurs itself to spare a slow graphics card.

    start = fitted(orbit(loom_run.space, list(loom_run.capture.train.values()), 1)[0], WIDTH, HEIGHT)
    expected = rayloom.render_view(loom_run, start).rgb[CLEAR]
    eventually(tab, lambda picture: psnr(picture, expected) > 18)
    tab.get_by_role("checkbox", name="Cameras").uncheck()
    sharp = eventually(tab, lambda picture: psnr(picture, expected) > 35)

    tab.mouse.move(400, 250)
    tab.mouse.down()
    tab.mouse.move(490, 250, steps=2)
    tab.mouse.up()
    turned = eventually(tab, lambda picture: psnr(picture, sharp) < 20)

    tab.get_by_role("checkbox", name="Crop").check()
    tab.locator(".multi-slider-thumb").last.wait_for()
    handle = tab.locator(".multi-slider-thumb").last.bounding_box()
    tab.mouse.move(handle["x"] + handle["width"] / 2, handle["y"] + handle["height"] / 2)
    tab.mouse.down()
    tab.mouse.move(handle["x"] - 100, handle["y"], steps=2)
    tab.mouse.up()
    eventually(tab, lambda picture: np.mean(picture[:110] < 200) < 0.4 * np.mean(turned[:110] < 200))
    box, whole = (
        Box.parse(tab.locator("input[value^='--crop']").input_value().removeprefix("--crop=")),
        Box.of(loom_run.space),
    )
    assert box.corners.min(0) == pytest.approx(whole.corners.min(0), abs=0.01)
    assert box.sides[2] < 0.6 * whole.sides[2]

    tab.locator("input[value='colour']:visible").click()
    tab.get_by_role("option", name="depth").click()
    eventually(tab, lambda picture: np.median(picture[:20]) < 10 and picture.max() > 200)
    assert not errors
    assert all(request.startswith((url, "blob:", "data:")) for request in requests), requests
    if sys.platform != "win32":
        process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=60) == ("", "")


def test_training_can_be_watched_and_comes_out_the_same(tab, loom_folder, tmp_path, caplog):
    caplog.set_level("INFO", "rayloom")
    pictures = []

    def watch(run):
        steps = run.record.tally.steps
        if steps == 100:
            tab.goto(next(record.args[0] for record in caplog.records if "Watch" in record.msg))
            tab.get_by_role("checkbox", name="Cameras").uncheck()
        elif steps > 100 and not pictures and np.mean((picture := seen(tab)) < 200) > 0.2:
            pictures.append(picture)

    options = {"steps": 150, "batch": 4096}
    watched = rayloom.train(loom_folder, tmp_path / "watched", view=True, port=0, on_step=watch, **options)
    assert pictures
    assert watched.record.field_file == rayloom.train(loom_folder, tmp_path / "alone", **options).record.field_file


def test_painting_starts_coarse_and_its_strips_add_up_to_the_whole_frame():
    ball, painter = solids.ball((0, 0, 0), 1), Painter()
    camera = ball.cameras[0].resized(200, 150)
    assert painter.sketch(ball, camera).alpha.size < 200 * 150 / 10
    frames = [frame for frame in painter.passes(ball, camera) if frame]
    assert np.array_equal(frames[-1].rgb, render_frame(ball, camera).rgb)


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
    server = PrivateServer(0)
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
