"""The key of a block's plans in the cache: a digest of everything that decides what a plan computes.

It holds the graph's ops, constants, dtypes and shapes, but no name of a class, a node or a device.
"""

import enum
import functools
import hashlib
import inspect
import operator
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import sympy
import torch
from torch import Tensor
from torch._ops import OpOverload, OpOverloadPacket
from torch.fx import GraphModule, Node

from trtquant.backend.symbols import NUMBERS
from trtquant.backend.torch_trt import FLAVOUR, IS_RTX, VERSION, torch_tensorrt
from trtquant.blocks.graph import expression_of, value_of
from trtquant.core.target import Target
from trtquant.core.version import __version__
from trtquant.formats.packing import as_bytes

_KNOWN_MODULES = ("torch", "builtins", "math", "operator", "_operator")
_KNOWN_NAMESPACES = ("aten", "prims", "trtquant")
_LITERALS = (bool, int, float, complex, str, type(None), type(...), enum.Enum)
_TORCH_LITERALS = (torch.dtype, torch.layout, torch.memory_format)


class Opaque(Exception):
    """Dynamo's graph calls a function whose code it does not show. The exported graph will."""


def plan_key(module: GraphModule, target: Target, *settings: object, is_exported: bool = False) -> str:
    # Standard TensorRT tunes a plan for one model of GPU, and its plans differ between operating systems.
    machine = None if IS_RTX else (torch.cuda.get_device_name(), sys.platform)
    versions = FLAVOUR, VERSION, torch.__version__, torch_tensorrt.__version__, _own_code()
    lines = _Description(is_exported).of(module)
    text = "\n".join([repr((target, machine, versions, torch.get_default_dtype(), settings)), *lines])
    return hashlib.sha256(text.encode()).hexdigest()


@functools.cache
def _own_code() -> str:
    """A digest of trtquant's source, since an install from git does not change the version number."""
    root, digest = Path(__file__).parents[1], hashlib.sha256(__version__.encode())
    folders = sorted(path for path in root.iterdir() if path.is_dir())  # One of them may be a link.
    for file in (file for folder in folders for file in sorted(folder.rglob("*.py"), key=Path.as_posix)):
        digest.update(file.read_text("utf-8").encode())
    return digest.hexdigest()


class _Description:
    def __init__(self, is_exported: bool) -> None:
        self._is_exported = is_exported
        self._nodes: dict[Node, int] = {}
        self._symbols: dict[Any, Any] = {}

    def of(self, module: GraphModule) -> Iterator[str]:
        """One line for each node. Dynamo also passes integers that nothing reads, such as strides."""
        nodes = [node for node in module.graph.nodes if node.users or node.op != "placeholder"]
        # The tensors come first, because where Dynamo puts an integer among them means nothing.
        nodes.sort(key=lambda node: (node.op != "placeholder", node.op == "placeholder" and _is_number(node)))
        for node in nodes:
            self._nodes[node] = len(self._nodes)
            call = self._target(module, node), self._plain(node.args), self._plain(dict(node.kwargs))
            yield repr((node.op, *call, self._outline(value_of(node))))

    def _target(self, module: GraphModule, node: Node) -> object:
        if node.op in ("placeholder", "output"):
            return None
        if node.op == "call_method":
            return self._function(getattr(Tensor, str(node.target), len)), node.target
        if node.op == "call_function":
            return self._function(node.target)
        held = operator.attrgetter(str(node.target))(module)
        if isinstance(held, Tensor):
            return hashlib.sha256(as_bytes(held.cpu()).numpy().data).hexdigest(), held.dtype, held.shape
        return list(self.of(held)) if isinstance(held, GraphModule) else self._unknown(held)

    def _function(self, function: Any) -> str:
        if isinstance(function, OpOverload | OpOverloadPacket):
            name = str(function)
            return name if name.partition(".")[0] in _KNOWN_NAMESPACES else self._unknown(function)
        # A wrapper copies the names of the function that it replaces, but not its globals.
        home = function.__globals__.get("__name__") if inspect.isfunction(function) else None
        home = home or getattr(getattr(function, "__objclass__", function), "__module__", None)
        if not inspect.isroutine(function) or str(home).partition(".")[0] not in _KNOWN_MODULES:
            return self._unknown(function)
        return f"{home}.{function.__module__ if inspect.isfunction(function) else ''}.{function.__name__}"

    def _unknown(self, value: object) -> str:
        if not self._is_exported:
            raise Opaque
        return repr(value)

    def _plain(self, value: Any) -> object:
        if isinstance(value, Node):
            return f"%{self._nodes[value]}"
        if isinstance(value, list | tuple):
            return [self._plain(item) for item in value], isinstance(value, list)
        if isinstance(value, dict):
            return {key: self._plain(item) for key, item in value.items()}
        if isinstance(value, slice):
            return "slice", self._plain((value.start, value.stop, value.step))
        if isinstance(value, torch.device):
            return "device"
        return (value,) if isinstance(value, _LITERALS + _TORCH_LITERALS) else self._unknown(value)

    def _outline(self, value: Any) -> object:
        if isinstance(value, Tensor):
            return value.dtype, self._outline(tuple(value.shape))
        if isinstance(value, list | tuple):
            return [self._outline(item) for item in value]
        if not isinstance(value, (int, *NUMBERS)):
            return None
        expression = sympy.sympify(expression_of(value))
        for symbol in sorted(expression.free_symbols - self._symbols.keys(), key=str):
            self._symbols[symbol] = sympy.Symbol(f"n{len(self._symbols)}", **symbol.assumptions0)
        return str(expression.xreplace(self._symbols))


def _is_number(node: Node) -> bool:
    return isinstance(value_of(node), NUMBERS)
