"""An engine gives what eager gives, or refuses the call."""

import io
import json
import math
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from models import Function, eager, error, exported, linear4bit, mlp, quantize
from torch import nn
from torch.export import Dim

import trtquant
from trtquant.manifest import shape_guards

ANY = Dim.DYNAMIC(min=1, max=16)
Refused = trtquant.TrtQuantError


def with_layer(function, **members):
    return Function(function, fc=linear4bit(nn.Linear(64, 64)), **members)


def rows(*counts):
    return tuple(torch.randn(count, 64) for count in counts)


def lowered_as(way, model, inputs, *dims):
    shapes = (tuple({0: dim} for dim in dims),)
    if way == "module":
        return trtquant.lower(model, inputs, dynamic_shapes=shapes, target="sm120")
    program = exported(trtquant.prepare(model, target="sm120"), *inputs, dynamic_shapes=shapes)
    if way == "saved":
        torch.export.save(program, file := io.BytesIO())
        program = torch.export.load(io.BytesIO(file.getvalue()))
    return trtquant.lower(program, target="sm120")


def taken(lowered, model, *choices):
    """Those of the sizes that the network takes, each of which must give eager's result."""
    found = []
    for counts in choices:
        inputs = rows(*counts) if isinstance(counts, tuple) else rows(counts)
        try:
            result = lowered.simulate(*inputs)
        except Refused as refusal:
            assert "exported for sizes" in str(refusal) or "but the engine takes" in str(refusal)  # noqa: PT017
            continue
        assert error(result, eager(model, *inputs)) < 1e-5
        found.append(counts)
    return found


def doubling_if(condition):
    return with_layer(lambda m, x: m.fc(x) * (2 if condition(x.shape[0]) else -1))


@pytest.mark.parametrize("way", ["module", "program", "saved"])
@pytest.mark.parametrize(
    ("condition", "sizes"),
    [
        (lambda n: n % 4 == 0, [4, 8, 16]),
        (lambda n: n & (n - 1) == 0, [2, 4, 8, 16]),
        (lambda n: n != 5, [2, 4, 7, 8, 16]),
    ],
    ids=["a multiple", "a power of 2", "unequal"],
)
def test_a_branch_on_a_size(way, condition, sizes):
    model = doubling_if(condition)
    assert taken(lowered_as(way, model, rows(8), ANY), model, 2, 4, 5, 7, 8, 16) == sizes


@pytest.mark.parametrize("way", ["module", "program", "saved"])
@pytest.mark.parametrize(("least", "sizes"), [(1, [1, 2]), (2, [2])])
def test_the_least_size_of_a_named_dim(way, least, sizes):
    model = with_layer(lambda m, x: m.fc(x))
    assert taken(lowered_as(way, model, rows(8), Dim("n", min=least, max=16)), model, 1, 2) == sizes


@pytest.mark.parametrize(
    ("dim", "function", "sizes"),
    [
        (Dim.AUTO, lambda m, x: m.fc(x), [1, 2]),
        (Dim.DYNAMIC(min=2, max=16), lambda m, x: m.fc(x), [2]),
        (ANY, lambda m, x: m.fc(x) * (2 if x.shape[0] > 1 else 1), [2]),
        (ANY, lambda m, x: m.fc(x) / x.shape[0] if x.shape[0] != 1 else m.fc(x), [1, 2]),
        (ANY, lambda m, x: m.fc(x) * (1.005 if x.shape[0] - 1 else 1), [2]),
        (ANY, lambda m, x: m.fc(x).squeeze(), [2]),
        (ANY, lambda m, x: m.fc(x)[-2:], [2]),
    ],
    ids=["auto", "min=2", "another result", "the same result", "a near result", "another rank", "too short"],
)
def test_a_size_of_1(dim, function, sizes):
    model = with_layer(function)
    assert taken(lowered_as("module", model, rows(8), dim), model, 1, 2) == sizes


def test_a_branch_at_1_that_the_example_hides_is_found_and_leaves_the_buffers_alone():
    def forward(m, x, mask):
        y = m.norm(m.fc(x)[:, None])[:, 0]
        return y * mask if x.shape[0] > 1 else y

    model, (x,) = with_layer(forward, norm=nn.Identity()), rows(8)
    lowered = lowered_as("module", model, (x, torch.ones(8, 64, dtype=torch.int64)), ANY, ANY)
    assert "at a size of 1, so the engine needs inputs_0.shape[0] != 1" in str(lowered.report)

    model.norm = nn.BatchNorm1d(1).train()
    with pytest.raises(Refused, match="changes norm"):
        lowered_as("module", model, (x, x), ANY, ANY)
    assert model.norm.num_batches_tracked == 0


