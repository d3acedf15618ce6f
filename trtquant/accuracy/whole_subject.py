"""The subject of a check that is one network for the whole model: its engine, or else its simulation."""

import torch
from torch import Tensor

from trtquant.accuracy import reference as references
from trtquant.accuracy.network_layers import NetworkLayers
from trtquant.accuracy.reference import Reference
from trtquant.accuracy.result import ReferenceKind
from trtquant.accuracy.samples import Sample, SampleMaker, refusal
from trtquant.accuracy.subject import Outputs, Request, Subject, step_of
from trtquant.backend.torch_trt import trt
from trtquant.compiler import pipeline
from trtquant.compiler.lowered import Lowered
from trtquant.core.errors import InputError
from trtquant.core.options import Options
from trtquant.core.target import Target
from trtquant.manifest import result_structure
from trtquant.runtime.engine import Engine

_MATMULS = (trt.LayerType.MATRIX_MULTIPLY, trt.LayerType.CONVOLUTION, trt.LayerType.DECONVOLUTION)


class WholeModel(Subject):
    def __init__(self, model: pipeline.Model, request: Request) -> None:
        options, engine = request.options, request.engine
        if engine is not None:
            engine = engine if isinstance(engine, Engine) else Engine.load(engine)
            sizes = {} if request.has_inputs else engine._signature.sizes
            options = sizes | options | {"target": target_of(engine, options.get("target"))}
        self._model, self._engine, self._options = model, engine, Options.of("check", **options)
        super().__init__(model, request, self._options.gpu, is_on_gpu=self._options.gpu.is_present)

    def start(self) -> list[Sample]:
        request, engine = self.request, self._engine
        if engine is not None and engine._signature.caches:
            raise InputError(
                "this engine has a KV cache, but check compares single forward passes. Leave out --engine. "
                "The model is then checked without a cache, and has the same layers."
            )
        given = pipeline.Example.of(
            self._model, request.inputs, request.kwargs, request.dynamic_shapes, self._options
        )
        self.source, example = given.model, request.sample(given)
        self._lowered, self._prepared = pipeline.lower(given, self._options)
        lowered = self._lowered
        self._signature = lowered._signature if engine is None else engine._manifest.signature
        maker = SampleMaker(example, self._signature)
        calls = maker.all(request.samples)
        self._run = lowered.simulate if self.ran_on == "simulator" else engine or lowered.build(sample=False)
        self.rows, self.step, self.remarks = lowered.report.layers, _rounding_step(lowered), maker.notes
        self.output_names = [binding.name for binding in self._signature.outputs]
        return calls

    def reference(self, wanted: ReferenceKind) -> Reference:
        return references.make(self.source, self.gpu, wanted)

    def refusal(self, sample: Sample) -> str:
        return refusal(self._signature, sample)

    def run(self, sample: Sample) -> Outputs:
        return self.outputs(self._run(*sample.args, **sample.kwargs))

    def outputs(self, result: object) -> dict[str, Tensor]:
        return result_structure.pick(self._signature.returns, result)

    def layer_checks(self, reference: Reference) -> NetworkLayers:
        return NetworkLayers(self._lowered, self._prepared, reference)


def target_of(engine: Engine, target: str | None) -> str:
    """An engine's target. Raises if ``target`` differs from it, or if the engine cannot run here."""
    built = engine._manifest
    if target is not None and str(Target.parse(target)) != built.target:
        raise InputError(f"the engine is for {built.target}, not {target}. Leave out the target.")
    engine._check_can_run()
    return built.target


def _rounding_step(lowered: Lowered) -> float:
    layers = map(lowered.network.get_layer, range(lowered.network.num_layers))
    is_coarse = any(b.dtype == "bfloat16" for b in lowered._signature.outputs) or any(
        layer.type in _MATMULS and layer.get_output(0).dtype == trt.bfloat16 for layer in layers
    )
    return step_of([torch.bfloat16] if is_coarse else [])
