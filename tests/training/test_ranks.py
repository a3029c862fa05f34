"""Real processes that talk over gloo, on loopback."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import av
import numpy as np
import pytest
from ranks_in_child import EXTRAS, results

import rayloom

CHILD = Path(__file__).parents[1] / "ranks_in_child.py"
FLAGS = ("--batch", 8192, "--table-bits", 14, "--device", "cpu")


def torchrun(ranks, *arguments):
    if sys.platform == "win32":
        pytest.skip("torchrun needs libuv, which PyTorch's wheel for Windows is built without")
    launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1"]
    command = [sys.executable, *launcher, f"--master-port={free_port()}", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=900)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@pytest.fixture(scope="module")
def outcomes(loom_folder, tmp_path_factory):
    """The same work by one process and by two ranks, each of which has a disk of its own."""
    folder = tmp_path_factory.mktemp("ranks")
    alone = results(loom_folder, folder / "alone")
    done = torchrun(2, CHILD, loom_folder, folder)
    assert done.returncode == 0, done.stderr
    return folder, alone, dict(np.load(folder / "0.npz")), dict(np.load(folder / "1.npz"))


@pytest.mark.parametrize("path", ["fused", "general"])
def test_two_ranks_sum_to_the_gradient_of_one_process(outcomes, path):
    _, alone, first, second = outcomes
    assert np.array_equal(first[path], second[path])
    assert np.count_nonzero(alone[path]) > 1000
    assert np.linalg.norm(first[path] - alone[path]) < 1e-4 * np.linalg.norm(alone[path])


def test_ranks_prune_and_split_the_same_voxels_as_one_process(outcomes):
    _, alone, first, second = outcomes
    assert np.array_equal(first["voxels"], second["voxels"])
    assert np.linalg.norm(first["voxels"] - alone["voxels"]) < 0.1 * np.linalg.norm(alone["voxels"])


@pytest.mark.parametrize("name", EXTRAS)
def test_ranks_learn_the_same_lights_poses_and_warp(outcomes, name):
    _, _, first, second = outcomes
    assert np.array_equal(first[name], second[name])


def test_ranks_keep_one_field_one_grid_and_one_clock_and_end_where_one_process_does(outcomes):
    _, alone, first, second = outcomes
    for name in ("state", "seconds", "psnr"):
        assert np.array_equal(first[name], second[name])
    # Rounding alone moves so small a run by 0.1 dB, so five seeds are averaged.
    together, single = (np.mean([np.mean(side["psnr"]), *side["other seeds"]]) for side in (first, alone))
    assert together == pytest.approx(single, abs=0.2)


def test_shared_frames_are_whole_and_in_order_and_only_the_first_rank_writes(outcomes):
    folder, _, first, _ = outcomes
    assert not (folder / "disk-1").exists()
    run = rayloom.load(folder / "disk-0" / "run-4")
    files = rayloom.render(run, folder / "again", cameras="test", outputs=["rgb", "depth"], device="cpu")
    assert [path.read_bytes() for path in files] == [(folder / "disk-0/views" / f.name).read_bytes() for f in files]
    scores = rayloom.evaluate(run, lpips=False, device="cpu")
    assert [view.psnr for view in scores.per_view] == pytest.approx(first["psnr"])
    assert len(list((run.folder / "eval").glob("*.png"))) == scores.views
    with av.open(folder / "disk-0" / "orbit.mp4") as video:
        assert sum(1 for _ in video.decode(video=0)) == 5


@pytest.mark.skipif(sys.platform == "win32", reason="ranks are started by torchrun, which Windows lacks")
def test_a_lost_rank_leaves_a_run_that_resumes_on_another_number_of_ranks(spawn, loom_folder, tmp_path):
    run = tmp_path / "run"
    place = os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2"}
    victim = f"""
import os, rayloom
die = lambda run: run.record.tally.steps == 70 and os._exit(9)
rayloom.train({str(loom_folder)!r}, "unused", device="cpu", on_step=die)
"""
    place |= {"LOCAL_WORLD_SIZE": "2"}
    leader = spawn("train", loom_folder, "--out", run, "--steps", 120, *FLAGS, env=place | {"RANK": "0"})
    assert subprocess.run([sys.executable, "-c", victim], env=place | {"RANK": "1"}, timeout=900).returncode == 9
    complaint = leader.communicate(timeout=900)[1]
    assert leader.returncode == 2
    assert "--resume" in complaint
    assert "Traceback" not in complaint
    assert rayloom.info(run)["steps"] == 70
    done = torchrun(3, "-m", "rayloom", "train", loom_folder, "--out", run, "--resume", "--device", "cpu", "--json")
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["steps"] == 120
    assert done.stderr.count("Resuming at step 70") == 1
    assert rayloom.train(loom_folder, run, resume=True, steps=140).record.tally.steps == 140
    assert rayloom.evaluate(run, lpips=False).psnr > 17


def test_a_command_that_cannot_be_shared_is_refused(command, monkeypatch, tmp_path):
    monkeypatch.setenv("MASTER_ADDR", "127.0.0.1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    code, _, complaint = command("mesh", tmp_path, "--out", tmp_path / "mesh.glb")
    assert code == 2
    assert "without torchrun" in complaint
