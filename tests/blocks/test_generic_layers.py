"""One Dynamo trace serves all equal blocks, whichever library quantized them."""

import pytest
import torch
from all_formats import FORMATS, made
from models import error
from torch import nn
from zoo import reference

from trtquant.blocks.generic import make_generic
from trtquant.compiler.prepare import prepare
from trtquant.core.options import Options

OPTIONS = Options(target="sm120")


def call(block, *args, **kwargs):
    return type(block).forward(block, *args, **kwargs)


class Traces:
    """Calls blocks through Dynamo, keeps the graphs, and runs them in PyTorch."""

    def __init__(self):
        torch._dynamo.reset_code(call.__code__)
        self.graphs = []
        self._compiled = torch.compile(call, fullgraph=True, dynamic=True, backend=self._record)

    def _record(self, module, inputs):
        self.graphs.append(module.graph)
        return module.forward

    def __call__(self, block, *args, mode=torch.no_grad, **kwargs):
        with mode(), torch._dynamo.config.patch(skip_nnmodule_hook_guards=False, specialize_float=True):
            return self._compiled(block, *args, **kwargs)


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMATS)
def test_every_format(name, tmp_path):
    x = torch.randn(8, 256).to(FORMATS[name].dtype)
    inputs = [x, x * 0.75]
    for i in range(2):
        (tmp_path / str(i)).mkdir()
    models, sources = zip(*(made(name, tmp_path / str(i), x) for i, x in enumerate(inputs)), strict=True)
    blocks = prepare(nn.ModuleList(models), OPTIONS, for_blocks=True).module
    traces = Traces()
    for i, (block, source, x) in enumerate(zip(blocks, sources, inputs, strict=True)):
        with torch.no_grad():
            before = block(x)
        make_generic(block, str(i))
        assert torch.equal(traces(block, x), before)
        assert error(before, reference(source, x)) < FORMATS[name].limit
    assert len(traces.graphs) == 1
