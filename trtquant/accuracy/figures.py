"""How far one tensor is from another."""

import math

import torch
from torch import Tensor

from trtquant.accuracy.result import Figures

_CHUNK = 1 << 20


def compare(actual: Tensor, expected: Tensor, *, logits: bool = False) -> Figures:
    """In float64, a few rows at a time: a language model's logits are too many to widen at once."""
    if actual.shape != expected.shape:
        return Figures(
            problem=f"its shape is {list(actual.shape)}, and the reference's {list(expected.shape)}"
        )
    if not expected.numel():
        return Figures()
    width = expected.shape[-1] if expected.ndim else 1
    logits = logits and width > 1 and expected.is_floating_point()
    sides = [x.detach().cpu().reshape(-1, width).split(max(1, _CHUNK // width)) for x in (actual, expected)]
    sums, largest, agreed, divergence = torch.zeros(4, dtype=torch.float64), 0.0, 0, 0.0
    for ours, theirs in zip(*sides, strict=True):
        a, b = ours.double().flatten(), theirs.double().flatten()
        difference = a - b
        sums += torch.stack([a @ a, b @ b, a @ b, difference @ difference])
        if not sums.isfinite().all():
            return Figures(problem=_non_finite(actual, expected))
        largest = max(largest, difference.abs_().max().item())
        if logits:
            # A tie for the reference's first place counts for whichever of the tied is picked.
            wide, other = b.view(-1, width), a.view(-1, width)
            agreed += int((wide.gather(1, other.argmax(1, keepdim=True)) == wide.amax(1, keepdim=True)).sum())
            p, q = wide.log_softmax(1), other.log_softmax(1)
            divergence += q.neg_().add_(p).mul_(p.exp_()).sum().item()
    ours_squared, theirs_squared, product, error = sums.tolist()
    rows, lengths = expected.numel() // width, math.sqrt(ours_squared) * math.sqrt(theirs_squared)
    return Figures(
        relative_l2=math.sqrt(error / (theirs_squared or ours_squared or 1.0)),
        max_error=largest,
        cosine=max(-1.0, min(1.0, product / lengths)) if lengths else float(not error),
        top1=agreed / rows if logits else None,
        kl=max(0.0, divergence / rows) if logits and math.isfinite(divergence) else None,
    )


def _non_finite(actual: Tensor, expected: Tensor) -> str:
    ours, theirs = (not x.isfinite().all() for x in (actual, expected))
    where = "on both sides" if ours == theirs else "on our side" if ours else "in the reference"
    return f"there is NaN or infinity {where}"
