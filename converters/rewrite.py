"""The lowering pass: turns other libraries' nodes into our ops, plans each layer, and records it.

It runs ahead of constant folding, which would execute those nodes and leave their weights dense.
"""

import dataclasses
import json
import math
import warnings
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from trtquant import ops
from trtquant.backend import decomposition_table
from trtquant.backend.context import device_target
from trtquant.backend.ranges import size_range
from trtquant.backend.reference import COMPUTES, Reference
from trtquant.backend.torch_trt import decline_refused_nodes, run_first, skip_op_rewrites
from trtquant.converters import (
    attention,
    attention_sums,
    bitsandbytes_graph,
    cache,
    fusion,
    interleaving,
    modelopt_graph,
    modelopt_nodes,
    sharing,
    tied,
)
from trtquant.converters.graph import Editor, aten
from trtquant.converters.lowerings import LOWERINGS
from trtquant.converters.passes import attention_spellings, empty_tensors
from trtquant.converters.passes.legalize import legalize
from trtquant.converters.workarounds import turing
from trtquant.errors import InputError, about
from trtquant.formats import ActivationQuant
from trtquant.options import Prefer
from trtquant.planning import PlannedActivation, PlannedLayer, Reader, plan
from trtquant.readers.modelopt_quantizer import SOURCE
from trtquant.report import LayerReport, some
from trtquant.target import Target

NARROWS_DOUBLES = (
    "TensorRT has no float64, so what the model computes from its inputs in float64 is computed in float32."
)
_PACKED, _LEGALIZED = "trtquant_packed", "trtquant_legalized"
_OURS = (ops.LINEAR, ops.DEQUANTIZE, ops.QUANTIZE)
_ON_A_CONSTANT = "It quantizes a constant, which the engine holds as floats. Quantize that weight beforehand."


@dataclass
class Record:
    """Lets ``lower`` name the target, where the stock entry point takes the GPU, and read the result."""

    target: Target
    prefer: Prefer = "size"
    layers: dict[str, LayerReport] = field(default_factory=dict)
    reference: Reference | None = None
    narrows_doubles: bool = False

    def pack(self, module: GraphModule, settings: Any) -> None:
        """Runs our pass ahead of Torch-TensorRT's list, which would trace again each node that it changes."""
        if is_quantized(module):
            _pack(module, settings, self, replan=True)
        module.meta[_PACKED] = True


def register() -> None:
    decomposition_table.use_for(is_quantized)
    run_first(pack_quantized_weights)
    decline_refused_nodes()
    skip_op_rewrites(lambda module: _LEGALIZED in module.meta)


def is_quantized(module: GraphModule) -> bool:
    return any(
        node.target in (*modelopt_nodes.OPS, *_OURS) or bitsandbytes_graph.op_of(node) is not None
        for node in module.graph.nodes
    )


def packed_layers(module: GraphModule) -> Counter[str]:
    """How often the graph reads each layer's weight."""
    specs = (node.args[-1] for node in module.graph.nodes if node.target in (ops.LINEAR, ops.DEQUANTIZE))
    return Counter(json.loads(spec)["name"] for spec in specs)


def pack_quantized_weights(module: GraphModule, settings: Any) -> GraphModule:
    if module.meta.pop(_PACKED, False) or not is_quantized(module):
        return module
    record = Record(device_target(settings))
    _pack(module, settings, record, replan=False)
    if inexact := [layer for layer in record.layers.values() if not layer.exact]:  # There is no report here.
        warnings.warn(f"{some([layer.name for layer in inexact])}: {inexact[0].note}", stacklevel=1)
    if record.narrows_doubles:
        warnings.warn(NARROWS_DOUBLES, stacklevel=1)
    return module


def _pack(module: GraphModule, settings: Any, record: Record, *, replan: bool) -> None:
    if settings.enable_autocast:
        raise InputError(
            "enable_autocast would round the quantized layers' scales. Use model.half() instead."
        )
    with torch.no_grad(), torch.utils._python_dispatch._disable_current_modes():
        editor = _normalized(module)
        _Planner(editor, record, replan=replan).run()
        turing.rewrite(editor, record.target, settings)
        module.graph.eliminate_dead_code()
        empty_tensors.rewrite(editor)
        record.reference, copies = Reference.of(module)
        record.narrows_doubles = any(_is_varying_double(editor, node) for node in module.graph.nodes)
        for former, node in legalize(editor, settings).items():
            node.meta[COMPUTES] = (*node.meta.get(COMPUTES, ()), copies[former].name)
    module.graph.eliminate_dead_code()
    module.recompile()
    module.meta[_LEGALIZED] = True


def _is_varying_double(editor: Editor, node: Node) -> bool:
    is_double = getattr(node.meta.get("val"), "dtype", None) in (torch.float64, torch.complex128)
    return is_double and node.op != "placeholder" and not editor.is_constant(node)


def _normalized(module: GraphModule) -> Editor:
    module.graph.eliminate_dead_code()
    editor = Editor(module)
    bitsandbytes_graph.rewrite(editor)
    modelopt_graph.rewrite(editor)
    attention_spellings.rewrite(editor)
    attention_sums.separate(editor)
    attention.rewrite(editor)
    cache.read_directly(editor)
    interleaving.rewrite(editor)
    for node in editor.nodes(ops.QUANTIZE):
        _inline_scale(editor, node)
    for op, step in (
        (ops.DEQUANTIZE, fusion.absorb_views),
        (ops.DEQUANTIZE, fusion.join_products),
        (ops.LINEAR, fusion.absorb_input_quantizer),
    ):
        for node in editor.nodes(op):
            step(editor, node)
        module.graph.eliminate_dead_code()
    fusion.settle_first_ranks(editor)
    fusion.share_inputs(editor)
    return editor


