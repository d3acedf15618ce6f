"""Every call of TensorRT's runtime API, for both flavours. ``runtime/executor.py`` decides their order.

No test without a GPU gets past loading a plan, so this file decides nothing, and a test holds each name and
signature to the installed bindings. That test knows TensorRT's objects by the names that they have here.
"""

import functools
import logging
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from torch import Tensor

from trtquant.backend.builder_log import LOGGER
from trtquant.core.errors import RunError
from trtquant.core.mapped_files import Buffer

Shape = tuple[int, ...]
_DTYPES = {"FLOAT": "float32", "HALF": "float16", "BF16": "bfloat16"}
_LEVELS = {"VERBOSE": logging.DEBUG, "INFO": logging.INFO, "WARNING": logging.WARNING}


class PlanContext:
    """A plan on the current CUDA device. Set the weights' budget and the kernel cache before ``start``."""

    def __init__(self, trt: ModuleType, plan: Buffer) -> None:
        self._trt, self._errors = trt, list[str]()
        self._context = self._cache = self._allocator = self._config = None  # type: Any
        self._runtime = trt.Runtime(_logger(trt))
        self._runtime.error_recorder = _recorder(trt, self._errors)  # The engine and context inherit it.
        self._engine = self._runtime.deserialize_cuda_engine(plan)
        self._check("load the plan", self._engine is not None)
        self._config = self._engine.create_runtime_config()
        self._check("create a runtime config", self._config is not None)

    def _check(self, action: str, is_done: bool = True) -> None:
        """Raises if a call returned a failure or recorded an error, which is all that some calls do."""
        if self._errors or not is_done:
            reason = " ".join(" ".join(self._errors[:3]).split()) or "it gave no reason"
            self._errors.clear()
            raise RunError(f"TensorRT could not {action} ({reason}).")

    @contextmanager
    def _raising(self) -> Iterator[None]:
        """For the bindings that turn a failure into an exception of their own, which gives no reason."""
        try:
            yield
        except RuntimeError as error:
            self._errors.append(str(error))

    def streamable_bytes(self) -> int:
        size = int(self._engine.streamable_weights_size)
        self._check("measure the weights")
        return size

    def set_weight_budget(self, nbytes: int) -> int:
        """Keeps this many bytes of weights on the GPU. Returns the most scratch memory that a call takes."""
        self._engine.weight_streaming_budget_v2 = nbytes  # The binding drops the setter's result.
        self._check("put the weights on the GPU", self._engine.weight_streaming_budget_v2 == nbytes)
        size = int(self._engine.device_memory_size_v2)
        self._check("measure the scratch memory")
        return size

    def use_kernel_cache(self, saved: bytes) -> bool:
        """Only for TensorRT-RTX. Returns False if it rejects the saved kernels, and so starts with none."""
        self._cache = self._config.create_runtime_cache()
        self._check("create a runtime cache", self._cache is not None)
        is_read = not saved or bool(self._cache.deserialize(saved))
        self._errors.clear()
        self._check("use the runtime cache", self._config.set_runtime_cache(self._cache))
        return is_read

    def compiled_kernels(self) -> bytes:
        memory = self._cache.serialize()
        self._check("serialize the runtime cache", memory is not None)
        return bytes(memory)

    def capture_cuda_graphs(self) -> None:
        """Only for TensorRT-RTX, which captures a graph once it has compiled the kernels for a shape."""
        strategy = self._trt.CudaGraphStrategy.WHOLE_GRAPH_CAPTURE
        self._config.cuda_graph_strategy = strategy
        self._check("turn on CUDA graphs", self._config.cuda_graph_strategy == strategy)

    def specialize_eagerly(self) -> None:
        """Only for TensorRT-RTX, which otherwise runs general kernels until a shape's own are compiled."""
        strategy = self._trt.DynamicShapesKernelSpecializationStrategy.EAGER
        self._config.dynamic_shapes_kernel_specialization_strategy = strategy
        is_done = self._config.dynamic_shapes_kernel_specialization_strategy == strategy
        self._check("specialize its kernels eagerly", is_done)

    def start(self) -> None:
        """Creates the execution context, which is when TensorRT-RTX compiles the kernels."""
        self._config.set_execution_context_allocation_strategy(
            self._trt.ExecutionContextAllocationStrategy.USER_MANAGED
        )
        self._check("leave the scratch memory to PyTorch")
        self._context = self._engine.create_execution_context(self._config)
        self._check("create an execution context", self._context is not None)
        self._allocator = _allocator(self._trt)

    def tensors(self) -> dict[str, str]:
        found = {}
        for index in range(self._engine.num_io_tensors):
            name = self._engine.get_tensor_name(index)
            dtype = self._engine.get_tensor_dtype(name).name
            is_on_gpu = self._engine.get_tensor_location(name) == self._trt.TensorLocation.DEVICE
            found[name] = _DTYPES.get(dtype, dtype.lower()) + ("" if is_on_gpu else " in host memory")
        self._check("list the plan's tensors")
        return found

    def select_profile(self, index: int, stream: Any) -> None:
        is_done = False
        with self._raising():
            is_done = self._context.set_optimization_profile_async(index, stream.cuda_stream)
        self._check(f"select optimization profile {index}", is_done)

    def set_shapes(self, shapes: Mapping[str, Shape]) -> None:
        for name, shape in shapes.items():
            self._check(f"take the shape of {name}", self._context.set_input_shape(name, tuple(shape)))
        unknown = []
        with self._raising():
            unknown = self._context.infer_shapes()
        self._check("infer the shapes", not unknown)

    def output_shape(self, name: str) -> Shape | None:
        dims = self._context.get_tensor_shape(name)
        self._check(f"give the shape of {name}", dims.__len__() >= 0)  # len() raises for the invalid rank.
        return None if -1 in (shape := tuple(dims)) else shape

    def scratch_bytes(self) -> int:
        # A size of 0 may also mean that it is not known. The upper bound is always enough.
        size = int(self._context.update_device_memory_size_for_shapes() or self._engine.device_memory_size_v2)
        # NVIDIA does not document whether that includes the memory through which weights are streamed.
        size += self._engine.weight_streaming_scratch_memory_size if self.streamable_bytes() else 0
        self._check("measure the scratch memory")
        return size

    def bind(self, name: str, memory: Tensor | None) -> None:
        address = 0 if memory is None else memory.data_ptr()
        self._check(f"take the address of {name}", self._context.set_tensor_address(name, address))
        if memory is None:
            self._check(f"allocate {name} late", self._context.set_output_allocator(name, self._allocator))

    def bind_all(self, tensors: Mapping[str, Tensor], addresses: Sequence[int]) -> None:
        pairs = zip(tensors, addresses, strict=True)
        is_done = all(self._context.set_tensor_address(name, address) for name, address in pairs)
        self._check("take the weights' addresses", is_done)

    def set_scratch(self, memory: Tensor) -> None:
        self._context.set_device_memory(memory.data_ptr(), memory.nbytes)
        self._check("take the scratch memory")

    def enqueue(self, stream: Any, allocate: Callable[[str, int], Tensor]) -> dict[str, Shape]:
        late = self._allocator
        late.allocate, late.shapes, late.failure = allocate, {}, None
        is_done = self._context.execute_async_v3(stream.cuda_stream)
        late.allocate = None
        if late.failure is not None:
            self._errors.clear()
            raise late.failure
        self._check("run the engine", is_done)
        return dict(late.shapes)

    def close(self) -> None:
        """Frees each object before the one that it came from. The GPU must have finished all work."""
        self._context = self._allocator = self._config = self._cache = self._engine = self._runtime = None


