"""Graphs that call bitsandbytes' ops themselves. The same ops, run eagerly, give the expected values."""

import bitsandbytes as bnb
import pytest
import torch
from bitsandbytes import functional
from models import Function, eager, error, exported, linear4bit, mlp, quantize
from torch import nn
from torch.export import Dim
from zoo import WEIGHT_ONLY, linear8bit

import trtquant

ops = torch.ops.bitsandbytes
N, K = 512, 1024


def check(model, *inputs, limit=WEIGHT_ONLY, bits=None, strict=False, **options):
    """Lowers the exported program and builds it. ``bits`` bounds what the plan holds for each weight."""
    expected = eager(model, *inputs)
    lowered = trtquant.lower(exported(model, *inputs, strict=strict, **options), target="sm120")
    report = lowered.build().report
    assert error(lowered.simulate(*inputs), expected) <= limit
    if bits is not None:
        assert report.weight_bytes < 1.02 * bits * N * K / 8 + 8192
    return report


def four_bit(function, **options):
    data, state = functional.quantize_4bit(torch.randn(N, K).half() / 30, **{"quant_type": "nf4"} | options)
    return Function(function, data=data, state=state)


def eight_bit(function):
    codes, maxima, _ = functional.int8_vectorwise_quant(torch.randn(N, K).half() / 30)
    return Function(function, codes=codes, maxima=maxima, bias=torch.randn(N).half())


@pytest.fixture
def x():
    return torch.randn(8, K).half()


@pytest.mark.slow
@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(
    "options", [{}, {"quant_type": "fp4"}, {"storage": torch.bfloat16, "blocksize": 128}]
)
def test_a_strict_export_of_linear4bit(x, nested, options):
    model = nn.Sequential(linear4bit(nn.Linear(K, N).half(), nested=nested, **options))
    report = check(
        model, x, strict=True, bits=4.15 if nested else 4.5, dynamic_shapes=({0: Dim("rows", max=64)},)
    )
    assert [(row.name, row.format) for row in report.layers] == [("0", options.get("quant_type", "nf4"))]


@pytest.mark.skipif(not functional.has_avx512bf16(), reason="bitsandbytes repacks only with AVX512-BF16")
@pytest.mark.parametrize("has_run", [False, True])
@pytest.mark.slow
def test_a_strict_export_with_the_cpu_repacking(x, has_run, tmp_path):
    layer = linear4bit(nn.Linear(K, N, bias=False).half(), nested=True)
    expected = eager(layer, x)
    layer.support_avx512bf16_for_cpu = True
    if has_run:
        eager(layer, x)
    torch.export.save(exported(layer, x, strict=True), tmp_path / "model.pt2")
    lowered = trtquant.lower(torch.export.load(tmp_path / "model.pt2"), target="sm120")

    assert lowered.build().report.weight_bytes < 4.55 * N * K / 8
    assert error(lowered.simulate(x), expected) < WEIGHT_ONLY


def with_out(op, shape, dtype, *args):
    out = torch.empty(shape, dtype=dtype)
    op.out(*args, out)
    return out


FOUR_BIT_CALLS = {
    "gemm": lambda m, x: bnb.matmul_4bit(x, m.data.t(), m.state),
    "gemv": lambda m, x: functional.gemv_4bit(x[:1], m.data.t(), state=m.state),
    "dequantize": lambda m, x: x @ functional.dequantize_4bit(m.data, m.state).t(),
    "dequantize, no product": lambda m, x: x[0] * functional.dequantize_4bit(m.data, m.state),
}


@pytest.mark.slow
@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("call", FOUR_BIT_CALLS)
def test_4bit_ops(x, call, nested, portable_kernels):
    check(four_bit(FOUR_BIT_CALLS[call], compress_statistics=nested), x, bits=4.15 if nested else 4.5)


def test_a_module_that_calls_the_ops_needs_no_export(x):
    model = four_bit(FOUR_BIT_CALLS["gemm"])
    for given in (model, trtquant.prepare(model, target="sm120")):
        assert error(trtquant.lower(given, (x,), target="sm120").simulate(x), eager(model, x)) < WEIGHT_ONLY


