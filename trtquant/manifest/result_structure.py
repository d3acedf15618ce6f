"""The structure of a model's result as JSON, so that a saved engine returns what the model returns.

A node is ``{"output": name}``, ``{"value": constant}``, ``{"tuple": [nodes]}``, ``{"list": [nodes]}`` or
``{"dict": [[key, node], ...]}``. A dict node that stands for a dataclass or a named tuple also has
``"class"``, as ``module:name``.
"""

import dataclasses
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from trtquant.core.errors import InputError


@dataclass(frozen=True)
class Output:
    """A placeholder for the engine output of this name."""

    name: str


def describe(result: Any) -> dict[str, Any]:
    kind = type(result)
    if isinstance(result, Output):
        return {"output": result.name}
    if isinstance(result, bool | int | float | str | None):
        return {"value": result}
    if isinstance(result, Mapping):
        fields = dict(result)
    elif dataclasses.is_dataclass(result):
        fields = {field.name: getattr(result, field.name) for field in dataclasses.fields(result)}
    elif isinstance(result, tuple) and hasattr(result, "_fields"):
        fields = dict(zip(result._fields, result, strict=True))
    elif isinstance(result, tuple | list):
        return {"tuple" if isinstance(result, tuple) else "list": [describe(item) for item in result]}
    else:
        raise InputError(
            f"the model returns a {kind.__name__}, which an engine cannot return. "
            "Return tensors, alone or in tuples, lists, dicts or dataclasses."
        )
    if not all(isinstance(key, str | int) for key in fields):
        raise InputError("the model returns a dict whose keys are not text or integers. Change the keys.")
    node: dict[str, Any] = {"dict": [[key, describe(item)] for key, item in fields.items()]}
    return node | {"class": f"{kind.__module__}:{kind.__qualname__}"} if _is_record(kind) else node


def restore(node: Mapping[str, Any], outputs: Mapping[str, Any]) -> Any:
    """Rebuilds the model's result from the engine's outputs.

    A file must not be able to trigger an import. So a dataclass or named tuple whose module is not imported
    yet is returned as a dict.
    """
    if "output" in node:
        return outputs[node["output"]]
    if "value" in node:
        return node["value"]
    if "tuple" in node:
        return tuple(restore(item, outputs) for item in node["tuple"])
    if "list" in node:
        return [restore(item, outputs) for item in node["list"]]
    fields = {key: restore(item, outputs) for key, item in node["dict"]}
    module, _, name = node.get("class", "").partition(":")
    kind = vars(sys.modules[module]).get(name) if module in sys.modules else None
    return kind(**fields) if isinstance(kind, type) and _is_record(kind) else fields


def pick(node: Mapping[str, Any], result: Any) -> dict[str, Any]:
    """The reverse of ``restore``: extracts a result's output tensors by name, skipping missing ones."""
    if "output" in node:
        return {node["output"]: result} if hasattr(result, "shape") else {}
    if "dict" in node:
        pairs = [(item, _field(result, key)) for key, item in node["dict"]]
    else:
        items = node.get("tuple", node.get("list", ()))
        pairs = list(zip(items, result, strict=False)) if isinstance(result, tuple | list) else []
    return {name: tensor for item, part in pairs for name, tensor in pick(item, part).items()}


def keys(node: Mapping[str, Any], key: str = "") -> Iterator[tuple[str, str]]:
    """Yields each output's name with the dict key that directly holds it, or with "" if there is none."""
    if "output" in node:
        yield node["output"], key
    for name, item in node.get("dict", ()):
        yield from keys(item, str(name))
    for item in node.get("tuple", node.get("list", ())):
        yield from keys(item)


def _field(result: Any, key: str | int) -> Any:
    return result.get(key) if isinstance(result, Mapping) else getattr(result, str(key), None)


def _is_record(kind: type) -> bool:
    return dataclasses.is_dataclass(kind) or (issubclass(kind, tuple) and hasattr(kind, "_fields"))
