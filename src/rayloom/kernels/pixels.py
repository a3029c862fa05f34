"""Kernels over photographs: rays through their pixels, summaries of their tiles, and carving space with them.

pixels: (n, 4) uint8 RGBA, all photos end to end, row by row. A *tile* is a square of 8x8 pixels, cut short at a
photo's right and lower edges; tiles are numbered through all photos in the same way.
`first_pixel` and `first_tile` say where each photo begins.
"""

from typing import Any, NamedTuple

import numpy as np

from rayloom.base.jit import device, i64, kernel
from rayloom.geometry.lenses import direction_through, project
from rayloom.kernels.items import per_item

f32 = np.float32

TILE = 8
_BAND = 4
CLIPPED = 0.97  # A brighter pixel may be saturated.
MASKED = (1, 0, 0, 0)  # Left out of training. Transparent pixels are all zeros, so none of them looks like this.


class Album(NamedTuple):
    pixels: np.ndarray
    first_pixel: np.ndarray
    first_tile: np.ndarray


@device
def tiles_along(pixels: Any) -> Any:
    return (pixels + TILE - 1) // TILE


@device
def _aim(lens: Any, column: int, row: int, ray: int, origins: np.ndarray, directions: np.ndarray) -> None:
    direction = direction_through(lens, f32(column) + f32(0.5), f32(row) + f32(0.5))
    for axis in range(3):
        origins[ray, axis], directions[ray, axis] = lens.position[axis], direction[axis]


@kernel
def frame_rays(lenses: np.ndarray, first: int, origins: np.ndarray, directions: np.ndarray) -> None:
    """The rays of the first lens's pixels, from number `first` on."""
    lens = lenses[0]
    row, column = divmod(first, lens.width)
    for ray in range(len(origins)):
        _aim(lens, column, row, ray, origins, directions)
        row, column = (row, column + 1) if column + 1 < lens.width else (row + 1, 0)


@device
def _place_in_bands(lens: Any, number: int) -> tuple[int, int, int]:
    """A ray's band's first row, its row in that band, and its column."""
    top = number // (_BAND * lens.width) * _BAND
    rest, rows = number - top * lens.width, min(_BAND, lens.height - top)
    return top, rest % rows, rest // rows


@kernel
def band_rays(lenses: np.ndarray, first: int, pixels: np.ndarray, origins: np.ndarray, directions: np.ndarray) -> None:
    """Like `frame_rays`, but column by column within bands of a few rows. `pixels` gets their numbers, row by row.

    Any short run of these rays is a compact patch, which meets fewer cells than a strip and ends more nearly together.
    """
    lens = lenses[0]
    top, row, column = _place_in_bands(lens, first)
    for ray in range(len(origins)):
        _aim(lens, column, top + row, ray, origins, directions)
        pixels[ray], row = (top + row) * lens.width + column, row + 1
        if row == _BAND or top + row == lens.height:
            column, row = column + 1, 0
            if column == lens.width:
                top, column = top + _BAND, 0


@per_item
def band_ray(
    ray: int, lenses: np.ndarray, first: int, pixels: np.ndarray, origins: np.ndarray, directions: np.ndarray
) -> None:
    """`band_rays` for a GPU."""
    top, row, column = _place_in_bands(lenses[0], first + ray)
    _aim(lenses[0], column, top + row, ray, origins, directions)
    pixels[ray] = (top + row) * lenses[0].width + column


@per_item
def develop(
    ray: int,
    lenses: np.ndarray,
    scale: float,
    background: tuple[float, float, float],
    pixels: np.ndarray,
    directions: np.ndarray,
    rendered: tuple[np.ndarray, ...],
    frame: tuple[np.ndarray, ...],
) -> None:
    """Write rays to a flat `frame`: colour in 8 bits over a background, alpha, and disparity for z in the world."""
    forward, (colours, alpha, disparity), (frame_rgb, frame_alpha, frame_disparity) = lenses[0].forward, rendered, frame
    pixel, cosine = np.uint32(pixels[ray]), f32(0)
    for i in range(3):
        colour = colours[ray, i] + (f32(1) - alpha[ray]) * background[i]
        frame_rgb[pixel, i] = np.int32(min(max(colour, f32(0)), f32(1)) * f32(255) + f32(0.5))
        cosine += directions[ray, i] * forward[i]
    frame_alpha[pixel], frame_disparity[pixel] = alpha[ray], disparity[ray] * scale / cosine


