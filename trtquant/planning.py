"""Chooses how each layer is lowered for a target."""

import dataclasses
import hashlib
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

import torch
from torch import Tensor

from trtquant.errors import InputError
from trtquant.formats import ActivationQuant, QuantizedLayer, QuantizedWeight
from trtquant.options import Prefer
from trtquant.report import LayerReport, decoded_each_run
from trtquant.target import Target

Reader = Literal["linear", "convolution", "embedding", "other"]
"""What reads a weight. "convolution" stands for one of a shape that TensorRT can fuse."""
SPEC_VERSION = 1
"""Of the ops' JSON argument, which exported programs save. Raise it if a release would misread a new one."""


@dataclass(frozen=True)
class Use:
    """Where a weight goes, which decides how it can be lowered."""

    target: Target
    reader: Reader
    dtype: torch.dtype
    inputs: ActivationQuant | None
    """How the engine quantizes the other operand."""
    rounded: bool
    """Whether the decoded weight is quantized again."""
    prefer: Prefer = "size"
    least_rows: int = 1
    """Of the other operand."""


@dataclass(frozen=True)
class Cost:
    nbytes: int
    error: float = 0.0
    note: str = ""


class Candidate(Protocol):
    """The half of a lowering that planning sees."""

    name: str
    decodes: bool

    def refusal(self, weight: QuantizedWeight, use: Use) -> str | None:
        """Why this lowering does not apply, or None. Pure."""

    def cost(self, weight: QuantizedWeight, use: Use) -> Cost:
        """What goes to TensorRT, and how far that is from the source's weight."""


@dataclass(frozen=True)
class PlannedLayer:
    """A layer and the choice made for it. It travels in an op's arguments as ``spec()`` and tensors.

    With no target nothing is chosen yet, and the op computes the layer as its source does.
    """

    layer: QuantizedLayer
    target: Target | None = None
    prefer: Prefer = "size"
    lowering: str = ""
    declined: dict[str, str] = field(default_factory=dict)

    @property
    def activation(self) -> ActivationQuant | None:
        """How the engine quantizes the input."""
        return kept(self.layer.activation, self.target)

    def decoded(self, dtype: torch.dtype) -> Tensor:
        values = self.layer.weight.decode().to(dtype)
        rounding = kept(self.layer.weight_rounding, self.target)
        return values if rounding is None else rounding.apply(values)

    def spec(self) -> str:
        choice = {"prefer": self.prefer, "lowering": self.lowering, "declined": self.declined}
        return _spec(self.layer.layout() | choice, self.target)

    @classmethod
    def assemble(cls, spec: str, tensors: Sequence[Tensor]) -> "PlannedLayer":
        data = read_spec(spec)
        choice = data.get("prefer", "size"), data["lowering"], data["declined"]
        return cls(QuantizedLayer.assemble(data, tensors), _target(data), *choice)


@dataclass(frozen=True)
class PlannedActivation:
    """A quantizer that belongs to no weight."""

    name: str
    source: str
    activation: ActivationQuant
    target: Target | None = None

    def report(self) -> LayerReport:
        format = self.activation.format
        if reason := activation_refusal(self.activation, self.target):
            return LayerReport(self.name, self.source, format, "unquantized", False, note=reason)
        return LayerReport(self.name, self.source, format, "activation", True, input_format=format)

    def spec(self) -> str:
        data = {"name": self.name, "source": self.source, "activation": self.activation.layout()}
        return _spec(data, self.target)

    @classmethod
    def assemble(cls, spec: str) -> "PlannedActivation":
        data = read_spec(spec)
        activation = ActivationQuant.assemble(data["activation"])
        assert activation is not None
        return cls(data["name"], data["source"], activation, _target(data))


