"""Turns ranges of sizes into the few calls whose plans, between them, take every size in those ranges."""

import dataclasses
import itertools
from collections.abc import Iterator, Mapping
from typing import TypeVar

from torch import nn

from trtquant.compiler.pipeline import Example
from trtquant.core.options import Options
from trtquant.core.sizes import SizeRange
from trtquant.families.example_inputs import infer

Name = TypeVar("Name")


def points(ranges: Mapping[Name, SizeRange]) -> list[dict[Name, int]]:
    """The usual sizes come first, so that they get the narrowest plan that takes them.

    A plan takes every size from 2 up to its limit, and a size of 1 has plans of its own. So the greatest size
    stands for its whole range but 1. The least sizes are added in case the model's code treats them apart.
    """
    ends = ((r.high, 1) if r.low == 1 else (r.high,) for r in ranges.values())
    usual, least = tuple(r.usual for r in ranges.values()), tuple(r.low for r in ranges.values())
    distinct = dict.fromkeys((usual, *itertools.product(*ends), least))
    return [dict(zip(ranges, sizes, strict=True)) for sizes in distinct]


def ranges_to_build(sizes: Mapping[str, SizeRange], options: Options) -> dict[str, SizeRange]:
    """The user's ranges, and the family's own range of batches. Any other size is the family's usual one."""
    return {
        name: r if name == "batch" or options.given(name) else SizeRange(r.usual, r.usual, r.usual)
        for name, r in sizes.items()
    }


def covering(example: Example, options: Options) -> Iterator[Example]:
    """The example itself if the user gave it, and otherwise the family's inputs at each of ``points``."""
    if example.inferred is None:
        yield example
        return
    for point in points(ranges_to_build(example.inferred.sizes, options)):
        yield at(example, point, options)


def at(example: Example, sizes: Mapping[str, int], options: Options) -> Example:
    """An example whose inputs were inferred, at other sizes."""
    assert isinstance(example.model, nn.Module)
    inferred = infer(example.model, options.but(**sizes))
    return dataclasses.replace(example, kwargs=inferred.values(), dynamic_shapes=None, inferred=inferred)
