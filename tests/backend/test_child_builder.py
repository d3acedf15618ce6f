"""The builder in a child process: it builds the same plan, and its end is never the parent's."""

import hashlib
import os
import select
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from models import Function, linear4bit, mlp, quantize
from torch import nn
from torch.export import Dim
from torch.nn import functional

import trtquant
from trtquant.backend import builder
from trtquant.backend.builder_log import capture_log
from trtquant.backend.torch_trt import torch_tensorrt, trt
from trtquant.compiler import builder_process, child_builder
from trtquant.compiler.child_builder import ChildBuilder
from trtquant.compiler.lowered import Lowered
from trtquant.converters.lowerings import activations
from trtquant.core.errors import BuildError
from trtquant.core.target import Target
from trtquant.network import simulator, to_tensorrt
from trtquant.network.description import Describer

pytestmark = pytest.mark.slow
X = torch.randn(4, 64, generator=torch.Generator().manual_seed(0)).half()
linux = pytest.mark.skipif(sys.platform != "linux", reason="it sends signals and sets limits")


class Handmade:
    """A network from TensorRT's own API, with what ``build_plan`` needs of a ``Definition``."""

    def __init__(self, *parts):
        self.builder = trt.Builder(torch_tensorrt.logging.TRT_LOGGER)
        self.network, self.interpreter, self.arrays = self.builder.create_network(0), self, []
        self.optimization_profiles = [self.builder.create_optimization_profile() for _ in range(2)]
        results = [y for part in parts for y in part(self)]
        flat = [self.add("shuffle", self.add("cast", y, trt.float32), reshape_dims=(-1,)) for y in results]
        self.network.mark_output(self.add("concatenation", flat))

    def _populate_trt_builder_config(self):
        config = self.builder.create_builder_config()
        config.max_aux_streams, config.builder_optimization_level = 0, 2
        config.clear_flag(trt.BuilderFlag.TF32)
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, 1 << 30)
        for profile in self.optimization_profiles:
            config.add_optimization_profile(profile)
        return config

    def input(self, dtype, *shape):
        x = self.network.add_input(f"x{self.network.num_inputs}", dtype, shape)
        if -1 in shape:
            x.set_dimension_name(shape.index(-1), "length")
            for profile, ends in zip(self.optimization_profiles, ((4, 6, 8), (9, 16, 32)), strict=True):
                profile.set_shape(x.name, *([end if n < 0 else n for n in shape] for end in ends))
        return x

    def weights(self, values, dtype=np.float32):
        self.arrays.append(np.array(values, dtype))
        return trt.Weights(self.arrays[-1].reshape(-1))

    def constant(self, values, dtype=np.float32):
        return self.add("constant", np.shape(values), self.weights(values, dtype))

    def add(self, kind, *arguments, inputs=None, **attributes):
        """``inputs`` has functions, so that each tensor is made after the layer that reads it."""
        self.last = layer = getattr(self.network, f"add_{kind}")(*arguments)
        for name, value in {"metadata": f"<{kind}>", **attributes}.items():
            setattr(layer, name, value)
        for position, make in (inputs or {}).items():
            layer.set_input(position, make())
        self.last = layer
        return layer.get_output(0)

    def kinds(self):
        layers = map(self.network.get_layer, range(self.network.num_layers))
        return {trt.ILayer.type.__get__(layer).name for layer in layers}


def arithmetic(n):
    x = n.input(trt.float32, 2, -1, 8)
    ones, zeros = n.constant(np.ones((1, 1, 8))), n.constant(np.zeros((1, 1, 8)))
    yield n.add("activation", x, trt.ActivationType.CLIP, alpha=-0.3, beta=0.7)
    yield n.add("unary", n.add("softmax", x, axes=2), trt.UnaryOperation.LOG)
    yield n.add("reduce", n.add("parametric_relu", x, ones), trt.ReduceOperation.MAX, 5, True)
    yield n.add("cumulative", x, n.constant(2, np.int32), trt.CumulativeOperation.SUM, True, True)
    yield n.add("einsum", [x, x], "bic,bjc->bij")
    yield n.add("normalization", x, ones, zeros, 4, epsilon=0.1)
    yield n.add("normalization_v2", x, ones, zeros, 4, epsilon=0.2)
    yield n.add("select", n.add("elementwise", x, zeros, trt.ElementWiseOperation.LESS), x, ones)
    yield n.add("topk", x, trt.TopKOperation.MIN, 3, 4, trt.int64)
    yield n.last.get_output(1)


