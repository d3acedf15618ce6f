"""Runs a loaded network: chooses the profile, lays out the buffers, and orders the work among CUDA streams.

This file calls no TensorRT. It drives a ``Context``, which is either a plan on a GPU or the CPU simulator.
"""

import itertools
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from trtquant.core.errors import InputError, RunError
from trtquant.manifest.signature import Signature
from trtquant.runtime import buffers

Shape = tuple[int, ...]
Tensors = dict[str, Tensor]
Capture = Callable[[Callable[[], object]], Callable[[], object]]
"""Takes a function that has just enqueued its work, and returns one that enqueues the same work again."""


class Context(Protocol):
    """An execution context. Each method raises if it fails."""

    def tensors(self) -> dict[str, str]:
        """The dtype of each input and output."""

    def select_profile(self, index: int, stream: Any) -> None:
        """A new context has profile 0. After a change, the shapes must be set again."""

    def set_shapes(self, shapes: Mapping[str, Shape]) -> None: ...

    def output_shape(self, name: str) -> Shape | None:
        """None if the shape is known only after the run."""

    def scratch_bytes(self) -> int: ...

    def bind(self, name: str, memory: Tensor | None) -> None:
        """Only the address counts. An output that is bound to None is allocated during ``enqueue``."""

    def bind_all(self, tensors: Mapping[str, Tensor], addresses: Sequence[int]) -> None:
        """The same as ``bind`` for each tensor, with less work on the host. ``addresses`` are theirs."""

    def set_scratch(self, memory: Tensor) -> None: ...

    def enqueue(self, stream: Any, allocate: Callable[[str, int], Tensor]) -> dict[str, Shape]:
        """Returns the shape of each output for which it called ``allocate`` with a name and a size."""

    def close(self) -> None: ...


@dataclass(frozen=True)
class _Layout:
    """What follows from the inputs' shapes. It is reused while they stay the same."""

    inputs: dict[str, Shape]
    outputs: dict[str, Shape | None]
    scratch: int


@dataclass(frozen=True)
class _Graph:
    """A CUDA graph holds addresses, so it has buffers of its own, which each call copies to and from."""

    tensors: Tensors
    scratch: Tensor
    replay: Callable[[], object]


