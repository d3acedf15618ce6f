"""Offloading where the device is not the CPU.

``tests/blocks/test_offload_devices.py`` runs this file in a child process, on the stand-in of
``second_device.py`` and on a GPU. To run it by itself: ``pytest tests/support/offload_on_a_device.py``.
"""

import gc
import os
import weakref

import pytest
import second_device
import torch
from deferred_streams import Gpu
from offloaded import CPU, Block, Offloaded, budget, sharing_storage, tensors, threads
from torch import nn

from trtquant.blocks.neighbours import Neighbours
from trtquant.blocks.placement import Placement, reserve_for
from trtquant.runtime import buffers

IS_REAL = os.environ.get("OFFLOAD_DEVICE") == "cuda"
DEVICE = torch.device("cuda", 0) if IS_REAL else second_device.register()
API, TOTAL = torch.get_device_module(DEVICE), 24 << 30
on_a_gpu = pytest.mark.skipif(not IS_REAL, reason="it needs CUDA's own streams and allocator")


@pytest.fixture(autouse=True)
def leave_for_weights(monkeypatch):
    """Sets the free memory so that "auto" finds this budget."""
    if not IS_REAL:
        gpu = Gpu(monkeypatch, DEVICE, "random")
        # The blocks' own ops are not put off, so what they wait for must happen at once.
        put = gpu.default.put
        gpu.default.put = lambda work: (put(work), gpu.default.run_to(gpu.default.enqueued))
        monkeypatch.setattr(API, "empty_cache", lambda: None, raising=False)

    def leave(nbytes):
        memory = (reserve_for(TOTAL) + nbytes, TOTAL)
        monkeypatch.setattr(API, "mem_get_info", lambda device: memory, raising=False)

    leave(1 << 30)
    yield leave
    gc.collect()


def devices(module):
    return {x.device for x in tensors(module)}


def addresses(module):
    return [x.data_ptr() for x in tensors(module)]


@pytest.mark.parametrize("offload", ["auto", False, budget(7, 2)])
def test_a_block_is_on_the_device_while_it_runs(offload, caplog):
    model = Offloaded(7, offload, DEVICE)
    for i in [*range(7), *range(7)]:
        with model.entered(i) as block:
            assert all(buffers.is_bindable(x, DEVICE) for x in tensors(block))
    model.check()
    assert len(model.streamed()) == (5 if offload == budget(7, 2) else 0)
    assert devices(model.source) == {CPU}
    assert not caplog.records


def test_auto_streams_what_does_not_fit_and_says_so_once(leave_for_weights, caplog):
    leave_for_weights(budget(8, 4))
    model = Offloaded(8, "auto", DEVICE)
    for _ in range(2):
        model.placement.reset()
        model.check()
    assert model.streamed() == [1, 3, 5, 7]
    assert ["4 of 8 blocks" in record.message for record in caplog.records] == [True]


def test_auto_on_a_full_gpu_takes_only_the_slots(leave_for_weights):
    leave_for_weights(-(1 << 30))
    model = Offloaded(5, "auto", DEVICE)
    model.check()
    assert len(model.streamed()) == 5


def test_shrinking_streams_more_until_all_do_and_outlasts_a_reset():
    model, counts = Offloaded(12, "auto", DEVICE), []
    assert not model.placement.shrink()
    model.check()
    while model.placement.shrink():
        model.check()
        model.placement.reset()
        model.check()
        counts.append(len(model.streamed()))
    assert counts == sorted(set(counts))
    assert 0 < counts[0] < counts[-1] == 12


@pytest.mark.parametrize("both_fit", [True, False])
def test_auto_sends_another_model_back_before_it_streams_or_shrinks(both_fit, leave_for_weights):
    (first, second), neighbours = (Offloaded(4, "auto", DEVICE) for _ in "12"), Neighbours()
    for model in (first, second):
        blocks = {str(i): block for i, block in enumerate(model.blocks)}
        model.placement = Placement(blocks, "auto", neighbours)
    room = reserve_for(TOTAL) + budget(4, 2) * (2 if both_fit else 1)
    API.mem_get_info = lambda device: (room - neighbours.held_beside(None), TOTAL)  # The fixture restores it.
    first.check()
    second.check()
    assert (len(first.streamed()), second.streamed()) == (0 if both_fit else 4, [])
    if both_fit:
        assert second.placement.shrink()
        second.check()
        assert (len(first.streamed()), second.streamed()) == (4, [])


@pytest.mark.parametrize("offload", [False, budget(4, 1)])
def test_a_chosen_budget_does_not_shrink(offload):
    model = Offloaded(4, offload, DEVICE)
    model.check()
    assert not model.placement.shrink()


@pytest.mark.parametrize("offload", ["auto", False])
def test_running_out_of_memory_while_placing(offload, monkeypatch):
    model, allocate, room = Offloaded(8, offload, DEVICE), buffers.empty_bytes, [budget(8, 4)]

    def limited(nbytes, device):
        room[0] -= nbytes if device == DEVICE else 0
        if room[0] < 0:
            raise torch.OutOfMemoryError
        return allocate(nbytes, device)

    monkeypatch.setattr(buffers, "empty_bytes", limited)
    monkeypatch.setattr(API, "empty_cache", lambda: room.insert(0, budget(8, 4)))
    if offload:
        model.check()
        assert 4 <= len(model.streamed()) < 8
    else:
        with pytest.raises(torch.OutOfMemoryError):
            model.run()
        assert addresses(model.blocks) == addresses(model.source)


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("offload", ["auto", False])
def test_weights_that_are_on_the_device_stay_as_they_are(offload, inference, leave_for_weights):
    leave_for_weights(-(1 << 30))
    source = nn.ModuleList(Block() for _ in range(5))
    with torch.inference_mode(inference):
        model = Offloaded(sharing_storage(source).to(DEVICE), offload, DEVICE)
    model.check(source=source)
    for i in range(5):
        with model.entered(i) as block:
            assert block.linear.weight.data_ptr() == model.source[i].linear.weight.data_ptr()
            assert not any(x.is_inference() for x in tensors(block))


