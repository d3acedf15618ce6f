"""Closes gaps in Dynamo's guards, through which a trace could be reused for other code, and drops idle ones.

Dynamo checks an object's class, but not that the class still has the methods that it traced. It does not
notice a new hook for all modules. And it never looks inside a function that is marked with
``allow_in_graph``, so it misses what that function reads.

The guards are half of the host's work for a block's call, so those that protect no result are left out.
"""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType
from typing import Any
from unittest.mock import patch

from torch._C._dynamo.guards import GuardManager
from torch._dynamo import convert_frame, guards, trace_rules
from torch._guards import Guard
from torch.nn.modules import module

_PURE_LIBRARIES = ("torch", "einops")
_IDLE_TABLES = ("_backward_hooks", "_backward_pre_hooks", "_hooks_with_kwargs")
"""A block has no backward pass, and a hook that takes keywords is in the table of all hooks too."""


class _Guards(guards.CheckFunctionManager):
    def __init__(self, code: CodeType, output_graph: Any, *args: Any, **kwargs: Any) -> None:
        self._classes: dict[type, None] = {}
        traced = set(output_graph.tracing_context.traced_code)
        super().__init__(code, output_graph, *args, **kwargs)
        # A method may be replaced where it is defined, or overridden in a class that derives from that one.
        places = {
            (owner, name): None
            for kind in self._classes
            for depth, base in enumerate(kind.__mro__)
            for name, member in vars(base).items()
            if _code_of(member) in traced
            for owner in kind.__mro__[: depth + 1]
        }
        owners, names = [owner for owner, _ in places], [name for _, name in places]
        missing = [None] * len(places)

        def state() -> list[Any]:
            hooks = module._global_forward_pre_hooks, module._global_forward_hooks
            return [*map(getattr, owners, names, missing), *hooks[0], *hooks[1]]

        root: Any = self.guard_manager.root
        at_trace, failure = state(), "a method was replaced, or a global hook was added or removed"
        root.add_epilogue_lambda_guard(lambda _: state() == at_trace, [failure], None)

    def build_guards(self, sorted_guards: list[Guard], *args: Any, **kwargs: Any) -> Any:
        needed = [guard for guard in sorted_guards if not _is_idle(guard)]
        # These notice a new ``mark_dynamic``. A tensor's sizes have guards of their own.
        with patch.object(GuardManager, "add_dimension_marking_guard", lambda *_: None):
            return super().build_guards(needed, *args, **kwargs)

    def id_ref(self, obj: object, obj_str: str) -> int:
        if isinstance(obj, type):
            self._classes[obj] = None
        return super().id_ref(obj, obj_str)


def _is_idle(guard: Guard) -> bool:
    return guard.create_fn is guards.GuardBuilder.EMPTY_NN_MODULE_HOOKS_DICT and guard.name.endswith(
        _IDLE_TABLES
    )


def _code_of(member: object) -> CodeType | None:
    if isinstance(member, property):
        member = member.fget
    elif isinstance(member, staticmethod | classmethod):
        member = member.__func__
    return member.__code__ if inspect.isfunction(member) else None


@contextmanager
def complete_guards() -> Iterator[None]:
    """For the duration of a trace."""
    is_allowed = trace_rules.is_callable_allowed

    def stays_opaque(function: object) -> bool:
        home = function.__globals__.get("__name__", "") if inspect.isfunction(function) else "torch"
        return is_allowed(function) and home.partition(".")[0] in _PURE_LIBRARIES

    with (
        patch.object(convert_frame, "CheckFunctionManager", _Guards),
        patch.object(trace_rules, "is_callable_allowed", stays_opaque),
    ):
        yield