class Executor:
    """Computes a network's outputs from its inputs, both by name.

    The network runs on a stream of its own, because TensorRT synchronizes the whole GPU on the default one,
    and because a context must never run on two at once. That stream waits for the caller's, which then waits
    for it. So memory that was allocated on the caller's stream can be freed as soon as the call returns, and
    PyTorch's allocator hands the same scratch memory to the next engine.
    """

    def __init__(
        self, context: Context, signature: Signature, device: torch.device, capture: Capture | None = None
    ) -> None:
        dtypes = {binding.name: binding.dtype for binding in (*signature.inputs, *signature.outputs)}
        found = {name: dtype for name, dtype in context.tensors().items() if name not in signature.operands}
        if found != dtypes:
            name = min(name for name in found | dtypes if found.get(name) != dtypes.get(name))
            raise RunError(
                f"the tensor {name} is {found.get(name, 'missing')} in the plan, but "
                f"{dtypes.get(name, 'missing')} in engine.json. Build the engine again."
            )
        self.device, self._context, self._signature, self._capture = device, context, signature, capture
        self._dtypes = {b.name: getattr(torch, b.dtype) for b in signature.outputs}
        self._static = {b.name: tuple(b.max_shape) for b in signature.inputs if b.min_shape == b.max_shape}
        self._varying = [b.name for b in signature.inputs if b.name not in self._static]
        self._names = dict.fromkeys([*(binding.name for binding in signature.inputs), *signature.operands])
        self._streams = torch.get_device_module(device)
        self._stream = self._streams.Stream(device)
        self._placeholder = buffers.empty_bytes(0, device)
        self._lock, self._profile, self._is_closed = threading.Lock(), 0, False
        self._layout: _Layout | None = None
        self._graph: _Graph | None = None

    def __call__(self, inputs: Mapping[str, Tensor], fixed: Mapping[str, Tensor] = {}) -> Tensors:
        """Returns the outputs other than the KV cache, which is written in place.

        Inputs that are known to be contiguous and on the device, and that outlive the call's work, may be
        passed in ``fixed``, which costs less. A block passes its weights and its LoRA matrices there.
        """
        addresses = list(map(Tensor.data_ptr, fixed.values()))
        if self._capture is not None or not buffers.are_aligned(addresses):
            inputs, fixed, addresses = {**inputs, **fixed}, {}, []
        given = {
            name: inputs[name].detach() for name in itertools.filterfalse(fixed.__contains__, self._names)
        }
        self._check_devices(given)
        with self._lock, self._streams.stream(caller := self._streams.current_stream(self.device)):
            if self._is_closed:
                raise RunError("another thread unloaded the engine during this call. Call it again.")
            staged = {name: buffers.bindable(x, self.device) for name, x in given.items()}
            held: list[Tensor] = []  # Memory that must not be freed before the caller's stream has waited.
            try:
                layout = self._layout_for(staged | {n: fixed[n] for n in self._varying if n in fixed})
                outputs = self._new_outputs(layout)
                if self._capture is None:
                    self._context.bind_all(fixed, addresses)
                    outputs |= self._run(layout, staged | outputs, caller, held)
                else:
                    self._replay(layout, staged, outputs, caller, self._capture)
            finally:
                caller.wait_stream(self._stream)
                # A tensor from another stream must not be reused there before this one has caught up.
                for x in staged.values() if self.device.type != "cpu" else ():
                    x.record_stream(caller)
            for name in self._signature.caches.values():
                if staged[name] is not given[name]:
                    given[name].copy_(staged[name])
        return outputs

    def close(self, last: Callable[[], object] = lambda: None) -> None:
        """``last`` may use the context, and is called on its device once all the work is done."""
        with self._lock, self._streams.stream(self._stream):
            try:
                self._streams.synchronize(self.device)
                last()
            finally:
                self._graph, self._is_closed = None, True
                self._context.close()

    def _check_devices(self, inputs: Tensors) -> None:
        for name, x in inputs.items():
            if x.device == self.device:
                continue
            if x.device.type == self.device.type:
                raise InputError(f"input {name} is on another GPU than the engine. Move it to {self.device}.")
            if name in self._signature.caches.values():
                raise InputError(f"input {name} is written in place, so it must be on {self.device}.")

    def _layout_for(self, inputs: Tensors) -> _Layout:
        shapes = {name: tuple(x.shape) for name, x in inputs.items() if name not in self._signature.operands}
        if self._layout is None or self._layout.inputs != shapes:
            context, signature = self._context, self._signature
            self._layout = self._graph = None  # If a step fails, the next call starts again.
            if (profile := signature.profile_for(inputs)) != self._profile:
                self._profile = -1
                context.select_profile(profile, self._stream)
                self._profile = profile
            context.set_shapes(self._static | shapes)
            names = (name for name in self._dtypes if name not in signature.caches)
            outputs = {name: context.output_shape(name) for name in names}
            self._layout = _Layout(shapes, outputs, context.scratch_bytes())
        return self._layout

    def _new_outputs(self, layout: _Layout) -> Tensors:
        known = ((name, shape) for name, shape in layout.outputs.items() if shape is not None)
        return {name: buffers.empty(shape, self._dtypes[name], self.device) for name, shape in known}

    def _bind(self, tensors: Tensors, scratch: Tensor) -> None:
        aliases = {output: tensors[cache] for output, cache in self._signature.caches.items()}
        for name, x in (dict.fromkeys(self._dtypes) | tensors | aliases).items():
            self._context.bind(name, x if x is None or x.numel() else self._placeholder)
        self._context.set_scratch(scratch)

    def _run(self, layout: _Layout, tensors: Tensors, caller: Any, held: list[Tensor]) -> Tensors:
        """Returns the outputs whose shapes were not known beforehand."""
        late: Tensors = {}

        def allocate(name: str, nbytes: int) -> Tensor:
            late[name] = buffers.empty_bytes(nbytes, self.device)
            held.append(late[name])  # TensorRT may ask twice for one output, with work on the first buffer.
            self._stream.wait_stream(caller)
            return late[name]

        held.append(scratch := buffers.empty_bytes(layout.scratch, self.device))
        self._bind(tensors, scratch)
        self._stream.wait_stream(caller)
        shapes = self._context.enqueue(self._stream, allocate)
        wanted = (layout.outputs.keys() - tensors.keys()) | late.keys()
        if missing := wanted - (shapes.keys() & late.keys()):
            raise RunError(f"TensorRT did not produce the output {min(missing)}. Run trtquant doctor --gpu.")
        return {name: buffers.viewed(late[name], shapes[name], self._dtypes[name]) for name in wanted}

    def _replay(
        self, layout: _Layout, inputs: Tensors, outputs: Tensors, caller: Any, capture: Capture
    ) -> None:
        if outputs.keys() != layout.outputs.keys():
            raise InputError(
                "a CUDA graph cannot hold a size that depends on the data. Leave out cuda_graphs."
            )
        self._stream.wait_stream(caller)
        with self._streams.stream(self._stream):
            if (graph := self._graph) is None:
                with torch.inference_mode(False):  # Otherwise later calls could not write to these.
                    own = {
                        n: buffers.empty(x.shape, x.dtype, self.device) for n, x in (inputs | outputs).items()
                    }
            else:
                own = graph.tensors
            for name, x in inputs.items():
                own[name].copy_(x)
            if graph is None:
                self._bind(own, scratch := buffers.empty_bytes(layout.scratch, self.device))
                self._enqueue_fixed()  # TensorRT's first run at a shape does work that cannot be captured.
                self._graph = _Graph(own, scratch, capture(self._enqueue_fixed))
            else:
                graph.replay()
            for name, y in outputs.items():
                y.copy_(own[name])

    def _enqueue_fixed(self) -> None:
        self._context.enqueue(self._stream, lambda name, nbytes: self._placeholder)
