"""The subject of a check that is a model from ``compile_blocks``.

Each pass runs on a twin of that model, and on a fresh copy of the reference. So neither of the user's models
keeps what a pass writes to its modules.
"""

import dataclasses
import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from trtquant.accuracy import call_copies
from trtquant.accuracy import reference as references
from trtquant.accuracy.block_checks import BlockChecks, Side, real
from trtquant.accuracy.block_layers import BlockLayers
from trtquant.accuracy.noise import Noise
from trtquant.accuracy.reference import Reference
from trtquant.accuracy.result import ReferenceKind
from trtquant.accuracy.samples import Sample, SampleMaker
from trtquant.accuracy.subject import Outputs, Request, Subject, step_of
from trtquant.backend.export import positional_names
from trtquant.blocks import twin
from trtquant.blocks.model import BlockModel
from trtquant.blocks.report import report
from trtquant.compiler.pipeline import Example
from trtquant.compiler.prepare import IN_PYTORCH
from trtquant.core.devices import devices_of
from trtquant.core.errors import InputError, blaming_input
from trtquant.core.logs import progress
from trtquant.core.options import SIZES, Options
from trtquant.core.sizes import ELEMENT_LIMIT
from trtquant.families.example_inputs import Inferred
from trtquant.manifest.report import LayerReport, PlanReport
from trtquant.manifest.signature import Binding, Signature, dtype_name, flatten_arguments
from trtquant.ops.modules import float_type
from trtquant.readers import comfy_kitchen
from trtquant.runtime import loading


class Blocks(Subject):
    def __init__(self, fast: Any, state: BlockModel, request: Request) -> None:
        if request.engine is not None:
            raise InputError(
                "engine= is for a whole model. These blocks have their own plans, so leave it out."
            )
        if request.dynamic_shapes is not None:
            raise InputError(
                "blocks take any size, so they have no range to check. Leave out dynamic_shapes=. To check "
                "other sizes, give samples of them with samples=."
            )
        if state.adapters is not None:
            raise InputError(
                "this model has LoRA adapters set, and its source has none, so the two would differ. Remove "
                "them with trtquant.set_lora(model, None) while you check it."
            )
        asked = Options.of("check", **_repeated(state.options, request.options))
        state.refuse_other_options(asked.but(**dict.fromkeys(SIZES)))
        sized = asked if request.has_inputs or asked.given(*SIZES) else state.options
        self._options = state.options.but(**{name: getattr(sized, name) for name in SIZES})
        gpu, simulates = state.options.gpu, state.router.backend.plans.simulate
        super().__init__(state.source, request, gpu, is_on_gpu=gpu.is_present and not simulates)
        self.source, self.remarks = state.source, []
        if self.ran_on == "simulator" and not simulates:
            state = dataclasses.replace(state, router=twin.simulating(state.router))
            self.remarks.append(f"This machine has no {gpu} GPU, so the blocks ran on the simulator.")
        self._fast, self._state = fast, state
        self._layer_router = twin.simulating(state.router, builds=False)
        self._dtypes: dict[tuple[str, str], torch.dtype] = {}
        self._computes_in = {float_type(fast), *(vars(m).get("_compute_dtype") for m in fast.modules())}
        self._first: tuple[Sample, Outputs] | None = None

    def start(self) -> list[Sample]:
        """It also runs the first sample, since only a call shows the outputs and the blocks' arguments."""
        request, given = self.request, self._example()
        self._family = given.inferred and given.inferred.family
        maker = _AnySize(request.sample(given), given, is_ranged=request.samples is None)
        calls = maker.all(request.samples)
        self.remarks += maker.notes
        self._state.placement.reset()
        own = next((d for d in devices_of(self._fast) if d.type != "cpu"), torch.device("cpu"))
        self._device = loading._current_gpu()[0] if self.ran_on == "engine" else own
        progress.info("Running the blocks")
        self._first = calls[0], self.run(calls[0])
        self.rows = list(map(_with_likely_input, report(self._state).layers))
        self.output_names, self.step = list(self._first[1]), step_of(self._computes_in)
        return calls

    def reference(self, wanted: ReferenceKind) -> Reference:
        made = references.make(self.source, self.gpu, wanted, keeps_caches=True)
        return dataclasses.replace(made, staged=lambda module: self._part(call_copies.isolated(module)))

    def run(self, sample: Sample) -> Outputs:
        if self._first is not None and sample is self._first[0]:
            return self._first[1]
        device = self._device
        call = sample.args, sample.kwargs
        args, kwargs = call_copies.copied(call, lambda x, _: x.detach().to(device, copy=True))
        with self._twin() as model, torch.no_grad():
            for name in self._state.blocks:
                record = functools.partial(self._record, name)
                model.get_submodule(name).register_forward_pre_hook(record, prepend=True, with_kwargs=True)
            with blaming_input(f'the model fails on "{sample.name}"', "Call it as its pipeline does."):
                return self.outputs(self._part(model)(*args, **kwargs))

    def outputs(self, result: object) -> Outputs:
        """It leaves out objects such as a KV cache, since the blocks' writes to those are compared."""
        found = call_copies.leaves(result, enters=dataclasses.is_dataclass)
        tensors = [(path, real(x)) for path, x in found if isinstance(x, Tensor)]
        return {path if path[:1].strip("[") else f"output{i}": x for i, (path, x) in enumerate(tensors)}

    def layer_checks(self, reference: Reference) -> BlockLayers:
        return BlockLayers(self.rows, self._fast, self._state, self._layer_router, reference)

    def block_checks(self, noise: Noise, limit: float | None) -> BlockChecks:
        state = self._state
        side = Side(
            list(state.blocks), self._twin, self._device, self._dtypes, state.router.backend.in_pytorch
        )
        return BlockChecks(side, noise, limit)

    @property
    def plans(self) -> tuple[PlanReport, ...]:
        return report(self._state).plans

    def _example(self) -> Example:
        """A size that nobody gave a range is only checked at its usual value, as another may need a plan."""
        request, options, source = self.request, self._options, self._state.source
        given = Example.of(source, request.inputs, request.kwargs, None, options)
        if given.inferred is None:
            return given
        usual = {name: size.usual for name, size in given.inferred.sizes.items() if not options.given(name)}
        return Example.of(source, (), None, None, options.but(**usual))

    def _part(self, model: nn.Module) -> nn.Module:
        return self._family.part(model) if self._family else model

    @contextmanager
    def _twin(self) -> Iterator[nn.Module]:
        with twin.twin(self._fast, self._state, call_copies.state_copies(self._fast)) as model:
            # A library's own ``to`` may refuse a model that it has quantized.
            yield nn.Module.to(model, self._device) if self.ran_on == "engine" else model

    def _record(self, name: str, block: nn.Module, args: Any, kwargs: Any) -> None:
        for path, x in call_copies.leaves((args, kwargs)):
            if isinstance(x, Tensor):
                self._dtypes[name, path] = x.dtype
                self._computes_in.add(x.dtype)
        if torch.is_autocast_enabled(self._device.type):
            self._computes_in.add(torch.get_autocast_dtype(self._device.type))