def movement(n):
    x, indices = n.input(trt.float16, 2, -1, 8), n.input(trt.int32, 2, -1, 8)
    shape, axis = n.add("shape", x), n.constant([1], np.int32)
    turns = {"first_transpose": (1, 0, 2), "reshape_dims": (0, 4, 4), "second_transpose": (2, 0, 1)}
    yield n.add("shuffle", x, **turns)
    yield n.add("shuffle", x, zero_is_placeholder=False, inputs={1: lambda: n.add("shape", x)})
    yield n.add("squeeze", n.add("unsqueeze", n.add("concatenation", [x, x], axis=2), axis), axis)
    later = {2: lambda: n.add("shape", x), 4: lambda: n.constant(1.5, np.float16)}
    yield n.add("slice", x, (0, -1, 2), (1, 1, 1), (1, 1, 2), mode=trt.SampleMode.FILL, inputs=later)
    yield n.add("slice", x, (1,), (3,), (2,), axes=(2,))
    yield n.add("identity", x, inputs={0: lambda: n.add("cast", x, trt.bfloat16)})
    yield n.add("gather", x, n.constant([3, 1], np.int32), 2)
    yield n.add("gather_v2", x, indices, trt.GatherMode.ELEMENT, axis=2)
    yield n.add("scatter", x, indices, x, trt.ScatterMode.ELEMENT, axis=2)
    ramp = {0: lambda: shape, 1: lambda: n.constant(1.0), 2: lambda: n.constant([1, 2, 3])}
    yield n.add("fill", (1,), trt.FillOperation.LINSPACE, trt.float32, inputs=ramp)
    yield n.add("fill", (5,), trt.FillOperation.LINSPACE, trt.float32, alpha=0.5, beta=2.0)
    yield n.add("fill", (5,), trt.FillOperation.LINSPACE, trt.int64, alpha=2**40 + 1, beta=3)


def spatial(n):
    x, kernel = n.input(trt.float32, 1, 4, 12, 12), np.arange(48).reshape(4, 2, 3, 2)
    how = {"num_groups": 2, "stride_nd": (2, 1), "dilation_nd": (1, 2), "padding_nd": (1, 0)}
    yield n.add("convolution_nd", x, 4, (3, 2), n.weights(kernel), n.weights([1, 2, 3, 4]), **how)
    how = {"num_groups": 2, "pre_padding": (1, 0), "post_padding": (0, 1)}
    yield n.add("convolution_nd", x, 4, (3, 2), trt.Weights(), inputs={1: lambda: n.constant(kernel)}, **how)
    yield n.add("deconvolution_nd", x, 4, (3, 2), n.weights(kernel), stride_nd=(2, 2), **how)
    how = {"stride_nd": (2, 2), "padding_nd": (1, 1), "average_count_excludes_padding": False}
    how["padding_mode"] = trt.PaddingMode.EXPLICIT_ROUND_UP
    yield n.add("pooling_nd", x, trt.PoolingType.AVERAGE, (3, 3), **how)
    yield n.add("padding_nd", x, (1, 2), (0, 3))
    yield n.add(
        "scale_nd", x, trt.ScaleMode.CHANNEL, *map(n.weights, ([1, 2, 3, 4], [4, 3, 2, 1], [1] * 4)), 1
    )
    corners = trt.ResizeCoordinateTransformation.ALIGN_CORNERS
    how = {"resize_mode": trt.InterpolationMode.LINEAR, "coordinate_transformation": corners}
    yield n.add("resize", x, shape=(1, 4, 20, 20), **how)
    yield n.add("resize", x, scales=(1, 1, 2, 1.5), nearest_rounding=trt.ResizeRoundMode.CEIL)
    yield n.add("resize", x, inputs={1: lambda: n.constant([1, 4, 6, 6], np.int64)})
    yield n.add("grid_sample", x, n.input(trt.float32, 1, 5, 5, 2), align_corners=True)