def test_sizes_that_depend_on_each_other():
    model = with_layer(lambda m, x, y: m.fc(x)[: y.shape[0]] * y.sum())
    lowered = lowered_as("module", model, rows(8, 3), ANY, ANY)
    assert taken(lowered, model, (8, 3), (3, 8), (5, 5)) == [(8, 3), (5, 5)]
    assert "only sizes at which inputs_1.shape[0] <= inputs_0.shape[0]" in str(lowered.report)

    model, k = with_layer(lambda m, x, y: m.fc(x).view(-1, 128).sum() * y), Dim("k", min=1, max=8)
    lowered = lowered_as("module", model, rows(8, 5), 2 * k, k + 1)
    assert taken(lowered, model, (6, 4), (7, 4), (6, 5)) == [(6, 4)]


def test_a_guard_on_memory_layout_refuses_nothing():
    model = with_layer(
        lambda m, x: m.fc(x) @ m.table[:, : x.shape[0]].contiguous(), table=torch.randn(64, 16)
    )
    assert taken(lowered_as("module", model, rows(8), ANY), model, 1, 15, 16) == [1, 15, 16]


def test_the_guards_are_saved_and_check_keeps_to_them(tmp_path):
    model, options = doubling_if(lambda n: n % 4 == 0), {"dynamic_shapes": (({0: ANY},),), "target": "sm120"}
    trtquant.build(model, rows(8), **options).save(tmp_path)
    with pytest.raises(Refused, match=r"inputs_0.shape\[0\] % 4\) == 0, but here inputs_0.shape\[0\] is 7"):
        trtquant.Engine.load(tmp_path)(*rows(7))
    result = trtquant.check(model, rows(8), **options)
    assert (result.passed, sorted(row.shape[0] for row in result.outputs)) == (True, [4, 8, 16])

    data = json.loads((tmp_path / "engine.json").read_text())
    data["call"]["guards"] = ["print(1)"]
    (tmp_path / "engine.json").write_text(json.dumps(data))
    with pytest.raises(Refused, match="is not a condition on the inputs' sizes"):
        trtquant.Engine.load(tmp_path)


@pytest.mark.parametrize(
    "guard",
    [
        "max(x.shape[0], 3) // 2 == 2",
        "not x.shape[0] > 4 or -x.shape[0] % 3",
        "math.trunc(x.shape[0] ** 0.5) < 2",
    ],
)
def test_a_guard_means_what_it_does_in_python(guard):
    for x in map(torch.empty, range(1, 9)):
        expected = eval(guard, {"x": x, "math": math})
        assert shape_guards.holds(guard, {"x": x.shape}) == bool(expected)


