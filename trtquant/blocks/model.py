"""``compile_blocks`` itself, and what the model that it returns holds besides its modules."""

import os
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

from torch import nn

from trtquant.backend import builder
from trtquant.blocks import examples, finding, rehearsal
from trtquant.blocks.cache import PlanCache
from trtquant.blocks.generic import make_generic
from trtquant.blocks.lora import Given, Lora
from trtquant.blocks.neighbours import Neighbours
from trtquant.blocks.placement import Placement
from trtquant.blocks.plans import Plans
from trtquant.blocks.routing import Router
from trtquant.blocks.runner import Backend
from trtquant.compiler import copying, offloaders, prepare
from trtquant.compiler.pipeline import Example
from trtquant.core.collector import only_new_garbage
from trtquant.core.errors import InputError
from trtquant.core.locking import one_at_a_time
from trtquant.core.logs import progress
from trtquant.core.options import SIZES, Options
from trtquant.manifest.report import LayerReport


@dataclass(frozen=True)
class Settings:
    """The arguments of ``compile_blocks`` that are not ``Options``."""

    blocks: Any
    cache: str | os.PathLike[str] | None
    offload: str | bool | int
    simulate: bool
    fallback: bool
    self_check: bool
    verify: bool

    def __post_init__(self) -> None:
        for name in ("simulate", "fallback", "self_check", "verify"):
            if not isinstance(value := getattr(self, name), bool):
                raise InputError(f"{name} is {value!r:.60}. Use True or False.")


@dataclass(frozen=True, eq=False)
class BlockModel:
    """The state of a model from ``compile_blocks``."""

    source: nn.Module
    options: Options
    blocks: dict[str, nn.Module]
    layers: tuple[LayerReport, ...]
    """The rows of the report, as far as they are known without a plan."""
    notes: tuple[str, ...]
    router: Router
    placement: Placement
    lora: Lora

    @staticmethod
    def of(model: object) -> "BlockModel | None":
        state: BlockModel | None = vars(model).get(copying.BLOCKS) if isinstance(model, nn.Module) else None
        return state

    @property
    def adapters(self) -> Given | None:
        """What was passed to ``set_lora``, or None if no adapter is set."""
        return self.lora.given

    def refuse_other_options(self, options: Options) -> None:
        """The options of a later call with this model may only repeat those that it was made with."""
        own = self.options.but(target=str(self.options.gpu))
        changed = [n for n in options.given(*Options.model_fields) if getattr(options, n) != getattr(own, n)]
        options.refuse(changed, "differs from what compile_blocks was given for this model. Leave it out.")

    def __reduce__(self) -> Any:
        return self.router.__reduce__()


@only_new_garbage()
def compile_blocks(
    model: nn.Module,
    inputs: Any,
    kwargs: Any,
    options: Options,
    settings: Settings,
    calls: Iterable[Example] | None = None,
    *,
    names: Collection[str] | None = None,
    neighbours: Neighbours | None = None,
) -> nn.Module:
    """``calls`` are those to build plans for, if they are not to come from the inputs and the sizes.

    A pipeline gives the ``names`` of the model's blocks, and the ``neighbours`` that share its budget.
    """
    if not isinstance(model, nn.Module):
        raise InputError(
            f"the model is a {type(model).__name__}. Pass a torch.nn.Module or a diffusers pipeline."
        )
    builder.check_can_define()
    if not settings.simulate:
        builder.check_can_build(options.gpu)
    source, offload_alike = offloaders.taken_off(copying.uncompiled(model))
    plans = Plans(options.gpu, PlanCache(settings.cache), settings.simulate, settings.self_check)
    names = names or finding.find(source, settings.blocks)
    has_example = not (isinstance(inputs, tuple | list) and not inputs) or kwargs or options.given(*SIZES)
    if calls is None and has_example:
        calls = examples.covering(Example.of(source, inputs, kwargs, None, options), options)
    progress.info("Reading the layers")
    with one_at_a_time():
        prepared = prepare.prepare(source, options, for_blocks=True, blocks=names)
    fast = prepared.module
    prepare.refuse_meta(fast)
    blocks = {name: fast.get_submodule(name) for name in names}
    for block in blocks.values():
        make_generic(block)
    router = Router(Backend(plans, settings.fallback, settings.verify))
    Placement.check(settings.offload)
    lora = Lora(fast, list(names), options)
    for example in calls or ():
        rehearsal.rehearse(fast, names, router, example)
        if options.lora_rank is not None:
            rehearsal.rehearse(lora.with_zeros(fast), names, router, example)
    lora.guard(fast)
    placement = Placement(blocks, settings.offload, neighbours)
    router.attach(blocks, placement)
    router.watch(fast, placement, quantizes_inputs=options.quantize_inputs is not None)
    vars(fast)[copying.BLOCKS] = BlockModel(
        source, options, blocks, prepared.layers, prepared.notes, router, placement, lora
    )
    offload_alike(fast)
    return fast
