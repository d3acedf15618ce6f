"""Runs TensorRT's builder."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import IO, Any
from unittest.mock import patch

import torch
from torch.fx import GraphModule

from trtquant import rebuilding
from trtquant.backend import refused_op
from trtquant.backend.builder_log import BuilderLog, capture_log
from trtquant.backend.context import device_target
from trtquant.backend.definition import Definition
from trtquant.backend.torch_trt import IS_RTX, torch_tensorrt, trt
from trtquant.errors import BuildError, InputError
from trtquant.target import Target


def check_can_define() -> None:
    if not IS_RTX and Target.present() is None:
        raise InputError(
            "standard TensorRT needs a GPU even to define a network. Work on the target machine, or in a new "
            f"environment with TensorRT-RTX: {rebuilding.install(['rtx'])}"
        )


def can_build(target: Target) -> bool:
    return _rtx_capability(target) is not None if IS_RTX else Target.present() == target


def check_can_build(target: Target, arguments: Sequence[str] | None = None) -> None:
    """``arguments`` are the command line's, for the commands that the error gives."""
    if can_build(target):
        return
    if IS_RTX:
        commands = rebuilding.in_new_environment("standard", arguments, str(target))
        raise InputError(f"TensorRT-RTX cannot build for {target}. On that GPU, run: {commands}")
    there = f"On that GPU, run: {rebuilding.build(arguments, str(target))}"
    anywhere = f"On any machine, run: {rebuilding.in_new_environment('rtx', arguments, str(target))}"
    raise InputError(
        f"standard TensorRT builds only for the GPU that is present, which is {Target.present() or 'none'} "
        f"and not {target}. {there if target.is_datacenter_only else anywhere}"
    )


def _rtx_capability(target: Target) -> Any:
    return getattr(trt.ComputeCapability, str(target).upper(), None)


def check_types(module: GraphModule, target: Target) -> None:
    types = (getattr(node.meta.get("val"), "dtype", None) for node in module.graph.nodes)
    if target.sm < 80 and torch.bfloat16 in types:
        raise InputError(f"{target} has no bfloat16. Use model.half(), or --dtype float16.")


def build_plan(definition: Definition, target: Target, file: IO[bytes]) -> BuilderLog:
    """Streams the plan into the file, which saves the builder a whole copy of it."""
    check_can_build(target)
    config = definition.interpreter._populate_trt_builder_config()
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED  # Lists each kernel in the log.
    if IS_RTX:
        config.num_compute_capabilities = 1
        config.set_compute_capability(_rtx_capability(target), 0)
    log, is_built = _build(definition, config, file.write)
    if not is_built:
        raise _refusal(definition, config, target, log)
    _check_kernels(log, target)
    file.flush()
    return log


@contextmanager
def watching_stock_builds(check_for: Callable[[Definition], Callable[[BuilderLog], None]]) -> Iterator[None]:
    """Gives each engine of ``torch_tensorrt.compile`` the checks and the errors that ``build_plan`` has.

    ``check_for`` sees a network just before it is built, and what it returns sees that build's log.
    """
    interpreters = torch_tensorrt.dynamo.conversion.TRTInterpreter
    populate, capture = interpreters._populate_trt_builder_config, ExitStack()
    last: list[tuple[Definition, Any, BuilderLog, Callable[[BuilderLog], None]]] = []

    def finish() -> None:
        capture.close()
        if last:
            definition, _, log, check = last.pop()
            _check_kernels(log, _device(definition))
            check(log)

    def configure(interpreter: Any, *args: Any, **kwargs: Any) -> Any:
        """The interpreter's last step before a build."""
        finish()
        definition, config = Definition(interpreter), populate(interpreter, *args, **kwargs)
        config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
        last.append((definition, config, capture.enter_context(capture_log()), check_for(definition)))
        return config

    try:
        with patch.object(interpreters, "_populate_trt_builder_config", configure), capture:
            yield
    except (RuntimeError, AssertionError) as error:  # The interpreter's two ways to say that it got no plan.
        if last and (log := last[0][2]).errors and "Weights" not in log.totals:
            definition, config, *_ = last[0]
            raise _refusal(definition, config, _device(definition), log) from error
        raise
    finish()


def _device(definition: Definition) -> Target:
    return device_target(definition.interpreter.compilation_settings)


def _build(definition: Definition, config: Any, write: Callable[[bytes], int]) -> tuple[BuilderLog, bool]:
    writer = _Writer(write)
    with capture_log() as log:
        is_built = definition.interpreter.builder.build_serialized_network_to_stream(
            definition.network, config, writer
        )
    if writer.failure is not None:
        raise writer.failure
    return log, bool(is_built)


def _refusal(definition: Definition, config: Any, target: Target, log: BuilderLog) -> BuildError:
    def first_error() -> str | None:
        attempt, is_built = _build(definition, config, len)
        return None if is_built else next(iter(attempt.errors), "")

    reason = next(iter(log.errors), "")
    return BuildError(
        f"{refused_op.find(definition, reason, first_error)}: TensorRT could not build the network for "
        f"{target} ({reason or 'it gave no reason'}). Express that step another way or fix its sizes, or "
        "use trtquant.compile with torch_executed_ops to leave it to PyTorch."
    )


def _check_kernels(log: BuilderLog, target: Target) -> None:
    """For a float32 matmul that the graph did not show, since a converter or the builder made it."""
    if lacks_float32_matmul(target) and (found := [k for k in log.kernels or () if k.is_float32_matmul]):
        raise BuildError(f"{found[0].name}: {no_float32_matmul(target)}")


def lacks_float32_matmul(target: Target) -> bool:
    """And 3-D convolutions. TensorRT-RTX builds both for Turing, and the engine then fails or gives zeros."""
    return IS_RTX and target.sm < 80


def no_float32_matmul(target: Target) -> str:
    return (
        f"TensorRT-RTX has no float32 matmul or attention on {target}, and the engine would return zeros. "
        "Compute it in float16 (model.half(), or --dtype float16), or build with standard TensorRT."
    )


class _Writer(trt.IStreamWriter):  # type: ignore[misc]
    def __init__(self, write: Callable[[bytes], int]) -> None:
        super().__init__()
        self._write = write
        self.failure: BaseException | None = None

    def write(self, data: bytes) -> int:
        try:
            return self._write(data)
        except BaseException as error:  # It must not unwind through TensorRT.
            self.failure = error
            return -1
