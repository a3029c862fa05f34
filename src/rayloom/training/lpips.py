"""LPIPS v0.1 with VGG16 (Zhang et al. 2018), the `lpips_vgg` of NerfBaselines' tables. It needs the extra `lpips`."""

from collections.abc import Callable, Iterator
from functools import partial
from importlib.metadata import distribution
from importlib.util import find_spec

import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor
from torch.nn import functional

from rayloom.base.errors import RayloomError
from rayloom.base.shell import how_to_install
from rayloom.training.metrics import check_pair

_VGG_REPOSITORY, _VGG_FILE = "timm/vgg16.tv_in1k", "model.safetensors"
_VGG_REVISION = "b8d8aa2dd860af9233c8c67385a8097fd6c35d3f"  # Scores are comparable only with the same weights.
_LINEAR_WEIGHTS = "torchmetrics/functional/image/lpips_models/vgg.pth"
# The numbers of VGG16's convolutions in its checkpoint. LPIPS compares the output of each block.
_BLOCKS = ((0, 2), (5, 7), (10, 12, 14), (17, 19, 21), (24, 26, 28))
# ImageNet's mean and deviation, restated for inputs in [-1, 1].
_SHIFT, _SCALE = (-0.030, -0.088, -0.188), (0.458, 0.448, 0.450)
_SMALLEST = 16  # Four halvings must leave a pixel.
_STRIP_ROWS = 32

_Block = list[tuple[Tensor, Tensor]]


def lpips_installed() -> bool:
    return all(find_spec(name) for name in ("huggingface_hub", "torchmetrics"))


def lpips_at_hand() -> bool:
    """Whether `load_lpips` has all that it needs without the network."""
    if not lpips_installed():
        return False
    from huggingface_hub import try_to_load_from_cache

    return isinstance(try_to_load_from_cache(_VGG_REPOSITORY, _VGG_FILE, revision=_VGG_REVISION), str)


def load_lpips() -> Callable[[np.ndarray, np.ndarray], float]:
    """The distance between two uint8 RGB pictures, 0 if they are equal. The first use downloads VGG16 (530 MB)."""
    if not lpips_installed():
        raise RayloomError(f"LPIPS is not installed. To add it, {how_to_install('lpips')}")
    return partial(_distance, _vgg_blocks(), _channel_weights())


def _vgg_blocks() -> list[_Block]:
    from huggingface_hub import hf_hub_download

    try:
        path = hf_hub_download(_VGG_REPOSITORY, _VGG_FILE, revision=_VGG_REVISION)
    except Exception as error:  # The hub lets its HTTP and transfer libraries' errors through, and they share no base.
        raise RayloomError(
            f"Cannot download {_VGG_REPOSITORY} from huggingface.co for LPIPS ({type(error).__name__}). "
            "Check the connection and the free disk space, then try again."
        ) from error
    with safe_open(path, "pt") as file:  # Nine tenths of the file is the classifier, which is never read.
        return [
            [(file.get_tensor(f"features.{n}.weight"), file.get_tensor(f"features.{n}.bias")) for n in block]
            for block in _BLOCKS
        ]


def _channel_weights() -> list[Tensor]:
    """Read from torchmetrics' files, because importing it takes seconds and its own LPIPS needs torchvision."""
    path = str(distribution("torchmetrics").locate_file(_LINEAR_WEIGHTS))
    weights = torch.load(path, map_location="cpu", weights_only=True)
    return [weights[f"lin{index}.model.1.weight"].flatten() for index in range(len(_BLOCKS))]


@torch.inference_mode()
def _distance(blocks: list[_Block], channel_weights: list[Tensor], a: np.ndarray, b: np.ndarray) -> float:
    check_pair(a, b, "LPIPS", smallest=_SMALLEST)
    return sum(map(_block_distance, _features(blocks, a), _features(blocks, b), channel_weights))


def _features(blocks: list[_Block], picture: np.ndarray) -> Iterator[Tensor]:
    """Each block's output as (height, width, channels), one at a time so that the earlier ones can be freed."""
    scaled = (torch.from_numpy(picture.astype(np.float32)) / 127.5 - 1 - torch.tensor(_SHIFT)) / torch.tensor(_SCALE)
    x = scaled[None].permute(0, 3, 1, 2)
    for index, block in enumerate(blocks):
        if index:
            x = functional.max_pool2d(x, 2)
        for weight, bias in block:
            x = functional.conv2d(x, weight, bias, padding=1).relu_()
        yield x[0].permute(1, 2, 0)


def _block_distance(a: Tensor, b: Tensor, channel_weights: Tensor) -> float:
    """The mean weighted squared distance between unit feature vectors. Strips keep the temporaries small."""
    total = 0.0
    for x, y in zip(a.split(_STRIP_ROWS), b.split(_STRIP_ROWS), strict=True):
        difference = functional.normalize(x, dim=-1) - functional.normalize(y, dim=-1)
        total += float((difference.square() @ channel_weights).sum())
    return total / (a.shape[0] * a.shape[1])
