"""Profiles, buffers and the order of work, with the simulator behind the interface that a plan has."""

import dataclasses
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from models import LIMITS, Function, eager, error, linear4bit, mlp, quantize, tiny_llama
from torch import nn
from torch.export import Dim

import trtquant
from trtquant.backend import builder
from trtquant.core.errors import RunError
from trtquant.network.context import SimulatedContext
from trtquant.runtime import buffers
from trtquant.runtime.executor import Executor

CPU = torch.device("cpu")


class Watched(SimulatedContext):
    """Knows its output's shape beforehand and takes scratch memory, as a plan does."""

    def __init__(self, lowered, log, *, infers=True):
        super().__init__(lowered._layers, builder.profiles(lowered._definition))
        self.log, self.infers, self.fails = log, infers, None

    def step(self, *event):
        self.log.append(event)
        if self.fails == event[0]:
            raise RunError("planted")

    def select_profile(self, index, stream):
        self.step("profile", index)
        super().select_profile(index, stream)

    def set_shapes(self, shapes):
        self.step("shapes")
        super().set_shapes(shapes)

    def output_shape(self, name):
        return self._shapes["input"] if self.infers else super().output_shape(name)

    def scratch_bytes(self):
        return 2000 * next(iter(self._shapes.values()))[0]

    def set_scratch(self, memory):
        super().set_scratch(memory)
        self.step("scratch", memory.nbytes)
        weakref.finalize(memory, self.log.append, ("scratch freed",))

    def enqueue(self, stream, allocate):
        self.step("enqueue", getattr(stream, "name", None))
        return super().enqueue(stream, allocate)


@pytest.fixture
def log(monkeypatch):
    """Replaces the CPU's streams, which do nothing, with ones that list their waits."""
    events = []

    def stream(name):
        return SimpleNamespace(name=name, wait_stream=lambda other: events.append((f"{name} waits",)))

    @contextmanager
    def using(chosen):
        yield

    monkeypatch.setattr(torch.cpu, "Stream", lambda device: stream("engine"))
    monkeypatch.setattr(torch.cpu, "current_stream", lambda device: stream("caller"))
    monkeypatch.setattr(torch.cpu, "stream", using)
    monkeypatch.setattr(torch.cpu, "synchronize", lambda device: events.append(("synchronize",)))
    return events


@pytest.fixture(scope="module")
def dynamic():
    model, batch = quantize(mlp(), "nf4"), ({0: Dim("batch", min=1, max=8)},)
    return model, trtquant.lower(model, (torch.ones(4, 64).half(),), dynamic_shapes=batch, target="sm120")


@pytest.fixture(scope="module")
def cached():
    model = quantize(tiny_llama(torch.float32, layers=1), "nf4")
    return model, trtquant.lower(model, kv_cache=True, target="sm120")


def running(lowered, log, capture=None, **options):
    context = Watched(lowered, log, **options)
    return context, Executor(context, lowered._signature, CPU, capture)


def is_right(model, executor, x):
    return error(executor({"input": x})["output0"], eager(model, x.contiguous())) < LIMITS["nf4"]


def misaligned(x):
    memory = buffers.empty_bytes(x.nbytes + 16, CPU)[16:]
    return buffers.viewed(memory, x.shape, x.dtype).copy_(x)


def test_the_order_of_a_call_and_the_life_of_its_scratch_memory(dynamic, log):
    model, lowered = dynamic
    _, executor = running(lowered, log)
    for rows, is_new in ((2, True), (2, False), (7, True), (1, True)):
        log.clear()
        assert is_right(model, executor, torch.randn(rows, 64).half())
        work = [("engine waits",), ("enqueue", "engine"), ("caller waits",), ("scratch freed",)]
        assert log == [("shapes",)] * is_new + [("scratch", 2000 * rows), *work]
    executor.close()
    assert log[-1] == ("synchronize",)
    with pytest.raises(trtquant.TrtQuantError, match="unloaded the engine"):
        executor({"input": torch.ones(2, 64).half()})


@pytest.mark.parametrize("infers", [True, False], ids=["known shape", "late shape"])
@pytest.mark.parametrize(
    "laid_out",
    [
        misaligned,
        lambda x: x.t().contiguous().t(),
        lambda x: x[:1].expand(4, 64),
        lambda x: x.repeat(1, 2)[:, ::2],
        torch._neg_view,
        lambda x: nn.Parameter(x),
    ],
)
def test_any_layout_is_read_right_and_results_are_the_callers_own(dynamic, laid_out, infers):
    model, lowered = dynamic
    _, executor = running(lowered, [], infers=infers)
    x = laid_out(torch.randn(4, 64).half())
    first = executor({"input": x})["output0"]
    assert is_right(model, executor, torch.randn(4, 64).half())
    assert error(first, eager(model, x.resolve_neg().contiguous())) < LIMITS["nf4"]


