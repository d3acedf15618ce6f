"""PyTorch's own operator samples, against eager. benchmarks/op_sweep.py has the method."""

import collections
import random
import sys

import op_sweep
import pytest

from trtquant.converters.passes.rules.registry import RULES, aten


def assert_right(cases, least, **options):
    results = {case.name: op_sweep.outcome(case, **options) for case in cases}
    counts = collections.Counter(result[0] for result in results.values() if result)
    assert {
        name: result for name, result in results.items() if result and result[0] in ("wrong", "crashed")
    } == {}
    assert counts["right"] >= least * counts.total() > 0


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4))
def test_a_seeded_slice(seed):
    """The first part also goes through the builder and ONNX Runtime."""
    chooser = random.Random(seed)
    cases = [list(op_sweep.cases(name)) for name in chooser.sample(sorted(op_sweep.OPS), 40)]
    assert_right([chooser.choice(some) for some in cases if some], 0.85, build=not seed, onnx=not seed)


@pytest.mark.slow
def test_every_eighth_case_of_the_sweep():
    """The whole sweep takes too long for CI beside the other tests. `make sweep` runs it."""
    cases = [case for name in op_sweep.OPS for case in op_sweep.cases(name)]
    assert_right(cases[::8], op_sweep.LEAST_RIGHT)


@pytest.mark.slow
def test_the_sweep_finds_a_wrong_rule(monkeypatch):
    monkeypatch.setitem(RULES, aten.expm1, lambda out, x: x.exp() - 1)
    case = [case for case in op_sweep.cases("expm1") if " float16" in case.name][-1]
    assert op_sweep.outcome(case)[0] == "wrong"


@pytest.mark.slow
def test_the_scripts_exit_status_says_whether_a_case_was_wrong(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["op_sweep.py", "expm1", "--only", " float16"])
    assert op_sweep.main() == 0
    monkeypatch.setitem(RULES, aten.expm1, lambda out, x: x.exp() - 1)
    assert op_sweep.main() == 1
    assert "wrong   expm1 float16" in capsys.readouterr().out
