"""What a placement does to the blocks' tensors. With a budget, the CPU takes the GPU's place."""

import copy
import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from offloaded import BLOCK, CPU, WIDTH, Block, Offloaded, budget, sharing_storage, tensors, threads
from torch import nn

from trtquant.blocks.placement import Placement
from trtquant.core.errors import InputError, RunError
from trtquant.runtime import buffers

RESIDENT, STREAMED = 2, 3
either = pytest.mark.parametrize("i", [RESIDENT, STREAMED], ids=["resident", "streamed"])


@pytest.fixture
def model():
    """Blocks 1, 3 and 5 are streamed. The budget has room for a small tensor more."""
    model = Offloaded(6, budget(6, 3) + 512)
    model.check()
    assert model.streamed() == [1, 3, 5]
    return model


def addresses(module):
    return [x.data_ptr() for x in tensors(module)]


def assert_same(module, other):
    torch.testing.assert_close(module.state_dict(), other.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("offload", [True, None, -1, "8GB", float("nan"), [1]], ids=repr)
def test_a_bad_value_is_refused(offload):
    with pytest.raises(InputError, match='Give "auto", "host", False, or the bytes'):
        Placement({}, offload)


def test_too_small_a_budget_states_the_least_and_that_works():
    model = Offloaded(5, budget(5, 0) - 1)
    for _ in range(2):
        with pytest.raises(InputError, match=f"at least {budget(5, 0)} bytes"):
            model.run()
    assert addresses(model.blocks) == addresses(model.source)
    Offloaded(5, float(budget(5, 0))).check()


@pytest.mark.parametrize("offload", ["auto", False])
def test_without_a_budget_nothing_happens_on_the_cpu(offload):
    model, before = Offloaded(3, offload), threads()
    with model.entered(1):
        assert addresses(model.blocks) == addresses(model.source)
    assert threads() <= before
    assert (model.placement.notes(), model.placement.shrink()) == ([], False)


def test_the_notes_count_blocks_and_bytes():
    model = Offloaded(nn.ModuleList(nn.Linear(512, 512, bias=False) for _ in range(7)), 4 << 20)
    assert model.placement.notes() == []
    with model.entered(0):
        assert model.placement.notes() == [
            "2 of 7 blocks (2.1 MB) stay on the GPU. The other 5 (5.2 MB) are copied there for each call, "
            "through 2 slots of 1.0 MB."
        ]


@pytest.mark.slow
@pytest.mark.parametrize("loaded", [False, True], ids=["loaded normally", "loaded for inference"])
@pytest.mark.parametrize("first", [False, True], ids=["called normally", "called for inference"])
def test_one_trace_serves_every_block(first, loaded):
    with torch.inference_mode(loaded):
        model = Offloaded(5, budget(5, 2))
    with torch.inference_mode(first), model.entered(0):
        pass
    graphs = []
    torch._dynamo.reset()
    call = torch.compile(
        Block.forward, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True
    )
    for i in [*range(5)] * 2:
        with model.entered(i) as block:
            assert all(buffers.is_bindable(x, CPU) and not x.is_inference() for x in tensors(block))
            assert list(map(type, tensors(block))) == list(map(type, tensors(model.source[i])))
            torch.testing.assert_close(call(block, model.x), model.expected([i]))
    assert len(graphs) == 1


def test_tensors_of_every_shape_and_dtype_arrive():
    source = nn.ModuleList(nn.Module() for _ in range(4))
    dtypes = (torch.bool, torch.uint8, torch.int64, torch.bfloat16, torch.float8_e4m3fn, torch.complex64)
    for block in source:
        for n, dtype in enumerate(dtypes):
            values = (5 * torch.rand(3, 7)).to(dtype)
            for m, x in enumerate((values, values.t(), values[0, 0], values[:0], values[:1].expand(2, 7))):
                block.register_parameter(f"p{n}_{m}", nn.Parameter(x, False))
                block.register_buffer(f"b{n}_{m}", x)
    model = Offloaded(source, 40_000)
    for i in range(4):
        with model.entered(i) as block:
            assert all(buffers.is_bindable(x, CPU) for x in tensors(block))
            assert_same(block, source[i])
    assert "slots" in model.placement.notes()[0]


def test_a_block_may_be_entered_twice_and_inside_one_other(model):
    with model.entered(1) as block:
        with model.entered(1):
            weight = block.linear.weight
        model.check([3, 4, 5, 3])
        with model.entered(3), pytest.raises(RunError, match=r"^5: .* only two slots"):
            model.run([5])
        assert block.linear.weight is weight
        torch.testing.assert_close(block(model.x), model.expected([1]))
    model.check()


def test_an_exception_leaves_the_host_tensors(model):
    with pytest.raises(ZeroDivisionError), model.entered(STREAMED):
        _ = 1 / 0
    assert model.streamed() == [1, 3, 5]
    model.check()


def test_a_reset_inside_a_call_allows_it_to_be_tried_again(model):
    with model.entered(STREAMED):
        model.placement.reset()
        assert addresses(model.blocks) == addresses(model.source)
        model.check([STREAMED])
    model.check()


CHANGES = {
    "in place": lambda block: block.linear.weight.detach().mul_(2),
    "a new parameter": lambda block: setattr(block.linear, "weight", nn.Parameter(torch.eye(WIDTH))),
    "a new buffer": lambda block: setattr(block, "codes", block.codes.flip(0)),
    "a new attribute": lambda block: setattr(block, "shift", torch.arange(WIDTH + 1.0)[1:]),
    "a new module": lambda block: setattr(block, "linear", copy.deepcopy(block.linear).apply(doubled)),
    "one more parameter": lambda block: setattr(block.linear, "bias", nn.Parameter(torch.ones(WIDTH))),
    "new data": lambda block: setattr(block.linear.weight, "data", torch.eye(WIDTH)),
    "transposed data": lambda block: setattr(block.linear.weight, "data", block.linear.weight.data.t()),
    "a state dict": lambda block: block.load_state_dict({"scale": torch.ones(WIDTH)}, strict=False),
}


def doubled(linear):
    linear.weight.data *= 2


@either
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_seen_after_its_block_was_prefetched_and_outlasts_a_reset(model, change, i):
    changed = copy.deepcopy(model.source)
    with model.entered(0), model.entered(1), model.placement._conveyor._coming.done:
        pass
    for blocks in (model.blocks, changed):
        CHANGES[change](blocks[i])
    model.check([2, 3, 4, 5], changed)
    model.placement.reset()
    assert_same(model.blocks, changed)
    model.check(source=changed)


@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize("calls", [range(6), [0], [0, 1, 2]], ids=["a pass", "one block", "half a pass"])
def test_a_write_that_counts_no_version_is_seen_in_the_next_pass(calls, inference):
    with torch.inference_mode(inference):
        model = Offloaded(6, budget(6, 3))
        model.check()
        model.check(calls)
        if (coming := model.placement._conveyor._coming) is not None:
            with coming.done:
                pass
        changed = copy.deepcopy(model.source)
        for block in (*model.blocks, *changed):
            doubled(block.linear)
        model.check(source=changed)
        model.placement.reset()
        assert_same(model.blocks, changed)


def test_a_new_pass_can_be_announced(model):
    with model.entered(0), model.placement._conveyor._coming.done:
        pass
    doubled(model.source[1].linear)
    model.placement.new_pass()
    model.check([1])


@either
def test_a_write_to_the_original_of_a_copy_is_seen(model, i):
    for x in model.source[i].tensors():
        x.detach().neg_()
        model.check()


WRITES = {
    "a statistic": lambda block: block.scale.mul_(2),
    "a statistic's data": lambda block: block.scale.data.mul_(2),
    "what is streamed": lambda block: block.codes.add_(1),
    "a parameter": lambda block: block.linear.weight.detach().mul_(2),
    "rebinding": lambda block: setattr(block, "codes", block.codes + 1),
    "rebinding to a view": lambda block: setattr(block, "codes", block.codes.t()),
    "keeping a view": lambda block: hasattr(block, "kept") or setattr(block, "kept", block.codes[3]),
}


@either
@pytest.mark.parametrize("write", WRITES)
def test_a_block_keeps_what_it_writes_and_the_source_does_not_get_it(model, write, i):
    original, changed = copy.deepcopy(model.source), copy.deepcopy(model.source)
    for _ in range(3):
        with torch.inference_mode(), model.entered(i) as block:
            WRITES[write](block)
        WRITES[write](changed[i])
        assert_same(model.blocks, changed)
        model.check(source=changed)
    model.placement.reset()
    torch.testing.assert_close(tensors(model.blocks), tensors(changed))
    assert_same(model.source, original)


def test_what_blocks_share_is_one_tensor_and_counts_once():
    source = nn.ModuleList(Block() for _ in range(6))
    source[1].linear, source[4].linear.weight = source[0].linear, source[0].linear.weight
    source[5].again = source[5].linear.weight
    source.append(source[2])
    model = Offloaded(source, budget(6, 0) + 1024)
    model.check()
    for i in (1, 4):
        with model.entered(i) as block:
            assert block.linear.weight is model.blocks[0].linear.weight
    with model.entered(5) as block:
        assert block.again is block.linear.weight
    model.placement.reset()
    assert addresses(model.blocks) == addresses(source)


def test_a_reset_frees_everything_and_the_next_call_plans_again(model):
    before = threads()
    with model.entered(STREAMED):
        copies = [weakref.ref(x) for i in (RESIDENT, STREAMED) for x in tensors(model.blocks[i])]
    model.placement.reset()
    assert {x() for x in copies} == {None}
    assert addresses(model.blocks) == addresses(model.source)
    assert threads() < before
    model.blocks[RESIDENT].register_buffer("adapter", torch.zeros(BLOCK // 2, dtype=torch.uint8))
    model.check()
    assert len(model.streamed()) > 3


def test_a_replaced_weight_does_not_keep_its_copy(model):
    old = weakref.ref(model.blocks[RESIDENT].codes)
    model.blocks[RESIDENT].codes = model.source[RESIDENT].codes
    model.check()
    assert old() is None


def test_the_thread_ends_with_a_model_that_holds_its_placement():
    before, model = threads(), Offloaded(5, budget(5, 1))
    for block in model.blocks:
        vars(block)["placement"] = model.placement
    model.run([0, 1])
    (thread,) = threads() - before
    del model, block
    gc.collect()
    assert not thread.is_alive()


def test_a_dtype_is_converted_and_a_copy_of_the_model_is_its_own(model):
    other = copy.deepcopy(model.blocks).half()
    assert {x.dtype for x in other.parameters()} == {torch.float16}
    assert model.streamed() == [1, 3, 5]
    model.blocks.double()
    model.x = model.x.double()
    model.check(source=sharing_storage(model.source).double())
    assert {x.dtype for x in model.source.parameters()} == {torch.float32}


def test_a_table_that_converts_what_it_is_given_is_bypassed():
    class Quantizing(dict):
        def __setitem__(self, key, value):
            super().__setitem__(key, value.round())

    model = Offloaded(4, budget(4, 1))
    for block in model.blocks:
        block.linear._parameters = Quantizing(block.linear._parameters)
    model.check([0, 1, 2, 3] * 3)


def test_threads_may_call_and_reset_one_model(model):
    def work(n):
        for _ in range(10):
            model.check([n, *range(6)])
            if n == 0:
                model.blocks.cpu()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
