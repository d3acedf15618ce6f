"""What users type or save: targets, input specs and calibration files."""

import gzip

import pytest

from trtquant import TrtQuantError
from trtquant.cli.input_spec import InputSpec
from trtquant.core.sizes import SizeRange
from trtquant.core.target import Target
from trtquant.recipes.calibration_text import read_text


@pytest.mark.parametrize(
    ("sm", "spellings"),
    [
        (
            120,
            ["sm120", "SM_120", "sm_120a", "12.0", "rtx5090", "NVIDIA GeForce RTX 5070 Ti", "RTX PRO 6000"],
        ),
        (100, ["sm100", "b200", "GB200"]),
        (90, ["sm90", "h100", "NVIDIA H100 80GB HBM3", "H200 NVL"]),
        (89, ["8.9", "rtx-4090", "L40S", "NVIDIA RTX 6000 Ada Generation", "RTX 4080 SUPER"]),
        (86, ["rtx3090", "NVIDIA RTX A6000", "A10G"]),
        (80, ["NVIDIA A100-SXM4-80GB"]),
    ],
)
def test_targets(sm, spellings):
    assert {Target.parse(text) for text in spellings} == {Target(sm)}


@pytest.mark.parametrize("text", ["", "sm", "sm70", "sm1200", "blackwell", "h1000", "rtx6000", "mi300"])
def test_unknown_targets(text):
    with pytest.raises(TrtQuantError, match=r"unknown target.*sm120"):
        Target.parse(text)


@pytest.mark.parametrize(
    ("text", "name", "axes", "dtype"),
    [
        ("input_ids=1..4x1..512:int64", "input_ids", [(1, 1, 4), (1, 128, 512)], "int64"),
        ("x: 1, 3..7..9 : FP16", "x", [(1, 1, 1), (3, 7, 9)], "float16"),
        ("2x1..8:torch.bfloat16", None, [(2, 2, 2), (1, 8, 8)], "bfloat16"),
        ("64", None, [(64, 64, 64)], None),
    ],
)
def test_input_specs(text, name, axes, dtype):
    assert InputSpec.parse(text) == InputSpec(name, tuple(SizeRange(*axis) for axis in axes), dtype)


@pytest.mark.parametrize(
    "text", ["", "x=", "1x", "0x4", "8..2", "1.5", "1..2..3..4", "4:float64", "-1x4", "99999x99999"]
)
def test_wrong_input_specs(text):
    with pytest.raises(TrtQuantError, match=r"--input .*Write \[NAME=\]SHAPE"):
        InputSpec.parse(text)


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.txt", "Café\n\ntwo\n".encode()),
        ("a.txt", "Café\r\n\r\ntwo\r\n".encode("utf-8-sig")),
        ("a.txt", "Café\r\n\r\ntwo".encode("utf-16")),
        ("a.JSONL", b'{"text": "Caf\\u00e9", "id": 1}\n\n"two"\n'),
        ("a.json", b'[\n "Caf\\u00e9",\n "two"\n]'),
        ("a.JSON", '[{"Text": "Café"}, {"text": "two", "label": 0}]'.encode("utf-16")),
        ("a.json", '{"text": "Café"}\n{"text": "two"}\n'.encode()),
        ("a.json", '{"text": ["Café", "two"], "label": [0, 1]}'.encode()),
        ("a.txt", '{"text": "Café"}\r\n{"text": "two"}'.encode()),
        ("a", '["Café", "two"]'.encode()),
        ("a.csv", 'id,text\r\n1,"Café"\r\n2,two\r\n'.encode("utf-8-sig")),
        ("a.TSV", "text\tlabel\nCafé\t0\ntwo\t1\n".encode()),
    ],
)
def test_calibration_files(tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    assert read_text(tmp_path / name) == "Café\n\ntwo"


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.txt", b" \n", "it is empty"),
        ("a.txt", "Café au lait".encode("cp1252"), "it is not utf-8 text"),
        ("a.txt", b"PK\0\0", "it is not a text file"),
        ("a.txt", b"a" * (2**20 + 1), "it is over the limit of 1 MiB"),
        ("a.jsonl", b'{"text": "a"}\n{"prompt": "b"}', 'line 2 has no text in a "text" field, only prompt'),
        ("a.txt", b'{"messages": []}', 'line 1 has no text in a "text" field, only messages'),
        ("a.json", b"[[1, 2], [3, 4]]", "item 1 has no text"),
        ("a.json", b'[\n"a",\n"b', "line 3 is not valid JSON"),
        ("a.json", b"[" * 100_000, "line 1 is not valid JSON"),
        ("a.json", b"[]", "it is empty"),
        ("a.txt", b'{"text": "a"}\nb', "line 2 is not valid JSON"),
        ("a.csv", b"id,sentence\n1,a", 'line 2 has no text in a "text" field, only id, sentence'),
        ("a.csv", b"text\none, two", "line 2 has more fields"),
        ("a.yaml", b"- text: a", "its markup would be taken for text"),
        ("a.parquet", b"PAR1" + bytes(2**20), "it is not a text file"),
        (
            "a.jsonl.gz",
            gzip.compress(b'{"text": "a"}'),
            "it is not utf-8 text. Save text as UTF-8, uncompressed",
        ),
        ("a.pt", b"PK\x03\x04\0\0", "it is not a text file"),
        ("a.npy", b"\x93NUMPY", "it is not utf-8 text.*Save tensors in a file that ends in"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_wrong_calibration_files(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(TrtQuantError, match=f"{name}: {message}"):
        read_text(tmp_path / name)


@pytest.mark.parametrize("text", ["[1] A note.", '"Hello," she said.', "{{Infobox}} A page.", "42"])
def test_plain_text_that_starts_as_json_might(tmp_path, text):
    (tmp_path / "a.txt").write_text(text)
    assert read_text(tmp_path / "a.txt") == text
