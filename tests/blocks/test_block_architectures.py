"""Real architectures as blocks, called as their pipelines call them. No code of trtquant names them."""

from pathlib import Path

import pytest
import torch
from models import error, quantize
from small_blocks import plans, simulated
from transformers_zoo import MODELS

import trtquant

PLANS = {
    "flux": 2,
    "flux2": 2,
    "flux2_kv": 4,  # Each kind of block once fills the KV cache, and once reads it.
    "wan_per_token": 1,
    "wan_vace": 3,  # Only the first VACE block has an input projection.
    "qwen_image": 1,
    "qwen_image21": 2,
    "z_image": 2,
    "ltx2_guided": 3,  # Each of two kinds of guidance skips some attention.
    "minimax_h3": 2,
    "krea2": 1,
    "t5": 2,  # Only the first block computes the position bias.
    "qwen3": 1,
    "plain": 1,
}


@pytest.mark.filterwarnings("error:.*takes only the present sizes")
@pytest.mark.parametrize(
    "name", [name if name == "plain" else pytest.param(name, marks=pytest.mark.slow) for name in PLANS]
)
def test_it_matches_its_source_and_new_sizes_build_nothing(name, tmp_path):
    case = MODELS[name]
    model = case.make()
    for block in case.blocks(model):
        kept = [(module, module.wo) for module in block.modules() if hasattr(module, "wo")]
        quantize(block, "nf4")
        for (
            module,
            layer,
        ) in kept:  # T5 casts its activations to this weight's dtype, so it must stay a float.
            module.wo = layer
    fast = simulated(model, cache=tmp_path)
    assert type(fast) is type(model)
    for size, length in ((0, 5), (1, 13), (0, 40)):
        pairs = zip(case.run(fast, size, length), case.run(model, size, length), strict=True)
        assert max(error(actual, expected) for actual, expected in pairs) < 1e-4
        assert len(plans(fast)) == PLANS[name]
    assert all(plan.built and plan.plan_bytes and plan.kernels for plan in plans(fast))
    in_plans = {block for plan in plans(fast) for block in plan.blocks}
    rows = [
        row for row in trtquant.inspect(fast).layers if any(row.name.startswith(f"{b}.") for b in in_plans)
    ]
    assert {row.lowering for row in rows} - {"unused"} == {"lookup"}


@pytest.mark.slow
def test_plans_that_were_built_ahead_of_time_serve_another_checkpoint_and_batch(tmp_path):
    case = MODELS["wan"]
    args, kwargs = case.call(model := case.make(), 0, 5, batch=2)
    ahead = trtquant.compile_blocks(model, args, kwargs=kwargs, target="sm120", cache=tmp_path)
    assert [(plan.built, len(plan.blocks)) for plan in plans(ahead)] == [(True, 2)]
    other = case.make(depth=3, seed=1)
    fast = simulated(other, cache=tmp_path)
    torch.testing.assert_close(case.run(fast, 1, 30, 3), case.run(other, 1, 30, 3), rtol=1e-3, atol=1e-4)
    assert [(plan.built, len(plan.blocks)) for plan in plans(fast)] == [(False, 3)]


def test_no_code_of_the_blocks_names_an_architecture():
    for file in (Path(trtquant.__file__).parent / "blocks").glob("*.py"):
        text = file.read_text("utf-8").lower()
        assert not [
            word for word in ("flux", "qwen", "ltx", "minimax", "krea", "z-image", "t5") if word in text
        ]