@functools.cache
def _logger(trt: Any) -> Any:
    """TensorRT keeps the first logger that it gets, so this one writes to where a build reads its log."""
    if (stock := sys.modules.get("torch_tensorrt.logging")) is not None:
        return stock.TRT_LOGGER

    class Logger(trt.ILogger):  # type: ignore[misc]
        def log(self, severity: Any, msg: str) -> None:
            LOGGER.log(_LEVELS.get(severity.name, logging.ERROR), "%s", msg)

    return Logger()


def _recorder(trt: Any, errors: list[str]) -> Any:
    class Recorder(trt.IErrorRecorder):  # type: ignore[misc]
        def report_error(self, val: Any, desc: str) -> bool:
            errors.append(desc)
            return True  # The error is fatal to the call.

        def get_num_errors(self) -> int:
            return len(errors)

        def get_error_code(self, error_index: int) -> Any:
            return trt.ErrorCodeTRT.UNSPECIFIED_ERROR

        def get_error_desc(self, error_index: int) -> str:
            return errors[error_index]

        def has_overflowed(self) -> bool:
            return False

        def clear(self) -> None:
            """Keeps the errors, which are removed only when they are raised."""

    return Recorder()


def _allocator(trt: Any) -> Any:
    class Allocator(trt.IOutputAllocator):  # type: ignore[misc]
        allocate: Callable[[str, int], Tensor]
        shapes: dict[str, Shape]
        failure: BaseException | None

        def reallocate_output_async(
            self, name: str, memory: int, size: int, alignment: int, stream: int
        ) -> int:
            try:
                return self.allocate(name, size).data_ptr()
            except BaseException as error:  # The binding would only print it.
                self.failure = error
                return 0

        def notify_shape(self, name: str, shape: Any) -> None:
            self.shapes[name] = tuple(shape)

    return Allocator()
