"""``trtquant triton``: writes an engine into a Triton model repository, with its config.pbtxt."""

import re
from pathlib import Path

from trtquant.core import atomic_write, shell_commands
from trtquant.core.errors import InputError
from trtquant.core.mapped_files import Buffer
from trtquant.manifest.engine_json import Manifest
from trtquant.manifest.signature import Binding, Signature

CONFIG, PLAN = "config.pbtxt", "1/model.plan"
_HEADER = "# Written by trtquant, which replaces this file. To keep your edits, remove this line."
_TYPES = {"float32": "FP32", "float16": "FP16", "bfloat16": "BF16"}
_TYPES |= {name: name.upper() for name in ("int64", "int32", "int8", "uint8", "bool")}


def write(repository: Path, name: str, manifest: Manifest, plan: Buffer, *, batching: bool) -> int:
    """Returns ``max_batch_size``. Other models, and other versions of this one, are left untouched."""
    _check_servable(manifest, [f"--output={repository}", f"--name={name}", *["--batching"] * batching])
    if not re.fullmatch(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}", name):
        raise InputError(
            f"{name!r} cannot name a model in Triton's paths and URLs. Give --name up to 128 ASCII letters, "
            "digits, dots, dashes and underscores."
        )
    batch = _batch_limit(manifest.signature) if batching else 0
    text = _config(name, manifest.signature, batch)
    config, file = (atomic_write.destination(repository / name / part) for part in (CONFIG, PLAN))
    if (config.exists() or file.exists()) and not _was_written_by_trtquant(config):
        raise InputError(f"{config.parent} holds a model that trtquant did not write. Give another --name.")
    # Both files are written completely before either replaces an earlier one.
    with atomic_write.writing(file) as plan_file, atomic_write.writing(config) as config_file:
        plan_file.write(plan)
        plan_file.flush()
        config_file.write(text.encode())
    return batch


def _batch_limit(signature: Signature) -> int:
    """The largest batch. Triton batches only if every tensor's first axis has the same range, from 1."""
    inputs = {(*b.min_shape[:1], *b.max_shape[:1]) for b in signature.inputs}
    outputs = {(*b.min_shape[:1], *b.max_shape[:1]) for b in signature.outputs}
    limit = max(max(bounds, default=0) for bounds in inputs)
    # A range of 1..2 is exported as 1..3, and the outputs keep that bound.
    if not (limit > 1 and inputs == {(1, limit)} and outputs <= {(1, limit), (1, max(limit, 3))}):
        raise InputError(
            "Triton batches requests only if the first axis of every input and output has the same range, "
            "starting at 1. Build the engine that way, or leave out --batching."
        )
    return limit


def _check_servable(manifest: Manifest, flags: list[str]) -> None:
    if manifest.signature.caches:
        raise InputError("Triton's TensorRT backend cannot keep a KV cache. Build without --kv-cache.")
    if manifest.signature.lora is not None:
        raise InputError("every Triton request would have to carry the adapters. Build without --lora-rank.")
    # For a known model family the guards only tie sizes of inputs together, which any valid request meets.
    if (guards := manifest.signature.guards) and not manifest.signature.sizes:
        raise InputError(
            f"this engine is correct only for sizes at which {guards[0]}, and Triton would take others too. "
            "Build it with fixed sizes, or with a range in which that always holds."
        )
    if manifest.tensorrt.flavour != "standard":
        program = shell_commands.program_in("standard")
        again = shell_commands.command([program, "triton", shell_commands.NEW_ENGINE, *flags])
        rebuild = shell_commands.in_new_environment("standard", manifest.arguments, None)
        raise InputError(
            "this plan was built by TensorRT-RTX, and Triton loads only plans of standard TensorRT. Copy the "
            "model and trtquant's source to the machine that will serve it, and run: "
            f"{shell_commands.in_turn(rebuild, again)}"
        )


def _was_written_by_trtquant(config: Path) -> bool:
    try:
        with config.open("rb") as file:
            return file.read(len(_HEADER)) == _HEADER.encode()
    except OSError:
        return False


def _config(name: str, signature: Signature, batch: int) -> str:
    lines = [_HEADER, f"name: {_quoted(name)}", 'platform: "tensorrt_plan"', f"max_batch_size: {batch}"]
    for role, bindings in (("input", signature.inputs), ("output", signature.outputs)):
        lines += [f"{role} {{ {_tensor(binding, is_batched=batch > 0)} }}" for binding in bindings]
    lines += ["dynamic_batching { }"] if batch else []
    return "\n".join([*lines, "instance_group { count: 1 kind: KIND_GPU }", ""])


def _tensor(binding: Binding, *, is_batched: bool) -> str:
    if not binding.max_shape or binding.dtype not in _TYPES or not binding.name or "\0" in binding.name:
        raise InputError(
            f"Triton cannot take the tensor {binding.name!r}, a {binding.describe()} of {binding.dtype}. "
            "It needs a name, at least one axis and a dtype that Triton has. Change it, and build again."
        )
    ends = list(zip(binding.min_shape, binding.max_shape, strict=True))[is_batched:]
    dims = [low if low == high else -1 for low, high in ends]
    shape = f"dims: {dims}" if dims else "dims: [1] reshape { shape: [] }"
    return f"name: {_quoted(binding.name)} data_type: TYPE_{_TYPES[binding.dtype]} {shape}"


def _quoted(text: str) -> str:
    """A string in protobuf's text format, with every unusual character escaped as octal bytes."""
    escaped = re.sub(rb"[^\w.-]", lambda found: b"\\%03o" % found[0][0], text.encode(errors="replace"))
    return f'"{escaped.decode()}"'
