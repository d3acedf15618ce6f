"""``trtquant.check``: validates its arguments, and chooses the reference."""

import dataclasses
import itertools
import os
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from typing import Any, Literal

from torch import Tensor, nn

from trtquant.accuracy import baseline as baselines
from trtquant.accuracy import limits as bounds
from trtquant.accuracy import sample_files
from trtquant.accuracy.block_subject import Blocks
from trtquant.accuracy.comparison import Comparison, ReferenceFailed
from trtquant.accuracy.error_sums import logit_names
from trtquant.accuracy.result import REFERENCES, CheckResult
from trtquant.accuracy.samples import SAMPLE_LIMIT
from trtquant.accuracy.subject import Request, Subject
from trtquant.accuracy.whole_subject import WholeModel
from trtquant.blocks.model import BlockModel
from trtquant.compiler import pipeline
from trtquant.core.errors import InputError
from trtquant.core.locking import one_at_a_time
from trtquant.core.wording import some
from trtquant.runtime.engine import Engine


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
        model: A quantized ``nn.Module`` or an ``ExportedProgram``. For a model from ``compile_blocks``, each
            block is also compared with the source's, and the options may only repeat the model's own.
        inputs: The example inputs, as for ``build``. Their values matter here, so use real data if you can.
        kwargs: Example inputs that are passed by name.
        dynamic_shapes: As for ``torch.export``. The smallest and the largest shape are also checked.
        target: The GPU to check for, such as ``"sm120"`` or ``"rtx5090"``. The default is this machine's GPU.
        samples: Real inputs to run in place of the example inputs. Give the path of a safetensors or npz
            file, or dicts that map the model's input names to tensors.
        limits: Limits that replace or add to the default ones, such as ``{"relative_l2": 0.05}``. The names
            are ``relative_l2``, ``sample_error``, ``row_error``, ``channel_error``, ``drift``, ``max_error``,
            ``kl``, ``block`` and ``layer``, which are maximums, and ``cosine``, ``top1`` and ``equal``, which
            are minimums. By default, the limits for outputs and blocks are measured from the model's own
            rounding noise, and the limit for a layer follows from its format.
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
    if (state := BlockModel.of(model)) is None and "block" in overrides:
        raise InputError("the limit block is for a model from compile_blocks, or --blocks. Leave it out.")
    given = {name: x for name, x in (options | {"target": target}).items() if x is not None}
    request = Request(inputs, kwargs, dynamic_shapes, samples, engine, _text, given)
    # A block's call takes its model's lock first, so the same order cannot deadlock with another thread.
    with state.router.lock if state else nullcontext(), one_at_a_time():
        subject = Blocks(model, state, request) if state else WholeModel(model, request)
        if saved is not None:
            baselines.refuse_other_setup(saved, subject.target, subject.ran_on)
        calls = subject.start()
        names = logit_names(subject.output_names, subject.source, is_asked=logits)
        if not names and (idle := overrides.keys() & {"top1", "kl"}):
            raise InputError(f"the limit {min(idle)} needs an output named logits. Add --logits.")
        result = _compare(Comparison(subject, calls, overrides, names), reference)
        result = dataclasses.replace(result, notes=(*result.notes, *subject.notes()))
    return result if saved is None else baselines.gated(result, saved)


def _compare(comparison: Comparison, wanted: Any) -> CheckResult:
    """Compares with the wanted reference. ``auto`` tries the eager model, and then dequantized weights.

    The dequantized reference has wider limits. Its result is therefore used only if the eager model raises,
    or if the eager comparison fails in a layer whose error is too large to be rounding.
    """
    subject = comparison.subject
    first = subject.reference("eager" if wanted == "auto" else wanted)
    if wanted == "eager" and first.kind != "eager":
        problem = "no source library runs this model, so its only reference is reader. Use that, or auto."
        raise InputError(" ".join([problem, *first.notes]))
    has_second = wanted == "auto" and first.kind == "eager" and isinstance(subject.source, nn.Module)
    try:
        result = comparison.against(first)
    except ReferenceFailed as error:
        if not has_second:
            raise
        try:
            second = comparison.against(subject.reference("dequantized"))
        except ReferenceFailed:
            raise InputError(f"{error} The dequantized reference fails too. Check the inputs.") from error
        return dataclasses.replace(second, notes=(str(error), *second.notes))
    if result.passed or not has_second or not (suspects := _suspect_layers(result, subject)):
        return result
    try:
        second = comparison.against(subject.reference("dequantized"))
    except ReferenceFailed as error:
        return dataclasses.replace(result, notes=(*result.notes, str(error)))
    if not second.passed:
        note = "The check also fails against the library's dequantized weights."
        return dataclasses.replace(result, notes=(*result.notes, note))
    cause = f"In {some(suspects)}, eager is far from the library's own dequantized weights."
    return dataclasses.replace(second, notes=(f"{cause} The check uses those weights.", *second.notes))


def _suspect_layers(result: CheckResult, subject: Subject) -> list[str]:
    """Names the layers whose error may come from the source library's kernel, and not from trtquant.

    An imprecise kernel can stay within each layer's limit and still make the outputs fail. Such a layer is a
    suspect only if the dequantized reference keeps every input quantizer, since only then are its limits on
    the outputs as strict as those of the eager reference.
    """
    rows = subject.rows
    is_as_strict = bounds.extra_loss(rows, is_dequantized=True) == bounds.extra_loss(rows)
    is_slight = is_as_strict and all(layer.passed for layer in result.layers)
    explained = 2 * subject.step if is_slight else bounds.for_two_layers(rows)
    return [layer.name for layer in result.layers if layer.badness > explained]