def test_an_aligned_input_is_not_copied(dynamic):
    context, executor = running(dynamic[1], [])
    x = buffers.bindable(torch.randn(4, 64).half(), CPU)
    executor({"input": x})
    assert context._memory["input"].data_ptr() == x.data_ptr()


def test_tensors_with_no_elements_and_no_axes():
    def forward(m, x, nothing, k):
        return m.layer(torch.cat([x, nothing])) * k, nothing * 2, k + 1

    model = Function(forward, layer=linear4bit(nn.Linear(64, 64)))
    inputs = torch.randn(3, 64), torch.randn(0, 64), torch.tensor(3.0)
    y, nothing, k = trtquant.lower(model, inputs, target="sm120").simulate(*inputs)
    assert (nothing.shape, k.shape, k.item()) == ((0, 64), (), 4)
    assert error(y, eager(model, *inputs)[0]) < LIMITS["nf4"]


@pytest.mark.parametrize("step", ["shapes", "scratch", "enqueue"])
def test_a_failure_is_raised_and_leaves_the_engine_usable(dynamic, log, step):
    model, lowered = dynamic
    context, executor = running(lowered, log)
    x, other = torch.randn(2, 64).half(), torch.randn(5, 64).half()
    assert is_right(model, executor, x)
    context.fails = step
    log.clear()
    with pytest.raises(trtquant.TrtQuantError, match="planted"):
        executor({"input": other})
    assert log[log.index(next(event for event in log if event[0] == step)) + 1] == ("caller waits",)
    context.fails = None
    assert is_right(model, executor, x)
    assert is_right(model, executor, other)


def test_an_output_that_was_never_written_is_an_error(dynamic):
    context, executor = running(dynamic[1], [], infers=False)
    context.enqueue = lambda stream, allocate: {}
    with pytest.raises(trtquant.TrtQuantError, match="did not produce the output output0"):
        executor({"input": torch.ones(2, 64).half()})


def test_a_plan_that_its_description_does_not_match(dynamic):
    signature = dynamic[1]._signature
    outputs = [dataclasses.replace(signature.outputs[0], dtype="float32")]
    with pytest.raises(trtquant.TrtQuantError, match="output0 is float16 in the plan, but float32 in"):
        Executor(Watched(dynamic[1], []), dataclasses.replace(signature, outputs=outputs), CPU)


def test_a_graph_is_captured_once_for_a_shape_and_keeps_its_addresses(dynamic, log):
    def capture(enqueue):
        log.append(("capture",))
        return lambda: (log.append(("replay",)), enqueue())

    model, lowered = dynamic
    _, executor = running(lowered, log, capture)
    inputs = [torch.randn(rows, 64).half() for rows in (2, 2, 2, 5, 5)]
    with torch.inference_mode():
        results = [executor({"input": inputs[0]})]
    results += [executor({"input": x}) for x in inputs[1:]]
    assert (
        max(error(y["output0"], eager(model, x)) for x, y in zip(inputs, results, strict=True))
        < LIMITS["nf4"]
    )
    steps = [event[0] for event in log if event[0] in ("scratch", "scratch freed", "capture", "replay")]
    assert steps == [
        "scratch",
        "capture",
        "replay",
        "replay",
        "scratch freed",
        "scratch",
        "capture",
        "replay",
    ]


def test_threads_take_turns(dynamic):
    model, lowered = dynamic
    inputs = [torch.randn(1 + i % 8, 64).half() for i in range(32)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lowered.simulate, inputs))
    assert max(error(y, eager(model, x)) for x, y in zip(inputs, results, strict=True)) < LIMITS["nf4"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "laid_out", [lambda x: buffers.bindable(x, CPU), misaligned, lambda x: x.mT.contiguous().mT]
)
def test_profiles_are_switched_and_a_cache_is_written_in_place(cached, log, laid_out):
    model, lowered = cached
    _, executor = running(lowered, log, infers=False)
    ids, shape = torch.randint(300, (1, 7)), (1, *lowered._signature.input("keys_0").max_shape[1:])
    caches = {name: laid_out(torch.zeros(shape)) for name in lowered._signature.caches.values()}
    for start, end in ((0, 3), (3, 4), (4, 5), (5, 7)):
        step = {"input_ids": ids[:, start:end], "attention_mask": torch.ones(1, end, dtype=torch.int64)}
        logits = executor(step | {"position_ids": torch.arange(start, end)[None]} | caches)["logits"]
        assert error(logits, eager(model, ids[:, :end]).logits[:, -1:]) < LIMITS["nf4"]
    steps = [event for event in log if event[0] in ("profile", "shapes")]
    assert steps == [("shapes",), ("profile", 1), ("shapes",), ("shapes",), ("profile", 0), ("shapes",)]