def test_a_chosen_budget_takes_weights_off_the_device():
    source = nn.ModuleList(Block() for _ in range(6))
    model = Offloaded(sharing_storage(source).to(DEVICE), budget(6, 1), DEVICE)
    model.check(source=source)
    assert [block.linear.weight.device for block in model.blocks].count(CPU) == 5
    assert {x.device for x in model.source.parameters()} == {DEVICE}


def test_moving_the_model_keeps_to_the_budget_and_returns_to_the_same_memory():
    model = Offloaded(6, budget(6, 3), DEVICE)
    whole, before = nn.Sequential(nn.Linear(2, 2), model.blocks), threads()
    for _ in range(2):
        whole.to(DEVICE)
        assert (devices(whole[0]), addresses(model.blocks)) == ({DEVICE}, addresses(model.source))
        model.check()
        placed = tensors(model.blocks)
        whole.to(DEVICE, torch.float32)
        assert all(a is b for a, b in zip(placed, tensors(model.blocks), strict=True))
        copies = [weakref.ref(x) for x in placed if x.device == DEVICE]
        del placed
        whole.to("cpu")
        assert addresses(model.blocks) == addresses(model.source)
        assert {copy() for copy in copies} == {None}
        assert threads() == before


def test_a_move_with_a_dtype_converts_on_the_host():
    model = Offloaded(5, 2 * budget(5, 0), DEVICE)
    model.check()
    model.blocks.to(DEVICE, torch.float64)
    assert devices(model.blocks) == {CPU}
    assert {x.dtype for x in model.source.parameters()} == {torch.float32}
    model.x = model.x.double()
    model.check(source=sharing_storage(model.source).double())


def test_what_is_tied_to_a_module_outside_stays_tied():
    model, head = Offloaded(5, budget(5, 1), DEVICE), nn.Linear(16, 16, bias=False)
    head.weight = model.blocks[4].linear.weight
    whole = nn.Sequential(head, model.blocks).to(DEVICE)
    model.check()
    head.weight.mul_(2)
    changed = sharing_storage(model.source)
    changed[4].linear.weight = nn.Parameter(2 * changed[4].linear.weight)
    model.check(source=changed)
    whole.cpu()
    assert head.weight is model.blocks[4].linear.weight
    assert devices(whole) == {CPU}


def test_a_host_tensor_that_is_given_to_a_block_later_comes_to_the_device():
    model = Offloaded(6, budget(6, 3), DEVICE)
    model.check()
    for change in (
        lambda block: setattr(block, "mask", torch.ones(2)),
        lambda block: setattr(block, "new", torch.ones(2)),
        lambda block: setattr(block.linear, "bias", nn.Parameter(torch.ones(16))),
    ):
        for i in (0, 1):
            change(model.blocks[i])
            with model.entered(i) as block:
                assert devices(block) == {DEVICE}


def test_a_block_that_rebinds_a_buffer_does_not_make_the_others_move():
    model = Offloaded(6, budget(6, 3), DEVICE)
    model.check()
    resident, scale = model.blocks[0].codes, model.source[1].scale
    for i in (0, 1, 0, 1):
        with torch.inference_mode(), model.entered(i) as block:
            assert not block.scale.is_inference()
            block.scale = block.scale * 2
    assert model.blocks[0].codes is resident
    assert torch.equal(model.blocks[1].scale.cpu(), 4 * scale)


def test_a_call_on_the_cpu_gets_the_host_tensors():
    model = Offloaded(3, "auto", DEVICE)
    model.check()
    model.device = CPU
    model.check()
    assert addresses(model.blocks) == addresses(model.source)


def large(count):
    """Blocks of 64 MiB, whose copies take long enough to be overtaken."""
    return nn.ModuleList(nn.Linear(4096, 4096, bias=False) for _ in range(count))


@on_a_gpu
@pytest.mark.parametrize("delay", [0, 30_000_000], ids=["the copies are slower", "the blocks are slower"])
def test_copies_and_blocks_keep_their_order_on_two_streams(delay):
    model, streams = Offloaded(large(9), 4 * (64 << 20), DEVICE), [torch.cuda.Stream(), torch.cuda.Stream()]
    order, seen = [*range(9), *range(9), 8, 3, 3, 0, 7, *range(9)], []
    for call, i in enumerate(order):
        with torch.cuda.stream(streams[call // 3 % 2]), model.entered(i) as block:
            torch.cuda._sleep(delay)
            seen.append(block.weight[::64].clone())
    torch.cuda.synchronize()
    assert all(torch.equal(x.cpu(), model.source[i].weight[::64]) for i, x in zip(order, seen, strict=True))


@on_a_gpu
def test_the_allocator_shows_the_budget_and_gets_everything_back():
    before, limit = torch.cuda.memory_allocated(), 5 * (64 << 20)
    model = Offloaded(large(9), limit, DEVICE)
    for end in ("reset", "delete"):
        model.blocks.cuda()
        torch.cuda.reset_peak_memory_stats()
        for i in range(9):
            with model.entered(i):
                pass
        assert limit <= torch.cuda.max_memory_allocated() - before <= limit + (1 << 20)
        assert model.placement._placed[model.blocks[8]].cargo.transfers[0].staged[0].is_pinned()
        if end == "reset":
            model.placement.reset()
        else:
            model = None
            gc.collect()
        assert torch.cuda.memory_allocated() == before
