"""Seeds, and sharing PyTorch's one generator with the caller and with other threads."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from rayloom.base.errors import RayloomError

SEEDING = threading.RLock()  # Whoever seeds the generator holds this while drawing.


def check_seed(seed: int) -> None:
    if not 0 <= seed < 2**63:
        raise RayloomError(f"`seed=` must be 0 or more, and under 2^63, not {seed}.")


@contextmanager
def seeded(seed: int = 0) -> Iterator[None]:
    """PyTorch draws from this seed inside the block, and afterwards goes on as if nothing had been drawn."""
    with SEEDING, torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield
