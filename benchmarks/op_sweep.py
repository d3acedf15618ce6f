"""Sweeps PyTorch's own operator samples through `lower` and the simulator, against eager.

    python benchmarks/op_sweep.py [OP ...]   the counts in docs/evidence.md, or those of some ops
    --stock    use Torch-TensorRT's own decompositions and converters
    --build    also run the builder on each network
    --onnx     also run each network's ONNX file in ONNX Runtime

A case is one sample in one type and one form: its tensors as inputs, some of them as constants, or with
dynamic shapes, which are then tried at a second size. The exit status is 1 if a case is wrong or crashes,
or if the whole sweep gets less than 95% right. `make sweep` runs all of it, and `make test` an eighth.
"""

import argparse
import collections
import itertools
import logging
import random
import re
import sys
import tempfile
import warnings
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import onnxruntime
import torch
from optimum import quanto
from torch import nn
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_utils import SEED
from torch.testing._internal.opinfo.core import BinaryUfuncInfo, ReductionOpInfo, SampleInput, UnaryUfuncInfo
from torch.utils import _pytree as pytree

import trtquant
from trtquant.backend import boundary, decomposition, definition, ranges
from trtquant.backend.driverless import answering_device_queries
from trtquant.backend.torch_trt import torch_tensorrt, trt
from trtquant.core.errors import BuildError, InputError
from trtquant.core.target import Target
from trtquant.network.from_tensorrt import read_network
from trtquant.network.simulator import simulate

# What an inference model does not hold, or has no one right result.
LEFT_OUT = {
    "random": r"rand.*|.*dropout.*|bernoulli|multinomial|.*normal|cauchy|exponential|geometric|uniform"
    r"|rrelu|fractional_max_pool.d",
    "uninitialized": r"(new_)?empty.*|resize.*",
    "training": r".*loss|.*backward|.*cross_entropy.*|kl_div|_batch_norm_with_update"
    r"|_native_batch_norm_legit",
    "factorizations": r"linalg\.(?!cross|diagonal|vecdot|vector_norm|multi_dot).*|cholesky.*|geqrf|lu.*|ormqr"
    r"|svd.*|pca_lowrank|pinverse|norm.nuc|triangular_solve|logdet|matrix_exp",
    "signal processing": r"fft\.(?!i?fftshift).*|i?stft|signal\..*",
    "special functions": r"special\.(?!ndtr$|entr|xlog1py|erfcx|log_ndtr).*"
    r"|.*gamma.*|i0|erfinv|nextafter|frexp|gcd|lcm",
    "statistics": r"hist.*|bincount|(nan)?quantile|nanmedian|mode|unique.*|cov|corrcoef|hash_tensor",
    "sparse or masked tensors": r"sparse\..*|to_sparse|masked\..*|_segment_reduce",
    "Python results": r"item|allclose|equal|broadcast_shapes",
    "only on a GPU": r"jiterator.*|torch\._scaled_mm.*|.*_(flash|efficient)_attention_forward|chalf",
}
# How many samples each op gets in each type. It also gets one in two of the other types.
TYPES = {torch.float32: 3, torch.int64: 1, torch.float16: 1}
OTHER_TYPES = (torch.bfloat16, torch.int32, torch.bool, torch.uint8, torch.float64)
FORMS = ("inputs", "dynamic", "constants")
SCALARS = (3, 0.5, -2, 65536, 1e-3)
# Which of several equal values these name is not defined.
UNSTABLE = ("topk", "sort", "kthvalue", "median")
OUTCOMES = ("right", "refused", "wrong", "crashed")
LEAST_RIGHT = 0.95


def short_name(op):
    return op.name.removeprefix("nn.functional.")


OPS = {
    op.full_name: op
    for op in op_db
    if not any(re.fullmatch("|".join(LEFT_OUT.values()), name) for name in (short_name(op), op.full_name))
}


@dataclass
class Case:
    name: str
    op: object
    sample: SampleInput
    form: str


