"""Runs a lowered model and its reference on the same samples, and judges the difference."""

import dataclasses
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from trtquant import api, structure
from trtquant.accuracy import baseline as baselines
from trtquant.accuracy import figures, sample_files
from trtquant.accuracy import limits as bounds
from trtquant.accuracy import reference as references
from trtquant.accuracy.layers import LayerChecks
from trtquant.accuracy.reference import Reference
from trtquant.accuracy.result import REFERENCES, CheckResult, Figures, OutputCheck
from trtquant.accuracy.samples import Maker, Sample
from trtquant.backend.runtime import check_can_run
from trtquant.engine.engine import Engine
from trtquant.errors import InputError, SimulationError, TrtQuantError, summary
from trtquant.lowered import Lowered, progress
from trtquant.report import some
from trtquant.signature import Signature
from trtquant.target import Target

_HEADS = ("lm_head", "classifier")


def check(
    model: api.Model,
    inputs: api.Inputs = (),
    *,
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    target: str | None = None,
    prefer: api.Prefer = "size",
    requantize: None = None,
    samples: Sequence[Mapping[str, Tensor]] | str | os.PathLike[str] | None = None,
    limits: Mapping[str, float] | None = None,
    reference: Literal["auto", "eager", "dequantized", "reader"] = "auto",
    logits: bool = False,
    engine: Engine | str | os.PathLike[str] | None = None,
    baseline: str | os.PathLike[str] | None = None,
) -> CheckResult:
    """Compares the engine, or with no GPU the simulated network, with the model. See docs/accuracy.md."""
    overrides, saved = bounds.checked(limits), None if baseline is None else baselines.read(baseline)
    if reference not in ("auto", *REFERENCES):
        raise InputError(f"reference is {reference!r}. Use auto, {', '.join(REFERENCES)}.")
    if isinstance(samples, str | os.PathLike):
        samples = sample_files.read(Path(samples).expanduser())
    samples = [samples] if isinstance(samples, Mapping) else samples
    if engine is not None:
        engine = engine if isinstance(engine, Engine) else Engine.load(engine)
        target = target_of(engine, target)
    gpu = Target.resolve(target)
    ran_on: Literal["engine", "simulator"] = "engine" if Target.present() == gpu else "simulator"
    if saved is not None:
        baselines.refuse_other_setup(saved, str(gpu), ran_on)

    example = _example(model, inputs, kwargs)
    options = {"dynamic_shapes": dynamic_shapes, "target": target, "prefer": prefer, "requantize": requantize}
    lowered, prepared = api.lower_and_keep(model, example.args, kwargs=example.kwargs, **options)
    signature = lowered._signature if engine is None else engine._manifest.signature
    maker = Maker(example, signature)
    calls = maker.all(samples)
    run = lowered.simulate if ran_on == "simulator" else _on_gpu(engine or lowered.build())
    names = _logits(signature, model, is_asked=logits)
    if not names and (idle := overrides.keys() & {"top1", "kl"}):
        raise InputError(f"the limit {min(idle)} is for logits, and no output is called so. Add --logits.")
    comparison = _Comparison(lowered, prepared, signature, run, ran_on, calls, overrides, names)
    result = _against_the_best(comparison, model, gpu, reference)
    result = dataclasses.replace(result, notes=(*result.notes, *maker.notes, *_remarks(lowered, ran_on)))
    return result if saved is None else baselines.gated(result, saved)


class _ReferenceFailed(InputError):
    pass


def _against_the_best(comparison: "_Comparison", model: api.Model, gpu: Target, wanted: Any) -> CheckResult:
    """The second reference has looser limits, so it counts only where eager raises or is beyond those."""
    first = references.make(model, gpu, "eager" if wanted == "auto" else wanted)
    has_second = wanted == "auto" and first.kind == "eager" and isinstance(model, nn.Module)
    try:
        result = comparison.against(first)
    except _ReferenceFailed as error:
        if not has_second:
            raise
        second, cause = comparison.against(references.make(model, gpu, "dequantized")), str(error)
        return dataclasses.replace(second, notes=(cause, *second.notes))
    loose = bounds.loose(comparison.lowered.report.layers)
    if result.passed or not has_second or not (off := [r.name for r in result.layers if r.badness > loose]):
        return result
    try:
        second = comparison.against(references.make(model, gpu, "dequantized"))
    except _ReferenceFailed as error:
        return dataclasses.replace(result, notes=(*result.notes, str(error)))
    if not second.passed:
        return dataclasses.replace(
            result, notes=(*result.notes, "It also fails against dequantized weights.")
        )
    cause = f"In {some(off)}, eager is far from the library's own dequantized weights, so it is not used."
    return dataclasses.replace(second, notes=(cause, *second.notes))


