"""Measures the errors of one output for one sample, and derives their limits from the noise draws.

The relative L2 error is dominated by the largest values, so it can hide a fault in the rest. Each error is
therefore also scaled by the size of the reference at that place, and the worst sample, row and channel are
judged separately. docs/accuracy.md has the formulas.
"""

import math
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from trtquant.accuracy.limits import SCALED_ERRORS, exceeded, with_given

_CHUNK, _SAMPLED_COLUMNS, _ENOUGH = 1 << 18, 512, 16
_MARGIN = 1.05
"""The factor on the largest draw.

It can be small because a draw is noisier than a correct network. The exception is where the errors of both
have grown to the whole error of the quantized activations.
"""
_LEAST_KL, _LOOSE_INDICES, _MASKED = 1e-6, 4, 1000

DRAWS = 32
"""The most noise draws for one call."""

Distances = dict[str, float]


def drawn_limits(
    outputs: Mapping[str, "ExpectedOutput"],
    distances: Mapping[str, Distances],
    draw: Callable[[int], Mapping[str, Tensor]],
    draws: int,
    given: Mapping[str, float],
) -> dict[str, Distances]:
    """Draws noise until all outputs are within their limits or the draws run out, and returns those limits.

    Another draw can only widen a limit, so stopping early does not change whether an output passes.
    """
    limits: dict[str, Distances] = {}
    waiting = list(outputs)
    for seed in range(draws):
        if not waiting:
            break
        drawn = draw(seed)
        for name in waiting:
            outputs[name].add_draw(drawn.get(name))
            limits[name] = with_given(outputs[name].limits(), given)
        waiting = [name for name in waiting if exceeded(distances[name], limits[name])]
    return limits


