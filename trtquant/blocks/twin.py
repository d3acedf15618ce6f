"""A second model that runs as one from ``compile_blocks`` does, so that a trial leaves that one unchanged."""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from trtquant.blocks.model import BlockModel
from trtquant.blocks.placement import Placement
from trtquant.blocks.plans import Plans
from trtquant.blocks.routing import Route, Router
from trtquant.blocks.runner import Backend
from trtquant.compiler import copying, offloaders
from trtquant.core.errors import InputError


def simulating(router: Router, *, builds: bool = True) -> Router:
    """A router with the same target, cache and settings, whose blocks run on the simulator."""
    old = router.backend
    plans = Plans(old.plans.target, old.plans.cache, True, old.plans.self_check, builds)
    return Router(Backend(plans, old.fallback and builds, verify=False))


@contextmanager
def twin(fast: nn.Module, state: BlockModel, copies: dict[int, Any]) -> Iterator[nn.Module]:
    """A copy of the modules whose blocks go to ``state.router``. ``copies`` is as for ``copying.copied``.

    It places its weights by itself, so ``state.placement`` must have been reset. Its plans' first calls are
    not compared with PyTorch, since a mismatch would end the trial.
    """
    if host := next(filter(None, map(offloaders.offloader_of, fast.modules())), None):
        raise InputError(
            f"the hooks of {host} serve only this model, so it cannot be checked. Check the result of "
            "compile_blocks for a model without them."
        )
    new: nn.Module = copying.copied(fast, copies, {})
    blocks = {name: new.get_submodule(name) for name in state.blocks}
    placement, backend = Placement(blocks, state.placement._offload), state.router.backend
    for name, block in blocks.items():
        forward, may_wrap = vars(block).get("forward"), True
        if isinstance(forward, Route):
            forward, may_wrap = copying.copied(forward._forward, copies, {}), forward._may_wrap
        route = Route(state.router, placement, name, block, forward, may_wrap=may_wrap)
        vars(block).update(forward=route, _compiled_call_impl=route.call_module)
    state.router.watch(new, placement)
    vars(new)[copying.BLOCKS] = dataclasses.replace(state, blocks=blocks, placement=placement)
    verifies, backend.verify = backend.verify, False
    try:
        yield new
    finally:
        backend.verify = verifies
        placement.reset()
