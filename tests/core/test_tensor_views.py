"""``open_checkpoint`` makes its own views of a file. They must be what safetensors gives."""

import json
import os
import sys

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

import trtquant
from trtquant.core.tensor_files import open_checkpoint

NAMES = (
    "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex64 "
    "float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu float4_e2m1fn_x2"
)


def write(path, entries, data):
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    path.write_bytes(len(header).to_bytes(8, "little") + header + data)
    return path


def test_every_dtype_and_odd_shapes(tmp_path):
    tensors = {
        name: torch.randint(2 if name == "bool" else 256, (3, 16), dtype=torch.uint8).view(
            getattr(torch, name)
        )
        for name in NAMES.split()
    }
    save_file(tensors | {"scalar": torch.tensor(1.5), "empty": torch.ones(0, 3)}, path := tmp_path / "file")
    ours, theirs = open_checkpoint(path).tensors, load_file(path)
    assert ours.keys() == theirs.keys()
    for key, x in ours.items():
        assert (x.dtype, x.shape, x.is_contiguous()) == (theirs[key].dtype, theirs[key].shape, True)
        assert x.reshape(-1).view(torch.uint8).equal(theirs[key].reshape(-1).view(torch.uint8))
        assert x.untyped_storage().nbytes() == x.nbytes


def test_a_tensor_at_an_odd_offset_is_aligned_and_a_write_leaves_the_file_alone(tmp_path):
    entries = {
        "byte": {"dtype": "U8", "shape": [1], "data_offsets": [0, 1]},
        "floats": {"dtype": "F32", "shape": [2], "data_offsets": [1, 9]},
    }
    path = write(tmp_path / "file", entries, b"\x07" + torch.tensor([1.5, -2.0]).numpy().tobytes())
    before, tensors = path.read_bytes(), open_checkpoint(path).tensors
    assert (tensors["floats"].tolist(), tensors["floats"].data_ptr() % 4) == ([1.5, -2.0], 0)
    assert tensors["byte"].add_(1).item() == 8
    assert path.read_bytes() == before


@pytest.mark.parametrize(
    ("dtype", "shape", "message"), [("F6_E2M3", [4], "x is of type F6_E2M3"), ("F4", [2, 3], "x has an odd")]
)
def test_what_pytorch_cannot_hold_is_refused(dtype, shape, message, tmp_path):
    path = write(tmp_path / "file", {"x": {"dtype": dtype, "shape": shape, "data_offsets": [0, 3]}}, bytes(3))
    with pytest.raises(trtquant.TrtQuantError, match=message):
        open_checkpoint(path)


@pytest.mark.skipif(sys.platform != "linux", reason="The file must be sparse.")
def test_a_file_larger_than_memory_and_swap_opens(tmp_path):
    size = 2 * (psutil.virtual_memory().total + psutil.swap_memory().total)
    path = write(tmp_path / "file", {"x": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}}, b"")
    with path.open("r+b") as file:
        file.seek(size - 1, os.SEEK_END)
        file.write(b"\x07")
    x = open_checkpoint(path).tensors["x"]
    path.unlink()
    assert (len(x), x[-1].item()) == (size, 7)