class ExpectedOutput:
    """One output of the reference. It measures other tensors against itself, and keeps the figures of draws.

    A row runs along the last axis. If there are three axes or more, a sample is one entry of the first.
    """

    def __init__(self, expected: Tensor, *, logits: bool, step: float) -> None:
        self.expected, self.step = expected.detach().cpu(), step
        self.rows = self.expected.reshape(-1, expected.shape[-1] if expected.ndim else 1)
        self.logits = logits and self.rows.shape[1] > 1
        self.draws: list[Distances] = []
        if expected.is_floating_point():
            self.centres, self.sizes = self._centres_and_sizes()

    def distances(self, actual: Tensor) -> Distances:
        return self._measured(actual)[0]

    def add_draw(self, other: Tensor | None) -> None:
        """Records the errors of one noise draw. A draw that overflowed or has another shape is ignored."""
        if other is not None and other.shape == self.expected.shape:
            found, even_kl = self._measured(other)
            # If one class is nearly certain, KL is seldom large, and a few draws would underestimate it.
            if "kl" in found:
                found["kl"] = max(found["kl"], even_kl)
            if all(map(math.isfinite, found.values())):
                self.draws.append(found)

    def limits(self) -> Distances:
        """The limit for each figure, given the draws so far. Another draw can only widen a limit."""
        if not self.expected.is_floating_point():
            # Allow a few more wrong indices, since nearly tied values may swap although no draw swapped them.
            count, changed = self.expected.numel(), [1 - draw["equal"] for draw in self.draws]
            allowance = min(_LOOSE_INDICES, count // 8) / count
            return {"equal": max(0.0, 1 - self._limit_from(changed) - allowance)}
        limits = {
            name: max(self.step, self._limit_from([draw[name] for draw in self.draws]))
            for name in ("relative_l2", *SCALED_ERRORS)
        }
        if self.logits:  # KL grows with the square of an error.
            limits["kl"] = max(_LEAST_KL, self._limit_from([draw["kl"] ** 0.5 for draw in self.draws]) ** 2)
        return limits

    @property
    def noise(self) -> float | None:
        return max((draw["relative_l2"] for draw in self.draws if "relative_l2" in draw), default=None)

    @property
    def passes_zeros(self) -> bool:
        """Whether an output of zeros would pass. Such an output has a ``relative_l2`` of 1."""
        limits = self.limits()
        if "equal" in limits:
            return not limits["equal"]
        if limits["relative_l2"] < 1:
            return False
        return not exceeded(self.distances(torch.zeros_like(self.expected)), limits)

    def _limit_from(self, values: list[float]) -> float:
        """The largest draw with a margin, plus the draws' spread, or half of it if there are many rows."""
        spread = 0.5 if len(self.rows) >= _ENOUGH else 1.0
        return _MARGIN * max(values) + spread * (max(values) - min(values)) if values else 0.0

    def _centres_and_sizes(self) -> tuple[Tensor, Tensor]:
        """For each row, its centre and the median distance of its values from that centre.

        The centre is the median for logits, and otherwise zero. A row with few values may be small by chance,
        so it gets at least the size of the whole tensor.
        """
        x = self.rows[:, :: -(-self.rows.shape[1] // _SAMPLED_COLUMNS) | 1].double()
        # Leave out values that a mask has filled in or made very negative, since they would skew the size.
        lowest = x == x.amin(1, keepdim=True)
        is_masked = lowest & (lowest.sum(1, keepdim=True) > max(1, x.shape[1] // 4))
        is_masked |= self.logits & (x < x.amax(1, keepdim=True) - _MASKED)
        x = x.masked_fill(is_masked & ~is_masked.all(1, keepdim=True), math.nan)
        centres = x.nanmedian(1, keepdim=True).values if self.logits else x.new_zeros(len(x), 1)
        sizes = (x - centres).abs_()
        is_enough = (sizes > 0).sum(1, keepdim=True) >= _ENOUGH
        sizes[sizes == 0] = math.nan
        own, overall = sizes.nanmedian(1, keepdim=True).values, sizes.nanmedian().nan_to_num(1.0)
        least = torch.finfo(self.expected.dtype).tiny
        return centres, torch.where(is_enough, own, own.fmax(overall)).clamp_(min=least)

    def _measured(self, actual: Tensor) -> tuple[Distances, float]:
        """Returns the figures, and the KL divergence that errors this large would give among equal logits."""
        rows = actual.detach().cpu().reshape(self.rows.shape)
        if not self.expected.is_floating_point():
            return {"equal": (rows == self.rows).double().mean().item()}, 0.0
        by_row, by_channel, drift = [], *torch.zeros(2, rows.shape[1], dtype=torch.float64)
        error = length = divergence = even = 0.0
        chunk = max(1, _CHUNK // rows.shape[1])
        parts = (x.split(chunk) for x in (rows, self.rows, self.centres, self.sizes))
        for actual_rows, expected_rows, centres, sizes in zip(*parts, strict=True):
            a, b = actual_rows.double(), expected_rows.double()
            difference, weights = a - b, (b - centres).abs_().clamp_(min=sizes).reciprocal_()
            error, length = error + difference.norm().item() ** 2, length + b.norm().item() ** 2
            if self.logits:
                p, shares = b.log_softmax(1), weights.square()
                divergence += a.log_softmax(1).neg_().add_(p).mul_(p.exp_()).sum().item()
                difference -= (difference * shares).sum(1, keepdim=True) / shares.sum(1, keepdim=True)
            drift += difference.mul_(weights).sum(0)
            by_row.append(difference.square_().mean(1))
            by_channel += difference.sum(0)
            even += (by_row[-1] @ sizes[:, 0].square()).item() / 2
        squares = torch.cat(by_row).view(len(self.expected) if self.expected.ndim > 2 else 1, -1)
        found = {
            "relative_l2": math.sqrt(error / length) if length else float(error > 0),
            "sample_error": squares.mean(1).max().sqrt().item(),
            "row_error": squares.max().sqrt().item(),
            "channel_error": (by_channel.max() / len(rows)).sqrt().item(),
            "drift": (drift / len(rows)).square().mean().sqrt().item(),
        }
        return found | ({"kl": max(0.0, divergence / len(rows))} if self.logits else {}), even / len(rows)