def cases(name):
    op, chooser = OPS[name], random.Random(name)
    for dtype, count in (TYPES | dict.fromkeys(chooser.sample(OTHER_TYPES, 2), 1)).items():
        if op.supports_dtype(dtype, "cpu"):
            torch.default_generator.manual_seed(0)
            samples = [s for s in pytorchs_samples(op, dtype) if is_inference(op, s)]
            chosen = [
                *chooser.sample(samples, min(count, len(samples))),
                *extra_samples(op, dtype, samples, chooser),
            ]
            forms = itertools.islice(itertools.cycle(FORMS), chooser.randrange(3), None)
            for index, (sample, form) in enumerate(zip(chosen, forms, strict=False)):
                yield Case(f"{name} {str(dtype)[6:]} {index} {form}", op, sample, form)


def pytorchs_samples(op, dtype):
    """What ``op.sample_inputs`` gives. It also reads the call stack for each sample, which takes minutes."""
    samples = iter(op.sample_inputs_func(op, "cpu", dtype, False))
    while True:
        for seed in (torch.default_generator.manual_seed, random.seed, np.random.seed):
            seed(SEED)
        if (sample := next(samples, None)) is None:
            return
        yield sample


def is_inference(op, sample):
    is_training = "batch_norm" in op.name and (
        sample.kwargs.get("training") or True in [a is True for a in sample.args]
    )
    has_dropout = sample.kwargs.get("dropout_p") or ("multi_head" in op.name and sample.args[9])
    return not (is_training or has_dropout or sample.kwargs.get("max_norm"))


def extra_samples(op, dtype, samples, chooser):
    """PyTorch's samples have few Python scalars, and only small tensors of small values."""
    x = next((s.input for s in samples if isinstance(s.input, torch.Tensor) and s.input.numel() > 3), None)
    if x is None:
        return
    if isinstance(op, BinaryUfuncInfo) and dtype in (torch.float32, torch.int64, torch.float16):
        yield from (SampleInput(x, n, **samples[0].kwargs) for n in chooser.sample(SCALARS, 2))
    if dtype in (torch.float16, torch.bfloat16):
        if isinstance(op, UnaryUfuncInfo):
            values = torch.logspace(-4, 4, 200)
            yield SampleInput(torch.cat([values, -values]).to(dtype), *samples[0].args, **samples[0].kwargs)
        elif isinstance(op, ReductionOpInfo) or re.search("soft(max|min)|logsumexp|cumsum", op.name):
            yield SampleInput((torch.randn(2, 32768) * 30 + 5).to(dtype), dim=-1)


@cache
def quantized_layer():
    """`lower` takes only a model that has one."""
    model = nn.Sequential(nn.Linear(16, 16, bias=False))
    quanto.quantize(model, weights=quanto.qint8)
    quanto.freeze(model)
    return trtquant.prepare(model, target="sm120")


class Model(nn.Module):
    def __init__(self, case, layer):
        super().__init__()
        self.op, self.layer = case.op, layer
        self.leaves, self.spec = pytree.tree_flatten(
            (case.sample.input, case.sample.args, case.sample.kwargs)
        )
        self.places = [i for i, leaf in enumerate(self.leaves) if isinstance(leaf, torch.Tensor)]
        if case.form == "constants" and len(self.places) > 1:
            constant = self.places[1:] if len(case.name) % 3 else self.places[:1]
            self.places = [i for i in self.places if i not in constant]
        self.examples = tuple(self.leaves[i].detach().clone() for i in self.places)
        for i, leaf in enumerate(self.leaves):
            if isinstance(leaf, torch.Tensor):
                self.leaves[i] = None
                self.register_buffer(f"constant{i}", None if i in self.places else leaf.detach().clone())

    def forward(self, probe, tensors):
        given = dict(zip(self.places, tensors, strict=True))
        leaves = [given.get(i, getattr(self, f"constant{i}", leaf)) for i, leaf in enumerate(self.leaves)]
        x, args, kwargs = pytree.tree_unflatten(
            pytree.tree_map_only(torch.Tensor, torch.clone, leaves), self.spec
        )
        results = [leaf for leaf in pytree.tree_leaves(self.op(x, *args, **kwargs)) if leaf is not None]
        return self.layer(probe), *results


def exported(model, case, probe):
    shapes = None
    if case.form == "dynamic":
        auto = torch.export.Dim.AUTO
        axes = [{i: auto(max=2 * n) for i, n in enumerate(x.shape) if n > 1} for x in model.examples]
        if "conv" in case.op.name:  # A kernel's size is fixed.
            axes[1:] = [{} for _ in axes[1:]]
        shapes = (None, tuple(axes))
    return torch.export.export(model, (probe, model.examples), dynamic_shapes=shapes)


def calls(model, program, probe):
    """The example, and where export and eager accept one, a call with larger dynamic axes."""
    yield model.examples, model(probe, model.examples)
    inputs = [node.meta["val"] for node in program.graph.find_nodes(op="placeholder")]
    larger = list(model.examples)
    for place, value in enumerate(inputs[len(inputs) - len(larger) :]):
        for axis, size in enumerate(value.shape):
            if isinstance(size, torch.SymInt) and size.node.expr.free_symbols:
                count = larger[place].shape[axis]
                larger[place] = larger[place].index_select(axis, torch.arange(count + 2) % count)
    # Repeated values would give these ties, unsorted bounds, or two writes to one place.
    is_open = (
        re.search("scatter|put|index_copy|unpool|searchsorted|bucketize", model.op.name)
        or model.op.name in UNSTABLE
    )
    if any(a.shape != b.shape for a, b in zip(larger, model.examples, strict=True)) and not is_open:
        try:
            program.module()(probe, tuple(larger))
            expected = model(probe, tuple(larger))
        except Exception:
            return
        yield tuple(larger), expected


def difference(case, ours, theirs, exact):
    """`exact` is eager in float64, since eager in 16 bits can round more often than we do."""
    if (ours.shape, ours.dtype) != (theirs.shape, theirs.dtype):
        return f"{ours.dtype} {list(ours.shape)}, expected {theirs.dtype} {list(theirs.shape)}"
    if not (theirs.is_floating_point() or theirs.is_complex()):
        is_open = case.op.name in UNSTABLE and not case.sample.kwargs.get("stable") and exact is not None
        return "" if is_open or torch.equal(ours, theirs) else f"{int((ours != theirs).sum())} values differ"
    narrow = any(
        getattr(x, "dtype", 0) in (torch.float16, torch.bfloat16) for x in (theirs, case.sample.input)
    )
    step = (
        torch.finfo(theirs.dtype if theirs.element_size() == 2 else torch.float16).eps * 2 if narrow else 2e-5
    )
    finite = theirs[theirs.isfinite()].abs()
    # A pointwise op must keep its small values. Any other may lose them in a sum with large ones.
    is_pointwise = isinstance(case.op, UnaryUfuncInfo | BinaryUfuncInfo)
    floor = 2e-6 if is_pointwise or not finite.numel() else step * max(float(finite.max()), 1)
    wide = torch.complex128 if theirs.is_complex() else torch.float64
    is_close = torch.zeros(ours.shape, dtype=torch.bool)
    for reference in (theirs, theirs if exact is None else exact):
        is_close |= torch.isclose(ours.to(wide), reference.to(wide), step, floor, equal_nan=True)
    return "" if is_close.all() else f"{ours[~is_close][0].item()}, expected {theirs[~is_close][0].item()}"


def judged(case, model, program, probe, run):
    for tensors, (_, *expected) in calls(model, program, probe):
        exact = [None] * len(expected)
        if case.name.split()[1] != "float32":
            try:
                wider = tuple(x.double() if x.is_floating_point() else x for x in tensors)
                buffers = {
                    name: x.double() if x.is_floating_point() else x
                    for name, x in model.named_buffers(recurse=False)
                }
                exact = torch.func.functional_call(model, buffers, (probe, wider))[1:]
            except Exception:
                pass
        for ours, *references in zip(run(probe, tensors)[1:], expected, exact, strict=True):
            if found := difference(case, ours, *references):
                return "wrong", found
    return "right", ""


