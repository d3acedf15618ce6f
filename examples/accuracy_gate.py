"""An accuracy test for your CI, which needs no GPU: pytest examples/accuracy_gate.py

On a runner that has the target GPU, the same test builds and runs the engine. To also fail when a metric is
worse than in an earlier run, commit the file that result.save_baseline writes, and pass it as baseline=.
"""

from model import quantized

import trtquant


def test_the_engine_computes_what_eager_does():
    model, inputs = quantized()
    trtquant.testing.assert_matches_eager(model, inputs, target="rtx5090", limits={"cosine": 0.999})


def test_every_layer_is_exact_and_fused():
    report = trtquant.build(*quantized(), target="rtx5090").report
    assert [layer.name for layer in report.layers if not (layer.exact and layer.fused)] == []