def packed_inputs(n):
    x, one, half = n.input(trt.float16, -1, 128), n.constant(0.5), trt.float16

    def product(a, b):
        return n.add("matrix_multiply", a, trt.MatrixOperation.NONE, b, trt.MatrixOperation.TRANSPOSE)

    def dequantize(codes, scales, dtype=half, **how):
        return n.add("dequantize", codes, scales, dtype, **how)

    rounded = dequantize(n.add("quantize", x, one, trt.fp8), one)
    yield product(rounded, dequantize(n.input(trt.fp8, 64, 128), one))
    yield product(x, dequantize(n.input(trt.int4, 64, 128), n.input(half, 64, 2), axis=1))
    codes = n.add("dynamic_quantize", x, 1, 16, trt.fp4, trt.fp8, inputs={1: lambda: n.constant(0.25)})
    rounded = dequantize(codes, dequantize(n.last.get_output(1), one), axis=1)
    scales = dequantize(n.input(trt.fp8, 64, 8), one)
    yield product(rounded, dequantize(n.input(trt.fp4, 64, 128), scales, axis=1))
    codes = n.add("dynamic_quantize_v2", x, (1, 32), trt.fp8, trt.e8m0)
    rounded = dequantize(codes, n.last.get_output(1), block_shape=(1, 32))
    yield product(rounded, dequantize(n.input(trt.fp8, 64, 128), n.input(trt.e8m0, 64, 4), axis=1))


def attention(n):
    q, softmax = n.input(trt.float16, 1, 2, 16, 64), trt.AttentionNormalizationOp.SOFTMAX
    k, v = (n.input(trt.float16, *q.shape) for _ in range(2))
    yield n.add("attention_v2", q, k, v, softmax, trt.CausalMaskKind.UPPER_LEFT, name="causal")
    y = n.add("attention_v2", q, k, v, softmax, trt.CausalMaskKind.NONE, decomposable=True)
    masked, flags = n.last, n.input(trt.bool, 1, 1, 16, 16)
    masked.mask = n.add("unary", flags, trt.UnaryOperation.NOT)
    yield y
    step = n.constant(0.5, np.float16)
    rounded = [n.add("dequantize", n.add("quantize", x, step, trt.fp8), step, trt.float16) for x in (q, k, v)]
    how = {"normalization_quantize_to_type": trt.fp8, "normalization_quantize_scale": step}
    how["decomposable"] = True
    yield n.add("attention_v2", *rounded, softmax, trt.CausalMaskKind.NONE, **how)
    cache = n.input(trt.float16, 1, 2, 32, 64)
    n.network.mark_output(n.add("kv_cache_update", cache, q, n.input(trt.int32, 1), trt.KVCacheMode.LINEAR))


def sizes_from_values(n):
    x, size = n.input(trt.float32, 8), n.input(trt.int64, 1)
    for profile in n.optimization_profiles:
        profile.set_shape_input(size.name, (2,), (3,), (8,))
    yield n.add("slice", x, (0,), (1,), (1,), inputs={2: lambda: size})


def only_on_standard_tensorrt(n):
    yield n.add("non_zero", n.input(trt.float32, 8), trt.int64)


def least(n):
    yield n.add("unary", n.input(trt.float32, -1), trt.UnaryOperation.EXP)


PARTS = [arithmetic, movement, spatial, packed_inputs, attention, sizes_from_values]


def code_of(plan):
    """The plan without the tables of tensors at its ends, whose numbering varies even within one process."""
    assert len(plan) > 100_000
    return len(plan), hashlib.sha256(plan[16384:-16384]).hexdigest()


def built(definition, build=builder.in_this_process):
    with tempfile.TemporaryFile() as file:
        log = builder.build_plan(definition, Target(120), file, build=build)
        file.seek(0)
        return code_of(file.read()), log.kernels, log.totals, log.errors


def in_child(meanwhile=lambda: None, on_wait=None):
    return ChildBuilder(meanwhile, on_wait)


@pytest.fixture
def started(monkeypatch):
    processes, popen = [], subprocess.Popen
    monkeypatch.setattr(
        subprocess, "Popen", lambda *a, **k: processes.append(popen(*a, **k)) or processes[-1]
    )
    return processes


@pytest.fixture(scope="module")
def lowered():
    rows = ({0: Dim("rows", min=1, max=64)},)
    return trtquant.lower(quantize(mlp(), "nvfp4", X), (X,), dynamic_shapes=rows, target="sm120")


def build(lowered, **options):
    options = {"self_check": True, "sample": False, "weight_streaming": False} | options
    return lowered._build(Path(tempfile.gettempdir()), None, **options)


