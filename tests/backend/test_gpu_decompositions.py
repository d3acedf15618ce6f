"""The ops that PyTorch decomposes in another way on a GPU. Fake CUDA tensors need no driver."""

import pytest
import torch
from models import Function
from ordinary import check
from torch._subclasses.fake_tensor import FakeTensorMode

from trtquant.backend import decomposition_table, definition
from trtquant.backend.driverless import answering_device_queries
from trtquant.core.target import Target

aten = torch.ops.aten


@pytest.mark.parametrize("softmax", [torch.softmax, torch.log_softmax])
def test_a_softmax_into_float32_is_the_same_graph_on_a_gpu(softmax):
    def ops(device):
        with FakeTensorMode():
            x = torch.empty(2, 8, dtype=torch.float16, device=device)
        program = torch.export.export(Function(lambda _, x: softmax(x, -1, dtype=torch.float32)), (x,))
        graph = definition.decompose(program, definition.default_settings()).graph
        return [node.target for node in graph.nodes if node.op == "call_function"]

    with answering_device_queries(Target(120)):
        assert ops("cuda") == ops("cpu")


@pytest.mark.slow
@pytest.mark.parametrize(("cell", "gates"), [(aten.lstm_cell.default, 4), (aten.gru_cell.default, 3)])
def test_a_recurrent_cell_is_written_out(cell, gates):
    x, h, c = torch.randn(3, 2, 8)
    weights = *torch.randn(2, 8 * gates, 8), *torch.randn(2, 8 * gates)
    state = [h, c] if gates == 4 else h
    torch.testing.assert_close(
        decomposition_table.table()[cell](x, state, *weights), cell(x, state, *weights)
    )
    check(cell, (x, state, *weights), build=False)
