"""The processes that `torchrun` starts, and the few ways in which they talk. A process that is alone skips them all.

Every rank must make the same calls in the same order. Rank 0 *leads*: it alone writes files.
"""

import atexit
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, distributed

from rayloom.base.errors import RayloomError
from rayloom.base.launch import launch

_LOOPBACK = {"linux": "lo", "darwin": "lo0"}
_taken = ContextVar("ranks are taken", default=False)


class LostRankError(RayloomError):
    """Another process died, or can no longer be reached."""


@dataclass(frozen=True)
class Ranks:
    rank: int = 0
    count: int = 1

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def share(self, items: int) -> slice:
        """This rank's part of `range(items)`."""
        return slice(items * self.rank // self.count, items * (self.rank + 1) // self.count)

    def least(self, number: float) -> float:
        if self.count == 1:
            return number
        least = torch.tensor(number, dtype=torch.float64)
        with _talking():
            distributed.all_reduce(least, distributed.ReduceOp.MIN)
        return float(least)

    def anyone(self, flag: bool) -> bool:
        return self.least(not flag) == 0

    def wait(self) -> None:
        """Return once all ranks have come this far."""
        self.least(0)

    def add_up(self, tensors: Sequence[Tensor]) -> None:
        """Replace each tensor by its sum over the ranks, in one message."""
        if self.count > 1 and tensors:
            flat = torch.cat([tensor.detach().ravel() for tensor in tensors])
            with _talking():
                distributed.all_reduce(flat)
            for tensor, total in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
                tensor.detach().copy_(total.view_as(tensor))

    def follow(self, tensors: Sequence[Tensor]) -> None:
        """Overwrite each tensor with the leader's."""
        for tensor in tensors if self.count > 1 else ():
            packed = tensor.detach().contiguous()
            with _talking():
                distributed.broadcast(packed, 0)
            tensor.detach().copy_(packed)

    def gathered(self, arrays: Sequence[np.ndarray]) -> list[list[np.ndarray]]:
        """Every rank's flat `arrays`. All ranks give as many, of the same types, but of any lengths."""
        if self.count == 1:
            return [list(arrays)]
        sizes = torch.zeros(self.count, len(arrays), dtype=torch.int64)
        sizes[self.rank] = torch.tensor([array.nbytes for array in arrays])
        own = torch.from_numpy(np.concatenate([array.view(np.uint8) for array in arrays]))
        with _talking():
            distributed.all_reduce(sizes)
            messages = [own if rank == self.rank else own.new_empty(int(row.sum())) for rank, row in enumerate(sizes)]
            for sending in [distributed.broadcast(part, rank, async_op=True) for rank, part in enumerate(messages)]:
                sending.wait()
        return [
            [part.numpy().view(like.dtype) for part, like in zip(message.split(row), arrays, strict=True)]
            for message, row in zip(messages, sizes.tolist(), strict=True)
        ]

    def collected(self, contents: Sequence[bytes]) -> list[bytes]:
        """All ranks' `contents`, in the order of the ranks. PyTorch's own way to send them would unpickle."""
        if self.count == 1:
            return list(contents)
        ours = np.cumsum([0, *map(len, contents)], dtype=np.int64), np.frombuffer(b"".join(contents), np.uint8)
        return [part.tobytes() for edges, joined in self.gathered(ours) for part in np.split(joined, edges)[1:-1]]


ALONE = Ranks()


@contextmanager
def together() -> Iterator[Ranks]:
    """Join the other ranks for one job. A job inside it, as in a callback, is done by whichever rank asks for it."""
    place = launch()
    if place.ranks == 1 or _taken.get():
        yield ALONE
        return
    if not distributed.is_initialized():
        if place.local_ranks == place.ranks and sys.platform in _LOOPBACK:
            os.environ.setdefault("GLOO_SOCKET_IFNAME", _LOOPBACK[sys.platform])
        cards = torch.cuda.is_available() and distributed.is_nccl_available()
        with _talking():
            distributed.init_process_group("cpu:gloo,cuda:nccl" if cards else "gloo")
        atexit.register(lambda: distributed.is_initialized() and distributed.destroy_process_group())
    ranks, token = Ranks(place.rank, place.ranks), _taken.set(True)
    try:
        yield ranks
        ranks.wait()  # Whatever the leader has written can now be read.
    finally:
        _taken.reset(token)


@contextmanager
def _talking() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        cause = str(error).partition("\n")[0].rpartition("] ")[2][:120]
        raise LostRankError(
            f"Rank {launch().rank} lost touch with the others ({cause}). Their own messages may say why. "
            "Training goes on with `resume=True`, on any number of ranks."
        ) from error
