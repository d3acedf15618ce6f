"""Error figures over whole tensors, such as the relative L2 error, for ``check`` and ``--quantize``."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from trtquant.accuracy.result_rows import Figures

_CHUNK = 1 << 20


def logit_names(outputs: Sequence[str], model: object, *, is_asked: bool) -> list[str]:
    """The outputs that hold logits, and so get the ``top1`` and ``kl`` figures.

    Those are the outputs with "logits" in their name. If there are none, it is the first output, provided
    that the user asked for that or that it is the unnamed output of a model with a head.
    """
    has_head = hasattr(model, "lm_head") or hasattr(model, "classifier")
    first = [name for name in outputs[:1] if is_asked or (has_head and name == "output0")]
    return [name for name in outputs if "logits" in name] or first


class ErrorSums:
    """Running sums from which one output's figures are computed, over any number of samples.

    Samples are summed because a single sample may have only one or two values, which can be near zero by
    chance.
    """

    def __init__(self, *, logits: bool = False) -> None:
        self.logits, self.is_float, self.problem = logits, True, ""
        self.sums, self.largest = torch.zeros(4, dtype=torch.float64), 0.0
        self.count = self.equal = self.rows = self.agreed = 0
        self.divergence = 0.0

    @property
    def mean_square(self) -> float:
        """The mean square of the reference's values."""
        return 0.0 if self.problem else self.sums[1].item() / max(1, self.count)

    def add(self, actual: Tensor, expected: Tensor | None) -> None:
        """Works in float64 on a few rows at a time, since all of a language model's logits would not fit."""
        if expected is None:
            self.problem = "the reference does not return it"
        elif actual.shape != expected.shape:
            self.problem = f"its shape is {list(actual.shape)}, but the reference has {list(expected.shape)}"
        elif expected.numel() and not self.problem:
            width, self.is_float = expected.shape[-1] if expected.ndim else 1, expected.is_floating_point()
            sides = [x.detach().cpu().reshape(-1, width) for x in (actual, expected)]
            for a, b in zip(*(x.split(max(1, _CHUNK // width)) for x in sides), strict=True):
                self._add_rows(a.double(), b.double())
            if not self.sums.isfinite().all():
                ok = [bool(x.isfinite().all()) for x in sides]
                side = "in the reference" if ok[0] else "in the result, but not in the reference"
                self.problem = f"there is NaN or infinity {'on both sides' if ok[0] == ok[1] else side}"

    def figures(self, least_mean_square: float = 0.0) -> Figures:
        """``least_mean_square`` is a lower bound on the magnitude that ``relative_l2`` is relative to."""
        if self.problem or not self.count:
            return Figures(problem=self.problem or None)
        if not self.is_float:  # Integers are usually indices, which are simply right or wrong.
            return Figures(max_error=self.largest, equal=self.equal / self.count)
        actual, expected, product, error = self.sums.tolist()  # Sums of squares, and the dot product.
        lengths = math.sqrt(actual) * math.sqrt(expected)
        return Figures(
            relative_l2=math.sqrt(error / (max(expected, least_mean_square * self.count) or actual or 1.0)),
            max_error=self.largest,
            cosine=max(-1.0, min(1.0, product / lengths)) if lengths else float(not error),
            top1=self.agreed / self.rows if self.rows else None,
            kl=max(0.0, self.divergence / self.rows) if self.rows else None,
        )

    def _add_rows(self, actual: Tensor, expected: Tensor) -> None:
        a, b = actual.flatten(), expected.flatten()
        difference = a - b
        self.sums += torch.stack([a @ a, b @ b, a @ b, difference @ difference])
        self.largest, self.count = max(self.largest, difference.abs_().max().item()), self.count + len(a)
        if not self.is_float:
            self.equal += int((a == b).sum())
        elif self.logits and actual.shape[1] > 1:
            # If the reference has a tie for first place, any of the tied classes counts as agreeing.
            picked = expected.gather(1, actual.argmax(1, keepdim=True))
            self.agreed += int((picked == expected.amax(1, keepdim=True)).sum())
            p, q = expected.log_softmax(1), actual.log_softmax(1)
            self.divergence += q.neg_().add_(p).mul_(p.exp_()).sum().item()
            self.rows += len(actual)
