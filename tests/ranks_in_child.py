"""Run by each rank: python ranks_in_child.py SCENE FOLDER. Keeps what a few steps give, as FOLDER/RANK.npz."""

import sys
from pathlib import Path

import numpy as np
import torch

import rayloom
from rayloom.base.launch import launch
from rayloom.fields.hashgrid import HashGrid
from rayloom.training.optimiser import Optimiser

QUICK = {"batch": 8192, "table_bits": 14, "threads": 1, "device": "cpu"}
EXTRAS = {
    "wild": {"wild": True},
    "poses": {"refine_poses": True, "rough_poses": "given"},
    "deform": {"method": "deform", "warp_width": 16, "warp_depth": 1},
}


def first_gradient(scene, folder, **options):
    """Every parameter's gradient as the optimiser meets it at the first step, end to end."""
    found, modules, original = [], [], (Optimiser.__init__, Optimiser.step)

    def begin(self, module, *rest):
        modules.append(module)
        original[0](self, module, *rest)

    def step(self, *arguments):
        for grid in (module for module in modules[-1].modules() if isinstance(module, HashGrid)):
            found.append(np.zeros(len(grid.table), np.float32))
            grid.scatter(found[-1], grid.pending)
        found.extend(value.grad.ravel().numpy().copy() for value in modules[-1].parameters() if value.grad is not None)
        original[1](self, *arguments)

    Optimiser.__init__, Optimiser.step = begin, step
    try:
        rayloom.train(scene, folder, steps=1, head_start=False, **options)
    finally:
        Optimiser.__init__, Optimiser.step = original
    return np.concatenate(found)


def voxel_embeddings(scene, folder):
    """After a few steps, with a prune and a split among them."""
    settings = {"cells": 500, "splits": (0.3,), "prune_every": 2, "samples": 64, "threads": 1, "device": "cpu"}
    return rayloom.train(scene, folder, method="nsvf", steps=5, **settings).method.voxels.embeddings.detach().numpy()


def state_of(run):
    return torch.cat([tensor.ravel().float() for tensor in run.method.state_dict().values()]).numpy()


def results(scene, folder):
    *others, run = (rayloom.train(scene, folder / f"run-{seed}", steps=250, seed=seed, **QUICK) for seed in range(5))
    rayloom.render(run, folder / "views", cameras="test", outputs=["rgb", "depth"], threads=1)
    rayloom.render(run, folder / "orbit.mp4", frames=5, threads=1)
    return {
        "fused": first_gradient(scene, folder / "fused", **QUICK),
        "general": first_gradient(scene, folder / "general", fused=False, **QUICK),
        "voxels": voxel_embeddings(scene, folder / "voxels"),
        "psnr": [view.psnr for view in rayloom.evaluate(run, lpips=False, threads=1).per_view],
        "other seeds": [rayloom.evaluate(other, lpips=False, threads=1).psnr for other in others],
        "state": state_of(run),
        **{
            name: state_of(rayloom.train(scene, folder / name, steps=8, **QUICK, **own)) for name, own in EXTRAS.items()
        },
        "seconds": run.record.tally.seconds,
    }


if __name__ == "__main__":
    scene, folder = map(Path, sys.argv[1:])
    rank = launch().rank
    np.savez(folder / f"{rank}.npz", **results(scene, folder / f"disk-{rank}"))
