"""Reading standard TensorRT's list of kernels. The lines are made up, in the layouts of its version 10."""

import logging

import pytest

from trtquant.backend.builder_log import BuilderLog

TAG, WEIGHTS = "[trtquant:0123456789ab]", 64 * 32


def tensor(name, dims, dtype):
    return f"{{ Name: {name}, Dimensions: [{dims}], Format/Datatype: {dtype} }}"


def line(kind, *inputs, constants=None, extra=""):
    listed = "" if constants is None else f"Constants: [ {constants}], "
    return (
        f"Name: fc_myl0_1, LayerType: {kind}, Inputs: [ {', '.join(inputs)}], {listed}"
        f"Outputs: [ {tensor('y', '128,64', 'Half')}], {extra}TacticName: any, StreamId: 0, Metadata: {TAG}"
    )


def parsed(*lines):
    log = BuilderLog(quiet=True)
    log.emit(logging.makeLogRecord({"msg": "\n".join(["Layers:", *lines]), "levelno": logging.DEBUG}))
    return log


X, X_IN_FP8 = tensor("x", "128,32", "Half"), tensor("__myln_k_arg__bb1_4", "128,32", "FP8")
PACKED = tensor("__mye12_dconst", "32,64", "FP8")
OWN = 'Weights: {"Type": "Int8", "Count": 2048}, Bias: {"Type": "Float", "Count": 64}, '


@pytest.mark.parametrize(
    ("lines", "fused"),
    [
        ([line("gemm", X)], None),
        ([line("fusion", X_IN_FP8)], None),
        ([line("kgen", X)], None),
        ([line("gemm", X_IN_FP8, PACKED)], True),
        ([line("gemm", X_IN_FP8, PACKED), line("gemm", X)], None),
        ([line("kgen", PACKED), line("gemm", X)], False),
        ([line("CaskConvolution", X, extra=OWN)], True),
        ([line("fusion", X_IN_FP8, constants=PACKED)], True),
        ([line("fusion", X, constants="")], False),
        ([line("new_kind", X, constants=PACKED)], None),
        (["Layer(Myelin): {ForeignNode[fc]}, Tactic: 0x0, x (Half[128,32]) -> y (Half[128,64])"], None),
    ],
)
def test_fusion_is_null_unless_the_lines_show_it(lines, fused):
    assert parsed(*lines).fused(TAG, WEIGHTS) is fused


def test_kernels_are_counted_without_a_list_of_constants():
    assert len(parsed(line("Reformat", X), line("NoOp", X), line("fusion", X)).kernels) == 2


def test_only_a_complete_list_of_constants_shows_a_dense_weight():
    """Among the inputs, a float constant of the weight's size may be an addend of a packed matmul."""
    dense = tensor("__mye12_dconst", "32,64", "Half")
    assert parsed(line("fusion", X, constants=dense)).dense_bytes(TAG, WEIGHTS) == 2 * WEIGHTS
    assert parsed(line("fusion", X, dense)).dense_bytes(TAG, WEIGHTS) == 0
