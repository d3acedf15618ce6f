"""``trtquant check``: samples from files, the baseline and the page."""

import io
import json
import re
import subprocess
import zipfile
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from commands import COMMAND
from faults import FAULTS
from models import Function, mlp, quantize
from safetensors.torch import save_file
from torch import nn

import trtquant
from trtquant.accuracy import sample_files

pytestmark = pytest.mark.usefixtures("workplace")

DENSE = "check sources.py:dense --quantize nf4 --target sm120"
ROWS = torch.randn(10, 64, generator=torch.Generator().manual_seed(0))
SAMPLES = Path(__file__).parents[1] / "samples"


def checked(run, options="", command=DENSE):
    torch.manual_seed(0)
    status, out, err = run(f"{command} --json {options}")
    assert status in (0, 1), err
    data = json.loads(out)
    assert data["passed"] == (status == 0)
    return data


def shapes(data):
    return [row["shape"] for row in data["outputs"]]


@pytest.mark.slow
def test_in_a_child_process():
    line = f"{DENSE} --json --html page.html --save-baseline base.json".split()
    done = subprocess.run([*COMMAND, *line], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == json.loads(Path("base.json").read_text())
    assert "<h1" in Path("page.html").read_text()


def test_the_summary_and_a_limit(run):
    status, out, _ = run(DENSE)
    assert (status, out.splitlines()[-1]) == (0, "Passed")
    assert out.startswith("Quantized to nf4, against the float model on the function's inputs")
    assert "\nChecked the simulated network for sm120 against the model, run eagerly" in out
    status, out, err = run(f"{DENSE} --limit relative-l2=1e-9 --save-baseline base.json")
    assert (status, Path("base.json").exists()) == (1, False)
    assert "Output output0 (usual): relative_l2 is" in out
    assert "the baseline was not saved" in err


@pytest.mark.slow
def test_a_language_model_gets_text_at_three_shapes(run, llama):
    data = checked(run, command="check llama --quantize fp8 --target sm120")
    assert shapes(data) == [[1, 64, 300], [1, 1, 300], [4, 64, 300]]
    assert len(data["layers"]) == 14
    assert data["outputs"][0]["top1"] is not None


@pytest.mark.slow
def test_samples_give_a_model_its_inputs(run):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.BertModel(transformers.BertConfig(vocab_size=50, **sizes)).save_pretrained("bert")
    ids = [np.random.default_rng(0).integers(50, size=(1, length), dtype=np.int32) for length in (5, 9)]
    named = {f"{i}.input_ids": x for i, x in enumerate(ids)}
    np.savez("in.npz", **named, **{f"{i}.attention_mask": np.ones_like(x) for i, x in enumerate(ids)})
    data = checked(run, "--inputs in.npz", "check bert --quantize nf4 --target sm120")
    assert data["passed"]
    assert [row["shape"] for row in data["outputs"] if row["name"] == "last_hidden_state"] == [
        [1, 5, 64],
        [1, 9, 64],
    ]


IDS, PIXELS = np.arange(36).reshape(4, 1, 9), np.random.default_rng(0).normal(size=(4, 1, 3, 32, 32))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "unnamed", "named", "label"),
    [
        ("llama", [], {"input_ids": IDS, "attention_mask": IDS * 0 + 1}, "4 samples"),
        ("llama", [IDS[0, 0], IDS[0, 0] * 0 + 1], {}, "sample 0"),
        ("llama", [IDS[0], IDS[1]], {}, "2 samples"),
        ("vit", [PIXELS[0, 0], PIXELS[1, 0]], {}, "2 samples"),
        ("vit", [], {"images": PIXELS}, "4 samples"),
        ("vit", [], {"0.pixel_values": PIXELS[0], "1.pixel_values": PIXELS[1:3, 0]}, "sample 0"),
    ],
)
def test_shapes_follow_from_samples_in_any_layout(run, llama, model, unnamed, named, label):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    transformers.ViTForImageClassification(transformers.ViTConfig(image_size=32, **sizes)).save_pretrained(
        "vit"
    )
    np.savez("in.npz", *unnamed, **named)
    data = checked(run, "--inputs in.npz", f"check {model} --quantize nf4 --target sm120")
    assert (data["passed"], data["outputs"][0]["sample"]) == (True, label)