@pytest.mark.parametrize("owner", ["layer", "bare"])
@pytest.mark.parametrize("call", ["gemm", "dequantize"])
@pytest.mark.slow
def test_a_4bit_parameter_passed_to_the_ops(x, owner, call):
    def forward(m, x):
        weight = m.fc.weight if owner == "layer" else m.w
        if call == "gemm":
            return bnb.matmul_4bit(x, weight.t(), weight.quant_state)
        return x @ functional.dequantize_4bit(weight.data, weight.quant_state).t()

    layer = linear4bit(nn.Linear(K, N).half(), nested=True)
    model = Function(forward, **({"fc": layer} if owner == "layer" else {"w": layer.weight}))
    lowered = trtquant.lower(model, (x,), target="sm120")

    assert lowered.build().report.weight_bytes < 4.2 * N * K / 8
    assert error(lowered.simulate(x), eager(model, x)) < WEIGHT_ONLY


@pytest.fixture
def portable_kernels():
    """Its AVX512 gemv wants repacked weights, ``.out`` is for CUDA, and a fake kernel takes no shape."""
    with torch.library._scoped_library("bitsandbytes", "IMPL") as library:
        portable = torch.library.get_kernel("bitsandbytes::gemv_4bit", "IPU")
        library.impl("gemv_4bit", portable.call_boxed, "CPU", with_keyset=True, allow_override=True)
        for name in ("gemv_4bit", "dequantize_4bit", "dequantize_blockwise"):

            def kernel(*args, name=name):
                args[-1].copy_(getattr(ops, name).default(*args[:-1]))

            library.impl(f"{name}.out", kernel, "CPU", allow_override=True)
        torch.library.register_fake(
            "bitsandbytes::dequantize_4bit.out", lambda *_: None, lib=library, allow_override=True
        )
        yield


OUT_CALLS = {
    "gemv": lambda m, x: with_out(
        ops.gemv_4bit, (1, N), x.dtype, x[:1], m.data, [N, K], m.state.absmax, m.state.code, 64
    ),
    "dequantize": lambda m, x: (
        x
        @ with_out(
            ops.dequantize_4bit, (N, K), x.dtype, m.data, m.state.absmax, 64, "nf4", [N, K], x.dtype
        ).t()
    ),
}


@pytest.mark.parametrize("call", OUT_CALLS)
@pytest.mark.slow
def test_4bit_out_forms(x, call, portable_kernels):
    check(four_bit(OUT_CALLS[call]), x, bits=4.5)


@pytest.mark.parametrize("form", ["default", "out"])
@pytest.mark.slow
def test_dequantize_blockwise(x, form, portable_kernels):
    def forward(m, x):
        args = m.data, m.state.absmax, m.state.code, 256, x.dtype
        out = (
            ops.dequantize_blockwise(*args)
            if form == "default"
            else with_out(ops.dequantize_blockwise, (N, K), x.dtype, *args)
        )
        return nn.functional.linear(x, out)

    data, state = functional.quantize_blockwise(torch.randn(N, K), blocksize=256)
    check(Function(forward, data=data, state=state), x, bits=8.125)


@pytest.mark.slow
def test_quantizing_a_constant_gives_a_packed_weight(x):
    def by_4bit(m, x):
        data, absmax = ops.quantize_4bit(m.w, 64, "nf4", torch.uint8)
        return ops.gemm_4bit(x, data, [N, K], absmax, 64, "nf4")

    def by_blockwise(m, x):
        data, absmax = ops.quantize_blockwise(m.w, m.table, 256)
        return x @ ops.dequantize_blockwise(data, absmax, m.table, 256, x.dtype).t()

    def by_int8(m, x):
        codes, maxima, _ = ops.int8_vectorwise_quant(m.w)
        return x @ ops.int8_vectorwise_dequant(codes, maxima).half().t()

    members = {"w": nn.Parameter(torch.randn(N, K).half()), "table": functional.create_dynamic_map()}
    for forward, bits in ((by_4bit, 4.5), (by_blockwise, 8.125), (by_int8, 8)):
        check(Function(forward, **members), x, bits=bits)


@pytest.mark.parametrize("op", ["4bit", "blockwise"])
@pytest.mark.slow
def test_codes_that_are_inputs(op):
    def forward(m, codes, absmax, y):
        if op == "4bit":
            return m.fc(y) * ops.dequantize_4bit(codes, absmax, 64, "nf4", [5, 30], y.dtype)
        return m.fc(y) * ops.dequantize_blockwise(codes, absmax, m.table, 64, y.dtype)

    model = Function(forward, fc=linear4bit(nn.Linear(64, 30)), table=functional.create_dynamic_map())
    codes = torch.randint(256, (75, 1) if op == "4bit" else (5, 30), dtype=torch.uint8)
    check(model, codes, torch.rand(3), torch.randn(5, 64), limit=1e-6, strict=True)


