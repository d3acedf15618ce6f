"""Chooses how each layer is lowered for a target."""

import dataclasses
import hashlib
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor

from trtquant.errors import InputError
from trtquant.formats import ActivationQuant, QuantizedLayer, QuantizedWeight
from trtquant.report import LayerReport
from trtquant.target import Target


class Candidate(Protocol):
    """The half of a lowering that planning sees."""

    name: str

    def refusal(self, weight: QuantizedWeight, inputs: ActivationQuant | None, target: Target) -> str | None:
        """Why this lowering does not apply, or None. Pure, and reads no tensor's values."""


@dataclass(frozen=True)
class PlannedLayer:
    """A layer and the choice made for it. It travels in an op's arguments as ``spec()`` and tensors."""

    layer: QuantizedLayer
    target: Target
    lowering: str
    declined: dict[str, str]

    @property
    def activation(self) -> ActivationQuant | None:
        """How the engine quantizes the input."""
        return _kept(self.layer.activation, self.target)

    def report(self) -> LayerReport:
        layer, weights = self.layer, math.prod(self.layer.weight.shape)
        dropped = activation_refusal(layer.activation, self.target)
        return LayerReport(
            name=layer.name,
            source=layer.source,
            format=layer.weight.format,
            lowering=self.lowering,
            exact=layer.exact and dropped is None,
            bits_per_weight=8 * layer.weight.nbytes / weights,
            weight_error=0.0,  # Every lowering hands the source's own codes and scales to TensorRT.
            note=" ".join(filter(None, (dropped, layer.note))),
            weights=weights,
            input_format=self.activation.format if self.activation else None,
            declined=self.declined,
        )

    def spec(self) -> str:
        layer = self.layer
        return json.dumps(
            {
                "name": layer.name,
                "source": layer.source,
                "weight": layer.weight.layout(),
                "activation": dataclasses.asdict(layer.activation) if layer.activation else None,
                "note": layer.note,
                "exact": layer.exact,
                "sm": self.target.sm,
                "lowering": self.lowering,
                "declined": self.declined,
            }
        )

    @classmethod
    def assemble(cls, spec: str, tensors: Sequence[Tensor]) -> "PlannedLayer":
        data = json.loads(spec)
        layer = QuantizedLayer(
            name=data["name"],
            source=data["source"],
            weight=QuantizedWeight.assemble(data["weight"], iter(tensors)),
            activation=ActivationQuant(**data["activation"]) if data["activation"] else None,
            note=data["note"],
            exact=data["exact"],
        )
        return cls(layer, Target(data["sm"]), data["lowering"], data["declined"])


def plan(layer: QuantizedLayer, target: Target, lowerings: Sequence[Candidate]) -> PlannedLayer:
    """Takes the first lowering that does not refuse, and keeps the reasons of those before it."""
    declined: dict[str, str] = {}
    for lowering in lowerings:
        reason = lowering.refusal(layer.weight, _kept(layer.activation, target), target)
        if reason is None:
            return PlannedLayer(layer, target, lowering.name, declined)
        declined[lowering.name] = reason
    reasons = "; ".join(f"{name} {reason}" for name, reason in declined.items())
    raise InputError(f"{layer.name}: no lowering fits on {target} ({reasons}). Leave this layer unquantized.")


def activation_refusal(activation: ActivationQuant | None, target: Target) -> str | None:
    """Why the target cannot quantize this activation, or None."""
    if activation is None:
        return None
    kind, has_it = ("FP4", target.has_fp4) if activation.format == "nvfp4" else ("FP8", target.has_fp8)
    if has_it:
        return None
    return (
        f"{target} has no {kind}, so the {activation.format.upper()} activation quantization is left out "
        "and the input stays in the model's own precision."
    )


def layer_tag(name: str) -> str:
    """Marks a layer's kernels in the builder's log. A hash, so that no name can confuse the parser."""
    return f"[trtquant:{hashlib.sha256(name.encode(errors='replace')).hexdigest()[:12]}]"


def _kept(activation: ActivationQuant | None, target: Target) -> ActivationQuant | None:
    return None if activation_refusal(activation, target) else activation
