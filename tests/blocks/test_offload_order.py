"""The order of copies and runs, on streams that put their work off."""

import threading
import time

import pytest
import torch
from deferred_streams import ORDERS, Gpu
from hypothesis import given
from hypothesis import strategies as st
from offloaded import BLOCK, CPU, STATE, Block, Offloaded, budget, computed
from torch import nn

from trtquant.core.errors import RunError


def enqueue(gpu, model, order):
    """Returns a list that gets each call's block and result when the stream comes to it."""
    results = []
    for i in order:
        with model.entered(i) as block:
            given = block.tensors()
            gpu.current_stream().put(lambda i=i, given=given: results.append((i, computed(model.x, *given))))
    return results


def are_right(model, results, count):
    return len(results) == count and all(
        torch.allclose(y, model.expected([i]), atol=1e-5) for i, y in results
    )


def works(order, ignored=None):
    """Whether three models' lives went right, and the waits that they took."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        gpu = Gpu(monkeypatch, CPU, order, ignored)
        source = nn.ModuleList(Block() for _ in range(5))
        for block in source:  # So nothing stays, and no copy of it makes the host wait.
            block.scale, block.shift = nn.Parameter(block.scale), nn.Parameter(block.shift)
        model, calls = Offloaded(source, 2 * (BLOCK + STATE)), [*range(5)] * 3
        results = enqueue(gpu, model, calls)
        model.placement.reset()
        gpu.finish()
        is_right = are_right(model, results, len(calls))

        # A write that is still on another stream when the weights go back to the host
        model = Offloaded(2, 1 << 20)
        with gpu.stream(gpu.caller_stream()), model.entered(0) as block:
            scale = block.scale
            gpu.current_stream().put(lambda: scale.add_(1))
        model.placement.reset()
        is_right &= torch.equal(model.blocks[0].scale, model.source[0].scale + 1)

        # A placement that is dropped with work under way
        model = Offloaded(5, budget(5, 0))
        results = enqueue(gpu, model, range(3))
        model.placement = None
        gpu.finish()
        return is_right and are_right(model, results, 3) and not gpu.faults and not gpu.pinned, gpu.waits


@pytest.mark.parametrize("order", ORDERS)
def test_every_wait_is_there(order):
    assert works(order)[0]


def test_every_wait_is_needed():
    """This shows that the stand-in notices each wait's absence."""
    waits = works("late")[1]
    assert len(waits) == 8
    assert [wait for wait in waits if works("late", wait)[0] and works("copies first", wait)[0]] == []


@pytest.mark.parametrize("order", ORDERS)
@given(st.integers(0, 4), st.lists(st.lists(st.integers(0, 6), max_size=9), min_size=1, max_size=4))
def test_blocks_in_any_order_and_on_changing_streams(order, resident, passes):
    with pytest.MonkeyPatch.context() as monkeypatch:
        gpu, model, results = Gpu(monkeypatch, CPU, order), Offloaded(7, budget(7, resident)), []
        for calls in passes * 2:
            with gpu.stream(gpu.caller_stream()):
                results.append(enqueue(gpu, model, calls))
        model.placement.reset()
        assert all(are_right(model, r, len(calls)) for r, calls in zip(results, passes * 2, strict=True))
        assert not gpu.faults


def test_a_block_waits_for_a_thread_that_is_slow(monkeypatch):
    gpu, model, fill = Gpu(monkeypatch, CPU, "late"), Offloaded(5, budget(5, 0)), torch._foreach_copy_
    monkeypatch.setattr(torch, "_foreach_copy_", lambda *lists: (time.sleep(0.01), fill(*lists)))
    results = enqueue(gpu, model, range(5))
    model.placement.reset()
    assert are_right(model, results, 5)


@pytest.mark.parametrize(
    "calls", [[0, 1, 2, 3, 4, 5, 6, 7], [6, 7, 0, 1, 2, 3, 4, 5], [2, 5, 0, 7, 3]], ids=str
)
def test_once_the_order_is_known_each_block_is_copied_once_and_one_ahead(calls, monkeypatch):
    gpu, model = Gpu(monkeypatch, CPU, "late"), Offloaded(8, budget(8, 3))
    enqueue(gpu, model, calls * 2)
    streamed, conveyor = model.streamed(), model.placement._conveyor
    assert streamed == [1, 3, 4, 6, 7]
    gpu.copies.clear()
    for position, i in enumerate(calls):
        with model.entered(i):
            if conveyor._coming is not None:
                with conveyor._coming.done:
                    pass
            ahead = any(j in streamed for j in calls[position + 1 :])
            assert gpu.copies == [BLOCK] * (sum(j in streamed for j in calls[: position + 1]) + ahead)
    model.placement.reset()


def test_the_host_does_not_wait_for_the_block_before(monkeypatch):
    gpu, model = Gpu(monkeypatch, CPU, "late"), Offloaded(9, budget(9, 0))
    results = enqueue(gpu, model, range(9))
    assert len(results) <= 5
    model.placement.reset()


def test_an_error_on_the_thread_reaches_the_call_and_the_next_call_works(monkeypatch):
    model, names = Offloaded(5, budget(5, 0)), []

    def fail(*lists):
        names.append(threading.current_thread().name)
        raise OSError("the disk is gone")

    with monkeypatch.context() as patch:
        patch.setattr(torch, "_foreach_copy_", fail)
        with pytest.raises(OSError, match="the disk is gone"):
            model.run()
    assert set(names) == {"trtquant offload"}
    model.check()


def test_memory_that_cannot_be_pinned_is_an_error(monkeypatch):
    Gpu(monkeypatch, CPU, "late")
    monkeypatch.setattr(torch.cpu.cudart(), "cudaHostRegister", lambda *_: 2)
    with pytest.raises(RunError, match=r"could not be pinned .*CUDA error 2"):
        Offloaded(5, budget(5, 0)).run()
