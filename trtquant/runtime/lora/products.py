"""The forms in which adapters store a change to a matrix of ``[outputs, inputs]``.

A convolution's kernel counts among its inputs. Each form can be multiplied out, or turned exactly into a pair
of ``rank``. Nothing is computed before that is asked for.
"""

import dataclasses
import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Pair:
    """LoRA's ``up @ down``."""

    down: Tensor
    up: Tensor

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.up), self.down.shape[1]

    @property
    def rank(self) -> int:
        return len(self.down)

    def pair(self) -> "Pair":
        return Pair(self.down.float(), self.up.float())

    def dense(self) -> Tensor:
        return self.up.float() @ self.down.float()


@dataclass(frozen=True)
class Dense:
    matrix: Tensor

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.matrix), self.matrix.shape[1]

    @property
    def rank(self) -> int:
        return min(self.shape)

    def pair(self) -> Pair:
        identity = torch.eye(self.rank, dtype=torch.float32, device=self.matrix.device)
        return Pair(self.dense(), identity) if self.rank == len(self.matrix) else Pair(identity, self.dense())

    def dense(self) -> Tensor:
        return self.matrix.float()


@dataclass(frozen=True)
class Hadamard:
    """LoHa's elementwise product of two pairs."""

    first: Pair
    second: Pair

    @property
    def shape(self) -> tuple[int, int]:
        return self.first.shape

    @property
    def rank(self) -> int:
        return self.first.rank * self.second.rank

    def pair(self) -> Pair:
        a, b = self.first.pair(), self.second.pair()
        return Pair((a.down[:, None] * b.down).flatten(0, 1), (a.up[..., None] * b.up[:, None]).flatten(1))

    def dense(self) -> Tensor:
        return self.first.dense() * self.second.dense()


@dataclass(frozen=True)
class Kronecker:
    """LoKr's product of a small matrix and a large one."""

    small: Pair | Dense
    large: Pair | Dense

    @property
    def shape(self) -> tuple[int, int]:
        return self.small.shape[0] * self.large.shape[0], self.small.shape[1] * self.large.shape[1]

    @property
    def rank(self) -> int:
        return self.small.rank * self.large.rank

    def pair(self) -> Pair:
        a, b = self.small.pair(), self.large.pair()
        return Pair(_kron(a.down, b.down), _kron(a.up, b.up))

    def dense(self) -> Tensor:
        return _kron(self.small.dense(), self.large.dense())


Product = Pair | Dense | Hadamard | Kronecker


@dataclass(frozen=True)
class Term:
    """What a product adds to one layer: some of its rows, with a factor on each row and on each column."""

    product: Product
    rows: Tensor
    row_scale: Tensor
    column_scale: Tensor

    def scaled(self, rows: Tensor | float, columns: Tensor | float) -> "Term":
        return dataclasses.replace(
            self, row_scale=self.row_scale * rows, column_scale=self.column_scale * columns
        )

    def pair(self) -> Pair:
        pair = self.product.pair()
        return Pair(pair.down * self.column_scale, pair.up[self.rows] * self.row_scale[:, None])

    def dense(self) -> Tensor:
        return self.product.dense()[self.rows] * self.row_scale[:, None] * self.column_scale

    def factors(self, room: tuple[int, ...] | None = None) -> dict[str, Tensor] | None:
        """A Kronecker product by role, with a ``large`` of the shape ``room``. None if it does not fit that.

        The rows of one part of a fused layer are no Kronecker product, but a sum of a few. So ``large`` is
        cut into ``[pieces, run, columns]``, and ``small`` is ``[runs, groups of columns, pieces]``.
        """
        if not isinstance(self.product, Kronecker):
            return None
        height, width = self.product.large.shape
        longest = _longest_run(self.rows, height)
        pieces, run, columns = room or (height // longest, longest, width)
        if columns != width or longest % run or height > pieces * run:
            return None
        firsts, mix = self.rows[::run], self.product.small.dense()
        small = mix.new_zeros(len(firsts), mix.shape[1], pieces)
        small[torch.arange(len(firsts), device=mix.device), :, firsts % height // run] = mix[firsts // height]
        large = torch.nn.functional.pad(self.product.large.dense(), (0, 0, 0, pieces * run - height))
        scales = {"rows": self.row_scale, "columns": self.column_scale}
        return {"small": small, "large": large.unflatten(0, (pieces, run))} | scales


def kronecker_room(
    factor: int, shape: tuple[int, ...], uses: Iterable[tuple[Tensor, int]]
) -> dict[str, tuple[int, ...]]:
    """The shapes of ``Term.factors`` that hold a LoKr of this factor, for a weight of this shape.

    Each use gives the layer's rows among those of a layer that an adapter may name, and that one's height.
    """
    heights = [(rows, total // divisor(total, factor)) for rows, total in uses]
    run = math.gcd(*(_longest_run(rows, height) for rows, height in heights))
    pieces, groups = max(height for _, height in heights) // run, divisor(shape[1], factor)
    inputs = math.prod(shape[1:])
    return {
        "small": (shape[0] // run, groups, pieces),
        "large": (pieces, run, inputs // groups),
        "rows": shape[:1],
        "columns": (inputs,),
    }


def divisor(size: int, factor: int) -> int:
    """The length that LoKr's trainers give the small matrix along an axis. A factor of -1 sets no limit."""
    if factor > 0 and size % factor == 0:
        return factor
    most = math.isqrt(size) if factor < 0 else min(factor, math.isqrt(size))
    return next(n for n in range(most, 0, -1) if size % n == 0)


def _longest_run(rows: Tensor, height: int) -> int:
    """The most rows that always follow one another, and that start at a multiple of their number."""
    breaks = (rows.diff() != 1).nonzero().flatten() + 1
    return math.gcd(height, len(rows), int(rows[0]), *breaks.tolist(), *rows[breaks].tolist())


def _kron(a: Tensor, b: Tensor) -> Tensor:
    return torch.kron(a.contiguous(), b.contiguous())
