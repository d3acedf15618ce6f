"""How far some tensors are from others."""

import math

import torch
from torch import Tensor

from trtquant.accuracy.result import Figures

_CHUNK = 1 << 20


class Tally:
    """Sums over several samples: one sample's one or two logits may be near zero by chance."""

    def __init__(self, *, logits: bool = False) -> None:
        self.logits, self.is_float, self.problem = logits, True, ""
        self.sums, self.largest = torch.zeros(4, dtype=torch.float64), 0.0
        self.count = self.equal = self.rows = self.agreed = 0
        self.divergence = 0.0

    @property
    def mean_square(self) -> float:
        """Of the reference."""
        return 0.0 if self.problem else self.sums[1].item() / max(1, self.count)

    def add(self, actual: Tensor, expected: Tensor | None) -> None:
        """In float64, a few rows at a time: a language model's logits are too many to widen at once."""
        if expected is None:
            self.problem = "the reference does not return it"
        elif actual.shape != expected.shape:
            self.problem = f"its shape is {list(actual.shape)}, and the reference's {list(expected.shape)}"
        elif expected.numel() and not self.problem:
            width, self.is_float = expected.shape[-1] if expected.ndim else 1, expected.is_floating_point()
            sides = [x.detach().cpu().reshape(-1, width) for x in (actual, expected)]
            for ours, theirs in zip(*(x.split(max(1, _CHUNK // width)) for x in sides), strict=True):
                self._add_rows(ours.double(), theirs.double())
            if not self.sums.isfinite().all():
                bad = [not x.isfinite().all() for x in sides]
                where = (
                    "on both sides" if bad[0] == bad[1] else "on our side" if bad[0] else "in the reference"
                )
                self.problem = f"there is NaN or infinity {where}"

    def figures(self, least_mean_square: float = 0.0) -> Figures:
        if self.problem or not self.count:
            return Figures(problem=self.problem or None)
        if not self.is_float:  # An index that is off by much is no worse than one that is off by little.
            return Figures(max_error=self.largest, equal=self.equal / self.count)
        ours, theirs, product, error = self.sums.tolist()
        lengths = math.sqrt(ours) * math.sqrt(theirs)
        return Figures(
            relative_l2=math.sqrt(error / (max(theirs, least_mean_square * self.count) or ours or 1.0)),
            max_error=self.largest,
            cosine=max(-1.0, min(1.0, product / lengths)) if lengths else float(not error),
            top1=self.agreed / self.rows if self.rows else None,
            kl=max(0.0, self.divergence / self.rows) if self.rows else None,
        )

    def _add_rows(self, ours: Tensor, theirs: Tensor) -> None:
        a, b = ours.flatten(), theirs.flatten()
        difference = a - b
        self.sums += torch.stack([a @ a, b @ b, a @ b, difference @ difference])
        self.largest, self.count = max(self.largest, difference.abs_().max().item()), self.count + len(a)
        if not self.is_float:
            self.equal += int((a == b).sum())
        elif self.logits and ours.shape[1] > 1:
            # A tie for the reference's first place counts for whichever of the tied is picked.
            picked = theirs.gather(1, ours.argmax(1, keepdim=True))
            self.agreed += int((picked == theirs.amax(1, keepdim=True)).sum())
            p, q = theirs.log_softmax(1), ours.log_softmax(1)
            self.divergence += q.neg_().add_(p).mul_(p.exp_()).sum().item()
            self.rows += len(ours)
