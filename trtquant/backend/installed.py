"""Finds the installed TensorRT without Torch-TensorRT, and checks that it can run a given plan here."""

import importlib
from collections.abc import Sequence
from types import ModuleType

from trtquant.core import shell_commands
from trtquant.core.errors import InputError, summary
from trtquant.core.target import Target

_MODULES = {"rtx": "tensorrt_rtx", "standard": "tensorrt"}


def tensorrt(preferred: str = "rtx") -> ModuleType:
    """The bindings of the preferred flavour or, if that is not installed, of the other."""
    for name in sorted(_MODULES.values(), key=lambda name: name != _MODULES.get(preferred)):
        try:
            return importlib.import_module(name)
        except (ImportError, OSError) as error:
            if not (isinstance(error, ModuleNotFoundError) and error.name == name):
                raise InputError(
                    f"{name} does not import ({summary(error)}). Run trtquant doctor."
                ) from error
    extra = f"{shell_commands.FLAVOUR_EXTRAS.get(preferred, 'rtx')}-runtime"
    raise InputError(f"running an engine needs TensorRT. Run: {shell_commands.install([extra])}")


def flavour_of(trt: ModuleType) -> str:
    """The module's name does not tell, because Torch-TensorRT aliases ``tensorrt`` to TensorRT-RTX."""
    return "rtx" if hasattr(trt, "ComputeCapability") else "standard"


def check_can_run(target: str, flavour: str, version: str, arguments: Sequence[str] | None) -> None:
    trt, present = tensorrt(flavour), Target.present()
    again = shell_commands.build(arguments, str(present or target))
    if flavour_of(trt) == "rtx" and present is not None and present.is_datacenter_only:
        again = shell_commands.in_new_environment("standard", arguments, str(present))
    if (flavour, version) != (flavour_of(trt), trt.__version__):
        raise InputError(
            f"this engine was built by TensorRT {version} ({flavour}), but {trt.__version__} "
            f"({flavour_of(trt)}) is installed, and a plan runs only on the version that built it. Install "
            f"that version, or build it again here: {again}"
        )
    if present is None:
        raise InputError(
            "running an engine needs a GPU, and PyTorch sees none. trtquant doctor says why. Without one, "
            "use trtquant.lower(...).simulate, or compile_blocks with simulate=True."
        )
    if str(present) != target:
        raise InputError(f"this engine is for {target}, but the GPU is {present}. Build it again: {again}")