@device
def _aim_in_tile(lens: Any, tile: Any, spots: np.ndarray, ray: int, origins: np.ndarray, directions: np.ndarray) -> int:
    """Returns the pixel. Both that and the tile are numbered within the photo."""
    tile, across = np.uint32(tile), np.uint32(tiles_along(lens.width))
    top, left = i64(tile // across) * TILE, i64(tile % across) * TILE
    column = left + int(np.float64(spots[ray, 0]) * min(TILE, lens.width - left))
    row = top + int(np.float64(spots[ray, 1]) * min(TILE, lens.height - top))
    _aim(lens, column, row, ray, origins, directions)
    return row * lens.width + column


@kernel
def draw_rays(
    first_pixel: np.ndarray,
    first_tile: np.ndarray,
    lenses: np.ndarray,
    tiles: np.ndarray,
    spots: np.ndarray,
    photos: np.ndarray,
    pixels: np.ndarray,
    origins: np.ndarray,
    directions: np.ndarray,
) -> None:
    """A ray through each of the sorted `tiles`, at `spots` (0 to 1, twice) within it, with its photo and pixel."""
    photo = 0
    for ray in range(len(tiles)):
        while tiles[ray] >= first_tile[photo + 1]:
            photo += 1
        pixel = _aim_in_tile(lenses[photo], tiles[ray] - first_tile[photo], spots, ray, origins, directions)
        photos[ray], pixels[ray] = photo, first_pixel[photo] + pixel


@device
def _lay_pixel_over(rgba: np.ndarray, pixel: int, ray: int, backgrounds: np.ndarray, targets: np.ndarray) -> bool:
    """False for a masked one."""
    alpha = f32(rgba[pixel, 3]) / f32(255)
    for colour in range(3):
        behind = backgrounds[ray, colour]
        targets[ray, colour] = behind + (f32(rgba[pixel, colour]) / f32(255) - behind) * alpha
    return (rgba[pixel, 3] > 0) | (rgba[pixel, 0] == 0)


@kernel
def lay_over(rgba: np.ndarray, backgrounds: np.ndarray, targets: np.ndarray, usable: np.ndarray) -> None:
    for ray in range(len(rgba)):
        usable[ray] = _lay_pixel_over(rgba, ray, ray, backgrounds, targets)


@per_item
def draw_ray(ray: int, album: Album, lenses: np.ndarray, choice: Any, drawn: Any) -> None:
    """`draw_rays` and `lay_over`, for a GPU. A masked pixel's ray gets a window that holds nothing."""
    (tiles, photos, spots, backgrounds), (origins, directions, windows, targets) = choice, drawn
    photo = photos[ray]
    pixel = _aim_in_tile(lenses[photo], tiles[ray] - album.first_tile[photo], spots, ray, origins, directions)
    usable = _lay_pixel_over(album.pixels, album.first_pixel[photo] + pixel, ray, backgrounds, targets)
    windows[ray, 0], windows[ray, 1] = f32(0), f32(np.inf) if usable else f32(0)


@device
def _ray_error(ray: int, colours: np.ndarray, targets: np.ndarray, floor: Any, before: Any) -> tuple[Any, Any, Any]:
    """A tile's error, moved halfway to this ray's. Then the ray's mean squared error, and its weight in the mean of
    all pixels, which undoes the bias of a draw in proportion to `before + floor`."""
    error = squares = f32(0)
    for colour in range(3):
        residual = colours[ray, colour] - targets[ray, colour]
        error, squares = error + abs(residual), squares + residual * residual
    return f32(0.5) * (before + error), squares / f32(3), f32(1) / (before + f32(floor))


@kernel
def note_errors(colours: np.ndarray, targets: np.ndarray, floor: float, errors: np.ndarray) -> float:
    """Update the `errors` of the rays' tiles. Returns an estimate of the mean squared error of all pixels."""
    squares, weights = 0.0, 1e-30
    for ray in range(len(errors)):
        errors[ray], square, weight = _ray_error(ray, colours, targets, floor, errors[ray])
        squares, weights = squares + weight * square, weights + weight
    return squares / weights


@kernel
def sum_pixels(
    photos: np.ndarray, gains: np.ndarray, corrected: np.ndarray, rendered: np.ndarray, sums: np.ndarray
) -> None:
    """Add each photo's own pixels, and their renders, to `sums` (photos, 2, 3). Clipped pixels are left out."""
    for ray in range(len(photos)):
        for colour in range(3):
            pixel = corrected[ray, colour] * gains[photos[ray], colour]
            if pixel < CLIPPED:
                sums[photos[ray], 0, colour] += pixel
                sums[photos[ray], 1, colour] += rendered[ray, colour]


@per_item
def note_ray(ray: int, drawn: Any, colours: np.ndarray, floor: np.ndarray, errors: Any, terms: np.ndarray) -> None:
    """`note_errors` for a GPU. `terms` (n, 2) sum to the estimate's parts."""
    tiles, windows, targets, before = drawn
    errors[tiles[ray]], square, weight = _ray_error(ray, colours, targets, floor[0], before[ray])
    usable = windows[ray, 1] > f32(0)
    terms[ray, 0], terms[ray, 1] = (weight * square, weight) if usable else (f32(0), f32(0))


@kernel
def pick_tiles(errors: np.ndarray, floor: float, stride: float, offset: float, tiles: np.ndarray) -> int:
    """Systematic sampling: take a tile each time that the running sum of `errors + floor` gains another `stride`."""
    picked, owed = 0, offset * stride
    for tile in range(len(errors)):
        owed -= errors[tile] + floor
        while owed < 0 and picked < len(tiles):
            tiles[picked] = tile
            picked += 1
            owed += stride
    return picked


@kernel
def tidy_photo(image: np.ndarray, lowest: np.ndarray, highest: np.ndarray) -> None:
    """Clear the colour of transparent pixels, and widen (tiles down, tiles across, 4) arrays to each tile's range."""
    for row in range(len(image)):
        for column in range(image.shape[1]):
            visible = image[row, column, 3] > 0
            for channel in range(4):
                value = image[row, column, channel] = image[row, column, channel] * np.uint8(visible)
                at = row // TILE, column // TILE, channel
                lowest[at], highest[at] = min(lowest[at], value), max(highest[at], value)


@kernel
def carve(
    lenses: np.ndarray,
    first_tile: np.ndarray,
    clearance: np.ndarray,
    points: np.ndarray,
    radius: float,
    near: float,
    veto: int,
    enough: int,
    seen: np.ndarray,
) -> None:
    """Count the photos that see each ball, up to `enough`, or give 0 once `veto` of them show background there.

    `clearance` is each tile's distance, in tiles, from the nearest that shows foreground.
    """
    for i in range(len(points)):
        sightings, against = 0, 0
        for photo in range(len(lenses)):
            lens = lenses[photo]
            u, v, depth = project(lens, points[i, 0], points[i, 1], points[i, 2])
            if depth > near and 0 <= u < lens.width and 0 <= v < lens.height:
                tile = first_tile[photo] + int(v) // TILE * tiles_along(lens.width) + int(u) // TILE
                sightings += 1
                against += (f32(clearance[tile]) - f32(1)) * f32(TILE) * depth > radius * max(lens.fx, lens.fy)
                if against == veto or sightings == enough:
                    break
        seen[i] = 0 if against == veto else sightings


@kernel
def rays_through(lenses: np.ndarray, photos: np.ndarray, spots: np.ndarray, directions: np.ndarray) -> None:
    """The directions through image positions (n, 2), each in its own photo."""
    for ray in range(len(photos)):
        direction = direction_through(lenses[photos[ray]], spots[ray, 0], spots[ray, 1])
        for axis in range(3):
            directions[ray, axis] = direction[axis]
