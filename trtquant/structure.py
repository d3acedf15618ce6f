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

from trtquant.errors import InputError


@dataclass(frozen=True)
class Output:
    """Stands where a tensor will be."""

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
            f"the model returns a {kind.__name__}, which an engine cannot. "
            "Return tensors, in tuples, lists, dicts or dataclasses."
        )
    if not all(isinstance(key, str | int) for key in fields):
        raise InputError("the model returns a dict whose keys are not text or integers. Change the keys.")
    node: dict[str, Any] = {"dict": [[key, describe(item)] for key, item in fields.items()]}
    return node | {"class": f"{kind.__module__}:{kind.__qualname__}"} if _is_record(kind) else node


def restore(node: Mapping[str, Any], outputs: Mapping[str, Any]) -> Any:
    """A file never makes us import a module: a record whose class is not loaded comes back as a dict."""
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
    """The reverse of ``restore``: the outputs in a result, by name. One that it lacks is left out."""
    if "output" in node:
        return {node["output"]: result} if hasattr(result, "shape") else {}
    if "dict" in node:
        fields = result if isinstance(result, Mapping) else None
        pairs = [
            (item, getattr(result, str(key), None) if fields is None else fields.get(key))
            for key, item in node["dict"]
        ]
    else:
        items = node.get("tuple", node.get("list", ()))
        pairs = list(zip(items, result, strict=False)) if isinstance(result, tuple | list) else []
    return {name: tensor for item, part in pairs for name, tensor in pick(item, part).items()}


def keys(node: Mapping[str, Any], key: str = "") -> Iterator[tuple[str, str]]:
    """Each output's name, and the key that it stands directly under, if any."""
    if "output" in node:
        yield node["output"], key
    for name, item in node.get("dict", ()):
        yield from keys(item, str(name))
    for item in node.get("tuple", node.get("list", ())):
        yield from keys(item)


def _is_record(kind: type) -> bool:
    return dataclasses.is_dataclass(kind) or (issubclass(kind, tuple) and hasattr(kind, "_fields"))
