"""Gathers what says how a checkpoint is quantized: its configuration, quanto's map and ComfyUI's markers."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from trtquant import metadata
from trtquant.checkpoints import naming
from trtquant.checkpoints.entry import LEGACY_MARKER, Entry, split_key
from trtquant.errors import InputError
from trtquant.paths import expanded
from trtquant.readers import quanto
from trtquant.tensor_files import STEMS, Checkpoint

Given = str | Path | Mapping[str, Any] | None

_SIDE_FILES = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq", "quant_config.json": "awq"}
_OTHER_NAMES = {
    **dict.fromkeys(("bitsandbytes-4bit", "bitsandbytes-8bit"), "bitsandbytes"),
    **dict.fromkeys(("modelopt-fp4", "modelopt-fp8", "modelopt-mxfp8", "modelopt-mixed"), "modelopt"),
    **dict.fromkeys(("gptqmodel", "gptq-marlin"), "gptq"),
    "awq-marlin": "awq",
    "intel/auto-round": "auto-round",
    "sparseml": "compressed-tensors",
}
"""A method's earlier names, and vLLM's for its kernels, which repack the same files as they load them."""
MAP_FILES = ("quantization_map.json", "quanto_qmap.json")


@dataclass(frozen=True)
class Config:
    """A ``quantization_config``."""

    method: str
    data: Mapping[str, Any]
    place: str
    """Where it is from, for messages."""
    in_header: bool = False


@dataclass(frozen=True)
class Table:
    """Something for each layer, by its name in the file."""

    rows: Mapping[str, Any]
    place: str


@dataclass(frozen=True)
class Description:
    config: Config | None
    quanto_map: Table | None
    comfy_layers: Table | None
    legacy_markers: Mapping[str, int]
    """The size of each ``scaled_fp8`` tensor, by the prefix that it covers."""


def describe(checkpoint: Checkpoint, entries: Mapping[str, Entry], given: Given) -> Description:
    config, quanto_map, comfy_layers = None, None, None
    if given is not None:
        is_file = not isinstance(given, Mapping)
        data = dict(given) if isinstance(given, Mapping) else metadata.read(expanded(given))
        place = str(given) if is_file else "config="
        if data and all(isinstance(row, Mapping) and "activations" in row for row in data.values()):
            quanto_map = _table(data, place, entries)
        elif (config := _config(data, place, None)) is None:
            raise InputError(f"{place} is neither a quantization_config nor a quanto map. Give one of those.")
    config = (
        config
        or _in_header(checkpoint)
        or (config_in(checkpoint.directory) if _is_whole(checkpoint) else None)
    )
    if quanto_map is None and any(entry.has(*quanto.KEYS, "output_scale") for entry in entries.values()):
        quanto_map = _quanto_map(checkpoint, entries)
    if (text := checkpoint.header.get("_quantization_metadata")) is not None:
        place = f"the _quantization_metadata of {checkpoint.path}"
        layers = metadata.validated(_ComfyLayers, metadata.parse(text, place), place).layers
        comfy_layers = _table(layers, place, entries)
    markers = {key: t for key, t in checkpoint.tensors.items() if split_key(key)[1] == LEGACY_MARKER}
    legacy = {key.removesuffix(LEGACY_MARKER): marker.numel() for key, marker in markers.items()}
    return Description(config, quanto_map, comfy_layers, legacy)


def config_in(directory: Path) -> Config | None:
    """config.json comes first, but older tools wrote only a file of their own."""
    configs = []
    for name, method in {"config.json": None, **_SIDE_FILES}.items():
        if (path := directory / name).is_file():
            data = metadata.read(path)
            if method is None:
                inner = data.get("text_config")
                holders = (data, inner) if isinstance(inner, dict) else (data,)
                keys = ("quantization_config", "compression_config")
                data = next((holder[key] for holder in holders for key in keys if holder.get(key)), {})
            if data:
                configs.append(_config(data, str(path), method) or Config("", data, str(path)))
    if not configs:
        return None
    first = next((config for config in configs if config.method), configs[0])
    same = [config for config in configs if config.method == first.method]
    merged = {
        key: value for config in reversed(same) for key, value in config.data.items() if value is not None
    }
    return Config(first.method, merged, " or ".join(config.place for config in same))


class _ComfyLayers(metadata.Lenient):
    layers: dict[str, Any]


def _config(data: object, place: str, method: str | None) -> Config | None:
    if isinstance(data, Mapping) and "quantization_config" in data:
        data = data["quantization_config"]
    if isinstance(data, Mapping) and "quantization" in data and isinstance(data["quantization"], Mapping):
        data, method = data["quantization"], "modelopt"
    if not isinstance(data, Mapping):
        raise InputError(f"in {place}, the quantization_config is not a JSON object. Mend it.")
    signs = {"load_in_8bit": "bitsandbytes", "load_in_4bit": "bitsandbytes", "quant_algo": "modelopt"}
    named = data.get("quant_method") or method or next((signs[key] for key in signs if key in data), None)
    name = str(getattr(named, "value", named)).lower().replace("_", "-")
    return Config(_OTHER_NAMES.get(name, name), data, place) if named else None


def _in_header(checkpoint: Checkpoint) -> Config | None:
    if (text := checkpoint.header.get("quantization_config")) is None:
        return None
    place = f"the quantization_config in the header of {checkpoint.path}"
    config = _config(metadata.parse(text, place), place, None)
    return config and Config(config.method, config.data, place, in_header=True)


def _is_whole(checkpoint: Checkpoint) -> bool:
    """A configuration that merely lies beside some file may be for another."""
    return checkpoint.path.is_dir() or checkpoint.path.stem in STEMS


def _quanto_map(checkpoint: Checkpoint, entries: Mapping[str, Entry]) -> Table | None:
    if (text := checkpoint.header.get("quantization_map")) is not None:
        place = f"the quantization_map in the header of {checkpoint.path}"
        return _table(metadata.parse(text, place), place, entries)
    is_quanto = any(entry.has(*quanto.KEYS) for entry in entries.values())
    names = (f"{checkpoint.path.stem}_map.json", *(MAP_FILES if is_quanto or _is_whole(checkpoint) else ()))
    path = next(
        (checkpoint.directory / name for name in names if (checkpoint.directory / name).is_file()), None
    )
    return None if path is None else _table(metadata.read(path), str(path), entries)


def _table(rows: Mapping[str, Any], place: str, entries: Mapping[str, Entry]) -> Table:
    """Its names may have the file's prefix, or lack it."""
    prefix = next((prefix for prefix, _ in naming.votes_for_prefixes(rows, entries)), "")
    return Table({prefix + name: row for name, row in rows.items()}, place)
