"""Turns an exported program into a TensorRT network, by the same steps as ``torch_tensorrt.compile``."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import OutputKind
from torch.fx import GraphModule, Node

from trtquant.backend import decomposition, decomposition_table
from trtquant.backend.builder_log import capture_log
from trtquant.backend.context import marks, module_path, operand_inputs
from trtquant.backend.operands import operand_of
from trtquant.backend.reference_graph import COMPUTES
from trtquant.backend.symbols import NUMBERS
from trtquant.backend.torch_trt import CONVERTS, REFUSED, SETTINGS, get_trt_tensor, torch_tensorrt, trt
from trtquant.core.errors import BuildError, InputError, TrtQuantError, summary
from trtquant.core.wording import some

dynamo = torch_tensorrt.dynamo


@dataclass(frozen=True)
class Definition:
    """A network, and the interpreter that owns the memory behind its constants."""

    interpreter: Any

    @property
    def network(self) -> Any:
        return self.interpreter.ctx.net

    @property
    def marks(self) -> list[tuple[str, Any, Any]]:
        return marks(self.interpreter.ctx)

    @property
    def named(self) -> dict[str, Any]:
        """The network's tensor for each node of the reference graph, by the node's name."""
        return dict(self.interpreter.named)

    @property
    def operands(self) -> dict[str, str]:
        """The inputs that read packed weights, each with the path of its argument."""
        return dict(operand_inputs(self.interpreter.ctx).paths)

    @property
    def is_data_dependent(self) -> bool:
        return bool(self.interpreter.ctx.requires_output_allocator)

    @property
    def constant_bytes(self) -> int:
        """The size of the constants that were given to TensorRT. A weight that is used twice counts twice."""
        return sum(tensor.nbytes for tensor in self.interpreter.ctx.cpu_weights_reference_holder)


def default_settings() -> Any:
    return dynamo.CompilationSettings(**SETTINGS)


@contextmanager
def _stock_failures() -> Iterator[None]:
    try:
        yield
    except TrtQuantError:
        raise
    except Exception as error:  # Torch-TensorRT's passes can raise any kind of exception.
        raise BuildError(
            f"Torch-TensorRT could not lower the graph ({summary(error)}). Check that the model runs in "
            "PyTorch with these inputs, or write that op another way."
        ) from error


@_stock_failures()
def decompose(program: ExportedProgram, settings: Any) -> GraphModule:
    program = dynamo.lowering.pre_export_lowering(program, settings)
    table = decomposition_table.table()
    if (quick := decomposition.by_distinct_calls(program, table)) is not None:
        return quick
    program = program.run_decompositions(table)
    outputs = program.graph_signature.output_specs
    if mutated := [str(spec.target) for spec in outputs if spec.kind is not OutputKind.USER_OUTPUT]:
        raise InputError(
            f"the model changes {some(mutated)} as it runs, which a saved engine cannot. "
            "Call model.eval(), or pass such state in as an input and return its new value."
        )
    module: GraphModule = program.module()
    return module


@_stock_failures()
def run_passes(module: GraphModule, settings: Any) -> GraphModule:
    lowered: GraphModule = dynamo.lowering.post_lowering(module, settings)
    return lowered


def define(
    module: GraphModule, inputs: Sequence[Any], settings: Any, output_names: Sequence[str] | None = None
) -> Definition:
    """Runs the converters, but not the interpreter's own build step, which needs a GPU to finish."""
    _refuse_unconvertible(module, settings)
    dtypes = dynamo.conversion._conversion.infer_module_output_dtypes(module, settings.truncate_double)
    interpreter = _Interpreter(module, inputs, dtypes, settings, output_binding_names=output_names)
    interpreter.extra_traceback = False
    with capture_log() as log:
        try:
            interpreter._construct_trt_network_def()
        except TrtQuantError:
            raise
        except Exception as error:  # Converters can raise any kind of exception.
            raise BuildError(
                f"{interpreter._cur_node_name}: Torch-TensorRT could not convert this op "
                f"({' '.join([summary(error), *log.errors[:1]])}). Write it another way or make its sizes "
                "static, or use trtquant.compile with torch_executed_ops to leave it to PyTorch."
            ) from error
    return Definition(interpreter)


class _Interpreter(dynamo.conversion.TRTInterpreter):  # type: ignore[name-defined,misc]
    @cached_property
    def named(self) -> dict[str, Any]:
        return {}

    def run_node(self, node: Node) -> Any:
        if node.op == "get_attr" and (operand := operand_of(node)):
            self.const_mapping[str(node)] = tuple(operand.tensor.shape), str(operand.tensor.dtype)
            return operand_inputs(self.ctx).offer(operand)
        result = super().run_node(node)
        if isinstance(result, trt.ITensor):
            self.named.update(dict.fromkeys(node.meta.get(COMPUTES, ()), result))
        return result

    def output(self, target: str, args: Any, kwargs: Any) -> Any:
        """A TensorRT tensor has one name, so a result that is also an input or another result is copied."""
        results: list[Any] = []
        for result in args[0] if isinstance(args[0], tuple | list) else args:
            # Torch-TensorRT would take a uint8 constant for packed FP4.
            if isinstance(result, torch.Tensor) and result.dtype == torch.uint8:
                wide = get_trt_tensor(self.ctx, result.int(), f"{target}{len(results)}")
                result = self.ctx.net.add_cast(wide, trt.uint8).get_output(0)
            if getattr(result, "is_network_input", False) or any(result is other for other in results):
                result = self.ctx.net.add_identity(result).get_output(0)
            results.append(result)
        return super().output(target, (results,), kwargs)


def _refuse_unconvertible(module: GraphModule, settings: Any) -> None:
    registry = dynamo.conversion.DYNAMO_CONVERTERS
    registry.set_compilation_settings(settings)
    missing = [node for node in module.graph.nodes if node.op.startswith("call_") and node not in registry]
    if dropout := [node for node in missing if "dropout" in f"{node.target} {node.meta.get(REFUSED)}"]:
        raise InputError(f"{described(dropout[0])} is in training mode. Call model.eval() first.")
    if missing:
        # The Python numbers and dtype conversions around a refused op are refused too. Report the op itself,
        # which has the real reason.
        first = min(
            missing, key=lambda node: isinstance(node.meta.get("val"), NUMBERS) or CONVERTS in node.meta
        )
        reason = first.meta.get(REFUSED, "Torch-TensorRT has no converter for it")
        raise BuildError(
            f"{described(first)} cannot be converted: {reason}. A saved engine needs every op in TensorRT; "
            "trtquant.compile leaves such ops to PyTorch."
        )


def described(node: Node) -> str:
    path = module_path(node)
    return f"{node.target} in {path}" if path else str(node.target)
