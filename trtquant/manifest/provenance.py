"""Records the diffusers or transformers class of the source model, which ``as_module`` imitates."""

from dataclasses import dataclass
from typing import Any, Literal

from trtquant.core.errors import InputError, require


@dataclass(frozen=True)
class Origin:
    library: Literal["diffusers", "transformers"]
    name: str
    """The name of the model's class."""
    dtype: Literal["float16", "bfloat16", "float32"]
    config: dict[str, Any]
    generation: dict[str, Any] | None = None
    """A language model's ``generation_config``."""
    decodes: bool = False
    """Whether the engine is a VAE's ``decode``, and not the model's ``forward``."""


def model_class(name: str) -> Any:
    """Looks up a diffusers model class. The name comes from a file, so anything else is refused."""
    diffusers = require("diffusers", "A diffusion model", "diffusers")
    cls = getattr(diffusers, name, None)
    if not (isinstance(cls, type) and issubclass(cls, diffusers.ModelMixin)):
        raise InputError(
            f"diffusers {diffusers.__version__} has no model {name}. Install a version that has it."
        )
    return cls
