"""What quantization costs two pretrained models, and what trtquant adds. docs/accuracy.md has the method.

.venv/bin/python benchmarks/pretrained.py [--short] [--save] [--only RECIPE]
"""

import argparse
import contextlib
import functools
import json
import math
import re
import sys
from pathlib import Path

import skimage.data
import torch
import transformers
from torch.nn.functional import cross_entropy

import trtquant
from trtquant.accuracy import reference
from trtquant.accuracy.samples import Sample
from trtquant.cli import quantizing, sources
from trtquant.cli.job import Job
from trtquant.core.target import Target
from trtquant.recipes.calibration_data import Data
from trtquant.recipes.quantize import Quantization

MODELS = {"text": "HuggingFaceTB/SmolLM2-135M-Instruct", "pictures": "google/vit-base-patch16-224"}
# How much perplexity trtquant may add to eager's.
RECIPES = {"nvfp4": 0.02, "fp8": 0.02, "nf4": 0.005, "quanto-int4": 0.005}
BASELINES = Path(__file__).with_name("pretrained_baselines.json")
WINDOW, WINDOWS_IN_BATCH, PICTURES_IN_BATCH = 512, 4, 8
PICTURES = (
    *("astronaut", "chelsea", "coffee", "rocket", "camera", "coins", "brick", "stereo_motorcycle"),
    *("grass", "gravel", "hubble_deep_field", "immunohistochemistry", "moon", "page", "retina", "clock"),
)


def batch_count(kind, recipe, form):
    """NVFP4's perplexity is the noisiest, so its short form is longer."""
    if form == "full":
        return 8 if kind == "text" else 16
    return 4 if (kind, recipe) == ("text", "nvfp4") else 1


def prose():
    """The paragraphs of plain English in the docstrings of PyTorch, whose version is pinned."""
    found = {}
    for folder in ("autograd", "nn", "optim", "utils", "distributed", "export", "fx"):
        for path in sorted((Path(torch.__file__).parent / folder).rglob("*.py")):
            for text in re.findall(r'(?s)"""(.*?)"""', path.read_text(encoding="utf-8")):
                paragraphs = (" ".join(part.split()) for part in re.split(r"\n\s*\n", text))
                found |= dict.fromkeys(
                    p for p in paragraphs if re.fullmatch(r"[A-Z][A-Za-z0-9 ,.'()-]{150,}\.", p)
                )
    return "\n\n".join(found)


def photographs():
    pictures = (getattr(skimage.data, name)() for name in PICTURES)
    tensors = (torch.from_numpy(p[0] if isinstance(p, tuple) else p).float() / 127.5 - 1 for p in pictures)
    return [x.expand(3, -1, -1) if x.ndim == 2 else x.permute(2, 0, 1) for x in tensors]


def scaled(picture):
    return torch.nn.functional.interpolate(
        picture[None], (224, 224), mode="bilinear", antialias=True
    ).bfloat16()


@functools.cache
def batches(kind):
    if kind == "text":
        ids = transformers.AutoTokenizer.from_pretrained(MODELS[kind])(prose(), return_tensors="pt").input_ids
        return ids[0, : 8 * WINDOWS_IN_BATCH * WINDOW].view(8, WINDOWS_IN_BATCH, WINDOW)
    generator, crops = torch.Generator().manual_seed(0), []
    for picture in photographs() * 8:
        size, down, across = torch.rand(3, generator=generator).tolist()
        side = int(min(picture.shape[1:]) * (0.6 + 0.4 * size))
        top, left = int(down * (picture.shape[1] - side)), int(across * (picture.shape[2] - side))
        crops.append(scaled(picture[:, top : top + side, left : left + side]))
    return torch.cat(crops).unflatten(0, (-1, PICTURES_IN_BATCH))


def loaded(kind, recipe=None):
    """As the command line loads and quantizes it. Calibration sees other text, and mirrored pictures."""
    job = Job(MODELS[kind], quantize=recipe, dtype="bfloat16")
    source = sources.load(job)
    if recipe is None or kind == "text":
        quantizing.quantize(source, job)
        return source.model
    data = Data.of_call(torch.cat([scaled(picture.flip(2)) for picture in photographs()[:8]]))
    # The head stays float, as a language model's does. quanto's CPU kernel cannot take its 1000 rows.
    head, source.model.classifier = source.model.classifier, torch.nn.Identity()
    model = Quantization(recipe).apply(source.model, data)
    model.classifier = head
    return model