def _inline_scale(editor: Editor, node: Node) -> None:
    """One constant scale moves into the spec."""
    if editor.is_constant(node.args[1]) and (scale := editor.value(node.args[1])).numel() == 1:
        planned = PlannedActivation.assemble(str(node.args[2]))
        with about(planned.name):
            value = ActivationQuant.calibrated(planned.activation.format, scale).scale
        activation = dataclasses.replace(planned.activation, scale=value)
        node.args = (node.args[0], None, dataclasses.replace(planned, activation=activation).spec())


class _Planner:
    """The stock entry point honours the target given to ``prepare``; ``lower`` has its own."""

    def __init__(self, editor: Editor, record: Record, *, replan: bool) -> None:
        self.editor, self.record, self.replan = editor, record, replan
        self.codes: dict[str, int] = {}
        self.prefers_size = True

    def run(self) -> None:
        for node in self.editor.nodes(ops.LINEAR, ops.DEQUANTIZE):
            if (planned := self.editor.planned(node)) is not None:  # Otherwise the converter explains.
                self._weight(node, planned)
        for node in self.editor.nodes(ops.QUANTIZE, *modelopt_nodes.OPS):
            self._activation(node)
        tied.mark(self.editor)
        if self.prefers_size:
            sharing.mark(self.editor, sum(row.nbytes for row in self.record.layers.values()))

    def _target(self, prepared_for: Target | None) -> Target:
        return self.record.target if self.replan or prepared_for is None else prepared_for

    def _weight(self, node: Node, planned: PlannedLayer) -> None:
        """A layer that is called twice gets one row, unless the two uses differ or read different rows."""
        layer, reader = planned.layer, "linear"
        if node.target is ops.DEQUANTIZE:
            reader, inputs = self._reader(node)
            layer = dataclasses.replace(layer, activation=inputs)
        dtype, name, uses = node.meta["val"].dtype, layer.name, 1
        if node.target is ops.LINEAR and dtype == torch.float64:
            raise InputError(f"{name}: its input is torch.float64, which TensorRT lacks. Use float32.")
        codes = layer.weight.codes.data_ptr()
        prefer = "speed" if "speed" in (self.record.prefer, planned.prefer) else planned.prefer
        self.prefers_size &= prefer == "size"
        rows = _least_rows(node) if prefer == "speed" and node.target is ops.LINEAR else 1
        while True:
            chosen, row = plan(layer, self._target(planned.target), reader, dtype, LOWERINGS, prefer, rows)  # type: ignore[arg-type]
            is_same = self.codes.setdefault(layer.name, codes) == codes
            if self.record.layers.setdefault(layer.name, row) == row and is_same:
                node.update_arg(len(node.args) - 1, chosen.spec())
                return
            uses += 1
            layer = dataclasses.replace(layer, name=f"{name}#{uses}")

    def _reader(self, weight: Node) -> tuple[Reader, ActivationQuant | None]:
        """Where one convolution reads the weight, also its input's quantizer, which lets the two fuse."""
        user, *others = weight.users
        if all(reader.target is aten.embedding.default for reader in weight.users):
            return "embedding", None
        if others or user.target is not aten.convolution.default or user.args[1] is not weight:
            return "other", None
        inputs = fusion.activation_of(self.editor, user.args[0])
        _, channels, *kernel = weight.meta["val"].shape
        # Transposed, thin or wide, TensorRT-RTX 1.6 would not fuse it, but fold its weight to 16 bits.
        fuses = not user.args[6] and channels >= 8 and max(kernel) <= 5
        is_calibrated = inputs is not None and inputs.scale is not None and inputs.block is None
        return ("convolution", inputs) if fuses and is_calibrated else ("other", None)

    def _activation(self, node: Node) -> None:
        if node.target is ops.QUANTIZE:
            planned = PlannedActivation.assemble(str(node.args[2]))
        else:
            activation = modelopt_nodes.activation_of(self.editor, node)
            assert activation is not None
            planned = PlannedActivation(modelopt_nodes.name_of(node), SOURCE, activation)
        planned = dataclasses.replace(planned, target=self._target(planned.target))
        row = planned.report()
        if self.editor.is_constant(node) and row.exact:
            row = dataclasses.replace(row, lowering="unused", note=_ON_A_CONSTANT)
        elif row.exact:
            row = dataclasses.replace(row, note=attention.note_on(node))
        self.record.layers[planned.name] = row
        if not row.exact:
            self.editor.replace(node, node.all_input_nodes[0])
        elif node.target is ops.QUANTIZE:
            node.update_arg(2, planned.spec())


def _least_rows(node: Node) -> int:
    return math.prod(size_range(size)[0] for size in node.meta["val"].shape[:-1])


def refuse_packed_constants(state: dict[str, Any]) -> None:
    """For an exported program, in which Torch-TensorRT would fold such a tensor to floats without a word."""
    for name, tensor in state.items():
        if is_traceable_wrapper_subclass(tensor):
            raise InputError(
                f"{name} is a {type(tensor).__name__} inside an exported program, where it cannot stay "
                "packed. Pass the module itself, or export trtquant.prepare(model)."
            )