def plan(
    layer: QuantizedLayer,
    target: Target,
    reader: Reader,
    dtype: torch.dtype,
    lowerings: Sequence[Candidate],
    prefer: Prefer = "size",
    least_rows: int = 1,
) -> tuple[PlannedLayer, LayerReport]:
    """Takes the first lowering that does not refuse, and keeps the reasons of those before it."""
    rounded = kept(layer.weight_rounding, target) is not None
    use = Use(target, reader, dtype, kept(layer.activation, target), rounded, prefer, least_rows)
    declined: dict[str, str] = {}
    for lowering in lowerings:
        reason = lowering.refusal(layer.weight, use)
        if reason is None:
            planned = PlannedLayer(layer, target, prefer, lowering.name, declined)
            return planned, _report(planned, use, lowering.cost(layer.weight, use), decodes=lowering.decodes)
        declined[lowering.name] = reason
    reasons = "; ".join(f"{name} {reason}" for name, reason in declined.items())
    raise InputError(f"{layer.name}: no lowering fits on {target} ({reasons}). Leave this layer unquantized.")


def _report(planned: PlannedLayer, use: Use, cost: Cost, *, decodes: bool) -> LayerReport:
    layer, weights = planned.layer, math.prod(planned.layer.weight.shape)
    dropped = [activation_refusal(layer.activation, use.target)]
    if layer.weight_rounding is not None and not use.rounded:
        dropped.append("The weight's second rounding, to FP8, is left out.")
    vectors = sum(vector.nbytes for vector in (layer.multiplier, layer.order) if vector is not None)
    row = LayerReport(
        name=layer.name,
        source=layer.source,
        format=layer.weight.format,
        lowering=planned.lowering,
        exact=layer.exact and not any(dropped),
        bits_per_weight=8 * (cost.nbytes + vectors) / weights,
        weight_error=math.hypot(layer.weight_error, cost.error),
        note=" ".join(filter(None, (*dropped, layer.note, cost.note))),
        weights=weights,
        input_format=use.inputs.format if use.inputs else None,
        declined=planned.declined,
        requantized_from=layer.requantized_from,
    )
    if use.reader == "embedding":  # It reads only the rows that are asked for.
        return row
    row = dataclasses.replace(row, bytes_read=cost.nbytes + vectors, bytes_written=0, fp16_bytes=2 * weights)
    return decoded_each_run(row, weights * (1 if use.rounded else use.dtype.itemsize)) if decodes else row


def activation_refusal(activation: ActivationQuant | None, target: Target | None) -> str | None:
    """Why the target cannot quantize this activation, or None."""
    if activation is None or target is None or activation.is_integer:
        return None
    if activation.format in ("nvfp4", "mxfp4"):
        lack = None if target.has_fp4 else f"{target} has no FP4"
    elif activation.format in ("fp8", "mxfp8"):
        lack = None if target.has_fp8 else f"{target} has no FP8"
    else:
        lack = "TensorRT's only FP8 is E4M3"
    return lack and (
        f"{lack}, so the {activation.format.upper()} activation quantization is left out "
        "and the input stays in the model's own precision."
    )


def kept(activation: ActivationQuant | None, target: Target | None) -> ActivationQuant | None:
    return None if activation_refusal(activation, target) else activation


def layer_tag(name: str) -> str:
    """Marks a layer's kernels in the builder's log. A hash, so that no name can confuse the parser."""
    return f"[trtquant:{hashlib.sha256(name.encode(errors='replace')).hexdigest()[:12]}]"


def read_spec(spec: str) -> dict[str, Any]:
    """An op's JSON argument. One with no version is of version 1."""
    data: dict[str, Any] = json.loads(spec)
    version = data.get("version", 1)
    if type(version) is not int or not 1 <= version <= SPEC_VERSION:
        raise InputError(
            f"{data.get('name', 'a layer')}: its op was saved in format version {version!r:.40}, and this "
            f"trtquant reads up to version {SPEC_VERSION}. Upgrade trtquant, or prepare and export the model "
            "again."
        )
    return data


def _spec(data: dict[str, Any], target: Target | None) -> str:
    return json.dumps({"version": SPEC_VERSION, **data, "sm": target and target.sm})


def _target(data: dict[str, Any]) -> Target | None:
    return None if data["sm"] is None else Target(data["sm"])