def _with_likely_input(row: LayerReport) -> LayerReport:
    """Only a plan shows whether the model's own code quantizes a layer's input, as ComfyUI's layers do."""
    may_quantize = row.lowering == IN_PYTORCH and row.source == comfy_kitchen.SOURCE and "fp" in row.format
    return dataclasses.replace(row, input_format=row.input_format or row.format) if may_quantize else row


def _repeated(own: Options, given: Mapping[str, Any]) -> dict[str, Any]:
    """The given options over the model's own, since some are valid only together."""
    return {name: getattr(own, name) for name in own.given(*Options.model_fields) if name not in SIZES} | {
        **given
    }


class _AnySize(SampleMaker):
    """Makes samples for a model that has no engine's signature. Its inputs are the example's tensors."""

    def __init__(self, example: Sample, given: Example, *, is_ranged: bool) -> None:
        assert isinstance(given.model, nn.Module)
        parameters = positional_names(given.model, len(example.args))
        found = flatten_arguments(parameters, example.args, example.kwargs)
        self._tensors = {path: x for path, x in found.items() if isinstance(x, Tensor)}
        inputs = [_binding(path, x, given.inferred, is_ranged) for path, x in self._tensors.items()]
        paths = {path: binding.name for path, binding in zip(self._tensors, inputs, strict=True)}
        super().__init__(example, Signature(inputs, [], parameters, paths, {}, None))

    def all(self, given: Sequence[Mapping[str, Tensor]] | None) -> list[Sample]:
        if given is None:
            return super().all(None)
        return [self._call(f"sample {i}", tensors) for i, tensors in enumerate(self._sets(given))]

    def _of_example(self) -> dict[str, Tensor]:
        return {self.signature.paths[path]: x for path, x in self._tensors.items()}


def _binding(path: str, x: Tensor, inferred: Inferred | None, is_ranged: bool) -> Binding:
    ends = [list(x.shape)] * 3
    if not is_ranged:
        ends = [[0] * x.ndim, list(x.shape), [ELEMENT_LIMIT] * x.ndim]
    elif inferred is not None and x.ndim:
        axes = flatten_arguments((), (), inferred.inputs)[path].axes
        ends = list(map(list, zip(*(axis.sizes for axis in axes), strict=True)))
    return Binding(re.sub(r"\W+", "_", path).strip("_"), dtype_name(x.dtype), *ends)
