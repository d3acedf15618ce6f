"""Lets Torch-TensorRT import and lower on a machine with no GPU."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from trtquant.target import Target


@contextmanager
def answering_device_queries(target: Target) -> Iterator[None]:
    """Answers the queries that raise with no driver, until the block ends. Does nothing with a GPU."""
    if Target.present() is not None:
        yield
        return
    answers = {
        "get_device_capability": lambda device=None: divmod(target.sm, 10),
        "current_device": lambda: 0,
        "mem_get_info": lambda device=None: (0, 0),
    }
    originals = {name: getattr(torch.cuda, name) for name in answers}
    vars(torch.cuda).update(answers)
    try:
        yield
    finally:
        vars(torch.cuda).update(originals)
