"""Rewrites each PyTorch op in a graph as calls that are one TensorRT layer each, or marks it as refused.

Torch-TensorRT's converters accept many calls that they then compute wrongly. After this pass they see only
the calls that the rules in rules/ emit. An op that cannot be rewritten is marked with the reason, and no
converter takes a marked node.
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
from trtquant.converters.passes.emulated_types import CARRIERS
from trtquant.converters.passes.recording import Step
from trtquant.converters.passes.rules.registry import Unsupported
from trtquant.converters.passes.sizes import Sizes
from trtquant.converters.passes.templates import Templates

_ASSERTIONS = (
    *(aten._assert_scalar, aten._assert_tensor_metadata, aten._assert_async, aten._functional_assert_async),
    *(aten.sym_constrain_range, aten.sym_constrain_range_for_size),
)
_CASTABLE = (torch.int8, torch.uint8, torch.int32)


def legalize(editor: Editor, settings: Any) -> dict[Node, Node]:
    """Returns a map from each original node to the node that now computes its value.

    The original nodes stay in the graph, for the caller to remove.
    """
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
            if getattr(node.target, "overloadpacket", None) in _ASSERTIONS and not node.users:
                self.graph.erase_node(node)
            else:
                self.at = node
                self._visit(node)
        results = {old: new for old, new in self.new.items() if isinstance(new, Node) and old.op != "output"}
        return {old: new.args[0] if _restores_dtype(new) else new for old, new in results.items()}  # type: ignore[misc]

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
            # Torch-TensorRT's constant folder will run it in PyTorch, in its original dtypes.
            self.constants.add(node)
            self.new[node] = node
        elif not is_ordinary or value is None or _is_claimed(node) or is_users_own(node, self.settings):
            self._keep(node)
        else:
            try:
                self.new[node] = self._spliced(node)
            except Unsupported as error:
                self._keep(node, str(error))

    def _number(self, node: Node, value: Any) -> None:
        """Handles a node whose value is a Python number.

        Rules use the number's symbolic expression and not its node. So the node matters only if a refused op
        uses it.
        """
        if node.target is aten._local_scalar_dense.default:
            (source,) = node.all_input_nodes
            self.items[value.node.expr] = source
            if source in self.constants and isinstance(value, torch.SymInt):
                self.sizes.fix(value.node.expr, int(self.editor.value(source)))
        self._keep(node, "TensorRT cannot compute a Python number. Keep the value in a tensor")

    def _keep(self, node: Node, refusal: str = "") -> None:
        """Leaves the node in the graph, and connects it to the rewritten versions of its inputs."""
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
        """Records the node's shape if it is where a dynamic size first appears."""
        if (
            node.op == "placeholder"
            or node.meta.get("unbacked_bindings")
            or node.target is aten.nonzero.default
        ):
            self.sizes.learn(node)

    def _spliced(self, node: Node) -> Any:
        """Inserts the steps that replace the node, and returns the new node or nodes for its result."""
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
        """Adds a step to the graph, or reuses an equal step that was added before.

        Ops share their intermediate steps, such as the preparation of an attention mask. They never share a
        result, because the self-check needs a separate tensor for each op.
        """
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
        # Each node needs its own dict, because Torch-TensorRT empties it during conversion.
        node.meta["nn_module_stack"] = dict(node.meta.get("nn_module_stack", {}))
        return node


def _restores_dtype(node: Node) -> bool:
    """Whether the node only casts a value from its carrier dtype back to the emulated dtype."""
    return (
        CONVERTS in node.meta and node.meta["val"].dtype in CARRIERS and node.target is aten._to_copy.default
    )


def _is_claimed(node: Node) -> bool:
    """Whether an earlier pass has marked the node for one of trtquant's own converters."""
    return any(key.startswith("trtquant_") for key in node.meta)


def _undone(step: Step, source: Any) -> Node | None:
    """If the step would only undo the conversion ``source``, returns the value from before it."""
    if CONVERTS not in source.meta:
        return None
    if source.target is aten.complex.default:
        part: Node = source.args[step.op is aten.imag.default]
        return part
    carrier: Node = source.args[0]
    is_back = source.target is aten._to_copy.default and carrier.meta["val"].dtype == step.value.dtype
    return carrier if is_back else None
