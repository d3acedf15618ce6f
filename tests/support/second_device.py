"""A PyTorch device that is not the CPU, for finding tensors that are left on the wrong one.

Its tensors are plain ``torch.Tensor`` objects in host memory, and CPU kernels compute with them. As on CUDA,
an op raises if it mixes them with CPU tensors, and ``.numpy()`` raises. ``data_ptr()`` is a real address.

``register()`` cannot be undone, and makes this device the process's accelerator, so call it only in a child
process.
"""

import functools
import types

import torch
from torch.utils import _pytree as pytree
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

NAME = "second"
ALIGNMENT = 512  # That of CUDA's caching allocator.

aten = torch.ops.aten
_CPU_KERNELS = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
# Their CPU kernels only describe memory, so they serve as they are.
_VIEWS = (
    aten.as_strided.default,
    aten.view.default,
    aten._reshape_alias.default,
    aten.unfold.default,
    aten.view_as_real.default,
    aten.view_as_complex.default,
    aten.set_.source_Storage,
    aten.set_.source_Storage_storage_offset,
    aten.set_.source_Tensor,
    aten.is_set_to.default,
)
# Their second argument is a list of indices, which CUDA also takes from the CPU.
_INDEXING = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_)
_libraries = []


@functools.cache
def register() -> torch.device:
    """The device. ``torch.get_device_module`` gives a module for it, to which a test may add names."""
    module = types.ModuleType(f"torch.{NAME}")
    vars(module).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        device_count=lambda: 1,
        current_device=lambda: 0,
        synchronize=lambda device=None: None,
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        # Random numbers come from the CPU's generator.
        manual_seed_all=lambda seed: None,
        get_rng_state=lambda device=None: torch.get_rng_state(),
        set_rng_state=lambda state, device=None: torch.set_rng_state(state),
        _is_in_bad_fork=lambda: False,
    )
    _setup_privateuseone_for_python_backend(NAME, module)

    kernels = {
        aten.empty.memory_format: functools.partial(_allocate, aten.empty.memory_format),
        aten.empty_strided.default: functools.partial(_allocate, aten.empty_strided.default),
        aten.resize_.default: _resize,
        aten._copy_from.default: _copy,
        aten.record_stream.default: lambda tensor, stream: None,
        aten.convolution_overrideable.default: functools.partial(_compute, aten.convolution.default),
        aten.native_layer_norm.default: functools.partial(_compute, aten.native_layer_norm.default),
        aten.native_group_norm.default: functools.partial(_compute, aten.native_group_norm.default),
        **{op: functools.partial(op.redispatch, _CPU_KERNELS) for op in _VIEWS},
    }
    _libraries.extend([torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")])
    for op, kernel in kernels.items():
        _libraries[0].impl(op, kernel, "PrivateUse1")
    for key in ("PrivateUse1", "AutogradPrivateUse1"):  # Lets ``Module.to`` keep each parameter's object.
        _libraries[0].impl(
            "_has_compatible_shallow_copy_type", lambda a, b: not (a.is_meta or b.is_meta), key
        )
    _libraries[1].fallback(_compute, "PrivateUse1")

    # ``copy.deepcopy`` clones storages, which takes an allocator, and Python cannot register one.
    clone = torch.UntypedStorage.clone
    torch.UntypedStorage.clone = lambda storage: (
        _alias(clone(_alias(storage, "cpu")), NAME) if storage.device.type == NAME else clone(storage)
    )
    return torch.device(NAME, 0)


def _is_here(value) -> bool:
    return isinstance(value, torch.Tensor) and value.device.type == NAME


def _alias(storage, device_type):
    """The same memory as a storage of another device."""
    device = torch.device(NAME, 0) if device_type == NAME else torch.device(device_type)
    alias = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), device, storage.nbytes())
    alias.owner = storage
    return alias