@pytest.mark.parametrize("part", PARTS)
def test_the_plan_and_the_log_are_those_of_a_build_in_this_process(part):
    made = Handmade(part)
    assert built(made, in_child()) == built(made)


def test_those_networks_hold_every_kind_of_layer():
    kinds = Handmade(*PARTS, only_on_standard_tensorrt).kinds()
    assert kinds >= simulator._KERNELS.keys() | {kind.removesuffix("_V2") for kind in to_tensorrt._CALLS}


@pytest.mark.parametrize("weight_streaming", [False, True])
def test_an_engine_is_the_same(lowered, weight_streaming):
    ours, theirs = (build(lowered, in_child=how, weight_streaming=weight_streaming) for how in (True, False))
    assert (ours.report, code_of(ours.plan)) == (theirs.report, code_of(theirs.plan))
    assert (ours.report.self_check.verified > 0, ours.report.layers[0].fused) == (True, True)


def test_the_converters_layers_are_the_same():
    def block(m, x):
        q = functional.layer_norm(m.fc(x), (64,)).unflatten(2, (2, 32)).transpose(1, 2)
        y = functional.scaled_dot_product_attention(q, q, q, attn_mask=x[:, None, None, :, 0] > 0)
        return m.convolution(y)[:, :, 1:].cumsum(2) + torch.arange(x.shape[1] - 1).view(-1, 1)

    model = Function(block, fc=linear4bit(nn.Linear(64, 64)), convolution=nn.Conv2d(2, 2, 1)).bfloat16()
    x, shapes = torch.randn(2, 5, 64).bfloat16(), (({1: Dim("length", min=3, max=16)},),)
    definition = trtquant.lower(model, (x,), dynamic_shapes=shapes, target="sm120")._definition
    assert built(definition, in_child()) == built(definition)


def test_what_cannot_be_carried_is_an_error():
    def unknown(n):
        yield n.add("lrn", n.input(trt.float32, 1, 4, 4, 4), 3, 1.0, 1.0, 1.0, name="odd")

    with pytest.raises(BuildError, match=r"^odd: a LRN layer cannot be sent"):
        built(Handmade(unknown), in_child())


def test_an_attribute_that_is_lost_is_an_error(monkeypatch):
    made = Handmade(arithmetic, only_on_standard_tensorrt)
    config, describer = made._populate_trt_builder_config(), Describer(trt)
    ignoring = trt.INormalizationLayer.epsilon.setter(lambda layer, value: None)
    with capture_log(quiet=True):
        data = describer.describe(made.network, config, made.optimization_profiles)
        to_tensorrt.rebuild(trt, made.builder, data, describer.buffers)
        monkeypatch.setattr(trt.INormalizationLayer, "epsilon", ignoring)
        with pytest.raises(BuildError, match=r"Normalization\].*epsilon.* would build another network"):
            to_tensorrt.rebuild(trt, made.builder, data, describer.buffers)


def test_a_refusal_names_the_op_with_no_build_in_this_process(monkeypatch):
    def as_codes(net, x, activation, *rest):
        scale = net.floats(1.0)
        codes = net.add("quantize", rounded(net, x, activation, *rest), scale, trt.fp8)
        return net.dequantize(codes, scale, x.dtype)

    rounded = activations.rounded
    monkeypatch.setattr(activations, "rounded", as_codes)
    monkeypatch.setattr("trtquant.converters.workarounds.mixed_dequantize.as_plain_floats", lambda net, x: x)
    lowered = trtquant.lower(quantize(mlp(), "fp8", X), (X,), target="sm120", requantize="int4", include="2")
    with pytest.raises(BuildError, match=r"^2 \(trtquant.linear.default\): TensorRT could not build") as here:
        build(lowered, self_check=False)
    monkeypatch.setattr(builder.plan_stream, "build", lambda *_: pytest.fail("it built in this process"))
    with pytest.raises(BuildError) as there:
        build(lowered, self_check=False, in_child=True)
    assert str(there.value) == str(here.value)


@linux
@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("SIGSEGV", r"crashed \(Segmentation fault\) .* Try again"),
        ("SIGKILL", "was killed .* lack of memory"),
    ],
)
def test_a_crash_or_a_kill_is_an_error(name, message, started):
    with pytest.raises(BuildError, match=f"^the builder's process {message}"):
        built(Handmade(least), in_child(lambda: started[0].send_signal(getattr(signal, name))))


