"""What `torchrun` tells a process about its place among others. Without it, a process is rank 0 of 1."""

import os
from typing import NamedTuple


class Launch(NamedTuple):
    rank: int = 0
    ranks: int = 1
    local_rank: int = 0
    local_ranks: int = 1  # On this machine.


def launch() -> Launch:
    if "MASTER_ADDR" not in os.environ:
        return Launch()
    names = ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
    return Launch(*(int(os.environ.get(name, usual)) for name, usual in zip(names, Launch(), strict=True)))
