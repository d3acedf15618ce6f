"""What an engine is built for: a GPU architecture, and whether size or speed matters more on it."""

import re
from dataclasses import dataclass
from typing import Literal

from trtquant.core.errors import InputError

Prefer = Literal["size", "speed"]
FusedFormat = Literal["int8", "fp8", "int4", "nvfp4"]
InputFormat = Literal["fp8", "int8", "nvfp4"]
EmbeddingFormat = Literal["int8", "int4"]
_GPU_NAMES = {
    75: r"t4|rtx20[678]0|titanrtx",
    80: r"a100|a800|a30",
    86: r"a10g?|a40|rtx30[5-9]0|(rtx)?a[2456][05]00",
    89: r"l4|l20|l40s?|rtx40[5-9]0|rtx[2456][05]00ada(generation)?|ada",
    90: r"h100|h800|h20|g?h200|hopper",
    100: r"b100|g?b200",
    103: r"g?b300",
    120: r"rtx50[5-9]0|rtxpro[2456][05]00(blackwell)?",
    121: r"gb10|dgxspark",
}
_KNOWN = ", ".join(f"sm{sm}" for sm in _GPU_NAMES)
_VARIANT = r"(ti|super|laptop|gpu|pcie|sxm\d?|nvl|hbm3e?|\d\d\d?gb)*"


@dataclass(frozen=True)
class Target:
    sm: int
    """The compute capability, such as 120 for 12.0."""
    prefer: Prefer | None = None
    """None if the user did not say. A layer then keeps what it was prepared with, and otherwise size."""

    def __str__(self) -> str:
        return f"sm{self.sm}"

    def inheriting(self, earlier: "Target | None") -> "Target":
        """The target for a layer that was prepared for ``earlier``, whose ``prefer`` is the default."""
        return Target(self.sm, self.prefer or (earlier.prefer if earlier else None))

    @property
    def is_present(self) -> bool:
        """Whether this machine's GPU has this architecture."""
        return Target.present() == Target(self.sm)

    @property
    def has_int4(self) -> bool:
        return self.sm >= 80

    @property
    def has_fp8(self) -> bool:
        return self.sm >= 89

    @property
    def has_fp4(self) -> bool:
        return self.sm >= 100

    @property
    def is_datacenter_only(self) -> bool:
        """Whether only standard TensorRT supports this GPU, and TensorRT-RTX does not."""
        return 90 <= self.sm < 120

    @classmethod
    def parse(cls, text: str) -> "Target":
        """Reads "sm120", "sm_120", "12.0", "rtx5090" or a name as nvidia-smi prints it."""
        key = re.sub(r"nvidia|geforce|tesla|[\s_.-]", "", str(text).lower())
        for sm, names in _GPU_NAMES.items():
            if re.fullmatch(rf"(sm)?{sm}a?|({names}){_VARIANT}", key):
                return cls(sm)
        raise InputError(
            f"unknown target {text!r}. Use one of {_KNOWN}, or a GPU's name such as rtx5090, h100 or b200."
        )

    @classmethod
    def present(cls, device: int | None = None) -> "Target | None":
        """The GPU in this machine, if there is one."""
        import torch

        try:
            major, minor = torch.cuda.get_device_capability(device)
        except (RuntimeError, AssertionError):  # No driver; a torch built without CUDA.
            return None
        return cls(10 * major + minor)

    @classmethod
    def resolve(cls, text: str | None) -> "Target":
        """The GPU that the user named, or else the one in this machine."""
        target = cls.present() if text is None else cls.parse(text)
        if target is None:
            raise InputError(
                "no target was given and this machine has no GPU. Name the GPU that the engine is for, "
                'such as target="sm120" or --target rtx5090.'
            )
        if target.sm not in _GPU_NAMES:
            raise InputError(
                f"this machine's GPU is {target}, which trtquant does not build for. Name the GPU that the "
                f"engine is for, as target= or --target: one of {_KNOWN}."
            )
        return target


TARGETS = tuple(map(Target, _GPU_NAMES))