@pytest.mark.parametrize("error", [KeyboardInterrupt, TimeoutError])
def test_an_exception_while_waiting_ends_the_child(lowered, error, started):
    def on_wait():
        psutil.Process(started[0].pid).suspend()
        if next(ticks) == 2:
            raise error

    ticks = iter(range(3))
    with pytest.raises(error):
        build(lowered, self_check=False, in_child=True, on_wait=on_wait)
    assert started[0].returncode not in (None, 0)


def test_a_failed_self_check_ends_the_child(lowered, started, monkeypatch):
    monkeypatch.setattr(Lowered, "_self_check", lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        build(lowered, in_child=True)
    assert started[0].returncode not in (None, 0)


def test_the_child_exits_when_its_parents_pipe_closes(started):
    with pytest.raises(BuildError, match="exited with status 1"):
        built(Handmade(arithmetic), in_child(lambda: started[0].stdin.close()))


@linux
def test_the_child_ends_with_its_parent_though_another_process_holds_the_pipe():
    start = "import subprocess, sys, tempfile; subprocess.run(sys.argv[1:], stdout=tempfile.TemporaryFile())"
    command = [sys.executable, "-c", start, sys.executable, "-P", builder_process.__file__]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE) as parent:
        parent.stdin.write(b" " * (1 << 20))  # This returns once the child is reading.
        parent.stdin.flush()
        parent.kill()
        assert select.select([parent.stderr], [], [], 30)[0]
        assert parent.stderr.read() == b""


@linux
@pytest.mark.parametrize(
    ("limit", "message"), [(1000, "could not write the plan"), (10, "log could not be written")]
)
def test_a_full_disk_is_an_error(lowered, limit, message, started, monkeypatch):
    def limit_files(_):
        psutil.Process(started[0].pid).rlimit(psutil.RLIMIT_FSIZE, (limit, limit))

    monkeypatch.setattr(Lowered, "_self_check", limit_files)
    with pytest.raises(BuildError, match=message):
        build(lowered, in_child=True)


def test_the_child_imports_what_its_parent_did_and_no_torch(tmp_path, monkeypatch):
    """The application has put its own copy of trtquant on ``sys.path``, and taken it off again."""
    copy = tmp_path / "plugins" / "trtquant"
    shutil.copytree(Path(trtquant.__file__).parent, copy, ignore=shutil.ignore_patterns("converters"))
    with (copy / "backend" / "plan_stream.py").open("a") as file:
        file.write(
            "import os, sys\nos.write(1, b'chatter')\nopen('imported', 'w').write(' '.join(sys.modules))\n"
        )
    for name in ("numpy", "torch", "json", "tensorrt", "tensorrt_rtx", "trtquant"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('the wrong module')")
    made = Handmade(least)
    expected = built(made)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", os.pathsep + ".")
    monkeypatch.setattr(sys, "path", ["", str(tmp_path), *sys.path])
    monkeypatch.setattr(trtquant, "__file__", str(copy / "__init__.py"))
    assert built(made, in_child()) == expected
    imported = set(Path("imported").read_text().split())
    assert imported & {"trtquant", "torch", "torch_tensorrt", "pydantic"} == {"trtquant"}


@pytest.mark.parametrize(
    ("owner", "name", "value", "message"),
    [
        (sys, "frozen", True, "no Python interpreter"),
        (sys, "executable", "missing-python", "missing-python could not be started"),
        (child_builder, "VERSION", "0.1", "TensorRT has changed to .* Restart it"),
    ],
)
def test_a_child_that_cannot_do_the_work(owner, name, value, message, monkeypatch):
    monkeypatch.setattr(owner, name, value, raising=False)
    with pytest.raises(BuildError, match=message):
        built(Handmade(least), in_child())


@pytest.mark.parametrize(("visible", "chosen"), [(None, "1"), ("3,GPU-ab", "GPU-ab")])
def test_the_child_sees_only_the_current_gpu(visible, chosen, monkeypatch):
    monkeypatch.setattr(os, "environ", {"CUDA_VISIBLE_DEVICES": visible} if visible else {})
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 1)
    assert child_builder._environment() == {"CUDA_VISIBLE_DEVICES": chosen}
