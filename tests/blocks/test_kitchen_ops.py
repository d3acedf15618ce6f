"""comfy-kitchen's fused ops inside a block. Expected values come from the ops themselves."""

import comfy_kitchen as kitchen
import pytest
import torch
from comfy_kitchen.tensor import QuantizedTensor
from small_blocks import WIDTH, Stack, tokens
from torch import nn

import trtquant

pytestmark = pytest.mark.slow


class Fused(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.rand(16) + 0.5, requires_grad=False)
        options = {"per_channel": True, "convrot": True, "convrot_groupsize": 16}
        weight = QuantizedTensor.from_float(torch.randn(WIDTH, WIDTH // 2), "TensorWiseINT8Layout", **options)
        self.weight = nn.Parameter(weight, requires_grad=False)

    def forward(self, x, turns):
        def pair():
            """Two views of one tensor, as ComfyUI's blocks take them from a fused projection."""
            return [half.unflatten(-1, (2, 16)) for half in (2 * x).chunk(2, -1)]

        partial, written = turns[:, :, :, :4], pair()
        kitchen.rms_rope_split_half_(*written, partial, self.gain, 2 * self.gain, epsilon=0.1, rot_dim=8)
        return [
            *written,
            *kitchen.rms_rope(*pair(), turns, self.gain),
            *kitchen.apply_rope(*pair(), turns),
            kitchen.adaln(x, x[:, :1], x[:, 1:2]),
            kitchen.rms_adaln(x, x[:, :1], x[:, 1:2], 0.1),
            self.weight.linear_input_act(x, None, "swiglu", residual=x, residual_scale=x[0, 0]),
        ]


@torch.no_grad()
def test_they_convert_with_a_dynamic_number_of_tokens():
    model = Stack(Fused())
    fast = trtquant.compile_blocks(model, target="sm120", simulate=True)
    for count in (5, 9):
        inputs = tokens(count), torch.randn(1, count, 1, 8, 2, 2)
        torch.testing.assert_close(fast(*inputs), model(*inputs), rtol=1e-4, atol=1e-5)
    report = trtquant.inspect(fast)
    assert [plan.built for plan in report.plans] == [True]
    assert [layer.lowering for layer in report.layers if layer.weights] == ["int8_matmul"]