@pytest.mark.slow
@pytest.mark.parametrize("threshold", [0.0, 3.0])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_strict_export_of_llm_int8(threshold, dtype):
    x = torch.randn(2, 8, K).to(dtype)
    x[0, 3, 5] = 60
    model = nn.Sequential(linear8bit(nn.Linear(K, N).to(dtype), threshold))
    report = check(model, x, strict=True, bits=8, dynamic_shapes=({1: Dim("length", max=64)},))

    (row,) = report.layers
    assert (row.name, row.input_format, row.exact, row.fused) == ("0", "int8", True, True)
    assert ("reaches 3 in any row stays unquantized" in row.note) == bool(threshold)


def by_steps(m, x, matmul=ops.int8_linear_matmul):
    codes, maxima, _ = ops.int8_vectorwise_quant(x)
    return ops.int8_mm_dequant(matmul(codes, m.codes), maxima, m.maxima, torch.float16, m.bias)


def with_fixed_outliers(m, x):
    columns = torch.tensor([3, 700])
    codes, maxima, _ = ops.int8_vectorwise_quant(x * torch.ones(K).half().index_fill(0, columns, 0))
    return ops.int8_mixed_scaled_mm(x * 9, codes, m.codes, maxima, m.maxima, columns, m.bias)[0]


def without_outlier_product(m, x):
    codes, maxima, _ = ops.int8_vectorwise_quant(x.clone(), 2.5)
    return ops.int8_scaled_mm(codes, m.codes, maxima, m.maxima)


INT8_CALLS = {
    "steps": by_steps,
    "steps, out": lambda m, x: by_steps(
        m, x, lambda a, b: with_out(ops.int8_linear_matmul, (a.shape[0], N), torch.int32, a, b)
    ),
    "dequant": lambda m, x: x @ ops.int8_vectorwise_dequant(m.codes, m.maxima).half().t(),
    "both ways": lambda m, x: by_steps(
        m, ops.int8_vectorwise_dequant(*ops.int8_vectorwise_quant(x)[:2]).half()
    ),
    "fixed outliers": with_fixed_outliers,
    "outliers dropped": without_outlier_product,
}


@pytest.mark.slow
@pytest.mark.parametrize("call", INT8_CALLS)
def test_int8_ops(x, call):
    check(
        eight_bit(INT8_CALLS[call]), x, limit=0.004, bits=8.1, dynamic_shapes=(({0: Dim("rows", max=64)},),)
    )


def test_the_integer_product_is_exact():
    codes = torch.randint(-128, 128, (8, K), dtype=torch.int8)
    report = check(eight_bit(lambda m, a: ops.int8_linear_matmul(a, m.codes)), codes, limit=0, bits=8)
    assert report.layers[0].fused


def updated(m, x):
    parameter = x.float()
    ops.optimizer_update_32bit(
        "momentum",
        x.float(),
        parameter,
        x.float(),
        None,
        None,
        0.0,
        0.0,
        0.9,
        0.9,
        0.0,
        0.0,
        1e-8,
        0.0,
        1,
        0.1,
        1.0,
    )
    return parameter


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (updated, "optimizer_update_32bit serves training"),
        (lambda m, x: ops.int8_double_quant(x)[0], "int8_double_quant serves training"),
        (
            lambda m, x: ops.quantize_4bit(x, 64, "nf4", torch.uint8)[1],
            "quantize_4bit quantizes a value that is computed",
        ),
        (lambda m, x: ops.quantize_blockwise(x, m.state.code, 64)[1], "quantize_blockwise quantizes a value"),
        (lambda m, x: ops.int8_vectorwise_quant(x, 3.0)[2], "reads the outliers"),
        (
            lambda m, x: ops.gemm_4bit(x, m.data, [N, K], x.float().flatten(), 64, "nf4"),
            "are inputs of the graph",
        ),
    ],
)
def test_refusals_say_why(x, forward, message):
    with pytest.raises(trtquant.TrtQuantError, match=message):
        trtquant.lower(four_bit(forward), (x,), target="sm120")


def test_layers_of_one_shape_each_get_a_row():
    x = torch.randn(4, 64).half()
    program = exported(quantize(mlp(), "nf4"), x, strict=True)
    assert [row.name for row in trtquant.inspect(program, target="sm120").layers] == ["0", "2"]
