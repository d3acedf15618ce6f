"""Sends the calls of a model's blocks through Dynamo to their engines. The blocks keep their classes.

A block's own hooks run in Python, around its engine. Everything inside its ``forward`` is traced, and Dynamo
checks at every call that nothing which the trace read has changed.
"""

import re
import threading
import warnings
import weakref
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import torch
from torch import nn

from trtquant.backend import dynamo
from trtquant.blocks import arguments
from trtquant.blocks.placement import Placement
from trtquant.blocks.runner import Backend, NeedsOriginals
from trtquant.compiler import offloaders
from trtquant.core.errors import BuildError, InputError
from trtquant.manifest.report import LayerReport
from trtquant.ops import added_inputs

Forward = Callable[..., Any]
_WATCHING = "_trtquant_watching"


def _call_block(forward: Forward, args: Any, kwargs: Any) -> Any:
    if not torch.compiler.is_dynamo_compiling():
        raise InputError("blocks need Dynamo, which is turned off. See TORCHDYNAMO_DISABLE and set_stance.")
    return forward(*args, **kwargs)


class Router:
    """Runs the blocks of one model, one call at a time."""

    def __init__(self, backend: Backend) -> None:
        self.backend, self.lock = backend, threading.RLock()
        self.traced = dynamo.traced(_call_block, backend, self)
        self.engine_calls = 0
        weakref.finalize(self, backend.plans.close).atexit = False

    def attach(self, blocks: Mapping[str, nn.Module], placement: Placement) -> None:
        for name, block in blocks.items():
            route = Route(self, placement, name, block, vars(block).get("forward"), may_wrap=False)
            vars(block).update(forward=route, _compiled_call_impl=route.call_module)

    def layers(self) -> list[LayerReport]:
        """The rows of all the plans that have been used."""
        plans = {plan for used in list(self.backend.used.values()) for plan in list(used)}
        return [row for plan in plans for row in plan.report.layers]

    def watch(self, model: nn.Module, placement: Placement, *, quantizes_inputs: bool = False) -> None:
        """Places the weights before the model's own code runs, since that may call a layer inside a block."""

        def before(module: nn.Module, args: Any, kwargs: Any) -> None:
            placement.new_pass(arguments.device_of(args, kwargs))

        def after(*_: object) -> None:
            nonlocal quantizes_inputs
            if quantizes_inputs and self.engine_calls:
                quantizes_inputs = False
                added_inputs.warn_if_idle(self.layers())
            if not (self.engine_calls or self.backend.in_pytorch):
                warnings.warn(
                    f"this {type(model).__name__} called none of its blocks, so nothing ran on TensorRT. If "
                    "its forward is patched to call another model, patch it after compile_blocks.",
                    stacklevel=1,
                )

        self.engine_calls = 0
        placement.host.watch(model)
        for key in vars(model).get(_WATCHING, ()):  # A copy of a model has that model's hooks.
            model._forward_pre_hooks.pop(key, None)
            model._forward_hooks.pop(key, None)
        vars(model)[_WATCHING] = (
            model.register_forward_pre_hook(torch.compiler.disable(before), with_kwargs=True).id,
            model.register_forward_hook(torch.compiler.disable(after)).id,
        )

    def __reduce__(self) -> NoReturn:
        raise InputError(
            "a model from compile_blocks cannot be copied or pickled. Call compile_blocks on its source "
            "again, which takes the plans from the cache."
        )