@dataclass(frozen=True)
class _Comparison:
    lowered: Lowered
    prepared: nn.Module | None
    signature: Signature
    run: Callable[..., Any]
    ran_on: Literal["engine", "simulator"]
    samples: list[Sample]
    overrides: dict[str, float]
    logits: set[str]

    def against(self, reference: Reference) -> CheckResult:
        limits = {"relative_l2": bounds.for_outputs(self.lowered.report.layers)} | self.overrides
        layers = LayerChecks(self.lowered, self.prepared, reference)
        outputs, failures, notes, has_values = [], [], list(reference.notes), False
        for sample in self.samples:
            progress.info("Comparing with the %s reference: %s", reference.kind, sample.name)
            by_layer = not sample.is_made_up and self._is_lowered(sample)
            try:
                expected = self._expected(reference, sample, layers if by_layer else None)
            except _ReferenceFailed as error:
                if not sample.is_made_up:
                    raise
                notes.append(f"The {sample.name} shape was not compared. {error}")
                continue
            found = self._compared(sample, expected)
            breaches = {name: bounds.breaches(found[name], limits) for name in found}
            if not by_layer and any(breaches.values()) and self._is_lowered(sample):
                self._expected(reference, sample, layers)  # The layer at fault may be so at this shape alone.
                by_layer = True
            layers.finish(list(found.values()) if by_layer else [])
            for name, wrongs in breaches.items():
                shape = tuple(expected[name].shape) if name in expected else ()
                outputs.append(
                    OutputCheck(
                        name=name, sample=sample.name, shape=shape, passed=not wrongs, **vars(found[name])
                    )
                )
                failures += [f"Output {name} ({sample.name}): {wrong}." for wrong in wrongs]
            has_values = has_values or any(tensor.any() for tensor in expected.values())
        rows = layers.results(limits.get("layer"))
        failures[:0] = [
            f"Layer {row.name}: {wrong}."
            for row in rows
            for wrong in bounds.breaches(row, {"relative_l2": row.limit})
        ]
        if not has_values:
            failures.append("Nothing was compared: the reference's outputs are empty or all zero.")
        return CheckResult(
            target=self.lowered.report.target,
            ran_on=self.ran_on,
            reference=reference.kind,
            limits=limits,
            outputs=tuple(outputs),
            layers=tuple(rows),
            failures=tuple(failures),
            notes=tuple(notes),
        )

    def _is_lowered(self, sample: Sample) -> bool:
        """A saved engine may take shapes that the model was not lowered for here."""
        try:
            self.lowered._signature.bind(sample.args, sample.kwargs)
        except InputError:
            return False
        return True

    def _expected(
        self, reference: Reference, sample: Sample, layers: LayerChecks | None
    ) -> dict[str, Tensor]:
        try:
            with nullcontext() if layers is None else layers.watching():
                return structure.pick(self.signature.returns, reference(sample))
        except (SimulationError, MemoryError):
            raise
        except Exception as error:  # The model's own code and its library can raise anything.
            cause = str(error) if isinstance(error, TrtQuantError) else summary(error)
            raise _ReferenceFailed(f"The {reference.kind} reference cannot run here ({cause}).") from error

    def _compared(self, sample: Sample, expected: Mapping[str, Tensor]) -> dict[str, Figures]:
        actual = structure.pick(self.signature.returns, self.run(*sample.args, **sample.kwargs))
        return {
            name: figures.compare(tensor, expected[name], logits=name in self.logits)
            if name in expected
            else Figures(problem="the reference does not return it")
            for name, tensor in actual.items()
        }


def _example(model: api.Model, inputs: api.Inputs, kwargs: Mapping[str, Any] | None) -> Sample:
    args, named = api.arguments(inputs), dict(kwargs or {})
    if isinstance(model, ExportedProgram) and not args and not named:
        if model.example_inputs is None:
            raise InputError("the exported program was saved without its example inputs. Pass some.")
        args, named = model.example_inputs
    return Sample("usual", tuple(args), dict(named))


def target_of(engine: Engine, target: str | None) -> str:
    built = engine._manifest
    if target is not None and str(Target.parse(target)) != built.target:
        raise InputError(f"the engine is for {built.target}, not {target}. Leave out the target.")
    check_can_run(built.target, built.tensorrt.flavour, built.tensorrt.version)
    return built.target


def _on_gpu(engine: Engine) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = pytree.tree_map_only(Tensor, Tensor.cuda, (args, kwargs))
        return engine(*args, **kwargs)

    return run


def _logits(signature: Signature, model: api.Model, *, is_asked: bool) -> set[str]:
    named = {binding.name for binding in signature.outputs if "logits" in binding.name}
    first = signature.outputs[0].name
    has_head = first == "output0" and any(hasattr(model, head) for head in _HEADS)
    return named or ({first} if is_asked or has_head else set())


def _remarks(lowered: Lowered, ran_on: str) -> list[str]:
    remarks = ["The layers' figures are the simulator's."] if ran_on == "engine" else []
    if inexact := [row for row in lowered.report.layers if row.exact is False]:
        remarks.append(f"{some([row.name for row in inexact])}: not exact. {inexact[0].note}")
    return remarks
