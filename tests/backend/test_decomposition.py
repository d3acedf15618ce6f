"""The quick decomposition gives the graph that ``run_decompositions`` gives, or declines."""

import flux
import pytest
import torch
from architectures import MODELS
from models import Function, exported, mlp, quantize, tiny_llama
from torch import nn
from torch.export import Dim
from torch.fx import Node
from torch.fx.node import map_aggregate

import trtquant
from trtquant.backend import decomposition, decomposition_table, definition, overheads
from trtquant.backend.driverless import answering_device_queries
from trtquant.converters.passes.rewrite import Record
from trtquant.core.target import Target

SIZES = {0: Dim("batch", min=1, max=4), 1: Dim("length", min=1, max=32)}


def outline(module):
    """Each result as a tree of ops, arguments and shapes, so that neither names nor order count."""
    seen = {}
    for node in module.graph.nodes:
        value = node.meta.get("val")
        if isinstance(value, torch.SymInt):
            seen[node] = str(value)
            continue
        arguments = map_aggregate((node.args, node.kwargs), lambda a: seen[a] if isinstance(a, Node) else a)
        kind = (value.dtype, value.shape) if isinstance(value, torch.Tensor) else None
        target = "constant" if node.op == "get_attr" and "frozen" in node.target else node.target
        seen[node] = hash(repr((str(target), arguments, kind)))
    return sorted(map(str, seen.values()))


@answering_device_queries(Target(120))
def both_ways(export):
    """After the lowering passes, which is what the converters see."""
    settings, table = definition.default_settings(), decomposition_table.table()
    quick = decomposition.by_distinct_calls(export(), table)
    assert quick is not None
    modules = quick, export().run_decompositions(table).module()
    for module in modules:
        Record(Target(120), "size").pack(module, settings)
    with overheads.trimmed():
        ours = definition.run_passes(modules[0], settings)
    return outline(ours), outline(definition.run_passes(modules[1], settings))


def prepared(model, format, *inputs):
    return trtquant.prepare(quantize(model, format, *inputs), target="sm120")


@pytest.mark.slow
@pytest.mark.parametrize("name", [*MODELS, "llama"])
def test_transformers_models(name):
    x = torch.randn(3, 3, 64, 64).half() if name == "vit" else torch.randint(3, 100, (3, 9))
    model = prepared(tiny_llama() if name == "llama" else MODELS[name]().half().eval(), "fp8", x)
    shapes = ({0: SIZES[0]} if name == "vit" else SIZES,)
    quick, stock = both_ways(lambda: exported(model, x, dynamic_shapes=shapes))
    assert quick == stock


@pytest.mark.slow
def test_flux():
    model, call = flux.quantized("nf4", flux.TINY)
    model = trtquant.prepare(model, target="sm120")
    quick, stock = both_ways(lambda: exported(model, **call))
    assert quick == stock


def test_a_program_can_be_lowered_again():
    x = torch.randn(4, 64).half()
    program = exported(quantize(mlp(), "fp8", x), x)
    for _ in range(3):
        assert [row.name for row in trtquant.lower(program, target="sm120").report.layers] == ["0", "2"]
    assert [row.name for row in trtquant.check(program, target="sm120").layers if row.name == "model"] == []


def test_calls_that_differ_only_in_an_argument_a_stride_or_an_alias_get_traces_of_their_own():
    def forward(m, x, y):
        x = m.fc(x)
        gelu = nn.functional.gelu
        parts = (
            gelu(x),
            gelu(x, approximate="tanh"),
            x.reshape(8, 4, 16),
            x.mT.reshape(8, 4, 16),
            x @ x,
            x @ y,
        )
        return *parts, x * 2, x * 2.0, x.softmax(1), x.softmax(2), *x.chunk(2, 1), x.float(), x.half()

    x, y = torch.randn(2, 2, 16, 16).half()
    model = prepared(Function(forward, fc=nn.Linear(16, 16).half()), "nf4")
    quick, stock = both_ways(lambda: exported(model, x.clone(), y.clone()))
    assert quick == stock


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: (x + 1).mul_(2),
        lambda m, x: x[x > 0],
        lambda m, x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)),
    ],
    ids=["in place", "a size from values", "a branch"],
)
def test_a_graph_that_needs_the_whole_trace_is_declined(forward):
    table = decomposition_table.table()
    assert decomposition.by_distinct_calls(exported(Function(forward), torch.randn(4)), table) is None