def with_stock_converters(program):
    with answering_device_queries(Target(120)):
        settings, lowering = definition.default_settings(), torch_tensorrt.dynamo.lowering
        program, table = lowering.pre_export_lowering(program, settings), lowering.get_decompositions()
        module = decomposition.by_distinct_calls(program, table) or program.run_decompositions(table).module()
        module = definition.run_passes(module, settings)
        leaves = {
            f"x{i}": node.meta["val"] for i, node in enumerate(module.graph.find_nodes(op="placeholder"))
        }
        signature = boundary.flatten_boundary(module, program.call_spec.out_spec, list(leaves), leaves)
        names = [binding.name for binding in signature.outputs]
        defined = definition.define(module, ranges.inputs_for(signature), settings, names)
    network = read_network(trt, defined.network, defined)
    return lambda probe, tensors: trtquant.manifest.result_structure.restore(
        signature.returns, simulate(network, dict(zip(leaves, (probe, *tensors), strict=True)))
    )


def in_onnx_runtime(lowered):
    with tempfile.TemporaryDirectory() as folder:
        lowered._write_onnx(Path(folder, "model.onnx"))
        session = onnxruntime.InferenceSession(Path(folder, "model.onnx"))
    names = [output.name for output in session.get_outputs()]

    def execute(tensors, fixed):
        results = session.run(names, {name: x.numpy() for name, x in (tensors | fixed).items()})
        return dict(zip(names, map(torch.from_numpy, results), strict=True))

    lowered._executor = execute
    return lowered.simulate


@torch.no_grad()
def outcome(case, *, stock=False, build=False, onnx=False):
    """None for a sample that PyTorch itself cannot run or export."""
    model, probe = Model(case, nn.ReLU() if stock else quantized_layer()), torch.ones(1, 16)
    try:
        assert all(isinstance(result, torch.Tensor) for result in model(probe, model.examples))
        program = exported(model, case, probe)
    except Exception:
        return None
    if stock:
        try:
            return judged(case, model, program, probe, with_stock_converters(program))
        except Exception as error:
            return "refused", str(error)
    try:
        try:
            lowered = trtquant.lower(program, target="sm120")
        except (BuildError, InputError) as error:
            is_named = re.search("cannot be converted|which TensorRT lacks", str(error))
            return "refused" if is_named else "crashed", str(error)
        result = judged(case, model, program, probe, lowered.simulate)
        if result[0] == "right":  # The self-check must never fail a network that is right.
            lowered.build() if build else lowered._self_check()
        if onnx and result[0] == "right" and case.name.split()[1] == "float32":
            result = judged(case, model, program, probe, in_onnx_runtime(lowered))
        return result
    except Exception as error:
        kind = "refused" if "Export has fixed a size" in str(error) else "crashed"
        return kind, f"{type(error).__name__}: {error}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("ops", nargs="*")
    parser.add_argument(
        "--only", default="", help="a pattern for the cases' names, such as 'float16.*dynamic'"
    )
    for flag in ("--stock", "--build", "--onnx"):
        parser.add_argument(flag, action="store_true")
    options = parser.parse_args()
    counts = collections.Counter()
    names = [name for name in OPS if not options.ops or {name, short_name(OPS[name])} & set(options.ops)]
    for case in (case for name in names for case in cases(name) if re.search(options.only, case.name)):
        result = outcome(case, stock=options.stock, build=options.build, onnx=options.onnx)
        if result is not None:
            counts[result[0]] += 1
            if result[0] != "right":
                print(f"{result[0]:8}{case.name}: {' '.join(result[1].split())[:300]}", flush=True)
    print(f"{counts.total()} cases of {len(names)} ops: " + ", ".join(f"{counts[k]} {k}" for k in OUTCOMES))
    least = 0 if options.ops or options.only else LEAST_RIGHT
    is_sound = not counts["wrong"] and not counts["crashed"] and counts["right"] >= least * counts.total()
    return 0 if counts and (is_sound or options.stock) else 1


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    sys.exit(main())
