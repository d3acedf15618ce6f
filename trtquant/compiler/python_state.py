"""Refuses a model whose forward changes Python state that a later call depends on, such as a step counter.

An engine repeats the one call that export saw. Not every change matters: a cache that fills on the first call
does no harm. So a model that changes anything is traced again for two calls in a row, and the two are
compared.
"""

import hashlib
import numbers
import re
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg
from torch.utils import _pytree as pytree

from trtquant.backend.export import input_names
from trtquant.core.errors import InputError, summary
from trtquant.core.libraries import is_from
from trtquant.core.wording import some

State = dict[str, tuple[str, Tensor | None]]
"""For each attribute's path, its value as text, and the value itself if it is a tensor."""
_DEPTH = 4
_CASTS = (torch.ops.aten.to, torch.ops.aten.type_as, torch.ops.aten.contiguous)
_OF_EVERY_MODULE = vars(nn.Module()).keys() - {"training"}


@contextmanager
def watching(module: nn.Module) -> Iterator[list[str]]:
    """Yields a list that receives the attributes which the forward changes during an export.

    It looks from inside forward hooks, because export undoes most changes as it ends.
    """
    states: list[State] = []
    changed: list[str] = []
    known = {one: set(vars(one)) for one in module.modules()}

    # A strict export traces these hooks too. Dynamo has its own warning for side effects.
    def before(*_: object) -> None:
        if not torch.compiler.is_dynamo_compiling():
            states.append(_state(module))

    def after(*_: object) -> None:
        if not torch.compiler.is_dynamo_compiling():
            changed.extend(_differences(states.pop(), _state(module), by_identity=True))

    try:
        with (
            module.register_forward_pre_hook(before, prepend=True),
            module.register_forward_hook(after),
        ):
            yield changed
    finally:
        for one, names in known.items():  # Export leaves new attributes, with its fake tensors in them.
            for name in vars(one).keys() - names:
                del vars(one)[name]


def refuse_if_calls_differ(module: nn.Module, program: ExportedProgram, changed: list[str]) -> None:
    twice = _Twice(module)
    calls = [pytree.tree_map_only(Tensor, Tensor.detach, program.example_inputs) for _ in range(2)]
    try:
        with watching(twice), torch.no_grad():
            both = torch.export.export(twice, tuple(calls), strict=False)
    except Exception as error:  # The model's own code can raise anything.
        raise _refusal(changed, f"a second call cannot be traced ({summary(error, 1)})") from error
    if growing := _differences(*twice.states(), by_identity=False):
        raise _refusal(growing, "it does so on every call")
    results = _fingerprints(both)
    if results[: len(results) // 2] != results[len(results) // 2 :]:
        raise _refusal(changed, "its second call computes something else than its first")


class _Twice(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        states: list[State] = []
        self.model = model
        self.states: Callable[[], list[State]] = lambda: states  # Export would restore a plain list.

    def forward(self, *calls: Any) -> list[Any]:
        results = []
        for args, kwargs in calls:
            results.append(pytree.tree_leaves(self.model(*args, **kwargs)))
            self.states().append(_state(self.model))
        return results


def _refusal(names: list[str], cause: str) -> InputError:
    return InputError(
        f"the model's forward changes {some(names)}, and {cause}. An engine would always repeat the "
        "first call. Pass that state in as a tensor and return it, or keep it outside the model."
    )


def _state(model: nn.Module) -> State:
    """A snapshot of the model's Python attributes. Export tracks parameters and buffers by itself."""
    state: State = {}
    seen = set[int]()

    def visit(path: str, value: Any, depth: int) -> None:
        if isinstance(value, nn.Module | type | ModuleType | FunctionType):
            return
        if isinstance(value, dict):
            items = {f"[{key!r}]": item for key, item in value.items()}
        elif isinstance(value, list | tuple | set | deque):
            items = {f"[{place}]": item for place, item in enumerate(value)}
        elif hasattr(value, "__dict__") and not isinstance(value, Tensor | torch.SymInt):
            items = {f".{name}": item for name, item in vars(value).items()}
        else:
            state[path] = _as_text(value), value if isinstance(value, Tensor) else None
            return
        if depth and id(value) not in seen:
            seen.add(id(value))
            for key, item in items.items():
                visit(path + key, item, depth - 1)

    for path, module in model.named_modules():
        is_quantizer = is_from(module, "modelopt", "TensorQuantizer")  # It only keeps records.
        for name in () if is_quantizer else vars(module).keys() - _OF_EVERY_MODULE:
            visit(f"{path}.{name}".lstrip("."), vars(module)[name], _DEPTH)
    for kind in {type(module) for module in model.modules()}:
        for name, value in vars(kind).items():
            if isinstance(value, numbers.Number | list):
                visit(f"{kind.__name__}.{name}", value, _DEPTH)
    return state


def _as_text(value: Any) -> str:
    """A tensor is represented by its shape alone, since the graph shows what its values do."""
    if isinstance(value, Tensor):
        return str(value.shape)
    if isinstance(value, np.ndarray):
        return hashlib.sha256(value.tobytes()).hexdigest()
    return re.sub(" at 0x[0-9a-f]+", "", repr(value))


def _differences(before: State, after: State, *, by_identity: bool) -> list[str]:
    """The attributes that changed. With ``by_identity``, a tensor that was replaced counts too."""

    def is_changed(path: str) -> bool:
        (was, old), (now, new) = (state.get(path, (None, None)) for state in (before, after))
        return was != now or (by_identity and old is not new)

    return sorted(filter(is_changed, before.keys() | after.keys()))


def _fingerprints(both: ExportedProgram) -> list[Any]:
    """A hash of the expression behind each result of the two calls, with inputs numbered per call."""
    inputs = {node.name: node for node in both.graph.find_nodes(op="placeholder")}
    fed = [inputs[name] for name in input_names(both)]
    constants = both.graph_signature.inputs_to_lifted_tensor_constants
    results = both.graph.output_node().args[0][-len(both.graph_signature.user_outputs) :]
    found: list[Any] = []
    for call in range(2):
        own = fed[call * len(fed) // 2 : (call + 1) * len(fed) // 2]
        prints: dict[Node, str] = {node: f"input {place}" for place, node in enumerate(own)}
        for node in both.graph.nodes:
            if _is_idle_cast(node):  # Export has the next call read its result in place of its operand.
                prints[node] = prints[node.all_input_nodes[0]]
                continue
            what = node.target
            if node.name in constants and "lifted_tensor" in node.name:  # Each call makes its own literals.
                what = both.constants[constants[node.name]].tolist()
            elif node.op == "get_attr":
                what = _outline(both.graph_module.get_submodule(node.target))
            text = repr((what, map_arg((node.args, node.kwargs), prints.__getitem__)))
            prints.setdefault(node, hashlib.sha256(text.encode()).hexdigest())
        half = results[call * len(results) // 2 : (call + 1) * len(results) // 2]
        found += [prints.get(result, result) for result in half]
    return found


def _is_idle_cast(node: Node) -> bool:
    if getattr(node.target, "overloadpacket", None) not in _CASTS:
        return False
    before, after = node.all_input_nodes[0].meta["val"], node.meta["val"]
    return (before.dtype, before.device) == (after.dtype, after.device)


def _outline(block: Any) -> list[Any]:
    """The ops of an autocast or no_grad block, without its nodes' names."""
    assert isinstance(block, GraphModule)
    places = {node: place for place, node in enumerate(block.graph.nodes)}
    calls = (node for node in places if node.op in ("call_function", "output"))
    return [(node.target, map_arg((node.args, node.kwargs), places.__getitem__)) for node in calls]