def _place(tensor, storage, like):
    return aten.set_.source_Storage_storage_offset.redispatch(
        _CPU_KERNELS, tensor, storage, like.storage_offset(), like.shape, like.stride()
    )


def _on_cpu(tensor):
    if not _is_here(tensor):
        return tensor
    if tensor.untyped_storage().nbytes() == 0:  # An ``out=`` argument, which the kernel may resize.
        return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    empty = torch.empty(0, dtype=tensor.dtype, device="cpu")
    return _place(empty, _alias(tensor.untyped_storage(), "cpu"), tensor)


def _allocate(op, *args, **kwargs):
    layout = op(*args, **{**kwargs, "device": "meta", "pin_memory": None})
    size = layout.untyped_storage().nbytes()
    # Not zeros, so that reading memory that nothing wrote shows.
    memory = torch.full((size + ALIGNMENT,), 0xFF, dtype=torch.uint8, device="cpu")
    address = memory.data_ptr() + -memory.data_ptr() % ALIGNMENT if size else 0
    storage = torch._C._construct_storage_from_data_pointer(address, torch.device(NAME, 0), size)
    storage.owner = memory
    return _place(torch._C._acc.create_empty_tensor((0,), layout.dtype), storage, layout)


def _from_cpu(tensor):
    result = torch.empty_like(tensor, device=NAME)
    _on_cpu(result).copy_(tensor)
    return result


def _resize(tensor, size, memory_format=None):
    if tuple(size) != tensor.shape:
        resized = torch.empty(size, dtype=tensor.dtype, device=NAME, memory_format=memory_format)
        kept = min(tensor.numel(), resized.numel())
        resized.as_strided((kept,), (1,)).copy_(tensor.as_strided((kept,), (1,)))
        tensor.set_(resized)
    return tensor


def _copy(source, destination, non_blocking=False):
    _on_cpu(destination).copy_(_on_cpu(source))
    return destination


def _refuse_cpu_tensors(op, args, kwargs):
    written = _written(op, args, kwargs)
    checked = (args[0], args[2:]) if op.overloadpacket in _INDEXING else args
    for value in pytree.tree_leaves((checked, kwargs)):
        if isinstance(value, torch.Tensor) and not _is_here(value):
            indexed = op.overloadpacket in _INDEXING and value is args[0]
            if value.dim() > 0 or indexed or any(value is tensor for tensor in written):
                raise RuntimeError(
                    f"Expected all tensors to be on the same device, but {op} found at least two devices, "
                    f"{NAME}:0 and {value.device} (shape {tuple(value.shape)}, {value.dtype})"
                )


def _written(op, args, kwargs):
    names = [argument.name for argument in op._schema.arguments]
    given = {**dict(zip(names, args, strict=False)), **kwargs}
    return pytree.tree_leaves(
        [given[each.name] for each in op._schema.arguments if each.is_write and each.name in given]
    )


def _compute(op, *args, **kwargs):
    _refuse_cpu_tensors(op, args, kwargs)
    pairs = {}

    def to_cpu(value):
        if isinstance(value, torch.device) and value.type == NAME:
            return torch.device("cpu")
        if not _is_here(value):
            return value
        alias = _on_cpu(value)
        pairs[id(alias)] = (alias, value)
        return alias

    def back(result):
        if id(result) not in pairs:
            return _from_cpu(result)
        tensor = pairs[id(result)][1]
        if result.data_ptr() != tensor.data_ptr() or result.shape != tensor.shape:
            tensor.set_(_from_cpu(result))
        return tensor

    cpu_args, cpu_kwargs = pytree.tree_map(to_cpu, (args, kwargs))
    # A number that PyTorch wrapped as a tensor arrives as a number again, and needs another overload.
    typed = zip(op._schema.arguments, args, strict=False)
    if any(str(each.type) == "Tensor" and isinstance(value, int | float) for each, value in typed):
        op = op.overloadpacket
    return pytree.tree_map_only(torch.Tensor, back, op(*cpu_args, **cpu_kwargs))
