"""``trtquant.check``: validates its arguments, lowers the model, and chooses the reference."""

import dataclasses
import itertools
import os
from collections.abc import Iterable, Mapping
from typing import Any, Literal

from torch import Tensor, nn
from torch.export import ExportedProgram

from trtquant.accuracy import baseline as baselines
from trtquant.accuracy import limits as bounds
from trtquant.accuracy import reference as references
from trtquant.accuracy import sample_files
from trtquant.accuracy.comparison import Comparison, ReferenceFailed
from trtquant.accuracy.error_sums import logit_names
from trtquant.accuracy.noise import rounding_step
from trtquant.accuracy.result import REFERENCES, CheckResult
from trtquant.accuracy.samples import SAMPLE_LIMIT, Sample, SampleMaker, resized
from trtquant.compiler import pipeline
from trtquant.compiler.lowered import Lowered
from trtquant.core.errors import InputError
from trtquant.core.locking import one_at_a_time
from trtquant.core.options import Options
from trtquant.core.target import Target
from trtquant.core.wording import some
from trtquant.runtime.engine import Engine


@one_at_a_time()
def check(
    model: pipeline.Model,
    inputs: pipeline.Inputs = (),
    *,
    kwargs: Mapping[str, Any] | None = None,
    dynamic_shapes: Any = None,
    target: str | None = None,
    samples: Iterable[Mapping[str, Tensor]] | str | os.PathLike[str] | None = None,
    limits: Mapping[str, float] | None = None,
    reference: Literal["auto", "eager", "dequantized", "reader"] = "auto",
    logits: bool = False,
    engine: Engine | str | os.PathLike[str] | None = None,
    baseline: str | os.PathLike[str] | None = None,
    _text: Tensor | None = None,
    **options: Any,
) -> CheckResult:
    """Checks that the TensorRT engine for a quantized model computes what the model computes in PyTorch.

    If this machine has the target GPU, the engine is built and run. Otherwise the same TensorRT network runs
    in trtquant's simulator. Each output and each quantized layer is compared with a reference, which is
    normally the model run eagerly by its own quantization library. The model is left unchanged. For example::

        result = trtquant.check(model, (x,), target="rtx5090")
        print(result)

    Args:
        model: A quantized ``nn.Module`` or an ``ExportedProgram``.
        inputs: The example inputs, as for ``build``. Their values matter here, so use real data if you can.
        kwargs: Example inputs that are passed by name.
        dynamic_shapes: As for ``torch.export``. The smallest and the largest shape are also checked.
        target: The GPU to check for, such as ``"sm120"`` or ``"rtx5090"``. The default is this machine's GPU.
        samples: Real inputs to run in place of the example inputs. Give the path of a safetensors or npz
            file, or dicts that map the model's input names to tensors.
        limits: Limits that replace or add to the default ones, such as ``{"relative_l2": 0.05}``. The names
            are ``relative_l2``, ``sample_error``, ``row_error``, ``channel_error``, ``drift``, ``max_error``,
            ``kl`` and ``layer``, which are maximums, and ``cosine``, ``top1`` and ``equal``, which are
            minimums. By default, the limits for outputs are measured from the model's own rounding noise, and
            the limit for a layer follows from its format.
        reference: ``"eager"`` is the model run by its own library. ``"dequantized"`` is a float32 model with
            that library's dequantized weights. ``"reader"`` is the model as ``load`` or ``prepare`` made it,
            so it cannot show a misread weight. ``"auto"`` takes the first of these that works.
        logits: Whether to treat the first output as logits, if no output has "logits" in its name.
        engine: An ``Engine`` or its directory, to run in place of a new build. It needs the engine's GPU.
        baseline: A file from ``CheckResult.save_baseline``. The check also fails if a figure has got worse.
        **options: The options of ``lower``, such as ``prefer`` and ``requantize``, except ``kv_cache``.

    Returns:
        A ``CheckResult``. A mismatch raises no error, so read ``passed`` and ``failures``, or use
        ``trtquant.testing.assert_matches_eager``. docs/accuracy.md defines each figure and limit.

    Raises:
        TrtQuantError: If an argument is wrong, the model cannot be lowered, or no reference can be run.
    """
    overrides, saved = bounds.checked(limits), None if baseline is None else baselines.read(baseline)
    if reference not in ("auto", *REFERENCES):
        raise InputError(f"reference is {reference!r}. Use auto, {', '.join(REFERENCES)}.")
    if isinstance(samples, str | os.PathLike):
        samples = sample_files.read(samples)
    elif samples is not None:
        many = [samples] if isinstance(samples, Mapping) or not isinstance(samples, Iterable) else samples
        samples = list(itertools.islice(many, SAMPLE_LIMIT + 1))
    if engine is not None:
        engine = engine if isinstance(engine, Engine) else Engine.load(engine)
        target = target_of(engine, target)
    has_inputs = isinstance(inputs, Tensor) or inputs or kwargs
    built = {} if engine is None or has_inputs else engine._signature.sizes
    options = built | {name: x for name, x in options.items() if x is not None}
    chosen = Options.of("check", target=target, **options)
    gpu = chosen.gpu
    ran_on: Literal["engine", "simulator"] = "engine" if gpu.is_present else "simulator"
    if saved is not None:
        baselines.refuse_other_setup(saved, str(gpu), ran_on)
    if engine is not None and engine._signature.caches:
        raise InputError(
            "this engine has a KV cache, but check compares single forward passes. Leave out --engine. "
            "The model is then checked without a cache, and has the same layers."
        )
    given = pipeline.Example.of(model, inputs, kwargs, dynamic_shapes, chosen)
    model, example = given.model, _sample(given)
    if _text is not None and (ids := example.kwargs.get("input_ids")) is not None:
        ids.copy_(resized(_text, [ids.numel()]).view(ids.shape))
    lowered, prepared = pipeline.lower(given, chosen)
    signature = lowered._signature if engine is None else engine._manifest.signature
    maker = SampleMaker(example, signature)
    calls = maker.all(samples)
    run = lowered.simulate if ran_on == "simulator" else engine or lowered.build(sample=False)
    names = logit_names([binding.name for binding in signature.outputs], model, is_asked=logits)
    if not names and (idle := overrides.keys() & {"top1", "kl"}):
        raise InputError(f"the limit {min(idle)} needs an output named logits. Add --logits.")
    comparison = Comparison(lowered, prepared, signature, run, ran_on, calls, overrides, names)
    result = _compare(comparison, model, gpu, reference)
    result = dataclasses.replace(result, notes=(*result.notes, *maker.notes, *_notes(lowered, ran_on)))
    return result if saved is None else baselines.gated(result, saved)


