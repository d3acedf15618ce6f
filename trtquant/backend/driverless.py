"""Lets Torch-TensorRT be imported, and lower a graph, on a machine with no GPU."""

import functools
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch

from trtquant.core.target import Target


@contextmanager
def answering_device_queries(target: Target) -> Iterator[None]:
    """Inside the block, answers the ``torch.cuda`` queries that would raise an error without a driver.

    It does nothing if there is a GPU. Only the calling thread gets the answers, so that other threads do not
    conclude that the machine has a GPU.
    """
    if Target.present() is not None:
        yield
        return
    answers = {"get_device_capability": divmod(target.sm, 10), "current_device": 0, "mem_get_info": (0, 0)}
    originals, thread = {name: getattr(torch.cuda, name) for name in answers}, threading.get_ident()

    def answer(name: str, *args: Any, **kwargs: Any) -> Any:
        return answers[name] if threading.get_ident() == thread else originals[name](*args, **kwargs)

    replacements: dict[str, Any] = {name: functools.partial(answer, name) for name in answers}
    with patch.multiple(torch.cuda, **replacements):
        yield