class Scaling(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = linear4bit(nn.Linear(64, 64))

    def forward(self, x, scale=1.0, shift=3):
        return self.fc(x) * scale + (shift or 0)


def test_an_argument_that_is_left_out_has_its_default():
    model, (x,) = Scaling().eval(), rows(4)
    usual, other = (trtquant.lower(model, (x, scale), target="sm120") for scale in (1.0, 2.0))
    assert error(usual.simulate(x), eager(model, x)) < 1e-5
    assert error(other.simulate(x, 2.0, shift=3), eager(model, x, 2.0)) < 1e-5
    for run in (other.simulate, other.as_module()):
        with pytest.raises(Refused, match=r"scale is left out, but the engine was built with 2\.0"):
            run(x)
    with pytest.raises(Refused, match="shift is fixed at 3"):
        usual.simulate(x, shift=None)


@pytest.mark.parametrize(
    ("built", "called"),
    [({"gains": (2,)}, {}), ({"gains": (2, 3)}, {"gains": (2,)}), ({}, {"gains": ()}), ({}, {"act": None})],
)
def test_a_default_that_is_no_number(built, called):
    class Model(Scaling):
        def forward(self, x, gains=(2, 3), act=torch.relu):
            return (act or torch.tanh)(self.fc(x)) * sum(gains)

    lowered = trtquant.lower(model := Model().eval(), inputs := rows(4), kwargs=built, target="sm120")
    assert error(lowered.simulate(*inputs, **built), eager(model, *inputs, **built)) < 1e-5
    with pytest.raises(Refused, match=r"is left out|is fixed at"):
        lowered.simulate(*inputs, **called)


def test_as_module_casts_only_what_keeps_its_meaning():
    def attend(m, x, mask, index):
        return nn.functional.scaled_dot_product_attention(m.fc(x), x, x, mask)[0, index]

    model, x, mask, index = (
        with_layer(attend),
        torch.randn(1, 4, 64),
        torch.randn(4, 4),
        torch.arange(4).int(),
    )
    module = trtquant.lower(model, (x, mask, index), target="sm120").as_module()
    assert error(module(x, mask.double(), index.long()), eager(model, x, mask, index)) < 1e-5
    for inputs in (
        (mask > 0, index),
        ((mask > 0).long(), index),
        (mask, index > 1),
        (mask, index + torch.tensor([2**40])),
    ):
        with pytest.raises(Refused, match="must be a tensor of"):
            module(x, *inputs)


def counting(m, x):
    m.step += 1
    return m.fc(x) * (2 if m.step > 3 else 1)


def counting_in_an_object(m, x):
    m.state.step += 1
    return m.fc(x) * m.state.step


def counting_in_an_array(m, x):
    m.state.steps += 1
    return m.fc(x) * (2 if m.state.steps[0] > 3 else 1)


def first_call(m, x):
    was, m.step = m.step, 1
    return m.fc(x) + was


def remembering(m, x):
    y, m.last = m.fc(x) + vars(m).get("last", 0), x
    return y


def caching(m, x):
    if "table" not in vars(m):
        m.table = torch.arange(64.0).to(x.dtype)
    m.last = x
    return m.fc(x) * m.table


@pytest.mark.filterwarnings("ignore:The tensor attribute")
@pytest.mark.parametrize(
    ("forward", "name"),
    [
        (counting, "step"),
        (counting_in_an_object, "state.step"),
        (counting_in_an_array, r"state.steps"),
        (first_call, "step"),
        (remembering, "last"),
    ],
)
def test_a_forward_that_changes_its_state_is_refused(forward, name):
    with pytest.raises(Refused, match=f"the model's forward changes {name}, and"):
        trtquant.lower(
            with_layer(forward, step=0, state=SimpleNamespace(step=0, steps=np.zeros(1))),
            rows(4),
            target="sm120",
        )


@pytest.mark.filterwarnings("ignore:The tensor attribute")
def test_a_cache_that_fills_on_the_first_call_is_no_such_state():
    model, (x,) = with_layer(caching), rows(4)
    assert error(trtquant.lower(model, (x,), target="sm120").simulate(x), eager(model, x)) < 1e-5


@pytest.mark.parametrize("key", ["it's", 'a "b"'])
def test_a_quote_in_the_key_of_a_dict(key):
    model, inputs = with_layer(lambda m, d: m.fc(d[key])), ({key: torch.randn(4, 64)},)
    lowered = trtquant.lower(model, inputs, dynamic_shapes=(({key: {0: ANY}},),), target="sm120")
    assert error(lowered.simulate(*inputs), eager(model, *inputs)) < 1e-5


def compiled_inside(model):
    model[0] = torch.compile(model[0])
    model[2].compile()
    return model


def compiled_forward(model):
    model.forward = torch.compile(model.forward)
    return model


@pytest.mark.parametrize("wrap", [torch.compile, compiled_inside, compiled_forward])
def test_torch_compile_is_unwrapped(wrap):
    x = torch.randn(4, 64).half()
    expected = eager(model := quantize(mlp(), "nf4"), x)
    lowered = trtquant.lower(wrapped := wrap(model), (x,), target="sm120")
    assert [row.name for row in lowered.report.layers] == ["0", "2"]
    assert error(lowered.simulate(x), expected) < 0.012
    assert trtquant.check(wrapped, (x,), target="sm120").passed


def test_an_uncalibrated_part_matters_only_if_the_call_reaches_it():
    def forward(m, x, encode=False):
        return m.decoder(m.encoder(x) if encode else x)

    x, encoder = torch.randn(4, 64), nn.Sequential(nn.Linear(64, 64), nn.Conv1d(4, 4, 1))
    model = quantize(Function(forward, encoder=encoder, decoder=nn.Linear(64, 64)), "fp8", x)
    assert error(trtquant.lower(model, (x,), target="sm120").simulate(x), eager(model, x)) < 0.045
    with pytest.raises(Refused, match=r"^encoder\.0: input_quantizer: this quantizer is not calibrated"):
        trtquant.lower(model, (x, True), target="sm120")


@pytest.mark.slow
def test_builds_in_threads_leave_torch_as_it_was():
    x, before, errors = torch.randn(4, 64).half(), dict(vars(torch.cuda)), []

    def build(model):
        lowered = trtquant.lower(model, (x,), target="sm120")
        assert lowered.build().report.kernels
        errors.append(error(lowered.simulate(x), eager(model, x)))

    threads = [threading.Thread(target=build, args=(quantize(mlp(), "nf4"),)) for _ in range(3)]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    assert [value < 0.012 for value in errors] == [True] * 3
    assert vars(torch.cuda)["get_device_capability"] is before["get_device_capability"]
    assert not torch.compiler.is_exporting()
