"""Rewrites each of PyTorch's ops in a graph as calls that are one TensorRT layer each, or refuses it by name.

Torch-TensorRT's converters take many calls that they get wrong. After this pass they see only the forms that
the rules emit, and what no rule reaches is marked, so that no converter takes it.
"""

import operator
from collections.abc import Hashable
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_aggregate, map_arg

from trtquant.backend.decomposition import ORIGINS
from trtquant.backend.symbols import NUMBERS
from trtquant.backend.torch_trt import CONVERTS, REFUSED, is_users_own
from trtquant.converters.aten import LAYER
from trtquant.converters.graph import Editor, aten, is_random
from trtquant.converters.passes.carriers import CARRIERS
from trtquant.converters.passes.recording import Step
from trtquant.converters.passes.rules.registry import Unsupported
from trtquant.converters.passes.sizes import Sizes
from trtquant.converters.passes.templates import Templates

_CHECKS = (
    *(aten._assert_scalar, aten._assert_tensor_metadata, aten._assert_async, aten._functional_assert_async),
    *(aten.sym_constrain_range, aten.sym_constrain_range_for_size),
)
_CASTABLE = (torch.int8, torch.uint8, torch.int32)


def legalize(editor: Editor, settings: Any) -> dict[Node, Node]:
    """Gives the node that now computes each former one. The former ones are left for the caller to remove."""
    return _Pass(editor, settings).run()


