"""Code as models write it, which PyTorch's operator samples do not reach."""

import diffusers
import pytest
import torch
from kernel_log import attention_kernels
from models import Function, error, quantize
from ordinary import LENGTH, PROBE, Beside, assert_same, check, lowered, rotated, turns_for
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

import trtquant
from trtquant.core.errors import BuildError

pytestmark = pytest.mark.slow
aten = torch.ops.aten


def sequences(*rest, dtype=torch.float32):
    return [torch.randn(2, length, *rest, dtype=dtype) for length in (6, 3, 13)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
class TestComplexRotary:
    def test_as_an_input(self, dtype):
        calls = [(x, turns_for(x.shape[1], dtype)) for x in sequences(8)]
        check(rotated, *calls, dynamic=[{1: LENGTH}, {0: LENGTH}])

    def test_as_a_buffer(self, dtype):
        def forward(self, x):
            first, second = self.turns[: x.shape[1]].split([1, 3], -1)
            return rotated(x, torch.cat([first.conj(), second], -1))

        check(forward, *zip(sequences(8)), dynamic=[{1: LENGTH}], turns=turns_for(64, dtype))

    def test_made_on_the_way_and_returned(self, dtype):
        def forward(x):
            turns = turns_for(x.shape[1], dtype)
            return rotated(x, turns), turns * 1j

        check(forward, *zip(sequences(8)), dynamic=[{1: LENGTH}])


def test_float64_goes_in_and_comes_out_and_the_report_says_how(tmp_path):
    engine = check(lambda t: ((t * 1000).cos(), t.float() + 1), (torch.rand(5, dtype=torch.float64) / 100,))
    assert "float64 is computed in float32" in str(engine.report)
    engine.save(tmp_path)
    assert trtquant.Engine.load(tmp_path)._signature.arguments[1].dtype == "float64"


def test_float64_constants_keep_their_precision():
    """In float32, these angles would be off by up to 0.03."""
    check(lambda x: x * (torch.arange(5, dtype=torch.float64) * 123456.789).cos().float(), (torch.ones(5),))


def written(x, index, value):
    x = x.clone()
    x[index] = value
    return x


DYNAMIC = {
    "repeat": lambda x: x[:, :1].repeat(1, x.shape[1], 2),
    "arange": lambda x: torch.arange(1, 2 * x.shape[1], 2) + torch.arange(0.5, x.shape[1]),
    "a size as a number": lambda x: x / x.shape[1] ** 0.5 + x.shape[1],
    "a negative start": lambda x: x[:, -2:] + x[:, -1:] + x[:, -1, None],
    "a step": lambda x: x[:, 1::3],
    "a slice written": lambda x: written(x, (slice(None), slice(1, None)), x[:, :-1] * 2),
    "every other place written": lambda x: written(x, (slice(None), slice(0, None, 2)), 1.5),
    "rows written": lambda x: written(x, (slice(None), torch.tensor([-1, 0])), x[:, :2] + 1),
    "a mask written": lambda x: written(x, x > 0, 0.25),
    "rows added": lambda x: x.index_add(1, torch.tensor([1, 1, 0]), x[:, :1].expand(-1, 3, -1)),
    "index_copy": lambda x: torch.zeros(2, 64, 8).index_copy(1, torch.arange(x.shape[1]) + 3, x),
    "index_fill": lambda x: x.index_fill(1, torch.tensor([-1]), 7),
    "slices and lists": lambda x: x.unflatten(-1, (2, 4))[[0, 1], :, [1, 0], 1:],
    "masked_scatter": lambda x: x.masked_scatter(x[..., :1] > 0, x.flip(1)),
    "padding to a multiple": lambda x: F.pad(x, (0, 0, 0, -x.shape[1] % 8), value=2.0),
    "a triangle": lambda x: (x @ x.mT).tril(1),
    "a number read from a tensor": lambda x: x * x.max().item(),
    "a row of a flattened axis": lambda x: (
        (F.gelu(v := x[None].expand(2, -1, -1, -1)) + v).flatten(0, 2).select(0, 0)
    ),
}


@pytest.mark.parametrize("name", DYNAMIC)
def test_with_a_dynamic_length(name):
    check(DYNAMIC[name], *zip(sequences(8)), dynamic=[{1: Dim.DYNAMIC(min=2, max=40)}])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_strided_and_dilated_transposed_convolution(dtype):
    """Small whole numbers make every sum exact. On a CPU without bfloat16, eager rounds after each tap."""
    layer = nn.ConvTranspose2d(2, 4, 3, stride=2, padding=1, output_padding=1, dilation=(2, 3), dtype=dtype)
    for parameter in layer.parameters():
        parameter.data.random_(-3, 4)
    check(layer, (torch.randint(-4, 5, (1, 2, 5, 4)).to(dtype),), limits={"rtol": 0, "atol": 0})


def test_a_tensor_that_was_never_written_puts_zeros_in_the_plan():
    def forward(x):
        return torch.empty(1000, 8).slice_scatter(x, 0, 0, 2)

    assert not lowered(forward, torch.ones(2, 8)).simulate(PROBE, (torch.ones(2, 8),))[1][2:].any()
    check(lambda x: F.pad(x, (1, 2), mode="circular"), (torch.randn(1, 2, 8),))


Z = torch.polar(torch.rand(2, 4) + 1, torch.linspace(0, 6, 8).view(2, 4))
EDGES = {
    "the floor of a logarithm": (lambda x: x.log2().floor(), 2.0 ** torch.arange(30)),
    "a tiny float64 epsilon": (
        lambda x: (x.double() / (x.double().abs() + 1e-60)).float(),
        torch.arange(3.0),
    ),
    "bytes against a negative number": (lambda x: x > -1, torch.tensor([0, 255], dtype=torch.uint8)),
    "complex beside integers": (
        lambda z: torch.cat([z, z.real.long()]).where(z.real[:1] > 0, torch.tensor(3)),
        Z,
    ),
    "complex arithmetic": (
        lambda z: torch.rsub(z**2, 1, alpha=2).masked_fill(z.imag > 0, 2) + z.new_full([4], 1j),
        Z,
    ),
    "sorted bounds": (lambda x: torch.bucketize(x.flip(0) + 0.5, x), torch.arange(9.0)),
}


@pytest.mark.parametrize("name", EDGES)
def test_at_the_edges(name):
    function, x = EDGES[name]
    check(function, (x,), build=False)._self_check()


def test_ceil_mode_whose_last_window_depends_on_the_size():
    def pool(x):
        return F.max_pool2d(x, 2, 2, 1, ceil_mode=True)

    with pytest.raises(BuildError, match="export fixes whether its last window counts"):
        lowered(pool, torch.randn(1, 2, 6, 6), dynamic=[{2: Dim.AUTO(max=20)}])


def test_adding_many_rows_by_index():
    """As a mixture of experts adds up its experts' results."""
    call = torch.randn(1024, 512), torch.randint(1024, (600,)), torch.randn(600, 512)
    check(lambda x, index, rows: x.index_add(0, index, rows), call)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_recurrent_layers(kind):
    check(
        Function(lambda self, x: self.layer(x)[0], layer=kind(8, 4, batch_first=True)),
        (torch.randn(2, 3, 8),),
    )


@pytest.mark.parametrize("factor", [2.0, 3.0, 1.5, 0.7])
@pytest.mark.parametrize("mode", ["nearest", "nearest-exact", "bilinear", "bicubic"])
def test_resizing_a_dynamic_picture(mode, factor):
    sides = {axis: Dim.DYNAMIC(min=4, max=48) for axis in (2, 3)}
    calls = [(torch.randn(1, 2, *size),) for size in ((7, 10), (4, 33), (21, 5))]
    check(
        lambda x: F.interpolate(x, scale_factor=factor, mode=mode), *calls, dynamic=[sides], build=factor < 2
    )


@pytest.mark.parametrize("pool", [F.avg_pool2d, F.max_pool2d])
def test_ceil_mode_with_a_dynamic_picture(pool):
    sides = {axis: Dim.DYNAMIC(min=6, max=48) for axis in (2, 3)}
    calls = [(torch.randn(1, 2, *size),) for size in ((7, 10), (6, 33), (21, 9))]
    check(lambda x: pool(x, 3, 2, 1, ceil_mode=True), *calls, dynamic=[sides])


@pytest.mark.parametrize("name", ["AutoencoderKLWan", "AutoencoderKLQwenImage"])
@torch.no_grad()
def test_a_video_decoder_with_a_dynamic_height_and_width(name):
    vae = getattr(diffusers, name)(
        base_dim=8, z_dim=4, dim_mult=[1, 2], num_res_blocks=1, temperal_downsample=[False]
    )
    model = Beside(Function(lambda self, z: self.vae.decode(z).sample, vae=vae)).eval()
    first, other = torch.randn(1, 4, 1, 4, 6), torch.randn(1, 4, 1, 7, 3)
    sides = {axis: Dim.DYNAMIC(min=2, max=16) for axis in (3, 4)}
    network = trtquant.lower(model, (PROBE, (first,)), dynamic_shapes=(None, (sides,)), target="sm120")
    assert error(network.simulate(PROBE, (other,))[1], vae.decode(other).sample) < 1e-5
    assert not network.build().report.self_check.unverified


# The size of the values, and one op.
IN_16_BITS = {
    "a large divisor": (3000, lambda x: x / 65536),
    "a small factor": (3000, lambda x: x * 1e-8),
    "log_softmax": (30, lambda x: x.log_softmax(-1)),
    "log1p": (3e-4, torch.log1p),
    "expm1": (3e-4, torch.expm1),
    "softplus with a threshold": (3, lambda x: F.softplus(x, beta=2, threshold=1)),
    "a mean whose sum overflows": (3000, lambda x: x.abs().mean()),
    "a norm whose squares overflow": (3000, lambda x: F.rms_norm(x, x.shape[-1:], eps=1e-6)),
    "a size beyond the type": (3000, lambda x: x / x.numel()),
}


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", IN_16_BITS)
def test_16_bits_compute_in_float32_inside_an_op(name, dtype):
    size, function = IN_16_BITS[name]
    x = (torch.randn(3, 32768) * size).to(dtype)
    ours = lowered(function, x).simulate(PROBE, (x,))[1]
    assert_same(ours, function(x.float()).to(dtype), rtol=torch.finfo(dtype).eps, atol=1e-7)


class TestAttention:
    @pytest.mark.parametrize("leading", [(), (3,), (2, 3), (2, 2, 3)])
    @pytest.mark.parametrize("how", ["plain", "causal", "masked", "wider values"])
    def test_of_any_rank(self, leading, how):
        def attend(q, k):
            mask = torch.arange(k.shape[-2]) % 3 != 1 if how == "masked" else None
            v = torch.cat([k, k * 2], -1) if how == "wider values" else k * 2
            return F.scaled_dot_product_attention(
                q, k, v, mask if mask is None else mask[None], is_causal=how == "causal"
            )

        calls = [(torch.randn(*leading, 4, 16), torch.randn(*leading, keys, 16)) for keys in (7, 2)]
        check(attend, *calls, dynamic=[None, {len(leading): LENGTH}], build=len(leading) == 1)

    @pytest.mark.parametrize(
        "attend",
        [
            lambda q, k: F.scaled_dot_product_attention(
                F.normalize(q, dim=-1), F.normalize(k, dim=-1), k, scale=8.0
            ),
            lambda q, k: F.scaled_dot_product_attention(y := q * 3, y, k),
            lambda q, k: F.scaled_dot_product_attention(q.float(), k.float(), k.float()).to(q.dtype),
            lambda q, k: F.scaled_dot_product_attention(q, k, k, 100 + torch.arange(32.0).sin()[None]),
        ],
        ids=["a large scale", "a shared product", "cast to float32", "a float32 mask"],
    )
    def test_forms_that_must_not_crash_the_builder(self, attend):
        call = tuple(torch.randn(2, 1, 2, 32, 64).bfloat16())
        check(attend, call, limits={"rtol": 0.02, "atol": 0.02})

    def test_of_rank_3_with_a_dynamic_batch(self):
        calls = [(torch.randn(batch, 4, 16), torch.rand(batch, 4, 4) > 0.3) for batch in (3, 5)]
        check(
            lambda q, mask: F.scaled_dot_product_attention(q, q, q, mask), *calls, dynamic=[{0: LENGTH}] * 2
        )

    @pytest.mark.parametrize("kind", [torch.bool, torch.float16])
    def test_a_row_that_masks_every_key_gives_zeros(self, kind):
        q, allowed = torch.randn(1, 2, 32, 64).half(), torch.rand(32, 32) > 0.5
        allowed[3] = False
        mask = allowed if kind == torch.bool else torch.where(allowed, 0, -torch.inf).half()
        network = lowered(lambda q, mask: F.scaled_dot_product_attention(q, q, q, mask), q, mask)
        assert not network.simulate(PROBE, (q, mask))[1][:, :, 3].any()

    @pytest.mark.parametrize("causal", [False, True])
    def test_stays_one_kernel(self, causal, kernels):
        q, k = (torch.randn(1, 4, length, 64).half() for length in (48, 80))
        mask = None if causal else torch.rand(48, 80) > 0.5
        network = lowered(
            lambda q, k, mask: F.scaled_dot_product_attention(q, k, k, mask, is_causal=causal), q, k, mask
        )
        network.build()
        assert len(attention_kernels(kernels)) == 1

    @pytest.mark.parametrize(
        ("op", "from_last"),
        [
            (lambda *qkv: aten._scaled_dot_product_flash_attention(*qkv, 0.0, True, scale=0.3), True),
            (
                lambda *qkv: aten._scaled_dot_product_flash_attention_for_cpu(*qkv, 0.0, True, scale=0.3),
                False,
            ),
            (
                lambda *qkv: aten._scaled_dot_product_efficient_attention(
                    *qkv, None, False, 0.0, True, scale=0.3
                ),
                False,
            ),
            (
                lambda *qkv: aten._scaled_dot_product_cudnn_attention(
                    *qkv, None, False, 0.0, True, scale=0.3
                ),
                False,
            ),
            (lambda *qkv: aten._scaled_dot_product_attention_math(*qkv, None, 0.0, True, scale=0.3), False),
            (
                lambda *qkv: [
                    aten._efficient_attention_forward(
                        *(x.transpose(1, 2) for x in qkv), None, None, None, None, None, 0.0, 2, scale=0.3
                    )[0].transpose(1, 2)
                ],
                True,
            ),
            (
                lambda *qkv: [
                    aten._flash_attention_forward(
                        *(x.transpose(1, 2) for x in qkv), None, None, 4, 7, 0.0, True, False, scale=0.3
                    )[0].transpose(1, 2)
                ],
                True,
            ),
        ],
        ids=["flash", "flash for a CPU", "efficient", "cuDNN", "math", "efficient forward", "flash forward"],
    )
    def test_in_each_spelling(self, op, from_last):
        """PyTorch's CausalBias documents which of its kernels end their causal mask at the last key."""
        q, k, v = (torch.randn(1, 2, length, 16) for length in (4, 7, 7))
        network = lowered(lambda *qkv: op(*qkv)[0], q, k, v)
        mask = torch.ones(4, 7, dtype=torch.bool).tril(3 if from_last else 0)
        assert_same(
            network.simulate(PROBE, (q, k, v))[1], F.scaled_dot_product_attention(q, k, v, mask, scale=0.3)
        )

    @pytest.mark.parametrize("weights", [False, True])
    def test_in_pytorchs_own_modules(self, weights):
        layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval()
        function = Function(
            lambda self, x, pads: (
                self.layer.self_attn(x, x, x, pads)[1]
                if weights
                else self.layer(x, src_key_padding_mask=pads)
            ),
            layer=layer,
        )
        check(function, (torch.randn(2, 5, 16), torch.arange(5) > torch.tensor([[2], [4]])), build=False)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x + torch.rand_like(x), "aten.rand_like.default in function.0 .* draws random numbers"),
        (lambda x: torch.fft.rfft(x).abs(), "aten._fft_r2c.default in function.0 cannot be converted"),
        (lambda x: x.view(torch.int32), "aten.view.dtype in function.0 .* bytes as another type"),
        (lambda x: x.repeat(1, 600).sort()[0], "aten.sort.default in function.0 .* at most 3840"),
        (
            lambda x: torch.as_strided_copy(x.T, [2], [3]),
            "aten.as_strided_copy.default in function.0 .* a view",
        ),
        (lambda x: x[x > 0], "aten.index.Tensor in function.0 .* depends on the data"),
    ],
    ids=["random", "fft", "bits", "a long sort", "strides", "a size from data"],
)
def test_what_has_no_right_form_is_refused_by_its_op_and_module(function, reason):
    with pytest.raises(BuildError, match=reason):
        lowered(nn.Sequential(Function(lambda self, x: function(x))), torch.randn(2, 8))


@pytest.mark.parametrize("format", ["fp8", "nvfp4"])
def test_a_layer_on_a_row_of_a_flattened_dynamic_axis_builds(format):
    def forward(self, x):
        v = x[None].expand(2, -1, -1)
        return self.fc((F.gelu(v) + v).flatten(0, 1).select(0, 0)[None])

    x = torch.randn(4, 64).half()
    model = quantize(Function(forward, fc=nn.Linear(64, 64).half()), format, x)
    assert trtquant.build(model, (x,), dynamic_shapes=(({0: LENGTH},),), target="sm120").report.kernels