def scores(forward, x, kind):
    """The first choices and, for text, the loss on each next token."""
    logits = forward(x).logits
    if kind == "pictures":
        return logits.argmax(-1), torch.zeros(0)
    losses = [
        cross_entropy(row[:-1].float(), ids[1:], reduction="none") for row, ids in zip(logits, x, strict=True)
    ]
    return logits.argmax(-1).flatten(), torch.cat(losses)


@functools.cache
def unquantized(kind, index):
    with torch.no_grad():
        return scores(loaded(kind), batches(kind)[index], kind)


def measure(kind, recipe, forms):
    """The figures of each form. The short one takes the first batches of the full one."""
    model, count = loaded(kind, recipe), max(batch_count(kind, recipe, form) for form in forms)
    eager = reference.make(model, Target(120), "eager")
    lowered = trtquant.lower(model, (batches(kind)[0],), target="sm120")
    runs = {
        "float": [unquantized(kind, index) for index in range(count)],
        "eager": [scores(lambda x: eager(Sample("", (x,), {})), x, kind) for x in batches(kind)[:count]],
        "ours": [scores(lowered.simulate, x, kind) for x in batches(kind)[:count]],
    }
    return {
        form: summary({k: v[: batch_count(kind, recipe, form)] for k, v in runs.items()}) for form in forms
    }


def summary(runs):
    picks, losses = ({side: torch.cat([b[i] for b in run]) for side, run in runs.items()} for i in range(2))
    figures = {"count": len(picks["float"])}
    for one, other in (("eager", "float"), ("ours", "float"), ("ours", "eager")):
        figures[f"top1_{one}_{other}"] = (picks[one] == picks[other]).double().mean().item()
    if len(losses["float"]):
        figures |= {f"perplexity_{side}": loss.mean().exp().item() for side, loss in losses.items()}
        added = losses["ours"] - losses["eager"]
        figures |= {"added": added.mean().expm1().item(), "noise": added.std().item() / math.sqrt(len(added))}
    return {name: round(value, 5) for name, value in figures.items()}


def regressions(recipe, figures, baseline):
    """Another CPU rounds otherwise, so a figure may move by three standard errors of the difference."""
    wrong = []
    if "added" in baseline:
        if not figures["added"] <= RECIPES[recipe]:
            wrong.append(f"trtquant adds {figures['added']:.2%} perplexity, over {RECIPES[recipe]:.1%}")
        slack = max(0.005, 3 * math.sqrt(2) * baseline["noise"])
        if not figures["perplexity_ours"] <= (1 + slack) * baseline["perplexity_ours"]:
            wrong.append(
                f"perplexity went from {baseline['perplexity_ours']} to {figures['perplexity_ours']}"
            )
    for name in ("top1_ours_float", "top1_ours_eager"):
        share, count = baseline[name], baseline["count"]
        likely = (share * count + 1) / (count + 2)  # Eight out of eight does not mean always.
        if figures[name] < share - 3 * math.sqrt(2 * likely * (1 - likely) / count):
            wrong.append(f"{name} went from {share} to {figures[name]}")
    return wrong


def row(recipe, figures):
    cells = [f"{figures[key]:.2f}" for key in figures if key.startswith("perplexity")]
    cells += [f"{figures['added']:+.2%} ± {figures['noise']:.2%}"] if cells else []
    cells += [f"{figures[key]:.1%}" for key in figures if key.startswith("top1")]
    return f"| `{recipe}` | {' | '.join(cells)} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--short", action="store_true", help="the form that the tests run")
    parser.add_argument("--save", action="store_true", help="write the figures as the new baselines")
    parser.add_argument("--only", action="append", choices=RECIPES, help="one recipe; repeat for more")
    args = parser.parse_args()
    forms, wrong = ["short"] if args.short else ["short", "full"], []
    for kind, name in MODELS.items():
        print(f"\n{name}")
        for recipe in args.only or RECIPES:
            with contextlib.redirect_stdout(sys.stderr):
                measured = measure(kind, recipe, forms)
            print(row(recipe, measured[forms[-1]]), flush=True)
            saved = json.loads(BASELINES.read_text())
            old = saved.setdefault(name, {}).setdefault(recipe, {})
            old.update(measured if args.save else {})
            found = [f"{form}: {w}" for form in forms for w in regressions(recipe, measured[form], old[form])]
            if args.save and not found:
                BASELINES.write_text(json.dumps(saved, indent=1) + "\n")
            wrong += [f"{name}, {recipe}, {text}" for text in found]
    sys.exit("\n".join(wrong) or 0)


if __name__ == "__main__":
    main()
