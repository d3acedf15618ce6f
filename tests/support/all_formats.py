"""Every format, live or saved, as a small model with its inputs."""

from models import mlp
from saved import ONLY_IN_FILES, empty_like
from zoo import ZOO

import trtquant

FORMATS = ZOO | ONLY_IN_FILES


def made(name, directory, x):
    """The model for trtquant, and the one for the reference."""
    dense = mlp(x.shape[-1], x.dtype)
    if name in ZOO:
        return (ZOO[name].quantize(dense, x),) * 2
    empty = empty_like(dense)
    source = ONLY_IN_FILES[name].quantize(dense, x, directory)
    return trtquant.load(directory, into=empty), source
