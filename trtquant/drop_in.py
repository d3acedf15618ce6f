"""An engine as a module, for code that was written for the model that it came from."""

import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from trtquant.errors import InputError, blaming_input, refusing, require
from trtquant.families.diffusion import model_class
from trtquant.provenance import Origin
from trtquant.signature import Binding, Signature

Run = Callable[..., Any]
_REBUILD = "Install the version that the engine was built with, or build it again."
_REFUSED = {
    "Use the engine's set_lora.": ("load_lora_adapter", "add_adapter"),
    "Use the engine's save.": ("save_pretrained",),
    "Do that to the model, and build again.": (
        *("enable_freeu", "enable_cache", "set_attn_processor", "set_attention_backend"),
        "_load_ip_adapter_weights",
    ),
}


def module_for(run: Run, signature: Signature, device: torch.device) -> nn.Module:
    origin = signature.origin
    if origin is not None and origin.library == "diffusers":
        return _diffusers_model(run, signature, origin, device)
    config = None if origin is None else _transformers_config(origin)
    if signature.caches:
        from trtquant.generation.model import EngineForCausalLM

        return EngineForCausalLM(config, run, signature, device)
    module = _EngineModule()
    vars(module).update(_call=_Call(run, signature, device, {}), device=device)
    if origin is not None:
        vars(module).update(config=config, dtype=getattr(torch, origin.dtype))
    return module.eval()


class _EngineModule(nn.Module):
    _call: "_Call"

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(args, kwargs)


class _Call:
    """Pipelines pass a timestep in whatever type and shape their scheduler has, and spell out defaults."""

    def __init__(self, run: Run, signature: Signature, device: torch.device, defaults: Mapping[str, Any]):
        self.run, self.signature, self.device, self.defaults = run, signature, device, defaults
        bindings = {binding.name: binding for binding in signature.inputs}
        self.bindings = {path: bindings[name] for path, name in signature.paths.items()}
        self.built_with = {re.split(r"[\[.]", path)[0] for path in (*signature.paths, *signature.constants)}
        self.first_type = getattr(torch, signature.arguments[0].dtype)

    def __call__(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        signature = self.signature
        named = {name: x for name, x in signature.named(args, kwargs).items() if not self._is_idle(name, x)}
        takes_flag = signature.origin is not None and "return_dict" not in signature.constants
        wants_tuple = takes_flag and named.pop("return_dict", None) is False
        first = next(
            (x for x in pytree.tree_leaves(named) if isinstance(x, Tensor) and x.ndim), torch.ones(1)
        )

        def fitted(keys: Any, value: Any) -> Any:
            binding = self.bindings.get(keys[0].key + pytree.keystr(keys[1:]))
            return value if binding is None else self._fitted(value, binding, len(first))

        result = self.run(**pytree.tree_map_with_path(fitted, named))
        if isinstance(result, Mapping) and wants_tuple:
            result = tuple(value for value in result.values() if value is not None)

        def returned(x: Tensor) -> Tensor:
            """In the caller's type, if its input was cast from that."""
            was_cast = first.is_floating_point() and x.dtype == self.first_type
            return x.to(first.device, first.dtype if was_cast and x.is_floating_point() else x.dtype)

        return pytree.tree_map_only(Tensor, returned, result)

    def _is_idle(self, name: str, value: Any) -> bool:
        """Whether an argument that the engine lacks would change nothing."""
        if name in self.built_with:
            return False
        if name.endswith("attention_kwargs") and isinstance(value, Mapping) and value.keys() == {"scale"}:
            if value["scale"] != 1:
                raise InputError(f"{name} sets a LoRA scale. Give it to the engine's set_lora as strength=.")
            return True
        if name == "attention_mask" and isinstance(value, Tensor):
            return not value.is_floating_point() and bool(value.all())
        is_plain = isinstance(value, bool | int | float | str)
        return is_plain and name in self.defaults and value == self.defaults[name]

    def _fitted(self, value: Any, binding: Binding, batch: int) -> Any:
        if not isinstance(value, Tensor | int | float):
            return value
        x, dtype = torch.as_tensor(value, device=self.device), getattr(torch, binding.dtype)
        x = x.to(dtype) if dtype.is_floating_point or not x.is_floating_point() else x
        if binding.name == "timestep" and x.numel() == 1 and len(binding.max_shape) == 1:
            return x.reshape(1).expand(min(batch, binding.max_shape[0]))
        return x


def _transformers_config(origin: Origin) -> Any:
    transformers = require("transformers", "This engine's module", "huggingface")
    kind = origin.config.get("model_type")
    with blaming_input("transformers cannot read the engine's configuration", _REBUILD):
        is_known = kind in transformers.CONFIG_MAPPING  # Its get() does not load a class.
        cls = transformers.CONFIG_MAPPING[kind] if is_known else transformers.PreTrainedConfig
        return cls.from_dict(dict(origin.config))


def _diffusers_model(run: Run, signature: Signature, origin: Origin, device: torch.device) -> nn.Module:
    """Of the real class, with its modules but no tensors: pipelines ask for its methods and layers' sizes."""
    base = model_class(origin.name)
    with blaming_input("diffusers cannot read the engine's configuration", _REBUILD), torch.device("meta"):
        model: nn.Module = base.from_config(dict(origin.config))
    for module in model.modules():
        for table in (module._parameters, module._buffers):
            vars(module).update(dict.fromkeys(table))
            table.clear()
    # diffusers and accelerate take a model's device and type from its first parameter.
    nothing = torch.zeros(1, dtype=getattr(torch, origin.dtype), device=device)
    model.register_parameter("nothing", nn.Parameter(nothing, requires_grad=False))
    own = inspect.signature(model.forward)
    call = _Call(run, signature, device, {name: p.default for name, p in own.parameters.items()})

    def forward(*args: Any, **kwargs: Any) -> Any:
        return call(args, kwargs)

    vars(forward)["__signature__"] = own
    # On the object and not in a subclass, since from_pipe takes only the very class.
    vars(model).update(
        forward=forward,
        **dict.fromkeys(("fuse_qkv_projections", "unfuse_qkv_projections"), lambda: None),
        **{name: refusing(name, way_out) for way_out, names in _REFUSED.items() for name in names},
    )
    return model.eval()