class _Pass:
    def __init__(self, editor: Editor, settings: Any) -> None:
        self.editor, self.graph, self.settings = editor, editor.graph, settings
        self.sizes = Sizes(editor.fake_mode.shape_env, self._size_node)
        self.new: dict[Node, Any] = {}
        self.constants: set[Node] = set()
        self.items: dict[Any, Node] = {}
        self.templates = Templates(editor.fake_mode, lambda node: self.new[node] in self.constants)
        self.made: dict[Hashable, Node] = {}
        self.at: Node = self.graph.output_node()

    def run(self) -> dict[Node, Node]:
        for node in list(self.graph.nodes):
            if getattr(node.target, "overloadpacket", None) in _CHECKS and not node.users:
                self.graph.erase_node(node)
            else:
                self.at = node
                self._visit(node)
        results = {old: new for old, new in self.new.items() if isinstance(new, Node) and old.op != "output"}
        return {old: new.args[0] if _is_carried(new) else new for old, new in results.items()}  # type: ignore[misc]

    def _visit(self, node: Node) -> None:
        value, is_ordinary = node.meta.get("val"), getattr(node.target, "namespace", "") in ("aten", "prims")
        source: Any = node.args[0] if node.args else None
        if node.target is operator.getitem and isinstance(self.new.get(source), list | tuple):
            self.new[node] = self.new[source][node.args[1]]
        elif isinstance(value, NUMBERS) and node.op != "placeholder":
            self._number(node, value)
        elif node.op == "get_attr" or (
            (is_ordinary or node.target is operator.getitem)
            and self.constants.issuperset(node.all_input_nodes)
            and not is_random(node)
        ):
            self.constants.add(node)  # Torch-TensorRT folds it, in PyTorch and in its own types.
            self.new[node] = node
        elif not is_ordinary or value is None or _is_claimed(node) or is_users_own(node, self.settings):
            self._keep(node)
        else:
            try:
                self.new[node] = self._spliced(node)
            except Unsupported as error:
                self._keep(node, str(error))

    def _number(self, node: Node, value: Any) -> None:
        """Rules read a number's expression and not its node, which only a refused op still needs."""
        if node.target is aten._local_scalar_dense.default:
            (source,) = node.all_input_nodes
            self.items[value.node.expr] = source
            if source in self.constants and isinstance(value, torch.SymInt):
                self.sizes.fix(value.node.expr, int(self.editor.value(source)))
        self._keep(node, "TensorRT has no Python numbers. Keep the value in a tensor")

    def _keep(self, node: Node, refusal: str = "") -> None:
        for source in node.all_input_nodes:
            new = self.new[source]
            if isinstance(size := source.meta.get("val"), torch.SymInt) and source.op != "placeholder":
                try:
                    new = self.sizes.of(size.node.expr)
                except Unsupported as error:
                    new.meta[REFUSED] = str(error)
            node.args, node.kwargs = map_arg((node.args, node.kwargs), lambda a: new if a is source else a)  # noqa: B023
        if refusal:
            node.meta[REFUSED] = refusal
        self.new[node] = node
        self._learn(node)

    def _learn(self, node: Node) -> None:
        if (
            node.op == "placeholder"
            or node.meta.get("unbacked_bindings")
            or node.target is aten.nonzero.default
        ):
            self.sizes.learn(node)

    def _spliced(self, node: Node) -> Any:
        items = {
            symbol: self.items[symbol]
            for source in node.all_input_nodes
            if isinstance(number := source.meta["val"], NUMBERS)
            for symbol in sorted(number.node.expr.free_symbols & self.items.keys(), key=str)
        }
        sources = [
            source
            for source in dict.fromkeys([*node.all_input_nodes, *items.values()])
            if isinstance(source.meta["val"], Tensor)
        ]
        template = self.templates.of(node, sources, items)
        nodes: dict[Any, Node] = dict(zip(template.inputs, (self.new[x] for x in sources), strict=True))

        def argument(given: Any) -> Any:
            if isinstance(given, sympy.Expr):
                return self.sizes.of(given)
            return nodes[given] if isinstance(given, Step) else given

        for step in template.steps:
            args, kwargs = map_aggregate((step.args, step.kwargs), argument)
            nodes[step] = self._node(step, args, kwargs, is_result=step in template.ends)
        return map_aggregate(template.result, argument)

    def _node(self, step: Step, args: Any, kwargs: Any, *, is_result: bool) -> Node:
        """Ops share their inner steps, such as a mask's. The self-check needs each result to stay apart."""
        if step.kind == "literal":
            node = self.editor.constant(self.at, step.op.to(step.value.device))
            self.constants.add(node)
            return node
        if step.kind == "conversion" and (undone := _undone(step, args[0])) is not None:
            return undone
        key = step.op, repr((args, kwargs)), self.at if is_result else None
        if key not in self.made:
            node = self.made[key] = self._add(step.op or operator.getitem, args, kwargs, step.value)
            if step.kind == "folded" or self.constants.issuperset(node.all_input_nodes):
                self.constants.add(node)
            if step.kind == "conversion":
                node.meta[CONVERTS] = True
            if step.kind != "conversion" or {step.value.dtype, args[0].meta["val"].dtype}.issubset(_CASTABLE):
                node.meta[LAYER] = True
            else:
                node.meta[REFUSED] = "TensorRT has no float64, int16 or complex numbers"
            self._learn(node)
        return self.made[key]

    def _size_node(self, op: Any, args: tuple[Any, ...], value: Any) -> Node:
        node = self._add(op, args, {}, value)
        node.meta[LAYER] = True
        return node

    def _add(self, op: Any, args: Any, kwargs: Any, value: Any) -> Node:
        with self.graph.inserting_before(self.at):
            node = self.graph.call_function(op, tuple(args), dict(kwargs))
        node.meta = {key: self.at.meta[key] for key in ORIGINS if key in self.at.meta} | {"val": value}
        # Torch-TensorRT empties this as it converts.
        node.meta["nn_module_stack"] = dict(node.meta.get("nn_module_stack", {}))
        return node


def _is_carried(node: Node) -> bool:
    """Whether it only gives a value its former type back."""
    return (
        CONVERTS in node.meta and node.meta["val"].dtype in CARRIERS and node.target is aten._to_copy.default
    )


def _is_claimed(node: Node) -> bool:
    """By an earlier pass, for a converter of its own."""
    return any(key.startswith("trtquant_") for key in node.meta)


def _undone(step: Step, source: Any) -> Node | None:
    """What a carried value was made from, if this step would only convert it back."""
    if CONVERTS not in source.meta:
        return None
    if source.target is aten.complex.default:
        part: Node = source.args[step.op is aten.imag.default]
        return part
    carrier: Node = source.args[0]
    is_back = source.target is aten._to_copy.default and carrier.meta["val"].dtype == step.value.dtype
    return carrier if is_back else None
