"""Finds the plan for a call of a block: among those in use, in the cache, or else by building it."""

import functools
import hashlib
import math
import time
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor
from torch.export import ExportedProgram

from trtquant.backend import builder
from trtquant.blocks import exporting, key, ladder
from trtquant.blocks.cache import Entry, PlanCache
from trtquant.blocks.graph import BlockGraph
from trtquant.compiler import resources
from trtquant.compiler.lowered import Lowered
from trtquant.core.errors import InputError, TrtQuantError
from trtquant.core.locking import one_at_a_time
from trtquant.core.logs import progress, showing_progress
from trtquant.core.target import Target
from trtquant.manifest.report import Report
from trtquant.manifest.signature import Signature, to_carrier
from trtquant.runtime.engine import Engine
from trtquant.runtime.executor import Executor


@dataclass(eq=False)
class Plan:
    """At least one of ``entry`` and ``lowered`` is there."""

    entry: Entry | None
    """None if the installed TensorRT cannot build for the target, which only the simulator can bear."""
    lowered: Lowered | None
    """The network, if the simulator is to run it."""
    built: bool
    """False if the plan came from the cache."""
    is_verified: bool = False

    @functools.cached_property
    def signature(self) -> Signature:
        return self._runnable._signature

    @property
    def executor(self) -> Executor:
        return self._runnable._executor

    @property
    def report(self) -> Report:
        return (self.entry.engine if self.entry else self._runnable).report

    @property
    def _runnable(self) -> Lowered | Engine:
        if self.lowered is not None:
            return self.lowered
        assert self.entry is not None
        return self.entry.engine


@dataclass
class Plans:
    """The plans of one model. It holds no module, since Dynamo keeps it alive for as long as its traces."""

    target: Target
    cache: PlanCache
    simulate: bool
    self_check: bool
    builds: bool = True
    """False for networks that are only simulated, and that the cache has no part in."""
    on_wait: Callable[[], object] = lambda: None
    """Called between the steps of a build, and a few times a second while it waits. It may raise to stop."""
    _by_key: dict[str, list[Plan]] = field(default_factory=dict)

    def for_call(self, graph: BlockGraph, args: Sequence[Any], name: str, label: str) -> Plan:
        """``name`` is the block's, for messages. ``label`` is what ``trtquant cache`` will show."""
        graph.check_arguments(args)
        with one_at_a_time(), exporting.plain_state(graph):
            digest, inputs = self._key(graph, args), graph.flat_inputs(args)
            known = self._by_key.setdefault(digest, [])
            if (plan := _narrowest(known, inputs)) is None:
                plan = self._cached(digest, inputs) if self.builds else None
                if plan is None:
                    with showing_progress(name):
                        plan = self._made(graph, args, digest, label, is_another=bool(known))
                if self.simulate and plan.lowered is None:
                    # A new one, since a plan remembers the signature that it was chosen by.
                    plan = Plan(plan.entry, _widest(graph, args, self._lower)[0], built=False)
                known.append(plan)
            return plan

    def unload(self) -> None:
        """Frees the engines' GPU memory. Each is loaded again at its next call."""
        for plan in (plan for plans in self._by_key.values() for plan in plans):
            if plan.entry is not None:
                plan.entry.engine.unload()

    def close(self) -> None:
        self.unload()
        self._by_key.clear()

    def _key(self, graph: BlockGraph, args: Sequence[Any]) -> str:
        try:
            return key.plan_key(graph.module, self.target, graph.autocast)
        except key.Opaque:
            exported = _widest(graph, args, lambda program: program)[0].module(check_guards=False)
            return key.plan_key(exported, self.target, graph.autocast, is_exported=True)

    def _cached(self, digest: str, inputs: Sequence[Tensor]) -> Plan | None:
        """A plan that was built without the self-check serves only those who leave it out too."""
        entries = (e for e in self.cache.find(digest) if e.engine.report.self_check or not self.self_check)
        plan = _narrowest((Plan(entry, None, built=False) for entry in entries), inputs)
        if plan is not None and plan.entry is not None:
            self.cache.touch(plan.entry)
        return plan

    def _made(
        self, graph: BlockGraph, args: Sequence[Any], digest: str, label: str, *, is_another: bool
    ) -> Plan:
        """Builds a plan that the cache lacked, or only lowers it if the simulator can do without one."""
        inputs, start = graph.flat_inputs(args), time.monotonic()
        if self.simulate and not (self.builds and builder.can_build(self.target)):
            return Plan(None, _widest(graph, args, self._lower)[0], built=False)
        builder.check_can_build(self.target)
        waiting = functools.cache(lambda: progress.info("Waiting for another process that builds this plan"))
        with self.cache.building(digest, lambda: (waiting(), self.on_wait())):
            if cached := self._cached(digest, inputs):  # Another process may just have built it.
                return cached
            reason = "These sizes are outside the plans' ranges" if is_another else "The cache has no plan"
            progress.info(f"{reason}, so one is built for this {label} and those like it")
            (lowered, engine), failure = _widest(graph, args, self._build)
            if failure is not None:
                warnings.warn(
                    f"the plan for this {label} takes only the present sizes, so each new size will build "
                    f"another. With dynamic sizes: {failure}",
                    stacklevel=1,
                )
            signature = engine._signature
            variant = hashlib.sha256(repr((signature.inputs, signature.guards, self.self_check)).encode())
            entry = self.cache.store(digest, variant.hexdigest(), engine, label)
        progress.info(f"Done in {time.monotonic() - start:.0f} s")
        return Plan(entry, lowered if self.simulate else None, built=True)

    def _lower(self, program: ExportedProgram) -> Lowered:
        return exporting.lower(program, self.target)

    def _build(self, program: ExportedProgram) -> tuple[Lowered, Engine]:
        self.on_wait()
        lowered = self._lower(program)
        self.on_wait()
        return lowered, lowered._build(
            resources.temporary_directory(),
            None,
            self_check=self.self_check,
            sample=False,
            weight_streaming=False,
            in_child=True,
            on_wait=self.on_wait,
        )


def _widest(
    graph: BlockGraph, args: Sequence[Any], make: Callable[[ExportedProgram], Any]
) -> tuple[Any, TrtQuantError | None]:
    """Calls ``make`` with dynamic sizes or else with this call's. Also returns why the first try failed."""
    ranges = ladder.ranges(graph, args)
    try:
        return make(exporting.export(graph, args, ranges)), None
    except TrtQuantError as error:
        if not ranges:
            raise
        failure = error
    return make(exporting.export(graph, args, {})), failure


def _narrowest(plans: Iterable[Plan], inputs: Sequence[Tensor]) -> Plan | None:
    fitting = (plan for plan in plans if _fits(plan.signature, inputs))
    return min(fitting, key=lambda p: sum(math.prod(b.max_shape) for b in p.signature.inputs), default=None)


def _fits(signature: Signature, inputs: Sequence[Tensor]) -> bool:
    given = {exporting.input_path(position): x for position, x in enumerate(inputs)}
    shapes = {
        name: to_carrier(given[path].to("meta")).shape if name in signature.carried else given[path].shape
        for path, name in signature.paths.items()
    }
    if any(binding.outside(shapes[binding.name]) for binding in signature.inputs):
        return False
    try:
        signature.check_sizes(shapes)
    except InputError:
        return False
    return True
