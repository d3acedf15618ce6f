"""Loads a Hugging Face checkpoint again with the library that saved it, to serve as a check's reference.

That keeps trtquant's own checkpoint code out of the reference, so a misread weight fails the check.
"""

import itertools
from pathlib import Path

from torch import nn

from trtquant.accuracy import libraries
from trtquant.core.errors import InputError, blaming_input
from trtquant.core.libraries import LIBRARIES, functions
from trtquant.core.wording import some
from trtquant.ops.modules import float_type


def reloaded(loaded: nn.Module, method: str, place: str) -> nn.Module:
    """Loads the checkpoint in ``place`` with the dtype and device of ``loaded``, trtquant's model of it.

    Raises InputError if no library can load it. Remote code is never run.
    """
    loaders = {LIBRARIES[key].name: load for key, load in functions(libraries.__name__, "reload").items()}
    if method not in loaders:
        raise InputError(f"trtquant knows no library that runs a {method} checkpoint as it was saved")
    device = next(itertools.chain(loaded.parameters(), loaded.buffers())).device
    with blaming_input(f"{method} cannot load the checkpoint", ""):
        model, missing = loaders[method](loaded, Path(place), float_type(loaded), device)
    if missing:
        raise InputError(f"{method} does not load {some(missing)}")
    if getattr(model.config, "use_cache", False):
        model.config.use_cache = False
    module: nn.Module = model.eval()
    return module