class Route:
    """Takes the place of a block's ``forward``."""

    def __init__(
        self,
        router: Router,
        placement: Placement,
        name: str,
        block: nn.Module,
        forward: Forward | None,
        *,
        may_wrap: bool,
    ) -> None:
        """``forward`` is None for the class's own, which is looked up at each call.

        A ``forward`` that was set after ``compile_blocks`` may wrap the earlier route, as a step cache does.
        """
        self._router, self._placement, self._block, self._forward = router, placement, block, forward
        self._names, self._may_wrap = (name, type(block).__name__), may_wrap
        self._run: Callable[[Any, Any], Any] = self._traced
        self._may_copy, self._reads_flags = True, False
        self.__wrapped__ = forward or type(block).forward.__get__(block)  # For inspect.signature.

    def call_module(self, /, *args: Any, **kwargs: Any) -> Any:
        """Takes the place of the block's ``__call__``, to notice a ``forward`` that replaced the route."""
        if not isinstance(forward := vars(self._block).get("forward"), Route):
            is_hooked = any(isinstance(hook.inner, Route) for hook in offloaders.wrappers_of(self._block))
            route = vars(self._block)["forward"] = Route(
                self._router, self._placement, self._names[0], self._block, forward, may_wrap=bool(forward)
            )
            if is_hooked:  # There is no need to learn from a failed trace that it is only a wrapper.
                route._run = route._in_python
        return self._block._call_impl(*args, **kwargs)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        name, device, had_grad = self._names[0], arguments.device_of(args, kwargs), torch.is_grad_enabled()
        with self._router.lock:
            while True:
                self._router.backend.block = self._names
                self._placement.enter(name, device)
                try:
                    torch._C._set_grad_enabled(False)
                    return self._run(args, kwargs)
                except torch.OutOfMemoryError as error:
                    failure = error.with_traceback(None)  # The frames would keep their tensors.
                finally:
                    torch._C._set_grad_enabled(had_grad)
                    self._placement.leave(name)
                # Dynamo applies a block's side effects after its engine has run, so the call can be repeated.
                if self._run != self._traced or not self._placement.shrink():
                    raise failure

    def _traced(self, args: Any, kwargs: Any) -> Any:
        try:
            return self._on_engine(args, kwargs)
        except dynamo.TRACE_ERRORS as error:
            if self._reads_flags or not arguments.has_flags(args, kwargs):
                return self._first_in_python(error, args, kwargs)
        self._reads_flags = True
        return self._traced(args, kwargs)

    def _on_engine(self, args: Any, kwargs: Any) -> Any:
        router, given = self._router, (args, kwargs)
        router.backend.has_copies = False
        if self._may_copy:
            (args, kwargs), router.backend.has_copies = arguments.in_standard_layout(args, kwargs)
        if self._reads_flags:
            args, kwargs = arguments.with_known_flags(args, kwargs)
        args = args if self._forward else (self._block, *args)
        try:
            # A wrapper may be the hook that loads the block, so the weights need not be there yet.
            with self._placement.lent(self._names[0], is_loaded=not self._may_wrap):
                result = router.traced(self._forward or type(self._block).forward, args, kwargs)
        except NeedsOriginals:
            self._may_copy = False
            return self._on_engine(*given)
        router.engine_calls += 1
        return result

    def _first_in_python(self, error: Exception, args: Any, kwargs: Any) -> Any:
        reason, router = f"Dynamo cannot trace it ({_explained(error)}).", self._router
        if self._may_wrap or router.backend.fallback:
            calls, result = router.engine_calls, self._in_python(args, kwargs)
            is_wrapper = router.engine_calls > calls
            if is_wrapper or router.backend.fallback:
                self._run = self._in_python
                if not is_wrapper:
                    router.backend.left_to_pytorch(reason)
                return result
        if self._forward is not None and not self._may_wrap:
            reason += " If its forward is wrapped, as by a step cache, add the wrapper after compile_blocks."
        raise BuildError(f"{self._names[0]}: {reason} {router.backend.advice}") from error

    def _in_python(self, args: Any, kwargs: Any) -> Any:
        return (self._forward or type(self._block).forward.__get__(self._block))(*args, **kwargs)


def _explained(error: Exception) -> str:
    """The gist of Dynamo's long message, and the line of the model's code that it is about."""
    text = str(error)
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    gist = next(
        (line.removeprefix("Explanation: ") for line in lines if line.startswith("Explanation")), lines[0]
    )
    if ours := re.search(r"InputError\((?:'|\")(.*?)(?:'|\")\)", text):  # Raised by the traced code.
        gist = ours[1]
    places = re.findall(r'File "(.*)", line (\d+)', text)
    return gist[:400].rstrip(".") + (f", at {':'.join(places[-1])}" if places else "")