def _compare(comparison: Comparison, model: pipeline.Model, gpu: Target, wanted: Any) -> CheckResult:
    """Compares with the wanted reference. ``auto`` tries the eager model, and then dequantized weights.

    The dequantized reference has wider limits. Its result is therefore used only if the eager model raises,
    or if the eager comparison fails in a layer whose error is too large to be rounding.
    """
    first = references.make(model, gpu, "eager" if wanted == "auto" else wanted)
    if wanted == "eager" and first.kind != "eager":
        problem = "no source library runs this model, so its only reference is reader. Use that, or auto."
        raise InputError(" ".join([problem, *first.notes]))
    has_second = wanted == "auto" and first.kind == "eager" and isinstance(model, nn.Module)
    try:
        result = comparison.against(first)
    except ReferenceFailed as error:
        if not has_second:
            raise
        try:
            second = comparison.against(references.make(model, gpu, "dequantized"))
        except ReferenceFailed:
            raise InputError(f"{error} The dequantized reference fails too. Check the inputs.") from error
        return dataclasses.replace(second, notes=(str(error), *second.notes))
    if result.passed or not has_second or not (suspects := _suspect_layers(result, comparison.lowered)):
        return result
    try:
        second = comparison.against(references.make(model, gpu, "dequantized"))
    except ReferenceFailed as error:
        return dataclasses.replace(result, notes=(*result.notes, str(error)))
    if not second.passed:
        note = "The check also fails against the library's dequantized weights."
        return dataclasses.replace(result, notes=(*result.notes, note))
    cause = f"In {some(suspects)}, eager is far from the library's own dequantized weights."
    return dataclasses.replace(second, notes=(f"{cause} The check uses those weights.", *second.notes))


def _suspect_layers(result: CheckResult, lowered: Lowered) -> list[str]:
    """Names the layers whose error may come from the source library's kernel, and not from trtquant.

    An imprecise kernel can stay within each layer's limit and still make the outputs fail. Such a layer is a
    suspect only if the dequantized reference keeps every input quantizer, since only then are its limits on
    the outputs as strict as those of the eager reference.
    """
    rows = lowered.report.layers
    is_as_strict = bounds.extra_loss(rows, is_dequantized=True) == bounds.extra_loss(rows)
    is_slight = is_as_strict and all(layer.passed for layer in result.layers)
    explained = 2 * rounding_step(lowered) if is_slight else bounds.for_two_layers(rows)
    return [layer.name for layer in result.layers if layer.badness > explained]


def _sample(example: pipeline.Example) -> Sample:
    """The example inputs as a sample. An exported program supplies its own if none were given."""
    model, args, named = example.model, example.args, example.kwargs
    named = named if example.inferred is None else example.inferred.values()
    if isinstance(model, ExportedProgram) and not args and not named:
        if model.example_inputs is None:
            raise InputError("the exported program was saved without example inputs. Pass them to check.")
        args, named = model.example_inputs
    return Sample("usual", tuple(args), dict(named))


def target_of(engine: Engine, target: str | None) -> str:
    """An engine's target. Raises if ``target`` differs from it, or if the engine cannot run here."""
    built = engine._manifest
    if target is not None and str(Target.parse(target)) != built.target:
        raise InputError(f"the engine is for {built.target}, not {target}. Leave out the target.")
    engine._check_can_run()
    return built.target


def _notes(lowered: Lowered, ran_on: str) -> list[str]:
    notes = ["The figures for layers come from the simulator."] if ran_on == "engine" else []
    if inexact := [row for row in lowered.report.layers if row.exact is False]:
        notes.append(f"{some([row.name for row in inexact])}: not exact. {inexact[0].note}")
    return notes
