"""TensorRT's runtime calls, held to the installed bindings and run as far as it goes with no GPU."""

import ast
import functools
import inspect
import re
import sys
import tracemalloc
from pathlib import Path

import pytest
import torch

import trtquant
from trtquant.backend import installed, plan_context
from trtquant.backend.builder_log import capture_log
from trtquant.backend.plan_context import PlanContext
from trtquant.core.mapped_files import MappedFile
from trtquant.core.target import Target
from trtquant.network.context import SimulatedContext
from trtquant.runtime import loading
from trtquant.runtime.executor import Context

trt = installed.tensorrt()
SOURCE = inspect.getsource(plan_context)
OWNERS = {
    "self._runtime": "Runtime",
    "self._engine": "ICudaEngine",
    "self._config": "IRuntimeConfig",
    "self._cache": "IRuntimeCache",
    "self._context": "IExecutionContext",
}
RTX_ONLY = ("use_kernel_cache", "compiled_kernels", "capture_cuda_graphs", "specialize_eagerly")


def overloads(method):
    """The least and the greatest number of arguments, and the result's type, from pybind11's docstring."""
    for parameters, result in re.findall(rf"{method.__name__}\(self: (.*)\) -> (.*)", method.__doc__):
        names = re.findall(r", \w+: ", parameters)
        yield len(names) - parameters.count(" = "), len(names), result


def faults(source):
    for function in (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.FunctionDef)):
        if function.name in RTX_ONLY and installed.flavour_of(trt) != "rtx":
            continue
        nodes = list(ast.walk(function))
        calls = {node.func: node for node in nodes if isinstance(node, ast.Call)}
        dropped = {node.value for node in nodes if isinstance(node, ast.Expr)}
        checks = [call.lineno for callee, call in calls.items() if ast.unparse(callee) == "self._check"]
        for node in (node for node in nodes if isinstance(node, ast.Attribute)):
            text = ast.unparse(node)
            if re.fullmatch(r"(self\._)?trt(\.\w+)+", text):
                if (
                    functools.reduce(
                        lambda x, name: getattr(x, name, None), text.split("trt.")[1].split("."), trt
                    )
                    is None
                ):
                    yield f"{text} does not exist"
            elif (owner := OWNERS.get(ast.unparse(node.value))) is not None:
                member = getattr(getattr(trt, owner), node.attr, None)
                if member is None:
                    yield f"{text} does not exist"
                elif node in calls:
                    count = len(calls[node].args)
                    results = {result for least, most, result in overloads(member) if least <= count <= most}
                    if not results or calls[node].keywords:
                        yield f"{text} takes other arguments"
                    elif calls[node] in dropped and results != {"None"}:
                        yield f"the result of {text} is dropped"
                elif not isinstance(member, property) or (
                    isinstance(node.ctx, ast.Store) and not member.fset
                ):
                    yield f"{text} is no such property"
                if max(checks, default=0) < node.lineno:
                    yield f"no check follows {text}"


def test_every_name_and_signature_is_in_the_bindings_and_every_result_is_checked():
    assert list(faults(SOURCE)) == []


@pytest.mark.parametrize(
    ("old", "new", "fault"),
    [
        ("execute_async_v3", "execute_async_v2", "does not exist"),
        ("USER_MANAGED", "USER", "does not exist"),
        ("memory.data_ptr(), memory.nbytes", "memory.data_ptr()", "takes other arguments"),
        ("is_done = self._context.execute", "self._context.execute", "is dropped"),
        ("weight_streaming_budget_v2 = ", "streamable_weights_size = ", "no such property"),
        ("self._engine.num_io_tensors", "self._engine.get_tensor_name", "no such property"),
        ('self._check("take the scratch memory")', "", "no check follows"),
    ],
)
def test_that_test_finds_each_kind_of_mistake(old, new, fault):
    assert any(fault in found for found in faults(SOURCE.replace(old, new)))


def test_the_callbacks_are_the_ones_that_tensorrt_documents():
    allocator, recorder = plan_context._allocator(trt), plan_context._recorder(trt, [])
    documented = dict(re.findall(r"def (\w+)\(self, (.*)\):", trt.IOutputAllocator.__doc__))
    for name in ("reallocate_output_async", "notify_shape"):
        assert len(inspect.signature(getattr(allocator, name)).parameters) == len(documented[name].split(","))
    base, code = (
        trt.IErrorRecorder,
        trt.ErrorCodeTRT.UNSPECIFIED_ERROR,
    )  # These calls go through the C++ class.
    assert base.report_error(recorder, code, "no kernel")
    base.clear(recorder)
    assert (base.num_errors(recorder), base.has_overflowed(recorder)) == (1, False)
    assert base.get_error_code(recorder, 0) == code


def test_the_allocator_gives_addresses_and_keeps_its_failure():
    allocator, memory = plan_context._allocator(trt), torch.empty(8)
    allocator.allocate, allocator.shapes = lambda name, size: {"y": memory}[name], {}
    allocator.notify_shape("y", trt.Dims([2, 0]))
    assert allocator.reallocate_output_async("y", 0, 8, 256, 0) == memory.data_ptr()
    assert allocator.reallocate_output_async("z", 0, 8, 256, 0) == 0
    assert (allocator.shapes, type(allocator.failure)) == ({"y": (2, 0)}, KeyError)


@pytest.mark.parametrize("kind", [PlanContext, SimulatedContext])
def test_the_plan_and_the_simulator_have_one_interface(kind):
    names = [name for name in vars(Context) if name[0] != "_"]
    assert len(names) == 10
    for name in names:
        ours, wanted = (list(inspect.signature(getattr(cls, name)).parameters) for cls in (kind, Context))
        assert ours == wanted


def test_a_plan_that_does_not_load_gives_tensorrts_own_message_and_is_not_copied():
    plan = MappedFile.holding(bytes(32 << 20)).view()
    tracemalloc.start()
    try:
        with pytest.raises(trtquant.TrtQuantError, match=r"could not load the plan \(IRuntime::deserialize"):
            PlanContext(trt, plan)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.skipif(Target.present() is not None, reason="it is about a machine with no GPU")
@pytest.mark.parametrize(("free", "way_out"), [(1 << 20, "--weight-streaming"), (8 << 30, "doctor --gpu")])
def test_a_real_plan_reaches_tensorrt_and_fails_for_the_driver(free, way_out, monkeypatch):
    engine = trtquant.Engine.load(Path(__file__).parents[1] / "samples" / "format-2")
    monkeypatch.setattr(loading, "_current_gpu", lambda: (torch.device("cuda"), "A GPU", free))
    monkeypatch.setattr(engine, "_check_can_run", lambda: None)
    with pytest.raises(trtquant.TrtQuantError, match=f"could not load the plan.*cudaError.*{way_out}"):
        engine.verify()


def test_a_build_can_read_its_log_from_the_runtimes_logger(monkeypatch):
    monkeypatch.delitem(sys.modules, "torch_tensorrt.logging", raising=False)
    logger = plan_context._logger.__wrapped__(trt)
    with capture_log(quiet=True) as log:
        logger.log(trt.ILogger.Severity.INFO, "Total Weights Memory: 100%")
        logger.log(trt.ILogger.Severity.INTERNAL_ERROR, "no kernel")
    assert (log.totals, log.errors) == ({"Weights": 100}, ["no kernel"])