SPELLINGS = {
    "safetensors": (lambda: save_file({"input": ROWS[:4].bfloat16()}, "in"), 1),
    "another name": (lambda: save_file({"x": ROWS[:4].clone()}, "in"), 1),
    "numbered": (lambda: save_file({f"input/{i}": ROWS[i : i + 4].clone() for i in range(3)}, "in"), 3),
    "a long batch": (lambda: save_file({"input": ROWS}, "in"), 3),
    "a stack": (lambda: save_file({"input": ROWS[:8].view(2, 4, 64).clone()}, "in"), 2),
    "npz, unnamed float64": (lambda: np.savez("in.npz", ROWS[:4].double().numpy()), 1),
    "npz, several unnamed": (lambda: np.savez("in.npz", ROWS[:4].numpy(), ROWS[4:8].numpy()), 2),
    "npz, compressed, big-endian, by columns": (
        lambda: np.savez_compressed("in.npz", input=np.asfortranarray(ROWS[:4].numpy().astype(">f4"))),
        1,
    ),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.slow
def test_samples_in_any_spelling(run, spelling):
    save, count = SPELLINGS[spelling]
    save()
    data = checked(run, f"--inputs {next(Path().glob('in*'))}")
    assert [row["sample"] for row in data["outputs"]] == ["sample 0" if count == 1 else f"{count} samples"]
    assert data["passed"]


def test_it_is_the_samples_that_are_run(run):
    save_file({"input": torch.full((4, 64), 6e4)}, "huge")
    assert "NaN or infinity" in checked(run, "--inputs huge --no-float-comparison")["failures"][0]


def claims_a_terabyte():
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        header, {"descr": "<f4", "fortran_order": False, "shape": (1 << 38,)}
    )
    with zipfile.ZipFile("in.npz", "w") as archive:
        archive.writestr("input.npy", header.getvalue())


@pytest.mark.parametrize(
    ("save", "message"),
    [
        (lambda: np.savez("in.npz", input=np.array([{}], dtype=object)), "Object arrays cannot be loaded"),
        (claims_a_terabyte, "is cut short"),
        (lambda: torch.save(ROWS, "in.npz"), "torch.save writes such files"),
        (lambda: Path("in.npz").write_text("1,2,3"), "neither a safetensors nor an npz"),
        (lambda: Path("in.npz").write_bytes(b"PK\x03\x04" + bytes(40)), "NumPy cannot read it"),
        (lambda: np.savez("in.npz"), "holds no tensor"),
        (
            lambda: np.savez("in.npz", a=ROWS, b=ROWS),
            "the samples have a, b, but the model takes input",
        ),
        (lambda: np.savez("in.npz", input=ROWS[:4, :5]), "in.npz: the float model fails on it"),
        (lambda: np.savez("in.npz", input=ROWS * 1e6), "do not fit float16"),
        (lambda: np.savez("in.npz", input=ROWS.byte()), "the model takes floats"),
    ],
)
def test_bad_samples(run, save, message):
    save()
    status, _, err = run(f"{DENSE} --inputs in.npz")
    assert status == 2
    assert message in err


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"a": ROWS, "b": ROWS}, "the samples have a, b, but the model is checked with input"),
        ({"input": ROWS[:4, :5]}, "is 4x5, but the engine takes 4x64"),
        ({"input": ROWS * 1e6}, "do not fit float16"),
        ({"input": ROWS.byte()}, "the model takes floats"),
    ],
)
def test_bad_samples_that_no_float_model_has_seen(run, arrays, message):
    np.savez("in.npz", **arrays)
    status, _, err = run(f"{DENSE} --inputs in.npz --no-float-comparison")
    assert status == 2
    assert message in err


