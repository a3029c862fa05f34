"""How large the photos should be for training: no finer than the time allows, and no more than the memory holds."""

import math
import statistics
from collections.abc import Sequence

from rayloom.base.errors import RayloomError
from rayloom.base.memory import available_bytes
from rayloom.base.progress import log
from rayloom.base.threads import thread_count
from rayloom.scenes.scene import View

_BYTES_A_PIXEL = 4.5  # RGBA, and the tiles' summaries and errors.
_DECODING_BYTES_A_PIXEL = 12  # Of each file that is open: Pillow's picture, its RGBA copy and the array.
_RESERVE = 500 * 2**20  # For the field, its optimiser, checkpoints and the compiler.
_RESERVE_A_SECOND, _LARGEST_FIELD_SECONDS = 2**20, 600  # Longer budgets choose larger tables and grids, up to a point.
_SHORTEST_SIDE = 128  # Photos are not shrunk below this to fit the memory: the result would be useless.


def choose_shrink(views: Sequence[View], seconds: float, *, new_field: bool = True) -> int:
    """The whole factor by which to divide each side. It comes from the images' sizes alone, before any is decoded."""
    typical, for_time = _typical_side(views), shrink_for_time(views, seconds)
    reserve = _RESERVE + new_field * _RESERVE_A_SECOND * min(seconds, _LARGEST_FIELD_SECONDS) + _decoding_bytes(views)
    room = available_bytes() - reserve
    for_memory = math.ceil(math.sqrt(photo_bytes(views) / room)) if room > 0 else math.inf
    if for_memory > max(for_time, typical / _SHORTEST_SIDE):
        need = reserve + photo_bytes(views) / max(1, typical / _SHORTEST_SIDE) ** 2
        raise RayloomError(
            f"These {len(views):,} photos need at least {need / 1e9:.1f} GB of memory, and "
            f"{available_bytes() / 1e9:.1f} GB is free. Close other programs, or use fewer photos or `threads=`."
        )
    shrink = int(max(for_time, for_memory))
    if shrink > 1:
        camera = views[0].camera.downscaled(shrink)
        reason = (
            "so that the photos fit in memory" if for_memory > for_time else "which is all that this budget resolves"
        )
        log.info("Training at 1/%d size (%dx%d), %s.", shrink, camera.width, camera.height, reason)
    return shrink


def shrink_for_time(views: Sequence[View], seconds: float) -> int:
    return math.ceil(_typical_side(views) / (1100 * max(1, seconds / 60) ** 0.25))


def _typical_side(views: Sequence[View]) -> float:
    return statistics.median_high(math.sqrt(view.camera.width * view.camera.height) for view in views)


def photo_bytes(views: Sequence[View]) -> float:
    return _BYTES_A_PIXEL * sum(view.camera.width * view.camera.height for view in views)


def _decoding_bytes(views: Sequence[View]) -> int:
    sizes = (view.full_size or (view.camera.width, view.camera.height) for view in views)
    return _DECODING_BYTES_A_PIXEL * max(map(math.prod, sizes)) * min(thread_count(), len(views))
