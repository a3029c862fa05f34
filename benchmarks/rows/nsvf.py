"""NSVF on each type of scene, scaled down. Its full-size score is a rung of the ladder."""

import math

from benchmarks.harness import data, row, scratch


@row("nsvf-scenes", needs=["mic", "fern", "bonsai"])
def scenes():
    import rayloom

    table = []
    for name in ("mic", "fern", "bonsai"):
        scene, folder = rayloom.load_scene(data(name), downscale=4, hold_out=8), scratch("nsvf-scene")
        run = rayloom.train(scene, folder, method="nsvf", steps=600, batch=16384, threads=1)
        some = rayloom.Scene(scene.train, scene.test[:: -(-len(scene.test) // 6)])
        scores, facts = rayloom.evaluate(run, some, lpips=False, threads=1), rayloom.info(folder)
        grid = facts["voxel_grid"]
        table.append(
            {
                "scene": name,
                "type": facts["type"],
                "PSNR (dB)": round(scores.psnr, 2),
                "last grid": "x".join(map(str, grid)),
                "voxels": facts["voxels"],
                "share of the grid": f"{facts['voxels'] / math.prod(grid):.0%}",
            }
        )
    return table