def test_the_limit_on_samples_counts_unpacked_bytes(monkeypatch):
    np.savez_compressed("in.npz", input=np.zeros(100_000))
    monkeypatch.setattr(sample_files, "SIZE_LIMIT", 50_000)
    with pytest.raises(trtquant.TrtQuantError, match="over the limit"):
        sample_files.read(Path("in.npz"))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--limit kl", "is not like"),
        ("--limit speed=1", "no limit 'speed'"),
        ("--inputs ~nobody-at-all/in.npz", "is not a file"),
        ("--baseline nothing.json", "cannot be read"),
        ("--baseline sources.py", "not valid JSON"),
        ("--html .", "is a directory"),
        ("--html sources.py/page.html", "cannot be made in"),
        ("--html same --save-baseline same", "two purposes"),
        ("--engine .", "engine.json"),
        (f"--baseline {SAMPLES}/baseline-1.json --target sm89", "for sm120, but this check runs"),
    ],
)
def test_bad_options_are_refused_before_any_work(run, monkeypatch, options, message):
    monkeypatch.setattr("trtquant.cli.child.run", None)
    status, _, err = run(f"{DENSE} {options}")
    assert status == 2
    assert message in err


def test_a_baseline_catches_what_the_limits_let_through(run, monkeypatch):
    loose = "--limit layer=10 --limit relative_l2=10"
    checked(run, "--save-baseline base.json")
    saved = Path("base.json").read_text()
    Path("base.json").write_text(saved, "utf-16", newline="\r\n")
    assert checked(run, "--baseline base.json --save-baseline base.json")["passed"]

    FAULTS["table not rotated"].plant(monkeypatch)
    assert checked(run, loose)["passed"]
    data = checked(run, f"{loose} --baseline base.json --save-baseline base.json")
    assert re.match(r"Layer \d: relative_l2 went from", data["failures"][0])
    assert not any(row["passed"] for row in (*data["layers"], *data["outputs"]))
    assert Path("base.json").read_text() == saved


@pytest.mark.parametrize(
    ("part", "change", "message"),
    [
        ("outputs", {"max_error": 0}, "max_error went from 0"),
        ("outputs", {"cosine": 1}, "cosine went from 1"),
        ("outputs", {"kl": 0.5}, "kl is in the baseline, but was not measured"),
        ("outputs", {"shape": [8, 64]}, "was not compared"),
        ("layers", {"name": "gone"}, "Layer gone: it is in the baseline"),
        ("layers", {"format": "int2"}, "its format went from int2"),
        ("layers", {"bytes": 100}, "its size went from 100"),
        ("layers", {"relative_l2": 1}, None),
    ],
)
@pytest.mark.slow
def test_each_figure_is_gated(part, change, message):
    x, model = ROWS[:4].bfloat16(), quantize(mlp(dtype=torch.bfloat16), "nf4")
    data = trtquant.check(model, (x,), target="sm120").to_dict()
    data[part][0] |= change
    Path("base.json").write_text(json.dumps(data))
    failures = trtquant.check(model, (x,), target="sm120", baseline="base.json").failures
    assert [message in failure for failure in failures] == [True] if message else not failures


def test_the_first_version_of_a_baseline_still_opens(run):
    assert checked(run, f"--baseline {SAMPLES}/baseline-1.json")["passed"]


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text = [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text.append(data)


def test_the_page_stands_alone_and_names_stay_text():
    name = "<img src=x onerror='alert(1)'>&amp;</td>"
    layers = nn.ModuleDict({name: nn.Linear(64, 128), "plain": nn.Linear(128, 16)}).half()
    model = Function(lambda m, x: {name: m.parts["plain"](m.parts[name](x))}, parts=quantize(layers, "nf4"))
    result = trtquant.check(model, (ROWS.half(),), target="sm120", limits={"layer": 0})
    result.save_html("made/page.html")
    page = Page(Path("made/page.html").read_text())

    assert f"parts.{name}" in "".join(page.text)
    assert not {"img", "script", "link", "a"} & {tag for tag, _ in page.tags}
    assert not {"src", "href", "onerror"} & {key for _, attributes in page.tags for key in attributes}
    bars = {
        kind: [float(a["width"][:-1]) for _, a in page.tags if a.get("class") == kind]
        for kind in ("error", "size")
    }
    assert bars["error"][0] > bars["error"][1] > 0
    sizes = [row.bytes for row in result.layers]
    assert bars["size"] == pytest.approx([100 * size / max(sizes) for size in sizes], abs=0.01)
