"""Handing work out in pieces: a slow core holds up little, and no result depends on which thread took which piece."""

import sys
import threading
from contextlib import contextmanager
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from methods.test_fused import SMALL, twins
from research.test_kilonerf import lumpy
from spaces import SPACES, random_rays
from threadpoolctl import ThreadpoolController

from rayloom.base import threads
from rayloom.base.runner import Runner
from rayloom.base.threads import fold_in_order, in_parallel, over_spans, pieces, using_threads
from rayloom.geometry.cameras import Camera, look_at
from rayloom.methods.steps import Batch
from rayloom.rendering.frames import render_frame
from rayloom.research.kilonerf.model import Tuning
from rayloom.research.signals.fused import FusedNetwork
from rayloom.research.signals.network import CoordinateNetwork, Design
from rayloom.training.optimiser import Optimiser


@contextmanager
def one_thread_held_back():
    """Two threads, of which whichever takes a call's first piece waits until the other has done all the rest.

    Yields a list with, for each call that was shared, the share of its pieces that the held thread did.
    """
    shares, plain = [], threads.in_parallel

    def in_parallel(work, items):
        items, takers, done = list(items), {}, threading.Semaphore(0)
        if threads.thread_count() == 1 or len(items) < 2:
            return plain(work, items)

        def take(index):
            takers[index] = threading.get_ident()
            for _ in items[1:] if index == 0 else ():
                assert done.acquire(timeout=600)
            try:
                return work(items[index])
            finally:
                done.release()

        results = plain(take, range(len(items)))
        shares.append(list(takers.values()).count(takers[0]) / len(items))
        return results

    with pytest.MonkeyPatch.context() as patch, using_threads(2):
        for name, module in list(sys.modules.items()):
            if name.startswith("rayloom.") and vars(module).get("in_parallel") is plain:
                patch.setattr(module, "in_parallel", in_parallel)
        yield shares


@given(st.integers(0, 10**5), st.integers(1, 300), st.integers(1, 5000), st.integers(50, 10**5), st.integers(1, 24))
def test_pieces_cover_the_range_once_and_keep_to_their_limits(count, multiple, smallest, largest, workers):
    with using_threads(workers):
        cuts = pieces(count, multiple, smallest, largest)
    assert [index for at in cuts for index in range(count)[at]] == list(range(count))
    assert all(at.start % multiple == 0 and 0 < at.stop - at.start <= largest + multiple for at in cuts)
    assert len(cuts) >= min(workers, -(-count // multiple))


@pytest.mark.parametrize("speeds", [[1, 1], [1 / 3, 1], [0.5, 1], [0.4] * 4 + [1] * 4, [1] * 6 + [0.5] * 8], ids=str)
def test_unequal_cores_end_within_a_quarter_of_a_share_of_the_ideal(speeds):
    with using_threads(len(speeds)):
        cuts, clocks = pieces(10**6, 128), np.zeros(len(speeds))
    for at in cuts:
        clocks[clocks.argmin()] += (at.stop - at.start) / speeds[clocks.argmin()]
    assert clocks.max() < 10**6 / sum(speeds) + 10**6 / (4 * len(speeds)) / min(speeds)


def test_a_thread_that_is_held_back_leaves_the_other_most_of_the_work():
    with one_thread_held_back():
        taken = over_spans(lambda at: (threading.get_ident(), at), 2**16)
    assert sum(at.stop - at.start for thread, at in taken if thread == taken[0][0]) == 2**16 / 4
    assert all(a.stop == b.start for (_, a), (_, b) in pairwise(taken))


def test_results_are_folded_in_order_though_the_first_comes_last():
    order = []
    with one_thread_held_back():
        fold_in_order(lambda item: item, range(9), order.append)
    assert order == list(range(9))


def test_partial_gradients_begin_as_zeros_at_every_step():
    def work(_, gradients, at):
        gradients[0][:] += at.stop - at.start

    runner = Runner(list, [(2, 3)])
    with using_threads(3):
        for _ in range(2):
            assert (runner.learn(work, pieces(10_000))[0][0] == 10_000).all()


def random_batch(count):
    torch.manual_seed(0)
    return Batch(random_rays(SPACES["object"], count), torch.rand(count, 3), torch.rand(count, 3))


def trained(method, rays):
    batch, optimiser = random_batch(rays), Optimiser(method)
    for step in (1, 2):
        colours = method.backward(batch).colours
        optimiser.step(step, lambda _: 0.01)
    return [colours, *method.parameters()]


def fused_steps():
    return trained(twins("object")[0], 2501)


def general_steps():
    method = twins("object", replace(SMALL, batch=512))[1]
    method.samples_in_a_piece = 64
    return trained(method, 1000)


def kilonerf_steps():
    return trained(Tuning(lumpy()), 2**14)


def signal_gradient():
    torch.manual_seed(0)
    network, everything = CoordinateNetwork(Design(width=32, features=8)), slice(0, 2**14)
    fused = FusedNetwork(network, torch.rand(2**14, 2), 2**14)
    fused.backward(everything, raw := fused.forward(everything))
    return [raw, *(parameter.grad for parameter in network.parameters())]


def frame():
    method = twins("object")[0]
    camera = Camera.centred(look_at(method.space.to_world([2, 2, 2]), method.space.centre), 300, 240, 0.5)
    return map(torch.from_numpy, vars(render_frame(method, camera)).values())


@pytest.mark.parametrize("job", [fused_steps, general_steps, kilonerf_steps, signal_gradient, frame])
def test_results_are_the_same_to_the_bit_when_a_thread_is_held_back(job):
    with using_threads(2):
        usual = list(job())
    with one_thread_held_back() as shares:
        held = list(job())
    assert min(shares) <= 1 / 6
    assert all(a.any() and torch.equal(a, b) for a, b in zip(usual, held, strict=True))


def test_numpys_own_threads_rest_while_the_pool_works():
    def blas_threads(_=None):
        return {each["num_threads"] for each in ThreadpoolController().select(prefix="libscipy_openblas").info()}

    before = blas_threads()
    with using_threads(2):
        assert all(not before or 1 in counts for counts in in_parallel(blas_threads, range(4)))
    assert blas_threads() == before
